"""Clusters that size themselves, with Dask's own scheduler and policy. Workers are threads, to start fast."""

import signal
import threading
import time

import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import micefleet
from micefleet.cluster import adaptive, connect
from micefleet.errors import NoWorkers
from micefleet.sampler.chain import Chain
from micefleet.settings import Cluster
from tests.services import wait_until

QUICK = {"interval": "20ms", "wait_count": 2}
SETTINGS = {"m": 1, "sweeps": 2, "block_rows": 100, "discover": []}


@pytest.fixture
def client():
    options = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=0, threads_per_worker=1, memory_limit=10**10, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    values = rng.standard_normal((600, 3)) + rng.standard_normal((600, 1))
    return pd.DataFrame(np.where(rng.random(values.shape) < 0.2, np.nan, values)).add_prefix("x")


def test_a_run_starts_from_no_workers_and_leaves_none(tmp_path, client, table, caplog):
    client.cluster.adapt(minimum=0, maximum=2, **QUICK)
    micefleet.impute(table, tmp_path / "out", client=client, **SETTINGS)
    assert "Waiting for a Dask worker" in caplog.text
    wait_until(lambda: not client.nthreads(), "the workers had been retired", 30)
    expected = micefleet.impute(table, **SETTINGS).complete(0)
    pd.testing.assert_frame_equal(micefleet.open(tmp_path / "out").complete(0), expected)


def test_a_plan_waits_for_the_workers_that_are_expected_but_not_for_ever(monkeypatch, client):
    monkeypatch.setenv("MICEFLEET_EXPECTED_WORKERS", "2")
    client.cluster.scale(1)
    with connect(Cluster(), client) as workers:
        threading.Timer(1, client.cluster.scale, [2]).start()
        assert workers.capacity().workers == 2
        monkeypatch.setenv("MICEFLEET_EXPECTED_WORKERS", "3")
        monkeypatch.setattr(adaptive, "_STARTING_SECONDS", 0.1)
        assert workers.capacity().workers == 2


def test_workers_that_hold_blocks_are_not_retired(tmp_path, monkeypatch, client, table):
    client.cluster.scale(3)
    client.wait_for_workers(3)
    sweep, seen = Chain.sweep, []

    def slow_sweep(chain):
        if not seen:
            client.cluster.adapt(minimum=0, maximum=3, **QUICK)
        time.sleep(0.4)
        seen.append(len(client.cluster.scheduler.workers))
        sweep(chain)

    monkeypatch.setattr(Chain, "sweep", slow_sweep)
    micefleet.impute(table, tmp_path / "out", client=client, cluster={"placement": "spread"}, **SETTINGS)
    assert set(seen) == {3}
    wait_until(lambda: not client.nthreads(), "the workers had been retired", 30)


def test_a_lost_client_holds_nothing(client):
    client.cluster.scale(1)
    client.wait_for_workers(1)
    with Client(client.cluster, set_as_default=False) as other:
        adaptive.Hold(other).take()
        assert client.cluster.scheduler.adaptive_target() == 1
    wait_until(lambda: client.cluster.scheduler.adaptive_target() == 0, "the hold had ended", 30)


def test_a_backlog_grows_the_cluster(client):
    client.cluster.adapt(minimum=0, maximum=4, target_duration="10ms", **QUICK)
    with connect(Cluster(), client) as workers:
        for _ in workers.map(time.sleep, [0.1] * 300):
            if len(client.nthreads()) == 4:
                break
        assert workers.capacity().workers == 4


def test_the_wait_is_logged_and_limited(monkeypatch, client, caplog):
    monkeypatch.setattr(adaptive, "_LOG_SECONDS", 0.3)
    with pytest.raises(NoWorkers, match="no worker for"), connect(Cluster(), client, 0.7) as workers:
        list(workers.map(abs, [1]))
    waits = [record.worker_wait_seconds for record in caplog.records if record.name == "micefleet"]
    assert 2 <= len(waits) <= 4
    wait_until(lambda: not client.cluster.scheduler.tasks, "the placeholder had gone", 30)


@pytest.mark.parametrize("under_way", [False, True])
def test_a_signal_handler_ends_the_wait(client, caplog, under_way):
    class Deadline(Exception):
        pass

    def expire(*_):
        raise Deadline

    def signal_once_waiting():
        wait_until(lambda: "Waiting for a Dask worker" in caplog.text, "the wait was logged", 30)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    def items():
        client.cluster.scale(0)
        wait_until(lambda: not client.nthreads(), "the worker had left", 30)
        yield 1

    if under_way:
        client.cluster.scale(1)
        client.wait_for_workers(1)
    before = signal.signal(signal.SIGUSR1, expire)
    threading.Thread(target=signal_once_waiting, daemon=True).start()
    try:
        with pytest.raises(Deadline), connect(Cluster(), client) as workers:
            list(workers.map(abs, items()))
    finally:
        signal.signal(signal.SIGUSR1, before)
    wait_until(lambda: not client.cluster.scheduler.tasks, "the tasks had gone", 30)
