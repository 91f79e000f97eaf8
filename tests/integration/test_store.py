"""A finished store as other programs see it."""

import datetime
import json
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from zarr.storage import LocalStore

import micefleet
from micefleet.errors import DamageError
from micefleet.locations import Location
from micefleet.store.arrays import TEXT, Array
from tests.runs import contents, striped_table

pytestmark = pytest.mark.filterwarnings("error")
ROWS = 300
ODD_NAMES = [
    "a/b",
    "..",
    "row",
    "imputation",
    "zarr.json",
    "Dose",
    "dose",
    "größe (cm)",
    "__x",
    "a b",
    "%2F#?",
]


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    numbers = rng.integers(0, 1000, (8, ROWS))
    moments = pd.Timestamp("2020-01-01") + pd.to_timedelta(numbers[0], "h")
    table = pd.DataFrame(
        {name: rng.standard_normal(ROWS) for name in ODD_NAMES}
        | {
            "narrow": rng.standard_normal(ROWS).astype("float32"),
            "count": pd.array(numbers[1], "Int16"),
            "flag": pd.array(numbers[2] > 500, "boolean"),
            "rating": pd.Categorical.from_codes(numbers[3] % 3, ["low", "mid", "high"], ordered=True),
            "seen": moments.as_unit("ns"),
            "zoned": (moments + pd.to_timedelta(numbers[4], "h")).tz_localize("UTC").tz_convert("Asia/Tokyo"),
            "day": [datetime.date(2020, 1, 1) + datetime.timedelta(int(days)) for days in numbers[5]],
            "stay": pd.to_timedelta(numbers[6], "s"),
        }
    )
    table = table.mask(rng.random(table.shape) < 0.1)
    asked = numbers[7] > 400
    skipped = {f"asked {name}": table[name].sample(frac=1, random_state=1) for name in GATED}
    table = table.assign(
        **{name: cells.set_axis(table.index).where(asked) for name, cells in skipped.items()}
    )
    return table.assign(
        asked=asked.astype(int),
        id=[f"é{number}" for number in range(ROWS)],
        serial=np.arange(ROWS, dtype="uint64") + 2**63,
        note=[None if number % 7 else f"note {number}" for number in range(ROWS)],
    ).set_axis(pd.Index(np.arange(ROWS)[::-1] * 3, name="key"))


GATED = ["narrow", "count", "rating", "seen", "stay"]


@pytest.fixture(scope="module")
def out(table, tmp_path_factory):
    out = tmp_path_factory.mktemp("store") / "a run #1 é%20.zarr"
    columns = {f"asked {name}": {"only_where": "asked == 1"} for name in GATED}
    columns |= {name: {"kind": "id"} for name in ("id", "serial", "note")}
    micefleet.impute(table, out, m=2, sweeps=2, block_rows=70, columns=columns)
    return out


def by_original_name(out, group):
    arrays = xr.open_zarr(LocalStore(out), group=group).load()
    return {array.attrs["original_name"]: array for array in arrays.values()}


def test_xarray_reads_the_values_that_micefleet_does(table, out):
    arrays, completed = by_original_name(out, "completed"), micefleet.open(out).complete(1)
    assert set(arrays) == set(table) - {"note"}
    for name, array in arrays.items():
        assert array.dims == (("imputation", "row") if table[name].isna().any() else ("row",))
        cells, expected = pd.Series(array.to_numpy()[1] if array.ndim == 2 else array), completed[name]
        if "levels" in array.attrs:
            cells = cells.map(dict(enumerate(array.attrs["levels"])))
        elif name == "zoned":
            cells = cells.dt.tz_localize("UTC")
        elif name == "day":
            cells = cells.dt.date
        assert cells.isna().tolist() == expected.isna().tolist(), name
        assert cells.dropna().tolist() == expected.dropna().tolist(), name


def test_observed_cells_and_skipped_questions_come_back_unchanged(table, out):
    completed = micefleet.open(out).complete(0)
    pd.testing.assert_frame_equal(completed.mask(table.isna()), table.mask(table.isna()), check_exact=True)
    for name in GATED:
        assert completed[f"asked {name}"].isna().equals(table.asked == 0)


def test_masks_mark_the_cells_that_were_missing(table, out):
    masks = by_original_name(out, "masks")
    assert set(masks) == set(table.columns[table.isna().any()]) - {"note"}
    for name, mask in masks.items():
        np.testing.assert_array_equal(mask, table[name].isna())


def test_every_group_opens_without_a_warning(out):
    tree = xr.open_datatree(LocalStore(out), engine="zarr").load()
    assert set(tree.groups) == {"/", "/completed", "/masks", "/audit", "/audit/0", "/audit/1"}
    for path in tree.groups:
        xr.testing.assert_identical(xr.open_zarr(LocalStore(out), group=path).load(), tree[path].to_dataset())
    for _, member in zarr.open_group(LocalStore(out), mode="r").members(max_depth=None):
        assert zarr.open(LocalStore(out / member.path), mode="r").attrs.asdict() == member.attrs.asdict()
    log = micefleet.open(out).audit(chain=1, start=True)
    assert tree["audit/1"]["column"].to_numpy().tolist() == log["column"].tolist()
    np.testing.assert_array_equal(tree["audit/1"]["mean"], log["mean"])


