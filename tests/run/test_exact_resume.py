import signal

import pytest

import statekeep as sk
from support import module, raw_bytes

module("torch")
from support.training import Setup, launch  # noqa: E402

SETUPS = [
    Setup(),
    Setup(every=3, background=False),
    Setup(workers=2),
    Setup(workers=2, persistent=True, data="weighted"),
    Setup(data="stream"),
    Setup(data="stream", workers=2, persistent=True),
    Setup(accumulate=3),
    Setup(accumulate=3, clear="before", background=False),
    Setup(accumulate=2, clear="zeros"),
    Setup(scaler=True, clear="before", background=False),
    Setup(scaler=True, accumulate=2),
    Setup(gan=True, clear="before", background=False),
    Setup(style="range", background=False),
    Setup(style="until", workers=2, persistent=True),
    Setup(style="steps", accumulate=2),
    Setup(style="own", workers=2),
    Setup(style="own", accumulate=3, background=False),
]


def label(setup):
    return "-".join(f"{key}={value}" for key, value in vars(setup).items() if value != getattr(Setup, key)) or "plain"


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """Gives the moments and the final bytes of a setup's unbroken run, which is made once."""
    made = {}

    def unbroken(setup):
        if label(setup) not in made:
            status, moments = launch(folder := tmp_path_factory.mktemp("unbroken") / "whole", setup)
            assert status == 0
            made[label(setup)] = moments, raw_bytes.read(folder)
        return made[label(setup)]

    return unbroken


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM], ids=["kill", "term"])
@pytest.mark.parametrize("setup", SETUPS, ids=label)
def test_a_run_stopped_again_and_again_ends_bit_identical(setup, stop, unbroken, tmp_path):
    moments, whole = unbroken(setup)
    stops = [
        m
        for m in moments
        if m in ("step 1", "step 4", "validation 0.0", "step 5", "step 8", "validation 1.0", "step 14")
    ]
    reached, stopped = [], 0
    for moment in stops:
        status, seen = launch(tmp_path / "broken", setup, moment, stop)
        reached += seen
        if moment in seen:
            assert status == (-stop if stop == signal.SIGKILL else 128 + stop)
            stopped += 1
    status, seen = launch(tmp_path / "broken", setup)
    assert status == 0
    assert stopped >= 2
    assert whole == raw_bytes.read(tmp_path / "broken")
    steps = [moment for moment in reached + seen if moment.startswith("step")]
    if stop == signal.SIGTERM:
        assert steps == [moment for moment in moments if moment.startswith("step")]
    else:
        assert "step 0" not in seen
    status, seen = launch(tmp_path / "broken", setup)
    assert status == 0
    assert not [moment for moment in seen if moment.startswith("step")]


@pytest.mark.parametrize("moment", [*(f"step {step}" for step in range(15)), "validation 2.1"])
def test_a_kill_at_any_step_ends_bit_identical(moment, unbroken, tmp_path):
    setup = Setup(accumulate=2, scaler=True, background=False)
    _, whole = unbroken(setup)
    assert launch(tmp_path / "broken", setup, moment)[0] == -signal.SIGKILL
    assert launch(tmp_path / "broken", setup)[0] == 0
    assert whole == raw_bytes.read(tmp_path / "broken")


def test_slurms_signal_stops_at_the_end_of_the_accumulation_and_the_worker_count_may_change(tmp_path):
    launch(tmp_path / "whole", Setup(style="until", accumulate=4))
    setup = Setup(style="until", accumulate=4, workers=2, every=1000)
    assert launch(tmp_path / "broken", setup, "step 5", signal.SIGUSR1)[0] == 128 + signal.SIGUSR1
    assert [step.step for step in sk.Run(tmp_path / "broken").checkpoints] == [8]
    launch(tmp_path / "broken", Setup(style="until", accumulate=4))
    assert raw_bytes.read(tmp_path / "whole") == raw_bytes.read(tmp_path / "broken")


def test_the_judge_tells_two_different_runs_apart(tmp_path):
    launch(tmp_path / "one", Setup())
    launch(tmp_path / "other", Setup(accumulate=2))
    one, other = raw_bytes.read(tmp_path / "one"), raw_bytes.read(tmp_path / "other")
    assert all(
        one[name] != other[name] for name in ("state/model/0.weight", "state/optimizer/state/0/exp_avg", "state/sum")
    )
