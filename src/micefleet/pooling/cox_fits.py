"""A Cox model on each completed table. One task does a table, and keeps sums for each time of an event."""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from micefleet.numerics.cox import Cox, RiskSets, Spells, sums_shape
from micefleet.numerics.newton import Sums
from micefleet.numerics.sums import add
from micefleet.pooling import passes
from micefleet.pooling.clusters import Clusters
from micefleet.pooling.fits import Fit, maximum_likelihood, sandwiched
from micefleet.pooling.passes import AnalysisDesign, TableRows, Tile
from micefleet.pooling.sandwich import clustered_meats
from micefleet.tasks import Mapper


def fit_cox(
    design: AnalysisDesign, imputations: range, mapper: Mapper, clusters: Clusters | None
) -> list[Fit]:
    return list(mapper(partial(_fit, design, clusters), imputations))


def cox_loglik(design: AnalysisDesign, coefficients: np.ndarray, imputation: int) -> float:
    return _Cohort(design, imputation).sums_at(coefficients)[0].loglik or 0.0


def _fit(design: AnalysisDesign, clusters: Clusters | None, imputation: int) -> Fit:
    cohort, rows = _Cohort(design, imputation), TableRows(design, imputation, map)
    fit = maximum_likelihood(Cox(), cohort.sums_at, np.zeros(design.basis.width), rows)
    fit = replace(fit, df=max(cohort.events - design.model.size, 1))
    if not (clusters or design.model.robust):
        return fit
    influence = cohort.risk_sets.influence(_zeros((3, len(cohort.firsts), design.basis.width)))
    if clusters:
        gradients = {imputation: lambda tile: influence.gradients(cohort.spells_of(tile))}
        return sandwiched(design, fit, clustered_meats(design, gradients, clusters, map)[0])
    products = sum(each.T @ each for each in map(influence.gradients, cohort.spells()))
    return replace(fit, covariance=fit.bread @ products @ fit.bread)


class _Cohort:
    def __init__(self, design: AnalysisDesign, imputation: int) -> None:
        self._design, self._imputation, self._rows, self.events = design, imputation, 0, 0
        assert design.model.survival
        survival = self._survival = design.model.survival
        tiles, ends, strata = list(self._tiles()) if design.fits_in_memory else None, [], []
        for tile in tiles or self._tiles():
            assert tile.spells is not None
            survival.check(spells := tile.spells)
            ended = spells[:3:2, spells[3] == 1]
            self._rows, self.events = self._rows + len(tile.y), self.events + ended.shape[1]
            ends.append(np.unique(ended[0] + 1j * ended[1] if survival.strata else ended[0]))
            strata += [np.unique(spells[2])] if survival.strata else []
        pairs = np.concatenate(ends)
        self._times, self._keys = np.unique(pairs.real), None
        self.firsts = np.arange(len(self._times) + 1) == 0
        if survival.strata:
            stride = len(self._times) + 1
            keys = pairs.imag * stride + _ranks(self._times, pairs.real)
            self._keys = np.union1d(keys, np.concatenate(strata) * stride)
            self.firsts = self._keys % stride == 0
        self._held = list(map(self.spells_of, tiles or ()))
        self._sums = _zeros(sums_shape(len(self.firsts), design.basis.width))

    def _tiles(self) -> Iterator[Tile]:
        for stripe in range(self._design.tables.stripe_count):
            yield from self._design.blocks(self._imputation, stripe)

    def spells_of(self, tile: Tile) -> Spells:
        assert tile.spells is not None
        exits, entries, strata, events = tile.spells
        places = np.zeros((3, len(exits)), np.intp)
        places[0], places[2] = _ranks(self._times, exits), events
        if self._survival.entry:
            places[1] = _ranks(self._times, entries)
        if self._keys is not None:
            places[:2] = [
                _ranks(self._keys, strata * (len(self._times) + 1) + each) - 1 for each in places[:2]
            ]
        return Spells(tile.matrix, places, tile.weights, tile.offset)

    def spells(self) -> Iterator[Spells]:
        return iter(self._held or map(self.spells_of, self._tiles()))

    def sums_at(self, coefficients: np.ndarray) -> tuple[Sums, int]:
        self._sums[:] = 0
        for spells in self.spells():
            spells.add_to(self._sums, coefficients)
        self.risk_sets = RiskSets(self._sums, self.firsts, coefficients)
        return self.risk_sets.completed(
            reduce(add, map(self.risk_sets.hazard.sums, self.spells()))
        ), self._rows


def _ranks(rising: np.ndarray, values: np.ndarray) -> np.ndarray:
    """How many of `rising` each value has reached. In order, the searches stay in cache."""
    order, ranks = np.argsort(values), np.empty(len(values), np.intp)
    ranks[order] = rising.searchsorted(values.take(order), "right")
    return ranks


def _zeros(shape: tuple[int, ...]) -> np.ndarray:
    """A large array lies in a temporary file."""
    if 8 * math.prod(shape) <= passes.HELD_BYTES:
        return np.zeros(shape)
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, np.float64, "w+", shape=shape))
