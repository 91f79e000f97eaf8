import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import micefleet
from micefleet.planning.footprint import Capacity, estimate
from micefleet.sampler import shard
from micefleet.sampler.block import Memory
from micefleet.sampler.groups import Grouping, Groups, key_of
from micefleet.sampler.identities import group_keys
from micefleet.schema import Column
from micefleet.store.observed import ObservedCells
from tests.runs import VISITS, short_stripes, visits_table

QUICK = {"m": 2, "sweeps": 1, "block_rows": 400}


def blocks_of(run, numbers=None):
    stored = run._stored
    cells = ObservedCells(stored.store, stored.plan.table, stored.spec.geometry)
    numbers = numbers or range(stored.plan.blocks)
    return cells.load(stored.plan, numbers, [Memory()] * len(numbers), lambda: None)


def sized(sizes):
    """`y` is so close to `x` that a value written to the wrong row shows."""
    rng = np.random.default_rng(0)
    site = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    x = rng.standard_normal(len(site))
    y = np.where(rng.random(len(x)) < 0.3, np.nan, x + 0.01 * rng.standard_normal(len(x)))
    return pd.DataFrame({"site": site, "x": x, "y": y})


def test_no_group_is_split_and_every_row_is_held_once(monkeypatch):
    short_stripes(monkeypatch)
    table = visits_table()
    run = micefleet.impute(table, **QUICK, **VISITS)
    blocks, home = blocks_of(run), np.full(len(table), -1)
    assert len(blocks) == 6 and run._stored.spec.geometry.stripes > 3
    assert sorted(np.concatenate([block.identities for block in blocks])) == list(range(len(table)))
    for block in blocks:
        home[block.identities], own = block.number, table.iloc[block.identities]
        np.testing.assert_array_equal(block.values["y"], own.y)
        for name in VISITS["groups"]:
            keys = pd.factorize(block.values[key_of(name)])[0]
            np.testing.assert_array_equal(keys, pd.factorize(own[name])[0])
    table["home"], strays = home, table.clinic.isna()
    assert table.groupby("clinic").home.nunique().max() == 1
    assert table[strays].groupby("patient").home.nunique().max() == 1
    for part, whole in zip(blocks_of(run, range(2, 4)), blocks[2:4], strict=True):
        np.testing.assert_array_equal(part.identities, whole.identities)


@pytest.mark.parametrize("kind", ["id", "nominal", "count"])
@pytest.mark.parametrize(
    ("sizes", "blocks"), [([8] * 300, 6), ([40] * 62, 3), ([400] * 6, 1), ([2000] + [4] * 101, 5)]
)
def test_each_draw_reaches_its_own_row_however_uneven_the_groups(monkeypatch, kind, sizes, blocks):
    short_stripes(monkeypatch, 12_000)
    table = sized(sizes)
    columns = {"site": {"kind": kind}, "y": {"method": "norm"}}
    run = micefleet.impute(table, groups="site", columns=columns, **QUICK)
    held = [table.site[block.identities].nunique() for block in blocks_of(run)]
    assert (len(held), sum(held)) == (blocks, len(sizes))
    assert min(held) >= min(20, len(sizes))
    completed = run.complete(1)
    pd.testing.assert_frame_equal(completed.mask(table.isna()), table)
    assert (completed.y - table.x).abs().max() < 0.1
    assert run.verify().ok


@pytest.mark.parametrize(("sites", "pools"), [(3, 1), (300, 6)])
def test_a_block_whose_groups_have_nothing_observed_shares_the_donors_of_others(monkeypatch, sites, pools):
    monkeypatch.setattr(shard, "POOL_ROWS", 15)
    runs, pool = set(), shard.Shard.pool
    monkeypatch.setattr(shard.Shard, "pool", lambda own, fill, run: runs.add(run) or pool(own, fill, run))
    table = sized([60] * 3 + [7] * 297)
    table["y"] = table.y.where(table.site < sites)
    columns = {"site": {"kind": "id"}, "y": {"method": "pmm"}}
    run = micefleet.impute(table, groups="site", columns=columns, **QUICK)
    assert run.complete(0).y.corr(table.x) > 0.95
    assert len(runs) == pools


