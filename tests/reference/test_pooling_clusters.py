"""Cluster-robust errors against statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from formulaic import model_matrix
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.stats.sandwich_covariance import cov_cluster

import micefleet
from micefleet.pooling import clusters, group_totals
from tests.completed import Completed, outcome_tables
from tests.runs import VISITS, short_stripes, visits_table

COLUMNS = ["estimate", "std_error", "df", "p_value", "fmi"]
QUIET = {"disp": False, "method": "newton"}
SITES = np.random.default_rng(5).integers(0, 45, 400).astype(float)
SITES[::17] = np.nan
FRAMES = [frame.assign(site=SITES) for frame in outcome_tables()]
RUN = Completed(FRAMES)


def units(ids):
    """A row with no id is a group of its own."""
    codes = pd.factorize(ids)[0]
    return pd.factorize(np.where(codes < 0, -1 - np.arange(len(codes)), codes))[0]


def fitted(model, formula, table, ids, **options):
    outcome, design = map(pd.DataFrame, model_matrix(formula, table))
    keywords = {"groups": units(pd.Series(np.asarray(ids), table.index)[design.index])}
    return model(outcome.iloc[:, 0], design).fit(cov_type="cluster", cov_kwds=keywords, **options)


def assert_same(ours, run, fit, groups, rtol=1e-6):
    theirs = run.analyze(fit, df_complete=groups - 1)
    np.testing.assert_allclose(ours[COLUMNS], theirs[COLUMNS], rtol=rtol, atol=1e-12)
    assert set(ours["groups"]) == {groups}


@pytest.fixture(params=["in memory", "on disk"])
def room(request, monkeypatch):
    if request.param == "on disk":
        monkeypatch.setattr(clusters, "TASK_BYTES", 700)
        monkeypatch.setattr(group_totals, "HELD_BYTES", 500)


GROUPS = units(SITES).max() + 1


@pytest.mark.parametrize("right", ["x * h + g", "0 + g + x", "1"])
@pytest.mark.parametrize(
    ("family", "outcome", "model", "options"),
    [
        ("gaussian", "y", sm.OLS, {}),
        ("binomial", "event", sm.Logit, QUIET),
        ("poisson", "count", sm.Poisson, QUIET),
    ],
)
def test_one_score(room, family, outcome, model, options, right):
    formula = f"{outcome} ~ {right}"
    ours = RUN.pool(formula, family, groups="site")
    names = list(ours.index)

    def fit(table):
        result = fitted(model, formula, table, SITES, **options)
        return result.params[names], result.bse[names] ** 2

    assert_same(ours, RUN, fit, GROUPS)


def test_multinomial():
    def fit(table):
        design = sm.add_constant(table[["x", "z"]]).to_numpy()
        result = sm.MNLogit(table.grade.cat.codes.to_numpy(), design).fit(**QUIET)
        return result.params.T.ravel(), cov_cluster(result, units(SITES)).diagonal()

    assert_same(RUN.pool("grade ~ x + z", "multinomial", groups="site"), RUN, fit, GROUPS)


def test_ordinal():
    def fit(table):
        result = OrderedModel(table.grade, table[["x", "z"]], distr="logit").fit(**QUIET)
        return result.params.to_numpy()[:3], cov_cluster(result, units(SITES)).diagonal()[:3]

    # Its derivatives are numerical, and only its first threshold is on our scale.
    assert_same(RUN.pool("grade ~ x + z", "ordinal", groups="site").iloc[:3], RUN, fit, GROUPS, 1e-4)


def test_rows_and_groups_that_are_left_out_do_not_count(room):
    frames = [frame.assign(z=frame.z.mask((SITES < 9) | (frame.k == 1))) for frame in FRAMES]
    run, groups = Completed(frames), units(SITES[frames[0].z.notna()]).max() + 1
    with pytest.warns(micefleet.PoolingWarning, match="left out"):
        ours = run.pool("y ~ x + z", groups="site")
    assert_same(ours, run, lambda table: fitted(sm.OLS, "y ~ x + z", table, SITES), groups)


def test_with_equal_tables_d1_is_the_clustered_f_test():
    theirs = fitted(sm.OLS, "y ~ x + z + k", FRAMES[0], SITES).f_test("z = 0, k = 0")
    ours = Completed(FRAMES[:1] * 2).compare("y ~ x + z + k", "y ~ x", groups="site")
    assert ours["statistic"] == pytest.approx(theirs.fvalue, rel=1e-6)
    assert (ours["groups"], ours["df2"]) == (GROUPS, pytest.approx(theirs.df_denom, abs=2))


def test_a_mean_is_an_intercept_in_the_rows_of_its_cell(room):
    frames = [frame.assign(x=frame.x.mask(SITES < 5)) for frame in FRAMES]
    run = Completed(frames)
    ours = run.means(["x", "g", "y > 0"], by=["h", "flag"], groups="site")
    subjects = {"x": lambda own: own.x, "g[b]": lambda own: own.g == "b", "y > 0": lambda own: own.y > 0}
    for (h, flag), cell in frames[0].groupby(["h", "flag"]).groups.items():
        for term, subject in subjects.items():

            def fit(table, cell=cell, subject=subject):
                own = pd.DataFrame({"value": subject(table).astype(float)}).loc[cell]
                return fitted(sm.OLS, "value ~ 1", own, SITES[cell])

            groups = units(SITES[cell][subject(frames[0])[cell].notna()]).max() + 1
            assert_same(ours.loc[[(h, flag, term)]], run, fit, groups)


@pytest.mark.parametrize("kind", ["id", "nominal"])
@pytest.mark.parametrize("grouped", [True, False])
def test_a_run_of_several_stripes_and_blocks(monkeypatch, grouped, kind):
    short_stripes(monkeypatch)
    table = visits_table()
    settings = VISITS if grouped else {"groups": []}
    settings = settings | {"columns": VISITS["columns"] | {"clinic": {"kind": kind}}}
    run = micefleet.impute(table, m=2, sweeps=1, block_rows=400, **settings)
    assert min(run._stored.tables.stripe_count, run._stored.plan.blocks) > 3
    ids = table.clinic.fillna(table.patient.astype("string")) if grouped else table.clinic
    ours = run.pool("y ~ x + day", groups=None if grouped else "clinic")
    assert_same(ours, run, lambda own: fitted(sm.OLS, "y ~ x + day", own, ids), units(ids).max() + 1)
    assert ours.attrs["groups"] == "clinic"
