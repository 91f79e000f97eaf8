import ast
import json
import re

import numpy as np
import pandas as pd
import pytest

import micefleet
from micefleet.demo import clinic_table
from micefleet.methods import Draw, likelihood
from micefleet.methods.sample import Sample
from micefleet.run import evidence_reader

ROWS = 3_000
SCALE = ["low", "mid", "high"]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x(rng):
    return rng.standard_normal(ROWS)


def gappy(values, share=0.3):
    return pd.Series(values).mask(np.random.default_rng(9).random(len(values)) < share)


def rated(codes, levels=SCALE):
    return pd.Categorical.from_codes(codes, levels, ordered=True)


def signs(columns, y=None, **settings):
    """The messages about `y`, by code."""
    run = micefleet.impute(pd.DataFrame(columns), columns={"y": y or {}}, **{"m": 3} | settings)
    findings = run.diagnostics().findings
    assert all(
        each.message.startswith(f"Column {each.column!r}: ") and "; " in each.message for each in findings
    )
    json.dumps([each.values for each in findings], allow_nan=False)
    assert all(each.values for each in findings)
    return {each.code: each.message for each in findings if each.column == "y"}


@pytest.mark.parametrize("rows", [150, 2_000])
def test_a_clean_table_has_no_findings(rows):
    run = micefleet.impute(clinic_table(rows))
    assert run.diagnostics().converged is True
    assert run.diagnostics().findings == []
    assert run.diagnostics() is run.diagnostics()
    assert repr(run.diagnostics()).endswith("No findings.")


def test_a_table_without_gaps_has_no_findings(x):
    diagnostics = micefleet.impute(pd.DataFrame({"x": x, "y": x**2})).diagnostics()
    assert (diagnostics.converged, diagnostics.findings) == (True, [])


def test_too_few_sweeps_do_not_count_as_converged():
    diagnostics = micefleet.impute(clinic_table(200), m=2, sweeps=1).diagnostics()
    assert diagnostics.converged is False
    assert [(each.column, each.code) for each in diagnostics.findings] == [(None, "too_few_sweeps")]


def test_separation_by_a_number(x, rng):
    found = signs({"z": rng.standard_normal(ROWS), "x": x, "y": gappy(np.where(x > 0, "yes", "no"))})
    assert "chiefly x" in found["separation"]
    assert "extreme_probabilities" in found


def test_separation_in_one_group(x, rng):
    group = rng.choice(["a", "b", "c"], ROWS, p=[0.48, 0.48, 0.04])
    y = np.where((rng.random(ROWS) < 0.4) & (group != "c"), "yes", "no")
    assert "never 'yes' where 'group' is 'c'" in signs({"x": x, "group": group, "y": gappy(y)})["separation"]


def test_ordinal_separation_needs_a_whole_group_at_one_end(x, rng):
    group, codes = rng.random(ROWS) < 0.1, rng.integers(3, size=ROWS)
    assert (
        "always 'high'" in signs({"group": group, "y": gappy(rated(np.where(group, 2, codes)))})["separation"]
    )
    assert "separation" not in signs(
        {"group": group, "y": gappy(rated(np.where(group, codes.clip(1), codes)))}, {"method": "polr"}
    )


def test_a_strong_predictor_or_a_rare_event_is_no_warning(x, rng):
    assert signs({"x": x, "y": gappy(4 * x > rng.logistic(size=ROWS))}) == {}
    assert signs({"x": x, "y": gappy(x - 4 > rng.logistic(size=ROWS))}) == {}


def test_a_sparse_level_makes_thresholds_unstable(x, rng):
    codes = 2 * (x > rng.logistic(size=ROWS))
    y = gappy(rated(codes))
    y[:2] = "mid"
    found = signs({"x": x, "y": y}, sweeps=10)
    assert "'mid' with 2" in found["sparse_levels"]
    assert "'mid'" in found["unstable_thresholds"]


def test_a_rare_nominal_label_is_not_named(x, rng):
    y = gappy(rng.choice(["a", "b", "c"], ROWS))
    y[0] = "Ada Lovelace"
    assert "Ada" not in signs({"x": x, "y": y})["sparse_levels"]


