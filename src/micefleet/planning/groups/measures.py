"""A sample's columns as numbers, and what is left of each once the others have explained it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from micefleet.design.expressions import Values
from micefleet.design.fields import robust_spread
from micefleet.planning.encoder import MOST_INDICATORS
from micefleet.schema import Column, Schema

_MOST_COLUMNS, _MOST_WIDTH = 32, 128
# The commonest levels of a nominal column that are looked at.
_SHARES = 3
# What is left of a nearly exact relation is rounding, and must not be magnified.
_LEAST_SPREAD = 0.2


@dataclass(frozen=True)
class Measures:
    #: The column behind each measure.
    names: np.ndarray
    #: Both of shape (measures, rows), with a spread of at most 1 and NaN in gaps.
    scores: np.ndarray
    residuals: np.ndarray

    @classmethod
    def of(
        cls, schema: Schema, values: Values, without: Collection[str] = (), extra: Sequence[np.ndarray] = ()
    ) -> Measures:
        """Of a wide table, only some columns, the incomplete first. `extra` are further predictors."""
        rows = len(next(iter(values.values())))
        columns = sorted((each for each in schema.modelled if each.name not in without), key=_is_complete)
        slots, blocks = [np.ones(rows, np.float32), *extra], dict[str, range]()
        for column in columns:
            if len(blocks) == _MOST_COLUMNS:
                break
            if (own := _scores(column, values[column.name])) and len(slots) + len(own) <= _MOST_WIDTH:
                blocks[column.name] = range(len(slots), len(slots) + len(own))
                slots += own
        scores = np.array(slots, np.float32)
        filled = np.nan_to_num(scores)
        gram, residuals = (filled @ filled.T).astype(np.float64), []
        for block in blocks.values():
            unseen, shown = filled[:, np.isnan(scores[block[0]])], block[:_SHARES]
            others, cross = np.delete(np.arange(len(slots)), block), gram - unseen @ unseen.T
            # In a table with few rows, the ridge keeps the fit from using them all up.
            ridge = (1e-4 * rows + len(others) ** 2 / rows) * np.eye(len(others))
            weights = np.zeros((len(shown), len(slots)), np.float32)
            weights[:, others] = np.linalg.solve(
                cross[np.ix_(others, others)] + ridge, cross[others][:, shown]
            ).T
            left = scores[shown] - weights @ filled
            residuals += list(left / np.nanstd(left, axis=1, keepdims=True).clip(_LEAST_SPREAD))
        names = [name for name, block in blocks.items() for _ in block[:_SHARES]]
        places = [place for block in blocks.values() for place in block[:_SHARES]]
        return cls(np.array(names, object), scores[places], np.reshape(residuals, (len(names), rows)))

    def among(self, names: Collection[str]) -> np.ndarray:
        return np.array([name in names for name in self.names], bool)


def _is_complete(column: Column) -> bool:
    return not column.missing


def _scores(column: Column, cells: np.ndarray) -> list[np.ndarray]:
    gaps = np.isnan(cells)
    if (seen := cells[~gaps]).size < 3 or seen.min() == seen.max():
        return []
    if column.kind == "nominal":
        counts = np.bincount(seen.astype(np.intp))
        codes = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts) - 1]
        own = (
            [np.where(gaps, np.nan, cells == code) for code in codes] if len(codes) < MOST_INDICATORS else []
        )
    else:
        glance = np.append(seen[:: len(seen) // 500 + 1], [seen.min(), seen.max()])
        # Straight in the middle and a logarithm in the tails, so that no outlier decides anything.
        own = [np.arcsinh((cells - np.median(glance)) / (3 * robust_spread(glance)))]
    return [(each - each[~gaps].mean()) / each[~gaps].std() for each in own]


def sums(groups: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """For each row of `cells`, its sum in each group, without the gaps."""
    size = int(groups.max(initial=-1)) + 1
    totals = [np.bincount(groups, each, size) for each in np.where(np.isnan(cells), 0, cells)]
    return np.reshape(totals, (len(cells), size))


def means(groups: np.ndarray, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each group's mean, or NaN if it has no value, and its number of values."""
    counts = sums(groups, ~np.isnan(cells))
    return sums(groups, cells) / np.where(counts, counts, np.nan), counts


def centred(groups: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Less the mean of its group. A group's only value becomes a gap."""
    centres, counts = means(groups, cells)
    return cells - np.where(counts > 1, centres, np.nan)[:, groups]
