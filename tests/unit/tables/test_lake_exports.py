"""Exports to Delta and Iceberg tables, read back by each format's own library."""

import datetime
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake
from pyiceberg.table import StaticTable

from micefleet import InputError, tables
from micefleet.locations import Location
from micefleet.tables.exports import destination_of, remove_export
from micefleet.tables.lake.iceberg_catalogs import FolderCatalog
from tests.unit.tables.trip import Completed, read

both = pytest.mark.parametrize("format", ["delta", "iceberg"])


def export(columns, where, format, mapper=map, **options):
    completed = Completed(*read(pa.table(columns), stripe_rows=2))
    return tables.export(completed, where, mapper, format, **options)


def rows(root, format):
    if format == "delta":
        return DeltaTable(root).to_pyarrow_dataset().to_table()
    return StaticTable.from_metadata(str(root)).scan().to_arrow()


def by_date(root, format, column="x"):
    return rows(root, format).to_pandas().groupby("date")[column].agg(sorted).to_dict()


def commits(root, format):
    return len(list(root.glob("_delta_log/*.json" if format == "delta" else "metadata/*.metadata.json")))


@both
def test_a_partition_is_replaced_and_removed_in_one_commit(tmp_path, format):
    export({"x": [1.5, None, 2.5]}, tmp_path / "date=2027-01-01", format)
    export({"x": [7.5]}, tmp_path, format, partition={"date": "2027-01-02"})
    assert by_date(tmp_path, format) == {"2027-01-01": [1.5] * 4 + [2.5] * 2, "2027-01-02": [7.5] * 2}
    with pytest.raises(InputError, match="date=2027-01-01 already holds an export"):
        export({"x": [3.5]}, tmp_path / "date=2027-01-01", format)
    before = commits(tmp_path, format)
    export({"x": [3.5]}, tmp_path / "date=2027-01-01", format, overwrite=True)
    assert by_date(tmp_path, format) == {"2027-01-01": [3.5] * 2, "2027-01-02": [7.5] * 2}
    assert sorted(rows(tmp_path, format)["imputation"].to_pylist()) == [0, 0, 1, 1]
    for _ in range(2):
        remove_export(Location.parse(tmp_path / "date=2027-01-01"), format)
    assert by_date(tmp_path, format) == {"2027-01-02": [7.5] * 2}
    assert commits(tmp_path, format) == before + 2


@both
def test_a_table_without_partitions_is_replaced_whole(tmp_path, format):
    remove_export(Location.parse(tmp_path / "absent"), format)
    assert not list(tmp_path.iterdir())
    export({"x": [1.5]}, tmp_path, format)
    export({"x": [2.5]}, tmp_path, format, overwrite=True)
    assert rows(tmp_path, format)["x"].to_pylist() == [2.5] * 2
    with pytest.raises(InputError, match="partitioned by nothing, and the export by date"):
        export({"x": [2.5]}, tmp_path / "date=1", format, overwrite=True)


@both
@pytest.mark.parametrize("value", ["a b/c%20'd:é, and longer than any bound", 7, datetime.date(2027, 1, 1)])
def test_partition_values_stay_as_they_are(tmp_path, format, value):
    other = value + (datetime.timedelta(1) if isinstance(value, datetime.date) else type(value)(1))
    for x, date in ((1.5, value), (2.5, other), (3.5, value)):
        export({"x": [x]}, tmp_path, format, partition={"date": date}, overwrite=True)
    assert by_date(tmp_path, format) == {value: [3.5] * 2, other: [2.5] * 2}


@both
def test_a_failed_export_changes_no_row(tmp_path, format):
    def failing(function, items):
        yield function(next(iter(items)))
        raise OSError("The workers are gone.")

    for earlier in ({}, {"1": [1.5] * 2}):
        with pytest.raises(OSError, match="gone"):
            export({"x": [5.5, 6.5, 7.5]}, tmp_path / "date=1", format, failing, overwrite=True)
        assert by_date(tmp_path, format) == earlier
        export({"x": [1.5]}, tmp_path / "date=1", format, overwrite=True)


@both
def test_writers_at_once_lose_no_night_and_double_none(tmp_path, format):
    def write(day):
        export({"x": [day + 0.5]}, tmp_path / f"date={day}", format, overwrite=True)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, [1, 2, 2, 3]))
    assert by_date(tmp_path, format) == {"1": [1.5] * 2, "2": [2.5] * 2, "3": [3.5] * 2}


@pytest.mark.parametrize(
    ("format", "draft"), [("delta", f"_delta_log/{0:020}.json#1"), ("iceberg", "metadata/v1.metadata.json#1")]
)
def test_the_draft_of_a_first_commit_stops_no_other_writer(tmp_path, format, draft):
    (tmp_path / draft).parent.mkdir()
    (tmp_path / draft).write_text('{"commitIn')
    export({"x": [1.5]}, tmp_path / "date=1", format)
    assert by_date(tmp_path, format) == {"1": [1.5] * 2}


