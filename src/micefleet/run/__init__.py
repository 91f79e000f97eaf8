"""A finished run, and all that can be asked of it."""

from micefleet.run.run import Run

__all__ = ["Run"]
