"""Sums and products: columns, or their logarithms, that are linearly dependent but for rounding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from micefleet.design.expressions import label_spacing
from micefleet.grammar import quote
from micefleet.planning.relations.labels import spell
from micefleet.planning.relations.specimen import Specimen
from micefleet.sampler.rules import grid

#: The most columns on the right of a sum, and of a product, that is found.
MOST_PARTS, MOST_FACTORS = 24, 4
_MOST_POWER = 3
_SEARCH_ROWS, _SPARE_ROWS = 3_000, 30
_RIDGE = 1e-12
# As shares of a column's variance. Rounding may leave the first unexplained. Correlations of pairs, each
# from its own rows, may leave the second.
_ROUNDING, _SUSPECT = 0.02, 0.3
_MOST_FRUITLESS = 24
_CLEAR = 5
_REMAINDER = 2


@dataclass
class _Numbers:
    """Shape (columns, rows), standardised, with NaN in gaps."""

    z: np.ndarray
    #: The variance that rounding adds to each column.
    noise: np.ndarray


def dependent_sets(specimen: Specimen, names: Sequence[str], logs: bool) -> Iterator[list[str]]:
    """Sets of columns that may be tied by a sum or, in `logs`, by a product."""
    if len(names) < 2:
        return
    stride = -(-specimen.rows // _SEARCH_ROWS)
    # Totals come after their parts, so that each is written in the smallest of them.
    names = sorted(names, key=lambda name: abs(specimen.margins[name].mean))
    x = np.array([specimen.values[name][::stride] for name in names])
    columns = [specimen.rounded(name) for name in names]
    grids = np.array([0 if column.categorical else grid(column) for column in columns])
    single = np.array([column.dtype == "float32" for column in columns])
    if logs:
        x = np.abs(np.where(x == 0, np.nan, x))
    seen = ~np.isnan(x)
    counts = np.maximum(seen.sum(axis=1), 1)
    if logs:
        noise, x = grids**2 / 12 * np.where(seen, x**-2, 0).sum(axis=1) / counts + 1e-13 * single, np.log(x)
    centres = np.where(seen, x, 0).sum(axis=1) / counts
    x -= centres[:, None]
    variances = np.where(seen, x * x, 0).sum(axis=1) / counts + 1e-300
    if not logs:
        noise = grids**2 / 12 + 1e-13 * single * (centres**2 + variances)
    numbers = _Numbers(x / np.sqrt(variances)[:, None], noise / variances + 10 * _RIDGE)
    whole = seen.all(axis=0).sum() >= 2 * len(names) + _SPARE_ROWS
    for places in _exact_sets(numbers, np.arange(len(names))) if whole else _by_neighbourhood(numbers, seen):
        if 1 < len(places) <= 1 + (MOST_FACTORS if logs else MOST_PARTS):
            yield [names[place] for place in places]


def _covariance(z: np.ndarray) -> tuple[np.ndarray, int]:
    """In the rows that have every column."""
    z = z[:, ~np.isnan(z.sum(axis=0))]
    z = z - z.mean(axis=1, keepdims=True)
    covariance = z @ z.T / z.shape[1]
    return covariance + np.diag(_RIDGE * np.maximum(covariance.diagonal(), 1)), z.shape[1]


def _regress(
    covariance: np.ndarray, rows: int, sources: np.ndarray, target: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """Slopes, their standard errors, and the residual variance."""
    inverse = np.linalg.inv(covariance[np.ix_(sources, sources)])
    slopes = inverse @ covariance[sources, target]
    residual = max(covariance[target, target] - slopes @ covariance[sources, target], 0)
    return slopes, np.sqrt(np.abs(inverse.diagonal()) * residual / max(rows - len(sources), 1)), residual


def _exact_sets(numbers: _Numbers, places: np.ndarray) -> Iterator[np.ndarray]:
    """Each column that those before it explain to rounding, with the ones that it needs."""
    covariance, rows = _covariance(numbers.z[places])
    try:
        factor = np.linalg.cholesky(covariance)
    except np.linalg.LinAlgError:
        return
    variances, left = covariance.diagonal(), factor.diagonal() ** 2
    if not (close := left < _ROUNDING * variances).any():
        return
    close &= np.linalg.inv(factor) ** 2 @ numbers.noise[places] > 0.5
    basis = variances > 100 * _RIDGE
    for target in np.flatnonzero(close & basis).tolist():
        sources = np.flatnonzero(basis[:target])
        while len(sources):
            slopes, errors, residual = _regress(covariance, rows, sources, target)
            clarity = np.abs(slopes) / (errors + 1e-7)
            if clarity.min() > _CLEAR:
                if residual < 2 * (
                    slopes**2 @ numbers.noise[places[sources]] + numbers.noise[places[target]]
                ):
                    basis[target] = False
                    yield places[np.append(sources, target)]
                break
            # Half of the idle ones at a time, since a needed one may hide behind its near twin.
            sources = sources[clarity > np.median(clarity[clarity <= _CLEAR])]


def _by_neighbourhood(numbers: _Numbers, seen: np.ndarray) -> Iterator[np.ndarray]:
    """With few complete rows, look only among each suspect's closest columns."""
    filled, marks = np.nan_to_num(numbers.z).astype(np.float32), seen.astype(np.float32)
    squares = filled**2 @ marks.T + 1e-6
    spectrum, axes = np.linalg.eigh((filled @ filled.T / np.sqrt(squares * squares.T)).astype(np.float64))
    inverse = axes / np.maximum(np.abs(spectrum), 0.01) @ axes.T
    sizes, covered, fruitless = inverse.diagonal(), np.zeros(len(seen), bool), 0
    for target in np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes > 1 / _SUSPECT)].tolist():
        if covered[target] or fruitless > _MOST_FRUITLESS:
            continue
        ranked, found = np.argsort(-np.abs(inverse[target]) / np.sqrt(sizes), kind="stable"), []
        for _ in range(4):
            ranked = np.array(list(dict.fromkeys([target, *ranked.tolist()]))[: MOST_PARTS + 6])
            together = np.logical_and.accumulate(seen[ranked])
            ranked = ranked[together.sum(axis=1) >= 2 * np.arange(len(ranked)) + _SPARE_ROWS]
            if len(ranked) < 2 or (found := list(_exact_sets(numbers, np.sort(ranked)))):
                break
            if not len(ranked := _widened(numbers, filled, ranked)):
                break
        for places in found:
            covered[places] = True
            yield places
        fruitless += not covered[target]


