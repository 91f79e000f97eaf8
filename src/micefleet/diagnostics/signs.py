"""Warning signs that the audit log, the margins and the imputed values show.

A sign is a `Note` whose text gives the cause and the remedy, as one clause each.
"""

from collections.abc import Collection, Iterable, Iterator

import numpy as np

from micefleet.diagnostics.convergence import Vectors
from micefleet.diagnostics.evidence import FEWEST_SHOWN, RARE, Evidence
from micefleet.methods import method_named
from micefleet.notes import Note

# The share of a column's cells at which a sign begins to matter.
_NOTABLE = 0.02
# A level under `_NOTABLE` of its column needs this many rows, or one for each predictor.
_SPARSE_ROWS = 20
# The standard error, in log odds, of the gap between two thresholds. Four rows at a level give about this.
_UNSTABLE = 0.45
_RELAYED = {
    "failed_fit": ("failed_fit", "the fit failed ({})", "use fewer predictors or another method"),
    "fallback": ("failed_fit", "no model could be fitted ({})", "supply more observed rows"),
    "shrunk": (
        "shrunk",
        "there are few rows for so many predictors, so the slopes were shrunk ({})",
        "name its predictors, or set max_predictors",
    ),
    "proportional_odds": (
        "proportional_odds",
        "proportional odds does not hold ({})",
        "check the order of its levels, and set its method to polyreg if the order is right",
    ),
}
_TALLIED = {
    "beyond_donors": (
        _NOTABLE,
        "were predicted well beyond all donors, and pmm cannot go past the observed values",
        "use norm, with bounds if need be, where extrapolation is credible",
    ),
    "rules_unmet": (
        0,
        "had no value that meets every bound and gate",
        "widen the bounds or correct the rows",
    ),
}


def listed(items: Iterable[str], most: int = 5) -> str:
    unique = list(dict.fromkeys(items))
    return ", ".join(unique[:most]) + f" and {len(unique) - most:,} more" * (len(unique) > most)


def recorded_signs(evidence: Evidence, name: str, explained: Collection[str]) -> Iterator[Note]:
    """Another sign already says why the predictors in `explained` cannot be learnt."""
    yield from _tallies(evidence, name)
    if len(evidence.plan.margins[name].support) == 1:
        yield Note(
            "identical_draws",
            "only one value was ever observed, so the draws are identical for every cell; "
            "check that a gap does not stand for another value",
            {"cells": int(evidence.last(name, "cells").min())},
        )
        return
    yield from _events(evidence, name)
    yield from _held_at_zero(evidence, name, explained)
    for check in _sparse_levels, _unstable_thresholds, _outside_range, _identical:
        yield from check(evidence, name)


def _events(evidence: Evidence, name: str) -> Iterator[Note]:
    chains = evidence.events[name]
    for event, (code, cause, remedy) in _RELAYED.items():
        if reasons := [chain[event] for chain in chains if event in chain]:
            some = f" in {len(reasons)} of {len(chains)} chains" * (len(reasons) < len(chains))
            yield Note(code, f"{cause.format(reasons[0])}{some}; {remedy}", {"chains": len(reasons)})


def _tallies(evidence: Evidence, name: str) -> Iterator[Note]:
    chains, cells = evidence.events[name], max(evidence.last(name, "cells").mean(), 1)
    for event, (share, cause, remedy) in _TALLIED.items():
        count = np.mean([int(chain.get(event, 0)) for chain in chains])
        if count > (share and max(share * cells, 2)):
            about = max(round(float(count)), 1)
            yield Note(
                event, f"about {about:,} of {cells:,.0f} imputed cells {cause}; {remedy}", {"cells": about}
            )


def _held_at_zero(evidence: Evidence, name: str, explained: Collection[str]) -> Iterator[Note]:
    plan, draw, coefficients = evidence.plan, evidence.draws[name], evidence.coefficients(name)
    if "held_at_zero" not in draw.events or coefficients is None or plan.survey:
        return
    # Gates, derived columns and fit_where make columns constant or redundant by design.
    gate = set(plan.rules[name].sources)
    expected = gate.union(explained, plan.fit_where.columns if plan.fit_where else ())
    for other, rule in plan.rules.items():
        if rule.derive or gate.intersection(rule.sources):
            expected.update([other, *rule.sources])
    held = [
        evidence.slot_names[slot]
        for slot in draw.slots[1:][~coefficients[:, 1:].any(axis=0)]
        # A slot that is constant in the gaps too has no effect to miss.
        if expected.isdisjoint(evidence.slot_sources[slot]) and np.ptp(evidence.slot_values(slot)) > 0
    ]
    if held:
        yield Note(
            "held_at_zero",
            f"predictors were held at zero, being constant or redundant where it is observed "
            f"({listed(held)}); exclude them if they repeat others, and otherwise collect rows that show "
            "their effect",
            {"terms": held},
        )


