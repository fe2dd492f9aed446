"""What only a real GPU can show. `STATEKEEP_DEVICE=cpu` runs most of it without one, to keep the tests sound."""

import os
import signal

import pytest

import statekeep as sk
from statekeep.runtime.buffers import BLOCK
from support import SUPPORT, assert_same, flip, module, python, raw_bytes

torch = module("torch")

DEVICE = os.environ.get("STATEKEEP_DEVICE", "cuda")
pytestmark = pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="there is no GPU")
only_on_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="it needs CUDA itself")


def tensors():
    torch.manual_seed(0)
    dtypes = torch.float64, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int8, torch.bool, torch.complex64
    state = {str(dtype): (torch.randn(1001, 33) * 9).to(dtype) for dtype in dtypes}
    state |= {"large": torch.randn(37 * BLOCK // 4 + 1), "scalar": torch.tensor(2.5), "empty": torch.ones(0, 3)}
    state |= {"transposed": torch.randn(5000, 4001).T, "conjugate": torch.randn(99, dtype=torch.complex64).conj()}
    return state | {"channels last": torch.randn(8, 3, 9, 9).to(memory_format=torch.channels_last)}


def moved(state, device):
    return {name: tensor.to(device, copy=True) for name, tensor in state.items()}


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(
    ("name", "compression"), [("file", False), ("file", True), ("folder/", False), ("a.pt", False)]
)
def test_tensors_make_the_round_trip(background, name, compression, tmp_path):
    path, state = f"{tmp_path}/{name}", moved(tensors(), DEVICE)
    pending = sk.save(state, path, background=background, compression=compression)
    for tensor in state.values():
        tensor.zero_()
    if pending:
        pending.result()
    assert_same(sk.load(path), tensors())
    sk.restore(state, path)
    assert_same(moved(state, "cpu"), tensors())
    with torch.inference_mode():
        loaded = sk.load(path, device=DEVICE)
    assert {tensor.device.type for tensor in loaded.values()} == {DEVICE}
    assert_same(moved(loaded, "cpu"), tensors())


def test_damage_is_found_on_the_way_in(path):
    sk.save(state := moved(tensors(), DEVICE), path)
    flip(path, -BLOCK)
    with pytest.raises(sk.CorruptCheckpointError):
        sk.restore(state, path)


@only_on_cuda
@pytest.mark.parametrize("background", [False, True])
def test_a_save_sees_work_that_is_still_queued_on_another_stream(background, path):
    weights, busy = torch.zeros(BLOCK, device=DEVICE), torch.eye(4096, device=DEVICE)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(200):
            busy = busy @ busy
        weights.add_(busy[0, 0])
    stream = torch.cuda.current_stream()
    if pending := sk.save(weights, path, background=background):
        pending.result()
    assert sk.load(path).eq(1).all()
    assert torch.cuda.current_stream() == stream


@only_on_cuda
def test_the_staging_buffer_is_pinned(path):
    from statekeep.api import background

    background.free_spare_buffers()
    sk.save(torch.ones(BLOCK, device=DEVICE), path, background=True).result()
    (buffer,) = background._state.spare_buffers
    assert torch.frombuffer(buffer.memory, dtype=torch.uint8).is_pinned()


@pytest.mark.parametrize("kind", ["fused", "mixed", pytest.param("graph", marks=only_on_cuda)])
def test_a_killed_run_ends_as_an_unbroken_one(kind, tmp_path):
    script = SUPPORT / "gpu_job.py"
    python(script, tmp_path / "unbroken", DEVICE, kind)
    assert python(script, tmp_path / "killed", DEVICE, kind, 8, check=False).returncode == -signal.SIGKILL
    assert "resumed from step 6" in python(script, tmp_path / "killed", DEVICE, kind).stderr
    assert raw_bytes.read(tmp_path / "killed.end") == raw_bytes.read(tmp_path / "unbroken.end")
