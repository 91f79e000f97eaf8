"""BLAS runs on one thread, because its sums would otherwise depend on the number of threads."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import scipy.linalg  # Loads SciPy's own BLAS, so that the controller finds it.
from threadpoolctl import OpenBLASController, ThreadpoolController


@cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


class _SharedLimit:
    """OpenBLAS has one limit for the whole process, so only the last to need it lifts it.

    MKL has one for each thread, so every holder sets it.
    """

    def __init__(self) -> None:
        self._holders = 0
        self._limiter: Any = None
        self.renew_lock()

    def renew_lock(self) -> None:
        self._lock = threading.Lock()

    @contextmanager
    def _in_control(self) -> Iterator[None]:
        """threadpoolctl ignores every thread but the one that last set a limit, unless told to forget it."""
        with self._lock:
            OpenBLASController.clear_controlling_thread(force=True)
            yield
            OpenBLASController.clear_controlling_thread()

    def take(self) -> None:
        with self._in_control():
            limiter = _controller().limit(limits=1)
            if not self._holders:
                self._limiter = limiter
            self._holders += 1

    def give_back(self) -> None:
        with self._in_control():
            self._holders -= 1
            if not self._holders:
                self._limiter.restore_original_limits()


_LIMIT = _SharedLimit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_LIMIT.renew_lock)


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """As a context manager or a decorator, in any number of threads at once."""
    _LIMIT.take()
    try:
        yield
    finally:
        _LIMIT.give_back()


def numeric_environment() -> dict[str, str]:
    """What must be the same for a chain to repeat bit for bit."""
    return dict(_environment())


@cache
def _environment() -> dict[str, str]:
    import llvmlite.binding
    import numba
    import numpy

    from micefleet.version import __version__

    kernels = sorted({f"{blas['internal_api']} {blas.get('architecture')}" for blas in _controller().info()})
    return {
        "micefleet": __version__,
        **{library.__name__: library.__version__ for library in (numpy, scipy, numba)},
        "blas": ", ".join(kernels),
        "processor": llvmlite.binding.get_host_cpu_name(),
    }
