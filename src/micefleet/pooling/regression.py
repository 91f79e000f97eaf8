"""An analysis model bound to a table, and its rows as numbers."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from micefleet.design.expressions import Expression, Values, has_numeric_labels, modelled_column
from micefleet.design.factors import Levels, Numbers, bind_factor, bind_levels
from micefleet.design.survival import Survival
from micefleet.design.terms import Term, code_terms, other_columns
from micefleet.errors import InputError, suggestion
from micefleet.grammar import Factor, Formula, Node, check_formula, parse_formula, quote
from micefleet.numerics.cox import Cox
from micefleet.numerics.families import Binomial, Family, Multinomial, Poisson, ProportionalOdds
from micefleet.pooling.domain import Domain
from micefleet.pooling.poolable import PoolableTables
from micefleet.pooling.random_effects import RandomEffects, bind_random
from micefleet.schema import Margin, Schema

FAMILIES = ("gaussian", "binomial", "poisson", "ordinal", "multinomial", "cox")
MAX_PARAMETERS = 3_000


@dataclass(frozen=True)
class Regression:
    family: str
    response: Numbers | Levels
    terms: tuple[Term, ...]
    intercept: bool
    robust: bool
    domain: Domain
    offset: Expression | None
    survival: Survival | None
    random: tuple[RandomEffects, ...]

    @classmethod
    def bind(
        cls,
        text: str,
        family: str,
        robust: bool,
        domain: Domain,
        schema: Schema,
        margins: Mapping[str, Margin],
    ) -> Regression:
        formula = parse_formula(text)
        _check_family(formula, family)
        survival = Survival.bind(formula, schema, margins) if formula.times else None
        response = (
            Numbers(formula.outcome, (formula.outcome,), survival.event)
            if survival
            else _response(formula.response, family, schema, margins)
        )
        products = formula.predictor.expand(other_columns(schema, formula.reserved))
        if not products or (family in ("ordinal", "cox") and () not in products):
            raise InputError(f"The model {text!r} needs its intercept; remove the 0 or -1.")
        if any(factor.label == formula.response.label for product in products for factor in product):
            raise InputError(
                f"{formula.response.label!r} is both the outcome and a predictor; remove it on the right."
            )
        offset = (
            Expression.of(Node("sum", formula.offsets), "The offset", schema) if formula.offsets else None
        )
        terms, random = tuple(code_terms(products, schema, margins)), bind_random(formula, schema, margins)
        model = cls(family, response, terms, () in products, robust, domain, offset, survival, random)
        if empty := [term.label for term in model.terms if not term.names]:
            raise InputError(f"The term {empty[0]!r} has only one level; remove it.")
        if model.size > MAX_PARAMETERS:
            raise InputError(f"The model has {model.size:,} parameters; keep to {MAX_PARAMETERS:,}.")
        return model

    @cached_property
    def likelihood(self) -> Family | None:
        """None for least squares."""
        if isinstance(self.response, Numbers):
            return {"poisson": Poisson(), "cox": Cox()}.get(self.family)
        families = {"binomial": Binomial, "ordinal": ProportionalOdds, "multinomial": Multinomial}
        return families[self.family](len(self.response.levels))

    @property
    def factors(self) -> list[Numbers | Levels]:
        terms = (*self.terms, *self._random_terms)
        strata = self.survival.strata if self.survival else ()
        return [self.response, *(factor for term in terms for factor in term.factors), *strata]

    @property
    def _random_terms(self) -> list[Term]:
        return [term for effects in self.random for term in effects.terms]

    @property
    def main_effects(self) -> list[Numbers | Levels]:
        return [term.factors[0] for term in self.terms if len(term.factors) == 1]

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The table's columns that the model reads."""
        sources = (*(factor.source for factor in self.factors), self.offset, self.survival, self.domain)
        return tuple(dict.fromkeys(name for each in sources if each for name in each.columns))

    @cached_property
    def design_names(self) -> list[str]:
        return [name for term in self.terms for name in term.names]

    @cached_property
    def size(self) -> int:
        """The number of parameters."""
        width, family = len(self.design_names) + self.intercept, self.likelihood
        return (
            width if family is None else family.scores * (width - (not family.has_intercept)) + family.extras
        )

    @property
    def parameter_names(self) -> list[str]:
        names = ["Intercept"] * self.intercept + self.design_names
        levels = self.response.levels if isinstance(self.response, Levels) else ()
        if self.family in ("ordinal", "cox"):
            return names[1:] + [f"{below}|{above}" for below, above in itertools.pairwise(levels)]
        if self.family == "multinomial":
            return [f"{level}:{name}" for level in levels[1:] for name in names]
        return names

    def tiles(self, tables: PoolableTables, imputation: int, stripe: int) -> Iterator[np.ndarray]:
        """A stripe in pieces that stay in cache, so that a wide design is never in memory whole.

        Each has shape (columns, usable rows): a constant, the design columns, and the outcome.
        """
        return (cells for cells, _ in self.tiles_of(tables.working(imputation, stripe, self.columns)))

    def tiles_of(self, values: Values) -> Iterator[tuple[np.ndarray, np.ndarray | slice]]:
        """Each tile, and its rows among the values."""
        height = max(1024, min(16384, (1 << 19) // max(self.size, 1)))
        for first in range(0, len(values[self.columns[0]]), height):
            rows: np.ndarray | slice = slice(first, first + height)
            if (inside := self.domain.holds(rows_of(values, rows))) is not None:
                rows = first + np.flatnonzero(inside)
            cells, kept = self._tile(rows_of(values, rows))
            yield cells, rows if kept is None else np.r_[rows][: len(kept)][kept]

    def _tile(self, values: Values) -> tuple[np.ndarray, np.ndarray | None]:
        response = self.response
        y = response.codes(values)[None] if isinstance(response, Levels) else response.evaluate(values)
        parts = [term.evaluate(values) for term in self.terms]
        cells, kept = np.concatenate([np.ones_like(y), *parts, y]), None
        sources = [(term.label, term.columns, term.evaluate(values)) for term in self._random_terms]
        if self.survival:
            sources.append((self.survival.label, self.survival.columns, self.survival.evaluate(values)))
        if self.offset:
            sources.append((self.offset.text, self.offset.columns, self.offset.evaluate(values)[None]))
            cells[-1] -= sources[-1][2][0] if self.likelihood is None else 0
        if not all(np.isfinite(each).all() for each in (cells, *(source[2] for source in sources))):
            sources += [
                (term.label, term.columns, part) for term, part in zip(self.terms, parts, strict=True)
            ]
            sources.append((response.label, response.source.columns, y))
            kept = np.logical_and.reduce([usable_rows(*source, values) for source in sources])
            cells = cells.compress(kept, axis=1)
        if self.family == "poisson":
            self._check_counts(cells[-1])
        return cells, kept

    def _check_counts(self, y: np.ndarray) -> None:
        if (y < 0).any():
            raise InputError(
                f"The outcome {self.response.label!r} has negative values; use family='gaussian'."
            )
        if not (self.robust or self.domain.weight) and (y != np.rint(y)).any():
            raise InputError(
                f"The outcome {self.response.label!r} has fractions, so it is not a count; "
                "use family='gaussian', or robust=True."
            )


def rows_of(values: Values, rows: np.ndarray | slice) -> Values:
    return {name: column[rows] for name, column in values.items()}


def _check_family(formula: Formula, family: str) -> None:
    if family not in FAMILIES:
        raise InputError(f"There is no family {family!r}; {suggestion(str(family), FAMILIES)}")
    check_formula(formula, family)
    if formula.offsets and family == "multinomial":
        raise InputError("A multinomial model has several scores, and takes no offset; remove it.")


def usable_rows(label: str, columns: tuple[str, ...], cells: np.ndarray, values: Values) -> np.ndarray:
    """Where `cells` has numbers. Only an empty source excuses a row: dropping others would bias a result."""
    usable = np.isfinite(cells).all(axis=0)
    if not np.logical_or.reduce([usable, *(np.isnan(values[name]) for name in columns)]).all():
        raise InputError(
            f"{label} is not a finite number in some rows, as with a logarithm of zero or less; "
            "change the transform, or impute with bounds."
        )
    return usable


def _response(factor: Factor, family: str, schema: Schema, margins: Mapping[str, Margin]) -> Numbers | Levels:
    label, node = factor
    column = modelled_column(label, schema) if node.operation == "column" else None
    if family in ("gaussian", "poisson"):
        if column and has_numeric_labels(column):
            return Numbers(label, (label,), Expression.of(node, label, schema))
        number = bind_factor(factor, schema, margins)
        if isinstance(number, Numbers) and number.basis is None:
            return number
        suited = {"binary": "binomial", "ordinal": "ordinal"}.get(
            column.kind if column else "", "multinomial"
        )
        raise InputError(
            f"The outcome {label!r} is not a number, which {family} needs; use family={suited!r}."
        )
    if (
        column
        and not column.categorical
        and len(margins[label].support) > (2 if family == "binomial" else 30)
    ):
        raise InputError(
            f"The outcome {label!r} is a number with too many distinct values for {family}; "
            f"use family='gaussian' or 'poisson', or a condition such as I({quote(label)} > 0)."
        )
    response = bind_levels(factor, schema, margins)
    if len(response.levels) < 2:
        raise InputError(
            f"The outcome {label!r} has one level, so there is nothing to model; choose another."
        )
    if family == "binomial" and len(response.levels) > 2:
        raise InputError(
            f"The outcome {label!r} has {len(response.levels)} levels but binomial needs 2; "
            "use family='ordinal' or 'multinomial'."
        )
    if family == "ordinal" and column and column.kind == "nominal":
        raise InputError(
            f"The levels of the outcome {label!r} have no order; use family='multinomial', "
            f"or order them with C({quote(label)}, levels=[...])."
        )
    return response.reference_first()
