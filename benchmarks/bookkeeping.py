"""What a run costs a training loop besides writing: the record and the checks that make a resume exact."""

import time

import common
import torch
from torch.utils.data import DataLoader, TensorDataset

import statekeep as sk

EPOCHS, STEPS = 10, 1000


def costs(state, folder):
    start = time.perf_counter()
    with sk.Run(folder, state) as run:
        epochs = run.epochs(EPOCHS + 2)
        next(epochs)
        entering = time.perf_counter() - start
        each_epoch = common.seconds(lambda: [(list(run.steps(run.step + 1)), next(epochs)) for _ in range(EPOCHS)])
        each_step = common.seconds(lambda: list(run.steps(run.step + STEPS)))
        for _ in range(2):  # The first save allocates the copy's memory.
            run.wait()
            run.save()
            stall = common.seconds(lambda: list(run.steps(run.step + 1)))
        run.wait()
        plain = common.seconds(lambda: sk.save(state, folder / "plain", background=True))
        list(epochs)
    common.remove(folder)
    return {
        "entering": entering,
        "epoch": each_epoch / EPOCHS,
        "step": each_step / STEPS,
        "stall": stall,
        "plain": plain,
    }


def batch_costs(folder, rounds):
    loader = DataLoader(TensorDataset(torch.zeros(32 * STEPS, 784), torch.zeros(32 * STEPS)), 32, shuffle=True)

    def in_a_run():
        with sk.Run(folder, {}) as run:
            seconds = common.seconds(lambda: sum(1 for _ in run.batches(loader)))
        common.remove(folder)
        return {f"{STEPS} batches": seconds}

    cases = {
        "DataLoader": lambda: {f"{STEPS} batches": common.seconds(lambda: sum(1 for _ in loader))},
        "run.batches": in_a_run,
    }
    common.ratio_table(common.interleaved(cases, rounds), "DataLoader")


def main():
    options = common.arguments(rounds=5)
    folder = options.folder / "run"
    states = {
        "GPT-2 with AdamW": common.gpt2_with_adamw(),
        "20,000 tensors of 4 kB": {f"t{number}": torch.zeros(1000) for number in range(20_000)},
    }
    cases = {name: lambda state=state: costs(state, folder) for name, state in states.items()}
    rows = [
        [
            name,
            f"{row['entering']:.2f} s",
            f"{row['epoch'] * 1e3:.0f} ms",
            f"{row['step'] * 1e6:.0f} µs",
            f"{row['stall']:.3f} s ({row['stall'] / row['plain']:.2f}x)",
        ]
        for name, row in common.interleaved(cases, options.rounds).items()
    ]
    common.table(["", "entering", "each epoch", "each step", "stall, and as a multiple of `save`'s"], rows)
    batch_costs(folder, options.rounds)


if __name__ == "__main__":
    main()
