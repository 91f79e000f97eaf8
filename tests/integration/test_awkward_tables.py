"""Ordinary tables that break imputers, under default settings."""

import numpy as np
import pandas as pd
import pytest

import micefleet
from tests.tables import draws, hide, linear_table, recovery

NOISE = np.random.default_rng(9).standard_normal(600)


def with_outlier(table, name, row):
    table = table.copy()
    table.loc[row, name] = 1e12
    return table


CHANGES = {
    "constant": lambda t: t.assign(k=7.5, gappy=pd.Series(2.0, t.index).mask(NOISE > 0)),
    "twin predictors": lambda t: t.assign(x2=t.x),
    "twin with the same gaps": lambda t: t.assign(y2=t.y),
    "exact sum": lambda t: t.assign(total=t.x + t.z),
    "offset": lambda t: t + 1e9,
    "tiny": lambda t: t * 1e-30,
    "huge": lambda t: t * 1e30,
    "outlier where the target is missing": lambda t: with_outlier(t, "z", t.y.isna().idxmax()),
    "outlier where the target is observed": lambda t: with_outlier(t, "x", t.y.notna().idxmax()),
    "outlier in the target": lambda t: with_outlier(t, "y", t.y.notna().idxmax()),
    "level only where the target is missing": lambda t: t.assign(
        g=np.where(t.y.isna() & (NOISE > 0), "c", np.where(NOISE > 0.5, "a", "b"))
    ),
    "observed once": lambda t: t.assign(rare=pd.Series({3: 1.5}), label=pd.Series({4: "a"})),
    "observed twice": lambda t: t.assign(rare=pd.Series({3: 1.5, 8: 2.7}), label=pd.Series({4: "a", 5: "b"})),
}


@pytest.mark.parametrize("method", ["pmm", "norm"])
@pytest.mark.parametrize("change", CHANGES)
def test_the_target_is_still_recovered(change, method):
    truth = linear_table()
    table = CHANGES[change](hide(truth))
    run = micefleet.impute(table, sweeps=10, methods={"continuous": method})
    assert not run.complete(0).isna().any().any()
    ordinary = table[table.z.abs() != 1e12]
    mean = np.mean([run.complete(number).y[ordinary.index][ordinary.y.isna()] for number in range(5)], axis=0)
    assert np.corrcoef(mean, truth.y[ordinary.index][ordinary.y.isna()])[0, 1] > 0.83


def test_an_outlier_is_not_passed_on_to_the_gaps_in_its_row():
    table = hide(linear_table())
    row = table.y.isna().idxmax()
    drawn = micefleet.impute(with_outlier(table, "x", row), methods={"continuous": "norm"}).complete(0).y[row]
    assert table.y.median() < drawn < 3 * table.y.max()


def test_dates_stay_within_the_calendar():
    x = np.random.default_rng(0).standard_normal(200)
    days = pd.Series((np.datetime64("2024-01-01") + (100 * x).astype("m8[D]")).tolist()).mask(x == x.max())
    table = pd.DataFrame({"x": np.where(x == x.max(), 1e5, x), "day": days})
    assert micefleet.impute(table, methods={"datetime": "norm"}).complete(0).day.max().year == 9999


def test_an_outlier_does_not_flatten_a_logistic_model():
    truth = linear_table().assign(y=lambda t: (t.y > 1) * 1.0)
    table = hide(truth)
    wild = with_outlier(table, "x", (table.y == 1).idxmax())
    slopes = [micefleet.impute(each).audit().fitted[0]["x"] for each in (table, wild)]
    assert slopes[1] == pytest.approx(slopes[0], rel=0.03)


FOLLOWERS = {
    "twin": lambda t: 2 * t.y + 1,
    "rounded twin": lambda t: (25.4 * t.y).round(),
    "total": lambda t: t.y + t.w,
    "recoding": lambda t: pd.cut(t.y, [-np.inf, -0.5, 0, 0.5, np.inf], labels=list("abcd")),
}


@pytest.mark.parametrize("method", ["pmm", "norm"])
@pytest.mark.parametrize("follower", FOLLOWERS)
def test_cells_held_still_by_a_follower_keep_their_tie_to_a_column_with_more_gaps(follower, method):
    rng = np.random.default_rng(0)
    y, w, noise = rng.standard_normal((3, 6000))
    truth = pd.DataFrame({"y": y, "w": w, "z": 0.7 * y + 0.7 * noise})
    table = truth.mask(rng.random(truth.shape) < [0.3, 0.05, 0.45])
    table.insert(0, "follower", FOLLOWERS[follower](table))
    run = micefleet.impute(table, sweeps=5, methods={"continuous": method})
    new = run.apply(table.assign(z=truth.z))
    for each in (run, new):
        assert each.pool("z ~ y").estimate["y"] == pytest.approx(0.7, abs=0.04)
    if follower != "recoding":
        for completed in (run.complete(0), new.complete(0)):
            assert completed.follower.corr(FOLLOWERS[follower](completed)) > 0.995
    assert run.verify().ok


def test_a_twin_with_other_gaps_gives_the_exact_value():
    truth = linear_table().assign(y2=lambda t: 3 * t.y + 1)
    table = hide(truth, columns=["y", "y2"])
    completed = micefleet.impute(table, sweeps=15, methods={"continuous": "norm"}).complete(0)
    np.testing.assert_allclose(completed.y2, 3 * completed.y + 1, atol=1e-4)


