import datetime as dt
import subprocess
import sys

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal

from micefleet import InputError, tables
from micefleet.settings import Settings
from micefleet.tables import parquet
from tests.unit.tables.trip import back, read, schema_of


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    rows = 6000
    return pd.DataFrame(
        {
            "key": rng.permutation(rows),
            "x": np.where(rng.random(rows) < 0.2, np.nan, rng.normal(size=rows)),
            "n": pd.Series(rng.integers(0, 50_000, rows), dtype="Int32").mask(rng.random(rows) < 0.2),
            "pain": pd.Categorical.from_codes(
                rng.integers(-1, 2, rows), ["none", "mild", "bad"], ordered=True
            ),
            "site": np.sort(rng.choice(["b", "a", "c"], rows)),
            "seen": pd.date_range("2024", periods=rows, freq="h", tz="Europe/Paris"),
        }
    )


def write(folder, **files):
    for name, columns in files.items():
        pq.write_table(pa.table(columns), folder / f"{name}.parquet")
    return folder


def test_the_split_into_files_changes_nothing(frame, tmp_path):
    frame.to_parquet(tmp_path / "whole.parquet", row_group_size=700)
    (tmp_path / "parts").mkdir()
    cuts = [0, 0, 1, *range(3, 6000, 173), 6000]
    for number in range(len(cuts) - 1):
        frame[cuts[number] : cuts[number + 1]].to_parquet(tmp_path / "parts" / f"part-{number}.parquet")
    for path in ("whole.parquet", "parts", "parts/*.parquet", "**/part-*"):
        schema, stripes = read(tmp_path / path)
        assert schema.columns == schema_of(frame).columns
        assert_frame_equal(tables.to_pandas(schema, stripes), frame)


def test_a_row_group_too_large_to_hold_is_read_in_windows(frame, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "BUDGET_BYTES", 50_000)
    monkeypatch.setattr(parquet, "_WINDOW_BYTES", 40_000)
    frame.to_parquet(path := tmp_path / "a.parquet")
    assert len(tables.open_source(path, Settings(), map).pieces) > 5
    assert_frame_equal(back(path), frame)


@pytest.mark.parametrize("index", ["key", ["site", "key"], None])
def test_the_index_that_pandas_wrote_comes_back(frame, tmp_path, index):
    indexed = frame.set_index(index) if index else frame[10::2]
    indexed.to_parquet(tmp_path / "a.parquet")
    assert_frame_equal(back(tmp_path / "a.parquet"), indexed)


@pytest.mark.parametrize("writer", ["pandas", "duckdb"])
def test_hive_partitions_become_columns(tmp_path, writer):
    frame = pd.DataFrame({"x": [1.5, 2.5, 3.5], "year": [9, 10, 10], "site": ["a/b c", "007", None]})
    if writer == "pandas":
        frame.to_parquet(tmp_path / "t", partition_cols=["year", "site"])
    else:
        duckdb.from_arrow(pa.table(frame)).to_parquet(str(tmp_path / "t"), partition_by=["year", "site"])
    (tmp_path / "t" / "_SUCCESS").touch()
    (tmp_path / "t" / ".part.crc").write_text("x")
    (tmp_path / "t" / "empty.parquet").touch()
    assert_frame_equal(back(tmp_path / "t"), frame)


def test_files_may_differ_in_columns_types_and_dictionaries(tmp_path):
    def coded(*labels):
        return pa.array(labels).dictionary_encode()

    write(
        tmp_path,
        a={"x": [1, 2], "g": coded("z", "y"), "s": pa.nulls(2, pa.int32())},
        b={"g": coded("x", "z"), "x": [np.nan, None], "s": ["p", "p"], "late": [2**60 + 1, 2**60 + 1]},
        c={"x": pa.array([], pa.string())},
    )
    schema, [stripe] = read(tmp_path)
    assert [column.missing for column in schema.columns] == [2, 0, 2, 2]
    assert schema["g"].levels == ("x", "y", "z")
    restored = tables.to_pandas(schema, [stripe])
    assert restored.g.tolist() == ["z", "y", "x", "z"]
    assert tables.to_arrow(schema, stripe)["late"].to_pylist() == [None, None, 2**60 + 1, 2**60 + 1]


