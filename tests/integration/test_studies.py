"""Cohorts, schools, surveys, trials and assays from table to result, against a known truth."""

import json
import warnings
import xml.etree.ElementTree as ET

import numpy as np
import pandas as pd
import pytest

import micefleet
from benchmarks.validity import studies
from micefleet.cli import main
from micefleet.errors import InputError
from tests.nights import deliver, do

COX, MIXED = "Surv(time, dead) ~ x + z", "y ~ x + z + (1 + x | g)"
STUDIES = {
    "cohort": {"analysis": {"formula": COX, "family": "cox"}},
    "schools": {"analysis": {"formula": MIXED}},
    "survey": {"survey": {"weights": "w"}},
    "arms": {"by": "arm"},
    "assay": {"columns": {"dose": {"censored": [None, "limit"]}}},
}
pytestmark = pytest.mark.filterwarnings("error::micefleet.PoolingWarning")


def table_of(name, rows, seed=0):
    return getattr(studies, name)(np.random.default_rng(seed), rows)


def imputed(name, rows=20_000, **settings):
    return micefleet.impute(table_of(name, rows), **{"m": 3, "sweeps": 6} | STUDIES[name] | settings)


def assert_near(pooled, truths):
    for term, truth in truths.items():
        assert pooled.estimate[term] == pytest.approx(truth, abs=3.5 * pooled.std_error[term]), term


def test_a_declared_cox_model_keeps_its_hazard_ratios_and_an_undeclared_one_is_warned_of():
    assert_near(imputed("cohort").pool(COX, "cox"), {"x": 0.8, "z": -0.5})
    with pytest.warns(micefleet.PoolingWarning, match="ignored x,"):
        imputed("cohort", 500, analysis=None).pool(COX, "cox")


def test_a_cox_model_with_strata_late_entry_a_category_and_gaps_in_its_outcome():
    rng, rows = np.random.default_rng(1), 20_000
    site, smoker, entry = rng.integers(0, 3, rows), rng.random(rows) < 0.4, rng.uniform(0, 0.5, rows)
    death = entry + rng.exponential(size=rows) / np.exp(0.9 * smoker + 0.7 * site)
    table = pd.DataFrame(
        {"site": site, "entry": entry, "exit": np.minimum(death, 1), "status": 1 + (death < 1)}
    )
    table["smoker"] = pd.Series(np.where(smoker, "yes", "no")).mask(rng.random(rows) < 0.5)
    table.loc[::100, "status"] = None
    formula = "Surv(entry, exit, status == 2) ~ smoker + strata(site)"
    run = micefleet.impute(table, m=3, sweeps=6, analysis={"formula": formula, "family": "cox"})
    assert_near(run.pool(formula, "cox"), {"smoker[T.yes]": 0.9})


def test_a_declared_mixed_model_keeps_the_variance_of_its_slopes():
    truths = {"x": 0.7, "z": 0.5, "var(Intercept | g)": 0.64, "var(x | g)": 0.25, "var(Residual)": 1}
    assert_near(imputed("schools").pool(MIXED), truths | {"cov(Intercept, x | g)": 0})


def test_a_declared_mixed_model_of_a_score_with_few_values():
    table = table_of("schools", 10_000)
    table["y"] = table.y.round().clip(-4, 4)
    whole = micefleet.impute(table, m=3, sweeps=6, **STUDIES["schools"]).pool(MIXED).estimate
    assert (whole["x"], whole["var(x | g)"]) == pytest.approx((0.67, 0.22), abs=0.05)


def test_weights_give_the_populations_mean_and_slope():
    run = imputed("survey")
    assert_near(run.pool("y ~ x"), {"x": 0.65})
    assert_near(run.means("y"), {"y": 1.2})
    assert_near(run.means("y", survey=False), {"y": 1.0})


