"""What each part of the report shows. Nothing that rests on under `FEWEST_SHOWN` rows is drawn."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from micefleet.diagnostics.convergence import Statistic, Vectors, judged_sweeps
from micefleet.diagnostics.evidence import FEWEST_SHOWN, Evidence
from micefleet.methods import Record, method_named
from micefleet.report import charts
from micefleet.report.charts import Chart
from micefleet.sampler.block import as_working, is_gap
from micefleet.schema import Column

_PATTERN_COLUMNS, _PATTERNS = 24, 12
_TRACE_POINTS = 60
_LEVELS = 8
_DAY = 86_400


def patterns(evidence: Evidence) -> dict[str, Any]:
    """The commonest combinations of gaps among the columns that have most."""
    plan, observed = evidence.plan, evidence.sample.observed
    incomplete = [name for name in plan.incomplete if name in plan.table]
    names = sorted(incomplete, key=lambda name: -plan.margins[name].missing)[:_PATTERN_COLUMNS]
    keys = np.zeros(len(observed.identities), np.int64)
    for bit, name in enumerate(names):
        keys[is_gap(observed.values[name])] += 1 << bit
    found, counts = np.unique(keys, return_counts=True)
    common = [at for at in np.argsort(-counts, kind="stable")[:_PATTERNS] if counts[at] >= FEWEST_SHOWN]
    return {
        "rows": [
            (name, plan.margins[name].missing, [found[at] >> bit & 1 for at in common])
            for bit, name in enumerate(names)
        ],
        "shares": counts[common] / len(keys),
        "rest": 1 - counts[common].sum() / len(keys),
        "unlisted": len(incomplete) - len(names),
    }


def _spell(column: Column, value: float, step: float) -> str:
    if np.dtype(column.dtype).kind == "M":
        unit = "M" if step > 100 * _DAY else "D" if step >= _DAY else "s"
        moment = str(np.datetime64(int(value), "s").astype(f"datetime64[{unit}]"))
        return moment[-8:] if unit == "s" else moment
    return charts.number(value + column.origin, step)


def effects(evidence: Evidence, name: str, most: int) -> list[tuple[str, float]]:
    """The strongest predictors, with their coefficients as the first chain's audit log has them."""
    if (coefficients := evidence.coefficients(name)) is None:
        return []
    draw, design, target = evidence.draws[name], evidence.plan.design, evidence.plan.steps[name].target
    fitted = method_named(draw.method).in_own_units(draw.fitted, target, design, draw)
    parameters = evidence.last_model(name)["parameters"]
    # The log has a run of coefficients for each score, less an intercept that thresholds took up.
    skipped, found = len(draw.fitted) - len(fitted), []
    by_level = len(draw.codes) == len(coefficients) + 1 > 2
    for place in evidence.strongest(name):
        score = int(np.abs(coefficients[:, place]).argmax())
        codes = draw.codes[[0, score + 1] if by_level else []]
        if evidence.is_common(draw.slots[place]) and (target.margin.counts[codes] >= FEWEST_SHOWN).all():
            at = score * len(draw.slots) + place - skipped
            shown = evidence.slot_names[draw.slots[place]] == design.names[draw.slots[place]]
            found += [(parameters[at], float(fitted[at]))] * shown
        if len(found) >= most:
            break
    return found[:most]


def traces(evidence: Evidence, name: str) -> list[Chart]:
    plan, updates, last = evidence.plan, evidence.updates(name), int(evidence.last(name, "sweep")[0])
    column, counts = plan.schema[name], plan.margins[name].counts
    if last < 2 or evidence.last(name, "cells").min() < FEWEST_SHOWN:
        return []
    wanted = [Statistic("mean"), Statistic("sd")]
    if evidence.last(name, "shares_length")[0]:
        common = [code for code in np.argsort(-counts, kind="stable")[:2] if counts[code] >= FEWEST_SHOWN]
        wanted = [Statistic("share", str(column.levels[code])) for code in common[: 1 + (len(counts) > 2)]]
    wanted += [Statistic("coefficient", parameter) for parameter, _ in effects(evidence, name, 2)]
    if not evidence.reads_rare_labels(name):
        failed = [each for each in evidence.verdict.unsettled if each["column"] == name and "trace" in each]
        wanted[:0] = [Statistic(**each["trace"]) for each in failed]
    sweeps = np.unique(np.linspace(1, last, _TRACE_POINTS).round().astype(int))
    drawn = []
    for statistic in list(dict.fromkeys(wanted))[:3]:
        chains = np.array([_series(log, column, statistic, places[sweeps - 1]) for log, places in updates])
        spell = partial(_spell, column) if statistic.kind == "mean" else charts.number
        if np.isfinite(chains).any():
            drawn.append(charts.lines(str(statistic), sweeps, chains, judged_sweeps(last)[0], spell))
    return drawn


