"""How a table's rows are cut into stripes, for files, and dealt into blocks, for sweeps.

Rows are dealt like cards: each round gives one row to every block, beginning at a block that looks
random. So every block is a fair sample of the table, however the input was sorted. A stripe is a run
of whole rounds. All of this depends on the table's shape alone.
"""

from dataclasses import dataclass

import numpy as np

_BLOCK_ROWS = (65_536, 262_144)
_USUAL_ROWS = 131_072
_FEWEST_ROWS = 32_768
_BLOCK_BYTES = 128 << 20
_STRIPE_BYTES = (24 << 20, 256 << 20)
# Blocks and stripes grow before there are more of them than this, since each pair of the two is a read.
_FEW = 256, 1024


@dataclass(frozen=True)
class Geometry:
    rows: int
    blocks: int
    #: Rounds in a stripe, which is also the rows that it gives each block.
    rounds: int
    #: Whether the store packs what repeats. Not in format 1, nor where a table is too small to gain.
    compact: bool = False

    @classmethod
    def of(
        cls, rows: int, stored_row_bytes: int, working_row_bytes: int, block_rows: int | None = None
    ) -> Geometry:
        natural = min(
            _within(max(rows // _FEW[0], min(-(-rows // 8), _USUAL_ROWS)), _BLOCK_ROWS),
            _BLOCK_BYTES // working_row_bytes,
        )
        blocks = -(-rows // (block_rows or natural))
        if blocks > 4 and not block_rows:
            blocks += -blocks % 4
        # Each column of a stripe is a file, so a wide table gets larger stripes.
        least = min(_FEWEST_ROWS * stored_row_bytes, 2 * _STRIPE_BYTES[0])
        stripe_bytes = _within(max(rows * stored_row_bytes // _FEW[1], least), _STRIPE_BYTES)
        stripes = max(-(-rows * stored_row_bytes // stripe_bytes), min(-(-rows // _BLOCK_ROWS[1]), _FEW[1]))
        stripes += stripes > 1 and stripes % 2
        return cls(rows, blocks, -(-rows // (blocks * stripes)), rows >= _FEWEST_ROWS)

    @property
    def stripe_rows(self) -> int:
        return self.blocks * self.rounds

    @property
    def stripes(self) -> int:
        return -(-self.rows // self.stripe_rows)

    def span(self, stripe: int) -> tuple[int, int]:
        return stripe * self.stripe_rows, min((stripe + 1) * self.stripe_rows, self.rows)

    def dealt(self, blocks: range, rounds: range) -> np.ndarray:
        """The row that each block gets in each round. In the last rounds it may be past the table's end."""
        numbers = np.arange(rounds.start, rounds.stop, dtype=np.uint64)
        mixed = numbers * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
        leads = ((mixed >> np.uint64(32)) % np.uint64(self.blocks)).astype(np.int64)
        places = np.arange(blocks.start, blocks.stop)[:, None] - leads
        return places + (places < 0) * self.blocks + numbers.astype(np.int64) * self.blocks

    def stripe_order(self, stripe: int, blocks: range) -> np.ndarray:
        """`dealt` for one stripe, counted from its first row: shape (blocks, rounds)."""
        rounds = range(stripe * self.rounds, (stripe + 1) * self.rounds)
        return self.dealt(blocks, rounds) - stripe * self.stripe_rows


def _within(value: int, limits: tuple[int, int]) -> int:
    return min(max(value, limits[0]), limits[1])
