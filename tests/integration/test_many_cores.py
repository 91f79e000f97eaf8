"""A large machine is stood in for by its count of cores, so the choice and the result can be tested."""

from dataclasses import replace

import pytest

import micefleet
from micefleet.cluster import many_cores, thread_workers
from micefleet.geometry import Geometry
from micefleet.planning.footprint import Capacity
from micefleet.settings import Settings
from tests.runs import assert_same_run, shaped_table


@pytest.fixture(scope="module")
def plain():
    return micefleet.impute(shaped_table(), m=2, sweeps=2, block_rows=1000)


@pytest.mark.parametrize(
    ("rows", "m", "cores", "gigabytes", "expected"),
    [
        (10_000, 5, 64, 256, None),
        (10_000_000, 5, 4, 256, None),
        (10_000_000, 5, 16, 256, (5, "whole", 3)),
        (10_000_000, 40, 64, 512, (40, "whole", 1)),
        (100_000_000, 1, 64, 256, (64, "spread", 1)),
        (100_000_000, 5, 64, 4, None),
    ],
)
def test_processes_are_chosen_where_they_pay_and_fit(plain, rows, m, cores, gigabytes, expected):
    spec, geometry = plain._stored.spec, Geometry.of(rows, 64, 200)
    spec = replace(spec, schema=replace(spec.schema, rows=rows), geometry=geometry)
    plan = replace(
        plain._stored.plan, schema=spec.schema, blocks=geometry.blocks, grouping=None, dealing=None
    )
    chosen = many_cores.in_processes(spec, plan, Settings(m=m), Capacity(1, cores, gigabytes * 10**9, 10**12))
    assert (chosen and (chosen[0], chosen[1].placement, chosen[1].chain_threads)) == expected


def test_they_start_by_themselves_and_give_the_same_run(plain, tmp_path, monkeypatch):
    started, connect = [], many_cores.connect
    monkeypatch.setattr(thread_workers, "machine_cores", lambda: 16)
    monkeypatch.setattr(many_cores, "_START_SECONDS", 0)
    monkeypatch.setattr(many_cores, "connect", lambda cluster: started.append(cluster) or connect(cluster))
    assert_same_run(micefleet.impute(shaped_table(), tmp_path, m=2, sweeps=2, block_rows=1000), plain)
    assert [cluster.workers for cluster in started] == [2]