def _widened(numbers: _Numbers, filled: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The columns that explain the first, and those that explain what is left. None if there are no such."""
    slopes, errors, _ = _regress(*_covariance(numbers.z[places]), np.arange(1, len(places)), 0)
    kept = places[np.append(True, np.abs(slopes) > 3 * errors)]
    if len(kept) < 2:
        return places[:0]
    slopes = _regress(*_covariance(numbers.z[kept]), np.arange(1, len(kept)), 0)[0]
    residuals = numbers.z[kept[0]] - slopes @ numbers.z[kept[1:]]
    rows = np.flatnonzero(~np.isnan(residuals))[:1000]
    residuals = residuals[rows] - residuals[rows].mean()
    others = filled[:, rows]
    links = np.abs(others @ residuals) / (np.linalg.norm(others, axis=1) * np.linalg.norm(residuals) + 1e-300)
    added = np.argsort(-links, kind="stable")[: min(np.count_nonzero(links * np.sqrt(len(rows)) > 4), 8)]
    return np.concatenate([kept, added]) if len(added) else added


def sum_labels(specimen: Specimen, names: list[str]) -> list[str]:
    """Ways to write the linear relation between these columns, the plainest first."""
    names = sorted(names, key=specimen.schema.positions.__getitem__)
    cells = specimen.complete(names)
    x = np.array([_as_numbers(specimen, name, cells[name]) for name in names])
    if x.shape[1] < len(names) + _SPARE_ROWS or not (spreads := x.std(axis=1)).all():
        return []
    centres, ranked = x.mean(axis=1), []
    grids = np.array([grid(specimen.rounded(name)) for name in names])
    covariance, rows = _covariance(x / spreads[:, None])
    for target, name in enumerate(names):
        sources = np.delete(np.arange(len(names)), target)
        slopes, errors, residual = _regress(covariance, rows, sources, target)
        # Rounding in a source flattens its slope a little.
        errors = (
            (errors + residual / np.maximum(np.abs(slopes), 1e-9) / 4 + 1e-9)
            * spreads[target]
            / spreads[sources]
        )
        slopes = slopes * spreads[target] / spreads[sources]
        for doubt in (4, 0.25):
            plain = np.array([_plainest(*each) for each in zip(slopes, doubt * errors, strict=True)])
            slack = doubt * spreads[target] * (np.sqrt(residual / rows) + 1e-9) + 1e-12 * abs(centres[target])
            # An error in a slope that is no round number shows in the constant.
            slack += np.abs((plain - slopes) * (np.abs(plain) != 1)) @ np.abs(centres[sources]) * (doubt > 1)
            constant = _shortest(
                centres[target] - plain @ centres[sources],
                slack + 0.1 * grids[target] * (doubt > 1),
            )
            if (plain == -1).all() and len(names) > 2:
                label = f"{' + '.join(map(quote, names))} == {spell(constant)}"
            else:
                terms = [(slope, quote(names[source])) for slope, source in zip(plain, sources, strict=True)]
                terms += [(constant, "")] * bool(constant)
                label = f"{quote(name)} == {_spell_sum(terms)}"
            if plain.all() and not specimen.schema[name].categorical:
                rank = (
                    doubt < 1,
                    # Rounding it would hide digits of its sources, which every observed row shows.
                    bool((np.abs(plain) == 1).all() and grids[target] > grids.min()),
                    _is_remainder(slopes, spreads, target),
                    int((plain < 0).sum()),
                    # A spike at zero survives in a column that is drawn, and not in one that is computed.
                    specimen.margins[name].quantile(0.05) == 0,
                    label.count(" / "),
                    len(label),
                    -specimen.margins[name].missing,
                )
                ranked.append((*rank, -target, label))
    return list(dict.fromkeys(each[-1] for each in sorted(ranked)))


def product_labels(specimen: Specimen, names: list[str]) -> list[str]:
    """Ways to write one of these columns as a product of whole powers of the rest."""
    names = sorted(names, key=specimen.schema.positions.__getitem__)
    x = np.array(list(specimen.complete(names).values()))
    if (x := x[:, x.all(axis=0)]).shape[1] < len(names) + _SPARE_ROWS:
        return []
    (covariance, rows), ranked = _covariance(np.log(np.abs(x))), []
    for target, name in enumerate(names):
        sources = np.delete(np.arange(len(names)), target)
        slopes = _regress(covariance, rows, sources, target)[0]
        powers = np.rint(slopes)
        whole = (np.abs(slopes - powers) < 0.15) & (powers != 0) & (np.abs(powers) <= _MOST_POWER)
        if not whole.all() or powers.tolist() == [1]:
            continue
        product = np.prod(x[sources] ** powers[:, None], axis=0)
        factor = x[target] @ product / (product @ product)
        residuals = (x[target] - factor * product) * product
        error = np.sqrt(residuals @ residuals) / (product @ product) + 1e-11 * abs(factor)
        spelt = [
            quote(names[each]) + f" ** {abs(power):.0f}" * int(abs(power) > 1)
            for each, power in zip(sources, powers, strict=True)
        ]
        above = " * ".join(each for each, power in zip(spelt, powers, strict=True) if power > 0)
        below = "".join(f" / {each}" for each, power in zip(spelt, powers, strict=True) if power < 0)
        remainder = _is_remainder(powers, np.sqrt(covariance.diagonal()), target)
        for place, doubt in enumerate((4 * error + 1e-3 * abs(factor), 4 * error, error / 4)):
            label = f"{quote(name)} == {_spell_sum([(_plainest(factor, doubt), above)])}{below}"
            ranked.append((place, remainder, int((powers < 0).sum()), len(label), -target, label))
    return list(dict.fromkeys(each[-1] for each in sorted(ranked)))


def _is_remainder(slopes: np.ndarray, spreads: np.ndarray, target: int) -> bool:
    """Whether the sources all but cancel. Small errors in their draws would then swamp the target."""
    return bool(np.linalg.norm(slopes * np.delete(spreads, target)) > _REMAINDER * spreads[target])


def _as_numbers(specimen: Specimen, name: str, working: np.ndarray) -> np.ndarray:
    column = specimen.schema[name]
    return working * label_spacing(column) + float(column.levels[0]) if column.categorical else working


def _shortest(number: float, slack: float) -> float:
    """The number with the fewest digits within `slack`."""
    candidates = (float(f"{number:.{digits}e}") for digits in range(12))
    return (
        0.0
        if abs(number) <= slack
        else next((each for each in candidates if abs(each - number) <= slack), number)
    )


def _plainest(number: float, slack: float) -> float:
    """As `_shortest`, unless one over a shorter number will do."""
    if not (direct := _shortest(number, slack)):
        return 0.0
    divisor = _shortest(1 / number, slack / number**2)
    return 1 / divisor if abs(divisor) > 1 and len(spell(divisor)) < len(spell(direct)) else direct


def _spell_sum(terms: list[tuple[float, str]]) -> str:
    """Each term is a coefficient and what it multiplies, if anything. Those that are added come first."""
    text = ""
    for coefficient, subject in sorted(terms, key=lambda term: term[0] < 0):
        size = abs(coefficient)
        divisor = spell(float(f"{1 / size:.12g}")) if size else "0"
        if not subject or size == 1:
            term = subject or spell(size)
        else:
            term = (
                f"{subject} / {divisor}" if len(divisor) < len(spell(size)) else f"{spell(size)} * {subject}"
            )
        text += (" - " if coefficient < 0 else " + ") + term
    return text[3:] if text[1] == "+" else "-" + text[3:]
