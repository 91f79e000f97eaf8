"""Any method, with a model and donors of its own for each level of the `by` column."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from micefleet.design.fields import ByLevel, Design
from micefleet.methods.base import Cases, Draw, Method, Recipients, Record, Target, Training
from micefleet.numerics.matrix import Matrix
from micefleet.numerics.noise import derive_key

SUFFIX = " by level"
# With fewer rows to learn from, a level takes the model of all levels together.
_FEWEST_ROWS = 10


def _levels(matrix: Matrix, slot: int) -> np.ndarray:
    return replace(matrix, slots=np.array([slot])).dense()[:, 0].astype(np.intp)


def _counts(slot: int, levels: int, cases: Cases) -> np.ndarray:
    return np.bincount(_levels(cases.matrix, slot), minlength=levels)


def _at_level(slot: int, level: int, slots: np.ndarray, cases: Cases) -> Cases:
    return cases.subset(_levels(cases.matrix, slot) == level).on(slots)


def _field(target: Target, design: Design) -> ByLevel:
    (field,) = design.fields_in(np.array([target.by]))
    assert isinstance(field, ByLevel)
    return field


def _parts(draw: Draw) -> list[Draw]:
    return [Draw(**part) for part in draw.details["parts"]]


class Separately(Method):
    kinds = ()

    def __init__(self, inner: Method) -> None:
        self.inner = inner
        vars(self).update(
            {key: getattr(inner, key) for key in ("uses_donors", "extrapolates", "applies_delta")}
        )
        vars(self)["name"] = inner.name + SUFFIX

    def fit(self, training: Training) -> Draw:
        target, design = training.target, training.design
        field, parts = _field(target, design), list[Draw | None]()
        reading = design.slots(
            at for at, each in enumerate(design.fields) if field.sources[0] in each.sources
        )
        slots = training.slots[~np.isin(training.slots, reading[1:])]
        for level, rows in enumerate(training.total(partial(_counts, target.by, len(field.levels)))):
            memory = training.memory.setdefault(f"level {level}", {})
            own = training.through(partial(_at_level, target.by, level, slots), slots=slots, memory=memory)
            part = self.inner.fit(own) if rows >= _FEWEST_ROWS else None
            parts.append(part if part and part.method == self.inner.name else None)
        joint = None if all(parts) else self.inner.fit(training)
        if joint and (joint.method != self.inner.name or not any(parts)):
            return joint
        draws = [each for part in parts if (each := part or joint)]
        events = {code: reason for each in draws for code, reason in each.events.items()}
        if joint:
            events["shared_model"] = f"{parts.count(None)} levels have too few rows for a model of their own"
        return Draw(
            self.name,
            training.slots,
            sum(part.rows for part in parts if part),
            np.concatenate([each.fitted for each in draws]),
            np.concatenate([each.drawn for each in draws]),
            {"parts": list(map(vars, draws)), "shared": [part is None for part in parts], "by": target.by},
            events,
            determinants=np.unique(np.concatenate([each.determinants for each in draws])),
            versions=draws[0].versions,
            fewest_rows=min(each.rows for each in draws),
        )

    def donate(self, cases: Cases, draw: Draw, key: int) -> tuple[np.ndarray, ...]:
        levels, given = _levels(cases.matrix, draw.details["by"]), list[np.ndarray]()
        for level, part in enumerate(_parts(draw)):
            own = cases if draw.details["shared"][level] else cases.subset(levels == level)
            given += self.inner.donate(own.on(part.slots), part, derive_key(key, level))
        return tuple(given)

    def pool(self, donations: tuple[np.ndarray, ...], target: Target, draw: Draw, key: int) -> Record:
        parts = _parts(draw)
        size = len(donations) // len(parts)
        return {
            str(level): self.inner.pool(
                donations[level * size :][:size], target, part, derive_key(key, level)
            )
            for level, part in enumerate(parts)
        }

    def _split(self, recipients: Recipients, draw: Draw, pool: Record) -> Iterator[tuple[np.ndarray, Any]]:
        """For each level, the places of its recipients, and the arguments that fill them."""
        levels, bounds, delta = (
            _levels(recipients.matrix, draw.details["by"]),
            recipients.bounds,
            recipients.delta,
        )
        for level, part in enumerate(_parts(draw)):
            cells = np.flatnonzero(levels == level)
            own = replace(
                recipients,
                matrix=replace(recipients.matrix[cells], slots=part.slots),
                noise=recipients.noise.branch("level", cells),
                bounds=bounds and (bounds[0][cells], bounds[1][cells]),
                delta=delta[cells] if isinstance(delta, np.ndarray) else delta,
            )
            yield cells, (own, part, pool.get(str(level), {}))

    def fill(self, recipients: Recipients, draw: Draw, pool: Record) -> np.ndarray:
        values = np.empty(len(recipients.matrix))
        for cells, arguments in self._split(recipients, draw, pool):
            values[cells] = self.inner.fill(*arguments)
        return values

    def probabilities(self, recipients: Recipients, draw: Draw, pool: Record) -> np.ndarray | None:
        chances = np.empty((len(recipients.target.column.levels), len(recipients.matrix)))
        for cells, arguments in self._split(recipients, draw, pool):
            if (own := self.inner.probabilities(*arguments)) is None:
                return None
            chances[:, cells] = own
        return chances

    def log_likelihood(self, matrix: Matrix, y: np.ndarray, target: Target, draw: Draw) -> np.ndarray:
        inner: Any = self.inner
        levels, logs = _levels(matrix, target.by), np.empty(len(y))
        for level, part in enumerate(_parts(draw)):
            own = levels == level
            logs[own] = inner.log_likelihood(replace(matrix[own], slots=part.slots), y[own], target, part)
        return logs

    def parameter_names(self, target: Target, design: Design, draw: Draw) -> list[str]:
        field = _field(target, design)
        return [
            f"{field.sources[0]}[{level}]:{name}"
            for level, part in zip(field.levels, _parts(draw), strict=True)
            for name in self.inner.parameter_names(target, design, part)
        ]

    def in_own_units(self, parameters: np.ndarray, target: Target, design: Design, draw: Draw) -> np.ndarray:
        parts = _parts(draw)
        pieces = np.split(parameters, np.cumsum([len(part.drawn) for part in parts])[:-1])
        return np.concatenate(
            [
                self.inner.in_own_units(piece, target, design, part)
                for piece, part in zip(pieces, parts, strict=True)
            ]
        )
