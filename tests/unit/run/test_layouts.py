"""What each layout of an export holds, read by DuckDB as a user would."""

import re
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal

import micefleet
from micefleet import InputError
from micefleet.locations import Location
from micefleet.tables.exports import remove_export

ROWS, M = 200, 3


@pytest.fixture(scope="module")
def source():
    random = np.random.default_rng(0)
    x, smoker = random.normal(size=ROWS), random.random(ROWS) < 0.5
    table = pd.DataFrame(
        {
            "visit_id": np.arange(ROWS)[::-1] + 1000,
            "x": x,
            "y": x + random.normal(size=ROWS),
            "n": pd.array(random.poisson(5, ROWS), "Int64"),
            "g": random.choice(["a", "b", "c"], ROWS),
            "smoker": smoker,
            "packs": np.where(smoker, random.gamma(3, size=ROWS), np.nan),
        }
    )
    for name in ("y", "n", "g", "packs"):
        table[name] = table[name].mask(random.random(ROWS) < 0.2)
    return table


@pytest.fixture(scope="module")
def run(source):
    return micefleet.impute(source, m=M, sweeps=2, discover=[], columns={"packs": {"only_where": "smoker"}})


def select(folder, query="from export", format="parquet", **tables):
    connection = duckdb.connect()
    connection.execute(f"create view export as from '{folder}/**/*.{format}'")
    for name, table in tables.items():
        connection.register(name, table)
    return connection.execute(query).df()


def assert_same(found, expected):
    assert_frame_equal(found[expected.columns].reset_index(drop=True), expected, check_dtype=False)


@pytest.mark.parametrize("format", ["parquet", "csv"])
def test_flags_mark_the_cells_that_were_filled(run, source, tmp_path, format):
    run.export(tmp_path, format, layout="flags")
    found = select(tmp_path, "from export where imputation = 1 order by row", format)
    assert found.row.tolist() == list(range(ROWS))
    assert_same(found, run.complete(1))
    filled = source.isna() & run.complete(1).notna()
    assert 0 < filled.packs.sum() < source.packs.isna().sum()
    assert_same(found, filled.add_suffix("_imputed"))


def test_cells_and_the_source_give_the_completed_table(run, source, tmp_path):
    run.export(tmp_path, layout="cells", key="visit_id")
    merged = ", ".join(f"coalesce(s.{name}, e.{name}) as {name}" for name in source)
    join = "source s left join export e on s.visit_id = e.visit_id and imputation = 2"
    assert_same(
        select(tmp_path, f"select {merged} from {join} order by 1 desc", source=source), run.complete(2)
    )
    cells = select(tmp_path, "select * exclude (visit_id, imputation) from export where imputation = 2")
    filled = source.isna() & run.complete(2).notna()
    assert (len(cells), cells.count().sum()) == (filled.any(axis=1).sum(), filled.sum().sum())


def test_the_long_form_of_mice_begins_with_the_incomplete_table(run, source, tmp_path):
    run.export(tmp_path, "csv", layout="mice")
    found = select(tmp_path, format="csv")
    assert list(found) == [".imp", ".id", *source]
    assert found[".id"].tolist() == list(range(1, ROWS + 1)) * (M + 1)
    for number, expected in enumerate([source, *map(run.complete, range(M))]):
        assert_same(found[found[".imp"] == number], expected)


def test_a_key_that_would_join_wrongly_is_refused(run, tmp_path):
    refusals = {"smoker": r"Rows \d+ and \d+ have the same 'smoker'", "y": "has gaps", "visit": "'visit_id'"}
    for key, refusal in refusals.items():
        with pytest.raises(InputError, match=refusal):
            run.export(tmp_path, layout="cells", key=key)
    assert not list(tmp_path.iterdir())
    assert run.export(tmp_path, layout="cells", key=["smoker", "x"])


@pytest.mark.parametrize("layout", ["tables", "mice"])
def test_removing_an_export_spares_other_files(run, tmp_path, layout):
    run.export(tmp_path, layout=layout, partition={"date": "2027-01-01"})
    (folder := tmp_path / "date=2027-01-01").joinpath("notes.txt").write_text("mine")
    for _ in range(2):
        remove_export(Location.parse(folder), "parquet")
        assert [path.name for path in folder.rglob("*")] == ["notes.txt"]


def test_times_are_microseconds_and_lose_nothing(tmp_path):
    whole = pd.date_range("1969-12-30", periods=30, freq="7h", unit="ns", tz="Europe/Oslo")
    table = pd.DataFrame({"whole": whole, "fine": whole + pd.Timedelta(1001, "ns"), "x": np.sin(range(30))})
    table.loc[3, "x"] = np.nan
    [key] = micefleet.impute(table, m=1, sweeps=1, discover=[]).export(tmp_path)
    found = pq.ParquetFile(tmp_path / key).read()
    assert found.schema.types[:2] == [pa.timestamp("us", "Europe/Oslo")] * 2
    assert found.column_names == ["whole", "fine", "x", "fine_nanoseconds"]
    frame = found.to_pandas()
    assert (frame.whole == table.whole).all()
    assert (frame.fine + pd.to_timedelta(frame.fine_nanoseconds, "ns") == table.fine).all()


def test_rubins_rules_in_sql_agree_with_means(run, tmp_path):
    page = (Path(__file__).parents[3] / "docs/exports.md").read_text()
    query = re.findall(r"```sql\n(.*?)```", page, re.DOTALL)[-1]
    run.export(tmp_path)
    completed = select(tmp_path, "select imputation, y as bmi, smoker as clinic from export")
    found, expected = select(tmp_path, query, completed=completed), run.means("y", by="smoker", groups=[])
    for name in ("estimate", "std_error", "df"):
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-9)
