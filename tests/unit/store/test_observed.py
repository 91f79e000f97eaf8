import numpy as np
import pandas as pd
import pytest

import micefleet
from micefleet.sampler.block import Memory
from micefleet.store.observed import ObservedCells

ROWS = 6_001


def table_of(columns):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((ROWS, 1)) + 0.01 * rng.standard_normal((ROWS, columns))
    return pd.DataFrame(values).add_prefix("x").mask(rng.random(values.shape) < 0.2).assign(x=values[:, 0])


def blocks_of(run):
    stored = run._stored
    geometry = stored.spec.geometry
    cells = ObservedCells(stored.store, stored.plan.schema, geometry)
    return cells.load(stored.plan, range(geometry.blocks), [Memory()] * geometry.blocks, lambda: None)


def test_rows_with_like_gaps_stand_together():
    for block in blocks_of(micefleet.impute(table_of(4), m=1, sweeps=1, block_rows=2_000)):
        runs = [1 + np.count_nonzero(np.diff(rows) > 1) for rows in block.gaps.values()]
        assert runs == [1, 1, 2, 4]


@pytest.mark.parametrize("columns", [4, 40])
def test_grouped_rows_keep_their_values_and_get_their_own_draws(columns):
    table = table_of(columns)
    run = micefleet.impute(table, m=1, sweeps=2, block_rows=2_000, methods={"continuous": "norm"})
    blocks, completed = blocks_of(run), run.complete(0)
    assert sorted(np.concatenate([block.identities for block in blocks])) == list(range(ROWS))
    for block in blocks:
        np.testing.assert_array_equal(block.values["x3"], table.x3[block.identities])
    pd.testing.assert_frame_equal(completed.mask(table.isna()), table)
    assert completed.sub(table.x, axis=0).abs().max().max() < 0.1
    assert run.verify().ok
