import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from formulaic import model_matrix
from statsmodels.miscmodels.ordinal_model import OrderedModel

from tests.completed import Completed, outcome_tables

FRAMES = outcome_tables()
RUN = Completed(FRAMES)
COLUMNS = ["estimate", "std_error", "df", "p_value", "fmi"]
RIGHT = "x * h + g + log(x) + I(z ** 2)"
QUIET = {"disp": False, "method": "newton"}


def fitted(model, formula, table, **options):
    outcome, design = model_matrix(formula, table)
    return model(pd.DataFrame(outcome).iloc[:, 0], pd.DataFrame(design)).fit(**options)


def assert_same(ours, theirs, rtol=1e-7):
    pd.testing.assert_frame_equal(ours[COLUMNS], theirs.loc[ours.index, COLUMNS], rtol=rtol, atol=1e-12)


@pytest.mark.parametrize("right", [RIGHT, "0 + g + x", "1", "bs(z, df=5) + C(k)"])
@pytest.mark.parametrize("robust", [False, True])
def test_gaussian(right, robust):
    theirs = RUN.analyze(
        lambda table: fitted(sm.OLS, f"y ~ {right}", table, cov_type="HC1" if robust else "nonrobust")
    )
    assert_same(RUN.pool(f"y ~ {right}", robust=robust), theirs)


@pytest.mark.parametrize("right", [RIGHT, "0 + g + x", "1"])
@pytest.mark.parametrize(
    ("family", "outcome", "model"), [("binomial", "event", sm.Logit), ("poisson", "count", sm.Poisson)]
)
def test_binomial_and_poisson(family, outcome, model, right):
    formula = f"{outcome} ~ {right}"
    assert_same(RUN.pool(formula, family), RUN.analyze(lambda table: fitted(model, formula, table, **QUIET)))


def multinomial(right, table, **options):
    return fitted(sm.MNLogit, f"code ~ {right}", table.assign(code=table.grade.cat.codes), **QUIET, **options)


@pytest.mark.parametrize("robust", [False, True])
def test_multinomial(robust):
    ours = RUN.pool("grade ~ g + x", "multinomial", robust=robust)
    rows, size = len(FRAMES[0]), len(ours)

    def estimates(table):
        fit = multinomial("g + x", table, cov_type="HC0" if robust else "nonrobust")
        return fit.params.unstack(), fit.bse.unstack() ** 2 * (rows / (rows - size) if robust else 1)

    assert list(ours.index[3:5]) == ["mid:x", "top:Intercept"]
    assert_same(ours, RUN.analyze(estimates, df_complete=rows - size).set_axis(ours.index))


def ordinal(columns, table):
    return OrderedModel(table.grade, table[columns], distr="logit").fit(**QUIET)


def test_ordinal():
    ours, fits = RUN.pool("grade ~ x + z", "ordinal"), [ordinal(["x", "z"], table) for table in FRAMES]
    thresholds = np.mean([fit.model.transform_threshold_params(fit.params)[1:-1] for fit in fits], axis=0)
    np.testing.assert_allclose(ours["estimate"][["low|mid", "mid|top"]], thresholds, atol=1e-6)
    assert_same(ours.iloc[:2], RUN.analyze(lambda _: fits.pop()), rtol=1e-4)


def test_with_equal_tables_d3_is_the_likelihood_ratio_test():
    table, run = FRAMES[0], Completed(FRAMES[:1] * 2)
    for family, k, gain in [
        ("ordinal", 1, ordinal(["x", "z"], table).llf - ordinal(["x"], table).llf),
        ("multinomial", 2, multinomial("x + z", table).llf - multinomial("x", table).llf),
    ]:
        result = run.compare("grade ~ x + z", "grade ~ x", family, method="D3")
        assert result[["statistic", "df1", "riv"]].tolist() == pytest.approx([2 * gain / k, k, 0])


def test_with_equal_tables_d1_is_the_f_test_even_of_a_line_within_a_spline():
    larger, smaller = "y ~ g + bs(x, df=5)", "y ~ x"
    statistic, _, k = fitted(sm.OLS, larger, FRAMES[0]).compare_f_test(fitted(sm.OLS, smaller, FRAMES[0]))
    result = Completed(FRAMES[:1] * 2).compare(larger, smaller)
    assert result[["statistic", "df1"]].tolist() == pytest.approx([statistic, k])
