import math

import numpy as np
import pandas as pd
import pytest

from micefleet.errors import InputError
from micefleet.pooling.rubin import PoolingWarning, pool_estimates

pytestmark = pytest.mark.filterwarnings("error")


def test_a_case_worked_by_hand():
    # Within 4, between 1, total 16/3, of which a quarter is due to the gaps.
    row = pool_estimates([1, 2, 3], [3, 4, 5]).iloc[0]
    expected = {"estimate": 2, "std_error": (16 / 3) ** 0.5, "df": 32, "riv": 1 / 3, "mc_error": 3**-0.5}
    assert row[list(expected)].to_dict() == pytest.approx(expected)
    assert row["fmi"] == pytest.approx(0.25 + 0.75 * 2 / 35)
    assert row["ci_high"] == pytest.approx(2 + 2.036933 * row["std_error"])
    # The upper limit of that quarter is expit(logit(0.25) + 1.96 sqrt(2/3)) = 0.6229.
    assert row["imputations_needed"] == math.ceil(1 + 200 * 0.6229**2)
    assert pool_estimates([1, 2, 3], [3, 4, 5], 17)["df"][0] == pytest.approx(
        1 / (1 / 32 + 1 / (15.3 * 0.75))
    )


def test_equal_estimates_lose_no_information():
    row = pool_estimates([0.1] * 7, [4.0] * 7, level=0.9).iloc[0]
    assert row[["estimate", "std_error", "df", "riv", "fmi"]].tolist() == [0.1, 2, math.inf, 0, 0]
    assert row["ci_high"] == pytest.approx(0.1 + 2 * 1.644854)


def test_no_variance_within_tables_leaves_no_degrees_of_freedom():
    row = pool_estimates([1, 2, 3], [0, 0, 0], 30).iloc[0]
    assert row[["df", "p_value", "ci_low", "ci_high"]].tolist() == [0, 1, -math.inf, math.inf]


def test_one_imputation_gives_an_estimate_and_a_warning():
    with pytest.warns(PoolingWarning, match="One imputation"):
        row = pool_estimates([[1.2]], [[0.25]], 30).iloc[0]
    assert row.dropna().to_dict() == {"estimate": 1.2}


def test_labelled_variances_and_covariance_matrices_are_matched_to_their_terms():
    estimates, variances = pd.DataFrame({"a": [1, 2], "b": [5, 7]}), pd.DataFrame({"b": [3, 4], "a": [1, 2]})
    expected = pool_estimates(estimates.to_numpy(), variances[["a", "b"]].to_numpy(), terms=["a", "b"])
    matrices = [pd.DataFrame(np.diag(row), row.index, row.index) for _, row in variances.iterrows()]
    for given in (variances, variances.to_dict("records"), matrices, np.array(matrices)[:, ::-1, ::-1]):
        pd.testing.assert_frame_equal(pool_estimates(estimates, given), expected)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([1, 2], [1, 2, 3]), "shape"),
        (([], []), "shape"),
        (([[1], [2, 3]], [1, 2]), "not a table of numbers"),
        (([1, np.nan], [1, 1]), "nan .* imputation 1"),
        (([1, 2], [-1, 1]), "variance -1"),
        (([1, 2], [1, 1], 0), "above zero"),
        (([{"a": 1}] * 2, [{"b": 1}] * 2), "different terms"),
    ],
)
def test_bad_input_is_refused(arguments, cause):
    with pytest.raises(InputError, match=cause):
        pool_estimates(*arguments)
