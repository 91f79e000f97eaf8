"""The gates that a finished run must pass.

Their messages go into alerts, so they name columns and give shares, and never a value or a level.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from micefleet.errors import counted, listed
from micefleet.orchestration.ledger import Entry
from micefleet.orchestration.readings import moved_share
from micefleet.settings.job import Action, Drift, Job, MissingInformation, MissingRateJump, RowJump, UniqueKey

# With no key, how much more of the rows may repeat than on any earlier night, before chance is allowed for.
_MORE_REPEATS = 0.1
_FEWEST_DISTINCT = 20


@dataclass(frozen=True)
class Gate:
    name: str
    action: Action
    passed: bool
    detail: str
    #: Of a breach that can last from night to night, what it is. The same signs do not alert again.
    signs: tuple[str, ...] = ()


def judge(
    job: Job,
    diagnostics: Any,
    pooled: Mapping[str, Sequence[Mapping[str, Any]]],
    tonight: Entry,
    earlier: Sequence[Entry],
) -> list[Gate]:
    """The outcome of every gate that is not off. Nights are as the ledger has them, the newest first."""
    checks = job.checks
    signs = dict.fromkeys(
        each.code if each.column is None else f"{each.code} in {each.column!r}"
        for each in diagnostics.findings
    )
    doubted = [name for name, terms in pooled.items() if any(term.get("warning") for term in terms)]
    # With fixed sweeps a false alarm cannot be cleared by sweeping on, and would cost a night.
    on_drift = checks.convergence or ("fail" if job.sweeps == "auto" else "warn")
    agreed = f"the chains are {'' if diagnostics.converged else 'not '}shown to have converged"
    empty = f"{listed(map(repr, tonight['unfilled']))}: no observed value to impute from"
    gates = [
        Gate("convergence", on_drift, diagnostics.converged, agreed, (tonight["models"],)),
        Gate("findings", checks.findings, not signs, listed(signs) or "none", tuple(signs)),
        _missing_information(checks.missing_information, pooled),
        Gate(
            "analysis",
            checks.analysis,
            not doubted,
            listed(f"{name!r}: {pooled[name][0]['warning'].rstrip('.')}" for name in doubted) or "no warning",
            tuple(doubted),
        ),
        Gate("unfilled", checks.unfilled, not tonight["unfilled"], empty if tonight["unfilled"] else "none"),
        _unique_key(checks.unique_key, tonight, earlier),
        _row_jump(checks.row_jump, tonight["rows"], earlier),
        _missing_rate_jump(checks.missing_rate_jump, tonight["missing_rates"], earlier),
        _drift(checks.drift, tonight["distributions"], earlier),
    ]
    return [gate for gate in gates if gate.action != "off"]


def breaches(gates: Iterable[Gate], action: Action) -> str:
    return "; ".join(
        f"{gate.name} ({gate.detail})" for gate in gates if not gate.passed and gate.action == action
    )


def lasting_signs(gates: Iterable[Gate]) -> dict[str, list[str]]:
    return {gate.name: list(gate.signs) for gate in gates if not gate.passed and gate.signs}


def news(gates: Iterable[Gate], last_night: Entry) -> list[Gate]:
    """Without the breaches that the night before was published with."""
    known = last_night.get("signs", {})
    return [gate for gate in gates if not (gate.signs and set(gate.signs) <= set(known.get(gate.name, ())))]


def _missing_information(
    limit: MissingInformation, pooled: Mapping[str, Sequence[Mapping[str, Any]]]
) -> Gate:
    greatest = {name: max((term["fmi"] or 0 for term in terms), default=0) for name, terms in pooled.items()}
    over = {name: f"{fmi:.2f} in {name!r}" for name, fmi in greatest.items() if fmi > limit.max}
    within = f"at most {max(greatest.values()):.2f}" if greatest else "no analysis to judge"
    detail = f"{listed(over.values())}, above {limit.max:g}" if over else within
    return Gate("missing_information", limit.action, not over, detail, tuple(over))


def _unique_key(limit: UniqueKey, tonight: Entry, earlier: Sequence[Entry]) -> Gate:
    found = tonight["repeats"]
    if limit.columns or not found["share"]:
        repeated = round(found["share"] * tonight["rows"])
        what = f"the {listed(map(repr, limit.columns))} of " if limit.columns else ""
        return Gate(
            "unique_key", limit.action, not repeated, f"{counted(repeated, 'row')} with {what}another"
        )
    detail, passed = f"{found['share']:.1%} of the rows repeat another", True
    if found["times"] > 1 and found["distinct"] >= _FEWEST_DISTINCT:
        detail, passed = f"every row is there {found['times']} times", False
    # A table of few distinct rows repeats more of them as it grows, so only nights with few repeats count.
    elif before := [night["repeats"]["share"] for night in earlier if "repeats" in night]:
        most = max(before)
        passed = found["share"] <= 2 * most + _MORE_REPEATS + 2 * tonight["rows"] ** -0.5
        detail += f", against at most {most:.1%} before"
    return Gate("unique_key", limit.action, passed, detail)


def _row_jump(limit: RowJump, rows: int, earlier: Sequence[Entry]) -> Gate:
    before = [night["rows"] for night in earlier[: limit.nights]] or [rows]
    passed = min(before) / (1 + limit.max) <= rows <= max(before) * (1 + limit.max)
    against = f" against {min(before):,} to {max(before):,} before" * bool(earlier)
    return Gate("row_jump", limit.action, passed, f"{counted(rows, 'row')}{against}")


def _missing_rate_jump(limit: MissingRateJump, rates: Mapping[str, float], earlier: Sequence[Entry]) -> Gate:
    jumps, nights = [], [night["missing_rates"] for night in earlier[: limit.nights]]
    for name, rate in rates.items():
        # A night on which the column was empty says nothing of its usual rate.
        before = [night[name] for night in nights if night.get(name, 1) < 1 or night.get(name) == rate]
        if before and round(max(min(before) - rate, rate - max(before)), 12) > limit.max:
            jumps.append(
                f"{name!r} is {rate:.1%} missing against {min(before):.1%} to {max(before):.1%} before"
            )
    detail = listed(jumps) or f"earlier nights compared: {len(nights)}"
    return Gate("missing_rate_jump", limit.action, not jumps, detail)


def _drift(limit: Drift, distributions: Mapping[str, Any], earlier: Sequence[Entry]) -> Gate:
    moved, nights = [], [night.get("distributions", {}) for night in earlier[: limit.nights]]
    for name, own in distributions.items():
        shares = (moved_share(own, night[name]) for night in nights if name in night)
        if (least := min((share for share in shares if share is not None), default=0)) > limit.max:
            moved.append(f"at least {least:.0%} of the values of {name!r} have moved")
    return Gate("drift", limit.action, not moved, listed(moved) or f"earlier nights compared: {len(nights)}")
