"""Files on a disk as objects: readers see all of one or none.

obstore would do the same, but on threads that a forked process does not inherit, so there it waits for ever.
"""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO


def read(path: Path, start: int | None, stop: int | None) -> bytes:
    try:
        with path.open("rb") as file:
            if start is None:
                return file.read()
            if start >= (size := os.fstat(file.fileno()).st_size):
                raise EOFError(path)
            file.seek(start)
            return file.read(min(size, size if stop is None else stop) - start)
    except IsADirectoryError:
        raise FileNotFoundError(path) from None


def write(path: Path, content: Any) -> None:
    with _draft(path, content) as draft:
        draft.replace(path)


def create(path: Path, content: bytes) -> bool:
    """False if the file exists."""
    with _draft(path, content) as draft, suppress(FileExistsError):
        try:
            path.hardlink_to(draft)
        except OSError:
            # SMB and mounted buckets have no hard links. There a free name is taken, and then filled.
            path.touch(exist_ok=False)
            draft.replace(path)
        return True
    return False


@contextmanager
def _draft(path: Path, content: Any) -> Iterator[Path]:
    # obstore's listings leave out names of this form.
    draft = Path(f"{path}#{secrets.randbits(32)}")
    file = _new_file(draft)
    try:
        with file:
            file.write(content)
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def _new_file(path: Path) -> BinaryIO:
    # Another process may delete the folder again for being empty.
    for _ in range(4):
        with suppress(FileNotFoundError):
            return path.open("xb")
        with suppress(FileExistsError, FileNotFoundError):
            path.parent.mkdir(parents=True)
    return path.open("xb")
