import numpy as np
import pandas as pd
import pytest

import micefleet
from micefleet import evaluation
from micefleet.demo import clinic_table


def known_law(rows):
    """y = 2x + noise, so the best error for y is 1. The coin follows nothing."""
    random = np.random.default_rng(0)
    x = random.standard_normal(rows)
    return pd.DataFrame(
        {"x": x, "y": 2 * x + random.standard_normal(rows), "coin": random.choice(["heads", "tails"], rows)}
    )


def test_scores_match_their_known_values():
    report = micefleet.evaluate(
        known_law(40_000), share=0.05, sweeps=3, methods={"continuous": "norm"}, fit_where="x > -99"
    )
    assert report.index.tolist() == ["y", "coin"] and report.cells.tolist() == [2000, 2000]
    y, coin = report.loc["y"], report.loc["coin"]
    assert (y.error, y.baseline_error) == pytest.approx((1.1**0.5, 5**0.5), rel=0.1)
    assert (y.score, y.baseline_score) == pytest.approx((np.pi**-0.5, (5 / np.pi) ** 0.5), rel=0.1)
    assert (y.coverage, y.expected_coverage) == pytest.approx((9 / 11, 9 / 11), abs=0.05)
    assert (coin.error, coin.coverage, coin.expected_coverage, coin.skill) == pytest.approx(
        (0.5, 0.5, 0.5, 0), abs=0.07
    )


def test_a_biased_model_shows_poor_coverage_and_ties_do_not():
    table = known_law(4_000).assign(zeros=lambda table: (table.x - 1).clip(0).round(1))
    report = micefleet.evaluate(
        table, sweeps=2, columns={"y": {"delta": 3}, "zeros": {"exclude": ["y"]}, "x": {"exclude": ["y"]}}
    )
    assert report.coverage["y"] < 0.4
    assert report.coverage["zeros"] == pytest.approx(9 / 11, abs=0.05)


def test_a_derived_column_does_not_give_its_source_away():
    table = known_law(1_000).assign(double=lambda table: 2 * table.y)
    report = micefleet.evaluate(table, sweeps=2, m=3, columns={"double": {"derive": "2 * y"}})
    assert report.error["y"] > 0.8 and report.error["double"] == pytest.approx(2 * report.error["y"])


def test_a_large_file_is_sampled_with_its_settings(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation, "MOST_ROWS", 1_000)
    clinic_table(5_000).fillna({"bmi": -9}).to_csv(tmp_path / "visits.csv", index=False)
    columns = {
        "bmi": {"missing_codes": [-9], "exclude": ["patient"]},
        "pain": {
            "kind": "ordinal",
            "levels": ["low", "moderate", "severe"],
            "merge": {"low": ["none", "mild"]},
        },
        "patient": {"kind": "id"},
    }
    report = micefleet.evaluate(tmp_path / "visits.csv", m=3, sweeps=2, columns=columns)
    assert report.attrs["rows"] == pytest.approx(1_000, abs=100)
    assert (
        report.method["pain"] == "polr" and report.baseline_error["bmi"] < 5 and "patient" not in report.index
    )


@pytest.mark.parametrize(
    ("settings", "message"), [({"share": 1}, "between 0 and 1"), ({"m": 1}, "2 or more")]
)
def test_evaluate_refuses_what_cannot_be_judged(settings, message):
    with pytest.raises(micefleet.InputError, match=message):
        micefleet.evaluate(known_law(50), **settings)


def test_a_delta_moves_the_mean_by_its_share_of_gaps(tmp_path):
    table = known_law(400).assign(y=lambda table: table.y.mask(table.index % 4 == 0))
    pooled = micefleet.sensitivity(
        table, "y", np.array([-2, 0, 4]), "y ~ 1", out=tmp_path, columns={"y": {"method": "norm"}}
    )
    means = pooled.estimate.xs("Intercept", level="term")
    assert (means - means[0.0]).tolist() == pytest.approx([-0.5, 0, 1])
    assert micefleet.open(tmp_path / "delta=4.0").audit().method[0] == "norm"


@pytest.mark.parametrize(
    ("column", "deltas", "message"),
    [("x", [1], "no gaps"), ("yy", [1], "'y'"), ("y", [], "no deltas"), ("y", ["big"], "delta")],
)
def test_sensitivity_refuses_what_would_show_nothing(column, deltas, message):
    with pytest.raises(micefleet.InputError, match=message):
        micefleet.sensitivity(known_law(50).assign(y=lambda table: table.y.shift()), column, deltas, "y ~ x")