def test_values_outside_the_observed_range(x, rng):
    columns = {"x": x, "y": gappy(rng.exponential(size=ROWS))}
    assert "outside_range" in signs(columns, {"method": "norm"})
    assert signs(columns) == signs(columns, {"method": "norm", "bounds": [0.001, None]}) == {}


def test_recipients_beyond_all_donors(x, rng):
    columns = {"x": x, "y": pd.Series(x + 0.2 * rng.standard_normal(ROWS)).mask(x > 0.5)}
    assert "beyond_donors" in signs(columns)


def test_identical_draws(x, rng):
    assert list(signs({"x": x, "y": gappy(np.ones(ROWS))}, {"kind": "continuous"})) == ["identical_draws"]
    far = np.where(x > 1, 50 + x, x)
    y = pd.Series(far + 0.2 * rng.standard_normal(ROWS)).mask(x > 1)
    assert "identical_draws" in signs({"x": far, "y": y})


def test_a_predictor_held_at_zero(x, rng):
    dose = np.where(rng.random(ROWS) < 0.3, rng.random(ROWS), 0)
    y = pd.Series(x + rng.standard_normal(ROWS)).mask(dose > 0)
    assert "(dose" in signs({"x": x, "dose": dose, "y": y})["held_at_zero"]
    assert "(dose" in signs({"x": x, "dose": dose, "y": (y > 0).mask(y.isna())})["held_at_zero"]


@pytest.mark.parametrize(
    ("category", "barred", "others"),
    [
        ("sex", ["male"], ["female"]),
        ("sex", ["female"], ["male"]),
        ("sex at birth", [True], [False]),
        ("in", [2], [1]),
        ("ward", ["men's", "a\\b"], ["c", "d"]),
        ("ward", ["5'2\""], ["c", "d"]),
    ],
)
def test_a_column_never_observed_at_a_level_is_offered_its_gate(x, rng, category, barred, others):
    group = pd.Series(rng.choice(barred + others, ROWS))
    y = gappy(x + rng.standard_normal(ROWS)).mask(group.isin(barred))
    columns = {"x": x, category: group, "y": y}
    found = signs(columns)
    assert list(found) == ["never_at_level"]
    assert "exclude" not in found["never_at_level"]
    gate = ast.literal_eval(re.search("only_where to (.*), and otherwise", found["never_at_level"])[1])
    run = micefleet.impute(pd.DataFrame(columns), m=2, columns={"y": {"only_where": gate}})
    assert run.complete(0).y.isna().equals(group.isin(barred))
    assert run.diagnostics().findings == []


def test_an_offered_gate_keeps_the_present_one(x, rng):
    sex = pd.Series(rng.choice(["f", "m"], ROWS)).mask(rng.random(ROWS) < 0.1)
    y = gappy(rng.standard_normal(ROWS)).mask((sex == "m") | (x < -1))
    run = micefleet.impute(
        pd.DataFrame({"x": x, "sex": sex, "y": y}), columns={"y": {"only_where": "x >= -1"}}
    )
    assert [each.values for each in run.diagnostics().findings] == [
        {"predictor": "sex", "levels": ["m"], "only_where": "(x >= -1) and sex == 'f'"}
    ]


def test_a_small_or_held_out_group_with_no_observed_value_is_no_news(x, rng):
    columns = {"x": x, "test": np.arange(ROWS) < 6, "y": gappy(rng.standard_normal(ROWS), 0.6)}
    assert "never_at_level" not in signs(columns | {"y": columns["y"].mask(columns["test"])})
    columns["test"] = np.arange(ROWS) < 600
    assert signs(columns | {"y": columns["y"].mask(columns["test"])}, fit_where="not test") == {}


