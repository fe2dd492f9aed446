"""Three ranks whose states differ with nothing to mark it. Each check is a function that every rank runs."""

import collections
import contextlib
import functools
import itertools
import pathlib
import sys
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import statekeep as sk
from support import assert_same, raw_bytes


class Counter:
    def __init__(self, count):
        self.count = count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def experts(seed):
    """Ranks 0 and 2 have the same expert, and all have the same router."""
    torch.manual_seed(seed)
    router = torch.nn.Linear(2, 2)
    torch.manual_seed(seed + 1 + RANK % 2)
    model = torch.nn.ModuleDict({"router": router, "expert": torch.nn.Linear(2, 2), "norm": torch.nn.BatchNorm1d(2)})
    model["norm"].running_mean += seed + RANK
    return {"model": model, "loose": np.full(3, seed + RANK), "counter": Counter(seed + RANK), "number": seed + RANK}


def each_rank_gets_its_own_values(folder):
    saved, target = experts(0), experts(7)
    sk.save(saved, folder, group=WORLD)
    sk.restore(target, folder, group=WORLD)
    assert_same(target["model"].state_dict(), saved["model"].state_dict())
    assert (target["loose"].tolist(), target["counter"].count, target["number"]) == ([RANK] * 3, RANK, 0)
    assert sk.load(folder, group=WORLD)["loose"].tolist() == [RANK] * 3

    pair = dist.new_group([0, 1])
    if RANK < 2:
        target = experts(7)
        with pytest.raises(sk.MismatchError, match=r"(?s)model/expert.weight.*statekeep.Shard"):
            sk.restore(target, folder, group=pair)
        assert target["loose"][0] == 7 + RANK
        with pytest.warns(sk.CheckpointWarning, match=r"(?s)rank 0.*loose.*counter/count") as caught:
            sk.restore(target, folder, group=pair, exclude="model/expert.*")
        assert "running_mean" not in str(caught[0].message)
        assert (target["loose"][0], target["model"]["norm"].running_mean[0]) == (0, 0)


def an_idle_expert_gets_no_other_ranks_slots(folder):
    """With a rate of 0 the experts stay equal. LBFGS keeps a longer history on each rank."""

    def state(rate):
        torch.manual_seed(0)
        model = torch.nn.ModuleList(torch.nn.Linear(2, 1, bias=False) for _ in range(4))
        first, last = model[:3].parameters(), model[3].parameters()
        adam, lbfgs = torch.optim.Adam(first, rate), torch.optim.LBFGS(last, 0.1, max_iter=2 + RANK)
        return {"model": model, "adam": adam, "lbfgs": lbfgs}

    def backward(model, *numbers):
        loss = sum(model[number](torch.eye(2) + RANK).sub(1).square().sum() for number in numbers)
        loss.backward()
        return loss

    for rate in 0.1, 0:
        saved, target = state(rate), state(rate)
        backward(saved["model"], *[(0, 1), (1, 2), (1,)][RANK])
        saved["adam"].step()
        saved["lbfgs"].step(functools.partial(backward, saved["model"], 3))
        sk.save(saved, folder, group=WORLD)
        sk.restore(target, folder, group=WORLD)
        assert raw_bytes.of(target) == raw_bytes.of(saved)


def each_rank_keeps_the_order_of_its_keys(folder):
    keys = [[1, 2, 3], [3, 2, 1], [2, 4]][RANK]
    for _ in range(2):
        with sk.Run(folder, state := {"cache": collections.OrderedDict()}) as run:
            for _ in run.steps(1):
                state["cache"].update((key, torch.ones(1)) for key in keys)
        assert list(state["cache"]) == keys


def only_buffers_differ(folder):
    state = {"model": torch.nn.BatchNorm1d(2)}
    state["model"].running_mean += RANK
    sk.save(state, folder, group=WORLD)


def ddp_parameters_that_differ_are_warned_of(folder):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    sk.save(model, folder, group=WORLD)
    model.module.bias.data[0] += RANK == 2
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sk.save(model, folder, group=WORLD)
    texts = [str(each.message) for each in caught]
    assert [("bias" in text, "weight" in text, "bad hardware" in text) for text in texts] == [(True, False, True)] * (
        not RANK
    )


