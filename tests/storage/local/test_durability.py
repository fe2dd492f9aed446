import contextlib
import errno
import fcntl
import os
import random
import stat
import subprocess
import sys
import tempfile
import threading
import time

import numpy as np
import pytest

import statekeep as sk
from statekeep.storage.local import system
from support import python

CALLS = (
    "open",
    "close",
    "pwrite",
    "ftruncate",
    "fsync",
    "replace",
    "rename",
    "link",
    "unlink",
    "mkdir",
    "listdir",
    "chmod",
)
file_or_folder = pytest.mark.parametrize("slash", ["", "/"], ids=["file", "folder"])


def state(number):
    return {"model": {"w": np.full(1_200_000, number, np.float64)}, "b": np.full(10, number), "n": number}


def number_in(path):
    found = sk.load(path)
    assert (found["model"]["w"] == found["n"]).all()
    assert (found["b"] == found["n"]).all()
    return found["n"]


def leftovers(tmp_path):
    """Whatever is there besides the one checkpoint."""
    manifest = tmp_path / "ckpt" / "manifest.json"
    named = manifest.read_text() if manifest.exists() else ""
    return [p.name for p in tmp_path.rglob("*") if p.name not in ("ckpt", "manifest.json") and p.name not in named]


@contextlib.contextmanager
def failing_call(monkeypatch, number, action):
    """Run `action` in place of the storage call with this number. Yields the names of the calls made."""
    made = []

    def wrap(name, real):
        def call(*args, **kwargs):
            made.append(name)
            if len(made) == number + 1:
                if name == "close":
                    real(*args)
                action()
            return real(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for owner, name in [*((os, name) for name in CALLS), (system, "reserve"), (fcntl, "lockf")]:
            patch.setattr(owner, name, wrap(name, getattr(owner, name)))
        yield made


def fail():
    raise OSError(errno.ENOSPC, "No space left on device")


@file_or_folder
def test_a_failure_at_any_call_leaves_the_old_checkpoint_or_the_new(slash, tmp_path, monkeypatch):
    dest, outcomes = f"{tmp_path}/ckpt{slash}", set()
    for number in range(1000):
        sk.save(state(1), dest)
        assert not leftovers(tmp_path)
        with failing_call(monkeypatch, number, fail) as made:
            try:
                sk.save(state(2), dest)
                raised = False
            except OSError:
                raised = True
        found = number_in(dest)
        outcomes.add((raised, found))
        assert found == 2 or (raised and not leftovers(tmp_path)), made
        assert found == 1 or "replace" in made
        if len(made) <= number:
            break
    assert {(True, 1), (False, 2)} <= outcomes


@file_or_folder
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_at_any_call_leaves_a_whole_checkpoint_and_the_next_save_tidies(slash, tmp_path, monkeypatch):
    dest, seen, littered = f"{tmp_path}/ckpt{slash}", set(), False
    for number in range(1000):
        sk.save(state(1), dest)
        assert not leftovers(tmp_path)
        if (child := os.fork()) == 0:
            with contextlib.suppress(BaseException), failing_call(monkeypatch, number, lambda: os.kill(os.getpid(), 9)):
                sk.save(state(2), dest)
            os._exit(0)
        status = os.waitpid(child, 0)[1]
        seen.add(number_in(dest))
        littered |= bool(leftovers(tmp_path))
        if status == 0:
            break
    assert seen == {1, 2}
    assert littered


def test_data_is_synced_before_the_rename_and_the_folder_after(path, monkeypatch):
    with failing_call(monkeypatch, -2, fail) as made:
        sk.save(state(1), path)
    assert [name for name in made if name in ("pwrite", "fsync", "replace")][-4:] == [
        "pwrite",
        "fsync",
        "replace",
        "fsync",
    ]


@pytest.mark.parametrize("format", ["statekeep", "torch", "npz"])
def test_full_disk_leaves_the_old_checkpoint(format, tmp_path):
    sk.save(state(1), tmp_path / "ckpt")
    code = """
import resource, signal, sys, numpy, statekeep
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
statekeep.save({"w": numpy.ones(2_000_000)}, sys.argv[1], format=sys.argv[2])
"""
    done = python(code, tmp_path / "ckpt", format, check=False)
    assert done.stderr.splitlines()[-1] == f"OSError: [Errno 27] File too large: '{tmp_path}/ckpt'"
    assert number_in(tmp_path / "ckpt") == 1
    assert not leftovers(tmp_path)


WRITER = """
import sys, numpy as np, statekeep as sk
for n in range(int(sys.argv[2]), int(sys.argv[3])):
    sk.save({"model": {"w": np.full(1_200_000, n, np.float64)}, "b": np.full(10, n), "n": n}, sys.argv[1])
    print(n, flush=True)
"""


@file_or_folder
def test_a_real_kill_never_loses_a_save_that_returned(slash, tmp_path):
    dest, chance = f"{tmp_path}/ckpt{slash}", random.Random(0)
    for _ in range(5):
        with subprocess.Popen([sys.executable, "-c", WRITER, dest, "0", "9999"], stdout=subprocess.PIPE) as writer:
            first = writer.stdout.readline()
            time.sleep(chance.uniform(0, 0.1))
            writer.kill()
            last = int((first + writer.stdout.read()).split()[-1])
        assert number_in(dest) in (last, last + 1)


@file_or_folder
def test_racing_writers_leave_one_whole_winner_and_readers_see_whole_ones(slash, tmp_path):
    dest = f"{tmp_path}/ckpt{slash}"
    sk.save(state(0), dest)
    processes = [subprocess.Popen([sys.executable, "-c", WRITER, dest, str(n), str(n + 20)]) for n in (100, 200)]
    errors = []

    def write(first):
        try:
            for number in range(first, first + 20):
                sk.save(state(number), dest)
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=write, args=(first,)) for first in (300, 400)]
    for thread in threads:
        thread.start()
    while any(process.poll() is None for process in processes) or any(thread.is_alive() for thread in threads):
        number_in(dest)
    assert [process.returncode for process in processes] == [0, 0]
    assert not errors
    assert number_in(dest) in (119, 219, 319, 419)
    assert not leftovers(tmp_path)


