"""Which rules are found, and which are not."""

import numpy as np
import pytest

from micefleet import InputError
from micefleet.schema import Column, Schema
from tests.unit.planning.planned import plan_of


def found(values, rng=None, gaps=0.0, **settings):
    columns, working = [], {}
    for name, cells in values.items():
        levels = (
            (0, 1) if cells.dtype == bool else tuple(np.unique(cells).tolist()) * (cells.dtype.kind == "U")
        )
        codes = np.searchsorted(levels, cells) if levels else cells
        working[name] = (
            np.where(rng.random(len(cells)) < gaps, np.nan, codes) if gaps else codes.astype(float)
        )
        kind = "continuous" if not levels else "binary" if len(levels) == 2 else "nominal"
        missing = int(np.isnan(working[name]).sum())
        columns.append(Column(name, kind, "int16" if levels else "float64", missing, levels))
    schema = Schema(tuple(columns), len(cells))
    return list(plan_of(schema, working, **{"discover": ["rules"], **settings}).found)


@pytest.mark.parametrize("correlation", [0.5, 0.99, 0.999])
@pytest.mark.parametrize("rows", [300, 3000, 100_000])
def test_straight_lines_have_no_rule(rows, correlation):
    rng = np.random.default_rng(rows)
    forms = [
        lambda x: x + 3,
        lambda x: x.round(),
        lambda x: x.round(1),
        lambda x: (50 + 15 * x).round(),
        lambda x: x > 0,
        lambda x: x > 2.3,
        lambda x: np.searchsorted([-1, 0, 1, 2.5], x).astype(str),
    ]
    for _ in range(max(6000 // rows, 1)):
        x = correlation**0.5 * rng.normal(size=rows) + (1 - correlation) ** 0.5 * rng.normal(size=(8, rows))
        values = {f"x{place}": forms[rng.integers(len(forms))](each) for place, each in enumerate(x)}
        assert found(values, rng, rng.choice([0, 0.2])) == []


def test_a_skewed_difference_that_thins_out_before_zero_is_no_order():
    z, noise = np.random.default_rng(0).normal(size=(2, 20_000))
    price = np.exp(2 + 0.3 * z + 0.6 * noise)
    assert found({"z": z[z < price], "price": price[z < price]}) == []


def test_a_rare_levels_indicator_follows_its_category_like_the_others():
    kind = np.random.default_rng(0).choice(list("abcd"), 3000, p=[0.6, 0.3, 0.08, 0.02])
    labels = found({"kind": kind, **{level: kind == level for level in "abcd"}})
    assert labels == [f"{level} == lookup(kind)" for level in "abcd"]


def test_rules_are_found_among_many_columns_with_no_complete_row():
    rng = np.random.default_rng(0)
    values = {f"x{place}": each.round(2) for place, each in enumerate(rng.gamma(5, 10, (150, 4000)))}
    values["x9"] = (values["x9"] / 40).round(2)
    values["sum"] = (values["x3"] + values["x9"] + values["x70"] - values["x140"]).round(2)
    values["area"] = (values["x20"] * values["x21"]).round(2)
    labels = found(values, rng, 0.15)
    assert labels[0] == "area == x20 * x21" and len(labels) == 2
    assert set(labels[1].split()) >= {"sum", "x3", "x9", "x70", "x140"}


def test_a_sum_of_as_many_parts_as_the_limit():
    rng = np.random.default_rng(0)
    values = {f"m{place}": each.round() for place, each in enumerate(rng.gamma(3, 30, (24, 3000)))}
    assert found({**values, "all": sum(values.values())}, rng, 0.05) == ["all == " + " + ".join(values)]


@pytest.mark.parametrize("setting", ["pin", "ignore"])
@pytest.mark.parametrize(
    ("label", "message"),
    [
        ("total == a + c", "no column 'c'"),
        ("total = a + b", "Cannot read"),
        ("a < total", "spell it as inspect does"),
        ("total == lookup(a)", "spell it as inspect does"),
    ],
)
def test_a_label_that_cannot_be_used_is_refused(setting, label, message):
    a, b = np.random.default_rng(0).random((2, 100))
    with pytest.raises(InputError, match=f"setting {setting}: .*{message}"):
        found({"a": a, "b": b, "total": a + b}, **{setting: [label]})
