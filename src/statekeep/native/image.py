"""A file's data as it lies in the staging buffer, so that it can be hashed and written from there."""

from collections.abc import Mapping

from statekeep.native.layout import Layout
from statekeep.runtime import buffers
from statekeep.runtime.buffers import PAGE
from statekeep.snapshot.arrays import Array, StagedPiece


class ImagePiece(StagedPiece):
    """Its `buffer` is all of the file's data."""

    __slots__ = ("layout", "number")

    def __init__(self, buffer: memoryview, offset: int, like: Array, layout: Layout, number: int) -> None:
        super().__init__(buffer, offset, like)
        self.layout, self.number = layout, number


def size_for(names: Mapping[Array, str]) -> int:
    """Whole pages, with room for the lead."""
    return buffers.round_up(sum(array.nbytes for array in names), PAGE) + PAGE


def lay_out(names: Mapping[Array, str], pages: memoryview) -> list[Array]:
    """Arrays like these, still to be filled, that lie in the pages as they will in the file."""
    layout, arrays, offset = Layout(names), list(names), 0
    data = pages[layout.lead : layout.lead + sum(layout.sizes)]
    for number in layout.order:
        like = arrays[number]
        arrays[number] = Array(like.dtype, like.shape, (ImagePiece(data, offset, like, layout, number),), like.kind)
        offset += like.nbytes
    return arrays


def find(names: Mapping[Array, str]) -> tuple[Layout, memoryview] | None:
    """The layout and the data, if these arrays are one whole image, under the names that it was laid out for."""
    first = next(iter(names)).pieces if names else ()
    if not first or not isinstance(first[0], ImagePiece) or len(names) != len(first[0].layout.outline):
        return None
    layout = first[0].layout
    for number, (array, name) in enumerate(names.items()):
        piece = array.pieces[0] if array.pieces else None
        if not isinstance(piece, ImagePiece) or piece.layout is not layout or piece.number != number:
            return None
        if layout.outline[number] != (name, array.dtype, array.shape, array.kind):
            return None
    return layout, first[0].buffer
