"""The groups and the time of a table, as declared."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from micefleet.design.expressions import Values
from micefleet.planning.rows import ObservedRows, Sample
from micefleet.sampler.groups import Grouping, key_of
from micefleet.schema import Margin, Schema
from micefleet.settings import Settings


def find_grouping(
    schema: Schema,
    margins: Mapping[str, Margin],
    settings: Settings,
    rows: ObservedRows,
    sample: Callable[[], Sample],
) -> Grouping | None:
    if not (ids := settings.groups or ()) and not settings.time:
        return None
    keys = rows.total(partial(_distinct, ids), ids)
    return Grouping(ids, tuple(len(np.unique(np.concatenate(each))) for each in keys), settings.time)


def _distinct(ids: tuple[str, ...], values: Values, start: int) -> tuple[list[np.ndarray], ...]:
    return tuple([np.unique(values[key_of(name)])] for name in ids)
