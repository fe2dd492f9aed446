"""The order of a device's copies, on the CPU.

Tensors with a pending negation take a device's path. The streams here run a copy only when something waits for it,
which is as late as a real one may.
"""

import contextlib
import gc
import threading
import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import statekeep as sk
from statekeep.api.background import free_spare_buffers
from statekeep.runtime import buffers, threads
from statekeep.runtime.buffers import BLOCK
from statekeep.snapshot import device_transfer
from support import assert_same, flip, module

torch = module("torch")
from statekeep.adapters.torch import device_generators, devices  # noqa: E402


def on_device(tensor):
    return torch._neg_view(-tensor)


class LateStream:
    def __init__(self, log):
        self.log, self.queued, self.done = log, [], 0

    def run_up_to(self, count):
        for work in self.queued[self.done : count]:
            work()
        self.done = max(self.done, count)

    def synchronize(self):
        self.log.append("wait")
        self.run_up_to(len(self.queued))

    def record_event(self):
        count = len(self.queued)
        return types.SimpleNamespace(synchronize=lambda: (self.log.append("event"), self.run_up_to(count)))


class Accelerator(torch.overrides.TorchFunctionMode):
    """A mode belongs to one thread, so a copy on any other is missing from the log."""

    def __init__(self):
        super().__init__()
        self.log = []
        self.own = self.current = LateStream(self.log)
        self.side = LateStream(self.log)

    def __torch_function__(self, function, _types, args=(), options=None):
        if function is not torch.Tensor.copy_ or "non_blocking" not in (options or {}):
            return function(*args, **(options or {}))
        assert options["non_blocking"] and self.current is self.side
        self.log.append("copy")
        self.side.queued.append(torch.inference_mode()(lambda: function(*args)))
        return args[0]


@contextlib.contextmanager
def accelerator(window=device_transfer.WINDOW):
    fake = Accelerator()
    with pytest.MonkeyPatch.context() as patch, fake:
        patch.setattr(devices, "WITH_STREAMS", {"cpu"})
        patch.setattr(devices._WithSideStream, "_stream", fake.side)
        patch.setattr(device_transfer, "WINDOW", window)
        patch.setattr(torch.accelerator, "current_stream", lambda device=None: fake.current)
        patch.setattr(torch.accelerator, "set_stream", lambda stream: setattr(fake, "current", stream))
        patch.setattr(torch.accelerator, "synchronize", lambda device: fake.own.run_up_to(len(fake.own.queued)))
        devices.device_for.cache_clear()
        try:
            yield fake
        finally:
            devices.device_for.cache_clear()
    assert fake.current is fake.own
    assert fake.side.done == len(fake.side.queued)


