"""One campaign of faults on statekeep and its peers. Prints the table of docs/reliability.md.

The full disk and the power cuts need root, to mount ext4 on a loop device. Without it, the full disk is a limit on
file size, and the power cuts are left out.
"""

import collections
import contextlib
import os
import random
import resource
import shutil
import signal
import subprocess
import time

import common
import peers  # noqa: F401  (it quiets the peers' warnings)
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import statekeep as sk

WHOLE, STALE, LOST, WRONG = "whole", "stale", "lost", "wrong"


def state(number, size=500_000):
    return {name: torch.arange(size, dtype=torch.int32) + number for name in "abcd"}


def dcp_load(path):
    reader = dcp.FileSystemReader(path)
    found = {
        k: torch.empty(v.size, dtype=v.properties.dtype) for k, v in reader.read_metadata().state_dict_metadata.items()
    }
    dcp.load(found, storage_reader=reader)
    return found


def save_by_hand(tensors, path):
    """The control that must pass."""
    torch.save(tensors, temporary := path.with_suffix(".tmp"))
    common.sync(temporary)
    os.replace(temporary, path)
    common.sync(path)


def save_without_sync(tensors, path):
    """The control that must fail."""
    torch.save(tensors, temporary := path.with_suffix(".tmp"))
    path.unlink(missing_ok=True)
    os.rename(temporary, path)


TOOLS = {
    "statekeep": (sk.save, sk.load),
    "torch.save": (torch.save, torch.load),
    "safetensors": (safetensors.torch.save_file, safetensors.torch.load_file),
    "DCP": (lambda tensors, path: dcp.save(tensors, checkpoint_id=path), dcp_load),
}
CONTROLS = {
    "control: synced by hand": (save_by_hand, torch.load),
    "control: never synced": (save_without_sync, torch.load),
}


def judge(load, path, least, size=500_000):
    """What is at `path`, when the save numbered `least` is known to have returned."""
    try:
        found = load(path)
    except BaseException:  # DCP's error is no Exception.
        return LOST
    with contextlib.suppress(Exception):
        number = int(found["a"][0])
        expected = state(number, size)
        if found.keys() == expected.keys() and all(
            t.dtype == found[k].dtype and torch.equal(found[k], t) for k, t in expected.items()
        ):
            return WHOLE if number >= least else STALE
    return WRONG


def in_child(work):
    if (child := os.fork()) == 0:
        try:
            work()
        finally:
            os._exit(0)
    return child


def save_over(save, path, returned):
    for number in range(1, 1 << 20):
        save(state(number), path)
        returned(number)


def save_and_prune(save, folder, returned):
    """A new folder or file for each step, and the last two kept."""
    if save is sk.save:
        with sk.Run(folder, current := {}, keep=sk.Keep(last=2), background=False) as run:
            for number in range(1, 1 << 20):
                current.update(state(number))
                run.save(number)
                returned(number)
    folder.mkdir()
    for number in range(1, 1 << 20):
        save(state(number), folder / f"{number:08d}")
        returned(number)
        old = folder / f"{number - 2:08d}"
        shutil.rmtree(old) if old.is_dir() else old.unlink(missing_ok=True)


def kills(loop, save, load, path, count):
    """A peer's resume takes the newest step that it can see, as the usual hand-written one does."""
    chance, outcomes = random.Random(0), collections.Counter()
    for _ in range(count):
        ours, theirs = os.pipe()
        child = in_child(lambda fd=theirs: loop(save, path, lambda number: os.write(fd, b"%d\n" % number)))
        os.close(theirs)
        with open(ours) as returned:
            for _ in range(3):
                start = time.perf_counter()
                last = returned.readline()
            time.sleep(chance.uniform(0, 2 * (time.perf_counter() - start)))
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            last = int((last + returned.read()).split()[-1])
        newest = max(path.glob("[0-9]*")) if loop is save_and_prune and save is not sk.save else path
        outcomes[judge(load, newest, last)] += 1
        shutil.rmtree(path.parent)
        path.parent.mkdir()
    return outcomes


