"""Filling new rows from a run's models."""

import os
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, Self

from micefleet import pipeline
from micefleet.cluster import connect
from micefleet.cluster.thread_workers import ThreadWorkers
from micefleet.locations import Location
from micefleet.pipeline.models import Models
from micefleet.run.stored import StoredRun
from micefleet.schema import Schema
from micefleet.settings import Cluster, validate
from micefleet.settings.read_options import Reading
from micefleet.tasks import Progress


class Applying:
    """A mixin for `Run`."""

    _stored: StoredRun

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
        return type(self)(store, client)  # type: ignore[call-arg]

    @cached_property
    def _models(self) -> Models:
        with self._stored.workers() as workers:
            return pipeline.models_of(self._stored, workers)
