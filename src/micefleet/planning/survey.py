"""What the plan must learn from the rows: which predictors matter, large categories' means, slow pairs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from micefleet.design.expressions import Expression
from micefleet.design.fields import Field, Indicators, LevelMeans, Values, fold_of, number_field
from micefleet.errors import InputError
from micefleet.planning.encoder import Encoder, has_many_levels
from micefleet.planning.overlap import Overlaps

#: Designs wider than this select their predictors, and keep each model within it.
WIDE_DESIGN = 300
DEFAULT_PREDICTORS = 40
FOLDS = 8
_SELECTION_ROWS = 20_000
_SELECTION_OBSERVED = 2_000
# The commonest levels of a nominal target that get a mean.
_SHARES = 8
_MOST_MEANS = 50_000_000
# Standardised values are clipped here, so that no outlier decides a correlation or a mean.
_CLIP = 10

Findings = dict[str, Any]


@dataclass(frozen=True)
class Survey:
    """Sum `sums` over the stripes, and give the total to `conclude`."""

    #: Each column's own field, if predictors are to be selected.
    candidates: dict[str, Field]
    most: int
    stride: int
    targets: tuple[str, ...]
    #: The categories with many levels, and how many.
    factors: dict[str, int]
    #: By target, what to average over each level of a factor.
    measures: dict[str, Field]
    overlaps: Overlaps
    fit_where: Expression | None

    @classmethod
    def of(
        cls, encoder: Encoder, targets: list[str], most: int | None, fit_where: Expression | None
    ) -> Survey:
        schema, margins = encoder.schema, encoder.margins
        fields = {name: encoder.column(name) for name in encoder.predicting}
        candidates = {name: field for name, field in fields.items() if field and field.names}
        if most is None and sum(len(field.names) for field in candidates.values()) <= WIDE_DESIGN:
            candidates = {}
        fewest = min((margins[name].observed for name in targets), default=0)
        stride = max(1, min(schema.rows // _SELECTION_ROWS, fewest // _SELECTION_OBSERVED))
        factors = {name: len(schema[name].levels) for name, field in fields.items() if field is None}
        measures = {name: _measure(encoder, name) for name in targets if factors and fields.get(name)}
        if sum(factors.values()) * FOLDS * sum(len(field.names) for field in measures.values()) > _MOST_MEANS:
            name = max(factors, key=factors.__getitem__)
            raise InputError(
                f"Column {name!r} has {factors[name]:,} levels, too many to predict {len(measures)} columns; "
                "merge levels, or set its kind to id."
            )
        most, overlaps = most or DEFAULT_PREDICTORS, Overlaps.of(encoder, targets, not fit_where)
        return cls(candidates, most, stride, tuple(targets), factors, measures, overlaps, fit_where)

    @property
    def needed(self) -> bool:
        return bool(self.targets and (self.candidates or self.measures or self.overlaps.fields))

    def sums(self, values: Values, start: int) -> tuple[Any, ...]:
        rows = np.arange(len(next(iter(values.values()))))
        if self.fit_where:
            rows = rows[np.broadcast_to(self.fit_where.evaluate(values), len(rows)) == 1]
        by_level = tuple(
            self._level_sums(values, factor, name, rows, start)
            for factor in self.factors
            for name in self.measures
        )
        rows = rows[:: self.stride if self.candidates else 1]
        products = self._products(values, rows) if self.candidates else None
        return products, by_level, self.overlaps.sums(values, rows, _CLIP)

    def _products(self, values: Values, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Centred cross-products of the slots, with each other and with each target's gaps."""
        slots = []
        for name, field in self.candidates.items():
            column = values[name][rows]
            cells, seen = field.encode({name: column}).clip(-_CLIP, _CLIP), ~np.isnan(column)
            slots.append((cells - cells.sum(axis=1, keepdims=True) / np.float32(max(seen.sum(), 1))) * seen)
        x = np.concatenate(slots)
        gaps = np.array([np.isnan(values[name][rows]) for name in self.targets], np.float32)
        return x @ x.T, gaps @ x.T, gaps.sum(axis=1)

    def _level_sums(self, values: Values, factor: str, name: str, rows: np.ndarray, start: int) -> np.ndarray:
        """Shape (3, slots, levels, folds): counts, sums and sums of squares."""
        rows = rows[~np.isnan(values[factor][rows] + values[name][rows])]
        cells = self.measures[name].encode({name: values[name][rows]}).clip(-_CLIP, _CLIP)
        bins, size = (
            values[factor][rows].astype(np.intp) * FOLDS + fold_of(rows + start, FOLDS),
            self.factors[factor],
        )
        sums = [[np.bincount(bins, slot**power, size * FOLDS) for slot in cells] for power in range(3)]
        return np.array(sums, np.float64).reshape(3, len(cells), size, FOLDS)

    def conclude(self, total: tuple[Any, ...]) -> Findings:
        products, by_level, joint = total
        pairs = [(factor, name) for factor in self.factors for name in self.measures]
        return {
            "selected": self._select(*products) if products else {},
            "slow_pairs": self.overlaps.slow_pairs(joint),
            "level_means": [
                {
                    "factor": factor,
                    "target": name,
                    "names": list(self.measures[name].names),
                    "means": shrunken_means(sums),
                }
                for (factor, name), sums in zip(pairs, by_level, strict=True)
            ],
        }

    def _select(self, cross: np.ndarray, with_gaps: np.ndarray, gaps: np.ndarray) -> dict[str, list[str]]:
        """Rank columns by their correlation with the target and, at half weight, with its gaps."""
        names, widths = (
            list(self.candidates),
            np.array([len(field.names) for field in self.candidates.values()]),
        )
        firsts, squares = widths.cumsum() - widths, np.maximum(cross.diagonal(), 1e-12)
        between = np.add.reduceat(
            np.add.reduceat(cross**2 / squares / squares[:, None], firsts), firsts, axis=1
        )
        to_gaps = np.add.reduceat(with_gaps**2 / squares / np.maximum(gaps, 1)[:, None], firsts, axis=1)
        selected, places = {}, {name: place for place, name in enumerate(names)}
        for number, name in enumerate(self.targets):
            merit = 0.5 * np.sqrt(to_gaps[number]) + (np.sqrt(between[places[name]]) if name in places else 0)
            best = [
                place for place in np.argsort(-merit, kind="stable")[: self.most + 1] if names[place] != name
            ]
            within = best[: min(self.most, max(1, int((widths[best].cumsum() <= WIDE_DESIGN).sum())))]
            selected[name] = [names[place] for place in sorted(within)]
        return selected


