"""Throttling, stalls and broken replies, from a proxy before a real S3 server, on a fast clock."""

import json
import logging
import os
import socket
import sys
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs
from uuid import uuid4

import pytest

import micefleet
from micefleet import InputError, StoreError, buckets
from micefleet.demo import clinic_table
from micefleet.locations import Location
from micefleet.store import lease
from micefleet.store.lease import LeaseBusy, hold
from tests import faults, services
from tests.runs import assert_same_run

pytestmark = faults.S3_MARKS
#: Its length in seconds. Set the variable to 60 for the real clock.
MINUTE = float(os.environ.get("MICEFLEET_TEST_MINUTE", 1.5))
SETTINGS = {"m": 2, "sweeps": 2, "discover": []}


@pytest.fixture(scope="module")
def s3():
    with faults.interruptible_s3() as server:
        yield server


@pytest.fixture
def weather(s3, monkeypatch):
    for name in ("RETRY_SECONDS", "STALL_SECONDS", "_LONGEST_PAUSE", "_UNKNOWN_SERVER_SECONDS"):
        monkeypatch.setattr(buckets, name, getattr(buckets, name) * MINUTE / 60)
    with faults.faulty_proxy(s3.port) as (url, weather):
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        weather.url = url
        yield weather


@pytest.fixture
def folder(weather):
    folder = Location.parse(f"s3://lake/{uuid4().hex}")
    folder.put("a", b"content")
    return folder


def use(folder):
    folder.put("b", b"12345")
    assert folder.create("c", b"new")
    assert (folder.get("a"), folder.get("b", 1, 5)) == (b"content", b"2345")
    folder.delete(["b"])
    assert [entry.key for entry in folder.entries()] == ["a", "c"]


@pytest.mark.parametrize(
    ("request_line", "action"),
    [
        *(("PUT .*/b", action) for action in (409, 429, "stall", "lose-reply")),
        *(("PUT .*/c", action) for action in (409, 503, "stall", "lose-reply")),
        *(("GET .*/a", action) for action in (500, "stall", "stall-body", "cut")),
        *(("list-type", action) for action in ("cut", "cut-silently")),
        *(("POST .*delete", action) for action in (503, "stall", "cut")),
    ],
)
def test_a_failed_request_is_made_again(folder, weather, request_line, action):
    weather.once(request_line, action)
    use(folder)
    assert len(weather.struck) == 1


def test_throttling_that_does_not_end_stops_the_request_after_two_minutes(folder, weather, caplog):
    buckets._warn.cache_clear()
    weather.spell(600)
    began = time.monotonic()
    with caplog.at_level(logging.WARNING), pytest.raises(StoreError, match="503"):
        folder.get("a")
    assert time.monotonic() - began >= 2 * MINUTE
    assert "s3://lake is throttling" in caplog.text


@pytest.mark.parametrize(
    ("status", "error", "message"),
    [(301, InputError, "set AWS_REGION"), (403, InputError, "denied"), (501, StoreError, "501")],
)
def test_what_cannot_pass_is_tried_once(folder, weather, status, error, message):
    weather.spell(600, status)
    with pytest.raises(error, match=message):
        folder.put("b", b"")
    assert len(weather.struck) == 1


def test_a_server_that_never_answered_is_not_waited_for(weather, monkeypatch):
    monkeypatch.setattr(buckets, "RETRY_SECONDS", 3600)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(StoreError, match="Cannot use s3://misnamed/a"):
            Location.parse("s3://misnamed").get("a")


def test_a_write_is_not_sent_again_once_it_is_forbidden(folder, weather):
    def guard():
        if weather.struck:
            raise lease.LeaseLost

    weather.once("PUT", 503)
    with pytest.raises(lease.LeaseLost):
        replace(folder, guard=guard).put("late", b"")
    assert folder.find("late") is None


def test_an_upload_that_is_only_slow_is_given_longer(folder, weather):
    weather.faults.append(lambda line: line.startswith("PUT") and time.sleep(1.5 * buckets.STALL_SECONDS))
    folder.put("large", bytes(1 << 20))
    assert sum("/large" in line for line in weather.requests) == 2


def test_a_run_rides_out_a_minute_of_throttling_in_each_stage_and_stalls(folder, weather):
    clinic = clinic_table(300)
    folder.put("in.parquet", clinic.to_parquet())
    for moment in ("HEAD .*in.parquet", "PUT .*state/chains", "PUT .*completed/"):
        weather.spell(MINUTE, after=moment)
    for request_line in ("GET .*in.parquet", "PUT .*observed", "PUT .*manifest"):
        weather.once(request_line, "stall")
    run = micefleet.impute(f"{folder}/in.parquet", f"{folder}/out", **SETTINGS)
    assert_same_run(run, micefleet.impute(clinic, **SETTINGS))
    assert all(any(part in line for line in weather.struck) for part in ("chains", "completed", "manifest"))


