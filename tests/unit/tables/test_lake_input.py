"""The live rows of Delta and Iceberg tables.

Neither library writes deletion vectors or delete files, so these tests write them as the specifications say.
"""

import base64
import datetime
import json
import shutil
import struct
import sys
import uuid
import zlib
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from pyiceberg import manifest
from pyiceberg.table.update.snapshot import _FastAppendFiles
from pyiceberg.transforms import DayTransform
from pyiceberg.typedef import Record
from pyiceberg.types import LongType, StringType
from pyroaring import BitMap64

import micefleet
from micefleet import InputError, tables
from micefleet.settings import Settings, validate
from micefleet.tables import parquet

ONE, TWO = "2027-01-01", "2027-01-02"


def night(date, numbers):
    numbers = list(numbers)
    return pa.table({"n": numbers, "x": np.sin(numbers), "date": [date] * len(numbers)})


def source_of(path, **read):
    return tables.open_source(str(path), validate(Settings, {"read": read}), map)


def rows_of(path, **read):
    source = source_of(path, **read)
    return source.part(0, source.rows).read(source.layout, {})


def numbers(path, **read):
    return sorted(rows_of(path, **read)["n"].to_pylist())


class Delta:
    def __init__(self, folder, _):
        self.root = self.data = folder / "table"

    def append(self, rows):
        write_deltalake(self.root, rows, partition_by="date", mode="append")

    def delete(self, condition):
        DeltaTable(self.root).delete(condition)


class Iceberg:
    def __init__(self, folder, catalog):
        self.root, self.data = folder / "db/visits", folder / "db/visits/data"
        self.catalog, self.table = catalog, None

    def append(self, rows):
        if not self.table:
            self.table = self.catalog.create_table("db.visits", rows.schema)
            self.table.update_spec().add_identity("date").commit()
        self.table.append(rows)

    def delete(self, condition):
        self.table.delete(condition)


@pytest.fixture(params=[Delta, Iceberg])
def lake(request, tmp_path, catalog):
    return request.param(tmp_path, catalog)


@pytest.fixture
def filled(lake):
    lake.append(night(ONE, range(10)))
    lake.append(night(TWO, range(10, 20)))
    lake.delete("n < 3")
    return lake


def test_only_live_rows_are_read(filled):
    assert numbers(filled.root) == list(range(3, 20))
    assert rows_of(filled.root).column_names == ["n", "x", "date"]
    expected = night(ONE, range(3, 10)).drop_columns("date")
    assert rows_of(f"{filled.data}/date={ONE}/") == expected
    assert rows_of(filled.root, where={"date": datetime.date(2027, 1, 1)}) == expected
    assert rows_of(filled.root, where={"n": 12}).to_pylist() == [{"x": np.sin(12), "date": TWO}]
    with pytest.raises(InputError, match="has no rows where date is 2027-01-03"):
        source_of(filled.data / "date=2027-01-03")


def test_no_path_reads_a_tables_files_loose(filled, tmp_path):
    file = next(filled.data.glob("date=*/*.parquet"))
    (tmp_path / "link").symlink_to(file.parent)
    within = [file, file.parent / "*.parquet", filled.root / "**/*.parquet", filled.data / "date=*"]
    for path in (*within, filled.root.parent, tmp_path / "**/date=*/*.parquet", filled.data / "n=3"):
        with pytest.raises(InputError, match="whose files include deleted rows"):
            source_of(path, format="parquet")
    assert min(numbers(tmp_path / "link")) >= 3


def test_a_snapshot_is_pinned_and_a_stamp_follows_its_own_partition(filled):
    path = filled.data / f"date={ONE}"
    before = source_of(path)
    filled.append(night(TWO, [20]))
    filled.delete("n = 15")
    after = source_of(path)
    assert after.stamp == before.stamp
    assert after.original["snapshot"] != before.original["snapshot"]
    filled.delete("n = 5")
    assert source_of(path).stamp != before.stamp
    assert before.part(0, 7).read(before.layout, {})["n"].to_pylist() == list(range(3, 10))
    for file in path.iterdir():
        file.unlink()
    with pytest.raises(InputError, match="part of the table, but is missing"):
        source_of(path)


