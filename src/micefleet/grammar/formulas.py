"""A whole formula: its outcome, and the terms that stand apart, such as strata and random effects."""

import re
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from micefleet.grammar.expressions import FUNCTIONS, Factor, Node, Translation, refusal, tokenise
from micefleet.grammar.terms import Predictor, parse_predictor

_MAX_RANDOM_TERMS = 8


class RandomTerm(NamedTuple):
    """Such as (1 + x | school)."""

    predictor: Predictor
    #: The columns that together name a group.
    ids: tuple[str, ...]
    correlated: bool


@dataclass(frozen=True)
class Formula:
    text: str
    #: The left side as it is named in results: a column's name, or such as "log(income)".
    outcome: str
    #: Of `Surv(...)`, the event.
    response: Factor
    #: Without the terms below.
    predictor: Predictor
    #: Of `Surv(...)`: any time of entry, and the time of exit.
    times: tuple[Node, ...] = ()
    strata: tuple[Node, ...] = ()
    offsets: tuple[Node, ...] = ()
    random: tuple[RandomTerm, ...] = ()

    @property
    def outcome_columns(self) -> tuple[str, ...]:
        return Node("list", (self.response.node, *self.times)).columns

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for term in self.random for name in term.ids))

    @property
    def reserved(self) -> tuple[str, ...]:
        """The columns that "." does not stand for."""
        return *self.outcome_columns, *Node("list", self.strata + self.offsets).columns, *self.ids

    @property
    def columns(self) -> tuple[str, ...]:
        predictors = (self.predictor, *(term.predictor for term in self.random))
        factors = (factor for each in predictors for product in each.expand() for factor in product)
        return tuple(dict.fromkeys([*self.reserved, *(name for f in factors for name in f.node.columns)]))


def parse_formula(text: str) -> Formula:
    tildes = [token.start for token in tokenise(text) if token.text == "~"]
    if not tildes or not text[: tildes[0]].strip() or not text[tildes[0] + 1 :].strip():
        raise refusal(text, "a formula needs an outcome and predictors; write it like 'y ~ x + z'")
    left, right = text[: tildes[0]], text[tildes[0] + 1 :]
    times: list[Node] = []
    if [token.text for token in tokenise(left)[:2]] == ["Surv", "("]:
        label, operands = _special(left, "Surv")
        *times, event = operands
        if not times or not all(each.columns for each in operands):
            raise refusal(text, "Surv takes columns; write Surv(time, event) or Surv(entry, exit, event)")
        response = Factor(event.value if event.operation == "column" else f"the event of {label}", event)
    else:
        outcomes = [product for product in Predictor(left).expand() if product]
        if len(outcomes) != 1 or len(outcomes[0]) != 1 or not outcomes[0][0].node.columns:
            raise refusal(text, "a formula has one outcome; put arithmetic inside I(...)")
        response = outcomes[0][0]
        label = response.label
    plain, random, apart = "", list[RandomTerm](), {"strata": list[Node](), "offset": list[Node]()}
    for part in _outside_brackets(right.strip(), "+", "-"):
        inner = part.removeprefix("+").strip()
        if (called := re.match(r"(strata|offset)\s*\(", inner)) and inner.endswith(")"):
            apart[called[1]] += _special(inner, called[1])[1]
        elif inner[:1] + inner[-1:] == "()" and len(sides := _outside_brackets(inner[1:-1], "|")) > 1:
            random += _random_terms(inner, sides)
        else:
            plain += part if plain or not (random or any(apart.values())) else part.removeprefix("+")
        if len(random) > _MAX_RANDOM_TERMS:
            raise refusal(text, f"it has over {_MAX_RANDOM_TERMS} random terms; use fewer")
    strata, offsets = map(tuple, apart.values())
    predictor = parse_predictor(plain.strip() or "1")
    return Formula(text, label, response, predictor, tuple(times), strata, offsets, tuple(random))


def check_formula(formula: Formula, family: str) -> None:
    """Whether its special terms suit the family."""
    if bool(formula.times) != (family == "cox"):
        raise refusal(
            formula.text, "an outcome such as Surv(time, event) and the family 'cox' go together; give both"
        )
    if formula.strata and not formula.times:
        raise refusal(formula.text, "strata(...) belongs to a Cox model; use the column as a plain term")
    if formula.random and family != "gaussian":
        raise refusal(
            formula.text, "random terms need the gaussian family; remove them, and name the column in groups"
        )


def _outside_brackets(text: str, *symbols: str) -> list[str]:
    """Parts, each but the first of which begins with one of the symbols."""
    depth, starts = 0, [0]
    for token in tokenise(text):
        depth += {"(": 1, ")": -1}.get(token.text, 0)
        starts += [token.start] * (not depth and token.text in symbols)
    return [text[start:stop] for start, stop in pairwise([*starts, len(text)])]


def _special(text: str, name: str) -> tuple[str, list[Node]]:
    """A call's label, and the arguments that it was given."""
    label, node = Translation(text, tokenise(text), [*FUNCTIONS, name]).factor()
    given = [each for each in node.operands if each != Node("literal")]
    if node.operation != name or not all(each.columns or name == "Surv" for each in given):
        raise refusal(text, f"{name}(...) must stand by itself, and use a column")
    return label, given


def _random_terms(text: str, sides: list[str]) -> list[RandomTerm]:
    products = [product for product in Predictor(sides[-1][1:]).expand() if product]
    named = all(factor.node.operation == "column" for product in products for factor in product)
    if not (products and named) or sides[1:-1] not in ([], ["|"]):
        raise refusal(text, "write a random term like (1 + x | school), or (1 | school / pupil)")
    predictor = parse_predictor(sides[0])
    return [RandomTerm(predictor, tuple(f.label for f in product), len(sides) == 2) for product in products]
