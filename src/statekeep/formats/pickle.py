"""Bare pickles: of NumPy's or JAX's arrays, of a Keras model, or joblib's. All but joblib's must be read whole."""

import functools
import io
import pickle
import re
import struct
from typing import Any

from statekeep.errors import FormatError
from statekeep.formats import joblib
from statekeep.formats.base import Source, refuse
from statekeep.formats.common import inner
from statekeep.formats.common.pickle import ndarrays, unpickler
from statekeep.formats.common.pickle.emitter import Emitter
from statekeep.formats.common.pickle.interpreter import Interpreter
from statekeep.formats.common.pickle.unpickler import Record
from statekeep.formats.pytorch import tensors
from statekeep.formats.singa.snapshot import VERSION_KEY
from statekeep.native.destination import Destination
from statekeep.snapshot.tree import Branch, Node, Snapshot

# Protocols 0 and 1 have no mark of their own, so this is how their dicts, lists and objects start.
_START = re.compile(rb"\x80[\x02-\x05]|\([dl][p.SVI(]|[}\]][q(.]|c[a-z_][\w.]*\n\w+\n")

_MARK = b"statekeep: exact types"
_EXACT_TYPES = pickle.BINUNICODE + struct.pack("<I", len(_MARK)) + _MARK + pickle.POP
"""It starts a copy of a snapshot with `exact_types`, and leaves nothing on an unpickler's stack."""


def recognises(source: Source) -> bool:
    return bool(_START.match(source.head))


def read(source: Source) -> Snapshot:
    pickles = _each_pickle(source)
    rules = tensors.RULES | joblib.RULES | {"builtins.getattr": functools.partial(_keras_model, source)}
    tree = Interpreter(source.name, rules).tree(pickles[0] if len(pickles) == 1 else pickles)
    version = tree.items.get(VERSION_KEY) if type(tree) is Branch else None
    snapshot = Snapshot(tree, {VERSION_KEY: version}, [VERSION_KEY]) if type(version) is int else Snapshot(tree)
    snapshot.exact_types = source.head[2:].startswith(_EXACT_TYPES)
    return snapshot


def _each_pickle(source: Source) -> list[Any]:
    reader, stream, found = source.reader, source.reader.stream(), []
    while rest := reader.size - stream.tell():
        if not _START.match(reader.read(stream.tell(), min(rest, 256))):
            raise FormatError(
                f"{source.name} has {rest:,} bytes after its pickle. Either it is damaged, or a library that statekeep "
                "does not know keeps data there: then load it with that library, and save it again."
            )
        found.append(unpickler.load(stream, reader.size, on_built=functools.partial(joblib.take_array, reader, stream)))
    return found


def _keras_model(source: Source, interpreter: Interpreter, record: Record) -> Node:
    """Keras 3 pickles a call to a class's method, with a `.keras` file in a `BytesIO`."""
    if len(record.args) != 3 or record.args[1] != "_unpickle_model":
        return interpreter.fields(record)
    file = io.BytesIO(ndarrays.raw_bytes(record.args[2].state[0]))
    model = inner.open_file(source, file, "a Keras model")
    model.check()
    return model.tree


def write(snapshot: Snapshot, dest: Destination) -> None:
    emitter = Emitter()
    if snapshot.exact_types:
        emitter.add(_EXACT_TYPES)
    emitter.emit(snapshot.tree)
    refuse(dest, "pickle", emitter.problems)
    with dest.create() as writer:
        for chunk in emitter.chunks():
            writer.stream.write(chunk)
