"""Save and restore GPT-2 with AdamW: statekeep, its peers and the disk itself. Every save is synced."""

import common
import raw_disk
import torch
from peers import PEERS
from raw_disk import COLUMNS, CPU, LIMIT

import statekeep as sk


def tool(path, state, tensors, save, restore):
    probe = tensors["model.transformer.wte.weight"]
    expected = probe.clone()

    def checked_restore():
        probe.zero_()
        taken = common.seconds_and_cpu(lambda: restore(state, path))
        assert torch.equal(probe, expected)
        return taken

    def case():
        saved = common.seconds(lambda: (save(state, path), common.sync(path)))
        common.evict(path)
        cold, cpu = checked_restore()
        common.warm(path)
        cached, _ = checked_restore()
        common.remove(path)
        return dict(zip((*COLUMNS, CPU), (saved, cold, cached, cpu), strict=True))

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
    options = common.arguments(rounds=7, chart=None, only="")
    state = common.gpt2_with_adamw()
    tensors = common.flat_tensors(state)
    size = sum(tensor.nbytes for tensor in tensors.values())
    limits = raw_disk.cases(options.folder / "raw", size)
    cases = {**limits, "statekeep": tool(options.folder / "statekeep", state, tensors, sk.save, sk.restore)}
    for number, (name, calls) in enumerate(PEERS.items()):
        if options.only in name:
            cases[name] = tool(options.folder / f"peer{number}", tensors, tensors, *calls)
    results = common.interleaved(cases, options.rounds)
    results = {LIMIT: raw_disk.take_best(results, limits), **results}

    print(f"{size / 1e9:.2f} GB; medians of {options.rounds} rounds; as multiples of the raw disk\n")
    common.ratio_table(results, LIMIT)
    for column in COLUMNS:
        best = min(set(results) & set(PEERS), key=lambda name: results[name][column])
        print(f"{column}: {results[best][column] / results['statekeep'][column]:.2f}x as fast as {best}")
    if options.chart:
        draw(results, options.chart)


if __name__ == "__main__":
    main()
