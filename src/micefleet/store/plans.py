"""The resolved plan as a record, so that no store is read through a plan that newer code made."""

from dataclasses import fields, is_dataclass
from typing import Any

from micefleet.design import curves, factors, splines, survival, terms
from micefleet.design import fields as design
from micefleet.design.expressions import Expression
from micefleet.grammar import Node
from micefleet.methods import Record, Target
from micefleet.methods.response import Response
from micefleet.notes import Note
from micefleet.numerics.variances import Variances
from micefleet.sampler import latents, plan
from micefleet.sampler.dealing import Dealing
from micefleet.sampler.groups import Grouping
from micefleet.schema import Column, Margin, Schema

#: These names and their classes' fields are part of the format. Nothing else can be built from a store.
_PARTS: dict[str, Any] = {
    "plan": plan.Plan,
    "grouping": Grouping,
    "dealing": Dealing,
    "effect": latents.Effect,
    "number": latents.Number,
    "latent": latents.Latent,
    "variances": Variances,
    "group field": design.GroupField,
    "group summary": design.GroupSummary,
    "rule": plan.Rule,
    "step": plan.Step,
    "move": plan.Move,
    "relation": plan.Relation,
    "system": plan.System,
    "slow pair": plan.SlowPair,
    "target": Target,
    "schema": Schema,
    "column": Column,
    "margin": Margin,
    "note": Note,
    "design": design.Design,
    "field": design.Field,
    "fenced field": design.Fenced,
    "indicator field": design.Indicators,
    "term field": design.TermField,
    "by level": design.ByLevel,
    "survival": survival.Survival,
    "risk places": survival.RiskPlaces,
    "cumulative hazard": survival.CumulativeHazard,
    "level means": design.LevelMeans,
    "curve field": curves.CurveField,
    "cell means": curves.CellMeans,
    "cells": curves.Cells,
    "smooth": curves.Smooth,
    "points": curves.Points,
    "waves": curves.Waves,
    "log scale": curves.LogScale,
    "response": Response,
    "term": terms.Term,
    "numbers": factors.Numbers,
    "levels": factors.Levels,
    "contrasts": factors.Contrasts,
    "spline": splines.Spline,
    "powers": splines.Powers,
    "polynomials": splines.OrthogonalPolynomials,
    "expression": Expression,
    "node": Node,
}
_NAMES = {kind: name for name, kind in _PARTS.items()}
_PART, _TUPLE = "\0part", "\0tuple"


def to_record(root: Any) -> Record:
    """A list of parts, each after those that it refers to. One that is shared is listed once."""
    parts: list[tuple[str, Record]] = []
    numbers: dict[int, int] = {}

    def plain(value: Any) -> Any:
        if name := _NAMES.get(type(value)):
            if id(value) not in numbers:
                keys = [each.name for each in fields(value)] if is_dataclass(value) else value._fields
                parts.append((name, {key: plain(getattr(value, key)) for key in keys}))
                numbers[id(value)] = len(parts) - 1
            return {_PART: numbers[id(value)]}
        if isinstance(value, dict):
            return {key: plain(each) for key, each in value.items()}
        if isinstance(value, tuple):
            return {_TUPLE: list(map(plain, value))}
        return list(map(plain, value)) if isinstance(value, list) else value

    return {"root": plain(root), "parts": parts}


def from_record(record: Record) -> Any:
    parts: list[Any] = []

    def built(value: Any) -> Any:
        if not isinstance(value, dict):
            return list(map(built, value)) if isinstance(value, list) else value
        if _PART in value:
            return parts[value[_PART]]
        if _TUPLE in value:
            return tuple(map(built, value[_TUPLE]))
        return {key: built(each) for key, each in value.items()}

    for name, given in record["parts"]:
        parts.append(_PARTS[name](**built(given)))
    return built(record["root"])
