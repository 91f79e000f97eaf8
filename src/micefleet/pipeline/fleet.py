"""Advance every chain, judge, and go round again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import import_module

from micefleet.cluster import Workers
from micefleet.cluster.chains import ChainWork
from micefleet.cluster.dispatch import run_chains
from micefleet.cluster.worker_cache import RunHandle
from micefleet.diagnostics.convergence import AUTO_SWEEPS, Traces, Verdict, judge
from micefleet.locations import Location
from micefleet.sampler.plan import Plan
from micefleet.store.checkpoints import saved_sweeps
from micefleet.store.layout import RunSpec
from micefleet.tasks import Pending, Progress

SubmitChain = Callable[[ChainWork], Pending]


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
        def submit(chain: int) -> Pending:
            return (self.submit or self.workers.submit)(
                ChainWork(self.handle, chain, self._goal, self.origin)
            )

        def saved_sweep(chain: int) -> int | None:
            return saved_sweeps(self.handle.store, chain).get(chain)

        done: dict[int, Traces] = {}
        self._on_sweep(0, 0)
        for chain, traces in run_chains(
            self.workers, self.handle.footprint, range(self.m), submit, saved_sweep, self._load_zarr
        ):
            done[chain] = traces
            self._on_sweep(chain, self._goal)
        return [done[chain] for chain in range(self.m)]

    def _load_zarr(self) -> None:
        """Writing will need it, and this thread has nothing else to do while the chains run."""
        if not self.handle.store.memory:
            import_module("micefleet.store.zarr_format")