def test_rows_are_chosen_by_any_type(lake):
    day = datetime.datetime(2027, 1, 1, tzinfo=datetime.UTC)
    moments = [day + datetime.timedelta(microseconds=us) for us in (-1, 0, 86_399_999_999, 86_400_000_000)]
    columns = {
        "zoned": moments,
        "naive": [each.replace(tzinfo=None) for each in moments],
        "day": [each.date() for each in moments],
        "flag": [False, True, True, None],
        "price": [Decimal(each) for each in ("1.00", "2.50", "2.50", "3.00")],
        "it's": ["", "a' or 'b'='b", "a' or 'b'='b", None],
    }
    for n in range(4):
        lake.append(pa.table({"n": range(4), "date": ["a b/c%"] * 4, **columns}).slice(n, 1))
    asked = {"zoned": ONE, "naive": ONE, "day": ONE, "flag": True, "price": "2.5", "it's": "a' or 'b'='b"}
    for name, value in asked.items():
        assert numbers(lake.root, where={name: value}) == [1, 2]
    assert "zoned" in source_of(lake.root, where={"zoned": ONE}).layout.names
    assert numbers(lake.data / "date=a%20b%2Fc%25") == [0, 1, 2, 3]
    for where, refusal in [({"day": "soon"}, "'day' is date32"), ({"dya": ONE}, "did you mean 'day'")]:
        with pytest.raises(InputError, match=refusal):
            source_of(lake.root, where=where)


def test_a_run_records_its_snapshot_and_new_rows_are_chosen_afresh(tmp_path):
    root = tmp_path / "table"
    write_deltalake(root, night(ONE, range(50)), partition_by="date")
    write_deltalake(root, night(TWO, range(20)), partition_by="date", mode="append")
    settings = {"m": 1, "sweeps": 1, "discover": [], "read": {"where": {"date": ONE}}}
    run = micefleet.impute(root, **settings)
    assert run.manifest["input"]["snapshot"] == {"format": "delta", "table": str(root), "version": 1}
    assert run.apply(root / f"date={TWO}").schema.rows == 20
    with pytest.raises(InputError, match=r"output .* lies within the Delta table"):
        micefleet.impute(root / f"date={ONE}", out=root / "run")


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    write_deltalake(tmp_path, night(ONE, [1]))
    monkeypatch.delitem(sys.modules, "micefleet.tables.lake.delta", raising=False)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(InputError, match=r"pip install 'micefleet\[delta\]'"):
        source_of(tmp_path)


def actions(root, version=0):
    lines = (root / f"_delta_log/{version:020}.json").read_text().splitlines()
    return {name: body for line in lines for name, body in json.loads(line).items()}


def commit(root, **given):
    lines = [json.dumps({name: body}) for name, body in given.items()]
    (root / f"_delta_log/{DeltaTable(root).version() + 1:020}.json").write_text("\n".join(lines))


def z85(content):
    return base64.z85encode(content, pad=True).decode()


def bitmap(positions):
    return struct.pack("<I", 1681511377) + BitMap64(positions).serialize()


def framed(content):
    return struct.pack(">I", len(content)) + content + struct.pack(">I", zlib.crc32(content))


@pytest.mark.parametrize("storage", ["i", "u", "p"])
def test_deletion_vectors(tmp_path, monkeypatch, storage):
    write_deltalake(tmp_path, night(ONE, range(1000)), configuration={"delta.enableDeletionVectors": "true"})
    gone, name, added = [0, 7, *range(300, 600), 999], uuid.uuid4(), actions(tmp_path)["add"]
    content, file = bitmap(gone), tmp_path / f"ab/deletion_vector_{name}.bin"
    file.parent.mkdir()
    file.write_bytes(b"\x01" + framed(content))
    place = {"i": z85(content), "u": "ab" + z85(name.bytes), "p": file.as_uri()}[storage]
    vector = {
        "storageType": storage,
        "pathOrInlineDv": place,
        "sizeInBytes": len(content),
        "cardinality": len(gone),
    }
    vector |= {} if storage == "i" else {"offset": 1}
    commit(
        tmp_path, remove={"path": added["path"], "dataChange": True}, add=added | {"deletionVector": vector}
    )
    live = sorted(set(range(1000)) - set(gone))
    assert sorted(DeltaTable(tmp_path).to_pyarrow_table(engine="datafusion")["n"].to_pylist()) == live
    assert numbers(tmp_path) == live
    # A row group that is too large to hold is read in windows.
    monkeypatch.setattr(parquet, "BUDGET_BYTES", 1)
    monkeypatch.setattr(parquet, "_WINDOW_BYTES", 2500)
    assert len(source_of(tmp_path).pieces) > 4
    assert numbers(tmp_path) == live
    if storage != "i":
        file.write_bytes(file.read_bytes()[:-8] + bytes(8))
        with pytest.raises(InputError, match="damaged"):
            source_of(tmp_path)


