"""A generated training program ends the same, however often it is stopped."""

import subprocess
import sys
import types

import pytest

import support
from support.programs import launches
from support.programs.grammar import BETWEEN_LOOPS, BETWEEN_PHASES, END, ITEM, OWN_ITEM, START, TAIL, TOP, generate
from support.programs.judge import judge
from support.programs.script import Program, Statement
from support.programs.shrinking import shrink
from support.programs.stops import Stop

NUMPY_PROGRAMS, TORCH_PROGRAMS = 300, 30


def assert_exact(*arguments):
    """In a new interpreter, which can fork safely, and in which a NumPy program has no PyTorch."""
    command = [sys.executable, "-m", "support.programs", *map(str, arguments), "--scripts", "1", "--no-shrink"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        pytest.fail(done.stdout + done.stderr, pytrace=False)


@pytest.mark.parametrize("first", range(0, TORCH_PROGRAMS, 15))
def test_torch_programs_end_as_they_do_unbroken(first):
    support.module("torch")
    assert_exact(first, 15, "--torch")


@pytest.mark.parametrize("first", range(0, NUMPY_PROGRAMS, 50))
def test_numpy_programs_end_as_they_do_unbroken(first):
    assert_exact(first, 50)


# The judge.


def four_steps(before="pass", inside="pass", after="pass"):
    item = [Statement(text) for text in ("tick(run, 1)", 'state["w"] += 1', inside, "done += 1")]
    loop = Statement("for step in run.steps(4):", body=item)
    body = [Statement("done = 0"), Statement(before), loop, Statement(after)]
    return Program(body, "import warnings\n", {"w": "np.zeros(2)"}, {}, "every=1, background=False", set())


def verdict(program, how="crash"):
    return judge(program.source(), lambda _: [Stop(how, 1, 3)], launches.in_this_process)


@pytest.mark.parametrize("how", ["crash", "sigterm"])
def test_the_judge_passes_an_exact_program(how):
    assert verdict(four_steps(inside="run.report(weights=parts.fingerprint(state))"), how) is None


@pytest.mark.parametrize(
    ("after", "fact"),
    [
        ('state["w"] *= done', "state/w"),
        ('state["w"] = np.zeros(2, "f8" if done == 4 else "i8")', "state/w"),
        ('state["x"] = [1] if done == 4 else (1,)', "type of state/x"),
        ('state["x"] = dict.fromkeys("ab" if done == 4 else "ba")', "keys of state/x"),
        ('state["x"] = np.random.default_rng(done)', "state/x"),
        ("run.save(4 + done)", "run.step"),
        ("random.getrandbits(32 * done)", "next from random"),
        ("np.random.rand(done)", "next from np.random"),
    ],
)
def test_the_judge_fails_a_program_that_depends_on_a_local_variable(after, fact):
    failure = verdict(four_steps(after=after))
    assert failure.kind == "ends differently"
    assert fact in failure.detail


@pytest.mark.parametrize(
    ("inside", "kind"),
    [
        ("assert done == step", "raises AssertionError"),
        ('done == step or warnings.warn("Resumed.", sk.CheckpointWarning)', "warns Resumed"),
        ('run.report(weights=parts.fingerprint({"w": state["w"] + done - step}))', "metric of other weights"),
    ],
)
def test_the_judge_fails_a_resume_that_raises_or_warns_or_misplaces_a_metric(inside, kind):
    assert verdict(four_steps(inside=inside)).kind.startswith(kind)


def test_shrinking_leaves_only_what_a_failure_needs():
    program = four_steps(before="random.random()", after='state["w"] += done')
    assert shrink(program, verdict(program), launches.in_this_process).kind == "ends differently"
    assert "random.random()" not in program.source()


def test_a_printed_script_runs_by_itself(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(four_steps().source())
    assert support.python(script, tmp_path / "run", "kill", 1, 3, check=False).returncode == -9
    assert support.python(script, tmp_path / "run").stdout == "4 {'w': array([4., 4.])}\n"


# The grammar.


class PlainRun:
    """Counts as a run does, and saves nothing."""

    def __init__(self, *_, **__):
        self.step = self.epoch = 0
        self.has_finished = False

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def epochs(self, count):
        while self.epoch < count and not self.has_finished:
            yield self.epoch
            self.epoch += 1

    def steps(self, count):
        return self.batches(range(self.step, count))

    def batches(self, loader, until=None):
        while until is None or self.step < until:
            for item in loader:
                if self.has_finished or self.step == until:
                    return
                yield item
                self.step += 1
            if until is None:
                return

    def save(self, step=None):
        self.step = step or self.step

    def report(self, **_):
        pass

    def finish(self):
        self.has_finished = True


def features_that_run(count, uses_torch):
    used = set()
    for seed in range(count):
        program = generate(seed, uses_torch)
        source = program.source(marked=True).replace("import statekeep as sk\n", "")
        stand_in = types.SimpleNamespace(Run=PlainRun, Keep=dict)
        exec(source, {"__name__": "program", "sk": stand_in, "folder": None, "tick": lambda *_: None, "used": used})
        used |= program.features
    return used


def listed(text):
    return {feature.strip() for feature in text.split(";")}


def test_the_numpy_programs_use_each_feature():
    places = [START, BETWEEN_PHASES, END, TOP, BETWEEN_LOOPS, TAIL, ITEM, OWN_ITEM]
    subjects = {TOP: ["the epoch", "a draw"], TAIL: ["the epoch", "a draw", "the state"]}
    subjects[ITEM] = ["the state", "a draw", "the step", "the item"]
    expected = {f"{what} {place}" for what in ("tick", "change", "report", "save") for place in places}
    expected -= {f"save {OWN_ITEM}"}
    expected |= {
        f"{jump} {place}, on {subject}"
        for jump in ("break", "continue")
        for place in subjects
        for subject in subjects[place]
    }
    expected |= {f"{loop}, {limit}" for loop in ("steps", "until") for limit in ("absolute", "per epoch", "relative")}
    expected |= {f"epochs with {count} loops" for count in range(4)}
    expected |= listed("""
        one pass; own epochs; own loop; helper function; named bar over items; named bar over epochs; finish;
        finish and break; loop conditional on the epoch; loop conditional on a draw; weights metric;
        list; range; ndarray; lazy sequence; stateless iterable; one-shot generator; restarting stream;
        continuing stream; bookmarked stream; lossy stream; list shuffled in place; permutation from random;
        permutation from np.random; permutation from a Generator; loader used in several loops; alternating loaders;
        draw from random; draw from np.random; draw from a Generator; draw from a Random; draw from a RandomState;
        bare draw; normal draw; append; array changed in place; scalar arithmetic; sum zeroed; array replaced;
        None replaced; key added; key removed; top-level key added; top-level key removed; list of arrays;
        deque of arrays; array grown; dtype changed; OrderedDict reordered; named tuple; dataclass;
        every=None; every=1; every=5; background=True; background=False; keep=sk.Keep
    """)
    assert expected - features_that_run(NUMPY_PROGRAMS, uses_torch=False) == set()


@pytest.mark.filterwarnings("ignore")
def test_the_torch_programs_use_each_feature(monkeypatch):
    torch = support.module("torch")
    monkeypatch.setattr(torch.utils.data, "DataLoader", lambda *_, **__: range(4))  # Workers take long to start.
    expected = listed("""
        accumulation; no accumulation; scaler; gradients cleared before; gradients set to None; gradients zeroed;
        gradients cleared by the model; shuffled DataLoader; iterable DataLoader; DataLoader with a sampler;
        no workers; workers; persistent workers; draw from torch; draw from a torch.Generator;
        parameter changed in place; requires_grad; train or eval mode; learning rate set; add_param_group;
        scheduler stepped; scheduler added; scheduler replaced; optimizer added; optimizer replaced between phases;
        optimizer replaced in an epoch
    """)
    assert expected - features_that_run(TORCH_PROGRAMS, uses_torch=True) == set()
