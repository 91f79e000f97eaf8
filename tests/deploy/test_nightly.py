"""The service as the chart starts it, with TLS on, from a schedule's firing to a published partition."""

import datetime
import io
import json
import os
import signal
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from zoneinfo import ZoneInfo

import distributed
import httpx
import pandas as pd
import pytest

import micefleet
from micefleet.demo import FORMULA, PAIN_LEVELS, clinic_table
from micefleet.locations import Location
from micefleet.orchestration.autoscaler import in_use
from tests.deploy.chart import Rendered
from tests.deploy.pods import Release
from tests.services import SECRET_KEY, PrefectApi, clean_environment, s3_server, wait_until, webhook_receiver

pytestmark = pytest.mark.deploy

LAKE = Location.parse("s3://lake")
TABLE = clinic_table(30_000)
SETTINGS = {
    "m": 4,
    "sweeps": 400,
    "seed": 7,
    "columns": {"patient": {"kind": "id"}, "pain": {"kind": "ordinal", "levels": list(PAIN_LEVELS)}},
}
JOB = SETTINGS | {
    "input": "s3://lake/visits/date={date}/",
    "output": "s3://lake/imputed/date={date}/",
    "wait": {"poll_seconds": 1},
    "contract": {"columns": dict.fromkeys(TABLE, "any")},
    "pool": {"pressure": {"formula": FORMULA}},
    "checks": {"convergence": "off", "findings": "off"},
    "exports": [{"to": "s3://lake/completed/date={date}/"}],
    "alerts": {"webhook_env": "ALERT_URL"},
}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    # A zone in which it is about noon, so that the date cannot change under the test.
    zone = f"Etc/GMT{datetime.datetime.now(datetime.UTC).hour - 12:+d}"
    job = JOB | {"schedule": {"cron": "* * * * *", "timezone": zone}}
    chart = Rendered(jobs={"visits": json.dumps(job)}, existingSecrets=["lake"])
    with ExitStack() as stack:
        s3, webhook = stack.enter_context(s3_server(minio=True)), stack.enter_context(webhook_receiver())
        stack.enter_context(mock.patch.dict(os.environ, clean_environment(s3.environment), clear=True))
        secrets = {"lake": s3.environment | {"ALERT_URL": webhook.url}}
        release = stack.enter_context(Release(chart, tmp_path_factory.mktemp("volumes"), secrets))
        release.start("prefect", "scheduler", "worker", "runner")
        runner = release.environment("runner")
        login = tuple(runner["PREFECT_API_AUTH_STRING"].split(":"))
        yield SimpleNamespace(
            release=release,
            alerts=webhook.received,
            today=datetime.datetime.now(ZoneInfo(zone)).date(),
            prefect=stack.enter_context(PrefectApi(runner["PREFECT_API_URL"], login)),
            dask=stack.enter_context(dask_client(runner)),
        )


@pytest.fixture(autouse=True)
def logs_for_a_failure(service):
    yield
    print(service.release.logs())


def dask_client(environment):
    tls = {
        f"tls_{name.lower().replace('__', '_')}": environment[f"DASK_DISTRIBUTED__COMM__TLS__{name}"]
        for name in ("CA_FILE", "CLIENT__CERT", "CLIENT__KEY")
    }
    address, security = environment["DASK_SCHEDULER_ADDRESS"], distributed.Security(**tls)
    return distributed.Client(address, security=security, set_as_default=False, timeout=120)


def ask(service, path, **body):
    return service.prefect.post(path, json=body).json()


def deployment(service):
    return service.prefect.get("deployments/name/micefleet/visits").json()


def begun_runs(service):
    time.sleep(0.5)
    runs = ask(service, "flow_runs/filter", sort="EXPECTED_START_TIME_ASC", limit=5)
    return [run for run in runs if run["state_type"] != "SCHEDULED"]


