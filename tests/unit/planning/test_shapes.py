"""What was found is shown, stored, pinned, switched off, and carried to new rows."""

import numpy as np
import pandas as pd
import pytest

import micefleet
from micefleet import InputError
from micefleet.cli.inspect_command import draft_job
from micefleet.settings.job import load_job
from micefleet.sklearn import MiceImputer
from tests.runs import assert_same_run, shaped_table

# The outlets would be found to be groups, and get no cell means.
SHORT = {"m": 2, "sweeps": 2, "groups": []}
TABLE = shaped_table()


def found(run):
    return run._stored.plan.found


def arch(rows=3000, seed=0, name="age"):
    rng = np.random.default_rng(seed)
    age = rng.uniform(-2, 2, rows)
    pay = pd.Series(9 - 2 * age**2 + 0.5 * rng.normal(size=rows)).mask(rng.random(rows) < 0.3)
    return pd.DataFrame({name: age, "idle": rng.normal(size=rows), "pay": pay})


def error_of(completed, table):
    return float(np.abs(completed.pay - (9 - 2 * table.age**2))[table.pay.isna()].mean())


@pytest.fixture(scope="module")
def run():
    return micefleet.impute(TABLE, **SHORT)


def test_each_kind_of_shape_is_found(run):
    assert {
        *("spend ~ log scale", "spend ~ spikes", "fan ~ uneven spread", "fan ~ square(x)"),
        *("fan ~ cells(outlet)", "maker ~ within(item)", "both == first + second"),
    } <= set(found(run))


def test_the_summary_the_log_and_the_report_name_it(run):
    assert "Column 'spend': its model has log scale, spikes" in run.summary()
    assert "fan ~ square(x)" in run.audit(column="fan").shapes.iloc[0]
    assert "square(x)" in run.report()


def test_it_depends_on_neither_m_nor_the_seed(run):
    assert found(micefleet.impute(TABLE, m=1, sweeps=1, seed=9, groups=[])) == found(run)


def test_pins_alone_give_the_same_run(run):
    assert_same_run(micefleet.impute(TABLE, discover=[], pin=found(run), **SHORT), run)


def test_a_drafted_job_pins_it(run, tmp_path):
    text = draft_job("table.parquet", run.schema, run._stored.spec.settings, found(run))
    (tmp_path / "job.yaml").write_text(text)
    assert load_job(tmp_path / "job.yaml").pin == found(run)


def test_a_reopened_run_verifies(tmp_path):
    micefleet.impute(TABLE, tmp_path, **SHORT)
    assert micefleet.open(tmp_path).verify().note.startswith("Replayed 2 of 2")
    assert micefleet.open(tmp_path).verify().ok


@pytest.mark.parametrize("name", ["age", "age (years): a ~ b"])
def test_one_shape_can_be_pinned_or_switched_off(name):
    table = arch(name=name)
    (label,) = found(micefleet.impute(table, **SHORT))
    assert label not in found(micefleet.impute(table, ignore=[label], **SHORT))
    straight = table.assign(
        pay=table.idle.mask(table.pay.isna()) + np.random.default_rng(1).normal(size=len(table))
    )
    assert found(micefleet.impute(straight, pin=[label], **SHORT)) == (label,)


@pytest.mark.parametrize(
    ("label", "remedy"), [("pey ~ square(age)", "did you mean 'pay'"), ("pay ~ squar(age)", r"square\(age\)")]
)
def test_a_misspelled_shape_is_refused(label, remedy):
    with pytest.raises(InputError, match=remedy):
        micefleet.impute(arch(100), ignore=[label])


def test_what_the_user_names_is_kept():
    table = arch()
    assert not found(micefleet.impute(table, columns={"pay": {"predictors": ["."]}}, **SHORT))
    assert not found(micefleet.impute(table, columns={"pay": {"exclude": ["age"]}}, **SHORT))
    named = micefleet.impute(table, columns={"pay": {"method": "norm"}}, **SHORT)
    assert set(named.audit().method) == {"norm"}
    assert error_of(named.complete(0), table) < 0.5


def test_a_named_pmm_draws_only_observed_values():
    completed = micefleet.impute(TABLE, methods={"continuous": "pmm"}, **SHORT).complete(0)
    assert completed.spend.isin(TABLE.spend).all()


def test_held_out_rows_shape_nothing():
    table = arch().assign(test=np.arange(3000) % 3 == 0)
    changed = table.assign(pay=table.pay.mask(table.test, table.pay * 50 * table.idle))
    first, second = (micefleet.impute(each, fit_where="not test", **SHORT) for each in (table, changed))
    assert first.complete(0)[~table.test].equals(second.complete(0)[~table.test])


def test_new_rows_are_filled_with_the_shapes():
    new = arch(500, seed=1)
    assert error_of(micefleet.impute(arch(), **SHORT).apply(new).complete(0), new) < 0.5
    # A column that was complete in training is searched too.
    filled = MiceImputer().set_output(transform="pandas").fit(arch().dropna()).transform(new)
    assert error_of(filled, new) < 0.5
