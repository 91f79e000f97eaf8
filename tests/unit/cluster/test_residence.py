import weakref

import pytest

import micefleet
from micefleet.cluster import residence as residences
from micefleet.cluster.placement import PlacedBlocks
from micefleet.cluster.residence import BlocksLost, Job, Redealt, Stopped, release, settle_in
from micefleet.cluster.threads import ThreadHosts
from micefleet.locations import Location
from micefleet.planning.footprint import Capacity, estimate
from micefleet.store.layout import Identity
from micefleet.store.lease import FOLDER, Lease
from tests.runs import striped_table


@pytest.fixture
def job(tmp_path):
    micefleet.impute(striped_table(400), tmp_path, m=1, sweeps=1, block_rows=100)
    store = Location.parse(tmp_path)
    identity, lease = Identity.load(store), Lease(store, f"{FOLDER}/000001", "token")
    store.put(lease.key, lease.content(0))
    footprint = estimate(
        identity.schema, identity.geometry, identity.settings, Capacity(1, 1, 10**10, 10**10)
    )
    yield Job(store, lease.token, footprint, lease)
    release(lease.token)


def opened(residence, chain):
    """A chain's blocks, and a weak reference to what holds their memory."""
    blocks = PlacedBlocks(ThreadHosts(residence, 1), 4, chain)
    blocks.open(None)
    return blocks, blocks.visit(lambda shard: [weakref.ref(shard)])[0]


def test_a_new_attempt_frees_what_a_lost_one_left_and_spares_other_chains(job, tmp_path):
    residence = settle_in(job, str(tmp_path))
    (lost, lost_shard), (_, other_shard) = opened(residence, 1), opened(residence, 10)
    opened(residence, 1)
    assert lost_shard() is None
    assert other_shard() is not None
    with pytest.raises(BlocksLost):
        lost.step(None, None)


def test_a_new_share_of_blocks_frees_the_old(job, tmp_path):
    residence = settle_in(job, str(tmp_path))
    blocks, shard = opened(residence, 0)
    observed = weakref.ref(shard().blocks[0].observed)
    residence.keep_only([range(2, 4)])
    assert shard() is observed() is None
    with pytest.raises(Redealt):
        blocks.step(None, None)


def test_a_worker_frees_a_run_whose_client_is_gone(job, tmp_path, monkeypatch):
    residence = settle_in(job, str(tmp_path))
    blocks, _ = opened(residence, 0)
    monkeypatch.setattr(residences, "ABANDONED_SECONDS", 0)
    assert residence.stopped.wait(120)
    with pytest.raises(Stopped):
        blocks.step(None, None)
