import numpy as np
import pytest

from micefleet.geometry import Geometry
from micefleet.planning.margins import merge_sketches, sketch
from micefleet.schema import Column


def test_a_margin_built_from_sorted_stripes_describes_the_whole_column():
    values = np.sort(np.random.default_rng(0).lognormal(size=1_000_000))
    values[::7] = np.nan
    column = Column("v", "continuous", "float64")
    margin = merge_sketches({"v": sketch(column, part, None, 4096)} for part in np.array_split(values, 25))[
        "v"
    ]
    seen = values[~np.isnan(values)]
    assert (margin.observed, margin.missing) == (len(seen), len(values) - len(seen))
    assert (margin.mean, margin.sd) == pytest.approx((seen.mean(), seen.std(ddof=1)))
    assert margin.quantile([0, 0.1, 0.5, 0.9, 1]) == pytest.approx(
        np.quantile(seen, [0, 0.1, 0.5, 0.9, 1]), rel=0.01
    )
    assert len(margin.support) <= 4096 and np.isin(margin.support, seen).all()
    assert np.isin(seen[-20:], margin.support).all()


@pytest.mark.parametrize(("rows", "block_rows"), [(1, None), (10, 3), (70_001, None), (1_000_003, None)])
def test_dealing_gives_every_row_to_one_block_and_each_block_a_fair_sample(rows, block_rows):
    geometry = Geometry.of(rows, 160, 260, block_rows)
    dealt = geometry.dealt(range(geometry.blocks), range(geometry.rounds * geometry.stripes))
    blocks = [block[block < rows] for block in dealt]
    np.testing.assert_array_equal(np.sort(np.concatenate(blocks)), np.arange(rows))
    assert np.ptp([len(block) for block in blocks]) <= 1
    for block in blocks if rows > 1000 else []:
        assert block.mean() == pytest.approx(rows / 2, rel=0.001)
        assert (block % geometry.blocks == 0).mean() == pytest.approx(1 / geometry.blocks, abs=0.01)