def a_run_resumes_what_grew_differently_on_each_rank(folder):
    def launch(name, until):
        state = {"seen": [], "total": 0.0, "head": torch.ones(2) if RANK == 1 else None, "last": 0}
        with sk.Run(folder / name, state) as run:
            for step in run.steps(until):
                state["total"] += RANK
                state["seen"] += [np.full(2, 10 * step + RANK)] * RANK
                state["last"] = np.full(1, step) if RANK == 2 else step
        return state

    launch("broken", 2)
    assert_same(launch("broken", 3), launch("unbroken", 3))


def a_run_refuses_on_entering_what_its_first_save_would(folder):
    shard = sk.Shard(np.zeros(1), shape=(4,), start=(RANK,))
    for state, text in ({"w": np.zeros(1 + RANK)}, "w is float64"), ({"w": shard}, "shards of w do not make up"):
        with pytest.raises(sk.MismatchError, match=text), sk.Run(folder, state):
            raise AssertionError


def ties_that_only_some_ranks_have_lose_nothing(folder):
    def state(value):
        embedding = np.full(2, value)
        return [{"embed": embedding, "head": embedding}, {"head": np.full(2, value + 1)}, {"embed": embedding}][RANK]

    sk.save(state(1), folder, group=WORLD)
    sk.restore(target := state(5), folder, group=WORLD)
    assert_same(target, state(1))


def a_bad_argument_on_one_rank_fails_the_call_on_all(folder):
    """If the others waited, that rank's next save would join theirs, and the checkpoint would be a mix of two steps."""

    def state(step):
        return {"w": sk.Shard(np.full(1, step), shape=(3,), start=(RANK,))}

    save = functools.partial(sk.save, state(-1), dest=folder / "latest", group=WORLD)
    restore = functools.partial(sk.restore, state(-1), source=folder / "latest", group=WORLD)
    load = functools.partial(sk.load, folder / "latest", group=WORLD)
    convert = functools.partial(sk.convert, folder / "latest", folder / "model.safetensors", group=WORLD)
    cases = [
        (save, {"metadata": {"losses": np.ones(2)}}, "metadata holds plain values"),
        (save, {"encryption_key": ""}, "must be 32 random bytes"),
        (functools.partial(save, background=True), {"dtype": "int8"}, "must be a floating-point type"),
        (save, {"writers": [7]}, "writers must name ranks"),
        (save, {"timeout": 0}, "timeout must be"),
        (save, {"dest": None}, "NoneType|None"),
        (restore, {"source": None}, "NoneType|None"),
        (restore, {"include": 1}, "not iterable"),
        (load, {"into": "numpy", "device": "cpu"}, "have no device"),
        (convert, {"encryption_key": ""}, "must be 32 random bytes"),
        (functools.partial(convert, shard_size="1GB"), {"base": "/elsewhere/base"}, "is not beside"),
    ]
    for step, (at_fault, (call, bad, text)) in enumerate(itertools.product((0, 2), cases)):
        with pytest.raises((sk.CheckpointError, TypeError, ValueError), match=text) as raised:
            call(**(bad if at_fault == RANK else {}))
        assert (f"rank {at_fault} failed" in str(raised.value)) == (at_fault != RANK)
        sk.save(state(step), folder / "latest", group=WORLD)
        assert sk.load(folder / "latest")["w"].tolist() == [step] * 3
        dist.barrier()


def counting_run(folder, **options):
    """Each rank's element of `w` counts the items that it has done."""
    done = np.zeros(1)
    state = {"w": sk.Shard(done, shape=(3,), start=(RANK,))}
    return sk.Run(folder, state, keep=sk.Keep(last=9), timeout=60, **options), done


def stored_counts(folder):
    dist.barrier()
    return {step.step: sk.load(step)["w"].tolist() for step in sk.Run(folder, group=False).checkpoints}


def a_bad_metric_on_one_rank_leaves_the_ranks_in_step(folder):
    run, done = counting_run(folder)
    with run:
        for step in range(3):
            done += 1
            is_bad = step == RANK
            with pytest.raises(TypeError, match="one number") if is_bad else contextlib.nullcontext():
                run.save(run.step + 1, metrics={"loss": np.ones(2) if is_bad else 1.0})
    assert stored_counts(folder) == {step: [step] * 3 for step in (1, 2, 3)}


