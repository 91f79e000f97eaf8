"""ORC files, which workers read a stripe at a time."""

from dataclasses import dataclass

import pyarrow as pa
from pyarrow.orc import ORCFile

from micefleet.errors import InputError
from micefleet.schema import Spellings
from micefleet.tables.cache import CACHE
from micefleet.tables.files import File, with_folders, with_partition
from micefleet.tables.source import Piece, Source, check_names, common_layout
from micefleet.tasks import Mapper

_HIVE_TRANSACTION = ["operation", "originalTransaction", "bucket", "rowId", "currentTransaction", "row"]


@dataclass(frozen=True)
class OrcPiece:
    file: File
    stripe: int
    rows: int

    @property
    def file_name(self) -> str:
        return self.file.key

    def cut(self, start: int, stop: int) -> tuple[Piece, int, int]:
        return self, start, stop

    def read(self, start: int, stop: int, spellings: Spellings, again: bool) -> pa.Table:
        return CACHE.recall(self, self._decode, stop - start).slice(start, stop - start)

    def _decode(self) -> pa.Table:
        with self.file.read_as("ORC"):
            return with_partition(pa.table(ORCFile(self.file.open()).read_stripe(self.stripe)), self.file)


def open_orc(name: str, files: list[File], mapper: Mapper) -> Source:
    surveyed = [each for each in mapper(_survey, files) if each[0]]
    layout = with_folders(common_layout([schema for _, schema in surveyed]), files)
    return Source(name, [piece for pieces, _ in surveyed for piece in pieces], layout)


def _survey(file: File) -> tuple[list[OrcPiece], pa.Schema]:
    with file.read_as("ORC"):
        reader = ORCFile(file.open())
        check_names(reader.schema.names, str(file))
        if reader.schema.names == _HIVE_TRANSACTION:
            raise InputError(
                f"{file} is of a transactional Hive table, and may hold deleted rows; export it."
            )
        counts = [reader.read_stripe(number, [0]).num_rows for number in range(reader.nstripes)]
        return [OrcPiece(file, *stripe) for stripe in enumerate(counts)], reader.schema
