"""A model on the Hugging Face Hub as a path that can only be read. A file is downloaded when it is first opened."""

import contextlib
import errno
import functools
import os
import pathlib
import re
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, NoReturn

from statekeep.errors import printable, require
from statekeep.storage.base import Lock, Path, Place, no_guard
from statekeep.storage.files import Reader, Writer
from statekeep.storage.local.reader import LocalReader

SCHEME = "hf://"

_TIMEOUT = 60
_URL = re.compile(r"(?P<model>[\w.-]+/[\w.-]+)(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<key>.*))?")


class _Commit(NamedTuple):
    hash: str
    files: list[str]
    is_from_cache: bool
    """Whether the Hub was out of reach. Then only the files that have been downloaded are known."""


class _Repository:
    """One commit of a model, so that a push in the middle of a read cannot mix two versions."""

    def __init__(self, model: str, revision: str | None) -> None:
        self.url = f"{SCHEME}{model}@{revision}" if revision else f"{SCHEME}{model}"
        self._model, self._revision = model, revision and urllib.parse.unquote(revision)
        self._is_recorded = False

    @property
    def _client(self) -> Any:
        return require("huggingface_hub", extra="hub", purpose=f"Reading {self.url}")

    @functools.cached_property
    def commit(self) -> _Commit:
        try:
            with self._requesting(self.url):
                info = self._client.model_info(self._model, revision=self._revision, timeout=_TIMEOUT)
        except ConnectionError:
            if (cached := self._cached_commit()) is None:
                raise
            return cached
        return _Commit(info.sha, [file.rfilename for file in info.siblings or ()], is_from_cache=False)

    def _cached_commit(self) -> _Commit | None:
        with contextlib.suppress(OSError):
            options: dict[str, Any] = {"revision": self._revision, "allow_patterns": [], "local_files_only": True}
            folder = pathlib.Path(self._client.snapshot_download(self._model, **options))
            files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
            return _Commit(folder.name, files, is_from_cache=True) if files else None
        return None

    def download(self, key: str) -> str:
        commit, url = self.commit, f"{self.url}/{key}"
        if key not in commit.files and not commit.is_from_cache:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
        with self._requesting(url):
            if not self._is_recorded and not commit.is_from_cache:
                # Only a download by the branch's name tells the cache which commit to serve offline.
                self._client.hf_hub_download(self._model, key, revision=self._revision)
                self._is_recorded = True
            return str(self._client.hf_hub_download(self._model, key, revision=commit.hash))

    @contextlib.contextmanager
    def _requesting(self, url: str) -> Iterator[None]:
        """Raise the client's errors, and those of its HTTP library, as a file system would."""
        errors = require("huggingface_hub.errors", extra="hub", purpose=f"Reading {url}")
        try:
            yield
        except errors.GatedRepoError as error:
            message = "This model is gated. Ask for access on its page, and log in with `hf auth login` or HF_TOKEN"
            raise PermissionError(errno.EACCES, message, url) from error
        except errors.RepositoryNotFoundError as error:
            message = "The Hub has no such model. If it is private, log in with `hf auth login` or HF_TOKEN"
            raise FileNotFoundError(errno.ENOENT, message, url) from error
        except errors.RevisionNotFoundError as error:
            raise FileNotFoundError(errno.ENOENT, "The model has no such branch, tag or commit", url) from error
        except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
            raise _out_of_reach(url, error.__cause__ or error) from error
        except Exception as error:
            if not isinstance(error, errors.HfHubHTTPError) and not type(error).__module__.startswith("httpx"):
                raise
            if getattr(getattr(error, "response", None), "status_code", None) == 404:
                raise FileNotFoundError(errno.ENOENT, "The Hub has no such model, revision or file", url) from error
            raise _out_of_reach(url, error) from error


def _out_of_reach(url: str, cause: BaseException) -> ConnectionError:
    reason = printable(str(cause).strip().partition("\n")[0])
    return ConnectionError(f"{url} is not in the cache, and the Hub did not give it: {reason}")


class HubPath(Path):
    has_cheap_listing = keeps_open_files = True

    def __init__(self, repository: _Repository, key: str) -> None:
        self._repository, self._key = repository, key.strip("/")
        self.name = self._key.rpartition("/")[2]

    @classmethod
    def parse(cls, url: str) -> "HubPath":
        if (parts := _URL.fullmatch(url[len(SCHEME) :])) is None or parts["model"].startswith(("datasets/", "spaces/")):
            raise ValueError(
                f"{printable(url)} names no model on the Hub. Write hf://org/model or hf://org/model@revision, "
                "and after that, if you like, a folder or a file in it."
            )
        return cls(_Repository(parts["model"], parts["revision"]), parts["key"] or "")

    def __str__(self) -> str:
        return f"{self._repository.url}/{self._key}".rstrip("/")

    def device(self) -> str:
        return SCHEME

    @property
    def parent(self) -> "HubPath":
        return HubPath(self._repository, self._key.rpartition("/")[0])

    def _child(self, name: str) -> "HubPath":
        return HubPath(self._repository, f"{self._key}/{name}")

    def kind(self) -> Literal["file", "folder"] | None:
        return "file" if self._key in self._repository.commit.files else "folder" if self.names() else None

    def names(self) -> list[str]:
        prefix = f"{self._key}/".lstrip("/")
        inside = (file.removeprefix(prefix) for file in self._repository.commit.files if file.startswith(prefix))
        return sorted({file.partition("/")[0] for file in inside})

    def open(self) -> Reader:
        if self.kind() == "folder":
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(self))
        return LocalReader(self._repository.download(self._key), str(self))

    def modified(self) -> float:
        return os.stat(self._repository.download(self._key)).st_mtime

    def is_abandoned(self) -> bool:
        return False

    def check_writable(self) -> NoReturn:
        raise ValueError(f"{self} can only be read. Write to a folder, and upload that with `hf upload`.")

    def create(
        self, *, overwrite: bool = True, read_only: bool = False, atomic: bool = True, replaces: Place | None = None
    ) -> Writer:
        self.check_writable()

    def remove(self) -> None:
        self.check_writable()

    def compare_and_swap(
        self, update: Callable[[bytes | None], bytes], *, read_only: bool = False, guard: Callable[[], None] = no_guard
    ) -> None:
        self.check_writable()

    def link_to(self, source: Path) -> bool:
        self.check_writable()

    def create_marker(self) -> Callable[[], None]:
        self.check_writable()

    def lock(self) -> Lock | None:
        self.check_writable()
