"""How a number that is no straight line with even noise is seen by the model that imputes it."""

from dataclasses import dataclass

import numpy as np

from micefleet.design.curves import LogScale


@dataclass(frozen=True)
class Response:
    #: The mean is modelled as (value or its logarithm - centre) / spread.
    scale: LogScale | None
    centre: float
    spread: float
    #: Values that many rows share. They have a model of their own, and all else is of the other rows.
    spikes: tuple[float, ...] = ()
    #: Whether the size of the residual has a score.
    uneven: bool = False
    #: If the rows' spread over these bins has scores: where each bin gives way to the next.
    cuts: tuple[float, ...] = ()
    #: Whether each bin holds one value, which is then a level and has no distance from the others.
    numbered: bool = False
    #: A draw between these is moved to the nearest observed value. One outside is only kept within `limits`.
    snapped: tuple[float, float] = (-np.inf, np.inf)
    limits: tuple[float, float] = (-np.inf, np.inf)
    #: The observed values are multiples of this; 0 if of nothing.
    grain: float = 0.0

    def modelled(self, values: np.ndarray) -> np.ndarray:
        return ((self.scale(values) if self.scale else values) - self.centre) / self.spread

    def values(self, modelled: np.ndarray) -> np.ndarray:
        values = modelled * self.spread + self.centre
        return self.scale.inverse(values) if self.scale else values

    def bins(self, values: np.ndarray) -> np.ndarray:
        return (values > np.array(self.cuts)[:, None]).sum(axis=0, dtype=np.uint8)

    def rounded(self, values: np.ndarray) -> np.ndarray:
        if grain := self.grain:
            steps = np.rint(values / grain)
            values = steps * grain if grain >= 1 else steps / round(1 / grain)
        return values.clip(*self.limits)
