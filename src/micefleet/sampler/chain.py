"""One chain: for each column in turn, fit, draw parameters, and draw its gaps."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, islice
from typing import Any, Protocol

import numpy as np

from micefleet.methods import Cases, Draw, Record, Training, method_for, method_named
from micefleet.methods.analysis import draw_analysis
from micefleet.methods.base import gram_of
from micefleet.methods.scores import bordered
from micefleet.numerics.matrix import submatrix
from micefleet.numerics.noise import derive_key, generator
from micefleet.sampler.block import Tracking
from micefleet.sampler.effects import EffectsQuery, draw_mixed_model, fixed_slots, most_passes
from micefleet.sampler.log import AuditLog
from micefleet.sampler.plan import Plan, Step
from micefleet.sampler.shard import (
    CrossQuery,
    DonorsQuery,
    EntriesQuery,
    Fill,
    Filled,
    GapsQuery,
    Query,
    Question,
    RevealedQuery,
    ServedQuery,
    with_enough_donors,
)
from micefleet.sampler.start import start_phases

# Subtraction that leaves less than this share of a sum of squares has lost too many digits.
_CANCELLATION = 1e-6
# Below this many products, float64 costs nothing that matters.
_FEW_PRODUCTS = 5_000_000
# Of sums taken in float32 over runs of 64 rows, and in float64 from there.
_QUICK_ERROR = 1e-7


class Blocks(Protocol):
    """All of one chain's blocks, wherever they are."""

    def step(self, fill: Fill | None, query: Question | None) -> tuple[Filled | None, Any]:
        """`Shard.step`, summed over every block."""


