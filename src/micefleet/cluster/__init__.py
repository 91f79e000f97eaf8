"""Where work runs: this process's threads, or Dask workers."""

from micefleet.cluster.workers import Workers, connect

__all__ = ["Workers", "connect"]
