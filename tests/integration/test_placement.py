"""Where the work runs changes no result, and a cluster is a good guest on the machine that it runs on."""

import ipaddress
import logging
import os
import signal
import sys
from dataclasses import replace
from functools import cache
from itertools import pairwise

import dask
import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import Client, LocalCluster, Security

import micefleet
from micefleet.numerics import blas
from micefleet.pipeline import whole_run
from micefleet.sampler.shard import Shard
from tests import faults, services
from tests.runs import VISITS, assert_same_run, shaped_table, short_stripes, striped_table, visits_table

SMALL = {"m": 2, "sweeps": 2, "seed": 5, "block_rows": 100}


def every_method():
    rng = np.random.default_rng(0)
    rows = 1100
    base = rng.standard_normal(rows)

    def levels(count):
        codes = np.searchsorted(np.linspace(-1, 1, count - 1), base + rng.logistic(size=rows))
        return pd.Categorical.from_codes(codes, list("abcd")[:count], ordered=True)

    table = pd.DataFrame(
        {name: base + rng.standard_normal(rows) for name in ("norm", "pmm", "sample", "forest")}
        | {name: rng.poisson(np.exp(base / 2)).astype(float) for name in ("poisson", "negbin")}
        | {name: levels(4) for name in ("polr", "acat", "cratio", "polyreg", "nearest")}
        | {"logreg": levels(2)}
    )
    kinds = {"poisson": "count", "negbin": "count", "polyreg": "nominal", "nearest": "nominal"}
    columns = {name: {"method": name, "kind": kinds.get(name)} for name in table}
    return table.mask(rng.random(table.shape) < 0.15).assign(base=base), SMALL | {"columns": columns}


def every_rule():
    rng = np.random.default_rng(1)
    rows = 1100
    x, z, noise = rng.standard_normal((3, rows))
    smokes = x + rng.logistic(size=rows) > 0
    table = pd.DataFrame(
        {
            "x": x,
            "z": z,
            "y": x + z + x * z + noise,
            "low": rng.uniform(0, 1, rows),
            "smokes": pd.Categorical(np.where(smokes, "yes", "no")),
            "packs": np.where(smokes, rng.gamma(2, size=rows), np.nan),
        }
    )
    table = table.mask(rng.random(table.shape) < 0.15)
    columns = {
        "low": {"method": "norm", "bounds": [0, 1]},
        "packs": {"only_where": "smokes == 'yes'"},
        "total": {"derive": "low * 2 + z"},
    }
    settings = {"columns": columns, "analysis": {"formula": "y ~ x * z"}}
    return table.assign(total=table.low * 2 + table.z), SMALL | settings


def donor_groups():
    """Seven blocks, with donors from groups of two or three, one of which straddles two workers."""
    return striped_table(140_000), SMALL | {"block_rows": 20_000}


def every_shape():
    return shaped_table(), SMALL | {"block_rows": 1000, "groups": []}


def visits():
    """Groups within groups, and a time."""
    return visits_table(), SMALL | VISITS | {"block_rows": 400}


CASES = pytest.mark.parametrize("case", [every_method, every_rule, donor_groups, every_shape, visits])


@cache
def expected(case):
    table, settings = case()
    return micefleet.impute(table, cluster={"placement": "whole"}, **settings)


def check(case, out, placement, client=None):
    table, settings = case()
    run = micefleet.impute(table, out, client=client, cluster={"placement": placement}, **settings)
    assert run.manifest["placement"] == placement
    assert_same_run(run, expected(case))


def keep_in_memory(monkeypatch, blocks):
    estimate = whole_run.estimate
    monkeypatch.setattr(whole_run, "estimate", lambda *a: replace(estimate(*a), resident_blocks=blocks))


@pytest.fixture(scope="module")
def cluster():
    with services.dask_cluster(1) as cluster, Client(cluster.address, set_as_default=False) as client:
        yield cluster, client


@pytest.fixture
def two_workers(cluster):
    cluster[0].add_workers(2 - len(cluster[0].workers))
    return cluster[1]


