"""`start_from` forks a run."""

import functools
import shutil

import numpy as np
import pytest

import statekeep as sk
from support import assert_same, module
from support.relaunching import Ticks, crash, launch

torch = module("torch")
models = module("support.small_models")


def program(folder, tick, finish_at=None, **options):
    model = models.network()
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "seen": []}
    loader = torch.utils.data.DataLoader(range(8), 2, shuffle=True)
    with sk.Run(folder, state, every=3, **options) as run:
        for _ in run.epochs(2):
            for batch in run.batches(loader):
                tick()
                state["seen"] += batch.tolist()
                models.learn(model, state["optimizer"])
                if run.step == finish_at:
                    run.finish()
    return models.values(state)


def fork_of(source):
    return functools.partial(program, start_from=source)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("as_source", [lambda step: step, lambda step: str(step.path)], ids=["Step", "path"])
def test_a_fork_goes_on_bit_identically_and_leaves_its_source_alone(as_source, tmp_path):
    unbroken = launch(program, tmp_path / "source")
    before, ticks = files_in(tmp_path / "source"), Ticks()
    source = as_source(sk.Run(tmp_path / "source").checkpoints[0])
    assert_same(launch(fork_of(source), tmp_path / "fork", ticks), unbroken)
    assert (ticks.count, sk.Run(tmp_path / "fork").latest.step) == (5, 8)
    assert files_in(tmp_path / "source") == before


def test_a_requeued_fork_goes_on_from_its_own_steps_and_needs_its_source_no_more(tmp_path):
    crash(program, tmp_path / "source", 4)
    fork, ticks = fork_of(tmp_path / "source"), Ticks()
    crash(fork, tmp_path / "fork", 1)
    crash(fork, tmp_path / "fork", 4)
    shutil.rmtree(tmp_path / "source")
    assert_same(launch(fork, tmp_path / "fork", ticks), launch(program, tmp_path / "unbroken"))
    assert ticks.count == 2


def test_a_fork_of_a_finished_run_goes_on(tmp_path):
    launch(functools.partial(program, finish_at=3), tmp_path / "source")
    fork = fork_of(tmp_path / "source")
    crash(fork, tmp_path / "fork", 3)
    assert_same(launch(fork, tmp_path / "fork"), launch(program, tmp_path / "unbroken"))
    launch(program, tmp_path / "source", pytest.fail)


def test_resumed_is_the_step_that_was_forked(tmp_path):
    with sk.Run(tmp_path / "source", {}) as source:
        source.save(7)
    with sk.Run(tmp_path / "fork", {}, start_from=tmp_path / "source") as run:
        assert (run.step, run.resumed.step, run.resumed.path) == (7, 7, source.latest.path)


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("missing", FileNotFoundError, "start_from names nothing"),
        ("empty", sk.CheckpointError, "must be a step of a run"),
        ("weights.safetensors", sk.CheckpointError, "call statekeep.restore before entering"),
        ("weights", sk.CheckpointError, "call statekeep.restore before entering"),
        ("other", sk.MismatchError, "does not fit the run's state"),
    ],
)
def test_a_source_that_cannot_be_forked_is_refused_and_the_folder_stays_usable(name, error, message, tmp_path):
    (tmp_path / "empty").mkdir()
    for saved in ("weights.safetensors", "weights"):
        sk.save({"w": np.ones(2)}, tmp_path / saved)
    with sk.Run(tmp_path / "other", {"w": np.ones(3)}) as run:
        run.save(1)
    state = {"w": np.zeros(2)}
    with pytest.raises(error, match=message), sk.Run(tmp_path / "fork", state, start_from=tmp_path / name):
        pass
    with sk.Run(tmp_path / "fork", state) as run:
        assert (run.resumed, state["w"].tolist()) == (None, [0, 0])


def test_a_fork_of_a_run_that_finished_in_mid_epoch_does_the_rest_of_that_epoch(tmp_path):
    def program(folder, finish_at=None, **options):
        state = {"seen": ""}
        with sk.Run(folder, state, **options) as run:
            for _ in run.epochs(2):
                for letter in run.batches("abcd"):
                    state["seen"] += letter
                    if run.step == finish_at:
                        run.finish()
        return state["seen"]

    assert program(tmp_path / "source", finish_at=1) == "ab"
    assert program(tmp_path / "fork", start_from=tmp_path / "source") == "abcdabcd"
