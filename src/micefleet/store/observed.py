"""The observed cells, saved once for all chains, with each stripe's rows dealt to their blocks.

A stripe's file is a sealed piece for each block. So a worker reads its blocks as one range of each file,
and a writer reads a stripe as one file: the store is the exchange, and any task can be repeated.

In a large table, the rows of a piece that have like gaps stand together. A sweep reads one column's gaps
at a time, and memory delivers runs of rows several times faster than scattered ones.

Groups are found only after the stripes are saved. The blocks of a grouped run therefore take their rows
from every piece, by the plan's `Dealing`.
"""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from micefleet.design.fields import IDENTITIES
from micefleet.geometry import Geometry
from micefleet.locations import Location
from micefleet.planning.rows import ObservedRows
from micefleet.sampler.block import Memory, Observed, Space
from micefleet.sampler.dealing import Dealing
from micefleet.sampler.groups import key_of
from micefleet.sampler.identities import group_keys
from micefleet.sampler.plan import Plan
from micefleet.schema import Column, Schema, Stripe
from micefleet.store.sealed import damaged, fetch, overlapped, seal, unseal
from micefleet.tasks import Mapper

_LOADING_BYTES = 48 << 20
# Smaller pieces hold too few rows with like gaps to gain from grouping.
_GROUPED_ROUNDS = 512
# Past so many columns, hardly two rows of a piece are still alike.
_GROUPING_COLUMNS = 30
#: By name, what each of some blocks takes from one stripe.
_Shares = Mapping[str, np.ndarray | list[np.ndarray]]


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


