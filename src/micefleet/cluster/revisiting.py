"""Work on the chains of a finished run, placed as a run's chains are, but writing nothing."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from micefleet.cluster.chains import arrive, hosts_for
from micefleet.cluster.placement import PlacedBlocks
from micefleet.cluster.residence import Job, Redealt, Residence
from micefleet.cluster.threads import in_order
from micefleet.cluster.workers import Workers
from micefleet.errors import StoreError
from micefleet.locations import Location
from micefleet.planning.footprint import estimate
from micefleet.planning.survey import Findings
from micefleet.sampler.chain import Chain
from micefleet.sampler.plan import Plan
from micefleet.store.checkpoints import Checkpoint
from micefleet.store.layout import Identity

#: Given a chain that has made no sweep, and its blocks. It must pickle.
Task = Callable[[Chain, PlacedBlocks], Any]
_ATTEMPTS = 4


@dataclass(frozen=True)
class _Visit:
    job: Job
    chain: int
    task: Task
    restored: int | None

    def __call__(self) -> Any:
        residence, worker = arrive(self.job)
        with residence.occupied():
            while True:
                with suppress(Redealt):
                    return self._attempt(residence, worker)

    def _attempt(self, residence: Residence, worker: Any) -> Any:
        blocks, start = (
            PlacedBlocks(hosts_for(residence, worker), residence.geometry.blocks, self.chain),
            None,
        )
        if self.restored is not None:
            checkpoint = Checkpoint(self.job.store, residence.geometry, self.chain, self.restored)
            start = checkpoint, checkpoint.record()["parts"]
        try:
            blocks.open(start)
            return self.task(Chain(residence.plan, self.chain, blocks), blocks)
        finally:
            blocks.close()


def revisit(
    store: Location,
    identity: Identity,
    plan: Plan,
    workers: Workers,
    chains: Sequence[int],
    task: Task,
    restored: int | None = None,
    every_column: Findings | None = None,
) -> Iterator[Any]:
    """The task's result for each chain. Gaps start empty, or as in the checkpoint of sweep `restored`."""
    settings = identity.settings.model_copy(update={"m": len(chains)})
    footprint = estimate(identity.schema, identity.geometry, settings, workers.capacity())
    job = Job(store, secrets.token_hex(8), footprint, every_column=every_column)

    def visit(chain: int) -> Any:
        for _ in range(_ATTEMPTS):
            try:
                return workers.submit(_Visit(job, chain, task, restored)).result()
            except BaseException as error:
                if not workers.is_loss(error):
                    raise
        raise StoreError(f"Chain {chain} lost its workers {_ATTEMPTS} times; give them more memory.")

    live = 1 if footprint.small and workers.client is None else footprint.live_chains
    with (
        ThreadPoolExecutor(live, "micefleet") as pool,
        workers.hosting(job, (identity, plan), lambda *_: None),
    ):
        yield from in_order(lambda chain: pool.submit(visit, chain), chains, 2 * live)
