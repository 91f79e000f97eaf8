"""Advance every chain, judge, and go round again."""

import logging
import queue
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from micefleet.cluster import Workers
from micefleet.cluster.chains import ChainWork
from micefleet.cluster.worker_cache import RunHandle
from micefleet.diagnostics.convergence import AUTO_SWEEPS, Traces, Verdict, judge
from micefleet.errors import StoreError
from micefleet.locations import Location
from micefleet.sampler.plan import Plan
from micefleet.store.checkpoints import saved_sweeps
from micefleet.store.layout import RunSpec
from micefleet.tasks import Pending, Progress

SubmitChain = Callable[[ChainWork], Pending]
_LOSSES_WITHOUT_PROGRESS = 6
_LOG = logging.getLogger(__name__)


@dataclass
class Fleet:
    handle: RunHandle
    spec: RunSpec
    plan: Plan
    m: int
    workers: Workers
    progress: Progress
    submit: SubmitChain | None = None
    origin: Location | None = None
    _reached: dict[int, int] = field(default_factory=dict)
    _goal: int = 0

    def run(self, sweeps: int | str) -> tuple[int, Verdict]:
        """Returns the sweeps that every chain has made, and the verdict on them."""
        saved = (saved_sweeps(self.origin) if self.origin else {}) | saved_sweeps(self.handle.store)
        self._reached = {chain: sweep for chain, sweep in saved.items() if chain < self.m}
        furthest = max(self._reached.values(), default=1)
        goals: Sequence[int] = [goal for goal in AUTO_SWEEPS if goal >= furthest] or [furthest]
        if isinstance(sweeps, int) or self.plan.exact_in_one_sweep:
            goals = [sweeps if isinstance(sweeps, int) else furthest]
        with self.workers.hosting(self.handle, (self.spec, self.plan), self._on_sweep):
            for self._goal in goals:
                verdict = judge(self._advance(), self.plan)
                if verdict.converged:
                    break
        return self._goal, verdict

    def _on_sweep(self, chain: int, sweep: int) -> None:
        self._reached[chain] = max(sweep, self._reached.get(chain, 0))
        self.progress("Imputing", sum(list(self._reached.values())), self.m * self._goal)

    def _advance(self) -> list[Traces]:
        waiting, live = deque(range(self.m)), 0
        done: dict[int, Traces] = {}
        losses: Counter[tuple[int, int | None]] = Counter()
        finished: queue.SimpleQueue[tuple[int, Any, BaseException | None]] = queue.SimpleQueue()
        alone = self.handle.footprint.small and self.workers.client is None

        def await_result(chain: int, pending: Pending) -> None:
            try:
                finished.put((chain, pending.result(), None))
            except BaseException as error:
                finished.put((chain, None, error))

        self._on_sweep(0, 0)
        while waiting or live:
            while waiting and live < (1 if alone else self._live_limit()):
                work = ChainWork(self.handle, waiting.popleft(), self._goal, self.origin)
                pending, live = (self.submit or self.workers.submit)(work), live + 1
                if alone:
                    await_result(work.chain, pending)
                else:
                    threading.Thread(target=await_result, args=(work.chain, pending), daemon=True).start()
            chain, result, error = finished.get()
            live -= 1
            if error is None:
                done[chain] = result
                self._on_sweep(chain, self._goal)
                continue
            if not self.workers.is_loss(error):
                raise error
            losses[stuck := (chain, saved_sweeps(self.handle.store, chain).get(chain))] += 1
            if losses[stuck] >= _LOSSES_WITHOUT_PROGRESS:
                raise StoreError(
                    f"Chain {chain} lost its workers {losses[stuck]} times with no progress; "
                    "give them more memory, then run again to resume."
                ) from error
            _LOG.warning("Chain %d lost a worker, and goes back to its last checkpoint.", chain)
            waiting.appendleft(chain)
        return [done[chain] for chain in range(self.m)]

    def _live_limit(self) -> int:
        # Whole chains on Dask hold a thread each, so the cluster limits them, and new workers find work.
        unlimited = self.workers.client is not None and self.handle.footprint.placement == "whole"
        return min(self.m, 256) if unlimited else self.handle.footprint.live_chains
