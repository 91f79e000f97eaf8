"""SIGKILL at exact moments, on a scheduler, workers and an S3 server that share no disk."""

import io
import re
import signal
import sys
import threading
from collections import defaultdict
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from uuid import uuid4

import psutil
import pytest
from distributed import Client

import micefleet
from micefleet.cluster import worker_cache
from micefleet.locations import Location
from micefleet.pipeline import whole_run
from tests import faults, services
from tests.runs import VISITS, assert_same_run, short_stripes, striped_table, visits_table

pytestmark = faults.S3_MARKS
INPUT = "s3://lake/input/table.parquet"
SETTINGS = {"m": 2, "sweeps": 3}
MOMENTS = {
    "ingest": r"put state/observed/00002\.summary",
    "sweep": "update chain 1 sweep 2 flag",
    "checkpoint": "put state/chains/1/00002/chain",
    "write": r"put completed/y/(c\.)?1\.2",
}
_STRIPE = re.compile(r"put (state/observed/0*(?P<ingest>\d+)\.rows|completed/y/(c\.)?0\.(?P<write>\d+))")


@pytest.fixture(scope="module")
def s3():
    with faults.interruptible_s3() as server:
        content = io.BytesIO()
        striped_table().to_parquet(content, row_group_size=100_000)
        Location.parse("s3://lake/input").put("table.parquet", content.getvalue())
        yield server


@pytest.fixture(scope="module")
def undisturbed(s3):
    return micefleet.impute(INPUT, **SETTINGS)


@pytest.fixture(scope="module")
def shared(s3, tmp_path_factory):
    tripwire = faults.Tripwire(tmp_path_factory.mktemp("tripwire"))
    with services.dask_cluster(0, s3.environment | tripwire.environment) as cluster:
        yield cluster, tripwire


@dataclass
class Scene:
    cluster: services.DaskCluster
    tripwire: faults.Tripwire
    out: str
    table: str = INPUT
    settings: dict = field(default_factory=SETTINGS.copy)

    def living(self):
        return [worker for worker in self.cluster.workers if worker.popen.poll() is None]

    def have_workers(self, count):
        for worker in self.living()[count:]:
            worker.kill()
        self.cluster.add_workers(count - len(self.living()))

    def impute(self, placement="auto"):
        cluster = {"scheduler": self.cluster.address, "placement": placement}
        return micefleet.impute(self.table, self.out, cluster=cluster, **self.settings)

    def impute_until(self, moment, placement="auto"):
        """The run, under way in a thread, and the worker that has stopped at the moment."""
        self.tripwire.arm(MOMENTS[moment])
        run = Future()

        def work():
            try:
                run.set_result(self.impute(placement))
            except BaseException as error:
                run.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        services.wait_until(lambda: self.tripwire.held() or (run.done() and run.result()), f"the {moment}")
        return run, next(worker for worker in self.living() if worker.pid == self.tripwire.held())

    def command(self):
        flags = ["-m", SETTINGS["m"], "--sweeps", SETTINGS["sweeps"], "--scheduler", self.cluster.address]
        command = [sys.executable, "-m", "micefleet", "impute", INPUT, self.out, *flags]
        return services.Process(command, self.cluster.worker_environment)

    def stored(self):
        return {entry.key for entry in Location.parse(self.out).entries()}

    def committed(self, stage):
        """The stripes that a stage has finished."""
        pattern = {"ingest": r"state/observed/(\d+)\.summary", "write": r"state/written/(\d+)"}[stage]
        return {int(match[1]) for key in self.stored() if (match := re.fullmatch(pattern, key))}

    def stripes(self, stage, pid=None, times=1):
        events = self.tripwire.events(pid=pid).items()
        matches = (_STRIPE.fullmatch(event) for event, count in events if count >= times)
        return {int(match[stage]) for match in matches if match and match[stage]}

    def sweeps_redone(self):
        redone = defaultdict(set)
        for event, count in self.tripwire.events("^update").items():
            if count > 1:
                redone[int(event.split()[2])].add(int(event.split()[4]))
        return redone

    def scratch_files(self):
        """Those that workers have mapped. They have no name, so only the processes know of them."""
        maps = [each for worker in self.living() for each in psutil.Process(worker.pid).memory_maps(False)]
        return [each.path for each in maps if "/scratch/dask-" in each.path]

    def runs_held(self):
        with Client(self.cluster.address, set_as_default=False) as client:
            return sum(client.run(lambda: len(worker_cache._caches)).values())


