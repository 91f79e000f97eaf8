"""Expressions and formulas as data."""

from micefleet.grammar.expressions import (
    TRANSFORMS,
    Factor,
    Node,
    is_formula,
    parse_expression,
    parse_rule,
    quote,
)
from micefleet.grammar.formulas import Formula, RandomTerm, check_formula, parse_formula
from micefleet.grammar.terms import Product, parse_predictor

__all__ = [
    "TRANSFORMS",
    "Factor",
    "Formula",
    "Node",
    "Product",
    "RandomTerm",
    "check_formula",
    "is_formula",
    "parse_expression",
    "parse_formula",
    "parse_predictor",
    "parse_rule",
    "quote",
]
