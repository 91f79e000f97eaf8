import datetime as dt
import pickle
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pandas.testing import assert_frame_equal

from micefleet import InputError, tables
from micefleet.schema import Stripe
from micefleet.settings import Settings
from tests.unit.tables.trip import back, filled, read, schema_of

TIMES = pd.to_datetime(["2024-03-01 10:00:00.000000001", None, "2024-07-01", "1960-01-01"], format="ISO8601")
DECIMALS = [Decimal("12345678901234567890.12"), None, Decimal("0.10"), Decimal("-3.07")]
IMPUTABLE = {
    "float32": np.array([1.1, np.nan, 3, 4], "f4"),
    "float16": np.array([1.5, np.nan, 3, 4], "f2"),
    "uint8": np.array([1, 255, 3, 3], "u1"),
    "bool": [True, False, True, True],
    "Int64": pd.array([2**62 + 1, None, 2**62 + 1, 2**62 + 7], "Int64"),
    "UInt64": pd.array([2**64 - 1, None, 2**64 - 1, 2**64 - 7], "UInt64"),
    "Float32": pd.array([1.5, None, 3, 4], "Float32"),
    "boolean": pd.array([True, None, False, True], "boolean"),
    "str": ["a", None, "A", "a"],
    "string": pd.array(["a", None, "b", "a"], "string[python]"),
    "object text": pd.Series(["a", np.nan, "NA", "a"], dtype=object),
    "object bool": pd.Series([True, None, False, True], dtype=object),
    "object int": pd.Series([1, None, 7, 7], dtype=object),
    "dates": [dt.date(2024, 1, 1), None, dt.date(1500, 1, 2), dt.date(2024, 1, 3)],
    "times": [dt.time(1, 2), None, dt.time(23, 59, 59), dt.time(0)],
    "decimals": DECIMALS,
    "ns": TIMES,
    "seconds": TIMES.as_unit("s"),
    "zoned": TIMES.tz_localize("Europe/Paris"),
    "durations": TIMES - TIMES[0],
    "ordered": pd.Categorical(["z", None, "a", "z"], ["z", "never", "a"], ordered=True),
    "integer categories": pd.Categorical([3, None, 1, 3], [3, 2, 1]),
    "intervals": pd.cut([1, np.nan, 7, 2], [0, 5, 10, 20]),
    "date categories": pd.Categorical(TIMES),
    "sparse": pd.arrays.SparseArray([0, np.nan, 2.5, 0], fill_value=0),
    "arrow int": pd.array([1, None, 3, 3], "int16[pyarrow]"),
    "arrow text": pd.array(["a", None, "b", "a"], pd.ArrowDtype(pa.string())),
    "arrow decimal": pd.array(DECIMALS, pd.ArrowDtype(pa.decimal128(30, 2))),
    "arrow date": pd.array([1, None, 3, 4], pd.ArrowDtype(pa.date32())),
    "arrow time": pd.array([1, None, 3, 4], pd.ArrowDtype(pa.time32("s"))),
    "arrow dictionary": pd.array(["a", None, "b", "a"], pd.ArrowDtype(pa.dictionary(pa.int8(), pa.string()))),
}
CARRIED = {
    "lists": [[1, 2], None, [], [3]],
    "arrays": [np.array([1.0]), None, np.array([2.0, 3.0]), np.array([4.0])],
    "tuples": [(1, "a"), None, (), (2,)],
    "structs": [{"a": 1}, None, {"a": 2}, {"a": 3}],
    "dicts": [{"a": 1}, None, {"b": [2]}, {3: dt.date(2024, 1, 1)}],
    "mixed": ["a", None, "b", 1],
    "naive and zoned": [
        dt.datetime(2024, 1, 1, tzinfo=dt.UTC),
        None,
        dt.datetime(2024, 1, 1),
        dt.datetime(2024, 1, 2),
    ],
    "empty dicts": [{}, None, {}, {}],
    "bytes": [b"\xff", None, b"", b"a"],
    "huge": [2**80, None, 1, 2],
    "complex": np.array([1j, 2, 3, 4]),
    "periods": pd.period_range("2024", periods=4, freq="M"),
    "interval": pd.interval_range(0, 4),
    "nothing": [None] * 4,
    "no floats": [np.nan] * 4,
    "no categories": pd.Categorical([None] * 4),
    "no dates": pd.Series([pd.NaT] * 4, dtype="M8[s]"),
    "arrow list": pd.array([[1], None, [], [2]], pd.ArrowDtype(pa.list_(pa.int8()))),
}


@pytest.mark.parametrize("name", [*IMPUTABLE, *CARRIED])
def test_every_dtype_comes_back_exactly(name):
    frame = pd.DataFrame({"x": (IMPUTABLE | CARRIED)[name]})
    before = frame.copy(deep=True)
    schema, stripes = read(frame, stripe_rows=3)
    restored = tables.to_pandas(schema, stripes)
    assert schema["x"].modelled == (name in IMPUTABLE)
    assert_frame_equal(restored, before, check_exact=True)
    assert list(map(type, restored.x)) == list(map(type, before.x))
    assert_frame_equal(frame, before)
    empty = Stripe(0, 0, {name: cells[:0] for name, cells in stripes[0].values.items()}, {})
    assert_frame_equal(tables.to_pandas(schema, [empty]), before[:0])


