"""Cox models, mixed models and surveys on complete public tables, against R's survival, lme4 and survey."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import micefleet
from micefleet.pooling import passes
from tests.completed import Completed

FOLDER = Path(__file__).with_name("studies")
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
MODELS = {f"{at} {case['table']}: {case['formula']}": case for at, case in enumerate(EXPECTED["models"])}


def in_five_stripes(case):
    table = pd.read_csv(FOLDER / f"{case['table']}.csv").sample(frac=1, random_state=0, ignore_index=True)
    table = table.astype(dict.fromkeys(table.select_dtypes("str"), "category"))
    return Completed([table, table], stripes=5, survey=case["survey"])


def assert_matches(pooled, expected):
    np.testing.assert_allclose(pooled.estimate, expected["estimate"], rtol=1e-4)
    np.testing.assert_allclose(
        pooled.std_error[: len(expected["std_error"])], expected["std_error"], rtol=1e-4
    )


@pytest.mark.parametrize("held", [True, False], ids=["in memory", "out-of-core"])
@pytest.mark.parametrize("case", MODELS.values(), ids=MODELS)
def test_models(monkeypatch, case, held):
    monkeypatch.setattr(passes, "HELD_BYTES", passes.HELD_BYTES * held)
    assert_matches(in_five_stripes(case).pool(case["formula"], **case["options"]), case)


@pytest.mark.parametrize("case", MODELS.values(), ids=MODELS)
def test_models_of_a_run_with_default_settings(case):
    run = micefleet.impute(FOLDER / f"{case['table']}.csv", m=2, survey=case["survey"], block_rows=40)
    independent = {} if case["survey"] or "|" in case["formula"] else {"groups": []}
    assert_matches(run.pool(case["formula"], **independent | case["options"]), case)


@pytest.mark.parametrize("case", EXPECTED["summaries"])
def test_summaries(case):
    run = in_five_stripes(case)
    assert_matches(run.means("api00", by="awards"), case["means"])
    assert_matches(run.means("awards", where="meals > 60"), case["shares"])
    (overall,) = run.means("api00", quantiles=[0.1, 0.45, 0.8]).to_dict("records")
    assert overall["sd"] == pytest.approx(case["sd"], rel=1e-8)
    assert [overall[name] for name in ("10%", "45%", "80%")] == case["quantiles"]
    assert overall["df"] == pytest.approx(case["df"] * (case["df"] + 1) / (case["df"] + 3))
