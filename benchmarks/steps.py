"""The unit costs behind the sizing rules: of a cell in each stage, and of a step between many workers.

All are CPU time, less what a process spends when idle, so workers may outnumber cores.
"""

import statistics
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

from distributed import Client

import micefleet
from benchmarks import tables
from benchmarks.report import Figure, parser_for, run_parts
from micefleet.cluster.chains import ChainWork
from micefleet.cluster.dask_workers import DaskWorkers
from micefleet.pipeline import whole_run
from tests.services import dask_cluster

ROWS_PER_BLOCK = 500
IDLE_SECONDS = 5
TASKS = 400


def instrument():
    """Count, in this process, the bytes sent, the steps directed and relayed, and the time on blocks."""
    from distributed.comm.tcp import TCP

    from micefleet.cluster import peers
    from micefleet.cluster.placement import PlacedBlocks
    from micefleet.cluster.worker_cache import WorkerCache

    TCP.counts = counts = Counter()
    write, step, serve, call = TCP.write, PlacedBlocks.step, WorkerCache.serve, peers._call

    async def counted_write(*arguments, **options):
        size = await write(*arguments, **options)
        counts["bytes"] += size
        return size

    def counted_step(*arguments):
        counts["steps"] += 1
        return step(*arguments)

    def counted_call(worker, shares, *arguments):
        counts["relayed"] += len(shares) > 1
        return call(worker, shares, *arguments)

    def timed_serve(*arguments):
        began = time.thread_time()
        answer = serve(*arguments)
        counts["arithmetic"] += time.thread_time() - began
        return answer

    TCP.write, PlacedBlocks.step, WorkerCache.serve = counted_write, counted_step, timed_serve
    peers._call = counted_call


def reading():
    from distributed.comm.tcp import TCP

    return {**TCP.counts, "cpu": time.process_time(), "wall": time.monotonic()}


def readings(client):
    return client.run(reading) | {"scheduler": client.run_on_scheduler(reading)}


def spent(before, after, idle=None):
    """By process, the growth of each count, less what `idle` predicts for that long."""
    growth = {
        name: Counter({key: value - before[name].get(key, 0) for key, value in counts.items()})
        for name, counts in after.items()
    }
    for name, counts in growth.items() if idle else ():
        for key in ("cpu", "bytes"):
            counts[key] -= idle[name][key] * counts["wall"] / idle[name]["wall"]
    return growth


def sweeping(client, table, sweeps):
    """Readings after the second sweep and before the last."""
    reached = {2: threading.Event(), sweeps - 1: threading.Event()}

    def progress(stage, done, total):
        if stage == "Imputing" and done in reached:
            reached[done].set()

    settings = {"m": 1, "sweeps": sweeps, "block_rows": ROWS_PER_BLOCK, "methods": {"continuous": "norm"}}
    with tempfile.TemporaryDirectory() as out, ThreadPoolExecutor(1) as thread:
        run = thread.submit(
            micefleet.impute,
            table,
            out,
            client=client,
            progress=progress,
            **settings,
            cluster={"placement": "spread"},
        )
        for event in reached.values():
            while not event.wait(1):
                if run.done():
                    run.result()
            yield readings(client)
        run.result()


def steps(options):
    with dask_cluster(options.workers) as cluster, Client(cluster.address, set_as_default=False) as client:
        client.run(instrument)
        client.run_on_scheduler(instrument)
        before = readings(client)
        time.sleep(IDLE_SECONDS)
        idle = spent(before, readings(client))
        complete, hidden = tables.piece(tables.SHAPES[options.shape], options.workers * ROWS_PER_BLOCK)
        growth = spent(*sweeping(client, complete.mask(hidden), options.sweeps), idle)
        count, roles = sum(counts["steps"] for counts in growth.values()), {}
        for name, counts in growth.items():
            role = "chain's worker" if counts["steps"] else "relay" if counts["relayed"] else "leaf"
            roles.setdefault(name if name == "scheduler" else role, []).append(counts)
        for role, members in roles.items():
            mean = {
                key: statistics.mean(each[key] for each in members) for key in ("cpu", "arithmetic", "bytes")
            }
            yield {
                "process": role,
                "count": len(members),
                "unit": f"step (of {count})",
                "CPU ms": 1e3 * (mean["cpu"] - mean["arithmetic"]) / count,
                "CPU ms on blocks": 1e3 * mean["arithmetic"] / count,
                "kB sent": mean["bytes"] / count / 1e3,
            }
        before = readings(client)
        list(DaskWorkers(client).map(abs, range(TASKS)))
        scheduler = spent(before, readings(client), idle)["scheduler"]
        yield {"process": "scheduler", "count": 1, "unit": "task", "CPU ms": 1e3 * scheduler["cpu"] / TASKS}


def stage_costs(path, methods, spilled):
    """One chain of ten sweeps in this process: its cells, and the CPU seconds of each stage."""
    saves, marks, save, estimate = [], {}, ChainWork._save, whole_run.estimate

    def timed_save(*arguments):
        began = time.process_time()
        record = save(*arguments)
        saves.append(time.process_time() - began)
        return record

    def progress(stage, done, total):
        now = time.process_time() - sum(saves)
        marks.setdefault(stage, now)
        marks[stage, done] = now

    with (
        tempfile.TemporaryDirectory() as out,
        patch.object(ChainWork, "_save", timed_save),
        patch.object(whole_run, "estimate", lambda *a: replace(estimate(*a), resident_blocks=0))
        if spilled
        else nullcontext(),
    ):
        began, cluster = time.process_time(), {"placement": "whole"}
        run = micefleet.impute(path, out, m=1, sweeps=10, methods=methods, cluster=cluster, progress=progress)
        ended = time.process_time()
    costs = {
        "read": marks["Imputing"] - began,
        "load and start": marks["Imputing", 0] - marks["Imputing"],
        "sweep": (marks["Imputing", 10] - marks["Imputing", 0]) / 10,
        "checkpoint": statistics.mean(saves),
        "write": ended - sum(saves) - marks["Writing"],
    }
    return run.schema.rows * len(run.schema.columns), costs, sum(saves) / (ended - began)


def cells(options):
    """In nanoseconds for each cell of the table."""
    for shape, method, spilled in [
        ("continuous", "norm", False),
        ("continuous", "pmm", False),
        ("continuous", "pmm", True),
        ("mixed", "pmm", False),
    ]:
        methods = {"continuous": method}
        stage_costs(tables.prepared(shape, 20_000, options.generator), methods, spilled)
        path = tables.prepared(shape, 1e6 * options.scale, options.generator)
        count, costs, share = stage_costs(path, methods, spilled)
        yield {
            "table": f"{shape}, {method}{', on disk' * spilled}",
            **{stage: 1e9 * seconds / count for stage, seconds in costs.items()},
            "checkpoints' share": Figure(100 * share, "%", at_most=10),
        }


if __name__ == "__main__":
    parts = {"cells": cells, "steps": steps}
    parser = parser_for(__doc__, parts)
    parser.add_argument("--workers", type=int, default=16)
    parser.add_argument("--sweeps", type=int, default=20)
    parser.add_argument("--shape", default="continuous", choices=tables.SHAPES)
    run_parts("steps", parts, parser)
