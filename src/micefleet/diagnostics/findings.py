"""The verdict and the warning signs of a finished run."""

import textwrap
from dataclasses import dataclass, field
from typing import Any

from micefleet.diagnostics.evidence import Evidence
from micefleet.diagnostics.misfit import Misfit
from micefleet.diagnostics.signs import recorded_signs
from micefleet.diagnostics.unobserved import Unobserved
from micefleet.notes import Note
from micefleet.sampler.effects import mixed_models, write_effects

_MOST_PRINTED = 30


@dataclass(frozen=True)
class Finding:
    #: None for a finding about the whole run.
    column: str | None
    code: str
    #: The cause, then the remedy.
    message: str
    #: What the message says, as plain JSON. The keys depend on the code.
    values: dict[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True, repr=False)
class Diagnostics:
    converged: bool
    #: The grounds for `converged`.
    reason: str
    findings: list[Finding]

    def __repr__(self) -> str:
        count = len(self.findings)
        lines = [f"{'Converged' if self.converged else 'NOT converged'}. {self.reason}"]
        lines.append(f"{count:,} finding{'s' * (count > 1)}:" if count else "No findings.")
        for finding in self.findings[:_MOST_PRINTED]:
            lines.append(textwrap.fill(f"- [{finding.code}] {finding.message}", 100, subsequent_indent="  "))
        if count > _MOST_PRINTED:
            lines.append(f"... and {count - _MOST_PRINTED:,} more in .findings")
        return "\n".join(lines)


def diagnose(evidence: Evidence) -> Diagnostics:
    verdict, misfit, unobserved = evidence.verdict, Misfit(evidence), Unobserved(evidence)
    signs = [(each["column"], _unsettled(evidence, each)) for each in verdict.unsettled]
    for name in evidence.plan.column_steps:
        for model in mixed_models(evidence.plan.steps[name], evidence.draws[name]):
            write_effects(evidence.sample, model, 0)
        levels = unobserved.levels(name)
        found = (
            *unobserved.signs(name, levels),
            *recorded_signs(evidence, name, levels),
            *misfit.signs(name),
        )
        signs += [(name, sign) for sign in found]
    findings = [_finding(evidence, name, sign) for name, sign in signs]
    if verdict.converged is None:
        message = "The run has too few sweeps to show that it converged; leave sweeps at 'auto'."
        findings.insert(0, Finding(None, "too_few_sweeps", message))
    return Diagnostics(bool(verdict.converged), verdict.reason, findings)


def _finding(evidence: Evidence, step: str, sign: Note) -> Finding:
    """A share, a distance or a hidden category is reported under the first column that it fills."""
    column = evidence.plan.filled_by(step)[0]
    through = f", drawn as {step!r}" * (step != column)
    return Finding(column, sign.code, f"Column {column!r}{through}: {sign}.", sign.values)


def _unsettled(evidence: Evidence, failure: dict[str, Any]) -> Note:
    column, values = failure["column"], {key: failure[key] for key in ("check", "value", "limit")}
    if failure["check"] == "overlap":
        pair = evidence.plan.slow_pairs[column]
        text = (
            f"only {100 * pair.share:.2g}% of its observed rows also have {pair.partner!r}, so their "
            f"link takes at least {pair.sweeps:,} sweeps to learn, not {failure['limit']}; run more sweeps, "
            "or exclude each from the other's predictors"
        )
        if pair.interacts:
            text = (
                f"{100 * pair.share:.2g}% of the rows miss both it and {pair.partner!r}, a pair that takes "
                f"at least {pair.sweeps:,} sweeps to settle, not {failure['limit']}; leave sweeps at 'auto'"
            )
        return Note("not_converged", text, values | {"partner": pair.partner})
    statistic = "trace" if evidence.reads_rare_labels(column) else failure["statistic"]
    how = "still drifts" if failure["check"] == "drift" else "differs between chains"
    return Note(
        "not_converged",
        f"its {statistic} {how} after {evidence.last(column, 'sweep')[0]} sweeps ({failure['check']} "
        f"{failure['value']:.1f}, limit {failure['limit']:.1f}); run more sweeps, or exclude a predictor "
        "that nearly repeats it and is seldom observed with it",
        values,
    )
