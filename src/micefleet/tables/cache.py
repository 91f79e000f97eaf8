"""Lately decoded pieces of files, since profiling and neighbouring stripes ask for the same ones."""

import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

BUDGET_BYTES = 200_000_000
_IDLE_SECONDS = 10
_CURSORS = 4


@dataclass
class _Entry:
    loading: threading.Lock = field(default_factory=threading.Lock)
    table: pa.Table | None = None
    size: int = 0
    rows_taken: int = 0


@dataclass
class Cursor:
    """A stream that only moves forward."""

    key: Hashable
    stream: Any
    position: int = 0


class Cache:
    """Bounded, emptied when idle, and never the source of truth."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[Hashable, _Entry] = {}
        self._cursors: list[Cursor] = []
        self._size = 0
        self._last_use: float | None = None

    def recall(self, key: Hashable, load: Callable[[], pa.Table], taking: int = 0) -> pa.Table:
        """The table under `key`. It is forgotten once all its rows have been taken for good."""
        with self._lock:
            self._touch()
            entry = self._entries.pop(key) if key in self._entries else _Entry()
            self._entries[key] = entry
        with entry.loading:
            if entry.table is None:
                entry.table = load()
        with self._lock:
            if self._entries.get(key) is entry:
                if not entry.size:
                    entry.size = entry.table.get_total_buffer_size()
                    self._size += entry.size
                entry.rows_taken += taking
                if entry.rows_taken >= entry.table.num_rows:
                    self._size -= self._entries.pop(key).size
            while self._size > BUDGET_BYTES:
                self._size -= self._entries.pop(next(iter(self._entries))).size
        return entry.table

    @contextmanager
    def cursor(self, key: Hashable, position: int, start: Callable[[], Any]) -> Iterator[Cursor]:
        """The idle stream that is closest before `position`, or else a new one."""
        with self._lock:
            usable = [idle for idle in self._cursors if idle.key == key and idle.position <= position]
            found = max(usable, key=lambda idle: idle.position, default=None)
            self._cursors = [idle for idle in self._cursors if idle is not found]
        found = found or Cursor(key, start())
        yield found
        with self._lock:
            self._touch()
            self._cursors = [*self._cursors, found][-_CURSORS:]

    def clear(self) -> None:
        with self._lock:
            self._entries, self._cursors, self._size = {}, [], 0

    def _touch(self) -> None:
        if self._last_use is None:
            threading.Thread(target=self._clear_when_idle, name="micefleet-cache", daemon=True).start()
        self._last_use = time.monotonic()

    def _clear_when_idle(self) -> None:
        while (wait := (self._last_use or 0) + _IDLE_SECONDS - time.monotonic()) > 0:
            time.sleep(wait)
        self._last_use = None
        self.clear()


CACHE = Cache()
