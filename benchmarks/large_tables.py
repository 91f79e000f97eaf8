"""Validity at size: row order must not matter, and between-imputation variance must fall as 1 / rows."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import micefleet
from benchmarks.report import Figure, parser_for, run_parts

FILES = 10
SIZES = (10_000, 100_000, 1_000_000, 4_000_000)
METHODS = {
    "norm": "continuous",
    "pmm": "continuous",
    "sample": "continuous",
    "logreg": "binary",
    "polr": "ordinal",
    "acat": "ordinal",
    "cratio": "ordinal",
    "polyreg": "nominal",
    "nearest": "nominal",
    "poisson": "count",
    "negbin": "count",
    "forest": "continuous",
}


def ordered_table(case, rows):
    rng = np.random.default_rng(0)
    x, z, noise = rng.standard_normal((3, rows))
    table = pd.DataFrame({"x": x, "z": np.where(rng.random(rows) < 0.1, np.nan, z), "y": x + z / 2 + noise})
    if case == "sorted, gaps last":
        return table.assign(y=table.y.mask(x + rng.logistic(size=rows) > 0.5)).sort_values("y")
    return table.assign(
        y=table.y.where(table.index < {"200 observed": 200, "in one file": rows // FILES}[case])
    )


def order_gap(case, rows, m=20, **settings):
    """The largest gap in pooled estimates from those of the shuffled table, in Monte Carlo errors."""
    table, pooled = ordered_table(case, rows), []
    for seed, each in enumerate([table, table.sample(frac=1, random_state=0)]):
        with tempfile.TemporaryDirectory() as folder:
            (files := Path(folder, "input")).mkdir()
            for number in range(FILES):
                part = each[number * rows // FILES : (number + 1) * rows // FILES]
                part.dropna(axis=1, how="all").to_parquet(files / f"{number}.parquet", index=False)
            run = micefleet.impute(files, Path(folder, "run"), m=m, sweeps=5, seed=seed, **settings)
            pooled.append(run.pool("y ~ x + z"))
    return (
        abs(pooled[0].estimate - pooled[1].estimate) / np.hypot(*(each.mc_error for each in pooled))
    ).max()


def scaled_variance(method, rows, m=40, **settings):
    """Rows times the variance between imputations of the mean, over the variance of the column."""
    rng, kind = np.random.default_rng(1), METHODS[method]
    x = rng.standard_normal(rows)
    y = x + rng.logistic(size=rows)
    if kind != "continuous":
        cuts = [0] if kind == "binary" else [-1, 1]
        y = rng.negative_binomial(5, 5 / (5 + np.exp(x / 3))) if kind == "count" else np.digitize(y, cuts)
    table = pd.DataFrame({"x": x, "y": np.where(rng.random(rows) < 0.4, np.nan, y)})
    run = micefleet.impute(table, m=m, sweeps=1, columns={"y": {"kind": kind, "method": method}}, **settings)
    return rows * run.audit()["mean"].var() * table.y.isna().mean() ** 2 / y.var()


def order(options):
    for case in ("sorted, gaps last", "200 observed", "in one file"):
        gap = order_gap(case, round(1_000_000 * options.scale))
        yield {"table": case, "gap from the shuffled table, in Monte Carlo errors": Figure(gap, at_most=3.3)}


def shrinkage(options):
    """Each variance is estimated from 40 chains, so a true ratio of 1 shows as 0.35 to 2.8 at worst."""
    for method in METHODS:
        scaled = {f"{rows:,}": scaled_variance(method, round(rows * options.scale)) for rows in SIZES}
        first, *_, last = scaled.values()
        yield {"method": method, **scaled, "last / first": Figure(last / first, at_least=0.35, at_most=2.8)}


PARTS = {"order": order, "shrinkage": shrinkage}

if __name__ == "__main__":
    run_parts("large-tables", PARTS, parser_for(__doc__, PARTS))
