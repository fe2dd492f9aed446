"""What the disk itself takes to write and read as many bytes as a state has."""

import functools
import os

import common
import numpy as np

from statekeep.runtime.buffers import allocate

LIMIT = "raw disk"
COLUMNS = ("save", "restore, cold", "restore, in page cache")
CPU = "CPU of a cold restore"


def cases(path, size):
    """Direct I/O between one aligned buffer and the disk, with a few block sizes and thread counts."""
    memory = allocate(size - size % 4096)
    np.frombuffer(memory, np.uint64)[:] = np.random.default_rng(0).integers(1 << 63, size=len(memory) // 8)

    def transfer(call, flags, block, threads):
        fd = os.open(path, flags)
        if flags & os.O_CREAT:
            os.posix_fallocate(fd, 0, len(memory))
        common.on_threads(lambda at: call(fd, [memory[at : at + block]], at), range(0, len(memory), block), threads)
        os.fsync(fd)
        os.close(fd)

    def case(block, threads):
        save = common.seconds(lambda: transfer(os.pwritev, os.O_WRONLY | os.O_CREAT | os.O_DIRECT, block, threads))
        cold, cpu = common.seconds_and_cpu(lambda: transfer(os.preadv, os.O_RDONLY | os.O_DIRECT, block, threads))
        common.warm(path)
        cached = common.seconds(lambda: transfer(os.preadv, os.O_RDONLY, block, threads))
        common.remove(path)
        return dict(zip((*COLUMNS, CPU), (save, cold, cached, cpu), strict=True))

    return {(LIMIT, *setting): functools.partial(case, *setting) for setting in [(4 << 20, 4), (16 << 20, 8)]}


def take_best(results, limits):
    """Remove the rows of these cases from the results, and return the best of each column."""
    tried = [results.pop(name) for name in limits]
    return {column: min(row[column] for row in tried) for column in tried[0]}
