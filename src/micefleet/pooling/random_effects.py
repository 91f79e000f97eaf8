"""The random terms of a mixed model, bound to a table."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from micefleet.design.expressions import Values
from micefleet.design.terms import Term, code_terms
from micefleet.errors import InputError
from micefleet.grammar import Formula
from micefleet.schema import Margin, Schema

MAX_EFFECTS = 6


@dataclass(frozen=True)
class RandomEffects:
    """All that vary over one set of groups."""

    ids: tuple[str, ...]
    intercept: bool
    terms: tuple[Term, ...]
    #: For each effect, a number that it shares with those that it may be correlated with.
    blocks: tuple[int, ...]

    @property
    def label(self) -> str:
        return ":".join(self.ids)

    @property
    def names(self) -> list[str]:
        return ["Intercept"] * self.intercept + [name for term in self.terms for name in term.names]

    @property
    def free(self) -> np.ndarray:
        """The entries of their covariance, on and below its diagonal, that are estimated."""
        return np.tril(np.equal.outer(self.blocks, self.blocks))

    def evaluate(self, values: Values, rows: int) -> np.ndarray:
        """Shape (effects, rows)."""
        return np.concatenate(
            [np.ones((int(self.intercept), rows)), *(t.evaluate(values) for t in self.terms)]
        )


def bind_random(formula: Formula, schema: Schema, margins: Mapping[str, Margin]) -> tuple[RandomEffects, ...]:
    bound = []
    for ids in dict.fromkeys(term.ids for term in formula.random):
        own = [term for term in formula.random if term.ids == ids]
        first, terms, blocks = list[int](), list[Term](), list[int]()
        for number, term in enumerate(own):
            products = term.predictor.expand()
            first += [-number - 1] * (() in products)
            for coded in code_terms(products, schema, margins):
                blocks += [-number - 1 if term.correlated else len(terms)] * len(coded.names)
                terms.append(coded)
        effects = RandomEffects(
            tuple(schema[n].name for n in ids), bool(first), tuple(terms), (*first, *blocks)
        )
        if len(set(effects.names)) < len(effects.blocks):
            raise InputError(
                f"An effect of {effects.label!r} is in two random terms; write one like (0 + x | group)."
            )
        if not 0 < len(effects.blocks) <= MAX_EFFECTS:
            raise InputError(
                f"{effects.label!r} has {len(effects.blocks)} random effects; give it 1 to {MAX_EFFECTS}."
            )
        bound.append(effects)
    return tuple(bound)
