"""Tables for tests of whole runs, and exact comparison of their results."""

from pathlib import Path

import numpy as np
import pandas as pd

from micefleet import geometry


def striped_table(rows=530_000):
    """Narrow, so quick to impute, yet by default long enough for four stripes."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal(rows).round(2)
    y, flag = (x + rng.standard_normal(rows)).round(2), pd.Categorical(x + rng.logistic(size=rows) > 0)
    table = pd.DataFrame({"x": x, "y": y, "flag": flag.rename_categories(["no", "yes"])})
    return table.mask(rng.random(table.shape) < [0, 0.2, 0.1])


def assert_same_run(run, expected):
    """The same tables and audit log, bit for bit, timings aside."""
    assert (run.m, run.sweeps) == (expected.m, expected.sweeps)
    for number in range(run.m):
        pd.testing.assert_frame_equal(run.complete(number), expected.complete(number), check_exact=True)
    logs = [each.audit(start=True).drop(columns="seconds").map(repr) for each in (run, expected)]
    assert len(logs[0])
    pd.testing.assert_frame_equal(*logs)
    assert run.manifest["gaps_left"] == expected.manifest["gaps_left"]


def contents(folder):
    """The bytes of every file below a folder."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def shaped_table(rows=4000):
    """Needs a logarithm, a spike, a second score, a curve, cell means, strata and an exact sum."""
    rng = np.random.default_rng(2)
    x, z, noise = rng.standard_normal((3, rows))
    shop, item = rng.integers(0, 80, rows), rng.integers(0, 90, rows)
    parts = rng.gamma(3, 10, (2, rows)).round()
    table = pd.DataFrame(
        {
            "spend": np.exp(z + 0.4 * rng.standard_normal(rows)) * (x + rng.logistic(size=rows) > 0),
            "fan": rng.standard_normal(80)[shop] + x**2 + np.exp(0.6 * z) * noise,
            "maker": np.char.add("m", np.where(rng.random(rows) < 0.9, item % 70, shop % 70).astype(str)),
            "first": parts[0],
            "second": parts[1],
            "both": parts.sum(axis=0),
        }
    )
    complete = {"x": x, "z": z, "outlet": shop, "item": np.char.add("i", item.astype(str))}
    return table.mask(rng.random(table.shape) < 0.15).assign(**complete)


def visits_table(patients=300, rows=2400):
    """Shuffled visits of patients in clinics. Some rows lack the patient, the clinic or both."""
    rng = np.random.default_rng(3)
    patient, clinics = rng.integers(0, patients, rows), patients // 3
    x = rng.standard_normal(rows).round(2)
    y = (x + rng.standard_normal(patients)[patient] + rng.standard_normal(rows)).round(2)
    table = pd.DataFrame(
        {
            "clinic": pd.array(np.char.add("c", (patient % clinics).astype(str)), "string"),
            "patient": pd.array(patient, "Int64"),
            "day": pd.Series(patient).groupby(patient).cumcount(),
            "x": x,
            "y": y,
            "flag": pd.Categorical(np.where(y + rng.logistic(size=rows) > 0, "yes", "no")),
        }
    )
    table = table.mask(rng.random(table.shape) < [0.03, 0.03, 0, 0, 0.2, 0.1])
    return table.sample(frac=1, random_state=0).reset_index(drop=True)


VISITS = {
    "groups": ["clinic", "patient"],
    "time": "day",
    "columns": {"clinic": {"kind": "id"}, "patient": {"kind": "id"}},
}


def short_stripes(monkeypatch, size=24_000):
    """Several stripes in a small table. The client cuts them, so workers need no patch."""
    monkeypatch.setattr(geometry, "_STRIPE_BYTES", (size, size))
