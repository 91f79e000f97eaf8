"""The linear mixed model behind a column's group effects, and one block's rows as it sees them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import NamedTuple

import numpy as np

from micefleet.methods import Record
from micefleet.methods.norm import truncated_normal
from micefleet.numerics.kalman import Filtered, Known, Series, States
from micefleet.numerics.matrix import Matrix, Packed
from micefleet.numerics.noise import Noise, derive_key
from micefleet.numerics.vectors import gather, scattered
from micefleet.sampler.block import NO_ROWS, Block
from micefleet.sampler.latents import Effect

_FARTHEST = 20.0
_GIBBS_STEPS = 2


class Sums(NamedTuple):
    #: Of the predictors and the residual, weighted by the model's covariance; or its last row alone.
    cross: np.ndarray
    #: What `Filtered.information` gives.
    information: np.ndarray
    #: The rows, and for a latent the sum and squares of their fitted means.
    moments: np.ndarray
    #: For each group of a crossed factor, the information in its rows, and their pull on its effect.
    by_crossed: np.ndarray | None


@dataclass(frozen=True)
class MixedModel:
    effect: Effect
    #: The column, and its intercept and predictors.
    name: str
    slots: np.ndarray
    completed: bool
    coefficients: np.ndarray
    parameters: np.ndarray
    #: The spread of a latent, by which its cuts are multiplied.
    stretch: float = 1.0
    #: Of each group of the crossed factor.
    crossed: np.ndarray | None = None

    def to_record(self) -> Record:
        return {name: value for name, value in vars(self).items() if name != "effect"}


class MixedRows:
    """One block's rows in order, as a mixed model sees them."""

    def __init__(self, model: MixedModel, block: Block, fitting: bool) -> None:
        self.model, self.block, self.groups = model, block, block.groups
        self._cases = block.cases(model.name, model.slots, completed=model.completed, held_out=not fitting)
        level = block.plan.level_of(model.name)
        self._one_per_group = level is not None
        self.matrix = Matrix(block.x, self.groups.order, model.slots)
        if level is not None:
            # A column that is constant within groups has one row for each.
            self.matrix = self.matrix[self.groups.places(self._cases.rows, level)]
        # Rows are read several times faster as they lie than in the order of their groups.
        means = Matrix.whole(block.x, model.slots).scores(model.coefficients[None])[0]
        self.means = gather(means, self.matrix.rows).astype(np.float64)

    @cached_property
    def crossed_codes(self) -> np.ndarray:
        assert self.model.effect.crossed is not None
        return self.block.crossed_codes(self.model.effect.crossed).take(self.matrix.rows)

    @property
    def offsets(self) -> np.ndarray | float:
        return 0.0 if self.model.crossed is None else np.append(self.model.crossed, 0)[self.crossed_codes]

    def filtered(self, prior: Known | None = None, *, scoring: bool = False) -> Filtered:
        effect, variances, rows = self.model.effect, self.model.effect.variances, self.matrix.rows
        states = variances.states(self.model.parameters)
        values = scattered(self._cases.y.astype(np.float64), self._cases.rows, len(self.block.x), np.nan)
        low, high = effect.outcome.limits(gather(values, rows), self.model.stretch)
        loadings, expected = np.ones((len(rows), len(states.levels))), self.means + self.offsets
        if variances.sloped is not None:
            loadings[:, len(variances.inflation)] = (
                Matrix(self.block.x, rows, np.array([effect.slope])).dense()[:, 0].clip(-_FARTHEST, _FARTHEST)
            )
        begins = self.groups.begins
        if self._one_per_group:
            begins = begins.take(self.groups.starts[variances.depth][:-1])
        waits = np.fmin(self.groups.waits / effect.wait, effect.span) if variances.rates else np.empty(0)
        residuals = low - expected
        series = Series(
            begins, variances.depth, loadings, waits, residuals, residuals if high is low else high - expected
        )
        return Filtered(series, states, prior, scoring=scoring)

    def sums(self, curvature: bool) -> Sums:
        effect, filtered, by_crossed = self.model.effect, self.filtered(scoring=True), None
        matrix = replace(self.matrix, slots=np.append(self.model.slots, effect.slot))
        cross = filtered.cross_products(matrix) if curvature else filtered.gradient(matrix)[None]
        seen = filtered.weights > 0
        means = self.means[seen] if effect.outcome.cuts else np.empty(0)
        if effect.crossed is not None:
            size, weights = len(effect.crossed) + 1, (filtered.weights, filtered.weights * filtered.surprises)
            by_crossed = np.array([np.bincount(self.crossed_codes, each, size)[:-1] for each in weights])
        return Sums(
            cross,
            filtered.information(),
            np.array([np.count_nonzero(seen), means.sum(), means @ means]),
            by_crossed,
        )

    def draw(self, key: int, prior: Known | None = None) -> np.ndarray:
        """The effect in every row of the block."""
        model, filtered = self.model, self.filtered(prior)
        noise, latent = self.block.observed.noise(key, self.matrix.rows), bool(model.effect.outcome.cuts)
        effects, series, sd = filtered.draw(_normals(noise)), filtered.series, np.sqrt(model.parameters[0])
        last = series
        for number in range(_GIBBS_STEPS if latent and model.effect.variances.rates else 0):
            # A serial state can all but decide a level, and a normal posterior then leaks over the cuts.
            own, seen, values = (
                noise.branch(f"again {number}"),
                np.flatnonzero(filtered.weights),
                series.low.copy(),
            )
            low, high = ((limit - effects)[seen] / sd for limit in (series.low, series.high))
            values[seen] = effects[seen] + sd * truncated_normal(low, high, own.uniform()[seen])
            last = replace(series, low=values, high=values)
            effects = Filtered(last, filtered.states, prior).draw(_normals(own))
        if model.effect.own_slope:
            effects, slopes = self._with_slopes(last, filtered.states, key, prior)
            slopes = (slopes / (sd if latent else 1)).astype(np.float32)
            self.block.write_slots(self.matrix.rows, [model.effect.own_slope], slopes[None])
        # A latent's are scaled so that their coefficient is about one, which no prior holds back.
        effects = (effects + self.offsets) / (sd if latent else 1)
        if self._one_per_group:
            effects = effects.repeat(np.diff(self.groups.starts[model.effect.variances.depth]))
        return scattered(effects, self.groups.order, len(effects))

    def _with_slopes(
        self, series: Series, states: States, key: int, prior: Known | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """A draw of the effects, and of each row's slope: it gets an unobserved twin, one unit along."""
        begins, loadings, waits, low, high = (
            each.repeat(2, axis=0)
            for each in (series.begins, series.loadings, series.waits, series.low, series.high)
        )
        begins[1::2], waits[1::2], low[1::2] = series.depth, 0, np.nan
        loadings[1::2, len(self.model.effect.variances.inflation)] += 1
        twinned = Filtered(Series(begins, series.depth, loadings, waits, low, high), states, prior)
        noise = self.block.observed.noise(derive_key(key, "slopes"), self.matrix.rows.repeat(2))
        own, twins = twinned.draw(_normals(noise)).reshape(-1, 2).T
        return own, twins - own


class GroupTotals:
    """`MixedRows`, several times faster, for a plain number whose only effects are intercepts.

    A group's rows then tell of its effect through their total alone. The totals of one level are independent,
    and those of two go through the filter. What varies within groups is left to `with_spread_within`.
    """

    def __init__(self, model: MixedModel, block: Block, fitting: bool) -> None:
        self.model, self.block, self.groups = model, block, block.groups
        if block.fits_on_all and block.plan.learns_from_observed(model.name) and not model.completed:
            totals = block.sums.without(block.observed.gaps.get(model.name, NO_ROWS))
        else:
            cases = block.cases(model.name, model.slots, completed=model.completed, held_out=not fitting)
            totals = block.sums.over(cases.matrix.rows)
        self._totals = Matrix.whole(Packed.of(totals), np.append(model.slots, model.effect.own))
        self._firsts, self._sizes = self.groups.starts[-1][:-1], totals[:, 0].copy()
        # Over the root of its size, a total has the noise of one row.
        self._roots = np.sqrt(np.maximum(self._sizes, 1))
        self._residuals = self._totals.scores(np.append(-model.coefficients, 1)[None])[0] / self._roots
        self._nested = len(self.groups.starts) > 1

    def _filtered(self, scoring: bool) -> Filtered:
        variances, residuals = self.model.effect.variances, np.where(self._sizes > 0, self._residuals, np.nan)
        loadings = self._roots[:, None].repeat(variances.depth, axis=1)
        begins = self.groups.begins.take(self._firsts)
        series = Series(begins, variances.depth, loadings, np.empty(0), residuals, residuals)
        return Filtered(series, variances.states(self.model.parameters), scoring=scoring)

    def sums(self) -> Sums:
        parameters, sizes, residuals = self.model.parameters, self._sizes, self._residuals
        if self._nested:
            filtered, totals = self._filtered(scoring=True), self._totals.dense() / self._roots[:, None]
            totals[:, -1] = residuals
            cross = filtered.cross_products(Matrix.of(totals)) - totals.T @ totals / parameters[0]
            information = filtered.information()
        else:
            weights = (sizes > 0) / (parameters[0] + parameters[1] * sizes)
            cross = _of_residuals(self._totals.gram(-parameters[1] / parameters[0] * weights), self.model)
            nudges = self.model.effect.variances.nudges(parameters)
            scoring = np.array([residuals**2 * weights - 1, nudges[0] * weights, nudges[1] * sizes * weights])
            information = scoring @ scoring.T / 2
        return Sums(
            cross, information, np.array([sizes.sum(), np.count_nonzero(sizes), residuals @ residuals]), None
        )

    def draw(self, key: int) -> np.ndarray:
        """Each group's effect."""
        noise = self.block.observed.noise(key, self.groups.order.take(self._firsts))
        if self._nested:
            return self._filtered(scoring=False).draw(_normals(noise)) / self._roots
        within, between = self.model.parameters
        shares = between / (within + between * self._sizes)
        return shares * self._roots * self._residuals + np.sqrt(shares * within) * noise.normal()

    def products(self, effects: np.ndarray) -> np.ndarray:
        """Over the rows fitted, of each group's effect with the predictors, the column and itself."""
        return np.append(self._totals.weighted_sums(effects[None]), (effects * self._sizes) @ effects)


def _of_residuals(cross: np.ndarray, model: MixedModel) -> np.ndarray:
    """Cross-products of the predictors and the column, with its residual in its place."""
    change = np.eye(len(cross))
    change[:-1, -1] = -model.coefficients
    return change.T @ cross @ change


def with_spread_within(sums: Sums, model: MixedModel, cross: np.ndarray) -> Sums:
    """Complete those of `GroupTotals`, given the plain cross-products of the predictors and the column."""
    (rows, groups, between), noise = sums.moments, model.parameters[0]
    cross, information = _of_residuals(cross, model), sums.information.copy()
    nudge = model.effect.variances.nudges(model.parameters)[0] / noise
    information[0, 1] += nudge * (max(cross[-1, -1] - between, 0) / noise - (rows - groups)) / 2
    information[1, 1] += nudge**2 * (rows - groups) / 2
    return sums._replace(cross=sums.cross + cross / noise, information=information)


def _normals(noise: Noise) -> Callable[[np.ndarray], np.ndarray]:
    calls = count()
    return lambda places: noise.branch(next(calls), places).normal()
