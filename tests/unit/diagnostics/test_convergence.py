import json
import subprocess
import sys
from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import micefleet
from benchmarks.convergence import well_mixed
from micefleet.diagnostics import convergence
from micefleet.diagnostics.convergence import Statistic, Trace, f_quantile, judge, judged_sweeps, split_rhat

PLAN = SimpleNamespace(exact_in_one_sweep=False, steps={"y": None}, slow_pairs={})


def chains_of(values, method="pmm"):
    """`values` has shape (chains, points, statistics), in standard errors."""
    size = values.shape[2]
    names = [str(number) for number in range(1, size)]
    return [{"y": Trace(method, [Statistic("mean")], names, own, np.ones(size), b"", 10)} for own in values]


def noise(m, size=1, seed=0):
    return np.random.default_rng(seed).standard_normal((m, 6, size))


def test_split_rhat_follows_its_definition():
    values = noise(4, 3).round(1)
    for found, own in zip(split_rhat(values), values.transpose(2, 0, 1), strict=True):
        halves = stats.norm.ppf((stats.rankdata(own) - 3 / 8) / (own.size + 1 / 4)).reshape(8, 3)
        within, between = halves.var(axis=1, ddof=1).mean(), 3 * halves.mean(axis=1).var(ddof=1)
        assert found == pytest.approx(np.sqrt((2 / 3 * within + between / 3) / within), rel=1e-4)


@pytest.mark.parametrize(("above", "below"), [(9, 20), (23, 48), (4, np.inf)])
def test_f_quantile_is_close(above, below):
    assert f_quantile(3, above, below) == pytest.approx(
        stats.f.isf(stats.norm.sf(3), above, min(below, 1e9)), rel=0.03
    )


def test_judged_sweeps_span_the_later_part_of_a_run():
    assert [judged_sweeps(each).tolist() for each in (3, 10, 200)] == [
        [2, 3],
        [5, 6, 7, 8, 9, 10],
        [75, 100, 125, 150, 175, 200],
    ]


@pytest.mark.parametrize("m", [1, 2, 5, 20])
@pytest.mark.parametrize("size", [9, 300])
def test_false_alarms_are_rare_for_any_number_of_chains_and_statistics(m, size):
    assert np.mean([not judge(chains_of(noise(m, size, seed)), PLAN).converged for seed in range(100)]) < 0.05


@pytest.mark.parametrize("m", [1, 5])
def test_drift_is_caught(m):
    values = noise(m, 3)
    values[:, :, 2] += 3 * np.arange(6)
    (failure,) = (verdict := judge(chains_of(values), PLAN)).unsettled
    assert verdict.converged is False
    assert (failure["column"], failure["statistic"], failure["check"]) == ("y", "coefficient 2", "drift")
    json.dumps(asdict(verdict), allow_nan=False)


def test_chains_that_stay_apart_are_caught_unless_their_methods_differ():
    values = noise(5) + 8 * np.arange(5)[:, None, None]
    assert judge(chains_of(values), PLAN).unsettled[0]["check"] == "R-hat"
    assert judge(chains_of(values[:2], "polr") + chains_of(values[2:], "polyreg"), PLAN).converged


def test_chains_frozen_within_a_standard_error_agree():
    assert judge(chains_of(noise(5)[:, :1].repeat(6, axis=1)), PLAN).converged


def test_chains_with_other_parameters_are_judged_on_their_values():
    steady, rising = noise(4, 3), 3 * np.arange(6)[:, None]
    for values, converged in [(steady, True), (steady + rising, False)]:
        assert judge(chains_of(values[:2]) + chains_of(values[2:, :, :2]), PLAN).converged is converged


def test_a_model_that_changes_within_a_chain_is_traced_by_its_values():
    stored = micefleet.impute(
        well_mixed(200, 2, 0.2, 0), m=1, sweeps=10, methods={"continuous": "norm"}
    )._stored
    log = stored.log(0)
    log["model"] = np.append(log["model"][:-1], len(log["models"]))
    log["models"].append(log["models"][-1] | {"method": "pmm"})
    traced = convergence.traces(log, stored.plan)
    assert [each.kind for each in traced["x0"].summaries] == ["mean", "sd", "sigma"]
    assert traced["x0"].coefficients[:2] == ["Intercept", "x1"]
    assert ([each.kind for each in traced["x1"].summaries], traced["x1"].coefficients) == (["mean", "sd"], [])
    assert traced["x0"].values[:, 0].tolist() == log["mean"][2::2][4:].tolist()


@pytest.mark.parametrize("m", [1, 3])
@pytest.mark.parametrize(("sweeps", "converged"), [(1, None), (2, None), (3, True), (4, True)])
def test_few_sweeps(m, sweeps, converged):
    run = micefleet.impute(well_mixed(300, 3, 0.1, 0), m=m, sweeps=sweeps)
    assert run.manifest["convergence"]["converged"] is converged


def test_one_incomplete_column_takes_one_sweep():
    run = micefleet.impute(well_mixed(100, 2, 0.2, 0).dropna(subset="x0"))
    assert (run.sweeps, run.manifest["convergence"]["converged"]) == (1, True)


def test_the_cap_ends_a_run_that_never_settles(monkeypatch):
    monkeypatch.setattr(convergence, "drift", lambda values, _: np.full(values.shape[2], 99.0))
    run = micefleet.impute(well_mixed(50, 2, 0.2, 0), m=1)
    assert (run.sweeps, run.diagnostics().converged) == (640, False)


AWKWARD = {
    "twins": lambda table, rng: table.x0 * 2.2,
    "rounded twins": lambda table, rng: (table.x0 * 2.2).round(1),
    "a sum": lambda table, rng: table.x0 + table.x1,
    "constant": lambda table, rng: table.x1 * 0 + 1.5,
    "one gap": lambda table, rng: pd.Series(rng.random(len(table))).drop(3),
    "a rare level": lambda table, rng: pd.Series(["rare", *rng.choice(["a", "b"], 300)]),
    "heavy tails": lambda table, rng: np.exp(3 * rng.standard_normal(len(table)) + table.x1),
}


@pytest.mark.parametrize("method", ["pmm", "norm"])
@pytest.mark.parametrize("extra", AWKWARD)
def test_awkward_columns_do_not_hold_a_run_up(extra, method):
    table = well_mixed(500, 3, 0.2, 0)
    table["extra"] = AWKWARD[extra](table, np.random.default_rng(1))
    run = micefleet.impute(table, methods={"continuous": method})
    assert run.manifest["convergence"]["converged"]
    assert run.sweeps <= 40


def test_the_verdict_imports_nothing_heavy():
    code = (
        "import sys, micefleet.diagnostics.convergence; assert not {'pandas', 'scipy.stats'} & {*sys.modules}"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
