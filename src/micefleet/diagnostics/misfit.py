"""Warning signs in how each column's model fits a sample of its rows.

A sign must be both large, since everything is significant in a big table, and beyond chance, allowing
for the number of comparisons, since everything is large in a small one.
"""

from collections.abc import Iterator
from functools import cached_property
from statistics import NormalDist

import numpy as np

from micefleet.diagnostics.convergence import f_quantile
from micefleet.diagnostics.evidence import Evidence, spread
from micefleet.diagnostics.signs import listed
from micefleet.grammar import quote
from micefleet.methods import Cases, method_named
from micefleet.notes import Note
from micefleet.numerics.matrix import Matrix
from micefleet.sampler.block import Current, is_gap

#: The rows to check each model on. Wide tables use fewer, to keep within `_WORK` cells in all.
CHECKED_ROWS = 20_000
_FEWEST_ROWS = 1_000
_WORK = 50_000_000
_ALARM = 0.001
_BINS = 8
# The share of residual variance that a missed term must explain.
_MISSED = 0.02
# By how much an observed share must differ from the fitted one, overall and within a group.
_OVERALL, _IN_GROUP = 0.02, 0.06
_MOST_CROSSED = 30
_CERTAIN = 0.999
# So few distinct values gain nothing from a spline over a level each.
_FEW_VALUES = 10


