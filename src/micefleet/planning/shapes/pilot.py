"""One short chain on the sample, so that shapes are looked for among completed predictors."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from micefleet.methods import DEFAULT_METHODS, MATCHING, Cases, Draw, method_named
from micefleet.numerics.sums import tree_total
from micefleet.planning.rows import Sample
from micefleet.sampler.block import Block, Memory, Observed
from micefleet.sampler.chain import Chain
from micefleet.sampler.plan import Plan, Step
from micefleet.sampler.shard import Fill, Question, Shard, fill_determined

_MOST_SWEEPS = 8
# Sweeps go on while a residual spread that is not loose falls below this share of its last value.
_STEADY, _LOOSE = 0.8, 0.62


def observe(plan: Plan, sample: Sample) -> Observed:
    """The rows of the sample that models may learn from."""

    def of(rows: np.ndarray | slice) -> Observed:
        values = {}
        for name, cells in sample.values.items():
            column = plan.schema[name]
            values[name] = (
                np.nan_to_num(cells[rows], nan=-1).astype(column.dtype) if column.categorical else cells[rows]
            )
        return Observed.of(plan, 0, sample.places[rows], values, Memory())

    every = of(slice(None))
    return every if every.fittable is None else of(every.fittable)


class Pilot:
    def __init__(
        self,
        plan: Plan,
        observed: Observed,
        earlier: Pilot | None,
        changed: Collection[str],
        matched: Collection[str],
    ) -> None:
        """From the values of an `earlier` one, only the columns whose models `changed` are drawn again.

        The `matched` columns are spared a costly fit.
        """
        self.steps = {name: _on_sample(step, observed, name in matched) for name, step in plan.steps.items()}
        swept = {name: step for name, step in self.steps.items() if name in observed.gaps}
        self.plan = replace(
            plan,
            margins=plan.margins | {name: step.target.margin for name, step in self.steps.items()},
            steps=swept,
            start_order=tuple(name for name in plan.start_order if name in swept),
            outcome=plan.outcome and _on_sample(plan.outcome, observed, False),
            # The same shapes for every seed.
            seed=0,
            blocks=1,
        )
        self.block = Block(self.plan, observed, Memory())
        if earlier:
            self.block.imputed = earlier.block.imputed
        else:
            fill_determined(self.block)
        self.block.encode()
        self._shard = Shard(self.plan, [self.block])
        self.chain = Chain(self.plan, 0, self)
        if not any(self.plan.changing[step.slots].any() for step in self.steps.values()):
            return
        if earlier:
            self._redraw([step for name, step in swept.items() if name in changed])
        else:
            self._start()

    def _start(self) -> None:
        """A close link shows only once the cells that were filled without it are gone."""
        self.chain.sweep()
        for _ in range(_MOST_SWEEPS):
            before = self._spreads()
            self.chain.sweep()
            if (self._spreads() >= np.minimum(_STEADY * before, _LOOSE)).all():
                return

    def _redraw(self, steps: list[Step]) -> None:
        for sweep in (1, 2):
            for step in steps:
                self.chain.update(step, sweep)
        self.chain.flush()

    def _spreads(self) -> np.ndarray:
        draws = self.chain.draws.values()
        return np.array([draw.fitted[-1] if method_named(draw.method).has_sigma else 0 for draw in draws])

    def step(self, fill: Fill | None, query: Question | None) -> Any:
        return tree_total(self._shard.step(fill, query))

    def cases(self, step: Step) -> Cases:
        return self.block.cases(step.name, step.slots, completed=step.fits_completed)

    def draw(self, step: Step) -> Draw:
        step = replace(self.steps[step.name], slots=step.slots)
        return self.chain.fit(step, max(self.chain.sweeps, 1)).draw


def _on_sample(step: Step, observed: Observed, matched: bool) -> Step:
    target, column, margin = step.target, step.target.column, step.target.margin
    if column.categorical:
        codes = observed.values[step.name]
        margin = replace(margin, counts=np.bincount(codes[codes >= 0], minlength=len(column.levels)))
    method = MATCHING if matched else target.method
    if not method_named(method).takes_terms and method_named(method).uses_predictors:
        # Trees, or another package's method. A plain one completes the sample well enough.
        method = MATCHING if column.categorical else DEFAULT_METHODS[column.kind]
    return replace(step, target=replace(target, margin=margin, method=method, delta=0.0))
