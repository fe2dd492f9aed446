"""Save and restore GPT-2 with AdamW: statekeep, its peers and the disk itself. Every save is synced."""

import functools
import os

import common
import numpy as np
import torch
from peers import PEERS

import statekeep as sk
from statekeep.runtime.buffers import allocate

LIMIT = "raw disk"
COLUMNS = ("save", "restore, cold", "restore, in page cache")


def disk_limit(path, memory):
    """Direct I/O between one aligned buffer and the disk; the best of a few block sizes and thread counts."""

    def transfer(call, flags, block, threads):
        fd = os.open(path, flags)
        if flags & os.O_CREAT:
            os.posix_fallocate(fd, 0, len(memory))
        common.on_threads(lambda at: call(fd, [memory[at : at + block]], at), range(0, len(memory), block), threads)
        os.fsync(fd)
        os.close(fd)

    def case(block, threads):
        save = common.seconds(lambda: transfer(os.pwritev, os.O_WRONLY | os.O_CREAT | os.O_DIRECT, block, threads))
        cold = common.seconds(lambda: transfer(os.preadv, os.O_RDONLY | os.O_DIRECT, block, threads))
        common.warm(path)
        cached = common.seconds(lambda: transfer(os.preadv, os.O_RDONLY, block, threads))
        common.remove(path)
        return dict(zip(COLUMNS, (save, cold, cached), strict=True))

    return {(LIMIT, *setting): functools.partial(case, *setting) for setting in [(4 << 20, 4), (16 << 20, 8)]}


def tool(path, state, tensors, save, restore):
    probe = tensors["model.transformer.wte.weight"]
    expected = probe.clone()

    def checked_restore():
        probe.zero_()
        taken = common.seconds(lambda: restore(state, path))
        assert torch.equal(probe, expected)
        return taken

    def case():
        saved = common.seconds(lambda: (save(state, path), common.sync(path)))
        common.evict(path)
        cold = checked_restore()
        common.warm(path)
        cached = checked_restore()
        common.remove(path)
        return dict(zip(COLUMNS, (saved, cold, cached), strict=True))

    return case


def draw(results, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "font.size": 10})
    figure, axes = plt.subplots(1, 3, figsize=(10, 3), sharey=True, layout="constrained")
    names = sorted(results, key=lambda name: -results[name]["save"])
    colours = [{"statekeep": "#1f6feb", LIMIT: "#d0d7de"}.get(name, "#8c959f") for name in names]
    for axis, column in zip(axes, COLUMNS, strict=True):
        axis.bar_label(axis.barh(names, [results[name][column] for name in names], color=colours), fmt=" %.2f s")
        axis.set(title=column, xticks=[])
        axis.margins(x=0.25)
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("GPT-2 with AdamW, 1.49 GB; shorter is better. Only statekeep checks what it reads.")
    figure.savefig(path)


def main():
    options = common.arguments(rounds=11, chart=None, only="")
    state = common.gpt2_with_adamw()
    tensors = common.flat_tensors(state)
    size = sum(tensor.nbytes for tensor in tensors.values())
    memory = allocate(size - size % 4096)
    np.frombuffer(memory, np.uint64)[:] = np.random.default_rng(0).integers(1 << 63, size=len(memory) // 8)

    limits = disk_limit(options.folder / "raw", memory)
    cases = {**limits, "statekeep": tool(options.folder / "statekeep", state, tensors, sk.save, sk.restore)}
    for number, (name, calls) in enumerate(PEERS.items()):
        if options.only in name:
            cases[name] = tool(options.folder / f"peer{number}", tensors, tensors, *calls)
    results = common.interleaved(cases, options.rounds)
    tried = [results.pop(name) for name in limits]
    results = {LIMIT: {column: min(row[column] for row in tried) for column in COLUMNS}, **results}

    print(f"{size / 1e9:.2f} GB; medians of {options.rounds} rounds; as multiples of the raw disk\n")
    common.ratio_table(results, LIMIT)
    for column in COLUMNS:
        best = min(set(results) & set(PEERS), key=lambda name: results[name][column])
        print(f"{column}: {results[best][column] / results['statekeep'][column]:.2f}x as fast as {best}")
    if options.chart:
        draw(results, options.chart)


if __name__ == "__main__":
    main()