def test_rows_with_no_id_are_spread_over_the_blocks():
    table = sized([2400]).assign(site=lambda own: own.site.where(own.index < 10))
    run = micefleet.impute(table, groups="site", columns={"site": {"kind": "id"}}, **QUICK)
    assert [len(block.identities) for block in blocks_of(run)] == pytest.approx([400] * 6, abs=40)


def test_a_single_series_is_one_block(monkeypatch):
    short_stripes(monkeypatch, 12_000)
    table = sized([2400]).assign(site=np.arange(2400)[::-1])
    columns = {"site": {"kind": "continuous"}, "y": {"method": "norm"}}
    run = micefleet.impute(table, groups=[], time="site", columns=columns, **QUICK)
    (block,) = blocks_of(run)
    np.testing.assert_array_equal(block.groups.order, table.site)
    assert (run.complete(0).y - table.x).abs().max() < 0.1


def test_the_footprint_follows_the_largest_block():
    stored = micefleet.impute(sized([8] * 300), groups="site", **QUICK)._stored
    spec, rows = stored.spec, 60_000_000
    schema, geometry = replace(spec.schema, rows=rows), replace(spec.geometry, rows=rows, blocks=400)

    def footprint(sizes):
        dealing = replace(stored.plan.dealing, sizes=np.array(sizes))
        plan = replace(stored.plan, blocks=len(sizes), dealing=dealing)
        return estimate(schema, geometry, spec.settings, Capacity(2, 1, 15 * 10**8, 10**12), plan)

    even, uneven = footprint([rows // 100] * 100), footprint([rows // 200] * 50 + [3 * rows // 200] * 50)
    assert even.blocks == 100
    assert 0 < uneven.resident_blocks < even.resident_blocks
    with pytest.raises(micefleet.InputError, match="whole groups, here up to 30,000,000 rows"):
        footprint([rows // 2] * 2)


def carried_keys(ids):
    return group_keys(Column("id", "id", ""), {}, pa.table({"id": ids}))


def test_an_id_has_one_key_however_it_is_held():
    ids = [0, 7, -7, 123_456_789_012_345, None]
    expected, texts = carried_keys(ids), [each if each is None else str(each) for each in ids]
    assert len(set(expected[:4])) == 4 and np.isnan(expected[4])
    floats = np.array(ids, float)
    for held in (floats, texts, pa.array(texts).dictionary_encode(), pa.array([1, *ids]).slice(1)):
        np.testing.assert_array_equal(carried_keys(held), expected)
    np.testing.assert_array_equal(
        group_keys(Column("id", "count", "float64"), {"id": floats}, None), expected
    )
    for levels in (ids[:4], texts[:4], floats[:4].tolist()):
        column, codes = Column("id", "nominal", "int8", levels=tuple(levels)), np.array([0, 1, 2, 3, np.nan])
        np.testing.assert_array_equal(group_keys(column, {"id": codes}, None), expected)


def test_unlike_texts_have_unlike_keys():
    texts = ["", "-", "0", "-0", "00", "7", "07", "7 ", "a", "\0a", "1" * 70, "2" + "1" * 69]
    texts += [f"patient-{number:012}" for number in range(20_000)]
    assert len(np.unique(carried_keys(texts))) == len(texts)


def test_rows_are_ordered_by_group_then_time_then_identity():
    rng = np.random.default_rng(0)
    outer, inner, times = rng.integers(0, 6, (3, 500)).astype(float)
    inner[inner == 0], times[times == 0], identities = np.nan, np.nan, rng.permutation(500)
    values = {key_of("a"): outer, key_of("b"): inner, "t": times}
    groups = Groups.of(Grouping(("a", "b"), (6, 30), "t"), identities, values, np.copy)
    np.testing.assert_array_equal(groups.order, np.lexsort((identities, times, inner, outer)))


def test_a_grouped_command_does_not_import_pandas(tmp_path):
    table = visits_table().assign(ward=lambda own: own.clinic.str[:2].fillna("c"))
    table.to_parquet(tmp_path / "visits.parquet")
    script = f"""
import sys, micefleet
micefleet.impute("visits.parquet", "a", **{QUICK | VISITS})
micefleet.impute("visits.parquet", "b", **{QUICK | VISITS | {"groups": "ward"}})
assert "pandas" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
