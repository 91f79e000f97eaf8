"""The stores of every release must open whole.

`tests/stores/write_stores.py` made each archive, with the release that it is named after.
"""

import json
import shutil
import warnings
from datetime import date
from itertools import count
from pathlib import Path

import pandas as pd
import pytest
import xarray as xr
import zarr
from distributed import Client

import micefleet
from micefleet import InputError, StoreError
from micefleet.cluster.thread_workers import ThreadWorkers
from micefleet.demo import FORMULA, clinic_table
from micefleet.errors import QualityError
from micefleet.locations import Location
from micefleet.orchestration.night import Night
from micefleet.settings import Settings, validate
from micefleet.settings.job import Job
from micefleet.store import layout
from micefleet.store.sealed import load_record
from tests.runs import assert_same_run, contents

STORES = Path(__file__).parents[1] / "stores"
FITTED = ["plain", "rules", "selected", "untidy"]
APPLIED = [f"{name}-applied" for name in FITTED]
UNFINISHED = ["unplanned", "unstarted", "midway", "midway-auto", "unwritten"]
FORMAT_2 = pytest.mark.parametrize("unpacked", ["0.2.0"], indirect=True)


class Crash(BaseException):
    pass


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(STORES / f"{getattr(request, 'param', '0.1.0')}.tar.xz", folder)
    return folder


@pytest.fixture
def take(unpacked, tmp_path, monkeypatch):
    """Copies stores into the working folder, which has their inputs and expected results."""
    monkeypatch.chdir(tmp_path)
    for path in (*unpacked.glob("*.*"), unpacked / "expected"):
        Path(path.name).symlink_to(path)

    def take(*names):
        for name in names:
            shutil.rmtree(name, ignore_errors=True)
            shutil.copytree(unpacked / name, name)

    return take


def command(name, out=None, **changes):
    """The command that made a store."""
    table, settings = json.loads(Path("commands.json").read_text())[name]
    return micefleet.impute(f"{table}.parquet", out or name, **settings | changes)


def new_rows(name):
    return f"{json.loads(Path('commands.json').read_text())[name][0]}-new.parquet"


def said(name):
    return json.loads(Path("expected", name, "said.json").read_text())


