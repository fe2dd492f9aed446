"""What a run needs to know of gradients that no optimizer step has used yet: the pending ones."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import msgspec

Buckets: TypeAlias = list[list[int]]
"""The numbers of the parameters whose gradients are summed together, in their order."""
Maximum: TypeAlias = Callable[..., list[int]]
"""For each number that it is given, the largest that any rank gave."""


class DdpRecord(msgspec.Struct):
    """What one `DistributedDataParallel` will do in its next passes, and a new one would not."""

    form: str | None
    """A hash of its parameters' shapes and its options. None if it could not be read."""
    will_broadcast_buffers: bool = True
    buckets: Buckets = []
    """Empty where they make no difference."""
    is_final: bool = False
    """Whether they are known to stay."""
    is_one_pass_ahead: bool = False
    """Whether it has a static graph, and has made the first of the two backward passes that decide its buckets."""
    views: list[int] | None = None
    """The parameters whose gradients will lie in their buckets. None where that makes no difference."""


class Gradients:
    """This base serves programs whose framework keeps no gradients between loop items."""

    def look_again(self) -> None:
        """The program may have put other optimizers or models in the state."""

    def begin_item(self) -> None:
        """A loop item is about to start."""

    def end_item(self) -> None:
        """A loop item has ended."""

    def are_accumulating(self) -> bool:
        """Whether an optimizer is in the middle of an accumulation, so that a save should wait."""
        return False

    def await_an_update(self) -> bool:
        """Whether there are optimizers, and none has stepped in this item."""
        return False

    def are_unreachable(self) -> bool:
        """Whether some pending gradients lie where they cannot be saved."""
        return False

    def state(self) -> list[dict[str, Any]]:
        return []

    def load(self, states: list[dict[str, Any]], *, with_values: bool) -> None:
        """Without `with_values`, the gradients that were pending come back as zeros."""

    def ddp_records(self, ranks: int) -> list[DdpRecord]:
        """Of the wrappers around the state's parameters, but for those that span more than the run's ranks."""
        return []

    def put_back_ddp(self, records: Sequence[DdpRecord], ranks: int, maximum: Maximum) -> None:
        """Every rank must call this, after `load`."""

    def close(self) -> None:
        """Stop watching."""