@pytest.mark.parametrize("mode", ["name", "id"])
def test_column_mapping(tmp_path, mode):
    rows = pa.table({"a": [1], "b": [2], "c": [3], "s": [[{"u": 4}]], "date": [ONE]})
    write_deltalake(tmp_path, rows, partition_by="date", configuration={"delta.columnMapping.mode": mode})
    metadata = actions(tmp_path)["metaData"]
    a, b, c, s, date = fields = json.loads(metadata["schemaString"])["fields"]
    a["name"], b["name"], date["name"], s["type"]["elementType"]["fields"][0]["name"] = "b", "a", "day", "v"
    c["metadata"] = {"delta.columnMapping.id": 7, "delta.columnMapping.physicalName": "added-again"}
    metadata["configuration"]["delta.columnMapping.maxColumnId"] = "7"
    schema = json.dumps({"type": "struct", "fields": fields})
    commit(tmp_path, metaData=metadata | {"schemaString": schema, "partitionColumns": ["day"]})
    assert rows_of(tmp_path).to_pylist() == [{"b": 1, "a": 2, "c": None, "s": [{"v": 4}], "day": ONE}]
    assert rows_of(tmp_path / f"day={ONE}", where={"b": 1})["a"].to_pylist() == [2]


def test_a_delta_feature_that_is_not_known_is_refused(tmp_path):
    write_deltalake(tmp_path, night(ONE, [1]))
    features = {"readerFeatures": ["rowsInCloud"], "writerFeatures": ["rowsInCloud"]}
    commit(tmp_path, protocol={"minReaderVersion": 3, "minWriterVersion": 7, **features})
    with pytest.raises(InputError, match="rowsInCloud"):
        source_of(tmp_path)


def add_deletes(table, content, date, equality_ids=None):
    """Commits a table of deletes, or a Puffin file's bytes. With no date, it is for all partitions."""
    path = f"{table.location()}/data/{uuid.uuid4()}"
    puffin = isinstance(content, bytes)
    with table.io.new_output(path).create() as stream:
        stream.write(content) if puffin else pq.write_table(content, stream)
    file = manifest.DataFile.from_args(
        content=manifest.DataFileContent(2 if equality_ids else 1),
        file_path=path,
        file_format=manifest.FileFormat("PUFFIN" if puffin else "PARQUET"),
        partition=Record(date) if date else Record(),
        record_count=1,
        file_size_in_bytes=1,
        equality_ids=equality_ids,
    )

    class Writer(manifest.ManifestWriterV2):
        def content(self):
            return manifest.ManifestContent.DELETES

    class Producer(_FastAppendFiles):
        def _manifests(self):
            spec, output = table.specs()[1 if date else 0], self.new_manifest_output()
            with Writer(spec, table.schema(), output, self.snapshot_id, "null") as writer:
                writer.add(
                    manifest.ManifestEntry.from_args(status=1, snapshot_id=self.snapshot_id, data_file=file)
                )
            return [writer.to_manifest_file(), *self._existing_manifests()]

    with (
        table.transaction() as transaction,
        Producer(transaction.update_snapshot().fast_append()._operation, transaction, table.io) as producer,
    ):
        producer.append_data_file(file)


def with_ids(**columns):
    fields = [
        pa.field(name, pa.array(cells).type, metadata={"PARQUET:field_id": str(number)})
        for name, (number, cells) in columns.items()
    ]
    return pa.table([cells for _, cells in columns.values()], pa.schema(fields))


