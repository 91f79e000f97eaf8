"""The memory and disk that a run needs, and so where its chains should live."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from micefleet.errors import InputError
from micefleet.geometry import Geometry
from micefleet.methods import method_named
from micefleet.numerics.jit import LANES
from micefleet.planning.encoder import expected_design
from micefleet.planning.rows import sample_size
from micefleet.sampler.gap_products import kept_bytes
from micefleet.sampler.plan import Plan, Step
from micefleet.schema import Schema
from micefleet.settings import Settings

# What fitting group effects holds for each row of a block.
_FILTER_ROW_BYTES = 250
# An id on its way from Arrow to Zarr.
_TEXT_BYTES = 120
# Python with its libraries loaded: at most, and usually.
_BASE_BYTES, _USUAL_BASE_BYTES = 300_000_000, 270_000_000
# What the search for shapes and groups leaves with the allocator, beside two copies of its sample's design.
_PLANNING_ROW_BYTES, _PLANNING_CELL_BYTES = 1_500, 180
# Dask pauses a worker at 0.8 of its limit.
_USABLE_SHARE = 0.7
# With fewer cells than this for each in a model's pass, threads spend about as much CPU time waiting for the
# interpreter as they save.
_CELLS_PER_THREAD = 400_000
# Below this many in the design, so do more threads than cores, and those that share a chain of linear models.
_FEW_TO_SHARE = 4_000_000


@dataclass(frozen=True)
class Capacity:
    """What each worker has. Where they differ, what the smallest has."""

    workers: int
    threads: int
    memory_bytes: int
    scratch_bytes: int


@dataclass(frozen=True)
class Footprint:
    placement: Literal["whole", "spread"]
    live_chains: int
    blocks: int
    #: On each worker.
    memory_bytes: int
    scratch_bytes: int
    store_bytes: int
    #: The blocks that a worker keeps in memory. Any more go to its disk.
    resident_blocks: int
    #: Whether the table is too small to gain from threads.
    small: bool
    #: The threads that share the blocks of a whole chain.
    chain_threads: int = 1


def cut(schema: Schema, settings: Settings) -> Geometry:
    row_bytes = 8 * len(schema.columns)
    return Geometry.of(schema.rows, row_bytes, row_bytes + expected_design(schema)[1], settings.block_rows)


def estimate(
    schema: Schema, geometry: Geometry, settings: Settings, capacity: Capacity, plan: Plan | None = None
) -> Footprint:
    """Raises InputError if the run cannot fit. Until the `plan` is known, the design is taken as plain."""
    columns, rows, blocks, m = schema.modelled, schema.rows, (plan or geometry).blocks, settings.m
    # The share of the rows in the largest block, in the two largest, and so on.
    largest = np.arange(blocks + 1) / blocks
    if plan and plan.dealing:
        largest[1:] = np.sort(plan.dealing.sizes)[::-1].cumsum() / rows
    gaps = sum(column.missing for column in columns)
    width, row_bytes = (plan.design.width, plan.design.row_bytes) if plan else expected_design(schema)
    sizes = [np.dtype(column.dtype).itemsize for column in columns]
    observed = (
        rows
        * (8 + sum(size if column.categorical else 8 for column, size in zip(columns, sizes, strict=True)))
        + 4 * gaps
    )
    observed += blocks * kept_bytes(plan) if plan else 0
    if grouping := plan and plan.grouping:
        # The keys, and the arrays of `Groups`.
        observed += rows * (8 * len(grouping.keyed) + 8 + 4 * len(grouping.ids) + 8 * bool(grouping.time))
    chain = rows * (row_bytes + 6 * bool(plan and plan.tracked_gaps)) + 8 * gaps
    # Each thread works on a stripe or a block at a time, and a chain keeps a few matrices.
    on_stripe = 4 * geometry.stripe_rows * 8 * len(schema.columns)
    on_block = int((observed + 2 * chain) * largest[1]) + 4 * 8 * width**2
    if grouping:
        on_block += int(rows * largest[1]) * _FILTER_ROW_BYTES
    threads = min(capacity.threads, max(m, blocks, geometry.stripes))
    overhead = _BASE_BYTES + threads * (on_stripe + on_block)
    room = int(_USABLE_SHARE * capacity.memory_bytes) - overhead
    if overhead > 0.9 * capacity.memory_bytes:
        remedy = "raise the memory limit, or give each worker fewer threads"
        if largest[1] > 2 / geometry.blocks:
            remedy += (
                f". A block holds whole groups, here up to {round(largest[1] * rows):,} rows; "
                "to treat the rows as independent, set groups to [] and give no time"
            )
        raise InputError(
            f"A worker needs {readable(overhead / 0.9)} of memory for this table but has "
            f"{readable(capacity.memory_bytes)}; {remedy}."
        )

    read = np.mean([len(step.slots) for step in plan.steps.values()]) if plan and plan.steps else width
    slots, useful = (
        capacity.workers * capacity.threads,
        max(int(rows * max(read, LANES)) // _CELLS_PER_THREAD, 1),
    )
    per_worker = min(capacity.threads, m)
    placement = settings.cluster.placement
    if placement == "auto":
        fits = observed + per_worker * chain <= room
        quick = plan and rows * width < _FEW_TO_SHARE and all(map(_is_linear, plan.steps.values()))
        faster = quick or _whole_is_faster(m, blocks, capacity)
        placement = "whole" if blocks == 1 or (fits and faster) else "spread"
    if placement == "whole":
        held, live = blocks, min(m, slots)
        # On one machine an extra live chain keeps every core busy to the end.
        balanced = -(-m // max(m // slots, 1))
        if capacity.workers == 1 and rows * width < _FEW_TO_SHARE:
            live = min(live, useful)
        elif capacity.workers == 1 and observed + balanced * chain <= room:
            per_worker = live = balanced
    else:
        # A second chain works while the first waits for its sums.
        held = -(-blocks // capacity.workers)
        per_worker = live = 2 if m > 1 and (observed + 2 * chain) * largest[held] <= room else 1
    needs = np.ceil((observed + per_worker * chain) * largest).astype(np.int64)
    resident = int(np.count_nonzero(needs[1:] <= room))
    if resident == blocks:
        # Threads divide this number among them, and must not lose a block to rounding.
        resident = room * blocks // int(needs[-1])
    in_memory = int(needs[min(held, resident)])
    scratch = int(needs[max(held - resident, 0)])
    if scratch > capacity.scratch_bytes:
        raise InputError(
            f"Each worker needs {readable(scratch)} of scratch disk for this table but has "
            f"{readable(capacity.scratch_bytes)} free; "
            "add workers, memory or disk."
        )
    completed = rows * sum(
        size * (m if column.missing else 1) for column, size in zip(columns, sizes, strict=True)
    )
    store = completed + rows * sum(sizes) + 8 * m * gaps
    # The room above allows for stripes and blocks at once, but a run works on one or the other.
    texts = sum(column.dtype == "str" and not column.modelled for column in schema.columns)
    peak = _USUAL_BASE_BYTES + max(threads * on_stripe, in_memory + threads * on_block)
    peak += min(threads, geometry.stripes) * geometry.stripe_rows * texts * _TEXT_BYTES
    planning = sample_size(schema) * (_PLANNING_ROW_BYTES + _PLANNING_CELL_BYTES * len(columns) + 8 * width)
    # The chains of a large table use about half of that again.
    peak += planning // min(blocks, 2)
    return Footprint(placement, live, blocks, peak, scratch, store, resident, useful == 1)


def _is_linear(step: Step) -> bool:
    return method_named(step.target.method).linear


def _whole_is_faster(m: int, blocks: int, capacity: Capacity) -> bool:
    slots = capacity.workers * capacity.threads
    if capacity.workers == 1:
        # At most two chains are spread at once.
        return m >= min(slots, 2 * blocks)
    # In steps on one block. A round trip between workers takes about one, and they never end together.
    return -(-m // slots) * blocks <= 1.15 * m * (-(-blocks // slots) + 1)


def readable(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.0f} MB"
