"""Bounded summaries of columns. Their sum is the same however the rows were split."""

from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from micefleet.limits import MAX_LEVELS
from micefleet.schema import Label
from micefleet.settings import ColumnSettings
from micefleet.tables import arrays, values

SAMPLE_SIZE = 2048
_PROBE, _LABEL_PROBE = 64, 1000
#: Sums of squares of larger numbers would overflow.
_LARGEST = 1e140
_MIXER = np.uint64(0x9E3779B97F4A7C15)


@dataclass
class Tally:
    observed: int = 0
    #: Row and value of the first infinite or overlarge cell, and of the first outside the declared levels.
    infinite: tuple[int, float] | None = None
    undeclared: tuple[int, Label] | None = None

    low: Any = None
    high: Any = None
    #: Every value is a multiple of this: 1 or 0 for numbers, and up to a day for times.
    step: int = 0
    #: The distinct numbers with the least hashes, and how often each occurs. None for fractions of
    #: three or more values, which are neither identifiers nor binary.
    sample: np.ndarray | None = None
    counts: np.ndarray | None = None

    #: The labels that occur, each with its first row. None if there are more than the limit.
    labels: dict[Label, int] | None = field(default_factory=dict)
    #: The distinct dictionaries, unobserved labels included.
    dictionaries: list[tuple[Label, ...]] = field(default_factory=list)
    #: Some of the labels, however many there are.
    examples: list[Label] = field(default_factory=list)

    def add(self, later: Tally) -> None:
        self.infinite, self.undeclared = self.infinite or later.infinite, self.undeclared or later.undeclared
        if later.low is not None:
            self._add_numbers(later)
        self.observed += later.observed
        if self.labels is not None and later.labels is not None:
            self.labels = later.labels | self.labels
        if later.labels is None or len(self.labels or ()) > MAX_LEVELS:
            self.labels = None
        self.examples = list(dict.fromkeys(self.examples + later.examples))[:_PROBE]
        self.dictionaries += [each for each in later.dictionaries if each not in self.dictionaries]

    def _add_numbers(self, later: Tally) -> None:
        if self.low is None:
            self.low, self.high, self.step = later.low, later.high, later.step
            self.sample, self.counts = later.sample, later.counts
            return
        self.low, self.high = min(self.low, later.low), max(self.high, later.high)
        self.step = min(self.step, later.step)
        if self.sample is None or later.sample is None:
            self.sample = self.counts = None
            return
        distinct, positions = np.unique(np.concatenate([self.sample, later.sample]), return_inverse=True)
        self._keep_sample(distinct, np.bincount(positions, np.concatenate([self.counts, later.counts])))

    def _keep_sample(self, distinct: np.ndarray, counts: np.ndarray) -> None:
        if len(distinct) > SAMPLE_SIZE:
            hashes = distinct.view(f"u{distinct.itemsize}").astype(np.uint64) * _MIXER
            kept = np.sort(
                np.argpartition((hashes ^ (hashes >> np.uint64(32))) * _MIXER, SAMPLE_SIZE)[:SAMPLE_SIZE]
            )
            distinct, counts = distinct[kept], counts[kept]
        self.sample, self.counts = distinct, counts


def wants_labels(arrow_type: pa.DataType, options: ColumnSettings) -> bool:
    plain = arrays.plain_type(arrow_type)
    if not values.can_be_labels(plain) or options.kind == "id":
        return False
    if arrays.stored_dtype(plain) is None or options.levels or options.merge:
        return True
    return (
        options.kind in ("binary", "ordinal", "nominal") if options.kind else types.is_dictionary(arrow_type)
    )


def tally_column(name: str, column: pa.ChunkedArray, options: ColumnSettings, start: int) -> Tally:
    """`start` is the table's row number of the column's first cell."""
    if wants_labels(column.type, options):
        total = Tally()
        # Chunks one at a time, because joining them would blur the order of their dictionaries.
        for chunk in _runs(column):
            total.add(_tally_labels(name, chunk, options, start))
            start += len(chunk)
        return total
    if arrays.stored_dtype(arrays.plain_type(column.type)) is not None:
        return _tally_numbers(arrays.single(column), options, start)
    return Tally(len(column) - column.null_count)


