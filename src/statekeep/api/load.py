"""`load` and `restore`."""

import functools
from typing import Any, Literal

from statekeep.adapters import table as adapters
from statekeep.api import options, pretrained
from statekeep.api.reading import Selection, read_with, restore_together
from statekeep.distributed.group import Group
from statekeep.distributed.own_values import OwnValues, warn_of_rank_0s_values
from statekeep.distributed.shares import Shares
from statekeep.errors import MismatchError
from statekeep.formats.common import saved_types
from statekeep.objects import apply, hints
from statekeep.objects.build import Builder
from statekeep.objects.capture import walk
from statekeep.objects.match import Match, match
from statekeep.objects.report import RestoreReport
from statekeep.runtime.collector import gc_paused
from statekeep.snapshot import tree as trees
from statekeep.snapshot.renaming import Rename
from statekeep.snapshot.selection import NameFilter, Patterns, for_rank
from statekeep.snapshot.tree import Snapshot
from statekeep.storage.base import Place
from statekeep.storage.locating import Location


def load(
    source: Location,
    *,
    into: Literal["numpy", "torch", "jax"] | None = None,
    like: object = None,
    device: object = None,
    root: str | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    verify: bool = True,
    decryption_key: bytes | str | None = None,
    group: object = None,
) -> Any:
    """Read a checkpoint of any format into new objects. No file can run code or import a module.

    Args:
        source: A path, a URL or a binary file object. A run's folder means its latest step.
        into: The framework whose arrays to make. By default it is the one that each array was saved from, or NumPy
            where the format does not say.
        like: A template. The result has its classes, dtypes, devices and sharding, and the template is not changed.
        device: Where to put PyTorch or JAX arrays: a device, or a JAX sharding. By default they are on the CPU.
        root: The name of one subtree, which becomes the whole. It is applied first.
        include: Read only the entries whose names match this shell glob, or one of these.
        exclude: Leave out the entries whose names match this shell glob, or one of these.
        verify: Whether to check the arrays' checksums. Pass False to rescue what is left of a damaged file.
        decryption_key: The key of an encrypted file.
        group: A torch process group, an mpi4py communicator or `"jax"`. Every rank in it must make this call.

    Returns:
        The state. Without `like`, your own classes come back as their fields, unless they are registered.

    Raises:
        CorruptCheckpointError: The checkpoint is damaged.
        FormatError: Its format is unknown or too new, or needs an extra or a key.
        MismatchError: It does not fit `like`, or has nothing under `root`.
        CheckpointError: Its arrays' framework is not installed, or another rank failed.
        FileNotFoundError: There is no checkpoint at `source`.
        ValueError: The arguments contradict each other.

    Example:
        ```python
        state = sk.load("state.safetensors")
        weights = sk.load("state.safetensors", root="model", into="numpy")
        ```
    """
    ranks = options.ranks_that_share(source, all_ranks := Group.of(group))
    with ranks.beginning():
        place = options.place_for(source, all_ranks)
        if like is not None and (into or device is not None):
            raise ValueError("like decides the kind and device of each array, so leave into and device out.")
        if into == "numpy" and device is not None:
            raise ValueError("NumPy arrays have no device, so leave device out.")
        selection, key = Selection(root, NameFilter(include, exclude)), options.key_bytes(decryption_key)

    def read(stored: Snapshot) -> Any:
        options.warn_if_not_encrypted(stored, key)
        if like is not None:
            return _restore(like, stored, place, selection, ranks, strict=True, copy=True)[0]
        selected = selection.of(OwnValues(stored, ranks, loose_values_too=False).applied(only_whole=True))
        warn_of_rank_0s_values(selected)
        tree = selected.tree
        selection.name_filter.warn_of_unused()
        framework = _framework_to_place(tree, device) if into is None and device is not None else into
        stored.check()
        return Builder(stored.source, framework, device, None if ranks.is_local else ranks.rank).build(tree)

    with gc_paused():
        return read_with(place, ranks, read, verify=verify, key=key)


