"""One suite for every kind of storage. A new kind adds itself to the two fixtures."""

import contextlib
import io
import os
import threading

import pytest

from statekeep.errors import CorruptCheckpointError, ReplacedError
from statekeep.runtime import threads
from statekeep.runtime.buffers import BLOCK
from statekeep.storage.bucket import lease
from statekeep.storage.locating import locate
from support import python

BUCKETS = [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ("minio", "azurite")]
DATA = bytes(range(251)) * (2 * BLOCK // 251 + 7)


def folder_of(kind, request):
    fixture = request.getfixturevalue
    return locate(fixture("tmp_path") / "new" if kind == "local" else fixture("url_on")(fixture(kind)))


@pytest.fixture(params=["local", *BUCKETS])
def folder(request):
    """An empty folder that does not exist yet."""
    return folder_of(request.param, request)


class Rewinding(io.BytesIO):
    """Ready to be read once a writer has flushed it."""

    def flush(self):
        self.seek(0)


@pytest.fixture(params=["local", *BUCKETS, "file object"])
def place(request):
    return locate(Rewinding()) if request.param == "file object" else folder_of(request.param, request) / "file"


@pytest.mark.parametrize("size", [0, 1, 4097, len(DATA)])
def test_what_is_written_is_read(place, size):
    with place.create() as writer:
        writer.expect(size)
        for at in range(0, size, 1_000_003):
            writer.stream.write(DATA[at : min(size, at + 1_000_003)])
    assert place.kind() == "file"
    assert place.read_bytes() == DATA[:size]


def test_every_way_to_read_gives_the_same_bytes_from_any_thread(place):
    place.write_bytes(DATA)

    def read(offset):
        size, seen = min(BLOCK, len(DATA) - offset), bytearray()
        expected, out = DATA[offset : offset + size], memoryview(bytearray(size))
        reader.read_and_observe(offset, out, seen.extend)
        with reader.read_temporary(offset, size) as temporary:
            assert bytes(temporary) == expected
        assert bytes(out) == seen == reader.read(offset, size) == reader.stream(offset, size).read(size) == expected

    with place.open() as reader:
        assert reader.size == len(DATA)
        threads.for_each([0, 1, 4095, BLOCK, len(DATA) - 1], read)
        small = [(offset, memoryview(bytearray(9))) for offset in (BLOCK, 5, 0, 100_000)]
        reader.read_many(small)
        assert all(out == DATA[offset : offset + 9] for offset, out in small)


def test_a_read_past_the_end_is_damage(place):
    place.write_bytes(b"abc")
    with place.open() as reader, pytest.raises(CorruptCheckpointError, match="cut short"):
        reader.read(1, 3)


def test_random_writes_work_where_they_are_declared(place):
    edges = [0, 1, 5000, BLOCK, BLOCK + 3, 2 * BLOCK, len(DATA)]

    def write(index):
        with writer.range_at(edges[index], edges[index + 1] - edges[index]) as out:
            out[:] = DATA[edges[index] : edges[index + 1]]

    is_declared = place.has_random_writes
    with contextlib.nullcontext() if is_declared else pytest.raises(io.UnsupportedOperation), place.create() as writer:
        writer.expect(len(DATA))
        threads.for_each([3, 5, 0, 2, 4, 1], write)
    assert not is_declared or place.read_bytes() == DATA


def test_a_pipe_has_no_random_writes_though_its_folder_does(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert (locate(tmp_path / "pipe").has_random_writes, locate(tmp_path / "file").has_random_writes) == (False, True)


def test_nothing_shows_before_the_commit_and_an_error_changes_nothing(folder):
    file = folder / "file"
    file.write_bytes(b"old")
    with pytest.raises(ZeroDivisionError), file.create() as writer:
        writer.stream.write(DATA)
        assert file.read_bytes() == b"old"
        raise ZeroDivisionError
    assert (file.read_bytes(), folder.names()) == (b"old", ["file"])


def test_overwriting_can_be_refused(folder):
    (folder / "file").write_bytes(b"old", overwrite=False)
    with pytest.raises(FileExistsError):
        (folder / "file").write_bytes(b"new", overwrite=False)
    assert (folder / "file").read_bytes() == b"old"


def test_with_a_rename_overwriting_can_be_refused_at_any_size(folder):
    with (
        contextlib.nullcontext() if folder.has_rename else pytest.raises(Exception, match="only files of up to"),
        (folder / "file").create(overwrite=False) as writer,
    ):
        writer.stream.write(bytes(65 << 20))
    assert folder.names() == (["file"] if folder.has_rename else [])


def test_listing_kinds_and_removal(folder):
    assert (folder.kind(), folder.names()) == (None, [])
    with pytest.raises(FileNotFoundError):
        (folder / "absent").open()
    for file in (folder / "b", folder / "a" / "inner"):
        file.write_bytes(b"x")
    assert folder.names() == ["a", "b"]
    assert [(folder / name).kind() for name in "abc"] == ["folder", "file", None]
    assert str((folder / "a").parent) == str(folder) == str(locate(folder.for_users()))
    for _ in range(2):
        (folder / "a" / "inner").remove()
        (folder / "a").remove_if_empty()
    folder.remove_if_empty()
    assert folder.names() == ["b"]


@pytest.mark.parametrize("name", ["", "..", "a/b", "a\\b"])
def test_a_name_leads_nowhere_outside_its_folder(folder, name):
    with pytest.raises(ValueError, match="not the name of a file"):
        folder / name


def test_racing_swaps_lose_no_update(folder):
    (folder / "other").write_bytes(b"")
    start = threading.Barrier(4)

    def add(number):
        start.wait()
        (folder / "list").compare_and_swap(lambda old: (old or b"") + bytes([number]))

    threads.for_each(range(4), add, 4)
    assert sorted((folder / "list").read_bytes()) == [0, 1, 2, 3]


def test_a_link_outlives_its_source(folder):
    (folder / "source").write_bytes(b"data")
    assert (folder / "link").link_to(folder / "source")
    (folder / "source").remove()
    assert (folder / "link").read_bytes() == b"data"
    assert not (folder / "broken").link_to(folder / "source")


def test_an_open_file_is_kept_where_declared_and_never_mixed_with_its_successor(folder):
    (folder / "file").write_bytes(b"old")
    with (folder / "file").open() as reader:
        (folder / "file").write_bytes(b"new")
        with contextlib.nullcontext() if folder.keeps_open_files else pytest.raises(ReplacedError):
            assert reader.read(0, 3) == b"old"


def test_with_locks_a_marker_is_abandoned_as_soon_as_it_is_let_go(folder):
    unlock = (folder / "marker").create_marker()
    assert not (folder / "marker").is_abandoned()
    unlock()
    assert (folder / "marker").is_abandoned() == folder.has_locks


def test_a_lock_shuts_another_process_out_until_it_is_released(folder, monkeypatch):
    monkeypatch.setattr(lease, "TERM", 2.0)
    code = "import sys; from statekeep.storage.locating import locate; print(locate(sys.argv[1]).lock() is None)"
    lock = (folder / "lock").lock()
    assert python(code, folder / "lock").stdout == "True\n"
    lock.check()
    lock.release()
    assert python(code, folder / "lock").stdout == "False\n"
