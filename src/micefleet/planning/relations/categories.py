"""One-hot sets, and categories that fix another column."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from micefleet.grammar import quote
from micefleet.planning.relations.specimen import BEYOND_CHANCE, Specimen, rows_needed

#: The most indicators in a one-hot set that is found.
MOST_INDICATORS = 96
# Pairs of rows at one level that every column is tried on, and that the survivors are.
_SCREENS = 48, 800
_SCREEN_ROWS = 4_000


def one_hot_labels(specimen: Specimen, names: Sequence[str]) -> Iterator[str]:
    """Among indicators, sets of three or more in which each row has exactly one."""
    if len(names) < 3:
        return
    codes = np.array([specimen.values[name] for name in names], np.float32)
    on = np.array([[specimen.schema[name].levels.index(1)] for name in names])
    ones, zeros = codes == on, codes == 1 - on
    marks = ones.astype(np.float32)
    together, shares = marks @ marks.T, ones.sum(axis=1) / np.maximum((ones | zeros).sum(axis=1), 1)
    left = np.argsort(-shares, kind="stable").tolist()
    while len(left) > 2:
        members = [left.pop(0)]
        if np.count_nonzero(together[members[0]] == 0) < 2:
            continue
        for other in left:
            # A rare column may miss all the others by chance, but then it explains no row that they leave.
            if not together[other, members].any() and (ones[other] & zeros[members].all(axis=0)).any():
                members.append(other)
        if not 2 < len(members) <= MOST_INDICATORS or zeros[members].all(axis=0).any():
            continue
        if ones[members[1:]].sum() >= rows_needed(len(members)) / 4 and abs(shares[members].sum() - 1) < 0.25:
            left = [other for other in left if other not in members]
            yield " + ".join(quote(names[member]) for member in sorted(members)) + " == 1"


def lookup_labels(specimen: Specimen, sources: Sequence[str], targets: Sequence[str]) -> Iterator[str]:
    """Those with the coarsest source first, so that a state follows its county rather than its town."""
    margins = specimen.margins
    sizes = {
        name: int(np.count_nonzero(margins[name].counts)) or len(margins[name].support)
        for name in {*sources, *targets}
    }
    # The support of a number is thinned, so it only tells that there are at least so many values.
    targets = [name for name in targets if sources and sizes[name] <= max(sizes[each] for each in sources)]
    if not targets:
        return
    cells = np.array(
        [specimen.values[name][:: -(-specimen.rows // _SCREEN_ROWS)] for name in targets]
    ).T.copy()
    target_sizes = np.array([sizes[name] for name in targets])
    for source in sorted(sources, key=lambda name: (sizes[name], margins[name].missing)):
        codes = specimen.values[source][:: -(-specimen.rows // _SCREEN_ROWS)]
        order = np.argsort(np.nan_to_num(codes, nan=-1).astype(np.int32), kind="stable")
        alike = np.flatnonzero(codes[order[1:]] == codes[order[:-1]])
        # Some levels of a source with many may have no value of the target, and some values no source.
        left = np.flatnonzero(target_sizes <= 1.25 * sizes[source])
        for count in _SCREENS:
            pairs = alike[:: len(alike) // count + 1]
            first, second = (cells[order[each][:, None], left] for each in (pairs, pairs + 1))
            left = left[~(np.abs(first - second) > 0).any(axis=0)]
        support = {
            targets[place]: _support(specimen, source, targets[place])
            for place in left
            if targets[place] != source
        }
        # A source that clearly fixes one column needs less proof for the next, such as a rare indicator.
        proven = any(rows >= needed for rows, needed in support.values())
        for target, (rows, _) in support.items():
            if proven and rows >= BEYOND_CHANCE:
                yield f"{quote(target)} == lookup({quote(source)})"


def _support(specimen: Specimen, source: str, target: str) -> tuple[float, float]:
    """The rows that bear out a lookup, or 0 if any breaks it, and those that it takes."""
    pairs = Pairs.of(specimen.values[source], specimen.values[target])
    if not len(pairs.levels) or len(np.unique(pairs.levels)) < len(pairs.levels):
        return 0, np.inf
    # A level's first row proves nothing, and nor do rows that have the value which most have.
    repeats = np.bincount(np.unique(pairs.values, return_inverse=True)[1], pairs.counts - 1)
    return repeats.sum() - repeats.max(), rows_needed(int((pairs.counts > 1).sum()))


@dataclass(frozen=True)
class Pairs:
    """How often each level of a category was observed with each value of another column."""

    levels: np.ndarray
    values: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, codes: np.ndarray, values: np.ndarray, counts: np.ndarray | None = None) -> Pairs:
        both = np.flatnonzero(~np.isnan(codes + values))
        levels, values = codes[both].astype(np.intp), values[both]
        counts = np.ones(len(both)) if counts is None else counts[both]
        # Nearly all rows agree with any one row of their level, so only the rest need sorting.
        usual = np.empty(levels.max(initial=0) + 1)
        usual[levels] = values
        odd = usual[levels] != values
        totals = np.bincount(levels, counts * ~odd, len(usual))
        others, places = np.unique(levels[odd] + 1j * values[odd], return_inverse=True)
        seen = np.flatnonzero(totals)
        return cls(
            np.concatenate([seen, others.real.astype(np.intp)]),
            np.concatenate([usual[seen], others.imag]),
            np.concatenate([totals[seen], np.bincount(places, counts[odd])]),
        )

    def __add__(self, other: Pairs) -> Pairs:
        return Pairs.of(*(np.append(vars(self)[key], vars(other)[key]) for key in vars(self)))

    def entries(self, size: int) -> np.ndarray:
        """Each level's commonest value, or NaN if it has none."""
        order = np.lexsort((self.values, -self.counts, self.levels))
        levels, firsts = np.unique(self.levels[order], return_index=True)
        entries = np.full(size, np.nan)
        entries[levels] = self.values[order[firsts]]
        return entries
