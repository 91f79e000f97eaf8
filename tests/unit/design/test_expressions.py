import pickle

import numpy as np
import pandas as pd
import pytest

from micefleet.design.expressions import Expression
from micefleet.errors import InputError
from micefleet.schema import Column, Schema
from tests.completed import schema_of, working

NAN = np.nan
PAIN = pd.CategoricalDtype(["none", "mild", "severe"], ordered=True)
TABLE = pd.DataFrame(
    {
        "x": [1.0, 4.0, -2.0, NAN],
        "single": np.float32([0.1, 0.2, 0.3, 0.1]),
        "smoker": pd.Categorical(["yes", "no", None, "no"]),
        "partner": pd.Categorical(["yes", "yes", "no", "no"], ["yes", "no", "unsure"]),
        "pain": pd.Series(["none", "mild", "severe", None], dtype=PAIN),
        "before": pd.Series(["mild"] * 4, dtype=PAIN),
        "dose": pd.Categorical([10, 20, 50, None]),
        "flag": [True, False, True, False],
        "visit": pd.to_datetime(["2024-01-30", "2024-01-31", "2024-02-01", None]).as_unit("ns"),
        "patient": list("abcd"),
    }
)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-x ** 2 + 10 / 4", [1.5, -13.5, -1.5, NAN]),
        ("sqrt(x)", [1, 2, NAN, NAN]),
        ("x / 0", [np.inf, np.inf, -np.inf, NAN]),
        ("9 ** 9 ** 9", np.inf),
        ("max(x, 0, 2) + min(x, 0)", [2, 4, 0, NAN]),
        ("round(x / 3, 1)", [0.3, 1.3, -0.7, NAN]),
        ("0 < x <= 1", [1, 0, 0, NAN]),
        ("x not in [1, -2]", [0, 1, 0, NAN]),
        ("single == 0.1", [1, 0, 0, 1]),
        ("smoker == 'yes'", [1, 0, NAN, 0]),
        ("smoker == partner", [1, 0, NAN, 1]),
        ("smoker == 'yes' and x > 0", [1, 0, 0, 0]),
        ("smoker == 'no' or x > 0", [1, 1, NAN, 1]),
        ("not flag", [0, 1, 0, 1]),
        ("flag == true", [1, 0, 1, 0]),
        ("pain >= 'mild'", [0, 1, 1, NAN]),
        ("'mild' > pain", [1, 0, 0, NAN]),
        ("pain > before", [0, 0, 1, NAN]),
        ("pain in ['none', 'severe']", [1, 0, 1, NAN]),
        ("dose * 2 + flag", [21, 40, 101, NAN]),
        ("dose > 15", [0, 1, 1, NAN]),
        ("dose == 20", [0, 1, 0, NAN]),
        ("where(flag, x, 7)", [1, 7, -2, 7]),
        ("visit == date('2024-01-31')", [0, 1, 0, NAN]),
        ("visit >= '2024-01-31'", [0, 1, 1, NAN]),
        ("(visit - date('2024-01-30T01:00+01:00')) / 86400", [0, 1, 2, NAN]),
    ],
)
def test_values(text, expected):
    expression = pickle.loads(pickle.dumps(Expression.bind(text, schema_of(TABLE))))
    values = working(TABLE)
    result = expression.evaluate({name: values[name] for name in expression.columns})
    assert result.dtype == np.float64
    np.testing.assert_allclose(result, expected, atol=1e-9)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("smokr == 'yes'", "did you mean 'smoker'"),
        ("smoker == 'Yes'", "no level 'Yes'; did you mean 'yes'"),
        ("dose == 15", "no level 15"),
        ("partner > 'no'", "no order"),
        ("smoker + 1", "holds labels"),
        ("x == 'high'", "not a number"),
        ("patient == 'a'", "carried through"),
        ("visit > date('31/01/2024')", "not a date"),
        ("x in 3", "needs a list"),
    ],
)
def test_faults_are_found_when_binding(text, cause):
    with pytest.raises(InputError, match=cause):
        Expression.bind(text, schema_of(TABLE))


def test_integers_beyond_float64_compare_exactly():
    schema = Schema((Column("n", "count", "int64", origin=2**60),), 2)
    assert Expression.bind(f"n > {2**60 + 1}", schema).evaluate({"n": np.array([1.0, 2.0])}).tolist() == [
        0,
        1,
    ]