def assert_same_tables(run, name):
    expected = pd.read_parquet(f"expected/{name}/completed.parquet")
    pd.concat(map(run.complete, range(2))).to_parquet("found.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet("found.parquet"), expected, check_exact=True)


def assert_same_results(run, name):
    assert_same_tables(run, name)
    for formula, expected in said(name)["pooled"].items():
        with warnings.catch_warnings(action="ignore", category=micefleet.PoolingWarning):
            pooled = run.pool(formula)
        pd.testing.assert_frame_equal(
            pooled[expected["columns"]], pd.DataFrame(**expected), rtol=1e-7, check_names=False
        )
        assert pooled.attrs["ignored_terms"] == said(name)["ignored_terms"][formula]


def assert_keeps_its_models(run):
    """Each column's last model, in every chain, has the method and predictors that 0.1.0 gave it."""
    log = run.audit().assign(predictors=lambda log: log.predictors.map(tuple))
    first = log.query("chain == 0 and sweep == 1")[["column", "method", "predictors"]]
    for _, last in log[log.sweep == run.sweeps].groupby("chain"):
        assert last[first.columns].values.tolist() == first.values.tolist()
    assert run.manifest["settings"]["discover"] == []


def assert_serves(run, name):
    assert run.verify().problems == []
    assert "Imputation report" in run.report()
    filled = run.apply(new_rows(name)).complete(1)
    assert filled.drop(columns="packs", errors="ignore").notna().all().all()


def forbid_writes(monkeypatch):
    def refuse(*_):
        raise StoreError("Read-only file system")

    for name in ("put", "create", "delete"):
        original = getattr(Location, name)
        monkeypatch.setattr(
            Location, name, lambda store, *given, do=original: (do if store.memory else refuse)(store, *given)
        )


@pytest.mark.parametrize("name", FITTED + APPLIED)
def test_it_gives_what_it_gave_and_is_left_unchanged(take, name):
    take(name, *{name.removesuffix("-applied")} - {name})
    before, run = contents("."), micefleet.open(name)
    assert_same_results(run, name)
    assert run.summary() == said(name)["summary"]
    table = pd.read_parquet(new_rows(name.removesuffix("-applied")).replace("-new" * (name in FITTED), ""))
    assert xr.open_zarr(name, group="masks").sbp.values.tolist() == table.sbp.isna().tolist()
    if name in FITTED:
        assert run.audit(start=True).to_csv() == Path("expected", name, "audit.csv").read_text()
        found = [[each.column, each.code] for each in run.diagnostics().findings]
        assert [each for each in said(name)["findings"] if each not in found] == []
        assert "micefleet was 0.1.0" in run.verify().note
    Path("found.parquet").unlink()
    assert contents(".") == before


@pytest.mark.parametrize("name", ["plain-applied", "rules-applied"])
def test_new_rows_pool_without_the_run_that_filled_them(take, name):
    take(name)
    assert_same_results(micefleet.open(name), name)


@pytest.mark.parametrize("name", ["plain", "rules"])
def test_it_serves_read_only(take, name, monkeypatch):
    take(name)
    forbid_writes(monkeypatch)
    assert_serves(micefleet.open(name), name)
    assert_same_tables(command(name), name)


def test_it_serves_on_dask_workers(take):
    take("selected", "midway", "plain")
    here = command("plain", "here", sweeps=4, continue_from="plain")
    with Client(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None) as client:
        run = micefleet.open("selected", client)
        assert_serves(run, "selected")
        assert run.apply(new_rows("selected"), "new").complete(0).notna().all().all()
        assert command("midway").verify().ok
        spread = {"cluster": {"placement": "spread"}}
        assert_same_run(command("plain", "there", sweeps=4, continue_from="plain", **spread), here)


def test_its_command_finds_it_finished(take):
    take("plain", "plain-applied")
    before = contents("plain")
    for spelt in ({}, {"discover": Settings().discover}, {"discover": ()}):
        assert_same_tables(command("plain", **spelt), "plain")
    with pytest.raises(InputError, match=r"discover was \[\] and is now \['rules'\]"):
        command("plain", discover=["rules"])
    assert contents("plain") == before
    before = contents("plain-applied")
    micefleet.open("plain").apply(new_rows("plain"), "plain-applied")
    assert contents("plain-applied") == before


@pytest.mark.parametrize("name", ["plain", "rules"])
def test_chains_are_added(take, name):
    take(name)
    run = command(name, m=3)
    assert_same_tables(run, name)
    assert_keeps_its_models(run)
    assert_serves(run, name)
    note = run.verify().note
    assert "Replayed 1 of 3" in note
    assert "micefleet was 0.1.0" in note
    assert command(name, m=3).manifest == run.manifest


@pytest.mark.parametrize("name", ["plain", "rules", "selected"])
def test_it_is_continued(take, name):
    take(name)
    before, run = contents(name), command(name, "longer", sweeps=5, continue_from=name)
    assert contents(name) == before
    earlier = run.audit(start=True).query("sweep <= 3").reset_index(drop=True)
    assert earlier.to_csv() == Path("expected", name, "audit.csv").read_text()
    assert_keeps_its_models(run)
    assert_serves(run, name)
    assert "Replayed 0 of 2" in run.verify().note
    assert command(name, "longer", sweeps=5).manifest == run.manifest
    assert_keeps_its_models(command(name, "longest", sweeps=6, continue_from="longer"))


@pytest.mark.parametrize("name", UNFINISHED)
def test_an_unfinished_run_carries_on(take, name):
    take(name)
    kept = {path: path.read_bytes() for path in Path(name).glob("state/chains/0/00003/*")}
    run = command(name)
    assert {path: path.read_bytes() for path in kept} == kept
    assert_keeps_its_models(run)
    assert_serves(run, name)
    if name in ("unplanned", "unstarted"):
        assert_same_run(run, command(name, "fresh", discover=()))


def test_half_filled_new_rows_are_finished(take):
    take("plain", "half-applied")
    run = micefleet.open("plain")
    finished = run.apply(new_rows("plain"), "half-applied")
    pd.testing.assert_frame_equal(finished.complete(1), run.apply(new_rows("plain")).complete(1))


@pytest.mark.parametrize(("name", "changes"), [("plain", {"m": 3}), ("unplanned", {})])
def test_an_upgrade_survives_a_crash_at_any_write_to_its_state(take, monkeypatch, name, changes):
    take(name)
    undisturbed, put = command(name, **changes), Location.put
    shutil.move(name, "undisturbed")
    undisturbed = micefleet.open("undisturbed")
    for fatal in count():
        take(name)
        writes = count()

        def failing(store, key, content, fatal=fatal, writes=writes):
            if key.startswith(("state", "manifest")) and "lease" not in key and next(writes) >= fatal:
                raise Crash
            put(store, key, content)

        with monkeypatch.context() as patch:
            patch.setattr(Location, "put", failing)
            try:
                command(name, **changes)
            except Crash:
                pass
            else:
                break
        if name in FITTED:
            assert_same_tables(micefleet.open(name), name)
        assert_same_run(command(name, **changes), undisturbed)
    assert fatal >= 5


def flip_a_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-20] + bytes([content[-20] ^ 1]) + content[-19:])


