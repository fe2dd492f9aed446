"""A bare pickle of NumPy arrays, as SINGA and Dragon write. It must be read whole."""

import pickle
import re
import struct

from statekeep.formats.base import Source, refuse
from statekeep.formats.common.pickle import unpickler
from statekeep.formats.common.pickle.emitter import Emitter
from statekeep.formats.common.pickle.interpreter import Interpreter
from statekeep.formats.pytorch import tensors
from statekeep.formats.singa.snapshot import VERSION_KEY
from statekeep.native.destination import Destination
from statekeep.snapshot.tree import Branch, Snapshot

# Protocols 0 and 1 have no mark of their own, so this is how their dicts, lists and objects start.
_START = re.compile(rb"\x80[\x02-\x05]|\([dl][p.SVI(]|[}\]][q(.]|c[a-z_][\w.]*\n\w+\n")

_MARK = b"statekeep: exact types"
_EXACT_TYPES = pickle.BINUNICODE + struct.pack("<I", len(_MARK)) + _MARK + pickle.POP
"""It starts a copy of a snapshot with `exact_types`, and leaves nothing on an unpickler's stack."""


def recognises(source: Source) -> bool:
    return bool(_START.match(source.head))


def read(source: Source) -> Snapshot:
    stream = source.reader.stream()
    raw = unpickler.load(stream, source.reader.size)
    if stream.read(1):
        raise ValueError("more data follows its pickle, as in a file of several pickles or of joblib's")
    tree = Interpreter(source.name, tensors.RULES).tree(raw)
    version = tree.items.get(VERSION_KEY) if type(tree) is Branch else None
    snapshot = Snapshot(tree, {VERSION_KEY: version}, [VERSION_KEY]) if type(version) is int else Snapshot(tree)
    snapshot.exact_types = source.head[2:].startswith(_EXACT_TYPES)
    return snapshot


def write(snapshot: Snapshot, dest: Destination) -> None:
    emitter = Emitter()
    if snapshot.exact_types:
        emitter.add(_EXACT_TYPES)
    emitter.emit(snapshot.tree)
    refuse(dest, "pickle", emitter.problems)
    with dest.create() as writer:
        for chunk in emitter.chunks():
            writer.stream.write(chunk)
