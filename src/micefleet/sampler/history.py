"""What one chain knew of each group, kept so that new rows of a returning group can use it.

A group is known by a hash of its id. Its entries are its size, its means, its constant columns, and what its
rows said of its effects.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from micefleet.design.fields import GroupSummary
from micefleet.methods import Record
from micefleet.numerics.kalman import Known
from micefleet.numerics.matrix import Matrix
from micefleet.numerics.noise import derive_key
from micefleet.sampler.block import Block, Current
from micefleet.sampler.groups import KEYS, Past, key_of
from micefleet.sampler.mixed import MixedModel, MixedRows
from micefleet.sampler.plan import Plan
from micefleet.sampler.shard import Question

Ask = Callable[[Question], Any]


def _keys(block: Block, level: int) -> np.ndarray:
    """Of each group. An inner id may stand for another group in each outer one."""
    assert block.plan.grouping
    firsts, keys = block.groups.order.take(block.groups.starts[level][:-1]), 0.0
    for name in block.plan.grouping.ids[: level + 1]:
        keys = (np.floor(np.nan_to_num(keys) / 2) + block.observed.values[key_of(name)].take(firsts)) % KEYS
    return np.broadcast_to(keys, len(firsts))


def _joined(parts: list[Record]) -> Record:
    """By rising key, without the rows that have no id."""
    keys = np.concatenate([part["keys"] for part in parts])
    order = np.argsort(keys)[: np.count_nonzero(~np.isnan(keys))]
    return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}


def _found(saved: Record, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of these groups return, and their places in `saved`."""
    places = saved["keys"].searchsorted(keys)
    returning = np.flatnonzero(np.append(saved["keys"], np.nan)[places] == keys)
    return returning, places[returning]


@dataclass(frozen=True)
class _GroupsQuery:
    level: int

    def answer(self, block: Block) -> list[Record]:
        groups, design = block.groups, block.plan.design
        starts = groups.starts[self.level]
        firsts = groups.order.take(starts[:-1])
        found = {"keys": _keys(block, self.level), "sizes": np.diff(starts)}
        for number, field in enumerate(design.fields):
            if isinstance(field, GroupSummary) and (field.kind, field.level) == ("mean", self.level):
                found[f"means {number}"] = Matrix(block.x, firsts, design.slots([number])[1:]).dense()
        for name in block.plan.rules:
            if block.plan.level_of(name) == self.level:
                found[f"values {name}"] = Current(block)[name].take(firsts)
        return [found]


def remember_groups(ask: Ask, plan: Plan) -> list[Record]:
    return (
        [_joined(ask(_GroupsQuery(level))) for level in range(len(plan.grouping.ids))]
        if plan.grouping
        else []
    )


def recall_groups(block: Block, saved: list[Record]) -> Past:
    past = Past({}, {}, {})
    for level, record in enumerate(saved):
        returning, places = _found(record, keys := _keys(block, level))
        for entry, known in record.items():
            kind, _, name = entry.partition(" ")
            own = np.full((len(keys), *known.shape[1:]), np.nan if kind == "values" else 0.0)
            own[returning] = known[places]
            if kind == "sizes":
                past.sizes[level] = own
            elif kind == "means":
                past.means[int(name)] = own.T
            elif kind == "values":
                past.values[name] = own
    return past


@dataclass(frozen=True)
class _EffectsQuery:
    model: MixedModel
    key: int

    def answer(self, block: Block) -> tuple[list[Record], ...]:
        """By level. An outer group's effects are drawn, so that its inner groups are independent."""
        filtered, groups = MixedRows(self.model, block, fitting=False).filtered(), block.groups
        ends, depth = filtered.ends(), self.model.effect.variances.depth
        lasts = groups.starts[depth - 1][1:] - 1
        inner = {"keys": _keys(block, depth - 1), "means": ends.means, "explained": ends.explained}
        if self.model.effect.variances.rates and groups.times is not None:
            inner["times"] = groups.times.take(lasts).astype(np.float64)
        if depth == 1:
            return ([inner],)
        outer, covariance = np.flatnonzero(filtered.states.levels == 0), filtered.states.covariance[..., 0]
        links = (covariance - ends.explained)[:, :, outer]
        final = lasts.searchsorted(groups.starts[0][1:] - 1)
        noise = block.observed.noise(self.key, groups.order.take(lasts[final]))
        normals = np.stack([noise.normal() for _ in outer], axis=1)[..., None]
        drawn = ends.means[final][:, outer] + (np.linalg.cholesky(links[final][:, outer]) @ normals)[..., 0]
        gains = links @ np.linalg.inv(links[:, outer])
        news = drawn.repeat(np.diff(final, prepend=-1), axis=0) - ends.means[:, outer]
        inner["means"] = ends.means + (gains @ news[..., None])[..., 0]
        inner["explained"] = ends.explained + gains @ links.swapaxes(1, 2)
        return [{"keys": _keys(block, 0), "drawn": drawn}], [inner]


def remember_effects(ask: Ask, model: MixedModel, key: int) -> list[Record]:
    """A record for each level."""
    return list(map(_joined, ask(_EffectsQuery(model, derive_key(key, "outer", model.effect.slot)))))


def recall_effects(block: Block, model: MixedModel, saved: list[Record]) -> Known:
    """A new group is left to the prior."""
    states, groups, level = model.effect.variances.states(model.parameters), block.groups, len(saved) - 1
    firsts = groups.starts[level][:-1]
    known = states.prior(len(firsts))
    returning, places = _found(saved[-1], _keys(block, level))
    known.means[returning], known.explained[returning] = (
        saved[-1]["means"][places],
        saved[-1]["explained"][places],
    )
    if "times" in saved[-1] and groups.times is not None:
        waits = (groups.times.take(firsts[returning]) - saved[-1]["times"][places]) / model.effect.wait
        # The serial state is known only as the group ended, so it says nothing of earlier rows.
        lasting = np.exp(-states.rate[0] * np.where(waits > 0, waits, np.inf))
        known.means[returning, -1] *= lasting
        known.explained[returning, -1] *= lasting[:, None]
        known.explained[returning, :, -1] *= lasting[:, None]
        known.explained[returning[~(waits > 0)], -1, -1] = states.settled[0]
    if level:
        outer, parents = (
            np.flatnonzero(states.levels == 0),
            groups.starts[0].searchsorted(firsts, "right") - 1,
        )
        returning, places = _found(saved[0], _keys(block, 0).take(parents))
        known.means[np.ix_(returning, outer)] = saved[0]["drawn"][places]
        known.explained[np.ix_(returning, outer, outer)] = states.covariance[np.ix_(outer, outer)][..., 0]
    return known
