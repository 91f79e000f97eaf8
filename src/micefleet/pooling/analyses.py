"""The analyses that a run offers. Each is done on every completed table, and then pooled."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
lazy import pandas as pd

from micefleet.design.terms import Term
from micefleet.errors import InputError, suggestion
from micefleet.numerics.blas import single_threaded_blas
from micefleet.pooling import comparison
from micefleet.pooling.basis import find_basis
from micefleet.pooling.clusters import Asked, Choice, choose
from micefleet.pooling.fits import Fit, by_term, complete_df, fit_all
from micefleet.pooling.means import Summary, pooled_means
from micefleet.pooling.passes import AnalysisDesign
from micefleet.pooling.poolable import PoolableTables, bind_exactly
from micefleet.pooling.regression import Regression
from micefleet.pooling.rubin import PoolingWarning, check_level, pool_estimates
from micefleet.sampler.groups import Grouping
from micefleet.tasks import Mapper

# Under this many rows, handing out the work takes longer than doing it.
_FEW_ROWS = 5_000


class Analyses:
    """The pooled analyses of some completed tables. `Run` has each method's documentation.

    `tables` gives them for some formulas, `complete` loads one whole, `mapper` lends workers, and
    `ignored_terms` gives the labels of those terms of an outcome's model that imputation took no account of.
    `grouping` is the run's.
    """

    def __init__(
        self,
        tables: Callable[[Sequence[str]], PoolableTables],
        complete: Callable[[int], pd.DataFrame],
        mapper: Callable[[], AbstractContextManager[Mapper]],
        ignored_terms: Callable[[str, list[Term]], list[str]],
        grouping: Grouping | None = None,
    ) -> None:
        self._tables_for, self._tables, self._complete, self._mapper = tables, tables(()), complete, mapper
        self._ignored_terms, self._grouping = ignored_terms, grouping

    def pool(
        self,
        formula: str,
        family: str = "gaussian",
        *,
        robust: bool = False,
        groups: Asked = None,
        exponentiate: bool = False,
        level: float = 0.95,
    ) -> pd.DataFrame:
        check_level(level)
        tables = self._poolable(formula)
        with self._workers() as mapper:
            model = bind_exactly(partial(Regression.bind, formula, family, robust), tables, mapper)
            choice = self._clusters(groups, model.main_effects, mapper)
            design = AnalysisDesign(tables, model, find_basis(tables, model, 0, mapper))
            fits = fit_all(design, mapper, choice.clusters)
        df_complete = complete_df(design, fits)
        pooled = pool_estimates(*by_term(design, fits), df_complete, terms=model.parameter_names, level=level)
        if exponentiate:
            _exponentiate(pooled)
        if choice.clusters:
            pooled["groups"] = df_complete + 1.0
        pooled.attrs = {"formula": formula, "family": family, **self._caveats(model, fits), **choice.attrs}
        return pooled

    def compare(
        self,
        formula: str,
        null: str,
        family: str = "gaussian",
        *,
        method: str = "D1",
        robust: bool = False,
        groups: Asked = None,
    ) -> pd.Series:
        if method not in ("D1", "D3"):
            raise InputError(f"There is no test {method!r}; {suggestion(str(method), ['D1', 'D3'])}")
        if robust and method == "D3":
            raise InputError("D3 compares likelihoods and has no robust form; use method='D1'.")
        tables = self._poolable(formula)
        with self._workers() as mapper:
            model, smaller = (
                bind_exactly(partial(Regression.bind, text, family, robust), tables, mapper)
                for text in (formula, null)
            )
            choice = self._clusters(groups, model.main_effects, mapper)
            if choice.clusters and method == "D3":
                raise InputError(
                    f"The rows are grouped by {choice.clusters.ids[0]!r}, and D3 has no cluster-robust form; "
                    "use method='D1', or groups=[] to treat them as independent."
                )
            design = AnalysisDesign(tables, model, find_basis(tables, model, 0, mapper))
            kept, added = comparison.split_coordinates(design, smaller, mapper)
            fits = fit_all(design, mapper, choice.clusters)
            test = (
                comparison.d1(design, fits, added)
                if method == "D1"
                else comparison.d3(design, fits, kept, mapper)
            )
        result = pd.Series(test._asdict(), name=method, dtype=float)
        if choice.clusters:
            result["groups"] = complete_df(design, fits) + 1.0
        result.attrs = {"formula": formula, "null": null, "family": family, **self._caveats(model, fits)}
        result.attrs |= choice.attrs
        return result

    def means(
        self,
        columns: str | Sequence[str] | None = None,
        by: str | Sequence[str] = (),
        *,
        groups: Asked = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        check_level(level)
        by = [by] if isinstance(by, str) else list(by or ())
        if columns is None:
            columns = [column.name for column in self._tables.schema.modelled if column.name not in by]
        subjects = [columns] if isinstance(columns, str) else list(columns)
        tables = self._poolable(*subjects, *by)
        with self._workers() as mapper:
            summary = bind_exactly(partial(Summary.bind, subjects, by), tables, mapper)
            choice = self._clusters(groups, summary.by, mapper)
            pooled = pooled_means(tables, summary, level, mapper, choice.clusters)
        pooled.attrs = choice.attrs
        return pooled

    def analyze(
        self,
        function: Callable[[pd.DataFrame], Any],
        *,
        df_complete: float | None = None,
        exponentiate: bool = False,
        level: float = 0.95,
    ) -> pd.DataFrame:
        from micefleet.pooling.foreign_fits import estimates_of

        check_level(level)
        results = [estimates_of(function(self._complete(at))) for at in range(self._poolable().m)]
        estimates, variances, dfs = zip(*results, strict=True)
        pooled = pool_estimates(
            estimates, variances, min(dfs) if df_complete is None else df_complete, level=level
        )
        if exponentiate:
            _exponentiate(pooled)
        return pooled

    def _poolable(self, *formulas: str) -> PoolableTables:
        if self._tables.m < 2:
            raise InputError(
                "Pooling needs at least 2 imputations and this run has 1; impute with m=5 or more."
            )
        return self._tables_for(list(map(str, formulas)))

    @contextmanager
    def _workers(self) -> Iterator[Mapper]:
        few = self._tables.schema.rows < _FEW_ROWS
        with single_threaded_blas(), nullcontext(map) if few else self._mapper() as mapper:
            yield mapper

    def _clusters(self, asked: Asked, terms: Sequence[object], mapper: Mapper) -> Choice:
        choice = choose(self._tables, self._grouping, asked, terms, mapper)
        if choice.doubtful:
            warnings.warn(
                f"{choice.note} They may be too small; name the column to cluster by as `groups`, "
                "or fit a model of your own with `analyze`.",
                PoolingWarning,
                stacklevel=4,
            )
        return choice

    def _caveats(self, model: Regression, fits: list[Fit]) -> dict[str, Any]:
        """Warn of what a reader of the result should know, and return it as attributes."""
        terms = [dataclasses.replace(term, plain=term.main_effect) for term in model.terms]
        ignored = self._ignored_terms(model.response.source.columns[0], terms)
        left_out = [self._tables.schema.rows - fit.rows for fit in fits]
        if ignored:
            warnings.warn(
                f"Imputation ignored {', '.join(ignored)}, which can bias those estimates towards zero; "
                "impute again with this formula as the `analysis` setting.",
                PoolingWarning,
                stacklevel=4,
            )
        if any(left_out):
            count = " to ".join(f"{each:,}" for each in sorted({min(left_out), max(left_out)}))
            warnings.warn(
                f"{count} of {self._tables.schema.rows:,} rows were left out because a cell of the model "
                "stays empty; to keep them, give its column an `otherwise` value.",
                PoolingWarning,
                stacklevel=4,
            )
        return {"rows": [fit.rows for fit in fits], "rows_left_out": left_out, "ignored_terms": ignored}


def _exponentiate(pooled: pd.DataFrame) -> None:
    with np.errstate(over="ignore"):
        pooled[["estimate", "ci_low", "ci_high"]] = np.exp(pooled[["estimate", "ci_low", "ci_high"]])
