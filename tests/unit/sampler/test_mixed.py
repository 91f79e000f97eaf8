import numpy as np
import pandas as pd
import pytest

import micefleet
from micefleet.sampler.block import Block, Memory
from micefleet.sampler.mixed import GroupTotals, MixedModel, MixedRows, with_spread_within
from micefleet.store.observed import ObservedCells


@pytest.mark.parametrize("groups", [["pupil"], ["school", "pupil"]])
def test_group_totals_give_the_sums_that_the_rows_do(groups):
    rng = np.random.default_rng(0)
    pupil, x = rng.integers(0, 300, 1000), rng.standard_normal(1000)
    y = x + rng.standard_normal(300)[pupil] + rng.standard_normal(1000)
    table = pd.DataFrame({"pupil": pupil, "school": pupil // 9, "x": x, "y": np.where(x > 0.5, np.nan, y)})
    stored = micefleet.impute(table[[*groups, "x", "y"]], m=1, groups=groups, discover=[])._stored
    plan, space = stored.plan, Memory()
    (observed,) = ObservedCells(stored.store, plan.table, stored.spec.geometry).load(
        plan, range(1), [space], bool
    )
    (block := Block(plan, observed, space)).encode()
    (effect,), slots = plan.steps["y"].effects, plan.steps["y"].slots[:-1]
    model = MixedModel(effect, "y", slots, False, rng.normal(size=len(slots)), effect.variances.start(1.0))

    plain = block.cases("y", np.append(slots, effect.own)).matrix.gram()
    quick = with_spread_within(GroupTotals(model, block, True).sums(), model, plain)
    rows, count = MixedRows(model, block, True).sums(curvature=True), len(model.parameters) + 1
    assert quick.cross == pytest.approx(rows.cross, rel=1e-4, abs=1e-3)
    assert quick.information[0, 1:count] == pytest.approx(rows.information[0, 1:count], rel=1e-3)
    gradient = MixedRows(model, block, True).sums(curvature=False).cross
    assert gradient[-1, :-1] == pytest.approx(rows.cross[-1, :-1], rel=1e-4, abs=1e-3)
