"""Permissions, and file systems that are shared or that lack something."""

import errno
import os
import shutil
import stat
import subprocess
import time

import numpy as np
import pytest

import statekeep as sk
from statekeep.storage.local import writer
from support import assert_same, python
from support.servers import program


@pytest.mark.parametrize("name", ["a.safetensors", "a.npz", "a.pt", "folder/"])
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_saving_over_a_checkpoint_keeps_its_permissions(tmp_path, name, mode):
    def files():
        return [path for path in tmp_path.rglob("*") if path.is_file()]

    sk.save({"w": np.ones(1)}, f"{tmp_path}/{name}")
    for path in files():
        path.chmod(mode)
    sk.save({"w": np.ones(2)}, f"{tmp_path}/{name}")
    assert {stat.S_IMODE(path.stat().st_mode) for path in files()} == {mode}


ON_ANOTHER_MACHINE = """
import socket, sys, statekeep as sk
from statekeep.storage.local import system
socket.gethostname = lambda: "another"
system.try_lock = lambda *_, **__: True  # It sees none of our locks.
sk.save({"from": "there"}, sys.argv[1])
"""


@pytest.mark.parametrize(("ours", "theirs"), [("0.safetensors", "1.safetensors"), ("shared/", "shared/")])
def test_a_machine_that_cannot_see_our_locks_sweeps_none_of_our_files(tmp_path, monkeypatch, ours, theirs):
    replace, others = os.replace, [f"{tmp_path}/{theirs}"]

    def replace_after_the_other_save(*args):
        while others:
            python(ON_ANOTHER_MACHINE, others.pop())
        replace(*args)

    monkeypatch.setattr(os, "replace", replace_after_the_other_save)
    sk.save({"from": "here", "w": np.ones(2)}, f"{tmp_path}/{ours}")
    assert not others
    assert_same(sk.load(tmp_path / ours), {"from": "here", "w": np.ones(2)})


@pytest.fixture
def in_order_only(tmp_path, monkeypatch):
    pwrite = os.pwrite

    def at_the_end_only(fd, data, offset):
        if offset != os.fstat(fd).st_size:
            raise OSError(errno.ESPIPE, os.strerror(errno.ESPIPE))
        return pwrite(fd, data, offset)

    monkeypatch.setattr(os, "pwrite", at_the_end_only)
    return tmp_path


@pytest.fixture
def rclone_mount(tmp_path):
    unmount = shutil.which("fusermount3") or shutil.which("fusermount")
    if not (program("rclone") and unmount and os.access("/dev/fuse", os.W_OK)):
        pytest.skip("There is no rclone, or no FUSE")
    behind, mount = tmp_path / "behind", tmp_path / "mount"
    behind.mkdir()
    mount.mkdir()
    with subprocess.Popen([program("rclone"), "mount", "-q", "--config", os.devnull, behind, mount]) as server:
        try:
            while not mount.is_mount():
                if server.poll() is not None:
                    pytest.skip("This user may not mount")
                time.sleep(0.05)
            yield mount
        finally:
            subprocess.run([unmount, "-uz", mount])
            server.terminate()


@pytest.mark.parametrize("mount", ["in_order_only", "rclone_mount"])
def test_a_mount_that_takes_only_writes_in_order(request, mount):
    request.addfinalizer(writer.append_only_devices.clear)
    folder = request.getfixturevalue(mount)
    state = {"w": np.arange(1_500_000.0), "b": np.ones(3)}
    for name, options in [("folder/", {}), ("a", {}), ("a", {"compression": True}), ("a", {"background": True})]:
        state["w"] += 1
        if future := sk.save(state, f"{folder}/{name}", **options):
            future.result()
        assert_same(sk.load(folder / name), state)
    for name in ("a.npz", "a.pt"):
        sk.save(state, folder / name)
        assert_same(sk.load(folder / name, into="numpy"), state)
    for steps in (2, 4):
        with sk.Run(folder / "run", state, every=1, keep=sk.Keep(last=1)) as run:
            assert list(run.steps(steps)) == [steps - 2, steps - 1]
    assert os.listdir(folder / "run") == ["step_00000004"]
    assert not list(folder.rglob(".statekeep-*"))
