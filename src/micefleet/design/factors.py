"""The factors of a formula, bound to a table: a number, a curve, or a set of levels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from micefleet.design import splines
from micefleet.design.expressions import (
    Expression,
    Values,
    has_numeric_labels,
    level_code,
    look_up,
    modelled_column,
)
from micefleet.errors import InputError
from micefleet.grammar import TRANSFORMS, Factor, Node
from micefleet.schema import Column, Label, Margin, Schema

MAX_BASIS_WIDTH = 100
MAX_DEGREE = 10
MAX_NUMERIC_LEVELS = 100
_SAMPLE_SIZE = 10_000


@dataclass(frozen=True)
class Numbers:
    label: str
    names: tuple[str, ...]
    source: Expression
    basis: Callable[[np.ndarray], np.ndarray] | None = None

    def evaluate(self, values: Values) -> np.ndarray:
        x = self.source.evaluate(values)
        return x[None] if self.basis is None else self.basis(x)


@dataclass(frozen=True)
class Levels:
    label: str
    levels: tuple[Label, ...]
    source: Expression
    #: For each code of the source, and then for a gap, the position in `levels` or NaN.
    positions: np.ndarray
    reference: int = 0
    #: If the source is a number: the points at which one code gives way to the next.
    cuts: np.ndarray | None = None

    def codes(self, values: Values) -> np.ndarray:
        """Positions in `levels`, as floats with NaN in gaps."""
        codes = self.source.evaluate(values)
        if self.cuts is not None:
            codes = np.where(np.isnan(codes), np.nan, np.searchsorted(self.cuts, codes))
        return look_up(self.positions, codes)

    def reference_first(self) -> Levels:
        order = np.argsort(np.arange(len(self.levels)) != self.reference, kind="stable")
        positions = look_up(np.append(np.argsort(order), np.nan), self.positions)
        return Levels(
            self.label, tuple(self.levels[at] for at in order), self.source, positions, 0, self.cuts
        )


@dataclass(frozen=True)
class Contrasts:
    factor: Levels
    #: Whether the reference level is left out.
    reduced: bool

    @property
    def kept(self) -> list[int]:
        return [
            at for at in range(len(self.factor.levels)) if not self.reduced or at != self.factor.reference
        ]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(
            f"{self.factor.label}[{'T.' * self.reduced}{self.factor.levels[at]}]" for at in self.kept
        )

    def evaluate(self, values: Values) -> np.ndarray:
        codes = self.factor.codes(values)
        indicators = (codes == np.array(self.kept, np.float64)[:, None]).astype(np.float64)
        indicators[:, np.flatnonzero(np.isnan(codes))] = np.nan
        return indicators


def bind_factor(factor: Factor, schema: Schema, margins: Mapping[str, Margin]) -> Numbers | Levels:
    if not factor.node.columns:
        raise InputError(f"The term {factor.label} uses no column; remove it.")
    binder = _Binder(factor.label, schema, margins)
    match factor.node.operation:
        case "column" if _has_indicators(modelled_column(factor.label, schema), schema):
            return binder.levels(factor.node)
        case "C":
            return binder.levels(*factor.node.operands)
        case "poly" | "bs" | "cr":
            return binder.curve(factor.node)
    return Numbers(factor.label, (factor.label,), binder.expression(factor.node))


def bind_levels(factor: Factor, schema: Schema, margins: Mapping[str, Margin]) -> Levels:
    """A factor as categories, whatever it holds: as `C(factor)`, under the factor's own label."""
    operands = factor.node.operands if factor.node.operation == "C" else (factor.node,)
    return _Binder(factor.label, schema, margins).levels(*operands)


def _working_values(column: Column) -> Expression:
    return Expression(column.name, (column.name,), False, Node("column", value=column.name))


def _has_indicators(column: Column, schema: Schema) -> bool:
    """True/False and 0/1 columns enter as the numbers that they are, unless they came as a Categorical."""
    if column.kind == "binary" and has_numeric_labels(column):
        form = schema.original.get("frame", {}).get("forms", {}).get(column.name, {})
        return form.get("dtype") == "category" or list(column.levels) != sorted(column.levels)
    return column.categorical


def _typical_values(column: Column, margin: Margin) -> np.ndarray:
    """Observed values at evenly spaced ranks: all of them, if there are few."""
    rows = margin.observed
    size = min(rows, _SAMPLE_SIZE)
    ranks = (np.arange(size) + 0.5) * rows / size - 0.5
    if column.categorical:
        return np.searchsorted(np.cumsum(margin.counts), ranks, side="right").astype(np.float64)
    if len(margin.support) == rows:
        return np.interp(ranks, np.arange(rows), margin.support)
    return margin.support[np.searchsorted(_midpoints(margin.support), margin.quantile(ranks / (rows - 1)))]


