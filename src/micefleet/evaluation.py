"""How good the imputations are, and how much a result depends on the gaps being at random."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from micefleet import api, grammar, tables
from micefleet.cluster import connect
from micefleet.design.expressions import Expression
from micefleet.errors import InputError
from micefleet.logs import narrated
from micefleet.numerics.noise import Noise, derive_key, generator
from micefleet.pipeline import preflight
from micefleet.planning.choices import bind_fit_where, bind_rules
from micefleet.planning.groups.sample import numbered
from micefleet.sampler.groups import Grouping, key_of
from micefleet.sampler.identities import with_keys
from micefleet.schema import Column, Schema
from micefleet.settings import Settings, validate
from micefleet.tables import arrays
from micefleet.tables.source import HeldPiece, Part

#: A larger table is judged on a random sample of about this many rows, or cells.
MOST_ROWS, MOST_CELLS = 200_000, 10_000_000
# A sample takes whole groups if it then has so many.
_FEWEST_GROUPS = 20
_SCORES = ("error", "baseline_error", "score", "baseline_score", "skill", "coverage", "expected_coverage")


@narrated()
def evaluate(
    table: Any, share: float = 0.1, *, whole_groups: bool = False, client: Any = None, **settings: Any
) -> pd.DataFrame:
    """Hide known cells at random, impute them, and compare the draws with the truth.

    Parameters
    ----------
    table
        Anything that `impute` takes.
    share
        The share of each column's observed cells to hide.
    whole_groups
        Hide each column in that share of the innermost groups instead, as where a site never measured it.
    client, **settings
        As for `impute`, but `m` is 10 by default.

    Returns
    -------
    DataFrame
        A row for each column: its `method`, the `cells` judged, and:

        - `error`: of the draws' mean (root mean square), or of their mode (share wrong). `baseline_error`
          is that of the column's own mean or mode.
        - `score`: a proper score, lower being better (CRPS, or half the Brier score). `baseline_score` is
          that of drawing observed values at random, and `skill` is 1 less their ratio.
        - `coverage`: how often the truth lies within the draws' range, or equals a drawn level. Draws that
          are too sure of themselves fall short of `expected_coverage`.

    Examples
    --------
    >>> from micefleet.demo import clinic_table
    >>> bool(evaluate(clinic_table(2000), sweeps=3).loc["sbp", "skill"] > 0.1)
    True
    """
    checked = validate(Settings, {"m": 10, **settings})
    if not isinstance(share, int | float) or not 0 < share < 1:
        raise InputError(
            f"share must be between 0 and 1, not {share!r}; 0.1 hides a tenth of the known cells."
        )
    if checked.m < 2:
        raise InputError("One imputation has no spread to judge; set m to 2 or more.")
    schema, grouping, sample = _sample(table, checked, client)
    known, ids = _known(schema, sample, checked), grouping.keyed if grouping else ()
    units = np.arange(sample.num_rows)
    if whole_groups:
        if not (grouping and grouping.ids):
            raise InputError(
                "No groups were found, so none can be hidden whole; name their column in groups."
            )
        keys = with_keys(schema, grouping.ids, known, sample)
        units = numbered(*(keys[key_of(name)] for name in grouping.ids))
    hidden = _hide(schema, known, share, checked, units)
    design = tuple(checked.survey.columns.values()) if checked.survey else ()
    censored = (name for name, given in checked.columns.items() if given.censored)
    for name in (*ids, *design, *censored, checked.by, grouping.time if grouping else None):
        hidden.pop(str(name), None)
    blanked = {name: _blanked(sample[name], hidden.get(name)) for name in (*known, *ids, *design)}
    # Hiding cells must not change what a column is taken for.
    columns = {
        each.name: checked.column(each.name).model_dump(exclude_defaults=True)
        | {
            "kind": each.kind,
            "levels": each.levels or None,
            "exclude": _among(checked.column(each.name).exclude, known),
        }
        for each in schema.modelled
    }
    given = checked.model_dump(exclude_defaults=True, exclude={"cluster", "read"})
    given |= {"m": checked.m, "columns": columns, "visit_order": _among(checked.visit_order, known)}
    columns |= {name: {"kind": "id"} for name in (*ids, *design) if name not in known}
    given |= {"groups": ids, "time": grouping and grouping.time}
    run = api.impute(pa.table(blanked), **given)
    completed, report = run._stored.tables, {}
    for each in run.manifest["columns"]:
        name = each["column"]
        if each["method"] and name in hidden and hidden[name].any():
            stripes = range(completed.stripe_count)
            draws = np.array(
                [
                    np.concatenate([completed.working(number, stripe, [name])[name] for stripe in stripes])[
                        hidden[name]
                    ]
                    for number in range(run.m)
                ]
            )
            draws += run.schema[name].origin - schema[name].origin
            # A gate that was imputed as closed leaves no value to judge.
            filled, rest = ~np.isnan(draws).any(axis=0), known[name][~hidden[name] & ~np.isnan(known[name])]
            scores = _scores(schema[name], known[name][hidden[name]][filled], draws[:, filled], rest)
            report[name] = {"method": each["method"], "cells": int(filled.sum()), **scores}
    frame = pd.DataFrame(report.values(), pd.Index(report, name="column"), ["method", "cells", *_SCORES])
    frame.attrs = {"rows": sample.num_rows, "share": share, "m": run.m}
    return frame


def _among(names: Iterable[str], kept: Mapping[str, Any]) -> list[str]:
    return [name for name in names if name in kept]


def _sample(table: Any, settings: Settings, client: Any) -> tuple[Schema, Grouping | None, pa.Table]:
    """The whole table's schema and groups, and all of its rows or a fair sample of them."""
    with connect(settings.cluster, client) as workers:
        source = preflight.open_input(table, settings, workers)
        ingestion = preflight.identify(source, settings, workers, preflight.silent, None)
        if not (schema := ingestion.spec.schema).modelled:
            raise InputError(
                "Every column is carried through, so there is nothing to judge; set a column's kind."
            )
        share = min(MOST_ROWS, MOST_CELLS // len(schema.columns)) / schema.rows
        straight = replace(
            ingestion.spec,
            settings=settings.model_copy(update={"discover": tuple({"groups"} & {*settings.discover})}),
        )
        grouping = replace(ingestion, spec=straight).prepare(None).plan.grouping
        by = (
            grouping.ids[0]
            if grouping and grouping.ids and grouping.counts[0] * share >= _FEWEST_GROUPS
            else None
        )
        parts = workers.map(partial(_sample_part, schema, settings, share, by), source.parts())
        return schema, grouping, arrays.stack(list(parts))


def _sample_part(schema: Schema, settings: Settings, share: float, by: str | None, part: Part) -> pa.Table:
    """Whole groups of the ids in column `by`, if there is one."""
    rows = part.read(arrays.schema_from_text(schema.original["layout"]), schema.original.get("spellings", {}))
    units = np.arange(part.start, part.stop)
    if by and share < 1:
        keys = with_keys(schema, [by], _known(schema, rows, settings), rows)[key_of(by)]
        units = np.where(np.isnan(keys), units, keys).astype(np.int64)
    chances = Noise(derive_key(settings.seed, "sample"), units).uniform()
    return rows.filter(chances < share)


def _known(schema: Schema, sample: pa.Table, settings: Settings) -> dict[str, np.ndarray]:
    """Working values, less the cells that the settings distrust."""
    rows = sample.num_rows
    stripe = tables.read_stripe(Part(0, rows, ((HeldPiece(sample), 0, rows),)), schema, settings)
    values = {
        each.name: each.to_working(stripe.values[each.name], stripe.gaps.get(each.name))
        for each in schema.modelled
    }
    return values | {
        name: np.where(Expression.bind(given.reimpute, schema).evaluate(values) == 1, np.nan, values[name])
        for name, given in settings.columns.items()
        if given.reimpute
    }


def _hide(
    schema: Schema, known: Mapping[str, np.ndarray], share: float, settings: Settings, units: np.ndarray
) -> dict[str, np.ndarray]:
    """The rows that have one number among `units` are hidden together."""
    fit_where, hidden = bind_fit_where(schema, settings), {}
    for name, rule in bind_rules(schema, settings).items():
        if fit_where and name in fit_where.columns:
            continue
        seen = ~np.isnan(known[name])
        hidden[name] = np.zeros(len(seen), bool)
        if rule.derive:
            # Left in sight, it would give its sources away.
            for source in _among(rule.derive.columns, hidden):
                hidden[name] |= hidden[source] & seen
        else:
            own = generator(settings.seed, "hide", name).permutation(np.unique(units[seen]))
            hidden[name] = seen & np.isin(units, own[: min(round(share * len(own)), len(own) - 1)])
    return hidden


def _blanked(cells: pa.ChunkedArray, hidden: np.ndarray | None) -> pa.ChunkedArray:
    return cells if hidden is None else pc.take(cells, pa.array(np.arange(len(cells)), mask=hidden))


def _scores(column: Column, truth: np.ndarray, draws: np.ndarray, rest: np.ndarray) -> dict[str, float]:
    """`draws` has shape (m, cells), and `rest` holds the values that stayed in sight."""
    if not len(truth) or not len(rest):
        return {}
    error, baseline_error, score, baseline_score, coverage, expected = (
        _level_scores if column.categorical else _number_scores
    )(truth, np.sort(draws, axis=0), np.sort(rest))
    skill = 1 - score / baseline_score if baseline_score else np.nan
    return dict(
        zip(
            _SCORES,
            map(float, (error, baseline_error, score, baseline_score, skill, coverage, expected)),
            strict=True,
        )
    )


def _half_spread(ordered: np.ndarray) -> np.ndarray:
    """Half the mean distance between two different entries along the first axis."""
    size = len(ordered)
    return (2 * np.arange(size) - size + 1) @ (ordered - ordered[0]) / max(size * (size - 1), 1)


def _number_scores(truth: np.ndarray, draws: np.ndarray, rest: np.ndarray) -> tuple[Any, ...]:
    m, centre = len(draws), rest.mean()
    truth, draws, rest = truth - centre, draws - centre, rest - centre
    below, sums = np.searchsorted(rest, truth), np.append(0, rest.cumsum())
    distances = (truth * (2 * below - len(rest)) + sums[-1] - 2 * sums[below]) / len(rest)
    # A truth that ties with draws may stand anywhere among them.
    outside = ((truth <= draws[0]).astype(int) + (truth >= draws[-1])) / ((draws == truth).sum(axis=0) + 1)
    return (
        np.sqrt(np.mean((draws.mean(axis=0) - truth) ** 2)),
        np.sqrt(np.mean(truth**2)),
        np.abs(draws - truth).mean() - _half_spread(draws).mean(),
        distances.mean() - _half_spread(rest),
        1 - outside.mean(),
        (m - 1) / (m + 1),
    )


def _level_scores(truth: np.ndarray, draws: np.ndarray, rest: np.ndarray) -> tuple[Any, ...]:
    votes = np.array([(draws == draw).sum(axis=0) for draw in draws])
    modes = votes == votes.max(axis=0)
    shares = np.bincount(rest.astype(np.intp), minlength=int(truth.max()) + 1) / len(rest)
    hits, agreement = (draws == truth).mean(), (votes.mean() - 1) / (len(draws) - 1)
    return (
        1 - ((modes & (draws == truth)).sum(axis=0) / modes.sum(axis=0)).mean(),
        (truth != shares.argmax()).mean(),
        1 - hits - (1 - agreement) / 2,
        1 - shares[truth.astype(np.intp)].mean() - (1 - shares @ shares) / 2,
        hits,
        agreement,
    )


@narrated()
def sensitivity(
    table: Any,
    column: str,
    deltas: Iterable[float | str],
    formula: str,
    family: str = "gaussian",
    *,
    only: str | None = None,
    out: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> pd.DataFrame:
    """Impute with each `delta` for one column, and pool the same model each time.

    All runs share a seed, so that their differences come from the deltas.

    Parameters
    ----------
    deltas
        Shifts of the column's imputed values or, for levels, of their log odds. Each may be an expression.
    only
        The rows to shift, such as ``"arm == 'active'"``. By default all.
    out
        A folder for the runs, which are named like `delta=0.5`. With None each is kept in memory in turn.
    **settings
        As for `impute`.

    Returns
    -------
    DataFrame
        Indexed by delta and term, with the columns of `Run.pool`. For numbers, `attrs["tipping_points"]` has,
        by term, the delta nearest zero at which an end of its interval crosses zero.

    Examples
    --------
    >>> from micefleet.demo import clinic_table
    >>> pooled = sensitivity(clinic_table(500), "sbp", [0, 10], "sbp ~ 1", sweeps=3)
    >>> pooled.index.tolist()
    [(0.0, 'Intercept'), (10.0, 'Intercept')]
    """
    grammar.parse_formula(formula)
    name = str(column)
    columns = (
        validate(Settings, {"columns": settings.pop("columns", {})})
        .model_dump(exclude_defaults=True)
        .get("columns", {})
    )
    own = columns.get(name, {})
    checked = [
        validate(Settings, {"columns": {name: own | {"delta": each}}}).column(name).delta for each in deltas
    ]
    if not checked:
        raise InputError("There are no deltas to try; give some, such as [-1, 0, 1].")
    pooled = {}
    for number, delta in enumerate(dict.fromkeys(checked)):
        folder = f"delta-{number}" if isinstance(delta, str) else f"delta={delta!r}"
        store = None if out is None else f"{os.fspath(out).rstrip('/')}/{folder}"
        shift = f"where({only}, {delta}, 0)" if only else delta
        run = api.impute(table, store, columns=columns | {name: own | {"delta": shift}}, **settings)
        if not any(each["column"] == name and each["method"] for each in run.manifest["columns"]):
            raise InputError(
                f"Column {name!r} has no gaps to impute, so a delta changes nothing; choose another column."
            )
        pooled[delta if isinstance(delta, str) else float(delta)] = run.pool(formula, family)
    result = pd.concat(pooled, names=["delta"])
    if not any(isinstance(delta, str) for delta in pooled):
        result.attrs = result.attrs | {"tipping_points": _tipping_points(result)}
    return result


def _tipping_points(pooled: pd.DataFrame) -> dict[str, float]:
    """Interpolated between the deltas that were tried. A term whose conclusion never changes has none."""
    points = {}
    for term, rows in pooled.sort_index().groupby("term", sort=False):
        deltas, crossings = rows.index.get_level_values("delta").to_numpy(), []
        for ends in (rows.ci_low.to_numpy(), rows.ci_high.to_numpy()):
            for at in np.flatnonzero(np.diff(ends > 0)):
                crossings.append(deltas[at] - ends[at] * np.diff(deltas)[at] / np.diff(ends)[at])
        if crossings:
            points[str(term)] = float(min(crossings, key=abs))
    return points
