"""Columns that are constant within a group: copied where known, and drawn once for the group where not."""

import numpy as np

from micefleet.numerics.noise import Noise
from micefleet.sampler.block import Current, known_values, save
from micefleet.sampler.draws import Drawing

_MOST_REDRAWS = 12


def copy_known(current: Current) -> None:
    """In every row of a block."""
    block, grouping = current.block, current.block.plan.grouping
    for name, level in grouping.constant.items() if grouping else ():
        if name in block.imputed:
            current[name] = known_values(block, name, level)
            save([name], current)


def draw_for_groups(drawing: Drawing, rows: np.ndarray, noise: Noise, level: int) -> np.ndarray:
    """One row draws for its group. If the value breaks another row's rules, that row draws again."""
    groups, values, drawers = drawing.block.groups, np.empty(len(rows)), rows
    for number in range(_MOST_REDRAWS):
        leaders = groups.leaders(drawers, level).take(rows)
        led = np.flatnonzero(np.isin(leaders, drawers))
        own = led[leaders[led] == rows[led]]
        values[led] = drawing.values(rows[own], noise.branch(number, own))[
            rows[own].searchsorted(leaders[led])
        ]
        if not drawing.restricted or not len(
            drawers := rows[led[drawing.faults(rows[led], values[led]) > 0]]
        ):
            break
    return values