def _midpoints(values: np.ndarray) -> np.ndarray:
    return values[:-1] + np.diff(values) / 2


_ABSENT = Node("literal")


@dataclass(frozen=True)
class _Binder:
    label: str
    schema: Schema
    margins: Mapping[str, Margin]

    def _error(self, cause: str) -> InputError:
        return InputError(f"In the term {self.label[:80]}, {cause}.")

    def expression(self, node: Node) -> Expression:
        return Expression.of(self._with_fixed_centres(node), self.label, self.schema)

    def _with_fixed_centres(self, node: Node) -> Node:
        node = node._replace(operands=tuple(map(self._with_fixed_centres, node.operands)))
        if node.operation not in ("center", "scale"):
            return node
        sample, rows = self._sample(node.operands[0])
        centred = Node("-", (node.operands[0], Node("literal", value=sample.mean())))
        if node.operation == "center":
            return centred
        return Node("/", (centred, Node("literal", value=sample.std() * np.sqrt(rows / (rows - 1)))))

    def _margin(self, node: Node) -> tuple[Column, Margin]:
        if len(node.columns) != 1:
            raise self._error("the basis comes from the observed values of one column; derive a column first")
        column = modelled_column(node.columns[0], self.schema)
        margin = self.margins[column.name]
        if len(margin.support) < 2:
            raise self._error(f"column {column.name!r} has under two distinct values; leave the term out")
        return column, margin

    def _at(self, node: Node, working: np.ndarray) -> np.ndarray:
        """The sorted values of `node` at some values of its column."""
        found = self.expression(node).evaluate({node.columns[0]: working})
        if not np.isfinite(found).all():
            raise self._error(
                f"some values of {node.columns[0]!r} give no finite number; change the transform"
            )
        return np.sort(found)

    def _sample(self, node: Node) -> tuple[np.ndarray, int]:
        """Sorted values that stand for the observed ones, and the number of those."""
        column, margin = self._margin(node)
        rows, sample = margin.observed, self._at(node, _typical_values(column, margin))
        if sample[0] == sample[-1]:
            raise self._error(f"column {column.name!r} hardly varies; leave the term out")
        if node.operation == "column" and not column.categorical and len(margin.support) < rows:
            # The margin knows the first two moments exactly.
            spread = margin.sd * np.sqrt((rows - 1) / rows)
            sample = (sample - sample.mean()) * (spread / sample.std()) + (margin.mean + column.origin)
        return sample, rows

    def _whole(self, name: str, given: Any, least: int, most: int) -> int:
        if type(given) is not int or not least <= given <= most:
            raise self._error(f"{name} must be a whole number from {least} to {most}")
        return given

    def curve(self, node: Node) -> Numbers:
        x, *rest = node.operands
        if any(operand.operation not in ("literal", "list") for operand in rest):
            raise self._error("only the first argument can be computed; give the others as plain values")
        options = dict(zip(TRANSFORMS[node.operation][1:], (operand.value for operand in rest), strict=True))
        source, first = self.expression(x), 1
        basis: Callable[[np.ndarray], np.ndarray]
        if node.operation == "poly":
            width = self._whole("degree", _either(options["degree"], 1), 1, MAX_DEGREE)
            basis, first = (splines.Powers(width), 0) if options["raw"] else (self._polynomials(x, width), 1)
        elif node.operation == "bs":
            degree = self._whole("degree", _either(options["degree"], 3), 1, MAX_DEGREE)
            knots = self._knots(x, options, degree, ties=True)
            basis, width = splines.b_spline(knots, degree), len(knots) - 2 + degree
        else:
            centred = options["constraints"] is not None
            if options["constraints"] not in (None, "center") or options["df"] is options["knots"] is None:
                raise self._error("cr needs df or knots; write it like cr(x, df=4, constraints='center')")
            knots = self._knots(x, options, 2 - centred, ties=False)
            basis = splines.natural_spline(knots, self._sample(x)[0] if centred else None)
            width = len(knots) - centred
        return Numbers(self.label, tuple(f"{self.label}[{first + at}]" for at in range(width)), source, basis)

    def _polynomials(self, x: Node, degree: int) -> splines.OrthogonalPolynomials:
        sample, rows = self._sample(x)
        if len(np.unique(sample)) <= degree:
            raise self._error("the column has too few distinct values; lower the degree")
        return splines.OrthogonalPolynomials.over(sample, degree, rows)

    def _knots(self, x: Node, options: dict[str, Any], least_df: int, ties: bool) -> np.ndarray:
        """The bounds, with the inner knots between them. Without `ties`, each distinct value counts once."""
        inner, low, high = options["knots"], options["lower_bound"], options["upper_bound"]
        if inner is not None and (options["df"] is not None or not isinstance(inner, tuple)):
            raise self._error("give either df or a list of knots")
        given = [*(inner or ()), _either(low, 0), _either(high, 0)]
        if len(given) > MAX_BASIS_WIDTH or not all(isinstance(each, int | float) for each in given):
            raise self._error(f"knots and bounds must be numbers, and at most {MAX_BASIS_WIDTH}")
        if inner is None or low is None or high is None:
            df = self._whole("df", _either(options["df"], least_df), least_df, MAX_BASIS_WIDTH)
            column, margin = self._margin(x)
            typical = self._at(x, _typical_values(column, margin))
            ends = typical if column.categorical else self._at(x, margin.quantiles)
            low, high = _either(low, min(ends[0], typical[0])), _either(high, max(ends[-1], typical[-1]))
            if inner is None:
                within = typical[(low <= typical) & (typical <= high)]
                if not len(within):
                    raise self._error("no value lies between the bounds; widen them")
                shares = np.linspace(0, 1, df - least_df + 2)[1:-1]
                inner = np.quantile(within if ties else np.unique(within), shares)
        knots = np.array([low, *sorted(inner), high], np.float64)
        if (np.diff(knots) <= 0).any():
            listed = ", ".join(f"{knot:g}" for knot in knots[:12])
            raise self._error(f"the bounds and knots ({listed}) do not rise; lower df, or give other knots")
        return knots

    def levels(self, x: Node, contrasts: Node = _ABSENT, chosen: Node = _ABSENT) -> Levels:
        cuts = None
        levels: tuple[Label, ...]
        if x.operation != "column":
            source, levels, seen = self.expression(x), (False, True), np.ones(2)
            if not source.condition:
                raise self._error("only a column or a condition has levels; derive a column first")
        elif (column := modelled_column(x.value, self.schema)).categorical:
            source, levels = _working_values(column), column.levels
            seen = np.zeros(0) if chosen == _ABSENT else self.margins[column.name].counts
        else:
            support = self.margins[column.name].support
            if not 0 < len(support) <= MAX_NUMERIC_LEVELS:
                raise self._error(
                    f"column {column.name!r} needs 1 to {MAX_NUMERIC_LEVELS} distinct values to serve as "
                    "levels; impute it with the kind 'nominal' or 'ordinal'"
                )
            stored = column.to_stored(support)
            if stored.dtype.kind == "M":
                stored = np.datetime_as_string(stored, unit="auto")
            levels = tuple((stored.astype(str) if stored.dtype.kind == "m" else stored).tolist())
            source, seen, cuts = (
                _working_values(column),
                np.ones(len(levels)),
                _midpoints(support),
            )
        order = (
            list(range(len(levels)))
            if chosen == _ABSENT
            else self._order(source.columns[0], levels, seen, chosen)
        )
        positions = np.full(len(levels) + 1, np.nan)
        positions[order] = np.arange(len(order))
        levels = tuple(levels[code] for code in order)
        return Levels(self.label, levels, source, positions, self._reference(source, levels, contrasts), cuts)

    def _order(self, name: str, levels: tuple[Label, ...], seen: np.ndarray, chosen: Node) -> list[int]:
        order = (
            [level_code(name, levels, label) for label in chosen.value] if chosen.operation == "list" else []
        )
        if not order or len(set(order)) < len(order) or not set(np.flatnonzero(seen)) <= set(order):
            raise self._error("levels must list each level that occurs, once")
        return order

    def _reference(self, source: Expression, levels: tuple[Label, ...], contrasts: Node) -> int:
        if contrasts == _ABSENT:
            return 0
        if (
            contrasts.operation not in ("Treatment", "contr.treatment")
            or contrasts.operands[0].operation != "literal"
        ):
            raise self._error("only the reference level can be chosen; write it like C(x, Treatment('b'))")
        return level_code(source.columns[0], levels, contrasts.operands[0].value)


def _either(given: Any, default: Any) -> Any:
    return default if given is None else given
