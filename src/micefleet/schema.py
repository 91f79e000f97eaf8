"""What a table holds, and the two forms that its cells take.

*Stored* values have `Column.dtype`: numbers and times as they came, categories as level codes.
*Working* values are float64, NaN in gaps: level codes, numbers less `origin`, and times in seconds.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from typing import Any, Literal, TypedDict

import numpy as np
lazy import pyarrow as pa

from micefleet.errors import InputError, suggestion
from micefleet.notes import Note

Kind = Literal["continuous", "count", "binary", "ordinal", "nominal", "datetime", "id"]
Label = bool | int | float | str
CATEGORICAL_KINDS = ("binary", "ordinal", "nominal")
#: For each column whose cells are read from text or have gap codes, how to read them. Plain JSON.
Spellings = Mapping[str, dict[str, Any]]


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    #: NumPy dtype of stored values. Of an `id` column: a NumPy dtype or "str" if Zarr can hold it, else "".
    dtype: str
    missing: int = 0
    #: Labels in code order, declared but unobserved ones included.
    levels: tuple[Label, ...] = ()
    #: Legal values are multiples of this, in stored units (1 for integers, a day for dates); 0 for any.
    step: float = 0
    #: Subtracted from integers that float64 cannot hold exactly.
    origin: int = 0
    #: What reading found or did. Of an `id` column, the first says why it is carried through.
    notes: tuple[Note, ...] = ()

    @property
    def reason(self) -> str:
        """Why the column is carried through, in words."""
        return "" if self.modelled or not self.notes else self.notes[0].text

    @property
    def categorical(self) -> bool:
        return self.kind in CATEGORICAL_KINDS

    @property
    def modelled(self) -> bool:
        return self.kind != "id"

    @cached_property
    def unit(self) -> float:
        """Working units in one stored unit."""
        dtype = np.dtype(self.dtype)
        if dtype.kind not in "mM":
            return 1.0
        return float(np.timedelta64(1, np.datetime_data(dtype)[0]) / np.timedelta64(1, "s"))  # type: ignore[call-overload]

    def to_working(self, stored: np.ndarray, gaps: np.ndarray | None = None) -> np.ndarray:
        """May be `stored` itself."""
        if stored.dtype.kind in "mM":
            values = stored.view(np.int64) * self.unit
        else:
            shifted = stored - stored.dtype.type(self.origin) if self.origin else stored
            values = shifted.astype(np.float64, copy=False)
        if gaps is not None and stored.dtype.kind != "f":
            values[gaps] = np.nan
        return values

    def to_stored(self, working: np.ndarray) -> np.ndarray:
        """Stored form of legal working values. NaN becomes the dtype's gap value."""
        dtype = np.dtype(self.dtype)
        if dtype.kind == "f":
            return working.astype(dtype, copy=False)
        gaps = np.isnan(working)
        step = int(self.step) or 1
        steps = np.rint(np.where(gaps, 0, working) / (self.unit * step))
        if dtype.kind in "mM":
            stored = (steps.astype(np.int64) * step).view(dtype)
        else:
            stored = steps.astype(dtype) * dtype.type(step) + dtype.type(self.origin)
        stored[gaps] = self.gap_value
        return stored

    @property
    def gap_value(self) -> Any:
        """What a stored array holds in a gap. For integers only the mask tells it from a real 0."""
        return (
            -1
            if self.categorical
            else {"f": np.nan, "m": "NaT", "M": "NaT"}.get(np.dtype(self.dtype).kind, 0)
        )


class Original(TypedDict, total=False):
    """What `tables` needs to read the input again, and to give back its dtypes, labels and index."""

    #: Arrow schemas in base64, index levels included: of the rows as read, and of completed tables.
    layout: str
    types: str
    spellings: Spellings
    #: Columns that can have gaps in a completed table.
    gappy: list[str]
    #: The start, step and name of an index that is a range.
    range: list[Any]
    #: Of a pandas or Dask DataFrame: each column's dtype under "forms", and its "columns" and "index".
    frame: dict[str, Any]
    #: Of Parquet or Arrow that pandas wrote: its note of dtypes and index.
    pandas_metadata: dict[str, Any]
    #: Of a Delta or Iceberg table: the version that was read.
    snapshot: dict[str, Any]


@dataclass(frozen=True)
class Schema:
    columns: tuple[Column, ...]
    rows: int
    original: Original = field(default_factory=lambda: Original())
    #: What reading found or did to the table as a whole.
    notes: tuple[Note, ...] = ()

    @cached_property
    def positions(self) -> dict[str, int]:
        return {column.name: position for position, column in enumerate(self.columns)}

    @cached_property
    def modelled(self) -> tuple[Column, ...]:
        return tuple(column for column in self.columns if column.modelled)

    def __contains__(self, name: str) -> bool:
        return name in self.positions

    def __getitem__(self, name: str) -> Column:
        if name not in self.positions:
            raise InputError(f"The table has no column {name!r}; {suggestion(name, self.positions)}")
        return self.columns[self.positions[name]]

    def to_json(self) -> dict[str, Any]:
        names = [each.name for each in fields(Column)]
        columns = [
            {name: getattr(column, name) for name in names} | {"notes": list(map(asdict, column.notes))}
            for column in self.columns
        ]
        notes = list(map(asdict, self.notes))
        return {"columns": columns, "rows": self.rows, "original": self.original, "notes": notes}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Schema:
        def notes(owner: dict[str, Any]) -> tuple[Note, ...]:
            return tuple(Note(**each) for each in owner["notes"])

        columns = tuple(
            Column(**{**column, "levels": tuple(column["levels"]), "notes": notes(column)})
            for column in saved["columns"]
        )
        return cls(columns, saved["rows"], saved["original"], notes(saved))


@dataclass
class Stripe:
    """Consecutive rows of a table."""

    start: int
    stop: int
    #: Stored values of each modelled column, `Column.gap_value` in gaps. May be read-only.
    values: dict[str, np.ndarray]
    #: Where the gaps are, for the modelled columns that have any in these rows.
    gaps: dict[str, np.ndarray]
    #: The `id` columns under their names, the index, and whatever else must come back exactly.
    carried: pa.Table | None = None


@dataclass(frozen=True)
class Margin:
    """The observed values of one column, in working units and bounded space."""

    observed: int
    missing: int
    mean: float
    sd: float
    #: Numbers: quantiles at evenly spaced shares from 0 to 1, so the first and last are the extremes.
    quantiles: np.ndarray
    #: Sorted values that were observed: all of them if few, else both tails and a spread of the rest.
    support: np.ndarray
    #: Categories: rows at each level.
    counts: np.ndarray

    def quantile(self, shares: Any) -> Any:
        return np.interp(shares, np.linspace(0, 1, len(self.quantiles)), self.quantiles)
