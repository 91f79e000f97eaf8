"""Folders on disk, in object storage or in memory, behind one small interface."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import obstore
from obstore import exceptions
from obstore.store import LocalStore, MemoryStore

from micefleet import buckets, disk
from micefleet.errors import InputError, StoreError

_SCHEMES = ("s3", "s3a", "gs", "az", "adl", "azure", "abfs", "abfss")
_SECRET_VARIABLE = re.compile(r"^(AWS|AZURE|GOOGLE)_.*(KEY|SECRET|TOKEN|SAS)")
_PAST_THE_END = re.compile(r"416 Range|invalid range|range was invalid|out of range", re.IGNORECASE)
_DENIED = re.compile(r"40[13] (Forbidden|Unauthorized)|Permission denied|Read-only file system")
_WRONG_REGION = re.compile(r"redirect without LOCATION|301 Moved|AuthorizationHeaderMalformed")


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
    def parse(cls, path: str | os.PathLike[str]) -> Location:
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
    def in_memory(cls) -> Location:
        return cls("memory://", _MemoryFolder())

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> Location:
        return replace(self, url=f"{self.url}/{name}")

    def get(self, key: str, start: int | None = None, stop: int | None = None) -> memoryview:
        """The object's bytes, or a range of them. Raises FileNotFoundError, or EOFError past its end."""

        def read(store: Any, path: str) -> Any:
            if self.is_local:
                return disk.read(Path(self.url, key), start, stop)
            if start is None:
                return obstore.get(store, path).bytes()
            return obstore.get_range(store, path, start=start, end=stop)

        return memoryview(self.request(key, read))

    def find(self, key: str) -> bytes | None:
        try:
            return bytes(self.get(key))
        except FileNotFoundError:
            return None

    def put(self, key: str, content: Any) -> None:
        """Write a buffer. Readers see all of it or none."""

        def write(store: Any, path: str) -> Any:
            if self.is_local:
                return disk.write(Path(self.url, key), content)
            # A store in memory would keep the caller's buffer, which the caller may use again.
            kept = bytes(content) if self.memory else content
            return obstore.put(store, path, kept, use_multipart=len(content) > 1 << 30)

        self.request(key, write, sends=memoryview(content).nbytes)

    def create(self, key: str, content: bytes) -> bool:
        """Write unless the object exists. Of several writers of different content, one gets True.

        On a disk without hard links, a reader may see the file empty for a moment.
        """

        def write(store: Any, path: str) -> bool:
            if self.is_local:
                return disk.create(Path(self.url, key), content)
            try:
                obstore.put(store, path, content, mode="create", use_multipart=False)
            except exceptions.AlreadyExistsError:
                # A request that is sent again after a lost reply meets its own object.
                if (found := self.find(key)) is None:
                    raise
                return found == content
            return True

        return self.request(key, write, sends=len(content))

    def entries(self, folder: str = "") -> list[Entry]:
        """Every object below a folder, sorted by key; none if the folder does not exist."""
        path = self._path(folder)
        found = self.request(folder, lambda store, _: obstore.list(store, path or None).collect(), False)
        skipped = len(path.removesuffix(folder)) if folder else len(path) + bool(path)
        listed = (Entry(o["path"][skipped:], o["size"], o["e_tag"] or str(o["last_modified"])) for o in found)
        return sorted(listed, key=lambda entry: entry.key)

    def delete(self, keys: Sequence[str]) -> None:
        """In no particular order."""

        def remove(batch: Sequence[str], store: Any, _: str) -> None:
            if self.is_local:
                return Path(self.url, batch[0]).unlink()
            return obstore.delete(store, [self._path(key) for key in batch])

        size = 1 if self.is_local else 1000
        for first in range(0, len(keys), size):
            with suppress(FileNotFoundError):
                self.request(keys[first], partial(remove, keys[first : first + size]), sends=0)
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

    def request[Reply](
        self, key: str, call: Callable[[Any, str], Reply], must_exist: bool = True, sends: int | None = None
    ) -> Reply:
        """`call` the client with the path within it, again while storage falters. A change `sends` bytes."""
        if sends is not None and self.memory and self.memory.is_copy:
            raise StoreError(
                "This is a copy of a store in memory, so it cannot be written; give a path as out."
            )
        attempts = buckets.Attempts(self._bucket, sends or 0)
        with self._explaining(key, must_exist):
            while True:
                if sends is not None and self.guard:
                    self.guard()
                try:
                    reply = call(self._client(attempts.client), self._path(key))
                except (exceptions.BaseError, OSError) as error:
                    if self.is_local or self.memory or not attempts.waited_out(str(error)):
                        raise
                else:
                    attempts.succeeded()
                    return reply

    @contextmanager
    def _reaching(self, key: str, must_exist: bool = True) -> Iterator[tuple[Any, str]]:
        """A client that repeats reads by itself, and the path within it."""
        with self._explaining(key, must_exist):
            yield (
                self._client(lambda: buckets.client(self._bucket, buckets.STALL_SECONDS, True)),
                self._path(key),
            )

    @contextmanager
    def _explaining(self, key: str, must_exist: bool) -> Iterator[None]:
        """Makes the library's errors short and free of secrets."""
        name = f"{self.url}/{key}".rstrip("/")
        denied = exceptions.PermissionDeniedError | exceptions.UnauthenticatedError
        try:
            yield
        except InputError:
            raise
        except (exceptions.BaseError, OSError, ValueError) as error:
            text = str(error)
            if "NoSuchBucket" in text:
                raise InputError(
                    f"The bucket of {name} does not exist; create it, or check the URL."
                ) from None
            if _WRONG_REGION.search(text):
                raise InputError(
                    f"The bucket of {name} is in another region; set AWS_REGION to the bucket's own."
                ) from None
            if must_exist and isinstance(error, FileNotFoundError | exceptions.NotFoundError):
                raise FileNotFoundError(name) from None
            if isinstance(error, denied) or _DENIED.search(text):
                remedy = "its permissions" if self.is_local else "the credentials in the environment"
                raise InputError(f"Access to {name} was denied; check {remedy}.") from None
            if _PAST_THE_END.search(text):
                raise EOFError(name) from None
            raise StoreError(f"Cannot use {name}: {without_secrets(text.splitlines()[0])}") from None

    @property
    def _bucket(self) -> str:
        return Path(self.url).anchor if self.is_local else "/".join(self.url.split("/")[:3])

    def _path(self, key: str) -> str:
        return f"{self.url.removeprefix(self._bucket)}/{key}".strip("/")

    def _client(self, remote: Callable[[], Any]) -> Any:
        if _first_user() != os.getpid() and not (self.is_local or self.memory):
            raise StoreError(
                f"Cannot reach {self} from a forked process, which lacks the threads that make requests; "
                "start processes with multiprocessing's 'spawn' method."
            )
        return _disk_lister(self._bucket) if self.is_local else self.memory or remote()


def without_secrets(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) >= 4 and _SECRET_VARIABLE.match(name):
            text = text.replace(value, "***")
    return re.sub(r"(https?://)(?:[^\s/]*@)?([^\s?]+)(?:\?\S+)?", r"\1\2", text)


@lru_cache
def _first_user() -> int:
    """The process that has obstore's threads."""
    return os.getpid()


@lru_cache
def _disk_lister(anchor: str) -> LocalStore:
    return LocalStore(anchor)
