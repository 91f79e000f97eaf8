"""Replay and new rows on Dask processes give what one process gives."""

import pickle
from dataclasses import replace

import pytest
import zarr
from distributed import Client
from pandas.testing import assert_frame_equal

import micefleet
from micefleet.cluster import peers, revisit
from micefleet.cluster.local import local_cluster
from micefleet.demo import clinic_table
from micefleet.locations import Location

TABLE, NEW = clinic_table(1_200), clinic_table(300, seed=1)
SETTINGS = {"m": 2, "sweeps": 2, "block_rows": 300}


@pytest.fixture(scope="module")
def client():
    with local_cluster(2, 2_000_000_000) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture(scope="module")
def here():
    return micefleet.impute(TABLE, **SETTINGS)


@pytest.mark.parametrize("placement", ["whole", "spread"])
def test_on_workers_with_blocks_on_disk(client, here, tmp_path, monkeypatch, placement):
    expected = here.reconstruct(1, 2, "pain"), here.apply(NEW).complete(1)
    micefleet.impute(TABLE, tmp_path / "run", **SETTINGS)
    estimate = revisit.estimate
    monkeypatch.setattr(
        revisit,
        "estimate",
        lambda *given: replace(estimate(*given), placement=placement, resident_blocks=1),
    )
    run = micefleet.open(tmp_path / "run", client)
    assert run.verify().problems == []
    assert_frame_equal(run.reconstruct(1, 2, "pain"), expected[0])
    assert_frame_equal(run.apply(NEW, tmp_path / "new").complete(1), expected[1])
    zarr.open_array(tmp_path / "run/completed/sbp", mode="r+")[1, 17] = 0
    assert run.verify().problems == ["Chain 1, column 'sbp', row 17: completed/sbp/c.1.0 was altered."]


def test_a_plan_travels_to_open_shards_and_not_with_each_step(client, tmp_path, monkeypatch):
    def note_messages(dask_worker):
        serve, dask_worker.messages = peers._serve, []

        def noted(worker, ranges, pickled):
            message = pickle.loads(pickled)
            dask_worker.messages.append(
                (type(message.request).__name__, b"micefleet.sampler.plan" in pickled)
            )
            return serve(worker, ranges, pickled)

        peers._serve = noted

    micefleet.impute(TABLE, tmp_path / "run", **SETTINGS)
    estimate = revisit.estimate
    monkeypatch.setattr(revisit, "estimate", lambda *given: replace(estimate(*given), placement="spread"))
    client.run(note_messages)
    micefleet.open(tmp_path / "run", client).apply(NEW)
    for messages in client.run(lambda dask_worker: set(dask_worker.messages)).values():
        assert ("StepShard", False) in messages
        assert {request for request, has_plan in messages if has_plan} == {"OpenShard"}


def test_a_worker_cannot_write_to_a_store_in_the_clients_memory(client):
    with pytest.raises(micefleet.StoreError, match="copy of a store in memory"):
        client.submit(Location.in_memory().put, "key", b"content").result()


def test_models_in_memory_travel_to_the_workers(client, here, tmp_path):
    run = micefleet.Run(here._stored.store, client)
    assert_frame_equal(run.apply(NEW, tmp_path / "new").complete(0), here.apply(NEW).complete(0))