@pytest.mark.parametrize("afresh", [True, False])
def test_a_surveys_units_are_groups_for_imputation(afresh):
    rng, rows = np.random.default_rng(0), 6000
    unit = np.arange(rows) // 50
    y = rng.standard_normal(120)[unit] + 0.5 * rng.standard_normal(rows)
    table = pd.DataFrame({"stratum": unit // 2, "psu": unit % 2 if afresh else unit, "x": rng.random(rows)})
    table["y"] = pd.Series(y).mask(gaps := rng.random(rows) < 0.4)
    run = micefleet.impute(table, m=2, survey={"strata": "stratum", "units": "psu"})
    assert np.corrcoef(run.complete(0).y[gaps], y[gaps])[0, 1] > 0.7
    assert run.means("y").groups["y"] == 120


@pytest.mark.parametrize("method", ["pmm", "norm"])
def test_each_arm_has_its_own_slope_and_spread(method):
    run = imputed("arms", methods={"continuous": method}, discover=[])
    assert_near(run.pool("y ~ arm * x + z", robust=True), {"x": 0.2, "arm:x": 0.8})
    table = run.complete(0)[table_of("arms", 20_000).y.isna()]
    residuals = table.y - 0.5 * table.arm - (0.2 + 0.8 * table.arm) * table.x - 0.5 * table.z
    assert residuals.groupby(table.arm).std().tolist() == pytest.approx([0.6, 1.2], rel=0.08)
    assert {"arm[0]:x", "arm[1]:x"} <= set(run.audit(0, 1, "y").fitted.iloc[0])


def test_levels_are_modelled_by_arm_and_a_tiny_arm_borrows_from_all():
    rng, rows = np.random.default_rng(0), 6000
    arm, x = np.array(["a", "b"] * 2998 + ["c"] * 4), rng.standard_normal(rows)
    sick = rng.logistic(size=rows) < np.where(arm == "a", 2, -2) * x
    table = pd.DataFrame(
        {"arm": arm, "x": x, "sick": pd.Series(sick, dtype="boolean").mask(np.arange(rows) % 5 < 2)}
    )
    run = micefleet.impute(table, m=3, by="arm", discover=[])
    assert_near(run.pool("sick ~ x", "binomial", where="arm == 'b'"), {"x": -2})
    assert run.complete(0).sick.notna().all()


@pytest.mark.parametrize("kind", ["number", "level"])
def test_a_delta_that_is_an_expression_shifts_one_arm(kind):
    table = table_of("arms", 4000).drop(columns="x")
    table["y"] = table.y if kind == "number" else (table.y > 0).astype("boolean").mask(table.y.isna())
    plain, shifted = (
        micefleet.impute(table, m=1, columns={"y": {"delta": delta}}).complete(0).y.astype(float)
        for delta in (0, "-30 * (arm == 1)")
    )
    moved = table.y.isna() & (table.arm == 1)
    assert (shifted[~moved] == plain[~moved]).all()
    np.testing.assert_allclose(shifted[moved], plain[moved] - 30 if kind == "number" else 0, atol=1e-9)


def test_sensitivity_finds_the_tipping_point_of_one_arm():
    table, deltas = table_of("arms", 2000).drop(columns="x"), [0, -1, -2, -3]
    pooled = micefleet.sensitivity(table, "y", deltas, "y ~ arm", only="arm == 1", by="arm", sweeps=3)
    tip = pooled.attrs["tipping_points"]["arm"]
    again = micefleet.sensitivity(table, "y", [f"{tip} * arm"], "y ~ arm", by="arm", sweeps=3)
    assert -2 < tip < -1
    assert again.ci_low.iloc[1] == pytest.approx(0, abs=0.01)


def test_values_below_a_limit_follow_the_skewed_law_whatever_flags_them():
    table = table_of("assay", 20_000)
    run = micefleet.impute(table.assign(below=table.dose.isna()).drop(columns="y"), m=3, **STUDIES["assay"])
    drawn = run.complete(0).dose[table.dose.isna()]
    assert drawn.between(0, table.limit[0]).all()
    assert_near(run.pool("log(dose) ~ z"), {"Intercept": 0, "z": 0.6})
    assert np.log(run.complete(0).dose).std() == pytest.approx(1, abs=0.03)
    assert_near(imputed("assay").pool("y ~ log(dose) + z"), {"log(dose)": 0.5})


def test_limits_may_differ_by_row_lie_above_or_be_empty():
    rng, rows = np.random.default_rng(0), 10_000
    x, cap = rng.standard_normal(rows), rng.choice([0.0, 1.0], rows)
    y, lost = x + rng.standard_normal(rows), rng.random(rows) < 0.1
    table = pd.DataFrame(
        {"x": x, "y": np.where(lost | (y > cap), np.nan, y), "cap": np.where(lost, np.nan, cap)}
    )
    run = micefleet.impute(table, m=3, columns={"y": {"censored": ["cap", None]}})
    assert_near(run.pool("y ~ x"), {"Intercept": 0, "x": 1})
    assert (run.complete(0).y >= table.cap)[table.y.isna() & ~lost].all()
    assert run.complete(0).y[lost].mean() == pytest.approx(0, abs=0.2)


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_is_stored_extended_verified_reported_applied_and_evaluated(tmp_path, name):
    table, settings = table_of(name, 800), {"sweeps": 3, "block_rows": 300, **STUDIES[name]}
    micefleet.impute(table, tmp_path / "run", m=1, cluster={"placement": "spread"}, **settings)
    run = micefleet.impute(table, tmp_path / "run", m=2, **settings)
    pd.testing.assert_frame_equal(run.complete(1), micefleet.impute(table, m=2, **settings).complete(1))
    assert run.verify().ok
    assert "<html" in run.report()
    assert {finding.code for finding in run.diagnostics().findings} <= {"too_few_sweeps"}
    with warnings.catch_warnings(action="error", category=micefleet.ModelsWarning):
        assert micefleet.open(tmp_path / "run").apply(table_of(name, 400, 1)).complete(0).notna().all().all()
    assert (micefleet.evaluate(table, m=3, **settings).skill > 0).any()


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("assay", {"columns": {"dose": {"bounds": [0, "limit"]}}}, "'dose' exclude 100% .* write censored"),
        ("assay", {"columns": {"dose": {"censored": [None, None]}}}, "needs a limit"),
        ("assay", {"columns": {"dose": {"censored": [None, "dose"]}}}, "depend on the column itself"),
        ("assay", {"columns": {"dose": {"delta": "dose / 2"}}}, "depends on the column itself"),
        ("arms", {"by": "x"}, "'x' has gaps, but by"),
        ("arms", {"by": "z"}, "over 100 values"),
        ("arms", {"survey": {"weights": "z"}}, "'z' has weights below zero"),
        ("arms", {"survey": {"units": "psu"}}, "no column 'psu', which survey.units names"),
        ("cohort", {"analysis": {"formula": COX}}, "the family 'cox' go together"),
        (
            "cohort",
            {"analysis": {"formula": "Surv(time, z) ~ x", "family": "cox"}},
            "which rows had the event",
        ),
        (
            "cohort",
            {"analysis": {"formula": "Surv(z, time, dead) ~ x", "family": "cox"}},
            "no later than they enter",
        ),
        ("schools", {"analysis": {"formula": MIXED}, "groups": []}, "'g', which is not in groups"),
    ],
)
def test_bad_settings_are_refused_with_their_cause(name, settings, message):
    with pytest.raises(InputError, match=message):
        micefleet.impute(table_of(name, 300), **settings)


