"""Where zarr's keys are kept. Every file is opened through our own storage, so none can lie outside the folder."""

import abc
import functools
import io
import urllib.parse
from typing import Any

from statekeep.errors import FormatError, missing_file, require
from statekeep.formats.common.pieces import Window
from statekeep.snapshot import tree as trees
from statekeep.storage.base import Path
from statekeep.storage.fileobject import StreamReader
from statekeep.storage.files import Reader

OCDBT_MANIFEST = "manifest.ocdbt"


class Store(abc.ABC):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._file = functools.lru_cache(maxsize=64)(self._open_file)

    def _open_file(self, path: str) -> Reader | None:
        try:
            return functools.reduce(Path.__truediv__, path.split("/"), self.folder).open()
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            return None

    @abc.abstractmethod
    def open(self, key: str) -> Reader | None:
        """None if there is no such key."""

    @abc.abstractmethod
    def array_names(self) -> set[str]:
        """Those that may be stored here."""

    def close(self) -> None:
        self._file.cache_clear()  # A reader closes when it is dropped.


class Files(Store):
    def open(self, key: str) -> Reader | None:
        return self._file(key)

    def array_names(self) -> set[str]:
        return set(self.folder.names())


class Ocdbt(Store):
    """A B+tree of keys. tensorstore checks and decodes each of its nodes, from a copy in memory."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        purpose = f"{folder} is an Orbax checkpoint, and reading it"
        self._tensorstore = require("tensorstore", extra="orbax", purpose=purpose)
        self._values: dict[str, bytes | str] = {}
        """Each key's bytes, or their location."""
        manifest = self._decode(OCDBT_MANIFEST, self._data_file(OCDBT_MANIFEST))
        if "versions" not in manifest:
            raise FormatError(f"{folder} has an OCDBT database with numbered manifests. Restore it with Orbax.")
        root = manifest["versions"][-1]["root"].get("location") if manifest["versions"] else None
        waiting, seen = [(root, b"")] if root else [], set[str]()
        while waiting:
            location, prefix = waiting.pop()
            if location in seen or len(seen) > trees.MAX_ENTRIES:
                raise ValueError("the nodes of its database are no tree")
            seen.add(location)
            for entry in self._node(location)["entries"]:
                if "subtree_common_prefix" in entry:
                    waiting.append((entry["location"], prefix + entry["subtree_common_prefix"]))
                else:
                    value = entry["inline_value" if "inline_value" in entry else "indirect_value"]
                    self._values[(prefix + entry["key"]).decode()] = value

    def _data_file(self, path: str) -> Reader:
        if (file := self._file(path)) is None:
            raise missing_file(str(self.folder), path)
        return file

    def _range(self, location: str) -> Reader:
        _, base, path, offset, size = location.split(":")
        return Window(self._data_file(urllib.parse.unquote(base + path)), int(offset), int(size))

    def _node(self, location: str) -> Any:
        """The paths in a node are relative to the base of its own."""
        base, data = location.split(":")[1], self._range(location)
        return self._decode(urllib.parse.unquote(base) + "node", data, f"btreenode:{base}:node:0:{data.size}")

    def _decode(self, key: str, data: Reader, location: str | None = None) -> Any:
        memory = self._tensorstore.KvStore.open("memory://").result()
        memory[key] = bytes(data.read(0, data.size))
        try:
            return self._tensorstore.ocdbt.dump(memory, location).result()
        except ValueError as error:
            raise ValueError(f"{data.name} does not decode ({str(error).partition(' [')[0]})") from None

    def open(self, key: str) -> Reader | None:
        if isinstance(value := self._values.get(key), bytes):
            return StreamReader(io.BytesIO(value), str(self.folder))
        return None if value is None else self._range(value)

    def array_names(self) -> set[str]:
        return {key.rpartition("/")[0] for key in self._values if key.endswith(("/.zarray", "/zarr.json"))}
