"""A program as a tree of statements, and its source text."""

import dataclasses
import re
import textwrap

_IMPORTS = {
    "collections": "import collections",
    "random": "import random",
    "np": "import numpy as np",
    "torch": "import torch",
    "sk": "import statekeep as sk",
    "training": "from support import training",
    "parts": "from support.programs import parts",
    "stops": "from support.programs import stops",
}

_SCRIPT = """\
if __name__ == "__main__":
    folder, tick = stops.from_command_line()

random.seed(0)
np.random.seed(0)
{setup}state = {{
{entries}}}
{definitions}
with sk.Run(folder, state, {options}) as run:
{body}
if __name__ == "__main__":
    print(run.step, state)
"""


@dataclasses.dataclass
class Statement:
    text: str
    features: tuple[str, ...] = ()
    """What the program has used, once it has run this statement."""
    body: list["Statement"] | None = None
    is_pinned: bool = False
    """Without it, the program could be one that a run makes no promise for."""


@dataclasses.dataclass
class Program:
    """Of its entries and definitions, the source has only those that are mentioned."""

    body: list[Statement]
    setup: str
    """The code that comes before the state is made."""
    entries: dict[str, str]
    definitions: dict[str, Statement]
    options: str
    features: set[str]
    """Those that belong to no statement."""

    def source(self, *, marked=False):
        """If `marked`, the program notes each feature in the set `used` as it comes to it."""
        body, definitions = _block(self.body, marked), ""
        for name, statement in reversed(self.definitions.items()):
            if re.search(rf"\b{name}\b", body + definitions):
                definitions = _text(statement, marked) + definitions
        mentioned = {"w", *re.findall(r'"(\w+)"', body + definitions)}
        entries = "".join(f'    "{key}": {value},\n' for key, value in self.entries.items() if key in mentioned)
        text = _SCRIPT.format(
            setup=self.setup, entries=entries, definitions=definitions, options=self.options, body=body
        )
        imports = [line for name, line in _IMPORTS.items() if re.search(rf"\b{name}\.", text)]
        return "\n".join(imports) + "\n\n" + text


def _text(statement, marked):
    mark = f"used.update({statement.features})\n" if marked and statement.features else ""
    return mark + statement.text + "\n" + ("" if statement.body is None else _block(statement.body, marked))


def _block(statements, marked):
    return textwrap.indent("".join(_text(statement, marked) for statement in statements) or "pass\n", "    ")
