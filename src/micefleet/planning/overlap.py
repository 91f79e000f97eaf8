"""Columns that are closely linked but seldom observed together.

Only the rows that have both tell a chain about the link; the others hand back what it last imputed. So a
sweep keeps a known share of the distance from the start, however quiet its traces look.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from micefleet.design.fields import Field, Values, number_field
from micefleet.planning.encoding import Encoder

# Where a sweep keeps less than this, ten leave little, and the traces show any rest.
_SLOW = 0.7
_FEWEST_ROWS = 5
# A link counts if it exceeds so many standard errors.
_DOUBT = 3
# Chains learn at uneven speeds, and the slowest must be done too.
_ALLOWANCE = 1.5
# Exact twins are held to the precision of a correlation of 0.995.
_LEAST_UNEXPLAINED = 0.01


def sparse_columns(encoder: Encoder, targets: Sequence[str]) -> dict[str, Field]:
    """Those whose counts of gaps allow a slow pair, each as one number. Closed gates are not gaps."""
    margins = {name: encoder.margins[name] for name in targets if not encoder.rules[name].gate}
    names = [name for name, margin in margins.items() if margin.missing and encoder.column(name)]
    missing = np.array([margins[name].missing for name in names])
    observed = np.array([margins[name].observed for name in names])
    hides = missing[:, None] >= _SLOW * observed
    np.fill_diagonal(hides, False)
    possible = (hides & hides.T).any(axis=1)
    return {name: number_field(name, margins[name]) for name, may in zip(names, possible, strict=True) if may}


def joint_sums(fields: Mapping[str, Field], values: Values, rows: np.ndarray, clip: float) -> np.ndarray:
    """For each pair, over the rows that have both: the count, the first's sum and squares, the products."""
    columns = {name: values[name][rows] for name in fields}
    seen = np.array([~np.isnan(column) for column in columns.values()], np.float32)
    x = np.concatenate([field.encode(columns) for field in fields.values()]).clip(-clip, clip)
    return np.array([seen @ seen.T, x @ seen.T, (x * x) @ seen.T, x @ x.T])


def slow_pairs(names: Sequence[str], sums: np.ndarray) -> dict[str, dict[str, Any]]:
    """By column, the partner that takes most sweeps to learn, those sweeps, and the share seen with it."""
    counts, totals, squares, products = sums
    with np.errstate(all="ignore"):
        alone = 1 - counts / counts.diagonal()[:, None]
        kept = alone * alone.T
        spreads = squares - totals**2 / counts
        varies = spreads > 1e-4 * squares
        correlations = np.abs(products - totals * totals.T / counts) / np.sqrt(spreads * spreads.T)
        linked, explained = correlations > np.tanh(_DOUBT / np.sqrt(counts - 3)), correlations**2
        # The start knows next to nothing of the link. That error must fade to the size of a standard error.
        precision = np.maximum(1 - explained, _LEAST_UNEXPLAINED) / np.sqrt(counts)
        sweeps = _ALLOWANCE * np.log(precision / explained) / np.log(kept)
    slow = (kept >= _SLOW) & (counts >= _FEWEST_ROWS) & varies & varies.T & linked & np.isfinite(sweeps)
    sweeps = np.where(slow, sweeps, 0)
    return {
        name: {"partner": names[other], "sweeps": int(np.ceil(needed)), "share": 1 - float(alone[own, other])}
        for own, (name, other) in enumerate(zip(names, sweeps.argmax(axis=1), strict=True))
        if (needed := sweeps[own, other]) > 1
    }
