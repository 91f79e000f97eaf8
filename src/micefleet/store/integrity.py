"""Compare a finished store's arrays with what its sealed state says that they should hold."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from micefleet.errors import DamageError, StoreError
from micefleet.locations import Location
from micefleet.methods import Record
from micefleet.sampler.log import VECTORS
from micefleet.store.arrays import Array, read_vector
from micefleet.store.audit import log_arrays
from micefleet.store.checkpoints import Checkpoint, Part
from micefleet.store.completed import CompletedTables


def unequal(left: Any, right: Any) -> np.ndarray:
    """Where two sequences of one length differ. Gaps equal each other."""
    left, right = (np.array(each, object) if isinstance(each, list) else each for each in (left, right))
    return np.flatnonzero((left != right) & ((left == left) | (right == right)))


def _refuse_to_write() -> None:
    raise StoreError("A store that is being checked cannot be written.")


@dataclass(frozen=True)
class _Compared(Array):
    """Compares each chunk with the stored one, instead of writing it."""

    problems: list[str] = field(default_factory=list)

    def write_buffer(self, store: Location, room: np.ndarray, *index: int) -> None:
        self.write(store, np.frombuffer(room, self.dtype, self.chunk), *index)

    def write(self, store: Location, values: Any, *index: int) -> None:
        start = index[-1] * self.chunk
        size = min(self.chunk, self.shape["row"] - start)
        subject = f"olumn {self.attributes['original_name']!r}"
        subject = f"Chain {index[0]}, c{subject}" if len(index) > 1 else f"C{subject}"
        try:
            rows = start + unequal(values[:size], self.read(store, *index)[:size])
        except DamageError as error:
            self.problems.append(f"{subject}, rows {start} to {start + size - 1}: {error.problem}.")
            return
        if len(rows):
            where = f"{len(rows)} rows from {rows[0]} to {rows[-1]}" if len(rows) > 1 else f"row {rows[0]}"
            self.problems.append(f"{subject}, {where}: {self.key(*index)} was altered.")


@dataclass(frozen=True)
class _ComparedTables(CompletedTables):
    problems: list[str] = field(default_factory=list)

    @cached_property
    def arrays(self) -> dict[str, Array]:
        return self._compared(super().arrays)

    @cached_property
    def masks(self) -> dict[str, Array]:
        return self._compared(super().masks)

    def _compared(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        return {name: _Compared(**vars(each), problems=self.problems) for name, each in arrays.items()}


def check_stripe(
    tables: CompletedTables, chains: Sequence[tuple[Checkpoint, list[Part]]], number: int
) -> list[str]:
    """Go through the motions of writing a stripe, from the observed cells and these chains' checkpoints."""
    given = {name: getattr(tables, name) for name in tables.__dataclass_fields__}
    given["store"] = replace(tables.store, guard=_refuse_to_write)
    compared = _ComparedTables(**given)
    remaining, shared = list(chains), True
    start, stop = tables.geometry.span(number)
    while True:
        try:
            compared.write_stripe(remaining, shared, number)
            return compared.problems
        except DamageError as error:
            # A broken checkpoint must not keep the later chains from being checked.
            broken = [at for at, (each, _) in enumerate(remaining) if each.holds(error.key)]
            subject = f"Chain {remaining[broken[0]][0].chain}, rows" if broken else "Rows"
            compared.problems.append(f"{subject} {start} to {stop - 1}: {error.problem}.")
            if not broken:
                return compared.problems
            remaining, shared = remaining[broken[0] + 1 :], False


def check_metadata(tables: CompletedTables, logs: Mapping[int, Sequence[Array]]) -> Iterator[str]:
    """Without the arrays of every chain's log, the groups that hold copies of their metadata are left out."""
    if tables.store.memory:
        return
    from micefleet.store.zarr_format import same_meaning

    for key, expected in tables.documents(logs).items():
        if key in ("zarr.json", "audit/zarr.json") and len(logs) < tables.m:
            continue
        if (found := tables.store.find(key)) is None or not same_meaning(found, expected):
            yield f"The metadata {key} {'is missing' if found is None else 'was altered'}."


def check_log(store: Location, chain: int, log: Record, witness: str) -> Iterator[str]:
    """Where a chain's audit log first differs from `log`, which came from the `witness`."""
    for name, (array, expected) in log_arrays(chain, log).items():
        if name == "seconds" and witness == "replay":
            continue
        path, (dimension,) = array.path, array.shape
        try:
            found = read_vector(store, path)
        except DamageError as error:
            yield f"Chain {chain}: {error.problem}."
            continue
        if len(found) != len(expected):
            yield f"Chain {chain}: {path} has {len(found)} entries, but the {witness} has {len(expected)}."
        elif len(places := unequal(expected, found)):
            where = _update_of(log, name, dimension, int(places[0]))
            others = f", as do {len(places) - 1} later entries" if len(places) > 1 else ""
            yield f"Chain {chain}, {where}: {path} differs from the {witness}{others}."


def _update_of(log: Record, name: str, dimension: str, place: int) -> str:
    update, parameter = place, ""
    if name in VECTORS:
        stops = log[f"{name}_length"].cumsum()
        update = int(np.searchsorted(stops, place, side="right"))
        if name != "shares":
            parameter = (
                f", parameter {log['models'][log['model'][update]]['parameters'][place - stops[update]]!r}"
            )
    elif dimension != "update":
        update = log["model"].tolist().index(place)
    return (
        f"sweep {log['sweep'][update]}, column {log['models'][log['model'][update]]['column']!r}{parameter}"
    )
