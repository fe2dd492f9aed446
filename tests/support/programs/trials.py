"""All that follows from one seed: the program, how it is launched, and where it is stopped."""

import textwrap

from support.programs import launches, stops
from support.programs.dice import Dice
from support.programs.grammar import generate
from support.programs.judge import judge, scratch_folder
from support.programs.shrinking import shrink

_FORK_EVERY = 8


class Trial:
    def __init__(self, seed, uses_torch=False):
        self.seed, self.program = seed, generate(seed, uses_torch)
        is_forked = uses_torch or seed % _FORK_EVERY == 0
        self._launch = launches.in_a_fork if is_forked else launches.in_this_process
        self._ways = ["kill"] * 3 * is_forked + ["crash"] * (1 if is_forked else 3) + ["sigterm", "sigterm", "stop"]

    def choose_stops(self, labels):
        return stops.choose(Dice(f"stops {self.seed}"), labels, self._ways)

    def failure(self):
        return judge(self.program.source(), self.choose_stops, self._launch)

    def shrink(self, failure):
        return shrink(self.program, failure, self._launch)

    def script(self, failure=None):
        """The program, under a comment that has the commands for its launches and any failure."""
        source = self.program.source()
        if failure:
            chosen, notes = failure.stops, [f"Seed {self.seed}: {failure.kind}", *failure.detail.splitlines()]
        else:
            with scratch_folder() as root:
                chosen, notes = (
                    self.choose_stops(self._launch(source, root / "run", None).labels),
                    [f"Seed {self.seed}"],
                )
        notes += ["With PYTHONPATH=tests, the first and the last of these must print the same:"]
        notes += [f"  python script.py {words}" for words in ["unbroken", *(f"broken {s}" for s in chosen), "broken"]]
        return textwrap.indent("\n".join(notes), "# ") + "\n" + source
