"""Snapshots to bytes and back. Each format is a module with `recognises`, `read` and `write`, and a row here."""

import importlib
from typing import Any, NamedTuple

from statekeep.errors import FormatError, UnsupportedValueError
from statekeep.formats.base import Destination
from statekeep.state.tree import Snapshot


class Format(NamedTuple):
    name: str
    reader: str | None
    writer: str | None
    """A module's `write`, or another function of it after a colon."""
    extensions: tuple[str, ...] = ()
    compresses: bool = False
    metadata: tuple[str, ...] | type | None = None
    """The keys that it can hold, or the type that the values of any keys must have."""


# Recognition goes down this table, so formats with weak marks come last.
FORMATS = (
    Format("statekeep", "native.reader", "native.writer", compresses=True, metadata=object),
    Format("safetensors", "safetensors.file", "safetensors.file", metadata=str),
    Format("safetensors", "safetensors.sharded", None),
    Format("torch", "pytorch.reader", "pytorch.writer", (".pt", ".pth", ".pth.tar", ".pt.tar")),
    Format("espnet", None, "pytorch.writer:write_espnet"),
    Format("singa", "singa.archive", "singa.archive", compresses=True),
    Format("npz", "npz", "npz", (".npz",), compresses=True),
    Format("npy", "npy", None, (".npy",)),
    Format("Caffe's HDF5", None, None, (".caffemodel.h5", ".solverstate.h5")),
    Format("hdf5", "hdf5", "hdf5", (".h5", ".hdf5", ".hdf"), compresses=True),
    Format("singa-snapshot", "singa.snapshot", "singa.snapshot", metadata=("SINGA_VERSION",)),
    Format("pickle", "pickles.plain", "pickles.plain", (".pkl", ".pickle")),
    Format("mindspore", "mindspore.reader", "mindspore.writer", metadata=("model_type",)),
    Format(
        "caffe",
        "caffe.reader",
        "caffe.writer",
        (".caffemodel", ".solverstate"),
        metadata=("name",),
    ),
    Format("dcp", None, None, (".distcp",)),
    *(Format(name, None, None, ends) for name, ends in [("ONNX", (".onnx",)), ("GGUF", (".gguf",))]),
    Format("TensorFlow", None, None, (".pb", ".tflite", ".keras")),
)

_AMBIGUOUS = {
    ".ckpt": ("mindspore", "torch", "statekeep"),
    ".bin": ("torch", "singa-snapshot", "pickle", "statekeep"),
    ".zip": ("singa", "torch", "npz"),
}
_WRITABLE = {row.name: row for row in FORMATS if row.writer}


def module(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}")


def for_writing(dest: Destination, name: str | None) -> Format:
    """The format that a name, or else the destination's extension, selects; checked against the options."""
    if name is None:
        name = _by_extension(dest)
    if name not in _WRITABLE:
        cannot = (
            f"statekeep does not write {name}" if any(name == row.name for row in FORMATS) else f"{name!r} is no format"
        )
        raise FormatError(f"{dest.place}: {cannot}. Pass one of these as format: {', '.join(_WRITABLE)}.")
    row = _WRITABLE[name]
    if dest.compression and not row.compresses:
        raise FormatError(f"{dest.place}: the {name} format has no compression. Leave compression out.")
    if dest.shard_size is not None and name != "safetensors":
        raise FormatError(f'{dest.place}: only format="safetensors" takes shard_size.')
    return row


def _by_extension(dest: Destination) -> str:
    stem, _, rank = dest.place.name.lower().rpartition(".rank.")
    filename = stem if stem and rank.isdigit() else dest.place.name.lower()
    for extension, names in _AMBIGUOUS.items():
        if filename.endswith(extension):
            raise FormatError(
                f"{dest.place}: several formats use {extension}. Pass one of these as format: {', '.join(names)}."
            )
    default = "statekeep" if dest.shard_size is None else "safetensors"
    return next((row.name for row in FORMATS if filename.endswith(row.extensions)), default)


def held_metadata(row: Format, metadata: dict[str, Any]) -> dict[str, Any]:
    """The part of the metadata that a format has a place for."""
    rule = row.metadata or ()
    return {
        key: value
        for key, value in metadata.items()
        if (isinstance(value, rule) if isinstance(rule, type) else key in rule)
    }


def check_metadata(row: Format, metadata: dict[str, Any], dest: Destination) -> None:
    if lost := [key for key in metadata if key not in held_metadata(row, metadata)]:
        rule = row.metadata
        holds = "only text" if rule is str else f"only {', '.join(rule)}" if isinstance(rule, tuple) else "none"
        raise UnsupportedValueError(
            f"{dest.place}: the {row.name} format has no place for the metadata {lost}; it holds {holds}."
        )


def write(row: Format, snapshot: Snapshot, dest: Destination) -> None:
    name, _, function = ("safetensors.sharded" if dest.shard_size else str(row.writer)).partition(":")
    getattr(module(name), function or "write")(snapshot, dest)
