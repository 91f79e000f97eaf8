"""Random tables and settings, through all that a run offers.

MICEFLEET_CASES sets how many, and MICEFLEET_FIRST_SEED the first. To repeat a failure, give 1 and its seed.
"""

import json
import os
import traceback
from collections import Counter

import numpy as np
import pytest
from pandas.testing import assert_series_equal

import micefleet
from tests.random_cases import random_case

CASES = int(os.environ.get("MICEFLEET_CASES", "30"))
FIRST_SEED = int(os.environ.get("MICEFLEET_FIRST_SEED", "0"))
#: The most that each step may refuse. A column of a tiny table can be empty, or a term constant.
MOST_REFUSED = {"impute": 0.1, "pool": 0.05}


def answered_behind(case, given, source):
    """The rows in which an observed answer proves the level that opens a gate on `source`."""
    proven = given[source].isna() & False
    for name, gate in case.gates.items():
        if gate.source == source:
            answered = given[name].notna() & (given[name] != gate.otherwise).fillna(True)
            proven |= answered.astype(bool) | answered_behind(case, given, name)
    return proven


def check_cells(case, run, given, completed):
    assert list(completed) == list(given)
    for name, kind in case.kinds.items():
        seen = given[name].notna()
        assert_series_equal(completed[name][seen], given[name][seen], check_exact=True)
        drawn, known = completed[name][~seen].dropna(), case.table[name].dropna()
        if not run.schema[name].modelled:
            assert kind == "id" or known.empty or name.startswith("town"), f"{name} is carried through"
            assert drawn.empty, f"{name} is carried through, yet was filled"
        elif name not in case.gates:
            assert completed[name].notna().all(), f"{name} still has gaps"
        if kind == "continuous":
            assert np.isfinite(drawn).all(), f"{name} is not finite"
        elif kind == "count":
            assert (drawn >= 0).all(), f"{name} is a negative count"
        elif name.startswith("day"):
            assert (drawn == drawn.dt.normalize()).all(), f"{name} has a time of day"
        elif kind in ("binary", "ordinal", "nominal"):
            legal = {*known, case.gates[name].otherwise} if name in case.gates else set(known)
            free = drawn[~answered_behind(case, given, name)[drawn.index]]
            assert set(free) <= legal, f"{name} has a level that was never observed"


def check_gates(case, given, completed):
    for name, gate in case.gates.items():
        gaps, cells, is_open = given[name].isna(), completed[name], gate.is_open(completed)
        shut = cells.isna() if gate.otherwise is None else (cells == gate.otherwise).fillna(False)
        assert cells[gaps & is_open].notna().all(), f"{name} has gaps inside its gate"
        assert shut[gaps & ~is_open].all(), f"{name} was filled outside its gate"
        assert shut[~gaps & ~is_open].all(), f"an observed {name} was left outside its gate"


def check_bounds(case, given, completed):
    for name, (low, high) in case.bounds.items():
        chosen = given[name].isna() | (given[low].isna() if isinstance(low, str) else False)
        if name in case.gates:
            chosen &= case.gates[name].is_open(completed)
        cells = completed[name].astype(float)
        assert (cells >= (completed[low] if isinstance(low, str) else low))[chosen].all(), (
            f"{name} is too low"
        )
        assert high is None or (cells <= high)[chosen].all(), f"{name} is too high"


def check_censored(case, given, completed):
    if "limit" in given:
        name = case.regression[1]
        assert not (completed[name] > given.limit)[given[name].isna()].any(), f"{name} is above its limit"


def check_derived(case, given, completed):
    for name, (_, compute) in case.derived.items():
        holds = np.isclose(completed[name], compute(completed), rtol=1e-6, atol=1e-6)
        assert holds[given[name].isna()].all(), f"{name} was not derived"
        assert holds.all(), f"the sources of an observed {name} do not give it"


def check_tables(case, run, given):
    for imputation in range(run.m):
        completed = run.complete(imputation)
        check_cells(case, run, given, completed)
        for check in (check_gates, check_bounds, check_censored, check_derived):
            check(case, given, completed)


def check_pooled(case, run):
    outcome, predictor = case.regression
    pooled = run.pool(f"{outcome} ~ {predictor}", survey=False)
    tables = [run.complete(imputation) for imputation in range(run.m)]
    slopes = [np.polyfit(table[predictor], table[outcome], 1)[0] for table in tables]
    assert pooled.estimate.iloc[1] == pytest.approx(np.mean(slopes), rel=1e-5, abs=1e-8)
    assert pooled.std_error.iloc[1] >= np.std(slopes, ddof=1) - 1e-8


def check_diagnostics(case, run):
    findings, page = run.diagnostics().findings, run.report()
    json.dumps([each.values for each in findings], allow_nan=False)
    assert {each.column for each in findings} <= {*case.table, None}
    assert 'id="verdict"' in page
    assert all(each.code in page for each in findings)


def attempt(case, folder):
    """The step that refused the case and why, if any did."""
    try:
        run = micefleet.impute(case.table, folder if case.seed % 4 == 0 else None, **case.settings)
    except micefleet.InputError as error:
        return "impute", str(error)
    check_diagnostics(case, run)
    assert (verified := run.verify()).ok, verified.problems
    applied = run.apply(case.new_rows)
    check_tables(case, run, case.table)
    check_tables(case, applied, case.new_rows)
    try:
        check_pooled(case, run)
    except micefleet.InputError as error:
        return "pool", str(error)
    return None


@pytest.mark.timeout(120 + 20 * CASES)
@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::micefleet.PoolingWarning")
def test_random_runs_keep_every_rule(tmp_path):
    failures, refusals = {}, Counter()
    for seed in range(FIRST_SEED, FIRST_SEED + CASES):
        try:
            refusal = attempt(random_case(seed), tmp_path / str(seed))
        except Exception as error:
            failures[seed] = f"seed {seed}: {type(error).__name__}: {str(error).strip().splitlines()[:1]}"
            print(f"seed {seed} failed:\n{traceback.format_exc()}")
            continue
        if refusal:
            refusals[refusal[0]] += 1
            print(f"seed {seed} was refused by {': '.join(refusal)}")
    if failures:
        pytest.fail(
            "\n".join([f"{len(failures)} of {CASES} cases failed", *failures.values()]), pytrace=False
        )
    for step, share in MOST_REFUSED.items():
        assert refusals[step] <= share * CASES, f"{step} refused {refusals[step]} of {CASES} cases"
