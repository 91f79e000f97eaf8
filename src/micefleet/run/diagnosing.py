"""A run's verdict, warning signs and report. They are read from the store, and only when asked for."""

import os
from functools import cached_property
from typing import TYPE_CHECKING

from micefleet.errors import InputError
from micefleet.locations import Location
from micefleet.numerics.blas import single_threaded_blas
from micefleet.run.stored import StoredRun

if TYPE_CHECKING:
    from micefleet.diagnostics.evidence import Evidence
    from micefleet.diagnostics.findings import Diagnostics


class Diagnosing:
    _stored: StoredRun

    def summary(self) -> str:
        raise NotImplementedError

    def diagnostics(self) -> "Diagnostics":
        """Whether the chains `.converged`, and `.findings`, each with `.column`, `.code` and `.message`.

        Examples
        --------
        >>> import micefleet
        >>> from micefleet.demo import clinic_table
        >>> diagnostics = micefleet.impute(clinic_table(500)).diagnostics()
        >>> diagnostics.converged, diagnostics.findings
        (True, [])
        """
        return self._diagnostics

    def report(self, path: str | os.PathLike[str] | None = None) -> str:
        """One self-contained HTML page with no individual rows. It is also written to `path`, if given."""
        from micefleet.report import render_report

        if path is not None:
            if (given := os.fspath(path)).endswith("/") or os.path.isdir(given):  # noqa: PTH112
                raise InputError(f"{given} is a folder; give the report a file name, such as report.html.")
            folder, _, name = Location.parse(given).url.rpartition("/")
        page = render_report(self._evidence, self._diagnostics, self._stored.manifest, self.summary())
        if path is not None:
            Location(folder or "/").put(name, page.encode())
        return page

    def _repr_html_(self) -> str:
        from micefleet.report import render_summary

        return render_summary(self.summary(), None if self._stored.spec.models else self._diagnostics)

    @cached_property
    def _evidence(self) -> "Evidence":
        from micefleet.run.evidence_reader import gather

        return gather(self._stored)

    @cached_property
    def _diagnostics(self) -> "Diagnostics":
        from micefleet.diagnostics.findings import diagnose

        with single_threaded_blas():
            return diagnose(self._evidence)
