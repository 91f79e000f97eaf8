import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from threadpoolctl import ThreadpoolController

import micefleet
from micefleet.cluster.thread_workers import ThreadWorkers
from micefleet.numerics import blas
from tests.runs import assert_same_run


def blas_threads(_=None):
    return {library["num_threads"] for library in blas._controller().info()}


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    # Dask workers of earlier tests may still hold the limit in this process.
    monkeypatch.setattr(blas, "_LIMIT", blas._SharedLimit())
    with ThreadpoolController().limit(limits=2, user_api="blas"):
        yield


def test_a_run_that_outlasts_another_keeps_one_thread_and_equals_a_lone_run():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.standard_normal((600, 150)) + rng.standard_normal((600, 1))).add_prefix("x")
    table.iloc[:, :3] = table.iloc[:, :3].mask(rng.random((600, 3)) < 0.2)
    first_began, second_began, seen = threading.Event(), threading.Event(), set()

    def first_progress(*_):
        first_began.set()
        assert second_began.wait(120)

    def second_progress(*_):
        second_began.set()
        first.result(120)
        seen.update(blas_threads())

    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(micefleet.impute, table, m=1, sweeps=2, progress=first_progress)
        assert first_began.wait(120)
        second = micefleet.impute(table, m=1, sweeps=2, progress=second_progress)
    assert (seen, blas_threads()) == ({1}, {2})
    alone = micefleet.impute(table, m=1, sweeps=2)
    assert_same_run(first.result(), alone)
    assert_same_run(second, alone)


@pytest.mark.parametrize("count", [1, 3])
def test_every_task_has_one_thread(count):
    assert list(ThreadWorkers().map(blas_threads, range(count))) == [{1}] * count
    assert blas_threads() == {2}
