"""Time and extra memory from the benchmark's size up to ten times it. Needs 17 GB of memory and of disk."""

import common
import numpy as np

import statekeep as sk


def main():
    options = common.arguments(rounds=5)
    path, state, rows = options.folder / "checkpoint", {}, []
    noise = np.random.default_rng(0).random(150_000_000 // 8)

    def case():
        save = common.peak_memory(lambda: sk.save(state, path))
        common.evict(path)
        restore = common.peak_memory(lambda: sk.restore(state, path))
        common.remove(path)
        return {"save": save[1], "restore": restore[1], "memory": max(save[0], restore[0])}

    for count in (10, 30, 100):
        state.update({str(index): noise + index for index in range(len(state), count)})
        size, first = count * noise.nbytes / 1e9, case()  # Buffers are pooled, so only a first call takes memory.
        row = common.interleaved({"": case}, options.rounds)[""]
        memory = max(first["memory"], row["memory"])
        rows.append(
            [f"{size:.1f} GB", *(f"{row[key] / size:.2f}" for key in ("save", "restore")), f"{memory / 1e6:.0f} MB"]
        )
    common.table(["state", "save, s per GB", "cold restore, s per GB", "memory taken"], rows)


if __name__ == "__main__":
    main()
