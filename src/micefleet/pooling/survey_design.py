"""A survey's strata and units, for design-based standard errors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from micefleet.design.expressions import Values
from micefleet.errors import InputError
from micefleet.pooling.clusters import Choice, Clusters, Strata, Totals, measured
from micefleet.pooling.poolable import PoolableTables
from micefleet.sampler.groups import key_of
from micefleet.settings.imputation import SurveyDesign
from micefleet.tasks import Mapper


def survey_choice(tables: PoolableTables, survey: SurveyDesign, mapper: Mapper) -> Choice:
    clusters, stripes = (
        Clusters(tables, (survey.units,) if survey.units else (), survey.strata),
        range(tables.stripe_count),
    )
    keys, units = np.zeros(1), np.array([tables.schema.rows])
    if survey.strata:
        found, rows = map(
            np.concatenate, zip(*mapper(partial(_strata, tables, survey.strata), stripes), strict=True)
        )
        keys, members = np.unique(found, return_inverse=True)
        units = np.bincount(members, rows)
    if survey.units:
        clusters = replace(measured(clusters, mapper)[0], strata=Strata(keys, units))
        any_column = _Nothing([tables.schema.modelled[0].name])
        (units,) = clusters.totals({0: any_column}, mapper, partial(_count_units, len(keys)))
    if lone := int(np.count_nonzero(units < 2)):
        place = f" in {lone:,} of the {len(units):,} strata of {survey.strata!r}" * bool(survey.strata)
        raise InputError(
            f"The survey has a lone unit{f' of {survey.units!r}' * bool(survey.units)}{place}, which "
            "shows no variance; "
            "merge such a stratum with a similar one, or split its unit in two."
        )
    clusters = replace(clusters, strata=Strata(keys, units))
    parts = (f"{role} {name!r}" for role, name in survey.columns.items())
    return Choice(clusters, f"Estimates and standard errors follow the survey's {', '.join(parts)}.")


def _strata(tables: PoolableTables, name: str, stripe: int) -> tuple[np.ndarray, np.ndarray]:
    return np.unique(tables.keys(stripe, [name])[key_of(name)], return_counts=True)


@dataclass(frozen=True)
class _Nothing:
    columns: Sequence[str]
    width = 0
    cells = 1

    def divide(self, keys: np.ndarray, values: Values) -> np.ndarray:
        return keys

    def sums(self, values: Values, members: np.ndarray, groups: int) -> np.ndarray:
        return np.empty((groups, 0))


def _count_units(strata: int, imputation: int, totals: Iterator[Totals]) -> np.ndarray:
    return np.sum([np.bincount(some.strata, minlength=strata) for some in totals], axis=0)
