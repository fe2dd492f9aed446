"""The oldest version of each framework that statekeep is tested on, and the error for a call that a version lacks."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from statekeep.errors import CheckpointError


class Framework(NamedTuple):
    title: str
    package: str
    oldest: str

    @contextlib.contextmanager
    def needed_for(self, purpose: str) -> Iterator[None]:
        """Put this around the look-up of a name that some versions lack, and around nothing more.

        An older version is not refused as such, so whatever works on it goes on working.
        """
        try:
            yield
        except (AttributeError, ImportError) as error:
            self.require(purpose)
            raise CheckpointError(
                f"{purpose} needs something that {self.title} {self._installed} no longer has ({error}). "
                f"Upgrade statekeep, or install an earlier {self.package}, from {self.oldest} on."
            ) from error

    def require(self, purpose: str) -> None:
        """For a call that would go wrong in silence on an older version."""
        if self.is_too_old:
            raise CheckpointError(self.advice(purpose))

    @property
    def _installed(self) -> str:
        return str(sys.modules[self.package].__version__)

    @property
    def is_too_old(self) -> bool:
        return _numbers(self._installed) < _numbers(self.oldest)

    def advice(self, purpose: str) -> str:
        needs = f"{purpose} needs {self.title} {self.oldest} or later"
        return f"{needs}, and this is {self._installed}. Upgrade {self.package}."


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


PYTORCH = Framework("PyTorch", "torch", "2.6")
JAX = Framework("JAX", "jax", "0.4.36")
FLAX = Framework("Flax", "flax", "0.10.4")
TRANSFORMERS = Framework("Transformers", "transformers", "5.27")
LIGHTNING = Framework("Lightning", "lightning", "2.5")
