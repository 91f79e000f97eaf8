"""Running again at a store: resuming, extending, continuing, refusing and overwriting."""

import threading

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import micefleet
from micefleet import InputError, StoreError
from micefleet.cluster import chains
from micefleet.demo import clinic_table
from micefleet.locations import Location
from micefleet.sampler.chain import Chain
from micefleet.store import lease
from tests.runs import assert_same_run, contents, striped_table
from tests.stores.write_stores import lifelike_table

SETTINGS = {"m": 3, "sweeps": 4, "seed": 1, "block_rows": 150}


class Cancelled(Exception):
    pass


@pytest.fixture
def table():
    return clinic_table(500)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="module")
def undisturbed():
    return impute(clinic_table(500), None)


def impute(table, out, **changes):
    return micefleet.impute(table, out, **SETTINGS | changes)


def interrupt(table, out, stage, done, **changes):
    def cancel(*now):
        if now[0] == stage and now[1] >= done:
            raise Cancelled

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Cancelled):
        patch.setattr(chains, "_LEAST_SECONDS", 0)
        patch.setattr(chains, "_WORK_PER_CHECKPOINT", 0)
        impute(table, out, progress=cancel, **changes)


@pytest.fixture
def sweeps_made(monkeypatch):
    made, sweep = [], Chain.sweep
    monkeypatch.setattr(
        Chain, "sweep", lambda chain: made.append((chain.number, chain.sweeps + 1)) or sweep(chain)
    )
    return made


def damage(path, how):
    content = path.read_bytes()
    path.unlink()
    if how == "truncated":
        path.write_bytes(content[: len(content) // 2])
    if how == "altered":
        path.write_bytes(content[:-20] + bytes([content[-20] ^ 1]) + content[-19:])


def test_a_run_resumes_from_its_last_checkpoints(table, out, undisturbed, sweeps_made):
    interrupt(table, out, "Imputing", 7)
    sweeps_made.clear()
    assert_same_run(impute(table, out), undisturbed)
    assert sweeps_made == [(1, 3), (1, 4), *((2, sweep) for sweep in range(5))]


def test_a_finished_store_is_left_untouched(table, out):
    impute(table, out)
    before = {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    impute(table, out)
    assert {path: path.stat().st_mtime_ns for path in out.rglob("*")} == before


def test_automatic_sweeps_resume_to_the_same_result(table, out):
    interrupt(table, out, "Imputing", 14, sweeps="auto")
    assert_same_run(impute(table, out, sweeps="auto"), impute(table, None, sweeps="auto"))


def test_more_chains_are_added_while_the_run_stays_readable(
    table, out, undisturbed, monkeypatch, sweeps_made
):
    impute(table, out)
    last, put, seen, reading = undisturbed.complete(2), Location.put, set(), threading.Lock()

    def put_and_read(store, key, content):
        put(store, key, content)
        if not key.startswith(("state", "audit/3/", "audit/4/")):
            with reading:
                run, arrays = micefleet.open(out), xr.open_zarr(out, group="completed", chunks=None)
                pd.testing.assert_frame_equal(run.complete(2), last)
                assert arrays.bmi.notnull().all()
                seen.add(run.m)

    sweeps_made.clear()
    with monkeypatch.context() as patch:
        patch.setattr(Location, "put", put_and_read)
        extended = impute(table, out, m=5)
    assert seen == {3, 5}
    assert {chain for chain, _ in sweeps_made} == {3, 4}
    assert_same_run(extended, impute(table, None, m=5))


def test_an_interrupted_extension_leaves_the_run_whole(table, out, undisturbed):
    impute(table, out)
    interrupt(table, out, "Writing", 1, m=5)
    assert_same_run(impute(table, out), undisturbed)
    assert_same_run(impute(table, out, m=4), impute(table, None, m=4))


@pytest.mark.parametrize("m", [2, 3, 4])
def test_four_sweeps_continued_to_eight_equal_eight(table, out, tmp_path, sweeps_made, m):
    impute(table, tmp_path / "old")
    before = contents(tmp_path / "old")
    sweeps_made.clear()
    continued = impute(table, out, m=m, sweeps=8, continue_from=tmp_path / "old")
    assert [sweep for chain, sweep in sweeps_made if chain == 0] == [5, 6, 7, 8]
    assert contents(tmp_path / "old") == before
    assert_same_run(continued, impute(table, None, m=m, sweeps=8))


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"sweeps": 4}, "already has 4 sweeps"), ({"seed": 2}, "seed was 1 and is now 2")],
)
def test_a_continuation_must_add_sweeps_and_change_nothing_else(table, out, tmp_path, changes, message):
    impute(table, tmp_path / "old")
    with pytest.raises(InputError, match=message):
        impute(table, out, continue_from=tmp_path / "old", **{"sweeps": 8} | changes)
    assert not out.exists()


