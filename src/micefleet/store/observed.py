"""The observed cells, saved once for all chains, with each stripe's rows dealt to their blocks.

A stripe's file is a sealed piece for each block. So a worker reads its blocks as one range of each file,
and a writer reads a stripe as one file: the store is the exchange, and any task can be repeated.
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
from micefleet.sampler.block import Memory, Observed, Space, keep
from micefleet.sampler.plan import Plan
from micefleet.schema import Column, Schema, Stripe
from micefleet.store.records import damaged, fetch, overlapped, seal, unseal

_LOADING_BYTES = 48 << 20


def stripe_key(stripe: int) -> str:
    return f"state/observed/{stripe:05}.rows"


def carried_key(stripe: int) -> str:
    return f"carried/{stripe:05}.parquet"


def _needs_mask(column: Column) -> bool:
    return not column.categorical and np.dtype(column.dtype).kind in "iu"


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
        return np.dtype([*values, *masks, ("seal", "u8")], align=True)

    @property
    def stripe_bytes(self) -> int:
        return self._piece.itemsize * self.geometry.blocks

    def write(self, number: int, stripe: Stripe) -> None:
        order = self.geometry.stripe_order(number)
        content = np.zeros((self.geometry.blocks, self._piece.itemsize), np.uint8)
        pieces = content.reshape(-1).view(self._piece)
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

    def undealing(self, number: int) -> np.ndarray:
        """Where each of a stripe's rows stands among its dealt values."""
        order = self.geometry.stripe_order(number).ravel()
        places = np.empty(len(order), np.intp)
        places[order] = np.arange(len(order))
        start, stop = self.geometry.span(number)
        return places[: stop - start]

    def working(self, number: int) -> dict[str, np.ndarray]:
        """A stripe's working values, in input order."""
        pieces, places = self.pieces(number, range(self.geometry.blocks)), self.undealing(number)
        return {
            column.name: column.to_working(*self.column(pieces, place)).take(places)
            for place, column in enumerate(self.schema.modelled)
        }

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
        read, size = partial(self.pieces, blocks=blocks), len(blocks) * self._piece.itemsize
        for number, pieces in enumerate(overlapped(self.store, read, range(geometry.stripes), size)):
            check()
            rounds = slice(number * geometry.rounds, (number + 1) * geometry.rounds)
            for place, column in enumerate(columns):
                plain = column.categorical or column.dtype == "float64"
                values = (
                    pieces[f"values {place}"] if plain else column.to_working(*self.column(pieces, place))
                )
                for own, piece in zip(arrays, values, strict=True):
                    own[place][rounds] = piece
        loaded = []
        for block, own, space in zip(blocks, arrays, spaces, strict=True):
            identities = keep(space, geometry.identities(block))
            by_name = {
                column.name: array[: len(identities)] for column, array in zip(columns, own, strict=True)
            }
            loaded.append(Observed.of(plan, block, identities, by_name, space))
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
