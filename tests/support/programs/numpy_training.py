"""The state of a NumPy program, and the statements that change it."""

from support.programs.script import Statement

_ENTRIES = {
    "w": "np.zeros(3)",
    "seen": "[]",
    "count": "0",
    "rng": "np.random.default_rng(1)",
    "python_rng": "random.Random(2)",
    "legacy_rng": "np.random.RandomState(3)",
    "order": "[0, 1, 2, 3]",
    "log": "[]",
    "rate": "1.0",
    "total": "0.0",
    "best": "None",
    "table": '{"a": 0.0, "b": 1.0}',
    "spare": "1",
    "copies": "[]",
    "recent": "collections.deque(maxlen=2)",
    "losses": "np.zeros(0)",
    "mean": "np.ones(2)",
    "queue": "collections.OrderedDict(a=0, b=1, c=2)",
    "moves": "collections.deque(maxlen=3)",
    "transitions": "collections.deque(maxlen=2)",
}

_DRAWS = {
    "draw from random": "random.random()",
    "draw from np.random": "np.random.rand()",
    "draw from a Generator": 'state["rng"].random()',
    "draw from a Random": 'state["python_rng"].random()',
    "draw from a RandomState": 'state["legacy_rng"].rand()',
}

# Before the first loop, any other change is one that the user means to make on each launch.
_EARLY_CHANGES = {
    "bare draw": "DRAW",
    "normal draw": "np.random.normal()",
    "append": 'state["log"].append(DRAW)',
    "array changed in place": 'state["w"] += DRAW',
}

# Each may run again on a later state, so none raises on any state or draws more on one than on another.
_CHANGES = {
    "scalar arithmetic": 'state["rate"] *= 0.5 + DRAW',
    "sum zeroed": 'state["log"].append(state["total"])\nstate["total"] = 0.0',
    "array replaced": 'state["w"] = state["w"] * 0.5 + DRAW',
    "None replaced": 'state["best"] = state["w"].copy()',
    "key added": 'state["table"]["key" + str(state["count"] % 5)] = DRAW',
    "key removed": 'state["table"].pop(next(iter(state["table"]), None), None)',
    "top-level key added": 'state["extra"] = state.get("extra", 0.0) + DRAW',
    "top-level key removed": 'state.pop("spare", None)',
    "list of arrays": 'state["copies"].append(state["w"].copy())\ndel state["copies"][:-3]',
    "deque of arrays": 'state["recent"].append(state["w"] + DRAW)',
    "array grown": 'state["losses"] = np.append(state["losses"], DRAW)',
    "dtype changed": 'state["mean"] = (state["mean"] + DRAW).astype("f4" if state["mean"].itemsize == 8 else "f8")',
    "OrderedDict reordered": 'state["queue"].move_to_end(next(iter(state["queue"])))',
    "named tuple": 'state["moves"].append(parts.Move(state["count"], DRAW))',
    "dataclass": 'state["transitions"].append(parts.Transition(state["w"].copy(), DRAW))',
}

_LEARN = """\
def learn(item):
    state["w"] += np.sin(state["w"]) + parts.number(item){noise}
    state["seen"].append(parts.number(item))
    state["total"] += parts.number(item)
    state["count"] += 1"""


class NumpyTraining:
    """What one program trains. Its methods are called in the order of the program's text."""

    setup = ""

    def __init__(self, dice):
        self.dice = dice
        self.entries = dict(_ENTRIES)
        self.features = set()
        self.draws = dict(dice.some(_DRAWS.items(), 1, 3))
        self.early_changes = dict(dice.some(_EARLY_CHANGES.items(), 1, 3))
        self.changes = dict(dice.some(_CHANGES.items(), 0, 4))
        self.learn = _LEARN.format(noise=f" + {self.draw()[1]}" if dice.chance(0.8) else "")

    def draw(self):
        """A feature, and an expression for a number between 0 and 1."""
        return self.dice.choice(list(self.draws.items()))

    def change(self, place, *, is_early):
        choices = self.early_changes if is_early else self.early_changes | self.changes
        feature, text = self.dice.choice(list(choices.items()))
        source, draw = self.draw()
        features = (feature, f"change {place}", *([source] if "DRAW" in text else []))
        return Statement(text.replace("DRAW", draw), features)

    def between_phases(self):
        """Statements that may come only between top-level phases."""
        return []

    def in_epoch(self, epoch):
        """Statements for the top or the tail of this one epoch."""
        return []
