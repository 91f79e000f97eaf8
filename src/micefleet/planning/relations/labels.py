"""A rule's label, read against a schema. Every rule that is found or pinned is built from its label."""

from collections.abc import Iterable

import numpy as np

from micefleet.design.expressions import Expression, label_spacing, modelled_column
from micefleet.errors import InputError
from micefleet.grammar import Node, is_formula, parse_rule
from micefleet.sampler.plan import Relation, Rule
from micefleet.schema import Column, Schema

_FORMS = "'total == a + b', 'a + b + c == 100', 'state == lookup(town)' or 'start <= end'"


def is_indicator(column: Column) -> bool:
    return column.categorical and label_spacing(column) != 0 and sorted(column.levels) == [0, 1]


def is_solvable(column: Column) -> bool:
    """Whether its working values lie along a line."""
    return not column.categorical or label_spacing(column) != 0


def read_labels(labels: Iterable[str], schema: Schema, setting: str) -> list[Relation]:
    """The rules among a setting's labels. The rest are shapes."""
    try:
        return [read_label(label, schema) for label in labels if not is_formula(label)]
    except InputError as error:
        raise InputError(f"In the setting {setting}: {error.marked}") from None


def read_label(label: str, schema: Schema) -> Relation:
    node = parse_rule(label)
    columns = [modelled_column(name, schema) for name in node.columns]
    if node.operation in ("==", "<=") and len(columns) > 1 and not any(column.origin for column in columns):
        left, right = node.operands
        numbers = not any(column.categorical for column in columns)
        if node.operation == "<=":
            if left.operation == right.operation == "column" and numbers:
                return Relation(label, "order", node.columns)
        elif left.operation == "column" and left.value not in right.columns:
            if right.operation == "lookup":
                if right.operands[0].operation == "column" and columns[1].categorical:
                    return Relation(label, "lookup", node.columns)
            elif (derive := Expression.of(right, label, schema)).smooth and not columns[0].categorical:
                return Relation(label, "equation", node.columns, Rule(derive, equation=True))
        elif right.operation == "literal" and not isinstance(right.value, str) and _is_sum(left):
            one_hot = right.value == 1 and all(map(is_indicator, columns))
            rule = Rule(Expression.of(left, label, schema), equation=True)
            return Relation(label, "one_hot" if one_hot else "total", node.columns, rule, float(right.value))
    raise InputError(
        f"{label[:80]!r} is no rule that these columns can keep; spell it as inspect does, like {_FORMS}."
    )


def _is_sum(node: Node) -> bool:
    return node.operation == "column" or (node.operation == "+" and all(map(_is_sum, node.operands)))


def spell(number: float) -> str:
    return np.format_float_positional(number, trim="-") if 1e-6 < abs(number) < 1e15 else f"{number:.12g}"
