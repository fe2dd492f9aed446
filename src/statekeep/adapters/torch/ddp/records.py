"""Record how DDP stands, and have a new one stand so.

A sum over more than two ranks is rounded by where each number lies in its bucket, and a new DDP has other buckets than
one that has trained.
"""

import weakref
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from xxhash import xxh3_64_hexdigest

from statekeep.adapters.gradients import Buckets, DdpRecord, Maximum
from statekeep.adapters.torch.ddp import private, static_graph
from statekeep.errors import warn

_OUT_OF_REACH = (AttributeError, KeyError, RuntimeError, TypeError)
"""From a PyTorch that has changed, or from a reducer whose backward pass was cut short."""

_final: "weakref.WeakKeyDictionary[Any, Buckets]" = weakref.WeakKeyDictionary()


def wrappers_in(*modules: torch.nn.Module) -> list[Any]:
    found: dict[Any, None] = dict.fromkeys(child for module in modules for child in module.modules())
    return [each for each in found if is_wrapper(each) and each.process_group.size() > 1]


def is_wrapper(value: object) -> bool:
    return issubclass(type(value), torch.nn.parallel.DistributedDataParallel)


def record(ddp: Any) -> DdpRecord:
    """This is one rank's own business, and changes nothing."""
    try:
        found = DdpRecord(_form(ddp), private.will_broadcast_buffers(ddp))
        if _layout_matters(ddp):
            found.buckets, found.is_final = _layout(ddp)
            is_traced = private.has_traced_its_static_graph(ddp) or ddp in static_graph.WATCHED
            found.is_one_pass_ahead = is_traced and not found.is_final
        found.views = _views(ddp, is_layout_to_come=found.is_final and ddp not in _final)
    except _OUT_OF_REACH:
        return DdpRecord(None)
    return found


def matters(found: DdpRecord) -> bool:
    """Whether a new wrapper might do otherwise."""
    return found.form is None or bool(found.buckets or found.views) or not found.will_broadcast_buffers


def _views(ddp: Any, *, is_layout_to_come: bool) -> list[int] | None:
    """DDP divides a gradient in its bucket by the number of ranks, and multiplies any other by the inverse."""
    if not ddp.gradient_as_bucket_view or ddp.process_group.size().bit_count() == 1:
        return None
    return [number for number, each in _with_gradients(ddp) if is_layout_to_come or private.is_view(each.grad)]


def _with_gradients(ddp: Any) -> list[tuple[int, Any]]:
    found = enumerate(private.parameters(ddp))
    return [(number, each) for number, each in found if each.grad is not None and not each.grad.is_sparse]


def _layout_matters(ddp: Any) -> bool:
    return bool(ddp.process_group.size() > 2) and private.lays_out_anew(ddp)


def _form(ddp: Any) -> str:
    """All that the layout depends on, but for the order in which gradients arrive."""
    shapes = [(tuple(each.shape), each.dtype) for each in ddp.module.parameters()]
    options = (_layout_matters(ddp) and private.bucket_limits(ddp), ddp.process_group.size())
    return xxh3_64_hexdigest(repr((shapes, options)).encode())


def _layout(ddp: Any) -> tuple[Buckets, bool]:
    """That of the next backward pass, and whether it is known to stay."""
    if ddp in _final:
        return _final[ddp], True
    watcher = static_graph.WATCHED.get(ddp)
    if to_come := (watcher and watcher.buckets(ddp)) or private.buckets_to_come(ddp):
        return to_come, True
    buckets = private.buckets_in_use(ddp)
    if private.is_known_to_have_laid_out_anew(ddp) or any(bucket != sorted(bucket) for bucket in buckets):
        _final[ddp] = buckets
    return buckets, ddp in _final


def put_back(wrappers: Sequence[Any], records: Sequence[DdpRecord], maximum: Maximum) -> None:
    """Every rank must call this. All put theirs back or none does, since unlike buckets would mix gradients."""
    now = [record(ddp) for ddp in wrappers] if records else []
    problem = _problem(wrappers, records, now)
    changes = [] if problem else [_needs_layout(*pair) for pair in zip(records, now, strict=True)]
    plan = len(changes) << 16 | sum(changes)
    any_matters, has_problem, most, negated_least = maximum(any(map(matters, records)), bool(problem), plan, -plan)
    if has_problem or (most != -negated_least and _do_partners_differ(wrappers, plan, maximum)):
        if any_matters:
            _warn(problem or "the ranks differ in their wrappers")
        return
    for ddp, stored, needs_layout in zip(wrappers, records, changes, strict=False):
        private.set_will_broadcast_buffers(ddp, stored.will_broadcast_buffers)
        if needs_layout:
            private.lay_out(ddp, stored.buckets)
        elif stored.is_one_pass_ahead and not private.has_traced_its_static_graph(ddp):
            static_graph.ArrivalOrder(ddp)
        if stored.views is not None:
            _put_back_views(ddp, set(stored.views))


def _do_partners_differ(wrappers: Sequence[Any], plan: int, maximum: Maximum) -> bool:
    """Only the ranks that share a wrapper must do alike. Pipeline stages each have their own, or none."""
    dist = torch.distributed
    plans = maximum(*(plan * (rank == dist.get_rank()) for rank in range(dist.get_world_size())))
    partners = chain(*(dist.get_process_group_ranks(ddp.process_group) for ddp in wrappers))
    return bool(maximum(any(plans[rank] != plan for rank in partners))[0])


def _put_back_views(ddp: Any, views: set[int]) -> None:
    """A new layout has moved every gradient into its bucket, and nothing else can."""
    found = _with_gradients(ddp)
    for number, parameter in found:
        if number not in views and private.is_view(parameter.grad):
            parameter.grad = parameter.grad.clone()
    if any(number in views and not private.is_view(parameter.grad) for number, parameter in found):
        _warn("gradient_as_bucket_view had put gradients into them (call zero_grad() straight after each step)")


def _warn(reason: str) -> None:
    warn(
        f"DDP's gradient buckets and its broadcast of buffers cannot be put back as they were, since {reason}. The "
        "resume may differ from an unbroken run in its last bits."
    )


def _problem(wrappers: Sequence[Any], records: Sequence[DdpRecord], now: Sequence[DdpRecord]) -> str | None:
    if len(records) != len(now):
        return (
            f"{len(records)} DistributedDataParallel wrappers were saved and {len(now)} are found (wrap the model "
            "once, before resuming)"
        )
    for ddp, stored, own in zip(wrappers, records, now, strict=True):
        if stored.form is None or own.form is None:
            return "PyTorch did not give them, as after a failed backward pass, or the second with sparse gradients"
        if stored.form != own.form or sorted(chain(*stored.buckets)) != sorted(chain(*own.buckets)):
            return "its parameters or its options have changed"
        if ddp in _final and stored.buckets != own.buckets:
            return "it has trained already, and has chosen others"
    return None


def _needs_layout(stored: DdpRecord, own: DdpRecord) -> bool:
    return stored.is_final or stored.buckets != own.buckets


def mark_as_used(ddp: Any, is_pending: Callable[[torch.Tensor | None], bool]) -> None:
    """With `find_unused_parameters`, DDP reduces only the gradients that it has seen arrive, also under `no_sync`."""
    if ddp.find_unused_parameters and not ddp.static_graph and not private.will_broadcast_buffers(ddp):
        for parameter in private.parameters(ddp):
            if parameter.grad is not None and not parameter.grad.is_sparse and is_pending(parameter.grad):
                torch.autograd.backward(parameter, torch.full_like(parameter, -0.0))  # This changes no bit.
