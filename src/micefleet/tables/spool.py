"""Tables that only the client can read, kept on its disk so that it never holds them whole."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

import pyarrow as pa

from micefleet.errors import InputError
from micefleet.schema import Spellings
from micefleet.tables.source import HeldPiece, Piece


@dataclass(frozen=True)
class SpooledPiece:
    #: Deleted when its last piece is.
    folder: TemporaryDirectory[str]
    key: str
    rows: int
    schema: pa.Schema
    file_name: str

    def cut(self, start: int, stop: int) -> tuple[Piece, int, int]:
        return HeldPiece(self.read(start, stop, {}, False)), 0, stop - start

    def read(self, start: int, stop: int, spellings: Spellings, again: bool) -> pa.Table:
        file = pa.memory_map(str(Path(self.folder.name, self.key)))
        return pa.ipc.open_stream(file).read_all().slice(start, stop - start)


class Spool:
    def __init__(self) -> None:
        with _room():
            self.folder = TemporaryDirectory(prefix="micefleet-")

    def keep(self, table: pa.Table, file_name: str = "") -> SpooledPiece:
        key = uuid4().hex
        with (
            _room(),
            pa.OSFile(str(Path(self.folder.name, key)), "w") as file,
            pa.ipc.new_stream(file, table.schema) as writer,
        ):
            writer.write_table(table)
        return SpooledPiece(self.folder, key, table.num_rows, table.schema, file_name)

    def copy(self, stream: pa.NativeFile) -> str:
        """The path of a copy, which lasts until the next."""
        with _room(), (path := Path(self.folder.name, "copy")).open("wb") as file:
            shutil.copyfileobj(stream, file, 1 << 24)
        return str(path)


@contextmanager
def _room() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise InputError(
            f"The temporary disk has no room for a copy of the input ({os.strerror(error.errno)}); free "
            "some, set TMPDIR to a folder on a larger disk, or save the table as Parquet and pass its path."
        ) from None
