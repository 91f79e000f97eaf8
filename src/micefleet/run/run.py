"""What users hold once a table has been imputed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from micefleet import tables
from micefleet.cluster.thread_workers import ThreadWorkers
from micefleet.design.terms import Term
from micefleet.errors import counted
from micefleet.locations import Location
from micefleet.planning.congeniality import ignores
from micefleet.pooling.analyses import Analyses
from micefleet.run.applying import Applying
from micefleet.run.diagnosing import Diagnosing
from micefleet.run.replaying import Replaying
from micefleet.run.stored import StoredRun
from micefleet.schema import Schema, Stripe
from micefleet.store.completed import CompletedTables
from micefleet.tasks import Mapper

if TYPE_CHECKING:
    import pandas as pd


class Run(Applying, Diagnosing, Replaying, Analyses):
    """The completed tables of one run, with their audit log. Get one from `impute` or `open`."""

    def __init__(self, store: Location, client: Any = None) -> None:
        self._stored = StoredRun(store, client)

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

    def complete(self, imputation: int) -> "pd.DataFrame":
        """One completed table, numbered from 0, with the input's rows, order, index, names and dtypes."""
        read = partial(self._tables.stripe, self._stored.chain_number(imputation))
        return tables.to_pandas(
            self.schema, list(ThreadWorkers().map(read, range(self._tables.stripe_count)))
        )

    def to_dask(self, imputation: int) -> Any:
        """`complete` as a Dask DataFrame, which reads the store only when computed."""
        import dask
        import dask.dataframe as dd

        number, completed = self._stored.chain_number(imputation), self._tables
        # Dask would otherwise change the dtype of text columns.
        with dask.config.set({"dataframe.convert-string": False}):
            if completed.store.memory:
                return dd.from_pandas(self.complete(number), npartitions=completed.stripe_count, sort=False)
            first = completed.stripe(number, 0)
            carried = None if first.carried is None else first.carried[:0]
            meta = tables.to_pandas(
                self.schema,
                [Stripe(0, 0, {name: each[:0] for name, each in first.values.items()}, {}, carried)],
            )
            read = partial(_read_frame, completed, number, self.manifest["finished"])
            return dd.from_map(
                read, range(completed.stripe_count), meta=meta, enforce_metadata=False, label="micefleet"
            )

    def export(
        self, destination: str | os.PathLike[str], format: str = "parquet", overwrite: bool = False
    ) -> list[str]:
        """Write each completed table as Parquet or CSV under `imputation=N/`, and return the files' names."""
        location, completed = Location.parse(destination), self._tables
        with self._mapper() as mapper:
            return tables.export(
                self.schema,
                completed.stripe,
                self.m,
                completed.stripe_count,
                location,
                format,
                mapper,
                overwrite,
            )

    def audit(
        self,
        chain: int | None = None,
        sweep: int | None = None,
        column: str | None = None,
        start: bool = False,
    ) -> "pd.DataFrame":
        """A row for each update: its model, fitted and drawn parameters, and a summary of the values drawn.

        Sweeps count from 1. With `start`, the draws of starting values are included as sweep 0.
        """
        from micefleet.run.audit_frame import audit_frame

        return audit_frame(self._stored, chain, sweep, column, start)

    def summary(self) -> str:
        """A few lines on what was filled, and on every column that still has gaps, and why."""
        manifest, lines, filled = self.manifest, [], 0
        for each in manifest["columns"]:
            name, given = each["column"], self._stored.spec.settings.column(each["column"])
            left = manifest["gaps_left"].get(name, 0) if each["method"] else each["missing"]
            filled += each["missing"] - left
            if left:
                why = "outside only_where" if given.only_where else "derive has no value there"
                lines.append(
                    f"Column {name!r} still has {counted(left, 'gap')}: "
                    f"{why if each['method'] else 'it is carried through, as ' + each['note']}."
                )
            elif each["note"] and "selected" not in each["note"]:
                lines.append(
                    f"Column {name!r}: {'carried through, as ' * (each['kind'] == 'id')}{each['note']}."
                )
        if selecting := sum("predictors selected" in each["note"] for each in manifest["columns"]):
            lines.append(f"Predictors were selected for {selecting:,} columns; the audit log lists them.")
        verdict = {True: "converged", False: "NOT converged", None: "convergence not judged"}[
            manifest["convergence"]["converged"]
        ]
        columns = sum(bool(each["method"]) for each in manifest["columns"])
        how = f"{counted(self.sweeps, 'sweep')}, {verdict}"
        if applied := manifest.get("applied"):
            how = f"from the models of {applied['run']}"
        head = f"{counted(self.m, 'imputation')} of {counted(self.schema.rows, 'row')}: "
        head += f"{counted(filled, 'gap')} filled in {counted(columns, 'column')}, {how}."
        return "\n".join([head, *lines])

    def __repr__(self) -> str:
        return f"<Run at {self._stored.store}>\n{self.summary()}"

    @property
    def _tables(self) -> CompletedTables:
        return self._stored.tables

    @contextmanager
    def _mapper(self) -> Iterator[Mapper]:
        with self._stored.workers() as workers:
            yield workers.map

    def _ignored_terms(self, outcome: str, terms: list[Term]) -> list[str]:
        return [term.label for term in terms if ignores(self._stored.plan, outcome, term)]


def _read_frame(completed: CompletedTables, imputation: int, version: str, stripe: int) -> "pd.DataFrame":
    """`version` only makes Dask see a store that was written again as a new one."""
    return tables.to_pandas(completed.schema, [completed.stripe(imputation, stripe)])
