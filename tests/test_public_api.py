"""Programs rely on these names and signatures, so they may grow and must never change."""

import inspect
import re

import pytest
import typer

import statekeep as sk
from statekeep.cli.commands import app
from support import ROOT, module, python

SIGNATURES = {
    "save": "state, dest, *, format=None, overwrite=True, read_only=False, include=None, exclude=None, "
    "compression=False, metadata=None, shard_size=None, background=False, group=None, writers=None, timeout=None, "
    "dtype=None, base=None, encryption_key=None",
    "load": "source, *, into=None, like=None, device=None, root=None, include=None, exclude=None, verify=True, "
    "decryption_key=None, group=None",
    "restore": "target, source, *, strict=True, root=None, include=None, exclude=None, rename=None, verify=True, "
    "decryption_key=None, group=None",
    "open": "source, *, decryption_key=None",
    "convert": "source, dest, *, format=None, root=None, include=None, exclude=None, rename=None, dtype=None, "
    "compression=False, shard_size=None, overwrite=False, decryption_key=None, group=None, base=None, "
    "encryption_key=None",
    "verify": "source, *, decryption_key=None",
    "diff": "a, b, *, rtol=0, atol=0, decryption_key=None",
    "average": "sources, dest, *, weights=None, root=None, overwrite=False, decryption_key=None",
    "register": "cls, *, name, to_state, from_state",
    "resumable": "loader",
    "trainable": "model",
    "PerRank": "value",
    "Shard": "value, *, shape, start=None, flat_start=None",
    "Keep": "*, last=None, best=None, metric=None, mode='min', every=None",
    "Run": "folder, state=None, *, every=None, keep=None, resume='latest', name='step_{step:08d}', background=True, "
    "signals=(<Signals.SIGTERM: 15>,), exclude=None, compression=False, link_unchanged=False, group=None, "
    "writers=None, timeout=None, on_nan='warn', on_save=None, strict=True, rename=None, start_from=None, "
    "metadata=None, time_limit=None, local=None, encryption_key=None",
    "Run.follow": "self, timeout=None",
    "Run.epochs": "self, n",
    "Run.batches": "self, loader, until=None",
    "Run.steps": "self, n",
    "Run.report": "self, **metrics",
    "Run.save": "self, step=None, metrics=None",
    "Run.wait": "self",
    "Run.stop": "self",
    "Run.finish": "self",
}
MEMBERS = {
    "Run": "batches best checkpoints epochs finish follow latest report resumed save step steps stop wait",
    "Step": "epoch has_nan metrics nbytes path step time",
    "Resumable": "load_state_dict sampler set_epoch state_dict",
    "Shard": "dtype flat_start nbytes shape start value",
    "Checkpoint": "close values",
    "ArrayInfo": "dtype nbytes shape",
    "RestoreReport": "cast mismatched missing on_meta restored unexpected",
    "Verification": "arrays checksummed format nbytes step",
    "Diff": "added changed removed reshaped",
    "Change": "after before count max_abs",
}
ERRORS = ["CorruptCheckpointError", "FormatError", "MismatchError", "UnsupportedValueError"]


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))[1:-1]


def test_the_public_names_are_these():
    names = {
        *(name for name in SIGNATURES if "." not in name),
        *MEMBERS,
        *ERRORS,
        "CheckpointError",
        "CheckpointWarning",
    }
    assert set(sk.__all__) == names
    assert all(issubclass(getattr(sk, name), sk.CheckpointError) for name in ERRORS)


def without_an_entry(reference):
    """The public names that have neither a heading nor a table's row of their own."""
    return set(sk.__all__) - set(re.findall(r"^(?:## |\| )`(\w+)`(?:$| \|)", reference, re.MULTILINE))


def test_the_reference_has_an_entry_for_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text()
    assert without_an_entry(reference) == set()
    assert without_an_entry(reference.replace("## `save`", "## Saving").replace("| `Step` |", "| |")) == {
        "save",
        "Step",
    }


@pytest.mark.parametrize("name", ["save", "load", "restore", "open", "convert", "verify", "diff", "average"])
def test_the_reference_gives_the_real_signature(name):
    assert f"`{name}({signature(getattr(sk, name))})`" in (ROOT / "docs" / "api.md").read_text()


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    owner, _, method = name.partition(".")
    assert signature(getattr(getattr(sk, owner), method) if method else getattr(sk, owner)) == SIGNATURES[name]


@pytest.mark.parametrize("name", MEMBERS)
def test_members(name):
    members = {*vars(getattr(sk, name)), *inspect.get_annotations(getattr(sk, name))}
    assert " ".join(sorted(member for member in members if member[0] != "_")) == MEMBERS[name]


def test_the_commands_flags():
    commands = typer.main.get_command(app).commands
    assert {name: " ".join(p.opts[0] for p in command.params) for name, command in commands.items()} == {
        "inspect": "source --stats --all --json --key-file --step",
        "verify": "source --json --key-file --step",
        "diff": "a b --rtol --atol --json --key-file --root --include --exclude --rename",
        "convert": "source dest --format --root --include --exclude --rename --dtype --compression --shard-size "
        "--overwrite --json --key-file --step --base --encrypt",
        "average": "sources dest --weights --root --overwrite --json --key-file",
        "prune": "run --last --best --every --dry-run --metric --mode --name --json --key-file",
        "copy": "source dest --step --json --key-file",
        "drill": "command --steps --stops --json",
    }


def test_the_lightning_plug_in():
    module("lightning")
    plugin = module("statekeep.integrations.lightning")
    assert {name: signature(getattr(plugin, name)) for name in plugin.__all__} == {
        "CheckpointIO": "*, background=True, compression=False",
        "Generators": "",
        "load_from_checkpoint": "cls, path, *, map_location=None, strict=None, **hyperparameters",
    }


def test_importing_loads_no_framework_and_no_extra():
    loaded = set(python("import sys, statekeep; print(*sys.modules)").stdout.split())
    assert not loaded & {"torch", "jax", "lightning", "mpi4py", "obstore", "h5py", "typer", "rich", "zstandard"}
    assert not loaded & {"transformers", "peft", "huggingface_hub"}
