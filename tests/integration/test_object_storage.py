"""Input and output on a real S3 server."""

import io
import multiprocessing
import traceback
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

import micefleet
from micefleet import InputError, StoreError
from micefleet.demo import FORMULA, clinic_table
from micefleet.errors import DamageError
from micefleet.locations import Location
from tests import faults, services
from tests.runs import assert_same_run

pytestmark = faults.S3_MARKS
SETTINGS = {"m": 2, "sweeps": 2, "block_rows": 100}
INPUT = "s3://lake/in put"
SECRETS = (services.ACCESS_KEY, services.SECRET_KEY)


@pytest.fixture(scope="module", autouse=True)
def s3():
    with faults.interruptible_s3() as server:
        for number, rows in enumerate([slice(0, 70), slice(70, None)]):
            content = clinic_table(400)[rows].to_parquet(index=False)
            Location.parse(INPUT).put(f"{number}.parquet", content)
        yield server


@pytest.fixture(scope="module")
def run(s3):
    return micefleet.impute(INPUT, "s3://lake/runs/first", **SETTINGS)


def test_a_run_on_s3_equals_one_in_memory(run):
    expected = micefleet.impute(clinic_table(400), **SETTINGS)
    assert_same_run(run, expected)
    pd.testing.assert_frame_equal(run.pool(FORMULA), expected.pool(FORMULA))
    keys = run.export("s3://lake/export")
    exported = pd.read_parquet(io.BytesIO(Location.parse("s3://lake/export").get(keys[1])))
    assert exported.sbp.equals(expected.complete(1).sbp)


def test_a_forked_process_is_told_to_spawn(run):
    with multiprocessing.get_context("fork").Pool(1) as pool, pytest.raises(StoreError, match="'spawn'"):
        pool.apply_async(micefleet.open, ["s3://lake/runs/first"]).get(120)


def test_the_store_holds_no_credentials(run):
    store = Location.parse("s3://lake/runs/first")
    objects = [bytes(store.get(entry.key)) for entry in store.entries()]
    assert len(objects) > 20
    assert not any(secret.encode() in content for secret in SECRETS for content in objects)


def test_overwrite_spares_other_objects_and_neighbours(run):
    store, neighbour = Location.parse("s3://lake/runs/f"), Location.parse("s3://lake/runs/first")
    micefleet.impute(INPUT, store.url, **SETTINGS)
    store.put("completed/notes.txt", b"mine")
    before = neighbour.entries()
    micefleet.impute(INPUT, store.url, overwrite=True, m=1, sweeps=1)
    assert store.find("completed/notes.txt") == b"mine"
    assert not store.entries("audit/1")
    assert neighbour.entries() == before


def test_damage_on_s3_is_mended_in_a_checkpoint_and_reported_in_a_result(run):
    store = Location.parse("s3://lake/runs/damaged")
    micefleet.impute(INPUT, store.url, **SETTINGS)
    store.delete(["manifest.json"])
    store.put(store.entries("state/chains/0")[0].key, b"short")
    store.put(store.entries("state/chains/1")[0].key, b"")
    mended = micefleet.impute(INPUT, store.url, **SETTINGS)
    assert_same_run(mended, run)
    store.delete(["completed/bmi/c.1.0"])
    with pytest.raises(DamageError, match=r"completed/bmi/c\.1\.0 is missing"):
        mended.complete(1)


def test_of_many_writers_one_creates_an_object():
    store = Location.parse("s3://lake/race")
    assert [store.create("first", content) for content in (b"a", b"b", b"a")] == [True, False, True]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda number: store.create("first", bytes([number])), range(8)))
    assert store.find("first") == b"a"


@pytest.mark.parametrize(
    ("table", "out", "message"),
    [
        (INPUT, "s3://no-such-bucket/out", "bucket of s3://no-such-bucket/out.* does not exist"),
        ("s3://no-such-bucket/in.parquet", "s3://lake/never", "no-such-bucket"),
        ("s3://lake/nothing", "s3://lake/never", "s3://lake/nothing"),
        (INPUT, f"s3://{':'.join(SECRETS)}@lake/never", "seems to hold credentials"),
        (f"s3://lake/in?token={SECRETS[1]}", "s3://lake/never", "seems to hold credentials"),
    ],
    ids=range(5),
)
def test_bad_locations_are_named_without_credentials(table, out, message):
    with pytest.raises(InputError, match=message) as caught:
        micefleet.impute(table, out)
    assert not any(secret in "".join(traceback.format_exception(caught.value)) for secret in SECRETS)
    assert not Location.parse("s3://lake/never").entries()


@pytest.mark.parametrize(("status", "kind"), [(403, InputError), (400, StoreError)])
def test_a_server_that_echoes_credentials_gets_none_into_errors_or_logs(
    monkeypatch, caplog, capfd, status, kind
):
    token = "dummy-session-token"
    with faults.echoing_server(status) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        monkeypatch.setenv("AWS_SESSION_TOKEN", token)
        with caplog.at_level("DEBUG"), pytest.raises(kind, match="s3://lake/never") as caught:
            micefleet.impute(clinic_table(50), "s3://lake/never")
    shown = "".join([*traceback.format_exception(caught.value), caplog.text, *capfd.readouterr()])
    assert not any(secret in shown for secret in (*SECRETS, token))
    assert ("***" in shown) == (status == 400)
