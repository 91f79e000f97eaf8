"""A chain's state after a sweep.

The imputed cells go in parts, each for a run of blocks and written by whoever holds them. A part is an
index of offsets, then a sealed piece for each stripe and block, compressed if the geometry is compact.
The chain's own record is written last, and makes the checkpoint count.
"""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from micefleet.errors import DamageError
from micefleet.geometry import Geometry
from micefleet.locations import Location
from micefleet.methods import Record
from micefleet.sampler.block import Block
from micefleet.store import migration
from micefleet.store.layout import FORMAT
from micefleet.store.sealed import (
    SEAL_BYTES,
    damaged,
    fetch,
    load_record,
    overlapped,
    save_record,
    seal,
    unseal,
)

#: The first block of a part, and the block after its last.
Part = tuple[int, int]
_PART_BYTES = 24 << 20
_LOG = logging.getLogger(__name__)
_COMMITTED = re.compile(r"state/chains/(\d+)/(\d+)/chain")


def saved_sweeps(store: Location, chain: int | None = None) -> dict[int, int]:
    """The latest checkpoint of each chain that has one."""
    entries = store.entries("state/chains" if chain is None else f"state/chains/{chain}")
    return {int(match[1]): int(match[2]) for entry in entries if (match := _COMMITTED.fullmatch(entry.key))}


def forget(store: Location, chain: int, before: int) -> None:
    keys = [
        entry.key for entry in store.entries(f"state/chains/{chain}") if int(entry.key.split("/")[3]) < before
    ]
    # Records go first, so that a checkpoint that counts always has its parts.
    store.delete([key for key in keys if key.endswith("chain")])
    store.delete([key for key in keys if not key.endswith("chain")])


def discard_damaged(store: Location, error: DamageError) -> bool:
    """If the damage is to one of this store's checkpoints, forget it: its chain can be drawn again."""
    if match := error.store == store.url and re.match(r"state/chains/(\d+)/(\d+)/", error.key):
        forget(store, int(match[1]), int(match[2]) + 1)
        _LOG.warning("A checkpoint of chain %s is damaged, so the chain is drawn again.", match[1])
    return bool(match)


def packed_cells(cells: np.ndarray) -> np.ndarray:
    """Their size, then Zstandard at a level that passes over measured floats at little cost."""
    packed = pa.Codec("zstd", -1).compress(cells.view(np.uint8).data)
    return np.concatenate([np.array([cells.nbytes], "<i8").view(np.uint8), np.frombuffer(packed, np.uint8)])


def _unpacked(piece: memoryview) -> pa.Buffer:
    return pa.decompress(piece[8:], int.from_bytes(piece[:8], "little"), "zstd")


