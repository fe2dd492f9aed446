"""What PyTorch's `load_state_dict` takes, a restore takes. What would not train afterwards changes nothing."""

import collections
import io
import itertools
import warnings

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils

import statekeep as sk
from statekeep.adapters.torch.optimizer import private
from support.optimizers import (
    as_data,
    assert_refused,
    assert_restores_as_torch_does,
    load_with_torch,
    network,
    our_file,
    torch_file,
    train,
)
from support.relaunching import assert_resumes_exactly

pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step", "ignore:.*scheduler.step")


def classes_in(module, base):
    found = {name: cls for name, cls in vars(module).items() if isinstance(cls, type) and issubclass(cls, base)}
    return {name: cls for name, cls in found.items() if cls is not base and name[0] != "_"}


OPTIMIZERS = classes_in(torch.optim, torch.optim.Optimizer)
OPTIONS = {"SGD": {"momentum": 0.9}, "RMSprop": {"momentum": 0.5, "centered": True}, "LBFGS": {"max_iter": 2}}
BOTH_FILES = pytest.mark.parametrize("to_file", [our_file, torch_file])


def with_optimizer(cls, width=6, **options):
    def make(seed):
        model = network(seed, width)
        parameters = [each for each in model.parameters() if each.ndim == 2 or cls.__name__ != "Muon"]
        lr = 0.01 * (seed + 1)
        return {"model": model, "optimizer": cls(parameters, lr=lr, **OPTIONS.get(cls.__name__, {}), **options)}

    return make


def trained(make, steps=3):
    train(state := make(0), steps)
    return state


@pytest.mark.parametrize(("saved_after", "target_after"), [(3, 0), (3, 5), (0, 2)])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_of_pytorchs(name, saved_after, target_after):
    assert_restores_as_torch_does(with_optimizer(OPTIMIZERS[name]), saved_after=saved_after, target_after=target_after)


class Decay:
    def __init__(self, rate):
        self.rate = rate

    def __call__(self, step):
        return self.rate**step


def two_schedulers(optimizer):
    return [lr_scheduler.ConstantLR(optimizer, total_iters=2), lr_scheduler.CosineAnnealingLR(optimizer, 9)]


SCHEDULERS = {
    "ChainedScheduler": lambda cls, optimizer: cls(two_schedulers(optimizer)),
    "ConstantLR": (),
    "CosineAnnealingLR": (5,),
    "CosineAnnealingWarmRestarts": (2, 2),
    "CyclicLR": (0.001, 0.1, 2),
    "ExponentialLR": (0.9,),
    "LambdaLR": lambda cls, optimizer: cls(optimizer, Decay(optimizer.defaults["lr"] * 20)),
    "LinearLR": (),
    "MultiStepLR": ([2, 5, 5],),
    "MultiplicativeLR": (lambda _: 0.9,),
    "OneCycleLR": (0.1, 20),
    "PolynomialLR": (9,),
    "ReduceLROnPlateau": ("min", 0.5, 1),
    "SequentialLR": lambda cls, optimizer: cls(optimizer, two_schedulers(optimizer), [4]),
    "StepLR": (2,),
    "SWALR": (0.001, 5),
}


def with_scheduler(name, rate=float):
    def make(seed):
        state, how = with_optimizer(torch.optim.SGD)(seed), SCHEDULERS[name]
        for group in state["optimizer"].param_groups:
            group["lr"] = rate(group["lr"])
        cls = getattr(lr_scheduler, name, None) or getattr(swa_utils, name)
        return {**state, "scheduler": how(cls, state["optimizer"]) if callable(how) else cls(state["optimizer"], *how)}

    return make


@pytest.mark.filterwarnings("ignore:(?s).*does not know.*builtins.getattr")  # An older SWALR pickles a method.
@pytest.mark.parametrize(("saved_after", "target_after"), [(3, 0), (0, 2)])
@pytest.mark.parametrize("name", [*classes_in(lr_scheduler, lr_scheduler.LRScheduler), "SWALR"])
def test_every_scheduler_of_pytorchs(name, saved_after, target_after):
    assert_restores_as_torch_does(with_scheduler(name), saved_after=saved_after, target_after=target_after)


