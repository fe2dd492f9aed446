"""Processes that start with PyTorch already imported, which saves seconds on each."""

import multiprocessing
import os
import signal
import subprocess
import tempfile
from pathlib import Path

from support.servers import torchrun_options

_PRELOADED = ["support.training", "support.torch_jobs", "torch._dynamo", "torch.distributed.run", __name__]
_CAUGHT_BY_TORCHRUN = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT


def start(function, *args):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    process = context.Process(target=function, args=args)
    process.start()
    return process


def torchrun(ranks, script, *args):
    """The real launcher, which forks its ranks. They share a hash seed, and run nothing at exit."""
    arguments = [*torchrun_options(ranks), "--start-method=fork", "--run-path", *map(str, (script, *args))]
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        launcher = start(_launch, arguments, outputs)
        try:
            launcher.join()
        finally:
            launcher.terminate()
        return subprocess.CompletedProcess(arguments, launcher.exitcode, *(path.read_text() for path in outputs))


def _launch(arguments, outputs):
    from torch.distributed import run

    for descriptor, path in enumerate(outputs, 1):
        with open(path, "a") as file:
            os.dup2(file.fileno(), descriptor)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    handlers = {number: signal.getsignal(number) for number in _CAUGHT_BY_TORCHRUN}
    os.register_at_fork(after_in_child=lambda: [signal.signal(*pair) for pair in handlers.items()])
    run.main(arguments)
