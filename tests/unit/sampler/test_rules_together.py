"""Gates, bounds and equations where they meet, or where few observed values can keep them."""

import numpy as np
import pandas as pd
import pytest

import micefleet
from micefleet.diagnostics.findings import _finding
from micefleet.notes import Note

ROWS = 200


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def completions(table, columns, **settings):
    """Of the table, and of its rows as new ones."""
    run = micefleet.impute(table, m=2, sweeps=1, columns=columns, **settings)
    assert "rules_unmet" not in [finding.code for finding in run.diagnostics().findings]
    return [each.complete(number) for each in (run, run.apply(table)) for number in range(2)]


def hidden(table, rng, share=0.3):
    return table.mask(rng.random(table.shape) < share)


def test_a_chain_of_bounds_holds_from_the_start(rng):
    table = pd.DataFrame(np.sort(rng.exponential(size=(ROWS, 4))) * rng.lognormal(0, 2, (ROWS, 1)))
    table = hidden(table.set_axis(list("abcd"), axis=1), rng, 0.5)
    bounds = {"a": (None, "b"), "b": (None, None), "c": ("b", "d"), "d": (None, None)}
    columns = {
        name: {"method": "sample", "bounds": own if any(own) else None} for name, own in bounds.items()
    }
    for completed in completions(table, columns, discover=[]):
        assert (np.diff(completed) >= 0).all()


def test_a_part_that_is_solved_for_stays_under_the_column_that_it_bounds(rng):
    a, b = rng.lognormal(size=(2, ROWS))
    table = pd.DataFrame({"a": a, "b": b, "total": a + b, "cap": a * rng.uniform(1, 1.2, ROWS)})
    # Too few rows show both parts for their shares to be modelled.
    table.loc[3:, "a"], table.loc[20:, "b"] = np.nan, np.nan
    columns = {"total": {"derive": "a + b"}, "cap": {"bounds": ["a", None]}, "a": {"kind": "continuous"}}
    for completed in completions(table, columns):
        assert np.allclose(completed.a + completed.b, completed.total)
        assert (completed.a <= completed.cap).all()


@pytest.mark.parametrize("formula", ["x + y", "x * y"])
@pytest.mark.parametrize("missing", [["y"], ["x", "y"]])
def test_a_declared_equation_outranks_a_sign_that_was_only_observed(rng, formula, missing):
    table = pd.DataFrame({"x": rng.normal(50, 5, ROWS), "y": rng.exponential(size=ROWS)})
    table.loc[0, "y"] = -100
    table["z"] = table.eval(formula)
    table.loc[0, missing] = np.nan
    for completed in completions(table, {"z": {"derive": formula}}):
        assert np.allclose(completed.eval(formula), completed.z)
        assert completed.x[0] > 0 > completed.y[0]


@pytest.mark.parametrize("formula", ["2.2 * x", "2.2 * x * y"])
def test_an_equation_holds_through_a_rounded_column(rng, formula):
    table = pd.DataFrame(rng.normal(50, 10, (ROWS, 2)), columns=["x", "y"])
    table["rounded"] = table.eval(formula).round(1)
    table["total"] = table.rounded + table.y
    for completed in completions(hidden(table, rng), {"total": {"derive": "rounded + y"}}):
        assert np.allclose(completed.rounded + completed.y, completed.total, rtol=1e-8)
        assert (completed.eval(formula) - completed.rounded).abs().max() < 0.051


def test_an_answer_opens_its_gate_with_a_value_that_was_never_observed(rng):
    table = pd.DataFrame({"age": rng.normal(50, 10, ROWS), "x": rng.normal(size=ROWS)})
    table["smoker"] = pd.Categorical(["no"] * ROWS, ["no", "yes"])
    table["pension"] = table["packs"] = np.nan
    table.loc[:19, ["age", "smoker"]] = np.nan
    table.loc[:9, ["pension", "packs"]] = rng.lognormal(size=(10, 2))
    columns = {
        "pension": {"only_where": "age > 100", "kind": "continuous"},
        "packs": {"only_where": "smoker == 'yes'", "kind": "continuous"},
    }
    for completed in completions(table, columns):
        assert (completed.age > 100).tolist() == (table.index < 10).tolist()
        assert (completed.smoker == "yes").tolist() == (table.index < 10).tolist()


def test_an_answer_that_training_never_saw_opens_its_gate(rng):
    table = pd.DataFrame({"x": rng.normal(size=ROWS), "y": rng.normal(size=ROWS)})
    table["pain"] = pd.Categorical(np.where(table.x > 1, "mild", "none"), ["none", "mild", "bad"])
    run = micefleet.impute(table, m=1, columns={"pain": {"only_where": "x > 1", "otherwise": "none"}})
    new = table.assign(x=np.nan, pain=pd.Categorical(["bad"] * ROWS, table.pain.cat.categories))
    assert (run.apply(new).complete(0).x > 1).all()


def test_a_zero_that_may_be_an_answer_cancels_no_other_rule(rng):
    table = pd.DataFrame({"visits": 1.0 + rng.poisson(3, ROWS), "x": rng.normal(size=ROWS)})
    table["cost"] = rng.lognormal(size=ROWS)
    table["late"] = rng.poisson(1, ROWS)
    table.loc[::2, "visits"], table.loc[::4, "cost"] = np.nan, np.nan
    columns = {name: {"only_where": "visits > 0", "otherwise": 0} for name in ("cost", "late")}
    for completed in completions(table, columns | {"visits": {"kind": "count"}}):
        assert set(completed.visits) <= set(table.visits)


def test_a_finding_about_a_share_names_a_column_of_the_table(rng):
    table = pd.DataFrame(rng.lognormal(size=(ROWS, 2)), columns=["a", "b"])
    table["total"] = table.a + table.b
    evidence = micefleet.impute(hidden(table, rng), m=2, sweeps=2)._evidence
    (share,) = evidence.plan.moves
    finding = _finding(evidence, share, Note("not_converged", "it drifts"))
    assert finding.column in ("a", "b")
    assert share in finding.message


def test_a_drawn_bound_gives_way_to_an_observed_one(rng):
    a = rng.lognormal(3, 1, ROWS)
    table = pd.DataFrame({"a": a, "b": a + 1 + rng.random(ROWS), "c": a + 3 + rng.random(ROWS)})
    table.loc[::2, ["a", "b"]] = np.nan
    columns = {"a": {"method": "sample"}, "b": {"bounds": ["a + 1", None]}, "c": {"bounds": ["b + 1", None]}}
    for completed in completions(table, columns, discover=[]):
        assert (np.diff(completed) >= 1 - 1e-9).all()


def test_a_drawn_bound_gives_way_to_an_equation(rng):
    table = pd.DataFrame(rng.uniform(10, 20, (ROWS, 2)), columns=["least", "y"])
    table["x"] = table.least + rng.exponential(5, ROWS)
    table["total"] = table.x + table.y
    table.loc[0] = np.nan, np.nan, np.nan, 15
    columns = {"x": {"bounds": ["least", None]}, "y": {"bounds": [10, None]}, "total": {"derive": "x + y"}}
    for completed in completions(table, columns):
        assert np.allclose(completed.x + completed.y, completed.total)
        assert (completed.x >= completed.least).all() and (completed.y >= 10).all()
