import numpy as np
import pandas as pd
import pytest

import micefleet
from micefleet.cluster.thread_workers import ThreadWorkers
from micefleet.pipeline import inspect
from micefleet.settings import Settings
from tests.runs import contents


def towns(rows):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(rows)
    near = {name: np.searchsorted(np.linspace(-1.5, 1.5, 29), x + rng.normal(0, 0.5, rows)) for name in "ab"}
    table = pd.DataFrame({"x": x, **{name: pd.Categorical(codes) for name, codes in near.items()}})
    return table, table.assign(a=table.a.mask(rng.random(rows) < 0.3))


def imputed(table, **settings):
    return micefleet.impute(
        table, m=1, sweeps=1, columns={name: {"kind": "nominal"} for name in "ab"}, **settings
    )


def test_a_large_multinomial_model_is_the_default_only_with_many_rows_for_each_parameter():
    full, table = towns(2000)
    run, gaps = imputed(table), table.a.isna()
    assert set(run.audit().method) == {"nearest"}
    drawn, hidden = (each.a[gaps].astype(int).corr(full.x[gaps]) for each in (run.complete(0), full))
    assert drawn == pytest.approx(hidden, abs=0.1)
    settings = Settings(columns={name: {"kind": "nominal"} for name in "ab"}, discover=[])
    assert inspect(towns(150_000)[1], settings, ThreadWorkers()).plan.steps["a"].target.method == "polyreg"


def test_one_that_was_named_is_kept():
    assert set(imputed(towns(400)[1], methods={"nominal": "polyreg"}).audit().method) == {"polyreg"}


def test_a_questionnaire_keeps_its_links_and_makes_a_small_store(tmp_path):
    rng = np.random.default_rng(0)
    views = rng.normal(size=(1000, 1)) + rng.normal(size=(1000, 50))
    codes, gaps = np.digitize(views, [-1.2, -0.4, 0.4, 1.2]), rng.random(views.shape) < 0.1
    table = pd.DataFrame(np.array(list("abcde"))[codes]).add_prefix("q").mask(gaps)
    drawn = micefleet.impute(table, tmp_path, m=1, sweeps=2).complete(0).map("abcde".index).to_numpy()
    others = np.broadcast_to(codes.mean(axis=1, keepdims=True), codes.shape)[gaps]
    kept, true = (np.corrcoef(each[gaps], others)[0, 1] for each in (drawn, codes))
    assert kept == pytest.approx(true, abs=0.1)
    assert sum(map(len, contents(tmp_path).values())) < 5e6
