"""Whether the chains have run long enough.

Each column is traced by the mean and spread (or level shares) of its imputed values and by its fitted
coefficients, at up to six evenly spaced sweeps in the later part of the run. Limits are set for
chains whose correlation from one of these sweeps to the next is `_MEMORY`, and are shared out over all
statistics. A movement counts only if it is also large beside the statistic's standard
error, which keeps frozen and constant traces from raising an alarm. A slow pair can
move too little to show, so it is held to the sweeps that the plan says it needs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from statistics import NormalDist
from typing import Any, Literal, NamedTuple

import numpy as np

from micefleet.methods import Record, Target, method_named
from micefleet.sampler.plan import Plan

#: With `sweeps="auto"`, the chains are judged after each of these.
AUTO_SWEEPS = (10, 20, 40, 80, 120, 160, 200, 250, 320, 400, 500, 640)
_POINTS = 6
# By the length of the run. A long one is granted more, so that chains that are slow but settled can pass.
_MEMORY = {80: 0.2, 200: 0.5}
# More chains than this would detect movements too small to matter, so they tighten no limit.
_MOST_CHAINS = 12
# The chance of a false alarm that each of R-hat and drift may spend over all statistics.
_ALARM = 0.02
# The least noise that a trace is credited with, in standard errors.
_NOISE = 1.0
# A coefficient's standard error comes from its last so many draws.
_DRAWS = 10
# A fit that leaves less than this share of a column's spread is exact but for rounding or matching.
_EXACT = 0.05
_MOST_LISTED = 20


class Statistic(NamedTuple):
    """Something about a column that is followed from sweep to sweep."""

    kind: Literal["mean", "sd", "share", "sigma", "coefficient"]
    #: The label of a share's level, or the name of a coefficient.
    subject: str = ""

    def __str__(self) -> str:
        return {"share": "share of ", "sigma": "residual sd", "coefficient": "coefficient "}.get(
            self.kind, self.kind
        ) + self.subject


class Trace(NamedTuple):
    """One column in one chain. Its statistics are the summaries, then the coefficients."""

    method: str
    summaries: list[Statistic]
    #: Names alone, since a wide table has millions.
    coefficients: list[str]
    #: Shape (sweeps judged, statistics).
    values: np.ndarray
    #: The squared standard error of each statistic.
    variances: np.ndarray
    #: Coefficients are comparable between chains that agree on this.
    held: bytes
    sweeps: int

    def statistic(self, place: int) -> Statistic:
        beyond = place - len(self.summaries)
        return self.summaries[place] if beyond < 0 else Statistic("coefficient", self.coefficients[beyond])


Traces = dict[str, Trace]


@dataclass(frozen=True)
class Verdict:
    #: None if there were too few sweeps to tell.
    converged: bool | None
    reason: str
    #: The worst statistic of each column that failed, worst first: column, check, value, limit, the
    #: `statistic` in words and, unless the store is of format 1, its fields as `trace`.
    unsettled: list[dict[str, Any]] = field(default_factory=list)


def judged_sweeps(sweeps: int) -> np.ndarray:
    points = min(_POINTS, sweeps // 2 + 1)
    # A run is long because it mixes slowly, and then only a longer view tells a slow approach from noise.
    spacing = sweeps // 8 if sweeps >= 80 else max(sweeps // 10, 1)
    return sweeps - spacing * np.arange(points)[::-1]


def updates(log: Record, plan: Plan) -> dict[str, np.ndarray]:
    """Each column's places in the log, one for each sweep after the start."""
    places = np.flatnonzero(log["sweep"] > 0)
    return {name: places[number :: len(plan.steps)] for number, name in enumerate(plan.steps)}


class Vectors:
    """Reads rows of one of a log's entries of varying length."""

    def __init__(self, log: Record, name: str) -> None:
        self._values, self.lengths = log[name], log[f"{name}_length"]
        self._starts = self.lengths.cumsum() - self.lengths

    def __getitem__(self, places: np.ndarray) -> np.ndarray:
        """The entries must be of one length."""
        return self._values[self._starts[places, None] + np.arange(self.lengths[places[-1]])]


def traces(log: Record, plan: Plan) -> Traces:
    if plan.exact_in_one_sweep:
        return {}
    vectors = [Vectors(log, name) for name in ("shares", "fitted", "drawn")]
    return {
        name: _trace(log, plan.steps[name].target, places, *vectors)
        for name, places in updates(log, plan).items()
    }


