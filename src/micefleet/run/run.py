"""What users hold once a table has been imputed."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Self

lazy import pandas as pd

from micefleet import pipeline, tables
from micefleet.cluster import connect
from micefleet.cluster.thread_workers import ThreadWorkers
from micefleet.errors import InputError
from micefleet.locations import Location
from micefleet.logs import narrated
from micefleet.numerics.blas import single_threaded_blas
from micefleet.pipeline.models import Models
from micefleet.pipeline.replay import Verification
from micefleet.pooling.analyses import Analyses
from micefleet.run.labelled import with_labels
from micefleet.run.stored_run import StoredRun
from micefleet.run.summary import summarise
from micefleet.schema import Schema
from micefleet.settings import Cluster, validate
from micefleet.settings.read_options import Reading
from micefleet.tasks import Progress
lazy from micefleet.diagnostics.evidence import Evidence
lazy from micefleet.diagnostics.findings import Diagnostics


class Run:
    """The completed tables of one run, with their audit log. Get one from `impute` or `open`."""

    def __init__(self, store: Location, client: Any = None) -> None:
        self._stored = stored = StoredRun(store, client)
        self._analyses = Analyses(
            partial(with_labels, stored.tables),
            stored.complete,
            stored.mapper,
            stored.ignored_terms,
            stored.grouping,
            stored.spec.settings.survey,
        )

    @property
    def m(self) -> int:
        """The number of completed tables."""
        return self._stored.m

    @property
    def sweeps(self) -> int:
        """The sweeps that each chain made."""
        return self._stored.sweeps

    @property
    def schema(self) -> Schema:
        return self._stored.spec.schema

    @property
    def manifest(self) -> dict[str, Any]:
        return self._stored.manifest

    @narrated()
    def complete(self, imputation: int) -> pd.DataFrame:
        """One completed table, numbered from 0, with the input's rows, order, index, names and dtypes."""
        return self._stored.complete(imputation)

    def to_dask(self, imputation: int) -> Any:
        """`complete` as a Dask DataFrame, which reads the store only when computed."""
        from micefleet.run.partitions import dask_frame

        return dask_frame(self._stored, imputation)

    @narrated()
    def export(
        self,
        destination: str | os.PathLike[str],
        format: str = "parquet",
        overwrite: bool = False,
        *,
        layout: str = "tables",
        partition: Mapping[str, Any] | None = None,
        key: str | Sequence[str] | None = None,
    ) -> list[str]:
        """Write the completed tables for other programs, and return the files' names.

        Parameters
        ----------
        destination
            A folder, or a Delta or Iceberg table. It may end in a partition, as ``TABLE/date=2027-01-01``.
        format : {"parquet", "csv", "delta", "iceberg"}
        overwrite
            Replace an earlier export. In a table, that is one commit.
        layout : {"tables", "flags", "cells", "mice"}
            The completed tables; those with a row key and a flag on each imputed cell; the imputed cells
            alone; or the long form that R's ``mice::as.mids`` takes.
        partition
            Such as ``{"date": "2027-01-01"}``. Other partitions are left as they are.
        key
            For flags and cells, the columns that identify a row. By default its number is added.
        """
        with self._stored.mapper() as mapper:
            return tables.export(
                self._stored.tables, destination, mapper, format, layout, overwrite, partition, key
            )

    @narrated()
    def pool(
        self,
        formula: str,
        family: str = "gaussian",
        *,
        where: str | None = None,
        robust: bool = False,
        groups: str | Sequence[str] | None = None,
        survey: bool = True,
        exponentiate: bool = False,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Fit a regression to every completed table, and pool it by Rubin's rules.

        Parameters
        ----------
        formula : str
            Such as ``"sbp ~ age * sex + bs(bmi, df=4)"``. The first level of a category is its reference.
            It may have ``offset(log(years))``, random terms such as ``(1 + x | school)`` or, for a Cox
            model, the outcome ``Surv(days, dead)`` and ``strata(site)``.
        family : {"gaussian", "binomial", "poisson", "ordinal", "multinomial", "cox"}
            The last level of a binomial outcome is the event. Ordinal is proportional odds.
        where : str, optional
            The rows to analyse, such as ``"age >= 18"``. An imputed row can be among them in some tables.
        robust : bool
            Use sandwich (HC1) standard errors.
        groups : str or list, optional
            A column to make standard errors cluster-robust by, or ``[]`` for independent rows. By default
            the run's outermost groups that number 30 or more and are not a term of the formula.
        survey : bool
            Whether to follow the run's `survey` setting, if it has one.
        exponentiate : bool
            Give `estimate`, `ci_low` and `ci_high` as odds, rate or hazard ratios.
        level : float
            The coverage of the intervals.

        Returns
        -------
        DataFrame
            A row for each term, with the columns of `pool_estimates`. Its `attrs` hold `ignored_terms`,
            and for each imputation the `rows` analysed and the `rows_left_out` for an empty cell.
            Cluster-robust errors add the number of `groups`; `attrs` has their column, and a `note`.

        Examples
        --------
        >>> run.pool("smoker ~ age + sex", family="binomial", exponentiate=True)  # doctest: +SKIP
        """
        return self._analyses.pool(
            formula,
            family,
            where=where,
            robust=robust,
            groups=groups,
            survey=survey,
            exponentiate=exponentiate,
            level=level,
        )

    @narrated()
    def compare(
        self,
        formula: str,
        null: str,
        family: str = "gaussian",
        *,
        method: str = "D1",
        where: str | None = None,
        robust: bool = False,
        groups: str | Sequence[str] | None = None,
        survey: bool = True,
    ) -> pd.Series:
        """Test whether a model fits better than a smaller one, on the rows that the larger can use.

        Parameters
        ----------
        formula, null : str
            The larger model and the smaller. A straight line counts as a smaller case of a spline.
        family, where, survey
            As for `pool`.
        method : {"D1", "D3"}
            The pooled Wald test, or the pooled likelihood ratio test.
        robust : bool
            Use sandwich (HC1) covariances, for D1.
        groups : str or list, optional
            As for `pool`. D3 has no cluster-robust form.

        Returns
        -------
        Series
            The F `statistic`, `df1`, `df2`, `p_value` and `riv`, with `attrs` as for `pool`.

        Examples
        --------
        >>> run.compare("sbp ~ age + pain", "sbp ~ age")["p_value"]  # doctest: +SKIP
        """
        return self._analyses.compare(
            formula, null, family, method=method, where=where, robust=robust, groups=groups, survey=survey
        )

    @narrated()
    def means(
        self,
        columns: str | Sequence[str] | None = None,
        by: str | Sequence[str] = (),
        *,
        where: str | None = None,
        quantiles: float | Sequence[float] = (),
        groups: str | Sequence[str] | None = None,
        survey: bool = True,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Pool the means of numbers, and the shares of levels and conditions.

        Parameters
        ----------
        columns : str or list of str, optional
            Columns, or expressions such as ``"bmi >= 30"``. By default every column but ids and `by`.
        by : str or list of str, optional
            Columns or conditions that form groups. An imputed row can change group between tables.
        quantiles : list of float, optional
            Such as ``[0.25, 0.5, 0.75]``, which adds the columns `25%`, `50%` and `75%`.
        where, groups, survey
            As for `pool`.
        level : float
            The coverage of the intervals, which for shares are Wilson's.

        Returns
        -------
        DataFrame
            A row for each group and term, with the columns of `pool_estimates`, the mean number of
            `rows`, and a number's `sd`. Empty cells are left out. A group with under two rows in some
            table has NaN.

        Examples
        --------
        >>> run.means(["bmi", "pain"], by="sex")  # doctest: +SKIP
        """
        return self._analyses.means(
            columns, by, where=where, quantiles=quantiles, groups=groups, survey=survey, level=level
        )

    def analyze(
        self,
        function: Callable[[pd.DataFrame], Any],
        *,
        df_complete: float | None = None,
        exponentiate: bool = False,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Pool a model of your own. Each completed table in turn is loaded whole into this process.

        Parameters
        ----------
        function : callable
            Takes a completed DataFrame. Returns a fitted model of statsmodels or lifelines, any other
            with `params` and `bse`, or a pair of estimates and their variances (numbers, arrays,
            Series or dicts).
        df_complete : float, optional
            By default the fitted model's `df_resid`, or else infinite.
        exponentiate : bool
            As for `pool`, such as for hazard ratios.
        level : float
            The coverage of the intervals.

        Returns
        -------
        DataFrame
            A row for each term, with the columns of `pool_estimates`.

        Examples
        --------
        >>> run.analyze(lambda table: smf.quantreg("sbp ~ age", table).fit())  # doctest: +SKIP
        """
        return self._analyses.analyze(
            function, df_complete=df_complete, exponentiate=exponentiate, level=level
        )

    def audit(
        self,
        chain: int | None = None,
        sweep: int | None = None,
        column: str | None = None,
        start: bool = False,
    ) -> pd.DataFrame:
        """A row for each update: its model, fitted and drawn parameters, and a summary of the values drawn.

        Sweeps count from 1. With `start`, the draws of starting values are included as sweep 0.
        """
        from micefleet.run.audit_frame import audit_frame

        return audit_frame(self._stored, chain, sweep, column, start)

    def summary(self) -> str:
        """A few lines on what was filled, and on every column that still has gaps, and why."""
        return summarise(self._stored.spec, self.manifest)

    def diagnostics(self) -> Diagnostics:
        """Whether the chains `.converged`, and `.findings`, each with `.column`, `.code` and `.message`.

        Examples
        --------
        >>> import micefleet
        >>> from micefleet.demo import clinic_table
        >>> diagnostics = micefleet.impute(clinic_table(500)).diagnostics()
        >>> diagnostics.converged, diagnostics.findings
        (True, [])
        """
        return self._diagnostics

    @narrated()
    def report(self, path: str | os.PathLike[str] | None = None, *, remarks: Sequence[str] = ()) -> str:
        """One self-contained HTML page with no individual rows, and any `remarks` among its notes.

        It is also written to `path`, if given.
        """
        from micefleet.report import render_report

        if path is not None:
            if (given := os.fspath(path)).endswith("/") or os.path.isdir(given):  # noqa: PTH112
                raise InputError(f"{given} is a folder; give the report a file name, such as report.html.")
            folder, _, name = Location.parse(given).url.rpartition("/")
        summary = "\n".join([self.summary(), *remarks])
        page = render_report(self._evidence, self._diagnostics, self._stored.manifest, summary)
        if path is not None:
            Location(folder or "/").put(name, page.encode())
        return page

    def figures(self, folder: str | os.PathLike[str] | None = None) -> dict[str, str]:
        """The report's traces and distributions as SVG, by file name. Given a `folder`, it saves them."""
        from micefleet.report import render_figures

        figures = render_figures(self._evidence)
        if folder is not None:
            for name, svg in figures.items():
                Location.parse(folder).put(name, svg.encode())
        return figures

    @narrated()
    def verify(self, chain: int | None = None) -> Verification:
        """Replay every chain, or one, from the stored observed cells, and compare the store with it.

        It takes about as long as the run did, and writes nothing.

        Returns
        -------
        Verification
            `ok`; `problems`, each with its chain, sweep, column or rows; and a `note` on what was checked.
        """
        return self._stored.verify(chain)

    @narrated()
    def reconstruct(self, chain: int, sweep: int, column: str, rows: range | None = None) -> pd.DataFrame:
        """What one update of the audit log saw and did, found by replaying the chain up to it.

        Parameters
        ----------
        chain, sweep, column
            The update. Sweep 0 is the draw of starting values.
        rows
            Give only these input rows, counted from 0. The result must fit in memory.

        Returns
        -------
        DataFrame
            Indexed by input row: `role` ("fitted" or "drawn"), the columns that the model read as they
            stood at that moment, and last the column itself.
        """
        from micefleet.run.reconstruction import reconstruct

        return reconstruct(self._stored, chain, sweep, str(column), rows)

    def apply(
        self,
        new_table: Any,
        out: str | os.PathLike[str] | None = None,
        *,
        overwrite: bool = False,
        progress: Progress | None = None,
        check: Callable[[Schema], None] | None = None,
        read: Mapping[str, Any] | None = None,
    ) -> Self:
        """Fill the gaps of new rows `m` times from this run's models, with no refit.

        The first call fits a model of every column in every chain, and saves them in the store.

        Parameters
        ----------
        new_table
            Anything that `impute` takes, with the columns that this run modelled. Any of them may have gaps.
        out
            Path or URL of a new store. With None the result is kept in this process's memory.
        overwrite
            Delete any run at `out` first.
        progress
            Called with a stage's name, the units done and the units in all.
        check
            Called with the new table's schema before anything is written. It may raise.
        read
            How to read the new table's files, if not as the training table's were read.

        Examples
        --------
        >>> import micefleet
        >>> from micefleet.demo import clinic_table
        >>> run = micefleet.impute(clinic_table(300, seed=0), m=2, sweeps=3)
        >>> int(run.apply(clinic_table(20, seed=1)).complete(0).isna().sum().sum())
        0
        """
        reading, client = None if read is None else validate(Reading, read), self._stored.client
        with narrated(progress) as progress:
            fill = partial(
                pipeline.apply,
                new_table,
                self._models,
                overwrite=overwrite,
                progress=progress,
                check=check,
                read=reading,
            )
            if out is None:
                fill(store := Location.in_memory(), ThreadWorkers())
            else:
                with connect(Cluster.model_construct(), client) as workers:
                    fill(store := Location.parse(out), workers)
        return type(self)(store, client)

    def __reduce__(self) -> tuple[Any, ...]:
        """A run in memory takes its store along, and any other its path. A client stays behind."""
        return type(self), (self._stored.store,)

    def __repr__(self) -> str:
        return f"<Run at {self._stored.store}>\n{self.summary()}"

    def _repr_html_(self) -> str:
        from micefleet.report import render_summary

        return render_summary(self.summary(), None if self._stored.spec.models else self._diagnostics)

    @cached_property
    @narrated()
    def _evidence(self) -> Evidence:
        from micefleet.run.evidence_reader import gather

        return gather(self._stored)

    @cached_property
    def _diagnostics(self) -> Diagnostics:
        from micefleet.diagnostics.findings import diagnose

        with single_threaded_blas():
            return diagnose(self._evidence)

    @cached_property
    def _models(self) -> Models:
        with self._stored.workers() as workers:
            return pipeline.models_of(self._stored, workers)