def flips(save, load, path, count):
    """Half the flips fall anywhere in the checkpoint, and half in the first or last kilobyte of a file."""
    save(state(1, 2000), path)
    chance, outcomes = random.Random(0), collections.Counter()
    contents = {file: file.read_bytes() for file in sorted(common.files(path))}
    for number in range(count):
        (file,) = chance.choices(list(contents), [len(data) for data in contents.values()])
        data = bytearray(contents[file])
        data[chance.randrange(len(data)) if number % 2 else chance.randrange(-1000, 1000) % len(data)] ^= (
            1 << chance.randrange(8)
        )
        with open(file, "r+b", buffering=0) as out:
            out.write(data)
            outcomes[judge(load, path, 1, 2000)] += 1
            out.seek(0)
            out.write(contents[file])
    return outcomes


@contextlib.contextmanager
def mounted(image, folder):
    folder.mkdir(exist_ok=True)
    subprocess.run(["mount", "-o", "loop", image, folder], check=True, capture_output=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", folder], check=True)


def new_disk(folder):
    (image := folder / "disk.img").unlink(missing_ok=True)
    subprocess.run(
        ["mkfs.ext4", "-q", "-m0", "-E", "lazy_itable_init=0,lazy_journal_init=0", image, "48M"],
        check=True,
        capture_output=True,
    )
    return mounted(image, folder / "disk")


def can_mount(folder):
    try:
        with new_disk(folder):
            return True
    except (OSError, subprocess.CalledProcessError):
        return False


def full_disk(save, load, folder, mounts):
    def overflow():
        if not mounts:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (40 << 20, 40 << 20))
        save(state(2, 4_000_000), disk / "full")

    with new_disk(folder) if mounts else contextlib.nullcontext(folder) as disk:
        save(state(1), disk / "full")
        os.waitpid(in_child(overflow), 0)
        return collections.Counter([judge(load, disk / "full", 1)])


def power_cuts(save, load, folder, count, journal):
    """What the disk holds the moment that a save returns: the image, copied with no sync of the mounted side."""
    outcomes = collections.Counter()
    for trial in range(count):
        with new_disk(folder) as disk:
            if trial % 2:  # Half the saves replace an older checkpoint.
                save(state(1), disk / "checkpoint")
                common.sync(disk / "checkpoint")
            save(state(2), disk / "checkpoint")
            if journal:
                (disk / "unrelated").write_text("x")
                with open(disk / "unrelated") as other:
                    os.fsync(other.fileno())
            shutil.copyfile(folder / "disk.img", folder / "cut.img")
        with mounted(folder / "cut.img", folder / "cut") as after:
            outcomes[judge(load, after / "checkpoint", 2)] += 1
    return outcomes


def cell(outcomes, words):
    return ", ".join(
        f"{outcomes[kind]:,} {words.get(kind, kind)}" for kind in (WHOLE, STALE, LOST, WRONG) if outcomes[kind]
    )


def main():
    options = common.arguments(rounds=10, kills=1000, flips=10_000)
    torch.set_num_threads(1)
    folder, mounts, rows = options.folder, can_mount(options.folder), []
    for name, (save, load) in {**TOOLS, **(CONTROLS if mounts else {})}.items():
        (work := folder / "work").mkdir(exist_ok=True)
        cells, results = [""] * 4, []
        if name in TOOLS:
            save(state(0), work / "warm")
            results = [
                kills(loop, save, load, work / "checkpoint", options.kills // 2) for loop in (save_over, save_and_prune)
            ]
            results += [full_disk(save, load, work, mounts)]
            flipped = flips(save, load, work / "flipped", options.flips)
            cells = [*(cell(result, {}) for result in results), cell(flipped, {WHOLE: "harmless", LOST: "caught"})]
        cuts = [power_cuts(save, load, work, options.rounds, journal) for journal in (False, True)] if mounts else []
        rows.append([name, *cells, *([cell(result, {}) for result in cuts] or ["not run"] * 2)])
        shutil.rmtree(work)
        all_whole = all(set(result) == {WHOLE} for result in results + cuts)
        assert name != "statekeep" or (all_whole and set(flipped) == {LOST}), rows[-1]
        assert name not in CONTROLS or all_whole == (save is save_by_hand), rows[-1]
    header = [
        "",
        "killed, saving over",
        "killed, saving and pruning",
        "full disk",
        "flipped bit",
        "power cut",
        "power cut after a journal commit",
    ]
    common.table(header, rows)


if __name__ == "__main__":
    main()
