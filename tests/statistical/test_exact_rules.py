"""Rules that a table keeps are found and kept, and the values drawn under them are those that were hidden."""

import numpy as np
import pandas as pd
import pytest

import micefleet
from tests.ruled_tables import LAWS, drawn, value


def rules_of(run):
    notes = (note for column in run.manifest["columns"] for note in column["notes"])
    return sorted(note["values"]["label"] for note in notes if note["code"] == "rule")


def assert_kept(law, table, completed):
    assert not completed.isna().any().any()
    assert ((completed == table) | table.isna()).all().all()
    for condition in law.holds:
        assert value(completed, condition).all(), condition


@pytest.mark.parametrize("name", LAWS)
def test_a_rule_is_found_and_kept_and_the_values_are_right(name):
    law, table = drawn(name, 4000)
    run = micefleet.impute(table, m=2, sweeps=10)
    assert rules_of(run) == law.found
    completed, rows = [run.complete(0), run.complete(1)], table.isna().any(axis=1)
    for each in completed:
        assert_kept(law, table, each)
    for formula in law.means:
        errors = sum(value(each, formula).astype(float) for each in completed) / 2
        errors = (errors - value(law.full, formula).astype(float))[rows]
        # The standard error leaves out the doubt about the model, which adds about a third.
        assert abs(errors.mean()) <= 4.5 * errors.sem() + 1e-9, formula
    assert all(label in run.summary() for label in law.found)


@pytest.mark.parametrize("name", LAWS)
def test_new_rows_keep_the_rules_and_a_run_can_be_examined(name):
    law, table = drawn(name, 2500)
    run = micefleet.impute(table[:2000], m=1, sweeps=3, discover=["rules"])
    applied = run.apply(table[2000:])
    both = pd.concat([run.complete(0), applied.complete(0)])
    # New rows may show the county of a town for which training had none.
    known = both.town.isin(table[:2000].dropna().town) if name == "places" else slice(None)
    assert_kept(law, table[known], both[known])
    assert "broke the rule" not in applied.summary()
    assert "rules_unmet" not in [finding.code for finding in run.diagnostics().findings]
    assert "keeps the rule" in run.report()
    assert set(run.audit().rules.explode().dropna()) == set(law.found) - {"again == z"}


@pytest.mark.parametrize(
    "name", ["subtotals", "rounded_shares", "places", "three_dates", "partly_observed_one_hot"]
)
def test_pinning_what_was_found_gives_the_same_tables(name):
    _, table = drawn(name, 1500)
    found = micefleet.impute(table, m=1, sweeps=2)
    labels = found._stored.plan.found
    pinned = micefleet.impute(table, m=1, sweeps=2, discover=[], pin=labels[::-1])
    pd.testing.assert_frame_equal(pinned.complete(0), found.complete(0), check_exact=True)


@pytest.mark.parametrize("name", ["product_in_a_difference", "places", "partly_observed_one_hot"])
def test_a_continued_run_of_several_blocks_is_the_uninterrupted_one(name, tmp_path):
    law, table = drawn(name, 1500)
    settings = {"m": 1, "block_rows": 400, "discover": ["rules"]}
    micefleet.impute(table, tmp_path / "short", sweeps=1, **settings)
    longer = micefleet.impute(
        table, tmp_path / "long", sweeps=3, continue_from=tmp_path / "short", **settings
    )
    pd.testing.assert_frame_equal(
        longer.complete(0), micefleet.impute(table, sweeps=3, **settings).complete(0)
    )
    assert_kept(law, table, longer.complete(0))


def test_one_exception_outside_the_sample_bars_a_rule_unless_it_is_pinned():
    law, table = drawn("small_counts", 60_000)
    row = table.dropna().index[7]
    table.loc[row, "children"] += 1
    settings = {"m": 1, "sweeps": 1}
    assert law.found[0] not in rules_of(micefleet.impute(table, discover=["rules"], **settings))
    run = micefleet.impute(table, discover=[], pin=law.found, **settings)
    assert list(np.flatnonzero(~value(run.complete(0), law.holds[0]))) == [row]
    assert f"1 row broke the rule {law.found[0]}" in run.summary()


def test_an_ignored_rule_is_not_found_in_another_form():
    law, table = drawn("small_counts", 1000)
    assert rules_of(micefleet.impute(table, m=1, sweeps=1, ignore=law.found)) == []


