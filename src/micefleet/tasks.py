"""How the lower layers hand out work without knowing who does it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol


class Mapper(Protocol):
    """Like the built-in `map`, and in order, but on threads or Dask workers.

    The function and items must pickle. Items are taken lazily, a few ahead of the results.
    """

    def __call__[Result](
        self, function: Callable[[Any], Result], items: Iterable[Any], /
    ) -> Iterator[Result]: ...


#: Called with a stage's name, the units done and the units in all.
Progress = Callable[[str, int, int], None]


class Pending(Protocol):
    """Work that has been handed out."""

    @property
    def result(self) -> Callable[[], Any]:
        """Waits for the work, and returns or raises what it did."""
