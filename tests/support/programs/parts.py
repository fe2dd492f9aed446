"""What the generated programs import: loaders, records for a replay buffer, and a progress bar."""

import dataclasses
import random
import zlib
from typing import NamedTuple

import numpy as np


class Move(NamedTuple):
    action: int
    reward: float


@dataclasses.dataclass
class Transition:
    observation: np.ndarray
    reward: float


def number(item):
    """Any loader's item, as one float."""
    return float(item.sum() if hasattr(item, "sum") else item)


def fingerprint(state):
    """A metric that tells which weights it was measured on. It takes a live state or a loaded one."""
    if (model := state.get("model")) is None:
        return zlib.crc32(state["w"].tobytes())
    return zlib.crc32((model["3.weight"] if isinstance(model, dict) else model[3].weight.detach().numpy()).tobytes())


class Bar:
    """Holds on to what it wraps after a `break`, as tqdm does."""

    def __init__(self, iterable):
        self.iterable = iterable

    def __iter__(self):
        for item in self.iterable:  # noqa: UP028 (`yield from` would pass a `close` on, and tqdm does not.)
            yield item


def augmented(length):
    for index in range(length):
        yield index + random.random() + np.random.rand()


class _Loader:
    def __init__(self, length, offset=0):
        self.length, self.offset = length, offset


class Lazy(_Loader):
    """A sequence that makes each item when it is asked for."""

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index >= self.length:
            raise IndexError(index)
        return self.offset + index + random.random()


class Stateless(_Loader):
    """Shuffles and augments with the global generators, and keeps nothing."""

    def __iter__(self):
        for index in np.random.permutation(self.length):
            yield self.offset + int(index) + random.random()


class _Stream(_Loader):
    position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Restarting(_Stream):
    """Goes back to its start when a pass has ended."""

    def __iter__(self):
        while self.position < self.length:
            self.position += 1
            yield self.offset + self.position
        self.position = 0


class Continuing(_Stream):
    """Each pass is the next stretch of an endless stream."""

    def __iter__(self):
        while True:
            self.position += 1
            yield self.offset + self.position
            if self.position % self.length == 0:
                return


class Bookmarked(_Stream):
    """Each pass is from the start, but for the one that follows `load_state_dict`."""

    bookmark = 0

    def __iter__(self):
        self.position, self.bookmark = self.bookmark, 0
        while self.position < self.length:
            self.position += 1
            yield self.offset + self.position
        self.position = 0

    def load_state_dict(self, state):
        self.position = self.bookmark = state["position"]


class Lossy(Bookmarked):
    """Shuffles through a buffer that its state leaves out."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        shuffler, buffer = random.Random(self.epoch), []
        for item in super().__iter__():
            buffer.append(item)
            if len(buffer) == 3:
                yield buffer.pop(shuffler.randrange(3))
        yield from buffer
