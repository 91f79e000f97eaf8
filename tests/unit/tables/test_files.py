import gzip
import json
import resource
from dataclasses import replace

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest
from pyarrow import orc

from micefleet import InputError, tables
from micefleet.locations import Location
from micefleet.settings import Settings
from micefleet.tables import files, json_lines, readers
from micefleet.tables.cache import CACHE
from tests.unit.tables.trip import back

OLD, NEW = pd.DataFrame({"x": [1.5, 2.5, 3.5]}), pd.DataFrame({"x": [4.5, 5.5, 6.5]})


def write(frame, path):
    if path.suffix == ".sav":
        pyreadstat.write_sav(frame, str(path))
    else:
        writers = {".parquet": frame.to_parquet, ".xlsx": frame.to_excel}
        writers.get(path.suffix, frame.to_csv)(path, index=False)


def change(path, how):
    if how == "deleted":
        path.unlink()
    elif how == "written over":
        write(pd.concat([NEW, NEW * 3]), path)
    else:
        write(NEW, new := path.with_name(f"new-{path.name}"))
        new.replace(path)


@pytest.mark.parametrize("how", ["replaced", "written over", "deleted"])
@pytest.mark.parametrize("name", ["t.parquet", "t.csv", "t.csv.gz", "t.xlsx", "t.sav"])
def test_a_file_that_changes_once_it_is_listed_is_refused(tmp_path, monkeypatch, name, how):
    write(OLD, tmp_path / name)
    listed = files.find_files(tmp_path)
    change(tmp_path / name, how)
    monkeypatch.setattr(readers, "find_files", lambda _: listed)
    with pytest.raises(InputError, match=f"{name} changed or vanished"):
        back(tmp_path)


@pytest.mark.parametrize("how", ["replaced", "written over", "deleted"])
@pytest.mark.parametrize("name", ["t.parquet", "t.csv", "t.csv.gz"])
def test_a_file_that_changes_between_passes_is_refused(tmp_path, name, how):
    write(OLD, tmp_path / name)
    source = tables.open_source(tmp_path, Settings(), map)
    schema = tables.profile(source, Settings(), map)
    change(tmp_path / name, how)
    CACHE.clear()
    with pytest.raises(InputError, match=f"{name} changed or vanished"):
        tables.read_stripe(source.part(0, 3), schema, Settings())


def test_another_machine_may_number_inodes_in_its_own_way(tmp_path):
    write(OLD, tmp_path / "t.csv")
    [file] = files.find_files(tmp_path)
    file = replace(file, version=file.version + "7")
    with replace(file, host="elsewhere").read_as("CSV"):
        assert file.open().read(1) == b"x"
    with pytest.raises(InputError, match="changed"), file.read_as("CSV"):
        pass


def test_parquet_rows_are_counted_by_their_groups(tmp_path):
    content = OLD.to_parquet()
    # In the footer: a count of three rows, and then the list of one row group.
    assert content.count(b"\x16\x06\x19\x1c") == 1
    (tmp_path / "t.parquet").write_bytes(content.replace(b"\x16\x06\x19\x1c", b"\x16\x00\x19\x1c"))
    assert back(tmp_path).equals(OLD)


LINES = OLD.to_json(orient="records", lines=True).encode()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.jsonl", LINES),
        ("windows.ndjson", b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n\r\n").rstrip()),
        ("part-00000.json", LINES),
        ("data_0.gz", gzip.compress(LINES)),
        ("t.snappy.orc", OLD.to_orc()),
        ("000000_0", OLD.to_orc()),
        ("0000_part_00.parquet", OLD.to_parquet()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_formats_are_told_apart_and_a_manifest_is_not_data(tmp_path, name, content):
    for key, each in {f"year=2024/{name}": content, "manifest": b'{"entries": []}'}.items():
        Location.parse(tmp_path).put(key, each)
    assert back(tmp_path).equals(OLD.assign(year=2024))


def test_a_format_with_no_reader_is_named(tmp_path):
    OLD.to_feather(tmp_path / "t.feather")
    with pytest.raises(InputError, match="is Arrow IPC, which micefleet does not read"):
        back(tmp_path)


@pytest.mark.parametrize("block_bytes", [50, 1000])
def test_json_types_come_from_all_lines(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(json_lines, "_BLOCK_BYTES", block_bytes)
    rows = [
        {"x": 1, "at": "2027-01-01T01:00:00+01:00", "day": "2027-01-01", "mixed": "2027-01-01"},
        {"x": 2.5, "at": "2027-01-01T00:00:00.5Z", "day": None, "mixed": "soon", "late": 0.5},
    ]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    expected = pd.DataFrame(rows).assign(
        at=lambda t: pd.to_datetime(t["at"], format="ISO8601", utc=True), day=lambda t: pd.to_datetime(t.day)
    )
    pd.testing.assert_frame_equal(back(tmp_path), expected)


@pytest.mark.parametrize(
    "text", [b'[{"x": 1}]', b'{"x": 1}\n{"x": "a"}', b'{"x": 1}\n{"x"', b'{"x": "\xe9"}']
)
def test_faulty_json_is_refused(tmp_path, text):
    (tmp_path / "t.json").write_bytes(text)
    with pytest.raises(InputError, match=r"t\.json as JSON lines .*one object"):
        back(tmp_path)


def test_orc_is_read_across_stripes(tmp_path):
    frame = pd.DataFrame({"x": np.sin(np.arange(5000)), "label": ["a", None, "b", "c"] * 1250})
    orc.write_table(pa.table(frame), tmp_path / "t.orc", stripe_size=1024, batch_size=700)
    assert orc.ORCFile(tmp_path / "t.orc").nstripes > 2
    pd.testing.assert_frame_equal(back(tmp_path), frame)


def test_a_dask_frame_that_outgrows_the_temporary_disk_is_refused():
    frame = dd.from_pandas(pd.DataFrame({"x": np.arange(1e6)}), 1)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4_000_000, before[1]))
    try:
        with pytest.raises(InputError, match=r"temporary disk has no room.*TMPDIR"):
            tables.open_source(frame, Settings(), map)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