@pytest.mark.parametrize("name", IMPUTABLE)
def test_filled_cells_keep_the_dtype(name):
    frame = pd.DataFrame({"x": IMPUTABLE[name]})
    schema, [stripe] = read(frame)
    completed = tables.to_pandas(schema, [filled(stripe)])
    assert completed.x.dtype == frame.x.dtype
    assert completed.x.notna().all()


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(20, 8, -3, name="row"),
        pd.Index([5, 5, 1, 2], name="x"),
        pd.Index(["a", None, "c", "d"], name=("odd", 1)),
        pd.Index([1, "b", (1, 2), 2.5]),
        pd.date_range("2024", periods=4, tz="Asia/Tokyo"),
        pd.period_range("2024", periods=4, freq="Q"),
        pd.CategoricalIndex(["b", "a", "b", "b"], ["b", "c", "a"], ordered=True),
        pd.MultiIndex.from_product([["b", "a"], [1, 2]], names=["site", None]),
    ],
)
def test_any_index_comes_back_whole_and_by_stripe(index):
    frame = pd.DataFrame({"x": [1.5, np.nan, 2, 3]}, index=index)
    schema, stripes = read(frame, stripe_rows=1)
    assert_frame_equal(tables.to_pandas(schema, stripes), frame, check_index_type=True)
    assert list(tables.to_pandas(schema, stripes[2:3]).index) == list(index[2:3])


@pytest.mark.parametrize(
    "labels",
    [
        ["blood pressure", "a.b/c", "血圧"],
        ["row", "imputation", ""],
        ["a", "A", 7],
        pd.RangeIndex(3),
        pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)], names=["p", "q"]),
        pd.date_range("2024", periods=3),
    ],
)
def test_any_column_labels_come_back(labels):
    frame = pd.DataFrame(np.eye(3) / 2, columns=labels)
    assert_frame_equal(back(frame), frame, check_column_type=True)


def test_an_imputed_decimal_is_rounded_to_its_scale_and_range():
    schema, [stripe] = read(pa.table({"x": pa.array([Decimal("1.10"), None, None], pa.decimal128(4, 2))}))
    assert schema["x"].step == 0.01
    stripe.values["x"][1:], stripe.gaps = [2.346, 1000], {}
    assert tables.to_arrow(schema, stripe)["x"].to_pylist() == [Decimal(x) for x in ("1.10", "2.35", "99.99")]


def test_a_part_holds_only_its_own_rows():
    source = tables.open_source(pd.DataFrame({"x": np.arange(100_000.0)}), Settings(), map)
    assert len(pickle.dumps(source.part(500, 600))) < 3000


def test_the_result_does_not_share_memory_with_the_input():
    frame = pd.DataFrame({"id": np.arange(50), "x": np.linspace(0, 1, 50)})
    restored = back(frame)
    restored.iloc[0] = [7, 7]
    assert frame.iloc[0].tolist() == [0, 0]


def test_dask_partitions_may_be_empty_or_differ_in_categories():
    frame = pd.DataFrame({"x": np.arange(9) / 2, "g": list("bbbaaaccc")}, index=np.arange(9) * 10)
    lazy = dd.from_pandas(frame, npartitions=3).astype({"g": "category"})
    restored = back(lazy[lazy.x > 1], stripe_rows=4)
    assert_frame_equal(restored.astype({"g": "str"}), frame[3:])
    assert restored.g.dtype == "category"


def test_polars_frames_and_arrow_tables():
    rating = pl.Series(["high", None, "low"], dtype=pl.Enum(["low", "mid", "high"]))
    frame = pl.DataFrame({"n": [1, None, 3], "s": ["a", "a", None], "rating": rating, "l": [[1], [], None]})
    for table in (frame, frame.lazy(), frame.to_arrow()):
        schema, [stripe] = read(table)
        assert (schema["rating"].kind, schema["rating"].levels) == ("ordinal", ("low", "mid", "high"))
        assert tables.to_arrow(schema, stripe).to_pydict() == frame.to_dict(as_series=False)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.DataFrame({"x": []}), "empty"),
        (pd.DataFrame(index=[1, 2]), "empty"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "duplicate column name, 'a'"),
        (pd.DataFrame(np.zeros((1, 5001))), "limit of 5,000"),
        (pd.DataFrame({"x": [1, 2, -np.inf]}), r"'x' has an infinite value \(-inf\) in row 3"),
        (pd.DataFrame({"x": [1.5, 2.5, 3.5, 9e307]}), "too large"),
        (pd.DataFrame({"x": [1.5, "oops", 2]}), "row 2 has 'oops'"),
        (pd.DataFrame({"x": [*map(str, np.arange(20) / 4), "oops"]}), "row 21 has 'oops'"),
        (pd.DataFrame({"x": [object()]}), "'x' holds object"),
        (pa.table({"x": pa.array([(1, 1, 1)], pa.month_day_nano_interval())}), "cannot be stored"),
        (np.eye(2), "ndarray"),
    ],
)
def test_bad_frames_are_refused(table, message):
    with pytest.raises(InputError, match=message):
        schema_of(table)
