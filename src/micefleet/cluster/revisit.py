"""Work on the chains of a finished run, placed as a run's chains are, but writing nothing."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from micefleet.cluster.chains import arrive, hosts_for
from micefleet.cluster.placement import PlacedBlocks
from micefleet.cluster.thread_workers import in_order
from micefleet.cluster.worker_cache import Redealt, RunHandle, WorkerCache
from micefleet.cluster.workers import Workers
from micefleet.errors import StoreError
from micefleet.locations import Location
from micefleet.planning.footprint import estimate
from micefleet.sampler.chain import Chain
from micefleet.sampler.plan import Plan
from micefleet.store.checkpoints import Checkpoint
from micefleet.store.layout import RunSpec

#: Given a chain that has made no sweep, and its blocks. It must pickle.
Task = Callable[[Chain, PlacedBlocks], Any]
_ATTEMPTS = 4


@dataclass(frozen=True)
class _Visit:
    handle: RunHandle
    chain: int
    task: Task
    restored: int | None

    def __call__(self) -> Any:
        cache, worker = arrive(self.handle)
        with cache.occupied():
            while True:
                with suppress(Redealt):
                    return self._attempt(cache, worker)

    def _attempt(self, cache: WorkerCache, worker: Any) -> Any:
        blocks, start = (
            PlacedBlocks(hosts_for(cache, worker), cache.geometry.blocks, self.chain),
            None,
        )
        if self.restored is not None:
            checkpoint = Checkpoint(self.handle.store, cache.geometry, self.chain, self.restored)
            start = checkpoint, checkpoint.record()["parts"]
        try:
            blocks.open(start)
            return self.task(Chain(cache.plan, self.chain, blocks), blocks)
        finally:
            blocks.close()


def revisit(
    store: Location,
    spec: RunSpec,
    plan: Plan,
    workers: Workers,
    chains: Sequence[int],
    task: Task,
    restored: int | None = None,
    own_plan: bool = True,
) -> Iterator[Any]:
    """The task's result for each chain. Gaps start empty, or as in the checkpoint of sweep `restored`.

    Workers read the store's `own_plan` for themselves, and are sent any other.
    """
    settings = spec.settings.model_copy(update={"m": len(chains)})
    footprint = estimate(spec.schema, spec.geometry, settings, workers.capacity())
    handle = RunHandle(store, secrets.token_hex(8), footprint, plan=None if own_plan else plan)

    def visit(chain: int) -> Any:
        for _ in range(_ATTEMPTS):
            try:
                return workers.submit(_Visit(handle, chain, task, restored)).result()
            except BaseException as error:
                if not workers.is_loss(error):
                    raise
        raise StoreError(f"Chain {chain} lost its workers {_ATTEMPTS} times; give them more memory.")

    live = 1 if footprint.small and workers.client is None else footprint.live_chains
    with (
        ThreadPoolExecutor(live, "micefleet") as pool,
        workers.hosting(handle, (spec, plan), lambda *_: None),
    ):
        yield from in_order(lambda chain: pool.submit(visit, chain), chains, 2 * live)
