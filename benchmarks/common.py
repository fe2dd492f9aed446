"""What the benchmarks share: the workload, interleaved rounds, and the page cache."""

import argparse
import gc
import os
import pydoc_data.topics
import random
import shutil
import statistics
import sys
import threading
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))  # For the servers and launchers in `support`.

GPT2 = "openai-community/gpt2"


def arguments(rounds, **more):
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--folder", type=Path, default=ROOT / ".scratch" / "bench", help="on the disk to measure")
    for name, default in more.items():
        parser.add_argument(f"--{name}", type=Path if default is None else type(default), default=default)
    options = parser.parse_args()
    options.folder = options.folder.absolute() / Path(sys.argv[0]).stem
    options.folder.mkdir(parents=True, exist_ok=True)
    return options


def tokens():
    """Real English that needs no download: Python's own reference pages."""
    import torch
    from transformers import AutoTokenizer

    text = "\n".join(pydoc_data.topics.topics.values())[:200_000]
    return torch.tensor(AutoTokenizer.from_pretrained(GPT2)(text, verbose=False)["input_ids"])


def train_step(state, batch):
    state["model"](batch, labels=batch).loss.backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def gpt2_with_adamw(steps=3):
    """1.49 GB of real training state."""
    import torch
    from transformers import AutoModelForCausalLM, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(GPT2).train()
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # Off the mapped download, as trained weights would be.
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=1e-4)}
    for batch in tokens()[: steps * 128].view(steps, 1, 128) if steps else ():
        train_step(state, batch)
    return state


def small_tensors(count=20_000, size=64 << 10):
    import torch

    return {f"layers.{index}.weight": torch.randn(size // 4) for index in range(count)}


def flat_tensors(state):
    """The state's distinct tensors by name, which is the least work that a peer can be given."""
    tensors = {f"model.{name}": parameter.detach() for name, parameter in state["model"].named_parameters()}
    for index, slots in state["optimizer"].state_dict()["state"].items():
        tensors.update({f"optimizer.{index}.{name}": value for name, value in slots.items()})
    return tensors


def files(path):
    return [found for found in path.rglob("*") if found.is_file()] if path.is_dir() else [path]


def _each_descriptor(paths, call):
    for path in paths:
        fd = os.open(path, os.O_RDONLY)
        call(fd)
        os.close(fd)


def sync(path):
    _each_descriptor([*files(path), path, path.parent], os.fsync)


def evict(path):
    _each_descriptor(files(path), lambda fd: os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED))


def warm(path):
    buffer = bytearray(8 << 20)
    for found in files(path):
        with open(found, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    os.sync()


def seconds(work):
    gc.collect()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def seconds_and_cpu(work):
    """The second is the whole process's."""
    gc.collect()
    start, cpu = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - start, time.process_time() - cpu


def interleaved(cases, rounds):
    """Run each case once a round, in a shuffled order, after one round to warm up. Cases return dicts of seconds."""
    samples = {name: [] for name in cases}
    order = random.Random(0)
    for _ in range(rounds + 1):
        for name in order.sample(list(cases), len(cases)):
            samples[name].append(cases[name]())
    return {
        name: {key: statistics.median(row[key] for row in rows[1:]) for key in rows[0]}
        for name, rows in samples.items()
    }


def table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print()


def ratio_table(results, base):
    """Seconds, and each as a multiple of the `base` row's."""
    keys = list(results[base])
    cells = {
        name: [f"{row[key]:.3f} s ({row[key] / results[base][key]:.2f}x)" if key in row else "" for key in keys]
        for name, row in results.items()
    }
    table(["", *keys], [[name, *row] for name, row in cells.items()])


def on_threads(work, items, count):
    items = iter(list(items))
    threads = [threading.Thread(target=lambda: [work(item) for item in items]) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def peak_memory(work):
    """How many bytes the process's resident memory rose by at most, and the seconds taken."""

    def status(key):
        return 1024 * next(int(line.split()[1]) for line in Path("/proc/self/status").open() if line.startswith(key))

    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    taken = seconds(work)
    return status("VmHWM") - before, taken


def compare_readers(readers, path, rounds):
    def case(read):
        sync(path)
        evict(path)
        cold = seconds(lambda: read(path))
        warm(path)
        return {"load, cold": cold, "load, in page cache": seconds(lambda: read(path))}

    cases = {name: lambda read=read: case(read) for name, read in readers.items()}
    ratio_table(interleaved(cases, rounds), next(iter(readers)))
