"""How often the verdict raises a false alarm, how often it catches slow mixing, and where "auto" ends.

Chains are independent given a table, so each table is imputed once with many chains, and verdicts are
given on random subsets of them.
"""

import argparse
import itertools

import numpy as np
import pandas as pd

import micefleet
from benchmarks.report import Figure, run_parts
from micefleet.demo import clinic_table
from micefleet.diagnostics.convergence import judge, traces

CHAINS = (1, 2, 5, 10)
CORRELATION = 0.99


def well_mixed(rows, columns, missing, seed):
    """Normal columns, each pair correlated at 0.5, missing completely at random."""
    rng = np.random.default_rng(seed)
    values = rng.standard_normal((rows, 1)) + rng.standard_normal((rows, columns))
    return pd.DataFrame(values).add_prefix("x").mask(rng.random(values.shape) < missing)


def slow_pair(rows, seed):
    """Two columns correlated at 0.99, each observed in 51% of rows and both in 2%."""
    rng = np.random.default_rng(seed)
    x, noise = rng.standard_normal((2, rows))
    table = pd.DataFrame({"x": x, "y": CORRELATION * x + (1 - CORRELATION**2) ** 0.5 * noise})
    place = rng.permutation(rows) / rows
    return table.mask(np.column_stack([place >= 0.51, place < 0.49]))


def alarms(tables, chains, sweeps=10, subsets=40):
    """By number of chains, the percentage of verdicts that are "no"."""
    rng, verdicts = np.random.default_rng(0), {m: [] for m in CHAINS}
    for seed, table in enumerate(tables):
        stored = micefleet.impute(table, m=chains, sweeps=sweeps, seed=seed)._stored
        traced = [traces(stored.log(chain), stored.plan) for chain in range(chains)]
        for m, found in verdicts.items():
            chosen = [[chain] for chain in range(chains)]
            if m > 1:
                chosen = [rng.permutation(chains)[:m] for _ in range(subsets)]
            found += [judge([traced[chain] for chain in each], stored.plan).converged for each in chosen]
    return {m: 100 * (1 - np.mean(found)) for m, found in verdicts.items()}


def false_alarms(options):
    for name, make, count, sweeps in [
        ("3 columns, 500 rows, 20% missing", lambda seed: well_mixed(500, 3, 0.2, seed), 20, 10),
        ("3 columns, 2,000 rows, 40% missing", lambda seed: well_mixed(2_000, 3, 0.4, seed), 20, 10),
        ("3 columns, 500 rows, 20% missing", lambda seed: well_mixed(500, 3, 0.2, seed), 20, 5),
        ("3 columns, 500 rows, 20% missing", lambda seed: well_mixed(500, 3, 0.2, seed), 5, 40),
        ("demo, 1,000 rows", lambda seed: clinic_table(1_000, seed), 10, 10),
        ("300 columns, 2,000 rows, 10% missing", lambda seed: well_mixed(2_000, 300, 0.1, seed), 1, 10),
    ]:
        rates = alarms(map(make, range(count * options.scale)), 20, sweeps)
        row = {"table": name, "sweeps": sweeps, "tables": count * options.scale}
        yield row | {f"m = {m}": Figure(rate, "%", at_most=5) for m, rate in rates.items()}


def caught(options):
    for rows in (1_000, 2_000, 10_000):
        rates = alarms((slow_pair(rows, seed) for seed in range(10 * options.scale)), 20)
        yield {"rows": rows} | {
            f"m = {m}": Figure(rate, "%", at_least=95 if m >= 5 else None) for m, rate in rates.items()
        }


def by_default(options):
    for rows, method in itertools.product((1_000, 2_000, 10_000), ("pmm", "norm")):
        runs = [
            micefleet.impute(slow_pair(rows, seed), seed=seed, methods={"continuous": method})
            for seed in range(40 * options.scale)
        ]
        pooled = pd.DataFrame([run.pool("y ~ x").loc["x"] for run in runs])
        yield {
            "rows": rows,
            "method": method,
            "runs": len(runs),
            "sweeps": f"{min(run.sweeps for run in runs)} to {max(run.sweeps for run in runs)}",
            "converged": sum(run.manifest["convergence"]["converged"] for run in runs),
            "mean slope": Figure(pooled.estimate.mean(), at_least=0.97, at_most=1.01),
            "intervals holding 0.99": int(
                ((pooled.ci_low < CORRELATION) & (pooled.ci_high > CORRELATION)).sum()
            ),
        }


if __name__ == "__main__":
    parts = {part.__name__: part for part in (false_alarms, caught, by_default)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--scale", type=int, default=1, help="multiply the number of tables")
    run_parts("convergence", parts, parser)
