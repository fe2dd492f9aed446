"""Hash the boxes that a rank holds where they lie, to tell whether replicas are equal."""

from collections.abc import Collection, Sequence

from xxhash import xxh3_64_intdigest

from statekeep.native.hashing import content_hashes
from statekeep.snapshot.arrays import Array, LivePiece


def is_on_device(array: Array) -> bool:
    """Whether each box of it can be hashed there. A whole array in several pieces cannot."""
    first = array.pieces[0] if array.pieces else None
    return isinstance(first, LivePiece) and first.is_on_device and (len(array.pieces) == 1 or array.boxes is not None)


def of_boxes(arrays: Sequence[Array], through_host: Collection[Array]) -> dict[Array, list[int]]:
    """A device's hash is not the host's, so ranks must agree on which they use."""
    parts = {array: array.local_parts() for array in arrays}
    started = {
        part: piece.start_fingerprint()
        for array in arrays
        if array not in through_host and is_on_device(array)
        for part in parts[array]
        if isinstance(piece := part.pieces[0], LivePiece)
    }
    on_host = [part for boxes in parts.values() for part in boxes if part not in started]
    hashes = dict(zip(on_host, content_hashes(on_host), strict=True))
    hashes |= {part: finish() for part, finish in started.items()}
    return {array: [xxh3_64_intdigest(hashes[part]) for part in boxes] for array, boxes in parts.items()}
