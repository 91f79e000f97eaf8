"""Expressions checked against a table's schema, and evaluated row by row on working values."""

import datetime
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from micefleet.errors import InputError, private, suggestion
from micefleet.grammar import Node, parse_expression
from micefleet.schema import Column, Label, Schema

Values = Mapping[str, np.ndarray]

_COMPARISONS = {
    "==": np.equal,
    "!=": np.not_equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
}


def _any(*conditions: np.ndarray) -> np.ndarray:
    """One true condition settles it, even if others are unknown."""
    truths = [np.sign(np.abs(condition)) for condition in conditions]
    return np.where(reduce(np.fmax, truths) == 1, 1.0, reduce(np.maximum, truths))


def _not(condition: np.ndarray) -> np.ndarray:
    return 1 - np.sign(np.abs(condition))


def _round(values: np.ndarray, digits: Any = 0) -> np.ndarray:
    return np.rint(values * 10.0**digits) / 10.0**digits


def _which(*indicators: np.ndarray) -> np.ndarray:
    """The place of the first that is 1, or else of the only one that is unknown."""
    stacked = np.array(indicators)
    ones, unknown = stacked == 1, np.isnan(stacked)
    by_default = np.where(unknown.sum(axis=0) == 1, unknown.argmax(axis=0), np.nan)
    return np.where(ones.any(axis=0), ones.argmax(axis=0), by_default)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "sin", "cos", "clip", "negative")},
    **{"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "//": np.floor_divide},
    **{"%": np.mod, "**": np.power, "round": _round, "or": _any, "not": _not},
    **dict.fromkeys(["min", "minimum"], lambda *operands: reduce(np.minimum, operands)),
    **dict.fromkeys(["max", "maximum"], lambda *operands: reduce(np.maximum, operands)),
    "sum": lambda *operands: reduce(np.add, operands),
    "which": _which,
    "and": lambda *conditions: _not(_any(*map(_not, conditions))),
    "where": lambda condition, yes, no: np.where(np.isnan(condition), np.nan, np.where(condition, yes, no)),
}
_CONDITIONS = (*_COMPARISONS, "in", "not in", "and", "or", "not")
_SMOOTH = ("+", "-", "*", "/", "**", "negative", "sum", "log", "log2", "log10", "log1p", "exp", "sqrt")


@dataclass(frozen=True)
class Expression:
    """Numbers, or a condition as 1.0 and 0.0. Times count in seconds since 1970."""

    text: str
    columns: tuple[str, ...]
    #: Whether the result is true or false.
    condition: bool
    _program: Node

    @classmethod
    def bind(cls, text: str, schema: Schema) -> Expression:
        return cls.of(parse_expression(text), text, schema)

    @classmethod
    def of(cls, node: Node, text: str, schema: Schema) -> Expression:
        while node.operation == "I":
            node = node.operands[0]
        return cls(text, node.columns, node.operation in _CONDITIONS, _Binder(text, schema).number(node))

    @classmethod
    def working(cls, text: str, program: Node) -> Expression:
        """From a tree that is already on working values: it reads a category as its codes."""
        return cls(text, program.columns, False, program)

    @classmethod
    def lookup(cls, text: str, source: str, entries: np.ndarray) -> Expression:
        """The entry for each level of `source`."""
        return cls.working(text, Node("look up", (Node("column", value=source),), np.append(entries, np.nan)))

    @property
    def entries(self) -> np.ndarray:
        """Of a `lookup`."""
        return self._program.value[:-1]

    @property
    def program(self) -> Node:
        return self._program

    @property
    def divisors(self) -> tuple[str, ...]:
        """The columns that it divides by."""
        return _divisors(self._program)

    @property
    def smooth(self) -> bool:
        """Whether it has no steps or corners, so that it can be solved for a number that it reads."""
        return _is_smooth(self._program)

    @property
    def linear(self) -> bool:
        return _is_linear(self._program)

    def evaluate(self, values: Values) -> np.ndarray:
        """NaN where an input that matters is NaN. The result may be one of `values`, not a copy."""
        with np.errstate(all="ignore"):
            return np.asarray(_run(self._program, values), np.float64)