def _series(log: Record, column: Column, statistic: Statistic, places: np.ndarray) -> np.ndarray:
    """NaN at those updates whose model has no such parameter."""
    kind, subject = statistic
    if kind in ("mean", "sd"):
        return log[kind][places]
    if kind == "share":
        return Vectors(log, "shares")[places][:, list(map(str, column.levels)).index(subject)]
    values, fitted = np.full(len(places), np.nan), Vectors(log, "fitted")
    for number in np.unique(log["model"][places]):
        model, same = log["models"][number], log["model"][places] == number
        if kind == "sigma" and method_named(model["method"]).has_sigma:
            values[same] = fitted[places[same]][:, -1]
        elif kind == "coefficient" and subject in model["parameters"]:
            values[same] = fitted[places[same]][:, model["parameters"].index(subject)]
    return values


@dataclass(frozen=True)
class Shares:
    title: str
    #: A label, with its share of observed and of imputed values.
    levels: list[tuple[str, float, float]]


def distribution(evidence: Evidence, name: str) -> Chart | Shares | None:
    column, imputed = evidence.plan.schema[name], evidence.drawn_values(name)
    observed = as_working(evidence.sample.observed.values[name])
    observed = np.sort(observed[~np.isnan(observed)])
    if len(imputed) < FEWEST_SHOWN * len(evidence.imputed[name]) or len(observed) < 2 * FEWEST_SHOWN:
        return None
    if column.categorical:
        return _level_shares(evidence, column, imputed)
    return _histogram(column, observed, imputed, method_named(evidence.draws[name].method).extrapolates)


def _level_shares(evidence: Evidence, column: Column, imputed: np.ndarray) -> Shares:
    counts = evidence.plan.margins[column.name].counts
    shares = np.array(
        [counts / counts.sum(), np.bincount(imputed.astype(int), minlength=len(counts)) / len(imputed)]
    )
    common = [
        code for code in np.sort(np.argsort(-counts, kind="stable")[:_LEVELS]) if counts[code] >= FEWEST_SHOWN
    ]
    levels = [(str(column.levels[code]), shares[0, code], shares[1, code]) for code in common]
    if (rest := np.delete(shares, np.array(common, int), axis=1).sum(axis=1)).any():
        levels.append(("(other levels)", rest[0], rest[1]))
    return Shares(column.name, levels)


def _histogram(column: Column, observed: np.ndarray, imputed: np.ndarray, extrapolates: bool) -> Chart:
    """Between round numbers that leave out the extremes. The end bins take in the tails."""
    tail = max(FEWEST_SHOWN - 1, len(observed) // 200)
    low, high = observed[tail], observed[-1 - tail]
    if extrapolates:
        low, high = min(low, np.quantile(imputed, 0.02)), max(high, np.quantile(imputed, 0.98))
    spacing = column.step * column.unit
    span = max(high - low, abs(high) * 1e-9) if high > low else abs(high) or 1
    step = max(charts.round_step(span, min(max(math.isqrt(len(imputed)), 8), 40)), spacing)
    # Whole numbers sit in the middle of their bins.
    first = math.floor(low / step) * step - spacing / 2
    bins = int((high - first) / step) + 1
    shares = []
    for values in (observed, imputed):
        counts = np.bincount(((values - first) / step + 1e-6).clip(0, bins - 1).astype(int), minlength=bins)
        shares.append(np.where(counts >= FEWEST_SHOWN, counts, 0) / len(values))
    marks, gap = charts.round_values(first, first + bins * step, min(5, bins + 1))
    return charts.histogram(
        column.name, shares, [((mark - first) / (bins * step), _spell(column, mark, gap)) for mark in marks]
    )


def models(evidence: Evidence, notes: dict[str, str]) -> list[dict[str, Any]]:
    named = 4 if len(evidence.draws) <= 200 else 1 if len(evidence.draws) <= 2000 else 0
    return [
        {
            "column": name,
            "kind": step.target.column.kind,
            "missing": step.target.margin.missing,
            "method": evidence.draws[name].method,
            "rows": evidence.draws[name].rows,
            "predictors": len(evidence.predictors(name)),
            "effects": effects(evidence, name, named) if named else [],
            "note": notes.get(name, ""),
        }
        for name, step in evidence.plan.steps.items()
    ]


def column_seconds(evidence: Evidence) -> list[tuple[str, float]]:
    """The mean time of each column's update, slowest first."""
    seconds = {
        name: float(np.mean([log["seconds"][places] for log, places in evidence.updates(name)]))
        for name in evidence.plan.steps
    }
    return sorted(seconds.items(), key=lambda each: -each[1])
