"""Where chains run on a machine with more cores than the threads of one interpreter can keep busy."""

import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Literal

from micefleet.cluster.workers import Workers, connect
from micefleet.errors import InputError
from micefleet.planning.footprint import Capacity, Footprint, estimate
from micefleet.sampler.plan import Plan
from micefleet.settings import Cluster, Settings
from micefleet.store.layout import RunSpec

# A sweep holds the interpreter's lock for about a fifth of its time.
_USEFUL_THREADS = 5
# Of one core for each row in an update, and to start processes.
_ROW_SECONDS, _START_SECONDS = 5e-8, 4.0
_USUAL_SWEEPS = 10


def in_processes(
    spec: RunSpec, plan: Plan, settings: Settings, machine: Capacity
) -> tuple[int, Footprint] | None:
    """The number of processes that would finish soonest and their footprint, unless threads would."""
    cores, m, blocks = machine.threads, settings.m, plan.blocks
    sweeps = settings.sweeps if isinstance(settings.sweeps, int) else _USUAL_SWEEPS
    work = _ROW_SECONDS * spec.geometry.rows * len(plan.steps) * (sweeps + 1) * m
    chains, shards = min(m, cores), min(blocks, cores)
    threads = min(cores // chains, blocks, _USEFUL_THREADS)
    # Each way with its time. A round trip between processes takes about as long as a block's step.
    ways: list[tuple[float, int, int, Literal["whole", "spread"]]] = [
        (work / m * -(-m // chains) / threads, chains, threads, "whole"),
        (work / blocks * (-(-blocks // shards) + 1), shards, 1, "spread"),
    ]
    for seconds, count, threads, placement in sorted(ways):
        if seconds + _START_SECONDS >= work / min(cores, _USEFUL_THREADS, m * blocks):
            break
        share = replace(machine, workers=count, threads=threads, memory_bytes=machine.memory_bytes // count)
        placed = settings.model_copy(update={"cluster": Cluster(placement=placement)})
        with suppress(InputError):
            if not (footprint := estimate(spec.schema, spec.geometry, placed, share, plan)).scratch_bytes:
                return count, replace(footprint, chain_threads=threads)
    return None


@contextmanager
def for_chains(
    workers: Workers, footprint: Footprint, spec: RunSpec, plan: Plan, settings: Settings
) -> Iterator[tuple[Workers, Footprint]]:
    """As given, unless they are this process's threads and processes would be faster."""
    # A daemon may not have children.
    free = workers.client is None and not multiprocessing.current_process().daemon
    chosen = (
        free
        and settings.cluster.placement == "auto"
        and in_processes(spec, plan, settings, workers.capacity())
    )
    if not chosen:
        yield workers, footprint
        return
    with connect(Cluster(workers=chosen[0])) as processes:
        yield processes, chosen[1]
