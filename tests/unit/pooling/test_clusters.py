import tracemalloc

import numpy as np
import pandas as pd
import pytest

import micefleet
from micefleet import InputError, PoolingWarning
from micefleet.pooling import group_totals
from micefleet.sampler.groups import Grouping
from micefleet.settings.job import Pooled
from tests.completed import Completed
from tests.runs import VISITS, visits_table

pytestmark = pytest.mark.filterwarnings("error::micefleet.PoolingWarning")


def schools(count, seed=0, pupils=4, visits=3):
    """Pupils are numbered afresh in each school. `w` belongs to the school, and has a slope of 1."""
    rng = np.random.default_rng(seed)
    school, pupil, _ = np.indices((count, pupils, visits)).reshape(3, -1)
    (w, effect), (x, noise) = (
        rng.standard_normal((2, count))[:, school],
        rng.standard_normal((2, len(school))),
    )
    return pd.DataFrame({"school": school, "pupil": pupil, "w": w, "x": x, "y": w + x + effect + noise})


def run_of(table, ids=("school", "pupil"), **more):
    return Completed([table] * 2, grouping=Grouping(ids, (0,) * len(ids), **more))


def test_the_outermost_groups_are_the_default_and_an_empty_list_is_none():
    table = schools(30)
    run, plain = run_of(table), Completed([table] * 2)
    for analysis in (
        lambda own, **groups: own.pool("y ~ w", **groups),
        lambda own, **groups: own.compare("y ~ w + x", "y ~ x", **groups),
        lambda own, **groups: own.means("y", **groups),
    ):
        result = analysis(run)
        assert result.equals(analysis(plain, groups="school"))
        assert result.attrs["note"] == "Standard errors are cluster-robust by 'school'."
        assert np.all(result["groups"] == 30)
        assert analysis(run, groups=[]).equals(analysis(plain))
        assert "groups" not in analysis(plain) and analysis(plain).attrs["groups"] is None


def test_too_few_groups_are_said_to_be_and_the_inner_ones_serve():
    table = schools(29)
    with pytest.warns(PoolingWarning, match="by 'pupil', since 'school' has only 29 groups"):
        assert run_of(table).pool("y ~ w")["groups"].tolist() == [29 * 4] * 2
    with pytest.warns(PoolingWarning, match="independent rows, since 'school' has only 29 groups"):
        assert run_of(table, ("school",)).means("y").equals(Completed([table] * 2).means("y"))
    with pytest.warns(PoolingWarning, match="not a series in 'x'"):
        run_of(table, (), time="x").means("y")
    assert run_of(table).means("y", groups="school")["groups"].item() == 29


def test_an_id_whose_levels_are_in_the_analysis_is_passed_over():
    table = schools(30)
    assert run_of(table).pool("y ~ x + C(school)").attrs["groups"] == "pupil"
    assert run_of(table).means("y", by="school")["groups"].tolist() == [4] * 30
    alone = run_of(table, ("school",))
    assert "independent rows, since the analysis has the levels" in alone.pool("y ~ C(school)").attrs["note"]
    for formula in ("y ~ school", "y ~ C(school > 9)", "y ~ x:C(school)"):
        assert alone.pool(formula).attrs["groups"] == "school"


def test_a_share_of_none_has_an_interval_as_wide_as_its_groups_allow():
    assert run_of(schools(30)).means("y > 99")["ci_high"].item() == pytest.approx(0.12, abs=0.01)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda run: run.pool("y ~ x", groups="shcool"), "no column 'shcool'"),
        (lambda run: run.pool("y ~ x", groups=True), "name of a column"),
        (lambda run: run.means("y", groups="one"), "'one' has 1 group"),
        (lambda run: run.compare("y ~ x", "y ~ 1", method="D3"), r"grouped by 'school'.*groups=\[\]"),
        (lambda run: run.compare("y ~ bs(x, df=5)", "y ~ 1", groups="pupil"), "more than 4 groups"),
    ],
)
def test_refusals(ask, message):
    with pytest.raises(InputError, match=message):
        ask(run_of(schools(30).assign(one=1)))


def test_intervals_cover_where_those_for_independent_rows_do_not():
    covered = []
    for seed in range(300):
        run = run_of(schools(50, seed, visits=2))
        results = [
            run.pool("y ~ w + x").loc["w"],
            run.means("y").iloc[0],
            run.pool("y ~ w + x", groups=[]).loc["w"],
        ]
        covered.append(
            [each.ci_low < truth < each.ci_high for each, truth in zip(results, (1, 0, 1), strict=True)]
        )
    slope, mean, independent = np.mean(covered, axis=0)
    assert (slope, mean) == pytest.approx((0.95, 0.95), abs=0.035)
    assert independent < 0.8


def test_totals_of_many_scattered_groups_take_bounded_memory(monkeypatch):
    monkeypatch.setattr(group_totals, "HELD_BYTES", 1 << 20)
    keys = np.random.default_rng(0).integers(0, 2**53, 100_000).astype(float)
    parts = (np.column_stack([keys[at % 50 :: 50], np.ones((2000, 31))]) for at in range(100))
    list(group_totals.joined([np.ones((1, 2))]))
    tracemalloc.start()
    found = [(len(each), set(np.unique(each[:, 1:]))) for each in group_totals.joined(parts)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(count for count, _ in found) == len(keys)
    assert all(sums == {2} for _, sums in found)
    assert peak < keys.nbytes * 32 / 3


def test_new_rows_are_clustered_by_their_own_groups():
    table = visits_table()
    run = micefleet.impute(table, m=2, sweeps=1, block_rows=400, **VISITS)
    new = table[table.clinic.isin([f"c{number}" for number in range(40)])].dropna()
    assert run.apply(new).pool("y ~ x")["groups"].tolist() == [40, 40]


@pytest.mark.parametrize(
    ("given", "groups"), [({}, "school"), ({"groups": "pupil"}, "pupil"), ({"groups": []}, None)]
)
def test_a_jobs_analysis_takes_groups(given, groups):
    assert (
        run_of(schools(30)).pool("y ~ x", **Pooled(formula="y ~ x", **given).arguments).attrs["groups"]
        == groups
    )
