"""N-dimensional boxes, and how they map to ranges of C-order elements."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

Shape: TypeAlias = tuple[int, ...]
Index: TypeAlias = tuple[Any, ...]


class Box(NamedTuple):
    start: Shape
    shape: Shape

    @classmethod
    def whole(cls, shape: Shape) -> "Box":
        return cls((0,) * len(shape), shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def overlap(self, other: "Box") -> "Box | None":
        start, shape = [], []
        for a, m, b, n in zip(self.start, self.shape, other.start, other.shape, strict=True):
            low, high = max(a, b), min(a + m, b + n)
            if low >= high:
                return None
            start.append(low)
            shape.append(high - low)
        return Box(tuple(start), tuple(shape))

    def index_in(self, outer: "Box") -> Index:
        """The index that picks this box out of an array holding `outer`. It gives a view even in 0-d."""
        spans = zip(self.start, self.shape, outer.start, strict=True)
        return (*(slice(a - b, a - b + n) for a, n, b in spans), ...)

    def range_in(self, outer: "Box") -> tuple[int, int]:
        """The shortest range of `outer`'s elements that holds all of this box."""
        first = last = 0
        for a, n, b, extent in zip(self.start, self.shape, outer.start, outer.shape, strict=True):
            first = first * extent + a - b
            last = last * extent + a - b + n - 1
        return first, last + 1

    def split_range(self, low: int, high: int) -> Iterator[tuple["Box", int]]:
        """Cut this box's elements `low` to `high` into boxes, in order, each with its distance from `low`."""
        at = low
        while at < high:
            start, shape, rest = list(self.start), [1] * len(self.shape), at
            size = stride = 1
            growing = True
            for axis in reversed(range(len(shape))):
                rest, position = divmod(rest, self.shape[axis])
                start[axis] += position
                if growing:
                    shape[axis] = min(self.shape[axis] - position, (high - at) // stride)
                    size = stride * shape[axis]
                    growing = shape[axis] == self.shape[axis] and 2 * size <= high - at
                    stride *= self.shape[axis]
            yield Box(tuple(start), tuple(shape)), at - low
            at += size


def tiles(shape: Shape, boxes: list[Box]) -> bool:
    """Whether the boxes cover an array of this shape exactly once."""
    for box in boxes:
        if len(box.start) != len(shape) or len(box.shape) != len(shape):
            return False
        if any(a < 0 or n < 0 or a + n > end for a, n, end in zip(box.start, box.shape, shape, strict=True)):
            return False
    if sum(box.size for box in boxes) != math.prod(shape):
        return False
    # A box's indicator is a signed sum over its corners, so a tiling's corners cancel down to the array's.
    cut = [axis for axis, end in enumerate(shape) if any(box.shape[axis] != end for box in boxes)]
    if len(cut) > 8:
        return not any(a.overlap(b) for i, a in enumerate(boxes) for b in boxes[:i])
    weights: dict[Shape, int] = {}
    for box, weight in [*((box, 1) for box in boxes), (Box.whole(shape), -1)]:
        corners: list[tuple[Shape, int]] = [((), weight)] if box.size else []
        for axis in cut:
            ends = ((box.start[axis], 1), (box.start[axis] + box.shape[axis], -1))
            corners = [((*corner, end), sign * side) for corner, sign in corners for end, side in ends]
        for corner, sign in corners:
            weights[corner] = weights.get(corner, 0) + sign
    return not any(weights.values())
