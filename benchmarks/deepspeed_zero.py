"""Consolidating a ZeRO-3 checkpoint of 2 GB, beside DeepSpeed's own script.

Run `make framework-envs FRAMEWORKS=deepspeed` first.
"""

import os
import subprocess
import sys
import time

import common

import statekeep as sk
from support.servers import torchrun

PACKAGES = common.ROOT / ".envs" / "deepspeed"
JOB = """
import sys, deepspeed, torch
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # It takes long to compile.
deepspeed.init_distributed("gloo")
model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(40)))
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3, "reduce_bucket_size": 10**7}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
engine.backward(engine(torch.randn(1, 2048)).sum())
engine.step()
engine.save_checkpoint(sys.argv[1])
"""


def measured(command, source, dest):
    """A whole process, from a cold cache to a durable file."""
    common.remove(dest)
    common.evict(source)
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    common.sync(dest)
    return {"seconds": time.perf_counter() - start, "peak": usage.ru_maxrss * 1024}


def main():
    options = common.arguments(rounds=5)
    if not PACKAGES.exists():
        sys.exit(print("DeepSpeed is not installed, so nothing was measured."))
    os.environ |= {"PYTHONPATH": str(PACKAGES), "DS_ACCELERATOR": "cpu"}
    source, ours, theirs, whole = (options.folder / name for name in ("zero", "a.safetensors", "b", "c.safetensors"))
    (job := options.folder / "job.py").write_text(JOB)
    torchrun(2, job, source, check=True, capture_output=True)
    convert = ["-m", "statekeep", "convert", source]
    commands = {
        "statekeep, the weights": ([*convert, ours, "--root", "model"], ours),
        "zero_to_fp32.py": ([source / "zero_to_fp32.py", source, theirs, "--safe_serialization"], theirs),
        "statekeep, with the optimizer": ([*convert, whole], whole),
    }
    cases = {name: lambda row=row: measured(row[0], source, row[1]) for name, row in commands.items()}
    results = common.interleaved(cases, options.rounds)
    assert not sk.diff(ours, theirs)
    base = next(iter(results.values()))["seconds"]
    print(f"{sum(file.stat().st_size for file in common.files(source)) / 1e9:.2f} GB from two ranks.\n")
    rows = [
        [name, f"{row['seconds']:.2f} s ({row['seconds'] / base:.2f}x)", f"{row['peak'] / 1e6:.0f} MB"]
        for name, row in results.items()
    ]
    common.table(["", "whole process", "peak memory"], rows)
    common.remove(options.folder)


if __name__ == "__main__":
    main()