@pytest.fixture
def scene(shared):
    scene = Scene(*shared, f"s3://lake/{uuid4().hex}")
    scene.tripwire.reset()
    scene.have_workers(2)
    with faults.ctrl_c_heard():
        yield scene
    scene.tripwire.reset()


@pytest.fixture
def spilling(monkeypatch):
    estimate = whole_run.estimate
    monkeypatch.setattr(whole_run, "estimate", lambda *given: replace(estimate(*given), resident_blocks=1))


@pytest.mark.parametrize("stage", ["ingest", "write"])
@pytest.mark.slow
def test_a_worker_killed_in_a_stripe_costs_only_its_own_stripes(scene, undisturbed, stage):
    run, victim = scene.impute_until(stage)
    victim.kill()
    assert_same_run(run.result(), undisturbed)
    assert 2 in scene.stripes(stage, times=2)
    assert scene.stripes(stage, times=2) <= scene.stripes(stage, victim.pid)
    assert not scene.sweeps_redone()


@pytest.mark.parametrize(
    ("moment", "placement", "whose"),
    [("sweep", "whole", "chain's"), ("checkpoint", "spread", "chain's"), ("sweep", "spread", "other")],
)
def test_a_worker_killed_in_a_sweep_costs_only_that_sweep(scene, undisturbed, moment, placement, whose):
    run, held = scene.impute_until(moment, placement)
    next(worker for worker in scene.living() if (worker is held) == (whose == "chain's")).kill()
    scene.tripwire.release()
    assert_same_run(run.result(), undisturbed)
    redone = scene.sweeps_redone()
    assert redone[1] == {2}
    assert len(redone[0]) <= 1
    assert not scene.stripes("ingest", times=2)
    assert scene.runs_held() == 0


@pytest.mark.parametrize(("moment", "placement"), [("sweep", "spread"), ("write", "whole")])
@pytest.mark.slow
def test_a_grouped_run_that_loses_a_worker_gives_the_same_tables(
    scene, monkeypatch, spilling, moment, placement
):
    short_stripes(monkeypatch)
    content = io.BytesIO()
    visits_table().to_parquet(content)
    Location.parse("s3://lake/input").put("visits.parquet", content.getvalue())
    scene.table, scene.settings = "s3://lake/input/visits.parquet", SETTINGS | VISITS | {"block_rows": 400}
    run, victim = scene.impute_until(moment, placement)
    victim.kill()
    scene.tripwire.release()
    finished = run.result()
    assert scene.sweeps_redone()[1] == {2} if moment == "sweep" else 2 in scene.stripes(moment, times=2)
    assert finished._stored.plan.blocks == 6
    assert_same_run(finished, micefleet.impute(scene.table, **scene.settings))


@pytest.mark.slow
def test_a_run_outlives_all_its_workers_and_takes_in_those_that_join(scene, undisturbed, spilling):
    run, _ = scene.impute_until("sweep", "spread")
    scene.have_workers(0)
    scene.tripwire.release()
    scene.tripwire.arm(MOMENTS["checkpoint"])
    (first,) = scene.cluster.add_workers(1)
    first.wait_until(scene.tripwire.held, "the chain went on")
    (second,) = scene.cluster.add_workers(1)
    scene.tripwire.release()
    assert_same_run(run.result(), undisturbed)
    assert scene.tripwire.events("put state/chains/1/00003/cells", second.pid)
    services.wait_until(lambda: not scene.scratch_files(), "scratch files to be freed", 30)


