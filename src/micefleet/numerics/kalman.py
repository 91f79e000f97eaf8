"""A Kalman filter over rows that stand in order of group and time.

A row's residual is the sum of a few states, each times a loading, and noise. A state is drawn afresh when a
group of its level begins. An intercept or a slope then stays; a serial state fades with time. The filter
keeps the covariance that earlier rows have *explained*, which fades and is forgotten with its states.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from micefleet.numerics.jit import (
    LANES,
    divide,
    first_lane,
    inlined,
    kernel,
    like,
    load,
    minus,
    multiply,
    multiply_add,
    plus,
    splat,
    store,
)
from micefleet.numerics.matrix import Matrix, Packed
from micefleet.numerics.rows import of_numbers, prefetch_strips, strip_of
from micefleet.numerics.vectors import scattered

_TILE_ROWS = 2048
# Of the variance, the least share that an interval may take away. A row that tells less tells nothing.
_LEAST_NEWS = 1e-9


@dataclass(frozen=True)
class States:
    """The last axis of each array has `LANES` variants: the model itself, then each parameter nudged."""

    #: The level whose groups each state belongs to, from 0 for the outermost.
    levels: np.ndarray
    #: Shape (states, states, lanes).
    covariance: np.ndarray
    noise: np.ndarray
    #: At which the last state fades, or zeros if none is serial.
    rate: np.ndarray
    #: How much of the last state's variance it lacks as a group opens.
    settled: np.ndarray

    def prior(self, groups: int) -> Known:
        known = Known.nothing(groups, len(self.levels))
        known.explained[:, -1, -1] = self.settled[0]
        return known


@dataclass(frozen=True)
class Known:
    """What is known of the states as each innermost group begins or ends. One entry may serve all."""

    #: Shapes (groups, states) and (groups, states, states).
    means: np.ndarray
    explained: np.ndarray

    @classmethod
    def nothing(cls, groups: int, states: int) -> Known:
        return cls(np.zeros((groups, states)), np.zeros((groups, states, states)))


@dataclass(frozen=True)
class Series:
    #: For each row, the outermost level at which it begins a group, or the number of levels if at none.
    begins: np.ndarray
    #: The number of levels.
    depth: int
    #: Shape (rows, states).
    loadings: np.ndarray
    #: The time since the row before. Empty if no state is serial.
    waits: np.ndarray
    #: The residual lies between these, which may be equal. NaN where it is not observed.
    low: np.ndarray
    high: np.ndarray


class Filtered:
    def __init__(
        self, series: Series, states: States, prior: Known | None = None, *, scoring: bool = False
    ) -> None:
        rows, count = series.loadings.shape
        self.series, self.states, self.prior = series, states, prior or states.prior(1)
        self.lasting = np.exp(-states.rate[0] * series.waits)
        #: Each state's covariance with the row's residual, given the rows before.
        self.links = np.empty((rows, count))
        #: Each residual, the surprise in it, and one over the variance of that, or zero in a gap.
        self.values, self.surprises, self.weights = np.empty((3, rows))
        self._scoring = np.empty((2 * rows * scoring, LANES))
        self._scored = self._run(Known.nothing(0, count))

    def _run(self, ends: Known) -> int:
        series, states, count = self.series, self.states, len(self.states.levels)
        work = np.zeros((count, LANES)), np.zeros((count, count, LANES)), np.zeros((count, LANES))
        return _filter(
            (
                series.begins,
                series.depth,
                series.loadings,
                series.waits,
                self.lasting,
                series.low,
                series.high,
            ),
            (states.levels, states.covariance, states.noise, states.rate, states.settled),
            (self.prior.means, self.prior.explained, ends.means, ends.explained),
            (self.links, self.values, self.surprises, self.weights, self._scoring),
            work,
        )

    def ends(self) -> Known:
        ends = Known.nothing(
            int(np.count_nonzero(self.series.begins < self.series.depth)), len(self.states.levels)
        )
        self._run(ends)
        return ends

    def information(self) -> np.ndarray:
        """Of the nudges. Its first row has what each adds to the log likelihood instead."""
        return self._scoring[: self._scored].T @ self._scoring[: self._scored]

    def cross_products(self, matrix: Matrix) -> np.ndarray:
        """Of the columns made independent from row to row, with the residuals in place of the last."""
        (strips, _, places, width, _), series, size = matrix.strips, self.series, len(matrix.slots)
        means, total = np.zeros((len(self.states.levels), width)), np.zeros((size, size))
        tile = np.empty((_TILE_ROWS, width), np.float32)
        for first in range(0, len(matrix), _TILE_ROWS):
            part = slice(first, first + _TILE_ROWS)
            count = _whiten(
                (matrix.x.numbers, matrix.x.flags, matrix.rows[part], strips, places[-1]),
                (series.begins[part], series.loadings[part], self.lasting[part], self.states.levels),
                (self.links[part], self.surprises[part], self.weights[part]),
                means,
                tile,
            )
            total += Matrix.whole(Packed.of(tile[:count]), places).gram(precise=False)
        return total

    @property
    def _course(self) -> tuple[tuple, tuple]:
        series = self.series
        rows = series.begins, series.depth, series.loadings, self.lasting, self.states.levels
        return rows, (self.links, self.values, self.weights)

    def gradient(self, matrix: Matrix) -> np.ndarray:
        """The last row of `cross_products`, several times faster."""
        pulls = self.weights * self.surprises
        _smooth(*self._course, pulls, np.zeros(len(self.states.levels)), np.zeros(len(pulls)))
        pulls = scattered(pulls, matrix.rows, len(matrix.x))
        return Matrix.whole(matrix.x, matrix.slots).weighted_sums(pulls[None])[0]

    def draw(self, normals: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Each row's sum of states, from their posterior (Durbin and Koopman 2002).

        `normals` gives a fresh number for each of the rows that it is asked about.
        """
        series, states, count = self.series, self.states, len(self.states.levels)
        firsts, every = np.flatnonzero(series.begins < series.depth), np.arange(len(series.begins))
        # The symmetric root keeps levels apart, and allows for a state that is known.
        spectrum, axes = np.linalg.eigh(states.covariance[..., 0] - self.prior.explained)
        roots = axes * np.sqrt(spectrum.clip(0))[:, None] @ axes.swapaxes(1, 2)
        starts = self.prior.means + np.einsum("gkl,lg->gk", roots, [normals(firsts) for _ in range(count)])
        shocks, effects = np.sqrt(states.covariance[-1, -1, 0] * (1 - self.lasting**2)), np.empty(len(every))
        if len(shocks):
            shocks *= normals(every)
        pulls = normals(every)
        _draw(*self._course, (np.ascontiguousarray(starts), shocks, pulls), np.zeros(count), effects)
        _smooth(*self._course, pulls, np.zeros(count), effects)
        return effects