def test_figures_are_svg_files_with_safe_names_and_text(tmp_path):
    table = table_of("arms", 2000).rename(columns={"y": "../<b>&\x01"})
    table["arm"] = table.arm.map({0: "<a>", 1: "b"}).mask(table.z > 1)
    figures = micefleet.impute(table, m=2, sweeps=4).figures(tmp_path / "figures")
    assert {path.name for path in tmp_path.rglob("*.svg") if path.parent.name == "figures"} == set(figures)
    roots = [ET.parse(tmp_path / "figures" / name).getroot() for name in figures]
    assert {root.get("class") for root in roots} == {"trace", "histogram", "shares"}
    assert {"../<b>& ", "<a>"} <= {text for root in roots for text in root.itertext()}


def test_the_commands_and_a_job_give_what_python_does(tmp_path, capsys):
    pool = {
        "survival": {"formula": COX, "family": "cox", "where": "z > -1", "exponentiate": True},
        "table": {"means": ["x"], "by": "dead", "quantiles": [0.5]},
    }
    deliver(tmp_path, "2027-01-01", table_of("cohort", 600))
    night = do(tmp_path, 1, columns={}, pool=pool, **STUDIES["cohort"])
    run, published = micefleet.open(night.out.url), json.loads(bytes(night.results.get("pooled.json")))
    ratios, medians = run.pool(**pool["survival"]).estimate, run.means("x", "dead", quantiles=0.5)["50%"]
    for name, key, expected, words in [
        (
            "survival",
            "estimate",
            ratios,
            ["pool", COX, "--family", "cox", "--where", "z > -1", "--exponentiate"],
        ),
        ("table", "50%", medians, ["means", "x", "--by", "dead", "--quantiles", "0.5"]),
    ]:
        capsys.readouterr()
        assert main([words[0], night.out.url, *words[1:], "--json"]) == 0
        for records in (json.loads(capsys.readouterr().out), published[name]):
            assert [each[key] for each in records] == expected.tolist()
