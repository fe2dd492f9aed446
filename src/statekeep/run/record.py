"""What a step holds besides the user's state, so that the run can go on from it."""

import dataclasses
from typing import Any, NamedTuple

import msgspec
import numpy as np

from statekeep.adapters.gradients import DdpRecord
from statekeep.native.steps import StoredStep
from statekeep.objects.growth import Grown
from statekeep.run.journal import Journal, Site
from statekeep.run.state.small_values import Earlier


class LoopAddress(NamedTuple):
    """Which of the run's loops the program is in. A program passes addresses in their order as tuples.

    This is all that early releases stored of the way to a step, and all that they read.
    """

    epoch: int = 0
    """How many epochs are finished."""
    in_epoch: bool = False
    """Whether the program is inside the body of `run.epochs`."""
    loop: int = 0
    """How many `batches` and `steps` loops have begun there."""

    def next_loop(self) -> "LoopAddress":
        return self._replace(loop=self.loop + 1)

    def to_state(self) -> tuple[int, ...]:
        return tuple(map(int, self))

    @classmethod
    def from_state(cls, state: Any) -> "LoopAddress":
        epoch, in_epoch, loop = state
        return cls(epoch, bool(in_epoch), loop)


START = LoopAddress()


@dataclasses.dataclass
class Progress:
    """How far the run has come. It is the same on every rank."""

    step: int = 0
    epoch: int = 0
    passes: int = 0
    """How many passes have begun over any loader, which is the next pass's number."""
    address: LoopAddress = START

    def to_state(self) -> dict[str, Any]:
        return {**vars(self), "address": self.address.to_state()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Progress":
        return cls(state["step"], state["epoch"], state["passes"], LoopAddress.from_state(state["address"]))


class Slot(NamedTuple):
    """One of an epoch's loops."""

    site: Site | None
    number: int

    def may_be(self, other: "Slot") -> bool:
        """By their lines, unless the program has been edited."""
        if self.site is not None and other.site is not None and self.site.function == other.site.function:
            return self.site == other.site
        return self.number == other.number


class LoaderFacts(msgspec.Struct):
    number: int
    kind: str | None = None
    """None for a loader that an early release stored."""
    looks: int | None = None
    slots: list[Slot] = []
    has_own_state: bool = False
    is_remade: bool = False
    """Whether the program is known to make another for the next loop."""
    name: str | None = None
    """Its name in the state, if it is there."""


class Notes(msgspec.Struct):
    """A step stores these as one array of bytes. Early releases neither wrote them nor read them."""

    journal: Journal | None = None
    loaders: list[LoaderFacts] = []
    before_the_pass: list[Earlier] = []
    grown: Grown = msgspec.field(default_factory=Grown)
    switched: dict[str, bool] = {}
    ddp: list[DdpRecord] = []
    weights: int | None = None
    weight_hashes: tuple[int | None, int | None] = (None, None)
    """The parts of a `WeightsMark`, for the weights that the step shows."""
    next_metrics: dict[str, float] | None = None
    """If this step shows the weights of a report, and another was to be saved right after it: that one's metrics."""


@dataclasses.dataclass
class RankRecord:
    """What differs between ranks."""

    generators: dict[str, Any]
    """The global generators."""
    epoch_generators: dict[str, Any] | None = None
    """The same as they were at the start of the epoch under way."""
    gradients: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    seeds: list[int] | None = None
    """Those of the run's loaders."""
    loaders: list[tuple[LoaderFacts, dict[str, Any]]] = dataclasses.field(default_factory=list)
    """Each with its state: those that have a state of their own, and last the one that was used last."""
    loader_address: LoopAddress | None = None
    """The loop that used that one."""
    notes: Notes = dataclasses.field(default_factory=Notes)

    def drop_gradients(self) -> None:
        """What else is kept with them, such as Accelerate's count of items, stays."""
        self.gradients = [each for each in self.gradients if "present" not in each]

    def to_state(self) -> dict[str, Any]:
        states = [state for _, state in self.loaders]
        notes = msgspec.structs.replace(self.notes, loaders=[facts for facts, _ in self.loaders])
        return {
            "generators": self.generators,
            "epoch_generators": self.epoch_generators,
            "gradients": self.gradients,
            "seeds": self.seeds,
            "loader": states[-1] if states else None,
            "loader_address": self.loader_address.to_state() if self.loader_address else (),
            "other_loaders": states[:-1],
            "notes": np.frombuffer(msgspec.msgpack.encode(notes), np.uint8),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "RankRecord":
        address = LoopAddress.from_state(state["loader_address"]) if state["loader_address"] else None
        if "notes" in state:
            notes = msgspec.msgpack.decode(state["notes"].tobytes(), type=Notes)
        else:
            slots = [Slot(None, address.loop)] if address and address.in_epoch else []
            notes = Notes(loaders=[LoaderFacts(0, slots=slots)] if state["loader"] else [])
        loaders = list(zip(notes.loaders, [*state.get("other_loaders", ()), state["loader"]], strict=False))
        generators, gradients = (state["generators"], state["epoch_generators"]), state["gradients"]
        return cls(*generators, gradients, state["seeds"], loaders, address, notes)


@dataclasses.dataclass(frozen=True)
class Resumed:
    """The step that a run has resumed from."""

    step: StoredStep
    progress: Progress
    rank_record: RankRecord
    """This rank's, or rank 0's if the step was saved by fewer ranks."""
    saved_ranks: int
    cast: list[str]
    """The arrays that were saved in another float type."""

    @property
    def needs_replay(self) -> bool:
        """Whether any of the run's loops had begun."""
        journal = self.rank_record.notes.journal
        return self.progress.address != START if journal is None else bool(journal.events)
