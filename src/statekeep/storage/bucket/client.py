"""Requests to a bucket: their time limits, trying them again through an outage, and their errors."""

import datetime
import enum
import errno
import os
import random
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

from statekeep.errors import CheckpointError, log, require
from statekeep.runtime import progress, threads
from statekeep.storage.base import no_guard, patience
from statekeep.storage.bucket import credentials

T = TypeVar("T")

_jitter = random.SystemRandom()  # The program's own generator must not be touched.

_SECOND = datetime.timedelta(seconds=1)
_TRANSIENT = re.compile(r"status code: (5\d\d|408|429)|RequestTimeout|HTTP error: (?!builder)|timed out")
_CAUSE = re.compile("Connection refused|Connection reset|dns error|InvalidCertificate|TimedOut")
_METADATA_SERVICE = re.compile("/latest/api/token|/computeMetadata/|/metadata/identity/")
_QUIET_FOR = 5.0


class Kind(enum.Enum):
    """Requests differ in how long they may rightly take."""

    SMALL = enum.auto()
    DOWNLOAD = enum.auto()
    """It may take any time, as long as bytes keep coming."""
    UPLOAD = enum.auto()
    """There is no way to see its progress, so it gets over three times what it needs on a link of 10 Mbit/s."""
    MULTIPART = enum.auto()
    """Many uploads, which obstore must try again itself."""


_TIME_LIMITS = {
    Kind.SMALL: {"timeout": 30 * _SECOND},
    Kind.DOWNLOAD: {"timeout": 3600 * _SECOND, "read_timeout": 30 * _SECOND},
    Kind.UPLOAD: {"timeout": 180 * _SECOND},
    Kind.MULTIPART: {"timeout": 180 * _SECOND},
}


class Changed(Exception):
    """The object is not the version that a conditional request named."""


class _Unavailable(OSError):
    """The store did not answer, or said to try again."""


class Client:
    def __init__(self, bucket: str) -> None:
        self._bucket = bucket
        self._settings = credentials.settings_for(bucket)
        self._stores: dict[tuple[Kind, float], Any] = {}
        self._has_worked = False

    def _store(self, kind: Kind) -> Any:
        retry_for = patience.get() if kind is Kind.MULTIPART else 0
        if (kind, retry_for) not in self._stores:
            # Each wait is of 1 to 1.5 s, so there are enough tries for the whole of the patience.
            backoff = {"init_backoff": _SECOND, "max_backoff": 1.5 * _SECOND, "base": 2}
            longest = retry_for * _SECOND + _TIME_LIMITS[kind]["timeout"]
            options = {**_TIME_LIMITS[kind], **self._settings["client_options"]}
            self._stores[kind, retry_for] = require("obstore.store", extra="buckets", purpose=self._bucket).from_url(
                self._bucket,
                retry_config={"max_retries": int(retry_for), "retry_timeout": longest, "backoff": backoff},
                **{**self._settings, "client_options": options},
            )
        return self._stores[kind, retry_for]

    def start(
        self, where: str, call: Callable[[Any], T], kind: Kind, *, needs_thread: bool = False
    ) -> threads.Detached[T]:
        """Make one try. `call` is given obstore's store."""
        store = self._translated(where, lambda: self._store(kind))
        return threads.Detached(lambda: self._translated(where, lambda: call(store)), needs_thread=needs_thread)

    def request(
        self, where: str, call: Callable[[Any], T], kind: Kind = Kind.SMALL, guard: Callable[[], None] = no_guard
    ) -> T:
        """Try until it works or the patience is spent. `call` must be safe to repeat; `guard` comes before each try."""
        first_failure, pause, has_logged = None, 0.1, False
        while True:
            guard()
            try:
                result = self.start(where, call, kind).result()
            except _Unavailable as error:
                first_failure = first_failure or time.monotonic()
                waited = time.monotonic() - first_failure
                if not self._has_worked and waited > _QUIET_FOR and _METADATA_SERVICE.search(str(error)):
                    message = "No credentials were found in the environment, in a profile or on this machine"
                    raise PermissionError(errno.EACCES, message, where) from None
                if waited >= patience.get():
                    raise OSError(errno.EIO, error.strerror, where) from None
                if waited > _QUIET_FOR and not has_logged:
                    has_logged = True
                    log.warning("statekeep: %s does not answer; trying for %.0f s in all", where, patience.get())
                threads.sleep(_jitter.uniform(pause / 2, pause))
                pause = min(2 * pause, 3)
            else:
                self._has_worked = True
                progress.note_work()
                return result

    def _translated(self, where: str, call: Callable[[], T]) -> T:
        """Turn obstore's errors into the standard ones."""
        errors = require("obstore.exceptions", extra="buckets", purpose=where)
        try:
            return call()
        except (FileNotFoundError, errors.NotFoundError):
            failure: Exception = FileNotFoundError(errno.ENOENT, "No such key or bucket", where)
        except errors.AlreadyExistsError:
            failure = FileExistsError(errno.EEXIST, "Already exists, and overwriting is off", where)
        except errors.PreconditionError:
            failure = Changed()
        except (errors.PermissionDeniedError, errors.UnauthenticatedError) as error:
            failure = PermissionError(errno.EACCES, f"Check the credentials: {_scrubbed(str(error))}", where)
        except (errors.BaseError, OSError, ValueError) as error:
            failure = _failure(str(error), where)
        raise failure  # Out here, it has no link to the original, which may quote a signed request.


def _failure(text: str, where: str) -> OSError:
    """obstore has one class for all other errors, and gives a network error's cause only in its debugging text."""
    gist = _scrubbed(text)
    if cause := _CAUSE.search(text.partition("Debug source")[2]):
        gist += f" ({cause[0]})"
    if "BadScheme" in text:
        return OSError(
            errno.EIO, f"{gist}. For an http:// endpoint, set {credentials.prefix(where)}ALLOW_HTTP=true", where
        )
    may_pass = _TRANSIENT.search(text) and "InvalidCertificate" not in text
    return (_Unavailable if may_pass else OSError)(errno.EIO, gist, where)


def _scrubbed(text: str) -> str:
    """The gist of a store's error, without anything that could be a credential."""
    text = text.partition("Debug source")[0]
    text, _, body = text.partition("<?xml") if "<?xml" in text else text.partition("<Error")
    text += " ".join(re.findall(r"<Code>(\w+)</Code>", body))
    text = re.sub(r"(://)[^/\s@]*@|\?[^\s)]+", r"\1", text)
    for secret in credentials.secrets():
        text = text.replace(secret, "***")
    return " ".join(text.split())


_clients: dict[object, Client] = {}
_first_user: list[int] = []


def client_for(bucket: str) -> Client:
    """A client is kept for its connections, while the environment stays the same."""
    _first_user[:] = _first_user or [os.getpid()]
    if _first_user != [os.getpid()]:  # obstore's threads are gone in a forked child, and a call would hang.
        raise CheckpointError(
            f"{bucket} cannot be reached from a process forked after its parent used a bucket. "
            'Start the process with the "spawn" method.'
        )
    key = (bucket, credentials.environment())
    if key not in _clients:
        _clients[key] = Client(bucket)
    return _clients[key]
