import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest

from micefleet.errors import InputError
from tests.completed import Completed, outcome_tables

pytestmark = pytest.mark.filterwarnings("error")

FRAMES = outcome_tables()
RUN = Completed(FRAMES)
COLUMNS = ["estimate", "std_error", "riv"]


def test_means_and_shares_by_group_match_pandas():
    def by_pandas(table):
        numbers = table[["x", "odd name"]].join(pd.get_dummies(table.h).add_prefix("h[").add_suffix("]"))
        groups = (
            numbers.assign(**{"x > 4": table.x > 4}).astype(float).groupby([table.g, table.k], observed=True)
        )
        return groups.mean().stack(), groups.sem().stack() ** 2

    ours, expected = RUN.means(["x", "odd name", "h", "x > 4"], by=["g", "k"]), RUN.analyze(by_pandas)
    assert (list(ours.index), ours.index.names) == (list(expected.index), ["g", "k", "term"])
    np.testing.assert_allclose(ours[COLUMNS], expected[COLUMNS], atol=1e-12)


def test_a_mean_is_a_regression_on_the_constant_even_far_from_zero():
    run = Completed([frame.assign(x=frame.x + 1e9) for frame in FRAMES])
    np.testing.assert_allclose(run.means("x").drop(columns=["rows", "sd"]), run.pool("x ~ 1"), rtol=1e-5)
    assert run.means("x")["std_error"].item() == pytest.approx(RUN.means("x")["std_error"].item(), rel=1e-5)


@pytest.mark.parametrize("events", [0, 2, 400])
def test_shares_have_wilson_intervals(events):
    table = pd.DataFrame({"event": np.arange(400) < events})
    share = Completed([table, table]).means().loc["event[True]"]
    expected = binomtest(events, 400).proportion_ci(method="wilson")
    np.testing.assert_allclose(share[["ci_low", "ci_high"]], expected, rtol=0.01, atol=1e-12)


def test_empty_cells_and_groups_are_left_out_and_a_lone_row_has_no_error():
    table = pd.DataFrame({"x": [1, 3, np.nan, 7, 9], "g": pd.Categorical([*"aaab", None], list("abc"))})
    means = Completed([table, table]).means(by="g")
    np.testing.assert_allclose(means[["estimate", "std_error", "rows"]], [[2, 1, 2], [7, np.nan, 1]])


@pytest.mark.parametrize(
    ("columns", "by", "cause"),
    [
        ("xx", (), "did you mean 'x'"),
        ("z", "x", "distinct values"),
        ("log(z)", (), "finite"),
        ([], (), "no column"),
    ],
)
def test_bad_requests_are_refused(columns, by, cause):
    with pytest.raises(InputError, match=cause):
        RUN.means(columns, by)
