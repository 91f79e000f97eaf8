"""One run at a time for each store.

A rival leaves a small file, a knock, which the holder deletes within a second. If the knock stays and the
lease stands still, the rival creates the next lease by number, which only one rival can do. The highest
number holds the store. No clocks are compared.
Writers look at the lease again after a moment, and a new holder waits that moment out before it writes.
"""

import json
import math
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import count

from micefleet.errors import InputError, StoreError
from micefleet.locations import Location

FOLDER = "state/lease"
BEAT_SECONDS = 1.0
STALE_SECONDS = 5.0
TRUST_SECONDS = 0.5
#: The holder also rewrites its file, for its workers to see. A bucket may keep every version of it.
BEATS_PER_BUCKET_WRITE = 30
_KNOCK = f"{FOLDER}/000000-"
# So that a request that stalls does not silence the holder.
_BEATS_AT_ONCE = 3


class LeaseLost(StoreError):
    """This run no longer holds its store."""


class LeaseBusy(StoreError):
    """A live run holds the store."""


def _latest(store: Location) -> tuple[str, bytes | None]:
    entries = [entry for entry in store.entries(FOLDER) if not entry.key.startswith(_KNOCK)]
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
        return self.look()[0]

    def look(self) -> tuple[int, list[str]]:
        """As `check`, with the knocks and older leases that lie beside this one."""
        # Read by name, since a listing may miss a file while it is being replaced.
        with suppress(ValueError):
            token, beat = json.loads(self.folder.find(self.key) or "")
            others = [entry.key for entry in self.folder.entries(FOLDER) if entry.key != self.key]
            if token == self.token and all(key < self.key for key in others):
                return beat, others
        raise LeaseLost(f"This run has lost its hold on {self.folder}: it was stopped, or another took over.")

    def content(self, beat: int) -> bytes:
        return json.dumps([self.token, beat]).encode()


@lru_cache(maxsize=16)
def _check_once(lease: Lease, moment: float) -> None:
    lease.check()


@contextmanager
def hold(store: Location) -> Iterator[Lease]:
    lease, stop, lost = _acquire(store), threading.Event(), threading.Event()
    beats: list[threading.Thread] = []
    # A write that is tried again must not bring back a lease that has been given up.
    writable = lease.store

    def beat(number: int) -> None:
        try:
            store.delete(lease.look()[1])
            if store.is_local or number % BEATS_PER_BUCKET_WRITE == 0:
                writable.put(lease.key, lease.content(number))
        except LeaseLost:
            lost.set()
        except StoreError, InputError:
            pass

    def keep_beating() -> None:
        numbers = count(1)
        while not (stop.wait(BEAT_SECONDS) or lost.is_set()):
            beats[:] = [each for each in beats if each.is_alive()]
            if len(beats) < _BEATS_AT_ONCE:
                beats.append(_started(partial(beat, next(numbers))))

    heart = _started(keep_beating)
    try:
        yield lease
    finally:
        stop.set()
        heart.join()
        for each in beats:
            each.join(5 * BEAT_SECONDS / len(beats))
        with suppress(StoreError, InputError):
            if not any(each.is_alive() for each in beats):
                store.delete([*lease.look()[1], lease.key])


def _started(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="micefleet-lease", daemon=True)
    thread.start()
    return thread


def _is_answered(store: Location, seen: tuple[str, bytes | None]) -> bool:
    store.put(knock := _KNOCK + secrets.token_hex(8), b"")
    try:
        # Looks are counted and not timed, since the holder too is silent while storage is out of reach.
        for _ in range(math.ceil(2 * STALE_SECONDS / BEAT_SECONDS)):
            time.sleep(BEAT_SECONDS / 2)
            if store.find(knock) is None or _latest(store) != seen:
                return True
        return False
    finally:
        store.delete([knock])


def _acquire(store: Location) -> Lease:
    busy = LeaseBusy(f"Another run is writing to {store}; wait for it to end, or choose another output.")
    seen, answered = _latest(store), False
    while seen[1] is not None and _is_answered(store, seen):
        seen = _latest(store)
        # One beat may have been under way when its run was killed.
        if answered and seen[1] is not None:
            raise busy
        answered = True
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
