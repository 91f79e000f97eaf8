"""Chained equations as a scikit-learn transformer."""

import warnings
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn import get_config
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from micefleet import api, pipeline
from micefleet.cluster.thread_workers import ThreadWorkers
from micefleet.locations import Location
from micefleet.run import Run

_ROW = "micefleet row"


class MiceImputer(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Fill each gap with one random draw from models of the training rows.

    A DataFrame keeps its dtypes, categories and text included. An array's columns are named x0, x1 and
    so on. A row's result does not depend on the rows beside it, unless one of them is its exact copy.

    Parameters
    ----------
    sweeps, columns, methods
        As for `micefleet.impute`. By default numbers are continuous, and text is nominal.
    random_state
        The seed. Imputers with different seeds give the tables of a multiple imputation.
    keep_empty_features
        As in scikit-learn's imputers. A column with no observed value in `fit` is dropped, with a warning.
        If True it stays, and its gaps get 0, or "missing_value" among labels.
    settings
        Any other settings of `micefleet.impute`. `groups` is `[]` by default.

    Examples
    --------
    >>> from micefleet.demo import clinic_table
    >>> table = clinic_table(300).drop(columns="patient")
    >>> imputer = MiceImputer(sweeps=3).set_output(transform="pandas").fit(table[:250])
    >>> int(imputer.transform(table[250:]).isna().sum().sum())
    0
    """

    def __init__(
        self,
        *,
        sweeps: int | str = 10,
        columns: dict[str, Any] | None = None,
        methods: dict[str, str] | None = None,
        random_state: Any = 0,
        keep_empty_features: bool = False,
        settings: dict[str, Any] | None = None,
    ) -> None:
        self.sweeps, self.columns, self.methods = sweeps, columns, methods
        self.random_state, self.keep_empty_features, self.settings = (
            random_state,
            keep_empty_features,
            settings,
        )

    def fit(self, X: Any, y: Any = None) -> Self:
        """Impute the training rows, and keep a model of every column. `y` is not used."""
        frame = self._frame(X, reset=True)
        columns = {str(name): dict(given) for name, given in (self.columns or {}).items()}
        empty = []
        for name, cells in frame.items():
            given = columns.setdefault(str(name), {})
            if _gaps(cells, given).all() and given.get("kind") != "id" and not given.get("derive"):
                empty.append(name)
                columns[str(name)] = {"kind": "id"}
            # A feature that was taken for an identifier would keep its gaps.
            elif not given.keys() & {"kind", "levels", "merge", "method"} and (kind := _kind(cells)):
                given["kind"] = kind
        if empty and not self.keep_empty_features:
            warnings.warn(
                f"Dropping features without any observed value: {empty}; "
                "keep_empty_features=True keeps them.",
                stacklevel=2,
            )
        seed = self.random_state
        seed = int(seed) if isinstance(seed, int | np.integer) else check_random_state(seed).randint(2**31)
        own: dict[str, Any] = {"m": 1, "seed": seed, "sweeps": self.sweeps, "methods": self.methods or {}}
        # Groups would tie a row's result to the rows beside it, and their ids would keep their gaps.
        settings: dict[str, Any] = {"groups": ()} | (self.settings or {})
        run = api.impute(_keyed(frame), **settings | own, columns=columns | {_ROW: {"kind": "id"}})
        self.models_ = replace(run._models, id_column=_ROW)
        self.empty_features_ = empty
        return self

    def transform(self, X: Any) -> Any:
        """An array or, with `set_output(transform="pandas")`, a DataFrame with the input's dtypes."""
        check_is_fitted(self)
        store = Location.in_memory()
        pipeline.apply(_keyed(self._frame(X, reset=False)), self.models_, store, ThreadWorkers())
        filled = Run(store).complete(0).drop(columns=_ROW)
        for name in self.empty_features_:
            if self.keep_empty_features:
                gaps = _gaps(filled[name], (self.columns or {}).get(name, {}))
                filled[name] = _with_constant(filled[name], gaps)
            else:
                del filled[name]
        if isinstance(X, pd.DataFrame):
            filled.index = X.index
        if (
            getattr(self, "_sklearn_output_config", {}).get("transform", get_config()["transform_output"])
            != "default"
        ):
            return filled
        if all(dtype.kind in "biuf" for dtype in filled.dtypes) and not all(
            isinstance(dtype, np.dtype) and dtype.kind == "f" for dtype in filled.dtypes
        ):
            return filled.to_numpy(np.float64, na_value=np.nan)
        return filled.to_numpy(copy=True)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The input's names, less those of the features that are dropped."""
        names = super().get_feature_names_out(input_features)
        dropped = np.isin(super().get_feature_names_out(), self.empty_features_)
        return names if self.keep_empty_features else names[~dropped]

    def _frame(self, X: Any, reset: bool) -> pd.DataFrame:
        if isinstance(X, pd.DataFrame):
            validate_data(self, X, reset=reset, skip_check_array=True)
            frame = X
        elif type(X).__module__.startswith("polars"):
            return self._frame(X.to_pandas(), reset)
        else:
            frame = pd.DataFrame(
                validate_data(
                    self, X, reset=reset, dtype=[np.float64, np.float32], ensure_all_finite="allow-nan"
                )
            )
        return frame.set_axis(super().get_feature_names_out(), axis=1).reset_index(drop=True)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _gaps(cells: pd.Series, given: dict[str, Any]) -> pd.Series:
    codes = given.get("missing_codes")
    return cells.isna() | cells.isin(codes) if codes else cells.isna()


def _with_constant(cells: pd.Series, gaps: pd.Series) -> pd.Series:
    if cells.dtype.kind in "biufmM":
        return cells.mask(gaps, pd.Series([0]).astype(cells.dtype)[0])
    labelled = cells.astype(object).mask(gaps, "missing_value")
    return labelled.astype("category" if cells.dtype == "category" else cells.dtype)


def _kind(cells: pd.Series) -> str | None:
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return "ordinal" if cells.dtype.ordered else "nominal"
    if cells.dtype.kind in "iuf":
        return "continuous"
    return "nominal" if pd.api.types.infer_dtype(cells) == "string" else None


def _keyed(frame: pd.DataFrame) -> pd.DataFrame:
    """Random numbers follow a row's id and values. With this id, only exact copies depend on their order."""
    copies = pd.util.hash_pandas_object(frame, index=False)
    return frame.assign(**{_ROW: copies.groupby(copies).cumcount()})