class Chain:
    def __init__(self, plan: Plan, number: int, blocks: Blocks, saved: Record | None = None) -> None:
        self.plan, self.number, self.blocks = plan, number, blocks
        #: Sweeps finished. The start counts as sweep 0, and comes after -1.
        self.sweeps: int = saved["sweeps"] if saved else -1
        self.log = AuditLog(saved["log"] if saved else None)
        #: The last model of each column.
        self.draws = {name: Draw(**draw) for name, draw in saved["draws"].items()} if saved else {}
        self._memories: dict[str, Record] = saved["memories"] if saved else {}
        #: `Block.cross_products` of all blocks, and the most that the first one's diagonal has been.
        self._cross: np.ndarray | None = saved["cross"] if saved else None
        self._peak: np.ndarray | None = saved["peak"] if saved else None
        # A fill waits for the next query, so that the two share a pass over the blocks.
        self._pending: tuple[Fill, int, float] | None = None
        self._donors: dict[DonorsQuery, np.ndarray] = {}

    def to_record(self) -> Record:
        """With the imputed cells, all that the next sweep depends on."""
        return {
            "sweeps": self.sweeps,
            "log": self.log.to_record(),
            "draws": {name: vars(draw) for name, draw in self.draws.items()},
            "memories": self._memories,
            "cross": self._cross,
            "peak": self._peak,
        }

    def sweep(self) -> None:
        sweep = self.sweeps + 1
        for step, repeat in self.updates(sweep):
            self.update(step, sweep, repeat)
        self.flush()
        self.sweeps = sweep

    def updates(self, sweep: int) -> Iterator[tuple[Step, int]]:
        """Each with the number of its round, since the start can have several."""
        rounds = count()
        for steps, repeats in (
            [(self.plan.steps.values(), 1)] if sweep else start_phases(self.plan, self.draws)
        ):
            for repeat in islice(rounds, repeats):
                yield from ((step, repeat) for step in steps)

    def update(self, step: Step, sweep: int, repeat: int = 0) -> None:
        began = time.perf_counter()
        if sweep > 1 and step.name in self.draws and self._is_idle(step):
            fill = Fill(step.name, self.draws[step.name], 0, reconciles=step.reconciles)
        else:
            fill = self.fit(step, sweep, repeat)
        self.flush()
        self.draws[step.name] = fill.draw
        self._pending = fill, sweep, time.perf_counter() - began
        if (entries := self.entries(step)) is not None:
            # Each row drew for itself, and now takes what its level's first row drew.
            self._pending = replace(fill, entries=entries), sweep, 0.0
        if fill.reconciles:
            self._cross = self._peak = None

    def _is_idle(self, step: Step) -> bool:
        """Whether the rules leave all its gaps to other steps, so that a new model would serve no row."""
        return bool(step.move or step.yields or step.starts_only) and not self.ask(ServedQuery(step.name))

    def entries(self, step: Step) -> np.ndarray | None:
        """Of a lookup that lacks some entries, those that the current values give."""
        if not self.plan.rules[step.name].lookup or step.name not in self.plan.incomplete:
            return None
        return self.ask(EntriesQuery(step.name)).values

    def fit(self, step: Step, sweep: int, repeat: int = 0) -> Fill:
        """Draw a model from the current values, and return the order to fill from it."""
        identity = (
            self.plan.seed,
            self.number,
            sweep - repeat,
            self.plan.schema.positions.get(step.name, step.name),
        )
        rng, outcome = generator(*identity, "parameters"), None
        if step.compatible and sweep and self.plan.outcome:
            training = self._training(self.plan.outcome, "analysis", rng, sweep, repeat)
            effects = self._draw_effects(self.plan.outcome, "analysis", training, sweep, repeat)
            if outcome := draw_analysis(training):
                outcome.effects = effects
        training = self._training(step, f"column {step.name}", rng, sweep, repeat)
        effects = self._draw_effects(step, f"column {step.name}", training, sweep, repeat)
        draw = method_for(step.target).fit(training)
        draw.effects = effects
        gating = any(self.plan.rules[name].gate or self.plan.rules[name].limits for name in step.guards)
        weighed = gating and step.target.column.categorical and not method_named(draw.method).uses_donors
        weights = self._unanswered_weights(step, draw) if weighed else None
        key = derive_key(*identity)
        fill = Fill(step.name, draw, key, outcome, training.completed, weights, reconciles=step.reconciles)
        return with_enough_donors(fill, self.plan, self._count_donors)

    def _count_donors(self, query: DonorsQuery) -> np.ndarray:
        if query not in self._donors or query.completed or not self.plan.learns_from_observed(query.name):
            self._donors[query] = np.array(self.ask(query))
        return self._donors[query]

    def _draw_effects(
        self, step: Step, owner: str, training: _Training, sweep: int, repeat: int
    ) -> list[Record]:
        """Put a step's group effects in the design, and return the models that they came from."""
        models, rng = [], training.rng

        for effect in step.effects:
            memory = self._memories.setdefault(f"effect {effect.slot} of {owner}", {})
            alone = self.plan.exact_in_one_sweep or not (memory or training.starting)
            passes = most_passes(sweep, repeat, alone)
            plain = None
            if effect.own:
                slots = np.append(fixed_slots(step), effect.own)
                plain = self.cross_products(step.name, slots, training.completed, precise=True)[0]
            model = draw_mixed_model(self.ask, plain, effect, step, training.completed, passes, memory, rng)
            change, products = self.ask(EffectsQuery(model, int(rng.integers(2**63)), self._tracking))
            if plain is not None and products is not None:
                training.known.append((np.append(slots, effect.slot), bordered(plain, products)))
            if self._cross is not None and self._peak is not None:
                change[effect.slot] *= 2
                self._cross[0, effect.slot] = self._cross[0, :, effect.slot] = change
                self._peak[effect.slot] = change[effect.slot]
            models.append(model.to_record())
        return models

    def _unanswered_weights(self, step: Step, draw: Draw) -> np.ndarray | None:
        """An observed answer reveals that its gate was open, so the rows with none are more often closed.

        Weigh each level, in those rows, by the share of its expected rows that were not revealed.
        """
        counts = self.ask(RevealedQuery(step.name, draw)) if self.plan.margins[step.name].missing else None
        return None if counts is None else np.clip(1 - counts[1] / (counts[0] + 1), 0.01, 1)

    def _training(
        self, step: Step, owner: str, rng: np.random.Generator, sweep: int, repeat: int
    ) -> _Training:
        return _Training(
            step.target,
            self.plan.design,
            step.slots,
            rng,
            self._memories.setdefault(owner, {}),
            starting=not (sweep or repeat),
            moving=(moving := bool(self.plan.changing[step.slots].any())),
            unsettled=moving and sweep < 2,
            chain=self,
            completed=step.fits_completed and bool(sweep or self.plan.rules[step.name].censored),
        )

    @property
    def _tracking(self) -> Tracking:
        return "none" if self._cross is None else "gaps" if len(self._cross) > 1 else "all"

    def flush(self) -> None:
        if self._pending:
            self.ask(None)

    def ask(self, query: Question | None) -> Any:
        pending, self._pending = self._pending, None
        filled, answer = self.blocks.step(pending and replace(pending[0], tracking=self._tracking), query)
        if pending and filled:
            fill, sweep, seconds = pending
            step = self.plan.steps[fill.name]
            if fill.entries is None:
                self.log.add(sweep, self.plan, step, fill.draw, filled, seconds)
            if self._cross is not None and self._peak is not None and filled.change is not None:
                changed = self.plan.design.slots(step.written)[1:]
                self._cross[:, changed] += filled.change.transpose(1, 0, 2)
                self._cross[..., changed] += filled.change.transpose(1, 2, 0)
                np.maximum(self._peak, self._cross[0].diagonal(), out=self._peak)
        return answer

    def cross_products(
        self, name: str, slots: np.ndarray, completed: bool, precise: bool
    ) -> tuple[np.ndarray, float]:
        """Over the rows to learn `name` from: where it pays, the whole table's less those of its gaps."""
        plan, margin, width = self.plan, self.plan.margins[name], self.plan.design.width
        subtracting = plan.learns_from_observed(name) and (completed or margin.missing <= margin.observed)
        if subtracting and (self._cross is None or (precise and self._tracking == "gaps")):
            # A table that has needed all digits once will need them again.
            self._cross = None
            self._cross = self.ask(CrossQuery("gaps" if plan.tracked_gaps and not precise else "all"))
            self._peak = self._cross[0].diagonal().copy()
        tracked = self._tracking == "gaps" and name in plan.tracked_gaps and not completed
        few = min(margin.missing, margin.observed) * len(slots) ** 2 < _FEW_PRODUCTS
        precise = precise or (few and self._tracking != "gaps")
        gram, error = partial(gram_of, precise=precise), 0.0 if precise else _QUICK_ERROR
        # Blocks send every slot unless few are wanted, so that the choosing is done once.
        narrow = 4 * len(slots) < 3 * plan.design.size
        asked, chosen = (slots, np.arange(len(slots))) if narrow else (np.arange(width), slots)
        if subtracting:
            gaps = self.ask(None if completed or tracked else GapsQuery(name, asked, precise))
            assert self._cross is not None and self._peak is not None
            if tracked:
                gaps = submatrix(self._cross[1 + plan.tracked_gaps.index(name)], asked)
            whole = self._cross[0] if len(asked) == width else submatrix(self._cross[0], asked)
            cross = submatrix(whole if gaps is None else whole - gaps, chosen)
            left, peak = cross.diagonal(), self._peak[slots]
            # A column that is zero in every row fitted is exactly that, unless an outlier swallowed it.
            empty = (left == 0) & (peak < 2**24)
            if ((left >= (_CANCELLATION if precise else 0.01) * peak) | empty).all():
                return cross, error * float((peak[~empty] / left[~empty]).max(initial=1))
        return submatrix(self.ask(Query(name, asked, gram, completed)), chosen), error


@dataclass(frozen=True)
class _Training(Training):
    chain: Chain
    completed: bool
    #: Slots and their exact cross-products, if drawing the group effects gave them.
    known: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)

    def total[Summary](self, summarise: Callable[[Cases], Summary], share: float = 1.0) -> Summary:
        return self.chain.ask(
            Query(self.target.column.name, self.slots, summarise, self.completed, share=share)
        )

    def cross_products(self, precise: bool) -> tuple[np.ndarray, float]:
        slots = np.append(self.slots, self.target.slot)
        for known, cross in self.known:
            if (same := slots[:, None] == known).any(axis=1).all():
                return submatrix(cross, same.argmax(axis=1)), 0.0
        return self.chain.cross_products(self.target.column.name, slots, self.completed, precise)

    def level_counts(self) -> np.ndarray:
        plan, column = self.chain.plan, self.target.column
        if (
            self.completed
            or column.name in plan.moves
            or plan.level_of(column.name) is not None
            or plan.fit_where
            or plan.fences
            or plan.rules[column.name].gate
        ):
            return super().level_counts()
        return self.target.margin.counts
