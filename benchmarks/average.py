"""Time and extra memory of averaging five checkpoints, against loading them one by one into a float64 sum."""

import common
import numpy as np

import statekeep as sk

SOURCES = 5


def by_hand(sources, dest):
    total = {}
    for source in sources:
        for name, array in sk.load(source).items():
            total[name] = np.add(total.get(name, 0), array, dtype="f8")
    sk.save({name: (array / len(sources)).astype("f4") for name, array in total.items()}, dest)


def main():
    options = common.arguments(rounds=5)
    sources, dest = [options.folder / f"source{index}" for index in range(SOURCES)], options.folder / "mean"
    noise, rows = np.random.default_rng(0).random(25_000_000, "f4"), []
    ways = {"statekeep": lambda: sk.average(sources, dest, overwrite=True), "by hand": lambda: by_hand(sources, dest)}
    for count in (2, 10):
        for index, source in enumerate(sources):
            sk.save({str(number): noise + index + number for number in range(count)}, source)
        # Buffers are pooled, so only a first call takes memory.
        memory = {name: common.peak_memory(work)[0] for name, work in ways.items()}
        cases = {name: lambda work=work: {"time": common.peak_memory(work)[1]} for name, work in ways.items()}
        times = {name: row["time"] for name, row in common.interleaved(cases, options.rounds).items()}
        for name, time in times.items():
            shown = f"{time:.2f} s ({time / times['by hand']:.2f}x)"
            rows.append([f"{count * noise.nbytes / 1e9:.1f} GB", name, shown, f"{memory[name] / 1e6:.0f} MB"])
    common.table(["each source", "", "time", "memory taken"], rows)
    for path in (*sources, dest):
        common.remove(path)


if __name__ == "__main__":
    main()