def condition(text: str, schema: Schema, role: str) -> Expression:
    expression = Expression.bind(text, schema)
    if not expression.condition and [schema[name].kind for name in expression.columns] != ["binary"]:
        raise InputError(f"The {role} must be true or false, but {text!r} is a number; add a comparison.")
    return expression


def look_up(table: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Entries along the last axis of `table`, whose extra last entry serves the gaps."""
    return table.take(np.fmin(codes, table.shape[-1] - 1).astype(np.intp), axis=-1)


def modelled_column(name: str, schema: Schema) -> Column:
    column = schema[name]
    if not column.modelled:
        raise InputError(
            f"Column {name!r} is carried through as an id, so formulas and expressions cannot use it; "
            "give it another kind."
        )
    return column


def level_code(name: str, levels: Sequence[Label], label: Any) -> int:
    for spell in (lambda level: level, str):
        for code, level in enumerate(levels):
            if spell(level) == spell(label):
                return code
    remedy = private(suggestion(str(label), map(str, levels)))
    raise InputError(f"Column {name!r} has no level {label!r}; {remedy}")


def has_numeric_labels(column: Column) -> bool:
    return not any(isinstance(level, str) for level in column.levels)


def label_spacing(column: Column) -> float:
    """If a category's labels are evenly spaced whole numbers, the step between them. Otherwise 0."""
    if not has_numeric_labels(column) or len(column.levels) < 2:
        return 0.0
    labels = np.array(column.levels, np.float64)
    steps = np.diff(labels)
    return float(steps[0]) if (steps == steps[0]).all() and not (labels % 1).any() else 0.0


def _is_smooth(node: Node) -> bool:
    return node.operation in ("column", "literal", "look up") or (
        node.operation in _SMOOTH and all(map(_is_smooth, node.operands))
    )


def _divisors(node: Node) -> tuple[str, ...]:
    inner = (name for operand in node.operands for name in _divisors(operand))
    return (*inner, *(node.operands[1].columns if node.operation == "/" else ()))


def _is_linear(node: Node) -> bool:
    operation, operands, _ = node
    if operation in ("column", "look up") or not node.columns:
        return True
    scaled = operation in ("*", "/") and not (
        operands[1].columns and (operation == "/" or operands[0].columns)
    )
    return (scaled or operation in ("+", "-", "negative", "sum")) and all(map(_is_linear, operands))


def _run(node: Node, values: Values) -> Any:
    if node.operation == "column":
        return values[node.value]
    if node.operation == "literal":
        return node.value
    operands = [_run(operand, values) for operand in node.operands]
    if node.operation == "look up":
        return look_up(node.value, *operands)
    if node.operation == "rank":
        return np.where(np.isnan(operands[0]), np.nan, np.searchsorted(node.value, operands[0]))
    if node.operation in _COMPARISONS:
        return np.where(np.isnan(np.maximum(*operands)), np.nan, _COMPARISONS[node.operation](*operands))
    return _FUNCTIONS[node.operation](*operands)


def _constant(value: float) -> Node:
    return Node("literal", value=np.float64(value))


def _recoded(column: Column, numbers: Any) -> Node:
    table = np.append(np.asarray(numbers, np.float64), np.nan)
    return Node("look up", (Node("column", value=column.name),), table)


@dataclass(frozen=True)
class _Binder:
    """Rewrites a parsed tree so that nothing is left in it but arithmetic on working values."""

    text: str
    schema: Schema

    def number(self, node: Node) -> Node:
        operation, operands, value = node
        if column := self._column(node):
            if not column.categorical:
                return Node("+", (node, _constant(column.origin))) if column.origin else node
            if spacing := label_spacing(column):
                # As arithmetic, so that an equation can be solved for the code.
                return Node("+", (Node("*", (node, _constant(spacing))), _constant(float(column.levels[0]))))
            if has_numeric_labels(column):
                return _recoded(column, column.levels)
            raise self._error(
                f"column {value!r} holds labels, not numbers; compare it, as in == {column.levels[-1]!r}"
            )
        if operation == "literal" and not isinstance(value, str):
            return _constant(value)
        if operation == "I":
            return self.number(operands[0])
        if operation == "date":
            return _constant(self._seconds(operands[0].value if operands[0].operation == "literal" else ""))
        if operation in _COMPARISONS:
            return self._compare(operation, *operands)
        if operation in ("in", "not in"):
            return self._membership(node)
        if operation in _FUNCTIONS:
            return Node(operation, tuple(map(self.number, operands)))
        if operation in ("literal", "list"):
            raise self._error(f"{value!r} is not a number; only compare it with a column of labels or dates")
        raise self._error(f"{operation}(...) must be a whole term; take it out of the expression")

    def _error(self, cause: str) -> InputError:
        return InputError(f"In {self.text[:80]!r}, {cause}.")

    def _column(self, node: Node) -> Column | None:
        return modelled_column(node.value, self.schema) if node.operation == "column" else None

    def _seconds(self, text: Any) -> float:
        try:
            moment = datetime.datetime.fromisoformat(text)
        except TypeError, ValueError:
            raise self._error(f"{text!r} is not a date; write it like date('2024-01-31')") from None
        return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()

    def _membership(self, node: Node) -> Node:
        subject, options = node.operands
        if options.operation != "list" or not options.value:
            raise self._error("'in' needs a list of values; write it like x in [1, 2]")
        column = self._column(subject)
        if column and column.categorical:
            codes = [level_code(column.name, column.levels, label) for label in options.value]
            found = _recoded(column, np.isin(np.arange(len(column.levels)), codes))
        elif subject.operands:
            raise self._error("'in' needs a column on its left; compare with == and 'or' instead")
        else:
            tests = (self._compare("==", subject, Node("literal", value=each)) for each in options.value)
            found = Node("or", tuple(tests))
        return found if node.operation == "in" else Node("not", (found,))

    def _compare(self, operation: str, left: Node, right: Node) -> Node:
        ordering = operation not in ("==", "!=")
        first, second = self._column(left), self._column(right)
        if first and second and first.levels and second.levels and not has_numeric_labels(first):
            if not ordering:
                codes = {label: code for code, label in enumerate(first.levels)}
                return Node(
                    operation, (left, _recoded(second, [codes.get(each, -1) for each in second.levels]))
                )
            if first.levels == second.levels and first.kind == second.kind == "ordinal":
                return Node(operation, (left, right))
        if first and right.operation in ("literal", "date"):
            return Node(operation, self._against_constant(first, right, ordering))
        if second and left.operation in ("literal", "date"):
            return Node(operation, self._against_constant(second, left, ordering)[::-1])
        return Node(operation, (self.number(left), self.number(right)))

    def _against_constant(self, column: Column, constant: Node, ordering: bool) -> tuple[Node, Node]:
        subject, labelled = Node("column", value=column.name), isinstance(constant.value, str)
        if column.categorical and constant.operation == "literal":
            if ordering and has_numeric_labels(column) and not labelled:
                return self.number(subject), self.number(constant)
            if ordering and column.kind != "ordinal":
                raise self._error(
                    f"the levels of {column.name!r} have no order; use 'in', or make it ordinal"
                )
            return subject, _constant(level_code(column.name, column.levels, constant.value))
        dtype = np.dtype(column.dtype)
        if dtype.kind == "M" and labelled:
            constant = Node("date", (constant,))
        value = self.number(constant).value
        # Round the constant as the cells were rounded, or a cell would not equal its own value.
        if dtype.kind == "f" and abs(value) <= float(np.finfo(dtype).max):
            value = dtype.type(value)
        elif column.unit < 1 and constant.operation == "date":
            value = round(value * 1e6) * round(1 / column.unit) / 10**6 * column.unit
        elif column.origin:
            exact = constant.value if constant.operation == "literal" else value
            return subject, _constant(exact - column.origin)
        return self.number(subject), _constant(value)
