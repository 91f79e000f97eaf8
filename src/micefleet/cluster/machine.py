"""The cores, memory and scratch disk that this process may use."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import psutil

from micefleet.errors import InputError

SCRATCH_VARIABLE = "MICEFLEET_SCRATCH_BYTES"
_CGROUPS = Path("/sys/fs/cgroup")


def _limits(*patterns: str) -> list[int]:
    """The numbers in a container's files, or none if it has no limit. Dask would be slow to import."""
    with suppress(OSError, ValueError, StopIteration):
        texts = [next(_CGROUPS.glob(pattern)).read_text() for pattern in patterns]
        if min(numbers := [int(word) for word in " ".join(texts).split()]) > 0:
            return numbers
    return []


def machine_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _limits("cpu.max") or _limits("cpu*/cpu.cfs_quota_us", "cpu*/cpu.cfs_period_us")
    return min(cores, -(-quota[0] // quota[1])) if quota else cores


def machine_memory() -> int:
    limits = _limits("memory.max") or _limits("memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().available, *limits])


def scratch_cap() -> int | None:
    if not (text := os.environ.get(SCRATCH_VARIABLE, "").strip()):
        return None
    if not text.isdecimal():
        raise InputError(
            f"{SCRATCH_VARIABLE} is {text!r}; give a whole number of bytes, such as 20000000000."
        )
    return int(text)


def machine_scratch(folder: str) -> int:
    free, cap = shutil.disk_usage(folder).free, scratch_cap()
    return free if cap is None else min(free, cap)
