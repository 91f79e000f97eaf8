"""A store of every released format must open whole.

Each `tests/stores/format-N.zip` holds a store as its release wrote it, beside its input and what it gave.
Never write one again. For a new format, add one with `python -m tests.integration.test_released_formats`.
"""

import shutil
import tempfile
from pathlib import Path

import pandas as pd
import pytest
import xarray as xr

import micefleet
from micefleet.demo import FORMULA, clinic_table
from micefleet.store.layout import FORMAT

STORES = Path(__file__).parents[1] / "stores"
SETTINGS = {"m": 2, "columns": {"sbp": {"method": "norm"}, "bmi": {"bounds": [15, 60]}}}
LOGGED = ["chain", "sweep", "column", "method", "rows_fitted", "mean", "checksum"]


def results(run):
    return {
        "completed": pd.concat(map(run.complete, range(run.m))),
        "pooled": run.pool(FORMULA)[["estimate", "std_error"]],
        "audit": run.audit()[LOGGED],
    }


@pytest.fixture(params=range(1, FORMAT + 1))
def folder(request, tmp_path):
    shutil.unpack_archive(STORES / f"format-{request.param}.zip", tmp_path)
    return tmp_path


def test_it_gives_what_it_gave(folder):
    for name, found in results(micefleet.open(folder / "run")).items():
        expected = pd.read_parquet(folder / f"{name}.parquet")
        pd.testing.assert_frame_equal(found, expected, check_exact=name != "pooled", rtol=1e-9)
    assert xr.open_zarr(folder / "run", group="completed").sbp.shape == (2, 150)


def test_its_chains_and_models_still_serve(folder):
    run, table = micefleet.open(folder / "run"), pd.read_parquet(folder / "input.parquet")
    assert run.verify().ok
    assert "Imputation report" in run.report()
    assert run.apply(clinic_table(50, seed=1)).complete(1).notna().all().all()
    longer = micefleet.impute(table, sweeps=5, continue_from=folder / "run", **SETTINGS)
    pd.testing.assert_frame_equal(
        longer.audit().query("sweep <= 3")[LOGGED].reset_index(drop=True), run.audit()[LOGGED]
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        table = clinic_table(150)
        run = micefleet.impute(table, Path(name, "run"), sweeps=3, **SETTINGS)
        run.apply(table.head())  # so that the store holds models too
        for key, frame in {"input": table, **results(run)}.items():
            frame.to_parquet(Path(name, f"{key}.parquet"))
        shutil.make_archive(str(STORES / f"format-{FORMAT}"), "zip", name)
