"""Small NumPy training scripts for the drill. The first argument names one, and it runs in the current folder."""

import atexit
import itertools
import os
import pathlib
import signal
import subprocess
import sys
import time
from datetime import timedelta

import numpy as np

import statekeep as sk

DATA = list(np.arange(1.0, 6.0))
EPOCHS = 4

np.random.seed(0)
state = {"model": {"w": np.ones(3), "frozen": np.ones(2)}}


def train(batch, rate=0.1):
    state["model"]["w"] += rate * np.sin(state["model"]["w"] * batch + np.random.rand(3))


def leave_mark(name):
    pathlib.Path(name).touch()


# Sound scripts.


def sound(folder="real", **options):
    state.update(rate=0.1, noise=np.random.default_rng(1))
    atexit.register(leave_mark, "atexit")
    keep = sk.Keep(best=1, metric="loss")
    try:
        with sk.Run(folder, state, every=3, keep=keep, on_save=lambda _: leave_mark("on_save"), **options) as run:
            for _ in run.epochs(EPOCHS):
                for batch in run.batches(DATA):
                    train(batch + state["noise"].random(), state["rate"])
                    with open("trained", "a") as file:
                        print(run.step + 1, file=file)
                state["rate"] *= 0.5 if run.best else 0.9
                run.report(loss=state["model"]["w"].sum())
        leave_mark("after")
    finally:
        leave_mark("finally")


def in_a_bucket_with_no_signals():
    sound("s3://bucket/run", signals=(), resume=False)


def own_loop():
    state["batches"] = batches = sk.resumable(DATA)
    run = sk.Run("real", state, signals=[signal.SIGUSR1], every=timedelta(microseconds=1))
    os.chdir("..")
    with run:
        done = run.step
        for _ in range(batches.epoch, 100):
            for batch in batches:
                train(batch)
                if (done := done + 1) % 3 == 0:
                    run.save(done)


def looks_at_runs():
    sk.restore(state, sk.Run("pretrained").latest)
    if sk.Run("real").latest is None:
        train(7.0)
    with sk.Run("real", state) as run:
        for step in run.steps(8):
            train(step)
    with sk.Run("second", state) as run:
        leave_mark("after")


# Scripts that do not resume exactly.


def count_of_enumerate():
    with sk.Run("real", state) as run:
        for _ in run.epochs(EPOCHS):
            for index, batch in enumerate(run.batches(DATA)):
                train(batch, 0.1 if index % 2 else 0.2)


def scheduler_left_out():
    schedule = {"rate": 0.1}
    with sk.Run("real", state) as run:
        for _ in run.epochs(EPOCHS):
            for batch in run.batches(DATA):
                train(batch, schedule["rate"])
            schedule["rate"] /= 2


def generator_left_out():
    noise = np.random.default_rng(1)
    with sk.Run("real", state) as run:
        for _ in run.steps(20):
            train(noise.random())


def sum_used_in_the_last_tail():
    state["mean"] = 0.0
    with sk.Run("real", state) as run:
        for _ in run.epochs(1):
            total = 0.0
            for batch in run.batches(DATA):
                total += batch
            state["mean"] = total / len(DATA)


def prefetcher():
    def prefetch(batches):
        held = list(itertools.islice(batches, 1))
        for batch in batches:
            yield held.pop()
            held.append(batch)
        yield from held

    with sk.Run("real", state) as run:
        for _ in run.epochs(EPOCHS):
            for batch in prefetch(run.batches(DATA)):
                train(batch)


def shared_iterator():
    stream = itertools.count()
    with sk.Run("real", state) as run:
        for _ in run.epochs(EPOCHS):
            for batch in run.batches(itertools.islice(stream, 5)):
                train(batch)


def change_before_an_own_loop():
    with sk.Run("real", state) as run:
        state["model"]["w"] *= 0.5
        for step in range(run.step, 20):
            train(step)
            run.save(step + 1)


def dataset_with_hidden_state():
    class Shuffling:
        generator = np.random.default_rng(2)

        def __iter__(self):
            return iter(self.generator.permutation(DATA))

    with sk.Run("real", state) as run:
        for _ in run.epochs(EPOCHS):
            for batch in run.batches(Shuffling()):
                train(batch)


def hook_from_a_finished_epoch():
    hooks = []
    with sk.Run("real", state) as run:
        for epoch in run.epochs(EPOCHS):
            if epoch == 0:
                hooks.append(np.sqrt)
            for batch in run.batches(DATA):
                train(hooks[0](batch) if hooks else batch)


def own_epochs_that_skip():
    state["epoch"] = 0
    with sk.Run("real", state) as run:
        for _ in range(state["epoch"], EPOCHS):
            for batch in run.batches(DATA):
                train(batch)
            state["epoch"] += 1


def has_more_state_on_resuming():
    run = sk.Run("real", state)
    if run.checkpoints:
        state["extra"] = np.zeros(2)
    with run:
        for step in run.steps(20):
            train(step)


def folder_named_by_the_clock():
    with sk.Run(f"real-{time.time()}", state) as run:
        for step in run.steps(20):
            train(step)


def changes_float_type_on_resuming():
    run = sk.Run("real", state)
    state["half"] = np.zeros(2, np.float16 if run.checkpoints else np.float32)
    with run:
        for _ in run.steps(20):
            state["half"] += 0.1


# Nondeterministic scripts.


def unseeded():
    np.random.seed()
    sound()


def clock():
    with sk.Run("real", state) as run:
        for step in run.steps(20):
            train(time.time() if step == 6 else step)


# Scripts that cannot be drilled.


def raises():
    try:
        with sk.Run("real", state) as run:
            for _ in run.steps(20):
                print("noise\n" * 500_000 + "\x1b[2Jlast words")
                raise RuntimeError("out of memory")
    finally:
        leave_mark("finally")


def saves_seldom():
    with sk.Run("real", state) as run:
        for step in itertools.count(1000, 1000):
            run.save(step)


def dies_once_and_is_restarted():
    if child := os.fork():
        os.waitpid(child, 0)
    with sk.Run("real", state) as run:
        for step in run.steps(20):
            if step == 3 and not child:
                os._exit(1)


def takes_the_signal_itself():
    with sk.Run("real", state) as run:
        signal.signal(signal.SIGTERM, lambda *_: None)
        for step in run.steps(100):
            train(step)


def starts_a_daemon_and_hangs():
    daemon = subprocess.run(
        "sleep 600 >/dev/null & echo $!", shell=True, stdout=subprocess.PIPE, start_new_session=True, env={}
    )
    with sk.Run("real", state) as run:
        run.save(1)
        pathlib.Path("pids.tmp").write_text(f"{os.getpid()} {int(daemon.stdout)}")
        os.rename("pids.tmp", "pids")
        time.sleep(600)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
