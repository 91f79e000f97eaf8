"""BLAS runs on one thread, because its sums would otherwise depend on the number of threads."""

from functools import cache
from typing import Any

import scipy.linalg  # Loads SciPy's own BLAS, so that the controller finds it.
from threadpoolctl import ThreadpoolController


@cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def single_threaded_blas() -> Any:
    """Takes effect at once. As a context manager, it restores the old limits on exit."""
    return _controller().limit(limits=1)


def numeric_environment() -> dict[str, str]:
    """What must be the same for a chain to repeat bit for bit."""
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
