"""Read a torch.distributed.checkpoint folder. Each chunk is a whole `torch.save` zip, or is in a file's safetensors."""

import contextlib
import functools
import io
import math
from collections.abc import Callable
from typing import Any

from statekeep.errors import CorruptCheckpointError, FormatError, UnsupportedValueError, missing_file, parsing
from statekeep.formats.base import FolderSource
from statekeep.formats.common import zips
from statekeep.formats.common.pickle import unpickler
from statekeep.formats.common.pickle.interpreter import attributes
from statekeep.formats.common.pieces import Window
from statekeep.formats.common.unread import other_checkpoints, tail, warn_of_unread
from statekeep.formats.pytorch import reader, tensors
from statekeep.formats.pytorch.storages import sizes
from statekeep.snapshot import boxes
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array, Piece, check_shape
from statekeep.snapshot.boxes import Box
from statekeep.snapshot.dtypes import DType
from statekeep.snapshot.tree import Branch, Node, Snapshot
from statekeep.storage.base import Path
from statekeep.storage.fileobject import FileObject
from statekeep.storage.files import Reader


class _Chunk(Piece):
    """Its zip is parsed only while it is being read."""

    __slots__ = ("_array", "_dtype", "_load", "_name", "_shape")

    def __init__(self, load: Callable[[], Node], name: str, dtype: DType, box: Box) -> None:
        self.box, self._shape = box, box.shape
        self._load, self._name, self._dtype = load, name, dtype
        self._array: Array | None = None

    @property
    def read_queue(self) -> object:
        return self

    def read_into(self, offset: int, out: memoryview) -> None:
        with parsing(self._name):
            array = self._array or self._load()
            if type(array) is not Array or (array.dtype, array.shape) != (self._dtype, self._shape):
                raise ValueError("a chunk is not what the metadata says")
        array.read_into(offset, out)
        self._array = array if offset + len(out) < array.nbytes else None

    def check(self) -> None:
        self.read_into(0, memoryview(bytearray(self._dtype.itemsize)))
        self._array = None


def folder_of_metadata(path: Path, kind: str | None) -> Path | None:
    return path.parent if kind == "file" and path.name == ".metadata" else None


