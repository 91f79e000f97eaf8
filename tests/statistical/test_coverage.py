"""A quick subset of the validity study. With 80% missing, a lost parameter draw shows in few replicates."""

from dataclasses import replace

import numpy as np
import pytest

import micefleet
from benchmarks.validity.analysis import fit_all, summarise
from benchmarks.validity.cells import CELLS, MCAR, M
from benchmarks.validity.imputers import with_micefleet
from micefleet.numerics.linalg import Cholesky

REPLICATES = 60
LEAST_COVERAGE = 0.85
"""About three Monte Carlo standard errors under 95%."""


def mostly_missing(name):
    cell = CELLS[name]
    return replace(cell, rows=400, missing=0.8, selection=MCAR, estimands=cell.estimands[:2])


def study(cell):
    return summarise(cell, fit_all(cell, with_micefleet(cell, range(REPLICATES))))


@pytest.mark.parametrize("name", ["norm-mar-blocks", "pmm-mar", "logreg-mar", "polr-mar", "polyreg-mar"])
def test_intervals_cover_and_estimates_are_unbiased(name):
    results = study(mostly_missing(name))
    assert results.coverage.mean() >= LEAST_COVERAGE
    assert results.bias_in_se.abs().max() < 0.5


@pytest.mark.parametrize("name", ["norm-mar", "polyreg-mar"])
def test_coverage_fails_without_the_parameter_draw(name, monkeypatch):
    monkeypatch.setattr(Cholesky, "deviate", lambda factor, rng: np.zeros(factor.size))
    assert study(mostly_missing(name)).coverage.mean() < LEAST_COVERAGE


def test_matching_follows_gaps_that_depend_on_a_predictor():
    assert study(CELLS["pmm-strong"]).bias_in_se.abs().max() < 0.5


@pytest.mark.parametrize("method", ["pmm", "norm"])
def test_a_declared_analysis_that_fits_closely_is_unbiased_in_a_large_table(method):
    cell = replace(CELLS["declared-tight"], rows=60_000)
    run = micefleet.impute(cell.draw(0), m=2, sweeps=15, methods={"continuous": method}, **cell.settings)
    assert run.pool("y ~ x * z").estimate["x"] == pytest.approx(1, abs=0.002)


def test_the_study_analyses_tables_as_pool_does():
    cell = CELLS["logreg-mar"]
    fits = fit_all(cell, with_micefleet(cell, [0]))[0, cell.estimands.index("y=b ~ x + z")]
    own = micefleet.pool_estimates(fits[0, :, None], fits[1, :, None]).iloc[0]
    run = micefleet.impute(cell.draw(0), m=M, sweeps=cell.sweeps, seed=0)
    pooled = run.pool("y ~ x + z", family="binomial").loc["x"]
    assert (own.estimate, own.std_error) == pytest.approx((pooled.estimate, pooled.std_error), rel=1e-4)
