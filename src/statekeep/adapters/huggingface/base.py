"""What is known of a model's entries in a file, and what they are in the model's terms."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from statekeep.snapshot.tree import Node


class Saved(NamedTuple):
    """A file's entries for one model, and what lies beside the file."""

    entries: Mapping[str, Node]
    source: str
    """For messages."""
    is_pretrained: bool
    """Whether `save_pretrained` may have written them: they lie beside a config, and are no state dict of ours."""
    folder_name: str
    adapter_config: Mapping[str, Any] | None


class Translated(NamedTuple):
    node: Node
    sources: tuple[str, ...]
    """The stored entries that it is made from."""


@dataclasses.dataclass
class Translation:
    """A stored entry that is neither a source nor ignored stays as it is."""

    entries: dict[str, Translated] = dataclasses.field(default_factory=dict)
    """By the model's names."""
    ignored: list[str] = dataclasses.field(default_factory=list)
    """The stored entries that the model has no use for."""
    left_out: list[str] = dataclasses.field(default_factory=list)
    """The model's entries that such a file never holds."""
    objection: str | None = None
    """Why the model would not compute what the saved one did, even with every entry filled."""
