"""Regression trees as plain arrays, which a store can hold and which score without LightGBM."""

import numpy as np

from micefleet.numerics.jit import kernel

#: Arrays by name. Each tree's nodes lie end to end, and a leaf is a node that leads to itself.
Trees = dict[str, np.ndarray]
_TILE = 128


def from_lightgbm(model: str) -> Trees:
    """The trees in the text of a model that has only numeric splits."""
    features, thresholds, children, values, roots, depths = [], [], [], [], [0], []
    for text in model.partition("end of trees")[0].split("\nTree=")[1:]:
        tree = {key: cells.split() for key, _, cells in (line.partition("=") for line in text.splitlines())}
        leaves = len(tree["leaf_value"])
        splits = leaves - 1
        # LightGBM numbers leaves downwards from -1.
        links = np.array([tree["left_child"], tree["right_child"]], np.int64).T.reshape(splits, 2)
        links = np.where(links < 0, splits + ~links, links)
        depth = [0] * (splits + leaves)
        for node, (left, right) in enumerate(links.tolist()):
            depth[left] = depth[right] = depth[node] + 1
        features += [*tree["split_feature"], *"0" * leaves]
        thresholds += [*tree["threshold"], *"0" * leaves]
        values += [*"0" * splits, *tree["leaf_value"]]
        children.append(roots[-1] + np.concatenate([links.ravel(), np.arange(splits, len(depth)).repeat(2)]))
        roots.append(roots[-1] + len(depth))
        depths.append(max(depth))
    return {
        "features": np.array(features, np.uint32),
        "thresholds": np.array(thresholds, np.float64),
        "children": np.concatenate([np.empty(0, np.int64), *children]).astype(np.uint32),
        "values": np.array(values, np.float64),
        "roots": np.array(roots[:-1], np.uint32),
        "depths": np.array(depths, np.int64),
    }


def add_scores(trees: Trees, x: np.ndarray, scores: np.ndarray) -> None:
    """Add the trees' values for the rows of `x` to `scores`, shape (outputs, rows). Trees take turns."""
    parts = (trees[name] for name in ("features", "thresholds", "children", "values", "roots", "depths"))
    _add_scores(np.ascontiguousarray(x), *parts, scores, np.empty(_TILE, np.uint32))


@kernel
def _add_scores(
    x: np.ndarray,
    features: np.ndarray,
    thresholds: np.ndarray,
    children: np.ndarray,
    values: np.ndarray,
    roots: np.ndarray,
    depths: np.ndarray,
    scores: np.ndarray,
    nodes: np.ndarray,
) -> None:
    # A tile of rows goes down a level at a time, so that no branch depends on the data.
    for first in range(0, len(x), _TILE):
        tile = x[first : first + _TILE]
        for tree in range(len(roots)):
            nodes[: len(tile)] = roots[tree]
            for _ in range(depths[tree]):
                for row in range(len(tile)):
                    node = nodes[row]
                    right = tile[row, features[node]] > thresholds[node]
                    nodes[row] = children[np.uint64(2 * node + right)]
            own = scores[tree % len(scores), first:]
            for row in range(len(tile)):
                own[row] += values[nodes[row]]