def test_ordered_dictionaries_are_joined_or_refused(tmp_path):
    def ordered(*labels):
        return {"g": pa.DictionaryArray.from_arrays([0, 1], labels, ordered=True)}

    write(tmp_path, a=ordered("mild", "bad"), b=ordered("none", "mild"))
    assert schema_of(tmp_path)["g"].levels == ("none", "mild", "bad")
    with pytest.raises(InputError, match="order of the levels of 'g'"):
        schema_of(write(tmp_path, c=ordered("bad", "none")))


def test_integer_identifiers_with_gaps_stay_exact(tmp_path):
    restored = back(write(tmp_path, a={"id": [2**60 + 1, None, 2**60 + 3]}))
    assert restored.id.tolist() == [2**60 + 1, pd.NA, 2**60 + 3]


def test_the_dtype_that_pandas_noted_gives_way_to_a_wider_one(tmp_path):
    pd.DataFrame({"x": [1], "n": [1]}, dtype="Int64").to_parquet(tmp_path / "a.parquet")
    pd.DataFrame({"x": [2.5], "n": [2]}).to_parquet(tmp_path / "b.parquet")
    restored = back(tmp_path, columns={"n": {"merge": {"low": [1]}}})
    assert restored.to_dict("list") == {"x": [1, 2.5], "n": ["low", "2"]}


def test_far_timestamps_from_spark_and_a_linked_file(tmp_path):
    moments = [dt.datetime(9999, 12, 31), dt.datetime(2024, 1, 1)]
    pq.write_table(pa.table({"t": moments}), tmp_path / "blob.dat", flavor="spark", store_schema=False)
    (tmp_path / "t.parquet").symlink_to(tmp_path / "blob.dat")
    assert back(tmp_path / "t.parquet").t.tolist() == moments


def test_an_ordered_category_of_numbers_stays_ordinal(tmp_path):
    pd.DataFrame({"x": pd.Categorical([5, 1, None, 2], ordered=True)}).to_parquet(tmp_path / "a.parquet")
    column = schema_of(tmp_path)["x"]
    assert (column.kind, column.levels) == ("ordinal", (1, 2, 5))


def test_the_stamp_follows_the_files(tmp_path):
    def stamp():
        return tables.open_source(tmp_path, Settings(), map).stamp

    write(tmp_path, a={"x": [1]})
    first = stamp()
    assert stamp() == first
    write(tmp_path, a={"x": [1, 2]})
    assert stamp() != first


def test_bad_folders_are_refused_by_name(tmp_path):
    with pytest.raises(InputError, match=r"absent\.parquet does not exist"):
        schema_of(tmp_path / "absent.parquet")
    with pytest.raises(InputError, match=r"row 2 of b\.parquet"):
        schema_of(write(tmp_path, a={"x": [1.5]}, b={"x": [1, np.inf]}))
    with pytest.raises(InputError, match="'x' is double and string"):
        schema_of(write(tmp_path, b={"x": ["a"]}))
    (tmp_path / "b.parquet").write_text("cut short")
    with pytest.raises(InputError, match=r"Cannot read .*b\.parquet"):
        schema_of(tmp_path)
    (tmp_path / "_delta_log").mkdir()
    (tmp_path / "_delta_log" / "0.json").write_text("{}")
    with pytest.raises(InputError, match="Delta"):
        schema_of(tmp_path)


def test_plain_parquet_needs_no_heavy_import(frame, tmp_path):
    frame.drop(columns="seen").to_parquet(tmp_path / "a.parquet", row_group_size=2500)
    script = """
import sys
from micefleet import tables
from micefleet.settings import Settings
source = tables.open_source(sys.argv[1], Settings(), map)
tables.read_stripe(source.part(5, 5000), tables.profile(source, Settings(), map), Settings())
print(sorted({"pandas", "duckdb", "pyarrow.dataset"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).strip() == "[]"


def test_a_partition_called_null_is_a_gap_only_where_duckdb_wrote_it(tmp_path):
    frame = pd.DataFrame({"x": [1, 2], "result": ["NULL", "POS"]})
    frame.to_parquet(tmp_path / "pandas", partition_cols=["result"])
    assert back(tmp_path / "pandas").result.tolist() == ["NULL", "POS"]
    for label, part in frame.groupby("result"):
        (folder := tmp_path / "duckdb" / f"result={label}").mkdir(parents=True)
        part[["x"]].to_parquet(folder / "data_0.parquet", index=False)
    assert back(tmp_path / "duckdb").result.isna().tolist() == [True, False]
