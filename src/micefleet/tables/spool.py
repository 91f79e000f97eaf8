"""Tables that only the client can read, kept on its disk so that it never holds them whole."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

import pyarrow as pa

from micefleet.tables.source import HeldPiece, Piece, Spellings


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
        self.folder = TemporaryDirectory(prefix="micefleet-")

    def keep(self, table: pa.Table, file_name: str = "") -> SpooledPiece:
        key = uuid4().hex
        with pa.ipc.new_stream(str(Path(self.folder.name, key)), table.schema) as writer:
            writer.write_table(table)
        return SpooledPiece(self.folder, key, table.num_rows, table.schema, file_name)
