"""Make a training program from a seed.

A program is a row of phases, with a stretch of other code before and after each. It keeps to what a run can see:

- No local variable carries a result over a loop.
- A condition in code that a resume runs again reads only the epoch or a draw.
- Before the first loop, the state changes only by draws, appends and arrays changed in place, and after any hand save.
- Around a loop that the program counts itself, nothing is changed or reported before, or saved directly after.
- No two loaders give the same data.
- The first loop's limit is not relative to `run.step`, and the last top-level loop is left early only by `run.finish`.
"""

import itertools
from typing import NamedTuple

from support.programs.dice import Dice
from support.programs.loaders import Loader, Loaders
from support.programs.numpy_training import NumpyTraining
from support.programs.script import Program, Statement
from support.programs.torch_training import TorchTraining

START, BETWEEN_PHASES, END = "before the first loop", "between phases", "after the last loop"
TOP, BETWEEN_LOOPS, TAIL = "at the top of an epoch", "between an epoch's loops", "in an epoch's tail"
ITEM, OWN_ITEM = "in an item", "in an own loop"

_PHASES = {"loop": 8, "epochs": 8, "own epochs": 3, "own loop": 2}
_REPORT = "run.report(weights=parts.fingerprint(state))"
_KEEPS = ("last=1", "last=2", "last=1, every=4", 'last=1, best=1, metric="weights"')
_HELPERS = {
    "train": ("loader, until=None", "run.batches(loader, until=until)"),
    "train_steps": ("limit", "run.steps(limit)"),
}


class _Loop(NamedTuple):
    """A plan for a `run.batches`, or for a `run.steps` if it has no loader."""

    loader: Loader | None
    limit: str | None
    size: int
    in_helper: bool
    may_break: bool


def generate(seed, uses_torch=False):
    return _Writer(Dice(f"program {seed} {uses_torch}"), uses_torch).program()