@pytest.mark.parametrize(("name", "rate"), [("StepLR", float), ("SequentialLR", float), ("SequentialLR", torch.tensor)])
def test_a_file_of_an_older_pytorch_lacks_newer_keys(name, rate):
    state = torch.load(torch_file(unbroken := trained(make := with_scheduler(name, rate))))
    for key in ("maximize", "foreach", "differentiable", "fused", "nesterov"):
        del state["optimizer"]["param_groups"][0][key]
    for scheduler in (state["scheduler"], *state["scheduler"].get("_schedulers", ())):
        scheduler.pop("_is_initial", None)
        scheduler.pop("_get_lr_called_within_step", None)
        scheduler["verbose"] = False
    torch.save(state, file := io.BytesIO())
    load_with_torch(reference := make(1), file)
    file.seek(0)
    sk.restore(restored := make(1), file)
    assert as_data(restored) == as_data(reference)
    for each in (unbroken, restored):  # PyTorch 2.6 ties the rate to the schedule's, and its own loading unties them.
        train(each, 3)
    assert as_data(restored)["model"] == as_data(unbroken)["model"]


@BOTH_FILES
def test_keys_that_a_scheduler_adds_may_be_on_either_side(to_file):
    plain, scheduled = trained(with_optimizer(torch.optim.SGD)), trained(with_scheduler("OneCycleLR"))
    files = to_file(plain), to_file(scheduled)
    sk.restore(plain["optimizer"], files[1], root="optimizer")
    assert as_data(plain["optimizer"]) == as_data(scheduled["optimizer"])
    sk.restore(scheduled["optimizer"], files[0], root="optimizer")
    train(scheduled, 1)


def test_another_scheduler_is_a_mismatch():
    assert_refused(with_scheduler("CosineAnnealingLR")(1), our_file(trained(with_scheduler("StepLR"))), "T_max")


@BOTH_FILES
def test_each_optimizer_into_each_other_is_refused_or_trains(to_file):
    names, taken = [name for name in OPTIMIZERS if name != "Muon"], set()
    files = {name: to_file(trained(with_optimizer(OPTIMIZERS[name]), 1)) for name in names}
    for saved, wanted in itertools.permutations(names, 2):
        before = as_data(target := with_optimizer(OPTIMIZERS[wanted])(1))
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", sk.CheckpointWarning)
                sk.restore(target, io.BytesIO(files[saved].getvalue()))
        except sk.MismatchError:
            assert as_data(target) == before
        else:
            train(target, 1)
            taken.add((saved, wanted))
    # Without a class's name, RAdam's state is that of an Adam from before amsgrad.
    unnamed = {("RAdam", "Adam"), ("RAdam", "AdamW")} if to_file is torch_file else set()
    assert taken == {("Adam", "AdamW"), ("AdamW", "Adam"), *unnamed}


@BOTH_FILES
def test_parameters_that_are_grouped_otherwise_are_a_mismatch(to_file):
    def split_at(cut):
        parameters = list((model := network(0)).parameters())
        groups = [{"params": parameters[:cut]}, {"params": parameters[cut:], "lr": 0.5}]
        return {"model": model, "optimizer": torch.optim.Adam(groups)}

    assert_refused(split_at(1), to_file(split_at(2)), "grouped otherwise")


def test_another_class_name_alone_warns():
    saved, fresh = trained(with_optimizer(torch.optim.Adam)), with_optimizer(torch.optim.AdamW)(1)
    with pytest.warns(sk.CheckpointWarning, match="optimizer for Adam, and the target's optimizer is AdamW"):
        sk.restore(fresh, our_file(saved))
    assert as_data(fresh["optimizer"].state_dict()["state"]) == as_data(saved["optimizer"].state_dict()["state"])


def test_the_error_names_the_settings_and_its_advice_keeps_the_weights():
    saved, fresh = trained(with_optimizer(torch.optim.SGD)), with_optimizer(torch.optim.Adam)(1)
    message = r"only the file's SGD has dampening, .*only the target's Adam has amsgrad, betas, eps\n.*\"optimizer/\*\""
    assert_refused(fresh, our_file(saved), message)
    sk.restore(fresh, our_file(saved), exclude="optimizer/*")
    assert as_data(fresh["model"]) == as_data(saved["model"])
    assert not fresh["optimizer"].state


