import lightgbm
import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import micefleet
from micefleet.methods import forest, method_named
from micefleet.numerics import trees
from micefleet.pipeline import replay

FOREST = {"columns": {"y": {"method": "forest"}}, "m": 2, "sweeps": 1}
KINDS = {
    "continuous": lambda signal: signal,
    "count": lambda signal: np.floor(np.abs(signal) * 3),
    "datetime": lambda signal: pd.Timestamp("2026-01-01") + pd.to_timedelta(np.rint(30 * signal), "D"),
    "binary": lambda signal: pd.cut(signal, [-99, 0, 99], labels=["no", "yes"], ordered=False),
    "ordinal": lambda signal: pd.cut(signal, [-99, -0.5, 0.5, 99], labels=["low", "mid", "high"]),
    "nominal": lambda signal: pd.cut(signal, [-99, -0.5, 0.5, 99], labels=["q", "a", "m"], ordered=False),
}


def crossed(rows, kind="continuous", seed=0):
    """y follows x * z, of which a linear model sees nothing."""
    random = np.random.default_rng(seed)
    x, z, noise = random.standard_normal((3, rows))
    truth = pd.Series(KINDS[kind](x * z + 0.2 * noise))
    return pd.DataFrame({"x": x, "z": z, "y": truth.mask(random.random(rows) < 0.3)}), truth


@pytest.mark.parametrize("kind", KINDS)
def test_trees_find_an_interaction_in_every_kind(kind):
    table, truth = crossed(4_000, kind)
    run, gaps = micefleet.impute(table, **FOREST), table.y.isna()
    assert run.schema["y"].kind == kind
    drawn = run.complete(0).y[gaps]
    assert drawn.isin(table.y.dropna()).all() and not drawn.equals(run.complete(1).y[gaps])
    if isinstance(truth.dtype, pd.CategoricalDtype):
        assert (drawn == truth[gaps]).mean() > 0.68
        assert drawn.value_counts(normalize=True, sort=False).tolist() == pytest.approx(
            truth.value_counts(normalize=True, sort=False).tolist(), abs=0.05
        )
    else:
        assert drawn.rank().corr(truth[gaps].rank()) > 0.65
        assert drawn.std() / truth[gaps].std() == pytest.approx(1, abs=0.15)


def test_draws_are_not_too_sure_of_themselves():
    table, truth = crossed(1_500)
    run, gaps = micefleet.impute(table, **FOREST | {"m": 9}), table.y.isna()
    draws = np.array([run.complete(number).y[gaps] for number in range(9)])
    assert ((draws.min(axis=0) < truth[gaps]) & (truth[gaps] < draws.max(axis=0))).mean() == pytest.approx(
        0.8, abs=0.07
    )


@pytest.mark.parametrize("kind", ["continuous", "nominal"])
def test_trees_replay_in_either_placement_and_fill_new_rows(kind, tmp_path):
    (table, _), (new, truth) = crossed(2_000, kind), crossed(500, kind, seed=1)
    settings = FOREST | {"block_rows": 500}
    run = micefleet.impute(table, tmp_path / "run", cluster={"placement": "spread"}, **settings)
    assert_frame_equal(
        run.complete(1), micefleet.impute(table, cluster={"placement": "whole"}, **settings).complete(1)
    )
    assert run.verify().problems == []
    filled = run.apply(new).complete(0)
    assert_frame_equal(micefleet.open(tmp_path / "run").apply(new).complete(0), filled)
    drawn, truth = filled.y[new.y.isna()], truth[new.y.isna()]
    assert (drawn.corr(truth) if kind == "continuous" else (drawn == truth).mean()) > 0.6


def test_another_lightgbm_is_another_environment(monkeypatch):
    run = micefleet.impute(crossed(100)[0], **FOREST)
    monkeypatch.setattr(replay, "version", lambda name: "99.0")
    assert f"lightgbm was {lightgbm.__version__} and is now 99.0" in run.verify().note


def test_bounds_hold():
    table, _ = crossed(600)
    run = micefleet.impute(table, m=1, sweeps=1, columns={"y": {"method": "forest", "bounds": [-0.5, 1]}})
    assert run.complete(0).y[table.y.isna()].between(-0.5, 1).all()


def test_rare_levels_share_a_class_and_keep_their_share(monkeypatch):
    monkeypatch.setattr(forest, "MOST_CLASSES", 3)
    random = np.random.default_rng(0)
    x = random.standard_normal(3_000)
    y = pd.Series(np.select([x < -0.5, x < 0.8], ["a", "b"], random.choice(list("cdefg"), 3_000)))
    gaps = random.random(3_000) < 0.3
    drawn = micefleet.impute(pd.DataFrame({"x": x, "y": y.mask(gaps)}), **FOREST).complete(0).y[gaps]
    assert set(drawn) == set("abcdefg") and ((drawn > "b") == (y[gaps] > "b")).mean() > 0.95


@pytest.mark.parametrize("rows", [12, 40])
def test_tiny_and_degenerate_tables_are_filled(rows):
    table = crossed(rows, "nominal")[0].assign(
        same=1.5, twin=lambda table: table.x, flat=[2.5, None] * (rows // 2)
    )
    methods = {"continuous": "forest", "nominal": "forest"}
    assert not micefleet.impute(table, m=3, sweeps=2, methods=methods).complete(2).isna().any().any()


def test_without_lightgbm_nothing_is_written(monkeypatch, tmp_path):
    monkeypatch.setattr(forest, "find_spec", lambda name: None)
    method_named.cache_clear()
    with pytest.raises(micefleet.InputError, match=r"install micefleet\[forest\]"):
        micefleet.impute(crossed(100)[0], tmp_path / "run", **FOREST)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "objective",
    [{"objective": "regression"}, {"objective": "multiclass", "num_class": 3}, {"min_data_in_leaf": 900}],
)
def test_trees_as_arrays_score_as_lightgbm_does(objective):
    x = np.random.default_rng(0).standard_normal((1_000, 4)).astype(np.float32)
    y = np.digitize(x[:, 0] * x[:, 1] + x[:, 2], [-0.5, 0.5])
    booster = lightgbm.train({"verbosity": -1, "num_threads": 1, **objective}, lightgbm.Dataset(x, y), 10)
    scores = np.zeros((objective.get("num_class", 1), len(x)))
    trees.add_scores(trees.from_lightgbm(booster.model_to_string()), x, scores)
    assert scores.T.squeeze() == pytest.approx(booster.predict(x, raw_score=True), abs=1e-12)
