"""Reading other formats beside their own readers; a streamed conversion; and how fast the command answers."""

import os
import subprocess
import sys

import common
import torch

import statekeep as sk

MINDSPORE = common.ROOT / ".envs" / "mindspore" / "bin" / "python"
CONVERT = """
import pathlib, sys, statekeep as sk
sk.convert(sys.argv[1] + "/big.pt", sys.argv[1] + "/big.ckpt", format="mindspore")
sk.convert(sys.argv[1] + "/big.ckpt", sys.argv[1] + "/big.safetensors")
print(next(line.split()[1] for line in pathlib.Path("/proc/self/status").open() if line.startswith("VmHWM")))
"""
IN_MINDSPORE = """
import pathlib, sys, common, mindspore, statekeep
readers = {"mindspore.load_checkpoint": lambda path: mindspore.load_checkpoint(str(path)), "statekeep": statekeep.load}
common.compare_readers(readers, pathlib.Path(sys.argv[1]), int(sys.argv[2]))
"""


def main():
    options = common.arguments(rounds=5)
    folder, tensors = options.folder, common.flat_tensors(common.gpt2_with_adamw())
    torch.save(tensors, folder / "gpt2.pt")
    common.compare_readers({"torch.load": torch.load, "statekeep": sk.load}, folder / "gpt2.pt", options.rounds)
    if MINDSPORE.exists():
        sk.save(tensors, folder / "gpt2.ckpt", format="mindspore")
        paths = {"PYTHONPATH": os.pathsep.join(str(common.ROOT / name) for name in ("src", "benchmarks"))}
        command = [MINDSPORE, "-c", IN_MINDSPORE, folder / "gpt2.ckpt", str(options.rounds)]
        subprocess.run(command, env={**os.environ, **paths}, check=True)

    torch.save({**tensors, "table": torch.randn(200_000_000)}, folder / "big.pt")
    peak = int(subprocess.check_output([sys.executable, "-c", CONVERT, folder])) * 1024
    assert not sk.diff(folder / "big.pt", folder / "big.safetensors")
    size = (folder / "big.pt").stat().st_size
    print(f"{size / 1e9:.1f} GB from torch to MindSpore to native: the process peaks at {peak / 1e6:.0f} MB.\n")

    subprocess.run([sys.executable, "-m", "compileall", "-q", common.ROOT / "src"], check=True)  # As pip does.
    commands = {
        "import numpy": ["-c", "import numpy"],
        "import statekeep": ["-c", "import statekeep"],
        **{
            f"inspect big.{end}": ["-m", "statekeep", "inspect", folder / f"big.{end}"]
            for end in ("safetensors", "pt", "ckpt")
        },
    }
    cases = {
        name: lambda args=args: {
            "whole process": common.seconds(lambda: subprocess.check_output([sys.executable, *args]))
        }
        for name, args in commands.items()
    }
    common.ratio_table(common.interleaved(cases, options.rounds), "import numpy")
    common.remove(folder)


if __name__ == "__main__":
    main()
