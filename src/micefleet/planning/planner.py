"""From the schema, margins and settings to a plan."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from micefleet.design.fields import Design, Field, Indicators, number_field
from micefleet.design.terms import Term, code_terms
from micefleet.errors import InputError
from micefleet.grammar import Product, parse_formula, parse_predictor
from micefleet.limits import MAX_DESIGN_WIDTH
from micefleet.methods import Target, method_named
from micefleet.methods.levels import MOST_PARAMETERS, LevelMethod
from micefleet.planning.choices import DEFAULT_METHODS, bind_fit_where, bind_rules, named_method
from micefleet.planning.encoding import MOST_INDICATORS, Encoder, has_many_levels
from micefleet.planning.survey import Findings, Survey, level_means_field
from micefleet.sampler.plan import Plan, Step
from micefleet.schema import Margin, Schema
from micefleet.settings import Settings

# A value this many times the usual range from the median would decide any fit by itself.
_WILD = 1e6
_BASES = ("bs", "cr", "poly")


class Planner:
    """With `every_column`, complete columns get a model too, as filling new rows needs."""

    def __init__(
        self, schema: Schema, margins: Mapping[str, Margin], settings: Settings, every_column: bool = False
    ) -> None:
        self.schema, self.margins, self.settings = schema, dict(margins), settings
        self.rules = bind_rules(schema, settings)
        self.encoder = Encoder(schema, margins, self.rules)
        self.names = [column.name for column in schema.modelled]
        self.targets = [
            name
            for name in self.names
            if (every_column or margins[name].missing) and not self.rules[name].derive
        ]
        for name in self.targets:
            if not len(margins[name].support):
                raise InputError(
                    f"Column {name!r} has no observed value to learn from; "
                    "widen fit_where or narrow reimpute, or set its kind to id."
                )
        self.fields: list[Field] = []
        self._numbers: dict[object, int] = {}
        self.notes: dict[str, list[str]] = {}

    def survey(self) -> Survey:
        return Survey.of(
            self.encoder,
            self.targets,
            self.settings.max_predictors,
            bind_fit_where(self.schema, self.settings),
        )

    def plan(self, findings: Findings, blocks: int) -> Plan:
        self.own = {
            name: self._add(name, field) for name in self.names if (field := self.encoder.column(name))
        }
        self.level_means = {
            (each["factor"], each["target"]): self._add(
                (each["factor"], each["target"]), level_means_field(each)
            )
            for each in findings.get("level_means", [])
        }
        self.selected = findings.get("selected", {})
        analysis = self.settings.analysis
        outcome, compatible = self._analysis() if analysis else (None, set())
        predictors = {
            name: self._predictors(name) for name in dict.fromkeys([*self.targets, *filter(None, [outcome])])
        }
        methods = {name: self._method(name, predictors[name]) for name in self.targets}
        outcome_method = "logreg" if analysis and analysis.family == "binomial" else "norm"
        responses = {name: self._response(name, methods.get(name, outcome_method)) for name in predictors}
        design = Design(tuple(self.fields))
        if design.firsts[-1] > MAX_DESIGN_WIDTH:
            raise InputError(
                f"The models need {design.firsts[-1]:,} design columns, over the limit of "
                f"{MAX_DESIGN_WIDTH:,}; merge levels, or set unneeded columns to kind id."
            )

        readers: dict[str, list[int]] = {name: [] for name in self.names}
        for number, field in enumerate(self.fields):
            for source in field.sources:
                readers[source].append(number)

        def read_by(names: Iterable[str]) -> set[int]:
            return {number for name in names for number in readers[name]}

        def step(name: str, method: str, unfilled: set[int]) -> Step:
            column, downstream, response = self.schema[name], self._downstream(name), responses[name]
            target = Target(
                column,
                self.margins[name],
                method,
                bool(named_method(column, self.settings)),
                delta=self.settings.column(name).delta,
            )
            if response is not None:
                slot = design.firsts[response]
                target = replace(
                    target, slot=slot, centre=float(design.centres[slot]), scale=float(design.scales[slot])
                )
            changed = {name, *downstream}
            guards = tuple(
                other for other in self._restricted if other != name and self._guards(other, changed)
            )
            # The start knows no analysis yet, so it may use the outcome like any other column.
            start = design.slots(number for number in predictors[name] if number not in unfilled)
            barred = (
                read_by([outcome, *self._downstream(outcome)]) if outcome and name in compatible else set()
            )
            slots = design.slots(number for number in predictors[name] if number not in barred)
            return Step(
                target, slots, start, downstream, tuple(sorted(read_by(changed))), guards, name in compatible
            )

        start_order = self._ordered(sorted(self.targets, key=lambda name: self.margins[name].missing))
        steps, unfilled = {}, set()
        for name in reversed(start_order):
            unfilled |= read_by(
                [name, *(other for other in self._downstream(name) if self.margins[other].missing)]
            )
            steps[name] = step(name, methods[name], unfilled)
        first = [name for name in self.settings.visit_order if name in steps]
        return Plan(
            self.schema,
            self.margins,
            design,
            self.rules,
            {name: steps[name] for name in self._ordered([*first, *self.targets])},
            start_order,
            self.settings.seed,
            blocks,
            step(outcome, outcome_method, set()) if outcome else None,
            bind_fit_where(self.schema, self.settings),
            self._fences(),
            {name: "; ".join(notes) for name, notes in self.notes.items()},
        )

    def _add(self, key: object, field: Field) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self.fields)
            self.fields.append(field)
        return self._numbers[key]

    def _note(self, name: str, note: str) -> None:
        self.notes.setdefault(name, []).append(note)

    @cached_property
    def _restricted(self) -> list[str]:
        """The columns that have rules, sources first."""
        return [name for name, rule in self.rules.items() if rule.derive or rule.gate or rule.bounded]

    def _downstream(self, name: str) -> tuple[str, ...]:
        changed = [name]
        for other in self._restricted:
            if any(source in changed for source in self.rules[other].sources):
                changed.append(other)
        return tuple(changed[1:])

    def _guards(self, other: str, changed: set[str]) -> bool:
        rule = self.rules[other]
        gated = rule.gate and changed.intersection(rule.gate.columns)
        return bool(
            gated or changed.intersection(rule.limits) or (rule.derive and rule.bounded and other in changed)
        )

    def _ordered(self, wanted: Sequence[str]) -> tuple[str, ...]:
        """As wanted, but with each gate before the columns that it opens."""
        order: dict[str, None] = {}

        def place(name: str) -> None:
            if name not in order:
                for source in self.rules[name].sources:
                    place(source)
                order[name] = None

        for name in wanted:
            place(name)
        targets = set(wanted)
        return tuple(name for name in order if name in targets)

    @cached_property
    def _analysis_products(self) -> list[Product]:
        if not self.settings.analysis:
            return []
        formula = parse_formula(self.settings.analysis.formula)
        others = [name for name in self.names if name not in formula.response.node.columns]
        return list(filter(None, formula.predictor.expand(others)))

    def _analysis(self) -> tuple[str, set[str]]:
        """The outcome, and the columns that act on it in other than a straight line."""
        assert self.settings.analysis
        response, family = (
            parse_formula(self.settings.analysis.formula).response,
            self.settings.analysis.family,
        )
        if response.node.operation != "column":
            raise InputError(
                f"The outcome of the analysis must be a column, not {response.label}; add it to the table."
            )
        outcome = self.schema[response.node.value]
        if outcome.kind not in (("binary",) if family == "binomial" else ("continuous", "count")):
            raise InputError(
                f"Column {outcome.name!r} is {outcome.kind}, which a {family} analysis cannot have as its "
                "outcome; change the family or the kind."
            )
        curved = {
            name
            for product in self._analysis_products
            for name in _columns(product)
            if not _is_plain(product) or self.rules[self.schema[name].name].derive
        }
        if outcome.name in {name for product in self._analysis_products for name in _columns(product)}:
            raise InputError(
                f"Column {outcome.name!r} is on both sides of the analysis; take it off the right."
            )
        compatible = {name for name in self.targets if curved.intersection([name, *self._downstream(name)])}
        return outcome.name, {
            name for name in compatible if outcome.name not in (name, *self._downstream(name))
        }

    def _predictors(self, name: str) -> list[int]:
        given, barred = self.settings.column(name), {name, *self._downstream(name)}
        columns = [other for other in self.selected.get(name, self.own) if other not in barred]
        columns += [factor for factor, target in self.level_means if target == name]
        if name in self.selected and given.predictors is None and len(columns) < len(self.own) - len(barred):
            self._note(name, f"{len(columns)} predictors selected")
        products: list[Product] = []
        if given.predictors is not None:
            products = list(
                filter(None, parse_predictor(" + ".join(given.predictors) or "1").expand(columns))
            )
            for other in (other for product in products for other in _columns(product)):
                if self.schema[other].name in barred:
                    cause = "itself" if other == name else f"{other!r}, which depends on it"
                    raise InputError(
                        f"Column {name!r} cannot be predicted from {cause}; take that out of its predictors."
                    )
                if not self.schema[other].modelled:
                    raise InputError(
                        f"Column {other!r} is carried through, so it cannot predict {name!r}; "
                        "give it another kind."
                    )
            columns = []
        if self.settings.analysis:
            columns += parse_formula(self.settings.analysis.formula).response.node.columns
        products += self._analysis_products
        barred.update(given.exclude)
        products = [product for product in products if barred.isdisjoint(_columns(product))]
        columns += [_columns(product)[0] for product in products if _is_plain(product)]
        spanned = {
            _columns(product)[0]
            for product in products
            if len(product) == 1
            and product[0].node.operation in _BASES
            and product[0].node.operands[0].operation == "column"
        }
        numbers = {
            self.own.get(other, self.level_means.get((other, name)))
            for other in columns
            if other not in barred and other not in spanned
        }
        numbers |= {
            self._add((term.label, term.names), self.encoder.term(term))
            for term in self._terms(products, columns)
        }
        return sorted(number for number in numbers if number is not None)

    def _terms(self, products: list[Product], columns: list[str]) -> list[Term]:
        """The terms that are more than a column, coded given the main effects that stand beside them."""
        extra = list(dict.fromkeys(product for product in products if not _is_plain(product)))
        involved = {name for product in extra for name in _columns(product)}
        mains = (
            parse_predictor(".").expand([name for name in dict.fromkeys(columns) if name in involved])
            if extra
            else []
        )
        return [
            term
            for term in code_terms([*mains, *extra], self.schema, self.margins)
            if not term.plain and term.names
        ]

    def _method(self, name: str, predictors: list[int]) -> str:
        column, margin = self.schema[name], self.margins[name]
        named = named_method(column, self.settings)
        method = named or DEFAULT_METHODS[column.kind]
        levels = np.count_nonzero(margin.counts)
        parameters = (levels - 1) * (1 + sum(len(self.fields[number].names) for number in predictors))
        if isinstance(method_named(method), LevelMethod) and (
            has_many_levels(column, margin) or (method == "polyreg" and parameters > MOST_PARAMETERS)
        ):
            other = "pmm" if column.kind == "ordinal" else "nearest"
            if named and margin.missing:
                raise InputError(
                    f"Column {name!r} has {levels:,} levels, but {method} is limited to {MOST_INDICATORS} "
                    f"levels and {MOST_PARAMETERS:,} parameters; use {other}."
                )
            self._note(name, f"too many levels or parameters for {method}")
            method = other
        if self.settings.column(name).delta and column.categorical and not method_named(method).applies_delta:
            raise InputError(
                f"Column {name!r} has a delta, but {method} has no log odds to shift; "
                f"use {DEFAULT_METHODS[column.kind]}."
            )
        if method in ("poisson", "negbin") and (margin.quantiles[0] < 0 or column.origin):
            raise InputError(
                f"Column {name!r} holds {margin.quantiles[0] + column.origin:g}, which {method} cannot "
                "model; use pmm, or list it in missing_codes."
            )
        return method

    def _response(self, name: str, method: str) -> int | None:
        """The field that holds a target as a number."""
        own = self.own.get(name)
        if own is not None and not isinstance(self.fields[own], Indicators):
            return own
        return (
            self._add((name, "number"), number_field(name, self.margins[name]))
            if method_named(method).linear
            else None
        )

    def _fences(self) -> dict[str, tuple[float, float]]:
        fences = {}
        for column in self.schema.modelled:
            support = self.margins[column.name].support
            if column.categorical or len(support) < 5:
                continue
            low, high = support[[len(support) // 5, -1 - len(support) // 5]].tolist()
            low, high = low - _WILD * (high - low), high + _WILD * (high - low)
            if support[0] < low or support[-1] > high:
                fences[column.name] = low, high
                self._note(column.name, f"rows outside {low:.3g} to {high:.3g} are not fitted on")
        return fences


def _columns(product: Product) -> list[str]:
    return [name for factor in product for name in factor.node.columns]


def _is_plain(product: Product) -> bool:
    return len(product) == 1 and product[0].node.operation == "column"
