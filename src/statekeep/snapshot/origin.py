"""How a snapshot's names came about, so that a filter, and advice about one, can use the names that it is given."""

import dataclasses
import functools
import re
from collections.abc import Mapping


@dataclasses.dataclass(frozen=True)
class Origin:
    root: str = ""
    """The subtree of the file that the snapshot is."""
    earlier: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """For each entry that has been renamed since the filter was applied, the name that the filter saw."""
    is_renamed_by_user: bool = False

    def after(self, renames: Mapping[str, str]) -> "Origin":
        """`renames` has the old name of each entry, by its new one."""
        earlier = {new: first for new, old in renames.items() if (first := self.earlier.get(old, old)) != new}
        return dataclasses.replace(self, earlier=earlier)

    def earlier_name(self, name: str) -> str:
        """For a name that the file lacks, it is the one that the file would have had, going by the names like it."""
        if not self.earlier or name in self.earlier:
            return self.earlier.get(name, name)
        for cut in reversed(cuts(name)):
            if (old := self._old_prefixes.get(name[:cut])) is not None:
                return old + name[cut:]
        return name

    @functools.cached_property
    def _old_prefixes(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for new, old in self.earlier.items():
            endings = {old[cut:] for cut in cuts(old)}
            if (cut := next((cut for cut in cuts(new) if new[cut:] in endings), None)) is not None:
                found.setdefault(new[:cut], old.removesuffix(new[cut:]))
        return found


def cuts(name: str) -> list[int]:
    """Where each of a name's parts starts."""
    return [0, *(found.end() for found in re.finditer(r"[./]", name))]
