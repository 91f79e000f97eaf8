"""What becomes of the columns of a grouped table."""

from dataclasses import replace

from micefleet.planning.relations.adoption import Ruled
from micefleet.sampler.groups import Grouping


def with_rules(grouping: Grouping, ruled: Ruled) -> Grouping:
    """A column that a rule computes follows its sources. A hidden one is constant if its sources are."""
    constant = dict(grouping.constant)
    for name, formula in ruled.hidden.items():
        if formula.columns and all(each in constant for each in formula.columns):
            constant[name] = max(constant[each] for each in formula.columns)
    # An equation is solved row by row.
    solved = {name for rule in ruled.rules.values() if rule.equation for name in rule.sources}
    free = (name for name in constant if not (ruled.rules[name].derive or name in solved))
    return replace(grouping, constant={name: constant[name] for name in free})
