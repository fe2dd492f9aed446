"""The order of a drill: two unbroken launches, and then one run that is stopped and resumed again and again."""

import math
import os
import pathlib
import shutil
import tempfile
from collections.abc import Callable, Sequence

from statekeep.drill import advice, compare, stops
from statekeep.drill.compare import Difference
from statekeep.drill.launch import TIMEOUT_VARIABLE, Launch, launch
from statekeep.drill.report import DrillError, Finding, Report, Resume
from statekeep.drill.stops import Place
from statekeep.drill.trace import Trace
from statekeep.run.probe_messages import READ, TRAINED, Orders, Stop, Stopped

Progress = Callable[[str, int], None]
"""Called with what the launch under way is for, and how many of the drill's steps are behind it."""

_FIRST_TIMEOUT = 1800.0


def drill(command: Sequence[str], steps: int, stop_count: int, progress: Progress) -> Report:
    """Raises `DrillError` if the command fails unbroken, or cannot be stopped and resumed at all."""
    if os.name != "posix":
        raise DrillError("A drill needs POSIX signals, which this system lacks.")
    with tempfile.TemporaryDirectory(prefix="statekeep-drill-", ignore_cleanup_errors=True) as scratch:
        return _Drill(_Launcher(command, pathlib.Path(scratch).absolute(), steps, progress), stop_count).run()


class _Launcher:
    def __init__(self, command: Sequence[str], scratch: pathlib.Path, steps: int, progress: Progress) -> None:
        self._command, self._scratch, self.steps, self._progress = command, scratch, steps, progress
        self._runs, self._marks = scratch / "runs", scratch / "marks"
        self._marks.mkdir()
        self._count = 0
        self._timeout = _timeout_given()
        self.first: Launch | None = None

    def fresh(self, purpose: str, stop: Stop | None = None) -> Launch:
        shutil.rmtree(self._runs, ignore_errors=True)
        self._runs.mkdir()
        result = self.again(purpose, stop)
        if result.failure:
            raise DrillError(f"The command {result.failure}.", str(result.output))
        if self.first and len(result.traces) != len(self.first.traces):
            raise DrillError(
                f"{len(result.traces)} processes entered a run, and {len(self.first.traces)} in the first launch. "
                "Drill jobs that do not wait for each other one at a time.",
                str(result.output),
            )
        return result

    def again(self, purpose: str, stop: Stop | None) -> Launch:
        self._count += 1
        first, label = self.first, f"Launch {self._count}: {purpose}"
        first_step = first.traces[0].first_step if first else None
        events = self._scratch / f"launch-{self._count}"
        self._progress(label, 0)
        return launch(
            self._command,
            self._scratch,
            Orders(str(self._runs), str(events), str(self._marks), self.steps, first_step, stop),
            processes=len(first.traces) if first else 1,
            timeout=self._timeout or (60 + 10 * first.seconds if first else _FIRST_TIMEOUT),
            on_progress=lambda done: self._progress(label, done),
        )

    def has_read_its_real_steps(self) -> bool:
        """Whether the program looked into a real folder, which later turned out to be one that it trains in."""
        return any(mark.with_suffix(f".{TRAINED}").exists() for mark in self._marks.glob(f"*.{READ}"))


