"""Arrays that live in files, for blocks that do not fit in memory."""

import ctypes
import math
import mmap
import os
import sys
import tempfile
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from micefleet.errors import StoreError
from micefleet.tables.cache import CACHE

_SEGMENT_BYTES = 64 << 20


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
        self._used = 0

    def zeros(self, shape: int | tuple[int, ...], dtype: Any) -> np.ndarray:
        size = np.dtype(dtype).itemsize * (shape if isinstance(shape, int) else math.prod(shape))
        if not self._segments or self._used + size > len(self._segments[-1]):
            self._segments.append(self._mapped(max(size, self._size)))
            self._used = 0
        array = np.ndarray(shape, dtype, self._segments[-1], self._used)
        self._used += size + -size % 64
        return array

    def _mapped(self, size: int) -> mmap.mmap:
        try:
            with tempfile.TemporaryFile(dir=self._folder) as file:
                file.truncate(size)
                # Reserved now, because a full disk would otherwise kill the process at some later write.
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), 0, size)
                segment = mmap.mmap(file.fileno(), size)
        except OSError as error:
            raise StoreError(
                f"Cannot keep blocks in {self._folder}: {error.strerror}; add disk, memory or workers."
            ) from None
        # Where the file system has them, huge pages make a block's return to memory many times cheaper.
        with suppress(AttributeError, OSError):
            segment.madvise(mmap.MADV_HUGEPAGE)
        return segment

    def rest(self) -> None:
        for segment in self._segments:
            segment.madvise(mmap.MADV_DONTNEED)