@pytest.fixture
def quick_beats(monkeypatch):
    if MINUTE < 60:
        monkeypatch.setattr(lease, "BEAT_SECONDS", 0.05)
        monkeypatch.setattr(lease, "STALE_SECONDS", 0.5)


@pytest.mark.parametrize("fault", ["all", "writes", "stall"])
def test_a_lease_is_kept_from_a_rival_while_storage_falters(folder, weather, quick_beats, monkeypatch, fault):
    with hold(folder) as held:
        if fault == "stall":
            monkeypatch.setattr(buckets, "STALL_SECONDS", 60)
            weather.once("list-type", "stall")
            services.wait_until(lambda: weather.struck, "the holder's request had stalled")
        else:
            weather.spell(MINUTE, pattern="PUT|POST" * (fault == "writes"), after="PUT .*000000-")
        with pytest.raises(LeaseBusy), hold(folder):
            pass
        held.store.put("mine", b"")
    assert weather.struck


def test_a_lease_in_a_bucket_is_written_once_in_thirty_beats(folder, weather, quick_beats):
    with hold(folder) as held:
        services.wait_until(held.check, "the lease had been rewritten")
    assert sum(line.startswith("PUT") and "lease" in line for line in weather.requests) == 2
    assert sum("list-type" in line for line in weather.requests) > 30
    assert not folder.entries(lease.FOLDER)


@pytest.fixture
def profile(folder, weather, monkeypatch, tmp_path):
    """Keys, region and endpoint are in AWS's files alone."""
    keys = f"aws_access_key_id={services.ACCESS_KEY}\naws_secret_access_key={services.SECRET_KEY}"
    sections = ("default", "us-east-1"), ("profile team", "eu-west-1")
    text = "".join(
        f"[{name}]\n{keys}\nregion={region}\nendpoint_url={weather.url}\n" for name, region in sections
    )
    (tmp_path / "config").write_text(text)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "absent"))
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", weather.url)


@pytest.mark.parametrize(("name", "region"), [(None, "us-east-1"), ("team", "eu-west-1")])
def test_an_aws_profile_gives_keys_region_and_endpoint(folder, weather, profile, monkeypatch, name, region):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    if name:
        monkeypatch.setenv("AWS_PROFILE", name)
    assert buckets.client("s3://lake", 1, False).config["endpoint"] == weather.url
    assert folder.get("a") == b"content"
    assert f"={services.ACCESS_KEY}/" in weather.authorization and f"/{region}/" in weather.authorization


def test_a_profile_that_cannot_be_used_is_named(folder, profile, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "absent")
    with pytest.raises(InputError, match=r"AWS profile 'absent'.* could not be found"):
        folder.get("a")
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(InputError, match=r"install micefleet\[aws\]"):
        folder.get("a")


def test_a_google_external_account_is_exchanged_for_a_token(s3, monkeypatch, tmp_path):
    seen = {}

    class Google(BaseHTTPRequestHandler):
        def do_POST(self):
            seen.update(parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode()))
            self.reply(json.dumps({"access_token": "dummy-access", "expires_in": 3600}).encode())

        def do_GET(self):
            self.reply(self.headers["Authorization"].encode())

        def reply(self, body):
            self.send_response_only(200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", "1")
            self.send_header("Last-Modified", self.date_time_string())
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Google) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        (tmp_path / "token").write_text("dummy-subject")
        account = {
            "type": "external_account",
            # With no project in it, Google's library looks none up.
            "audience": "dummy-audience",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": url,
            "credential_source": {"file": str(tmp_path / "token")},
        }
        (tmp_path / "account.json").write_text(json.dumps(account))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
        monkeypatch.setenv("GOOGLE_BASE_URL", url)
        monkeypatch.setenv("HTTPS_PROXY", url)
        monkeypatch.setenv("GCE_METADATA_HOST", url.removeprefix("http://"))
        try:
            assert Location.parse("gs://lake").get("a") == b"Bearer dummy-access"
        finally:
            server.shutdown()
    assert seen["subject_token"] == ["dummy-subject"]
    assert seen["scope"] == ["https://www.googleapis.com/auth/cloud-platform"]
