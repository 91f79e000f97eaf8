"""Make a run, or open one."""

import os
from collections.abc import Mapping
from typing import Any, Literal

from micefleet import pipeline
from micefleet.cluster import connect
from micefleet.cluster.thread_workers import ThreadWorkers
from micefleet.errors import InputError
from micefleet.locations import Location
from micefleet.logs import narrated
from micefleet.numerics.blas import single_threaded_blas
from micefleet.run import Run
from micefleet.settings import Settings, validate
from micefleet.tasks import Progress

PathLike = str | os.PathLike[str]


def impute(
    table: Any,
    out: PathLike | None = None,
    m: int = 5,
    sweeps: int | Literal["auto"] = "auto",
    seed: int = 0,
    columns: Mapping[Any, Mapping[str, Any]] | None = None,
    methods: Mapping[str, str] | None = None,
    client: Any = None,
    *,
    overwrite: bool = False,
    continue_from: PathLike | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Run:
    """Fill a table's gaps `m` times by chained equations.

    Parameters
    ----------
    table
        A pandas, Dask or Polars frame, an Arrow table, or the path or URL of a file, folder or glob,
        of a Delta or Iceberg table, or of a PostgreSQL database.
    out
        Path or URL of the Zarr store. An unfinished run there is resumed, and a finished one is returned
        as it is, or given more chains. With None the run is kept in this process's memory.
    m
        The number of completed tables.
    sweeps
        Of each chain, or "auto" to run until the chains agree.
    seed
        The root of all random draws.
    columns
        Settings by column name, such as `kind`, `levels`, `method` and `bounds`.
    methods
        The method for a whole kind of column, such as ``{"continuous": "norm"}``.
    client
        A `distributed.Client`. By default the current one, or else this machine's cores.
    overwrite
        Delete any run at `out` and start again.
    continue_from
        A finished run whose chains to continue up to `sweeps`.
    progress
        Called with a stage's name, the units done and the units in all. Without it, a long run says how
        far it has come every 8 seconds.
    **settings
        The other keys of `Settings`, such as `analysis`, `read` and `cluster`.

    Examples
    --------
    >>> from micefleet.demo import clinic_table
    >>> run = impute(clinic_table(200), m=3, sweeps=5)
    >>> int(run.complete(0).isna().sum().sum())
    0
    """
    given = {"m": m, "sweeps": sweeps, "seed": seed, "columns": columns or {}, "methods": methods or {}}
    checked = validate(Settings, given | settings)
    origin = None if continue_from is None else Location.parse(continue_from)
    if out is None:
        if checked.cluster.scheduler or checked.cluster.workers or checked.cluster.memory_limit:
            raise InputError("Workers cannot write to this process's memory; give a path or URL as out.")
        store = Location.in_memory()
        with narrated(progress) as progress, single_threaded_blas():
            pipeline.impute(table, store, checked, ThreadWorkers(), continue_from=origin, progress=progress)
        return Run(store)
    store = Location.parse(out)
    with narrated(progress) as progress, connect(checked.cluster, client) as workers:
        pipeline.impute(
            table, store, checked, workers, overwrite=overwrite, continue_from=origin, progress=progress
        )
    return Run(store, client)


def open(out: PathLike, client: Any = None) -> Run:
    """The finished run at a path or URL. Its analyses run on `client`, by default the current one."""
    return Run(Location.parse(out), client)
