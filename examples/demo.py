"""Train a small language model twice, once unbroken and once killed in mid-epoch, and compare the results."""

import subprocess
import sys
import tempfile
from pathlib import Path

import statekeep as sk


def train(title, folder, *die_at):
    print(f"\n== {title}", flush=True)
    return subprocess.run([sys.executable, Path(__file__).with_name("plain_loop.py"), folder, *die_at]).returncode


with tempfile.TemporaryDirectory() as scratch:
    unbroken, killed = Path(scratch, "unbroken"), Path(scratch, "killed")
    assert train("An unbroken run", unbroken) == 0
    assert train("The same run, killed with SIGKILL at step 75, in mid-epoch", killed, "75") == -9
    assert train("The killed run, started again", killed) == 0

    print("\n== The two results")
    assert not sk.diff(unbroken, killed)
    print("Bit-identical: the model, the optimizer and the scheduler.")

    print("\n== One bit of the checkpoint flipped")
    file = next(sk.Run(killed).latest.path.glob("model-*"))
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    try:
        sk.load(killed, into="numpy")
    except sk.CorruptCheckpointError as error:
        print(f"Caught: {error}")
    else:
        sys.exit("The damage was missed.")