def _runs(column: pa.ChunkedArray) -> list[pa.Array]:
    if not types.is_dictionary(column.type):
        return [arrays.single(column)]
    runs: list[list[pa.Array]] = []
    for chunk in column.chunks:
        if runs and runs[-1][0].dictionary.equals(chunk.dictionary):
            runs[-1].append(chunk)
        else:
            runs.append([chunk])
    return [pa.concat_arrays(run) if len(run) > 1 else run[0] for run in runs]


def _tally_labels(name: str, array: pa.Array, options: ColumnSettings, start: int) -> Tally:
    is_dictionary = types.is_dictionary(array.type)
    if not (
        is_dictionary or options.merge or options.missing_codes or options.levels or types.is_null(array.type)
    ):
        array = array.cast(pa.float32()) if types.is_float16(array.type) else array
        array = array.dictionary_encode()
        if len(array.dictionary) > MAX_LEVELS + 1:
            return Tally(
                len(array) - array.null_count, labels=None, examples=array.dictionary[:_PROBE].to_pylist()
            )
    positions, labels = values.labels(array, options)
    real = np.array([label is not None for label in labels])
    used, first = np.unique(positions[:_LABEL_PROBE], return_index=True)
    if real[used].sum() < real.sum():
        first = np.full(len(labels), -1)
        first[positions[::-1]] = np.arange(len(array))[::-1]
        used = np.flatnonzero(first >= 0)
        first = first[used]
    # Latest first, so that of merged labels the earliest row stays.
    order = np.argsort(-first)
    rows: dict[Any, int] = dict(
        zip(map(labels.__getitem__, used[order].tolist()), (first[order] + start).tolist(), strict=True)
    )
    rows.pop(None, None)
    observed = len(array) - array.null_count if real[:-1].all() else int(real.take(positions).sum())
    tally = Tally(observed, labels=rows, examples=list(islice(reversed(rows), _PROBE)))
    if is_dictionary and 1 < len(labels) <= MAX_LEVELS + 1:
        tally.dictionaries = [tuple(label for label in dict.fromkeys(labels) if label is not None)]
    tally.infinite = min(((rows[x], x) for x in (np.inf, -np.inf) if x in rows), default=None)
    if options.levels:
        outside = rows.keys() - values.declared_levels(name, array.type, options)
        tally.undeclared = min(((rows[label], label) for label in outside), default=None)
    return tally


def _overlarge(cells: np.ndarray) -> np.ndarray:
    limit = min(_LARGEST, float(np.finfo(cells.dtype).max))
    return (cells > limit) | (cells < -limit)


def _tally_numbers(array: pa.Array, options: ColumnSettings, start: int) -> Tally:
    stored, gaps = values.numbers(array, options)
    observed = len(stored) - int(np.count_nonzero(gaps))
    if not observed:
        return Tally()
    cells = stored.view(np.int64) if stored.dtype.kind in "mM" else stored
    tally = Tally(observed, step=1)
    if cells.dtype.kind == "f":
        probe = cells[:_PROBE][~gaps[:_PROBE]]
        if (probe != np.rint(probe)).any() and len(set(probe.tolist())) > 2 and not _overlarge(cells).any():
            # The commonest column, and nothing more of it decides its kind.
            return Tally(observed, low=-np.inf, high=np.inf)
    seen = cells[~gaps] if observed < len(cells) else cells
    tally.low, tally.high = seen.min().item(), seen.max().item()
    if stored.dtype.kind in "mM":
        second = int(np.timedelta64(1, "s").astype(stored.dtype.str.replace("M", "m")).view(np.int64))
        steps = [second * arrays.SECONDS_PER_DAY, second, second // 1000, second // 1_000_000, 1]
        tally.step = next(s for s in steps if s and not (seen[:_PROBE] % s).any() and not (seen % s).any())
        return tally
    if cells.dtype.kind == "f":
        if max(-tally.low, tally.high) > _LARGEST:
            row = int(np.argmax(_overlarge(cells) & ~gaps))
            tally.infinite = (start + row, float(cells[row]))
        tally.step = int((seen == np.rint(seen)).all())
        seen = seen + 0.0  # Makes one value of 0.0 and -0.0.
    tally._keep_sample(*np.unique(seen, return_counts=True))
    return tally
