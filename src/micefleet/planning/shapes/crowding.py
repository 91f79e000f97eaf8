"""With few rows for many predictors, the effects that are clear enough to go unshrunk."""

import numpy as np

from micefleet.numerics.least_squares import partial_out
from micefleet.planning.shapes.selection import Bar

_BAR = Bar(alarm=0.02, gain=0.0)
# A sparse column can fit one outlying row by chance.
_ROWS_PER_EFFECT = 4


def clear_effects(cross: np.ndarray, known: list[int]) -> list[int]:
    """Forward selection among the predictors of `cross`, whose first column is the intercept."""
    rows, chosen = cross[0, 0], list(known)
    left = partial_out(cross, chosen)
    while len(chosen) < rows / _ROWS_PER_EFFECT and left[-1, -1] > 1e-9 * cross[-1, -1]:
        squares = left.diagonal()[:-1]
        usable = squares > 1e-6 * cross.diagonal()[:-1]
        shares = np.where(usable, left[-1, :-1] ** 2 / np.where(usable, squares, 1) / left[-1, -1], 0)
        best = int(shares.argmax())
        # The likelihood ratio, with Bartlett's correction for few rows.
        if -(rows - len(chosen) - 1.5) * np.log1p(-min(shares[best], 1 - 1e-12)) < _BAR.chance(
            1, len(shares)
        ):
            break
        chosen.append(best)
        left = left - np.outer(left[best], left[best]) / left[best, best]
    return chosen[len(known) :]
