"""The same rows give the same completed tables, whatever they are read from."""

import gzip
import io
from unittest import mock

import boto3
import dask.dataframe as dd
import obstore
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from distributed import Client
from pandas.testing import assert_frame_equal

import micefleet
from micefleet import tables
from micefleet.demo import PAIN_LEVELS, clinic_table
from micefleet.locations import Location
from micefleet.settings import Settings
from micefleet.tables import files, layouts
from micefleet.tables.cache import CACHE
from tests.services import dask_cluster, s3_server

TABLE = clinic_table(600).astype(dict.fromkeys(["clinic", "smoker", "pain"], object)).infer_objects()
SETTINGS = {"m": 2, "sweeps": 2, "columns": {"pain": {"kind": "ordinal", "levels": list(PAIN_LEVELS)}}}


@pytest.fixture(scope="module")
def expected():
    return micefleet.impute(TABLE, **SETTINGS).complete(1)


def assert_same(run, expected):
    assert_frame_equal(run.complete(1).astype({"pain": "str"}), expected, check_dtype=False, check_exact=True)


@pytest.mark.parametrize("convert", [pa.table, pl.from_pandas, lambda table: dd.from_pandas(table, 3)])
def test_other_frames(convert, expected):
    assert_same(micefleet.impute(convert(TABLE), **SETTINGS), expected)


@pytest.mark.parametrize(
    ("name", "writer", "options"),
    [
        ("t.parquet", "to_parquet", {}),
        ("t.csv", "to_csv", {"na_rep": "NA"}),
        ("t.csv.gz", "to_csv", {"sep": ";", "decimal": ","}),
        ("t.xlsx", "to_excel", {}),
    ],
)
def test_files(tmp_path, name, writer, options, expected):
    getattr(TABLE, writer)(tmp_path / name, index=False, **options)
    assert_same(micefleet.impute(tmp_path / name, tmp_path / "run", **SETTINGS), expected)


def test_lazy_tables_and_exports_equal_the_completed_table(tmp_path):
    table = clinic_table(300).set_index("patient")
    run = micefleet.impute(table, tmp_path / "run", m=2, sweeps=1)
    assert_frame_equal(run.to_dask(1).compute(), run.complete(1))
    run.export(tmp_path / "tables")
    exported = pd.read_parquet(tmp_path / "tables" / "imputation=1").set_index("patient")
    assert_frame_equal(exported, run.complete(1))


