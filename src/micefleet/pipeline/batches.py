"""Some new rows, in the form in which frozen models fill them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from micefleet.notes import Note
from micefleet.pipeline.calendar_shift import moments
from micefleet.pipeline.models import Models
from micefleet.planning.choices import rebind_rules
from micefleet.sampler.frozen import FrozenChain, NewRows
from micefleet.sampler.plan import Plan
from micefleet.schema import Schema


@dataclass(frozen=True)
class Batch:
    models: Models
    plan: Plan
    rows: NewRows
    shift: float

    @classmethod
    def of(
        cls,
        models: Models,
        schema: Schema,
        identities: np.ndarray,
        values: Mapping[str, np.ndarray],
        shift: float,
    ) -> Batch:
        """`values` has the working values and the keys of groups. `shift` is from `calendar_shift`."""
        plan, kept = _keeping_labels(models, schema)
        seen = without_unseen(models, schema, values) | {name: values[name] for name in kept}
        seen |= {name: values[name] - shift for name in moments(schema) if shift}
        return cls(models, plan, NewRows(plan, identities, seen), shift)

    def fill(self, chain: int) -> dict[str, np.ndarray]:
        """The value in each of `rows.gaps`. Chains past the last take its models, and other noise."""
        saved = self.models.chains[min(chain, len(self.models.chains) - 1)]
        imputed = FrozenChain(self.plan, chain, saved).fill(self.rows)
        moved = imputed.keys() & moments(self.plan.table) if self.shift else ()
        return imputed | {name: imputed[name] + self.shift for name in moved}


def without_model(plan: Plan) -> dict[str, Note]:
    return {name: note for name, notes in plan.notes.items() for note in notes if note.code == "no_model"}


def unseen_levels(models: Models, name: str, levels: int) -> np.ndarray:
    """For each level, whether no training row had it."""
    counts, rule = models.margins[name].counts, models.plan.rules[name]
    unseen = np.ones(levels, bool)
    unseen[: len(counts)] = (counts == 0) & (np.arange(len(counts)) != rule.otherwise) & (not rule.computes)
    return unseen


def without_unseen(models: Models, schema: Schema, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """With gaps for the levels that training never saw, since no model knows what they mean."""
    known = dict(values)
    for name, unseen in _with_unseen(models, schema).items():
        known[name] = np.where(np.isin(values[name], np.flatnonzero(unseen)), np.nan, values[name])
    return known


def _with_unseen(models: Models, schema: Schema) -> dict[str, np.ndarray]:
    every = {c.name: unseen_levels(models, c.name, len(c.levels)) for c in schema.modelled if c.categorical}
    return {name: unseen for name, unseen in every.items() if unseen.any()}


def _keeping_labels(models: Models, schema: Schema) -> tuple[Plan, set[str]]:
    """The columns that keep their unseen levels, since a rule must judge the real label, and a plan for that.

    To the models those are the reference level, as they are in a column that has no model to fill it.
    """
    plan = models.plan
    ruling = {name for rule in plan.rules.values() for name in (*rule.sources, *rule.limits)}
    ruling |= {*without_model(plan), *(name for name, rule in plan.rules.items() if rule.gate)}
    if not (kept := ruling.intersection(_with_unseen(models, schema))):
        return plan, kept
    columns = tuple(schema[each.name] if each.name in kept else each for each in plan.schema.columns)
    rules = rebind_rules(plan.rules, replace(plan.schema, columns=columns), models.spec.settings)
    return replace(plan, rules=rules), kept