def final_state(service, run):
    def ended():
        time.sleep(0.5)
        state = service.prefect.get(f"flow_runs/{run['id']}").json()["state"]
        return state["type"] not in ("SCHEDULED", "PENDING", "RUNNING") and state

    return wait_until(ended, "the run to end")


def deliver(table, date):
    content = io.BytesIO()
    table.to_parquet(content)
    LAKE.put(f"visits/date={date}/part-0.parquet", content.getvalue())
    LAKE.put(f"visits/date={date}/_SUCCESS", b"")


def kill_a_worker_during_a_sweep(service):
    """The pod is frozen first, to be sure that it dies with its chain unfinished."""
    assert service.alerts == []
    for worker, tasks in service.dask.call_stack().items():
        for key, frames in tasks.items():
            if str(key).startswith("chain") and str(Path("micefleet", "sampler")) in "".join(frames):
                (pod,) = (pod for pod in service.release.pods["worker"] if f"//{pod.address}:" in worker)
                with pod.paused():
                    time.sleep(0.5)
                    if key in service.dask.processing([worker])[worker]:
                        os.killpg(pod.pid, signal.SIGKILL)
                        return True
    return False


def test_prefect_wants_its_password_and_serves_its_pages(service):
    (prefect,) = service.release.pods["prefect"]
    assert httpx.post(f"{prefect.url}/api/flows/filter").status_code == 401
    assert [flow["name"] for flow in ask(service, "flows/filter")] == ["micefleet"]
    settings = httpx.get(f"{prefect.url}/ui-settings").json()
    assert (settings["api_url"], settings["auth"], settings["available_uis"]) == ("/api", "BASIC", ["v2"])


def test_dask_serves_metrics_and_no_other_pages(service):
    (scheduler,), (worker, _) = service.release.pods["scheduler"], service.release.pods["worker"]
    service.dask.wait_for_workers(2, timeout=120)
    assert "dask_scheduler_workers" in httpx.get(f"{scheduler.url}/metrics").text
    assert "dask_worker_memory_bytes" in httpx.get(f"{worker.url}/metrics").text
    assert httpx.get(f"{scheduler.url}/info/main/logs.html").status_code == 404


def test_dask_refuses_a_client_without_tls(service):
    address = service.dask.scheduler.address.replace("tls://", "tcp://")
    with pytest.raises(OSError):
        distributed.Client(address, timeout=1, set_as_default=False)


def test_another_release_can_use_this_scheduler(service, tmp_path):
    address = service.dask.scheduler.address
    chart = Rendered(scheduler={"externalAddress": address}, tls={"existingSecret": "certificate"})
    secrets = {"certificate": service.release.secrets["nightly-micefleet-tls"]}
    with dask_client(Release(chart, tmp_path, secrets).environment("runner")) as client:
        assert client.submit(abs, -3).result() == 3


def test_workers_never_pause(service):
    service.dask.wait_for_workers(2, timeout=120)
    pauses = service.dask.run(lambda dask_worker: dask_worker.memory_manager.memory_pause_fraction)
    assert list(pauses.values()) == [False, False]


def test_workers_are_set_up_for_speed(service):
    service.dask.wait_for_workers(2, timeout=120)
    assert list(service.dask.nthreads().values()) == [1, 1]
    assert set(service.dask.run(os.getenv, "MALLOC_TRIM_THRESHOLD_").values()) == {None}
    assert set(service.dask.run(os.getenv, "OPENBLAS_NUM_THREADS").values()) == {"1"}
    assert service.dask.run_on_scheduler(lambda dask_scheduler: "stealing" not in dask_scheduler.extensions)


