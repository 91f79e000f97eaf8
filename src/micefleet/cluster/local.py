"""A quiet Dask cluster of processes on this machine, which listens on loopback only."""

import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from multiprocessing import resource_tracker

import dask
from distributed import LocalCluster

# Dask's default makes the allocator hand every large array back to the kernel, and fault it in again.
_ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": 64 << 20, "MALLOC_MMAP_THRESHOLD_": 16 << 20}
_SETTINGS = {
    "distributed.worker.profile.enabled": False,
    # Otherwise a worker that takes 15 seconds to start again is given up.
    "distributed.deploy.lost-worker-timeout": "1h",
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    # Blocks are not Dask's to spill, so a worker that paused would never go on.
    **{f"distributed.worker.memory.{action}": False for action in ("target", "spill", "pause")},
}


@contextmanager
def local_cluster(workers: int, memory_bytes: int) -> Iterator[LocalCluster]:
    key = "distributed.nanny.pre-spawn-environ"
    environment = dask.config.get(key) | _ALLOCATOR
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(_SETTINGS | {key: environment}))
        stack.enter_context(_script_hidden())
        stack.enter_context(silenced())
        # Dask passes these to its workers by setting them here.
        for name in {*environment, "PYTHONHASHSEED"} - set(os.environ):
            stack.callback(os.environ.pop, name, None)
        with _interrupts_held():
            cluster = stack.enter_context(
                LocalCluster(
                    n_workers=workers,
                    threads_per_worker=1,
                    memory_limit=memory_bytes,
                    host="127.0.0.1",
                    dashboard_address=None,
                    worker_dashboard_address=None,
                    scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                    silence_logs=logging.CRITICAL,
                    preload=["micefleet.pipeline"],
                )
            )
        yield cluster


@contextmanager
def silenced() -> Iterator[None]:
    """Dask logs tracebacks for the losses that the pipeline recovers from, or reports in its own words."""
    levels = {log: log.level for log in map(logging.getLogger, ["distributed", "distributed.client"])}
    for log in levels:
        log.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for log, level in levels.items():
            log.setLevel(level)


@contextmanager
def _script_hidden() -> Iterator[None]:
    """A new process runs its parent's script again, unless that passes for a package's `__main__`."""
    main = sys.modules["__main__"]
    spec, main.__spec__ = getattr(main, "__spec__", None), ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main.__spec__ = spec


@contextmanager
def _interrupts_held() -> Iterator[None]:
    """Threads and processes that start meanwhile never see Ctrl-C, and are shut down in order instead."""
    if sys.platform == "win32":
        yield
        return
    # Starting this later would lift the mask.
    resource_tracker.ensure_running()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
