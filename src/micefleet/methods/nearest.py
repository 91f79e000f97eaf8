"""Donor matching for categories with too many levels for a multinomial model."""

from functools import partial

import numpy as np

from micefleet.methods.base import Cases, Draw, Method, Recipients, Record, Target, Training
from micefleet.methods.pmm import DONORS
from micefleet.methods.sample import any_value, fall_back
from micefleet.numerics.matching import bootstrap

_SCORES = 3


class Nearest(Method):
    """Take the level of a bootstrapped donor that is near on the linear scores that best tell levels apart.

    The scores are Fisher's discriminants, each weighted by how much better than chance it separates.
    """

    name = "nearest"
    kinds = ("binary", "ordinal", "nominal")
    uses_donors = True

    def fit(self, training: Training) -> Draw:
        gram, sums = training.total(partial(_level_sums, len(training.target.column.levels)))
        sums = sums[sums[:, 0] > 0]
        rows, levels = round(gram[0, 0]), len(sums)
        if len(gram) == 1 or not 1 < levels < rows:
            return fall_back(training, "no predictor can tell the levels apart")
        grand = np.outer(gram[0, 1:], gram[0, 1:]) / rows
        between = (sums[:, 1:].T / sums[:, 0]) @ sums[:, 1:] - grand
        spectrum, axes = np.linalg.eigh(gram[1:, 1:] - grand)
        real = spectrum > 1e-9 * max(spectrum.max(), 1)
        whitening = axes[:, real] / np.sqrt(spectrum[real])
        shares, directions = np.linalg.eigh(whitening.T @ between @ whitening)
        chance = (levels - 1) / (rows - 1)
        signal = np.clip((shares[-_SCORES:] - chance) / (1 - chance), 1e-6, 0.999)
        if not len(signal):
            return fall_back(training, "no predictor can tell the levels apart")
        weights = (whitening @ directions[:, -_SCORES:] * np.sqrt(rows * signal / (1 - signal))).T
        coefficients = np.pad(weights, ((0, 0), (1, 0)))
        return Draw(self.name, training.slots, rows, details={"coefficients": coefficients})

    def donate(self, cases: Cases, draw: Draw, key: int) -> tuple[np.ndarray, ...]:
        kept, copies = bootstrap(len(cases.matrix), key)
        donors = cases.subset(np.repeat(kept, copies))
        return donors.matrix.scores(draw.details["coefficients"]).T, donors.y

    def pool(self, donations: tuple[np.ndarray, ...], target: Target, draw: Draw, key: int) -> Record:
        scores, values = donations
        # Donors with equal scores become one point, so that a recipient can choose among all of them.
        order = np.lexsort(scores.T)
        scores = scores[order]
        starts = np.flatnonzero(np.r_[True, (scores[1:] != scores[:-1]).any(axis=1)][: len(scores)])
        return {"points": scores[starts], "starts": np.append(starts, len(scores)), "values": values[order]}

    def fill(self, recipients: Recipients, draw: Draw, pool: Record) -> np.ndarray:
        from scipy.spatial import KDTree

        points, starts = pool["points"], pool["starts"]
        if not len(points):
            return any_value(recipients, pool["values"])
        wanted = min(max(DONORS, recipients.reach), len(pool["values"]))
        scores = recipients.matrix.scores(draw.details["coefficients"]).T
        tree = KDTree(points, balanced_tree=False, compact_nodes=False)
        near = tree.query(scores, k=range(1, min(wanted, len(points)) + 1))[1]
        sizes = np.diff(starts)
        rank = recipients.noise.uniform() * wanted
        point = near[np.arange(len(near)), (sizes[near].cumsum(axis=1) <= rank[:, None]).sum(axis=1)]
        donor = starts[point] + (recipients.noise.uniform() * sizes[point]).astype(np.intp)
        return pool["values"][donor].astype(np.float64)


def _level_sums(levels: int, cases: Cases) -> tuple[np.ndarray, np.ndarray]:
    y = cases.y.astype(np.intp)
    sums = [np.bincount(y, predictor, levels) for predictor in cases.matrix.dense().T]
    return cases.matrix.gram(), np.array(sums, np.float64).T
