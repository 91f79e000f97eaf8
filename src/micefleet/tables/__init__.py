"""Users' tables in and out.

`open_source` finds a table's rows, `profile` its columns, and `read_stripe` turns rows into arrays.
`to_arrow`, `to_pandas` and `export` are the way back.
"""

from micefleet.tables.exports import export
from micefleet.tables.outputs import to_arrow, to_pandas
from micefleet.tables.profiles import conform, profile
from micefleet.tables.readers import check_input, open_source
from micefleet.tables.source import Part, Source
from micefleet.tables.stripes import read_stripe

__all__ = [
    "Part",
    "Source",
    "check_input",
    "conform",
    "export",
    "open_source",
    "profile",
    "read_stripe",
    "to_arrow",
    "to_pandas",
]
