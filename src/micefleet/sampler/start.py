"""The rounds that draw a chain's starting values.

Where a column all but follows from others (a twin, a total, a recoding), the cells that they miss together
can never move again: each is redrawn from the other. So they must start from a settled chain. It runs
blind to the followers, which are then filled from it. An exact rule has moves, and needs none of this.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from micefleet.methods import Draw
from micefleet.sampler.plan import Plan, Step

# A round leaves about the share of gaps of the error before it. Rounds go on until this much is left.
_SETTLED, _MOST_ROUNDS = 0.003, 8


def start_phases(plan: Plan, draws: Mapping[str, Draw]) -> Iterator[tuple[list[Step], int]]:
    """Updates, and how many rounds of them to make. `draws` must gain the first phase's models as it runs."""
    first = [plan.steps[name] for name in plan.start_order]
    starts = [replace(step, slots=step.start_slots, reconciles=False) for step in first]
    if plan.systems and starts:
        starts[-1] = replace(starts[-1], reconciles=True)
    yield starts, 1
    if pairs := [
        replace(step, reconciles=False) for step in plan.steps.values() if step.move and step.move.anchor
    ]:
        yield pairs, 1
    followers = [
        step
        for step in first
        if not (step.move or step.yields or step.starts_only or plan.rules[step.name].derive)
        and plan.changing[draws[step.name].determinants].any()
    ]
    names = {step.name for step in followers}
    others = [step for step in plan.steps.values() if step.name not in names]
    if followers and len(others) > 1:
        yield [_blind(plan, step, followers) for step in others], blind_rounds(plan, others)
        yield [_blind(plan, step, followers[place:]) for place, step in enumerate(followers)], 1


def blind_rounds(plan: Plan, steps: Iterable[Step]) -> int:
    gaps = max((step.target.margin.missing for step in steps), default=0) / plan.schema.rows
    return next((count for count in range(2, _MOST_ROUNDS) if gaps**count < _SETTLED), _MOST_ROUNDS)


def _blind(plan: Plan, step: Step, followers: Sequence[Step]) -> Step:
    hidden = plan.design.slots(field for follower in followers for field in follower.written)[1:]
    return replace(step, slots=step.slots[~np.isin(step.slots, hidden)])