@pytest.mark.slow
def test_a_client_killed_in_every_stage_resumes_each_time(scene, undisturbed):
    committed = {}
    for stage in ("ingest", "sweep", "write"):
        scene.tripwire.arm(MOMENTS[stage])
        with scene.command() as client:
            client.wait_until(scene.tripwire.held, f"the {stage}")
            if stage != "sweep":
                committed[stage] = client.wait_until(lambda s=stage: scene.committed(s), "a stripe was done")
        scene.tripwire.release()
        with pytest.raises(micefleet.InputError, match="unfinished"):
            micefleet.open(scene.out)
    assert_same_run(scene.impute(), undisturbed)
    for stage, stripes in committed.items():
        assert not stripes & scene.stripes(stage, times=2)
    assert all(len(sweeps) <= 1 for sweeps in scene.sweeps_redone().values())
    assert not any(key.startswith(("state/lease", "state/written")) for key in scene.stored())


def test_ctrl_c_stops_the_cluster_and_frees_the_store_at_once(scene, undisturbed):
    scene.tripwire.arm(MOMENTS["sweep"])
    with scene.command() as client, Client(scene.cluster.address, set_as_default=False) as observer:
        client.wait_until(scene.tripwire.held, "the sweep")
        client.popen.send_signal(signal.SIGINT)
        client.wait_until(
            lambda: not any(observer.run(lambda: len(worker_cache._caches)).values()), "workers let go"
        )
        scene.tripwire.release()
        assert client.popen.wait() == 1
        assert "run the same command again" in client.log
        assert "Traceback" not in client.log
    assert not scene.tripwire.events("chain 1 sweep 3")
    assert not any(key.startswith("state/lease") for key in scene.stored())
    assert_same_run(scene.impute(), undisturbed)
    assert scene.sweeps_redone()[1] == {2}


def test_a_cancelled_run_gives_back_memory_and_disk(scene, spilling):
    scene.tripwire.arm(MOMENTS["sweep"])
    seen = []

    def cancel_when_held():
        services.wait_until(scene.tripwire.held, "the sweep")
        seen.extend(scene.scratch_files())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        services.wait_until(lambda: not scene.runs_held(), "workers to let go")
        scene.tripwire.release()

    canceller = threading.Thread(target=cancel_when_held, daemon=True)
    canceller.start()
    with pytest.raises(KeyboardInterrupt):
        scene.impute("spread")
    canceller.join()
    assert seen
    services.wait_until(lambda: not scene.scratch_files(), "scratch files to be freed", 30)


@pytest.mark.parametrize("stage", ["checkpoint", "write"])
def test_an_interrupted_s3_server_loses_nothing(s3, scene, undisturbed, stage):
    run, held = scene.impute_until(stage)
    s3.process.kill()
    scene.tripwire.release()
    # Time for requests to fail. However long it really lasts, the run ends the same.
    with suppress(TimeoutError):
        run.exception(1.5)
    assert not scene.tripwire.events(MOMENTS[stage], held.pid)
    s3.process.start()
    s3.process.wait_until(lambda: services.answers(s3.url + "/minio/health/cluster" * faults.MINIO), "S3")
    finished = scene.impute() if isinstance(run.exception(), micefleet.StoreError) else run.result()
    assert_same_run(finished, undisturbed)
    assert all(len(sweeps) <= 1 for sweeps in scene.sweeps_redone().values())


@pytest.mark.slow
def test_a_killed_scheduler_ends_the_run_with_a_remedy_that_works(scene, undisturbed):
    scene.tripwire.arm(MOMENTS["sweep"])
    with scene.command() as client:
        client.wait_until(scene.tripwire.held, "the sweep")
        scene.cluster.scheduler.kill()
        try:
            assert client.popen.wait(120) == 1
        finally:
            scene.have_workers(0)
            scene.cluster.scheduler.start()
        assert "scheduler was lost; run again" in client.log
        assert "Traceback" not in client.log
    scene.have_workers(1)
    assert_same_run(scene.impute(), undisturbed)
    redone = scene.sweeps_redone()
    assert redone[1] == {2}
    assert len(redone[0]) <= 1
