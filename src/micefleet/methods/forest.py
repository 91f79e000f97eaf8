"""Boosted trees, which find interactions and curves without being told."""

from importlib.metadata import version
from importlib.util import find_spec

import numpy as np

from micefleet.errors import InputError
from micefleet.methods.base import Cases, Draw, Method, Recipients, Record, Target, Training
from micefleet.methods.pmm import donor_pool, match
from micefleet.methods.sample import any_value, count_rows, fall_back
from micefleet.numerics import trees
from micefleet.numerics.matching import bootstrap
from micefleet.numerics.matrix import Matrix
from micefleet.numerics.noise import pick_levels

_FEWEST_ROWS = 20
#: A nominal column's commonest levels get trees of their own, and the rest share one set.
MOST_CLASSES = 32
_MOST_ROUNDS = 120
# Boosting ends after this many rounds that each take less than this share off the out-of-bag loss.
_PATIENCE, _PROGRESS = 3, 0.002
_PARAMETERS = {
    "learning_rate": 0.25,
    "max_depth": 7,
    "max_bin": 63,
    "bin_construct_sample_cnt": 4_000,
    "feature_pre_filter": False,
    "lambda_l2": 5.0,
    "use_missing": False,
    "metric": "none",
    "num_threads": 1,
    "deterministic": True,
    "force_row_wise": True,
    "verbosity": -1,
}


class Forest(Method):
    """Fit LightGBM's trees to a bootstrap of each group of blocks, and draw from the rows that it left out.

    1. Fit a linear model to the bootstrap. Its scores start the boosting and serve as predictors, so the
       trees only have to learn what is not a straight line.
    2. Add trees until the loss on the rows left out stops falling.
    3. Match each recipient to one of those rows by its score, as `pmm` does. The trees never saw these
       donors, so their spread is that of true errors. A nominal column draws from softmax probabilities.
    """

    name = "forest"
    kinds = ("continuous", "count", "datetime", "binary", "ordinal", "nominal")
    uses_donors = True
    flexible = True

    def __init__(self) -> None:
        if find_spec("lightgbm") is None:
            raise InputError(
                "The method forest needs LightGBM; install micefleet[forest], or choose another."
            )
        self._versions = {"lightgbm": version("lightgbm")}

    def fit(self, training: Training) -> Draw:
        if len(training.slots) == 1:
            return fall_back(training, "there is no predictor for trees to split on")
        if (rows := training.total(count_rows)) < _FEWEST_ROWS:
            return fall_back(training, f"{rows} rows are too few for trees")
        return Draw(self.name, training.slots, rows, versions=self._versions)

    def donate(self, cases: Cases, draw: Draw, key: int) -> tuple[np.ndarray, ...]:
        kept, counts = bootstrap(np.arange(len(cases.matrix), dtype=np.int32), key)
        copies = np.zeros(len(cases.matrix), np.int8)
        copies[kept] = counts
        return cases.matrix.dense(), cases.y, copies

    def pool(self, donations: tuple[np.ndarray, ...], target: Target, draw: Draw, key: int) -> Record:
        x, values, copies = donations
        inside = copies > 0
        if min(inside.sum(), (~inside).sum()) < 2 or np.ptp(values[inside]) == 0:
            return {"values": values.repeat(copies)}
        matrix, rows = Matrix.of(x), np.flatnonzero(inside)
        if target.column.kind == "nominal":
            y, pool = _classes(values, copies)
            pool["linear"] = _discriminants(matrix[rows], y[rows], copies[rows])
        else:
            y = (values - target.centre) / target.scale
            pool = {"linear": _regression(matrix[rows], y[rows], copies[rows])}
        features, scores = _start(matrix, x, pool)
        pool["trees"], held_out = _boost(features, scores, y, copies)
        if target.column.kind == "nominal":
            return pool
        sigma, copies = float(np.std(y[~inside] - held_out[0])), np.ones(held_out.size, np.int8)
        donors = donor_pool(held_out[0].astype(np.float32), copies, values[~inside], sigma)
        return pool | donors | {"sigma": sigma}

    def probabilities(self, recipients: Recipients, draw: Draw, pool: Record) -> np.ndarray | None:
        if "codes" not in pool or len(pool["rest"]):
            return None
        chances = np.zeros((len(recipients.target.column.levels), len(recipients.matrix)))
        chances[pool["codes"]] = _softmax(_scores(recipients.matrix, pool))
        return chances

    def fill(self, recipients: Recipients, draw: Draw, pool: Record) -> np.ndarray:
        if "trees" not in pool:
            return any_value(recipients, pool["values"])
        scores = _scores(recipients.matrix, pool)
        if "codes" not in pool:
            return match(recipients, scores[0].astype(np.float32), pool["sigma"], pool)
        picked, codes = pick_levels(_softmax(scores), recipients.noise.uniform()), pool["codes"]
        return np.where(
            picked < len(codes), codes.take(picked, mode="clip"), any_value(recipients, pool["rest"])
        )


