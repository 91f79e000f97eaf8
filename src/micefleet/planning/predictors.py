"""The design's fields, and which of them predict each column."""

from collections.abc import Iterable

from micefleet.design.fields import Field, Indicators, code_field, number_field
from micefleet.design.terms import Term, code_terms
from micefleet.errors import InputError
from micefleet.grammar import Product, parse_formula, parse_predictor
from micefleet.planning.dependencies import Dependencies
from micefleet.planning.encoder import Encoder
from micefleet.planning.survey import Findings, level_means_field
from micefleet.planning.views import View
from micefleet.schema import Margin
from micefleet.settings import Settings

_BASES = ("bs", "cr", "poly")


class Predictors:
    """Fields are added as models ask for them, and are known by their number in `fields`."""

    def __init__(
        self,
        encoder: Encoder,
        dependencies: Dependencies,
        settings: Settings,
        findings: Findings,
        hidden: set[str],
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
        #: The declared analysis, if there is one.
        self.outcome, self._analysis = self._read_analysis()

    def _add(self, key: object, field: Field) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self.fields)
            self.fields.append(field)
        return self._numbers[key]

    def _read_analysis(self) -> tuple[str | None, list[Product]]:
        if not (analysis := self._settings.analysis):
            return None, []
        formula = parse_formula(analysis.formula)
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
        products = list(
            filter(None, formula.predictor.expand([name for name in self._own if name != outcome.name]))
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

    def needs_compatible_draws(self, name: str) -> bool:
        """Whether a column acts on the outcome of the analysis in other than a straight line."""
        changed = {name, *self._dependencies.downstream(name)}
        return self.outcome not in changed and any(
            other in changed and (not _is_plain(product) or self._settings.column(other).derive)
            for product in self._analysis
            for other in _columns(product)
        )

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
        products = [
            product for product in (*products, *self._analysis) if barred.isdisjoint(_columns(product))
        ]
        columns += [_columns(product)[0] for product in products if _is_plain(product)]
        columns += [self.outcome] if self.outcome and self.outcome not in barred else []
        spanned = {_columns(product)[0] for product in products if _is_basis(product)}
        numbers = {self._own.get(other, level_means.get(other)) for other in columns if other not in spanned}
        numbers |= {
            self._add((term.label, term.names), self._encoder.term(term))
            for term in self._terms(products, columns)
        }
        return sorted(number for number in numbers if number is not None)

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


def _columns(product: Product) -> list[str]:
    return [name for factor in product for name in factor.node.columns]


def _is_plain(product: Product) -> bool:
    return len(product) == 1 and product[0].node.operation == "column"


def _is_basis(product: Product) -> bool:
    """A spline or polynomial of a column, which makes the column itself redundant."""
    node = product[0].node
    return len(product) == 1 and node.operation in _BASES and node.operands[0].operation == "column"