def with_cell(table, name, value):
    changed = table.copy()
    changed.loc[table[name].first_valid_index(), name] = value
    return changed


@pytest.mark.parametrize("finished", [True, False])
def test_differences_are_named_and_change_nothing(table, out, finished):
    impute(table, out) if finished else interrupt(table, out, "Imputing", 3)
    before = contents(out)
    for changed, settings, message in [
        (table, {"seed": 2}, "seed was 1 and is now 2"),
        (table, {"sweeps": 5}, "sweeps was 4 and is now 5"),
        (table, {"columns": {"bmi": {"method": "norm"}}}, "columns.*bmi.*norm"),
        (table[1:], {}, "the number of rows was 500 and is now 499"),
        (table.drop(columns="age"), {}, "age"),
        (with_cell(table, "bmi", 11.1), {}, "column 'bmi' differs within rows 1 to 500"),
        (with_cell(table, "patient", "new"), {}, "carried column differs"),
        (table.set_axis(table.index + 1), {}, "index"),
        (table.astype({"age": "Int64"}), {}, "input has changed"),
        *[(table, {"m": 2}, "m was 3 and is now 2")] * finished,
    ]:
        with pytest.raises(InputError, match=f"{message}.*overwrite"):
            impute(changed, out, **settings)
        assert contents(out) == before


def test_a_file_counts_as_changed_only_if_its_rows_are(table, out, tmp_path, undisturbed):
    table.to_parquet(tmp_path / "table.parquet")
    interrupt(tmp_path / "table.parquet", out, "Imputing", 3)
    with_cell(table, "sbp", 99.0).to_parquet(tmp_path / "table.parquet")
    with pytest.raises(InputError, match="column 'sbp' differs"):
        impute(tmp_path / "table.parquet", out)
    table.to_parquet(tmp_path / "table.parquet", row_group_size=77)
    assert_same_run(impute(tmp_path / "table.parquet", out), undisturbed)


def test_overwrite_deletes_our_files_and_no_others(table, out, tmp_path):
    impute(table.rename(columns={"bmi": "old name"}), out, m=4)
    theirs = {
        "notes.txt",
        "completed/notes.txt",
        "state/mine.json",
        "results/a/zarr.json",
        "carried/x.parquet",
    }
    for name in theirs:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text("mine")
    (out / "completed/old name/c.0.0#1").write_text("left by a killed writer")
    assert_same_run(impute(table, out, seed=2, overwrite=True), impute(table, tmp_path / "fresh", seed=2))
    assert set(contents(out)) == set(contents(tmp_path / "fresh")) | theirs


@pytest.mark.parametrize("name", ["manifest.json", "zarr.json", "state/mine.txt", "completed/table.csv"])
def test_files_in_the_way_are_never_overwritten(table, out, name):
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text("mine")
    with pytest.raises(InputError, match=f"holds {name}, which micefleet did not write"):
        impute(table, out, overwrite=True)
    assert contents(out) == {name: b"mine"}


