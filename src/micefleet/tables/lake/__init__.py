"""Delta Lake and Iceberg tables.

Each format's library reads and commits the metadata, on the client. Workers read and write the Parquet.
"""

from importlib import import_module
from types import ModuleType

from micefleet.errors import InputError


def adapter(format: str) -> ModuleType:
    """The module for "delta" or "iceberg". Each has `Snapshot` to read a table, and `Target` to write one."""
    if format == "hudi":
        raise InputError(
            "micefleet does not read Hudi tables, whose files include deleted rows; export it as Parquet."
        )
    try:
        return import_module(f"{__name__}.{format}")
    except ModuleNotFoundError:
        raise InputError(
            f"{format.title()} tables need an extra; run: pip install 'micefleet[{format}]'"
        ) from None
