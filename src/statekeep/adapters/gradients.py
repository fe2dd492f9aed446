"""What a run needs to know of gradients that no optimizer step has used yet: the pending ones."""

from typing import Any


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

    def close(self) -> None:
        """Stop watching."""
