"""Keep as many chains going as there is room for, and start again those that lose a worker."""

import logging
import queue
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from micefleet.cluster.thread_workers import outcome
from micefleet.cluster.workers import Workers
from micefleet.errors import StoreError
from micefleet.planning.footprint import Footprint
from micefleet.tasks import Pending

_LOSSES_WITHOUT_PROGRESS = 6
_MOST_QUEUED = 256
_LOG = logging.getLogger(__name__)


def run_chains(
    workers: Workers,
    footprint: Footprint,
    chains: Sequence[int],
    submit: Callable[[int], Pending],
    saved_sweep: Callable[[int], int | None] = lambda chain: None,
    meanwhile: Callable[[], object] = lambda: None,
) -> Iterator[tuple[int, Any]]:
    """Each chain's number and result, as it ends. `meanwhile` is called before each wait for one."""
    waiting, live = deque(chains), 0
    losses: Counter[tuple[int, int | None]] = Counter()
    ended: queue.SimpleQueue[tuple[int, Any, BaseException | None]] = queue.SimpleQueue()
    alone = footprint.small and workers.client is None
    # Whole chains on Dask hold a thread each, so the cluster limits them, and new workers find work.
    queued = workers.client is not None and footprint.placement == "whole"
    most = 1 if alone else _MOST_QUEUED if queued else footprint.live_chains

    def await_result(chain: int, pending: Pending) -> None:
        ended.put((chain, *outcome(pending)))

    while waiting or live:
        while waiting and live < most:
            pending, live = submit(chain := waiting.popleft()), live + 1
            if alone:
                await_result(chain, pending)
            else:
                threading.Thread(target=await_result, args=(chain, pending), daemon=True).start()
        meanwhile()
        chain, result, error = workers.next_of(ended)
        live -= 1
        if error is None:
            yield chain, result
            continue
        if not workers.is_loss(error):
            raise error
        losses[stuck := (chain, saved_sweep(chain))] += 1
        if losses[stuck] >= _LOSSES_WITHOUT_PROGRESS:
            raise StoreError(
                f"Chain {chain} lost its workers {losses[stuck]} times with no progress; "
                "give them more memory, then run again to resume."
            ) from error
        _LOG.warning("Chain %d lost a worker, and goes back to its last checkpoint.", chain)
        waiting.appendleft(chain)