def test_columns_that_are_never_observed_together(x, rng):
    first, (z, y) = x < 0, rng.standard_normal((2, ROWS))
    columns = {"x": x, "z": pd.Series(z).mask(first), "y": pd.Series(y).mask(~first)}
    assert "together with 'z'" in signs(columns, sweeps=3)["never_together"]
    assert "never_together" not in signs(columns | {"z": pd.Series(z).mask(x < -0.01)}, sweeps=3)
    assert "never_together" not in signs(columns, {"exclude": ["z"]}, sweeps=3)
    gates = {"y": {"only_where": "x < 0"}, "z": {"only_where": "x >= 0"}}
    assert micefleet.impute(pd.DataFrame(columns), columns=gates).diagnostics().findings == []


@pytest.mark.parametrize("groups", [6, 15, 40])
def test_group_codes_are_not_offered_a_spline(rng, groups):
    site = rng.integers(groups, size=ROWS)
    columns = {"site": site, "y": gappy(2 * rng.standard_normal(groups)[site] + rng.standard_normal(ROWS))}
    found = signs(columns, {"predictors": ["site"]})
    assert list(found) == ["group_codes"]
    assert "kind of 'site' to nominal" in found["group_codes"]
    assert (
        not micefleet.impute(pd.DataFrame(columns), columns={"site": {"kind": "nominal"}})
        .diagnostics()
        .findings
    )


@pytest.mark.parametrize(("ages", "strength"), [(15, 5), (70, 5), (70, 0.4)])
def test_a_curve_in_whole_numbers_is_offered_a_spline(rng, ages, strength):
    age = rng.integers(ages, size=ROWS)
    y = gappy(strength * np.cos(7 * age / ages) + rng.standard_normal(ROWS))
    assert list(signs({"age": age, "y": y}, {"predictors": ["age"]})) == ["curvature"]


def test_a_gate_held_at_zero_is_expected(x, rng):
    smoker = rng.choice(["no", "yes"], ROWS)
    y = gappy(10 + x + rng.standard_normal(ROWS)).where(smoker == "yes")
    for otherwise in ({}, {"otherwise": 0}):
        assert signs({"x": x, "smoker": smoker, "y": y}, {"only_where": "smoker == 'yes'", **otherwise}) == {}


@pytest.mark.parametrize("kind", ["number", "binary", "ordinal", "count"])
def test_missed_curvature_and_its_remedy(x, rng, kind):
    latent = x**2 + rng.logistic(size=ROWS)
    y, method = {
        "number": (latent, "pmm"),
        "binary": (latent > 1, "logreg"),
        "ordinal": (rated(np.searchsorted([0, 2], latent)), "polr"),
        "count": (rng.poisson(np.exp(1.5 - x**2 / 2)), "poisson"),
    }[kind]
    columns, given = {"x": x, "y": gappy(y)}, {"method": method} | ({"kind": kind} if kind == "count" else {})
    assert "['.', 'bs(x, df=5)']" in signs(columns, given, discover=[])["curvature"]
    assert "curvature" not in signs(columns, given)
    assert "curvature" not in signs(columns, given | {"predictors": [".", "bs(x, df=5)"]})


def test_significant_but_slight_curvature_is_no_finding(rng):
    x, noise = rng.standard_normal((2, 30_000))
    assert signs({"x": x, "y": gappy(x + 0.07 * x**2 + noise)}, m=1, discover=[]) == {}


def test_unequal_spread_is_not_curvature(x, rng):
    assert signs({"x": x, "y": gappy(x + np.exp(x) * rng.standard_t(3, ROWS))}, discover=[]) == {}


def test_a_missed_interaction_and_its_remedy(x, rng):
    z = rng.random(ROWS) < 0.5
    columns = {"x": x, "z": z, "y": gappy(x * z + rng.standard_normal(ROWS))}
    assert "interaction" in signs(columns, discover=[])
    assert signs(columns) == signs(columns, {"predictors": [".", "x:z"]}) == {}


def test_a_breach_of_proportional_odds(rng):
    group = rng.choice(["a", "b"], ROWS)
    codes = np.where(
        group == "a", rng.choice(3, ROWS, p=[0.1, 0.8, 0.1]), rng.choice(3, ROWS, p=[0.4, 0.2, 0.4])
    )
    columns = {"group": group, "y": gappy(rated(codes))}
    found = signs(columns)
    assert list(found) == ["proportional_odds"]
    assert "polyreg was used" in found["proportional_odds"]
    assert "polr was kept" in signs(columns, {"method": "polr"})["proportional_odds"]
    assert "where 'group' is" in signs(columns, {"method": "acat"})["group_shares"]


