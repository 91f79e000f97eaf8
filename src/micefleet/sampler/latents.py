"""How a column is seen by the mixed model that draws its group effects."""

from dataclasses import dataclass

import numpy as np

from micefleet.methods import Target
from micefleet.methods.response import Response
from micefleet.numerics.variances import Variances

# In standard deviations. A value beyond this would decide the variances by itself.
_FARTHEST = 50.0


@dataclass(frozen=True)
class Number:
    """On the scale of its own model. Rows at a spike tell nothing of it."""

    response: Response
    cuts = ()

    def is_plain(self, target: Target) -> bool:
        """Whether the target's own slot holds just these values."""
        ends = self.response.modelled(target.margin.quantiles[[0, -1]])
        return self.response == Response(None, target.centre, target.scale) and np.abs(ends).max() < _FARTHEST

    def limits(self, y: np.ndarray, stretch: float) -> tuple[np.ndarray, np.ndarray]:
        values = self.response.modelled(y).clip(-_FARTHEST, _FARTHEST)
        if self.response.spikes:
            values[np.isin(y, self.response.spikes)] = np.nan
        return values, values


@dataclass(frozen=True)
class Latent:
    """A normal number that is only known to lie between two cuts, as in a probit model."""

    cuts: tuple[float, ...]
    #: Where each of the column's ordered values gives way to the next. With no `ordered`, one value to flag.
    points: tuple[float, ...]
    ordered: bool

    def limits(self, y: np.ndarray, stretch: float) -> tuple[np.ndarray, np.ndarray]:
        codes = np.searchsorted(self.points, y) if self.ordered else (y == self.points[0]).astype(np.intp)
        edges = np.array([-np.inf, *self.cuts, np.inf]) * stretch
        # A gap stays one.
        return edges.take(codes) + y * 0, edges[1:].take(codes)


@dataclass(frozen=True)
class Effect:
    #: Where the drawn effects go. All columns share these slots, since one is updated at a time.
    slot: int
    outcome: Number | Latent
    variances: Variances
    #: Of the outcome, roughly.
    residual_variance: float
    #: The slot whose slope differs among groups.
    slope: int = 0
    #: The usual time from one row to the next, and how many of those a long group spans.
    wait: float = 1.0
    span: float = 1.0
    #: The sorted keys of a crossed factor's groups.
    crossed: np.ndarray | None = None
    #: The slot that holds the outcome as it stands, if group totals suffice to fit it.
    own: int = 0
    #: Where the slope of each row's group goes, so that other values of its predictor can be judged.
    own_slope: int = 0