def _classes(values: np.ndarray, copies: np.ndarray) -> tuple[np.ndarray, Record]:
    """Each row's class, which is -1 for a level outside the bootstrap, and the levels of the classes."""
    counts = np.bincount(values, copies)
    present = np.count_nonzero(counts)
    codes = np.argsort(-counts, kind="stable")[: present if present <= MOST_CLASSES else MOST_CLASSES - 1]
    classes = np.where(counts > 0, len(codes), -1)
    classes[codes] = np.arange(len(codes))
    y = classes[values]
    return y, {"codes": codes, "rest": values.repeat(copies * (y == len(codes)))}


def _ridged(gram: np.ndarray) -> np.ndarray:
    """Slopes are shrunk by about a row each, and much more as they near the rows in number."""
    slopes = len(gram) - 1
    return gram + np.diag([0.0] + [1 + slopes**2 / gram[0, 0]] * slopes)


def _regression(matrix: Matrix, y: np.ndarray, copies: np.ndarray) -> np.ndarray:
    return np.linalg.solve(_ridged(matrix.gram(copies)), matrix.weighted_sums((y * copies)[None])[0])[None]


def _discriminants(matrix: Matrix, y: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """Log odds of each class if the predictors were normal within classes, with one covariance."""
    sums = matrix.weighted_sums((y == np.arange(y.max() + 1)[:, None]) * copies)
    counts, gram = sums[:, :1], _ridged(matrix.gram(copies))
    grand, rows = gram[0, 1:] / gram[0, 0], gram[0, 0]
    within = (gram[1:, 1:] - (sums[:, 1:] / counts).T @ sums[:, 1:]) / rows
    # Classes that a predictor separates would get infinite slopes; the trees can add what this takes away.
    within += 0.01 * np.diag(gram.diagonal()[1:] / rows - grand**2)
    # The mean of a class with few rows for its predictors is mostly noise.
    offsets = (sums[:, 1:] - counts * grand) / (counts + len(grand))
    slopes = np.linalg.solve(within, offsets.T).T
    return np.column_stack(
        [np.log(counts[:, 0] / rows) - (slopes * (grand + offsets / 2)).sum(axis=1), slopes]
    )


def _start(matrix: Matrix, x: np.ndarray, pool: Record) -> tuple[np.ndarray, np.ndarray]:
    """The trees' predictors, and the linear scores that they add to."""
    scores = matrix.scores(pool["linear"]).astype(np.float64)
    return np.concatenate([x[:, 1:], scores.T], axis=1, dtype=np.float32), scores


def _scores(matrix: Matrix, pool: Record) -> np.ndarray:
    features, scores = _start(matrix, matrix.dense(), pool)
    trees.add_scores(pool["trees"], features, scores)
    return scores


def _softmax(scores: np.ndarray) -> np.ndarray:
    weights = np.exp(scores - scores.max(axis=0))
    return weights / weights.sum(axis=0)


def _loss(scores: np.ndarray, y: np.ndarray) -> float:
    if len(scores) == 1:
        return float(((y - scores[0]) ** 2).sum())
    return float(-np.log(_softmax(scores)[y, np.arange(len(y))] + 1e-12).sum())


def _boost(
    features: np.ndarray, scores: np.ndarray, y: np.ndarray, copies: np.ndarray
) -> tuple[trees.Trees, np.ndarray]:
    """The trees, and the scores of the rows left out."""
    import lightgbm

    classes, inside = len(scores), copies > 0
    outside, rows = ~inside & (y >= 0) if classes > 1 else ~inside, int(inside.sum())
    parameters = _PARAMETERS | {
        "objective": "multiclass" if classes > 1 else "regression",
        "num_class": classes,
        "num_leaves": int(np.clip(rows**0.5 / 4, 4, 48)),
        "min_data_in_leaf": int(np.clip(rows // 25, 3, 20)),
    }
    start, weights = scores[:, inside].T.squeeze(), copies[inside].astype(np.float32)
    cases = lightgbm.Dataset(features[inside], y[inside], weight=weights, init_score=start, params=parameters)
    booster = lightgbm.Booster(parameters, cases)
    held, reached, truth = features[outside], np.ascontiguousarray(scores[:, outside]), y[outside]
    least, best, rounds, idle = _loss(reached, truth), reached.copy(), 0, 0
    for number in range(_MOST_ROUNDS):
        if idle == _PATIENCE or booster.update():
            break
        trees.add_scores(trees.from_lightgbm(booster.model_to_string(1, number)), held, reached)
        idle = 0 if (loss := _loss(reached, truth)) < (1 - _PROGRESS) * least else idle + 1
        if loss < least:
            least, best, rounds = loss, reached.copy(), number + 1
    return trees.from_lightgbm(booster.model_to_string(rounds) if rounds else ""), best