def test_a_failed_fit_shows_in_events_and_in_level_shares(x, rng, monkeypatch):
    solve = likelihood.maximise

    def give_up(*arguments, **options):
        optimum = solve(*arguments, **options)
        return type(optimum)(**vars(optimum) | {"parameters": optimum.parameters + 1, "converged": False})

    monkeypatch.setattr(likelihood, "maximise", give_up)
    assert {"failed_fit", "level_shares"} <= set(signs({"x": x, "y": gappy(x > rng.logistic(size=ROWS))}))


def test_too_few_rows(rng):
    wide = dict(zip("abcdefghijkl", rng.standard_normal((12, 30)), strict=True))
    y = pd.Series(rng.standard_normal(30))
    assert "shrunk" in signs(wide | {"y": y.mask(y.index > 15)})
    assert "failed_fit" in signs(wide | {"y": y.mask(y.index > 1)}, {"kind": "continuous"})


def test_rules_that_cannot_be_met(x, rng):
    columns = {"x": x, "y": gappy(rng.random(ROWS))}
    assert "rules_unmet" in signs(columns, {"bounds": ["x - 1", 1]})
    constant = {"x": x, "y": gappy(np.ones(ROWS))}
    assert "rules_unmet" in signs(constant, {"kind": "continuous", "bounds": ["x - 1", 1]})


def test_an_unknown_method_is_traced_and_reported(x, monkeypatch):
    def fit(self, training):
        rows = training.target.margin.observed
        return Draw("sample", training.slots, rows, drawn=training.rng.random(3), events={"odd": "an event"})

    monkeypatch.setattr(Sample, "fit", fit)
    table = pd.DataFrame({"x": gappy(x, 0.1), "y": gappy(x[::-1])})
    run = micefleet.impute(table, methods={"continuous": "sample"})
    assert (run.sweeps, run.diagnostics().converged, run.diagnostics().findings) == (10, True, [])
    assert "<svg" in run.report()


def test_a_sorted_table_is_judged_from_some_of_its_blocks(x, rng, monkeypatch, tmp_path):
    monkeypatch.setattr(evidence_reader, "CHECKED_ROWS", 600)
    x = np.sort(x)
    table = pd.DataFrame({"x": x, "y": gappy(x**2 + rng.standard_normal(ROWS))})
    micefleet.impute(table, tmp_path / "run", m=2, block_rows=250, discover=[])
    run = micefleet.open(tmp_path / "run")
    assert [each.code for each in run.diagnostics().findings] == ["curvature"]
    assert "a fair sample of 1,000 rows" in run.report()


def test_a_large_category_with_no_effect_raises_nothing():
    rng = np.random.default_rng(0)
    x = rng.standard_normal(5_000)
    table = pd.DataFrame(x[:, None] + rng.standard_normal((5_000, 6))).mask(rng.random((5_000, 6)) < 0.2)
    run = micefleet.impute(table.assign(site=pd.Categorical(rng.integers(200, size=5_000).astype(str))), m=2)
    assert any(
        "held_at_zero" in draw["events"] for draw in run._stored.checkpoint(0).record()["draws"].values()
    )
    assert not run.diagnostics().findings


@pytest.mark.parametrize(("limit", "expected"), [(70, ["beyond_range"]), (100, [])])
def test_gaps_beyond_a_predictors_observed_range_are_named(limit, expected):
    rng = np.random.default_rng(0)
    age = rng.uniform(20, 90, 2000)
    pay = pd.Series(rng.normal(30, 5, 2000)).mask((age > limit) | (rng.random(2000) < 0.2))
    findings = micefleet.impute(pd.DataFrame({"age": age, "pay": pay}), m=2).diagnostics().findings
    assert [each.code for each in findings] == expected
    assert all(each.values["predictor"] == "age" for each in findings)
