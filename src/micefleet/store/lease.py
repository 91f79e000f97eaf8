"""One run at a time for each store.

The holder rewrites its file every second. A rival waits to see that file stand still, then creates the
next one by number, which only one rival can do. The highest number holds the store. No clocks are compared.
"""

import json
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from micefleet.errors import StoreError
from micefleet.locations import Location

FOLDER = "state/lease"
BEAT_SECONDS = 1.0
STALE_SECONDS = 5.0


class LeaseLost(StoreError):
    pass


def _latest(store: Location) -> tuple[str, bytes | None]:
    entries = store.entries(FOLDER)
    return (entries[-1].key, store.find(entries[-1].key)) if entries else ("", None)


@dataclass(frozen=True)
class Lease:
    store: Location
    key: str
    token: str

    def check(self) -> int:
        """The latest beat. Raises LeaseLost if the run has ended or been displaced."""
        key, content = _latest(self.store)
        with suppress(ValueError):
            token, beat = json.loads(content or "")
            if (key, token) == (self.key, self.token):
                return beat
        raise LeaseLost(f"This run has lost its hold on {self.store}: it was stopped, or another took over.")

    def content(self, beat: int) -> bytes:
        return json.dumps([self.token, beat]).encode()


@contextmanager
def hold(store: Location) -> Iterator[Lease]:
    lease, stop = _acquire(store), threading.Event()

    def beat() -> None:
        while not stop.wait(BEAT_SECONDS):
            try:
                store.put(lease.key, lease.content(lease.check() + 1))
            except LeaseLost:
                return
            except StoreError:
                continue

    heart = threading.Thread(target=beat, name="micefleet-lease", daemon=True)
    heart.start()
    try:
        yield lease
    finally:
        stop.set()
        heart.join(STALE_SECONDS)
        with suppress(StoreError):
            if not heart.is_alive():
                lease.check()
                store.delete([lease.key])


def _acquire(store: Location) -> Lease:
    busy = StoreError(f"Another run is writing to {store}; wait for it to end, or choose another output.")
    seen = _latest(store)
    deadline = time.monotonic() + STALE_SECONDS
    while seen[1] is not None and time.monotonic() < deadline:
        time.sleep(BEAT_SECONDS / 4)
        if (now := _latest(store))[1] is not None and now != seen:
            raise busy
        seen = now
    number = int(seen[0].rpartition("/")[2] or 0) + 1
    lease = Lease(store, f"{FOLDER}/{number:06}", secrets.token_hex(8))
    if not store.create(lease.key, lease.content(0)):
        raise busy
    store.delete([entry.key for entry in store.entries(FOLDER) if entry.key < lease.key])
    return lease
