"""What a program did to its state's structure comes back. An edit to the program is still refused."""

import collections
import dataclasses
import enum
import types

import numpy as np
import pytest

import statekeep as sk
from support import assert_same, module
from support.relaunching import assert_resumes_exactly, crash, launch

Transition = collections.namedtuple("Transition", "observation reward")


@dataclasses.dataclass(frozen=True)
class Score:
    step: int
    value: float


class Stage(enum.Enum):
    WARM_UP = "warm-up"
    DECAY = "decay"


def check(folder, make, grow, look=lambda state: state):
    """The oracle is the same loop with no run around it. It is resumed twice, so growth passes through a resume."""

    def plain(_folder, _tick):
        state = make()
        for step in range(5):
            grow(state, step)
        return look(state)

    def program(folder, tick):
        state = make()
        with sk.Run(folder, state, every=2) as run:
            for step in run.steps(5):
                tick()
                grow(state, step)
        return look(state)

    assert_resumes_exactly(program, folder, 3, 2, expected=launch(plain, None))


def test_keys_that_were_added_or_removed_come_back_so(tmp_path):
    def grow(state, step):
        state["history"][f"at {step}"] = {"loss": np.random.rand(2)}
        state["history"].pop("placeholder", None)
        state[f"top {step}"] = step

    check(tmp_path, lambda: {"history": {"placeholder": 0, "kept": 1}}, grow)


def test_arrays_and_lists_come_back_with_the_size_and_type_that_they_had_come_to(tmp_path):
    def make():
        return {"long": np.zeros(0), "short": np.ones(9), "cast": np.ones(2, int), "list": [np.ones(1)], "best": None}

    def grow(state, step):
        state.update(long=np.append(state["long"], step), short=state["short"][1:], cast=state["cast"] / 2)
        state["list"].append(np.random.rand(step))
        state["best"] = state["best"] or {"weights": np.random.rand(2)}

    check(tmp_path, make, grow)


def test_an_ordered_dict_comes_back_in_its_order(tmp_path):
    def grow(state, step):
        state["cache"].move_to_end(next(iter(state["cache"])))

    check(tmp_path, lambda: {"cache": collections.OrderedDict((key, np.ones(1)) for key in "abc")}, grow)


def test_items_of_a_buffer_come_back_with_their_classes(tmp_path):
    def grow(state, step):
        state["buffer"].append(Transition(np.random.rand(2), step))
        state["others"] += [Score(step, 0.5), types.SimpleNamespace(step=step), collections.Counter("aab")]

    def look(state):
        return list(state["buffer"]), state["buffer"].maxlen, state["others"]

    check(tmp_path, lambda: {"buffer": collections.deque(maxlen=3), "others": []}, grow, look)


def test_enums_come_back_as_members(tmp_path):
    def grow(state, step):
        state["stages"].append(state["stage"] if step else Stage.WARM_UP)
        if step == 0:
            state["stage"] = state["new"] = Stage.DECAY

    check(tmp_path, lambda: {"stages": [], "stage": None}, grow)


def test_a_tie_that_was_made_comes_back(tmp_path):
    def grow(state, step):
        if step == 0:
            state["target"] = state["online"]
            state["new"] = [state["online"]]
        state["online"] += 1

    check(tmp_path, lambda: {"online": np.zeros(2), "target": np.ones(2)}, grow)


def test_a_tie_that_was_broken_stays_broken(tmp_path):
    def grow(state, step):
        if step == 0:
            state["target"] = state["online"].copy()
        state["online"] += 1

    check(tmp_path, lambda: dict.fromkeys(["online", "target"], np.zeros(2)), grow)


def test_what_is_appended_at_the_top_of_an_epoch_is_there_once(tmp_path):
    def program(folder, tick):
        state = {"w": np.zeros(1), "copies": []}
        with sk.Run(folder, state, every=3) as run:
            for _ in run.epochs(3):
                state["copies"].append(state["w"].copy())
                for _ in run.batches("ab"):
                    tick()
                    state["w"] += 1
        return state["copies"]

    assert_resumes_exactly(program, tmp_path, 3, expected=[np.full(1, value) for value in (0.0, 2.0, 4.0)])


def test_tensors_in_a_grown_list_still_require_grad(tmp_path):
    torch = module("torch")

    def grow(state, step):
        state["prompts"] += [torch.randn(2, requires_grad=True), torch.nn.Parameter(torch.randn(2)), torch.randn(2)]

    def look(state):
        return [(tensor, tensor.requires_grad, tensor.is_leaf) for tensor in state["prompts"]]

    check(tmp_path, lambda: {"prompts": []}, grow, look)


