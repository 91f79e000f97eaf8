"""What `inspect` predicts, against the store and the peak memory of a process that does the run."""

import sys

import numpy as np
import pandas as pd
import pytest

import micefleet
from benchmarks import night_size

SETTINGS = {"m": 2, "sweeps": 1}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("name", "rows"), [("night", 300_000), ("floats", 1_000_000), ("groups", 600_000)])
def test_both_are_predicted_within_a_quarter(tmp_path, name, rows):
    """The tables are large, since the peak of one run varies by 40 MB."""
    table, source, store = night_size.table(name, rows), tmp_path / "in.parquet", tmp_path / "out"
    table.to_parquet(source)
    # Compiling kernels takes memory of its own, once.
    micefleet.impute(table[:70_000], m=1, sweeps=1)
    predicted = night_size.predicted(source, **SETTINGS)
    assert predicted.memory_bytes == pytest.approx(night_size.peak_bytes(source, store, **SETTINGS), rel=0.25)
    assert predicted.store_bytes == pytest.approx(night_size.stored_bytes(store).total(), rel=0.25)


def test_the_store_of_many_long_labels_is_within_its_estimate(tmp_path):
    rng, source, store = np.random.default_rng(0), tmp_path / "in.parquet", tmp_path / "out"
    breeds = [f"a breed with a long name, number {number}" for number in rng.integers(2000, size=20_000)]
    table = pd.DataFrame({"breed": breeds, "weight": rng.normal(size=20_000).round(1)})
    table.mask(rng.random(table.shape) < 0.1).to_parquet(source)
    micefleet.impute(source, store, **SETTINGS)
    predicted = night_size.predicted(source, **SETTINGS).store_bytes
    assert 0.75 * predicted < night_size.stored_bytes(store).total() <= predicted
