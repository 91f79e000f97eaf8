import pytest

from micefleet.errors import InputError
from micefleet.planning.footprint import Capacity, cut, estimate
from micefleet.schema import Column, Schema
from micefleet.settings import Settings

GB = 10**9


def footprint(rows, capacity, m=4):
    columns = tuple(Column(f"x{number}", "continuous", "float64", rows // 5) for number in range(20))
    schema, settings = Schema(rows=rows, columns=columns, original={}), Settings(m=m)
    return estimate(schema, cut(schema, settings), settings, capacity)


@pytest.mark.parametrize(
    ("rows", "m", "placement", "spills"),
    [
        (10**6, 4, "whole", False),
        (10**6, 1, "spread", False),
        (10**7, 4, "spread", False),
        (10**8, 4, "spread", True),
    ],
)
def test_placement_follows_memory_and_the_number_of_chains(rows, m, placement, spills):
    found = footprint(rows, Capacity(2, 1, 4 * GB, 100 * GB), m)
    assert (found.placement, found.scratch_bytes > 0) == (placement, spills)
    assert found.memory_bytes < 0.8 * 4 * GB


@pytest.mark.parametrize(
    ("rows", "workers", "placement"),
    [(200_000, 100, "whole"), (4 * 10**6, 2, "whole"), (4 * 10**6, 4, "spread")],
)
def test_the_placement_that_leaves_fewer_workers_idle_is_chosen(rows, workers, placement):
    assert footprint(rows, Capacity(workers, 1, 8 * GB, 100 * GB), m=5).placement == placement


@pytest.mark.parametrize(
    ("capacity", "remedy"),
    [(Capacity(2, 1, GB // 4, 100 * GB), "raise the memory limit"), (Capacity(2, 1, GB, GB), "add workers")],
)
def test_a_plan_that_cannot_fit_is_refused_with_the_remedy(capacity, remedy):
    with pytest.raises(InputError, match=remedy):
        footprint(20 * 10**6, capacity)
