"""Mutate the sample files and read them: `python fuzz.py FIRST_SEED COUNT`. Prints each outcome that is not allowed."""

import io
import random
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
import zipfile
from pathlib import Path

import xxhash

import statekeep as sk
from support import ROOT, corpus, golden

EDGES = [
    b"\0",
    b"\xff",
    b"\x7f",
    b"\x80",
    b"9",
    b"-",
    b"\xff\xff\xff\x7f",
    b"\xff" * 8,
    b"\0\0\0\0\0\0\0\x40",
    b"99999999999",
]


def mutate(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 1, 2, 5])):
        at = chance.randrange(min(len(data), chance.choice([64, 2000, len(data)])) or 1)
        other, size, edge = chance.randrange(len(data) or 1), chance.randrange(1, 30), chance.choice(EDGES)
        span, new = chance.choice(
            [(1, chance.randbytes(1))] * 4
            + [
                (len(edge), edge),
                (0, edge),
                (size, b""),
                (0, data[other : other + size]),
                (size, data[other : other + size]),
            ]
        )
        data[at : at + span] = new
    return bytes(data[: chance.randrange(len(data) or 1)] if chance.random() < 0.05 else data)


def mutate_inside(data, chance):
    """Mutate, and then mend the checksums, so that the parsers behind them are reached."""
    if data.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out := io.BytesIO(), "w") as new:
            victim = chance.choice([name for name in old.namelist() if "/data/" not in name])
            for name in old.namelist():
                new.writestr(name, mutate_inside(old.read(name), chance) if name == victim else old.read(name))
        return out.getvalue()
    if (start := data.find(b'statekeep.checksum":"') + 21) < 21:
        return mutate(data, chance)
    end = len(data) if data.startswith(b"{") else 8 + int.from_bytes(data[:8], "little")
    if b"delta" in data[:end] and chance.random() < 0.5:  # `verify=False` takes these to the codec.
        return data[:end] + mutate(data[end:], chance)[: len(data) - end].ljust(len(data) - end)
    body = mutate(data[start + 32 : end].rstrip(), chance)
    header = data[:start] + b"0" * 32 + (body if end == len(data) else body.ljust(end - start - 32))
    return header[:start] + xxhash.xxh3_128_hexdigest(header).encode() + header[start + 32 :] + data[end:]


def attempt(sample, chance, scratch):
    change = chance.choice([mutate, mutate_inside])
    if sample.is_dir():
        shutil.rmtree(scratch, ignore_errors=True)
        victim = chance.choice(sorted(filter(Path.is_file, shutil.copytree(sample, scratch).rglob("*"))))
        victim.write_bytes((mutate if victim.suffix == ".distcp" else change)(victim.read_bytes(), chance))
    data = None if sample.is_dir() else change(sample.read_bytes(), chance)
    key = corpus.key(sample) if sample.name.startswith("aes") else golden.KEY if "encrypted" in sample.name else None
    if "patch" in sample.name:  # It needs its base beside it.
        base = sample.with_name(sample.name.replace("patch", "base"))
        if not (beside := scratch.with_name(base.name)).exists():
            beside.symlink_to(base)
        if data is not None:
            (scratch := scratch.with_name("file")).write_bytes(data)
            data = None
    for call in (
        lambda source: sk.load(source, into="numpy", decryption_key=key),
        lambda source: sk.verify(source, decryption_key=key),
        *[lambda source: sk.load(source, into="numpy", decryption_key=key, verify=False)] * ("patch" in sample.name),
    ):
        try:
            call(scratch if data is None else io.BytesIO(data))
        except sk.CheckpointError:
            continue


def main(first, count):
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    warnings.simplefilter("ignore")
    samples = [
        path for path in corpus.cases(corpus.SAMPLES) if corpus.extra_for(path) != "h5py"
    ]  # HDF5's parser is not ours.
    samples += sorted(path for path in (ROOT / "tests/formats/golden").glob("*/*") if path.name != "run") * 2
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(first, first + count):
            signal.alarm(10)
            try:
                attempt(samples[seed % len(samples)], random.Random(seed), Path(folder) / "copy")
            except BaseException:
                failures += 1
                print(f"seed {seed}, {samples[seed % len(samples)].name}: {traceback.format_exc(-2)}")
    signal.alarm(0)
    print(f"{count} mutations read")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2])))
