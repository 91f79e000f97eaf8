"""Completed tables in which some carried columns serve an analysis as categories."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from micefleet.pipeline.identifying import is_mentioned
from micefleet.planning.margins import merge_sketches, resolution, sketch
from micefleet.pooling.poolable import PoolableTables
from micefleet.schema import Column, Margin, Schema
from micefleet.settings import ColumnSettings
from micefleet.store.completed import CompletedTables
from micefleet.store.observed import read_carried
from micefleet.tables import arrays, kinds, values


@dataclass(frozen=True)
class LabelledTables:
    tables: CompletedTables
    schema: Schema
    margins: Mapping[str, Margin]

    @property
    def m(self) -> int:
        return self.tables.m

    @property
    def stripe_count(self) -> int:
        return self.tables.stripe_count

    def working(self, imputation: int, stripe: int, names: Sequence[str]) -> dict[str, np.ndarray]:
        own = [name for name in names if self.tables.schema[name].modelled]
        carried = {name: _codes(self.tables, self.schema[name], stripe) for name in names if name not in own}
        return self.tables.working(imputation, stripe, own) | carried

    def keys(self, stripe: int, names: Sequence[str]) -> Mapping[str, np.ndarray]:
        return self.tables.keys(stripe, names)


def with_labels(tables: CompletedTables, texts: Sequence[str]) -> PoolableTables:
    """Those columns that these formulas name, and that are carried only to keep their labels private."""
    columns, margins, stripes = list(tables.schema.columns), dict(tables.margins), range(tables.stripe_count)
    for place, column in enumerate(columns):
        if kinds.IDENTIFYING in column.notes and any(is_mentioned(column.name, text) for text in texts):
            levels = {label for stripe in stripes for label in _labels(tables, column, stripe)[1]} - {None}
            columns[place] = column = kinds.with_levels(column, "nominal", sorted(levels))
            codes = map(partial(_codes, tables, column), stripes)
            margins |= merge_sketches({column.name: sketch(column, c, None, resolution(1))} for c in codes)
    if len(margins) == len(tables.margins):
        return tables
    return LabelledTables(tables, replace(tables.schema, columns=tuple(columns)), margins)


def _labels(tables: CompletedTables, column: Column, stripe: int) -> tuple[np.ndarray, list]:
    cells = read_carried(tables.store, stripe, [column.name])[column.name]
    return values.labels(arrays.single(cells), ColumnSettings())


def _codes(tables: CompletedTables, column: Column, stripe: int) -> np.ndarray:
    positions, labels = _labels(tables, column, stripe)
    code_of = {label: code for code, label in enumerate(column.levels)}
    return np.array([code_of.get(label, np.nan) for label in labels], float).take(positions)
