"""Each private call of PyTorch's still exists and means what we take it to mean."""

import ast
import datetime
import gc
import inspect
import time

import pytest

from statekeep.adapters.torch import private
from support import module

torch = module("torch")
dist = torch.distributed
from support import torch_jobs  # noqa: E402, F401 It mends FSDP2 on the CPU for PyTorch 2.6.

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture(autouse=True)
def no_garbage_group():
    """A forked child hangs if it is the one to collect a process group."""
    yield
    gc.collect()


@pytest.fixture
def mesh(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.device_mesh.init_device_mesh("cpu", (1,))
    time.sleep(0.3)  # PyTorch 2.6 joins gloo's threads with the GIL held, and one may still need it to free a tensor.
    dist.destroy_process_group()


def test_every_name_in_the_file_is_used_by_a_test_here():
    def used(source):
        nodes = ast.walk(ast.parse(source))
        return {n.attr for n in nodes if isinstance(n, ast.Attribute) and getattr(n.value, "id", "") == "private"}

    tree = ast.parse(inspect.getsource(private))
    defined = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    defined |= {node.targets[0].id for node in tree.body if isinstance(node, ast.Assign)}
    with open(__file__) as file:
        assert defined == used(file.read())


def test_a_sparse_tensors_indices():
    assert private.sparse_indices(torch.sparse_coo_tensor([[1, 1]], [2, 3], check_invariants=True)).tolist() == [[1, 1]]


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_empty_quantized_tensors():
    assert private.empty_quantized((2,), torch.qint8, 0.5, 1, None, "cpu").q_scale() == 0.5
    by_channel = private.empty_quantized((2,), torch.qint8, torch.ones(2), torch.tensor([3, 4]), 0, "cpu")
    assert by_channel.q_per_channel_zero_points().tolist() == [3, 4]


def test_a_modules_load_hooks_and_children():
    layer = torch.nn.BatchNorm1d(1)
    layer.register_load_state_dict_pre_hook(print)
    layer.register_load_state_dict_post_hook(repr)
    (method, *before), after = private.load_hooks(layer)
    assert (method.__module__, before, after) == (type(layer).__module__, [print], [repr])
    private.children(parent := torch.nn.Module())["train"] = layer
    assert "train.weight" in parent.state_dict()


def test_which_wrappers_leave_their_child_out_of_the_keys():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE

    wrapped = checkpoint_wrapper(torch.nn.Linear(1, 1, bias=False))
    assert list(wrapped.state_dict()) == ["weight"] and not private.is_fsdp(wrapped)
    assert (*dict(wrapped.named_children()), FSDP_WRAPPED_MODULE) == private.CHILDREN_NOT_IN_KEYS
    assert private.is_fsdp(torch.nn.ModuleDict({FSDP_WRAPPED_MODULE: wrapped}))


class ShowsItsWorker(torch.utils.data.IterableDataset):
    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        yield info.seed, info.dataset if isinstance(info.dataset, str) else "unchanged"


def replace_the_dataset(_):
    private.set_worker_dataset(torch.utils.data.get_worker_info(), "replaced")


def test_a_loader_starts_new_workers_with_new_options():
    loader = torch.utils.data.DataLoader(ShowsItsWorker(), None, num_workers=1, persistent_workers=True)
    ((first_seed, _),) = loader
    private.set_loader_options(loader, worker_init_fn=replace_the_dataset)
    assert list(loader) == [[first_seed, "unchanged"]]
    assert private.holds_an_iterator(loader)
    private.forget_workers(loader)
    assert not private.holds_an_iterator(loader)
    ((seed, dataset),) = loader
    assert (seed != first_seed, dataset) == (True, "replaced")
    assert {"generator", "in_order", "worker_init_fn"} <= vars(torch.utils.data.DataLoader([])).keys()


def test_the_wrappers_names():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE

    wrapped = (wrap(torch.nn.Linear(1, 1)) for wrap in (torch.compile, checkpoint_wrapper))
    found = (*(name for model in wrapped for name, _ in model.named_children()), FSDP_WRAPPED_MODULE)
    assert found == private.WRAPPER_CHILDREN


class Versioned(torch.nn.Module):
    _version = 7

    def get_extra_state(self):
        return 1

    def set_extra_state(self, state):
        pass

    def _load_from_state_dict(self, state, prefix, metadata, *_):
        self.loaded_version = metadata.get("version")


def test_extra_state_and_module_versions():
    state = (model := Versioned()).state_dict()
    assert list(state) == [private.EXTRA_STATE_SUFFIX]
    assert private.module_versions(state) == {"": {"version": 7}}
    private.set_module_versions(state, {"": {"version": 3}})
    model.load_state_dict(state)
    assert model.loaded_version == 3


def test_accumulating_a_gradient_counts_as_a_change():
    weight = torch.ones(1, requires_grad=True)
    weight.sum().backward()
    before = private.change_count(weight.grad)
    weight.sum().backward()
    assert private.change_count(weight.grad) > before


def test_a_sparse_gradients_values():
    embedding = torch.nn.Embedding(5, 1, sparse=True)
    embedding(torch.tensor([1, 1])).sum().backward()
    assert private.sparse_values(embedding.weight.grad).sum() == 2


@pytest.mark.parametrize("enabled", [True, False])
def test_a_scaler_records_a_step_that_it_skipped(enabled):
    weight = torch.ones(1, requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight]), torch.amp.GradScaler("cpu", enabled=enabled)
    record = private.scaler_record(scaler)
    scaler.scale(weight.sum() * float("inf")).backward()
    assert not private.scaler_stepped(record, optimizer)
    scaler.step(optimizer)
    scaler.update()
    assert private.scaler_stepped(record, optimizer) == enabled
    assert not private.scaler_stepped(private.scaler_record(scaler), optimizer)


