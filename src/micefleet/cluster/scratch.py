"""Arrays that live in files, for blocks that do not fit in memory."""

import ctypes
import errno
import gc
import math
import mmap
import os
import sys
import tempfile
import threading
import weakref
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from micefleet.cluster.machine import SCRATCH_VARIABLE, scratch_cap
from micefleet.errors import StoreError
from micefleet.tables.cache import CACHE

_SEGMENT_BYTES = 64 << 20
#: The disk that each of this process's segments has taken.
_taken = weakref.WeakKeyDictionary[mmap.mmap, int]()
_taking = threading.Lock()


def make_room() -> None:
    """Give back what the last stage left with caches and allocators, since a worker's limit counts it."""
    CACHE.clear()
    trim_allocators()


def trim_allocators() -> None:
    pa.default_memory_pool().release_unused()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class Scratch:
    """Maps files that have no name, so their space is freed however the process ends.

    A worker's limit counts resident pages, so `rest` gives them back after each use. The data stays in
    the kernel's cache while there is room, and goes to disk when there is not.
    """

    def __init__(self, folder: str, size_hint: int) -> None:
        self._folder, self._size = folder, max(_SEGMENT_BYTES, size_hint)
        self._segments: list[mmap.mmap] = []
        self._file: Any = None

    def zeros(self, shape: int | tuple[int, ...], dtype: Any) -> np.ndarray:
        size = np.dtype(dtype).itemsize * (shape if isinstance(shape, int) else math.prod(shape))
        size += -size % 64
        try:
            with _taking:
                if not self._segments or _taken[self._segments[-1]] + size > len(self._segments[-1]):
                    self._add_segment(max(size, self._size))
                start = _taken[segment := self._segments[-1]]
                _require_below_cap(size)
                # Reserved now, because a full disk would otherwise kill the process at some later write.
                if size and hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(self._file.fileno(), start, size)
                _taken[segment] += size
        except OSError as error:
            raise StoreError(
                f"Cannot keep blocks in {self._folder}: {error.strerror}; add disk, memory or workers."
            ) from None
        return np.ndarray(shape, dtype, segment, start)

    def _add_segment(self, size: int) -> None:
        if self._file:
            self._file.close()
        self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.truncate(size)
        self._segments.append(segment := mmap.mmap(self._file.fileno(), size))
        _taken[segment] = 0
        # Where the file system has them, huge pages make a block's return to memory many times cheaper.
        with suppress(AttributeError, OSError):
            segment.madvise(mmap.MADV_HUGEPAGE)

    def rest(self) -> None:
        # Windows has no such call, and pages mapped files out by itself.
        for segment in self._segments if hasattr(mmap, "MADV_DONTNEED") else ():
            segment.madvise(mmap.MADV_DONTNEED)


def _require_below_cap(size: int) -> None:
    if (cap := scratch_cap()) is not None and sum(_taken.values()) + size > cap:
        # The blocks of an attempt that has ended may only be waiting to be collected.
        gc.collect()
        if sum(_taken.values()) + size > cap:
            raise OSError(errno.ENOSPC, f"they need more than the {cap:,} bytes of {SCRATCH_VARIABLE}")
