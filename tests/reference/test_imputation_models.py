"""The models that impute, fitted over several blocks, against statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from statsmodels.miscmodels.ordinal_model import OrderedModel

import micefleet
from tests.tables import hide, linear_table, without_prior

FORMULA = "y ~ x + z + g"


def fit(method, kind, make_target, rows=3000, **settings):
    """The last fitted parameters, and the rows that they were fitted on."""
    table, rng = linear_table(rows), np.random.default_rng(5)
    table["g"] = pd.Categorical(rng.choice(["a", "b", "c"], rows))
    table["y"] = make_target(table.y + (table.g == "b") + rng.logistic(size=rows), rng)
    table["x"] = 40 + 7 * table.x
    table = hide(table, **settings)
    columns = {"y": {"kind": kind, "method": method}}
    run = micefleet.impute(table, m=1, sweeps=3, columns=columns, block_rows=rows // 7)
    return pd.Series(run.audit().fitted.iloc[-1]), run.complete(0)[table.y.notna()]


def levels(latent, rng):
    return np.digitize(latent, [0, 1, 2.5]).astype(float)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours[theirs.index], theirs, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("share", [0.2, 0.7])
def test_norm(share):
    ours, rows = fit("norm", "continuous", lambda latent, rng: latent, share=share)
    theirs = smf.ols(FORMULA, rows).fit()
    assert_close(ours, theirs.params)
    assert ours["sigma"] == pytest.approx(theirs.scale**0.5, rel=1e-6)


def test_logreg(monkeypatch):
    without_prior(monkeypatch)
    ours, rows = fit("logreg", "binary", lambda latent, rng: (latent > 1) * 1.0)
    assert_close(ours, smf.logit(FORMULA, rows).fit(disp=0).params)


def test_polyreg(monkeypatch):
    without_prior(monkeypatch)
    ours, rows = fit("polyreg", "nominal", levels)
    theirs = smf.mnlogit(FORMULA, rows).fit(disp=0).params
    for number, level in enumerate(dict.fromkeys(name.partition(":")[0] for name in ours.index)):
        assert_close(ours, theirs[number].add_prefix(f"{level}:"))


def test_polr(monkeypatch):
    without_prior(monkeypatch)
    ours, rows = fit("polr", "ordinal", levels)
    model = OrderedModel.from_formula(FORMULA, rows.assign(x=rows.x - 40), distr="logit")
    theirs = model.fit(method="newton", disp=0).params
    assert_close(ours, theirs[:4])
    np.testing.assert_allclose(
        ours[4:] - 40 * ours["x"], model.transform_threshold_params(theirs)[1:-1], atol=1e-6
    )


def counts(latent, rng):
    return rng.poisson(np.exp(latent / 3)).astype(float)


def test_poisson(monkeypatch):
    without_prior(monkeypatch)
    ours, rows = fit("poisson", "count", counts)
    assert_close(ours, smf.poisson(FORMULA, rows).fit(disp=0).params)


def test_negbin():
    ours, rows = fit("negbin", "count", counts)
    theirs = smf.negativebinomial(FORMULA, rows).fit(disp=0, maxiter=200)
    ours["alpha"] = np.exp(-ours["log(size)"])
    assert (abs(ours[theirs.params.index] - theirs.params) < 0.1 * theirs.bse).all()


@pytest.mark.parametrize("method", ["norm", "logreg"])
def test_the_shortcuts_of_large_tables_end_within_a_tenth_of_a_standard_error(method):
    """A sample starts the fit, an old Hessian steers it, and some sums are in float32."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.standard_normal((150_000, 1)) + rng.standard_normal((150_000, 14))).add_prefix(
        "c"
    )
    table["y"] = table.c0 - table.c1 / 2 + rng.logistic(size=len(table))
    table = hide(
        table if method == "norm" else table.assign(y=(table.y > 0) * 1.0), columns=["c0", "c1", "y"]
    )
    run = micefleet.impute(table, m=1, sweeps=4, columns={"y": {"method": method}})
    formula = "y ~ " + " + ".join(table.columns[:-1])
    rows = run.complete(0)[table.y.notna()]
    theirs = smf.ols(formula, rows).fit() if method == "norm" else smf.logit(formula, rows).fit(disp=0)
    assert (
        abs(pd.Series(run.audit().fitted.iloc[-1])[theirs.params.index] - theirs.params) < 0.1 * theirs.bse
    ).all()