def test_a_dtensors_shard(mesh):
    from torch.distributed.tensor import Shard, distribute_tensor

    tensor = distribute_tensor(torch.ones(3, 2), mesh, [Shard(0)])
    assert private.local_shard(tensor).data_ptr() == tensor.to_local().data_ptr()
    assert private.local_shape_and_offset(tensor.shape, mesh, tensor.placements) == ((3, 2), (0, 0))


def test_a_strided_shards_factor_and_the_home_of_sharded_tensors():
    from torch.distributed.tensor.placement_types import Replicate, Shard, _StridedShard

    assert list(map(private.split_factor, (Replicate(), Shard(0), _StridedShard(0, split_factor=3)))) == [1, 1, 3]
    assert issubclass(module(private.SHARDED_TENSORS).ShardedTensor, torch.Tensor)


@pytest.mark.parametrize("reduce_dtype", [None, torch.float64])
def test_fsdp2s_unreduced_gradients(reduce_dtype, mesh):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = torch.nn.Linear(2, 2)
    assert not private.is_fsdp2(model)
    assert private.is_fsdp2(fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=reduce_dtype)))
    for sync, count in ((False, 2), (True, 0)):
        model.set_requires_gradient_sync(sync)
        model(torch.ones(1, 2)).sum().backward()
        assert len(list(private.unreduced_gradients(model))) == count


def test_a_groups_store_and_a_gloo_group_beside_it(mesh):
    store = private.store_of(dist.group.WORLD)
    store.set("key", b"value")
    assert (store.check(["key"]), store.get("key"), store.delete_key("key")) == (True, b"value", True)
    limit, values = datetime.timedelta(seconds=60), torch.tensor([3])
    gloo = private.gloo_group(store, "beside", 0, 1, limit)
    work = private.start_maximum(gloo, values, limit)
    assert (work.wait(limit), work.is_completed(), values.tolist()) == (True, True, [3])


def test_a_worker_installs_its_signal_handlers_through_the_function_that_we_wrap(tmp_path, monkeypatch):
    module = torch.utils.data._utils.signal_handling
    monkeypatch.setattr(module, "_set_worker_signal_handlers", module._set_worker_signal_handlers)
    private.around_worker_handlers(lambda: (tmp_path / "called").open("w"))
    list(torch.utils.data.DataLoader([0], num_workers=1, multiprocessing_context="fork"))
    assert (tmp_path / "called").exists()


def test_an_empty_wrapper():
    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    made = private.empty_wrapper(Wrapper, (2, 3), (1, 2), torch.int8, "cpu")
    assert (type(made), made.shape, made.stride(), made.dtype) == (Wrapper, (2, 3), (1, 2), torch.int8)


def test_a_pipeline_stage_infers_its_shapes_in_the_method_that_we_wrap():
    assert callable(vars(module("torch.distributed.pipelining").PipelineStage)[private.INFERS_SHAPES])
