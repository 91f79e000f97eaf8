"""A table or query of PostgreSQL, by way of ADBC. The client reads it once, onto its disk."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from micefleet.errors import InputError, StoreError
from micefleet.settings.read_options import Reading
from micefleet.tables.lake.columns import Stored, conditions, fixed_by
from micefleet.tables.source import Source, check_names
from micefleet.tables.spool import Spool, SpooledPiece

#: The last two keep a table's rows in one order from run to run.
_SESSION = (
    "TRANSACTION READ ONLY",
    "TIME ZONE 'UTC'",
    "synchronize_seqscans = off",
    "max_parallel_workers_per_gather = 0",
)
_FORMS = {
    "numeric": "nullif({0}, 'NaN')::text",
    "money": "{0}::numeric::text",
    "interval": "extract(epoch FROM {0})::float8",
}
#: Beyond this, the digits come from a division rather than from the data.
_LARGEST_SCALE = 15


def is_database(text: str) -> bool:
    """Also refuses a password, before any message can repeat it."""
    database = text.startswith(("postgresql://", "postgres://"))
    if re.search(r"password\s*=", unquote(text), re.IGNORECASE) or (
        database and re.search(r"//.*:.*@", text)
    ):
        raise InputError(
            "The input's address holds a password; take it out, and set PGPASSWORD or PGPASSFILE."
        )
    return database


def check_database(url: str, reading: Reading) -> None:
    """Connects and has the query planned, but fetches no row."""
    with _cursor(url) as cursor:
        cursor.adbc_execute_schema(_statement(cursor, reading)[0])


def open_database(url: str, reading: Reading) -> Source:
    spool = Spool()
    with _cursor(url) as cursor:
        statement, given = _statement(cursor, reading)
        cursor.execute(statement)
        batches = cursor.fetch_record_batch()
        pieces = [spool.keep(pa.table(batch)) for batch in batches]
    kinds = [
        _number_type(field, pieces) if _marked(field, "type") in ("numeric", "money") else fetched.type
        for field, fetched in zip(given, batches.schema, strict=True)
    ]
    return Source(url, [*pieces], pa.schema(zip(batches.schema.names, kinds, strict=True)))


@contextmanager
def _cursor(url: str) -> Iterator[Any]:
    try:
        from adbc_driver_postgresql import dbapi
    except ImportError:
        raise InputError(
            "Reading PostgreSQL needs an extra; run: pip install 'micefleet[postgres]'"
        ) from None
    try:
        with dbapi.connect(url) as connection, connection.cursor() as cursor:
            for setting in _SESSION:
                cursor.execute(f"SET {setting}")
            yield cursor
    except (dbapi.Error, OSError, pa.ArrowException) as error:
        cause = str(error).partition("\n")[0][:300].rstrip(".")
        if password := os.environ.get("PGPASSWORD"):
            cause = cause.replace(password, "***")
        # A server that is out of reach may come back, and a night tries again.
        if isinstance(error, dbapi.OperationalError | OSError) and "password" not in cause:
            raise StoreError(f"Cannot read {url}: {cause}.") from None
        raise InputError(
            f"Cannot read {url} ({cause}); check read.table or read.query, and PGPASSWORD."
        ) from None


def _statement(cursor: Any, reading: Reading) -> tuple[str, list[pa.Field]]:
    """The query, and its columns as the database has them."""
    if reading.query:
        # On its own lines, since it may end in a comment.
        rows = f"(\n{reading.query.strip().rstrip(';')}\n) AS given"
    else:
        rows = ".".join(map(_name, str(reading.table).split(".")))
    schema = cursor.adbc_execute_schema(f"SELECT * FROM {rows}")
    check_names(schema.names, "The query")
    # The server reads other values in the column's own type.
    columns = [
        Stored(f.name, f.type if pa.types.is_timestamp(f.type) else pa.string(), (None, ())) for f in schema
    ]
    wanted = conditions(columns, list(reading.where.items()))
    terms = [
        f"{_name(c.column.name)} {sign} {_literal(value)}" for c in wanted for sign, value in c.comparisons
    ]
    fields = [field for field in schema if field.name not in fixed_by(wanted)]
    return (
        f"SELECT {', '.join(map(_selected, fields))} FROM {rows} WHERE {' AND '.join(terms) or 'true'}",
        fields,
    )


def _selected(field: pa.Field) -> str:
    """The driver would give a type that Arrow lacks as its bytes, and money as cents."""
    form = "{0}::text" if isinstance(field.type, pa.BaseExtensionType) else "{0}"
    return (_FORMS.get(_marked(field, "type"), form) + " AS {0}").format(_name(field.name))


def _name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _literal(value: Any) -> str:
    return "E'" + str(value).replace("\\", "\\\\").replace("'", "''") + "'"


def _marked(field: pa.Field, mark: str) -> str:
    return (field.metadata or {}).get(f"POSTGRESQL:{mark}".encode(), b"").decode()


def _number_type(field: pa.Field, pieces: list[SpooledPiece]) -> pa.DataType:
    """The declared decimal, or else one that holds every value, or else a float."""
    import pyarrow.compute as pc

    precision, scale = divmod(int(_marked(field, "typmod") or 0) - 4, 1 << 16)
    if scale <= precision <= 38:
        return pa.decimal128(precision, scale)
    scale = 0
    for piece in pieces:
        cells = piece.read(0, piece.rows, {}, True)[field.name]
        if pc.any(pc.match_substring_regex(cells, r"Inf|\d{23}")).as_py():
            return pa.float64()
        places = pc.binary_length(pc.replace_substring_regex(cells, r"^[^.]*\.?", ""))
        scale = max(scale, pc.max(places).as_py() or 0)
    return pa.decimal128(38, scale) if scale <= _LARGEST_SCALE else pa.float64()
