import numpy as np
import pandas as pd
import pytest

import micefleet
from micefleet.sampler.gap_products import GapProducts
from tests.runs import assert_same_run


@pytest.fixture(scope="module")
def table():
    """Wide, with a curve, a category and a derived column, whose cells change with those of other columns."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.standard_normal((24_000, 66)) + rng.standard_normal((24_000, 1))).add_prefix("x")
    table = table.assign(x1=table.x1 + table.x0**2, side=np.where(table.x2 > 0, "left", "right"))
    table = table.mask(rng.random(table.shape) < np.where(np.arange(67) % 64 < 4, 0.1, 0))
    return table.assign(twice=2 * table.x3)


@pytest.fixture(autouse=True)
def untracked(monkeypatch):
    """Few columns have gaps, so that the runs are short."""
    monkeypatch.setattr("micefleet.sampler.plan.can_track", lambda columns, width: False)


def impute(table, **settings):
    columns = {"twice": {"derive": "2 * x3"}}
    return micefleet.impute(table, m=2, sweeps=2, columns=columns, block_rows=12_000, **settings)


def test_they_are_the_cross_products_of_the_gaps_in_every_update(table, monkeypatch):
    errors, over = [], GapProducts.over

    def checked(self, name, gaps):
        found = over(self, name, gaps)
        errors.append(np.abs(found - gaps.gram()).max() / np.abs(found).max())
        return found

    monkeypatch.setattr(GapProducts, "over", checked)
    assert "square(x0)" in impute(table).summary()
    assert len(errors) > 20
    assert max(errors) < 5e-7


def test_they_do_not_depend_on_the_chain_that_came_first(table, tmp_path):
    run = impute(table, out=tmp_path)
    assert run.verify(1).problems == []
    assert_same_run(impute(table, cluster={"placement": "spread"}), run)


def test_a_wide_table_with_a_one_hot_set_keeps_its_rule():
    rng = np.random.default_rng(0)
    numbers = pd.DataFrame(rng.standard_normal((1200, 160))).add_prefix("x")
    flags = pd.DataFrame(np.eye(4)[rng.integers(4, size=1200)]).add_prefix("is")
    table = numbers.join(flags.mask(rng.random(flags.shape) < 0.2))
    assert (micefleet.impute(table, m=1, sweeps=1).complete(0)[list(flags)].sum(axis=1) == 1).all()
