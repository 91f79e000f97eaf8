"""The observed cells, saved once for all chains, with each stripe's rows dealt to their blocks.

A stripe's file is a sealed piece for each block. So a worker reads its blocks as one range of each file,
and a writer reads a stripe as one file: the store is the exchange, and any task can be repeated.

In a large table, the rows of a piece that have like gaps stand together. A sweep reads one column's gaps
at a time, and memory delivers runs of rows several times faster than scattered ones.
"""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from micefleet.geometry import Geometry
from micefleet.locations import Location
from micefleet.planning.rows import ObservedRows
from micefleet.sampler.block import Memory, Observed, Space
from micefleet.sampler.groups import key_of
from micefleet.sampler.identities import with_keys
from micefleet.sampler.plan import Plan
from micefleet.schema import Column, Schema, Stripe
from micefleet.store.sealed import damaged, fetch, overlapped, seal, unseal
from micefleet.tasks import Mapper

_LOADING_BYTES = 48 << 20
# Smaller pieces hold too few rows with like gaps to gain from grouping.
_GROUPED_ROUNDS = 512
# Past so many columns, hardly two rows of a piece are still alike.
_GROUPING_COLUMNS = 30


def stripe_key(stripe: int) -> str:
    return f"state/observed/{stripe:05}.rows"


def carried_key(stripe: int) -> str:
    return f"carried/{stripe:05}.parquet"


def _needs_mask(column: Column) -> bool:
    return not column.categorical and np.dtype(column.dtype).kind in "iu"


def _grouping(gaps: Sequence[np.ndarray], order: np.ndarray, rows: int) -> np.ndarray:
    """For each block, its rounds by their pattern of gaps. Those past the table's end stay last."""
    keys, odd = np.zeros(rows, np.int32), np.zeros(rows, bool)
    # In Gray code order, neighbouring patterns differ in one column only.
    for column in gaps[:_GROUPING_COLUMNS]:
        odd ^= column
        keys += keys + odd
    dealt = np.where(order < rows, keys.take(order, mode="clip"), 1 << _GROUPING_COLUMNS)
    return np.sort(dealt.astype(np.int64) << 32 | np.arange(order.shape[1])).astype(np.uint32)


