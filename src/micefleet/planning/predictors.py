"""The design's fields, and which of them predict each column."""

import itertools
from collections.abc import Iterable
from functools import cached_property

from micefleet.design.fields import Field, Indicators, code_field, number_field
from micefleet.design.terms import Term, code_terms
from micefleet.errors import InputError
from micefleet.grammar import Product, parse_formula, parse_predictor, quote
from micefleet.planning.dependencies import Dependencies
from micefleet.planning.encoder import Encoder
from micefleet.planning.survey import Findings, level_means_field
from micefleet.planning.views import View
from micefleet.schema import Margin
from micefleet.settings import Settings

_BASES = ("bs", "cr", "poly")
_ROWS_PER_SURVEY_SLOT, _MOST_SURVEY_SLOTS = 15, 96


class Predictors:
    """Fields are added as models ask for them, and are known by their number in `fields`."""

    def __init__(
        self,
        encoder: Encoder,
        dependencies: Dependencies,
        settings: Settings,
        findings: Findings,
        hidden: set[str],
        survival: tuple[Field, ...],
    ) -> None:
        """`hidden` columns predict nothing, since the table's own say the same."""
        self._hidden = hidden
        self._encoder, self._dependencies, self._settings = encoder, dependencies, settings
        self._schema = encoder.schema
        self.fields: list[Field] = []
        self._numbers: dict[object, int] = {}
        self._own = {
            name: self._add(name, field)
            for name in encoder.predicting
            if name not in hidden and (field := encoder.column(name))
        }
        #: By target, then by category with many levels.
        self._level_means: dict[str, dict[str, int]] = {}
        for saved in findings.get("level_means", []):
            number = self._add((saved["factor"], saved["target"]), level_means_field(saved))
            self._level_means.setdefault(saved["target"], {})[saved["factor"]] = number
        self._selected: dict[str, list[str]] = findings.get("selected", {})
        #: Of a declared Cox model, the fields that `survival_fields` gives.
        numbers: list[int | None] = [self._add((each.label,), each) for each in survival]
        self.places, self._hazard = numbers or [None, None]
        self._formula = parse_formula(settings.analysis.formula) if settings.analysis else None
        #: The declared analysis, if there is one.
        self.outcome, self._analysis = self._read_analysis()

    def _add(self, key: object, field: Field) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self.fields)
            self.fields.append(field)
        return self._numbers[key]

    def _read_analysis(self) -> tuple[str | None, list[Product]]:
        if not ((analysis := self._settings.analysis) and (formula := self._formula)):
            return None, []
        others = [name for name in self._own if name not in formula.reserved]
        predictors = (formula.predictor, *(term.predictor for term in formula.random))
        products = list(
            dict.fromkeys(product for each in predictors for product in each.expand(others) if product)
        )
        if formula.times:
            self._require_usable(event := formula.response.node.columns[0], products)
            return event, products
        if formula.response.node.operation != "column":
            raise InputError(
                f"The outcome of the analysis must be a column, not {formula.outcome}; add it to the table."
            )
        outcome = self._schema[formula.response.node.value]
        if outcome.kind not in (("binary",) if analysis.family == "binomial" else ("continuous", "count")):
            raise InputError(
                f"Column {outcome.name!r} is {outcome.kind}, which a {analysis.family} analysis cannot have "
                "as its outcome; change the family or the kind."
            )
        self._require_usable(outcome.name, products)
        return outcome.name, products

    def _require_usable(self, name: str, products: Iterable[Product]) -> None:
        for other in (other for product in products for other in _columns(product)):
            if other == name or other in self._dependencies.downstream(name):
                cause = "itself" if other == name else f"{other!r}, which depends on it"
                raise InputError(f"Column {name!r} cannot be predicted from {cause}; take that term out.")
            if not self._schema[other].modelled:
                raise InputError(
                    f"Column {other!r} is carried through, so it cannot predict {name!r}; "
                    "give it another kind."
                )

    @cached_property
    def outcomes(self) -> tuple[str, ...]:
        """The columns that the declared analysis explains, and those that follow them."""
        if not self._formula:
            return ()
        *entry, exit = self._formula.times or (self._formula.response.node,)
        given = {
            *(name for each in entry for name in each.columns),
            *itertools.chain(*map(_columns, self._analysis)),
        }
        own = {*self._formula.response.node.columns, *exit.columns} - given
        return tuple(sorted(own.union(*map(self._dependencies.downstream, own))))

    def needs_compatible_draws(self, name: str) -> bool:
        """Whether no straight line from the outcome of the analysis can stand in for its likelihood."""
        changed = {name, *self._dependencies.downstream(name)}
        if not (formula := self._formula) or not changed.isdisjoint(formula.response.node.columns):
            return False
        if formula.times and name in self.outcomes:
            return False
        slopes = {
            other for term in formula.random for each in term.predictor.expand() for other in _columns(each)
        }
        return any(
            not _is_plain(product) or formula.times or other in slopes or given.derive or given.censored
            for product in self._analysis
            for other in changed.intersection(_columns(product))
            for given in [self._settings.column(other)]
        )

    def of_analysis(self) -> list[int]:
        """The predictors of its outcome. A Cox model has its time and its strata in the baseline hazard."""
        assert self.outcome and self._formula
        numbers, strata = (
            self.of(self.outcome),
            {name for each in self._formula.strata for name in each.columns},
        )
        if not self._formula.times:
            return numbers
        sources = {number: set(self.fields[number].sources) for number in numbers}
        return [
            number for number, own in sources.items() if own.isdisjoint(self.outcomes) and not own <= strata
        ]

    def selects(self, name: str) -> int | None:
        """How many columns were selected to predict this one, unless all were."""
        selected, given = self._selected.get(name), self._settings.column(name).predictors
        return len(selected) if selected and given is None and len(selected) < len(self._own) - 1 else None

    def of(self, name: str) -> list[int]:
        given, level_means = self._settings.column(name), self._level_means.get(name, {})
        barred = self._barred(name)
        columns = [
            other for other in (*self._selected.get(name, self._own), *level_means) if other not in barred
        ]
        products: list[Product] = []
        if given.predictors is not None:
            products = list(
                filter(None, parse_predictor(" + ".join(given.predictors) or "1").expand(columns))
            )
            self._require_usable(name, products)
            columns = []
        else:
            products = self._study_terms(name, columns)
        products = [
            product for product in (*products, *self._analysis) if barred.isdisjoint(_columns(product))
        ]
        columns += [_columns(product)[0] for product in products if _is_plain(product)]
        columns += [self.outcome] if self.outcome and self.outcome not in barred else []
        spanned = {
            _columns(product)[0] for product in products if _is_basis(product) or product == self._strata
        }
        numbers = {self._own.get(other, level_means.get(other)) for other in columns if other not in spanned}
        numbers |= {
            self._add((term.label, term.names), self._encoder.term(term))
            for term in self._terms(products, columns)
        }
        if self._hazard is not None and barred.isdisjoint(self.fields[self._hazard].sources):
            numbers.add(self._hazard)
        return sorted(number for number in numbers if number is not None)

    @cached_property
    def _strata(self) -> Product | None:
        """A survey's strata as a term, unless they are groups."""
        if (survey := self._settings.survey) and (name := survey.strata) in self._own and name:
            return _term(quote(name) if self._schema[name].categorical else f"C({quote(name)})")
        return None

    def _study_terms(self, name: str, columns: list[str]) -> list[Product]:
        """The logarithms of censored columns, which reach where no curve was learnt, and a survey's terms.

        Its weights and strata enter by themselves and, as far as the rows allow, times each predictor.
        """
        margins, survey = self._encoder.margins, self._settings.survey
        terms = [
            _term(f"log({quote(other)})")
            for other in columns
            if self._settings.column(other).censored
            and self._schema[other].kind != "datetime"
            and margins[other].support[:1].sum() > 0
        ]
        if not survey:
            return terms
        design: list[tuple[Product, int]] = []
        if (weights := survey.weights) in self._own and weights and len(margins[weights].support) > 1:
            design += [
                (_term(f"log({quote(weights)})"), 1),
                (_term(f"I({quote(weights)})" if self._schema[weights].levels else quote(weights)), 1),
            ]
        if self._strata and (count := len(margins[str(survey.strata)].support) - 1):
            design.append((self._strata, count))
        terms += [term for term, _ in design]
        scores = max(len(self._schema[name].levels) - 1, 1) if self._schema[name].kind == "nominal" else 1
        room = min(margins[name].observed // (_ROWS_PER_SURVEY_SLOT * scores), _MOST_SURVEY_SLOTS)
        for (term, width), other in itertools.product(design, columns):
            slots = width * max(len(self._schema[other].levels) - 1, 1)
            if other in self._own and other not in survey.columns.values() and slots <= room:
                terms.append(term + _term(quote(other)))
                room -= slots
        return terms

    def readable(self, name: str) -> list[str]:
        """The columns that a model may read, unless its terms are named."""
        barred, chosen = self._barred(name), set(self._selected.get(name, self._own))
        names = self._encoder.predicting
        return [
            other for other in names if other not in barred and (other in chosen or other not in self._own)
        ]

    def _barred(self, name: str) -> set[str]:
        return {
            name,
            *self._dependencies.downstream(name),
            *self._settings.column(name).exclude,
            *self._hidden,
            # They may tell which cells are censored, and nothing else.
            *(other for limit in self._encoder.rules[name].censored if limit for other in limit.columns),
        }

    def own(self, names: Iterable[str]) -> list[int]:
        """The fields through which these columns predict others."""
        return [self._own[name] for name in names if name in self._own]

    def readable_by_move(self, view: View) -> tuple[str, ...]:
        readable = {other for name in view.move.columns for other in self.readable(name)} | set(view.holds)
        readable -= self._barred_to_move(view)
        return tuple(column.name for column in self._schema.modelled if column.name in readable)

    def _barred_to_move(self, view: View) -> set[str]:
        excluded = {other for name in view.move.columns for other in self._settings.column(name).exclude}
        return {*view.changes, *excluded, *self._hidden} - set(view.holds) | self._hidden

    def of_move(self, view: View, own: list[list[int]]) -> list[int]:
        """The predictors of the columns that a move fills, less those that it changes, and what it holds."""
        named = any(self._settings.column(name).predictors is not None for name in view.move.columns)
        numbers, barred = (
            (set.intersection if named else set.union)(*map(set, own)),
            self._barred_to_move(view),
        )
        numbers = {number for number in numbers if barred.isdisjoint(self.fields[number].sources)}
        return sorted(numbers.union(self.own(view.holds)))

    def of_view(self, name: str, margin: Margin) -> int:
        return self._add((name,), number_field(name, margin))

    def codes(self, name: str) -> int:
        return self._add(("codes", name), code_field(name))

    def declared(self, name: str, numbers: list[int]) -> list[int]:
        """Those of a model's fields that read only columns of the declared analysis, if it is one of them."""
        columns = {self.outcome, *(other for product in self._analysis for other in _columns(product))}
        return [number for number in numbers if columns.issuperset((name, *self.fields[number].sources))]

    def _terms(self, products: list[Product], columns: list[str]) -> list[Term]:
        """The terms that are more than a column, coded given the main effects that stand beside them."""
        if not (extra := list(dict.fromkeys(product for product in products if not _is_plain(product)))):
            return []
        involved = {name for product in extra for name in _columns(product)}
        mains = parse_predictor(".").expand([name for name in dict.fromkeys(columns) if name in involved])
        terms = code_terms([*mains, *extra], self._schema, self._encoder.margins)
        return [term for term in terms if not term.plain and term.names]

    def as_number(self, name: str, needed: bool) -> int | None:
        """The field that holds a column as one number. A category gets one only if `needed`."""
        own = self._own.get(name)
        if own is not None and not isinstance(self.fields[own], Indicators):
            return own
        return self._add((name,), number_field(name, self._encoder.margins[name])) if needed else None


def _term(text: str) -> Product:
    return parse_predictor(text).expand()[-1]


def _columns(product: Product) -> list[str]:
    return [name for factor in product for name in factor.node.columns]


def _is_plain(product: Product) -> bool:
    return len(product) == 1 and product[0].node.operation == "column"


def _is_basis(product: Product) -> bool:
    """A spline or polynomial of a column, which makes the column itself redundant."""
    node = product[0].node
    return len(product) == 1 and node.operation in _BASES and node.operands[0].operation == "column"