@pytest.mark.parametrize("puffin", [False, True])
def test_position_deletes(tmp_path, catalog, puffin):
    lake = Iceberg(tmp_path, catalog)
    lake.append(night(ONE, range(5)))
    [path] = [task.file.file_path for task in lake.table.scan().plan_files()]
    lake.append(night(ONE, range(5, 10)))
    content = with_ids(file_path=(2147483546, [path, path, "other"]), pos=(2147483545, [0, 3, 4]))
    if puffin:
        blob = framed(bitmap([0, 3]))
        about = {"type": "deletion-vector-v1", "fields": [], "snapshot-id": -1, "sequence-number": -1}
        about |= {"offset": 4, "length": len(blob), "properties": {"referenced-data-file": path}}
        footer = json.dumps({"blobs": [about]}).encode()
        content = b"PFA1" + blob + b"PFA1" + footer + struct.pack("<II", len(footer), 0) + b"PFA1"
    add_deletes(lake.table, content, ONE)
    live = [1, 2, *range(4, 10)]
    assert sorted(lake.table.scan().to_arrow()["n"].to_pylist()) == live
    assert numbers(lake.root) == numbers("iceberg://lake/db.visits") == live
    shutil.move(lake.root, tmp_path / "moved")
    assert numbers(tmp_path / f"moved/data/date={ONE}") == live


def test_equality_deletes(tmp_path, catalog):
    def rows(date, numbers):
        return pa.table({"n": numbers, "a": ["p", "p", None, "q"], "b": [1, 2, 2, 1], "date": [date] * 4})

    lake = Iceberg(tmp_path, catalog)
    lake.append(pa.concat_tables([rows(ONE, [0, 1, 2, 3]), rows(TWO, [4, 5, 6, 7])]))
    other = source_of(lake.data / f"date={TWO}").stamp
    add_deletes(lake.table, with_ids(a=(2, ["p", None]), b=(3, [1, 2])), ONE, [2, 3])
    assert numbers(lake.root) == [1, 3, 4, 5, 6, 7]
    assert source_of(lake.data / f"date={TWO}").stamp == other
    add_deletes(lake.table, with_ids(a=(2, ["q"])), None, [2])
    lake.append(rows(ONE, [8, 9, 10, 11]))
    assert numbers(lake.root) == [1, 4, 5, 6, 8, 9, 10, 11]
    lake.table.update_schema().delete_column("a").commit()
    assert numbers(f"iceberg://lake/db.visits/date={ONE}") == [1, 8, 9, 10, 11]


def test_iceberg_schemas_and_partitions_evolve(tmp_path, catalog):
    at = datetime.datetime(2027, 1, 1, 12)
    pairs = pa.array([[("k", {"u": 1})], None], pa.map_(pa.string(), pa.struct({"u": pa.int64()})))
    rows = {"n": pa.array([1, 2], pa.int32()), "a": ["a"] * 2, "b": ["b"] * 2, "c": ["c"] * 2, "map": pairs}
    old = pa.table(rows | {"at": [at, at + datetime.timedelta(1)]})
    table = catalog.create_table("db.visits", old.schema)
    # A file from elsewhere has no field ids.
    pq.write_table(old, tmp_path / "plain.parquet")
    table.add_files([str(tmp_path / "plain.parquet")])
    table.append(old)
    table.update_schema().rename_column("a", "z").delete_column("c").update_column("n", LongType()).commit()
    table.update_schema().rename_column("b", "y").rename_column("map.value.u", "v").commit()
    table.update_spec().add_field("at", DayTransform(), "at_day").commit()
    found = rows_of(f"{table.location()}/data/at_day={ONE}")
    assert found.schema.field("n").type == pa.int64()
    assert found.to_pylist() == [{"n": 1, "z": "a", "y": "b", "map": [("k", {"v": 1})], "at": at}] * 2
    assert rows_of(table.location())["map"][1].as_py() is None
    table.update_schema().add_column("c", StringType()).commit()
    assert rows_of(table.location())["c"].to_pylist()[2:] == [None] * 2


def test_an_iceberg_folder_in_doubt_is_refused(tmp_path, catalog):
    lake = Iceberg(tmp_path, catalog)
    lake.append(night(ONE, [1]))
    assert [note.code for note in source_of(lake.root).notes] == ["newest_metadata"]
    newest = max(lake.root.glob("metadata/*.json"))
    rival = shutil.copy(newest, newest.with_name(f"{newest.name[:6]}{uuid.uuid4()}.metadata.json"))
    with pytest.raises(InputError, match="which version"):
        source_of(lake.root)
    rival.unlink()
    catalog.drop_table("db.visits")
    catalog.create_table("db.visits", night(ONE, [1]).schema)
    with pytest.raises(InputError, match="which version"):
        source_of(lake.root)