class Misfit:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence, self.plan, self.sample = evidence, evidence.plan, evidence.sample
        fits = [(evidence.coefficients(name), draw) for name, draw in evidence.draws.items()]
        self.comparisons = max(sum(len(draw.slots) if fit is None else fit.size for fit, draw in fits), 1)
        self.rows = min(max(_WORK // self.comparisons, _FEWEST_ROWS), CHECKED_ROWS)
        self.z = -NormalDist().inv_cdf(_ALARM / self.comparisons / _BINS)

    @cached_property
    def groups(self) -> dict[str, np.ndarray]:
        """For each column that can be grouped by, each row's level or quantile bin. Gaps come last."""
        groups = {}
        for column in self.plan.table.modelled:
            values, size = Current(self.sample)[column.name], len(column.levels)
            if not column.categorical:
                # Each tail has a bin of its own, since that is where curves part from lines.
                edges = self.plan.margins[column.name].quantile([0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95])
                codes = np.searchsorted(edges, values) + np.searchsorted(edges, values, "right")
                groups[column.name] = np.where(np.isnan(values), 2 * _BINS, codes).astype(np.uint8)
            elif size < 255:
                groups[column.name] = np.nan_to_num(values, nan=size).astype(np.uint8)
        return groups

    def signs(self, name: str) -> Iterator[Note]:
        draw, step = self.evidence.draws[name], self.plan.steps[name]
        if "shrunk" in draw.events:
            return
        method, cases = (
            method_named(draw.method),
            self.sample.cases(name, draw.slots, completed=step.compatible),
        )
        cases = cases.subset(spread(len(cases.rows), self.rows))
        if len(draw.codes):
            # Since the fit, a gate may have opened on a level that the model never saw.
            cases = cases.subset(np.flatnonzero(np.isin(cases.y, draw.codes)))
        if len(cases.rows) < 10:
            return
        if (chances := method.fitted_chances(cases.matrix, draw)) is not None:
            yield from self._level_signs(name, cases, chances, method.ordered)
        elif (means := method.fitted_means(cases.matrix, step.target, draw)) is not None:
            residuals = (cases.y - means)[None]
            # What an exact fit leaves is rounding.
            if residuals.std() > 0.01 * cases.y.std() > 0:
                yield from self._missed_terms(name, cases, residuals / residuals.std())

    def _level_signs(self, name: str, cases: Cases, chances: np.ndarray, ordinal: bool) -> Iterator[Note]:
        seen = cases.y == self.evidence.draws[name].codes[:, None]
        residuals, separation = seen - chances, self._separation(name, cases, seen, chances, ordinal)
        if separation:
            cause, values = separation
            yield Note(
                "separation",
                f"separation, as {cause}, so the prior and not the data sets the slopes; "
                "use only_where or derive if this is a rule, else exclude the predictor or merge levels",
                values,
            )
        yield from self._extremes(name)
        if separation:
            return
        # The mean rank bends with a missed curve, but hardly with a breach of proportional odds.
        missed = list(
            self._missed_terms(
                name,
                cases,
                (np.arange(len(chances)) @ residuals)[None] if ordinal else residuals[len(chances) == 2 :],
            )
        )
        yield from missed
        yield from self._shares(name, cases, seen, chances, [] if missed else self.evidence.predictors(name))

    def _separation(
        self, name: str, cases: Cases, seen: np.ndarray, chances: np.ndarray, ordinal: bool
    ) -> tuple[str, dict[str, str]] | None:
        codes, levels = self.evidence.draws[name].codes, seen.argmax(axis=0)
        for other in self.evidence.predictors(name):
            if not self.plan.schema[other].categorical or other not in self.groups:
                continue
            # A model with a drawn slope may itself have put a row in the empty cell.
            known = ~is_gap(self.sample.observed.values[other][cases.rows])
            cells = self.groups[other][cases.rows[known]].astype(np.intp) * len(seen) + levels[known]
            table = np.bincount(cells, minlength=255 * len(seen)).reshape(-1, len(seen))
            sizes, shares = table.sum(axis=1, keepdims=True), table.sum(axis=0) / max(known.sum(), 1)
            if ordinal:
                # A slope runs away only if a whole group is at one end of the scale.
                surprise = np.where(table == sizes, -sizes * np.log(shares + 1e-12), 0)
                surprise[:, 1:-1] = 0
            else:
                surprise = np.where(table == 0, -sizes * np.log(1 + 1e-12 - shares), 0)
            if surprise.max() > np.log(1e5 * self.comparisons):
                group, level = np.unravel_index(surprise.argmax(), surprise.shape)
                label, where = self.evidence.label(name, codes[level]), self.evidence.label(other, int(group))
                return (
                    f"it is {'always' if ordinal else 'never'} {label!r} where {other!r} is {where!r}",
                    {"level": label, "predictor": other, "group": where},
                )
        if self.plan.steps[name].effects:
            # They were drawn in the light of these very levels.
            return None
        for code, own, chance in zip(codes, seen, chances, strict=True):
            if min(own.sum(), (~own).sum()) >= 10 and len(cases.matrix.slots) > 1:
                outranked = np.searchsorted(np.sort(chance[~own]), chance[own]).mean() / (~own).sum()
                if outranked > _CERTAIN:
                    slot = self.evidence.draws[name].slots[self.evidence.strongest(name)[0]]
                    label, chief = self.evidence.label(name, code), self.evidence.slot_names[slot]
                    return (
                        f"the predictors, chiefly {chief}, tell level {label!r} from the rest almost "
                        "without error",
                        {"level": label, "predictor": self.evidence.slot_sources[slot][0]},
                    )
        return None

    def _extremes(self, name: str) -> Iterator[Note]:
        draw, counts = self.evidence.draws[name], self.plan.margins[name].counts
        rows = self.evidence.drawn_rows(name)
        if len(rows) < 10 or self.plan.steps[name].effects:
            return
        matrix = Matrix(self.sample.x, rows[spread(len(rows), self.rows)], draw.slots)
        chances = method_named(draw.method).fitted_chances(matrix, draw)
        assert chances is not None
        doubt = 1 - chances.max(axis=0)
        # Where one level is nearly universal, near certainty is no news.
        share = np.mean(doubt < min(1 - _CERTAIN, 0.01 * (1 - counts.max() / counts.sum())))
        if share > 0.2:
            yield Note(
                "extreme_probabilities",
                f"fitted probabilities are extreme (over {_CERTAIN:.1%}) in {share:.0%} of its gaps; "
                "check for a predictor that gives it away, or for gaps unlike any observed row",
                {"share": float(share)},
            )

    def _shares(
        self, name: str, cases: Cases, seen: np.ndarray, chances: np.ndarray, predictors: list[str]
    ) -> Iterator[Note]:
        """The overall disagreement, or else the worst within a group."""
        codes, residuals = self.evidence.draws[name].codes, seen - chances
        variances, worst, sign = np.maximum(chances * (1 - chances), np.square(residuals)), 0.0, None
        for other in [None, *(other for other in predictors if other in self.groups)]:
            groups = np.zeros(len(cases.rows), np.intp) if other is None else self._groups(other, cases)
            sizes = np.bincount(groups).clip(min=1)
            gaps, noise = _sums(groups, residuals) / sizes, np.sqrt(_sums(groups, variances)) / sizes
            excess = np.abs(gaps) - self.z * noise - (_OVERALL if other is None else _IN_GROUP)
            excess[:, sizes < 30] = 0
            if excess.max() <= worst:
                continue
            worst, (level, group) = excess.max(), np.unravel_index(excess.argmax(), excess.shape)
            share, label = float(seen[level, groups == group].mean()), self.evidence.label(name, codes[level])
            fitted = share - float(gaps[level, group])
            cause = f"the observed share of level {label!r} is {share:.0%} but the fitted one {fitted:.0%}"
            values = {"level": label, "observed": share, "fitted": fitted}
            remedy = "use polyreg if it is ordinal, or add the missing terms to its predictors"
            if other is None:
                yield Note("level_shares", f"{cause}; {remedy}", values)
                return
            categorical = self.plan.schema[other].categorical and group < len(self.plan.schema[other].levels)
            where = (
                repr(self.evidence.label(other, int(group)))
                if categorical
                else ("low", "middling", "high")[min(group // 5, 2)]
            )
            sign = Note(
                "group_shares",
                f"where {other!r} is {where}, {cause}; {remedy}",
                values | {"predictor": other},
            )
        if sign:
            yield sign

    def _groups(self, other: str, cases: Cases) -> np.ndarray:
        return self.groups[other].take(cases.rows).astype(np.intp)

    def _missed_terms(self, name: str, cases: Cases, residuals: np.ndarray) -> Iterator[Note]:
        """`residuals` has shape (outcomes, rows)."""
        residuals = residuals - residuals.mean(axis=1, keepdims=True)
        squares = np.square(residuals)
        totals, curved = squares.sum(axis=1) + 1e-300, {}
        for other in self.evidence.predictors(name):
            if self.plan.schema[other].categorical:
                continue
            groups = self._groups(other, cases)
            sizes = np.bincount(groups)
            weights = 1 / sizes.clip(min=1)
            explained = np.square(_sums(groups, residuals)) @ weights
            if (explained > _MISSED * totals).any():
                # Weighted by the variance in each bin, so that unequal spread is not taken for a curve.
                noise = _sums(groups, squares) * weights
                chance = noise.sum(axis=1)
                freedom = chance**2 / (np.square(noise).sum(axis=1) + 1e-300) + 1e-9
                real = explained > chance * [f_quantile(self.z, each, np.inf) for each in freedom.clip(min=1)]
                if (share := ((explained - chance) / totals * real).max()) > _MISSED:
                    curved[other] = share
        worst = sorted(curved, key=lambda other: -curved[other])
        if coded := [other for other in worst if self._acts_as_codes(other, cases, residuals)]:
            yield Note(
                "group_codes",
                f"its model takes {listed(map(repr, coded))} for a quantity, but the values act as groups, "
                f"worth at least {curved[coded[0]]:.0%} of the residual variance; set the kind of "
                f"{coded[0]!r} to nominal, or to ordinal if its values have an order, or list it in groups",
                {"columns": coded, "share": float(curved[coded[0]])},
            )
        if smooth := [other for other in worst if other not in coded]:
            predictors = [".", f"bs({quote(smooth[0])}, df=5)"]
            yield Note(
                "curvature",
                f"its model misses curvature, a nonlinear effect of {listed(map(repr, smooth))}, worth "
                f"{curved[smooth[0]]:.0%} of the residual variance; set its predictors to {predictors}",
                {"columns": smooth, "share": float(curved[smooth[0]]), "predictors": predictors},
            )
        if not curved:
            yield from self._interaction(name, cases, residuals)

    def _acts_as_codes(self, other: str, cases: Cases, residuals: np.ndarray) -> bool:
        """Whether a number has few values, or neighbouring ones differ in effect as distant ones do."""
        if len(self.plan.margins[other].support) <= _FEW_VALUES:
            return True
        values = self.sample.observed.values[other][cases.rows]
        known = ~np.isnan(values)
        _, groups, sizes = np.unique(values[known], return_inverse=True, return_counts=True)
        if len(sizes) < 3 or len(sizes) > known.sum() / 2:
            return False
        means = _sums(groups, residuals[:, known]) / sizes
        within = np.square(residuals[:, known] - means[:, groups]).sum() / (len(groups) - len(sizes))
        weights = 1 / (1 / sizes[1:] + 1 / sizes[:-1])
        # Both are the variance of the values' effects if those are independent. On a curve the first is 0.
        jumps = np.square(np.diff(means)).sum(axis=0) @ weights - within * len(weights)
        between = (np.square(means).sum(axis=0) @ sizes - within * len(sizes)) / len(groups)
        chance = self.z * within * (3 * len(weights)) ** 0.5
        return bool(jumps > chance and jumps / (2 * weights.sum()) > 0.3 * between)

    def _interaction(self, name: str, cases: Cases, residuals: np.ndarray) -> Iterator[Note]:
        slots, all_sources = self.evidence.draws[name].slots, self.evidence.slot_sources
        places = [at for at in self.evidence.strongest(name) if len(all_sources[slots[at]]) == 1][
            :_MOST_CROSSED
        ]
        if len(places) < 2:
            return
        # Clipped, so that no outlier decides.
        x = cases.matrix.dense()[:, places].clip(-4, 4)
        x -= x.mean(axis=0)
        x2, sources = x * x, [all_sources[slot] for slot in slots[places]]
        variation = x2.T @ x2 - np.square(x.T @ x) / len(x) + 1e-6
        apart = np.array([[first != second for first in sources] for second in sources])
        best, pair = _MISSED, None
        for residual in residuals.astype(np.float32):
            moments = np.square((x.T * residual) @ x)
            real = apart & (moments > (self.z + 1) ** 2 * ((x2.T * residual**2) @ x2))
            shares = real * moments / variation / (residual @ residual + 1e-30)
            if shares.max() > best:
                best, pair = shares.max(), np.unravel_index(shares.argmax(), shares.shape)
        if pair:
            first, second = (sources[place][0] for place in pair)
            predictors = [".", f"{quote(first)}:{quote(second)}"]
            yield Note(
                "interaction",
                f"its model misses an interaction of {first!r} and {second!r} worth {best:.0%} of the "
                f"residual variance; set its predictors to {predictors}",
                {"columns": [first, second], "share": float(best), "predictors": predictors},
            )


def _sums(groups: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.array([np.bincount(groups, row) for row in rows])
