"""Fill the templates."""

import re
from functools import cache
from typing import Any

import jinja2

from micefleet.diagnostics.evidence import FEWEST_SHOWN, Evidence
from micefleet.diagnostics.findings import Diagnostics
from micefleet.report import charts, sections
from micefleet.version import __version__

_MOST_CHARTED = 48
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")


def _cut(text: str, most: int = 80) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


@cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("micefleet.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "cut": _cut,
        "count": "{:,}".format,
        "percent": lambda share: "<0.1%" if 0 < share < 0.001 else f"{share:.{int(share < 0.095)}%}",
        "duration": lambda seconds: f"{seconds:,.1f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms",
    }
    return environment.get_template(name)


def render_report(
    evidence: Evidence, diagnostics: Diagnostics, manifest: dict[str, Any], summary: str
) -> str:
    plan, flagged = evidence.plan, {finding.column for finding in diagnostics.findings}
    unsettled = {each["column"] for each in evidence.verdict.unsettled}
    ranked = sorted(
        plan.column_steps,
        key=lambda name: (name not in unsettled, name not in flagged, -plan.margins[name].missing),
    )
    chosen = set(ranked[:_MOST_CHARTED])
    charted = [name for name in plan.column_steps if name in chosen]
    return _template("report.html").render(
        manifest=manifest,
        version=__version__,
        verdict=evidence.verdict,
        findings=diagnostics.findings,
        notes=summary.splitlines()[1:],
        rows=plan.schema.rows,
        filled=sum(
            plan.margins[name].missing - manifest["gaps_left"].get(name, 0)
            for name in plan.incomplete
            if name in plan.table
        ),
        sampled=len(evidence.sample.x),
        chains=len(evidence.logs),
        unsettled=unsettled,
        uncharted=len(plan.column_steps) - len(charted),
        patterns=sections.patterns(evidence),
        traces=[(name, drawn) for name in charted if (drawn := sections.traces(evidence, name))],
        distributions=list(filter(None, (sections.distribution(evidence, name) for name in charted))),
        models=sections.models(evidence, {each["column"]: each["note"] for each in manifest["columns"]}),
        seconds=sections.column_seconds(evidence),
        fewest=FEWEST_SHOWN,
        width=charts.WIDTH,
        height=charts.HEIGHT,
    )


def render_figures(evidence: Evidence) -> dict[str, str]:
    """The report's charts as SVG, for every imputed column, by a file name that is safe anywhere."""
    figures = {}
    for place, name in enumerate(evidence.plan.column_steps, 1):
        drawn: list[tuple[str, str, Any]] = [
            ("trace", f"{name}: {chart.title}", chart) for chart in sections.traces(evidence, name)
        ]
        if chart := sections.distribution(evidence, name):
            drawn.append(("shares" if isinstance(chart, sections.Shares) else "histogram", name, chart))
        stem = f"{place:02}-{re.sub(r'[^A-Za-z0-9]+', '-', name)[:40]}"
        for number, (kind, title, each) in enumerate(drawn, 1):
            svg = _template("figure.svg").render(
                kind=kind, title=title, chart=each, width=charts.WIDTH, height=charts.HEIGHT
            )
            ending = f"trace-{number}" if kind == "trace" else "distribution"
            figures[f"{stem}-{ending}.svg"] = _NOT_IN_XML.sub(" ", svg)
    return figures


def render_summary(summary: str, diagnostics: Diagnostics | None) -> str:
    """A fragment for a notebook."""
    return _template("summary.html").render(lines=summary.splitlines(), diagnostics=diagnostics)
