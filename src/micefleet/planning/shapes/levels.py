"""Whether a nominal column is better matched than modelled, and whether within another's levels."""

import numpy as np

from micefleet.methods import Cases
from micefleet.methods.scores import discriminants
from micefleet.numerics import neighbours
from micefleet.planning.shapes import labels
from micefleet.planning.shapes.labels import Part, Shape

# In the share of held-out rows whose level a draw gets right.
_BETTER = 0.04
_BEYOND_CHANCE = 4
_DONORS = 5
_MOST_TRIED = 3
_HELD_OUT = 3_000


def matching_shapes(cases: Cases, levels: int, others: dict[str, np.ndarray], modelled: bool) -> set[Shape]:
    """Try each way on held-out rows. `others` has the level codes of categories, from 1, in the same rows."""
    y, count = cases.y.astype(np.intp), len(cases.rows)
    # The same shuffle for any table, since rows come in the input's order.
    order = np.random.default_rng(0).permutation(count)
    held, kept = np.split(order, [min(count // 4, _HELD_OUT)])
    known = cases.subset(np.sort(kept))
    weights = discriminants(
        known.matrix.gram(), known.matrix.level_sums(known.y, levels), neighbours.MOST_SCORES
    )
    scores = cases.matrix.scores(weights).T if len(weights) else np.zeros((count, 1), np.float32)
    uniforms = np.random.default_rng(1).random(len(held))

    def hits(strata: np.ndarray | None, counts: np.ndarray) -> np.ndarray:
        cells = neighbours.points(scores, strata)
        return (
            y[kept[neighbours.pick(neighbours.grow(cells[kept]), cells[held], counts, uniforms)]] == y[held]
        )

    plain = hits(None, np.full(len(held), _DONORS))
    shapes: set[Shape] = set()
    best = _modelled_hits(scores, y, kept, held, levels) if modelled else plain
    if _is_better(plain, best):
        shapes, best = {labels.MATCHED}, plain
    for name in sorted(others, key=lambda name: -_agreement(others[name], y))[:_MOST_TRIED]:
        sizes = np.bincount(others[name][kept], minlength=others[name].max() + 1)[others[name][held]]
        within = np.where(sizes > 0, hits(others[name], sizes.clip(1, _DONORS)), plain)
        if _is_better(within, best):
            shapes, best = {(Part(labels.WITHIN, name),)}, within
    return shapes


def _is_better(hits: np.ndarray, others: np.ndarray) -> bool:
    """A small gain is large if the draws are seldom right, or seldom wrong."""
    gains, usual = hits.astype(float) - others, float(others.mean())
    least = min(_BETTER, 2 * usual, (1 - usual) / 2)
    return bool(gains.mean() > max(least, _BEYOND_CHANCE * gains.std() / len(gains) ** 0.5))


def _agreement(strata: np.ndarray, y: np.ndarray) -> float:
    """How often a row has the level of the row before it in its stratum."""
    order = np.argsort(strata, kind="stable")
    return float(((np.diff(strata[order]) == 0) & (np.diff(y[order]) == 0)).mean())


def _modelled_hits(
    scores: np.ndarray, y: np.ndarray, kept: np.ndarray, held: np.ndarray, levels: int
) -> np.ndarray:
    """The chance of the right level under discriminant analysis, which stands in for a multinomial fit."""
    counts = np.bincount(y[kept], minlength=levels)
    means = (
        np.array([np.bincount(y[kept], score, levels) for score in scores[kept].T]).T
        / counts.clip(1)[:, None]
    )
    within = scores[kept] - means[y[kept]]
    slopes = means @ np.linalg.pinv(within.T @ within / len(kept) + 1e-9 * np.eye(scores.shape[1]))
    logits = scores[held] @ slopes.T - (slopes * means).sum(axis=1) / 2 + np.log(counts + 1e-9)
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return odds[np.arange(len(held)), y[held]] / odds.sum(axis=1)
