"""`micefleet run` and `serve` as processes, on a real Prefect server and Dask cluster."""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import httpx
import pandas as pd
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import micefleet
from micefleet.settings.job import load_job
from tests import faults, services
from tests.nights import ROWS, deliver, files, gappy_table, latest, write_job
from tests.services import Process, wait_until

COMMAND = [sys.executable, "-m", "micefleet"]
ALERTS = {"webhook_env": "HOOK"}
ENDLESS = 10_000
SWEEPING = "update chain 1 sweep 2"


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    tripwire = faults.Tripwire(tmp_path_factory.mktemp("tripwire"))
    with (
        services.prefect_server(
            "user:dummy-password", {"PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "2"}
        ) as prefect,
        services.dask_cluster(
            2, {"PREFECT_HOME": prefect.environment["PREFECT_HOME"]} | tripwire.environment
        ) as dask,
        services.webhook_receiver() as hook,
        services.PrefectApi(prefect.url, ("user", "dummy-password")) as api,
    ):
        environment = (
            prefect.environment | dask.environment | {"HOOK": hook.url, "PREFECT_RUNNER_POLL_FREQUENCY": "1"}
        )
        yield SimpleNamespace(dask=dask, hook=hook, api=api, environment=environment, tripwire=tripwire)


@pytest.fixture
def alerts(servers):
    servers.hook.received.clear()
    servers.tripwire.reset()
    return servers.hook.received


def run(servers, job, *flags, code=0, **environment):
    environment = services.clean_environment(servers.environment, environment)
    result = subprocess.run([*COMMAND, "run", job, *flags], env=environment, capture_output=True, text=True)
    assert result.returncode == code, result.stderr
    assert "Traceback" not in result.stderr
    assert "dummy-" not in result.stderr
    return result.stderr


def find(servers, kind, **filters):
    return servers.api.post(f"/{kind}/filter", json=filters).json()


def of_run(name):
    return {"flow_runs": {"name": {"any_": [name]}}}


def task_runs(servers, name, last):
    """By name, once the server has heard that `last` has ended: tasks report in the background."""

    def ended():
        found = {task["name"]: task for task in find(servers, "task_runs", **of_run(name))}
        return last in found and all(task["end_time"] for task in found.values()) and found

    return wait_until(ended, f"the task runs of {name}")


def states(servers, name):
    return [each["state_type"] for each in find(servers, "flow_runs", **of_run(name))]


def cluster_is_idle(servers):
    from distributed import Client

    with Client(servers.dask.address, set_as_default=False) as client:
        return not any(client.run(lambda dask_worker: len(dask_worker.state.tasks)).values())


def test_a_night_is_published_once(servers, alerts, tmp_path):
    job, out = write_job(tmp_path, "good", wait={}, alerts=ALERTS), tmp_path / "out/date=2027-01-01"
    deliver(tmp_path, "2027-01-01")
    log = run(servers, job, "--date", "2027-01-01", MICEFLEET_LOG_FORMAT="json")
    assert f"Published {out}" in [json.loads(line)["message"] for line in log.splitlines()]

    plain = micefleet.impute(tmp_path / "in/date=2027-01-01", **load_job(job).imputation().model_dump())
    pd.testing.assert_frame_equal(micefleet.open(out).complete(1), plain.complete(1))
    estimates = plain.pool("sbp ~ age + pain").estimate.tolist()
    assert [
        term["estimate"] for term in json.loads((out / "results/pooled.json").read_text())["pressure"]
    ] == estimates
    assert "<html" in (out / "results/report.html").read_text(encoding="utf-8")
    assert len(pd.read_parquet(tmp_path / "exported")) == 2 * ROWS
    assert (latest(tmp_path, "good"), alerts) == ("2027-01-01", [])

    tasks = task_runs(servers, "good-2027-01-01", "night")
    assert {"wait-for-input", "chain-0-to-sweep-4", "chain-1-to-sweep-4", "pool", "publish"} <= set(tasks)
    shown = {
        artifact["key"]: artifact["data"]
        for artifact in find(servers, "artifacts", **of_run("good-2027-01-01"))
    }
    assert set(shown) == {"good-progress", "good-pooled-pressure", "good-checks", "good-findings"}
    assert shown["good-progress"] == 100
    assert [term["estimate"] for term in json.loads(shown["good-pooled-pressure"])] == estimates

    written = files(out)
    assert "already published" in run(servers, job, "--date", "2027-01-01")
    assert files(out) == written


def test_bad_input_alerts_without_its_values_and_is_not_retried(servers, alerts, tmp_path):
    table = gappy_table().astype({"pain": object}).replace({"pain": {"severe": "Jane Roe"}})
    deliver(tmp_path, "2027-01-01", table)
    log = run(servers, write_job(tmp_path, "bad", wait={}, alerts=ALERTS), "--date", "2027-01-01", code=2)
    assert log.splitlines()[-1].startswith("micefleet: Column 'pain' has [value withheld] in row")
    assert "Roe" not in log + json.dumps([find(servers, kind) for kind in ("logs", "task_runs", "flow_runs")])
    assert [(alert["job"], alert["date"], alert["alert"]) for alert in alerts] == [
        ("bad", "2027-01-01", "input-refused")
    ]
    assert "Roe" not in json.dumps(alerts)
    assert task_runs(servers, "bad-2027-01-01", "night")["night"]["run_count"] == 1
    assert [path.parent.name for path in files(tmp_path / "out")] == ["_runs"]


def test_a_night_that_is_refused_at_once_is_a_failed_run(servers, alerts, tmp_path):
    log = run(servers, write_job(tmp_path, "absent", alerts=ALERTS), "--date", "2027-01-01", code=2)
    (failed,) = find(servers, "flow_runs", **of_run("absent-2027-01-01"))
    assert (failed["state_type"], failed["run_count"]) == ("FAILED", 0)
    assert failed["state"]["message"] in log
    assert servers.api.get(f"/flows/{failed['flow_id']}").json()["name"] == "micefleet"
    assert [(alert["alert"], alert["run_url"].rpartition("/")[2]) for alert in alerts] == [
        ("input-refused", failed["id"])
    ]


def test_a_backfill_goes_past_a_failed_gate(servers, alerts, tmp_path):
    for day, table in [(1, None), (2, gappy_table()), (3, None)]:
        deliver(tmp_path, f"2027-01-0{day}", table)
    checks = {
        "convergence": "off",
        "findings": "off",
        "missing_rate_jump": "fail",
        "missing_information": {"max": 0},
    }
    job = write_job(tmp_path, "backfill", alerts=ALERTS, checks=checks)
    log = run(servers, job, "--date", "2027-01-01", "--until", "2027-01-03", code=3)
    assert "1 of 3 dates failed (2027-01-02)" in log
    assert [alert["alert"] for alert in alerts] == ["gate-warning", "gate-failed"]
    assert sorted(path.name[-2:] for path in (tmp_path / "exported").iterdir()) == ["01", "03"]
    assert (tmp_path / "out/date=2027-01-02/results/report.html").exists()
    shown = {artifact["key"] for artifact in find(servers, "artifacts", **of_run("backfill-2027-01-02"))}
    assert {"backfill-checks", "backfill-pooled-pressure"} <= shown
    assert "Retry 1/" not in log
    assert latest(tmp_path, "backfill") == "2027-01-03"


@pytest.mark.slow
def test_a_wrong_password_or_a_missing_server_gets_one_sentence(servers, tmp_path):
    job = write_job(tmp_path)
    assert "check PREFECT_API_AUTH_STRING" in run(servers, job, code=2, PREFECT_API_AUTH_STRING="user:wrong")
    unused = f"http://127.0.0.1:{services.free_port()}/api"
    assert "Cannot reach the Prefect server" in run(servers, job, code=1, PREFECT_API_URL=unused)


@pytest.mark.slow
def test_a_late_input_alerts_through_a_block(servers, alerts, tmp_path):
    save = (
        "import sys; from prefect.blocks.notifications import CustomWebhookNotificationBlock as Block;"
        "Block(name='hook', url=sys.argv[1], json_data={'subject': '{{subject}}'}).save('hook')"
    )
    environment = services.clean_environment(servers.environment)
    subprocess.run([sys.executable, "-c", save, servers.hook.url], env=environment, check=True)
    job = write_job(
        tmp_path, "late", wait={"timeout_minutes": 0.01}, alerts={"blocks": ["custom-webhook/hook"]}
    )
    run(servers, job, "--date", "2027-01-01", code=1)
    assert alerts == [{"subject": "micefleet late 2027-01-01: input-late"}]


@pytest.mark.slow
def test_a_second_run_waits_while_the_first_outlives_a_worker(servers, alerts, tmp_path):
    deliver(tmp_path, "2027-01-01")
    command = [
        *COMMAND,
        "run",
        write_job(tmp_path, "twice", alerts=ALERTS),
        "--date",
        "2027-01-01",
    ]
    out = tmp_path / "out/date=2027-01-01"
    servers.tripwire.arm(SWEEPING)
    with Process(command, servers.environment) as first:
        first.wait_until(servers.tripwire.held, "a chain was sweeping")
        for worker in servers.dask.workers:
            worker.kill()
        with Process(command, servers.environment) as second:
            second.wait_until(
                lambda: "Another run is doing this date" in second.log, "it had found the first"
            )
            servers.dask.add_workers(2)
            assert (first.popen.wait(180), second.popen.wait(180)) == (0, 0)
            assert "already published" in second.log
    plain = micefleet.impute(
        tmp_path / "in/date=2027-01-01", **load_job(command[-3]).imputation().model_dump()
    )
    pd.testing.assert_frame_equal(micefleet.open(out).complete(1), plain.complete(1))
    assert alerts == []


@pytest.mark.slow
def test_a_lost_scheduler_is_retried_with_a_new_connection(servers, alerts, tmp_path):
    deliver(tmp_path, "2027-01-01")
    job = write_job(tmp_path, "lost", alerts=ALERTS, retries={"times": 20, "delay_seconds": 1})
    impatient = servers.environment | {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "5s"}
    servers.tripwire.arm(SWEEPING)
    with Process([*COMMAND, "run", job, "--date", "2027-01-01"], impatient) as process:
        process.wait_until(servers.tripwire.held, "a chain was sweeping")
        for each in (servers.dask.scheduler, *servers.dask.workers):
            each.kill()
        process.wait_until(lambda: "Retry 1/20" in process.log, "the night was tried again")
        servers.dask.scheduler.start()
        servers.dask.add_workers(2)
        assert process.popen.wait(180) == 0, process.log
    assert (latest(tmp_path, "lost"), alerts) == ("2027-01-01", [])


@pytest.mark.slow
def test_a_stopped_run_frees_the_cluster(servers, alerts, tmp_path):
    deliver(tmp_path, "2027-01-01")
    job = write_job(tmp_path, "stopped", m=4, sweeps=ENDLESS, alerts=ALERTS)
    with Process([*COMMAND, "run", job, "--date", "2027-01-01"], servers.environment) as process:
        process.wait_until(lambda: "Imputing" in process.log, "the chains had started")
        os.kill(process.pid, signal.SIGTERM)
        assert process.popen.wait(60) == 1
        assert "Traceback" not in process.log
    wait_until(lambda: cluster_is_idle(servers), "the chains to stop", 30)
    assert [alert["alert"] for alert in alerts] == ["run-crashed"]


@pytest.mark.slow
def test_serve_keeps_a_late_runs_date_through_a_restart_and_obeys_cancel(servers, alerts, tmp_path):
    zone, due = "Pacific/Kiritimati", (datetime.now(UTC) - timedelta(days=2)).replace(hour=12)
    day, port = (
        due.date(),
        services.free_port(),
    )  # There it is already the next day, and the job goes one back.
    deliver(tmp_path, day)
    schedule = {"cron": "0 2 29 2 *", "timezone": zone, "days_back": 1}
    job = write_job(tmp_path, "served", sweeps=ENDLESS, schedule=schedule, alerts=ALERTS)
    with Process([*COMMAND, "serve", job, "--health-port", port], servers.environment) as service:
        service.wait_until(lambda: services.answers(f"http://127.0.0.1:{port}/health"), "it was healthy")
        with pytest.raises(urllib.error.HTTPError, match="501"):
            urllib.request.urlopen(f"http://127.0.0.1:{port}/shutdown", b"")
        deployment = servers.api.get("/deployments/name/micefleet/served").json()
        assert (
            deployment["schedules"][0]["schedule"].items() >= {"cron": "0 2 29 2 *", "timezone": zone}.items()
        )
        state = {"type": "SCHEDULED", "state_details": {"scheduled_time": due.isoformat()}}
        late = servers.api.post(
            f"/deployments/{deployment['id']}/create_flow_run", json={"state": state}
        ).json()
        service.wait_until(lambda: "Imputing" in service.log, "the chains had started")

        os.kill(service.pid, signal.SIGTERM)
        assert service.popen.wait(90) == 0
        assert not servers.api.get(f"/deployments/{deployment['id']}").json()["paused"]
        for killed in (True, False):
            before = len(service.log)
            service.start()
            service.wait_until(
                lambda before=before: "Imputing" in service.log[before:], "the run had resumed"
            )
            if killed:
                service.kill()

        servers.api.post(f"/flow_runs/{late['id']}/set_state", json={"state": {"type": "CANCELLING"}})
        wait_until(lambda: states(servers, f"served-{day}") == ["CANCELLED"], "the run to be cancelled")
        wait_until(lambda: cluster_is_idle(servers), "the chains to stop", 30)
        wait_until(lambda: len(alerts) >= 2, "both alerts", 30)
    assert [(alert["date"], alert["alert"]) for alert in alerts] == [(str(day), "run-cancelled")] * 2
    assert [path.name for path in (tmp_path / "out").glob("date=*")] == [f"date={day}"]


@pytest.mark.slow
def test_serve_skips_a_faulty_job_catches_up_and_has_metrics(servers, alerts, tmp_path):
    due, port = datetime.now(UTC) - timedelta(minutes=30), services.free_port()
    deliver(tmp_path, due.date())
    job = write_job(tmp_path, "owed", schedule={"cron": f"{due.minute} {due.hour} * * *"})
    (faulty := tmp_path / "faulty.yaml").write_text("sweps: 3")
    (tmp_path / "out/_runs").mkdir(parents=True)
    (tmp_path / "out/_runs/owed.json").write_text(json.dumps({"finished": due.timestamp() - 3600}))

    def metrics():
        families = text_string_to_metric_families(httpx.get(f"http://127.0.0.1:{port}/metrics").text)
        return {(each.name, *each.labels.values()): each.value for one in families for each in one.samples}

    with Process([*COMMAND, "serve", faulty, job, "--health-port", port], servers.environment) as service:
        service.wait_until(lambda: "Published" in service.log, "the missed night was done")
        found = wait_until(lambda: ("micefleet_rows", "owed") in (now := metrics()) and now, "its metrics")
        assert f"A job is not served. {faulty}: " in service.log
    assert latest(tmp_path, "owed") == str(due.date())
    assert (found["micefleet_job_loaded", "faulty"], found["micefleet_job_loaded", "owed"]) == (0, 1)
    assert (found["micefleet_rows", "owed"], found["micefleet_gate_passed", "unfilled", "owed"]) == (ROWS, 1)
    assert due.timestamp() < found["micefleet_last_success_timestamp_seconds", "owed"] <= time.time()
    assert found["micefleet_last_run_duration_seconds", "owed"] > 0


@pytest.mark.slow
def test_with_nothing_set_up_a_run_starts_and_stops_its_own_servers(tmp_path):
    subprocess.run([*COMMAND, "demo", "--write", tmp_path / "data/clinic.parquet"], check=True)
    job = tmp_path / "laptop.yaml"
    job.write_text((Path(__file__).parents[2] / "flows/jobs/laptop.yaml").read_text())
    with Process(
        [*COMMAND, "run", job, "--date", "2027-01-01"], {"PREFECT_HOME": str(tmp_path / "home")}
    ) as process:
        children = set()
        while process.popen.poll() is None and "Published" not in process.log:
            children.update(psutil.Process(process.pid).children(recursive=True))
            time.sleep(0.1)
        assert process.popen.wait(120) == 0, process.log
        assert len(children) >= 2
        assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, 10)[1])
    assert (tmp_path / "data/imputed/date=2027-01-01/_SUCCESS").exists()
