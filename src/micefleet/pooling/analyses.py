"""The analyses that a run offers. Each is done on every completed table, and then pooled."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
lazy import pandas as pd

from micefleet.design.terms import Term
from micefleet.errors import InputError, suggestion
from micefleet.grammar import Formula, parse_formula
from micefleet.numerics.blas import single_threaded_blas
from micefleet.pooling import comparison
from micefleet.pooling.basis import find_basis
from micefleet.pooling.clusters import Asked, Choice, choose
from micefleet.pooling.domain import Domain
from micefleet.pooling.fits import Fit, by_term
from micefleet.pooling.fitters import complete_df, fit_all
from micefleet.pooling.means import pooled_means
from micefleet.pooling.passes import AnalysisDesign
from micefleet.pooling.poolable import PoolableTables, bind_exactly, rows_within
from micefleet.pooling.regression import Regression
from micefleet.pooling.rubin import PoolingWarning, as_frame, check_level, pool_estimates
from micefleet.pooling.summaries import Summary
from micefleet.pooling.survey_design import survey_choice
from micefleet.sampler.groups import Grouping
from micefleet.settings.imputation import SurveyDesign
from micefleet.tasks import Mapper
lazy from micefleet.pooling.mixed_fits import MixedFit, pooled_components

# Under this many rows, handing out the work takes longer than doing it.
_FEW_ROWS = 5_000
_MOST_QUANTILES = 101
_OWN_FILES = (f"{Path(__file__).parents[1]}{os.sep}", contextlib.__file__.removesuffix(".py"))


class Analyses:
    """The pooled analyses of some completed tables. `Run` has each method's documentation.

    `tables` gives them for some formulas, `complete` loads one whole, `mapper` lends workers, and
    `ignored_terms` gives the labels of those terms of an outcome's model that imputation took no account of.
    `grouping` and `survey` are the run's.
    """

    def __init__(
        self,
        tables: Callable[[Sequence[str]], PoolableTables],
        complete: Callable[[int], pd.DataFrame],
        mapper: Callable[[], AbstractContextManager[Mapper]],
        ignored_terms: Callable[[Formula, list[Term]], list[str]],
        grouping: Grouping | None = None,
        survey: SurveyDesign | None = None,
    ) -> None:
        self._tables_for, self._tables, self._complete, self._mapper = tables, tables(()), complete, mapper
        self._ignored_terms, self._grouping, self._survey = ignored_terms, grouping, survey

    def pool(
        self,
        formula: str,
        family: str = "gaussian",
        *,
        where: str | None = None,
        robust: bool = False,
        groups: Asked = None,
        survey: bool = True,
        exponentiate: bool = False,
        level: float = 0.95,
    ) -> pd.DataFrame:
        check_level(level)
        tables = self._poolable(formula, where or "")
        domain = self._domain(tables, where, survey)
        with self._workers() as mapper:
            model = bind_exactly(
                partial(Regression.bind, formula, family, robust, domain),
                tables,
                mapper,
                domain,
                parse_formula(formula).columns,
            )
            if not model.size:
                raise InputError(f"The model {formula!r} has nothing to estimate; add a term.")
            choice = self._model_clusters(model, groups, survey, mapper)
            design = AnalysisDesign(tables, model, find_basis(tables, model, 0, mapper))
            fits = fit_all(design, mapper, choice.clusters)
            caveats = self._caveats(formula, design, fits, mapper)
        pooled = pool_estimates(
            *by_term(design, fits), complete_df(fits), terms=model.parameter_names, level=level
        )
        if exponentiate:
            _exponentiate(pooled)
        if model.random:
            names, columns = pooled_components(cast(list[MixedFit], fits), level)
            pooled = pd.concat([pooled, as_frame(columns, pd.Index(names, name="term"))])
        if choice.clusters and choice.clusters.ids:
            pooled["groups"] = float(min(fit.groups or 0 for fit in fits))
        pooled.attrs = {"formula": formula, "family": family, **caveats, **choice.attrs}
        return pooled

    def compare(
        self,
        formula: str,
        null: str,
        family: str = "gaussian",
        *,
        method: str = "D1",
        where: str | None = None,
        robust: bool = False,
        groups: Asked = None,
        survey: bool = True,
    ) -> pd.Series:
        if method not in ("D1", "D3"):
            raise InputError(f"There is no test {method!r}; {suggestion(str(method), ['D1', 'D3'])}")
        if robust and method == "D3":
            raise InputError("D3 compares likelihoods and has no robust form; use method='D1'.")
        tables = self._poolable(formula, where or "")
        domain = self._domain(tables, where, survey)
        with self._workers() as mapper:
            model, smaller = (
                bind_exactly(
                    partial(Regression.bind, text, family, robust, domain),
                    tables,
                    mapper,
                    domain,
                    parse_formula(text).columns,
                )
                for text in (formula, null)
            )
            choice = self._model_clusters(model, groups, survey, mapper)
            if method == "D3":
                _require_likelihood(model, choice)
            design = AnalysisDesign(tables, model, find_basis(tables, model, 0, mapper))
            kept, added = comparison.split_coordinates(design, smaller, mapper)
            fits = fit_all(design, mapper, choice.clusters)
            test = (
                comparison.d1(design, smaller, fits, added)
                if method == "D1"
                else comparison.d3(design, fits, kept, mapper)
            )
            caveats = self._caveats(formula, design, fits, mapper)
        result = pd.Series(test._asdict(), name=method, dtype=float)
        if choice.clusters and choice.clusters.ids:
            result["groups"] = float(min(fit.groups or 0 for fit in fits))
        result.attrs = {"formula": formula, "null": null, "family": family, **caveats, **choice.attrs}
        return result

    def means(
        self,
        columns: str | Sequence[str] | None = None,
        by: str | Sequence[str] = (),
        *,
        where: str | None = None,
        quantiles: float | Sequence[float] = (),
        groups: Asked = None,
        survey: bool = True,
        level: float = 0.95,
    ) -> pd.DataFrame:
        check_level(level)
        by, shares = [by] if isinstance(by, str) else list(by or ()), np.ravel(quantiles).tolist()
        if len(shares) > _MOST_QUANTILES or not all(
            isinstance(q, int | float) and 0 <= q <= 1 for q in shares
        ):
            raise InputError(
                f"quantiles must be up to {_MOST_QUANTILES} numbers from 0 to 1, such as [0.25, 0.5, 0.75]."
            )
        if columns is None:
            left_out = (*by, *(self._survey.columns.values() if self._survey else ()))
            columns = [column.name for column in self._tables.schema.modelled if column.name not in left_out]
        subjects = [columns] if isinstance(columns, str) else list(columns)
        tables = self._poolable(*subjects, *by, where or "")
        domain = self._domain(tables, where, survey)
        with self._workers() as mapper:
            summary = bind_exactly(partial(Summary.bind, subjects, by, domain), tables, mapper, domain)
            choice = self._clusters(groups, survey, summary.by, mapper)
            pooled = pooled_means(tables, summary, shares, level, mapper, choice.clusters)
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

    def _domain(self, tables: PoolableTables, where: str | None, survey: bool) -> Domain:
        weights = self._survey.weights if survey and self._survey else None
        return Domain.bind(where, weights, tables.schema, tables.margins)

    def _model_clusters(self, model: Regression, asked: Asked, survey: bool, mapper: Mapper) -> Choice:
        if not model.random:
            return self._clusters(asked, survey, model.main_effects, mapper)
        if survey and self._survey:
            raise InputError(
                "A mixed model cannot follow a survey's design; remove its random terms, or give "
                "survey=False."
            )
        if model.robust or asked:
            raise InputError(
                "A mixed model's standard errors come from its random terms; leave out robust and groups."
            )
        return Choice()

    def _clusters(self, asked: Asked, survey: bool, terms: Sequence[object], mapper: Mapper) -> Choice:
        if survey and self._survey:
            if asked is not None:
                raise InputError(
                    "The survey's design gives the standard errors; leave out groups, or give survey=False."
                )
            return survey_choice(self._tables, self._survey, mapper)
        choice = choose(self._tables, self._grouping, asked, terms, mapper)
        if choice.doubtful:
            warnings.warn(
                f"{choice.note} They may be too small; name the column to cluster by as `groups`, "
                "or fit a model of your own with `analyze`.",
                PoolingWarning,
                skip_file_prefixes=_OWN_FILES,
            )
        return choice

    def _caveats(
        self, formula: str, design: AnalysisDesign, fits: list[Fit], mapper: Mapper
    ) -> dict[str, Any]:
        """Warn of what a reader of the result should know, and return it as attributes."""
        terms = [dataclasses.replace(term, plain=term.main_effect) for term in design.model.terms]
        ignored = self._ignored_terms(parse_formula(formula), terms)
        within = rows_within(design.tables, design.model.domain, mapper)
        left_out = [rows - fit.rows for rows, fit in zip(within, fits, strict=True)]
        if ignored:
            warnings.warn(
                f"Imputation ignored {', '.join(ignored)}, which can bias those estimates towards zero; "
                "impute again with this formula as the `analysis` setting.",
                PoolingWarning,
                skip_file_prefixes=_OWN_FILES,
            )
        if any(left_out):
            count = " to ".join(f"{each:,}" for each in sorted({min(left_out), max(left_out)}))
            warnings.warn(
                f"{count} of {max(within):,} rows were left out because a cell of the model "
                "stays empty; to keep them, give its column an `otherwise` value.",
                PoolingWarning,
                skip_file_prefixes=_OWN_FILES,
            )
        return {"rows": [fit.rows for fit in fits], "rows_left_out": left_out, "ignored_terms": ignored}


def _require_likelihood(model: Regression, choice: Choice) -> None:
    if model.random or (choice.clusters and choice.clusters.strata):
        subject = (
            "A mixed model's restricted likelihood" if model.random else "A survey's weighted likelihood"
        )
        raise InputError(f"{subject} cannot compare terms; use method='D1'.")
    if choice.clusters:
        raise InputError(
            f"The rows are grouped by {choice.clusters.ids[0]!r}, and D3 has no cluster-robust form; "
            "use method='D1', or groups=[] to treat them as independent."
        )


def _exponentiate(pooled: pd.DataFrame) -> None:
    with np.errstate(over="ignore"):
        pooled[["estimate", "ci_low", "ci_high"]] = np.exp(pooled[["estimate", "ci_low", "ci_high"]])
