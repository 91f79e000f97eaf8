"""The contract that the input must meet, and the gates that a finished run must pass.

Their messages go into alerts, so they name columns and give shares, and never a value or a level.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pyarrow import types

from micefleet.errors import InputError
from micefleet.schema import Schema
from micefleet.settings import Settings
from micefleet.settings.job import Action, Contract, Job, MissingInformation, MissingRateJump
from micefleet.tables.arrays import plain_type
from micefleet.tables.stripes import saved_layout

_MOST_LISTED = 10
_TYPES = {
    "number": (types.is_integer, types.is_floating, types.is_decimal),
    "text": (types.is_string, types.is_large_string, types.is_string_view),
    "boolean": (types.is_boolean,),
    "datetime": (types.is_temporal,),
}


class ContractBroken(InputError):
    pass


@dataclass(frozen=True)
class Gate:
    name: str
    action: Action
    passed: bool
    detail: str


def column_types(schema: Schema) -> dict[str, str]:
    """The type of each column that has a value. Unlike its kind, it does not vary with a night's values."""
    found = {}
    for field in saved_layout(schema.original["types"]):
        if field.name in schema and schema[field.name].missing < schema.rows:
            fitting = (
                name for name, tests in _TYPES.items() if any(test(plain_type(field.type)) for test in tests)
            )
            found[field.name] = next(fitting, "other")
    return found


def check_contract(contract: Contract, schema: Schema) -> None:
    breaches = []
    if schema.rows < contract.min_rows:
        breaches.append(f"it has {schema.rows:,} rows, fewer than min_rows ({contract.min_rows:,})")
    lacking = [name for name in contract.columns if name not in schema]
    new = [column.name for column in schema.columns if column.name not in contract.columns]
    if lacking:
        breaches.append(f"it lacks {_listed(map(repr, lacking))}")
    # With no name in common the header is probably lost, and the new "names" are someone's row.
    if new and len(lacking) < len(contract.columns) and not contract.allow_new_columns:
        breaches.append(f"it has the unlisted {_listed(map(repr, new))}")
    found = column_types(schema)
    if changed := [
        f"{name!r} is {found[name]} and not {wanted}"
        for name, wanted in contract.columns.items()
        if wanted != "any" and found.get(name, wanted) != wanted
    ]:
        breaches.append(_listed(changed))
    if breaches:
        raise ContractBroken(
            f"The input breaks the contract: {'; '.join(breaches)}; fix the input or the contract."
        )


def check_levels(settings: Settings, schema: Schema) -> None:
    """Reading refuses an undeclared level when fitting, but lets it through when applying earlier models."""
    for column in schema.modelled:
        declared = settings.column(column.name).levels
        if declared and len(column.levels) > len(declared):
            raise ContractBroken(
                f"Column {column.name!r} has a value that is not among its declared levels; "
                "fix the input, or declare it."
            )


def missing_rates(schema: Schema) -> dict[str, float]:
    return {column.name: column.missing / schema.rows for column in schema.columns}


def judge(
    job: Job,
    diagnostics: Any,
    pooled: Mapping[str, Sequence[Mapping[str, Any]]],
    rates: Mapping[str, float],
    earlier_rates: Sequence[Mapping[str, float]],
) -> list[Gate]:
    """The outcome of every gate that is not off."""
    checks = job.checks
    signs = dict.fromkeys(
        each.code if each.column is None else f"{each.code} in {each.column!r}"
        for each in diagnostics.findings
    )
    # With fixed sweeps a false alarm cannot be cleared by sweeping on, and would cost a night.
    on_drift = checks.convergence or ("fail" if job.sweeps == "auto" else "warn")
    agreed = f"the chains are {'' if diagnostics.converged else 'not '}shown to have converged"
    gates = [
        Gate("convergence", on_drift, diagnostics.converged, agreed),
        Gate("findings", checks.findings, not signs, _listed(signs) or "none"),
        _missing_information(checks.missing_information, pooled),
        _missing_rate_jump(checks.missing_rate_jump, rates, earlier_rates),
    ]
    return [gate for gate in gates if gate.action != "off"]


def breaches(gates: Iterable[Gate], action: Action) -> str:
    return "; ".join(
        f"{gate.name} ({gate.detail})" for gate in gates if not gate.passed and gate.action == action
    )


def _missing_information(
    limit: MissingInformation, pooled: Mapping[str, Sequence[Mapping[str, Any]]]
) -> Gate:
    greatest = {name: max((term["fmi"] or 0 for term in terms), default=0) for name, terms in pooled.items()}
    over = [f"{fmi:.2f} in {name!r}" for name, fmi in greatest.items() if fmi > limit.max]
    within = f"at most {max(greatest.values()):.2f}" if greatest else "no analysis to judge"
    detail = f"{_listed(over)}, above {limit.max:g}" if over else within
    return Gate("missing_information", limit.action, not over, detail)


def _missing_rate_jump(
    limit: MissingRateJump, rates: Mapping[str, float], earlier: Sequence[Mapping[str, float]]
) -> Gate:
    jumps = []
    for name, rate in rates.items():
        before = [night[name] for night in earlier if name in night]
        if before and round(max(min(before) - rate, rate - max(before)), 12) > limit.max:
            jumps.append(
                f"{name!r} is {rate:.1%} missing against {min(before):.1%} to {max(before):.1%} before"
            )
    detail = _listed(jumps) or f"earlier nights compared: {len(earlier)}"
    return Gate("missing_rate_jump", limit.action, not jumps, detail)


def _listed(items: Iterable[str]) -> str:
    every = list(items)
    rest = len(every) - _MOST_LISTED
    return ", ".join(every[:_MOST_LISTED]) + (f" and {rest:,} more" if rest > 0 else "")
