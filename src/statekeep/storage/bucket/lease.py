"""A lock for a bucket, which has none: an object that its holder keeps rewriting.

No clocks are compared. A newcomer watches the object, and takes it only if it stays the same for a whole term, or
if its holder was a process of this machine that has ended.
"""

import contextlib
import functools
import os
import time
import weakref

from statekeep.errors import CheckpointError, log
from statekeep.runtime import threads
from statekeep.storage import owner
from statekeep.storage.base import Lock, impatiently
from statekeep.storage.bucket.client import Changed
from statekeep.storage.bucket.objects import Object

TERM = 20.0
_RENEWALS_PER_TERM = 8
_LOOKS_PER_TERM = 40


def acquire(lease: Object) -> "Lease | None":
    """None if a live job is renewing it."""
    holder = f"{os.urandom(16).hex()}{owner.tag()}".encode()
    first_seen, watched, last_look = None, 0.0, time.monotonic()
    while True:
        data, mode = lease.get()
        if data is None or (data == first_seen and watched >= TERM) or owner.has_ended(data.decode("latin-1")):
            with contextlib.suppress(Changed, FileExistsError):
                lease.put(_contents(holder), mode)
                return Lease(lease, holder)
            return None
        if first_seen is None:
            first_seen = data
            log.warning("statekeep: waiting up to %.0f s for the lease %s", TERM, lease)
        elif data != first_seen:
            return None
        threads.sleep(TERM / _LOOKS_PER_TERM)
        # An outage does not count, since the holder could not renew in it either.
        watched += min(time.monotonic() - last_look, TERM / _RENEWALS_PER_TERM)
        last_look = time.monotonic()


def _contents(holder: bytes) -> bytes:
    return holder + b" " + os.urandom(8).hex().encode()


class Lease(Lock):
    def __init__(self, lease: Object, holder: bytes) -> None:
        self._lease, self._holder = lease, holder
        self.has_ended = False
        """Whether it has been released or lost."""
        threads.Detached(functools.partial(_keep_renewing, weakref.ref(self)), needs_thread=True)

    def check(self) -> None:
        """Renew it, however long ago that was last done. A whole term is then left for the change that follows."""
        self._lease.compare_and_swap(self._renewed)

    def try_to_renew(self) -> None:
        """One try. If another renewal comes between its two requests, that one has done the work."""
        with impatiently(0), contextlib.suppress(OSError, CheckpointError, Changed):
            old, mode = self._lease.get()
            if not self.has_ended:
                self._lease.put(self._renewed(old), mode)

    def _renewed(self, old: bytes | None) -> bytes:
        if old is None or not old.startswith(self._holder):
            self.has_ended = True
            folder = str(self._lease).rpartition("/")[0]
            raise CheckpointError(
                f"{folder} has been taken over by another job, or its lease was removed, so this job saves nothing "
                "more there. If no other job is using the folder, start this one again."
            )
        return _contents(self._holder)

    def release(self) -> None:
        self.has_ended = True
        with impatiently(), contextlib.suppress(OSError, CheckpointError):
            self.check()  # Another job's lease must stay.
            self._lease.remove()


def _keep_renewing(reference: "weakref.ref[Lease]") -> None:
    """A lease that the program has lost hold of is left to lapse."""
    while True:
        time.sleep(TERM / _RENEWALS_PER_TERM)
        if (lease := reference()) is None or lease.has_ended:
            return
        # A request can hang for longer than a term, so the next renewal does not wait for this one.
        threads.Detached(lease.try_to_renew)
        del lease
