"""Multiple imputation by chained equations, from one table in memory to a Dask cluster."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from micefleet.errors import InputError, StoreError
from micefleet.version import __version__

if TYPE_CHECKING:
    from micefleet.api import impute, open
    from micefleet.evaluation import evaluate, sensitivity
    from micefleet.pipeline.suitability import ModelsWarning
    from micefleet.pooling.rubin import PoolingWarning, pool_estimates
    from micefleet.run import Run

__all__ = [
    "InputError",
    "ModelsWarning",
    "PoolingWarning",
    "Run",
    "StoreError",
    "__version__",
    "evaluate",
    "impute",
    "open",
    "pool_estimates",
    "sensitivity",
]

# Loaded on first use, so that `import micefleet` and `micefleet --help` stay instant.
_HOMES = {
    "impute": "api",
    "open": "api",
    "evaluate": "evaluation",
    "sensitivity": "evaluation",
    "Run": "run",
    "ModelsWarning": "pipeline.suitability",
    "PoolingWarning": "pooling.rubin",
    "pool_estimates": "pooling.rubin",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'micefleet' has no attribute {name!r}")
    return getattr(import_module(f"micefleet.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
