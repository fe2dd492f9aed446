"""Start the command once, gather what its probes report, and end it."""

import contextlib
import dataclasses
import os
import pathlib
import re
import select
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

import msgspec

from statekeep.drill.report import Interrupted
from statekeep.drill.trace import Trace
from statekeep.run.probe_messages import VARIABLE, Entered, Event, Failed, Orders

TIMEOUT_VARIABLE = "STATEKEEP_DRILL_TIMEOUT"

_KEEPER = pathlib.Path(__file__).with_name("keeper.py")
_OUTPUT_KEPT = 16 << 10
_WARNING = re.compile(rb"CheckpointWarning: ([^\n]{1,1000})\n")
_MOST_WARNINGS = 20
_TICK = 0.01


class Output:
    """The end of what a command prints, and statekeep's warnings from all of it."""

    def __init__(self) -> None:
        self._tail = b""
        self._is_cut = False
        self.warnings: list[str] = []

    def add(self, chunk: bytes) -> None:
        text = self._tail + chunk
        for found in _WARNING.findall(text, max(0, len(self._tail) - 1100)):
            warning = found.decode(errors="replace").strip()
            if warning not in self.warnings and len(self.warnings) < _MOST_WARNINGS:
                self.warnings.append(warning)
        self._tail, self._is_cut = text[-_OUTPUT_KEPT:], self._is_cut or len(text) > _OUTPUT_KEPT

    def __str__(self) -> str:
        return "[...]" * self._is_cut + self._tail.decode(errors="replace")


@dataclasses.dataclass
class Launch:
    output: Output = dataclasses.field(default_factory=Output)
    traces: list[Trace] = dataclasses.field(default_factory=list)
    """One for each process that entered a run, in the order of their ranks."""
    failure: str | None = None
    """What went wrong, to follow the words "the command"."""
    seconds: float = 0.0


def launch(
    command: Sequence[str],
    scratch: pathlib.Path,
    orders: Orders,
    *,
    processes: int,
    timeout: float,
    on_progress: Callable[[int], None],
) -> Launch:
    """At least `processes` are waited for. `timeout` is the longest time from one report to the next.

    `on_progress` is told how many of the drill's steps are done.
    """
    started, result, events = time.monotonic(), Launch(), _Events(pathlib.Path(orders.events))
    orders_file = pathlib.Path(f"{orders.events}.json")
    orders_file.write_bytes(msgspec.json.encode(orders))
    with subprocess.Popen(
        [sys.executable, "-I", "-S", _KEEPER, scratch, *command],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        bufsize=0,
        env={**os.environ, VARIABLE: str(orders_file), "PYTHONUNBUFFERED": "1"},
        start_new_session=True,
    ) as keeper:
        assert keeper.stdin is not None and keeper.stdout is not None
        pipe = keeper.stdout.fileno()
        try:
            deadline = started + timeout
            while not (result.failure or events.have_all_halted(processes)):
                _read_output(pipe, result.output)
                status = keeper.poll()
                if events.read():
                    deadline = time.monotonic() + timeout
                    first_step = events.traces[0].first_step if orders.first_step is None else orders.first_step
                    on_progress(min(trace.last_step for trace in events.traces) - first_step)
                result.failure = events.failure()
                if not (result.failure or events.have_all_halted(processes)):
                    result.failure = _how_it_ended(status, events.traces, timeout, time.monotonic() > deadline)
        except Interrupted as interruption:
            interruption.output = str(result.output)
            raise
        finally:
            with contextlib.suppress(BrokenPipeError):
                keeper.stdin.write(b"x")
            while keeper.poll() is None:
                _read_output(pipe, result.output)
            orders_file.unlink(missing_ok=True)
        _read_output(pipe, result.output)
    result.traces, result.seconds = events.traces, time.monotonic() - started
    return result


def _read_output(pipe: int, output: Output) -> None:
    """For one tick, and at least once."""
    end = time.monotonic() + _TICK
    while select.select([pipe], [], [], max(0, end - time.monotonic()))[0] and (chunk := os.read(pipe, 1 << 20)):
        output.add(chunk)
        if time.monotonic() > end:
            return


def _how_it_ended(status: int | None, traces: list[Trace], timeout: float, is_late: bool) -> str | None:
    """None if the command is still at work."""
    if status is None and is_late:
        goal = "reached no further save point" if traces else "entered no run"
        return f"{goal} in {timeout:.0f} seconds. If it needs longer, set {TIMEOUT_VARIABLE} to more seconds"
    if status is None:
        return None
    if status:
        return f"exited with status {status}"
    if traces:
        return "exited in the middle of its run"
    return f"entered no run. It must reach `with statekeep.Run(...)`, with {VARIABLE} still in its environment"


class _Events:
    """Reads the files that the probes append to."""

    def __init__(self, folder: pathlib.Path) -> None:
        folder.mkdir()
        self._folder = folder
        self._offsets: dict[str, int] = {}
        self._traces: dict[str, Trace] = {}
        self._decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event)

    @property
    def traces(self) -> list[Trace]:
        return sorted(self._traces.values(), key=lambda trace: (trace.entered.rank, trace.entered.folder))

    def read(self) -> bool:
        """Whether there was anything new."""
        has_news = False
        for path in self._folder.iterdir():
            with path.open("rb") as file:
                file.seek(self._offsets.get(path.name, 0))
                while (line := file.readline()).endswith(b"\n"):
                    has_news, self._offsets[path.name] = True, file.tell()
                    if isinstance(event := self._decoder.decode(line), Entered):
                        self._traces[path.name] = Trace.begin(event)
                    else:
                        self._traces[path.name].add(event)
        return has_news

    def have_all_halted(self, processes: int) -> bool:
        traces = self._traces.values()
        expected = max([processes, *(trace.entered.ranks for trace in traces)])
        return len(traces) >= expected and all(trace.halt is not None for trace in traces)

    def failure(self) -> str | None:
        traces = self.traces
        for trace in traces:
            if isinstance(trace.halt, Failed):
                return f"raised {trace.halt.error.rstrip('.')}"
        if len({(trace.entered.folder, trace.entered.rank) for trace in traces}) < len(traces):
            return "died inside its run, and was started again by its launcher"
        return None
