from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from statsmodels.miscmodels.ordinal_model import OrderedModel

from tests.completed import Completed, outcome_tables

FRAMES = outcome_tables()
RUN = Completed(FRAMES)
KEPT = ["estimate", "std_error"]


def clustered(groups=40, size=6):
    rng = np.random.default_rng(0)
    site, x = np.arange(groups).repeat(size), rng.standard_normal(groups * size)
    level, slope = 7 * rng.standard_normal((2, groups, 1)).repeat(size, axis=2).reshape(2, -1)
    y = level + 5 * rng.standard_normal(len(x))
    return pd.DataFrame({"site": site, "x": x, "y": y, "sloped": y + (slope + level / 2) * x})


def test_a_mixed_model_gives_the_variance_and_its_error_as_the_analysis_of_variance_does():
    table = clustered()
    pooled = Completed([table] * 2).analyze(lambda t: smf.mixedlm("y ~ 1", t, groups="site").fit())
    between, within = 6 * table.groupby("site").y.mean().var(), table.groupby("site").y.var().mean()
    expected = (between - within) / 6, (2 * between**2 / 39 + 2 * within**2 / 200) ** 0.5 / 6
    assert pooled.loc["site Var", KEPT].tolist() == pytest.approx(expected, rel=1e-3)
    assert pooled.std_error["Intercept"] == pytest.approx((between / 240) ** 0.5, rel=1e-3)


@pytest.mark.parametrize("options", [{"re_formula": "x"}, {"re_formula": "1", "vc_formula": {"v": "0 + x"}}])
def test_covariances_and_variance_components_are_scaled_too(options):
    fit = smf.mixedlm("sloped ~ x", table := clustered(), groups="site", **options).fit()
    pooled = Completed([table] * 2).analyze(lambda _: fit)
    expected = [*fit.fe_params, *fit.cov_re.to_numpy()[np.tril_indices(fit.k_re)], *fit.vcomp]
    assert pooled.estimate.to_dict() == pytest.approx(dict(zip(fit.params.index, expected, strict=True)))


def test_a_cox_model_keeps_its_names_and_gives_hazard_ratios():
    def cox(table):
        return smf.phreg("Q('odd name') ~ x + g", table, status=table.event).fit()

    logs, ratios = RUN.analyze(cox), RUN.analyze(cox, exponentiate=True)
    assert list(logs.index) == ["g[T.b]", "g[T.c]", "x"]
    assert logs.estimate["x"] == pytest.approx(np.mean([cox(each).params[2] for each in FRAMES]))
    moved = ["estimate", "ci_low", "ci_high"]
    pd.testing.assert_frame_equal(ratios, logs.assign(**np.exp(logs[moved])))


def test_an_ordered_model_gives_thresholds():
    pooled = RUN.analyze(
        lambda t: OrderedModel(t.grade, t[["x", "z"]], distr="logit").fit(method="newton", disp=False)
    )
    assert list(pooled.index) == ["x", "z", "low/mid", "mid/top"]
    np.testing.assert_allclose(pooled[KEPT], RUN.pool("grade ~ x + z", "ordinal")[KEPT], rtol=1e-3)


def test_the_equations_of_a_multinomial_model_are_named_by_level():
    pooled = RUN.analyze(lambda t: sm.MNLogit(t.g, sm.add_constant(t.x)).fit(disp=False))
    assert list(pooled.index) == [("b", "const"), ("b", "x"), ("c", "const"), ("c", "x")]
    np.testing.assert_allclose(pooled[KEPT], RUN.pool("g ~ x", "multinomial")[KEPT], rtol=1e-5)


def test_a_fit_to_bare_arrays_has_numbered_terms():
    assert list(RUN.analyze(lambda t: sm.OLS(t.y.to_numpy(), t[["x", "z"]].to_numpy()).fit()).index) == [0, 1]


def test_a_fit_with_the_summary_of_lifelines():
    def fit(table):
        summary = pd.DataFrame({"coef": table.x.mean(), "se(coef)": table.x.sem()}, index=["Intercept"])
        return SimpleNamespace(summary=summary)

    np.testing.assert_allclose(RUN.analyze(fit, df_complete=399), RUN.pool("x ~ 1"))
