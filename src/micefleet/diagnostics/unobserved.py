"""Warning signs in the pattern of gaps: links that no row shows, so that no model can learn them."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from micefleet.diagnostics.evidence import FEWEST_SHOWN, Evidence, spread
from micefleet.diagnostics.signs import listed
from micefleet.grammar import quote
from micefleet.notes import Note
from micefleet.sampler.block import is_gap
from micefleet.schema import Label

# The chance that gaps which fall at random raise a sign anywhere in the table.
_ALARM = 0.001
# So many rows show most levels, which spares a look at the rest.
_GLANCE = 500
# Of the gaps, the share and number beyond the observed range of a predictor that are worth a finding.
_BEYOND, _FEWEST_BEYOND = 0.1, 20


def _literal(label: Label) -> str:
    """Empty if there is none. The grammar has two kinds of quote, and no escapes."""
    if not isinstance(label, str):
        return repr(label)
    return next((mark + label + mark for mark in "'\"" if mark not in label), "")


class Unobserved:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence, self.plan, self.values = evidence, evidence.plan, evidence.sample.observed.values
        self.rows = len(evidence.sample.x)

    @cached_property
    def _level_rows(self) -> dict[str, np.ndarray]:
        """For each category, the sample's rows at each level. Held-out rows may well be all gaps."""
        held_out = self.plan.fit_where.columns if self.plan.fit_where else ()
        return {
            column.name: self._count(column.name, slice(None))
            for column in self.plan.table.modelled
            if column.categorical and column.name not in held_out
        }

    def _count(self, category: str, rows: np.ndarray | slice) -> np.ndarray:
        codes = self.values[category][rows].astype(np.intp)
        return np.bincount(codes + 1, minlength=len(self.plan.schema[category].levels) + 1)[1:]

    @cached_property
    def _comparisons(self) -> int:
        return max(len(self.plan.column_steps) * sum(map(len, self._level_rows.values())), 1)

    def levels(self, name: str) -> dict[str, np.ndarray]:
        """By category, the codes at which a column is imputed and, beyond chance, never observed."""
        seen, drawn = np.flatnonzero(~is_gap(self.values[name])), self.evidence.drawn_rows(name)
        if not len(seen) or not len(drawn):
            return {}
        # A gate on a column that follows this one would be a cycle.
        barred, found = {name, *self.plan.column_steps[name].downstream}, {}
        glance, share = seen[spread(len(seen), _GLANCE)], len(drawn) / (len(drawn) + len(seen))
        fewest = max(np.log(_ALARM / self._comparisons) / np.log(share), FEWEST_SHOWN)
        for category, sizes in self._level_rows.items():
            empty = (sizes >= fewest) & (sizes <= self.rows - len(seen))
            if category in barred or not empty.any() or self._count(category, glance)[empty].all():
                continue
            observed, filled = self._count(category, seen), self._count(category, drawn)
            empty = (observed == 0) & (filled >= FEWEST_SHOWN)
            # Where the category is itself unknown in the observed rows, they may be of any level.
            if observed.sum() >= FEWEST_SHOWN and empty.any():
                known_share = filled.sum() / (filled.sum() + observed.sum())
                if known_share ** filled[empty].max() < _ALARM / self._comparisons:
                    found[category] = np.flatnonzero(empty)
        return found

    def signs(self, name: str, levels: dict[str, np.ndarray]) -> Iterator[Note]:
        if levels:
            widest = max(levels, key=lambda category: self._level_rows[category][levels[category]].sum())
            yield self._never_at_level(name, widest, levels[widest])
        yield from self._beyond_range(name)
        if partners := self._strangers(name):
            yield Note(
                "never_together",
                f"it is never observed together with {listed(map(repr, partners))}, so no row shows how they "
                "are related, and their imputed link is arbitrary; collect rows that have both, or else "
                "exclude each from the other's predictors and do not analyse them together",
                {"columns": partners},
            )

    def _beyond_range(self, name: str) -> Iterator[Note]:
        seen, drawn = ~is_gap(self.values[name]), self.evidence.drawn_rows(name)
        if len(drawn) < _FEWEST_BEYOND:
            return
        shares = {}
        for other in self.evidence.predictors(name):
            if other not in self.plan.table or self.plan.schema[other].categorical:
                continue
            known, cells = self.values[other][seen], self.values[other][drawn]
            if len(known := known[~np.isnan(known)]):
                beyond = np.count_nonzero((cells < known.min()) | (cells > known.max()))
                # By chance, 2 / n of the gaps lie beyond n observed rows.
                if beyond > max(_FEWEST_BEYOND, (_BEYOND + 10 / len(known)) * len(drawn)):
                    shares[other] = beyond / len(drawn)
        if shares:
            other = max(shares, key=shares.__getitem__)
            yield Note(
                "beyond_range",
                f"{shares[other]:.0%} of its gaps lie at values of {other!r} beyond any where it was "
                "observed, so no row shows how its model goes on there; if it does not apply there, set its "
                "only_where, and otherwise leave those rows out of the analysis or try a delta",
                {"predictor": other, "share": shares[other]},
            )

    def _never_at_level(self, name: str, category: str, codes: np.ndarray) -> Note:
        labels = [self.plan.schema[category].levels[code] for code in codes]
        gate, present = self._condition(category, codes), self.plan.rules[name].gate
        if gate and present:
            gate = f"({present.text}) and {gate}"
        remedy = f"set its only_where to {gate!r}" if gate else "rename so that only_where can say so"
        how, otherwise = "from other rows", f"list {category!r} in groups, or collect some rows that have it"
        if self.plan.grouping and category in self.plan.grouping.keyed:
            how, otherwise = "as for a new group", "nothing is amiss"
        return Note(
            "never_at_level",
            f"it is never observed where {category!r} is {listed(map(repr, labels))}, yet it was filled "
            f"there {how}; if it does not apply there, {remedy}, and otherwise {otherwise}",
            {"predictor": category, "levels": labels, "only_where": gate},
        )

    def _condition(self, category: str, barred: np.ndarray) -> str | None:
        """An expression for the other levels that names no rare one, if the grammar can spell any."""
        levels, counts = self.plan.schema[category].levels, self.plan.margins[category].counts
        rest = np.setdiff1d(np.flatnonzero(counts), barred)
        ways = [("not in [{}]", barred), ("in [{}]", rest)]
        for form, codes in [("== {}", rest), *ways] if len(rest) == 1 else ways:
            spelt = [_literal(levels[code]) for code in codes]
            if all(spelt) and counts[codes].min() >= FEWEST_SHOWN and "`" not in category:
                return f"{quote(category)} {form.format(', '.join(spelt))}"
        return None

    @cached_property
    def _seen(self) -> dict[str, np.ndarray]:
        return {name: np.packbits(~is_gap(self.values[name])) for name in self.plan.column_steps}

    def _strangers(self, name: str) -> list[str]:
        """The predictors that are imputed in all of a column's observed rows to which they apply."""
        margins, table_rows, found = self.plan.margins, self.plan.schema.rows, []
        for other in self.evidence.predictors(name):
            if other not in self.plan.column_steps or margins[other].observed > margins[name].missing:
                continue
            # A sample can miss an overlap that is merely rare.
            expected = self.rows * margins[name].observed * margins[other].observed / table_rows**2
            if (self.rows < table_rows and expected < 10) or (self._seen[name] & self._seen[other]).any():
                continue
            if not is_gap(self.values[name][self.evidence.drawn_rows(other)]).all():
                found.append(other)
        return found