class Odd(torch.optim.Optimizer):
    """It has each kind of state that PyTorch's own lack."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.count, self.losses = 0, torch.zeros(0)

    @torch.no_grad()
    def step(self, closure):
        self.count += 1
        self.losses = torch.cat([self.losses, closure().reshape(1)])
        self.state["shared"]["norm"] = self.state["shared"].get("norm", 0) + self.losses.sum()
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            group["scale"] = group.get("scale", 1.0) * torch.tensor(0.9)
            for parameter in group["params"]:
                slots, grad = self.state[parameter], parameter.grad.reshape(len(parameter), -1)
                slots.setdefault("basis", torch.randn(grad.shape[1], 2).T)
                slots["exp_avg"] = slots.get("exp_avg", 0) * 0.9 + grad @ slots["basis"].T
                slots.setdefault("past", []).append(grad.norm())
                rate = group["lr"] * group["scale"] / (group["step"] + self.count + self.state["shared"]["norm"])
                parameter -= (rate * sum(slots["past"]) * slots["exp_avg"] @ slots["basis"]).view_as(parameter)

    def state_dict(self):
        return {**super().state_dict(), "count": self.count, "losses": self.losses}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.count, self.losses = state["count"], state["losses"]


class OwnLayout(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.sums = {}

    @torch.no_grad()
    def step(self, closure):
        for number, parameter in enumerate(self.param_groups[0]["params"]):
            self.sums[number] = self.sums.get(number, 0) + parameter.grad
            parameter -= 0.01 * self.sums[number]

    def state_dict(self):
        return {"sums": self.sums}

    def load_state_dict(self, state):
        self.sums = dict(state["sums"])


class Combined(torch.optim.Optimizer):
    def __init__(self, parameters, lr, second=torch.optim.SGD):
        self.members = [torch.optim.Adam(parameters[:2], lr), second(parameters[2:], lr)]

    @property
    def param_groups(self):
        return [group for member in self.members for group in member.param_groups]

    def zero_grad(self):
        for member in self.members:
            member.zero_grad()

    def step(self, closure):
        for member in self.members:
            member.step()

    def state_dict(self):
        return [member.state_dict() for member in self.members]

    def load_state_dict(self, state):
        for member, own in zip(self.members, state, strict=True):
            member.load_state_dict(own)


class SlotsElsewhere(torch.optim.Adam):
    """As many a Lookahead reports them."""

    def state_dict(self):
        state = super().state_dict()
        return {"fast_state": state["state"], "param_groups": state["param_groups"]}

    def load_state_dict(self, state):
        super().load_state_dict({"state": state["fast_state"], "param_groups": state["param_groups"]})


class Counting(torch.optim.Adam):
    """Its hooks carry a counter."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, lr)
        self.count = 0
        self.register_step_post_hook(lambda self, *_: setattr(self, "count", self.count + 1))
        self.register_state_dict_post_hook(lambda self, state: {**state, "count": self.count})
        self.register_load_state_dict_pre_hook(lambda self, state: setattr(self, "count", state.pop("count")))


@pytest.mark.parametrize(("saved_after", "target_after"), [(3, 0), (3, 5), (0, 2)])
@pytest.mark.parametrize("cls", [Odd, OwnLayout, Combined, SlotsElsewhere, Counting])
def test_counters_layouts_and_odd_slots(cls, saved_after, target_after):
    assert_restores_as_torch_does(with_optimizer(cls), saved_after=saved_after, target_after=target_after)


@pytest.mark.parametrize("cls", [Odd, OwnLayout, Combined, SlotsElsewhere, Counting])
def test_such_an_optimizer_resumes_in_a_run(cls, tmp_path):
    def program(folder, tick):
        with sk.Run(folder, state := with_optimizer(cls)(0), every=2) as run:
            for step in run.batches(range(7)):
                tick()
                train(state, 1, start=step)
        return repr(as_data(state))

    assert_resumes_exactly(program, tmp_path, 3, 3)


@BOTH_FILES
def test_a_slot_keeps_its_order_in_memory(to_file):
    saved, fresh = trained(with_optimizer(Odd)), with_optimizer(Odd)(1)
    sk.restore(fresh, to_file(saved))
    assert fresh["optimizer"].state[fresh["model"][0].weight]["basis"].stride() == (1, 2)


def test_odd_slots_of_other_parameters_are_a_mismatch():
    wider = with_optimizer(Odd, width=7)(1)["optimizer"]
    message = r"parameter with shape \(6, 4\) in the file, \(7, 4\)"
    assert_refused(wider, our_file(trained(with_optimizer(Odd))), message, root="optimizer")


@BOTH_FILES
def test_a_counter_that_the_file_lacks_changes_nothing(to_file):
    saved = trained(with_optimizer(torch.optim.Adam))
    assert_refused(with_optimizer(Counting)(1), to_file(saved), "optimizer/count +missing from the file")


@BOTH_FILES
def test_each_member_of_a_combined_optimizer_must_fit(to_file):
    other = with_optimizer(Combined, second=torch.optim.RMSprop)(1)
    assert_refused(other, to_file(trained(with_optimizer(Combined))), "1/param_groups +other settings")


@pytest.mark.parametrize("cls", [Odd, OwnLayout, SlotsElsewhere])
def test_state_that_goes_by_position_cannot_follow_names(cls):
    backwards = cls(list((model := network(1)).parameters())[::-1], 0.1)
    assert_refused({"model": model, "optimizer": backwards}, our_file(trained(with_optimizer(cls))), "positions")


