"""TensorFlow's bundles. tests/real_frameworks has those that need TensorFlow."""

import shutil

import pytest

import statekeep as sk
from support import corpus, flip, module

module("google_crc32c")
SAMPLE = corpus.SAMPLES / "tensorflow" / "manager"
DATA = "ckpt-2.data-00000-of-00001"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "copy")


@pytest.mark.parametrize("name", ["ckpt-2", "ckpt-2.index", DATA])
def test_any_of_its_names_opens_it(name):
    assert corpus.answer(SAMPLE / name)[0] == corpus.expected_arrays(SAMPLE)


def test_the_path_in_its_folders_file_leads_nowhere_else(folder):
    (folder / "checkpoint").write_text(f'model_checkpoint_path: "{SAMPLE}/ckpt-1"')
    assert corpus.answer(folder) == corpus.answer(SAMPLE / "ckpt-1") != corpus.answer(SAMPLE)
    (folder / "ckpt-1.index").unlink()
    with pytest.raises(sk.CorruptCheckpointError, match="ckpt-1.index, which is missing"):
        sk.load(folder)


@pytest.mark.parametrize(("name", "offset"), [(DATA, 0), (DATA, 60), (DATA, 85), ("ckpt-2.index", 100)])
def test_a_changed_bit_is_damage(name, offset, folder):
    flip(folder / name, offset)
    with pytest.raises(sk.CorruptCheckpointError, match="does not match its CRC|do not fill"):
        sk.verify(folder)


@pytest.mark.parametrize("name", [DATA, "ckpt-2.index"])
def test_a_cut_or_missing_file_is_damage(name, folder):
    (folder / name).write_bytes((SAMPLE / name).read_bytes()[:50])
    with pytest.raises(sk.CorruptCheckpointError, match="cut short"):
        sk.load(folder)
    (folder / name).unlink()
    with pytest.raises(sk.CorruptCheckpointError, match="missing"):
        sk.load(folder)
