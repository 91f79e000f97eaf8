"""Whether rows that share a value are more alike than others. Each test takes a row for each measure."""

from statistics import NormalDist

import numpy as np

from micefleet.planning.groups.measures import means, sums

# The chance that a table of independent rows passes any of the tests.
_ALARM = 0.002
# Of a measure's variance, differences between neighbouring values that a curve may well leave.
_SLACK = 0.015
# The spread within groups is taken from runs of neighbours with at least this many repeated rows.
_RUN = 100
#: Of counts of days, of hours and of months, and of the round numbers that people favour.
PERIODS = 7, 10, 24, 168


def bar(tests: int) -> float:
    """In standard errors."""
    return -NormalDist().inv_cdf(_ALARM / max(tests, 1))


def _as_normal(z: np.ndarray, freedom: np.ndarray) -> np.ndarray:
    """A standardised sum of squares is skewed, and its cube root hardly (Wilson and Hilferty 1931)."""
    spread = np.sqrt(2 / (9 * freedom.clip(1)))
    return (np.cbrt(1 + 3 * z * spread) - 1) / spread + spread


def likeness(groups: np.ndarray, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The covariance of two rows of one group, and how many standard errors that is above zero."""
    everyone = np.zeros(len(groups), np.intp)
    cells = cells - means(everyone, cells)[0]
    counts, totals, squares, fourths = (
        sums(groups, each) for each in (~np.isnan(cells), cells, cells**2, (cells**2) ** 2)
    )
    weights = (counts > 1) / counts.clip(1)
    products, pairs = (weights * (totals**2 - squares)).sum(axis=1), counts * (counts - 1)
    usual = (squares.sum(axis=1) / counts.sum(axis=1).clip(1)) ** 2 * 2 * (weights**2 * pairs).sum(axis=1)
    # The second keeps a few pairs of outliers, or of a rare level, from passing for evidence.
    noise = np.maximum(usual, (weights**2 * (squares**2 - fourths)).sum(axis=1))
    z = _as_normal(products / np.sqrt(noise + 1e-12), (counts > 1).sum(axis=1))
    return products / (weights * pairs).sum(axis=1).clip(1), z


def roughness(groups: np.ndarray, points: np.ndarray, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Like `likeness`, for groups that stand at rising `points`, and beyond any curve through those.

    Each group's mean is held against the line through its two neighbours. The contrasts are clipped,
    so that a few steps or spikes do not count.
    """
    centres, counts = means(groups, cells)
    repeats = (np.bincount(groups) - 1).cumsum()
    runs = repeats * int(np.clip(repeats[-1] // _RUN, 1, 30)) // (repeats[-1] + 1)
    freedom = sums(runs, (counts - 1).clip(0))
    spread = sums(runs[groups], (cells - centres[:, groups]) ** 2) / np.where(
        freedom > 4, freedom - 2, np.nan
    )
    noise, before = spread[:, runs] / counts.clip(1), (points[2:] - points[1:-1]) / (points[2:] - points[:-2])
    scale = 1 + before**2 + (1 - before) ** 2
    squares = (centres[:, 1:-1] - before * centres[:, :-2] - (1 - before) * centres[:, 2:]) ** 2 / scale
    noise = (noise[:, 1:-1] + before**2 * noise[:, :-2] + (1 - before) ** 2 * noise[:, 2:]) / scale
    variances, z = np.zeros((2, len(cells)))
    for place, (own, chance) in enumerate(zip(squares, noise, strict=True)):
        known = ~np.isnan(own + chance)
        if (count := np.count_nonzero(known)) > 3:
            ratios = (own[known] / (chance[known] + _SLACK)).clip(max=max(6, count**0.5))
            # Neighbouring contrasts share groups, which doubles the variance of their mean.
            z[place] = (ratios.mean() - 1) / np.sqrt(3.6 / count + 2 / freedom[place].sum())
            # Squared normal values keep 0.68 of their mean when the highest fifth are clipped.
            clipped = own[known].clip(max=np.quantile(own[known], 0.8))
            variances[place] = clipped.mean() / 0.68 - chance[known].mean()
    return variances, z


def without_periods(points: np.ndarray, groups: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Less what repeats every week or every day, if the points are whole and count such units."""
    steps = (points - points[0]).astype(np.int64)
    steps //= max(np.gcd.reduce(steps), 1)
    for period in PERIODS:
        if len(points) > 4 * period:
            phases = steps[groups] % period
            cells = cells - means(phases, cells)[0][:, phases]
    return cells


def smoothness(groups: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """The covariance of neighbouring groups' means, where it is most of their variance."""
    centres, everyone = means(groups, cells)[0], np.zeros(groups.max(), np.intp)
    centres = centres - means(np.append(everyone, 0), centres)[0]
    shared = np.nan_to_num(means(everyone, centres[:, 1:] * centres[:, :-1])[0][:, 0])
    return np.where(shared > 0.6 * likeness(groups, cells)[0], shared, 0)