@inlined
def _truncated(low: float, high: float) -> tuple[float, float]:
    """Of a standard normal that lies between these: its mean, and the share of its variance that is gone."""
    sign = -1.0 if low > -high else 1.0
    low, high = (-high, -low) if sign < 0 else (low, high)
    low, high = max(low, -40.0), min(high, 40.0)
    chance, left, right = 0.5 * math.erfc(-high * 0.5**0.5), 0.0, math.exp(-0.5 * high * high)
    # Most intervals are open on this side.
    if low > -40:
        chance, left = chance - 0.5 * math.erfc(-low * 0.5**0.5), math.exp(-0.5 * low * low)
    if not chance > 1e-200:
        return sign * high, 1.0
    scale = (2 * math.pi) ** -0.5 / chance
    mean = (left - right) * scale
    return sign * mean, min(max(mean * mean - (low * left - high * right) * scale, _LEAST_NEWS), 1.0)


@inlined
def _stays(state: int, row: int, begins: np.ndarray, lasting: np.ndarray, levels: np.ndarray) -> float:
    """The share of a state that lasts from the row before."""
    if levels[state] >= begins[row]:
        return 0.0
    return lasting[row] if len(lasting) and state == len(levels) - 1 else 1.0


@kernel
def _filter(rows: tuple, model: tuple, known: tuple, found: tuple, work: tuple) -> int:
    """An interval counts as the normal observation that would move the states as it does."""
    begins, depth, loadings, waits, lasting, low, high = rows
    levels, covariance, noise, rate, settled = model
    prior_means, prior_explained, end_means, end_explained = known
    links, values, surprises, weights, scoring = found
    means, explained, linked = work
    count, group, scored, shape = len(levels), -1, 0, load(noise, 0)
    zero, one, last = splat(0.0, shape), splat(1.0, shape), len(levels) - 1
    nudged = minus(load(rate, 0), splat(rate[0], shape))
    for i in range(len(begins)):
        if begins[i] < depth:
            group += 1
            own = min(group, len(prior_means) - 1)
            for k in range(count):
                if levels[k] >= begins[i]:
                    store(means, k * LANES, splat(prior_means[own, k], shape))
                    for j in range(count):
                        value = splat(prior_explained[own, k, j], shape)
                        store(explained, (k * count + j) * LANES, value)
                        store(explained, (j * count + k) * LANES, value)
            at, lacking = (count * count - 1) * LANES, minus(load(settled, 0), splat(settled[0], shape))
            store(explained, at, plus(load(explained, at), lacking))
        elif len(waits):
            stays = multiply(splat(lasting[i], shape), multiply_add(splat(-waits[i], shape), nudged, one))
            store(means, last * LANES, multiply(load(means, last * LANES), stays))
            for k in range(count):
                for at in ((k * count + last) * LANES, (last * count + k) * LANES):
                    store(explained, at, multiply(load(explained, at), stays))
        mean, variance = zero, shape
        for k in range(count):
            link = zero
            for j in range(count):
                at = (k * count + j) * LANES
                link = multiply_add(
                    minus(load(covariance, at), load(explained, at)), splat(loadings[i, j], shape), link
                )
            store(linked, k * LANES, link)
            links[i, k] = first_lane(link)
            mean = multiply_add(load(means, k * LANES), splat(loadings[i, k], shape), mean)
            variance = multiply_add(link, splat(loadings[i, k], shape), variance)
        surprises[i], weights[i], value = 0.0, 0.0, low[i]
        if value == value:
            if value < high[i]:
                expected, sd = first_lane(mean), math.sqrt(first_lane(variance))
                shift, gone = _truncated((value - expected) / sd, (high[i] - expected) / sd)
                value = expected + sd * shift / gone
                variance = minus(variance, splat(sd * sd * (1 - 1 / gone), shape))
            surprise, weight = minus(splat(value, shape), mean), divide(one, variance)
            values[i], surprises[i], weights[i] = value, first_lane(surprise), first_lane(weight)
            for k in range(count):
                gain = multiply(load(linked, k * LANES), weight)
                store(means, k * LANES, multiply_add(gain, surprise, load(means, k * LANES)))
                for j in range(count):
                    at = (k * count + j) * LANES
                    store(explained, at, multiply_add(gain, load(linked, j * LANES), load(explained, at)))
            if len(scoring):
                root = math.sqrt(weights[i])
                size = surprises[i] * root
                wider = multiply(
                    minus(variance, splat(first_lane(variance), shape)), splat(weights[i] * 0.5**0.5, shape)
                )
                closer = multiply(minus(splat(first_lane(mean), shape), mean), splat(-root, shape))
                excess = (size * size - 1) * 0.5**0.5
                if low[i] < high[i]:
                    # No formula gives an interval's information, so the squares of its scores stand in.
                    both = multiply_add(wider, splat(excess, shape), multiply(closer, splat(size, shape)))
                    store(scoring, scored * LANES, both)
                    scoring[scored, 0] = 1.0
                    scored += 1
                else:
                    store(scoring, scored * LANES, wider)
                    store(scoring, (scored + 1) * LANES, closer)
                    scoring[scored, 0], scoring[scored + 1, 0] = excess, size
                    scored += 2
        if len(end_means):
            for k in range(count):
                end_means[group, k] = means[k, 0]
                for j in range(count):
                    end_explained[group, k, j] = explained[k, j, 0]
    return scored


