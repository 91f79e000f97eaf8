"""The summary of a run, and a run as an object."""

import pickle
from dataclasses import replace
from inspect import signature
from unittest.mock import create_autospec

import numpy as np
import pandas as pd
import pytest

import micefleet
from micefleet.demo import FORMULA, clinic_table
from micefleet.notes import Note
from micefleet.pooling.analyses import Analyses
from micefleet.run.summary import summarise


def numbers(rows=300):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.standard_normal((rows, 4)), columns=list("abcd"))
    return table.assign(a=table.a.mask(random.random(rows) < 0.2))


def test_selecting_predictors_does_not_hide_outliers():
    table = numbers()
    table.loc[table.a.first_valid_index(), "a"] = 1e15
    lines = micefleet.impute(table, m=1, sweeps=1, max_predictors=2).summary().splitlines()
    assert lines[1].startswith("Column 'a': rows outside")
    assert lines[1].endswith("are not fitted on.")
    assert lines[2] == "Predictors were selected for 1 columns; the audit log lists them."


def test_a_column_with_gaps_left_keeps_its_notes():
    table = numbers().assign(a=lambda table: table.a.where(table.b > -1))
    table.loc[table.a.first_valid_index(), "a"] = 1e15
    summary = micefleet.impute(table, m=1, sweeps=1, columns={"a": {"only_where": "b > -1"}}).summary()
    assert f"Column 'a' still has {(table.b <= -1).sum()} gaps: outside only_where." in summary
    assert "Column 'a': rows outside" in summary


def test_notes_on_the_whole_table_are_sentences():
    run = micefleet.impute(numbers(), m=1, sweeps=1)
    spec = replace(run._stored.spec, schema=replace(run.schema, notes=(Note("one", "empty CSV rows went"),)))
    manifest = run.manifest | {"notes": [{"code": "two", "text": "some were selected", "values": {}}]}
    assert summarise(spec, manifest).splitlines()[1:] == ["Empty CSV rows went.", "Some were selected."]


def test_it_says_when_every_draw_is_the_same():
    table = numbers().assign(same=lambda table: np.where(table.b > 1, np.nan, 7.5))
    run = micefleet.impute(table, m=2, sweeps=2)
    assert [line for line in run.summary().splitlines() if "every draw" in line] == [
        "Column 'same': every draw is the same value, so its gaps add no uncertainty."
    ]


def test_a_lone_gap_that_differs_between_chains_is_not_constant():
    table = numbers().assign(b=lambda table: table.b.mask(table.index == 0))
    assert "every draw" not in micefleet.impute(table, m=12, sweeps=1).summary()


@pytest.mark.parametrize("where", [None, "run"])
def test_a_run_pickles(where, tmp_path):
    run, new = (
        micefleet.impute(clinic_table(200), where and tmp_path / where, m=2, sweeps=2),
        clinic_table(30, 1),
    )
    pooled, filled, _ = run.pool(FORMULA), run.apply(new), run.report()
    copy = pickle.loads(pickle.dumps(run))
    pd.testing.assert_frame_equal(copy.pool(FORMULA), pooled)
    pd.testing.assert_frame_equal(copy.apply(new).complete(1), pickle.loads(pickle.dumps(filled)).complete(1))
    assert copy.verify().ok


@pytest.mark.parametrize("name", ["pool", "compare", "means", "analyze"])
def test_a_run_documents_each_analysis_and_passes_on_every_argument(name):
    method, run = getattr(micefleet.Run, name), micefleet.impute(numbers(), m=1, sweeps=1)
    assert "Parameters" in method.__doc__
    assert signature(method) == signature(getattr(Analyses, name))
    run._analyses, given = create_autospec(Analyses, instance=True), list(signature(method).parameters)[1:]
    method(run, **{key: key for key in given})
    getattr(run._analyses, name).assert_called_once_with(**{key: key for key in given})


def test_a_warning_points_at_the_line_that_pooled():
    with pytest.warns(micefleet.PoolingWarning) as caught:
        micefleet.impute(numbers(), m=2, sweeps=1, discover=()).pool("a ~ b * c")
    assert [each.filename for each in caught] == [__file__]