@dataclass(frozen=True)
class ObservedCells:
    store: Location
    schema: Schema
    geometry: Geometry

    @cached_property
    def _piece(self) -> np.dtype:
        rounds, columns = self.geometry.rounds, list(enumerate(self.schema.modelled))
        values = [(f"values {number}", column.dtype, (rounds,)) for number, column in columns]
        masks = [(f"gaps {number}", bool, (rounds,)) for number, column in columns if _needs_mask(column)]
        grouping = [("grouping", "u4", (rounds,))] * self._grouped
        return np.dtype([*values, *masks, *grouping, ("seal", "u8")], align=True)

    @property
    def _grouped(self) -> bool:
        return self.geometry.blocks > 1 and self.geometry.rounds >= _GROUPED_ROUNDS

    @property
    def stripe_bytes(self) -> int:
        return self._piece.itemsize * self.geometry.blocks

    def write(self, number: int, stripe: Stripe) -> None:
        order = self.geometry.stripe_order(number, range(self.geometry.blocks))
        content = np.zeros((self.geometry.blocks, self._piece.itemsize), np.uint8)
        pieces = content.reshape(-1).view(self._piece)
        if self._grouped:
            gaps = [stripe.gaps[column.name] for column in self.schema.modelled if column.name in stripe.gaps]
            pieces["grouping"] = _grouping(gaps, order, stripe.stop - stripe.start)
            order = np.take_along_axis(order, pieces["grouping"], axis=1)
        for place, column in enumerate(self.schema.modelled):
            pieces[f"values {place}"] = stripe.values[column.name].take(order, mode="clip")
            if _needs_mask(column) and column.name in stripe.gaps:
                pieces[f"gaps {place}"] = stripe.gaps[column.name].take(order, mode="clip")
        for block, piece in enumerate(content):
            seal(piece, number * self.geometry.blocks + block)
        self.store.put(stripe_key(number), content.reshape(-1).data)

    def pieces(self, number: int, blocks: range) -> np.ndarray:
        size, key = self._piece.itemsize, stripe_key(number)
        content = fetch(self.store, key, blocks.start * size, blocks.stop * size)
        for place, block in enumerate(blocks):
            unseal(
                content[place * size : (place + 1) * size],
                self.store,
                key,
                number * self.geometry.blocks + block,
            )
        return np.frombuffer(content, self._piece)

    def column(self, pieces: np.ndarray, place: int) -> tuple[np.ndarray, np.ndarray]:
        """Stored values and gaps of a modelled column, each of shape (blocks, rounds)."""
        column, values = self.schema.modelled[place], pieces[f"values {place}"]
        if _needs_mask(column):
            return values, pieces[f"gaps {place}"]
        return values, values < 0 if column.categorical else np.isnan(values)

    def _order(self, pieces: np.ndarray, number: int, blocks: range) -> np.ndarray:
        """The row of the stripe that each of these blocks' values comes from."""
        order = self.geometry.stripe_order(number, blocks)
        return np.take_along_axis(order, pieces["grouping"], axis=1) if self._grouped else order

    def stripe(self, number: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Every block's piece, the row behind each dealt value, and where each row stands among those."""
        pieces = self.pieces(number, blocks := range(self.geometry.blocks))
        order = self._order(pieces, number, blocks)
        places = np.empty(order.size, np.intp)
        places[order.ravel()] = np.arange(order.size)
        start, stop = self.geometry.span(number)
        return pieces, order, places[: stop - start]

    def working(self, number: int, ids: Sequence[str] = ()) -> dict[str, np.ndarray]:
        """A stripe's working values in input order, with the keys of these columns of `ids`."""
        pieces, _, places = self.stripe(number)
        working = {
            column.name: column.to_working(*self.column(pieces, place)).take(places)
            for place, column in enumerate(self.schema.modelled)
        }
        carried = not all(self.schema[name].modelled for name in ids)
        return with_keys(self.schema, ids, working, read_carried(self.store, number) if carried else None)

    def rows(self, mapper: Mapper) -> ObservedRows:
        return ObservedRows(self.geometry, partial(range, self.geometry.stripes), self.working, mapper)

    def load(
        self, plan: Plan, blocks: range, spaces: Sequence[Space], check: Callable[[], None]
    ) -> list[Observed]:
        """`check` is called between reads, and may raise to stop the work."""
        held = sum(isinstance(space, Memory) for space in spaces)
        # Every stripe touches every block, so those bound for disk are filled a few at a time.
        few = max(
            1, _LOADING_BYTES * self.geometry.blocks // (self.geometry.rows * 8 * (1 + len(plan.rules)))
        )
        ends = sorted({0, *range(held, len(blocks), few), len(blocks)})
        return [
            observed
            for first, stop in pairwise(ends)
            for observed in self._load(plan, blocks[first:stop], spaces[first:stop], check)
        ]

    def _load(
        self, plan: Plan, blocks: range, spaces: Sequence[Space], check: Callable[[], None]
    ) -> list[Observed]:
        geometry, columns = self.geometry, self.schema.modelled
        padded = geometry.rounds * geometry.stripes
        arrays = [
            [space.zeros(padded, column.dtype if column.categorical else np.float64) for column in columns]
            for space in spaces
        ]
        identities = [space.zeros(padded, np.int64) for space in spaces]
        read, size = partial(self.pieces, blocks=blocks), len(blocks) * self._piece.itemsize
        for number, pieces in enumerate(overlapped(self.store, read, range(geometry.stripes), size)):
            check()
            rounds = slice(number * geometry.rounds, (number + 1) * geometry.rounds)
            for rows, order in zip(identities, self._order(pieces, number, blocks), strict=True):
                rows[rounds] = order + number * geometry.stripe_rows
            for place, column in enumerate(columns):
                plain = column.categorical or column.dtype == "float64"
                values = (
                    pieces[f"values {place}"] if plain else column.to_working(*self.column(pieces, place))
                )
                for own, piece in zip(arrays, values, strict=True):
                    own[place][rounds] = piece
        loaded, keys = [], {}
        if plan.grouping:
            stripes = [self.working(number, plan.grouping.keyed) for number in range(geometry.stripes)]
            keys = {
                key: np.concatenate([each[key] for each in stripes])
                for key in map(key_of, plan.grouping.keyed)
            }
        for block, rows, own, space in zip(blocks, identities, arrays, spaces, strict=True):
            count = np.count_nonzero(rows < geometry.rows)
            by_name = {column.name: array[:count] for column, array in zip(columns, own, strict=True)}
            by_name |= {key: each[rows[:count]] for key, each in keys.items()}
            loaded.append(Observed.of(plan, block, rows[:count], by_name, space))
            space.rest()
        return loaded


def carried_bytes(table: pa.Table) -> bytes:
    sink = io.BytesIO()
    pq.write_table(table.combine_chunks(), sink, compression="zstd", write_page_checksum=True)
    return sink.getvalue()


def read_carried(store: Location, stripe: int) -> pa.Table:
    content = pa.BufferReader(pa.py_buffer(fetch(store, carried_key(stripe))))
    try:
        return pq.ParquetFile(content, page_checksum_verification=True).read()
    except (OSError, pa.ArrowException):
        raise damaged(store, carried_key(stripe), "is not whole") from None
