import pickle

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils import estimator_checks

from micefleet import InputError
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


def test_an_empty_column_is_refused():
    with pytest.raises(InputError, match="'b' has no observed value"):
        MiceImputer().fit(pd.DataFrame({"a": [1.0, 2.0], "b": np.nan}))
