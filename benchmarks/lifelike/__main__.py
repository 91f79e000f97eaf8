"""micefleet, R mice and miceforest with their defaults on lifelike tables, with m = 5.

An entry is the worst error among a law's statistics, in standard errors, and the rows that break its rule.
"""

import subprocess

import numpy as np
import pandas as pd

import micefleet
from benchmarks import peers
from benchmarks.lifelike.laws import LAWS
from benchmarks.lifelike.trial import LIMIT
from benchmarks.report import Figure, parser_for, run_parts

M, ROWS, PEER_SWEEPS = 5, 20_000, 5
EPOCH, DAY = pd.Timestamp("2020-01-01"), pd.Timedelta(days=1)


def with_peer(peer, trial, options):
    """Neither peer takes dates, so they get days as numbers."""
    table = trial.table
    times, labels = table.select_dtypes("datetime").columns, table.select_dtypes(["object", "string"]).columns
    given = table.assign(**{name: (table[name] - EPOCH) / DAY for name in times})
    given = given.astype(dict.fromkeys(labels, "category"))
    sweeps = PEER_SWEEPS if len(trial.hidden) > 1 else 1
    completed = peers.run_peer(peer, given, options, M, sweeps, kept_rows=len(table)).completed
    return [
        each.assign(**{name: (EPOCH + each[name] * DAY).dt.round("s") for name in times})
        for each in completed
    ]


def worst(trial, completed):
    return float(np.abs(list(trial.errors(completed).values())).max())


def peer_entry(peer, trial, options):
    try:
        completed = with_peer(peer, trial, options)
    except subprocess.CalledProcessError:
        return "error"
    if any(table[list(trial.hidden)].isna().any().any() for table in completed):
        return "gaps left"
    broken = trial.broken(completed)
    return f"{worst(trial, completed):.1f}" + f", {broken:,} rows" * bool(broken)


def laws(options):
    for name, law in LAWS.items():
        trial = law(np.random.default_rng(options.seed), round(ROWS * options.scale))
        run = micefleet.impute(trial.table, m=M)
        completed = [run.complete(number) for number in range(M)]
        yield {
            "law": name,
            "micefleet": Figure(round(worst(trial, completed), 1), at_most=LIMIT),
            "rows broken": Figure(trial.broken(completed), at_most=0) if trial.rules else None,
        } | {
            peer: peer_entry(peer, trial, options)
            for peer in (peers.R_MICE, "miceforest")
            if peers.available(peer, options)
        }


if __name__ == "__main__":
    parser = parser_for(__doc__, ["laws"])
    parser.add_argument("--seed", type=int, default=1)
    run_parts("lifelike", {"laws": laws}, parser)