def test_what_load_state_dict_would_mangle_is_kept():
    saved, fresh = (with_optimizer(torch.optim.SGD)(seed) for seed in (0, 1))
    slots = {"side": "left", "seen": [torch.tensor([2**40 + 1])], "last": collections.deque([torch.ones(1)], 2)}
    saved["optimizer"].state[saved["model"][0].bias].update(slots)
    sk.restore(fresh, our_file(saved))
    assert as_data(fresh["optimizer"].state[fresh["model"][0].bias]) == as_data(slots)


def test_what_a_hook_puts_in_a_slot_stays_there():
    def reset(optimizer):
        for slots in optimizer.state.values():
            slots["seen"] = torch.zeros(1)

    saved, fresh = (with_optimizer(torch.optim.SGD)(seed) for seed in (0, 1))
    saved["optimizer"].state[saved["model"][0].bias]["seen"] = torch.tensor([7])
    fresh["optimizer"].register_load_state_dict_post_hook(reset)
    sk.restore(fresh, our_file(saved))
    assert as_data(fresh["optimizer"].state[fresh["model"][0].bias]["seen"]) == as_data(torch.zeros(1))


def test_slots_that_share_memory_in_the_target_alone_are_parted():
    saved, used = trained(with_optimizer(torch.optim.Adam)), trained(with_optimizer(torch.optim.Adam), 1)
    slots = used["optimizer"].state[used["model"][0].bias]
    slots["exp_avg_sq"] = slots["exp_avg"]
    sk.restore(used, our_file(saved))
    assert as_data(used) == as_data(saved)


def one_layer_into_two(optimizer, state):
    """As in PyTorch's own documentation of the hook."""
    groups = [{**state["param_groups"][0], "params": [0, 1, 2, 3]}]
    slots = {at: {key: slot.clone() for key, slot in state["state"][at % 2].items()} for at in range(4)}
    return {"state": slots, "param_groups": groups}


def renaming(optimizer, state):
    for slots in state["state"].values():
        slots["exp_avg_sq"] = slots.pop("exp_inf")
    state["param_groups"][0]["amsgrad"] = False


def widening(optimizer, state):
    for slots in state["state"].values():
        slots.update({key: torch.cat([slot, slot]) for key, slot in slots.items() if slot.ndim})


@BOTH_FILES
@pytest.mark.parametrize(
    ("cls", "make_model", "hook"),
    [
        (torch.optim.Adam, lambda: nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), one_layer_into_two),
        (torch.optim.Adamax, lambda: nn.Linear(2, 2), renaming),
        (torch.optim.Adam, lambda: nn.Linear(2, 4), widening),
    ],
)
def test_load_hooks_that_rename_or_resize(cls, make_model, hook, to_file):
    (model := nn.Linear(2, 2))(torch.ones(2)).sum().backward()
    (optimizer := cls(model.parameters())).step()
    saved = {"optimizer": optimizer}
    reference, restored, unfit = ({"optimizer": torch.optim.Adam(make_model().parameters())} for _ in range(3))
    for state in (reference, restored):
        state["optimizer"].register_load_state_dict_pre_hook(hook)
    load_with_torch(reference, torch_file(saved))
    sk.restore(restored, to_file(saved))
    assert as_data(restored) == as_data(reference)

    unfit["optimizer"].register_load_state_dict_pre_hook(lambda self, _: self.param_groups[0].update(lr=5))
    assert_refused(unfit, to_file(saved), "does not fit")


def test_a_hook_that_goes_by_param_names_sees_the_files():
    def by_name(optimizer, state):
        stored, own = state["param_groups"][0]["param_names"], optimizer.param_groups[0]["param_names"]
        state["state"] = {at: state["state"][stored.index(name)] for at, name in enumerate(own)}

    first, second = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    (first.sum() + 2 * second.sum()).backward()
    (saved := torch.optim.Adam([("first", first), ("second", second)])).step()
    (swapped := torch.optim.Adam([("second", second), ("first", first)])).register_load_state_dict_pre_hook(by_name)
    sk.restore({"optimizer": swapped}, torch_file({"optimizer": saved}))
    assert as_data(swapped.state[first]) == as_data(saved.state[first])


def test_pytorch_still_keeps_its_load_hooks_there():
    (optimizer := torch.optim.SGD(network(0).parameters())).register_load_state_dict_pre_hook(renaming)
    assert private.load_pre_hooks(optimizer) == [renaming]


def test_the_optimizer_of_a_lazy_model():
    def make(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.LazyLinear(6), nn.LazyLinear(2))
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    assert_restores_as_torch_does(make)