def test_a_background_save_queues_every_copy_after_the_programs_work_and_waits_once(path):
    state = {str(number): on_device(torch.zeros(3 * BLOCK // 4)) for number in range(3)} | {"host": torch.ones(3)}
    with accelerator() as fake:
        fake.own.queued.append(lambda: state["1"].fill_(7))
        pending = sk.save(state, path, background=True)
        state["1"].fill_(8)
    pending.result()
    assert fake.log == ["copy", "copy", "copy", "wait"]
    assert [set(tensor.unique().tolist()) for tensor in sk.load(path).values()] == [{0}, {7}, {0}, {1}]


def test_a_restore_fills_one_buffer_while_the_other_is_copied(path):
    sk.save(values := torch.randn(BLOCK), path)
    with accelerator(window=BLOCK) as fake:
        fake.own.queued.append(lambda: target.fill_(1))
        sk.restore(target := on_device(torch.zeros(BLOCK)), path)
    assert fake.log == ["copy", "copy", "event", "copy", "event", "copy", "wait"]
    assert torch.equal(target, values)


def test_damage_reaches_no_device_and_leaves_no_copy_under_way(path):
    sk.save(torch.ones(BLOCK), path)
    flip(path, -1)
    with accelerator(window=BLOCK), pytest.raises(sk.CorruptCheckpointError):
        sk.restore(target := on_device(torch.zeros(BLOCK)), path)
    assert (target[0], target[-1]) == (1, 0)


SHAPES = st.sampled_from([(), (0, 3), (5,), (33, 7, 3), (1201, 1001), (3, 1_100_000)])
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.complex128, torch.int8])


@settings(max_examples=20)
@given(st.lists(st.tuples(SHAPES, DTYPES, st.booleans()), max_size=3), st.booleans(), st.sampled_from(["a", "a.pt"]))
def test_any_tensors_make_the_round_trip(tmp_path_factory, forms, background, name):
    path, chance = tmp_path_factory.mktemp("devices") / name, torch.Generator().manual_seed(0)

    def like(values, is_strided):
        return on_device(values.mT.contiguous().mT if is_strided and values.ndim > 1 else values)

    plain = [torch.randint(1, 99, shape, generator=chance).to(dtype) for shape, dtype, _ in forms]
    state = [like(values, form[2]) for values, form in zip(plain, forms, strict=True)]
    target = [like(torch.zeros_like(values), not form[2]) for values, form in zip(plain, forms, strict=True)]
    with accelerator(window=BLOCK):
        if pending := sk.save(state, path, background=background):
            pending.result()
        sk.restore(target, path)
    assert all(map(torch.equal, sk.load(path), plain))
    assert all(map(torch.equal, target, plain))


def test_a_cast_and_a_shard_go_through_the_buffers_too(path):
    sk.save({"cast": (values := torch.randn(3000, 1500)), "shard": values + 1}, path)
    shard = on_device(torch.zeros(2900, 700))
    target = {
        "cast": on_device(torch.zeros(3000, 1500).bfloat16()),
        "shard": sk.Shard(shard, shape=(3000, 1500), start=(9, 5)),
    }
    with accelerator(window=BLOCK):
        sk.restore(target, path)
    assert torch.equal(target["cast"], values.bfloat16())
    assert torch.equal(shard, values[9:2909, 5:705] + 1)


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_device_without_streams_is_used_by_the_calling_thread_alone(is_inside, tmp_path, monkeypatch):
    used_by, queueing = set(), devices.TorchDevice.queueing
    monkeypatch.setattr(
        devices.TorchDevice, "queueing", lambda self: used_by.add(threading.get_ident()) or queueing(self)
    )
    state = {name: on_device(torch.randn(BLOCK)) for name in "ab"}
    with sk.Run(tmp_path, state, background=False, link_unchanged=True) as run:
        run.save(1)
        run.save(2)
    with torch.inference_mode():
        target = {name: on_device(torch.zeros(BLOCK)) for name in state}
    with torch.inference_mode(is_inside):
        sk.restore(target, tmp_path)
    assert all(torch.equal(target[name], state[name]) for name in state)
    assert used_by == {threading.get_ident()}


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_failure_on_the_calling_thread_frees_the_threads_that_wait_for_it(error):
    def fail():
        raise error

    with pytest.raises(error):
        threads.for_each(range(9), lambda _: threads.for_each(range(2), lambda _: threads.on_caller(fail)))


def test_the_staging_buffer_is_pinned_once_and_unpinned_before_it_is_freed(path, monkeypatch):
    calls, pinned = [], {}

    def register(address, size, _flags):
        calls.append("register")
        pinned[address] = size
        return 0

    def unregister(address):
        calls.append(buffers.at_address(address, pinned.pop(address))[-1])

    monkeypatch.setattr(
        torch.cuda, "cudart", lambda: types.SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=unregister)
    )
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(devices._WithSideStream, "pin", lambda self, buffer: buffers.pin(buffer, self._register))
    free_spare_buffers()
    with accelerator():
        for _ in range(3):
            sk.save([on_device(torch.ones(BLOCK)), on_device(torch.ones(5))], path, background=True).result()
    assert calls == ["register"]
    assert min(pinned.values()) > 4 * BLOCK
    free_spare_buffers()
    gc.collect()
    assert calls == ["register", 0]


class Cards:
    """CPU generators stand in for those of a kind of device."""

    def __init__(self, monkeypatch, kind, count, current, used):
        self.generators = [torch.Generator().manual_seed(number) for number in range(count)]
        for name, function in {
            "is_initialized": lambda: True,
            "device_count": lambda: count,
            "current_device": lambda: current,
            "memory_reserved": lambda at: at in used,
            "get_rng_state": lambda at: self.generators[at].get_state(),
            "set_rng_state": lambda state, at: self.generators[at].set_state(state),
        }.items():
            monkeypatch.setattr(getattr(torch, kind), name, function, raising=False)
        device_generators._in_use.cache_clear()

    def train(self, folder, steps, drawing):
        with sk.Run(folder, {"x": np.zeros(1)}, every=1) as run:
            return [[torch.rand((), generator=self.generators[at]) for at in drawing] for _ in run.steps(steps)]


