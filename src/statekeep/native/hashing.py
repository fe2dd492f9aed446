"""Hash arrays as a statekeep file has them."""

from collections.abc import Iterable

from xxhash import xxh3_128, xxh3_128_digest

from statekeep.runtime import buffers, threads
from statekeep.runtime.buffers import BLOCK
from statekeep.runtime.copying import CHUNK
from statekeep.snapshot.arrays import Array, LivePiece, StagedPiece


def content_hashes(arrays: Iterable[Array]) -> list[bytes]:
    """For each array, the hashes of its blocks, as `DataFile.content_hashes` would give them once stored."""
    arrays = list(arrays)
    digests = [[b""] * -(-array.nbytes // BLOCK) for array in arrays]

    def hash_block(job: tuple[int, int]) -> None:
        index, number = job
        array, at = arrays[index], number * BLOCK
        piece = array.pieces[0]
        if isinstance(piece, LivePiece) and piece.memory is not None and piece.box is None:
            digests[index][number] = xxh3_128_digest(piece.memory[at : at + BLOCK])
            return
        with buffers.scratch(min(BLOCK, array.nbytes - at)) as block:
            array.read_into(at, block)
            digests[index][number] = xxh3_128_digest(block)

    threads.for_each([(index, number) for index, row in enumerate(digests) for number in range(len(row))], hash_block)
    return [b"".join(row) for row in digests]


def copy_and_hash(array: Array, offset: int, out: memoryview) -> bytes:
    """The copy is what is hashed, so the file is sound even if another thread changes the array meanwhile."""
    piece = array.pieces[0] if len(out) > CHUNK else None
    # For a staged piece, whole blocks take the GIL from training least often.
    if not isinstance(piece, LivePiece) or isinstance(piece, StagedPiece) or piece.device is not None:
        array.read_into(offset, out)
        return xxh3_128_digest(out)
    hasher = xxh3_128()
    for at in range(0, len(out), CHUNK):
        array.read_into(offset + at, out[at : at + CHUNK])
        hasher.update(out[at : at + CHUNK])
    return hasher.digest()


def nth_hash(hashes: bytes, number: int) -> bytes:
    """Of the concatenated hashes of blocks."""
    return hashes[16 * number : 16 * (number + 1)]
