"""The middle of a sandwich covariance: the spread of the gradients' totals over groups or units."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from micefleet.design.expressions import Values
from micefleet.errors import InputError
from micefleet.pooling.clusters import Clusters, Totals
from micefleet.pooling.group_totals import add_rows
from micefleet.pooling.passes import AnalysisDesign, Tile
from micefleet.tasks import Mapper

#: Gives each row's weighted gradient: shape (rows, parameters). It must pickle.
type Gradients = Callable[[Tile], np.ndarray]


class Meat(NamedTuple):
    products: np.ndarray
    groups: int
    df: int
    of_survey: bool


def clustered_meats(
    design: AnalysisDesign, gradients: Mapping[int, Gradients], clusters: Clusters, mapper: Mapper
) -> list[Meat]:
    """For the tables that `gradients` numbers."""
    family, width = design.model.likelihood, design.basis.width
    size = width if family is None else family.scores * width + family.extras
    scores = {at: _GroupScores(design, each, size + 1) for at, each in gradients.items()}
    return clusters.totals(scores, mapper, partial(_meat, clusters, size))


@dataclass(frozen=True)
class _GroupScores:
    """Each group's gradient, and then whether any of its rows is analysed."""

    design: AnalysisDesign
    gradients: Gradients
    width: int
    cells = 1

    @property
    def columns(self) -> tuple[str, ...]:
        return self.design.model.columns

    def divide(self, keys: np.ndarray, values: Values) -> np.ndarray:
        return keys

    def sums(self, values: Values, members: np.ndarray, groups: int) -> np.ndarray:
        totals = np.zeros((groups, self.width))
        for tile, rows in self.design.tiles_of(values):
            add_rows(members[rows], np.ascontiguousarray(self.gradients(tile)), totals)
            totals[members[rows], -1] = 1
        return totals


def _meat(clusters: Clusters, size: int, imputation: int, totals: Iterator[Totals]) -> Meat:
    strata, products, groups = clusters.strata, np.zeros((size, size)), 0
    by_stratum = np.zeros((len(strata.units) if strata else 1, size))
    for sums, numbers in totals:
        own = np.ascontiguousarray(sums[:, :-1])
        products += (own.T * strata.inflation.take(numbers) if strata else own.T) @ own
        add_rows(numbers, own, by_stratum)
        groups += int(np.count_nonzero(sums[:, -1]))
    if groups < 2:
        raise InputError(f"The rows analysed are all in one group of {clusters.ids[0]!r}; give groups=[].")
    if not strata:
        return Meat(products, groups, groups - 1, False)
    products -= (by_stratum.T / (strata.units - 1)) @ by_stratum
    return Meat(products, int(strata.units.sum()), strata.df, True)