def _timeout_given() -> float | None:
    if not (text := os.environ.get(TIMEOUT_VARIABLE)):
        return None
    try:
        if 0 < (seconds := float(text)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise ValueError(f"{TIMEOUT_VARIABLE} must be a positive number of seconds, not {text!r}.")


class _Drill:
    def __init__(self, launcher: _Launcher, stop_count: int) -> None:
        self._launcher, self._stop_count = launcher, stop_count
        self._report = Report()

    def run(self) -> Report:
        launcher, report = self._launcher, self._report
        first = launcher.fresh("unbroken")
        if launcher.has_read_its_real_steps():
            first = launcher.fresh("unbroken, with the real run's steps hidden")
        self._first = launcher.first = first
        unbroken = first.traces[0]
        report.steps, report.ranks = unbroken.last_step - unbroken.first_step, len(first.traces)
        if not (planned := stops.plan(unbroken, self._stop_count)):
            raise DrillError(_why_there_is_no_stop(unbroken, launcher.steps), str(first.output))
        report.finding = self._nondeterminism(launcher.fresh("unbroken again")) or self._stop_and_resume(planned)
        if report.finding is None:
            report.notes = self._notes()
        return report

    def _nondeterminism(self, fresh: Launch) -> Finding | None:
        if (difference := compare.first_difference(self._first.traces, fresh.traces)) is None:
            return None
        message = f"Two launches that were never stopped differ {_where(difference)}."
        fix = advice.for_nondeterminism(difference)
        return Finding("nondeterministic", difference.step, difference.entries, difference.ranks, message, fix)

    def _stop_and_resume(self, planned: list[Stop]) -> Finding | None:
        launcher, unbroken, resumes = self._launcher, self._first.traces[0], self._report.resumes
        places = {(each.step, each.kind): each.place for each in stops.candidates(unbroken)}
        stop, *later = planned
        before = launcher.fresh(_purpose("from the start", stop), stop)
        if finding := self._nondeterminism(before):
            return finding
        while isinstance(stopped := before.traces[0].halt, Stopped):
            following = later.pop(0) if later else None
            after = launcher.again(_purpose("resumed", following), following)
            if finding := _failure_to_resume(before, stopped, after):
                return finding
            resumed_from = after.traces[0].first_step
            place = places.get((resumed_from, stopped.saved_kind)) if stopped.saved_kind else None
            resume = Resume(stopped.signal, stopped.step, resumed_from, place)
            finding = self._inexact_resume(after, resume)
            has_trained = max(compare.steps_compared(unbroken, after.traces[0]), default=0) > resumed_from
            if finding or (has_trained and resumed_from > unbroken.first_step):
                resumes.append(resume)
            if finding:
                return finding
            before = after
        if not resumes:
            raise DrillError(
                f"No stop was followed by a resume that trained, so nothing was tested. {_WHY_STOPS_FAIL}",
                str(before.output),
            )
        return None

    def _inexact_resume(self, after: Launch, resume: Resume) -> Finding | None:
        output = str(after.output) if after.failure else None
        if difference := compare.first_difference(self._first.traces, after.traces):
            warnings = [warning for warning in after.output.warnings if warning not in self._first.output.warnings]
            message = f"After {resume}, the run differs from an unbroken one {_where(difference)}."
            fix = advice.for_resuming(difference, warnings)
            return Finding("resume", difference.step, difference.entries, difference.ranks, message, fix, output)
        if after.failure:
            step = min(trace.last_step for trace in after.traces) + 1
            return Finding(
                "resume", step, [], [], f"After {resume}, the command {after.failure}.", advice.CRASH, output
            )
        return None

    def _notes(self) -> list[str]:
        unbroken, resumes, notes = self._first.traces[0], self._report.resumes, []
        if unbroken.samples[-1].kind == "end":
            notes.append(f"The run ended at step {unbroken.last_step}. Nothing after its with block was run.")
        if len(resumes) < self._stop_count:
            has_room = len(stops.candidates(unbroken)) >= self._stop_count
            reason = _WHY_STOPS_FAIL if has_room else "The run has too few save points for more."
            notes.append(f"Only {len(resumes)} of {self._stop_count} stops took place. {reason}")
        if not any(each.place is Place.EPOCH_END for each in stops.candidates(unbroken)):
            notes.append("No epoch was seen to end before the last step. If the run has epochs, raise --steps.")
        if len(resumes) > 1 and all(resume.signal == "SIGKILL" for resume in resumes):
            notes.append("Every stop was by SIGKILL, as it is for a run that catches no signal.")
        if (resume := unbroken.entered.resume) != "latest":
            notes.append(f'The program passes resume={resume!r}. The drill resumed as "latest" does.')
        return notes


_WHY_STOPS_FAIL = (
    "A save waits while gradients are pending, for up to 200 steps, so raise --steps. Or the program has a signal "
    "handler of its own in place of the run's, or calls run.save at other steps once it has resumed."
)


def _purpose(start: str, stop: Stop | None) -> str:
    return f"{start}, to be stopped near step {stop.step}" if stop else f"{start}, to the end"


def _where(difference: Difference) -> str:
    where = f"at step {difference.step}"
    if difference.has_ended_early:
        return f"{where}: one had left its with block at step {difference.found.step}"
    if difference.is_out_of_step:
        return f"{where}: their loops or epochs end at different steps"
    after = {"epoch": ", once its epoch has ended", "end": ", once the with block has ended"}
    return where + after.get(difference.found.kind, "")


def _failure_to_resume(before: Launch, stopped: Stopped, after: Launch) -> Finding | None:
    """For a launch that did not get as far as the step that was saved."""
    step, stop = (stopped.saved_step or stopped.step) + 1, f"After {stopped.signal} at step {stopped.step}"
    if after.failure and len(after.traces) < len(before.traces):
        return Finding("resume", step, [], [], f"{stop}, the command {after.failure}.", advice.CRASH, str(after.output))
    then, now = before.traces[0].entered, after.traces[0].entered
    if stopped.saved_step is None or (now.resumed_step or 0) >= stopped.saved_step:
        return None
    message = f"{stop}, the run did not resume from step {stopped.saved_step}"
    if now.folder != then.folder:
        message = f"{message}: its folder was {then.folder}, and is now {now.folder}."
        return Finding("resume", step, [], [], message, advice.MOVING_FOLDER)
    return Finding("resume", step, [], [], f"{message}.", advice.LOST_STEP, str(after.output))


def _why_there_is_no_stop(unbroken: Trace, steps: int) -> str:
    points = [sample for sample in unbroken.samples if sample.kind != "end"]
    if not points and unbroken.entered.resumed_step is not None:
        return (
            f"The run started from step {unbroken.first_step} of start_from, and its loops had no step left to do. "
            "Their limits count the steps and epochs of the run that it forks, so raise them."
        )
    if not points:
        return (
            "The command left its first run without reaching a save point, and a drill ends there. "
            "Train in run.epochs, run.batches or run.steps, or call run.save."
        )
    if len(points) > 1 and points[-1].step == unbroken.first_step:
        return "The run's step never rises, so there is no place to stop. Give run.save the number of finished steps."
    found = f"The run has no save point before step {points[-1].step}, so there is no place to stop"
    if unbroken.samples[-1].kind == "end":
        return f"{found}. Let it train for longer."
    return f"{found} in {steps} steps. Pass --steps {5 * (points[-1].step - unbroken.first_step)} or more."
