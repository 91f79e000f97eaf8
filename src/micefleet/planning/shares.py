"""Whether the lesser of two ordered amounts is well drawn as a share of the greater.

A season's runs never exceed a career's, but they follow from that season's hits, and their share does not.
"""

from collections.abc import Sequence

import numpy as np

from micefleet.numerics.least_squares import shrinking_least_squares
from micefleet.planning.relations.specimen import Specimen

_MOST_ROWS, _MOST_PREDICTORS, _ROWS_PER_PREDICTOR = 2_000, 6, 20
# Of the errors by way of the share, against those of the amount's own model.
_MUCH_WORSE = 1.2


def share_misleads(specimen: Specimen, lesser: str, greater: str, others: Sequence[str]) -> bool:
    """Each way is tried on the greater and on the `others` that go most with the lesser."""
    values = specimen.values
    rows = np.flatnonzero((values[lesser] >= 0) & (values[greater] > 0))
    rows = rows[:: len(rows) // _MOST_ROWS + 1]
    if not (others and (room := min(len(rows) // _ROWS_PER_PREDICTOR, _MOST_PREDICTORS))):
        return False
    low, high = values[lesser][rows], values[greater][rows]
    x = _standardised(np.array([values[name][rows] for name in others]))
    chosen = np.argsort(-np.abs(x @ low), kind="stable")[:room]
    x = np.array([high, *(values[others[place]][rows] for place in chosen)])
    design = np.vstack([np.ones(len(rows)), _standardised(x), _standardised(np.arcsinh(x))])

    def fitted(target: np.ndarray) -> np.ndarray:
        both = np.vstack([design, target])
        return shrinking_least_squares(both @ both.T).coefficients @ design

    direct, by_share = fitted(low).clip(0, high), fitted(low / high).clip(0, 1) * high
    return bool(np.abs(by_share - low).sum() > _MUCH_WORSE * np.abs(direct - low).sum())


def _standardised(x: np.ndarray) -> np.ndarray:
    """Each row, with zeros in its gaps."""
    seen = ~np.isnan(x)
    x = np.where(seen, x - np.nansum(x, axis=1, keepdims=True) / seen.sum(axis=1, keepdims=True).clip(1), 0)
    return x / np.maximum(x.std(axis=1, keepdims=True), 1e-300)
