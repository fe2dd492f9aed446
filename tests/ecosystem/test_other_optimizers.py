"""The optimizers of pytorch_optimizer, torchao and bitsandbytes, against `torch.save` and `load_state_dict`."""

import itertools

import bitsandbytes
import pytest
import pytorch_optimizer
import torch
import torchao.optim

import statekeep as sk
from support.optimizers import as_data, assert_restores_as_torch_does, network, our_file, torch_file, train
from support.relaunching import assert_resumes_exactly

# Each has something that PyTorch's own lack: a counter, a layout, a queue, or slots of other shapes, orders or dtypes.
PLAIN = ["AdaFactor", "AdaShift", "DAdaptAdam", "FlashAdamW", "Lion", "MADGRAD", "Prodigy", "ROSE", "SCION", "SM3"]
PLAIN += ["SOAP", "SPAM", "SPlus", "ScheduleFreeAdamW", "Shampoo", "StableSPAM"]
WRAPPERS = ["Lookahead", "Magma", "OrthoGrad", "ScheduleFreeWrapper", "TRAC"]
SHARPNESS_AWARE = ["SAM", "LookSAM"]


def maker(name, base=torch.optim.Adam, dtype=torch.float32):
    def make(seed):
        cls, parameters = getattr(pytorch_optimizer, name), (model := network(seed).to(dtype)).parameters()
        if name in SHARPNESS_AWARE:
            return {"model": model, "optimizer": cls(parameters, base)}
        return {"model": model, "optimizer": cls(base(parameters) if name in WRAPPERS else parameters)}

    return make


@pytest.mark.filterwarnings("ignore:(?s).*names classes that statekeep does not know.*LMONorm")
@pytest.mark.parametrize(("saved_after", "target_after"), [(3, 0), (3, 6), (0, 2)])
@pytest.mark.parametrize("name", [*PLAIN, *WRAPPERS, *SHARPNESS_AWARE])
def test_pytorch_optimizer(name, saved_after, target_after):
    assert_restores_as_torch_does(maker(name), saved_after=saved_after, target_after=target_after)


@pytest.mark.parametrize("name", ["AdaFactor", "FlashAdamW", "Lookahead", "SAM"])
def test_slots_of_another_dtype_than_their_parameters(name):
    assert_restores_as_torch_does(maker(name, dtype=torch.bfloat16))


@pytest.mark.parametrize("to_file", [our_file, torch_file])
@pytest.mark.parametrize("name", [*WRAPPERS, *SHARPNESS_AWARE])
def test_a_wrapper_around_another_optimizer_changes_nothing(name, to_file):
    train(saved := maker(name)(0), 2)
    before = as_data(fresh := maker(name, torch.optim.SGD)(1))
    with pytest.raises(sk.MismatchError, match="other settings"):
        sk.restore(fresh, to_file(saved))
    assert as_data(fresh) == before


WITH_OBJECTS = {
    "APOLLO": {"rank": 2, "update_proj_gap": 2, "scale": 0.5, "projection_type": "std"},
    "Conda": {"update_proj_gap": 5},
    "Fira": {"rank": 2, "update_proj_gap": 5, "scale": 0.5, "projection_type": "std"},
    "GaLore": {"rank": 2, "update_proj_gap": 5, "scale": 0.5, "projection_type": "full"},
    "ScalableShampoo": {"block_size": 4, "start_preconditioning_step": 1, "preconditioning_compute_steps": 2},
}


def with_objects(name):
    def make(seed):
        group = {"params": (model := network(seed)).parameters(), **WITH_OBJECTS[name]}
        return {"model": model, "optimizer": getattr(pytorch_optimizer, name)([group], **WITH_OBJECTS[name])}

    return make


@pytest.mark.filterwarnings("ignore:.*names classes that statekeep does not know")
@pytest.mark.parametrize("target_after", [0, 6])
@pytest.mark.parametrize("name", WITH_OBJECTS)
def test_slots_that_are_objects(name, target_after):
    train(state := with_objects(name)(0), 1)
    assert "<class 'pytorch_optimizer." in repr(as_data(state["optimizer"].state_dict()["state"]))
    assert_restores_as_torch_does(with_objects(name), target_after=target_after)


@pytest.mark.parametrize("name", ["GaLore", "ScalableShampoo"])
def test_such_slots_resume_in_a_run(name, tmp_path):
    assert_resumes_in_a_run(with_objects(name), as_data, tmp_path)


def assert_resumes_in_a_run(make, describe, folder):
    def program(folder, tick):
        with sk.Run(folder, state := make(0), every=2) as run:
            for step in run.batches(range(7)):
                tick()
                train(state, 1, start=step)
        return repr(describe(state))

    assert_resumes_exactly(program, folder, 3, 3)


@pytest.mark.parametrize("name", ["Lookahead", "ScheduleFreeWrapper", "SAM", "SOAP", "SPAM"])
def test_they_resume_in_a_run(name, tmp_path):
    assert_resumes_in_a_run(maker(name), as_data, tmp_path)


def low_bit_state(state):
    """The model, and each slot's class and inner tensors."""

    def parts(slot):
        names = slot.__tensor_flatten__()[0] if hasattr(slot, "__tensor_flatten__") else ()
        return [type(slot).__name__, slot.dtype, *(getattr(slot, name) for name in names)] if names else slot

    slots = [state["optimizer"].state[parameter] for parameter in state["model"].parameters()]
    return as_data([state["model"], [{key: parts(each[key]) for key in sorted(each)} for each in slots]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("cls", "mark"),
    [
        (torchao.optim.Adam8bit, "OptimState8bit"),
        (torchao.optim.AdamW4bit, "OptimState4bit"),
        (torchao.optim.AdamWFp8, "OptimStateFp8"),
        (bitsandbytes.optim.AdamW8bit, "torch.uint8"),
        (bitsandbytes.optim.Lion8bit, "torch.uint8"),
    ],
)
def test_low_bit_slots_come_back_bit_for_bit(cls, mark, dtype, tmp_path):
    def make(seed):
        model = network(seed, width=1024).to(dtype)  # Smaller slots are not quantized.
        return {"model": model, "optimizer": cls(model.parameters())}

    with torch.compiler.set_stance("force_eager"):
        train(saved := make(0), 2)
        assert mark in repr(low_bit_state(saved))
        for to_file, steps in itertools.product([our_file, torch_file], [0, 1]):
            train(target := make(1), steps)
            sk.restore(target, to_file(saved))
            assert low_bit_state(target) == low_bit_state(saved)
        assert_resumes_in_a_run(make, low_bit_state, tmp_path)
