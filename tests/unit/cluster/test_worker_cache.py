import weakref

import pytest

import micefleet
from micefleet.cluster import worker_cache
from micefleet.cluster.placement import PlacedBlocks
from micefleet.cluster.thread_workers import ThreadHosts
from micefleet.cluster.worker_cache import BlocksLost, Redealt, RunHandle, Stopped, open_cache, release
from micefleet.locations import Location
from micefleet.planning.footprint import Capacity, estimate
from micefleet.store.layout import RunSpec
from micefleet.store.lease import FOLDER, Lease
from tests.runs import striped_table


@pytest.fixture
def handle(tmp_path):
    micefleet.impute(striped_table(400), tmp_path, m=1, sweeps=1, block_rows=100)
    store = Location.parse(tmp_path)
    spec, lease = RunSpec.load(store), Lease(store, f"{FOLDER}/000001", "token")
    store.put(lease.key, lease.content(0))
    footprint = estimate(spec.schema, spec.geometry, spec.settings, Capacity(1, 1, 10**10, 10**10))
    yield RunHandle(store, lease.token, footprint, lease)
    release(lease.token)


def opened(cache, chain):
    """A chain's blocks, and a weak reference to what holds their memory."""
    blocks = PlacedBlocks(ThreadHosts(cache, 1), 4, chain)
    blocks.open(None)
    return blocks, blocks.visit(lambda shard: [weakref.ref(shard)])[0]


def test_a_new_attempt_frees_what_a_lost_one_left_and_spares_other_chains(handle, tmp_path):
    cache = open_cache(handle, str(tmp_path))
    (lost, lost_shard), (_, other_shard) = opened(cache, 1), opened(cache, 10)
    opened(cache, 1)
    assert lost_shard() is None
    assert other_shard() is not None
    with pytest.raises(BlocksLost):
        lost.step(None, None)


def test_a_new_share_of_blocks_frees_the_old(handle, tmp_path):
    cache = open_cache(handle, str(tmp_path))
    blocks, shard = opened(cache, 0)
    observed = weakref.ref(shard().blocks[0].observed)
    cache.keep_only([range(2, 4)])
    assert shard() is observed() is None
    with pytest.raises(Redealt):
        blocks.step(None, None)


def test_a_worker_frees_a_run_whose_client_is_gone(handle, tmp_path, monkeypatch):
    cache = open_cache(handle, str(tmp_path))
    blocks, _ = opened(cache, 0)
    monkeypatch.setattr(worker_cache, "ABANDONED_SECONDS", 0)
    assert cache.stopped.wait(120)
    with pytest.raises(Stopped):
        blocks.step(None, None)
