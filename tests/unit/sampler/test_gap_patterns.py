import numpy as np
import pandas as pd
import pytest

import micefleet
from micefleet.methods.base import gram_of
from micefleet.sampler.chain import Chain
from micefleet.sampler.shard import Query
from tests.runs import assert_same_run


def table_with(numbers, twin_noise=1.0):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.standard_normal((9000, numbers)) + rng.standard_normal((9000, 1))).add_prefix(
        "x"
    )
    table["x1"] = table.x0 + twin_noise * rng.standard_normal(9000)
    table["side"] = np.where(table.x2 + rng.logistic(size=9000) > 0, "left", "right")
    return table.mask(rng.random(table.shape) < 0.15).assign(known=rng.standard_normal(9000))


def impute(table, **settings):
    return micefleet.impute(table, m=1, sweeps=3, block_rows=3000, discover=[], **settings)


@pytest.fixture
def errors(monkeypatch):
    """For each fit: the matrices that the chain keeps, the error that it claims, and the true one."""
    found, cross_products = [], Chain.cross_products

    def checked(chain, name, slots, completed, precise):
        cross, claimed = cross_products(chain, name, slots, completed, precise)
        exact = chain.ask(Query(name, slots, gram_of))
        scales = np.sqrt(exact.diagonal())
        error = (np.abs(cross - exact) / np.outer(scales, scales)).max()
        found.append((len(chain.to_record()["cross"]), claimed, error))
        return cross, claimed

    monkeypatch.setattr(Chain, "cross_products", checked)
    return found


@pytest.mark.parametrize(("numbers", "settings"), [(3, {}), (7, {"fit_where": "known > -1"}), (24, {})])
def test_tracked_sums_stay_within_the_error_that_they_claim(errors, numbers, settings):
    impute(table_with(numbers), **settings)
    kept, claimed, true = np.array(errors).T
    assert len(kept) >= 4 * numbers and (kept == 1 + numbers).all()
    assert (true <= claimed).all() and claimed.max() < 1e-6


def test_a_close_fit_turns_to_exact_sums_for_good(errors):
    impute(table_with(4, twin_noise=0.002), methods={"continuous": "norm"})
    assert errors[0][0] == 5
    assert all(kept == 1 and not claimed and true < 1e-12 for kept, claimed, true in errors[-6:])


def test_they_are_the_same_in_every_placement_and_after_a_pause(tmp_path):
    table = table_with(5)
    run = impute(table, out=tmp_path / "whole")
    assert_same_run(impute(table, cluster={"placement": "spread"}), run)
    micefleet.impute(table, tmp_path / "short", m=1, sweeps=1, block_rows=3000, discover=[])
    assert_same_run(impute(table, continue_from=tmp_path / "short"), run)
