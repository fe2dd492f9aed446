import os

import numpy as np
import pytest

import statekeep as sk
from statekeep.distributed.group import Group
from statekeep.integrations.lightning.folders import FolderCheckpointer
from statekeep.integrations.lightning.replacing import replacing
from statekeep.storage.local import system


class Killed(BaseException):
    pass


@pytest.mark.parametrize("can_exchange", [True, False])
@pytest.mark.parametrize("renames", range(3))
def test_a_kill_in_the_swap_leaves_a_checkpoint_to_resume_from(tmp_path, monkeypatch, can_exchange, renames):
    path, rename, left = str(tmp_path / "last.ckpt"), os.rename, iter(range(renames))
    sk.save({"old": np.zeros(2)}, path, format="statekeep")

    def rename_until_killed(source, dest):
        if next(left, None) is None:
            raise Killed
        rename(source, dest)

    is_killed = False
    with monkeypatch.context() as patch:
        if not can_exchange:
            patch.setattr(system, "exchange", lambda *_: False)
        try:
            with replacing(path, Group()) as beside:
                sk.save({"new": np.ones(2)}, tmp_path / "folder")
                rename(tmp_path / "folder", beside)
                patch.setattr(os, "rename", rename_until_killed)
        except Killed:
            is_killed = True

    assert is_killed == (not can_exchange and renames < 2)
    is_old = is_killed and not renames
    assert FolderCheckpointer(background=False, compression=False).stored_keys(path) == ["old" if is_old else "new"]
    assert is_old or os.listdir(tmp_path) == ["last.ckpt"]