def _sparse_levels(evidence: Evidence, name: str) -> Iterator[Note]:
    counts = evidence.plan.margins[name].counts
    # Among many levels each has a small share, which is no fault.
    enough = min(
        max(_SPARSE_ROWS, len(evidence.draws[name].slots)),
        counts.sum() * min(_NOTABLE, 0.2 / max(len(counts), 1)),
    )
    sparse = [
        code
        for code in np.flatnonzero(counts < max(enough, FEWEST_SHOWN)).tolist()
        if code != evidence.plan.rules[name].otherwise
    ]
    if sparse:
        labels = [(evidence.label(name, code), counts[code]) for code in sparse]
        named = listed(
            f"unnamed ones with under {FEWEST_SHOWN} rows" if label == RARE else f"{label!r} with {count}"
            for label, count in labels
        )
        yield Note(
            "sparse_levels",
            f"{len(sparse):,} of {len(counts):,} levels are sparse, with too few observed rows to model "
            f"({named}); merge levels if that keeps their meaning",
            {"levels": [label for label, _ in labels]},
        )


def _unstable_thresholds(evidence: Evidence, name: str) -> Iterator[Note]:
    draw, model, noise = evidence.draws[name], evidence.last_model(name), []
    method, codes = method_named(draw.method), draw.codes
    if not method.ordered or len(codes) < 3:
        return
    for log, places in evidence.updates(name):
        recent = places[-10:]
        if len(same := recent[[log["models"][number] == model for number in log["model"][recent]]]):
            moved = method.width_errors(Vectors(log, "fitted")[same], Vectors(log, "drawn")[same], len(codes))
            if moved is None:
                return
            noise.append(moved)
    deviations = np.concatenate(noise)
    errors = np.sqrt(np.square(deviations).mean(axis=0))
    if errors.max() > _UNSTABLE * (1 + 2 / len(deviations) ** 0.5):
        level = evidence.label(name, codes[errors.argmax() + 1])
        yield Note(
            "unstable_thresholds",
            f"the thresholds around level {level!r} are unstable from draw to draw, as few rows hold them "
            "apart; merge it with a neighbour",
            {"level": level},
        )


def _outside_range(evidence: Evidence, name: str) -> Iterator[Note]:
    target, values = evidence.plan.steps[name].target, evidence.drawn_values(name)
    meant = target.delta or target.shift or evidence.plan.rules[name].censored
    if target.column.categorical or meant or not len(values):
        return
    low, high = target.margin.quantiles[[0, -1]]
    # Draws from the right model pass the extremes of n observed values about 2 / n of the time.
    usual = _NOTABLE + 8 / target.margin.observed
    share = np.mean((values < low) | (values > high))
    remedy, facts = "use pmm, or set bounds", {"share": float(share)}
    if share > usual + 3 * (usual / len(values)) ** 0.5:
        yield Note(
            "outside_range", f"{share:.0%} of imputed values lie outside the observed range; {remedy}", facts
        )
    elif target.margin.observed >= 100 and (
        max(low - evidence.last(name, "min").min(), evidence.last(name, "max").max() - high) > high - low
    ):
        yield Note(
            "outside_range",
            f"some imputed values lie outside the observed range by more than its width; {remedy}",
            facts,
        )


def _identical(evidence: Evidence, name: str) -> Iterator[Note]:
    margin, same = evidence.plan.margins[name], evidence.last(name, "min") == evidence.last(name, "max")
    if same.mean() > 0.5:
        counts = margin.counts if len(margin.counts) else np.unique(margin.quantiles, return_counts=True)[1]
        cells = evidence.last(name, "cells").min()
        if cells >= FEWEST_SHOWN and (counts.max() / counts.sum()) ** cells < 1e-4:
            yield Note(
                "identical_draws",
                f"the draws are identical for all {cells:,} cells, so they carry no uncertainty; "
                "look for a predictor that gives it away, or for gaps that lie beyond the observed rows",
                {"cells": int(cells)},
            )
