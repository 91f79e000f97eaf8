"""Add up parts by group, in bounded memory, however many groups there are and however they are scattered.

Totals that outgrow the memory go to a temporary file as runs sorted by key, which are then joined a range
of keys at a time. So every part is read once, and written at most once.
"""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import IO

import numpy as np

from micefleet.errors import StoreError
from micefleet.numerics.jit import kernel
from micefleet.sampler.groups import KEYS

#: Of the parts that wait to be joined. Joining takes about three times as much.
HELD_BYTES = 48 << 20
_RANGES = 4096


@kernel
def add_rows(members: np.ndarray, rows: np.ndarray, totals: np.ndarray) -> None:
    for row in range(len(members)):
        for column in range(rows.shape[1]):
            totals[members[row], column] += rows[row, column]


def joined(parts: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Each part has a row for each of its groups: the key, then sums. Each group comes out once."""
    held, size, runs = list[np.ndarray](), 0, list[np.ndarray]()
    with ExitStack() as stack:
        file = None
        for part in parts:
            held.append(part)
            if (size := size + part.nbytes) > HELD_BYTES:
                held = [_join(held)]
                if (size := held[0].nbytes) > HELD_BYTES // 2:
                    file = file or stack.enter_context(tempfile.TemporaryFile(buffering=0))
                    runs.append(_write(file, held.pop()))
                    size = 0
        if not file:
            yield _join(held)
            return
        if held:
            runs.append(_write(file, _join(held)))
        del held
        offsets, width = np.array(runs), part.shape[1]
        ranges = (offsets - offsets[:, :1]).sum(axis=0)[:-1] // HELD_BYTES
        ends = [*np.unique(ranges, return_index=True)[1], _RANGES]
        for starts, stops in zip(offsets.T[ends[:-1]].tolist(), offsets.T[ends[1:]].tolist(), strict=True):
            yield _join([_read(file, *span).reshape(-1, width) for span in zip(starts, stops, strict=True)])


def _join(parts: Sequence[np.ndarray]) -> np.ndarray:
    rows = np.concatenate(parts)
    keys, members = np.unique(rows[:, 0], return_inverse=True)
    add_rows(members, rows, totals := np.zeros((len(keys), rows.shape[1])))
    totals[:, 0] = keys
    return totals


def _write(file: IO[bytes], run: np.ndarray) -> np.ndarray:
    """Where in the file each range of keys begins, and then the end."""
    firsts = run[:, 0].searchsorted(np.linspace(0, KEYS, _RANGES + 1))
    offsets = file.tell() + firsts * run.strides[0]
    try:
        run.tofile(file)
    except OSError:
        raise StoreError(
            f"There is no room in {tempfile.gettempdir()} for the totals of so many groups; "
            "free some disk, or set TMPDIR."
        ) from None
    return offsets


def _read(file: IO[bytes], start: int, stop: int) -> np.ndarray:
    file.seek(start)
    return np.fromfile(file, np.float64, (stop - start) // 8)
