"""Which rules to try on all rows: those that are pinned, then those that the sample keeps."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from micefleet.grammar import parse_formula
from micefleet.planning.relations.arithmetic import dependent_sets, product_labels, sum_labels
from micefleet.planning.relations.categories import lookup_labels, one_hot_labels
from micefleet.planning.relations.labels import is_indicator, is_solvable, read_label, read_labels
from micefleet.planning.relations.orderings import order_labels
from micefleet.planning.relations.specimen import Specimen, rows_needed, with_slack
from micefleet.sampler.breaches import breaches, subject
from micefleet.sampler.plan import Relation, Rule
from micefleet.sampler.rules import grid
from micefleet.settings import Settings

#: In a wider table, the columns of a rule must lie within one such run. The runs overlap by half.
WINDOW = 256
# What rounding leaves over, as a share of each column's effect: for a plain sum, and for any other equation.
_BLURRED_SUM, _BLURRED = 0.1, 0.03
_PROBE_ROWS = 500


class Discovery:
    """Each rule is taken unless the user's settings or an earlier rule stand in its way."""

    def __init__(
        self, specimen: Specimen, settings: Settings, declared: Mapping[str, Rule], ids: Collection[str]
    ) -> None:
        """The `ids` of groups take part in no rule."""
        self._ids = ids
        self._specimen, self._schema, self._settings = specimen, specimen.schema, settings
        self._ignored = [set(each.columns) for each in read_labels(settings.ignore, self._schema, "ignore")]
        self._sources = {name: set(rule.sources) for name, rule in declared.items() if rule.sources}
        self._declared = declared
        self.taken: list[Relation] = []
        #: Pinned, but overruled.
        self.set_aside: list[Relation] = []
        # A model that the user shaped must draw its own column, and an analysis needs its terms drawn.
        self._shaped = {
            name
            for name, given in settings.columns.items()
            if given.method
            or given.predictors is not None
            or given.exclude
            or given.delta
            or given.censored
            or given.only_where
        } | _analysed(settings, list(declared))

    def pin(self) -> None:
        for relation in read_labels(self._settings.pin, self._schema, "pin"):
            if self._admits(relation):
                self._take(self._with_slack(relation))
            elif not any(set(relation.columns) == set(each.columns) for each in self.taken):
                self.set_aside.append(relation)

    def search(self) -> None:
        specimen, schema = self._specimen, self._schema
        names = [
            column.name
            for column in schema.modelled
            if len(specimen.margins[column.name].support) > 1
            and not (column.origin or self._declared[column.name].gate)
            and column.name
            and column.name not in self._ids
            and "`" not in column.name
        ]
        windows = [
            names[first : first + WINDOW] for first in range(0, max(len(names) - WINDOW // 2, 1), WINDOW // 2)
        ]
        for window in windows:
            self._search_equalities([name for name in window if name not in self._shaped])
        for window in windows:
            numbers = [name for name in window if not schema[name].categorical]
            self._take_all(order_labels(specimen, numbers, self._tied))

    def _search_equalities(self, names: Sequence[str]) -> None:
        specimen, schema = self._specimen, self._schema
        self._take_all(lookup_labels(specimen, [name for name in names if schema[name].categorical], names))
        self._take_all(one_hot_labels(specimen, [name for name in names if is_indicator(schema[name])]))
        numbers = [name for name in names if not schema[name].categorical]
        for members in dependent_sets(
            specimen, [name for name in numbers if schema[name].dtype[0] != "d"], True
        ):
            self._take_equation(members, product_labels)
        solvable = [name for name in names if numbers and is_solvable(schema[name])]
        for members in dependent_sets(specimen, solvable, False):
            if not set(members).isdisjoint(numbers):
                self._take_equation(members, sum_labels)

    def _take_all(self, labels: Iterable[str]) -> None:
        for label in labels:
            if self._admits(relation := read_label(label, self._schema)):
                self._take(relation)

    def _take_equation(self, members: list[str], spell: Callable[[Specimen, list[str]], list[str]]) -> None:
        """Among these columns or, if some of them cancel through an earlier equation, among the rest."""
        plain, roundabout = self._ways(spell(self._specimen, members))
        if self._take_best(plain) or not roundabout:
            return
        for earlier in self.taken[:]:
            if earlier.kind == "equation" and len(set(members) & set(earlier.columns)) > 1:
                rest = sorted(set(members) ^ set(earlier.columns))
                if self._take_best(self._ways(spell(self._specimen, rest))[0]):
                    return
        self._take_best(roundabout)

    def _ways(self, labels: Sequence[str]) -> tuple[list[Relation], list[Relation]]:
        """Those that are admitted: the plain ones, and those in which a column cancels."""
        plain, roundabout = list[Relation](), list[Relation]()
        for label in labels:
            if self._admits(relation := read_label(label, self._schema)):
                (roundabout if self._cancels(relation) else plain).append(relation)
        return plain, roundabout

    def _cancels(self, relation: Relation) -> bool:
        """Whether some equation would then seem to rest on a column that cannot move it."""
        equations = {each.columns[0]: each for each in (*self.taken, relation) if each.kind == "equation"}
        rows = slice(None, None, self._specimen.rows // _PROBE_ROWS + 1)

        def result(name: str, nudged: str = "") -> np.ndarray:
            if name in equations and (derive := equations[name].rule.derive):
                return derive.evaluate({each: result(each, nudged) for each in derive.columns})
            return self._specimen.values[name][rows] + (name == nudged) * self._specimen.margins[name].sd

        def leaves(name: str) -> list[str]:
            sources = equations[name].columns[1:] if name in equations else ()
            return [leaf for each in sources for leaf in leaves(each)] or [name]

        for name in equations:
            for twice in (leaf for leaf, count in Counter(leaves(name)).items() if count > 1):
                moves = np.abs(result(name, twice) - result(name))
                if (
                    len(moves := moves[np.isfinite(moves)])
                    and moves.max() < 1e-8 * self._specimen.margins[name].sd
                ):
                    return True
        return False

    def _take_best(self, ways: Sequence[Relation]) -> bool:
        """Of ways to write one equation, the first that holds closely, or else loosely."""
        best = None
        for relation in ways:
            if self._holds(relation := self._with_slack(relation)):
                best = best if best and relation.rule.loose else relation
                if not relation.rule.loose:
                    break
        if best:
            self._take(best)
        return bool(best)

    def _with_slack(self, relation: Relation) -> Relation:
        if relation.kind not in ("equation", "total"):
            return relation
        schema, values = self._specimen.part(relation.columns), self._specimen.complete(relation.columns)
        column, wanted = subject(relation, schema, values)
        return replace(relation, rule=with_slack(schema, column, relation.rule, values, wanted))

    def _holds(self, relation: Relation) -> bool:
        """Whether no row breaks an equation, and neither chance nor coarse rounding explains that."""
        schema, values = self._specimen.part(relation.columns), self._specimen.complete(relation.columns)
        (column, wanted), derive = subject(relation, schema, values), relation.rule.derive
        assert derive
        if breaches(relation, schema, values).any():
            return False
        counts = np.unique(values[relation.columns[0]], return_counts=True)[1]
        if len(wanted) - counts.max() < rows_needed(len(counts)) / len(derive.columns) ** 0.5:
            return False
        results = derive.evaluate(values)
        rows = np.flatnonzero(np.isfinite(results))
        error, effects, blurs = np.mean((results - wanted)[rows] ** 2), [], []
        for name in derive.columns:
            nudge = 1e-3 * self._specimen.margins[name].sd
            slopes = (derive.evaluate(values | {name: values[name] + nudge}) - results)[rows] / nudge
            effects.append(np.mean(slopes**2) * values[name].var())
            blurs.append(np.mean(slopes**2) * grid(schema[name]) ** 2 / 12)
        plain = len(effects) > 1 and not {"*", "/"} & set(relation.label.split())
        if not error <= (_BLURRED_SUM if plain else _BLURRED) ** 2 * min(effects):
            return False
        if not relation.rule.loose:
            return True
        own = grid(column) ** 2 / 12 * (relation.kind == "equation")
        # Two columns that were rounded alike would agree exactly.
        twins = len(blurs) == 1 and np.isclose(blurs[0], own, rtol=0.05)
        # A source whose rounding would leave far more than is left was not rounded.
        explained = own + sum(blur for blur in blurs if blur < 4 * error)
        return not twins and error <= explained * (1 + 4 / len(rows) ** 0.5)

    def _admits(self, relation: Relation) -> bool:
        columns = set(relation.columns)
        if columns in self._ignored or any(self._declared[name].gate for name in columns):
            return False
        if any(columns == set(each.columns) for each in self.taken) or not columns.isdisjoint(self._ids):
            return False
        if relation.kind == "order":
            return not any((given := self._settings.column(name)).delta or given.censored for name in columns)
        derived = {"one_hot": columns, "total": set()}.get(relation.kind, {relation.columns[0]})
        fixed = any(
            name in self._sources or (self._declared[name].bounded and relation.kind == "lookup")
            for name in derived
        )
        return (
            not fixed
            and columns.isdisjoint(self._shaped)
            and derived.isdisjoint(self._upstream(columns - derived))
        )

    def _upstream(self, names: set[str]) -> set[str]:
        found = set(names)
        while new := {source for name in found for source in self._sources.get(name, ())} - found:
            found |= new
        return found

    def _tied(self, first: str, second: str) -> bool:
        """Whether two columns meet in an equation, or the user has ordered them."""
        if first in self._declared[second].limits or second in self._declared[first].limits:
            return True
        own, other = self._upstream({first}), self._upstream({second})
        groups = [*(self._upstream({name}) for name in self._sources), *self._ignored]
        return any(own & group and other & group for group in groups)

    def _take(self, relation: Relation) -> None:
        self.taken.append(relation)
        if relation.kind == "one_hot":
            self._sources |= {name: {relation.label} for name in relation.columns}
        elif relation.kind == "total":
            self._sources[relation.label] = set(relation.columns)
        elif relation.kind != "order":
            self._sources[relation.columns[0]] = set(relation.columns[1:])


def _analysed(settings: Settings, names: list[str]) -> set[str]:
    """The outcome of a declared analysis, and the columns inside its interactions, powers and splines."""
    if not settings.analysis:
        return set()
    formula = parse_formula(settings.analysis.formula)
    products = formula.predictor.expand(names)
    curved = [each for each in products if len(each) > 1 or (each and each[0].node.operation != "column")]
    return {
        *formula.outcome_columns,
        *(name for each in curved for factor in each for name in factor.node.columns),
    }