@pytest.mark.parametrize(
    ("kind", "before", "after"),
    [
        # The current device, those that hold memory, and those that are drawn from.
        ("cuda", (1, [1], [1]), (0, [0], [0])),
        ("cuda", (0, [2], [2]), (0, [1], [1])),
        ("cuda", (3, [0, 3], [3]), (0, [0], [0])),
        ("cuda", (0, [0, 1], [0, 1]), (0, [2, 3], [2, 3])),
        ("cuda", (0, [1], [1]), (0, [0, 1], [1])),
        ("cuda", (0, [0, 1], [0, 1]), (1, [0, 1], [0, 1])),
        ("xpu", (1, [1], [1]), (2, [2], [2])),
        ("mps", (0, [0], [0]), (0, [0], [0])),
    ],
)
@pytest.mark.filterwarnings("ignore:.*used cuda.0, and no device")
def test_draws_go_on_from_the_device_that_did_the_work(kind, before, after, tmp_path, monkeypatch):
    def launch(folder, steps, current, used, drawing):
        return Cards(monkeypatch, kind, 4, current, used).train(tmp_path / folder, steps, drawing)

    assert launch("stopped", 2, *before) + launch("stopped", 4, *after) == launch("unbroken", 4, *before)


def test_a_device_whose_place_none_takes_is_a_warning(tmp_path, monkeypatch):
    Cards(monkeypatch, "cuda", 2, 0, [0, 1]).train(tmp_path, 1, [0, 1])
    with pytest.warns(sk.CheckpointWarning, match="used cuda:1, and no device has taken its place"):
        Cards(monkeypatch, "cuda", 1, 0, [0]).train(tmp_path, 2, [0])


def test_the_states_of_an_early_release_go_back_by_number(monkeypatch):
    cards = Cards(monkeypatch, "cuda", 2, 1, [1])
    states = [torch.Generator().manual_seed(seed).get_state() for seed in (7, 8, 9)]
    device_generators.set_states({"cuda": [state.numpy() for state in states]})
    assert_same([generator.get_state() for generator in cards.generators], states[:2])


@pytest.mark.parametrize("is_captured_inside", [False, True])
@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
def test_a_captured_step_saves_on_time_and_resumes_exactly(is_captured_inside, tmp_path):
    """As a CUDA graph does, the step here works on fixed addresses, and PyTorch sees nothing of it."""

    def train(folder, steps):
        weight = torch.nn.Parameter(torch.ones(3))
        optimizer = torch.optim.SGD([weight], lr=torch.tensor(0.5), momentum=0.9)
        state = {"w": weight, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)}

        def capture():
            weight.sum().backward()
            optimizer.step()
            tensors = weight, weight.grad, optimizer.state[weight]["momentum_buffer"], optimizer.param_groups[0]["lr"]
            return [tensor.detach().numpy() for tensor in tensors]

        captured = None if is_captured_inside else capture()
        with sk.Run(tmp_path / folder, state, every=2) as run:
            values, gradient, momentum, rate = captured or capture()
            for _ in run.steps(steps):
                gradient[:] = values
                momentum[:] = 0.9 * momentum + gradient
                values -= rate * momentum
                state["scheduler"].step()
        return weight.tolist(), [step.step for step in run.checkpoints]

    train("stopped", 4)
    assert train("stopped", 8) == train("unbroken", 8) == (train("unbroken", 8)[0], [2, 4, 6, 8])


def test_a_rate_that_two_groups_share_is_split_if_the_file_has_two(path):
    def optimizer(*rates):
        return torch.optim.SGD([{"params": [torch.nn.Parameter(torch.ones(1))], "lr": rate} for rate in rates])

    sk.save(optimizer(torch.tensor(1.0), torch.tensor(2.0)), path)
    sk.restore(target := optimizer(shared := torch.tensor(9.0), shared), path)
    assert [float(group["lr"]) for group in target.param_groups] == [1, 2]
