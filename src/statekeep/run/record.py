"""What a step holds besides the user's state, so that the run can go on from it."""

import dataclasses
from typing import Any, NamedTuple


class LoopAddress(NamedTuple):
    """Which of the run's loops the program is in. A program passes addresses in their order as tuples."""

    epoch: int = 0
    """How many epochs are finished."""
    in_epoch: bool = False
    """Whether the program is inside the body of `run.epochs`."""
    loop: int = 0
    """How many `batches` and `steps` loops have begun there."""

    def next_loop(self) -> "LoopAddress":
        return self._replace(loop=self.loop + 1)

    def is_same_line_as(self, other: "LoopAddress") -> bool:
        """Whether the two are one loop in the program's text, perhaps in different epochs."""
        return (self.in_epoch, self.loop) == (other.in_epoch, other.loop)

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
    loader: dict[str, Any] | None = None
    """The state of the loader that was used last."""
    loader_address: LoopAddress | None = None
    """The loop that used it."""

    def to_state(self) -> dict[str, Any]:
        return {**vars(self), "loader_address": self.loader_address.to_state() if self.loader_address else ()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "RankRecord":
        fields = {field.name: state[field.name] for field in dataclasses.fields(cls)}
        address = LoopAddress.from_state(state["loader_address"]) if state["loader_address"] else None
        return cls(**{**fields, "loader_address": address})


@dataclasses.dataclass(frozen=True)
class Resumed:
    """The step that a run has resumed from."""

    name: str
    """Its folder's."""
    progress: Progress
    rank_record: RankRecord
    """This rank's, or rank 0's if the step was saved by fewer ranks."""
    saved_ranks: int
    cast: list[str]
    """The arrays that were saved in another float type."""
