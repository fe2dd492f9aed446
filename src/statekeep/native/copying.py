"""Copy a statekeep checkpoint byte for byte, checking each block on the way and committing the manifest last."""

import contextlib
import errno
from collections.abc import Callable, Hashable
from functools import partial

from xxhash import xxh3_128_digest

from statekeep.errors import CheckpointError, FormatError, ReplacedError, missing_file, parsing
from statekeep.native import commit, container
from statekeep.native import folder as folders
from statekeep.native.checksum import HEADER_CHECKSUM
from statekeep.native.data_file import mismatch
from statekeep.native.folder import Shown
from statekeep.native.manifest import FileRecord
from statekeep.native.spans import Span, spans_of
from statekeep.runtime import progress, threads
from statekeep.runtime.buffers import BLOCK
from statekeep.storage.base import Path, no_guard
from statekeep.storage.files import Reader, in_order_if_needed

_ONLY_OURS = "is not in the statekeep format, which alone can be checked as it is copied. Use convert."


def copy_file(source: Path, dest: Path) -> int | None:
    """Returns how many bytes were sent, or None if the file was there already."""
    if not HEADER_CHECKSUM.is_in(source.read_bytes(128)):
        raise FormatError(f"{source} {_ONLY_OURS}")
    with source.open() as reader:
        identity, spans = spans_of(reader)
        if holds(dest, identity):
            return None
        if dest.kind():
            raise _taken(dest)
        return in_order_if_needed(partial(_send, reader, spans, dest))


def copy_folder(
    source: Path, dest: Path, *, guard: Callable[[], None] = no_guard, copied_files: dict[Hashable, Path] | None = None
) -> int | None:
    """As `copy_file`. `copied_files` gathers the copies, so that a file which steps share by a link is sent once."""
    if not folders.is_checkpoint(source, source.names()):
        if any(map(folders.DATA_FILE.fullmatch, source.names())):
            raise missing_file(str(source), folders.MANIFEST)
        raise FormatError(f"{source} {_ONLY_OURS}") if source.names() else _nothing_at(source)
    manifest = (source / folders.MANIFEST).read_bytes()
    contents = folders.decode(manifest, Shown, str(source / folders.MANIFEST), None, needs_key=False)
    copied_files = {} if copied_files is None else copied_files
    with parsing(str(source / folders.MANIFEST)):
        lacking = [record for record in contents.files if not holds(dest / record.name, record.identity)]
    identities = {record.name: _identity(source, record) for record in contents.files}
    copied_files.update({identities[r.name]: dest / r.name for r in contents.files if r not in lacking})
    if _has_manifest(dest, manifest, contents) and not lacking:
        return None
    sent = 0
    with commit.Transaction(dest, contents.save) as transaction:
        transaction.begin(overwrite=True)
        for record in lacking:
            earlier_copy = copied_files.get(identities[record.name])
            if earlier_copy is None or (dest / record.name).kind() or not (dest / record.name).link_to(earlier_copy):
                sent += copy_data_file(source, dest, record, contents.save)
            copied_files[identities[record.name]] = dest / record.name
        names = [record.name for record in contents.files]
        transaction.commit(manifest, names, overwrite=True, read_only=False, guard=guard)
    return sent + len(manifest)


def _identity(folder: Path, record: FileRecord) -> Hashable:
    """Files that are merely equal are each checked and sent: linked, one damaged block would spoil every step."""
    try:
        return record.identity, (folder / record.name).file_id()
    except FileNotFoundError:  # Copying it will say so.
        return object()


def _has_manifest(dest: Path, manifest: bytes, contents: Shown) -> bool:
    """Raises if `dest` holds another checkpoint. Only an earlier save of the same step may be replaced."""
    if dest.is_link() and not dest.kind():
        raise _taken(dest)
    if folders.MANIFEST not in dest.names():
        return False
    if (data := (dest / folders.MANIFEST).read_bytes()) == manifest:
        return True
    with contextlib.suppress(CheckpointError):
        there = folders.decode(data, Shown, str(dest), None, needs_key=False)
        old, new = there.run, contents.run
        if old and new and not dest.is_link():
            is_same_step = there.save == contents.save or (
                old.run_id and (old.run_id, old.step) == (new.run_id, new.step)
            )
            if is_same_step and old.serial < new.serial:
                return False
    raise _taken(dest)


def _taken(dest: Path) -> FileExistsError:
    return FileExistsError(errno.EEXIST, "Holds something else; remove it, or copy to another place", str(dest))


def _nothing_at(source: Path) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "No checkpoint has been completed in this folder", str(source))


def holds(path: Path, identity: str) -> bool:
    """Whether that very file is there, at its full length. Its data is not read again."""
    with contextlib.suppress(FileNotFoundError, IsADirectoryError, CheckpointError), path.open() as reader:
        return spans_of(reader)[0] == identity
    return False


def copy_data_file(source: Path, dest: Path, record: FileRecord, save: str) -> int:
    """From one checkpoint's folder to another's. Returns its size."""
    try:
        reader = (source / record.name).open()
    except FileNotFoundError:
        if folders.current_save(source) != save:
            raise ReplacedError.at(source) from None
        raise missing_file(str(source), record.name) from None
    with reader, threads.using(source.parallel_requests):
        _, spans = spans_of(reader, record.identity)
        return in_order_if_needed(partial(_send, reader, spans, dest / record.name))


def _send(reader: Reader, spans: list[Span], dest: Path) -> int:
    batches: list[list[Span]] = []
    for span in spans:
        if not batches or span.offset + span.length - batches[-1][0].offset > BLOCK:
            batches.append([])
        batches[-1].append(span)
    turns, in_any_order = threads.Turns(), dest.has_random_writes

    def send(index: int) -> None:
        batch = batches[index]
        start, end = batch[0].offset, batch[-1].offset + batch[-1].length
        with turns.of(index) as wait_for_turn, reader.read_temporary(start, end - start) as data:
            for span in batch:
                if xxh3_128_digest(data[span.offset - start :][: span.length]) != span.digest:
                    raise mismatch(reader.name, span.name)
            if in_any_order:
                writer.write_at(start, data)
            else:
                wait_for_turn()
                writer.stream.write(data)
            progress.advance(len(data))

    with dest.create() as writer:
        writer.expect(reader.size)
        header = container.read_header(reader)
        HEADER_CHECKSUM.check(header, reader.name)
        if in_any_order:
            writer.write_at(0, memoryview(header))
        else:
            writer.stream.write(header)
        threads.for_each(range(len(batches)), send)
    return reader.size