def test_a_scheduled_night_survives_a_dead_worker_and_a_broken_night_only_alerts(service, tmp_path):
    today, tomorrow = service.today, service.today + datetime.timedelta(days=1)
    scheduled, *_ = wait_until(lambda: begun_runs(service), "the schedule to fire")
    assert scheduled["auto_scheduled"]
    visits = f"deployments/{deployment(service)['id']}"
    service.prefect.post(f"{visits}/pause_deployment")

    TABLE.to_parquet(tmp_path / "visits.parquet")
    plain = micefleet.impute(tmp_path / "visits.parquet", **SETTINGS)
    deliver(TABLE, today)
    wait_until(lambda: kill_a_worker_during_a_sweep(service), "a chain to be sweeping")
    assert final_state(service, scheduled)["type"] == "COMPLETED"
    assert len(service.dask.nthreads()) == 1

    out = LAKE / f"imputed/date={today}"
    assert out.find("_SUCCESS") and LAKE.find(f"completed/date={today}/_SUCCESS")
    assert json.loads(LAKE.find("imputed/_latest/visits.json"))["date"] == str(today)
    published = micefleet.open(out.url)
    for index in range(SETTINGS["m"]):
        pd.testing.assert_frame_equal(published.complete(index), plain.complete(index), check_exact=True)
    parts = [entry.key for entry in LAKE.entries(f"completed/date={today}") if entry.key.endswith(".parquet")]
    exported = pd.concat(pd.read_parquet(io.BytesIO(LAKE.get(key))) for key in parts)
    assert list(exported["bmi"]) == [bmi for i in range(SETTINGS["m"]) for bmi in plain.complete(i)["bmi"]]

    estimates = pytest.approx(plain.pool(FORMULA)["estimate"].to_dict(), rel=1e-9)
    pooled = json.loads(out.find("results/pooled.json"))["pressure"]
    assert {term["term"]: term["estimate"] for term in pooled} == estimates
    artifacts = {artifact["key"]: artifact["data"] for artifact in ask(service, "artifacts/filter")}
    assert {
        term["term"]: term["estimate"] for term in json.loads(artifacts["visits-pooled-pressure"])
    } == estimates
    assert {"visits-progress", "visits-checks", "visits-findings"} <= set(artifacts)
    chains = {f"chain-{chain}-to-sweep-{SETTINGS['sweeps']}" for chain in range(SETTINGS["m"])}
    completed = {"state": {"type": {"any_": ["COMPLETED"]}}}
    wait_until(
        lambda: chains <= {task["name"] for task in ask(service, "task_runs/filter", task_runs=completed)},
        "Prefect to show each chain as completed",
    )
    assert service.alerts == []

    deliver(TABLE.drop(columns="bmi"), tomorrow)
    broken = ask(service, f"{visits}/create_flow_run", parameters={"date": str(tomorrow)})
    assert final_state(service, broken)["type"] == "FAILED"
    (alert,) = service.alerts
    assert (alert["job"], alert["date"], alert["alert"]) == ("visits", str(tomorrow), "contract-broken")
    assert "'bmi'" in alert["message"]
    assert LAKE.find(f"imputed/date={tomorrow}/_SUCCESS") is None
    assert LAKE.entries(f"completed/date={tomorrow}") == []
    assert json.loads(LAKE.find("imputed/_latest/visits.json"))["date"] == str(today)

    (runner,) = service.release.pods["runner"]
    metrics = httpx.get(f"{runner.url}/metrics").text
    assert 'micefleet_last_run_succeeded{job_name="visits"} 0.0' in metrics
    assert 'micefleet_last_success_timestamp_seconds{job_name="visits"} 1.' in metrics

    # A client left behind, as on a worker, would keep the autoscaler from ever removing the workers.
    service.dask.close()
    (scheduler,) = service.release.pods["scheduler"]
    wait_until(lambda: not in_use(f"{scheduler.url}/metrics"), "the scheduler to be idle", seconds=30)

    password = service.release.environment("runner")["PREFECT_API_AUTH_STRING"].partition(":")[2]
    logs = "".join(pod.log for pods in service.release.pods.values() for pod in pods)
    assert [secret for secret in (SECRET_KEY, password, "dummy-token") if secret in logs] == []
