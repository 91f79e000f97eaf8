"""The columns that might be ids, judged by the settings, the margins and the sample of rows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from micefleet.design.expressions import Values
from micefleet.grammar import parse_formula, parse_predictor
from micefleet.planning.encoder import MOST_INDICATORS
from micefleet.schema import Column, Margin, Schema
from micefleet.settings import ColumnSettings, Settings

#: With fewer values, only a category that some column is never observed at can be a group.
FEWEST_GROUPS = 8
# The most gaps, as a share of the rows: of labels, of numbers like serial numbers, and of other numbers.
_LABEL_GAPS, _SERIAL_GAPS, _NUMBER_GAPS = 0.1, 0.3, 0.02
_ONE_BLOCK_CELLS = 10_000_000
_NEVER_IDS = ("free_text", "unobserved", "unsuited_type")


@dataclass(frozen=True)
class Candidate:
    name: str
    #: A column that is carried through; a category of many or of few labels; many whole numbers that are
    #: evenly spread; or other whole numbers, which are more often a measurement.
    form: Literal["carried", "labels", "category", "serial", "number"]


def fits_one_block(schema: Schema) -> bool:
    """A series or a few groups are one block, which one worker must hold whole."""
    return schema.rows * len(schema.modelled) <= _ONE_BLOCK_CELLS


def is_to_be_filled(given: ColumnSettings) -> bool:
    """Whether the user said how a column's gaps are to be filled."""
    shaped = given.method or given.derive or given.only_where or given.bounds or given.reimpute or given.delta
    return bool(shaped or given.censored or given.exclude or given.predictors is not None)


def _named_in_models(settings: Settings) -> set[str]:
    terms = [
        parse_predictor(" + ".join(each.predictors)) for each in settings.columns.values() if each.predictors
    ]
    names = {*(settings.survey.columns.values() if settings.survey else ()), *filter(None, [settings.by])}
    names.update(parse_formula(settings.analysis.formula).columns if settings.analysis else ())
    products = (product for each in terms for product in each.expand([]))
    return names.union(*(factor.node.columns for product in products for factor in product))


def candidates(
    schema: Schema, margins: Mapping[str, Margin], settings: Settings, values: Values
) -> Iterator[Candidate]:
    """What the user has given another use is left to that."""
    used = {settings.time, *_named_in_models(settings)}
    for column in schema.columns:
        name, given = column.name, settings.column(column.name)
        if name in used or is_to_be_filled(given):
            continue
        if not column.modelled:
            if not column.notes or column.notes[0].code not in _NEVER_IDS:
                yield Candidate(name, "carried")
        elif column.kind == "nominal":
            if column.missing <= _LABEL_GAPS * schema.rows:
                many = np.count_nonzero(margins[name].counts) > MOST_INDICATORS
                if many or fits_one_block(schema):
                    yield Candidate(name, "labels" if many else "category")
        elif not given.kind and _may_be_numbering(column, margins[name], schema.rows):
            points = np.unique(values[name][~np.isnan(values[name])])
            if len(points) > MOST_INDICATORS and _is_even(points):
                yield Candidate(name, "serial")
            elif column.missing <= _NUMBER_GAPS * schema.rows:
                yield Candidate(name, "number")


def few_valued(schema: Schema, margins: Mapping[str, Margin], settings: Settings) -> dict[str, int]:
    """The columns of a few labels or whole numbers that could name series, and how many each has."""
    used = {settings.time, *_named_in_models(settings)}
    return {
        column.name: count
        for column in schema.modelled
        if column.name not in used
        and not is_to_be_filled(given := settings.column(column.name))
        and (column.kind in ("nominal", "binary") or (column.kind == "count" and not given.kind))
        and column.missing <= _NUMBER_GAPS * schema.rows
        and 1 < (count := len(margins[column.name].support)) <= MOST_INDICATORS
    }


def _may_be_numbering(column: Column, margin: Margin, rows: int) -> bool:
    whole = column.kind in ("count", "continuous") and column.step == 1
    if not whole or len(margin.support) < FEWEST_GROUPS or column.missing > _SERIAL_GAPS * rows:
        return False
    return bool(column.origin) or not _is_calendar(margin.support)


def _is_calendar(values: np.ndarray) -> bool:
    """Years, or dates written as 202603 or 20260331."""
    for most in (31, 12):
        if values[0] > 1e5 * (10 if most == 31 else 1):
            values, parts = np.divmod(values, 100)
            if parts.min() < 1 or parts.max() > most:
                return False
    return bool(values[0] >= 1800 and values[-1] <= 2100)


def _is_even(points: np.ndarray) -> bool:
    """Of a measurement's distinct values, most are near the middle or at the low end."""
    inner = points[len(points) // 50 : len(points) - len(points) // 50]
    shares = (inner - inner[0]) / (inner[-1] - inner[0])
    return bool(np.abs(shares - np.linspace(0, 1, len(inner))).max() < 0.05 + 0.6 * len(inner) ** -0.5)