def a_save_that_one_rank_was_refused_is_warned_of(folder):
    """Its next save joins the others' under the same number, so the numbers cannot show it."""
    bad_calls = [(-1,), (float("inf"),), (1, 0.5)]
    for number, (at_fault, bad) in enumerate(itertools.product(((0,), (2,), (0, 1, 2)), bad_calls)):
        run, _ = counting_run(folder / str(number))
        is_told = RANK == 0 and len(at_fault) == 1
        with pytest.warns(match=f"argument on rank {at_fault[0]},") if is_told else contextlib.nullcontext(), run:
            if RANK in at_fault:
                with pytest.raises((ValueError, OverflowError, TypeError)):
                    run.save(*bad)
            run.save(run.step + 1)


def a_warning_of_step_numbers_hides_no_refused_save(folder):
    run, _ = counting_run(folder)
    with warnings.catch_warnings(record=True) as caught, run:
        warnings.filterwarnings("always", category=sk.CheckpointWarning, message="Rank 0 saves|run.save raised")
        for step in 10, 20, 30:
            if (step, RANK) == (20, 1):
                with pytest.raises(ValueError, match="whole number"):
                    run.save(-1)
            run.save(step + RANK)
    assert [str(each.message)[:15] for each in caught] == ([] if RANK else ["Rank 0 saves st", "run.save raised"])


def ranks_that_open_different_checkpoints_are_told_both_paths(folder):
    sk.save({"w": np.zeros(1)}, folder / "first", group=WORLD)
    sk.save({"w": np.ones(1)}, folder / "second", group=WORLD)
    text = "Ranks 0 and 2 see different things at .*first and .*second"
    with mock.patch("statekeep.api.reading._TRIES", 1), pytest.raises(sk.CheckpointError, match=text):
        sk.load(folder / ("second" if RANK == 2 else "first"), group=WORLD)


def steps_that_the_ranks_number_differently_are_warned_of(folder):
    run, done = counting_run(folder)
    with pytest.warns(match="Rank 0 saves step 1 and rank 1 step 2") if RANK == 0 else contextlib.nullcontext(), run:
        done += 1
        run.save(1 + RANK)
    assert stored_counts(folder) == {1: [1, 1, 1]}


def ranks_that_have_come_differently_far_save_nothing(folder):
    def uneven_epochs(run, done):
        for _ in run.epochs(2):
            for _ in run.batches(range(3 + (RANK == 2))):
                done += 1

    def entering_again(run, done):
        for item in run.steps(6):
            if (item, RANK) == (2, 1):
                break
            done += 1
        for _ in run.steps(6):
            done += 1

    def leaving_early(run, done):
        for item in run.steps(6):
            if (item, RANK) == (2, 1):
                break
            done += 1

    for program, text in (
        (uneven_epochs, "Rank 0 has done 3 steps and 1 epochs, and rank 2 4 and 0"),
        (entering_again, "Rank 0 has done 4 steps and 0 epochs, and rank 1 3 and 0"),
        (leaving_early, "they are at different places in the program"),
    ):
        run, done = counting_run(folder / program.__name__, every=2, group=dist.new_group())
        with pytest.raises(sk.CheckpointError, match=f"{text}.* same number of items"), run:
            program(run, done)
        assert stored_counts(folder / program.__name__) == {2: [2, 2, 2]}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    RANK, WORLD = dist.get_rank(), dist.group.WORLD
    warnings.simplefilter("error", sk.CheckpointWarning)
    warnings.filterwarnings("ignore", "The run has spent")  # It saves far more often than it trains.
    for check in (
        each_rank_gets_its_own_values,
        an_idle_expert_gets_no_other_ranks_slots,
        each_rank_keeps_the_order_of_its_keys,
        only_buffers_differ,
        ddp_parameters_that_differ_are_warned_of,
        a_run_resumes_what_grew_differently_on_each_rank,
        a_run_refuses_on_entering_what_its_first_save_would,
        ties_that_only_some_ranks_have_lose_nothing,
        a_bad_argument_on_one_rank_fails_the_call_on_all,
        a_bad_metric_on_one_rank_leaves_the_ranks_in_step,
        a_save_that_one_rank_was_refused_is_warned_of,
        a_warning_of_step_numbers_hides_no_refused_save,
        ranks_that_open_different_checkpoints_are_told_both_paths,
        steps_that_the_ranks_number_differently_are_warned_of,
        ranks_that_have_come_differently_far_save_nothing,
    ):
        check(pathlib.Path(sys.argv[1], check.__name__))
    dist.barrier()
    dist.destroy_process_group()
