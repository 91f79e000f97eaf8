"""How long rows take to settle when they miss both columns of a declared interaction.

Each column is then all but fixed by the outcome and the other, so the two creep, too quietly for the traces.
"""

import math
from itertools import permutations

import numpy as np

from micefleet.design.expressions import Values
from micefleet.design.fields import Field
from micefleet.sampler.plan import SlowPair

# Set from simulations. The start's error, in standard errors, is this times the share of such rows and
# the root of all rows. It fades by e in this many sweeps, over the noise as a share of the spread.
_START_ERROR, _FADING = 0.1, 2
_NEGLIGIBLE, _MOST_SWEEPS = 0.3, 160


def slow_interactions(fields: list[Field], outcome: str, sample: Values, rows: int) -> dict[str, SlowPair]:
    """`fields` are the terms of the analysis."""
    shares = {
        pair: float(np.mean(np.isnan(sample[pair[0]]) & np.isnan(sample[pair[1]])))
        for field in fields
        for pair in permutations(field.sources, 2)
    }
    errors = {pair: _START_ERROR * share * rows**0.5 for pair, share in shares.items()}
    if max(errors.values(), default=0) <= _NEGLIGIBLE:
        return {}
    complete = ~np.isnan(sum(sample[name] for field in fields for name in (*field.sources, outcome)))
    y = sample[outcome][complete]
    x = np.concatenate([np.ones((1, len(y))), *(field.encode(sample)[:, complete] for field in fields)])
    if len(y) < 2 * len(x) or not y.std():
        return {}
    noise = max(np.std(y - np.linalg.lstsq(x.T, y, rcond=None)[0] @ x) / y.std(), 1e-6)
    return {
        name: SlowPair(
            partner,
            min(math.ceil(_FADING / noise * math.log(error / _NEGLIGIBLE)), _MOST_SWEEPS),
            shares[name, partner],
            True,
        )
        for (name, partner), error in sorted(errors.items(), key=lambda each: each[1])
        if error > _NEGLIGIBLE
    }
