"""The objects in an optimizer's state come back in a fresh optimizer, and a file chooses no code by naming a class."""

import collections
import dataclasses
import enum
import io
import sys
import types
import typing
from textwrap import TextWrapper

import numpy as np
import pytest
import torch
from torch import nn

import statekeep as sk
from support.optimizers import (
    as_data,
    assert_refused,
    assert_restores_as_torch_does,
    network,
    our_file,
    torch_file,
    train,
)
from support.relaunching import assert_resumes_exactly

pytestmark = pytest.mark.filterwarnings("ignore:.*names classes that statekeep does not know")

BOTH_FILES = pytest.mark.parametrize("to_file", [our_file, torch_file])


class Side(enum.Enum):
    LEFT = 1
    RIGHT = 2


class Span(typing.NamedTuple):
    low: torch.Tensor
    high: float


@dataclasses.dataclass(frozen=True)
class Decay:
    rate: float


class Clock:
    __slots__ = ("ticks",)

    def __init__(self):
        self.ticks = 0


class Projector:
    def __init__(self, width, clock):
        self.basis, self.side, self.clock = torch.randn(2, width).T, Side.RIGHT, clock
        self.span, self.counts = Span(torch.tensor(-1.0), 1.0), np.zeros(2)
        self.past, self.kind = collections.deque(maxlen=2), Decay
        self.calls = collections.defaultdict(int)

    def project(self, grad):
        assert self.side is Side.RIGHT and type(self.counts) is np.ndarray
        self.clock.ticks += 1
        self.calls[self.clock.ticks] += 1
        self.past.append(self.kind(grad.norm().item()))
        low = (grad.float() @ self.basis).clamp(self.span.low, self.span.high)
        return (low @ self.basis.T * sum(each.rate for each in self.past) / self.clock.ticks).to(grad.dtype)


class Projecting(torch.optim.Optimizer):
    """All its projectors share one clock."""

    def __init__(self, parameters, rate=0.5):
        super().__init__(parameters, {"lr": 0.1, "decay": Decay(rate)})

    @torch.no_grad()
    def step(self, closure):
        clock, (group,) = Clock(), self.param_groups
        for parameter in group["params"]:
            slots = self.state[parameter]
            if not slots:
                slots.update(projector=Projector(parameter.shape[-1], clock), sides=[Side.LEFT])
            assert slots["sides"] == [Side.LEFT]
            parameter -= group["lr"] * group["decay"].rate * slots["projector"].project(parameter.grad)


def make(seed, dtype=torch.float32):
    model = network(seed).to(dtype)
    return {"model": model, "optimizer": Projecting(model.parameters(), 0.5 + seed)}


def first_slots(state):
    return state["optimizer"].state[state["model"][0].weight]


def with_slot(value):
    first_slots(state := make(0))["held"] = value
    return state


