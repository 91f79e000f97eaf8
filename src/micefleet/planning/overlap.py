"""Columns that are closely linked but seldom observed together.

Only the rows that have both tell a chain about the link; the others hand back what it last imputed. So a
sweep keeps a known share of the distance from the start, however quiet its traces look.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from statistics import NormalDist
from typing import Any

import numpy as np

from micefleet.design.expressions import Expression
from micefleet.design.fields import Field, Values, number_field
from micefleet.planning.encoder import Encoder

# Where a sweep keeps less than this, ten leave little, and the traces show any rest.
_SLOW = 0.7
_FEWEST_ROWS = 5
# The chance of finding a link among unrelated columns.
_FALSE_LINK = 0.01
# A link must rest on more than a coincidence of two rare or outlying values.
_FEWEST_CARRYING = 2.5
# Chains learn at uneven speeds, and the slowest must be done too.
_ALLOWANCE = 1.5
# Exact twins are held to the precision of a correlation of 0.995.
_LEAST_UNEXPLAINED = 0.01


@dataclass(frozen=True)
class Overlaps:
    """Sum `sums` over the stripes, and give the total to `slow_pairs`."""

    #: The columns that could be in a slow pair, each as one number.
    fields: dict[str, Field]
    gates: dict[str, Expression]

    @classmethod
    def of(cls, encoder: Encoder, targets: Sequence[str], fits_on_all: bool) -> Overlaps:
        margins, rules = encoder.margins, encoder.rules
        names = [name for name in targets if margins[name].missing and encoder.column(name)]
        missing = np.array([margins[name].missing for name in names])
        # Behind a gate or `fit_where`, a model may have any part of the observed rows.
        fitted = np.array([margins[name].observed * (fits_on_all and not rules[name].gate) for name in names])
        hides = missing[:, None] >= _SLOW * fitted
        np.fill_diagonal(hides, False)
        names = list(compress(names, (hides & hides.T).any(axis=1)))
        return cls(
            {name: number_field(name, margins[name]) for name in names},
            {name: gate for name in names if (gate := rules[name].gate)},
        )

    def sums(self, values: Values, rows: np.ndarray, clip: float) -> np.ndarray | None:
        """For each pair, sums over the rows that have both; last, those with a gap in the second only."""
        if not self.fields:
            return None
        columns = {name: values[name][rows] for name in self.fields}
        gaps = {name: np.isnan(column) for name, column in columns.items()}
        for name, gate in self.gates.items():
            closed = np.broadcast_to(gate.evaluate(values), len(values[name]))[rows] == 0
            columns[name][closed], gaps[name][closed] = np.nan, False
        seen = np.array([~np.isnan(column) for column in columns.values()], np.float32)
        x = np.concatenate([field.encode(columns) for field in self.fields.values()]).clip(-clip, clip)
        squares, empty = x * x, np.array(list(gaps.values()), np.float32)
        pairs = (seen, seen), (x, seen), (squares, seen), (x, x), (squares, squares), (seen, empty)
        return np.array([first @ second.T for first, second in pairs])

    def slow_pairs(self, sums: np.ndarray | None) -> dict[str, dict[str, Any]]:
        """By column, the partner that is slowest to learn, its sweeps, and the share seen with it."""
        if sums is None:
            return {}
        counts, totals, squares, products, squared_products, alone = sums
        names = list(self.fields)
        doubt = -NormalDist().inv_cdf(_FALSE_LINK / len(names) / (len(names) - 1))
        with np.errstate(all="ignore"):
            shares = counts / (counts + alone)
            kept = (1 - shares) * (1 - shares.T)
            spreads = squares - totals**2 / counts
            varies = spreads > 1e-4 * squares
            explained = (products - totals * totals.T / counts) ** 2 / (spreads * spreads.T)
            linked = explained > np.tanh(doubt / np.sqrt(counts - 3)) ** 2
            linked &= varies & varies.T & (products**2 > _FEWEST_CARRYING * squared_products)
            # The start knows next to nothing of the link. That error must fade to a standard error.
            precision = np.maximum(1 - explained, _LEAST_UNEXPLAINED) / np.sqrt(counts)
            sweeps = _ALLOWANCE * np.log(precision / explained) / np.log(kept)
        sweeps = np.where(
            (kept >= _SLOW) & (counts >= _FEWEST_ROWS) & linked & np.isfinite(sweeps), sweeps, 0
        )
        return {
            name: {
                "partner": names[other],
                "sweeps": int(np.ceil(needed)),
                "share": float(shares[own, other]),
            }
            for own, (name, other) in enumerate(zip(names, sweeps.argmax(axis=1), strict=True))
            if (needed := sweeps[own, other]) > 1
        }
