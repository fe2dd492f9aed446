import numpy as np

import statekeep as sk
from statekeep.formats import table
from statekeep.formats.base import Format
from statekeep.snapshot.tree import Branch, Snapshot


def test_a_folder_format_is_one_function_and_one_row(tmp_path, monkeypatch):
    def read_folder(source):
        if "ARRAYS" not in source.names:
            return None
        snapshot = Snapshot(Branch("dict", {}))
        for name in (source.folder / "ARRAYS").read_bytes().decode().split():
            snapshot.tree.items[name] = snapshot.resources.enter_context(
                source.open_part(source.folder / f"{name}.npy")
            ).tree
        return snapshot

    (tmp_path / "ARRAYS").write_text("w")
    np.save(tmp_path / "w.npy", np.arange(3))
    monkeypatch.setattr(table, "FORMATS", (*table.FORMATS, Format("listed", read_folder=read_folder)))
    assert sk.load(tmp_path)["w"].tolist() == [0, 1, 2]
    assert sk.verify(tmp_path) == sk.Verification("listed", False, 1, 24)
