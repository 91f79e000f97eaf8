"""The completed tables and their masks, as Zarr arrays in input order."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from micefleet.errors import DamageError
from micefleet.geometry import Geometry
from micefleet.locations import Location
from micefleet.sampler.dealing import Dealing
from micefleet.schema import Column, Margin, Schema, Stripe
from micefleet.store.arrays import FAR_TIMES, TEXT, Array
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
        dtype, time_unit = column.dtype, ""
        attributes: dict[str, Any] = {"original_name": column.name, "kind": column.kind}
        if column.categorical:
            attributes["levels"] = list(column.levels)
        elif dtype != TEXT and np.dtype(dtype).kind in "mM":
            code, dtype = np.datetime_data(np.dtype(dtype))[0], "int64"
            if column.dtype.startswith("date"):
                time_unit = code
                attributes |= {
                    "units": f"{_TIME_UNITS[code]} since 1970-01-01",
                    "calendar": "proleptic_gregorian",
                }
            else:
                attributes |= {"units": _TIME_UNITS[code], "dtype": column.dtype}
        elif column.name in self.gappy and np.dtype(dtype).kind in "iu":
            dtype = dtype if dtype == "uint64" else "int64"
            attributes["_FillValue"] = int(np.iinfo(dtype).min or np.iinfo(dtype).max)
        imputed = column.modelled and self.margins[column.name].missing
        shape = ({"imputation": self.m} if imputed else {}) | {"row": self.schema.rows}
        chunk, rounded = self.geometry.stripe_rows, self._is_rounded(column)
        return Array(f"completed/{name}", dtype, shape, chunk, attributes, rounded, time_unit)

    def _is_rounded(self, column: Column) -> bool:
        """It decides how chunks are read, so it is part of the format."""
        if self.store.memory or not (self.geometry.compact and column.modelled and column.dtype == "float64"):
            return False
        support = self.margins[column.name].support
        return bool(len(support) and (np.abs(support) < 1e9).all() and (support.round(4) == support).all())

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
            cells[: len(places)] = as_held(values.take(places))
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
                cells[rows] = as_held(column.to_stored(drawn))
                if column.name in self.gappy:
                    left[column.name] = max(left[column.name], int(np.isnan(drawn).sum()))
                    if "_FillValue" in array.attributes:
                        cells[rows[np.isnan(drawn)]] = array.attributes["_FillValue"]
                array.write_buffer(self.store, room, checkpoint.chain, number)
        return left

    def _write_carried(self, number: int) -> None:
        # Read even if Zarr takes none of it, so that no store is finished with this part damaged.
        for array, values in self.carried_chunks(read_carried(self.store, number)):
            if array.dtype == TEXT:
                array.write(self.store, values, number)
            else:
                room, cells = array.buffer()
                cells[: len(values)] = as_held(values)
                array.write_buffer(self.store, room, number)

    def carried_chunks(self, table: Any) -> Iterator[tuple[Array, Any]]:
        """The arrays that repeat a stripe's carried columns, each with its values."""
        for column in self.schema.columns:
            if column.name in self.arrays and not column.modelled:
                cells = table[column.name]
                values = cells.to_pylist() if column.dtype == TEXT else cells.to_numpy().astype(column.dtype)
                yield self.arrays[column.name], values

    def documents(self, logs: Mapping[int, Sequence[Array]]) -> dict[str, bytes]:
        """By key, all the store's Zarr metadata, given the arrays of each chain's audit log."""
        from micefleet.store import zarr_format

        groups: dict[str, Any] = {"completed": {}, "masks": {}, "audit": {}}
        groups |= {f"audit/{chain}": {"chain": chain} for chain in logs}
        audit = (array for log in logs.values() for array in log)
        far = {entry.key.removeprefix(f"{FAR_TIMES}/") for entry in self.store.entries(FAR_TIMES)}
        arrays = (_undecoded(array) if array.path in far else array for array in self.arrays.values())
        return zarr_format.documents(groups, [*arrays, *self.masks.values(), *audit])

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


def _undecoded(array: Array) -> Array:
    """xarray decodes whatever has `units` to nanoseconds, and refuses the whole group if it cannot."""
    attributes = {"time_units" if key == "units" else key: each for key, each in array.attributes.items()}
    return replace(array, attributes=attributes)


def as_held(values: np.ndarray) -> np.ndarray:
    return values.view(np.int64) if values.dtype.kind in "mM" else values
