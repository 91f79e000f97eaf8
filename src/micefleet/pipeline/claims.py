"""Taking an output for a run: compare with what it holds, hold its lease, and erase it if asked."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from micefleet.cluster import Workers
from micefleet.errors import InputError
from micefleet.locations import Location
from micefleet.pipeline import preflight
from micefleet.pipeline.ingestion import Ingestion
from micefleet.settings import Settings
from micefleet.store import layout
from micefleet.store.layout import RunSpec
from micefleet.store.lease import Lease, hold

START_OVER = "choose another output, or pass overwrite to start again"


@dataclass(frozen=True)
class Claim:
    out: Location
    overwrite: bool
    #: Whether a run is there to be overwritten.
    erases: bool
    #: The run that is there and is to be kept.
    known: RunSpec | None

    @classmethod
    def on(cls, out: Location, table: Any, overwrite: bool) -> Claim:
        """Looks, and writes nothing."""
        preflight.require_apart(table, out)
        claimed = layout.is_claimed(out)
        known = RunSpec.find(out) if claimed and not overwrite else None
        return cls(out, overwrite, claimed and overwrite, known)

    def require_same_settings(self, settings: Settings) -> None:
        if self.known:
            preflight.require_same_settings(self.known, settings, self.out, START_OVER)

    def require_same_input(self, ingestion: Ingestion) -> None:
        if self.known:
            preflight.require_same_input(self.known, ingestion, self.out, START_OVER)

    @contextmanager
    def held(self, workers: Workers, afresh: bool = False) -> Iterator[Lease]:
        """Hold the lease. With `afresh`, the known run is erased unless it has been finished meanwhile."""
        out = self.out
        new = out.is_local and not Path(out.url).exists()
        try:
            with hold(out) as lease:
                workers.require_visible([f"{out}/{lease.key}"] if out.is_local else [])
                if self.overwrite and layout.is_claimed(out):
                    layout.erase(lease.store)
                elif RunSpec.find(out) != self.known or (afresh and layout.find_manifest(out)):
                    raise InputError(f"Another run has just written to {out}; run again to compare with it.")
                elif afresh:
                    layout.erase(lease.store)
                yield lease
        finally:
            # A folder that was made only for the lease does not outlast it.
            if new:
                with suppress(OSError):
                    Path(out.url).rmdir()
