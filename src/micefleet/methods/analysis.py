"""The model of a declared analysis, by whose likelihood the draws of its predictors are accepted."""

from typing import Protocol, cast

import numpy as np

from micefleet.methods import COX, method_for
from micefleet.methods.base import Draw, Target, Training
from micefleet.numerics.matrix import Matrix

#: By family, the method that shares its likelihood.
ANALYSIS_METHODS = {"gaussian": "norm", "binomial": "logreg", "cox": COX}


class AnalysisModel(Protocol):
    def fit(self, training: Training) -> Draw: ...

    def log_likelihood(self, matrix: Matrix, y: np.ndarray, target: Target, draw: Draw) -> np.ndarray:
        """Of each row, less its upper bound."""


def analysis_model(target: Target) -> AnalysisModel:
    return cast(AnalysisModel, method_for(target))


def draw_analysis(training: Training) -> Draw | None:
    """None if the rows allow no fit."""
    draw = analysis_model(training.target).fit(training)
    return draw if draw.method == method_for(training.target).name else None
