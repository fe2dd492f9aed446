"""A call that needs more than the installed framework has says so. Each test takes away what an old version lacks."""

import re

import pytest

import statekeep as sk
from statekeep.adapters import versions
from support import ROOT, module


@pytest.fixture
def torch(monkeypatch):
    found = module("torch")
    monkeypatch.setattr(found, "__version__", "2.1.2+cpu")
    return found


def test_an_old_pytorch_is_refused_only_by_the_calls_that_it_cannot_serve(torch, path, monkeypatch):
    monkeypatch.delattr(torch.amp, "GradScaler")
    monkeypatch.delattr(torch.utils, "swap_tensors")
    sk.save(model := torch.nn.Linear(2, 2), path)
    sk.restore(model, path)
    advice = "needs PyTorch 2.6 or later, and this is 2.1.2.cpu. Upgrade torch."
    with pytest.raises(sk.CheckpointError, match=f"meta device {advice}"):
        sk.restore(torch.nn.Linear(2, 2, device="meta"), path)
    with pytest.raises(sk.CheckpointError, match=f"A Run .* {advice}"), sk.Run(path.parent / "run", model):
        pass


@pytest.mark.parametrize(
    ("version", "message"), [("2.5.1", "needs PyTorch 2.6 or later"), ("12.0.0a0+git", "12.0.0a0.git no longer has")]
)
def test_a_missing_private_call_blames_the_right_side(version, message, torch, monkeypatch):
    from statekeep.adapters.torch import private

    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.delattr(torch.distributed.distributed_c10d, "AllreduceOptions")
    with pytest.raises(sk.CheckpointError, match=f"A Run on several ranks .*{message}"):
        private.start_maximum(None, None, None)


def test_an_old_jax_cannot_save_a_key_that_it_could_never_load(path, monkeypatch):
    jax = module("jax")
    monkeypatch.setattr(jax, "__version__", "0.4.35")
    sk.save(jax.numpy.ones(2), path)
    with pytest.raises(sk.CheckpointError, match="typed random key needs JAX 0.4.36 or later"):
        sk.save(jax.random.key(0), path)


def test_an_old_lightning_warns_that_its_resume_is_not_exact(monkeypatch):
    monkeypatch.setattr(module("lightning"), "__version__", "2.4.0")
    callback = module("statekeep.integrations.lightning").Generators()
    with pytest.warns(sk.CheckpointWarning, match="exact resume in mid-epoch needs Lightning 2.5 or later"):
        callback.on_load_checkpoint(None, module("lightning").LightningModule(), {})


@pytest.mark.parametrize(
    "framework",
    [versions.PYTORCH, versions.JAX, versions.FLAX, versions.LIGHTNING],
    ids=lambda framework: framework.package,
)
def test_the_oldest_versions_are_those_that_the_docs_state_and_ci_runs(framework):
    assert f"| {framework.title} | {framework.oldest} |" in (ROOT / "docs" / "integrations.md").read_text()
    pins = (ROOT / "tests" / "oldest" / "requirements.txt").read_text()
    assert re.search(rf"^{framework.package}=={re.escape(framework.oldest)}(\.0(\.post0)?)?$", pins, re.MULTILINE)
