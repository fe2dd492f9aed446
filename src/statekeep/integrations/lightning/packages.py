"""Lightning is installed under two names, `lightning` and `pytorch_lightning`, whose classes are not each other's.

statekeep's classes derive from those of both, so that a program may use either.
"""

import contextlib
from types import ModuleType
from typing import TYPE_CHECKING

from statekeep.adapters.versions import LIGHTNING, Framework

INSTALLED: list[ModuleType] = []

with contextlib.suppress(ImportError):
    import lightning.pytorch

    INSTALLED.append(lightning.pytorch)

with contextlib.suppress(ImportError):
    import pytorch_lightning

    INSTALLED.append(pytorch_lightning)

if not INSTALLED:
    raise ImportError("statekeep.integrations.lightning needs Lightning. Run `pip install lightning`.")

if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
    from lightning.pytorch.plugins.io import CheckpointIO as CheckpointIO
else:

    class Callback(*(package.Callback for package in INSTALLED)):
        pass

    class CheckpointIO(*(package.plugins.io.CheckpointIO for package in INSTALLED)):
        pass


def package_of(cls: type) -> ModuleType:
    """The package that a module's or a data module's class is built on."""
    for package in INSTALLED:
        if issubclass(cls, package.LightningModule | package.LightningDataModule):
            return package
    raise TypeError(f"{cls.__name__} is neither a LightningModule nor a LightningDataModule.")


def framework_of(package: ModuleType) -> Framework:
    return LIGHTNING._replace(package=package.__name__.partition(".")[0])


def is_lightnings(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in ("lightning", "pytorch_lightning", "lightning_fabric")
