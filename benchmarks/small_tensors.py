"""Time and extra memory for many small tensors, beside safetensors."""

import functools
import multiprocessing

import common
import peers
import safetensors.torch

import statekeep as sk


def load_whole(tensors, path):
    peers.copy_into(tensors, safetensors.torch.load_file(path).__getitem__)


def case(tensors, path, save, restore):
    saved = common.seconds(lambda: (save(tensors, path), common.sync(path)))
    common.evict(path)
    cold = common.seconds(lambda: restore(tensors, path))
    common.warm(path)
    return {
        "save": saved,
        "restore, cold": cold,
        "restore, in page cache": common.seconds(lambda: restore(tensors, path)),
    }


def extra_memory(call, count, path):
    tensors = common.small_tensors(count, 256)
    return common.peak_memory(lambda: call(tensors, path))[0]


def main():
    options = common.arguments(rounds=5)
    tools = {
        "safetensors": (safetensors.torch.save_file, load_whole),
        "safetensors, one by one": peers.PEERS["safetensors"],
        "statekeep": (sk.save, sk.restore),
    }
    for count, size in ((20_000, 64 << 10), (100_000, 256)):
        tensors = common.small_tensors(count, size)
        cases = {name: functools.partial(case, tensors, options.folder / name, *calls) for name, calls in tools.items()}
        print(f"{count:,} tensors of {size:,} bytes\n")
        common.ratio_table(common.interleaved(cases, options.rounds), "safetensors")
    for call in tools["statekeep"]:
        with multiprocessing.get_context("spawn").Pool(1) as fresh:
            extra = fresh.apply(extra_memory, (call, count, options.folder / "statekeep"))
        print(f"{call.__name__} of {count:,}: {extra / 1e6:.0f} MB extra, of {100 + count * 2e-3:.0f} MB allowed")
    common.remove(options.folder)


if __name__ == "__main__":
    main()
