"""How columns of ids stand to each other: nested, or crossed."""

from collections.abc import Mapping, Sequence
from itertools import combinations, permutations

import numpy as np

from micefleet.design.expressions import Values
from micefleet.errors import InputError
from micefleet.planning.groups.candidates import Candidate, candidates
from micefleet.planning.groups.evidence import Evidence
from micefleet.planning.groups.sample import Quota, estimated_groups, take
from micefleet.planning.rows import ObservedRows, sample_size
from micefleet.sampler.groups import Grouping
from micefleet.schema import Margin, Schema
from micefleet.settings import Settings

# So many candidates get a sample of their own, whose groups are thinned so that it has enough.
_MOST_SAMPLED, _FEWEST_ROWS, _GROUPS = 10, 20, 200
# The sample of rows can judge a column if it has so many rows to a value.
_SCREENED_ROWS = 3
# An inner id that lies in one outer group this often names one thing, which has sometimes moved.
_SELDOM_MOVES = 0.8
_FORMS = ("carried", "serial", "labels", "number", "category")


class _Samples:
    """For each of some columns, a sample of its whole groups, with the keys of all."""

    def __init__(
        self, schema: Schema, settings: Settings, rows: ObservedRows, names: Sequence[str], tests: int
    ) -> None:
        size, without = sample_size(schema), settings.groups or ()
        if size == schema.rows:
            whole = take([Quota((), size, (size,))], rows, tuple(names))[0].values
            self.of = dict.fromkeys(names, Evidence(schema, settings, whole, tests, without))
        else:
            quotas = [
                Quota(
                    (name,),
                    size,
                    (max(size // min(len(schema[name].levels) or _GROUPS, _GROUPS), _FEWEST_ROWS),),
                )
                for name in names
            ]
            self.of = {
                name: Evidence(schema, settings, sample.values, tests, without)
                for name, sample in zip(names, take(quotas, rows, tuple(names)), strict=True)
            }

    def within(self, name: str, other: str) -> bool:
        return self.of[name].share_within(name, other) == 1

    def count(self, name: str) -> float:
        return estimated_groups(self.of[name].keys(name))

    def both(self, *names: str) -> list[Evidence]:
        """A sample shows only its own column's groups whole, so which tells most depends on their sizes."""
        return list(dict.fromkeys(self.of[name] for name in names))

    def arranged(self, ids: Sequence[str], crossed: str | None) -> Grouping:
        """Of two that cross, blocks are dealt by the one with more groups."""
        if crossed and len(ids) == 1:
            *ids, crossed = sorted((*ids, crossed), key=lambda name: -self.count(name))
        return Grouping(tuple(ids), (), crossed=crossed)


def declared_levels(schema: Schema, settings: Settings, rows: ObservedRows) -> Grouping:
    if len(names := settings.groups or ()) < 2:
        return Grouping(names, ())
    samples, listed = _Samples(schema, settings, rows, names, 1), ", ".join(map(repr, names))
    nested = [(outer, inner) for outer, inner in permutations(names, 2) if samples.within(inner, outer)]
    for outer, inner in nested:
        if (inner, outer) in nested:
            raise InputError(
                f"Columns {outer!r} and {inner!r} name the same groups; list one of them in groups."
            )
    if len(nested) == 3:
        raise InputError(f"The groups {listed} are three nested levels, but two is the most; leave one out.")
    nested = nested or [pair for each in combinations(names, 2) if (pair := _numbered_within(samples, *each))]
    if not nested and len(names) == 3:
        raise InputError(f"The groups {listed} all cross each other, but only one may cross; leave one out.")
    ids = nested[0] if nested else names[:1]
    return samples.arranged(ids, next((name for name in names if name not in ids), None))


def _numbered_within(samples: _Samples, outer: str, inner: str) -> tuple[str, str] | None:
    """The two as nested levels, if the ids of one start afresh in each group of the other."""
    both = samples.both(outer, inner)
    moves = max(samples.of[inner].share_within(inner, outer), samples.of[outer].share_within(outer, inner))
    if moves >= _SELDOM_MOVES or all(each.rows < 1.2 * each.groups(outer, inner).max() for each in both):
        return None
    if not any(each.has_effect(inner, outer) for each in both):
        return outer, inner
    return None if any(each.has_effect(outer, inner) for each in both) else (inner, outer)


def found_levels(
    schema: Schema, margins: Mapping[str, Margin], settings: Settings, rows: ObservedRows, values: Values
) -> Grouping:
    """The strongest candidate, then each that adds to those before it and fits beside them."""
    tried = list(candidates(schema, margins, settings, values))
    screen = Evidence(schema, settings, values, len(tried))
    left = [each for each in tried if not _can_screen(screen, each) or screen.strength(each, {})]
    if not (left := sorted(left, key=lambda each: _FORMS.index(each.form))[:_MOST_SAMPLED]):
        return Grouping((), ())
    samples = _Samples(schema, settings, rows, [each.name for each in left], len(tried))
    strengths = {each: samples.of[each.name].strength(each, {}) for each in left}
    ids: list[str] = []
    crossed = None
    for candidate in sorted(filter(strengths.get, left), key=lambda each: -strengths[each]):
        name, chosen = candidate.name, [*ids, *filter(None, [crossed])]
        holds = {other: samples.within(other, name) for other in chosen}
        inside = [other for other in chosen if samples.within(name, other)]
        if any(holds[other] for other in inside):
            continue
        if not ids:
            ids = [name]
        elif not any(each.strength(candidate, holds) for each in samples.both(name, *chosen)):
            continue
        elif len(ids) == 1 and (partner := next((o for o in chosen if holds[o] or o in inside), None)):
            ids = [name, partner] if holds[partner] else [partner, name]
            crossed = next((other for other in chosen if other != partner), None)
        elif not (crossed or inside or holds[ids[0]] or candidate.form == "category"):
            crossed = name
    # Blocks are dealt by the column with most groups, and only one other can cross it.
    if crossed and samples.count(crossed) > samples.count(ids[-1]):
        ids = ids[-1:]
    return samples.arranged(ids, crossed)


def _can_screen(screen: Evidence, candidate: Candidate) -> bool:
    if candidate.form == "carried":
        return False
    if candidate.form == "category" or screen.rows == screen.schema.rows:
        return True
    return _SCREENED_ROWS * len(np.unique(screen.values[candidate.name])) <= screen.rows
