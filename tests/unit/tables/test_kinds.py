import numpy as np
import pandas as pd
import pytest

from micefleet import InputError, tables
from micefleet.limits import MAX_LEVELS
from tests.unit.tables.trip import back, filled, kinds_of, read, schema_of

rng = np.random.default_rng(0)
ROWS = 400
SEQUENCE = np.arange(ROWS)
SCATTERED = rng.choice(200_000, ROWS, replace=False)


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("x", rng.normal(size=ROWS), "continuous"),
        ("x", rng.integers(-5, 5, ROWS), "continuous"),
        ("x", rng.poisson(2, ROWS).astype(float), "count"),
        ("x", SEQUENCE % 2, "binary"),
        ("x", SEQUENCE % 2 + 1.0, "binary"),
        ("x", [1.7, 3.2, np.nan], "continuous"),
        ("x", ["no", "yes"] * 9, "binary"),
        ("x", ["a", "b", "c"] * 9, "nominal"),
        ("x", pd.Categorical(["a", "b", "c"], ordered=True), "ordinal"),
        ("x", [f"u{n}" for n in SEQUENCE], "id"),
        ("x", pd.Categorical([f"u{n}" for n in SEQUENCE]), "id"),
        ("x", [f"seen again on day {n % 150} and doing well" for n in SEQUENCE], "id"),
        ("x", [f"z{n % 5000}" for n in range(10_000)], "nominal"),
        ("x", rng.permutation(ROWS) + 1, "id"),
        ("x", rng.integers(2**62, size=ROWS), "id"),
        ("x", SCATTERED, "count"),
        ("x", SCATTERED + 10**12, "count"),
        ("x", rng.normal(50_000, 10_000, 100_000).round().astype(int).clip(0), "count"),
        ("income", SCATTERED, "count"),
        ("day", SEQUENCE, "count"),
        ("paid", SCATTERED, "count"),
        ("patient", SCATTERED, "id"),
        ("customerId", np.where(SEQUENCE % 9, SCATTERED, np.nan), "id"),
        ("patient_id", SCATTERED[SEQUENCE // 3], "id"),
        ("patient_id", SCATTERED[SEQUENCE // 12], "id"),
        ("site_id", SEQUENCE % 12, "nominal"),
        ("zip", 10_000 + 7 * (SEQUENCE % 90), "nominal"),
    ],
)
def test_inferred_kinds(name, cells, kind):
    assert kinds_of(pd.DataFrame({name: cells})) == {name: kind}


def test_steps_say_what_is_legal():
    days = pd.to_datetime(["2024-01-01", "2024-01-09", None]).as_unit("ms")
    frame = pd.DataFrame(
        {"a": [1.0, 5, None], "b": [1, 5.5, None], "c": days, "d": days + np.timedelta64(1, "h")}
    )
    assert [column.step for column in schema_of(frame).columns] == [1, 0, 86_400_000, 1000]


def test_integers_past_float_precision_work_from_an_origin():
    schema, [stripe] = read(pd.DataFrame({"x": 2**60 + np.array([1, 1, 2, 5])}))
    assert schema["x"].to_working(stripe.values["x"]).tolist() == [0, 0, 1, 4]


def test_carried_columns_say_why():
    frame = pd.DataFrame({"id": list("abc"), "e": np.nan, "l": [[1]] * 3, "x": 1})
    reasons = [column.reason for column in schema_of(frame, columns={"x": {"kind": "id"}}).columns]
    assert all(
        word in why for word, why in zip(["identifier", "no observed", "list", "set"], reasons, strict=True)
    )


def test_codes_follow_declared_levels_after_merges_and_missing_codes():
    frame = pd.DataFrame({"x": ["bad", "awful", "fine", "refused", None]})
    options = {"levels": ["fine", "so-so", "bad"], "merge": {"bad": ["awful"]}, "missing_codes": ["refused"]}
    schema, [stripe] = read(frame, columns={"x": {"kind": "ordinal", **options}})
    assert (schema["x"].missing, stripe.values["x"].dtype) == (2, np.int8)
    assert stripe.values["x"].tolist() == [2, 2, 0, -1, -1]


def test_merged_categories_come_back_under_their_new_names():
    frame = pd.DataFrame({"n": [1, 2, 3], "c": pd.Categorical(["b", "c", "a"], ["c", "b", "a"])})
    restored = back(frame, columns={"n": {"merge": {"low": [1, 2]}}, "c": {"merge": {"bc": ["b", "c"]}}})
    assert restored.n.tolist() == ["low", "low", "3"]
    assert (restored.c.tolist(), list(restored.c.cat.categories)) == (["bc", "bc", "a"], ["bc", "a"])


def test_numeric_missing_codes_are_gaps_and_the_dtype_stays():
    frame = pd.DataFrame({"x": np.array([3, -99, 5, 8], "i2"), "y": np.array([1, 2.5, -9.9, np.inf], "f4")})
    schema, [stripe] = read(
        frame, columns={"x": {"missing_codes": [-99]}, "y": {"missing_codes": [-9.9, "inf"]}}
    )
    assert (schema["x"].kind, schema["x"].missing, schema["y"].missing) == ("count", 1, 2)
    assert tables.to_pandas(schema, [filled(stripe)]).dtypes.equals(frame.dtypes)


def test_ordinal_labels_with_numbers_sort_by_them():
    frame = pd.DataFrame({"x": ["grade 10", "grade 2", "grade 1"]})
    assert schema_of(frame, columns={"x": {"kind": "ordinal"}})["x"].levels == (
        "grade 1",
        "grade 2",
        "grade 10",
    )


def test_a_derived_column_is_modelled_even_if_never_observed():
    schema, [stripe] = read(pd.DataFrame({"x": [1.5, 2], "y": None}), columns={"y": {"derive": "2 * x"}})
    assert stripe.gaps["y"].all()
    stripe.values["y"][:], stripe.gaps = [3, 4], {}
    assert tables.to_pandas(schema, [stripe]).y.tolist() == [3, 4]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"Pain": {}}, "did you mean 'pain'"),
        ({"pain": {"levels": ["none", "mild"]}}, "'severe' in row 3"),
        ({"pain": {"kind": "binary"}}, "3 levels"),
        ({"pain": {"kind": "continuous"}}, "holds text"),
        ({"pain": {"kind": "ordinal"}}, "list its levels in order"),
        ({"x": {"kind": "count"}}, "fractional"),
        ({"x": {"kind": "datetime"}}, "cannot be datetime"),
        ({"x": {"levels": ["low"]}}, "'low' cannot be a level"),
    ],
)
def test_settings_that_do_not_fit_are_refused(columns, message):
    with pytest.raises(InputError, match=message):
        schema_of(pd.DataFrame({"pain": ["none", "mild", "severe"], "x": [1.5, 2, 3]}), columns=columns)


def test_levels_past_the_limit_are_refused():
    with pytest.raises(InputError, match="limit of 100,000"):
        schema_of(pd.DataFrame({"x": np.arange(MAX_LEVELS + 1)}), columns={"x": {"kind": "nominal"}})


@pytest.mark.parametrize(
    ("observed", "kind", "step"), [(3, None, 0), (60, None, 0), (3, "count", 1), (150, None, 1)]
)
def test_a_few_whole_values_do_not_round_a_derived_column(observed, kind, step):
    frame = pd.DataFrame({"x": np.arange(200) * 2, "half": np.where(np.arange(200) < observed, 4.0, np.nan)})
    assert schema_of(frame, columns={"half": {"derive": "x / 2", "kind": kind}})["half"].step == step
