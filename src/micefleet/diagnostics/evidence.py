"""What findings and the report are made from. Its size does not grow with the table's rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from micefleet.design.fields import Field, Indicators
from micefleet.diagnostics.convergence import Verdict, updates
from micefleet.methods import Draw, Record, method_named
from micefleet.numerics.matrix import Matrix
from micefleet.sampler.block import Block, Current
from micefleet.sampler.plan import Plan
from micefleet.sampler.shard import served_rows

#: A label, pattern or bin that stands for fewer rows than this could point to one of them.
FEWEST_SHOWN = 5
RARE = "(rare)"


def spread(size: int, most: int) -> np.ndarray:
    """At most so many places, from the whole length, since a block keeps the input's order."""
    return np.arange(min(size, most)) * size // max(min(size, most), 1)


@dataclass(frozen=True)
class Evidence:
    plan: Plan
    verdict: Verdict
    #: By column, the events of its last update in every chain.
    events: dict[str, list[dict[str, str]]]
    #: The audit logs of the first few chains.
    logs: list[Record]
    #: The first chain's last model of each column.
    draws: dict[str, Draw]
    #: A fair sample of rows, completed by the first chain.
    sample: Block
    #: By column, the values that the first few chains drew for the sample: shape (chains, gaps).
    imputed: dict[str, np.ndarray]

    @cached_property
    def _places(self) -> list[dict[str, np.ndarray]]:
        return [updates(log, self.plan) for log in self.logs]

    def updates(self, name: str) -> list[tuple[Record, np.ndarray]]:
        """Each log, with a column's place in it at each sweep. Chains differ in the length of their start."""
        return [(log, places[name]) for log, places in zip(self.logs, self._places, strict=True)]

    def last(self, name: str, entry: str) -> np.ndarray:
        """An entry of a column's last update, in each log."""
        return np.array([log[entry][places[-1]] for log, places in self.updates(name)])

    def last_model(self, name: str) -> Record:
        """The log's description of `draws[name]`."""
        return self.logs[0]["models"][self.last(name, "model")[0]]

    def drawn_rows(self, name: str) -> np.ndarray:
        """The sample's rows in which the first chain drew a value, as no rule decided them."""
        rows = served_rows(self.sample, self.plan.steps[name])
        return rows[~np.isnan(Current(self.sample, rows)[name])]

    def drawn_values(self, name: str) -> np.ndarray:
        """`imputed`, less the cells that a gate closed."""
        values = self.imputed[name]
        return values[~np.isnan(values) & (values != self.plan.rules[name].otherwise)]

    def label(self, name: str, code: int) -> str:
        """The points of a scale are no secret, but a rare nominal label may be somebody's own words."""
        column = self.plan.column(name)
        rare = column.kind != "ordinal" and 0 < self.plan.margins[name].counts[code] < FEWEST_SHOWN
        return RARE if rare else str(column.levels[code])

    @cached_property
    def slot_names(self) -> list[str]:
        """`Design.names` without rare labels."""
        return self.plan.design.by_slot("Intercept", self._safe_names)

    def _safe_names(self, field: Field) -> Sequence[str]:
        if isinstance(field, Indicators):
            return [f"{field.label}[T.{self.label(field.sources[0], code)}]" for code in field.codes]
        if any(self.has_rare_labels(name) for name in field.sources if name not in self.plan.views):
            return [field.label] * len(field.names)
        return field.names

    def has_rare_labels(self, name: str) -> bool:
        counts = self.plan.margins[name].counts
        return self.plan.column(name).kind != "ordinal" and bool(
            ((counts > 0) & (counts < FEWEST_SHOWN)).any()
        )

    def reads_rare_labels(self, name: str) -> bool:
        """Whether the names of a column's statistics and parameters might hold one."""
        return any(map(self.has_rare_labels, [name, *self.predictors(name)]))

    def is_common(self, slot: int) -> bool:
        """Whether enough rows stand behind a slot for its coefficient to describe none of them."""
        return int(np.count_nonzero(self.slot_values(slot))) >= FEWEST_SHOWN

    def slot_values(self, slot: int) -> np.ndarray:
        return Matrix.whole(self.sample.x, np.array([slot])).dense()[:, 0]

    @cached_property
    def slot_sources(self) -> list[tuple[str, ...]]:
        return self.plan.design.by_slot((), lambda field: [field.sources] * len(field.names))

    def predictors(self, name: str) -> list[str]:
        """The columns that a column's last model reads."""
        slots = self.draws[name].slots.tolist()
        return list(dict.fromkeys(source for slot in slots for source in self.slot_sources[slot]))

    def coefficients(self, name: str) -> np.ndarray | None:
        """Of a regression, on the standardised design: shape (scores, slots). None for other methods."""
        return method_named(self.draws[name].method).coefficients(self.draws[name])

    def strongest(self, name: str) -> np.ndarray:
        """The places of a model's predictors among its slots: strongest first, if it has coefficients."""
        coefficients, slots = self.coefficients(name), self.draws[name].slots
        if coefficients is None:
            return np.arange(1, len(slots))
        strengths = np.abs(coefficients).max(axis=0) * self._slot_spreads[slots]
        return 1 + np.argsort(-strengths[1:], kind="stable")

    @cached_property
    def _slot_spreads(self) -> np.ndarray:
        x = self.sample.x
        rows = np.arange(0, len(x), len(x) // 2000 + 1, dtype=np.int32)
        return Matrix(x, rows, np.arange(x.width)).dense().std(axis=0, dtype=np.float64)
