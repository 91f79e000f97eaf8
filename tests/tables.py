"""Small tables with a known truth, and ways to look at what was imputed."""

import numpy as np
import pandas as pd

from micefleet.methods import likelihood


def linear_table(rows=600, seed=0):
    """y = 1 + x + z/2 + noise with sd 1/2."""
    rng = np.random.default_rng(seed)
    x, z, noise = rng.standard_normal((3, rows))
    return pd.DataFrame({"x": x, "z": z, "y": 1 + x + z / 2 + noise / 2})


def hide(table, share=0.3, seed=1, *, columns=("y",)):
    """Cells of these columns go missing completely at random."""
    rng = np.random.default_rng(seed)
    return table.assign(**{name: table[name].mask(rng.random(len(table)) < share) for name in columns})


def draws(run, table, name):
    """Shape (m, gaps)."""
    return np.array([run.complete(number)[name][table[name].isna()].to_numpy() for number in range(run.m)])


def recovery(run, table, truth, name="y"):
    """The correlation of the mean imputation with the hidden values."""
    return np.corrcoef(draws(run, table, name).mean(axis=0), truth[name][table[name].isna()])[0, 1]


def without_prior(monkeypatch):
    """Plain maximum likelihood, to full precision."""
    monkeypatch.setattr(likelihood.LikelihoodMethod, "prior_sd", np.inf)
    monkeypatch.setattr(likelihood, "TOLERANCE", 1e-9)
