from types import SimpleNamespace

import pandas as pd
import pytest

from micefleet.demo import clinic_table
from micefleet.orchestration.contract import ContractBroken, check_contract, column_types
from micefleet.orchestration.gates import breaches, judge
from micefleet.settings import Settings
from micefleet.settings.job import Checks, Contract, Job
from micefleet.tables import open_source, profile

TABLE = clinic_table(200)
TYPES = dict.fromkeys(["patient", "clinic", "smoker", "pain"], "text") | dict.fromkeys(
    ["age", "bmi", "sbp"], "number"
)
CLEAN = SimpleNamespace(converged=True, findings=[])


def night(rates, rows=100):
    plain = {"models": "fit", "unfilled": [], "distributions": {}, "repeats": {"share": 0}}
    return plain | {"missing_rates": rates, "rows": rows}


def schema_of(table):
    return profile(open_source(table, Settings(), map), Settings(), map)


def test_types_are_told_apart():
    table = pd.DataFrame(
        {"flag": [True, False], "day": pd.to_datetime(["2027-01-01", None]), "list": [[1], [2]]}
    )
    assert column_types(schema_of(table)) == {"flag": "boolean", "day": "datetime", "list": "other"}


@pytest.mark.parametrize(
    "table",
    [
        TABLE[TABLE.columns[::-1]],
        TABLE.assign(age=TABLE.age / 2, clinic=TABLE.clinic.astype(str)),
        TABLE.assign(age=TABLE.age % 2),
        TABLE.assign(patient=TABLE.patient.mask(TABLE.age > 80)),
        TABLE.assign(bmi=None),
    ],
    ids=["order", "storage", "kind", "gaps in an id", "an empty column"],
)
def test_ordinary_variation_meets_the_contract(table):
    assert check_contract(Contract(columns=TYPES, min_rows=200), schema_of(table)) is None


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (TABLE.drop(columns="bmi"), "lacks 'bmi'"),
        (TABLE.assign(ward=1), "unlisted 'ward'"),
        (TABLE.assign(age="old"), "'age' is text and not number"),
        (TABLE.assign(patient=range(200)), "'patient' is number and not text"),
        (TABLE[:199], "199 rows, fewer than min_rows"),
        (TABLE[:9].rename(columns={"bmi": "BMI"}), "9 rows.*lacks 'bmi'.*unlisted 'BMI'"),
    ],
)
def test_breaches_are_named(table, cause):
    with pytest.raises(ContractBroken, match=cause):
        check_contract(Contract(columns=TYPES, min_rows=200), schema_of(table))


def test_new_columns_can_be_allowed():
    assert check_contract(Contract(columns={"age": "any"}, allow_new_columns=True), schema_of(TABLE)) is None


def test_a_row_taken_for_the_header_is_not_repeated():
    with pytest.raises(ContractBroken) as breach:
        check_contract(Contract(columns=TYPES), schema_of(pd.DataFrame({"Jane Roe": ["a", "b"]})))
    assert "Jane" not in str(breach.value)


def test_each_gate_fails_warns_or_is_off():
    finding = SimpleNamespace(column="pain", code="sparse_levels", message="Level 'severe' is rare.")
    evidence = (
        SimpleNamespace(converged=False, findings=[finding] * 2),
        {"main": [{"fmi": 0.1}, {"fmi": 0.8}]},
    )
    gates = judge(Job(), *evidence, night({"bmi": 0.5}), [night({"bmi": 0.1})])
    assert breaches(gates, "fail") == "convergence (the chains are not shown to have converged)"
    assert breaches(judge(Job(sweeps=5), *evidence, night({}), []), "fail") == ""
    assert breaches(gates, "warn") == (
        "findings (sparse_levels in 'pain'); missing_information (0.80 in 'main', above 0.7); "
        "missing_rate_jump ('bmi' is 50.0% missing against 10.0% to 10.0% before)"
    )
    assert judge(Job(checks=dict.fromkeys(Checks.model_fields, "off")), *evidence, night({}), []) == []


@pytest.mark.parametrize(
    ("rate", "passed"), [(0.09, False), (0.1, True), (0.25, True), (0.4, True), (0.41, False)]
)
def test_a_jump_is_measured_from_the_range_of_earlier_nights(rate, passed):
    earlier = [{"bmi": 0.2}, {"bmi": 0.3}, {}, {"bmi": 1.0}]
    gates = judge(Job(), CLEAN, {}, night({"bmi": rate, "new": 0.9}), list(map(night, earlier)))
    assert [gate.name for gate in gates if not gate.passed] == ["missing_rate_jump"] * (not passed)


@pytest.mark.parametrize(("rows", "passed"), [(66, False), (67, True), (300, True), (301, False)])
def test_a_jump_in_rows(rows, passed):
    gates = judge(Job(), CLEAN, {}, night({}, rows), [night({}, 100), night({}, 200)])
    assert [gate.name for gate in gates if not gate.passed] == ["row_jump"] * (not passed)