def _framework_to_place(tree: trees.Node, device: object) -> str | None:
    """If no array would come back as a kind that can go on a device, they all become the device's kind."""
    with_devices = {name for name, row in adapters.frameworks().items() if row.has_devices}
    return None if any(a.kind in with_devices for a in trees.arrays(tree)) else adapters.framework_for_device(device)


def restore(
    target: object,
    source: Location,
    *,
    strict: bool = True,
    root: str | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    rename: Rename = None,
    verify: bool = True,
    decryption_key: bytes | str | None = None,
    group: object = None,
) -> RestoreReport:
    """Fill live objects in place from a checkpoint of any format, reading straight into their arrays.

    Names, shapes and dtypes are checked first, so a mismatch changes nothing. A Transformers or PEFT model also takes
    what its `save_pretrained` wrote. A target that holds the values of a patch's base needs only the patch.

    Args:
        target: A model, an optimizer or an array, or any nesting of them and of plain values in containers.
        source: A path, a URL or a binary file object. A run's folder means its latest step.
        strict: Whether every entry must fit. If not, what fits is restored, and the report lists the rest.
            If nothing fits, there is a warning.
        root: The name of one subtree of the checkpoint, which becomes the whole. It is applied first.
        include: Restore only the entries whose names match this shell glob, or one of these.
        exclude: Leave out the entries whose names match this shell glob, or one of these.
        rename: A mapping of regular expressions to replacements, or a function, from stored names to the target's.
            It is applied last.
        verify: Whether to check the arrays' checksums.
        decryption_key: The key of an encrypted file.
        group: A torch process group, an mpi4py communicator or `"jax"`. Every rank in it must make this call.

    Returns:
        The names that were restored, and those that were not.

    Raises:
        MismatchError: The checkpoint does not fit. The message suggests the arguments under which it would.
        CorruptCheckpointError: The checkpoint is damaged. The target may be partly filled.
        FormatError: Its format is unknown or too new, or needs an extra or a key.
        UnsupportedValueError: The target cannot be changed in place, or is sharded and there is no `group`.
        CheckpointError: Another rank failed or did not arrive.
        FileNotFoundError: There is no checkpoint at `source`.

    Example:
        ```python
        sk.restore(model, "state.safetensors", root="model")
        sk.restore(model, "state.safetensors", root="model", exclude="head.*")  # All but the last layer.
        ```
    """
    ranks = options.ranks_that_share(source, all_ranks := Group.of(group))
    with ranks.beginning():
        place = options.place_for(source, all_ranks)
        selection, key = Selection(root, NameFilter(include, exclude), rename), options.key_bytes(decryption_key)

    def read(stored: Snapshot) -> RestoreReport:
        options.warn_if_not_encrypted(stored, key)
        return _restore(target, stored, place, selection, ranks, strict=strict, copy=False)[1]

    with gc_paused():
        return read_with(place, ranks, read, verify=verify, key=key)


def _restore(
    target: object, stored: Snapshot, place: Place, selection: Selection, group: Group, *, strict: bool, copy: bool
) -> tuple[Any, RestoreReport]:
    def own_tree() -> trees.Node:
        return for_rank(Snapshot(walk(target, NameFilter(), group.rank).tree), group.rank).tree

    shares = Shares(group, saved_types.applied(stored), functools.cache(own_tree), loose_values_too=False)

    def checked_match() -> Match:
        selected = shares.of(lambda own: pretrained.select_for(target, own, selection, place, strict=strict))
        matched = match(target, selected, selection.name_filter, copy=copy)
        try:
            apply.check(matched, strict=strict)
        except MismatchError as error:
            if not matched.findings.restored and (advice := pretrained.advice(stored, selection)):
                raise MismatchError(f"{error}\n{advice}") from None
            raise
        found = matched.findings
        found.warnings += shares.check(matched.snapshot, found.restored, found.sharded)
        if not found.restored and (found.missing or found.mismatched or found.left_out):
            found.warnings.append(hints.warning_of_nothing_restored(matched))
        selection.name_filter.warn_of_unused()
        return matched

    return restore_together(group, checked_match)
