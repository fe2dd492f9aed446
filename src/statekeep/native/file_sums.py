"""Checksums for a folder whose files are in other programs' formats, as a Trainer's checkpoint is."""

import msgspec
from xxhash import xxh3_128

from statekeep.errors import CorruptCheckpointError, parsing, printable
from statekeep.runtime.buffers import BLOCK
from statekeep.storage.base import Path

LIST = "statekeep_checksums.json"


def write(folder: Path) -> None:
    """List every file in the folder and below it."""
    sums = {name: _checksum(file) for name, file in files_in(folder).items() if name != LIST}
    (folder / LIST).write_bytes(msgspec.json.format(msgspec.json.encode(sums)))


def has_list(folder: Path) -> bool:
    return (folder / LIST).kind() == "file"


def read(folder: Path) -> dict[str, str]:
    with parsing(str(folder / LIST)):
        return msgspec.json.decode((folder / LIST).read_bytes(), type=dict[str, str])


def check(folder: Path, ending: str = "") -> None:
    """Check the listed files whose names have this ending. Files that were added later are no damage."""
    files = files_in(folder)
    for name, checksum in read(folder).items():
        if name.endswith(ending) and (name not in files or _checksum(files[name]) != checksum):
            problem = "does not match its checksum" if name in files else "is missing"
            raise CorruptCheckpointError(
                f"{folder} is damaged: {printable(name)} {problem}. Copy it again, or use an earlier checkpoint. If "
                f"you have changed the folder on purpose, delete its {LIST}."
            )


def files_in(folder: Path) -> dict[str, Path]:
    """By their paths from the folder. Links to folders are not followed."""
    found = {}
    for name in folder.names():
        if (child := folder / name).is_regular_file():
            found[name] = child
        elif not child.is_link():
            found |= {f"{name}/{inner}": file for inner, file in files_in(child).items()}
    return found


def _checksum(file: Path) -> str:
    hasher = xxh3_128()
    with file.open() as reader:
        for offset in range(0, reader.size, BLOCK):
            with reader.read_temporary(offset, min(BLOCK, reader.size - offset)) as block:
                hasher.update(block)
    return hasher.hexdigest()
