"""Predictive mean matching."""

import math
from dataclasses import replace

import numpy as np

from micefleet.methods.base import Cases, Draw, Recipients, Record, Target, Training, note_determinants
from micefleet.methods.norm import LinearMethod, predicted, response_of
from micefleet.methods.sample import any_value, fall_back
from micefleet.methods.scores import (
    LEAST_SIGMA,
    fit_response,
    neighbour,
    neighbour_donations,
    neighbour_pool,
    outside,
)
from micefleet.methods.spikes import at_spikes, fit_spikes, spike_residuals
from micefleet.numerics.matching import cells_of, deal_donors, nearest, nearest_in_cells, rank_donors, snap

DONORS = 5
#: In residual standard deviations.
CLOSE = 0.1
_VERY_FAR = 0.5
# With more donors than this, half of them are as close together as anyone could need.
_PLENTY = 64_000
# Among so many donors, those within a cell of this many residual standard deviations count as ties.
_CROWD, _CELL = 16_000, 0.005


class PredictiveMeanMatching(LinearMethod):
    """Give each cell the value of an observed row with a like prediction.

    1. Score donors and recipients with the same drawn coefficients. R mice uses the fitted ones for donors.
    2. Bootstrap the donors or, in a large table, take a random half.
    3. Take one of the 5 nearest, choosing afresh for each cell among tied scores. Take more where the
       target and a predictor are seldom observed together.
    4. If that donor is not close, take one of the sqrt(donors) nearest instead, add the gap in scores to
       its value, and move to the nearest observed value.

    With a `Target.response` the mean may be that of a logarithm, and further scores join it in the distance.
    """

    name = "pmm"
    kinds = ("continuous", "count", "datetime", "binary", "ordinal")
    uses_donors = True
    takes_response = True

    def fit(self, training: Training) -> Draw:
        target, scores = training.target, np.empty((0, len(training.slots)))
        if target.response is None:
            draw = super().fit(training)
        elif fitted := fit_response(training, target.response):
            fit, scores, rows = fitted
            draw = self.drawn_from(fit, training, rows)
            if spikes := target.response.spikes:
                draw.details["spikes"] = part = fit_spikes(training, spikes)
                draw.rows = part["draw"]["rows"] if part else rows
            elif training.starting and not fit.penalty:
                note_determinants(draw, fit.coefficients[None], fit.sigma**2)
        else:
            return fall_back(training, "too few rows to fit lie outside its spikes")
        if draw.method == self.name and (len(scores) or target.strata):
            mean = draw.drawn[None, :-1] / max(draw.drawn[-1], LEAST_SIGMA)
            draw.details |= {"scores": np.concatenate([mean, scores]), "strata": target.strata}
        return draw

    def donate(self, cases: Cases, draw: Draw, key: int) -> tuple[np.ndarray, ...]:
        if part := draw.details.get("spikes"):
            cases = outside(part["spikes"], cases)
        if "scores" in draw.details:
            return neighbour_donations(cases, draw, key)
        donors, copies = cases.resampled(key, halving=draw.rows > _PLENTY)
        return predicted(donors.matrix, draw), copies, donors.y

    def pool(self, donations: tuple[np.ndarray, ...], target: Target, draw: Draw, key: int) -> Record:
        if "scores" not in draw.details:
            return donor_pool(donations[0], donations[1], donations[2], draw.drawn[-1])
        return neighbour_pool(donations, target) | {"means": donations[0][:, 0].copy()}

    def fill(self, recipients: Recipients, draw: Draw, pool: Record) -> np.ndarray:
        if not (part := draw.details.get("spikes")):
            return _matched(recipients, draw, pool)
        values = at_spikes(recipients, part)
        rest = np.flatnonzero(np.isnan(values))
        others = replace(
            recipients, matrix=recipients.matrix[rest], noise=recipients.noise.branch("rest", rest)
        )
        values[rest] = _matched(others, draw, pool)
        return values

    def residuals(self, cases: Cases, draw: Draw) -> tuple[np.ndarray, np.ndarray] | None:
        return spike_residuals(cases, part) if (part := draw.details.get("spikes")) else None


def _matched(recipients: Recipients, draw: Draw, pool: Record) -> np.ndarray:
    if "scores" in draw.details:
        return _match_on_several(recipients, draw, pool)
    return match(recipients, predicted(recipients.matrix, draw), draw.drawn[-1], pool)