def _trace(
    log: Record, target: Target, places: np.ndarray, shares: Vectors, fitted: Vectors, drawn: Vectors
) -> Trace:
    judged, last = places[judged_sweeps(len(places)) - 1], places[-1]
    summaries, values, variances = _summaries(log, target, judged, shares)
    model, names, held = log["models"][log["model"][last]], [], b""
    parameters, same = model["parameters"], log["model"] == log["model"][last]
    if same[judged].all() and 0 < len(parameters) == fitted.lengths[last] == drawn.lengths[last]:
        recent = places[-_DRAWS:][same[places[-_DRAWS:]]]
        estimates, errors = fitted[judged], np.square(drawn[recent] - fitted[recent]).mean(axis=0)
        zeros, sigma = estimates == 0, method_named(model["method"]).has_sigma
        # A model that serves no row is not drawn again.
        idle = (drawn[judged[-2:]] == drawn[judged[-1:]]).all()
        if idle or (sigma and estimates[-1, -1] < _EXACT * target.scale):
            errors[:] = 0
        # Of two redundant predictors either may be held at zero. Only sigma is blind to the choice.
        steady = np.arange(len(parameters) - sigma) if (zeros == zeros[-1]).all() else np.arange(0)
        kept = np.concatenate([np.full(sigma * 1, -1), steady])
        summaries += [Statistic("sigma")] * sigma
        names, held = parameters[: len(steady)], zeros[-1].tobytes()
        values, variances = np.hstack([values, estimates[:, kept]]), np.append(variances, errors[kept])
    return Trace(model["method"], summaries, names, values, variances, held, len(places))


def _summaries(
    log: Record, target: Target, judged: np.ndarray, shares: Vectors
) -> tuple[list[Statistic], np.ndarray, np.ndarray]:
    """Their variances are those between independent draws from a bootstrap of the observed values."""
    margin, cells = target.margin, max(log["cells"][judged].min(), 1)
    weight = 1 / cells + 1 / max(log["rows_fitted"][judged[-1]], 1)
    if shares.lengths[judged[-1]]:
        values = shares[judged]
        usual = (values.mean(axis=0) + margin.counts / max(margin.observed, 1)) / 2
        statistics = [Statistic("share", str(level)) for level in target.column.levels]
        return statistics, values, usual * (1 - usual) * weight + cells**-2.0
    values = np.column_stack([log["mean"][judged], log["sd"][judged]])
    variance = np.fmax(margin.sd, values[-1, 1]) ** 2 * weight
    squares = np.square((margin.quantiles - margin.mean) / (margin.sd or 1))
    kurtosis = max(squares @ squares / len(squares), 3)
    return [Statistic("mean"), Statistic("sd")], values, np.array([variance, variance * (kurtosis - 1) / 4])


def judge(chains: Sequence[Traces], plan: Plan) -> Verdict:
    if plan.exact_in_one_sweep:
        return Verdict(True, "No model reads an imputed cell, so one sweep is exact.")
    if (sweeps := next(iter(chains[0].values())).sweeps) < 3:
        return Verdict(None, "It takes at least 3 sweeps to judge convergence.")
    count = sum(len(trace.variances) for trace in chains[0].values())
    z = -NormalDist().inv_cdf(_ALARM / count / 2)
    # Chains that ended with different methods need not agree.
    alike = all(chain[name].method == trace.method for chain in chains for name, trace in chains[0].items())
    failures = (
        _too_soon(name, plan, sweeps) or _worst(name, [chain[name] for chain in chains], z, alike)
        for name in plan.steps
    )
    unsettled = sorted(filter(None, failures), key=lambda each: each["limit"] / each["value"])
    if unsettled:
        reason = f"{len(unsettled):,} of {len(plan.steps):,} columns have yet to settle."
        return Verdict(False, reason, unsettled[:_MOST_LISTED])
    agreement = ", and the chains agree" * (len(chains) > 1 and alike)
    return Verdict(True, f"None of {count:,} traced statistics drifts{agreement}.")


def _too_soon(column: str, plan: Plan, sweeps: int) -> dict[str, Any] | None:
    if not (pair := plan.slow_pairs.get(column)) or pair.sweeps <= sweeps:
        return None
    return _failure(column, Statistic("coefficient", pair.partner), "overlap", pair.sweeps, sweeps)


def _failure(column: str, statistic: Statistic, check: str, value: float, limit: float) -> dict[str, Any]:
    words = {"statistic": str(statistic), "trace": statistic._asdict()}
    return {"column": column, **words, "check": check, "value": value, "limit": limit}


