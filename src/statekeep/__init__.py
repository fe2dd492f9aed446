"""Save and restore machine-learning training state: durably, verified, at the speed of the disk."""

from statekeep.api.comparing import Change, Diff, diff
from statekeep.api.inspection import ArrayInfo, Checkpoint, Verification, open, verify
from statekeep.api.reading import load, restore
from statekeep.api.writing import convert, save
from statekeep.errors import (
    CheckpointError,
    CheckpointWarning,
    CorruptCheckpointError,
    FormatError,
    MismatchError,
    UnsupportedValueError,
)
from statekeep.formats.steps import Step
from statekeep.frameworks.restoring import RestoreReport
from statekeep.run.loader import Resumable, resumable
from statekeep.run.retention import Keep
from statekeep.run.run import Run
from statekeep.state.registry import PerRank, register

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
    "Step",
    "UnsupportedValueError",
    "Verification",
    "convert",
    "diff",
    "load",
    "open",
    "register",
    "restore",
    "resumable",
    "save",
    "verify",
]