def donor_pool(scores: np.ndarray, copies: np.ndarray, values: np.ndarray, sigma: float) -> Record:
    """Where donors crowd, dealing them into narrow cells is as good as sorting them, and much faster."""
    if len(scores) >= _CROWD:
        low, high, width = scores.min(), scores.max(), np.float32(_CELL * sigma)
        if high - low < width * len(scores) / 4:
            values, starts = deal_donors(
                cells_of(scores, low, width), copies, values, int((high - low) / width) + 1
            )
            return {"values": values, "starts": starts, "scale": np.array([low, high, width])}
    ranked, donors = rank_donors(scores, copies)
    return {"values": values.take(donors), "ranked": ranked}


def _nearest(
    pool: Record, scores: np.ndarray, count: int, uniforms: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The value of one of the `count` nearest donors to each score, and how far the score lies above it."""
    if "ranked" in pool:
        places = nearest(pool["ranked"], scores, count, uniforms)
        return pool["values"].take(places), scores - pool["ranked"].take(places)
    low, _, width = pool["scale"]
    places, gaps = nearest_in_cells(pool["starts"], (scores - low) / width, count, uniforms)
    return pool["values"].take(places), gaps * width


def match(recipients: Recipients, scores: np.ndarray, sigma: float, pool: Record) -> np.ndarray:
    """Steps 3 and 4. `scores` (float32) and `sigma` are in units of the standardised target."""
    if not len(pool["values"]):
        return any_value(recipients, pool["values"])
    few, many = _donor_counts(recipients, len(pool["values"]))
    values, gaps = _nearest(pool, scores, few, recipients.noise.uniform())
    values = values.astype(np.float64, copy=False)
    if len(far := np.flatnonzero(np.abs(gaps) > CLOSE * sigma)):
        scores, uniforms = scores[far], recipients.noise.branch("far", far).uniform()
        values[far] = _shifted(*_nearest(pool, scores, many, uniforms), recipients.target)
        low, high = pool["ranked"][[0, -1]] if "ranked" in pool else pool["scale"][:2]
        _count_beyond(recipients, scores, low - sigma, high + sigma)
    return values


def _match_on_several(recipients: Recipients, draw: Draw, pool: Record) -> np.ndarray:
    """As `match`. More donors would blur the other scores, so only a very far recipient takes them."""
    if not len(means := pool["means"]):
        return any_value(recipients, pool["values"])
    scores, response = recipients.matrix.scores(draw.details["scores"]).T, response_of(recipients.target)
    (few, many), uniforms = _donor_counts(recipients, len(means)), recipients.noise.uniform()
    donors = neighbour(recipients, scores, pool, few, uniforms)
    if not response.numbered and len(far := np.flatnonzero(np.abs(means[donors] - scores[:, 0]) > _VERY_FAR)):
        uniforms = recipients.noise.branch("far", far).uniform()
        donors[far] = neighbour(
            replace(recipients, matrix=recipients.matrix[far]), scores[far], pool, many, uniforms
        )
    values, gaps = pool["values"][donors].astype(np.float64), scores[:, 0] - means[donors]
    if not response.numbered:
        moved = np.flatnonzero(np.abs(gaps) > CLOSE)
        values[moved] = _shifted(
            values[moved], gaps[moved] * max(draw.drawn[-1], LEAST_SIGMA), recipients.target
        )
        _count_beyond(recipients, scores[moved, 0], means.min() - 1, means.max() + 1)
    return values


def _donor_counts(recipients: Recipients, donors: int) -> tuple[int, int]:
    many = math.isqrt(donors)
    # Donors whose predictors were themselves imputed mostly hand back what they were given.
    few = max(DONORS, min(math.ceil(DONORS / 2 / max(recipients.target.overlap, 1e-6)), many))
    return max(few, recipients.reach), max(many, recipients.reach)


def _shifted(values: np.ndarray, gaps: np.ndarray, target: Target) -> np.ndarray:
    response = response_of(target)
    shifted = response.values(response.modelled(values) + gaps.astype(np.float64))
    snapped = (response.snapped[0] <= shifted) & (shifted <= response.snapped[1])
    return np.where(snapped, snap(shifted, target.margin.support), response.rounded(shifted))


def _count_beyond(recipients: Recipients, scores: np.ndarray, low: float, high: float) -> None:
    """Unless the draws are free to follow."""
    response = response_of(recipients.target)
    below, above = np.isinf(response.snapped)
    if beyond := np.count_nonzero((scores < low) & below | (scores > high) & above):
        recipients.tally["beyond_donors"] += int(beyond)
