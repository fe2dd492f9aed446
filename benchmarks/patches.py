"""Patches of GPT-2's weights as bf16 after real AdamW steps: their sizes, and their speed on one core."""

import os
import statistics

import common
import torch

import statekeep as sk

WARM_UP = 20


def index_and_value_size(old, new):
    """A 32-bit index and the value, for each element that has changed."""
    return 6 * sum(int((new[name].view(torch.int16) != old[name].view(torch.int16)).sum()) for name in new)


def as_bf16(model):
    return {name: parameter.detach().bfloat16() for name, parameter in model.named_parameters()}


def on_one_core(work):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])  # The threads that it starts inherit this.
    try:
        return common.seconds(work)
    finally:
        os.sched_setaffinity(0, cores)


def measure(rate, rounds, folder):
    state = common.gpt2_with_adamw(steps=0)
    state["optimizer"].param_groups[0]["lr"] = rate
    batches = iter(common.tokens()[: (WARM_UP + rounds + 1) * 128].view(-1, 1, 128))
    for _ in range(WARM_UP):
        common.train_step(state, next(batches))
    master, served, rows = dict(state["model"].named_parameters()), as_bf16(state["model"]), []
    raw = sum(tensor.nbytes for tensor in served.values())
    for series in "ab":
        sk.save(served, folder / f"{series}0")
    for step in range(1, rounds + 2):
        common.train_step(state, next(batches))
        new, patch = as_bf16(state["model"]), folder / f"a{step}"
        theirs = index_and_value_size(served, new)
        work = [
            lambda: sk.save(new, patch, base=f"a{step - 1}"),  # noqa: B023
            lambda: sk.save(master, folder / f"b{step}", base=f"b{step - 1}", dtype="bfloat16"),  # noqa: B023
            lambda: sk.restore(served, patch),  # noqa: B023
        ]
        rows.append(
            [
                *(raw / 1e9 / on_one_core(each) for each in work),
                patch.stat().st_size / raw,
                patch.stat().st_size / theirs,
            ]
        )
        assert all(torch.equal(served[name], new[name]) for name in new)
    assert not sk.diff(patch, folder / f"b{step}")
    *speeds, size, against = map(statistics.median, zip(*rows[1:], strict=True))
    return [f"{rate:g}", f"{size:.2%}", f"{against:.2f}", *(f"{speed:.2f}" for speed in speeds)]


def main():
    options = common.arguments(rounds=5)
    rows = [measure(rate, options.rounds, options.folder / str(rate)) for rate in (1e-6, 5e-5)]
    common.table(
        ["rate", "patch / raw", "patch / index and value", "made, GB/s", "made from fp32, GB/s", "applied, GB/s"], rows
    )
    common.remove(options.folder)


if __name__ == "__main__":
    main()
