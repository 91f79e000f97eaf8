"""The plan behind filling new rows gives complete columns a model too."""

import numpy as np
import pytest

from micefleet import InputError
from micefleet.schema import Column, Schema
from tests.unit.planning.planned import plan_of

SCHEMA = Schema((Column("x", "continuous", "float64"), Column("y", "continuous", "float64", 10)), 50)
VALUES = dict(zip("xy", np.random.default_rng(0).normal(size=(2, 50)), strict=True))
VALUES["y"][:10] = np.nan


def test_a_complete_column_whose_model_cannot_be_planned_gets_a_note():
    plan = plan_of(SCHEMA, VALUES, every_column=True, columns={"x": {"predictors": ["x"]}})
    (note,) = plan.notes["x"]
    assert list(plan.steps) == ["y"] and note.code == "no_model" and "from itself" in note.text


def test_an_incomplete_one_is_still_refused():
    with pytest.raises(InputError, match="from itself"):
        plan_of(SCHEMA, VALUES, every_column=True, columns={"y": {"predictors": ["y"]}})
