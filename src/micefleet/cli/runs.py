"""The commands that read a finished run."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import micefleet
from micefleet.cli import display
from micefleet.cli.flags import cluster_from
from micefleet.cluster import connect
from micefleet.errors import InputError, QualityError, counted

_POOLED_COLUMNS = ["estimate", "std_error", "df", "ci_low", "ci_high", "p_value", "riv", "fmi", "groups"]
_MEANS_COLUMNS = ["estimate", "std_error", "ci_low", "ci_high", "fmi", "rows", "groups", "sd"]
_SHOWN_ROWS = 40


@contextmanager
def _opened(options: Namespace) -> Iterator[micefleet.Run]:
    with connect(cluster_from(options)) as workers:
        yield micefleet.open(options.run, workers.client)


def pool(options: Namespace) -> None:
    with _opened(options) as run:
        pooled = run.pool(options.formula, **_given(options, "family", "robust", "exponentiate"))
    _show(pooled, _POOLED_COLUMNS, options.json)


def means(options: Namespace) -> None:
    with _opened(options) as run:
        pooled = run.means(options.columns or None, **_given(options, "by", "quantiles"))
    _show(pooled, [*_MEANS_COLUMNS, *(name for name in pooled if name.endswith("%"))], options.json)


def _given(options: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(options, name) for name in (*names, "where", "groups", "survey")}


def _show(pooled: Any, columns: list[str], as_json: bool) -> None:
    display.show_frame(pooled if as_json else pooled.filter(columns), as_json)
    if pooled.attrs["note"] and not as_json:
        display.show(pooled.attrs["note"])


def export(options: Namespace) -> None:
    if not all("=" in pair for pair in options.partition):
        raise InputError("--partition takes a name and a value, such as date=2027-01-01.")
    with _opened(options) as run:
        run.export(
            options.destination,
            options.format,
            options.overwrite,
            layout=options.layout,
            partition=dict(pair.split("=", 1) for pair in options.partition),
            key=options.key,
        )
    what = f"the imputed cells of {run.m}" if options.layout == "cells" else run.m
    display.show(f"Wrote {what} completed tables to {options.destination}.")


def report(options: Namespace) -> None:
    with _opened(options) as run:
        run.report(options.destination)
        figures = run.figures(options.figures) if options.figures else None
    display.show(f"Wrote {options.destination}.")
    if figures is not None:
        display.show(f"Wrote {counted(len(figures), 'figure')} to {options.figures}.")


def audit(options: Namespace) -> None:
    run, update = micefleet.open(options.run), (options.chain, options.sweep, options.column)
    if options.rows and None in update:
        raise InputError("--rows shows one update; choose it with --chain, --sweep and --column.")
    table = run.reconstruct(*update) if options.rows else run.audit(*update, start=options.start)
    if options.json:
        display.show_frame(table, as_json=True)
    elif options.rows:
        display.show(table.to_string(max_rows=_SHOWN_ROWS, show_dimensions=True))
    else:
        nested = table.map(lambda cell: isinstance(cell, dict | list | tuple) or getattr(cell, "ndim", 0) > 0)
        display.show_frame(table.loc[:, ~nested.any()])


def verify(options: Namespace) -> None:
    with _opened(options) as run:
        outcome = run.verify(options.chain)
    display.show("\n".join(filter(None, [*outcome.problems, outcome.note])) or "Every checksum matches.")
    if outcome.problems:
        raise QualityError(f"{options.run} failed verification; restore it from a copy, or impute again.")


def apply(options: Namespace) -> None:
    with _opened(options) as run, display.progress() as progress:
        filled = run.apply(options.input, out=options.out, overwrite=options.overwrite, progress=progress)
    display.show(filled.summary())
