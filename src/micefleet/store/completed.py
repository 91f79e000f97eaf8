"""The completed tables and their masks, as Zarr arrays in input order."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from micefleet.errors import DamageError
from micefleet.geometry import Geometry
from micefleet.locations import Location
from micefleet.sampler.dealing import Dealing
from micefleet.schema import Column, Margin, Schema, Stripe
from micefleet.store.arrays import TEXT, Array
from micefleet.store.checkpoints import Checkpoint, Part
from micefleet.store.observed import ObservedCells, read_carried, read_keys

_SAFE_NAME = re.compile(r"[A-Za-z0-9]([\w .-]{0,98}\w)?|_[A-Za-z0-9]\w{0,98}", re.ASCII)
_TIME_UNITS = {"D": "days", "s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


def variable_names(schema: Schema) -> dict[str, str]:
    """Names that every file system and xarray accept, for each column."""
    taken, names = {"row", "imputation", "zarr.json"}, {}
    for column in sorted(schema.columns, key=lambda column: not _SAFE_NAME.fullmatch(column.name)):
        name = column.name
        while not _SAFE_NAME.fullmatch(name) or name.lower() in taken:
            name = (
                re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:80] or "column"
            ) + f"_{schema.positions[column.name]}"
        taken.add(name.lower())
        names[column.name] = name
    return names


@dataclass(frozen=True)
class CompletedTables:
    store: Location
    schema: Schema
    geometry: Geometry
    margins: Mapping[str, Margin]
    m: int
    #: The columns whose rules can leave gaps.
    gappy: frozenset[str]
    has_carried: bool
    #: Of the chains that are written, if their blocks hold whole groups.
    dealing: Dealing | None = None

    @property
    def stripe_count(self) -> int:
        return self.geometry.stripes

    @cached_property
    def arrays(self) -> dict[str, Array]:
        names = variable_names(self.schema)
        return {
            column.name: self._array(column, names[column.name])
            for column in self.schema.columns
            # micefleet reads carried columns from Parquet, and nothing else can read a store in memory.
            if column.modelled or (column.dtype and not self.store.memory)
        }

    @cached_property
    def masks(self) -> dict[str, Array]:
        """True where a cell was missing, for each column that had gaps to fill."""
        shape, chunk = {"row": self.schema.rows}, self.geometry.stripe_rows
        return {
            name: Array(
                array.path.replace("completed", "masks", 1), "bool", shape, chunk, {"original_name": name}
            )
            for name, array in self.arrays.items()
            if "imputation" in array.shape
        }

    def _array(self, column: Column, name: str) -> Array:
        dtype = column.dtype
        attributes: dict[str, Any] = {"original_name": column.name, "kind": column.kind}
        if column.categorical:
            attributes["levels"] = list(column.levels)
        elif dtype != TEXT and np.dtype(dtype).kind in "mM":
            unit, dtype = _TIME_UNITS[np.datetime_data(np.dtype(dtype))[0]], "int64"
            moment = {"units": f"{unit} since 1970-01-01", "calendar": "proleptic_gregorian"}
            attributes |= (
                moment if column.dtype.startswith("date") else {"units": unit, "dtype": column.dtype}
            )
        elif column.name in self.gappy and np.dtype(dtype).kind in "iu":
            dtype = dtype if dtype == "uint64" else "int64"
            attributes["_FillValue"] = int(np.iinfo(dtype).min or np.iinfo(dtype).max)
        imputed = column.modelled and self.margins[column.name].missing
        shape = ({"imputation": self.m} if imputed else {}) | {"row": self.schema.rows}
        return Array(f"completed/{name}", dtype, shape, self.geometry.stripe_rows, attributes)

    def write_stripe(
        self, checkpoints: Sequence[tuple[Checkpoint, list[Part]]], shared: bool, number: int
    ) -> dict[str, int]:
        """Write a stripe of these chains and, if `shared`, of the arrays that all chains share.

        Returns the most gaps that any of the chains leaves in each column.
        """
        observed = ObservedCells(self.store, self.schema, self.geometry)
        dealt = observed.stripe(number, self.dealing)
        places, columns, counts = dealt.places, [], []
        for place, column in enumerate(self.schema.modelled):
            imputed, array = column.name in self.masks, self.arrays[column.name]
            if not imputed and not shared:
                continue
            values, gaps = observed.column(dealt.pieces, place)
            room, cells = array.buffer()
            cells[: len(places)] = _as_held(values.take(places))
            if imputed:
                rows, by_block = dealt.find(gaps)
                columns.append((column, room, cells, rows))
                counts.append(by_block)
                if shared:
                    mask_room, mask = self.masks[column.name].buffer()
                    mask[rows] = True
                    self.masks[column.name].write_buffer(self.store, mask_room, number)
            else:
                array.write_buffer(self.store, room, number)
        del dealt
        if shared and self.has_carried:
            self._write_carried(number)
        left = dict.fromkeys(self.gappy, 0)
        for checkpoint, parts in checkpoints if columns else ():
            for (column, room, cells, rows), drawn in zip(
                columns, checkpoint.stripe_cells(parts, number, np.array(counts)), strict=True
            ):
                array = self.arrays[column.name]
                cells[rows] = _as_held(column.to_stored(drawn))
                if column.name in self.gappy:
                    left[column.name] = max(left[column.name], int(np.isnan(drawn).sum()))
                    if "_FillValue" in array.attributes:
                        cells[rows[np.isnan(drawn)]] = array.attributes["_FillValue"]
                array.write_buffer(self.store, room, checkpoint.chain, number)
        return left

    def _write_carried(self, number: int) -> None:
        # Read even if Zarr takes none of it, so that no store is finished with this part damaged.
        table = read_carried(self.store, number)
        for column in self.schema.columns:
            if column.name in self.arrays and not column.modelled:
                cells = table[column.name]
                array = self.arrays[column.name]
                if column.dtype == TEXT:
                    array.write(self.store, cells.to_pylist(), number)
                else:
                    room, values = array.buffer()
                    values[: len(cells)] = _as_held(cells.to_numpy().astype(column.dtype))
                    array.write_buffer(self.store, room, number)

    def documents(self, logs: Mapping[int, Sequence[Array]]) -> dict[str, bytes]:
        """By key, all the store's Zarr metadata, given the arrays of each chain's audit log."""
        from micefleet.store import zarr_format

        groups: dict[str, Any] = {"completed": {}, "masks": {}, "audit": {}}
        groups |= {f"audit/{chain}": {"chain": chain} for chain in logs}
        audit = (array for log in logs.values() for array in log)
        return zarr_format.documents(groups, [*self.arrays.values(), *self.masks.values(), *audit])

    def is_whole(self, stripe: int) -> bool:
        """Whether every chunk of a stripe is there, and passes its checksum."""
        try:
            for array in (*self.arrays.values(), *self.masks.values()):
                for leading in np.ndindex(*list(array.shape.values())[:-1]):
                    array.read(self.store, *leading, stripe)
        except DamageError:
            return False
        return True

    def _read(self, column: Column, imputation: int, stripe: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Stored values, and any gaps that remain."""
        array, (start, stop) = self.arrays[column.name], self.geometry.span(stripe)
        index = (imputation, stripe) if "imputation" in array.shape else (stripe,)
        values = array.read_buffer(self.store, *index)[: stop - start]
        if "_FillValue" in array.attributes:
            gaps = values == array.attributes["_FillValue"]
            return np.where(gaps, 0, values).astype(column.dtype), gaps
        values = values.view(column.dtype)
        if column.name not in self.gappy:
            return values, None
        return values, values < 0 if column.categorical else np.isnan(values)

    def working(self, imputation: int, stripe: int, names: Sequence[str]) -> dict[str, np.ndarray]:
        return {
            name: self.schema[name].to_working(*self._read(self.schema[name], imputation, stripe))
            for name in names
        }

    def keys(self, stripe: int, names: Sequence[str]) -> dict[str, np.ndarray]:
        """NaN where the input had a gap, so that all the tables have the same groups."""
        working = self.working(0, stripe, [name for name in names if self.schema[name].modelled])
        for name in working.keys() & self.masks.keys():
            working[name] = np.where(self.mask(name, stripe), np.nan, working[name])
        return read_keys(self.store, self.schema, stripe, names, working)

    def mask(self, name: str, stripe: int) -> np.ndarray:
        start, stop = self.geometry.span(stripe)
        return self.masks[name].read_buffer(self.store, stripe)[: stop - start]

    def stripe(self, imputation: int, number: int) -> Stripe:
        read = {column.name: self._read(column, imputation, number) for column in self.schema.modelled}
        return Stripe(
            *self.geometry.span(number),
            values={name: values for name, (values, _) in read.items()},
            gaps={name: gaps for name, (_, gaps) in read.items() if gaps is not None and gaps.any()},
            carried=read_carried(self.store, number) if self.has_carried else None,
        )


def _as_held(values: np.ndarray) -> np.ndarray:
    return values.view(np.int64) if values.dtype.kind in "mM" else values
