"""Files on a disk as objects: readers see all of one or none.

obstore would do the same, but on threads that a forked process does not inherit, so there it waits for ever.
"""

import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any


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


def write(path: Path, content: Any, replace: bool) -> None:
    """Unless it may `replace` a file, raises FileExistsError."""
    # obstore's listings leave out names of this form.
    draft = Path(f"{path}#{secrets.randbits(32)}")
    try:
        file = draft.open("xb")
    except FileNotFoundError:
        with suppress(FileExistsError):
            draft.parent.mkdir(parents=True)
        file = draft.open("xb")
    try:
        with file:
            file.write(content)
        (os.replace if replace else os.link)(draft, path)
    finally:
        draft.unlink(missing_ok=True)