def _measure(encoder: Encoder, name: str) -> Field:
    column, margin = encoder.schema[name], encoder.margins[name]
    if column.kind != "nominal" or has_many_levels(column, margin):
        return number_field(name, margin)
    codes = np.sort(
        np.argsort(-margin.counts, kind="stable")[: min(_SHARES, np.count_nonzero(margin.counts) - 1)]
    )
    names = tuple(f"{name}[{column.levels[code]}]" for code in codes)
    return Indicators(name, names, (name,), np.zeros(len(codes)), np.ones(len(codes)), codes)


def shrunken_means(sums: np.ndarray) -> np.ndarray:
    """Each level's random effect, estimated without each fold in turn, and scaled to a spread near 1."""
    means = np.zeros((sums.shape[1], sums.shape[2] + 1, FOLDS), np.float32)
    for slot, (counts, totals, squares) in enumerate(sums.transpose(1, 0, 2, 3)):
        rows, sizes = counts.sum(), counts.sum(axis=1)
        levels = np.count_nonzero(sizes)
        if not 1 < levels < rows:
            continue
        grand, explained = totals.sum() / rows, (totals.sum(axis=1) ** 2 / np.maximum(sizes, 1)).sum()
        within = max((squares.sum() - explained) / (rows - levels), 1e-9)
        between = (explained - rows * grand**2 - (levels - 1) * within) / (rows - (sizes**2).sum() / rows)
        if between <= 0:
            continue
        centred = totals - grand * counts
        effects = (centred.sum(axis=1, keepdims=True) - centred) / (
            sizes[:, None] - counts + within / between
        )
        means[slot, :-1] = effects / max(between, 0.01 * within) ** 0.5
    return means


def level_means_field(saved: Mapping[str, Any]) -> Field:
    factor, count = saved["factor"], len(saved["names"])
    names = tuple(f"mean({name} | {factor})" for name in saved["names"])
    return LevelMeans(
        f"mean({saved['target']} | {factor})",
        names,
        (factor,),
        np.zeros(count),
        np.ones(count),
        saved["means"],
    )
