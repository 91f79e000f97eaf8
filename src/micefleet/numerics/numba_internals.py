"""Every use of what numba does not document. pyproject.toml bounds its version for this module."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

#: Counting references costs more than the arithmetic, so numba's runtime is off. Kernels cannot allocate.
LEAN_OPTIONS: dict[str, Any] = {"no_cfunc_wrapper": True, "_nrt": False}


class _QuickCache(FunctionCache):
    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Numba would first ready its whole compiler, which costs a third of a second and is not needed."""
        try:
            rtsys.initialize(target_context)
            return self._load_overload(sig, target_context)
        except OSError:
            return super().load_overload(sig, target_context)


def cache_on_disk(compiled: Any, function: Callable[..., Any]) -> None:
    # In a locked-down container no folder may be writable, and then each process compiles for itself.
    with suppress(RuntimeError):
        compiled._cache = _QuickCache(function)


def array_data(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    """A pointer to the first element."""
    return context.make_array(array_type)(context, builder, array).data


def target_features(context: Any) -> list[str]:
    """Those of the processor that is compiled for, such as "+avx2"."""
    return context.codegen().magic_tuple()[2].split(",")
