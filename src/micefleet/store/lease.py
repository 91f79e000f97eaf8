"""One run at a time for each store.

The holder rewrites its file every second. A rival waits to see that file stand still, then creates the
next one by number, which only one rival can do. The highest number holds the store. No clocks are compared.
Writers look at the lease again after a moment, and a new holder waits that moment out before it writes.
"""

import json
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache

from micefleet.errors import InputError, StoreError
from micefleet.locations import Location

FOLDER = "state/lease"
BEAT_SECONDS = 1.0
STALE_SECONDS = 5.0
TRUST_SECONDS = 0.5


class LeaseLost(StoreError):
    """This run no longer holds its store."""


class LeaseBusy(StoreError):
    """A live run holds the store."""


def _latest(store: Location) -> tuple[str, bytes | None]:
    entries = store.entries(FOLDER)
    return (entries[-1].key, store.find(entries[-1].key)) if entries else ("", None)


@dataclass(frozen=True)
class Lease:
    folder: Location
    key: str
    token: str

    @property
    def store(self) -> Location:
        """The folder, which refuses changes once the lease is lost."""
        return self.folder if self.folder.memory else replace(self.folder, guard=self._guard)

    def _guard(self) -> None:
        _check_once(self, time.monotonic() // TRUST_SECONDS)

    def check(self) -> int:
        """The latest beat. Raises LeaseLost if the run has ended or been displaced."""
        # Read by name, since a listing may miss a file while it is being replaced.
        with suppress(ValueError):
            token, beat = json.loads(self.folder.find(self.key) or "")
            if token == self.token and all(entry.key <= self.key for entry in self.folder.entries(FOLDER)):
                return beat
        raise LeaseLost(f"This run has lost its hold on {self.folder}: it was stopped, or another took over.")

    def content(self, beat: int) -> bytes:
        return json.dumps([self.token, beat]).encode()


@lru_cache(maxsize=16)
def _check_once(lease: Lease, moment: float) -> None:
    lease.check()


@contextmanager
def hold(store: Location) -> Iterator[Lease]:
    lease, stop = _acquire(store), threading.Event()

    def beat() -> None:
        while not stop.wait(BEAT_SECONDS):
            try:
                store.put(lease.key, lease.content(lease.check() + 1))
            except LeaseLost:
                return
            except (StoreError, InputError):
                continue

    heart = threading.Thread(target=beat, name="micefleet-lease", daemon=True)
    heart.start()
    try:
        yield lease
    finally:
        stop.set()
        heart.join(5 * BEAT_SECONDS)
        with suppress(StoreError, InputError):
            if not heart.is_alive():
                lease.check()
                store.delete([lease.key])


def _acquire(store: Location) -> Lease:
    busy = LeaseBusy(f"Another run is writing to {store}; wait for it to end, or choose another output.")
    seen = _latest(store)
    deadline, beaten = time.monotonic() + STALE_SECONDS, False
    while seen[1] is not None and time.monotonic() < deadline:
        time.sleep(BEAT_SECONDS / 4)
        if (now := _latest(store))[1] is not None and now != seen:
            # One beat may have been under way when its run was killed.
            if beaten:
                raise busy
            deadline, beaten = time.monotonic() + STALE_SECONDS, True
        seen = now
    number = int(seen[0].rpartition("/")[2] or 0) + 1
    lease = Lease(store, f"{FOLDER}/{number:06}", secrets.token_hex(8))
    if not store.create(lease.key, lease.content(0)):
        raise busy
    keys = [entry.key for entry in store.entries(FOLDER)]
    if max(keys, default="") > lease.key:
        store.delete([lease.key])
        raise busy
    store.delete([key for key in keys if key < lease.key])
    if seen[0]:
        time.sleep(TRUST_SECONDS)
    return lease
