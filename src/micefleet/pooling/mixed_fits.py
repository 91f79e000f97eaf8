"""A linear mixed model on each completed table, from sums by group, and its pooled variances."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import sparse

from micefleet.errors import InputError
from micefleet.numerics.reml import MixedSums, Optimum, Profile
from micefleet.pooling.fits import Fit
from micefleet.pooling.passes import AnalysisDesign
from micefleet.pooling.poolable import PoolableTables
from micefleet.pooling.random_effects import RandomEffects
from micefleet.pooling.regression import rows_of
from micefleet.pooling.rubin import combine
from micefleet.sampler.groups import key_of
from micefleet.sampler.identities import keys_within, outermost_keys
from micefleet.tasks import Mapper


class Component(NamedTuple):
    """A variance or a covariance."""

    name: str
    estimate: float
    variance: float
    #: Of a variance, what a group's own estimate would vary by without it. NaN for a covariance.
    noise: float
    groups: int


@dataclass(frozen=True, kw_only=True)
class MixedFit(Fit):
    components: tuple[Component, ...]


def fit_mixed(design: AnalysisDesign, imputations: range, mapper: Mapper) -> list[Fit]:
    tables, random, stripes = design.tables, design.model.random, range(design.tables.stripe_count)
    found = zip(*mapper(partial(_distinct_keys, tables, random), stripes), strict=True)
    ranked = sorted(
        zip(random, (np.unique(np.concatenate(each)) for each in found), strict=True),
        key=lambda pair: -len(pair[0].blocks) * len(pair[1]),
    )
    factors, keys = zip(*ranked, strict=True)
    fits, start = list[Fit](), None
    for imputation in imputations:
        sums = _gathered(factors, keys, mapper(partial(_stripe_sums, design, factors, imputation), stripes))
        if not (optimum := sums.fit(start)).converged:
            raise InputError(
                f"In imputation {imputation}, the variances did not settle; use fewer random effects."
            )
        fits.append(_fit(design, factors, sums, optimum))
        start = optimum.parameters
    return fits


def _keys(tables: PoolableTables, effects: RandomEffects, stripe: int) -> np.ndarray:
    """A row whose id is missing is a group of its own."""
    keys = tables.keys(stripe, effects.ids)
    joint = reduce(keys_within, (keys[key_of(name)] for name in reversed(effects.ids)))
    return outermost_keys([""], {key_of(""): joint}, stripe << 32)


def _distinct_keys(tables: PoolableTables, factors: Sequence[RandomEffects], stripe: int) -> list[np.ndarray]:
    return [np.unique(_keys(tables, effects, stripe)) for effects in factors]


class _StripeSums(NamedTuple):
    #: Of each factor, those of the groups that are in the stripe.
    keys: list[np.ndarray]
    zz: Any
    zx: np.ndarray
    xx: np.ndarray
    rows: int


def _stripe_sums(
    design: AnalysisDesign, factors: Sequence[RandomEffects], imputation: int, stripe: int
) -> _StripeSums | None:
    values = design.tables.working(imputation, stripe, design.model.columns)
    numbers = np.arange(len(values[design.model.columns[0]]))
    tiles = [
        (np.column_stack([tile.matrix.dense(), tile.y]), numbers[rows])
        for tile, rows in design.tiles_of(values)
    ]
    if not tiles:
        return None
    x, rows = map(np.concatenate, zip(*tiles, strict=True))
    values = values if len(rows) == len(numbers) else rows_of(values, rows)
    keys, places, width = [], [], 0
    for effects in factors:
        distinct, members = np.unique(_keys(design.tables, effects, stripe).take(rows), return_inverse=True)
        keys.append(distinct)
        places.append(width + _columns(members, len(effects.blocks)))
        width += len(distinct) * len(effects.blocks)
    cells = np.concatenate([effects.evaluate(values, len(rows)) for effects in factors]).T
    starts = np.arange(len(rows) + 1) * cells.shape[1]
    z = sparse.csr_array((cells.ravel(), np.hstack(places).ravel(), starts), (len(rows), width))
    return _StripeSums(keys, (z.T @ z).tocoo(), z.T @ x, x.T @ x, len(rows))


def _columns(groups: np.ndarray, effects: int) -> np.ndarray:
    return groups[:, None] * effects + np.arange(effects)


def _gathered(
    factors: Sequence[RandomEffects], keys: Sequence[np.ndarray], parts: Iterator[_StripeSums | None]
) -> MixedSums:
    sizes = [len(effects.blocks) for effects in factors]
    *firsts, width = np.cumsum(
        [0, *(size * len(own) for size, own in zip(sizes, keys, strict=True))]
    ).tolist()
    zz, zx, xx, rows = list[Any](), np.empty((width, 0)), 0, 0
    for part in filter(None, parts):
        each = zip(firsts, sizes, keys, part.keys, strict=True)
        places = np.concatenate(
            [first + _columns(own.searchsorted(seen), size).ravel() for first, size, own, seen in each]
        )
        zx = zx if rows else np.zeros((width, len(part.xx)))
        zx[places] += part.zx
        xx, rows = xx + part.xx, rows + part.rows
        zz.append(sparse.csr_array((part.zz.data, tuple(places.take(part.zz.coords))), (width, width)))
        # Like is added to like, which keeps the work nearly linear in the stripes.
        while len(zz) > 1 and 2 * zz[-1].nnz >= zz[-2].nnz:
            zz.append(zz.pop() + zz.pop())
    try:
        return MixedSums(
            [f.free for f in factors], list(map(len, keys)), sum(zz[1:], zz[0]), zx, np.asarray(xx), rows
        )
    except np.linalg.LinAlgError:
        raise InputError(
            "A random slope is constant, or repeats another, in the rows analysed; remove it."
        ) from None


def _fit(
    design: AnalysisDesign, factors: Sequence[RandomEffects], sums: MixedSums, optimum: Optimum
) -> MixedFit:
    best, components, model = optimum.profile, list[Component](), design.model
    for effects in model.random:
        at = [each.ids for each in factors].index(effects.ids)
        sizes, names = sums.own[at].diagonal(axis1=1, axis2=2), effects.names
        groups = int(np.count_nonzero(sizes.any(axis=1)))
        if groups < 2 or groups * len(names) >= sums.rows:
            raise InputError(
                f"{effects.label!r} has {groups:,} groups in {sums.rows:,} rows, which cannot tell "
                f"{len(names)} random effects from the residual; name other groups, or use fewer effects."
            )
        variances = optimum.variance_of(partial(_entries, at)).reshape(len(names), -1)
        for i, j in sorted(np.argwhere(effects.free).tolist(), key=lambda pair: pair[0] != pair[1]):
            name = f"var({names[i]}" if i == j else f"cov({names[j]}, {names[i]}"
            noise = best.residual_variance * groups / sizes[:, i].sum() if i == j else np.nan
            components.append(
                Component(
                    f"{name} | {effects.label})", best.components[at][i, j], variances[i, j], noise, groups
                )
            )
    (variance,) = optimum.variance_of(lambda profile: np.array([profile.residual_variance]))
    components.append(Component("var(Residual)", best.residual_variance, variance, 0.0, sums.rows))
    to_terms = design.basis.to_terms[int(not model.intercept) :]

    def squared_errors(profile: Profile) -> np.ndarray:
        return ((to_terms @ profile.covariance) * to_terms).sum(axis=1)

    satterthwaite = 2 * squared_errors(best) ** 2 / optimum.variance_of(squared_errors)
    return MixedFit(
        best.coefficients,
        best.covariance,
        -best.deviance / 2,
        sums.rows,
        best.covariance,
        satterthwaite.clip(1),
        components=tuple(components),
    )


def _entries(factor: int, profile: Profile) -> np.ndarray:
    return profile.components[factor].ravel()


def pooled_components(fits: Sequence[MixedFit], level: float) -> tuple[list[str], dict[str, np.ndarray]]:
    """A variance v is pooled as log(v + noise), whose error hardly depends on v, and is finite at zero."""
    estimates, variances, noise, groups = np.array(
        [[each[1:] for each in fit.components] for fit in fits]
    ).transpose(2, 0, 1)
    noise = noise.mean(axis=0)
    logged = ~np.isnan(noise)
    scaled = np.where(logged, np.log(estimates + noise), estimates)
    spreads = np.where(logged, np.maximum(variances / (estimates + noise) ** 2, 2 / (groups - 1)), variances)
    pooled = combine(scaled, spreads, np.inf, level)
    with np.errstate(over="ignore", invalid="ignore"):
        for key in ("std_error", "mc_error"):
            pooled[key] = pooled[key] * np.where(logged, np.exp(pooled["estimate"]), 1)
        for key in ("estimate", "ci_low", "ci_high"):
            pooled[key] = np.where(logged, (np.exp(pooled[key]) - noise).clip(0), pooled[key])
    pooled["p_value"] = np.where(logged, np.nan, pooled["p_value"])
    return [each.name for each in fits[0].components], pooled