def test_zarr_and_the_direct_path_read_each_others_chunks():
    store = Location.in_memory()
    for dtype in ("bool", "int8", "uint64", "float32", "float64"):
        array, values = Array("a", dtype, {"row": 14}, 7), (np.arange(7) % 3).astype(dtype)
        room, cells = array.buffer()
        cells[:] = values
        array.write_buffer(store, room, 0)
        array.write(store, values, 1)
        np.testing.assert_array_equal(array.read(store, 0), values, strict=True)
        np.testing.assert_array_equal(array.read_buffer(store, 1), values, strict=True)


@pytest.mark.parametrize("texts", [["", "", ""], ["é\0", "None", "🙂\n"]])
def test_text_comes_back_unchanged(texts):
    store, array = Location.in_memory(), Array("a", TEXT, {"row": 3}, 4)
    array.write(store, texts, 0)
    assert array.read(store, 0) == [*texts, ""]


def test_every_file_is_written_past_the_guard_of_the_lease(table, tmp_path, monkeypatch):
    guarded, put = set(), Location.put

    def noted(store, key, content):
        if store.guard:
            guarded.add(key)
        put(store, key, content)

    monkeypatch.setattr(Location, "put", noted)
    micefleet.impute(table[["narrow", "count", "id"]], tmp_path, m=1, sweeps=1)
    assert {"zarr.json", "completed/id/c.0", "audit/0/mean/c.0"} < set(contents(tmp_path)) <= guarded


def test_a_run_in_memory_never_loads_zarr():
    script = (
        "import sys, micefleet; from micefleet.demo import clinic_table as table;"
        "run = micefleet.impute(table(200), m=2, sweeps=2); run.audit(); run.apply(table(1)).complete(0);"
        "print('zarr' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_carried_columns_are_plain_parquet(table, out):
    carried = pd.read_parquet(out / "carried")
    assert carried["note"].dropna().tolist() == table["note"].dropna().tolist()


def test_a_store_is_strict_json_and_needs_no_pickle(out, monkeypatch):
    def refuse(*_, **__):
        raise AssertionError("not allowed in a store")

    for name, content in contents(out).items():
        if name.endswith(".json"):
            json.loads(content, parse_constant=refuse)
        assert not (content[:1] == pickle.PROTO and content[-1:] == pickle.STOP and b"numpy" in content), name
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, refuse)
    run = micefleet.open(out)
    assert len(run.complete(0)) == ROWS
    assert len(run.audit())
    assert run._stored.checkpoint(1).record()["sweeps"] == 2


def test_rows_stay_in_order_across_stripes(tmp_path):
    table = striped_table()
    run = micefleet.impute(table, tmp_path, m=1, sweeps=1)
    arrays = xr.open_zarr(tmp_path, group="completed")
    assert len(arrays.y.chunks[1]) == 4
    np.testing.assert_array_equal(arrays.x, table.x)
    np.testing.assert_array_equal(arrays.y[0].where(table.y.notna().to_numpy()), table.y)
    np.testing.assert_array_equal(arrays.y[0], run.complete(0).y)


@pytest.mark.parametrize("kept", [None, 0, 0.5])
@pytest.mark.parametrize(
    "key", ["completed/y/c.0.0", "completed/flag/c.0.0", "carried/00000.parquet", "audit/0/mean/c.0"]
)
def test_a_missing_or_truncated_chunk_is_never_read_as_data(tmp_path, key, kept):
    table = striped_table(200).rename(index=str)
    run, path = micefleet.impute(table, tmp_path, m=1, sweeps=1), tmp_path / key
    content = path.read_bytes()
    path.unlink()
    if kept is not None:
        path.write_bytes(content[: int(kept * len(content))])
    with pytest.raises(DamageError, match=key):
        run.audit() if key.startswith("audit") else run.complete(0)


def test_rounded_floats_of_a_large_table_are_packed_and_xarray_reads_them(tmp_path):
    rng = np.random.default_rng(0)
    shared = rng.standard_normal(40_000)
    table = pd.DataFrame({"price": (20 + 3 * shared).round(1), "exact": shared + rng.standard_normal(40_000)})
    run = micefleet.impute(table.mask(rng.random(table.shape) < 0.2), tmp_path, m=1, sweeps=1)
    completed = xr.open_zarr(tmp_path, group="completed")
    sizes = {}
    for name in table:
        np.testing.assert_array_equal(completed[name][0], run.complete(0)[name])
        sizes[name] = sum(path.stat().st_size for path in (tmp_path / "completed" / name).iterdir())
    assert sizes["price"] < sizes["exact"] / 2
    assert run.verify().ok


def test_a_date_past_nanoseconds_leaves_the_other_columns_to_xarray(tmp_path):
    days = pd.Series(np.datetime64("2027-01-01", "us") + np.arange(60).astype("m8[D]"))
    table = pd.DataFrame({"opened": days, "x": np.where(np.arange(60) % 5, np.arange(60) % 7, np.nan)})
    table["until"] = days.where(table.index % 4 > 0, np.datetime64("9999-12-31", "us"))
    micefleet.impute(table, tmp_path, m=1, sweeps=1)
    completed = xr.open_zarr(tmp_path, group="completed").load()
    np.testing.assert_array_equal(completed.opened, days)
    assert completed.until.attrs["time_units"] == "microseconds since 1970-01-01"
    np.testing.assert_array_equal(completed.until.values.view("M8[us]"), table.until)