def read_folder(source: FolderSource) -> Snapshot | None:
    folder, names, verify, where = source.folder, source.names, source.verify, str(source.folder)
    if ".metadata" not in names:
        if not any(name.endswith(".distcp") for name in names):
            return None
        raise CorruptCheckpointError(
            f"{where} is a DCP folder with no .metadata: its save did not finish, the hidden file was not copied, "
            "or each rank saved alone."
        )

    @functools.lru_cache(maxsize=64)
    def opened(name: str) -> Reader:
        return (folder / name).open()

    def is_in_safetensors(file: str, offset: int) -> bool:
        with opened(file).stream(min(offset, opened(file).size)) as stream:
            return stream.read(9)[4:] == b"\0\0\0\0{"

    @functools.lru_cache(maxsize=64)
    def safetensors_at(file: str, offset: int) -> Any:
        """All the tensors of a file follow its other values, and each one's offset is that of them all."""
        return source.open_part(FileObject(opened(file).stream(offset), str(folder / file))).tree.items

    def loader(info: Any, name: str) -> Callable[[], Node]:
        fields = attributes(info)
        file, offset, length = fields["relative_path"], fields["offset"], fields["length"]
        if fields.get("transform_descriptors"):
            raise FormatError(f"{where} was saved through a transform, such as compression, that statekeep lacks.")
        if file not in present:
            raise missing_file(where, str(file))

        def load() -> Node:
            if has_safetensors and is_in_safetensors(file, offset):
                return safetensors_at(file, offset)[name]
            return reader.read_zip(zips.Archive(Window(opened(file), offset, length), verify), f"{file}@{offset}:")

        return load

    present = set(names)
    data = (folder / ".metadata").read_bytes()
    with contextlib.ExitStack() as resources, parsing(f"{where}/.metadata"):
        resources.callback(opened.cache_clear)  # A reader closes when it is dropped.
        resources.callback(safetensors_at.cache_clear)
        metadata = attributes(unpickler.load(stream := io.BytesIO(data), len(data)))
        places = {}
        for index, info in metadata["storage_data"].items():
            fields = attributes(index)
            places[fields["fqn"], _size(fields.get("offset"))] = info
        chunk = next((attributes(info) for (_, start), info in places.items() if start is not None), {})
        has_safetensors = chunk.get("relative_path") in present and is_in_safetensors(
            chunk["relative_path"], chunk["offset"]
        )
        root = Branch("dict", {})
        try:
            for name, item in metadata["state_dict_metadata"].items():
                if item.name.endswith("TensorStorageMetadata"):
                    node = _tensor(item, f"{where}: {name}", lambda start: loader(places[name, start], name))  # noqa: B023
                else:
                    node = loader(places[name, None], name)()
                _insert(root, (metadata.get("planner_data") or {}).get(name, (name,)), node)
            tree = trees.from_containers(_with_lists(root))
            trees.leaves(tree)
        except UnsupportedValueError as error:
            raise FormatError(f"{where} cannot be read. {error}") from None
        ends: dict[str, int] = {}
        for fields in map(attributes, places.values()):
            file = fields["relative_path"]
            ends[file] = max(ends.get(file, 0), fields["offset"] + fields["length"])
        unlisted = [
            (name, "is not in its .metadata") for name in names if name.endswith(".distcp") and name not in ends
        ]
        warn_of_unread(where, [*tail(len(data), stream.tell(), "its .metadata"), *other_checkpoints(names)])

        def unread() -> list[tuple[str, str]]:
            """A rank with nothing to save leaves an empty file."""
            tails = (
                () if has_safetensors else (tail(opened(file).size, ends[file], file) for file in present & ends.keys())
            )
            return [*(row for row in unlisted if opened(row[0]).size), *(row for rows in tails for row in rows)]

        return Snapshot(tree, checksummed=not has_safetensors, unread=unread, resources=resources.pop_all())


def _size(raw: Any) -> tuple[int, ...] | None:
    return None if raw is None else tuple(sizes(raw))


def _tensor(item: Any, name: str, load_at: Callable[[Any], Callable[[], Node]]) -> Array:
    fields = attributes(item)
    properties = fields["properties"].state
    dtype = tensors.dtype_named((properties["dtype"] if type(properties) is dict else properties[0]).name)
    if dtype is None:
        raise FormatError(f"{name} has a dtype that statekeep does not read.")
    shape = check_shape(_size(fields["size"]) or (), dtype)
    chunks = [attributes(chunk) for chunk in fields["chunks"]]
    found = [Box(*(check_shape(_size(chunk[key]) or (), dtype) for key in ("offsets", "sizes"))) for chunk in chunks]
    found = [box for box in dict.fromkeys(found) if math.prod(box.shape)]
    if not boxes.tiles(shape, found):
        raise ValueError(f"the chunks of {name} do not make up the tensor")
    pieces = [_Chunk(load_at(box.start), name, dtype, box) for box in found]
    if len(pieces) == 1:
        pieces[0].box = None
    return Array(dtype, shape, pieces, "torch")


def _insert(root: Branch, path: Any, node: Node) -> None:
    for key in path[:-1]:
        root = root.items.setdefault(key, Branch("dict", {}))
    root.items[path[-1]] = node


def _with_lists(node: Node) -> Node:
    """In a path, an int is a position in a list."""
    if type(node) is not Branch or node.kind != "dict":
        return node
    items = {key: _with_lists(child) for key, child in node.items.items()}
    is_list = items and set(items) == set(range(len(items)))
    return Branch("list", dict(sorted(items.items()))) if is_list else Branch("dict", items)
