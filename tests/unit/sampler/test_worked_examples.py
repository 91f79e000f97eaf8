"""Textbook calculations of a sweep and of an ordinal draw, done by the production code."""

import numpy as np
import pandas as pd
import pytest

import micefleet
from micefleet.methods.levels import Logistic
from micefleet.numerics.families import ProportionalOdds
from micefleet.numerics.noise import Noise, pick_levels
from micefleet.sampler.block import Block, Memory, Observed
from micefleet.sampler.chain import Chain
from micefleet.sampler.shard import Shard
from micefleet.schema import Column, Schema
from tests.tables import without_prior
from tests.unit.planning.planned import plan_of

THRESHOLDS = np.array([-1.2, 0.3, 1.4])


@pytest.mark.parametrize(
    ("score", "expected"),
    [(0.4, [0.167982, 0.307039, 0.256038, 0.268941]), (-0.2, [0.268941, 0.353518, 0.209559, 0.167982])],
)
def test_ordinal_probabilities_and_the_levels_that_uniforms_pick(score, expected):
    chances = ProportionalOdds(4).probabilities(np.full((1, 4), score), THRESHOLDS)
    np.testing.assert_allclose(chances[:, 0], expected, atol=1e-6)
    assert pick_levels(chances, np.array([0.10, 0.32, 0.62, 0.90])).tolist() == (
        [0, 1, 2, 3] if score > 0 else [0, 1, 1, 3]
    )


class OneShard(Shard):
    def step(self, fill, query):
        return super().step(fill, query)[0][2]


def binary_sweep(monkeypatch, order, uniforms):
    """The eight-row table after one sweep, and the fitted P(target = 1) at each value of the predictor."""
    without_prior(monkeypatch)
    monkeypatch.setattr(Logistic, "deviate", lambda self, draw, factor, rng: np.zeros(factor.size))
    monkeypatch.setattr(Noise, "uniform", lambda self: np.array(uniforms.pop(0)))
    # The level 1 comes first, so that a uniform below its probability picks it.
    codes = {
        "A": 1 - np.array([1, 0, 2, 1, 2, 0, 0, 1], np.int8),
        "B": 1 - np.array([1, 0, 1, 0, 2, 2, 1, 0], np.int8),
    }
    schema = Schema(tuple(Column(name, "binary", "int8", 2, (1, 0)) for name in codes), 8)
    values = {name: schema[name].to_working(each, each < 0) for name, each in codes.items()}
    plan = plan_of(schema, values, visit_order=order, discover=())
    block = Block(plan, Observed.of(plan, 0, np.arange(8), codes, Memory()), Memory())
    block.imputed["A"][:], block.imputed["B"][:] = [1, 1], [1, 0]
    block.encode()
    chain = Chain(plan, 0, OneShard(plan, [block]))
    chain.sweeps = 0
    chain.sweep()
    fitted = {
        name: 1 / (1 + np.exp(draw.fitted[0] + np.array([draw.fitted[1], 0])))
        for name, draw in chain.draws.items()
    }
    return {name: (1 - cells).tolist() for name, cells in block.imputed.items()}, fitted


def test_the_eight_row_sweep(monkeypatch):
    imputed, fitted = binary_sweep(monkeypatch, ("A", "B"), [[0.20, 0.80], [0.20, 0.70]])
    np.testing.assert_allclose(fitted["A"], [2 / 3, 1 / 3], atol=1e-6)
    # Row 3 counts with its new A = 1. Its starting A = 0 would give 2/3 and 1/3.
    np.testing.assert_allclose(fitted["B"], [1 / 2, 1 / 2], atol=1e-6)
    assert imputed == {"A": [1, 0], "B": [1, 0]}


def test_in_the_other_order_b_sees_the_starting_values_of_a(monkeypatch):
    _, fitted = binary_sweep(monkeypatch, ("B", "A"), [[0.20, 0.70], [0.20, 0.80]])
    np.testing.assert_allclose(fitted["B"], [2 / 3, 1 / 3], atol=1e-6)


def test_the_least_squares_line():
    table = pd.DataFrame({"x": [0, 1, 2, 3, 1.5, 2.5], "y": [2, 4, 5, 7, None, None]})
    run = micefleet.impute(table, m=1, sweeps=1, columns={"y": {"kind": "continuous", "method": "norm"}})
    fitted = run.audit().fitted[0]
    assert (fitted["Intercept"], fitted["x"]) == pytest.approx((2.1, 1.6), abs=1e-6)


def test_a_later_column_is_fitted_on_an_earlier_columns_new_values():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], 60), columns=["d", "c"])
    table = table.mask(rng.random(table.shape) < 0.3)
    run = micefleet.impute(table, m=1, sweeps=3, methods={"continuous": "norm"}, visit_order=["c", "d"])
    assert run.audit(sweep=3).column.tolist() == ["c", "d"]
    rows = run.complete(0)[table.d.notna()]
    assert run.audit(sweep=3).fitted[1]["c"] == pytest.approx(np.polyfit(rows.c, rows.d, 1)[0], abs=1e-6)
