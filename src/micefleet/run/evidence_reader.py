"""Read the evidence for diagnostics from a store: the logs of a few chains, and the first few blocks."""

import json
import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from micefleet.cluster.placement import PlacedBlocks
from micefleet.cluster.revisit import revisit
from micefleet.diagnostics.convergence import Verdict
from micefleet.diagnostics.evidence import Evidence
from micefleet.diagnostics.misfit import CHECKED_ROWS
from micefleet.methods import Draw, Record
from micefleet.run.stored_run import StoredRun
from micefleet.sampler.block import Block, Memory, Observed
from micefleet.sampler.chain import Chain
from micefleet.store import migration
from micefleet.store.arrays import read_vector
from micefleet.store.observed import ObservedCells

_CHAINS = 5
_SAMPLE_BYTES = 128 << 20
# Imputed values come from as many chains as it takes to complete this many rows.
_COMPLETED_ROWS = 100_000


def gather(run: StoredRun) -> Evidence:
    logs = [run.log(chain) for chain in range(min(run.m, _CHAINS))]
    plan, geometry, space = run.plan, run.spec.geometry, Memory()
    fewest = min((plan.margins[name].observed for name in plan.steps), default=geometry.rows)
    row_bytes = plan.design.row_bytes + 24 * len(plan.rules)
    share = min(CHECKED_ROWS / fewest, _SAMPLE_BYTES / row_bytes / geometry.rows, 1)
    numbers = range(math.ceil(share * plan.blocks))
    cells = ObservedCells(run.store, plan.table, geometry)
    parts = cells.load(plan, numbers, [space] * len(numbers), lambda: None)

    record, blocks, chains = run.checkpoint(0).record(), [Block(plan, part, space) for part in parts], []
    rows = sum(len(part.identities) for part in parts)
    for chain in range(min(len(logs), math.ceil(_COMPLETED_ROWS / rows))):
        checkpoint = run.checkpoint(chain)
        checkpoint.read_cells((checkpoint.record() if chain else record)["parts"], blocks)
        chains.append(
            {name: np.concatenate([each.imputed[name] for each in blocks]) for name in plan.incomplete}
        )

    values = {name: np.concatenate([part.values[name] for part in parts]) for name in parts[0].values}
    identities = np.concatenate([part.identities for part in parts])
    sample = Block(plan, Observed.of(plan, 0, identities, values, space), space)
    sample.imputed = chains[0]
    sample.encode()
    return Evidence(
        plan,
        Verdict(**run.manifest["convergence"]),
        _last_events(run),
        logs,
        _last_models(run, record, logs[0]),
        sample,
        {name: np.array([chain[name] for chain in chains]) for name in plan.column_steps},
    )


def _last_models(run: StoredRun, record: Record, log: Record) -> dict[str, Draw]:
    """Of the first chain. A checkpoint of format 1 has none that can be read, so they are fitted again."""
    if record["draws"] or not run.plan.steps:
        return {name: Draw(**draw) for name, draw in record["draws"].items()}
    methods = {model["column"]: model["method"] for model in (log["models"][each] for each in log["model"])}
    with run.workers() as workers:
        task = partial(_refit, run.sweeps, methods)
        (draws,) = revisit(run.store, run.spec, run.plan, workers, [0], task, run.sweeps, own_plan=False)
    return draws


def _refit(sweep: int, methods: dict[str, str], chain: Chain, blocks: PlacedBlocks) -> dict[str, Draw]:
    """By the `methods` that the log ends with, so that the parameters are those that it names."""
    return {
        name: chain.fit(
            replace(step, target=replace(step.target, method=methods[name], named=True)), sweep
        ).draw
        for name, step in chain.plan.steps.items()
    }


def _last_events(run: StoredRun) -> dict[str, list[dict[str, Any]]]:
    events: dict[str, list[dict[str, Any]]] = {name: [] for name in run.plan.steps}
    for chain in range(run.m if events else 0):
        for own, text in zip(
            events.values(), read_vector(run.store, f"audit/{chain}/events")[-len(events) :], strict=True
        ):
            own.append(migration.events(json.loads(text)) if text else {})
    return events