@pytest.mark.parametrize("name", ["running_mean", "weight"], ids=["buffer", "parameter"])
def test_a_models_resized_tensor_comes_back(name, tmp_path):
    torch = module("torch")

    def grow(state, step):
        longer = torch.cat([getattr(state["model"], name).detach(), torch.randn(1)])
        setattr(state["model"], name, torch.nn.Parameter(longer) if name == "weight" else longer)

    def look(state):
        return state["model"].state_dict(keep_vars=True), state["model"].weight.requires_grad

    check(tmp_path, lambda: {"model": torch.nn.BatchNorm1d(2)}, grow, look)


def test_an_added_parameter_group_comes_back_with_its_slots(tmp_path):
    torch, models = module("torch"), module("support.small_models")

    def make():
        model = models.network()
        return {"model": model, "optimizer": torch.optim.Adam(model[2].parameters())}

    def grow(state, step):
        if step == 1:
            state["optimizer"].add_param_group({"params": state["model"][0].parameters(), "lr": 0.1})
        models.learn(state["model"], state["optimizer"])

    check(tmp_path, make, grow, models.values)


def test_requires_grad_and_a_modules_mode_come_back(tmp_path):
    torch, models = module("torch"), module("support.small_models")

    def make():
        model = models.network()
        model[0].requires_grad_(False)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    def grow(state, step):
        if step == 1:
            state["model"][0].weight.requires_grad_(True)
            state["model"][2].bias.requires_grad_(False)
            state["model"][1].eval()
        models.learn(state["model"], state["optimizer"])

    def look(state):
        model = state["model"]
        return model.state_dict(), [p.requires_grad for p in model.parameters()], [m.training for m in model.modules()]

    check(tmp_path, make, grow, look)


def test_a_layer_that_an_edit_has_frozen_stays_frozen(tmp_path):
    models = module("support.small_models")
    for steps, model in enumerate([models.network(), models.network().requires_grad_(False).eval()], 1):
        with sk.Run(tmp_path, {"model": model}) as run:
            list(run.steps(steps))
    assert not any([model.training, *(parameter.requires_grad for parameter in model.parameters())])


def test_jax_arrays_and_keys_that_grew_come_back_as_such(tmp_path):
    jax = module("jax")
    keys = [jax.random.key(seed) for seed in range(5)]

    def grow(state, step):
        state["losses"] = jax.device_put(np.append(state["losses"], np.float32(step)))
        state["arrays"].append(jax.device_put(np.random.rand(2).astype("float32")))
        state["keys"].append(keys[step])

    def look(state):
        arrays = [state["losses"], *state["arrays"], *map(jax.random.key_data, state["keys"])]
        return [(type(array), np.asarray(array)) for array in arrays], [key.dtype for key in state["keys"]]

    check(tmp_path, lambda: {"losses": jax.device_put(np.zeros(0, "float32")), "arrays": [], "keys": []}, grow, look)


@pytest.mark.parametrize(
    ("edit", "name"),
    [
        (lambda state: state.update(w=np.zeros(4)), "w"),
        (lambda state: state.update(ema=np.zeros(3)), "ema"),
        (lambda state: state.pop("w"), "w"),
        (lambda state: state["history"].update(test=0), "history/test"),
        (lambda state: state.update(losses=np.zeros(7)), "losses"),
    ],
    ids=["resized", "added", "removed", "added beside growth", "resized where it grew"],
)
def test_an_edit_is_refused_by_name_and_the_growth_beside_it_is_not_blamed(edit, name, tmp_path):
    def program(folder, tick, edit=lambda state: None):
        state = {"w": np.zeros(3), "losses": np.zeros(0), "history": {"train": 0}}
        edit(state)
        with sk.Run(folder, state, every=2) as run:
            for step in run.steps(3):
                tick()
                state["losses"], state["history"]["val"] = np.append(state["losses"], step), step
        return state["losses"]

    crash(program, tmp_path, 2)
    with pytest.raises(sk.MismatchError) as caught:
        program(tmp_path, None, edit)
    assert [line.split()[0] for line in str(caught.value).splitlines()[1:-1]] == [name]
    assert_same(launch(program, tmp_path), np.arange(3.0))
