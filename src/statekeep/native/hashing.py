"""Hash arrays as a statekeep file would, without writing them."""

from collections.abc import Iterable

from xxhash import xxh3_128_digest

from statekeep.runtime import buffers, threads
from statekeep.runtime.buffers import BLOCK
from statekeep.snapshot.arrays import Array, LivePiece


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
