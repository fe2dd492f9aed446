"""Format 2's golden files, and what the first release makes of the files that we write now."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import statekeep as sk
from support import ROOT, assert_same, from_the_docs, golden, module, needs

V2 = ROOT / "tests" / "formats" / "golden" / "v2"
PATCHES = ["patch.safetensors", "patch-folder", "encrypted-patch.safetensors", "encrypted-patch-folder"]


def key_for(name):
    return module("cryptography") and golden.KEY if "encrypted" in name else None


@pytest.mark.parametrize("name", PATCHES)
def test_golden_patches_still_open_and_are_as_the_docs_say(name):
    expected = golden.patched_state()
    assert_same(sk.load(V2 / name, decryption_key=key_for(name)), expected)
    from_the_docs.codings_seen.clear()
    arrays, _ = from_the_docs.read(V2 / name, key_for(name))
    assert {name: array.tobytes() for name, array in arrays.items()} == {
        name: expected[name].tobytes() for name in list(expected)[:-1]
    }
    assert from_the_docs.codings_seen == {0, 1, 2, 3}


@pytest.mark.parametrize("name", ["encrypted.safetensors", "encrypted-compressed.safetensors"])
def test_golden_encrypted_files_still_open_and_are_as_the_docs_say(name):
    assert_same(sk.load(V2 / name, decryption_key=key_for(name)), state := golden.state())
    assert from_the_docs.read(V2 / name, golden.KEY)[0]["model/weight"].tobytes() == state["model"]["weight"].tobytes()


def test_a_golden_patch_from_two_ranks_whose_replicas_differ_still_opens():
    expected = np.arange(15, dtype="f4").reshape(3, 5) + 1
    assert_same(sk.load(V2 / "two-ranks-patch", include="w", into="numpy"), {"w": expected})
    assert from_the_docs.read(V2 / "two-ranks-patch")[0]["w"].tobytes() == expected.tobytes()
    assert sk.verify(V2 / "two-ranks-patch").arrays == 2


def test_a_golden_encrypted_run_still_resumes(tmp_path):
    shutil.copytree(V2 / "encrypted-run", tmp_path / "old")
    key = key_for("encrypted")
    assert sk.Run(tmp_path / "old", encryption_key=key).latest.step == 7
    assert_same(golden.train(tmp_path / "old", 12, encryption_key=key), golden.train(tmp_path / "new", 12))


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    """Runs a program under it, as git has it."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "-C", ROOT, "archive", "c2a2232", "src"], capture_output=True)
    needs(archive.returncode == 0, "The project's history")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)

    def run(program, cwd):
        start = f"import pytest, statekeep as sk\nassert sk.__file__.startswith({str(folder)!r})\n"
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder / "src"), str(ROOT / "tests")])}
        subprocess.run([sys.executable, "-c", start + program], cwd=cwd, env=environment, check=True)

    return run


def test_the_first_release_opens_all_that_is_format_1(first_release, tmp_path):
    state = golden.state() | {"large": np.arange(1_500_000.0)}
    sk.save(state, tmp_path / "file")
    sk.save(state, tmp_path / "compressed", compression=True)
    sk.save(state, tmp_path / "staged", background=True).result()
    sk.save(state, f"{tmp_path}/folder/")
    sk.save(state, tmp_path / "patch", base="file")
    sk.convert(tmp_path / "patch", tmp_path / "flattened")
    with sk.Run(tmp_path / "run", state, local=tmp_path / "fast", link_unchanged=True) as run:
        run.save(1)
        run.save(2)
    program = """
import numpy as np
from support import assert_same, golden
for name in ("file", "compressed", "staged", "folder", "flattened", "run"):
    assert_same(sk.load(name), golden.state() | {"large": np.arange(1_500_000.0)})
"""
    first_release(program, tmp_path)


def test_the_first_release_says_to_upgrade_for_format_2_and_deletes_none_of_it(first_release, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in copy.rglob("[!.]*") if path.is_file()}

    copy = shutil.copytree(V2, tmp_path / "v2")
    golden.train(copy / "mixed-run", 3)
    shutil.copytree(copy / "encrypted-run" / "step_00000007", copy / "mixed-run" / "step_00000007")
    before = contents()
    program = """
import os
from support import golden
for name in os.listdir():
    if "encrypted" in name or "patch" in name or "two-ranks" in name:
        with pytest.raises(sk.FormatError, match="Upgrade"):
            sk.load(name)
for name in ("encrypted-run", "mixed-run"):
    with pytest.raises(sk.FormatError, match="Upgrade"):
        golden.train(name, 20)
"""
    first_release(program, copy)
    assert contents() == before
