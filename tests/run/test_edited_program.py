"""Resuming after a change to the code: settings, `strict`, `rename` and `metadata`."""

import collections
import copy
import re

import numpy as np
import pytest

import statekeep as sk
from support import assert_same, module

torch = module("torch")
models = module("support.small_models")


def build(*layers):
    """Each layer is a name, or a name and its two sizes."""
    sized = [(layer, 2, 2) if isinstance(layer, str) else layer for layer in layers]
    model = torch.nn.Sequential(collections.OrderedDict((name, torch.nn.Linear(*sizes)) for name, *sizes in sized))
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def by_name(state):
    """Each parameter's values and slots."""
    slots = state["optimizer"].state
    return copy.deepcopy({name: (p.data, dict(slots.get(p, {}))) for name, p in state["model"].named_parameters()})


def train(folder, state, steps, **options):
    """Returns the parameters as the first item finds them, and as the last leaves them."""
    found = []
    with sk.Run(folder, state, **options) as run:
        for _ in run.steps(steps):
            found.append(by_name(state))
            models.learn(state["model"], state["optimizer"])
    return found[0], by_name(state)


def logged(caplog, heading):
    """The rows under each such heading, by their names."""
    tables = [message.splitlines()[1:] for message in caplog.messages if heading in message]
    return {name: rest for table in tables for name, _, rest in (row.strip().partition(" ") for row in table)}


def test_a_setting_that_is_changed_before_the_first_loop_is_kept(tmp_path, caplog):
    state = build("body")
    train(tmp_path, state, 2)
    with sk.Run(tmp_path, again := build("body")) as run:
        again["optimizer"].param_groups[0]["lr"] = 0.5
        for _ in run.steps(3):
            assert_same(by_name(again), by_name(state))
    assert sk.load(tmp_path)["optimizer"]["param_groups"][0]["lr"] == 0.5
    assert list(logged(caplog, "keeping what the program changed")) == ["optimizer/param_groups/0/lr"]


def test_a_setting_that_every_launch_makes_before_its_first_loop_does_not_undo_training(tmp_path):
    for steps in (2, 3):
        with sk.Run(tmp_path, state := {"rate": None}) as run:
            state["rate"] = 8.0
            for _ in run.steps(steps):
                state["rate"] /= 2
    assert state["rate"] == 1


def test_without_strict_what_remains_keeps_its_weights_and_slots_and_the_rest_is_logged(tmp_path, caplog):
    _, saved = train(tmp_path, build("old", "body", "head"), 2)
    state = build("body", "new", ("head", 2, 3))
    fresh = by_name(state)
    found, _ = train(tmp_path, state, 3, strict=False)
    assert_same(found, {name: saved[name] if name.startswith("body") else fresh[name] for name in fresh})
    rows = logged(caplog, "not restored")
    expected = {f"model/{layer}.{name}" for layer in ("old", "new", "head") for name in ("weight", "bias")}
    assert {name for name in rows if not name.startswith("optimizer")} == expected
    assert "missing from the file" in rows["model/new.bias"]
    assert "not in the target" in rows["model/old.bias"]
    assert not [row for row in rows.items() if "body" in str(row)]


def test_the_steps_after_a_partial_resume_hold_everything(tmp_path, caplog):
    train(tmp_path, build("body"), 2)
    _, saved = train(tmp_path, build("body", "new"), 3, strict=False)
    caplog.clear()
    found, saved_again = train(tmp_path, build("body", "new"), 4, strict=False)
    assert_same(found, saved)
    assert "not restored" not in caplog.text
    assert_same(train(tmp_path, build("body", "new"), 5)[0], saved_again)


def test_rename_moves_weights_and_slots_and_leaves_a_step_that_fits_alone(tmp_path):
    """Applied a second time, this one would give `new_new_body`."""
    _, saved = train(tmp_path, build("body", "head"), 2)
    expected = {name.replace("body", "new_body"): entry for name, entry in saved.items()}
    for steps in (3, 4):
        found, saved = train(tmp_path, build("new_body", "head"), steps, rename={"body": "new_body"})
        assert_same(found, expected)
        expected = saved
    assert "model/new_body.weight" in sk.open(tmp_path)


def test_a_mismatch_suggests_only_what_a_run_can_do_and_each_suggestion_works(tmp_path):
    _, saved = train(tmp_path, build("body"), 2)
    with pytest.raises(sk.MismatchError) as caught:
        train(tmp_path, build("trunk"), 3)
    advice = str(caught.value).splitlines()[-1]
    assert re.findall(r"(\w+)=", advice) == ["rename", "strict"]
    pattern, replacement = re.search(r'rename=\{r"(.*?)": "(.*?)"\}', advice).groups()
    found, _ = train(tmp_path, build("trunk"), 3, rename={pattern: replacement})
    assert_same(found, {name.replace("body", "trunk"): entry for name, entry in saved.items()})
    state = build("trunk")
    fresh = by_name(state)
    assert_same(train(tmp_path, state, 3, resume=2, strict=False)[0], fresh)


def test_a_state_that_moved_under_a_key_is_told_to_rename_since_a_run_has_no_root(tmp_path):
    with sk.Run(tmp_path, {"net": {"a": np.ones(1), "b": np.ones(2)}}) as run:
        run.save(1)
    state = {"a": np.zeros(1), "b": np.zeros(2)}
    with pytest.raises(sk.MismatchError, match=re.escape('pass rename={r"^net/": ""} to Run')), sk.Run(tmp_path, state):
        pass
    with sk.Run(tmp_path, state, rename={r"^net/": ""}):
        assert_same(state, {"a": np.ones(1), "b": np.ones(2)})


def test_a_changed_loader_is_refused_and_without_strict_starts_a_new_pass(tmp_path, caplog):
    with sk.Run(tmp_path, {}) as run:
        list(run.batches("abcd", until=2))
    with pytest.raises(sk.MismatchError, match="length was 4.*strict=False"), sk.Run(tmp_path, {}) as run:
        list(run.batches("vwxyz", until=4))
    with sk.Run(tmp_path, {}, strict=False) as run:
        assert list(run.batches("vwxyz", until=4)) == ["v", "w"]
    assert "its position is not restored" in caplog.text


def test_metadata_is_recorded_and_never_restored_and_a_resume_logs_what_differs(tmp_path, caplog):
    first = {"seed": 1, "optimizer": {"lr": 0.1, "name": "adam"}, "gone": True}
    second = {"seed": 1, "optimizer": {"lr": 0.2, "name": "adam"}, "new": "x"}
    for steps, metadata in enumerate([first, first, given := copy.deepcopy(second)], 1):
        assert "metadata differs" not in caplog.text
        with sk.Run(tmp_path, {}, metadata=metadata) as run:
            list(run.steps(steps))
    assert given == second
    assert [sk.open(step).metadata for step in run.checkpoints] == [first, first, second]
    assert {name: row.strip() for name, row in logged(caplog, "metadata differs").items()} == {
        "optimizer/lr": "was 0.1, and is 0.2",
        "gone": "was True, and is absent",
        "new": "was absent, and is 'x'",
    }
