"""Whether the chains have run long enough."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from micefleet.methods import Record
from micefleet.sampler.plan import Plan

#: With `sweeps="auto"`, the chains are judged after each of these.
AUTO_SWEEPS = (10,)
#: By column, shape (sweeps, statistics).
Traces = dict[str, np.ndarray]


@dataclass(frozen=True)
class Verdict:
    #: None if the chains were not judged.
    converged: bool | None


def traces(log: Record, plan: Plan) -> Traces:
    """The mean and spread of each column's imputed values at each sweep after the start."""
    columns = np.array([model["column"] for model in log["models"]])[log["model"]]
    statistics = np.column_stack([log["mean"], log["sd"]])
    return {name: statistics[(columns == name) & (log["sweep"] > 0)] for name in plan.steps}


def judge(chains: Sequence[Traces], plan: Plan) -> Verdict:
    return Verdict(True if plan.exact_in_one_sweep else None)
