"""Cox, mixed and survey models on a million rows, for each table, beside R and lifelines.

A peer's time is that of one fit to rows that it already holds. Ours is the whole of `run.pool`, from the
store on disk, divided by the number of tables.
"""

import functools
import shutil
import subprocess
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import micefleet
from benchmarks import measure
from benchmarks.report import WORK, Figure, parser_for, run_parts
from micefleet.pooling import passes

M, TERMS = 4, "x1 + x2 + x3 + x4 + x5"
FORMULAS = {
    "cox": f"Surv(time, dead) ~ {TERMS}",
    "mixed": f"y ~ {TERMS} + (1 + x1 | g)",
    "survey": f"y ~ {TERMS}",
}
R_PEERS = {"cox": ("survival::coxph", 3), "mixed": ("lme4::lmer", 10), "survey": ("survey::svyglm", 10)}
_LIFELINES = """
import sys, time, lifelines, pandas
table, began = pandas.read_csv(sys.argv[1]), time.perf_counter()
fit = lifelines.CoxPHFitter().fit(table, "time", "dead")
print(time.perf_counter() - began, fit.params_["x1"])
"""


def table(model, rows):
    """In random order. Times hardly tie, groups have 20 rows, and each of 50 strata has 40 units."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, 5))
    score, columns = x @ [0.5, -0.3, 0.2, 0.1, 0], {f"x{at + 1}": x[:, at] for at in range(5)}
    if model == "cox":
        death, end = rng.exponential(size=rows) / np.exp(score), rng.uniform(0, 2, rows)
        return pd.DataFrame(columns | {"time": np.minimum(death, end), "dead": (death < end).astype(int)})
    g = rng.integers(rows // 20 if model == "mixed" else 2000, size=rows)
    intercept, slope = rng.standard_normal((2, g.max() + 1))[:, g]
    columns["y"] = score + 0.8 * intercept + 0.4 * slope * x[:, 0] + rng.standard_normal(rows)
    design = (
        {"g": g} if model == "mixed" else {"unit": g, "stratum": g // 40, "w": rng.lognormal(3, 0.5, rows)}
    )
    return pd.DataFrame(columns | design)


def imputed(model, rows):
    """With a gap in every tenth x2, so that the tables differ."""
    whole = table(model, int(rows))
    survey = {"weights": "w", "strata": "stratum", "units": "unit"} if model == "survey" else None
    whole.loc[::10, "x2"] = np.nan
    settings = {"columns": {"x2": {"method": "norm", "predictors": ["."]}}, "groups": [], "discover": []}
    return micefleet.impute(
        whole, measure.emptied(WORK / "analyses"), m=M, sweeps=1, survey=survey, **settings
    )


def pooled(run, model):
    return run.pool(FORMULAS[model], "cox" if model == "cox" else "gaussian")


def timed(run, model, repeats):
    """Seconds and CPU seconds for each table, and the estimate of x1."""
    estimate, began = pooled(run, model).estimate["x1"], time.process_time()
    seconds = measure.seconds(functools.partial(pooled, run, model), repeats)
    return seconds / M, (time.process_time() - began) / repeats / M, estimate


def peers(options):
    for model, (name, target) in R_PEERS.items():
        run, path = imputed(model, 1e6 * options.scale), WORK / "analyses.csv"
        seconds, cpu, estimate = timed(run, model, options.repeats)
        yield {
            "model": model,
            "contestant": "micefleet",
            "seconds": seconds,
            "CPU seconds": cpu,
            "x1": f"{estimate:.4f}",
        }
        run.complete(0).to_csv(path, index=False)
        commands = []
        if shutil.which(options.rscript):
            commands.append(
                (name, target, [options.rscript, Path(__file__).with_name("peers.R"), model, path])
            )
        if options.peers and model == "cox":
            commands.append(("lifelines", 10, [options.peers, "-c", _LIFELINES, path]))
        for peer, least, command in commands:
            theirs, their_estimate = map(float, subprocess.check_output(command).split())
            yield {
                "contestant": peer,
                "seconds": theirs,
                "x1": f"{their_estimate:.4f}",
                "faster by": Figure(theirs / seconds, "x", at_least=least),
                "in CPU time": Figure(theirs / cpu, "x"),
            }


def growth(options):
    """No design is held in memory, whatever its size."""
    held, passes.HELD_BYTES = passes.HELD_BYTES, 0
    for model in FORMULAS:
        small, large = (timed(imputed(model, rows * options.scale), model, 1)[0] for rows in (1e6, 4e6))
        yield {
            "model": model,
            "1,000,000 rows": small,
            "4,000,000": large,
            "time per row": Figure(large / small / 4, "x", at_most=1.3),
        }
    passes.HELD_BYTES = held


if __name__ == "__main__":
    warnings.simplefilter("ignore", micefleet.PoolingWarning)
    parts = {part.__name__: part for part in (peers, growth)}
    run_parts("analyses", parts, parser_for(__doc__, parts))
