"""Fill new rows from one chain's models, which are never refitted.

Each row runs a Gibbs sampler of its own, for a number of sweeps that depends on that row's gaps alone.
Where rows come in groups, each outermost group does.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np

from micefleet.methods import Draw, Record, method_named
from micefleet.methods.base import gram_of
from micefleet.numerics.noise import derive_key
from micefleet.sampler.block import Block, Memory, Observed, hidden_values
from micefleet.sampler.chain import Chain
from micefleet.sampler.effects import mixed_models, write_effects
from micefleet.sampler.groups import Groups
from micefleet.sampler.history import recall_effects, recall_groups, remember_effects, remember_groups
from micefleet.sampler.mixed import MixedModel
from micefleet.sampler.plan import Plan, Step
from micefleet.sampler.reconciling import reconcile_block
from micefleet.sampler.shard import Donations, Fill, Query, Shard, fill_block, fill_determined
from micefleet.sampler.start import start_phases

#: For a row with one gap, with several that are loosely tied, with several closely tied, and with near twins.
SWEEPS = (1, 5, 15, 60)
# A sweep leaves about the square of a row's coupling of the error in its start: 0.63 ** (2 * 5) is 1%.
_CLOSE = 0.63
_TWINS = 0.86
# Couplings are whole numbers of this, so that their sums are exact in any order.
_GRAIN = 64
# The donors that one chain keeps for all columns, and the least and most for one.
_DONORS_IN_ALL = 2_000_000
_DONORS = (2_000, 64_000)
_START_DONORS = 4_000


def freeze(chain: Chain, sweep: int, donations: Callable[[Fill, range], Donations]) -> Record:
    """Draw a model of every column from a chain's completed rows, and a simpler one for starting values."""
    plan = chain.plan
    most = int(np.clip(_DONORS_IN_ALL // max(len(plan.steps), 1), *_DONORS))

    draws: dict[str, Draw] = {}

    def model(step: Step, sweep: int, phase: int, most: int) -> Record:
        fill, pool = chain.fit(step, sweep, phase), {}
        draws[step.name] = fill.draw
        if method_named(fill.draw.method).uses_donors:
            # Chains take turns among the groups, so that the choice of donors counts as uncertainty.
            groups = fill.groups(plan.blocks)
            group = groups[chain.number % len(groups)]
            given = donations(fill, group)
            stride = max(1, -(-sum(len(each[0]) for each in given.values()) // most))
            given = {number: tuple(part[::stride].copy() for part in each) for number, each in given.items()}
            pool = Shard(plan, []).pool(replace(fill, donations=given), group)
        outcome = fill.outcome and vars(fill.outcome)
        effects = _mixed_models(plan, step, fill) if sweep else []
        return {
            "effects": [remember_effects(chain.ask, each, fill.key) for each in effects],
            "draw": vars(fill.draw),
            "outcome": outcome,
            "level_weights": fill.level_weights,
            "entries": chain.entries(step),
            "reconciles": fill.reconciles,
            "pool": pool,
        }

    return {
        "starts": [
            [[[step.name, model(step, 0, phase, min(most, _START_DONORS))] for step in steps], repeats]
            for phase, (steps, repeats) in enumerate(start_phases(plan, draws))
        ],
        "models": [[name, model(step, sweep, 0, most)] for name, step in plan.steps.items()],
        "groups": remember_groups(chain.ask, plan),
        "couplings": _couplings(plan, chain.ask(Query(None, np.arange(plan.design.width), gram_of))),
    }


def _mixed_models(plan: Plan, step: Step, fill: Fill) -> list[MixedModel]:
    outcome = mixed_models(plan.outcome, fill.outcome) if plan.outcome and fill.outcome else []
    return [*mixed_models(step, fill.draw), *outcome]


def _couplings(plan: Plan, cross: np.ndarray) -> np.ndarray:
    """The partial correlation of each pair of columns, given all others: in `_GRAIN`ths, in step order."""
    design, names = plan.design, {name: place for place, name in enumerate(plan.steps)}
    own: dict[str, int] = {}
    for number, field in enumerate(design.fields):
        if field.label in names and field.label not in plan.moves and field.names:
            own.setdefault(field.label, number)
    couplings = np.zeros((len(names), len(names)), np.uint8)
    if len(own) < 2:
        return couplings
    slots, widths = (
        design.slots(own.values())[1:],
        np.array([len(design.fields[number].names) for number in own.values()]),
    )
    covariance = cross[np.ix_(slots, slots)] - np.outer(cross[0, slots], cross[0, slots]) / cross[0, 0]
    spread = np.sqrt(np.maximum(covariance.diagonal(), 1e-6))
    # The ridge keeps a table with few rows from making every pair look like twins.
    precision = np.linalg.inv(
        covariance / np.outer(spread, spread) + np.eye(len(slots)) * (1e-6 + (len(slots) / cross[0, 0]) ** 2)
    )
    firsts = widths.cumsum() - widths
    for run in map(slice, firsts, firsts + widths, strict=True):
        whitening = np.linalg.inv(np.linalg.cholesky(precision[run, run]))
        precision[run] = whitening @ precision[run]
        precision[:, run] = precision[:, run] @ whitening.T
    squares = np.add.reduceat(np.add.reduceat(precision**2, firsts), firsts, axis=1)
    np.fill_diagonal(squares, 0)
    places = [names[name] for name in own]
    couplings[np.ix_(places, places)] = np.rint(_GRAIN * np.sqrt(squares.clip(max=1)))
    return couplings


@dataclass(frozen=True)
class FrozenChain:
    plan: Plan
    number: int
    #: What `freeze` gave.
    saved: Record

    def sweeps(self, gaps: np.ndarray) -> np.ndarray:
        """For each row of `gaps`, shape (steps, rows), its place in `SWEEPS`."""
        couplings, weights = self.saved["couplings"].astype(np.float32), gaps.astype(np.float32)
        tiers = (gaps.sum(axis=0) > 1).astype(np.int8)
        tiers[(couplings @ weights * weights).max(axis=0, initial=0) > _CLOSE * _GRAIN] = 2
        if (twinned := (couplings**2).sum(axis=1) > (_TWINS * _GRAIN) ** 2).any():
            squares = couplings[twinned] ** 2 @ weights * weights[twinned]
            tiers[squares.max(axis=0) > (_TWINS * _GRAIN) ** 2] = 3
        return tiers

    def fill(self, rows: NewRows) -> dict[str, np.ndarray]:
        """The value in each gap of each column."""
        tiers = self.sweeps(rows.step_gaps)
        imputed = {name: np.empty(len(gaps)) for name, gaps in rows.gaps.items()}
        for tier in np.unique(tiers).tolist():
            block = Block(self.plan, rows.observed(np.flatnonzero(tiers == tier)), Memory())
            self._sweep(block, SWEEPS[tier])
            for name, cells in block.imputed.items():
                imputed[name][tiers[rows.gaps[name]] == tier] = cells
        return imputed

    def _sweep(self, block: Block, sweeps: int) -> None:
        if self.plan.grouping:
            block.past = recall_groups(block, self.saved["groups"])
        fill_determined(block)
        block.encode()
        # A lone gap is drawn from observed values only, so it needs no start.
        starts = [models for models, repeats in self.saved["starts"] for _ in range(repeats)] * (sweeps > 1)
        for sweep, models in enumerate([*starts, *[self.saved["models"]] * sweeps]):
            for name, model in models:
                key, move = (
                    derive_key(self.plan.seed, self.number, "new rows", sweep, name),
                    self.plan.moves.get(name),
                )
                if all(each in block.imputed for each in (move.columns if move else (name,))):
                    outcome = Draw(**model["outcome"]) if model["outcome"] else None
                    fill = Fill(
                        name,
                        Draw(**model["draw"]),
                        key,
                        outcome,
                        False,
                        model["level_weights"],
                        entries=model["entries"],
                    )
                    mixed = _mixed_models(self.plan, self.plan.steps[name], fill)
                    for each, saved in zip_longest(mixed, model["effects"]):
                        write_effects(block, each, key, saved and recall_effects(block, each, saved))
                    fill_block(block, fill, model["pool"])
                if model["reconciles"]:
                    reconcile_block(block, key)


class NewRows:
    """Rows that each have a gap, or all rows if they come in groups, as all chains see them."""

    def __init__(self, plan: Plan, identities: np.ndarray, values: Mapping[str, np.ndarray]) -> None:
        self.identities, self.values = identities, {**values, **hidden_values(plan.hidden, values)}
        empty = {name: np.isnan(cells) for name, cells in self.values.items()}
        self.gaps = {
            name: np.flatnonzero(mask) for name, mask in empty.items() if name in plan.rules and mask.any()
        }
        none = np.zeros(len(identities), bool)
        self.step_gaps = np.array([empty.get(name, none) for name in plan.steps], bool).reshape(
            len(plan.steps), len(identities)
        )
        self._grouping = plan.grouping
        if plan.grouping:
            groups = Groups.of(plan.grouping, identities, self.values, np.asarray)
            by_group = np.logical_or.reduceat(self.step_gaps[:, groups.order], groups.starts[0][:-1], axis=1)
            self.step_gaps = by_group[:, groups.members(0)]

    def observed(self, rows: np.ndarray) -> Observed:
        values = {name: cells.take(rows) for name, cells in self.values.items()}
        gaps = {name: np.flatnonzero(np.isnan(values[name])).astype(np.int32) for name in self.gaps}
        gaps = {name: found for name, found in gaps.items() if len(found)}
        identities = self.identities.take(rows)
        groups = Groups.of(self._grouping, identities, values, np.asarray) if self._grouping else None
        return Observed(0, identities, values, gaps, None, Memory(), portable=True, groups=groups)
