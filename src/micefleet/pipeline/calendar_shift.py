"""How far the calendar has moved between a fit's rows and new ones.

Models of one night know only that night's times. So every time in the new rows is moved back by the same
whole days for the models to see, and their draws are moved forward again. Delays, ages and hours stay.
"""

import json
import re
from collections.abc import Mapping

import numpy as np

from micefleet.pipeline.models import Models
from micefleet.schema import Margin, Schema

_DAY = 86_400.0
# Rows from a longer time than this have trends and seasons of their own, which a shift would misplace.
_SHORT_SPREAD = 16 * _DAY


def moments(schema: Schema) -> list[str]:
    return [column.name for column in schema.modelled if np.dtype(column.dtype).kind == "M"]


def calendar_shift(models: Models, margins: Mapping[str, Margin]) -> float:
    """In seconds. The column whose training times lay closest together is the clock."""
    names = moments(models.spec.schema)
    clocks = [name for name in names if margins[name].observed and models.margins[name].observed]
    if not clocks or _names_dates(models):
        return 0.0
    clock = min(clocks, key=lambda name: _spread(models.margins[name]))
    trained, new, spread = models.margins[clock], margins[clock], _spread(models.margins[clock])
    moved = new.quantile(0.5) - trained.quantile(0.5)
    outside = not trained.quantiles[0] <= new.quantile(0.5) <= trained.quantiles[-1]
    clear = outside or abs(moved) > 4 * spread / np.sqrt(min(new.observed, trained.observed))
    alike = _spread(new) >= spread / 2 - _DAY
    if not (clear and alike and (spread <= _SHORT_SPREAD or any(margins[name].missing for name in names))):
        return 0.0
    by_weekday = any("week" in field.label for field in models.plan.design.fields)
    period = 7 * _DAY if by_weekday and spread > 2 * _DAY else _DAY
    return period * round(moved / period)


def _spread(margin: Margin) -> float:
    return float(margin.quantile(0.75) - margin.quantile(0.25))


def _names_dates(models: Models) -> bool:
    """A bound or a condition with a date in it must see the real times."""
    rules = models.spec.settings.model_dump(mode="json", include={"columns"}, exclude_defaults=True)
    for given in rules.get("columns", {}).values():
        given.pop("missing_codes", None)
        given.pop("levels", None)
    return bool(re.search(r"\d{4}-\d\d-\d\d", json.dumps(rules)))
