"""Confirm rules on all rows, and turn them into columns' rules."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np

from micefleet.design.expressions import Expression, Values
from micefleet.grammar import Node, quote
from micefleet.notes import Note
from micefleet.planning.choices import bind_fit_where, bind_rules, sources_first
from micefleet.planning.relations.categories import Pairs
from micefleet.planning.relations.discovery import Discovery
from micefleet.planning.relations.labels import read_labels
from micefleet.planning.relations.specimen import Specimen, with_slack
from micefleet.planning.rows import ObservedRows, Sample
from micefleet.sampler.block import hidden_values
from micefleet.sampler.breaches import breaches, broken_note, constant_column
from micefleet.sampler.plan import Relation, Rule
from micefleet.schema import Column, Margin, Schema
from micefleet.settings import Settings


@dataclass
class Ruled:
    """A table with the rules that were declared, pinned and found."""

    schema: Schema
    margins: dict[str, Margin]
    rules: dict[str, Rule]
    #: Made when first asked for. It has the hidden columns too.
    specimen: Callable[[], Specimen]
    #: The derived columns that may have observed cells.
    recorded: set[str] = field(default_factory=set)
    relations: list[Relation] = field(default_factory=list)
    hidden: dict[str, Expression] = field(default_factory=dict)
    notes: list[tuple[str, Note]] = field(default_factory=list)
    _claimed: set[str] = field(default_factory=set)

    def round_like_observed(self, names: Sequence[str]) -> None:
        rounded = {name: self.specimen().rounded(name) for name in names}
        self.schema = replace(
            self.schema, columns=tuple(rounded.get(each.name, each) for each in self.schema.columns)
        )

    def claim(self, name: str) -> str:
        """A name like this one for a hidden column or a view, which nothing else has."""
        name = name.replace("`", "")
        while name in self.schema or name in self._claimed:
            name += "'"
        self._claimed.add(name)
        return name

    def ordered_pairs(self) -> list[tuple[str, ...]]:
        """Those that were found, and those in which the user bounded one column by another as it stands."""
        pairs = [relation.columns for relation in self.relations if relation.kind == "order"]
        for name, rule in self.rules.items():
            for bound, direction in ((rule.low, -1), (rule.high, 1)):
                if bound and [bound.text.strip()] == list(map(quote, bound.columns)):
                    pairs.append((name, *bound.columns)[::direction])
        return [
            pair
            for pair in dict.fromkeys(pairs)
            if not any(
                self.rules[name].gate or self.schema[name].categorical or self.schema[name].origin
                for name in pair
            )
        ]

    def amend(self, name: str, **changes: Any) -> None:
        self.rules[name] = replace(self.rules[name], **changes)


def adopt_rules(
    schema: Schema,
    margins: Mapping[str, Margin],
    settings: Settings,
    rows: ObservedRows,
    sample: Callable[[], Sample],
    every_column: bool,
    ids: Sequence[str] = (),
) -> Ruled:
    fit_where = bind_fit_where(schema, settings)

    @cache
    def specimen() -> Specimen:
        return Specimen(schema, margins, _fittable(fit_where, sample().values))

    ruled = Ruled(schema, dict(margins), bind_rules(schema, settings), specimen)
    ruled.recorded = {name for name, margin in margins.items() if margin.observed or every_column}
    _mark_declared_equations(ruled)
    _adopt_relations(ruled, settings, rows, every_column, ids)
    _close_orders(ruled)
    return ruled


def _adopt_relations(
    ruled: Ruled, settings: Settings, rows: ObservedRows, every_column: bool, ids: Sequence[str]
) -> None:
    schema, specimen = ruled.schema, ruled.specimen
    fit_where = bind_fit_where(schema, settings)
    searching, pinned = "rules" in settings.discover, read_labels(settings.pin, schema, "pin")
    if not (searching or pinned) or len(schema.modelled) < 2:
        return
    discovery = Discovery(specimen(), settings, ruled.rules, ids)
    with np.errstate(all="ignore"):
        discovery.pin()
        if searching and specimen().rows:
            discovery.search()
    for relation in discovery.set_aside:
        text = f"the pinned rule {relation.label} gives way to other settings or rules"
        ruled.notes.append((relation.columns[0], Note("rule_set_aside", text, {"label": relation.label})))
    if not (candidates := sorted(discovery.taken, key=lambda each: each.label)):
        return
    involved = specimen().part(dict.fromkeys(name for each in candidates for name in each.columns))
    totals = rows.total(partial(_tally, candidates, involved, fit_where))
    for relation, tally in zip(candidates, totals, strict=True):
        relation, fitted, broken = _concluded(relation, schema, *tally)
        if not fitted or any(each.label == relation.label for each in pinned):
            _adopt(ruled, relation, tally, every_column)
            name, label = relation.columns[0], relation.label
            ruled.notes.append((name, Note("rule", f"keeps the rule {label}", {"label": label})))
            ruled.notes += [(name, broken_note(label, broken))] * bool(broken)
    ruled.rules = sources_first(ruled.rules)
    if ruled.hidden:
        values = {**specimen().values, **hidden_values(ruled.hidden, specimen().values)}
        ruled.specimen = cache(partial(Specimen, ruled.schema, ruled.margins, values))


def _fittable(fit_where: Expression | None, values: Values) -> Values:
    if not fit_where:
        return values
    chosen = np.broadcast_to(fit_where.evaluate(values) == 1, len(next(iter(values.values()))))
    return {name: cells[chosen] for name, cells in values.items()}


def _mark_declared_equations(ruled: Ruled) -> None:
    for name, rule in list(ruled.rules.items()):
        column = ruled.schema[name]
        if rule.derive and rule.derive.smooth and not column.categorical and name in ruled.recorded:
            rule = replace(rule, equation=True)
            if ruled.margins[name].observed:
                values = ruled.specimen().complete((name, *rule.sources))
                rule = with_slack(ruled.schema, column, rule, values, values[name])
            ruled.rules[name] = rule


def _tally(
    candidates: Sequence[Relation], schema: Schema, fit_where: Expression | None, values: Values, start: int
) -> tuple[Any, ...]:
    """For each rule, what the rows that models learn from say, and what all rows do."""
    fittable = _fittable(fit_where, values)

    def of(relation: Relation, values: Values) -> Any:
        if relation.kind == "lookup":
            return Pairs.of(values[relation.columns[1]], values[relation.columns[0]])
        counts = [int(np.count_nonzero(breaches(relation, schema, values)))]
        if relation.kind == "one_hot":
            codes = np.nan_to_num(_which(relation, schema).evaluate(values), nan=len(relation.columns))
            counts += np.bincount(codes.astype(np.intp), minlength=len(relation.columns) + 1).tolist()
        return np.array(counts)

    return tuple((own := of(each, fittable), of(each, values) if fit_where else own) for each in candidates)


def _concluded(relation: Relation, schema: Schema, fitted: Any, every: Any) -> tuple[Relation, int, int]:
    """The rule with any table that it needs, and the rows that break it: of those fitted on, and of all."""
    if relation.kind != "lookup":
        return relation, int(fitted[0]), int(every[0])
    source = relation.columns[1]
    entries = fitted.entries(len(schema[source].levels))
    rule = Rule(Expression.lookup(relation.label, source, entries), lookup=True)
    first, second = (
        int(each.counts @ (np.abs(entries[each.levels] - each.values) > 0)) for each in (fitted, every)
    )
    return replace(relation, rule=rule), first, second


def _which(relation: Relation, schema: Schema) -> Expression:
    indicators = (
        Expression.of(Node("column", value=name), name, schema).program for name in relation.columns
    )
    return Expression.working(relation.label, Node("which", tuple(indicators)))


def _adopt(ruled: Ruled, relation: Relation, tally: Any, every_column: bool) -> None:
    ruled.relations.append(relation)
    (name, *others), rule = relation.columns, relation.rule
    if relation.kind == "order":
        ruled.amend(name, below=(*ruled.rules[name].below, *others))
    elif relation.kind == "lookup":
        assert rule.derive
        unknown = np.isnan(rule.derive.entries[ruled.margins[others[0]].counts > 0]).any()
        ruled.amend(name, derive=rule.derive, lookup=True, partial=bool(unknown or every_column))
    elif relation.kind == "one_hot":
        counts, missing = tally[1][1:-1], int(tally[1][-1])
        support = np.flatnonzero(tally[0][1:-1]).astype(np.float64)
        quantiles = np.searchsorted(counts.cumsum(), np.linspace(0, 1, 201) * counts.sum()).astype(np.float64)
        margin = Margin(
            int(counts.sum()), missing, quantiles.mean(), quantiles.std(), quantiles, support, counts
        )
        column = Column(relation.label, "nominal", "int16", missing, relation.columns)
        hidden = _hide(ruled, column, margin, _which(relation, ruled.schema), Rule())
        for place, each in enumerate(relation.columns):
            on = ruled.schema[each].levels.index(1)
            entries = np.where(np.arange(len(counts)) == place, on, 1.0 - on)
            ruled.amend(each, derive=Expression.lookup(relation.label, hidden, entries), lookup=True)
    else:
        ruled.round_like_observed(relation.columns)
        assert rule.derive
        if relation.kind == "total":
            total = np.array([relation.total])
            margin = Margin(
                ruled.schema.rows, 0, relation.total, 0.0, total.repeat(2), total, np.empty(0, np.int64)
            )
            formula = Expression.working(relation.label, Node("literal", value=relation.total))
            _hide(ruled, constant_column(relation, ruled.schema), margin, formula, rule)
        else:
            # A ratio has no value where it divides by zero, and then the column needs a model.
            zero = any(ruled.margins[each].support[0] <= 0 for each in rule.derive.divisors)
            partial = bool(rule.derive.divisors) and (zero or every_column)
            ruled.amend(name, derive=rule.derive, equation=True, loose=rule.loose, partial=partial)


def _hide(ruled: Ruled, column: Column, margin: Margin, formula: Expression, rule: Rule) -> str:
    name = ruled.claim(column.name)
    ruled.schema = replace(ruled.schema, columns=(*ruled.schema.columns, replace(column, name=name)))
    ruled.margins[name], ruled.hidden[name], ruled.rules[name] = margin, formula, rule
    ruled.recorded.add(name)
    return name


def _close_orders(ruled: Ruled) -> None:
    """If a <= b <= c, then c bounds a too, which matters while b has no value yet."""
    for lesser, greater in ruled.ordered_pairs():
        # A declared bound holds from both sides, and so limits a column that is solved for.
        if not (ruled.rules[lesser].derive or ruled.rules[greater].derive):
            ruled.amend(lesser, below=(*ruled.rules[lesser].below, greater))
    nearest = {name: rule.below for name, rule in ruled.rules.items() if rule.below}
    for name in nearest:
        reached = dict.fromkeys(nearest[name])
        while new := [each for other in reached for each in nearest.get(other, ()) if each not in reached]:
            reached |= dict.fromkeys(new)
        reached.pop(name, None)
        ruled.amend(name, below=tuple(reached))
        for other in reached:
            ruled.amend(other, above=(*ruled.rules[other].above, name))
