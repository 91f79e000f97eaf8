from collections import Counter
from itertools import count
from types import SimpleNamespace

import pytest

from micefleet.cluster.dispatch import run_chains
from micefleet.cluster.worker_cache import BlocksLost
from micefleet.errors import StoreError

WORKERS = SimpleNamespace(
    client=None, next_of=lambda results: results.get(), is_loss=lambda error: isinstance(error, BlocksLost)
)
FOOTPRINT = SimpleNamespace(small=False, placement="spread", live_chains=2)


def results(failures, error=BlocksLost, **options):
    """Chain 1 fails so many times. Each chain's result is the number of its tries."""
    tries = Counter()

    def work(chain):
        tries[chain] += 1
        if chain == 1 and tries[chain] <= failures:
            raise error
        return tries[chain]

    def submit(chain):
        return SimpleNamespace(result=lambda: work(chain))

    return dict(run_chains(WORKERS, FOOTPRINT, range(3), submit, **options))


def test_only_the_chain_that_lost_a_worker_starts_again():
    assert results(5) == {0: 1, 1: 6, 2: 1}


def test_a_chain_is_given_up_only_if_it_makes_no_progress():
    with pytest.raises(StoreError, match="Chain 1 lost its workers 6 times"):
        results(20)
    sweeps = count()
    assert results(20, saved_sweep=lambda chain: next(sweeps))[1] == 21


def test_any_other_error_ends_the_work():
    with pytest.raises(ZeroDivisionError):
        results(1, ZeroDivisionError)
