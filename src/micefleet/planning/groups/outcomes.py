"""The numbers, seen or latent, whose group effects a column's model takes."""

from dataclasses import replace
from statistics import NormalDist

import numpy as np

from micefleet.design.curves import LogScale
from micefleet.methods import Target, method_named
from micefleet.methods.norm import response_of
from micefleet.methods.response import Response
from micefleet.planning.shapes.candidates import MOST_VALUES, Candidates
from micefleet.planning.shapes.labels import CLOSE_FIT
from micefleet.sampler.latents import Latent, Number

# A number with so few values is an ordered category: for a linear model, and for any other.
_FEW_VALUES, _FEW_COUNTS = 10, 64
# The commonest levels of a nominal column that have an effect of their own, unless they are rarer than this.
_MOST_EFFECTS, _LEAST_SHARE = 6, 0.04


def outcomes(target: Target, observed: np.ndarray) -> list[Number | Latent]:
    """`observed` has the sample's values."""
    values, counts = np.unique(observed, return_counts=True)
    if len(values) < 2:
        return []
    shares = dict(zip(values.tolist(), counts / counts.sum(), strict=True))
    if target.column.kind == "nominal" and len(values) > 2:
        commonest = np.sort(values[np.argsort(-counts, kind="stable")[:_MOST_EFFECTS]])
        return [_flag(value, shares) for value in commonest if shares[value] >= _LEAST_SHARE]
    method, response = method_named(target.method), response_of(target)
    if len(values) <= (_FEW_VALUES if method.linear else _FEW_COUNTS):
        cuts = tuple(map(NormalDist().inv_cdf, counts.cumsum()[:-1] / counts.sum()))
        return [Latent(cuts, tuple((values[:-1] + np.diff(values) / 2).tolist()), ordered=True)]
    if not method.linear:
        # A model of counts has a log link.
        scale = LogScale(-0.5, 0.0) if method.extrapolates else None
        modelled = scale(observed) if scale else observed
        response = Response(scale, float(modelled.mean()), float(modelled.std()))
    elif not (response.scale or response.spikes):
        response = Response(None, target.centre, target.scale)
    return [Number(response), *(_flag(spike, shares) for spike in response.spikes if spike in shares)]


def _flag(value: float, shares: dict[float, float]) -> Latent:
    return Latent((NormalDist().inv_cdf(1 - shares[value]),), (float(value),), ordered=False)


def free_to_drift(target: Target, observed: np.ndarray) -> Target:
    """Those who drop out of a series go on to values that nobody who stayed has shown."""
    own, response = Candidates(target.column, target.margin, observed), response_of(target)
    if (
        target.named
        or response.scale
        or len(own.values) <= MOST_VALUES
        or not method_named(target.method).takes_response
    ):
        return target
    free = own.response({CLOSE_FIT}, observed_only=False)
    return replace(
        target, response=replace(response, snapped=free.snapped, limits=free.limits, grain=free.grain)
    )
