"""statekeep reads what the real frameworks write, as their own readers do."""

import os
import pickle
import subprocess
from pathlib import Path

import pytest

import statekeep as sk
from support import ROOT


def test_tensorflows_and_kerass_files(tmp_path):
    if "tensorflow" not in os.environ.get("FRAMEWORKS", "").split():
        pytest.skip("make test-frameworks FRAMEWORKS=tensorflow runs this")
    script = Path(__file__).with_name("tensorflow_files.py")
    subprocess.run([ROOT / ".envs" / "tensorflow" / "bin" / "python", script, tmp_path], check=True)
    assert len(answers := sorted(tmp_path.glob("*.answer"))) == 6
    assert len(list(tmp_path.glob("sharded/*.data-*"))) > 1
    for answer in answers:
        with sk.open(answer.with_suffix("")) as found:
            arrays = {name: (str(info.dtype), info.shape, found[name].tobytes()) for name, info in found.arrays.items()}
            values = dict(found.values)
        assert arrays | values == pickle.loads(answer.read_bytes()), answer.stem
