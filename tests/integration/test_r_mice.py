"""The `mice` layout, read by R as the manual says to."""

import io
import re
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import micefleet
from micefleet.demo import clinic_table

pytestmark = pytest.mark.slow
FORMULA = "sbp ~ age + bmi + smoker"
POOL = f"write.csv(summary(mice::pool(with(imputed, lm({FORMULA})))))"


def test_r_pools_the_mice_layout_to_our_own_result(tmp_path):
    run = micefleet.impute(clinic_table(600), m=4, sweeps=3)
    run.export(tmp_path / "long", "csv", layout="mice")
    (reading,) = re.findall(
        r"```r\n(.*?)```", (Path(__file__).parents[2] / "docs/exports.md").read_text(), re.S
    )
    printed = subprocess.check_output(["Rscript", "-"], input=reading + POOL, text=True, cwd=tmp_path)
    theirs, ours = pd.read_csv(io.StringIO(printed)), run.pool(FORMULA)
    assert ours.fmi.min() > 0.01
    np.testing.assert_allclose(
        theirs[["estimate", "std.error", "df"]], ours[["estimate", "std_error", "df"]], rtol=1e-6
    )