@pytest.mark.parametrize(("saved_after", "target_after"), [(3, 0), (3, 5), (0, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_goes_on_as_after_load_state_dict(dtype, saved_after, target_after):
    assert_restores_as_torch_does(lambda seed: make(seed, dtype), saved_after=saved_after, target_after=target_after)


def test_they_resume_in_a_run(tmp_path):
    def program(folder, tick):
        with sk.Run(folder, state := make(0), every=2) as run:
            for step in run.batches(range(7)):
                tick()
                train(state, 1, start=step)
        return repr(as_data(state))

    assert_resumes_exactly(program, tmp_path, 3, 3)


@BOTH_FILES
def test_they_survive_a_conversion_and_keep_their_order_in_memory(to_file, path):
    train(saved := make(0), 2)
    sk.restore(fresh := make(1), to_file(saved))
    assert first_slots(fresh)["projector"].basis.stride() == (1, 4)
    sk.convert(to_file(saved), path)
    sk.restore(fresh := make(1), path)
    assert as_data(fresh) == as_data(saved)


def test_load_gives_their_attributes():
    train(saved := make(0), 1)
    loaded = sk.load(our_file(saved))["optimizer"]["state"][0]["projector"]
    assert (loaded["clock"], loaded["side"]) == ({"ticks": 4}, 2)
    assert torch.equal(loaded["basis"], first_slots(saved)["projector"].basis)


def test_each_part_of_a_distributed_checkpoint_has_its_own_objects(tmp_path):
    from torch.distributed import checkpoint

    saved, fresh = make(0), make(1)
    for number, parameter in enumerate(saved["model"].parameters()):
        saved["optimizer"].state[parameter]["decay"] = Decay(number)
    with pytest.warns(UserWarning, match="single process"):
        checkpoint.save(saved["optimizer"].state_dict(), checkpoint_id=tmp_path)
    sk.restore(fresh["optimizer"], tmp_path)
    assert [slots["decay"].rate for slots in fresh["optimizer"].state.values()] == [0, 1, 2, 3]


class Holder:
    def __init__(self, held=None):
        self.held = held


@BOTH_FILES
def test_an_object_that_holds_its_parameter_gets_the_live_one(to_file):
    saved = with_slot(holder := Holder())
    holder.held = saved["model"][0].weight
    sk.restore(fresh := make(1), to_file(saved))
    assert first_slots(fresh)["held"].held is fresh["model"][0].weight


class Stateful(Holder):
    def state_dict(self):
        return {"kept": self.held}

    def load_state_dict(self, state):
        self.held = state["kept"]


@BOTH_FILES
def test_an_object_with_a_state_dict_is_made_too(to_file):
    sk.restore(fresh := make(1), to_file(with_slot(Stateful(3))))
    assert (type(held := first_slots(fresh)["held"]), held.held) == (Stateful, 3)


@pytest.mark.parametrize("wrap", [lambda layer: layer, lambda layer: [layer]], ids=["alone", "in a list"])
def test_one_that_only_its_own_code_can_make_is_filled_or_refused(wrap):
    saved, used = (with_slot(wrap(layer)) for layer in (nn.Linear(2, 2), nn.Linear(2, 2)))
    assert_refused(make(1), our_file(saved), "held +an object that a restore cannot make.*register")
    sk.restore(used, our_file(saved))
    assert as_data(used) == as_data(saved)


def test_one_of_a_registered_class_comes_back():
    class Local(Holder):
        pass

    sk.register(Local, name="tests.local", to_state=lambda local: local.held, from_state=Local)
    sk.restore(fresh := make(1), our_file(with_slot(Holder(Local(torch.eye(2))))))
    assert torch.equal(first_slots(fresh)["held"].held.held, torch.eye(2))


class Unpickled(Holder):
    def __setstate__(self, state):
        raise AssertionError


class Finalized(Holder):
    def __del__(self):
        pass


def in_a_cycle():
    outer = Holder(inner := Holder())
    inner.held = outer
    return outer


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (Unpickled, "Unpickled is made or unpickled by code of its own"),
        (Finalized, "Finalized is made or unpickled by code of its own"),
        (lambda: Holder(print), "builtins.print, which is no class"),
        (lambda: Holder(TextWrapper()), "TextWrapper is not the optimizer's own"),
        (lambda: Holder(torch.Generator()), "Generator is not"),
        (in_a_cycle, "all its attributes"),
    ],
)
def test_what_cannot_be_made_is_not_saved_and_not_restored(value, reason):
    with pytest.raises(sk.UnsupportedValueError, match="optimizer/state/0/held is a .*register"):
        our_file(with_slot(value()))
    assert_refused(make(1), torch_file(with_slot(value())), f"held +an object that a restore cannot make: .*{reason}")


def test_a_class_from_elsewhere_needs_the_programs_word_and_is_never_imported(monkeypatch, tmp_path):
    (tmp_path / "elsewhere.py").write_text("raise AssertionError")
    monkeypatch.syspath_prepend(tmp_path)
    module = types.ModuleType("elsewhere")
    module.Thing = type("Thing", (), {"__module__": "elsewhere"})
    monkeypatch.setitem(sys.modules, "elsewhere", module)
    with torch.serialization.safe_globals([module.Thing]):
        files = [to_file(with_slot(module.Thing())).getvalue() for to_file in (our_file, torch_file)]
        for file in files:
            sk.restore(fresh := make(1), io.BytesIO(file))
            assert type(first_slots(fresh)["held"]) is module.Thing
    for file in files:
        assert_refused(make(1), io.BytesIO(file), "elsewhere.Thing is not .*add_safe_globals")
    monkeypatch.setitem(globals(), "Thing", module.Thing)  # As if the optimizer's module had imported it.
    sk.restore(fresh := make(1), io.BytesIO(files[0]))
    assert type(first_slots(fresh)["held"]) is module.Thing
    monkeypatch.delitem(globals(), "Thing")
    monkeypatch.delitem(sys.modules, "elsewhere")
    assert_refused(make(1), io.BytesIO(files[1]), "elsewhere.Thing is not")


def test_one_outside_the_slots_that_cannot_be_made_is_a_dict_with_a_warning():
    @dataclasses.dataclass
    class Local:
        count: int

    (saved := make(0))["optimizer"].state["shared"]["local"] = Local(2)
    with pytest.warns(sk.CheckpointWarning, match="state/shared/local.* dict of its attributes"):
        sk.restore(fresh := make(1), our_file(saved))
    assert fresh["optimizer"].state["shared"] == {"local": {"count": 2}}


def test_a_name_does_not_lead_through_the_optimizers_module_to_another_class(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(TextWrapper, "__module__", __name__)
        file = torch_file(with_slot(TextWrapper()))
    assert_refused(make(1), file, "objects.TextWrapper is not the optimizer's own")


def test_attributes_that_the_class_no_longer_has_change_nothing(monkeypatch):
    file = our_file(with_slot(Holder(1)))
    monkeypatch.setitem(globals(), "Holder", type("Holder", (), {"__slots__": ("other",), "__module__": __name__}))
    assert_refused(make(1), file, "not those of a Holder")
