"""Everything of DDP's that statekeep uses and PyTorch does not document. tests/distributed/test_ddp.py needs each.

DDP's reducer lays out its buckets anew once, in the order in which gradients arrived, and rank 0 broadcasts that layout
to the others. It has no other way in or out, so a stand-in for the process group listens to that broadcast, or dictates
it. No backward pass is run, and so no hook hears of it.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from statekeep.adapters.gradients import Buckets

dist: Any = torch.distributed


def parameters(ddp: Any) -> list[torch.Tensor]:
    """The reducer's, in the order in which buckets number them."""
    return [each for each in dict.fromkeys(ddp._module_parameters) if each.requires_grad]


def persistent_buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Asking for the state dict may gather a sharded model."""
    return {
        f"{path}.{name}".removeprefix("."): buffer
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


def is_view(gradient: torch.Tensor) -> bool:
    return gradient._base is not None


def lays_out_anew(ddp: Any) -> bool:
    has_reducer = hasattr(ddp, "reducer") and not getattr(ddp, "_use_python_reducer", False)
    return has_reducer and bool(ddp.static_graph or not ddp.find_unused_parameters)


def bucket_limits(ddp: Any) -> list[int]:
    """In bytes. The last is that of all further buckets too."""
    first = dist._DEFAULT_FIRST_BUCKET_BYTES if ddp.bucket_bytes_cap_default else ddp.bucket_bytes_cap
    return list(getattr(ddp, "bucket_bytes_cap_list", None) or (first, ddp.bucket_bytes_cap))


def has_traced_its_static_graph(ddp: Any) -> bool:
    return bool(ddp.static_graph and ddp._static_graph_delay_allreduce_enqueued)


def will_broadcast_buffers(ddp: Any) -> bool:
    """It does not after a forward pass under `no_grad` or `no_sync`."""
    return bool(ddp.require_forward_param_sync)


def set_will_broadcast_buffers(ddp: Any, will: bool) -> None:
    ddp.require_forward_param_sync = will


def is_known_to_have_laid_out_anew(ddp: Any) -> bool:
    """Lightning's manual optimization goes to the reducer itself, and then DDP does not know."""
    return bool(ddp._has_rebuilt_buckets)


def buckets_in_use(ddp: Any) -> Buckets:
    """The log has them from a step after they were made. The reducer gives them only with a copy of their memory."""
    if logged := ddp._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices"):
        return [list(map(int, bucket.split())) for bucket in logged.split(",")]
    is_sparse = ddp._build_params_for_reducer()[1]
    if any(is_sparse) and not ddp._has_rebuilt_buckets:
        # The reducer cannot copy a sparse bucket. A first layout is only compared, so any fixed list can stand for it.
        return [list(range(len(is_sparse)))]
    found = [bucket.parameters() for bucket in ddp.reducer._get_zeros_like_grad_buckets()]
    held = {id(each) for bucket in found for each in bucket}
    numbers = {key: n for n, key in enumerate(key for key in map(id, ddp._module_parameters) if key in held)}
    return [[numbers[id(each)] for each in bucket] for bucket in found]


def buckets_for(ddp: Any, order: list[int]) -> Buckets:
    """Those that the reducer would make if gradients arrived in this order."""
    found, are_sparse = ddp._build_params_for_reducer()
    tensors = [found[number] for number in order]
    return list(dist._compute_bucket_assignment_by_size(tensors, bucket_limits(ddp), are_sparse, order)[0])


def buckets_to_come(ddp: Any) -> Buckets | None:
    """Those that this rank will propose in the next forward pass, if any. This changes nothing and sends nothing."""
    heard: list[list[int]] = []

    def listen(tensor: torch.Tensor, _: Any) -> Any:
        heard.append(tensor.tolist())
        if len(heard) == 2:
            raise _HeardAll
        done: torch.futures.Future[Any] = torch.futures.Future()
        done.set_result([tensor])
        return torch._C._distributed_c10d._create_work_from_future(done)  # type: ignore[attr-defined]

    with contextlib.suppress(_HeardAll), _broadcasting_through(ddp, listen):
        ddp.reducer._rebuild_buckets()
    if not heard:
        return None
    numbers = iter(heard[0])
    return [list(itertools.islice(numbers, size)) for size in heard[1]]


def lay_out(ddp: Any, buckets: Buckets) -> None:
    """Every rank must call this, and gets rank 0's. A reducer that has its last layout already keeps it."""
    messages = iter([[*itertools.chain(*buckets), len(buckets)], list(map(len, buckets))])

    def dictate(tensor: torch.Tensor, options: Any) -> Any:
        if ddp.process_group.rank() == 0:
            tensor.copy_(torch.tensor(next(messages)))
        return ddp.process_group.broadcast([tensor], options)

    ddp.reducer._push_all_rebuilt_params()
    with _broadcasting_through(ddp, dictate):
        ddp._has_rebuilt_buckets |= bool(ddp.reducer._rebuild_buckets())


class _HeardAll(Exception):
    """Ends a rebuild before it has changed anything."""


@contextlib.contextmanager
def _broadcasting_through(ddp: Any, broadcast: Callable[[torch.Tensor, Any], Any]) -> Iterator[None]:
    class StandIn(dist.ProcessGroup):  # type: ignore[misc]
        def broadcast(self, tensors: Any, options: Any) -> Any:
            return broadcast(tensors[0], options)

    stand_in = StandIn(ddp.process_group.rank(), ddp.process_group.size())
    ddp.reducer._update_process_group(stand_in)
    try:
        yield
    finally:
        ddp.reducer._update_process_group(ddp.process_group)
