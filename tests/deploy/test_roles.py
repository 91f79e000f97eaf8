"""Single roles of the chart as processes, with values that the nightly service does not use."""

import socket

import httpx
import pytest
from distributed.utils import clean_dashboard_address

from tests.deploy.chart import Rendered, run
from tests.deploy.pods import Release
from tests.services import clean_environment, postgres_server

pytestmark = pytest.mark.deploy


def test_prefect_keeps_its_history_in_postgres(tmp_path):
    password = "dummy p@ss/word:#%41$"
    with postgres_server() as database:

        def sql(statement, **environment):
            return run(
                "psql", "-Atc", statement, environment=clean_environment(database.environment, environment)
            )

        sql(f"create role prefect login password '{password}'")
        sql("create database prefect owner prefect")
        postgres = {"host": "127.0.0.1", "port": database.port, "existingSecret": "db", "sslMode": "disable"}
        chart = Rendered(prefect={"server": {"postgres": postgres}})
        with Release(chart, tmp_path, {"db": {"password": password}}) as release:
            release.start("prefect")
            runner = release.environment("runner")
            login = tuple(runner["PREFECT_API_AUTH_STRING"].split(":"))
            httpx.post(f"{runner['PREFECT_API_URL']}/flows/", json={"name": "kept"}, auth=login, timeout=60)
        assert sql("select name from flow", PGDATABASE="prefect") == "kept\n"
    assert not list(tmp_path.rglob("*.db"))


def test_dask_runs_on_ipv6_pods(tmp_path):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("This machine has no IPv6 loopback.")
    with Release(Rendered(worker={"replicas": 1}), tmp_path, {}, ipv6=True) as release:
        release.start("scheduler", "worker")
        (worker,) = release.pods["worker"]
        worker.wait_until(lambda: "Registered to" in worker.log, "the worker had joined")
        assert "Start worker at:" in worker.log and "tls://[::1]:" in worker.log


def test_http_ports_listen_on_both_kinds_of_address():
    chart = Rendered()
    dask = [
        clean_dashboard_address(chart.option(role, "--dashboard-address")) for role in ("scheduler", "worker")
    ]
    for host in {chart.option("prefect", "--host"), *(each["address"] for (each,) in dask)}:
        assert {found[4][0] for found in socket.getaddrinfo(host, 8787, flags=socket.AI_PASSIVE)} == {
            "0.0.0.0",
            "::",
        }