BAD_INPUTS = pytest.mark.parametrize(
    ("spoil", "settings"),
    [
        (lambda table: with_cell(table, "bmi", np.inf), {}),
        (lambda table: table[:0], {}),
        (lambda table: "no-such-file.parquet", {}),
        (lambda table: table, {"columns": {"pain": {"method": "logreg"}}}),
        (lambda table: table, {"fit_where": "age > 1000"}),
    ],
    ids=["infinite", "empty", "missing", "method", "no rows to fit"],
)


@BAD_INPUTS
def test_bad_input_leaves_no_store(table, out, spoil, settings):
    with pytest.raises(InputError):
        impute(spoil(table), out, **settings)
    assert not out.exists()


@BAD_INPUTS
def test_bad_input_does_not_cost_the_run_that_it_would_replace(table, out, spoil, settings):
    impute(table, out, m=1, sweeps=1)
    before = contents(out)
    with pytest.raises(InputError):
        impute(spoil(table), out, overwrite=True, **settings)
    assert contents(out) == before


@pytest.mark.parametrize("how", ["missing", "truncated", "altered"])
@pytest.mark.parametrize(
    "pattern",
    [
        "state/chains/0/*/chain",
        "state/chains/0/*/cells-*",
        "state/chains/1/*/chain",
        "state/chains/1/*/cells-*",
        "state/observed/*.rows",
        "state/observed/*.summary",
        "state/prepared",
        "carried/*",
    ],
)
def test_damage_to_an_unfinished_store_is_made_good(table, out, undisturbed, pattern, how):
    interrupt(table, out, "Imputing", 7)
    damage(next(out.glob(pattern)), how)
    assert_same_run(impute(table, out), undisturbed)


def test_a_resumed_write_redoes_only_stripes_that_are_not_whole(out):
    table, settings = striped_table(), {"m": 1, "sweeps": 1, "block_rows": None}
    interrupt(table, out, "Writing", 4, **settings)
    damage(out / "completed/y/0.1", "truncated")
    whole = (out / "completed/y/0.0").stat().st_ino
    assert_same_run(impute(table, out, **settings), impute(table, None, **settings))
    assert (out / "completed/y/0.0").stat().st_ino == whole


def test_a_second_run_is_turned_away_while_the_first_lives(table, out, undisturbed, monkeypatch):
    monkeypatch.setattr(lease, "STALE_SECONDS", 120)
    refusals = []

    def rival(stage, done, total):
        if (stage, done) == ("Writing", 0):
            with pytest.raises(StoreError, match="Another run is writing") as refusal:
                impute(table, out, seed=2, overwrite=True)
            refusals.append(refusal)

    assert_same_run(impute(table, out, progress=rival), undisturbed)
    assert refusals


@pytest.mark.parametrize("stage", ["Reading", "Imputing", "Writing"])
def test_a_run_that_stalls_and_is_displaced_writes_nothing_more(table, out, monkeypatch, stage):
    monkeypatch.setattr(lease, "STALE_SECONDS", 0)
    left = {}

    def stall(*now):
        if now[:2] == (stage, 0) and not left:
            impute(table, out, seed=2, overwrite=True)
            left.update({key: value for key, value in contents(out).items() if "lease" not in key})

    with pytest.raises(StoreError, match="lost its hold"):
        impute(table, out, progress=stall)
    assert {key: value for key, value in contents(out).items() if "lease" not in key} == left


def test_a_grouped_run_with_an_equation_is_continued_as_if_it_had_not_stopped(tmp_path):
    """Rows that are made to keep an equation must keep their groups' means too."""
    table = lifelike_table(600, 0)
    micefleet.impute(table, tmp_path / "short", m=1, sweeps=2)
    continued = micefleet.impute(table, tmp_path / "long", m=1, sweeps=3, continue_from=tmp_path / "short")
    assert_same_run(continued, micefleet.impute(table, m=1, sweeps=3))
