"""The bytes that a run's store will take, from a few stripes encoded as a run would encode them."""

import json

import numpy as np

from micefleet.methods import method_named
from micefleet.methods.likelihood import ROWS_PER_KEPT_PARAMETER
from micefleet.sampler.plan import Plan, Step
from micefleet.sampler.start import blind_rounds
from micefleet.schema import Stripe
from micefleet.store.arrays import TEXT, Array
from micefleet.store.checkpoints import packed_cells
from micefleet.store.completed import CompletedTables, as_held
from micefleet.store.layout import Prepared
from micefleet.store.observed import ObservedCells, carried_bytes
from micefleet.store.sealed import record_size

# Zarr's metadata, with its two consolidated copies.
_ARRAY_BYTES, _LOG_ARRAYS = 1600, 22
# In the audit log and again in the checkpoint, for each update: its scalars, and then each parameter.
_UPDATE_BYTES, _PARAMETER_BYTES = 250, 32
# For each parameter: its last draw, and its names in the models of the start and of the sweeps.
_MODEL_BYTES = 150
# In the run's description and its manifest.
_COLUMN_BYTES = 1_000
# In the run's description, and three times in Zarr's metadata.
_LABEL_COPIES = 4


def stripe_bytes(tables: CompletedTables, plan: Plan, number: int, stripe: Stripe) -> int:
    """Observed values stand in for the draws, with noise in the columns whose draws are unrounded."""
    unrounded = _unrounded_columns(plan)
    rng, draws = np.random.default_rng(0), [np.empty(0)]
    size = len(ObservedCells(tables.store, tables.schema, tables.geometry).encoded(number, stripe))
    for column in tables.schema.modelled:
        name, array, values = column.name, tables.arrays[column.name], stripe.values[column.name]
        if name not in tables.masks:
            size += _chunk_bytes(array, values)
            continue
        gaps = stripe.gaps.get(name, np.zeros(len(values), bool))
        seen = column.to_working(values[~gaps])
        drawn = rng.choice(seen if len(seen) else np.zeros(1), np.count_nonzero(gaps))
        draws.append(drawn + rng.random(len(drawn)) if name in unrounded else drawn)
        values = values.copy()
        values[gaps] = column.to_stored(draws[-1])
        size += tables.m * _chunk_bytes(array, values) + _chunk_bytes(tables.masks[name], gaps)
    cells = np.concatenate(draws)
    size += tables.m * (len(packed_cells(cells)) if tables.geometry.compact else cells.nbytes)
    if tables.has_carried and stripe.carried is not None:
        size += len(carried_bytes(stripe.carried))
        size += sum(_chunk_bytes(array, values) for array, values in tables.carried_chunks(stripe.carried))
    return size


def _chunk_bytes(array: Array, values: np.ndarray) -> int:
    if array.dtype == TEXT:
        from micefleet.store import zarr_format

        return len(zarr_format.encode(array, values))
    room, cells = array.buffer()
    cells[: len(values)] = as_held(values)
    return len(array.encoded(room))


def _unrounded_columns(plan: Plan) -> list[str]:
    return [
        name
        for name, step in plan.steps.items()
        if not (
            method_named(step.target.method).uses_donors
            or step.target.column.step
            or step.target.column.categorical
        )
    ]


def _likelihood_scores(step: Step) -> int:
    target = step.target
    if method_named(target.method).linear:
        return len(target.response.spikes) if target.response else 0
    return len(target.column.levels) - 1 if target.column.kind == "nominal" else 1


def _curvature_bytes(step: Step) -> int:
    """At most, of the Hessians that a checkpoint keeps for a step's likelihood and its group effects."""
    sizes = [_likelihood_scores(step) * len(step.slots), *[len(step.slots)] * len(step.effects)]
    return sum(8 * size**2 for size in sizes if step.target.margin.observed > ROWS_PER_KEPT_PARAMETER * size)


def record_bytes(tables: CompletedTables, prepared: Prepared, sweeps: int) -> int:
    """Roughly, of all that does not grow with the rows of a stripe: the plan, logs and metadata."""
    plan, arrays = prepared.plan, len(tables.arrays) + len(tables.masks) + tables.m * _LOG_ARRAYS
    steps = plan.steps.values()
    parameters = sum(len(step.slots) * max(_likelihood_scores(step), 1) for step in steps)
    rounds = 1 + blind_rounds(plan, steps) + sweeps
    chain = rounds * (_UPDATE_BYTES * len(steps) + _PARAMETER_BYTES * parameters) + _MODEL_BYTES * parameters
    chain += 8 * plan.design.width**2 * (1 + len(plan.tracked_gaps)) + sum(map(_curvature_bytes, steps))
    described = _ARRAY_BYTES * arrays + _COLUMN_BYTES * len(plan.schema.columns)
    described += _LABEL_COPIES * sum(len(json.dumps(each.attributes)) for each in tables.arrays.values())
    return record_size(prepared.to_record()) + described + tables.m * chain
