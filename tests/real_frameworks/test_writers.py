"""statekeep reads what the real frameworks write, as their own readers do."""

import os
import pickle
import re
import subprocess
from pathlib import Path

import pytest

import statekeep as sk
from support import ROOT, assert_same, module
from support.servers import torchrun


def test_tensorflows_and_kerass_files(tmp_path):
    if "tensorflow" not in os.environ.get("FRAMEWORKS", "").split():
        pytest.skip("make test-frameworks FRAMEWORKS=tensorflow runs this")
    script = Path(__file__).with_name("tensorflow_files.py")
    subprocess.run([ROOT / ".envs" / "tensorflow" / "bin" / "python", script, tmp_path], check=True)
    answers = sorted(tmp_path.glob("*.answer"))
    assert len(answers) == 7
    assert len(list(tmp_path.glob("sharded/*.data-*"))) > 1
    for answer in answers:
        with sk.open(answer.with_suffix("")) as found:
            arrays = {name: (str(info.dtype), info.shape, found[name].tobytes()) for name, info in found.arrays.items()}
            values = dict(found.values)
        assert arrays | values == pickle.loads(answer.read_bytes()), answer.stem


def test_deepspeeds_weights_and_moments_from_three_ranks(tmp_path, monkeypatch):
    if "deepspeed" not in os.environ.get("FRAMEWORKS", "").split():
        pytest.skip("make test-frameworks FRAMEWORKS=deepspeed runs this")
    torch, packages = module("torch"), ROOT / ".envs" / "deepspeed"
    monkeypatch.setenv("PYTHONPATH", str(packages))
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    torchrun(3, Path(__file__).with_name("deepspeed_files.py"), tmp_path, check=True)
    for stage in ("stage1", "stage2", "stage3"):
        ours, theirs = sk.load(tmp_path / stage), torch.load(tmp_path / f"{stage}.pt")
        assert ours["model"].keys() == {"count", *(f"{n}.{kind}" for n in range(4) for kind in ("weight", "bias"))}
        assert_same({name: ours["model"][name] for name in theirs["model"]}, dict(theirs["model"]))
        for name, moments in theirs["moments"].items():
            assert_same({slot: ours["optimizer"]["state"][name][slot] for slot in moments}, moments)
    move_over_as_the_docs_say(tmp_path, monkeypatch)


def move_over_as_the_docs_say(folder, monkeypatch):
    """The next step from the restored state is the one that DeepSpeed took."""
    torch, page = module("torch"), (ROOT / "docs" / "moving-over.md").read_text()
    (block,) = re.findall(r"^```python\n(# From DeepSpeed.*?)^```", page, re.DOTALL | re.MULTILINE)
    monkeypatch.chdir(folder)
    os.renames("moving", "runs/deepspeed")
    model = torch.nn.Sequential(torch.nn.Linear(3, 7), torch.nn.Linear(7, 1))
    exec(block, {"sk": sk, "model": model, "optimizer": (optimizer := torch.optim.AdamW(model.parameters()))})
    theirs = torch.load("moving.pt")
    for name, parameter in model.named_parameters():
        parameter.grad = theirs["grads"][name]
    optimizer.step()
    torch.testing.assert_close(dict(model.state_dict()), dict(theirs["model"]), rtol=1e-6, atol=0)