class _Writer:
    def __init__(self, dice, uses_torch):
        self.dice = dice
        self.training = (TorchTraining if uses_torch else NumpyTraining)(dice)
        self.loaders = Loaders(dice, uses_torch)
        self.ticks = itertools.count(1)
        self.most_steps = self.least_epochs = self.most_epochs = 0
        """Bounds on the run's counters, at the point that the text has reached."""
        self.may_finish = self.follows_own_loop = False
        self.jumps = dice.choice([0, 0.4, 0.8])
        self.saves = dice.choice([0, 0, 0.15, 0.4])
        self.reports = dice.choice([0, 0, 0.2, 0.5])
        self.bars = dice.choice([0, 0, 0, 0.5])
        self.uses_helpers = dice.chance(0.2)
        self.helpers_break = dice.chance(0.5)

    def program(self):
        dice, training = self.dice, self.training
        helpers = {name: self.helper(name) for name in _HELPERS if self.uses_helpers}
        count, body, kind, previous = dice.choice([1, 2, 2, 2, 3, 3, 4]), [], None, None
        finishes_from = dice.randrange(count) if dice.chance(0.12) else count
        is_opening = True
        for index in range(count):
            self.may_finish = index >= finishes_from
            allows_own_loop = kind != "own epochs" and not self.may_finish
            kinds = [name for name in _PHASES if name != "own loop" or allows_own_loop]
            kind = dice.choices(kinds, [_PHASES[name] for name in kinds])[0]
            if previous and kind == "own loop":
                previous.is_pinned = True
            elif previous and (replacements := training.between_phases()):
                body += [*self.stretch(BETWEEN_PHASES, changes=0), *replacements]
            body += self.phase(kind, is_first=is_opening, is_last=index == count - 1)
            previous, self.follows_own_loop = body[-1], kind == "own loop"
            is_opening &= kind == "own loop"
            previous.is_pinned |= index in (0, count - 1) or kind == "own loop"
        body += self.stretch(END)
        options = self.options()
        return Program(
            body=body,
            setup=training.setup,
            entries=training.entries,
            definitions={**self.loaders.definitions, "learn": Statement(training.learn), **helpers},
            options=", ".join(f"{name}={value}" for name, value in options.items()),
            features=training.features | {f"{name}={value}".partition("(")[0] for name, value in options.items()},
        )

    def options(self):
        dice = self.dice
        options = {"every": dice.choice([None, None, 1, 2, 3, 5, 5, 7, 7, 9, 9, 11]), "background": dice.chance(0.4)}
        return options | ({"keep": f"sk.Keep({dice.choice(_KEEPS)})"} if dice.chance(0.4) else {})

    # Phases. Each comes with the stretch before it, and ends with its loop.

    def phase(self, kind, *, is_first, is_last):
        place = START if is_first else BETWEEN_PHASES
        if kind == "own loop":
            return [*self.stretch(place, changes=0, may_report=not is_first), self.own_loop()]
        if kind == "loop":
            loop = self.plan(in_epoch=False, is_first=is_first, may_break=not is_last)
            is_reached = loop.limit == "absolute" and not is_first and self.dice.chance(0.1)
            before = self.stretch(place, is_early=is_first)
            self.most_steps += 0 if is_reached else loop.size
            return [*before, *_preparation(loop), self.loop(loop, self.most_steps)]
        is_own = kind == "own epochs"
        repeats_count = not is_own and self.least_epochs < self.most_epochs and self.dice.chance(0.5)
        before = self.stretch(place, is_early=is_first)
        if is_own:
            return [*before, self.own_epochs(is_first=is_first, is_last=is_last)]
        self.most_epochs += 0 if repeats_count else self.dice.randint(1 if self.most_epochs else 2, 3)
        return [*before, self.epochs(is_last=is_last)]

    def own_loop(self):
        self.most_steps += self.dice.randint(1, 3)
        body = self.stretch(OWN_ITEM, [Statement("learn(step)")])
        body.append(Statement("run.save(step + 1)", ("own loop",), is_pinned=True))
        return Statement(f"for step in range(run.step, {self.most_steps}):", body=body)

    def epochs(self, *, is_last):
        dice, numbers = self.dice, range(self.least_epochs, self.most_epochs)
        loops = [self.plan(in_epoch=True) for _ in range(dice.choice([0, 1, 1, 1, 2, 2, 3]))]
        top = self.jump(TOP, ["the epoch", "a draw"], may_break=not is_last)
        tail = self.jump(TAIL, ["the epoch", "a draw", "the state"], may_break=not is_last, may_finish=True)
        if not any(action.text == "break" for jump in top + tail for action in jump.body):
            self.least_epochs = self.most_epochs
        body = self.epoch_body(loops, numbers, top, tail, is_own=False)
        return self.header("epoch", f"run.epochs({numbers.stop})", [f"epochs with {len(loops)} loops"], body)

    def own_epochs(self, *, is_first, is_last):
        """All of its code is run again on a resume, and its inner loops are top-level loops to the run."""
        dice, numbers = self.dice, range(self.dice.randint(2, 3))
        loops = [
            self.plan(in_epoch=True, is_first=is_first and index == 0, may_break=not is_last, has_loader=True)
            for index in range(dice.choice([1, 1, 2]))
        ]
        top = [] if is_first or is_last else self.jump(TOP, ["the epoch", "a draw"], may_break=True)
        tail = self.jump(TAIL, ["the epoch", "a draw"], may_break=not is_last)
        body = self.epoch_body(loops, numbers, top, tail, is_own=True, is_early=is_first)
        return Statement(f"for epoch in range({numbers.stop}):", ("own epochs",), body)

    def epoch_body(self, loops, numbers, top, tail, *, is_own, is_early=False):
        dice, body, at_the_top = self.dice, [], []
        (tail if is_early or dice.chance(0.3) else top).extend(self.training.in_epoch(dice.choice(numbers)))
        per_epoch, limit = max(1, sum(loop.size for loop in loops)), self.most_steps
        for index, loop in enumerate(loops):
            limit += loop.size
            is_needed = is_own and index == 0
            is_conditional = not is_needed and dice.chance(0.25)
            place, extra = (BETWEEN_LOOPS, []) if index else (TOP, top)
            body += self.stretch(place, extra, is_early=is_early and not index)
            goes_to_the_top = index and not is_early and dice.chance(0.5)
            (at_the_top if goes_to_the_top else body).extend(_preparation(loop))
            epoch = f"(epoch - {numbers.start})" if numbers.start else "epoch"
            statement = self.loop(loop, f"{limit} + {per_epoch} * {epoch}" if loop.limit == "per epoch" else limit)
            statement.is_pinned = is_needed
            if is_conditional:
                subject, condition = self.condition(["the epoch", "a draw"], likelihood=0.6)
                statement.features += (f"loop conditional on {subject}",)
                statement = Statement(f"if {condition}:", body=[statement])
            body = [*body, statement]
        if not loops:
            body += self.stretch(TOP, top)
        self.most_steps += per_epoch * len(numbers)
        return [*at_the_top, *body, *self.stretch(TAIL, tail)]

    # The loops that count steps.

    def plan(self, *, in_epoch, is_first=False, may_break=True, has_loader=False):
        dice = self.dice
        in_helper = self.uses_helpers and (may_break or not self.helpers_break) and dice.chance(0.8)
        limits = ["absolute"] + ["per epoch"] * 3 * in_epoch
        if not is_first and not in_helper:
            limits += ["relative"] * (1 + in_epoch)
        kind = dice.choice(["one pass", "one pass", "until"] + ([] if has_loader else ["steps"]))
        limit = None if kind == "one pass" else dice.choice(limits)
        loader = None
        if kind != "steps":
            loader = self.loaders.choose(
                has_until=kind == "until", in_epoch=in_epoch, in_helper=in_helper, is_early=is_first
            )
        size = dice.randint(1, 4 if in_epoch else 8) if limit else loader.length
        return _Loop(loader, limit, size, in_helper, may_break)

    def loop(self, loop, limit):
        limit = f"run.step + {loop.size}" if loop.limit == "relative" else limit
        if loop.loader is None:
            call, helper, arguments, features = "run.steps", "train_steps", limit, [f"steps, {loop.limit}"]
        else:
            call, helper = "run.batches", "train"
            arguments = loop.loader.expression + (f", until={limit}" if loop.limit else "")
            features = [f"until, {loop.limit}" if loop.limit else "one pass", *loop.loader.features]
        if loop.in_helper:
            return Statement(f"{helper}({arguments})", (*features, "helper function"))
        return self.header("item", f"{call}({arguments})", features, self.item(may_break=loop.may_break))

    def helper(self, name):
        parameters, call = _HELPERS[name]
        loop = self.header("item", call, [], self.item(may_break=self.helpers_break))
        loop.is_pinned = True
        return Statement(f"def {name}({parameters}):", body=[loop])

    def header(self, variable, call, features, body):
        if not self.dice.chance(self.bars):
            return Statement(f"for {variable} in {call}:", tuple(features), body)
        text = f"{variable}_bar = parts.Bar({call})\nfor {variable} in {variable}_bar:"
        return Statement(text, (*features, f"named bar over {variable}s"), body)

    def item(self, *, may_break):
        subjects = ["the state", "a draw", "the step", "the item"]
        jump = self.jump(ITEM, subjects, may_break=may_break, may_finish=True)
        changes = self.dice.choice([0, 0, 1, 2])
        return self.stretch(ITEM, [Statement("learn(item)"), *jump], changes=changes)

    # The code in and around the loops.

    def stretch(self, place, extra=(), *, changes=None, is_early=False, may_report=True):
        """Changes, saves, reports and ticks, mixed with the `extra` statements."""
        dice = self.dice
        count = dice.choice([0, 1, 1, 2, 3]) if changes is None else changes
        statements = [self.training.change(place, is_early=is_early) for _ in range(count)]
        for statement in extra:
            dice.insert(statements, statement)
        if place != OWN_ITEM and not (is_early and place == TOP) and self.may_save(place) and dice.chance(self.saves):
            is_immediate = place in (START, BETWEEN_PHASES, END) and not self.may_finish
            text = f"{_REPORT}\nrun.save()" if is_immediate and dice.chance(self.reports) else "run.save()"
            save = self.now_and_then(place, Statement(text, (f"save {place}",)))
            statements.insert(0 if is_early else dice.randint(0, len(statements)), save)
        if may_report and self.may_save(place) and dice.chance(self.reports):
            report = Statement(_REPORT, (f"report {place}", "weights metric"))
            if dice.chance(0.2):
                report = Statement('run.report(loss=state["w"].sum())', (f"report {place}",))
            dice.insert(statements, self.now_and_then(place, report))
        for _ in range(1 + (len(statements) > 2)):
            dice.insert(statements, Statement(f"tick(run, {next(self.ticks)})", (f"tick {place}",)))
        return statements

    def may_save(self, place):
        return not self.follows_own_loop or place == ITEM

    def now_and_then(self, place, statement):
        """Saves are most of a program's time, so few items ask for one."""
        if place != ITEM:
            return statement
        return Statement(f"if run.step % 4 == {self.dice.randrange(4)}:", body=[statement])

    def jump(self, place, subjects, *, may_break, may_finish=False):
        """An `if` that leaves the item or the epoch, or nothing."""
        dice = self.dice
        subject, condition = self.condition(subjects, likelihood=0.3)
        if may_finish and self.may_finish and dice.chance(0.6):
            text, feature = dice.choice([("run.finish()", "finish"), ("run.finish()\nbreak", "finish and break")])
        elif dice.chance(self.jumps if place == ITEM else self.jumps * 0.7):
            text = "break" if may_break and dice.chance(0.65) else "continue"
            feature = f"{text} {place}, on {subject}"
        else:
            return []
        return [Statement(f"if {condition}:", body=[Statement(text, (feature,))])]

    def condition(self, subjects, *, likelihood):
        dice = self.dice
        subject = dice.choice(subjects)
        return subject, {
            "the epoch": f"epoch % 2 == {dice.choice([0, 1, 1])}",
            "a draw": f"{self.training.draw()[1]} < {likelihood}",
            "the state": f'int(state["w"][0] * 100) % 3 == {dice.randint(1, 2)}',
            "the step": f"run.step % 4 == {dice.randrange(4)}",
            "the item": f"int(parts.number(item)) % 3 == {dice.randrange(3)}",
        }[subject]


def _preparation(loop):
    return [loop.loader.preparation] if loop.loader and loop.loader.preparation else []