@kernel
def _whiten(design: tuple, rows: tuple, found: tuple, means: np.ndarray, out: np.ndarray) -> int:
    x, flags, numbers, strips, own = design
    begins, loadings, lasting, levels = rows
    links, surprises, weights = found
    width, count, written, shape = means.shape[1], len(levels), 0, load(means, 0)
    dense = of_numbers(x, strips)
    for i in range(len(numbers)):
        prefetch_strips(x, numbers, i + 16, dense)
        for k in range(count):
            stays = _stays(k, i, begins, lasting, levels)
            if stays != 1:
                for at in range(k * width, (k + 1) * width, LANES):
                    store(means, at, multiply(load(means, at), splat(stays, shape)))
        if weights[i] > 0:
            root = math.sqrt(weights[i])
            for j in range(0, width, LANES):
                left = like(means, strip_of(x, flags, numbers[i], strips[j >> 3]))
                for k in range(count):
                    left = multiply_add(load(means, k * width + j), splat(-loadings[i, k], shape), left)
                for k in range(count):
                    at = k * width + j
                    store(
                        means, at, multiply_add(left, splat(links[i, k] * weights[i], shape), load(means, at))
                    )
                store(out, written * width + j, like(out, multiply(left, splat(root, shape))))
            out[written, own] = surprises[i] * root
            written += 1
    return written


