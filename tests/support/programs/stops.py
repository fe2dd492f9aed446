"""Where and how a launch is stopped."""

import collections
import signal
import sys
from typing import NamedTuple

STATUSES = {"crash": 1, "kill": -signal.SIGKILL, "sigterm": 128 + signal.SIGTERM, "stop": 75}


class Crash(BaseException):
    pass


class Stop(NamedTuple):
    """At the launch's `visit`th call of `tick(run, label)`."""

    how: str
    label: int
    visit: int

    def __str__(self):
        return f"{self.how} {self.label} {self.visit}"


def choose(dice, labels, ways):
    """One to four stops, along the ticks that the unbroken run passed."""
    places = collections.defaultdict(list)
    for place, label in enumerate(labels):
        places[label].append(place)
    # Half are chosen by label, or the ticks in items would get nearly all.
    chosen = [
        dice.choice(dice.choice(list(places.values()))) if dice.chance(0.5) else dice.randrange(len(labels))
        for _ in range(dice.randint(1, 4))
    ]
    stops, start = [], 0
    for place in sorted(chosen):
        visit = labels[start : place + 1].count(labels[place])
        stops.append(Stop(dice.choice(ways), labels[place], max(1, visit)))
        start = place + 1
    return stops


def ticker(stop, send=signal.raise_signal):
    """The `tick` function for one launch."""
    visits = collections.Counter()

    def tick(run, label):
        visits[label] += 1
        if stop is None or (label, visits[label]) != (stop.label, stop.visit):
            return
        if stop.how == "crash":
            raise Crash
        if stop.how == "stop":
            run.stop()
        else:
            send(signal.SIGKILL if stop.how == "kill" else signal.SIGTERM)

    return tick


def from_command_line():
    """The `folder` and the `tick` for `python script.py FOLDER [HOW LABEL VISIT]`."""
    folder, *words = sys.argv[1:]
    return folder, ticker(Stop(words[0], int(words[1]), int(words[2])) if words else None)
