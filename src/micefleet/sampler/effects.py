"""Group effects and serial correlation, for a column of any kind and with any method.

Before a column's model is fitted, a linear mixed model of it is, and each row's effect is drawn from that
into a slot of the design: the sum of its groups' intercepts, their slope, and a state that fades with time.
Given that slot the rows are independent, and the column's own method takes it like any predictor.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np

from micefleet.methods import Draw, Record
from micefleet.methods.norm import truncated_normal
from micefleet.numerics.kalman import Filtered, Known, Series
from micefleet.numerics.linalg import Cholesky
from micefleet.numerics.matrix import Matrix
from micefleet.numerics.noise import derive_key
from micefleet.sampler.block import Block
from micefleet.sampler.groups import key_of
from micefleet.sampler.latents import Effect
from micefleet.sampler.plan import Step

_MOST_PASSES = 25
# A step of so many standard errors, as a root mean square, lands within a small part of one.
_SETTLED = 2.0
# From afar, short steps may only be creeping along a bent ridge.
_FIRST_SETTLED = 0.3
# Of the priors on standardised slopes: for a number, and for a latent.
_PRIOR_SD, _LATENT_PRIOR_SD = 10.0, 1.5
_FARTHEST = 20.0
_GIBBS_STEPS = 2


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
        self.means = self.matrix.scores(model.coefficients[None])[0].astype(np.float64)

    @cached_property
    def crossed_codes(self) -> np.ndarray:
        """Past the last for a row whose group the plan does not know."""
        grouping, keys = self.block.plan.grouping, self.model.effect.crossed
        assert grouping and grouping.crossed and keys is not None
        own = self.block.observed.values[key_of(grouping.crossed)].take(self.matrix.rows)
        codes = keys.searchsorted(own).clip(max=len(keys) - 1)
        return np.where(keys[codes] == own, codes, len(keys))

    @property
    def offsets(self) -> np.ndarray | float:
        return 0.0 if self.model.crossed is None else np.append(self.model.crossed, 0)[self.crossed_codes]

    def filtered(self, prior: Known | None = None, *, scoring: bool = False) -> Filtered:
        effect, variances, rows = self.model.effect, self.model.effect.variances, self.matrix.rows
        states, values = variances.states(self.model.parameters), np.full(len(self.block.x), np.nan)
        values[self._cases.rows] = self._cases.y
        low, high = effect.outcome.limits(values.take(rows), self.model.stretch)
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

    def write(self, key: int, prior: Known | None = None, *, track: bool = False) -> np.ndarray:
        """Draw the effects into their slot. If tracking, return its cross-products as a change from zeros."""
        block, model, rows = self.block, self.model, self.matrix.rows
        noise = block.observed.noise(key, rows)
        calls, filtered = count(), self.filtered(prior)

        def normals(places: np.ndarray) -> np.ndarray:
            return noise.branch(next(calls), places).normal()

        effects, series = filtered.draw(normals), filtered.series
        for _ in range(_GIBBS_STEPS if model.effect.outcome.cuts and model.effect.variances.rates else 0):
            # A serial state can all but decide a level, and a normal posterior then leaks over the cuts.
            sd, seen = np.sqrt(model.parameters[0]), np.flatnonzero(filtered.weights)
            low, high, values = (
                ((series.low - effects) / sd)[seen],
                ((series.high - effects) / sd)[seen],
                series.low.copy(),
            )
            values[seen] = effects[seen] + sd * truncated_normal(
                low, high, noise.branch(next(calls), seen).uniform()
            )
            effects = Filtered(replace(series, low=values, high=values), filtered.states, prior).draw(normals)
        effects += self.offsets
        if model.effect.outcome.cuts:
            # So that its coefficient is about one, which no prior holds back.
            effects /= np.sqrt(model.parameters[0])
        if self._one_per_group:
            effects = effects.repeat(np.diff(self.groups.starts[model.effect.variances.depth]))
        block.x.numbers[:, model.effect.slot] = 0
        return block.write_slots(
            self.groups.order, model.effect.slot, effects.astype(np.float32)[None], track
        )


@dataclass(frozen=True)
class ScoringQuery:
    model: MixedModel

    def answer(self, block: Block) -> tuple[Any, ...]:
        rows, effect = MixedRows(self.model, block, fitting=True), self.model.effect
        filtered, by_crossed = rows.filtered(scoring=True), None
        cross = filtered.cross_products(replace(rows.matrix, slots=np.append(self.model.slots, effect.slot)))
        seen = filtered.weights > 0
        means = rows.means[seen] if effect.outcome.cuts else np.empty(0)
        if effect.crossed is not None:
            weights = filtered.weights, filtered.weights * filtered.surprises
            by_crossed = np.array(
                [np.bincount(rows.crossed_codes, each, len(effect.crossed) + 1)[:-1] for each in weights]
            )
        moments = np.array([np.count_nonzero(seen), means.sum(), means @ means])
        return cross, filtered.information(), moments, by_crossed


@dataclass(frozen=True)
class EffectsQuery:
    """An order to draw the effects, which answers with their cross-products."""

    model: MixedModel
    key: int

    def answer(self, block: Block) -> np.ndarray:
        rows = MixedRows(self.model, block, fitting=False)
        return rows.write(self.key, track=block.plan.keeps_cross_products)


def mixed_models(step: Step, draw: Draw) -> list[MixedModel]:
    return [MixedModel(effect, **record) for effect, record in zip(step.effects, draw.effects, strict=True)]


def write_effects(block: Block, model: MixedModel, key: int, prior: Known | None = None) -> None:
    MixedRows(model, block, fitting=False).write(derive_key(key, "effects", model.effect.slot), prior)


def draw_mixed_model(
    ask: Callable[[ScoringQuery], Any],
    effect: Effect,
    step: Step,
    completed: bool,
    memory: Record,
    rng: np.random.Generator,
) -> MixedModel:
    """Fit on all rows by Fisher scoring, from where `memory` left off, and draw the parameters."""
    slots = step.slots[~np.isin(step.slots, [each.slot for each in step.effects])]
    variances, latent = effect.variances, bool(effect.outcome.cuts)
    known = dict(zip(memory["slots"].tolist(), memory["coefficients"], strict=True)) if memory else {}
    total = memory.get("total", effect.residual_variance)
    crossed = None if effect.crossed is None else memory.get("crossed", np.zeros(len(effect.crossed)))
    model = MixedModel(
        effect,
        step.name,
        slots,
        completed,
        np.array([known.get(slot, 0.0) for slot in slots.tolist()]),
        memory["parameters"] if memory else variances.start(total),
        memory.get("stretch", 1.0),
        crossed,
    )
    precisions = np.where(slots == 0, 1e-2, 1) / (_LATENT_PRIOR_SD if latent else _PRIOR_SD) ** 2
    settled = _SETTLED if memory else _FIRST_SETTLED
    for _ in range(_MOST_PASSES):
        cross, sums, (rows, *moments), by_crossed = ask(ScoringQuery(model))
        factor = Cholesky.of(cross[:-1, :-1] + np.diag(precisions), dependent=1e-6)
        slopes = cross[-1, :-1] - precisions * model.coefficients
        moved = factor.solve(slopes)
        parameters, information = variances.improved(model.parameters, sums, total, latent)
        if (distance := moved @ slopes) > 0.1 * rows + _SETTLED**2 * len(slots):
            # Residuals from coefficients that are so far off say nothing of the variances.
            parameters = model.parameters
        change, stretch = parameters - model.parameters, model.stretch
        if len(effect.outcome.cuts) > 1 and rows:
            stretch = float(np.sqrt(1 + max(moments[1] / rows - (moments[0] / rows) ** 2, 0)))
        fitted, stretched = model.coefficients + moved, abs(stretch / model.stretch - 1)
        if model.crossed is not None:
            crossed = _crossed_effects(model.crossed, by_crossed, rng)
        model = replace(model, coefficients=fitted, parameters=parameters, stretch=stretch, crossed=crossed)
        near = distance < _SETTLED**2 * (len(slots) + 2) and stretched < 0.02
        if near and change @ information @ change < settled**2 * len(change):
            break
    memory.update(model.to_record(), total=total)
    drawn = variances.drawn(model.parameters, information, total, latent, rng)
    return replace(model, coefficients=model.coefficients + factor.deviate(rng), parameters=drawn)


def _crossed_effects(last: np.ndarray, sums: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A draw for each group, given the information in its rows and their pull away from its `last` effect."""
    weights, pulls = sums
    seen = weights > 0
    own, errors = last[seen] + pulls[seen] / weights[seen], 1 / weights[seen]
    if len(own) < 3:
        return last
    variance = float(own.var())
    for _ in range(10):
        shares = 1 / (variance + errors)
        centre = shares @ own / shares.sum()
        variance = max(shares**2 @ ((own - centre) ** 2 - errors) / (shares @ shares), 1e-3 * errors.min())
    variance *= len(own) / rng.chisquare(len(own) - 1)
    precisions = weights + 1 / variance
    return (
        weights * (last - centre) + pulls + np.sqrt(precisions) * rng.standard_normal(len(last))
    ) / precisions