@pytest.mark.parametrize(
    "changes", [{}, {"m": 3}, {"out": "longer", "sweeps": 4, "continue_from": "selected"}]
)
def test_verify_catches_what_was_altered(take, changes):
    take("selected")
    command("selected", **changes)
    store = Path("altered")

    def add_one(path, index):
        zarr.open_array(store / path, mode="r+")[index] += 1

    gap = int(pd.read_parquet("clinic.parquet").sbp.isna().idxmax())
    for alter, problem in [
        (lambda: add_one("completed/sbp", (1, gap)), f"Chain 1, column 'sbp', row {gap}"),
        (lambda: add_one("audit/0/mean", 5), "audit/0/mean differs"),
        (lambda: flip_a_bit(next(store.glob("state/chains/1/*/chain"))), "chain fails its checksum"),
        (lambda: flip_a_bit(next(store.glob("state/chains/0/*/cells-*"))), "cells-0-2 fails its checksum"),
        (lambda: flip_a_bit(store / "state/observed/00000.rows"), "00000.rows fails its checksum"),
    ]:
        shutil.rmtree(store, ignore_errors=True)
        shutil.copytree(changes.get("out", "selected"), store)
        alter()
        assert problem in " ".join(micefleet.open(store).verify().problems)


def test_an_input_that_reads_otherwise_costs_nothing(take):
    take("untidy")
    before, table = contents("untidy"), pd.read_parquet("untidy.parquet")
    with pytest.raises(InputError, match=r"micefleet 0.1.0 began .* left as it is.* padded labels"):
        micefleet.impute(
            table.assign(smoker=table.smoker.str.strip()), "untidy", m=3, sweeps=3, block_rows=100
        )
    assert contents("untidy") == before


def test_new_rows_match_levels_that_were_kept_with_their_padding(take):
    take("untidy")
    run, table = micefleet.open("untidy"), pd.read_parquet(new_rows("untidy"))
    filled = run.apply(table.assign(smoker=table.smoker.str.strip()))
    assert filled.manifest["applied"]["unseen"] == {}
    assert set(filled.complete(0).smoker) == {"no", "yes"}
    assert "may be drawn in 'clinic', 'smoker'" in filled.summary()


