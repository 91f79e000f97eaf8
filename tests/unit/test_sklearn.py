import pickle

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils import estimator_checks

from micefleet.demo import clinic_table
from micefleet.sklearn import MiceImputer

TABLE = clinic_table(600).set_index("patient").astype({"clinic": object}).dropna(subset="sbp")
X, Y = TABLE.drop(columns="sbp"), TABLE.sbp


@estimator_checks.parametrize_with_checks([MiceImputer(sweeps=1)])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize(
    "name",
    [
        "check_set_output_transform",
        "check_set_output_transform_pandas",
        "check_global_output_transform_pandas",
        "check_set_output_transform_polars",
        "check_dataframe_column_names_consistency",
        "check_transformer_get_feature_names_out_pandas",
    ],
)
def test_scikit_learns_checks_of_frames(name):
    getattr(estimator_checks, name)("MiceImputer", MiceImputer(sweeps=1))


def test_a_pipeline_with_mixed_dtypes():
    encoder = make_column_transformer(
        (OneHotEncoder(drop="first"), ["clinic", "smoker", "pain"]), remainder="passthrough"
    )
    model = make_pipeline(MiceImputer(sweeps=2).set_output(transform="pandas"), encoder, LinearRegression())
    assert cross_val_score(model, X, Y, cv=2, error_score="raise").min() > 0.5


def test_dtypes_index_and_observed_cells_survive_a_pickle():
    imputer = MiceImputer(sweeps=2).set_output(transform="pandas").fit(X[:300])
    filled = imputer.transform(X[300:])
    assert not filled.isna().any().any()
    assert_frame_equal(filled.mask(X[300:].isna()), X[300:])
    assert_frame_equal(pickle.loads(pickle.dumps(imputer)).transform(X[400:]), filled[100:])
    assert not imputer.set_params(random_state=1).fit(X[:300]).transform(X[300:]).equals(filled)


def test_a_counter_is_filled_and_copies_get_their_own_draws():
    rows = np.column_stack([np.arange(200.0), np.random.default_rng(0).standard_normal(200)])
    filled = MiceImputer(sweeps=1).fit(rows).transform(np.full((30, 2), np.nan))
    assert np.isfinite(filled).all() and len(np.unique(filled[:, 0])) > 15


@pytest.mark.filterwarnings("ignore:.*features without any observed")
@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("empty", [[1], [0, 1, 2]])
def test_empty_features_fare_as_in_scikit_learns_imputers(keep, empty):
    train, test = np.random.default_rng(0).standard_normal((2, 30, 3))
    train[:, empty] = test[:10, empty] = np.nan
    ours, theirs = (each(keep_empty_features=keep).fit(train) for each in (MiceImputer, SimpleImputer))
    np.testing.assert_array_equal(ours.transform(test), theirs.transform(test))
    assert list(ours.get_feature_names_out(list("abc"))) == list(theirs.get_feature_names_out(list("abc")))


def test_a_dropped_feature_is_named_and_its_settings_do_no_harm():
    columns = {"bmi": {"method": "norm", "missing_codes": [-9]}, "smoker": {"exclude": ["bmi"]}}
    imputer = MiceImputer(sweeps=1, columns=columns).set_output(transform="pandas")
    with pytest.warns(UserWarning, match=r"\['bmi'\]; keep_empty_features"):
        filled = imputer.fit(X.assign(bmi=-9.0)).transform(X)
    assert list(filled) == list(X.drop(columns="bmi"))
    assert filled.notna().all().all()


@pytest.mark.parametrize(
    ("cells", "constant"),
    [
        (pd.array([3, None], "Int64"), 0),
        (pd.array([True, None], "boolean"), False),
        (pd.to_datetime(["2024-01-31", None]), pd.Timestamp(0)),
        (pd.array(["a", None], "str"), "missing_value"),
        (pd.Categorical(["a", None]), "missing_value"),
    ],
)
def test_a_kept_empty_feature_gets_a_constant_of_its_type(cells, constant):
    new = pd.DataFrame({"x": [1.5, 2.5], "odd": cells})
    imputer = MiceImputer(sweeps=1, keep_empty_features=True).set_output(transform="pandas")
    filled = imputer.fit(new.assign(odd=new.odd.mask(new.x > 0))).transform(new)
    assert filled.odd.tolist() == [cells[0], constant]
    assert filled.odd.dtype.name == new.odd.dtype.name
