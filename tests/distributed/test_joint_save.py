import gc
import weakref

import numpy as np

import statekeep as sk
from statekeep.distributed import save as joint
from statekeep.distributed.group import Group
from statekeep.native.destination import Destination
from statekeep.objects.capture import capture
from statekeep.snapshot import tree as trees
from statekeep.snapshot.selection import NameFilter
from statekeep.storage.locating import locate


def test_a_save_leaves_its_snapshot_as_it_was(tmp_path):
    snapshot = capture({"w": np.arange(3), "mine": sk.PerRank({"v": np.ones(2)})}, NameFilter())
    before = trees.leaves(snapshot.tree)
    for name in ("first", "second"):
        planned, arrays = joint.plan(joint.JointSave(Group(), Destination(locate(tmp_path / name))), lambda: snapshot)
        planned.write(arrays)
        assert trees.leaves(snapshot.tree) == before
        assert sk.load(tmp_path / name)["mine"][0]["v"].tolist() == [1, 1]


def test_a_plan_keeps_none_of_the_programs_arrays_alive(tmp_path):
    state = {"w": np.arange(3)}
    alive = weakref.ref(state["w"])
    planned, _ = joint.plan(
        joint.JointSave(Group(), Destination(locate(tmp_path))), lambda: capture(state, NameFilter())
    )
    state.clear()
    del _
    gc.collect()
    assert (alive(), planned.nbytes) == (None, 24)
    planned.fail(RuntimeError())