@kernel
def _draw(rows: tuple, found: tuple, random: tuple, states: np.ndarray, effects: np.ndarray) -> None:
    """Make up states and residuals, and turn `pulls` from normals into those of real less made-up ones."""
    begins, depth, loadings, lasting, levels = rows
    links, values, weights = found
    starts, shocks, pulls = random
    count, group, last = len(levels), -1, len(levels) - 1
    for i in range(len(begins)):
        if begins[i] < depth:
            group += 1
            for k in range(count):
                if levels[k] >= begins[i]:
                    states[k] = starts[group, k]
        elif len(lasting):
            states[last] = lasting[i] * states[last] + shocks[i]
        effect, variance = 0.0, 0.0
        for k in range(count):
            effect += loadings[i, k] * states[k]
            variance += loadings[i, k] * links[i, k]
        effects[i] = effect
        if weights[i] > 0:
            noise = pulls[i] * math.sqrt(max(1 / weights[i] - variance, 0.0))
            pulls[i] = weights[i] * (values[i] - effect - noise)
            for k in range(count):
                states[k] += links[i, k] * pulls[i]


@kernel
def _smooth(rows: tuple, found: tuple, pulls: np.ndarray, states: np.ndarray, effects: np.ndarray) -> None:
    """Take from each row's pull what later rows account for, and add what all pulls do to `effects`.

    `states` are zeros, and gather the pull of later rows.
    """
    begins, _, loadings, lasting, levels = rows
    links, _, weights = found
    count = len(levels)
    for i in range(len(begins) - 1, -1, -1):
        pull = pulls[i] if weights[i] > 0 else 0.0
        for k in range(count):
            pull -= weights[i] * links[i, k] * states[k]
        for k in range(count):
            states[k] += loadings[i, k] * pull
            effects[i] += links[i, k] * states[k]
            states[k] *= _stays(k, i, begins, lasting, levels)
        pulls[i] = pull
