"""Folders on disk, in object storage or in memory, behind one small interface."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import obstore
from obstore import exceptions
from obstore.store import LocalStore, MemoryStore, from_url

from micefleet import disk
from micefleet.errors import InputError, StoreError

_SCHEMES = ("s3", "s3a", "gs", "az", "adl", "azure", "abfs", "abfss")
_SECRET_VARIABLE = re.compile(r"^(AWS|AZURE|GOOGLE)_.*(KEY|SECRET|TOKEN|SAS)")
_PAST_THE_END = re.compile(r"416 Range|invalid range|range was invalid|out of range", re.IGNORECASE)
_DENIED = re.compile(r"40[13] (Forbidden|Unauthorized)|Permission denied|Read-only file system")
_CLOUD_PREFIXES = ("AWS_", "AZURE_", "GOOGLE_")


@dataclass(frozen=True)
class Entry:
    key: str
    size: int
    #: Changes whenever the content does.
    version: str


class _MemoryFolder(MemoryStore):
    """It pickles with its content. The copy is for reading, since the original would not see a change."""

    is_copy = False

    def __reduce__(self) -> tuple[Any, ...]:
        paths = [entry["path"] for entry in obstore.list(self).collect()]
        return _copied_folder, ({path: bytes(obstore.get(self, path).bytes()) for path in paths},)


def _copied_folder(objects: dict[str, bytes]) -> _MemoryFolder:
    folder = _MemoryFolder()
    folder.is_copy = True
    for path, content in objects.items():
        obstore.put(folder, path, content, use_multipart=False)
    return folder


@dataclass(frozen=True)
class Location:
    """A folder. It holds no credentials: each process reads its own from the environment."""

    url: str
    memory: _MemoryFolder | None = field(default=None, compare=False, repr=False)
    #: Called before each change, and raises to forbid it.
    guard: Callable[[], None] | None = field(default=None, compare=False, repr=False)

    @classmethod
    def parse(cls, path: str | os.PathLike[str]) -> "Location":
        text = os.fspath(path)
        if text.startswith("file://"):
            text = unquote(urlsplit(text).path)
        if "://" not in text:
            return cls(str(Path(text).expanduser().resolve()))
        scheme, rest = text.split("://", 1)
        if scheme not in _SCHEMES:
            raise InputError(f"Cannot reach {scheme}:// locations; use a path, s3://, gs:// or az://.")
        if re.match(r"[^/]*:.*@", rest) or re.search(r"\?.*=", rest):
            raise InputError(f"The {scheme}:// URL seems to hold credentials; give them in the environment.")
        return cls(text.rstrip("/"))

    @classmethod
    def in_memory(cls) -> "Location":
        return cls("memory://", _MemoryFolder())

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Location":
        return replace(self, url=f"{self.url}/{name}")

    def get(self, key: str, start: int | None = None, stop: int | None = None) -> memoryview:
        """The object's bytes, or a range of them. Raises FileNotFoundError, or EOFError past its end."""
        with self._reaching(key) as (store, path):
            if self.is_local:
                return memoryview(disk.read(Path(self.url, key), start, stop))
            if start is None:
                return memoryview(obstore.get(store, path).bytes())
            return memoryview(obstore.get_range(store, path, start=start, end=stop))

    def find(self, key: str) -> bytes | None:
        try:
            return bytes(self.get(key))
        except FileNotFoundError:
            return None

    def put(self, key: str, content: Any) -> None:
        """Write a buffer. Readers see all of it or none."""
        with self._changing(key) as (store, path):
            if self.is_local:
                return disk.write(Path(self.url, key), content, replace=True)
            # A store in memory would keep the caller's buffer, which the caller may use again.
            content = bytes(content) if self.memory else content
            obstore.put(store, path, content, use_multipart=len(content) > 1 << 30)

    def create(self, key: str, content: bytes, tries: int = 5) -> bool:
        """Write unless the object exists. Of several writers of different content, one gets True."""
        try:
            with self._changing(key) as (store, path):
                if self.is_local:
                    disk.write(Path(self.url, key), content, replace=False)
                else:
                    obstore.put(store, path, content, mode="create", use_multipart=False)
        except FileExistsError:
            # A request that is sent again after a lost reply meets its own object.
            return self.find(key) == content
        except StoreError:
            # The library repeats no conditional write, even on a connection that the server had closed.
            if tries == 1:
                raise
            return self.create(key, content, tries - 1)
        return True

    def entries(self, folder: str = "") -> list[Entry]:
        """Every object below a folder, sorted by key; none if the folder does not exist."""
        with self._reaching(folder, must_exist=False) as (store, path):
            found = obstore.list(store, path or None).collect()
        skipped = len(path.removesuffix(folder)) if folder else len(path) + bool(path)
        listed = (Entry(o["path"][skipped:], o["size"], o["e_tag"] or str(o["last_modified"])) for o in found)
        return sorted(listed, key=lambda entry: entry.key)

    def delete(self, keys: Sequence[str]) -> None:
        """In no particular order."""
        size = 1 if self.is_local else 1000
        for first in range(0, len(keys), size):
            batch = keys[first : first + size]
            with suppress(FileNotFoundError), self._changing(batch[0], must_exist=True) as (store, _):
                if self.is_local:
                    Path(self.url, batch[0]).unlink()
                else:
                    obstore.delete(store, [self._resolve(key)[1] for key in batch])
        if self.is_local:
            folders = {parent for key in keys for parent in Path(key).parents[:-1]}
            for folder in sorted(folders, reverse=True):
                with suppress(OSError):
                    (self.url / folder).rmdir()

    def drop_partial_writes(self, folders: Sequence[str]) -> None:
        """Delete what killed writers left on a disk, where a file is written as NAME#1 and then renamed."""
        for folder in folders if self.is_local else ():
            for parent, _, names in os.walk(f"{self.url}/{folder}"):
                for name in names:
                    if re.search(r"#\d+$", name):
                        Path(parent, name).unlink(missing_ok=True)

    def _changing(self, key: str, must_exist: bool = False) -> AbstractContextManager[tuple[Any, str]]:
        if self.memory and self.memory.is_copy:
            raise StoreError(
                "This is a copy of a store in memory, so it cannot be written; give a path as out."
            )
        if self.guard:
            self.guard()
        return self._reaching(key, must_exist)

    @contextmanager
    def _reaching(self, key: str, must_exist: bool = True) -> Iterator[tuple[Any, str]]:
        """The client and the path within it, with the library's errors made short and free of secrets."""
        name = f"{self.url}/{key}".rstrip("/")
        denied = exceptions.PermissionDeniedError | exceptions.UnauthenticatedError
        try:
            yield self._resolve(key)
        except (exceptions.AlreadyExistsError, FileExistsError):
            raise FileExistsError(name) from None
        except (exceptions.BaseError, OSError, ValueError) as error:
            text = str(error)
            if "NoSuchBucket" in text:
                raise InputError(
                    f"The bucket of {name} does not exist; create it, or check the URL."
                ) from None
            if must_exist and isinstance(error, FileNotFoundError | exceptions.NotFoundError):
                raise FileNotFoundError(name) from None
            if isinstance(error, denied) or _DENIED.search(text):
                remedy = "its permissions" if self.is_local else "the credentials in the environment"
                raise InputError(f"Access to {name} was denied; check {remedy}.") from None
            if _PAST_THE_END.search(text):
                raise EOFError(name) from None
            raise StoreError(f"Cannot use {name}: {without_secrets(text.splitlines()[0])}") from None

    def _resolve(self, key: str) -> tuple[Any, str]:
        if _first_user() != os.getpid() and not (self.is_local or self.memory):
            raise StoreError(
                f"Cannot reach {self} from a forked process, which lacks the threads that make requests; "
                "start processes with multiprocessing's 'spawn' method."
            )
        if self.is_local:
            anchor = Path(self.url).anchor
            store: Any = _disk_lister(anchor)
            prefix = self.url.removeprefix(anchor)
        else:
            scheme, rest = self.url.split("://", 1)
            bucket, _, prefix = rest.partition("/")
            store = self.memory or _bucket(f"{scheme}://{bucket}", _cloud_environment())
        return store, f"{prefix}/{key}".strip("/")


def without_secrets(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) >= 4 and _SECRET_VARIABLE.match(name):
            text = text.replace(value, "***")
    return re.sub(r"(https?://)(?:[^\s/]*@)?([^\s?]+)(?:\?\S+)?", r"\1\2", text)


def _cloud_environment() -> tuple[tuple[str, str], ...]:
    return tuple((name, os.environ[name]) for name in os.environ if name.startswith(_CLOUD_PREFIXES))


@lru_cache
def _first_user() -> int:
    """The process that has obstore's threads."""
    return os.getpid()


@lru_cache
def _disk_lister(anchor: str) -> LocalStore:
    return LocalStore(anchor)


@lru_cache(maxsize=16)
def _bucket(url: str, environment: tuple[tuple[str, str], ...]) -> Any:
    # Someone who sets an http:// endpoint means it.
    plain = any("ENDPOINT" in name and value.startswith("http://") for name, value in environment)
    return from_url(
        url,
        client_options={"allow_http": plain, "timeout": timedelta(minutes=5)},
        retry_config={"max_retries": 10, "retry_timeout": timedelta(minutes=2)},
    )
