"""Subsets, quantiles, comparisons and refusals of Cox models, mixed models and surveys."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

from micefleet.errors import InputError
from micefleet.grammar import parse_formula
from tests.completed import Completed, outcome_tables

pytestmark = pytest.mark.filterwarnings("error::micefleet.PoolingWarning")
FRAMES = [frame.assign(school=np.arange(400) // 10, w=1.0 + np.arange(400) % 3) for frame in outcome_tables()]
RUN = Completed(FRAMES)


def test_special_terms_stand_anywhere_among_the_others():
    formula = parse_formula("y ~ (1 | a / b) + offset(log(t)) + x - 1 + (0 + z || c) + (u + v) ** 2")
    assert [term.ids for term in formula.random] == [("a",), ("a", "b"), ("c",)]
    assert [[factor.label for factor in product] for product in formula.predictor.expand()] == [
        ["x"], ["u"], ["v"], ["u", "v"]
    ]  # fmt: skip
    assert set(formula.columns) == set("yabtxzcuv")


def test_where_chooses_each_tables_own_rows():
    subsets = [frame[frame.x > 3] for frame in FRAMES]
    pooled = RUN.pool("y ~ z + log(x - 3)", where="x > 3")
    expected = np.mean([smf.ols("y ~ z + np.log(x - 3)", each).fit().params for each in subsets], axis=0)
    np.testing.assert_allclose(pooled.estimate, expected)
    assert pooled.attrs["rows"] == list(map(len, subsets))


def test_a_level_outside_the_subset_is_refused_with_a_remedy_that_works():
    with pytest.raises(InputError, match=r"C\(g, levels=\['a', 'b'\]\)"):
        RUN.pool("y ~ g", where="g != 'c'")
    assert len(RUN.pool("y ~ C(g, levels=['a', 'b'])", where="g != 'c'")) == 2


def test_spreads_and_quantiles_are_those_of_pandas_averaged_over_the_tables():
    shares, columns = [0, 0.1, 0.5, 0.99, 1], ["x", "count", "exp(8 * z)"]
    pooled = RUN.means([*columns, "flag"], by="g", where="z < 2", quantiles=shares)
    for name in columns:
        groups = [frame.eval(name)[frame.z < 2].groupby(frame.g) for frame in FRAMES]
        own = pooled.xs(name, level="term")
        np.testing.assert_allclose(own.sd, np.sqrt(np.mean([each.var() for each in groups], axis=0)))
        expected = np.mean([each.quantile(shares).unstack() for each in groups], axis=0)
        np.testing.assert_allclose(own[["0%", "10%", "50%", "99%", "100%"]], expected)
    assert pooled.xs("flag[True]", level="term")[["sd", "50%"]].isna().all().all()


@pytest.mark.parametrize(
    ("outcome", "family", "tail", "survey"),
    [
        ("Surv(`odd name`, event)", "cox", " + strata(h)", None),
        ("y", "gaussian", " + (1 | school)", None),
        ("event", "binomial", "", {"weights": "w", "units": "school"}),
    ],
)
def test_a_test_of_one_term_is_its_squared_t(outcome, family, tail, survey):
    run, formula = Completed(FRAMES, survey=survey), f"{outcome} ~ z + x{tail}"
    term = run.pool(formula, family).loc["x"]
    test = run.compare(formula, f"{outcome} ~ z{tail}", family)
    assert test["statistic"] == pytest.approx((term.estimate / term.std_error) ** 2)


def test_the_likelihood_ratio_of_cox_models_is_that_of_statsmodels():
    table = FRAMES[0].assign(time=FRAMES[0].x.round())
    fit = smf.phreg("time ~ z + y", table, status="event", ties="efron").fit()
    run = Completed([table, table])
    test = run.compare("Surv(time, event) ~ z + y", "Surv(time, event) ~ 1", "cox", method="D3")
    assert 2 * test["statistic"] == pytest.approx(2 * (fit.llf - fit.model.loglike(np.zeros(2))))


def test_whole_weights_give_the_estimates_of_repeated_rows():
    repeated = Completed(
        [frame.loc[frame.index.repeat(frame.w.astype(int))].reset_index() for frame in FRAMES]
    )
    weighted = Completed(FRAMES, survey={"weights": "w"}).pool("g ~ z", "multinomial")
    np.testing.assert_allclose(weighted.estimate, repeated.pool("g ~ z", "multinomial").estimate, rtol=1e-6)


def test_a_variance_at_zero_has_an_interval_and_a_groups_own_term_few_degrees_of_freedom():
    table = FRAMES[0].assign(even=FRAMES[0].school % 2)
    table["flat"] = table.y - 0.9 * table.y.groupby(table.school).transform("mean")
    table["steep"] = table.y + 3 * np.sin(table.school)
    run = Completed([table, table])
    variance = run.pool("flat ~ 1 + (1 | school)").loc["var(Intercept | school)"]
    assert variance.ci_low == 0 and variance.estimate < 1e-6 < 0.03 < variance.ci_high < 0.2
    assert run.pool("steep ~ even + (1 | school)").df["even"] == pytest.approx(38 * 39 / 41, rel=0.01)


def test_a_slopes_units_and_origin_change_nothing_else():
    table = FRAMES[0].assign(
        y=FRAMES[0].y + np.sin(FRAMES[0].school) * (1 + FRAMES[0].z) + np.cos(FRAMES[0].school)
    )
    table["year"] = 2000 + 10 * table.z
    near, far = (Completed([table, table]).pool(f"y ~ {x} + ({x} | school)").estimate for x in ("z", "year"))
    assert 100 * far["var(year | school)"] == pytest.approx(near["var(z | school)"], rel=1e-4)


@pytest.mark.parametrize(
    ("formula", "options", "survey", "message"),
    [
        ("y ~ z", {}, {"strata": "stratum", "units": "school"}, "lone unit of 'school' in 1 of the 2 strata"),
        ("y ~ z", {}, {"strata": "x"}, "lone unit"),
        ("y ~ z", {"groups": "school"}, {"weights": "w"}, "survey=False"),
        ("y ~ z + (1 | school)", {}, {"weights": "w"}, "cannot follow a survey"),
        ("y ~ z + (1 | x)", {}, None, "400 groups in 400 rows"),
        ("y ~ z + (1 | school) + (z | school)", {}, None, "in two random terms"),
        ("y ~ z + (1 | log(school))", {}, None, "write a random term like"),
        ("event ~ z + (1 | school)", {"family": "binomial"}, None, "need the gaussian family"),
        ("y ~ z + strata(h)", {}, None, "belongs to a Cox model"),
        ("y ~ z:offset(x)", {}, None, "out of place"),
        ("y ~ z + offset(log(z))", {}, None, "offset is not a finite number"),
        ("y ~ z", {"where": "x"}, None, "must be true or false"),
        ("y ~ z", {"where": "x < 0"}, None, "only 0 rows"),
        ("Surv(x, event) ~ z", {}, None, "go together"),
        ("Surv(x, g) ~ z", {"family": "cox"}, None, "which rows had the event"),
        ("Surv(x, event) ~ strata(h)", {"family": "cox"}, None, "nothing to estimate"),
        ("Surv(x, event) ~ I(event * 2)", {"family": "cox"}, None, "separation"),
        ("Surv(x, event) ~ h + strata(h)", {"family": "cox"}, None, "h\\[T.yes\\]"),
    ],
)
def test_refusals(formula, options, survey, message):
    frames = [frame.assign(stratum=pd.Categorical(frame.school == 0)) for frame in FRAMES]
    with pytest.raises(InputError, match=message):
        Completed(frames, survey=survey).pool(formula, **options)