def _worst(column: str, chains: Sequence[Trace], z: float, alike: bool) -> dict[str, Any] | None:
    first = chains[0]
    layout = first.summaries, first.coefficients, first.held
    comparable = all((trace.summaries, trace.coefficients, trace.held) == layout for trace in chains)
    size = len(first.variances) if comparable else min(len(trace.summaries) for trace in chains)
    errors = np.sqrt(np.mean([trace.variances[:size] for trace in chains], axis=0))
    # Few draws give a rough standard error, so err on the large side.
    errors *= max(1, _DRAWS / (len(chains) * first.sweeps))
    with np.errstate(all="ignore"):
        values = np.array([trace.values[:, :size] for trace in chains]) / errors
    usable = np.isfinite(values).all(axis=(0, 1))
    if not usable.any():
        return None
    values, (m, points, _) = values[:, :, usable], values.shape
    memory = float(np.interp(first.sweeps, list(_MEMORY), list(_MEMORY.values())))
    checks = {"drift": (drift(values, memory), z)}
    if m > 1 and points > 3 and alike:
        apart = values.mean(axis=1).var(axis=0, ddof=1) > _NOISE**2 * f_quantile(z, m - 1, np.inf)
        rhats = np.ones(len(apart))
        if apart.any():
            rhats[apart] = split_rhat(values[:, :, apart])
        checks["R-hat"] = rhats, _rhat_limit(z, min(m, _MOST_CHAINS), points // 2, memory)
    check, (scores, limit) = max(checks.items(), key=lambda item: item[1][0].max() / item[1][1])
    if scores.max() <= limit:
        return None
    statistic = first.statistic(np.flatnonzero(usable)[scores.argmax()])
    return _failure(column, statistic, check, round(float(scores.max()), 2), round(float(limit), 2))


def drift(values: np.ndarray, memory: float) -> np.ndarray:
    """The chains' common slope as a z score. `values` has shape (chains, points, statistics)."""
    m, points, _ = values.shape
    slope, off_curve, within_noise, curve_noise = _trend(points, memory)
    centred = values - values.mean(axis=1, keepdims=True)
    common = centred.mean(axis=0)
    squares = np.square(centred - common).sum(axis=(0, 1)) + m * np.square(off_curve @ common).sum(axis=0)
    variance = squares / max((m - 1) * within_noise + curve_noise, 0.1)
    return np.abs(slope @ common) * np.sqrt(min(m, _MOST_CHAINS) / np.maximum(variance, _NOISE**2))


def _correlations(points: int, memory: float) -> np.ndarray:
    return memory ** np.abs(np.arange(points) - np.arange(points)[:, None])


@cache
def _trend(points: int, memory: float) -> tuple[np.ndarray, np.ndarray, float, float]:
    """For a well-mixed chain of unit variance: slope weights of unit variance, the projection off a
    parabola, and the expected sums of squares about the mean and about the parabola.
    """
    times, correlations = np.linspace(-1, 1, points), _correlations(points, memory)
    curve = np.linalg.qr(np.vander(times, 3))[0]
    off_curve = np.eye(points) - curve @ curve.T
    slope = times / np.sqrt(times @ correlations @ times)
    return slope, off_curve, points * (1 - correlations.mean()), np.trace(off_curve @ correlations)


def split_rhat(values: np.ndarray) -> np.ndarray:
    """Rank-normalised split R-hat (Vehtari et al. 2021) of an array of shape (chains, draws, statistics)."""
    m, draws, size = values.shape
    half = draws // 2
    pooled = np.concatenate([values[:, :half], values[:, -half:]]).reshape(-1, size)
    count, normal = len(pooled), NormalDist()
    # For each rank and half rank, since ties take the mean of theirs.
    scores = np.array(
        [normal.inv_cdf((twice / 2 + 0.625) / (count + 0.25)) for twice in range(2 * count - 1)]
    )
    twice_ranks = [
        ordered.searchsorted(own, "left") + ordered.searchsorted(own, "right") - 1
        for own, ordered in zip(pooled.T, np.sort(pooled.T), strict=True)
    ]
    halves = scores[np.array(twice_ranks).T].reshape(2 * m, half, size)
    between, within = halves.mean(axis=1).var(axis=0, ddof=1), halves.var(axis=1, ddof=1).mean(axis=0)
    return np.sqrt((half - 1) / half + (between + 1e-6 / half) / (within + 1e-6))


def _rhat_limit(z: float, m: int, half: int, memory: float) -> float:
    between = _correlations(half, memory).mean()
    within = (1 - between) * half / (half - 1)
    return ((half - 1) / half + between / within * f_quantile(z, 2 * m - 1, 2 * m * (half - 1))) ** 0.5


def f_quantile(z: float, above: float, below: float) -> float:
    """Paulson's approximation, at the level of the normal quantile `z`."""
    a, b = 2 / (9 * above), 2 / (9 * below)
    if (scale := (1 - b) ** 2 - z * z * b) <= 0:
        return np.inf
    return (
        ((1 - a) * (1 - b) + z * ((1 - b) ** 2 * a + (1 - a) ** 2 * b - a * b * z * z) ** 0.5) / scale
    ) ** 3