@dataclass(frozen=True)
class Checkpoint:
    store: Location
    geometry: Geometry
    chain: int
    sweep: int

    def _key(self, part: Part | None = None) -> str:
        return f"state/chains/{self.chain}/{self.sweep:05}/" + (
            f"cells-{part[0]}-{part[1]}" if part else "chain"
        )

    @property
    def _packed(self) -> bool:
        return self.geometry.compact and not self.store.memory

    def holds(self, key: str) -> bool:
        return key.startswith(f"state/chains/{self.chain}/")

    def commit(self, record: Record) -> None:
        save_record(self.store, self._key(), record | {"format": FORMAT})
        forget(self.store, self.chain, self.sweep)

    def record(self) -> Record:
        saved = load_record(self.store, self._key())
        return saved if "format" in saved else migration.checkpoint(saved)

    def write_cells(self, blocks: Sequence[Block]) -> list[Part]:
        size = max(sum(cells.nbytes for cells in block.imputed.values()) for block in blocks)
        limit = max(_PART_BYTES, self.geometry.stripes << 17)
        count = max(1, limit // max(size, 1))
        return [self._write_part(blocks[first : first + count]) for first in range(0, len(blocks), count)]

    def _cuts(self, block: Block) -> np.ndarray:
        """Shape (incomplete columns, stripes + 1): where each stripe begins among a column's gaps."""
        firsts = np.arange(self.geometry.stripes + 1) * self.geometry.stripe_rows
        # A block's rows are in order of stripe, which is all the order that this search needs.
        starts = block.observed.identities.searchsorted(firsts).astype(np.int32)
        return np.array(
            [rows.searchsorted(starts) for rows in block.observed.gaps.values()], np.intp
        ).reshape(-1, len(starts))

    def _write_part(self, blocks: Sequence[Block]) -> Part:
        part = blocks[0].observed.number, blocks[-1].observed.number + 1
        pieces = {}
        for block in blocks:
            cuts = self._cuts(block)
            for stripe in range(self.geometry.stripes):
                ends = zip(block.imputed.values(), *cuts[:, stripe : stripe + 2].T.tolist(), strict=True)
                own = np.concatenate([np.empty(0), *(cells[first:last] for cells, first, last in ends)])
                content = packed_cells(own) if self._packed else own.view(np.uint8)
                piece = np.concatenate([content, np.empty(SEAL_BYTES, np.uint8)])
                seal(piece, place := stripe * self.geometry.blocks + block.observed.number)
                pieces[place] = piece
            block.rest()
        ordered = [pieces[place] for place in sorted(pieces)]
        offsets = np.cumsum([8 * (len(ordered) + 1), *map(len, ordered)], dtype=np.int64)
        self.store.put(self._key(part), np.concatenate([offsets.view(np.uint8), *ordered]).data)
        return part

    def _pieces(self, part: Part, stripes: range) -> list[np.ndarray]:
        """By stripe, then block: the cells of all incomplete columns, end to end."""
        key, width = self._key(part), part[1] - part[0]
        offsets = np.frombuffer(
            fetch(self.store, key, 8 * width * stripes.start, 8 * (width * stripes.stop + 1)), np.int64
        )
        if offsets[0] < 0 or (np.diff(offsets) <= 0).any():
            raise damaged(self.store, key, "has a broken index")
        content, ends = (
            fetch(self.store, key, int(offsets[0]), int(offsets[-1])),
            (offsets - offsets[0]).tolist(),
        )
        places = [stripe * self.geometry.blocks + block for stripe in stripes for block in range(*part)]
        pieces = (
            unseal(content[ends[at] : ends[at + 1]], self.store, key, place)
            for at, place in enumerate(places)
        )
        return [np.frombuffer(_unpacked(piece) if self._packed else piece) for piece in pieces]

    def read_cells(self, parts: Sequence[Part], blocks: Sequence[Block]) -> None:
        """Restore the imputed cells of these blocks."""
        for part in parts:
            own = [block for block in blocks if part[0] <= block.observed.number < part[1]]
            pieces = self._pieces(part, range(self.geometry.stripes)) if own else []
            for block in own:
                cuts = self._cuts(block)
                for stripe, piece in enumerate(pieces[block.observed.number - part[0] :: part[1] - part[0]]):
                    taken = 0
                    for cells, first, last in zip(
                        block.imputed.values(), *cuts[:, stripe : stripe + 2].T.tolist(), strict=True
                    ):
                        cells[first:last] = piece[taken : (taken := taken + last - first)]
                block.rest()

    def stripe_cells(self, parts: Sequence[Part], stripe: int, counts: np.ndarray) -> Iterator[np.ndarray]:
        """Each incomplete column's cells in a stripe, block after block. `counts` is (columns, blocks)."""
        read = overlapped(self.store, lambda part: self._pieces(part, range(stripe, stripe + 1)), parts)
        pieces = [piece for part in read for piece in part]
        stops = counts.cumsum(axis=0)
        for firsts, lasts in zip((stops - counts).tolist(), stops.tolist(), strict=True):
            yield np.concatenate(
                [piece[first:last] for piece, first, last in zip(pieces, firsts, lasts, strict=True)]
            )
