"""A run in a process of its own, which saves when told to and can be killed at any change to the file system."""

import itertools
import logging
import multiprocessing
import os
import signal
import warnings

import numpy as np

import statekeep as sk


class Job:
    def __init__(self, folder, keep):
        context = multiprocessing.get_context("fork")
        self._pipe, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(other_end, folder, keep))
        self._process.start()
        other_end.close()
        self.resumed_step = self._pipe.recv()

    def save(self, number, loss, has_nan, dies_after=None):
        """False if the job died."""
        self._pipe.send((number, loss, has_nan, dies_after))
        try:
            return self._pipe.recv()
        except EOFError:
            return False

    def leave(self):
        self._pipe.send(None)
        self._process.join()
        assert self._process.exitcode == 0

    def kill(self):
        self._process.kill()
        self._process.join()


def _serve(pipe, folder, keep):
    warnings.simplefilter("ignore", sk.CheckpointWarning)
    logging.disable()
    state = {"w": np.zeros(2)}
    with sk.Run(folder, state, keep=sk.Keep(**keep, metric="loss")) as run:
        pipe.send(run.step)
        while order := pipe.recv():
            number, loss, has_nan, dies_after = order
            if dies_after is not None:
                _die_after(dies_after)
            state["w"][:] = number, np.nan if has_nan else 0
            run.save(number, {"loss": loss})
            run.wait()
            pipe.send(True)


def _die_after(calls):
    made = itertools.count()

    def counted(function):
        def call(*args, **options):
            if next(made) >= calls:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **options)

        return call

    for name in ("rename", "replace", "link", "unlink", "remove", "rmdir"):
        setattr(os, name, counted(getattr(os, name)))
