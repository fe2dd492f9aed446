"""The manifest: what a checkpoint holds, and where."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar

import msgspec

from statekeep.errors import FormatError, printable
from statekeep.native import tree_json
from statekeep.native.encryption import Encrypted
from statekeep.snapshot import dtypes
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array, Piece, check_shape
from statekeep.snapshot.boxes import Box, Shape
from statekeep.snapshot.dtypes import DType
from statekeep.snapshot.ranks import Role
from statekeep.snapshot.tree import Branch, Snapshot

FORMAT_NAME = "statekeep"
VERSION = 1
"""The one that is written, unless a checkpoint has a feature that its readers would misread."""
WITH_FEATURES = 2
DIFFERING_REPLICAS = "differing replicas"
COMPRESSED_MANIFEST = "compressed manifest"
PATCH = "patch"
ENCRYPTED = "encrypted"

_FEATURES = frozenset({DIFFERING_REPLICAS, COMPRESSED_MANIFEST, PATCH, ENCRYPTED})
_KINDS = frozenset({"numpy", "torch", "jax", "scalar", "bytes"})
_INEXACT = "inexact"


class ArrayRecord(msgspec.Struct, array_like=True, gc=False):
    name: str
    """The array's first name in the tree, under which files hold it."""
    dtype: str
    shape: tuple[int, ...]
    kind: str


class EncodingRecord(msgspec.Struct, omit_defaults=True):
    """How a tensor that went through a codec is stored."""

    codec: str
    size: Annotated[int, msgspec.Meta(ge=0)]
    width: int
    lengths: list[Annotated[int, msgspec.Meta(ge=1)]]
    unencoded_hashes: str = msgspec.field(name="plain")
    base_hashes: str = msgspec.field(name="base", default="")
    """For a patch: of the blocks that it was made against."""


class BaseRecord(msgspec.Struct):
    """What a patch was made against."""

    names: Annotated[list[str], msgspec.Meta(min_length=1, max_length=100)]
    """Of its base, of that one's base, and so on, up to a whole checkpoint."""
    identity: str


class Manifest(msgspec.Struct, omit_defaults=True, kw_only=True):
    version: int
    features: list[str] = []
    tree: Any
    arrays: list[ArrayRecord]
    metadata: Any = None
    excluded: list[str] = []
    base: BaseRecord | None = None


class FileManifest(Manifest, omit_defaults=True, kw_only=True):
    block_size: Annotated[int, msgspec.Meta(ge=4096, le=64 << 20)]
    hashes: str
    encodings: dict[str, EncodingRecord] = msgspec.field(name="packed", default_factory=dict)
    tags: str = ""


class EncryptedFile(msgspec.Struct):
    """What an encrypted file shows of its manifest. It is enough to check the file as it is copied."""

    version: int
    features: list[str]
    encrypted: Encrypted
    lengths: list[Annotated[int, msgspec.Meta(ge=1, le=128 << 20)]]
    hashes: str
    """Of the spans of ciphertext that have those lengths."""


class FileRecord(msgspec.Struct, array_like=True, gc=False):
    name: str
    identity: str
    """Its header's checksum, or its salt if it is encrypted."""


class PieceRecord(msgspec.Struct, array_like=True, gc=False, frozen=True):
    """A box of an array, held by a file under the array's name. With no box, it is the whole array."""

    file: Annotated[int, msgspec.Meta(ge=0)]
    start: tuple[int, ...] | None = None
    shape: tuple[int, ...] | None = None

    @property
    def box(self) -> Box | None:
        return None if self.start is None else Box(self.start, self.shape or ())


class StepRecord(msgspec.Struct, omit_defaults=True):
    step: int
    epoch: int
    serial: int
    """Counts a run's saves, which tells the later of two saves of one step."""
    metrics: dict[str, float | str] = {}
    metric: str | None = None
    mode: str = "min"
    # Steps that early releases wrote lack the rest.
    folder: str | None = None
    """The name that the run gave the step's folder. Under any other, the step is a user's copy."""
    run_id: str | None = None
    home: str | None = None
    """A hash of where the run's folder was. Among the steps of several runs, it shows which were saved here."""
    time: float | None = None
    nbytes: int | None = None
    has_nan: bool | None = None
    """None if nobody looked."""
    nan_at_start: list[str] | None = None
    """The arrays that held a NaN when the run first started, which are no alarm."""
    finished: bool = False
    """Whether the program has called `run.finish`."""
    goes_on: bool = False
    """Whether the step was saved after a `break`, and no loop followed. A later launch goes on in the one it left."""


Index = Annotated[int, msgspec.Meta(ge=0)]


class DifferingRecord(msgspec.Struct, array_like=True, gc=False):
    array: Index
    role: Role
    holders: Index
    copies: Index


