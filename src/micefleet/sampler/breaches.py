"""The rows whose observed cells break a rule that was found or pinned."""

from collections.abc import Sequence

import numpy as np

from micefleet.design.expressions import Values
from micefleet.notes import Note
from micefleet.sampler.plan import Relation
from micefleet.sampler.rules import grid, misses
from micefleet.schema import Column, Schema


def constant_column(relation: Relation, schema: Schema) -> Column:
    """Stands for a total that is the same in every row."""
    step = min(grid(schema[name]) for name in relation.columns)
    return Column(relation.label, "continuous", "float64", step=step)


def subject(relation: Relation, schema: Schema, values: Values) -> tuple[Column, np.ndarray]:
    """What an equation's sources must give."""
    name = relation.columns[0]
    if relation.kind == "equation":
        return schema[name], values[name]
    return constant_column(relation, schema), np.full(len(values[name]), relation.total)


def breaches(relation: Relation, schema: Schema, values: Values) -> np.ndarray:
    first, derive = values[relation.columns[0]], relation.rule.derive
    if not derive:
        return first > values[relation.columns[1]]
    if relation.kind == "lookup":
        return np.abs(derive.evaluate(values) - first) > 0
    if relation.kind == "one_hot":
        ones = sum(values[name] == schema[name].levels.index(1) for name in relation.columns)
        return (ones > 1) | (derive.evaluate(values) == 0)
    column, wanted = subject(relation, schema, values)
    return misses(schema, column, relation.rule, values, wanted)


def count_breaches(relations: Sequence[Relation], schema: Schema, values: Values, start: int) -> np.ndarray:
    return np.array([np.count_nonzero(breaches(relation, schema, values)) for relation in relations])


def broken_note(label: str, rows: int) -> Note:
    text = f"{rows:,} row{'s' * (rows != 1)} broke the rule {label} as observed, and kept those cells"
    return Note("rule_broken", text, {"label": label, "rows": rows})
