"""Against R mice on the same completed tables. pooling/expected.R made the fixtures."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.completed import Completed

FOLDER = Path(__file__).parent / "pooling"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def cases(kind):
    return pytest.mark.parametrize("case", EXPECTED[kind], ids=lambda case: case["family"])


def tolerance(case):
    """R's polr and multinom stop short of the optimum, and polr takes its Hessian by differences."""
    return 1e-4 if case["family"] in ("ordinal", "multinomial") else 1e-6


@pytest.fixture(scope="module")
def run():
    kinds = {"g": "category", "event": "category", "grade": "category"}
    long = pd.read_csv(FOLDER / "completed.csv", dtype=kinds, index_col=".imp")
    long["grade"] = long.grade.cat.as_ordered()
    return Completed([table.reset_index(drop=True) for _, table in long.groupby(".imp")])


@cases("pool")
def test_pool(run, case):
    pooled = run.pool(case["formula"], case["family"])
    for column in case.keys() - {"formula", "family"}:
        np.testing.assert_allclose(pooled[column], case[column], rtol=tolerance(case), err_msg=column)


@cases("robust")
def test_robust_standard_errors(run, case):
    pooled = run.pool(case["formula"], case["family"], robust=True)
    np.testing.assert_allclose(pooled["std_error"], case["std_error"], rtol=tolerance(case))


@cases("compare")
def test_d1_and_d3(run, case):
    result = run.compare(case["formula"], case["null"], case["family"], method=case["method"])
    np.testing.assert_allclose(result, case["result"], rtol=1e-6)
