"""The right side of a formula, expanded into products of factors."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from micefleet.errors import InputError
from micefleet.grammar.expressions import (
    FUNCTIONS,
    MAX_DEPTH,
    TRANSFORMS,
    Factor,
    Node,
    Token,
    Translation,
    refusal,
    tokenise,
)
from micefleet.limits import MAX_DESIGN_WIDTH

MAX_INTERACTION_ORDER = 6
#: Factors handled while expanding a formula, which bounds the time that takes.
_MAX_EXPANSION_WORK = 30 * MAX_DESIGN_WIDTH

Product = tuple[Factor, ...]


@dataclass(frozen=True)
class Predictor:
    """The right side of a formula."""

    text: str

    def expand(self, others: Sequence[str] = ()) -> list[Product]:
        """The terms by rising degree, with `others` for ".". The intercept is the empty product."""
        return _Expansion(self.text, others).whole()


def parse_predictor(text: str) -> Predictor:
    predictor = Predictor(text)
    predictor.expand()
    return predictor


@lru_cache(maxsize=256)
def _call_factor(text: str) -> Factor:
    return Translation(text, tokenise(text), [*FUNCTIONS, *TRANSFORMS]).factor()


#: Products in order of first mention, keyed so that `a:b` and `b:a` are one.
_Terms = dict[frozenset[str], Product]


class _Expansion:
    """Recursive descent, from the loosest operators to the tightest: `+ -`, `* /`, `:`, `**`."""

    def __init__(self, text: str, others: Sequence[str]) -> None:
        self.text, self.others = text, others
        self.tokens = [*tokenise(text), Token("end", "", len(text))]
        self.at = self.work = 0

    def whole(self) -> list[Product]:
        terms = self._sum({frozenset(): ()}, 0)
        self._expect("")
        return sorted(terms.values(), key=len)

    def _take(self, *symbols: str) -> bool:
        found = self.tokens[self.at].text in symbols
        self.at += found
        return found

    def _expect(self, symbol: str) -> None:
        if not self._take(symbol):
            raise self._unexpected()

    def _unexpected(self) -> InputError:
        if found := self.tokens[self.at].text:
            remedy = "join terms with +, put arithmetic inside I(...), and put odd names in backticks"
            return refusal(self.text, f"{found!r} is out of place; {remedy}")
        return refusal(self.text, "it ends too early; add the missing term or bracket")

    def _sum(self, terms: _Terms, depth: int) -> _Terms:
        if depth > MAX_DEPTH:
            raise refusal(self.text, f"it nests more than {MAX_DEPTH} brackets; simplify it")
        adding = not self._take("-")
        while True:
            if depth == 0 and self.tokens[self.at].text in ("0", "1"):
                adding, found = adding == (self.tokens[self.at].text == "1"), self._collect([()])
                self.at += 1
            else:
                found = self._crossing(depth)
            for key, product in found.items():
                terms.setdefault(key, product) if adding else terms.pop(key, None)
            self._spend(len(found), terms)
            adding = self.tokens[self.at].text == "+"
            if not self._take("+", "-"):
                return terms

    def _crossing(self, depth: int) -> _Terms:
        terms = self._interaction(depth)
        while (symbol := self.tokens[self.at].text) and self._take("*", "/"):
            right = self._interaction(depth)
            if symbol == "*":
                added = [*right.values(), *self._cross(terms, right).values()]
            else:
                common = tuple(factor for product in terms.values() for factor in product)
                added = [*self._cross(self._collect([common]), right).values()]
            terms = self._collect([*terms.values(), *added])
        return terms

    def _interaction(self, depth: int) -> _Terms:
        terms = self._power(depth)
        while self._take(":"):
            terms = self._cross(terms, self._power(depth))
        return terms

    def _power(self, depth: int) -> _Terms:
        start = self.at
        terms = base = self._atom(depth)
        if self._take("**", "^"):
            exponent = self.tokens[self.at].text
            if not self._take(*map(str, range(1, MAX_INTERACTION_ORDER + 1))):
                raise refusal(self.text, f"** crosses terms 1 to {MAX_INTERACTION_ORDER} ways; use I(x ** 7)")
            # Elsewhere `x ** 2` quietly means `x`, which nobody who writes it wants.
            if len(base) == 1 and all(token.text != "." for token in self.tokens[start : self.at]):
                raise refusal(self.text, "** crosses terms in a formula; write a power like I(x ** 2)")
            for _ in range(int(exponent) - 1):
                terms = self._cross(terms, base)
        return terms

    def _atom(self, depth: int) -> _Terms:
        kind, text, start = self.tokens[self.at]
        if self._take("("):
            terms = self._sum({}, depth + 1)
            self._expect(")")
            return terms
        if self._take("."):
            return self._collect((Factor(name, Node("column", value=name)),) for name in self.others)
        if kind != "name":
            raise self._unexpected()
        self.at += 1
        if not self._take("("):
            return self._collect([(Factor(text.strip("`"), Node("column", value=text.strip("`"))),)])
        unclosed = 1
        while unclosed:
            if self.tokens[self.at].kind == "end":
                raise self._unexpected()
            unclosed += {"(": 1, ")": -1}.get(self.tokens[self.at].text, 0)
            self.at += 1
        return self._collect([(_call_factor(self.text[start : self.tokens[self.at - 1].start + 1]),)])

    def _cross(self, left: _Terms, right: _Terms) -> _Terms:
        return self._collect(first + second for first in left.values() for second in right.values())

    def _collect(self, products: Iterable[Product]) -> _Terms:
        terms: _Terms = {}
        for product in products:
            factors = {factor.label: factor for factor in product}
            if len(factors) > MAX_INTERACTION_ORDER:
                raise refusal(self.text, f"a term has over {MAX_INTERACTION_ORDER} factors; use fewer")
            terms.setdefault(frozenset(factors), tuple(factors.values()))
            self._spend(len(product), terms)
        return terms

    def _spend(self, work: int, terms: _Terms) -> None:
        self.work += work
        if len(terms) > MAX_DESIGN_WIDTH or self.work > _MAX_EXPANSION_WORK:
            raise refusal(self.text, f"it expands to too many terms; keep to {MAX_DESIGN_WIDTH:,}")
