"""Noticing that a night has no Dask workers, at whatever step it is."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

_LOOK_SECONDS = 2.0


@dataclass
class WorkerWatch:
    patience_seconds: float
    log: Callable[[str], None]
    alert: Callable[[str], None]
    _since: float | None = None
    _alerted: bool = False

    @property
    def is_waiting(self) -> bool:
        return self._since is not None

    @contextmanager
    def over(self, client: Any) -> Iterator[None]:
        ended = threading.Event()

        def watch() -> None:
            while not ended.wait(min(_LOOK_SECONDS, self.patience_seconds)):
                # A lost scheduler is the night's own error to raise.
                with suppress(Exception):
                    self._saw(len(client.nthreads()))

        threading.Thread(target=watch, name="micefleet-worker-watch", daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def _saw(self, workers: int) -> None:
        if workers and self._since is not None:
            self.log(f"Dask workers came after {time.monotonic() - self._since:,.0f} s")
            self._since = None
        elif not workers and self._since is None:
            self.log("Waiting for Dask workers")
            self._since = time.monotonic()
        elif self._since and not self._alerted and time.monotonic() - self._since >= self.patience_seconds:
            self._alerted = True
            self.alert(
                f"The Dask cluster has had no workers for {self.patience_seconds / 60:g} minutes; "
                "start some. The night waits until its deadline."
            )
