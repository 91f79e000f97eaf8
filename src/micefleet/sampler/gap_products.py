"""The cross-products of a column's gaps in a wide table, where few cells of a row ever change.

Those of the cells that never change are found once, and serve every chain and sweep. What the others add
costs a row's width for each of them, and not its square.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from micefleet.numerics.changing_cells import add_transpose, changing_products, fixed_cells
from micefleet.numerics.jit import WIDE
from micefleet.numerics.matrix import Matrix, Packed, aligned, padded
from micefleet.sampler.plan import Plan

_FEWEST_NUMBERS = 64
_MOST_CHANGING = 0.12
# Not a power of two, so that a tile's strips do not compete for the same places in the cache.
_TILE_ROWS = 258


def kept_bytes(plan: Plan) -> int:
    """What each block keeps, or 0 where that would not pay."""
    design, rows = plan.design, plan.schema.rows // plan.blocks
    if (
        plan.grouping
        or not plan.keeps_cross_products
        or design.numbers < max(_FEWEST_NUMBERS, design.width * 0.8)
    ):
        return 0
    # A view may change in any row.
    missing = {name: margin.missing for name, margin in plan.margins.items()}
    missing |= dict.fromkeys(plan.views, plan.schema.rows)
    gaps = sum(
        len(field.names) * min(sum(missing[name] for name in field.sources), plan.schema.rows)
        for field in design.fields
    )
    size = 4 * len(plan.incomplete) * design.width**2
    return size * (
        gaps <= _MOST_CHANGING * plan.schema.rows * design.width and size <= 2 * rows * design.row_bytes
    )


@dataclass(frozen=True)
class GapProducts:
    #: A bit for each cell of the design that a draw can change, in words of 64.
    changing: np.ndarray
    #: For each column, the cross-products of its gaps' other cells. They are zeros until first needed.
    fixed: dict[str, np.ndarray]
    ready: set[str]

    @classmethod
    def of(
        cls, plan: Plan, rows: int, gaps: Mapping[str, np.ndarray], zeros: Callable[..., Any]
    ) -> GapProducts | None:
        if not kept_bytes(plan):
            return None
        design = plan.design
        changing = zeros((rows, -(-design.width // 64)), np.uint64)
        for field, span in zip(design.fields, design.spans, strict=True):
            for name in field.sources:
                own = slice(None) if name in plan.views else gaps.get(name, slice(0))
                for slot in span:
                    changing[own, slot >> 6] |= np.uint64(1 << (slot & 63))
        return cls(changing, {name: zeros((design.width,) * 2, np.float32) for name in gaps}, set())

    def over(self, name: str, gaps: Matrix) -> np.ndarray:
        """Of every slot, to about 7 digits."""
        x, width = gaps.x, gaps.x.width
        if name not in self.ready:
            # Chains that get here together write the same.
            cells = np.empty((len(gaps), width), np.float32)
            fixed_cells(x.numbers, x.flags, gaps.rows, self.changing, cells)
            self.fixed[name][:] = Matrix.whole(Packed.of(cells), np.arange(width)).gram(precise=False)
            self.ready.add(name)
        total, lists = aligned((width, padded(width, WIDE)), np.float64), (width, _TILE_ROWS)
        tile = aligned((total.shape[1] // WIDE, _TILE_ROWS, WIDE), np.float32)
        work = tile, np.empty(lists, np.uint16), np.empty(lists, np.float32), np.empty(width, np.uint64)
        changing_products(x.numbers, x.flags, gaps.rows, self.changing, work, total)
        add_transpose(total, self.fixed[name])
        return total[:, :width]
