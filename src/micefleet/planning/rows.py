"""How planning sees the observed rows, wherever they are."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from micefleet.design.fields import Values
from micefleet.geometry import Geometry
from micefleet.numerics.blas import single_threaded_blas
from micefleet.numerics.sums import add
from micefleet.tasks import Mapper

#: Given a stripe's working values and the number of its first row.
StripeSum = Callable[[Values, int], Any]


@dataclass(frozen=True)
class ObservedRows:
    geometry: Geometry
    #: Gives an item for each stripe, which `read` turns into its working values. Both must pickle.
    stripes: Callable[[], Iterable[Any]]
    read: Callable[[Any], Values]
    mapper: Mapper

    def total(self, summarise: StripeSum) -> Any:
        work = partial(_summarise, summarise, self.read, self.geometry)
        return reduce(add, self.mapper(work, enumerate(self.stripes())), None)


def _summarise(
    summarise: StripeSum, read: Callable[[Any], Values], geometry: Geometry, numbered: tuple[int, Any]
) -> Any:
    with single_threaded_blas():
        return summarise(read(numbered[1]), geometry.span(numbered[0])[0])
