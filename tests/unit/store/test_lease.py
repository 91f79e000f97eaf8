import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from micefleet.locations import Location
from micefleet.store import lease
from micefleet.store.lease import Lease, LeaseBusy, LeaseLost, hold


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(lease, "TRUST_SECONDS", 0.05)
    return Location.parse(tmp_path)


def left_by_a_killed_run(store, content=None):
    dead = Lease(store, f"{lease.FOLDER}/000001", "dead")
    store.put(dead.key, dead.content(3) if content is None else content)
    return dead


def test_a_released_lease_leaves_nothing_and_allows_no_more_writes(store, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 60)
    monkeypatch.setattr(lease, "TRUST_SECONDS", 1e-9)
    with hold(store) as held:
        held.check()
    with pytest.raises(LeaseLost):
        held.store.put("late", b"")
    assert not list(tmp_path.iterdir())


def test_a_live_holder_turns_a_rival_away(store, monkeypatch):
    monkeypatch.setattr(lease, "STALE_SECONDS", 120)
    with hold(store) as held:
        with pytest.raises(LeaseBusy), hold(store):
            pass
        held.check()


@pytest.mark.parametrize("content", [None, b""])
def test_a_lease_that_stands_still_is_taken_over(store, monkeypatch, content):
    monkeypatch.setattr(lease, "STALE_SECONDS", 0.1)
    dead = left_by_a_killed_run(store, content)
    with hold(store) as held:
        held.store.put("mine", b"")
        # Even if the old holder wakes in the middle of a beat.
        store.put(dead.key, dead.content(4))
        for change in (lambda: dead.store.put("mine", b"stale"), lambda: (dead.store / "a").delete(["b"])):
            with pytest.raises(LeaseLost):
                change()
    assert store.find("mine") == b""


def test_of_rivals_that_all_found_the_store_free_one_wins(store, monkeypatch):
    together = threading.Barrier(6)

    def found_free(store):
        together.wait()
        return "", None

    def attempt(_):
        try:
            with hold(store):
                together.wait()
                return True
        except LeaseBusy:
            together.wait()
            return False

    monkeypatch.setattr(lease, "_latest", found_free)
    with ThreadPoolExecutor(6) as threads:
        assert sum(threads.map(attempt, range(6))) == 1