@pytest.mark.parametrize("method", ["pmm", "norm"])
def test_more_predictors_than_rows(method):
    extra = pd.DataFrame(np.random.default_rng(4).standard_normal((40, 60))).add_prefix("n")
    table = hide(
        linear_table(40).join(extra).assign(flag=lambda t: t.x > 0).convert_dtypes(), columns=["y", "flag"]
    )
    run = micefleet.impute(table, sweeps=10, methods={"continuous": method})
    assert 0.5 * table.y.std() < draws(run, table, "y").std() < 1.6 * table.y.std()
    assert run.audit(column="y").fallback.str.contains("shrunk").all()


@pytest.mark.parametrize(
    ("levels", "ordered"), [("ab", False), ("abc", False), ("abc", True), ("acb", True), ("bac", True)]
)
@pytest.mark.parametrize("predictors", [3, 40])
def test_a_level_seen_once_stays_rare(levels, ordered, predictors):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.standard_normal((5000, predictors))).add_prefix("x")
    labels = pd.Series(rng.choice([level for level in levels if level != "b"], 5000)).mask(
        table.index >= 2500
    )
    labels[0] = "b"
    table["y"] = pd.Categorical(labels, list(levels), ordered=ordered)
    assert (draws(micefleet.impute(table, m=20), table, "y") == "b").sum(axis=1).mean() < 6


def test_a_level_never_seen_is_never_drawn():
    truth = linear_table()
    truth["y"] = pd.Categorical(
        np.where(truth.y > 1.5, "often", np.where(truth.y > 0, "rarely", "never")),
        ["never", "rarely", "sometimes", "often"],
        ordered=True,
    )
    table = hide(truth)
    assert set(draws(micefleet.impute(table), table, "y").ravel()) == {"never", "rarely", "often"}


def test_separation_puts_draws_on_the_right_side():
    truth = linear_table().assign(y=lambda t: np.where(t.x > 0, "yes", "no"))
    table = hide(truth)
    assert (draws(micefleet.impute(table), table, "y") == truth.y[table.y.isna()].to_numpy()).mean() > 0.92


def postcodes(effect, rows=20_000, levels=3000):
    rng = np.random.default_rng(0)
    codes, truth = rng.integers(levels, size=rows), linear_table(rows)
    effects = effect * rng.standard_normal(levels)[codes]
    return truth.assign(
        y=truth.x / 4 + effects + rng.standard_normal(rows) / 2,
        postcode=pd.Categorical(np.char.add("P", codes.astype(str))),
    )


def test_a_postcodes_signal_is_used():
    truth = postcodes(1.0)
    table = hide(truth)
    assert recovery(micefleet.impute(table), table, truth) > 0.78


def test_a_postcode_with_no_signal_leaks_nothing():
    truth = postcodes(0.0)
    table = hide(truth)
    assert micefleet.impute(table).audit().fitted[0]["sigma"] == pytest.approx(0.5, rel=0.02)


def test_a_missing_postcode_comes_from_like_rows():
    truth = postcodes(3.0)
    table = hide(truth, 0.1, columns=["postcode"])
    drawn = draws(micefleet.impute(table), table, "postcode")[0]
    means = truth.groupby("postcode", observed=True).y.mean()
    assert np.corrcoef(means[drawn], truth.y[table.postcode.isna()])[0, 1] > 0.9
    assert len(set(drawn)) > 1000


def test_a_very_wide_table_selects_the_predictors_that_matter():
    extra = pd.DataFrame(np.random.default_rng(4).standard_normal((2000, 400))).add_prefix("n")
    truth = extra.join(linear_table(2000))
    table = hide(truth, columns=["y", "n7"])
    run = micefleet.impute(table, sweeps=3)
    predictors = run.audit(column="y").predictors[0]
    assert {"x", "z"} <= set(predictors) and len(predictors) == 40
    assert recovery(run, table, truth) > 0.85 and "selected" in run.summary()


@pytest.mark.parametrize("method", ["polr", "acat", "cratio"])
def test_an_ordinal_column_that_a_predictor_almost_decides(method):
    truth = linear_table(3000)
    truth["y"] = pd.Categorical((4 * truth.x + truth.z / 9).round(), ordered=True)
    table = hide(truth.drop(columns="z"))
    run = micefleet.impute(table, m=12, methods={"ordinal": method})
    assert not run.audit().fallback.any()
    assert abs(draws(run, table, "y") - truth.y[table.y.isna()].to_numpy()).mean(axis=1).max() < 0.3


@pytest.mark.parametrize(
    "table", [linear_table(50), pd.DataFrame({"x": [np.nan]})], ids=["no gaps", "no values"]
)
def test_a_table_with_nothing_to_impute_comes_back_as_it_is(table):
    pd.testing.assert_frame_equal(micefleet.impute(table).complete(1), table)


def test_a_draw_does_not_make_a_level_common_where_it_never_occurs():
    rng = np.random.default_rng(0)
    size = np.exp(rng.uniform(0, 5, 700))
    closed = pd.Series(rng.random(700) < 0.15 * (size < 3), dtype="boolean").mask(rng.random(700) < 0.3)
    table = pd.DataFrame({"size": size, "large": size > 50, "closed": closed})
    run = micefleet.impute(table, m=60, sweeps=1, discover=[])
    assert max(run.complete(number).closed[closed.isna() & table.large].mean() for number in range(60)) < 0.05
