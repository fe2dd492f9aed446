"""Time and extra memory for many small tensors, beside safetensors."""

import functools
import multiprocessing

import common
import torch
from peers import PEERS

import statekeep as sk


def make(count):
    return {f"layers.{index}.weight": torch.randn(64) for index in range(count)}


def case(tensors, path, save, restore):
    saved = common.seconds(lambda: (save(tensors, path), common.sync(path)))
    common.warm(path)
    return {"save": saved, "restore": common.seconds(lambda: restore(tensors, path))}


def extra_memory(call, count, path):
    tensors = make(count)
    return common.peak_memory(lambda: call(tensors, path))[0]


def main():
    options = common.arguments(rounds=5)
    tools = {"safetensors": PEERS["safetensors"], "statekeep": (sk.save, sk.restore)}
    for count in (10_000, 100_000):
        tensors = make(count)
        cases = {name: functools.partial(case, tensors, options.folder / name, *calls) for name, calls in tools.items()}
        print(f"{count:,} tensors of 256 bytes\n")
        common.ratio_table(common.interleaved(cases, options.rounds), "safetensors")
    for call in tools["statekeep"]:
        with multiprocessing.get_context("spawn").Pool(1) as fresh:
            extra = fresh.apply(extra_memory, (call, count, options.folder / "statekeep"))
        print(f"{call.__name__} of {count:,}: {extra / 1e6:.0f} MB extra, of {100 + count * 2e-3:.0f} MB allowed")
    common.remove(options.folder)


if __name__ == "__main__":
    main()