class DealtStripe(NamedTuple):
    pieces: np.ndarray
    #: Where each row stands among the pieces' values.
    places: np.ndarray
    #: The rows as a chain holds them, block after block. Any past the table's end are padding.
    rows: np.ndarray
    #: Where each block begins among `rows`, and then the end.
    ends: np.ndarray
    #: The `places` of `rows`, unless the pieces are in that order.
    cells: np.ndarray | None

    def find(self, gaps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows of a column's gaps as a checkpoint has them, and how many each block has."""
        found = np.flatnonzero(gaps if self.cells is None else gaps.take(self.cells))
        rows = self.rows.take(found)
        if len(self.rows) > len(self.places):
            real = rows < len(self.places)
            found, rows = found[real], rows[real]
        return rows, np.diff(found.searchsorted(self.ends))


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
        self.store.put(stripe_key(number), self.encoded(number, stripe))

    def encoded(self, number: int, stripe: Stripe) -> memoryview:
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
        return content.reshape(-1).data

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

    def _whole(self, number: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Every piece, the row behind each stored value, and where each row stands among those."""
        pieces = self.pieces(number, blocks := range(self.geometry.blocks))
        order = self._order(pieces, number, blocks).ravel()
        places = np.empty(order.size, np.intp)
        places[order] = np.arange(order.size)
        start, stop = self.geometry.span(number)
        return pieces, order, places[: stop - start]

    def _working(self, pieces: np.ndarray, place: int) -> np.ndarray:
        return self.schema.modelled[place].to_working(*self.column(pieces, place))

    def _keys(
        self, number: int, ids: Sequence[str], pieces: np.ndarray, places: np.ndarray
    ) -> dict[str, np.ndarray]:
        """In input order."""
        working = {
            column.name: self._working(pieces, place).take(places)
            for place, column in enumerate(self.schema.modelled)
            if column.name in ids
        }
        return read_keys(self.store, self.schema, number, ids, working)

    def stripe(self, number: int, dealing: Dealing | None) -> DealtStripe:
        (pieces, rows, places), geometry = self._whole(number), self.geometry
        if dealing is None:
            ends = np.arange(geometry.blocks + 1) * geometry.rounds
            return DealtStripe(pieces, places, rows, ends, None)
        blocks = range(len(dealing.sizes))
        keys = self._keys(number, dealing.ids if len(blocks) > 1 else (), pieces, places)
        rows, ends = dealing.deal(keys, geometry.span(number)[0], len(places), blocks)
        return DealtStripe(pieces, places, rows, ends, places.take(rows))

    def working(self, number: int, ids: Sequence[str] = ()) -> dict[str, np.ndarray]:
        """A stripe's working values in input order, with the keys of these columns of `ids`."""
        pieces, _, places = self._whole(number)
        working = {
            column.name: self._working(pieces, place).take(places)
            for place, column in enumerate(self.schema.modelled)
        }
        return working | self._keys(number, ids, pieces, places)

    def rows(self, mapper: Mapper) -> ObservedRows:
        return ObservedRows(self.geometry, partial(range, self.geometry.stripes), self.working, mapper)

    def load(
        self, plan: Plan, blocks: range, spaces: Sequence[Space], check: Callable[[], None]
    ) -> list[Observed]:
        """`check` is called between reads, and may raise to stop the work."""
        held = sum(isinstance(space, Memory) for space in spaces)
        # Every stripe touches every block, so those bound for disk are filled a few at a time. Groups can
        # be found only by reading whole stripes, so their blocks are all filled in one pass.
        few = max(
            1, _LOADING_BYTES * self.geometry.blocks // (self.geometry.rows * 8 * (1 + len(plan.rules)))
        )
        ends = sorted({0, *(() if plan.dealing else range(held, len(blocks), few)), len(blocks)})
        return [
            observed
            for first, stop in pairwise(ends)
            for observed in self._load(plan, blocks[first:stop], spaces[first:stop], check)
        ]

    def _load(
        self, plan: Plan, blocks: range, spaces: Sequence[Space], check: Callable[[], None]
    ) -> list[Observed]:
        geometry, dealing = self.geometry, plan.dealing
        keyed = plan.grouping.keyed if plan.grouping else ()
        dtypes = {each.name: each.dtype if each.categorical else "float64" for each in self.schema.modelled}
        dtypes |= dict.fromkeys(map(key_of, keyed), "float64") | {IDENTITIES: "int64"}
        if dealing:
            sizes = dealing.sizes[blocks.start : blocks.stop].tolist()
            read, size = partial(self._groups_in, dealing, keyed, blocks), self.stripe_bytes
        else:
            sizes = [geometry.rounds * geometry.stripes] * len(blocks)
            read, size = partial(self._rounds_in, blocks), len(blocks) * self._piece.itemsize
        arrays = [
            {name: space.zeros(rows, dtype) for name, dtype in dtypes.items()}
            for space, rows in zip(spaces, sizes, strict=True)
        ]
        filled = [0] * len(blocks)
        for shares in overlapped(self.store, read, range(geometry.stripes), size):
            check()
            for at, (own, space) in enumerate(zip(arrays, spaces, strict=True)):
                rows = slice(filled[at], filled[at] + len(shares[IDENTITIES][at]))
                for name, array in own.items():
                    array[rows] = shares[name][at]
                filled[at] = rows.stop
                if dealing:
                    space.rest()
        loaded = []
        for block, own, space in zip(blocks, arrays, spaces, strict=True):
            check()
            count = np.count_nonzero(own[IDENTITIES] < geometry.rows)
            values = {name: array[:count] for name, array in own.items()}
            loaded.append(Observed.of(plan, block, values.pop(IDENTITIES), values, space))
            space.rest()
        return loaded

    def _held(self, pieces: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Each column as a block holds it."""
        for place, column in enumerate(self.schema.modelled):
            plain = column.categorical or column.dtype == "float64"
            yield column.name, pieces[f"values {place}"] if plain else self._working(pieces, place)

    def _rounds_in(self, blocks: range, number: int) -> _Shares:
        """In the last stripe, a share may end with rows that are past the table's end."""
        pieces = self.pieces(number, blocks)
        rows = self._order(pieces, number, blocks) + self.geometry.span(number)[0]
        return dict(self._held(pieces)) | {IDENTITIES: rows}

    def _groups_in(self, dealing: Dealing, keyed: Sequence[str], blocks: range, number: int) -> _Shares:
        (pieces, _, places), start = self._whole(number), self.geometry.span(number)[0]
        keys = self._keys(number, [*{*dealing.ids, *keyed}], pieces, places)
        rows, ends = dealing.deal(keys, start, len(places), blocks)
        cells, spans = places.take(rows), [slice(*each) for each in pairwise(ends.tolist())]
        columns = {name: values.take(cells) for name, values in self._held(pieces)}
        columns |= {name: values.take(rows) for name, values in keys.items()} | {IDENTITIES: rows + start}
        return {name: [values[span] for span in spans] for name, values in columns.items()}


def read_keys(
    store: Location, schema: Schema, stripe: int, ids: Sequence[str], working: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """`working` has those of the `ids` that are not carried."""
    unread = [name for name in dict.fromkeys(ids) if name not in working]
    carried = read_carried(store, stripe, unread) if unread else None
    return {key_of(name): group_keys(schema[name], working, carried) for name in ids}


def carried_bytes(table: pa.Table) -> bytes:
    sink = io.BytesIO()
    pq.write_table(table.combine_chunks(), sink, compression="zstd", write_page_checksum=True)
    return sink.getvalue()


def read_carried(store: Location, stripe: int, names: Sequence[str] | None = None) -> pa.Table:
    content = pa.BufferReader(pa.py_buffer(fetch(store, carried_key(stripe))))
    try:
        return pq.ParquetFile(content, page_checksum_verification=True).read(names)
    except OSError, pa.ArrowException:
        raise damaged(store, carried_key(stripe), "is not whole") from None
