"""Time per step of real GPT-2 training, with a save every step and every tenth.

Steps with and without a save are interleaved. A write ends within the step that follows it, so with a save every
tenth step the other nine are plain ones. A step's own time swings by about as much as a save costs, so the cost is
also taken directly: the stall, plus the CPU time of the background write shared out over the cores.
"""

import os
import time

import common
import peers
import torch.distributed.checkpoint as dcp

import statekeep as sk


def main():
    options = common.arguments(rounds=9, tokens=1024)
    state = common.gpt2_with_adamw()
    tensors, path = common.flat_tensors(state), options.folder / "checkpoint"
    batch = common.tokens()[None, : options.tokens]
    savers = {
        "no saves": lambda: None,
        "statekeep": lambda: sk.save(state, path, background=True),
        "DCP async_save": lambda: dcp.async_save(tensors, checkpoint_id=path),
        "torch.save": lambda: peers.torch_save(tensors, path) or common.sync(path),
    }

    def finish(pending):
        if pending is not None:
            pending.result()

    def case(save):
        def step():
            pending = save()
            common.train_step(state, batch)
            finish(pending)

        def run():
            whole = common.seconds(step)
            common.remove(path)
            start = time.perf_counter()
            pending = save()
            stall, cpu = time.perf_counter() - start, time.process_time()
            finish(pending)
            direct = stall + (time.process_time() - cpu) / os.cpu_count()
            common.remove(path)
            return {"step": whole, "direct": direct}

        return run

    results = common.interleaved({name: case(save) for name, save in savers.items()}, options.rounds)
    base = results.pop("no saves")["step"]
    print(f"A step of {options.tokens} tokens takes {base:.2f} s with no saves.\n")
    rows = []
    for name, row in results.items():
        shares = (extra / base / every for extra in (row["step"] - base, row["direct"]) for every in (1, 10))
        rows.append([name, f"{row['step']:.2f} s", *(f"{share:+.1%}" for share in shares)])
    common.table(
        ["", "step with a save", "every step", "every tenth", "direct, every step", "direct, every tenth"], rows
    )


if __name__ == "__main__":
    main()