@both
@pytest.mark.parametrize("earlier", [0, 1])
def test_a_writer_that_is_overtaken_still_replaces_the_partition(tmp_path, monkeypatch, format, earlier):
    export({"x": [0.5]}, tmp_path / f"date={earlier}", format)
    owner, name = (
        (DeltaTable, "create_write_transaction") if format == "delta" else (FolderCatalog, "commit_table")
    )

    def overtaken(*arguments):
        monkeypatch.undo()
        export({"x": [1.5]}, tmp_path / "date=1", format, overwrite=True)
        return getattr(owner, name)(*arguments)

    monkeypatch.setattr(owner, name, overtaken)
    export({"x": [2.5]}, tmp_path / "date=1", format, overwrite=True)
    assert by_date(tmp_path, format)["1"] == [2.5] * 2


@both
def test_columns_may_come_and_go_but_no_value_is_changed(tmp_path, format):
    export({"x": [1.5], "n": [1], "empty": pa.nulls(1)}, tmp_path / "date=1", format)
    export({"x": [2], "empty": ["a"], "new": [True]}, tmp_path / "date=2", format)
    assert rows(tmp_path, format).sort_by("x").select(["x", "n", "empty", "new"]).to_pylist()[1:3] == [
        {"x": 1.5, "n": 1, "empty": None, "new": None},
        {"x": 2.0, "n": None, "empty": "a", "new": True},
    ]
    for cells in ([1.5], ["seven"]):
        with pytest.raises(InputError, match=r"'n' is (double|string) in this run.*int64"):
            export({"n": cells}, tmp_path / "date=3", format)
    assert len(rows(tmp_path, format)) == 4


@both
def test_rows_must_belong_to_their_partition(tmp_path, format):
    day = datetime.datetime(2027, 1, 1)
    export({"x": [1.5], "date": [day]}, tmp_path / "date=2027-01-01", format)
    assert by_date(tmp_path, format) == {day.date(): [1.5] * 2}
    with pytest.raises(InputError, match="'date' has values other than the partition's"):
        export({"x": [1.5], "date": [day]}, tmp_path / "date=2027-01-02", format)


@both
def test_every_type_has_a_place(tmp_path, format):
    moment = pd.Timestamp("2027-01-01 10:00:00.000001", tz="Europe/Oslo")
    given = {
        "a b.c": (pa.array([200], pa.uint8()), 200),
        "huge": (pa.array([2**64 - 1], pa.uint64()), Decimal(2**64 - 1)),
        "label": (pa.array(["a"]).dictionary_encode(), "a"),
        "zoned": (pa.array([moment], pa.timestamp("ns", "Europe/Oslo")), moment),
        "naive": (pa.array([0], pa.timestamp("s")), datetime.datetime(1970, 1, 1)),
        "clock": (pa.array([datetime.time(10, 30)], pa.time32("s")), "10:30:00"),
        "wait": (pa.array([1500], pa.duration("ms")), 1.5),
        "price": (pa.array([Decimal("1.25")]), Decimal("1.25")),
        "tags": (pa.array([[{"k": 1}]]), [{"k": 1}]),
        "bytes": (pa.array([b"ab"], pa.binary(2)), b"ab"),
    }
    export({name: cells for name, (cells, _) in given.items()}, tmp_path, format)
    assert rows(tmp_path, format).select(list(given)).to_pylist()[0] == {n: v for n, (_, v) in given.items()}


def test_other_data_is_never_replaced(tmp_path):
    theirs = tmp_path / "theirs"
    write_deltalake(theirs, pa.table({"x": [9.5], "date": ["1"]}), partition_by="date")
    for format, refusal in {
        "delta": "other data",
        "iceberg": "within the Delta",
        "csv": "within the Delta",
    }.items():
        with pytest.raises(InputError, match=refusal):
            export({"x": [1.5]}, theirs / "date=1", format, overwrite=True)
    remove_export(Location.parse(theirs / "date=1"), "delta")
    assert by_date(theirs, "delta") == {"1": [9.5]}
    with pytest.raises(InputError, match="holds other files"):
        export({"x": [1.5]}, tmp_path, "delta", overwrite=True)
    export({"x": [1.5]}, tmp_path / "ours/date=1", "delta")
    with pytest.raises(InputError, match="holds the layout 'tables'"):
        export({"x": [1.5]}, tmp_path / "ours/date=2", "delta", layout="cells")
    with pytest.raises(InputError, match="name one whole partition"):
        export({"x": [1.5]}, tmp_path / "ours", "delta", overwrite=True)


def test_a_catalogs_table_is_written_by_name_alone(catalog):
    for x in (1.5, 2.5):
        export({"x": [x]}, "iceberg://lake/db.filled/date=1/", "iceberg", overwrite=True)
    table = catalog.load_table("db.filled")
    assert table.scan().to_arrow()["x"].to_pylist() == [2.5] * 2
    with pytest.raises(InputError, match="belongs to a catalog"):
        export({"x": [1.5]}, f"{table.location()}/date=2", "iceberg")
    remove_export(destination_of("iceberg://lake/db.filled/date=1/", "iceberg"), "iceberg")
    assert not len(table.refresh().scan().to_arrow())
