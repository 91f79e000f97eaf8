"""Group effects and serial correlation, for a column of any kind and with any method.

Before a column's model is fitted, a linear mixed model of it is, and each row's effect is drawn from that
into a slot of the design: the sum of its groups' intercepts, their slope, and a state that fades with time.
Given that slot the rows are independent, and the column's own method takes it like any predictor.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from micefleet.methods import Draw, Record
from micefleet.numerics.kalman import Known
from micefleet.numerics.linalg import Cholesky
from micefleet.numerics.noise import derive_key
from micefleet.sampler.block import Block, Tracking
from micefleet.sampler.latents import Effect
from micefleet.sampler.mixed import GroupTotals, MixedModel, MixedRows, Sums, with_spread_within
from micefleet.sampler.plan import Step

_MOST_PASSES = 25
# In the start and the first sweeps. After these an update takes one step on from the last one's fit.
_EARLY_PASSES = (6, 4, 2)
# A step of so many standard errors, as a root mean square, lands within a small part of one.
_SETTLED = 2.0
# From afar, short steps may only be creeping along a bent ridge.
_FIRST_SETTLED = 0.3
# Of the priors on standardised slopes: for a number, and for a latent.
_PRIOR_SD, _LATENT_PRIOR_SD = 10.0, 1.5
# Where the predictors all but decide a level, cuts and slopes would drive each other apart without end.
_MOST_STRETCH = 5.0
_LONGEST_STEP = 2.0
# With so many rows, imputed predictors hardly change the curvature. It then serves so many more passes,
# unless a variance changes by this share.
_ROWS_PER_KEPT_SLOT, _CURVATURE_USES, _CURVATURE_REACH = 50, 5, 0.25


def _write(block: Block, slot: int, effects: np.ndarray, tracking: Tracking = "none") -> np.ndarray:
    """If tracking, return the slot's cross-products as a change from zeros."""
    block.x.numbers[:, slot] = 0
    rows = np.arange(len(effects), dtype=np.int32)
    return block.write_slots(rows, [slot], effects.astype(np.float32, copy=False)[None], tracking)


@dataclass(frozen=True)
class ScoringQuery:
    model: MixedModel
    curvature: bool

    def answer(self, block: Block) -> Sums:
        if self.model.effect.own:
            return GroupTotals(self.model, block, fitting=True).sums()
        return MixedRows(self.model, block, fitting=True).sums(self.curvature)


@dataclass(frozen=True)
class EffectsQuery:
    """An order to draw the effects. It answers with their cross-products, and `GroupTotals.products`."""

    model: MixedModel
    key: int
    tracking: Tracking

    def answer(self, block: Block) -> tuple[np.ndarray, np.ndarray | None]:
        slot = self.model.effect.slot
        if not self.model.effect.own:
            effects = MixedRows(self.model, block, fitting=False).draw(self.key)
        else:
            totals = GroupTotals(self.model, block, fitting=False)
            by_group = totals.draw(self.key).astype(np.float32)
            if block.fits_on_all:
                return block.sums.write(slot, by_group, from_zeros=True)[0], totals.products(by_group)
            effects = by_group.take(block.groups.inner)
        return _write(block, slot, effects, self.tracking).ravel(), None


def mixed_models(step: Step, draw: Draw) -> list[MixedModel]:
    return [MixedModel(effect, **record) for effect, record in zip(step.effects, draw.effects, strict=True)]


def write_effects(block: Block, model: MixedModel, key: int, prior: Known | None = None) -> None:
    slot = model.effect.slot
    effects = MixedRows(model, block, fitting=False).draw(derive_key(key, "effects", slot), prior)
    _write(block, slot, effects)


def fixed_slots(step: Step) -> np.ndarray:
    drawn = {each.slot for each in step.effects}
    return np.array([slot for slot in step.slots.tolist() if slot not in drawn])


def most_passes(sweep: int, repeat: int, alone: bool) -> int:
    """A fit that is not `alone` goes on in later updates, so none waits for one that never settles."""
    if alone:
        return _MOST_PASSES
    return _EARLY_PASSES[sweep] if sweep < len(_EARLY_PASSES) and not repeat else 1


def draw_mixed_model(
    ask: Callable[[ScoringQuery], Sums],
    plain: np.ndarray | None,
    effect: Effect,
    step: Step,
    completed: bool,
    passes: int,
    memory: Record,
    rng: np.random.Generator,
) -> MixedModel:
    """Fit on all rows by Fisher scoring, from where `memory` left off, and draw the parameters.

    If group totals suffice, `plain` has the cross-products of the `fixed_slots` and the column.
    """
    slots = fixed_slots(step)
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
    for _ in range(passes):
        factor = _kept_factor(memory.get("curvature"), model)
        found = ask(ScoringQuery(model, factor is None))
        cross, sums, (rows, *moments), by_crossed = (
            found if plain is None else with_spread_within(found, model, plain)
        )
        if factor is None:
            factor = Cholesky.of(cross[:-1, :-1] + np.diag(precisions), dependent=1e-6)
            if plain is None and rows >= _ROWS_PER_KEPT_SLOT * len(slots):
                # A latent's curvature also follows its coefficients, so a first fit keeps none.
                uses = _CURVATURE_USES * (not latent or "total" in memory)
                memory["curvature"] = {
                    "slots": slots,
                    "parameters": model.parameters,
                    "uses": uses,
                    "factor": vars(factor),
                }
        slopes = cross[-1, :-1] - precisions * model.coefficients
        moved = factor.solve(slopes)
        if latent:
            # Rows that the model is sure of give no curvature, so a full step can overshoot without end.
            moved /= max(1, np.abs(moved).max() / _LONGEST_STEP)
        parameters, information = variances.improved(model.parameters, sums, total, latent)
        if (distance := moved @ slopes) > 0.1 * rows + _SETTLED**2 * len(slots):
            # Residuals from coefficients that are so far off say nothing of the variances.
            parameters = model.parameters
        change, stretch = parameters - model.parameters, model.stretch
        if len(effect.outcome.cuts) > 1 and rows:
            stretch = float(
                np.sqrt(np.clip(1 + moments[1] / rows - (moments[0] / rows) ** 2, 1, _MOST_STRETCH**2))
            )
        fitted, stretched = model.coefficients + moved, abs(stretch / model.stretch - 1)
        if model.crossed is not None and by_crossed is not None:
            crossed = _crossed_effects(model.crossed, by_crossed, rng)
        model = replace(model, coefficients=fitted, parameters=parameters, stretch=stretch, crossed=crossed)
        near = distance < _SETTLED**2 * (len(slots) + 2) and stretched < 0.02
        if near and change @ information @ change < settled**2 * len(change):
            break
    memory.update(model.to_record(), total=total)
    assert factor
    drawn = variances.drawn(model.parameters, information, total, latent, rng)
    return replace(model, coefficients=model.coefficients + factor.deviate(rng), parameters=drawn)


def _kept_factor(kept: Record | None, model: MixedModel) -> Cholesky | None:
    """The coefficients' curvature from a recent pass, if the model has hardly moved since."""
    if not (kept and kept["uses"] and np.array_equal(kept["slots"], model.slots)):
        return None
    kept["uses"] -= 1
    moved = model.effect.variances.distance(kept["parameters"], model.parameters)
    return Cholesky(**kept["factor"]) if moved < _CURVATURE_REACH else None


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
