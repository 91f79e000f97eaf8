"""Work on the chains of a finished run, placed as a run's chains are, but writing nothing."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from micefleet.cluster.chains import arrive, hosts_for
from micefleet.cluster.dispatch import run_chains
from micefleet.cluster.placement import PlacedBlocks
from micefleet.cluster.worker_cache import Redealt, RunHandle, WorkerCache
from micefleet.cluster.workers import Workers
from micefleet.locations import Location
from micefleet.planning.footprint import estimate
from micefleet.sampler.chain import Chain
from micefleet.sampler.plan import Plan
from micefleet.store.checkpoints import Checkpoint
from micefleet.store.layout import RunSpec
from micefleet.tasks import Pending

#: Given a chain that has made no sweep, and its blocks. It must pickle.
ChainTask = Callable[[Chain, PlacedBlocks], Any]


@dataclass(frozen=True)
class _Revisit:
    handle: RunHandle
    chain: int
    task: ChainTask
    restored: int | None

    def __call__(self) -> Any:
        cache, worker = arrive(self.handle)
        with cache.occupied():
            while True:
                with suppress(Redealt):
                    return self._attempt(cache, worker)

    def _attempt(self, cache: WorkerCache, worker: Any) -> Any:
        blocks, start = (
            PlacedBlocks(hosts_for(cache, worker), cache.plan.blocks, self.chain),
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
    task: ChainTask,
    restored: int | None = None,
    own_plan: bool = True,
) -> Iterator[Any]:
    """The task's result for each chain. Gaps start empty, or as in the checkpoint of sweep `restored`.

    Workers read the store's `own_plan` for themselves, and are sent any other.
    """
    settings = spec.settings.model_copy(update={"m": len(chains)})
    footprint = estimate(spec.schema, spec.geometry, settings, workers.capacity(), plan)
    handle = RunHandle(store, secrets.token_hex(8), footprint, plan=None if own_plan else plan)

    def submit(chain: int) -> Pending:
        return workers.submit(_Revisit(handle, chain, task, restored))

    with workers.hosting(handle, (spec, plan), lambda *_: None):
        ending, early = run_chains(workers, footprint, chains, submit), dict[int, Any]()
        for chain in chains:
            while chain not in early:
                early.update([next(ending)])
            yield early.pop(chain)
