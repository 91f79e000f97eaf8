"""Predictive mean matching."""

import math

import numpy as np

from micefleet.methods.base import Cases, Draw, Recipients, Record, Target
from micefleet.methods.norm import LinearMethod, predicted
from micefleet.methods.sample import any_value
from micefleet.numerics.matching import bootstrap, nearest, rank_donors, snap

DONORS = 5
#: In residual standard deviations.
CLOSE = 0.1
# With more donors than this, half of them are as close together as anyone could need.
_PLENTY = 64_000


class PredictiveMeanMatching(LinearMethod):
    """Give each cell the value of an observed row with a like prediction.

    1. Score donors and recipients with the same drawn coefficients. R mice uses the fitted ones for donors.
    2. Bootstrap the donors or, in a large table, take a random half.
    3. Take one of the 5 nearest, choosing afresh for each cell among tied scores. Take more where the
       target and a predictor are seldom observed together.
    4. If that donor is not close, take one of the sqrt(donors) nearest instead, add the gap in scores to
       its value, and move to the nearest observed value.
    """

    name = "pmm"
    kinds = ("continuous", "count", "datetime", "binary", "ordinal")
    uses_donors = True

    def donate(self, cases: Cases, draw: Draw, key: int) -> tuple[np.ndarray, ...]:
        kept, copies = bootstrap(len(cases.matrix), key, halving=draw.rows > _PLENTY)
        donors = cases.subset(kept)
        return predicted(donors.matrix, draw), copies, donors.y

    def pool(self, donations: tuple[np.ndarray, ...], target: Target, draw: Draw, key: int) -> Record:
        return donor_pool(*donations)

    def fill(self, recipients: Recipients, draw: Draw, pool: Record) -> np.ndarray:
        return match(recipients, predicted(recipients.matrix, draw), draw.drawn[-1], pool)


def donor_pool(scores: np.ndarray, copies: np.ndarray, values: np.ndarray) -> Record:
    ranked, donors = rank_donors(scores, copies)
    return {"ranked": ranked, "donors": donors, "values": values}


def match(recipients: Recipients, scores: np.ndarray, sigma: float, pool: Record) -> np.ndarray:
    """Steps 3 and 4. `scores` (float32) and `sigma` are in units of the standardised target."""
    ranked, donors, target = pool["ranked"], pool["donors"], recipients.target
    if not len(ranked):
        return any_value(recipients, pool["values"])
    many = math.isqrt(len(ranked))
    # Donors whose predictors were themselves imputed mostly hand back what they were given.
    few = max(DONORS, min(math.ceil(DONORS / 2 / max(target.overlap, 1e-6)), many))
    places = nearest(ranked, scores, max(few, recipients.reach), recipients.noise.uniform())
    values = pool["values"].take(donors.take(places)).astype(np.float64, copy=False)
    far = np.flatnonzero(np.abs(ranked.take(places) - scores) > CLOSE * sigma)
    if len(far):
        scores = scores[far]
        count = max(many, recipients.reach)
        places = nearest(ranked, scores, count, recipients.noise.branch("far", far).uniform())
        shifted = pool["values"][donors[places]] + (scores - ranked[places]).astype(np.float64) * target.scale
        values[far] = snap(shifted, target.margin.support)
        if beyond := np.count_nonzero((scores < ranked[0] - sigma) | (scores > ranked[-1] + sigma)):
            recipients.tally["beyond_donors"] += int(beyond)
    return values
