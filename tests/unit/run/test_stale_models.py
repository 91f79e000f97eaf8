"""New rows that come later than the fit, or that it does not suit."""

import warnings
from decimal import Context, Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import micefleet
from micefleet.demo import clinic_table


def orders(first_day, days=1, rows=3000):
    rng = np.random.default_rng(pd.Timestamp(first_day).day)
    seconds = rng.integers(0, 86_400 * days, rows)
    ordered = pd.Series(pd.Timestamp(first_day) + pd.to_timedelta(seconds, unit="s"))
    basket = 20 + 10 * np.sin(2 * np.pi * seconds / 86_400) + rng.normal(size=rows)
    born = pd.Timestamp(first_day) - pd.to_timedelta(rng.integers(7000, 30_000, rows), unit="D")
    whole = pd.DataFrame({"ordered": ordered, "basket": basket, "born": born})
    return whole, whole.mask(rng.random(whole.shape) < 0.2)


@pytest.mark.parametrize(("first_day", "days"), [("2027-01-04", 1), ("2026-11-20", 1), ("2027-01-11", 10)])
def test_times_follow_the_calendar(first_day, days):
    whole, later = orders(first_day, days)
    with warnings.catch_warnings():
        warnings.simplefilter("error", micefleet.ModelsWarning)
        filled = micefleet.impute(orders("2027-01-01", days)[1], m=2, sweeps=3).apply(later).complete(0)
    drawn = filled.ordered[later.ordered.isna()]
    assert drawn.between(first_day, pd.Timestamp(first_day) + pd.Timedelta(days=days)).all()
    assert drawn.nunique() > 0.5 * len(drawn)
    gaps = later.basket.isna() & later.ordered.notna()
    assert (filled.basket - whole.basket)[gaps].std() < 2.5
    pd.testing.assert_frame_equal(filled.mask(later.isna()), later)


def test_a_bound_with_a_date_sees_real_times():
    columns = {"ordered": {"bounds": [None, "2027-01-02"]}}
    run = micefleet.impute(orders("2027-01-01")[1], m=1, sweeps=2, columns=columns)
    later = orders("2027-01-04")[1]
    with pytest.warns(micefleet.ModelsWarning, match="'ordered'"):
        assert run.apply(later).complete(0).ordered[later.ordered.isna()].max() <= pd.Timestamp("2027-01-02")


@pytest.fixture(scope="module")
def fit():
    return micefleet.impute(clinic_table(2000), m=2, sweeps=3)


@pytest.mark.parametrize(
    ("change", "column"),
    [
        (lambda table: table.eval("sbp = sbp * 100"), "sbp"),
        (lambda table: table.eval("sbp = sbp + 15"), "sbp"),
        (lambda table: table.eval("age = age * 12"), "sbp"),
        (lambda table: table.eval("bmi = 27 + (bmi - 27) * 4"), "bmi"),
        (lambda table: table.assign(smoker=table.smoker.astype(object).replace({"no": "N"})), "smoker"),
        (lambda table: table.assign(pulse=table.sbp / 2), "pulse"),
    ],
    ids=["units", "level", "a predictor's units", "spread", "a new label", "a new column"],
)
def test_unsuited_models_are_named(fit, change, column):
    with pytest.warns(micefleet.ModelsWarning, match=f"for '{column}'"):
        assert f"for '{column}'" in fit.apply(change(clinic_table(2000, seed=1))).summary()


@pytest.mark.parametrize("rows", ["age > 0", "age > 65", "clinic == 'north'"])
def test_other_rows_of_the_same_law_suit(fit, rows):
    assert "do not suit" not in fit.apply(clinic_table(5000, seed=1).query(rows)).summary()


@pytest.mark.parametrize("later", [pa.decimal128(18, 4), pa.decimal128(38, 1), pa.decimal128(3, 1)])
def test_decimals_of_another_type_stay_exact(later):
    def table(first, kind):
        cells = [first, *(None if n % 5 == 0 else Decimal(n % 90) for n in range(99))]
        return pa.table({"amount": pa.array(cells, kind), "x": np.cos(np.arange(100))})

    exact = Decimal("9" * later.precision).scaleb(-later.scale, context=Context(prec=50))
    run = micefleet.impute(table(Decimal("12345.25"), pa.decimal128(12, 2)), m=1)
    filled = run.apply(table(exact, later)).complete(0).amount
    assert filled[0] == exact
    assert {type(each) for each in filled} == {Decimal}
