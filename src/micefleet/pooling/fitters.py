"""Fit a model of any kind to every completed table."""

from functools import partial

import numpy as np

from micefleet.pooling.clusters import Clusters
from micefleet.pooling.fits import Fit, fit_rows, loglik_at_slopes
from micefleet.pooling.passes import AnalysisDesign
from micefleet.pooling.poolable import distinct_imputations
from micefleet.tasks import Mapper
lazy from micefleet.pooling.cox_fits import cox_loglik, fit_cox
lazy from micefleet.pooling.mixed_fits import fit_mixed


def fit_all(design: AnalysisDesign, mapper: Mapper, clusters: Clusters | None = None) -> list[Fit]:
    imputations = range(distinct_imputations(design.tables, design.model.columns))
    if design.model.random:
        fits = fit_mixed(design, imputations, mapper)
    else:
        fits = (fit_cox if design.model.survival else fit_rows)(design, imputations, mapper, clusters)
    return fits * (design.tables.m // len(fits))


def complete_df(fits: list[Fit]) -> np.ndarray:
    return np.min([fit.df for fit in fits], axis=0)


def logliks_at(design: AnalysisDesign, parameters: np.ndarray, mapper: Mapper) -> list[float]:
    """In each table, the highest with these slopes."""
    if design.model.survival:
        return list(mapper(partial(cox_loglik, design, parameters), range(design.tables.m)))
    return design.each(partial(loglik_at_slopes, parameters), range(design.tables.m), mapper)