def test_bad_input_leaves_nothing_behind(tmp_path):
    (tmp_path / "t.csv").write_text("x,y\n1,2\n3,oops\n5,6\n")
    with pytest.raises(micefleet.InputError, match="row 2 has 'oops'"):
        micefleet.impute(tmp_path / "t.csv", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def lake():
    with s3_server() as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        bucket = Location.parse("s3://lake")
        for number in range(3):
            rows = TABLE[200 * number : 200 * number + 200]
            bucket.put(f"parquet/part-{number}.parquet", rows.to_parquet(row_group_size=70))
            bucket.put(f"csv/{number}.csv.gz", gzip.compress(rows.to_csv(index=False).encode()))
        bucket.put("parquet/_SUCCESS", b"")
        bucket.put("t.csv", TABLE.to_csv(index=False).encode())
        TABLE.to_excel(book := io.BytesIO(), index=False)
        bucket.put("t.xlsx", book.getvalue())
        yield server


@pytest.mark.parametrize("path", ["parquet/", "parquet/part-*.parquet", "csv", "t.csv", "t.xlsx"])
def test_objects_on_s3_are_read_by_ranges(lake, path, expected, monkeypatch):
    monkeypatch.setattr(files, "_FETCH_WHOLE_BYTES", 0)
    assert_same(micefleet.impute(f"s3://lake/{path}", **SETTINGS), expected)


def test_a_missing_object_is_named(lake):
    with pytest.raises(micefleet.InputError, match=r"s3://lake/absent\.csv does not exist"):
        micefleet.impute("s3://lake/absent.csv")


@pytest.mark.slow
def test_workers_that_share_no_disk_read_every_kind_of_input(lake, expected):
    with dask_cluster(1, lake.environment) as cluster, Client(cluster.address) as client:
        inputs = ["s3://lake/csv", "s3://lake/t.xlsx", TABLE, dd.from_pandas(TABLE, 3).persist()]
        for number, table in enumerate(inputs):
            assert_same(
                micefleet.impute(table, f"s3://lake/run{number}", client=client, **SETTINGS), expected
            )
        run = micefleet.open("s3://lake/run0", client)
        run.export("s3://lake/export", format="csv")
    assert len(Location.parse("s3://lake/export").entries()) == 2


@pytest.mark.parametrize("whole_bytes", [0, 1 << 20])
@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_an_object_that_is_replaced_between_passes_is_refused(lake, monkeypatch, suffix, whole_bytes):
    def put(cells):
        content = getattr(pd.DataFrame({"x": cells}), f"to_{suffix}")(index=False)
        Location.parse("s3://lake").put(f"moving.{suffix}", content.encode() if suffix == "csv" else content)

    monkeypatch.setattr(files, "_FETCH_WHOLE_BYTES", whole_bytes)
    put([1.5, 2.5])
    source = tables.open_source(f"s3://lake/moving.{suffix}", Settings(), map)
    schema = tables.profile(source, Settings(), map)
    put([3.5, 4.5])
    CACHE.clear()
    with pytest.raises(micefleet.InputError, match="changed or vanished"):
        tables.read_stripe(source.part(0, 2), schema, Settings())


@pytest.mark.slow
@pytest.mark.parametrize("format", ["delta", "iceberg"])
def test_tables_on_s3_are_written_and_read_by_workers(lake, expected, format):
    table = f"s3://lake/{format} table"
    with dask_cluster(1, lake.environment) as cluster, Client(cluster.address) as client:
        micefleet.impute(TABLE, out=f"s3://lake/{format}-run", **SETTINGS)
        run = micefleet.open(f"s3://lake/{format}-run", client)
        for date in ("1", "2", "1"):
            run.export(f"{table}/date={date}/", format, overwrite=True)
        settings = {"m": 1, "sweeps": 1, "read": {"where": {"imputation": 1}}, "client": client}
        again = micefleet.impute(f"{table}/date=1/", out=f"s3://lake/{format}-again", **settings)
        assert_frame_equal(again.complete(0), expected, check_dtype=False, check_exact=True)
    for path in (f"{table}/**/*.parquet", f"s3://lake/{format} t*/**/part*.parquet"):
        with pytest.raises(micefleet.InputError, match="include deleted rows"):
            micefleet.impute(path)


def test_a_glob_lists_only_the_folders_that_it_can_match(lake, monkeypatch):
    for key in ("2026/deep/a.csv", "2027/a.csv", "2027/deep/a.csv", "2027/b.txt"):
        Location.parse("s3://lake/years").put(key, b"x")
    monkeypatch.setattr(obstore, "list", whole := mock.Mock(wraps=obstore.list))
    monkeypatch.setattr(obstore, "list_with_delimiter", level := mock.Mock(wraps=obstore.list_with_delimiter))
    assert [file.key for file in files.find_files("s3://lake/years/*7/*.csv")] == ["2027/a.csv"]
    listed = [call.args[1] for call in level.call_args_list]
    assert listed[:2] == ["years", "years/2027"]
    assert not whole.called and not [path for path in listed if "2026" in path or "deep" in path]


def test_folder_markers_are_no_obstacle_to_an_export(lake):
    keys = [lake.environment[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")]
    client = boto3.Session(*keys, region_name="us-east-1").client("s3", endpoint_url=lake.url)
    run = micefleet.impute(TABLE, **SETTINGS)
    for format in ("parquet", "delta"):
        for marker in ("", "imputation=0/", "imputation=1_$folder$"):
            client.put_object(Bucket="lake", Key=f"marked-{format}/{marker}")
        assert len(run.export(f"s3://lake/marked-{format}", format)) == 2


def test_a_failed_export_to_s3_is_blocked_and_can_be_tried_again(lake, monkeypatch):
    run, folder = micefleet.impute(TABLE, **SETTINGS), Location.parse("s3://lake/retried")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(layouts, "to_arrow", lambda *_: 1 / 0)
        run.export(folder.url)
    assert [entry.key for entry in folder.entries()] == [
        f"imputation={number}/part-unfinished.parquet" for number in (0, 1)
    ]
    assert run.export(folder.url) == [entry.key for entry in folder.entries()]
