"""Jobs with child processes, for tests/run/test_signals.py. Usage: JOB START_METHOD FOLDER."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import statekeep as sk

REPORT = "import signal as s; print(len(s.pthread_sigmask(s.SIG_BLOCK, [])), s.getsignal(s.SIGTERM).name)"


def _report_on_a_grandchild(pipe):
    blocked = len(signal.pthread_sigmask(signal.SIG_BLOCK, []))
    pipe.send((blocked, subprocess.check_output([sys.executable, "-c", REPORT], text=True).strip()))
    time.sleep(60)


def _started_child():
    here, there = multiprocessing.Pipe()
    child = multiprocessing.Process(target=_report_on_a_grandchild, args=(there,), daemon=True)
    child.start()
    return child, here.recv()


def children(folder):
    with sk.Run(folder) as run:
        for step in run.steps(2):
            child, report = _started_child()
            if step:
                os.kill(child.pid, signal.SIGTERM)
            else:
                child.terminate()
            child.join(30)
            print(report, child.exitcode)
        with multiprocessing.Pool(1) as pool:  # It is left by terminating its workers.
            print(pool.map(abs, [-1]))
        outliving, _ = _started_child()
    outliving.terminate()
    outliving.join(30)
    print(outliving.exitcode, subprocess.check_output([sys.executable, "-c", REPORT], text=True).strip())


def loaders(folder):
    import torch

    training, validation = (torch.utils.data.DataLoader(range(6), num_workers=1) for _ in range(2))
    with sk.Run(folder) as run:
        for _ in run.batches(training):
            for number in validation:
                if number == 1:
                    os.killpg(0, signal.SIGTERM)
                    time.sleep(0.6)


def pool(folder):
    with sk.Run(folder) as run, multiprocessing.Pool(1) as workers:
        for _ in run.steps(5):
            before = workers.apply(os.getpid)
            os.killpg(0, signal.SIGTERM)
            time.sleep(0.6)
            assert workers.apply_async(os.getpid).get(20) == before


def waits_for_its_child(folder):
    with sk.Run(folder) as run:
        child, _ = _started_child()
        try:
            for _ in run.steps(5):
                os.killpg(0, signal.SIGTERM)
        finally:
            child.join(30)
            assert child.exitcode == -signal.SIGTERM


if __name__ == "__main__":
    job, method, folder = sys.argv[1:]
    multiprocessing.set_start_method(method)
    globals()[job](folder)
