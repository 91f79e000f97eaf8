"""How planning sees the observed rows, wherever they are."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from micefleet.design.fields import Values
from micefleet.geometry import Geometry
from micefleet.numerics.blas import single_threaded_blas
from micefleet.numerics.sums import add
from micefleet.schema import Schema
from micefleet.tasks import Mapper

#: Given a stripe's working values and the number of its first row.
StripeSum = Callable[[Values, int], Any]


_SAMPLE_ROWS = 20_000
# The sample grows, so many times at most, until its most incomplete column has this many values.
_SAMPLE_OBSERVED, _MOST_GROWTH = 8_000, 4
_SAMPLE_CELLS, _FEWEST_ROWS = 1_200_000, 1_000


class Sample(NamedTuple):
    """Some rows from all over the table, or all of a small one."""

    #: Their numbers in the input.
    places: np.ndarray
    values: dict[str, np.ndarray]

    @classmethod
    def join(cls, parts: Sequence[Sample]) -> Sample:
        values = {name: np.concatenate([part.values[name] for part in parts]) for name in parts[0].values}
        return cls(np.concatenate([part.places for part in parts]), values)


def sample_size(schema: Schema) -> int:
    fewest = min((schema.rows - column.missing for column in schema.modelled), default=1)
    size = np.clip(
        _SAMPLE_OBSERVED * schema.rows // max(fewest, 1), _SAMPLE_ROWS, _MOST_GROWTH * _SAMPLE_ROWS
    )
    return int(min(size, max(_SAMPLE_CELLS // max(len(schema.modelled), 1), _FEWEST_ROWS), schema.rows))


def sample_stripe(schema: Schema, values: Values, start: int) -> list[Sample]:
    """A stripe's part of the sample, in a list, which sums can join. It depends on row numbers alone."""
    size = sample_size(schema)
    # One row from each of `size` equal runs, at a place that no period in the data lines up with.
    ends = np.arange(size + 1) * schema.rows // size
    places = ends[:-1] + (np.arange(size) ** 2 * 0.6180339887498949 % 1 * np.diff(ends)).astype(np.int64)
    places = places[(start <= places) & (places < start + len(next(iter(values.values()), ())))]
    return [Sample(places, {name: cells[places - start] for name, cells in values.items()})]


@dataclass(frozen=True)
class ObservedRows:
    geometry: Geometry
    #: Gives an item for each stripe, which `read` turns into its working values and keys. Both must pickle.
    stripes: Callable[[], Iterable[Any]]
    read: Callable[[Any, Sequence[str]], Values]
    mapper: Mapper
    #: Each stripe's part of the sample, if an earlier pass kept them all.
    sampled: Sequence[Sample] = ()

    def sample(self, schema: Schema) -> Sample:
        return Sample.join(self.sampled or self.total(partial(sample_stripe, schema)))

    def total(self, summarise: StripeSum, ids: Sequence[str] = ()) -> Any:
        """The values include the keys of these columns of `ids`: see `key_of`."""
        work = partial(_summarise, summarise, self.read, ids, self.geometry)
        return reduce(add, self.mapper(work, enumerate(self.stripes())), None)


def _summarise(
    summarise: StripeSum,
    read: Callable[[Any, Sequence[str]], Values],
    ids: Sequence[str],
    geometry: Geometry,
    numbered: tuple[int, Any],
) -> Any:
    with single_threaded_blas():
        return summarise(read(numbered[1], ids), geometry.span(numbered[0])[0])