@CASES
@pytest.mark.parametrize(("placement", "resident"), [("spread", 99), ("spread", 2), ("whole", 0)])
def test_threads(tmp_path, monkeypatch, case, placement, resident):
    keep_in_memory(monkeypatch, resident)
    check(case, tmp_path, placement)


@pytest.mark.parametrize("placement", ["whole", "spread"])
def test_one_worker(tmp_path, cluster, placement):
    check(every_rule, tmp_path, placement, cluster[1])


@CASES
@pytest.mark.parametrize(("placement", "resident"), [("whole", 99), ("spread", 99), ("spread", 1)])
def test_two_workers(tmp_path, monkeypatch, two_workers, case, placement, resident):
    keep_in_memory(monkeypatch, resident)
    check(case, tmp_path, placement, two_workers)


def test_every_workers_numeric_environment_is_recorded(tmp_path, two_workers):
    table, settings = every_rule()
    real, addresses = blas.numeric_environment()["processor"], list(two_workers.nthreads())

    def claim(name, workers):
        two_workers.run(lambda: blas._environment().update(processor=name), workers=workers)

    try:
        for address in addresses:
            claim(f"at {address}", [address])
        options = settings | {"m": 1, "cluster": {"placement": "spread"}}
        run = micefleet.impute(table, tmp_path, client=two_workers, **options)
    finally:
        claim(real, addresses)
    assert {each["processor"] for each in run.manifest["environments"]} == {f"at {a}" for a in addresses}
    verdict = micefleet.open(tmp_path).verify()
    assert verdict.ok and all(f"processor was at {address} " in verdict.note for address in addresses)


def test_the_donor_groups_do_straddle_workers(monkeypatch):
    groups, pool = set(), Shard.pool
    monkeypatch.setattr(
        Shard, "pool", lambda shard, fill, group: groups.add(group) or pool(shard, fill, group)
    )
    table, settings = donor_groups()
    micefleet.impute(table, **settings)
    assert len({group for group in groups if len(group) > 1}) > 1
    assert any(group.start < 3 < group.stop for group in groups)


@pytest.mark.parametrize(
    ("workers", "threads", "protocol"), [pytest.param(11, 1, "tls", marks=pytest.mark.slow), (2, 3, "tcp")]
)
def test_relays_and_threaded_workers_within_one_process(tmp_path, workers, threads, protocol):
    options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        "security": Security.temporary() if protocol == "tls" else None,
        "silence_logs": logging.ERROR,
        "memory_limit": 0,
    }
    with (
        dask.config.set({"distributed.worker.profile.enabled": False}),
        LocalCluster(None, workers, threads, processes=False, protocol=protocol, **options) as local,
        Client(local, set_as_default=False) as client,
    ):
        assert all(address.startswith(f"{protocol}://127.0.0.1") for address in client.nthreads())
        check(every_rule, tmp_path, "spread", client)


def test_uneven_files_give_the_tables_of_one_file(tmp_path, two_workers):
    table, settings = striped_table(), {"m": 1, "sweeps": 1}
    table.to_parquet(tmp_path / "one.parquet", index=False)
    (tmp_path / "many").mkdir()
    ends = sorted([0, 1, 1, 3, *np.random.default_rng(0).integers(4, len(table), 33), len(table)])
    for number, (start, stop) in enumerate(pairwise(ends)):
        table[start:stop].to_parquet(tmp_path / "many" / f"{number:02}.parquet", index=False)
    assert number + 1 == 37
    one = micefleet.impute(tmp_path / "one.parquet", **settings)
    many = micefleet.impute(tmp_path / "many", tmp_path / "out", client=two_workers, **settings)
    assert_same_run(many, one)
    assert many.manifest["input"]["fingerprint"] == one.manifest["input"]["fingerprint"]