class RanksRecord(msgspec.Struct, omit_defaults=True):
    """How the ranks' states differed from the tree."""

    count: int
    differing: list[DifferingRecord] = []
    copies: list[list[PieceRecord]] = []
    """Each list has every distinct copy of an array's pieces."""
    holders: list[list[list[int]]] = []
    """Each list has, for each such copy, the ranks that held it."""
    values: list[tuple[list[int], dict[str, Any]]] = []
    """Ranks, and their own plain values by name."""
    in_objects: list[str] = []
    entries: list[tuple[list[int], list[tuple[Index, Index]]]] = []
    """Ranks, and the ranges of the tree's shared leaves that they had, in their order. It is empty if each had all."""


class FolderManifest(Manifest, omit_defaults=True, kw_only=True):
    save: str
    files: list[FileRecord]
    layouts: list[list[PieceRecord]]
    layout_of: list[Index]
    ranks: RanksRecord | None = None
    run: StepRecord | None = None


class _Versioned(msgspec.Struct):
    version: int


class _WithFeatures(msgspec.Struct):
    features: list[str] = []


_M = TypeVar("_M")


def decode(text: Any, kind: type[_M], where: str) -> _M:
    features_of(text, where)
    return msgspec.json.decode(text, type=kind)


def features_of(text: Any, where: str) -> list[str]:
    """Raises unless this statekeep has them all."""
    version = msgspec.json.decode(text, type=_Versioned).version
    features = msgspec.json.decode(text, type=_WithFeatures).features if version == WITH_FEATURES else []
    if version != VERSION and not features:
        raise FormatError(f"{where} is in statekeep format {version}, which is new to this statekeep. Upgrade it.")
    if unknown := sorted(set(features) - _FEATURES):
        raise FormatError(f'{where} needs "{printable(unknown[0])}", which is new to this statekeep. Upgrade it.')
    return features


def version_for(features: Sequence[str]) -> dict[str, Any]:
    """The fields of a manifest that has these features."""
    return {"version": WITH_FEATURES if features else VERSION, "features": list(features)}


def record_of(array: Array, name: str) -> ArrayRecord:
    return ArrayRecord(name, dtypes.name_of(array.dtype), array.shape, array.kind)


def describe(
    snapshot: Snapshot, names: dict[Array, str] | None = None, records: msgspec.Raw | None = None
) -> tuple[dict[str, Any], dict[Array, str]]:
    """The fields of `Manifest` for a snapshot, and its arrays with their names, in the table's order.

    `records` is that table, if it has been encoded already.
    """
    names = trees.arrays(snapshot.tree) if names is None else names
    number = {array: position for position, array in enumerate(names)}.__getitem__
    fields = {
        "version": VERSION,
        "tree": tree_json.encode(snapshot.tree, number),
        "arrays": [record_of(array, name) for array, name in names.items()] if records is None else records,
        "excluded": snapshot.excluded,
    }
    if snapshot.metadata:
        fields["metadata"] = tree_json.encode(trees.from_containers(snapshot.metadata), number)
    return fields, names


FindPieces = Callable[[int, str, DType, Shape], Sequence[Piece]]
"""Finds the bytes of an array, given its place in the table, name, dtype and shape."""


def to_snapshot(contents: Manifest, where: str, pieces: FindPieces) -> Snapshot:
    return with_arrays(contents, where, arrays_of(contents, where, pieces))


def arrays_of(contents: Manifest, where: str, pieces: FindPieces) -> list[Array]:
    arrays = []
    known: dict[tuple[str, Shape, str], DType] = {}
    for position, record in enumerate(contents.arrays):
        key = (record.dtype, record.shape, record.kind)
        if (dtype := known.get(key)) is None:
            dtype = known[key] = _dtype(record, where)
            check_shape(record.shape, dtype)
        arrays.append(Array(dtype, record.shape, pieces(position, record.name, dtype, record.shape), record.kind))
    return arrays


def with_arrays(contents: Manifest, where: str, arrays: list[Array]) -> Snapshot:
    metadata = trees.to_containers(tree_json.decode(contents.metadata, (), where)) or {}
    tree = tree_json.decode(contents.tree, arrays, where)
    exact = type(tree) is not Branch or _INEXACT not in tree.attrs
    if not exact:
        tree.attrs = {key: value for key, value in tree.attrs.items() if key != _INEXACT}
    return Snapshot(
        tree, dict(metadata), contents.excluded, FORMAT_NAME, exact_types=exact, source=where, checksummed=True
    )


def with_inexact_types_noted(snapshot: Snapshot) -> Snapshot:
    """For a copy of a file, so that it restores as that file does. An array in it may stand for a list, say."""
    if snapshot.exact_types or type(tree := snapshot.tree) is not Branch:
        return snapshot
    return dataclasses.replace(snapshot, tree=Branch(tree.kind, tree.items, {**tree.attrs, _INEXACT: True}))


def _dtype(record: ArrayRecord, where: str) -> DType:
    try:
        if record.kind in _KINDS:
            return dtypes.parse(record.dtype)
    except ValueError:
        pass
    raise FormatError(
        f"{where}: {printable(record.name)} is a {record.kind!r} array of {record.dtype!r}, "
        "which is new to this statekeep. Upgrade it."
    )
