"""Save and restore machine-learning training state: durably, verified, at the speed of the disk."""

from statekeep.adapters.registered import PerRank, register
from statekeep.adapters.shard import Shard
from statekeep.api.average import average
from statekeep.api.convert import convert
from statekeep.api.diff import Change, Diff, diff
from statekeep.api.inspect import ArrayInfo, Checkpoint, Verification, open, verify
from statekeep.api.load import load, restore
from statekeep.api.save import save
from statekeep.api.trainable import trainable
from statekeep.errors import (
    CheckpointError,
    CheckpointWarning,
    CorruptCheckpointError,
    FormatError,
    MismatchError,
    UnsupportedValueError,
)
from statekeep.objects.report import RestoreReport
from statekeep.run.data.resumable import Resumable, resumable
from statekeep.run.retention import Keep
from statekeep.run.run import Run
from statekeep.run.step import Step

__version__ = "0.1.0"

__all__ = [
    "ArrayInfo",
    "Change",
    "Checkpoint",
    "CheckpointError",
    "CheckpointWarning",
    "CorruptCheckpointError",
    "Diff",
    "FormatError",
    "Keep",
    "MismatchError",
    "PerRank",
    "RestoreReport",
    "Resumable",
    "Run",
    "Shard",
    "Step",
    "UnsupportedValueError",
    "Verification",
    "average",
    "convert",
    "diff",
    "load",
    "open",
    "register",
    "restore",
    "resumable",
    "save",
    "trainable",
    "verify",
]
