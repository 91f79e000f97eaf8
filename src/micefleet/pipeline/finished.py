"""What later work needs to know of a finished run."""

from typing import Any, Protocol

from micefleet.locations import Location
from micefleet.store.layout import Prepared, RunSpec


class Finished(Protocol):
    store: Location
    manifest: dict[str, Any]
    spec: RunSpec
    prepared: Prepared
    m: int
    sweeps: int

    def require_chains(self) -> None:
        """Raise InputError if the rows were filled from another run's models."""
