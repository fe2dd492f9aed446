"""Keep track of which of a model's weights are still its base's, without hashing them at every save."""

import weakref
from collections.abc import Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from xxhash import xxh3_64

from statekeep.adapters.samples import sample_hash
from statekeep.native.hashing import content_hashes
from statekeep.objects.capture import capture
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.selection import NameFilter

if TYPE_CHECKING:
    from statekeep.adapters.torch.frozen import Weight

_by_model: dict[int, "Base"] = {}


class _Seen(NamedTuple):
    fingerprint: str
    dtype: Hashable
    stamp: Hashable


class Base:
    """The values that a model's weights had when it was first seen, which a resumed program will have again."""

    def __init__(self) -> None:
        self._seen: dict[str, _Seen] = {}
        self._trained: set[str] = set()
        """The weights that are saved from now on, frozen or not."""
        self._is_in_use = False

    @classmethod
    def of(cls, model: object) -> "Base":
        """There is one for each model, so that a new view of it for each save costs nothing and forgets nothing."""
        if id(model) not in _by_model:
            _by_model[id(model)] = cls()
            weakref.finalize(model, _by_model.pop, id(model))
        return _by_model[id(model)]

    def note(self, weights: Mapping[str, "Weight"]) -> None:
        """Fingerprint those that have not been seen. Until the first save or restore, a cast makes a new base."""
        new = {
            name: weight
            for name, weight in weights.items()
            if name not in self._trained and weight.has_values and not self._is_known(name, weight)
        }
        self._adopt(new, fingerprints(new))

    def _is_known(self, name: str, weight: "Weight") -> bool:
        return name in self._seen and (self._is_in_use or self._seen[name].dtype == weight.dtype)

    def _adopt(self, weights: Mapping[str, "Weight"], found: Mapping[str, str]) -> None:
        self._seen |= {name: _Seen(found[name], weight.dtype, _stamp(weight)) for name, weight in weights.items()}

    def unchanged(self, weights: Mapping[str, "Weight"]) -> dict[str, str]:
        """The fingerprints of the frozen weights that are still the base's. Only those written to are read."""
        self._trained.update(name for name, weight in weights.items() if not weight.is_frozen)
        frozen = {name: weight for name, weight in weights.items() if name not in self._trained and weight.has_values}
        self.note(frozen)
        self._is_in_use = True
        touched = {name: weight for name, weight in frozen.items() if _stamp(weight) != self._seen[name].stamp}
        found = fingerprints(touched)
        self._trained.update(name for name in touched if found[name] != self._seen[name].fingerprint)
        self._adopt(touched, found)
        return {name: self._seen[name].fingerprint for name in frozen if name not in self._trained}

    def note_restored(self, verified: Mapping[str, "Weight"], found: Mapping[str, str], read: Iterable[str]) -> None:
        """A checkpoint has shown the `verified` weights to be its base's, and the `read` ones to be trained."""
        self._adopt(verified, found)
        self._trained.difference_update(verified)
        self._trained.update(read)

    def has_seen(self, name: str) -> bool:
        return name in self._seen


def _stamp(weight: "Weight") -> Hashable:
    """A sample catches what optimizers write through `.data`. Ranks must agree on whether a sharded one changed."""
    return weight.stamp(), None if weight.is_sharded else sample_hash(weight.parameter, waits_for_devices=True)


def fingerprints(weights: Mapping[str, "Weight"]) -> dict[str, str]:
    """A hash of every byte of each. It is the same on any device and in any process."""
    distinct = {id(weight.parameter): weight for weight in weights.values()}
    by_id = {key: _fingerprint(weight) for key, weight in distinct.items()}
    return {name: by_id[id(weight.parameter)] for name, weight in weights.items()}


def _fingerprint(weight: "Weight") -> str:
    arrays = list(trees.arrays(capture(dict(zip(weight.entries, weight.whole(), strict=True)), NameFilter()).tree))
    hasher = xxh3_64()
    for array, content in zip(arrays, content_hashes(arrays), strict=True):
        hasher.update(_label(array) + content)
    return hasher.hexdigest()


def _label(array: Array) -> bytes:
    return f"{array.dtype.name}{array.shape}".encode()