def do_night(day):
    job = validate(Job, json.loads(Path("../commands.json").read_text())["job"])
    night = Night(job, date(2027, 1, day), False, print)
    with night.alone():
        night.impute(ThreadWorkers(), lambda *_: None)
        if not night.is_current():
            run = micefleet.Run(night.out)
            night.pool(run)
            night.report(micefleet.Run(night.fitted))
            night.judge(ThreadWorkers(), micefleet.Run(night.fitted))
            night.export(run)
            night.publish(run)
    return night


def test_a_job_that_is_upgraded_in_mid_week_carries_on(take, monkeypatch):
    take("nights")
    monkeypatch.chdir("nights")
    published = contents("out/2027-01-02"), contents("exported/2027-01-01"), contents("exported/2027-01-02")
    nights = [do_night(day) for day in (1, 2, 3, 4)]
    assert published == (
        contents("out/2027-01-02"),
        contents("exported/2027-01-01"),
        contents("exported/2027-01-02"),
    )
    assert [bool(night.gates) for night in nights] == [False, False, True, True]
    assert {night.fitted for night in nights} == {nights[0].out}
    assert nights[3].gates[-1].detail == "earlier nights compared: 3"
    assert nights[3].ledger.latest()["date"] == "2027-01-04"
    clinic_table(200).assign(bmi=lambda table: table.bmi[:50]).to_parquet("in/2027-01-05.parquet")
    with pytest.raises(QualityError, match="missing_rate_jump"):
        do_night(5)


def test_a_job_whose_input_now_reads_otherwise_is_fitted_again(take, monkeypatch):
    take("untidy-nights")
    monkeypatch.chdir("untidy-nights")
    third, fourth = do_night(3), do_night(4)
    assert third.fitted == fourth.fitted == third.out
    assert fourth.ledger.latest()["date"] == "2027-01-04"


def test_the_first_store_of_format_1_still_opens(tmp_path):
    shutil.unpack_archive(STORES / "format-1.zip", tmp_path)
    run = micefleet.open(tmp_path / "run")
    expected = pd.read_parquet(tmp_path / "completed.parquet")
    pd.testing.assert_frame_equal(pd.concat(map(run.complete, range(2))), expected, check_exact=True)
    pooled = pd.read_parquet(tmp_path / "pooled.parquet")
    pd.testing.assert_frame_equal(run.pool(FORMULA)[pooled.columns], pooled, rtol=1e-9)
    assert run.verify().ok


def test_an_upgraded_store_says_so_to_the_release_that_wrote_it(take):
    take("plain")
    command("plain", m=3)
    assert json.loads(Path("plain/state/run.json").read_text())["format"] == layout.FORMAT
    assert load_record(Location.parse("plain"), "state/prepared")["format"] == layout.FORMAT


@FORMAT_2
@pytest.mark.parametrize("name", ["rules", "found"])
def test_format_2_gives_what_it_gave_and_carries_on(take, name):
    take(name, f"{name}-applied")
    run = micefleet.open(name)
    assert_same_results(run, name)
    assert_same_results(micefleet.open(f"{name}-applied"), f"{name}-applied")
    assert run.summary() == said(name)["summary"]
    assert run.audit(start=True).to_csv() == Path("expected", name, "audit.csv").read_text()
    assert_serves(run, name)
    assert_same_tables(command(name, m=3), name)
    assert command(name, "longer", sweeps=4, continue_from=name).verify().problems == []


@FORMAT_2
def test_an_unfinished_run_of_format_2_keeps_what_was_found(take):
    take("midway-found")
    run = command("midway-found")
    assert run.summary().splitlines()[1:] == said("found")["summary"].splitlines()[1:]
    for finding in ("square(age)", "spikes", "bill == fee + drugs", "serial correlation in visit"):
        assert finding in run.summary()
    assert_serves(run, "found")