def test_grouped_stripes_give_one_result_whatever_the_files_workers_and_m(tmp_path, monkeypatch, two_workers):
    short_stripes(monkeypatch)
    table, settings = visits()
    table.to_parquet(tmp_path / "one.parquet", index=False)
    (tmp_path / "many").mkdir()
    for number, (start, stop) in enumerate(pairwise([0, 1, 700, 1900, len(table)])):
        table[start:stop].to_parquet(tmp_path / "many" / f"{number}.parquet", index=False)
    one = micefleet.impute(tmp_path / "one.parquet", **settings)
    assert min(one._stored.spec.geometry.stripes, one._stored.plan.blocks) > 3
    keep_in_memory(monkeypatch, 1)
    for m in (1, 2):
        options = settings | {"m": m, "cluster": {"placement": "spread"}}
        many = micefleet.impute(tmp_path / "many", tmp_path / "out", client=two_workers, **options)
    assert_same_run(many, one)
    assert many.verify().ok


def test_a_bad_value_found_by_a_worker_leaves_no_store(tmp_path, two_workers):
    table = striped_table()
    table.loc[300_000, "y"] = np.inf
    with pytest.raises(micefleet.InputError, match="'y'"):
        micefleet.impute(table, tmp_path / "out", client=two_workers)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("unseen", ["input", "output"])
def test_a_path_that_only_the_client_sees_is_refused_by_name(tmp_path, monkeypatch, two_workers, unseen):
    """To each process, this path leads to its own working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pathlib.Path.resolve", lambda path, strict=False: path.absolute())
    striped_table(100).to_parquet("table.parquet")
    folders = dict.fromkeys(["input", "output"], tmp_path) | {unseen: "/proc/self/cwd"}
    paths = {"input": f"{folders['input']}/table.parquet", "output": f"{folders['output']}/out"}
    with pytest.raises(micefleet.InputError, match=f"cannot see the local path {paths[unseen]}"):
        micefleet.impute(paths["input"], paths["output"], client=two_workers)
    assert not (tmp_path / "out").exists()


UNGUARDED_SCRIPT = """
import os, pathlib, sys, time
import numpy as np, pandas as pd
from micefleet import impute

print("began", flush=True)
table = pd.DataFrame(np.random.default_rng(0).standard_normal((500_000, 6))).add_prefix("x")
table.loc[::5, "x0"] = np.nan

def wait_once(stage, done, total):
    if stage == "Writing" and not done:
        pathlib.Path("waiting").touch()
        while not pathlib.Path("go").exists():
            time.sleep(0.02)

try:
    run = impute(table, "out", m=1, sweeps=1, cluster={"workers": 2}, progress=wait_once)
    print("gaps", run.complete(0).isna().sum().sum(), "MALLOC_MMAP_THRESHOLD_" in os.environ)
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.fixture
def script(tmp_path):
    """A script with no main guard, which waits with its own cluster up until told to go on."""
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    with faults.ctrl_c_heard(), services.Process([sys.executable, tmp_path / "script.py"]) as process:
        process.wait_until((process.folder / "waiting").exists, "the write stage")
        yield process


def workers_of(script):
    return [child for child in psutil.Process(script.pid).children() if "spawn_main" in str(child.cmdline())]


def test_a_local_cluster_is_silent_stays_on_loopback_and_replaces_a_killed_worker(script):
    workers = workers_of(script)
    sockets = [
        each for process in [psutil.Process(script.pid), *workers] for each in process.net_connections()
    ]
    assert len(workers) == 2
    assert sum(each.status == "LISTEN" for each in sockets) >= 3
    assert all(ipaddress.ip_address(each.laddr.ip).is_loopback for each in sockets)
    for worker in workers:
        worker.kill()
    (script.folder / "go").touch()
    assert script.popen.wait() == 0, script.log
    waiting = "Waiting for a Dask worker: the cluster has had none for 0 s.\n"
    assert script.log.replace(waiting, "") == "began\ngaps 0 False\n"


def test_ctrl_c_at_a_terminal_ends_a_local_cluster_silently(script):
    workers = workers_of(script)
    os.killpg(script.pid, signal.SIGINT)
    assert (script.popen.wait(), script.log) == (0, "began\ninterrupted\n"), script.log
    assert not any(worker.is_running() for worker in workers)
