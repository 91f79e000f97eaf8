"""Read the evidence for diagnostics from a store: the logs of a few chains, and the first few blocks."""

import json
import math

import numpy as np

from micefleet.diagnostics.convergence import Verdict
from micefleet.diagnostics.evidence import Evidence
from micefleet.diagnostics.misfit import CHECKED_ROWS
from micefleet.methods import Draw
from micefleet.run.stored import StoredRun
from micefleet.sampler.block import Block, Memory, Observed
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
    numbers = range(math.ceil(share * geometry.blocks))
    cells = ObservedCells(run.store, plan.schema, geometry)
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
        {name: Draw(**draw) for name, draw in record["draws"].items()},
        sample,
        {name: np.array([chain[name] for chain in chains]) for name in plan.steps},
    )


def _last_events(run: StoredRun) -> dict[str, list[dict[str, str]]]:
    events: dict[str, list[dict[str, str]]] = {name: [] for name in run.plan.steps}
    for chain in range(run.m if events else 0):
        for own, text in zip(
            events.values(), read_vector(run.store, f"audit/{chain}/events")[-len(events) :], strict=True
        ):
            own.append(json.loads(text) if text else {})
    return events