def test_a_marker_is_never_seen_before_it_is_locked(tmp_path, monkeypatch):
    """Another save would take it for a dead one's, and remove the files of this one."""
    visible, real = [], system.try_lock

    def try_lock(fd, **options):
        visible.append(os.readlink(f"/proc/self/fd/{fd}").endswith(".intent"))
        return real(fd, **options)

    monkeypatch.setattr(system, "try_lock", try_lock)
    for number in (1, 2):
        sk.save(state(number), f"{tmp_path}/ckpt/")
    assert set(visible) == {False}


def refuse(code):
    def call(*_, **__):
        raise OSError(code, os.strerror(code))

    return call


@pytest.mark.parametrize("links", [True, False])
@file_or_folder
def test_only_one_of_many_racing_creators_wins(links, slash, tmp_path, monkeypatch):
    if not links:
        monkeypatch.setattr(os, "link", refuse(errno.EPERM))
    dest, winners, start = f"{tmp_path}/ckpt{slash}", [], threading.Barrier(6)

    def create(number):
        start.wait()
        with contextlib.suppress(FileExistsError):
            sk.save(state(number), dest, overwrite=False)
            winners.append(number)

    threads = [threading.Thread(target=create, args=(number,)) for number in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert winners == [number_in(dest)]
    assert not leftovers(tmp_path)


@pytest.mark.parametrize("lacking", ["O_DIRECT", "direct calls", "pread", "libc", "folder sync", "locks"])
@file_or_folder
def test_a_platform_that_lacks_something_falls_back(lacking, slash, tmp_path, monkeypatch):
    def unless(condition, real):
        return lambda fd, *args: refuse(errno.EINVAL)() if condition(fd) else real(fd, *args)

    monkeypatch.setattr(system, "is_cached", lambda *_: False)
    if lacking == "O_DIRECT":
        monkeypatch.delattr(os, "O_DIRECT")
    elif lacking == "direct calls":
        for name in ("pwrite", "preadv"):
            monkeypatch.setattr(
                os, name, unless(lambda fd: fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT, getattr(os, name))
            )
    elif lacking == "pread":
        for name in ("pwrite", "preadv", "O_DIRECT"):
            monkeypatch.delattr(os, name)
    elif lacking == "libc":
        monkeypatch.setattr(system, "_libc", lambda: None)
    elif lacking == "folder sync":
        monkeypatch.setattr(os, "fsync", unless(lambda fd: stat.S_ISDIR(os.fstat(fd).st_mode), os.fsync))
    else:
        monkeypatch.setattr(fcntl, "lockf", refuse(errno.ENOLCK))
    for number in (1, 2):
        sk.save(state(number), f"{tmp_path}/ckpt{slash}")
    assert number_in(tmp_path / "ckpt") == 2
    assert not leftovers(tmp_path)


def test_tmpfs_works():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        sk.save(state(1), f"{folder}/ckpt")
        assert number_in(f"{folder}/ckpt") == 1


def test_umask_symlinks_and_read_only(tmp_path):
    real, link = tmp_path / "a" / "real", tmp_path / "link"
    link.symlink_to(real)
    before = os.umask(0o027)
    try:
        sk.save(state(1), link, read_only=True)
        assert stat.S_IMODE(real.stat().st_mode) == 0o440
        sk.save(state(2), link)
    finally:
        os.umask(before)
    assert stat.S_IMODE(real.stat().st_mode) == 0o640
    assert link.is_symlink()
    assert number_in(real) == 2


def test_a_pipe_is_written_to_and_not_replaced(path):
    os.mkfifo(path)
    writer = threading.Thread(target=sk.save, args=(state(1), path))
    writer.start()
    assert number_in(path) == 1
    writer.join()
    assert stat.S_ISFIFO(path.stat().st_mode)


def test_a_users_own_folder_is_left_alone(tmp_path):
    with pytest.raises(IsADirectoryError):
        sk.save({}, tmp_path)
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(FileExistsError, match="something other than statekeep"):
        sk.save({}, f"{tmp_path}/")
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("manifest.json", "{}")]


def test_an_open_folder_outlives_the_save_that_replaces_it(tmp_path):
    sk.save(state(1), f"{tmp_path}/ckpt/")
    with sk.open(tmp_path / "ckpt") as old:
        sk.save(state(2), tmp_path / "ckpt")
        assert (old["model/w"] == 1).all()
