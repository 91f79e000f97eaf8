import pytest

import micefleet
from benchmarks import tables
from benchmarks.convergence import alarms, slow_pair, well_mixed


def test_false_alarms_stay_under_five_percent():
    assert (
        max(alarms((well_mixed(400, 3, 0.3, seed) for seed in range(3)), chains=16, subsets=20).values()) < 5
    )


@pytest.mark.slow
def test_false_alarms_stay_under_five_percent_with_300_columns():
    assert max(alarms([well_mixed(2_000, 300, 0.1, 0)], chains=12, subsets=20).values()) < 5


@pytest.mark.parametrize("m", [1, 5])
@pytest.mark.parametrize(("rows", "seed"), [(10_000, 0), *((1_000, seed) for seed in range(6))])
def test_slow_pair_is_caught_at_ten_sweeps(m, rows, seed):
    diagnostics = micefleet.impute(slow_pair(rows, seed), m=m, sweeps=10, seed=seed).diagnostics()
    assert not diagnostics.converged
    assert "not_converged" in {finding.code for finding in diagnostics.findings}


def test_slow_pair_comes_out_right_by_default():
    run = micefleet.impute(slow_pair(4_000, 0))
    assert run.diagnostics().converged
    assert run.sweeps >= 60
    assert run.pool("y ~ x").estimate["x"] == pytest.approx(0.99, abs=0.04)
    assert run.complete(0).corr().x["y"] == pytest.approx(0.99, abs=0.006)


@pytest.mark.parametrize("rows", [500, pytest.param(100_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("shape", ["continuous", "mixed", "ordinal"])
def test_clean_tables_converge_without_findings(shape, rows):
    complete, hidden = tables.piece(tables.SHAPES[shape], rows)
    run = micefleet.impute(complete.mask(hidden), m=2)
    assert (run.sweeps, run.diagnostics().converged, run.diagnostics().findings) == (10, True, [])