@pytest.mark.parametrize(
    "given", [{"method": "norm"}, {"delta": 1}, {"predictors": ["z"]}, {"exclude": ["z"]}]
)
def test_a_model_that_the_user_shaped_is_kept(given):
    law, table = drawn("small_counts", 1000)
    run = micefleet.impute(table, m=1, sweeps=1, columns={"children": given})
    assert (
        law.found[0] not in rules_of(run)
        and run.audit(column="children").cells[0] == table.children.isna().sum()
    )


def test_held_out_rows_do_not_decide_a_rule():
    law, table = drawn("small_counts", 1000)
    table = table.assign(test=table.index >= 900)
    table.loc[table.test, "children"] += 1
    run = micefleet.impute(table, m=1, sweeps=1, fit_where="not test")
    assert rules_of(run) == law.found and f"{len(table[900:].dropna())} rows broke the rule" in run.summary()


def test_new_rows_that_break_a_rule_or_bring_a_new_level():
    law, table = drawn("price_list", 2000)
    new = law.full[:4].assign(
        item=["i0", "i0", "novel", "novel"], price=[99, np.nan, np.nan, np.nan], count=2
    )
    new["due"] = [np.nan, np.nan, np.nan, 11]
    applied = micefleet.impute(table, m=1, sweeps=2).apply(new)
    completed = applied.complete(0)
    assert completed.price[[0, 1, 3]].tolist() == [99, 1.5, 5.5] and completed.price[2] > 0
    assert (completed.due == 2 * completed.price).all()
    assert "1 row broke the rule price == lookup(item)" in applied.summary()


def test_a_declared_total_restricts_parts_that_are_missing_together():
    law, table = drawn("small_counts", 1500)
    run = micefleet.impute(
        table, m=1, sweeps=3, discover=[], columns={"children": {"derive": "boys + girls"}}
    )
    assert_kept(law, table, run.complete(0))


def test_an_observed_recoding_restricts_its_source():
    rng = np.random.default_rng(0)
    age = pd.Series(rng.integers(18, 90, 1000))
    table = pd.DataFrame({"age": age.mask(rng.random(1000) < 0.3), "decade": age // 10})
    completed = micefleet.impute(table, m=1, sweeps=2, columns={"decade": {"derive": "age // 10"}}).complete(
        0
    )
    assert (completed.age // 10 == completed.decade).all()


def test_a_ratio_that_has_no_value_is_imputed():
    rng = np.random.default_rng(0)
    shown = pd.Series(rng.poisson(30, 2000) * (rng.random(2000) < 0.9))
    table = pd.DataFrame({"shown": shown, "clicks": rng.binomial(shown, rng.beta(2, 4, 2000))})
    table["rate"] = (table.clicks / shown).round(3).mask(rng.random(2000) < 0.2)
    completed = micefleet.impute(table, m=1, sweeps=2).complete(0)
    assert completed.rate.between(0, 1).all()
    assert (completed.rate - table.clicks / shown)[shown > 0].abs().max() < 0.00051


@pytest.mark.parametrize("otherwise", [None, 0])
@pytest.mark.parametrize("derived", [False, True])
def test_gates_three_deep_open_in_turn(otherwise, derived):
    rng = np.random.default_rng(0)
    works, hours, paid = rng.random(3000) < 0.7, rng.integers(5, 60, 3000), rng.random(3000) < 0.5
    long, closed = works & (hours > 40), np.nan if otherwise is None else 0
    truth = pd.DataFrame(
        {
            "works": works * 1.0,
            "hours": np.where(works, hours, closed),
            "paid": np.where(long, paid + 1, closed),
            "bonus": np.where(long & paid, rng.gamma(4, 50, 3000), closed),
        }
    )
    table = truth.mask(rng.random(truth.shape) < 0.15).mask(pd.Series(rng.random(3000) < 0.15), axis=0)
    gates = {"hours": "works == 1", "paid": "extra > 0" if derived else "hours > 40", "bonus": "paid == 2"}
    columns = {name: {"only_where": gate, "otherwise": otherwise} for name, gate in gates.items()}
    if derived:
        table["extra"], columns["extra"] = np.nan, {"derive": "hours - 40"}
    run = micefleet.impute(table, m=2, sweeps=8, columns=columns)
    for completed in (run.complete(0), run.complete(1)):
        assert ((completed.hours > 0) == (completed.works == 1)).all()
        assert ((completed.paid > 0) == (completed.hours > 40)).all()
        assert ((completed.bonus > 0) == (completed.paid == 2)).all()
        assert (completed.bonus > 0).mean() == pytest.approx((truth.bonus > 0).mean(), abs=0.025)
