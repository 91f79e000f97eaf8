"""Expressions and formulas as data. Text becomes a tree of known operations and is never run."""

import ast
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from micefleet.errors import InputError, suggestion
from micefleet.limits import MAX_DESIGN_WIDTH, MAX_EXPRESSION_CHARACTERS

MAX_DEPTH = 100
MAX_INTERACTION_ORDER = 6
#: Factors handled while expanding a formula, which bounds the time that takes.
_MAX_EXPANSION_WORK = 30 * MAX_DESIGN_WIDTH

#: The least and most arguments of each function of expressions.
FUNCTIONS = {
    **dict.fromkeys(["log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "floor", "ceil"], (1, 1)),
    **dict.fromkeys(["sin", "cos", "I", "date"], (1, 1)),
    **dict.fromkeys(["min", "max", "minimum", "maximum", "sum"], (2, MAX_DESIGN_WIDTH)),
    "round": (1, 2),
    "clip": (3, 3),
    "where": (3, 3),
}
#: The parameters of each function that only formulas have.
TRANSFORMS = {
    "center": ("x",),
    "scale": ("x",),
    "poly": ("x", "degree", "raw"),
    "bs": ("x", "df", "knots", "degree", "lower_bound", "upper_bound"),
    "cr": ("x", "df", "knots", "lower_bound", "upper_bound", "constraints"),
    "C": ("x", "contrasts", "levels"),
    "Treatment": ("reference",),
    "contr.treatment": ("base",),
}
#: Those that stand apart from a formula's terms.
_SPECIALS = {"Surv": ("time", "time2", "event"), "offset": ("x",), "strata": ("x", "x2", "x3", "x4")}
_MAX_RANDOM_TERMS = 8
_OPERATORS: dict[type, str] = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%"},
    **{ast.Pow: "**", ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="},
    **{ast.In: "in", ast.NotIn: "not in", ast.And: "and", ast.BitAnd: "and", ast.Or: "or", ast.BitOr: "or"},
    **{ast.Not: "not", ast.Invert: "not", ast.USub: "negative", ast.UAdd: "I"},
}
_WORDS = {word: word for word in ("and", "or", "not", "in", "True", "False")}
_WORDS |= {"true": "True", "false": "False"}
_TOKEN = re.compile(
    r"""(?P<name>`[^`]+`|[^\W\d][\w.]*)|(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"""
    r"""|(?P<text>"[^"]*"|'[^']*')|(?P<symbol>\*\*|//|[<>=!]=|\S)"""
)


class Node(NamedTuple):
    """An operator or function with its operands, or a "column", "literal" or "list" with its `value`.

    The operands of a transform follow `TRANSFORMS`, with a literal None for each that was not given.
    """

    operation: str
    operands: tuple[Node, ...] = ()
    value: Any = None

    @property
    def columns(self) -> tuple[str, ...]:
        if self.operation == "column":
            return (self.value,)
        return tuple(dict.fromkeys(name for operand in self.operands for name in operand.columns))


class Factor(NamedTuple):
    label: str
    node: Node


Product = tuple[Factor, ...]


@dataclass(frozen=True)
class Predictor:
    """The right side of a formula."""

    text: str

    def expand(self, others: Sequence[str] = ()) -> list[Product]:
        """The terms by rising degree, with `others` for ".". The intercept is the empty product."""
        return _Expansion(self.text, others).whole()


class RandomTerm(NamedTuple):
    """Such as (1 + x | school)."""

    predictor: Predictor
    #: The columns that together name a group.
    ids: tuple[str, ...]
    correlated: bool


@dataclass(frozen=True)
class Formula:
    text: str
    #: The left side as it is named in results: a column's name, or such as "log(income)".
    outcome: str
    #: Of `Surv(...)`, the event.
    response: Factor
    #: Without the terms below.
    predictor: Predictor
    #: Of `Surv(...)`: any time of entry, and the time of exit.
    times: tuple[Node, ...] = ()
    strata: tuple[Node, ...] = ()
    offsets: tuple[Node, ...] = ()
    random: tuple[RandomTerm, ...] = ()

    @property
    def outcome_columns(self) -> tuple[str, ...]:
        return Node("list", (self.response.node, *self.times)).columns

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for term in self.random for name in term.ids))

    @property
    def reserved(self) -> tuple[str, ...]:
        """The columns that "." does not stand for."""
        return *self.outcome_columns, *Node("list", self.strata + self.offsets).columns, *self.ids

    @property
    def columns(self) -> tuple[str, ...]:
        predictors = (self.predictor, *(term.predictor for term in self.random))
        factors = (factor for each in predictors for product in each.expand() for factor in product)
        return tuple(dict.fromkeys([*self.reserved, *(name for f in factors for name in f.node.columns)]))


class _Token(NamedTuple):
    kind: str
    text: str
    start: int


def parse_expression(text: str) -> Node:
    return _Translation(text, _tokens(text), FUNCTIONS).factor().node


def parse_rule(text: str) -> Node:
    """An expression that may also call `lookup(column)`."""
    return _Translation(text, _tokens(text), [*FUNCTIONS, "lookup"]).factor().node


def is_formula(text: str) -> bool:
    return any(token.text == "~" for token in _tokens(text))


def parse_predictor(text: str) -> Predictor:
    predictor = Predictor(text)
    predictor.expand()
    return predictor


def parse_formula(text: str) -> Formula:
    tildes = [token.start for token in _tokens(text) if token.text == "~"]
    if not tildes or not text[: tildes[0]].strip() or not text[tildes[0] + 1 :].strip():
        raise _refusal(text, "a formula needs an outcome and predictors; write it like 'y ~ x + z'")
    left, right = text[: tildes[0]], text[tildes[0] + 1 :]
    times: list[Node] = []
    if [token.text for token in _tokens(left)[:2]] == ["Surv", "("]:
        label, operands = _special(left, "Surv")
        *times, event = operands
        if not times or not all(each.columns for each in operands):
            raise _refusal(text, "Surv takes columns; write Surv(time, event) or Surv(entry, exit, event)")
        response = Factor(event.value if event.operation == "column" else f"the event of {label}", event)
    else:
        outcomes = [product for product in Predictor(left).expand() if product]
        if len(outcomes) != 1 or len(outcomes[0]) != 1 or not outcomes[0][0].node.columns:
            raise _refusal(text, "a formula has one outcome; put arithmetic inside I(...)")
        response = outcomes[0][0]
        label = response.label
    plain, random, apart = "", list[RandomTerm](), {"strata": list[Node](), "offset": list[Node]()}
    for part in _outside_brackets(right.strip(), "+", "-"):
        inner = part.removeprefix("+").strip()
        if (called := re.match(r"(strata|offset)\s*\(", inner)) and inner.endswith(")"):
            apart[called[1]] += _special(inner, called[1])[1]
        elif inner[:1] + inner[-1:] == "()" and len(sides := _outside_brackets(inner[1:-1], "|")) > 1:
            random += _random_terms(inner, sides)
        else:
            plain += part if plain or not (random or any(apart.values())) else part.removeprefix("+")
        if len(random) > _MAX_RANDOM_TERMS:
            raise _refusal(text, f"it has over {_MAX_RANDOM_TERMS} random terms; use fewer")
    strata, offsets = map(tuple, apart.values())
    predictor = parse_predictor(plain.strip() or "1")
    return Formula(text, label, response, predictor, tuple(times), strata, offsets, tuple(random))


def check_formula(formula: Formula, family: str) -> None:
    """Whether its special terms suit the family."""
    if bool(formula.times) != (family == "cox"):
        raise _refusal(
            formula.text, "an outcome such as Surv(time, event) and the family 'cox' go together; give both"
        )
    if formula.strata and not formula.times:
        raise _refusal(formula.text, "strata(...) belongs to a Cox model; use the column as a plain term")
    if formula.random and family != "gaussian":
        raise _refusal(
            formula.text, "random terms need the gaussian family; remove them, and name the column in groups"
        )


def _outside_brackets(text: str, *symbols: str) -> list[str]:
    """Parts, each but the first of which begins with one of the symbols."""
    depth, starts = 0, [0]
    for token in _tokens(text):
        depth += {"(": 1, ")": -1}.get(token.text, 0)
        starts += [token.start] * (not depth and token.text in symbols)
    return [text[start:stop] for start, stop in pairwise([*starts, len(text)])]


def _special(text: str, name: str) -> tuple[str, list[Node]]:
    """A call's label, and the arguments that it was given."""
    label, node = _Translation(text, _tokens(text), [*FUNCTIONS, name]).factor()
    given = [each for each in node.operands if each != Node("literal")]
    if node.operation != name or not all(each.columns or name == "Surv" for each in given):
        raise _refusal(text, f"{name}(...) must stand by itself, and use a column")
    return label, given


def _random_terms(text: str, sides: list[str]) -> list[RandomTerm]:
    products = [product for product in Predictor(sides[-1][1:]).expand() if product]
    named = all(factor.node.operation == "column" for product in products for factor in product)
    if not (products and named) or sides[1:-1] not in ([], ["|"]):
        raise _refusal(text, "write a random term like (1 + x | school), or (1 | school / pupil)")
    predictor = parse_predictor(sides[0])
    return [RandomTerm(predictor, tuple(f.label for f in product), len(sides) == 2) for product in products]


def quote(name: str) -> str:
    """A column's name as expressions and formulas spell it."""
    return name if name.isidentifier() and name not in _WORDS else f"`{name}`"


def _refusal(text: str, cause: str) -> InputError:
    shown = text if len(text) <= 80 else text[:77] + "..."
    return InputError(f"Cannot read {shown!r}: {cause}" + ("" if cause.endswith((".", "?")) else "."))


def _tokens(text: str) -> list[_Token]:
    if not isinstance(text, str):
        raise InputError(f"A formula or expression must be text, not {type(text).__name__}.")
    if len(text) > MAX_EXPRESSION_CHARACTERS:
        raise _refusal(text, f"it is longer than {MAX_EXPRESSION_CHARACTERS:,} characters; shorten it")
    return [_Token(str(match.lastgroup), match[0], match.start()) for match in _TOKEN.finditer(text)]


class _Translation:
    """Python's parser finds the structure. It sees stand-ins for names, which it might alter or refuse."""

    def __init__(self, text: str, tokens: Sequence[_Token], functions: Iterable[str]) -> None:
        self.text, self.tokens, self.functions = text, tokens, list(functions)

    def factor(self) -> Factor:
        try:
            tree = ast.parse(" ".join(map(self._stand_in, range(len(self.tokens)))), mode="eval").body
        except SyntaxError, RecursionError, MemoryError:
            cause = "it is not a whole expression; check its brackets, and put odd column names in backticks"
            raise _refusal(self.text, cause) from None
        node = self._node(tree, 0)
        return Factor(ast.unparse(tree), node)

    def _stand_in(self, position: int) -> str:
        kind, text, _ = self.tokens[position]
        if kind == "name":
            return _WORDS.get(text, f"_{position}")
        if kind == "text":
            return repr(text[1:-1])
        if kind == "symbol" and text not in ("**", "//", "<=", ">=", "==", "!=", *"+-*/%<>=&|~()[],"):
            remedy = "write powers with **" if text == "^" else "close quotes, and put odd names in backticks"
            raise _refusal(self.text, f"{text!r} is not allowed there; {remedy}")
        return text

    def _spelling(self, stand_in: str) -> str:
        return self.tokens[int(stand_in[1:])].text

    def _node(self, tree: ast.expr, depth: int) -> Node:
        """Also puts the real names back in `tree`."""
        if depth > MAX_DEPTH:
            raise _refusal(self.text, f"it nests more than {MAX_DEPTH} operations; simplify it")

        def nodes(*trees: ast.expr) -> tuple[Node, ...]:
            return tuple(self._node(each, depth + 1) for each in trees)

        match tree:
            case ast.Name():
                tree.id = self._spelling(tree.id)
                return Node("column", value=tree.id.strip("`"))
            case ast.Constant(value=str() | int() | float() as value):
                if not isinstance(value, str) and abs(value) > 1e308:
                    raise _refusal(self.text, "a number is too large; use one below 1e308")
                return Node("literal", value=value)
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float())):
                return Node("literal", value=-nodes(tree.operand)[0].value)
            case ast.List() | ast.Tuple():
                items = nodes(*tree.elts)
                if depth and all(item.operation == "literal" for item in items):
                    return Node("list", value=tuple(item.value for item in items))
            case ast.UnaryOp():
                return Node(_OPERATORS[type(tree.op)], nodes(tree.operand))
            case ast.BinOp() if type(tree.op) in _OPERATORS:
                return Node(_OPERATORS[type(tree.op)], nodes(tree.left, tree.right))
            case ast.BoolOp():
                return Node(_OPERATORS[type(tree.op)], nodes(*tree.values))
            case ast.Compare():
                sides = nodes(tree.left, *tree.comparators)
                if any(side.operation in ("and", "or") for side in sides):
                    raise _refusal(self.text, "& and | bind tighter than comparisons; write 'and' or 'or'")
                if len(sides) > 2 and any(map(_compares, sides[1:-1])):
                    raise _refusal(self.text, "it nests chained comparisons; join them with 'and'")
                links = [Node(_OPERATORS[type(op)], sides[at : at + 2]) for at, op in enumerate(tree.ops)]
                return links[0] if len(links) == 1 else Node("and", tuple(links))
            case ast.Call(func=ast.Name() as function) if all(keyword.arg for keyword in tree.keywords):
                function.id = self._spelling(function.id)
                named = {}
                for keyword in tree.keywords:
                    keyword.arg = self._spelling(str(keyword.arg))
                    named[keyword.arg] = nodes(keyword.value)[0]
                return self._call(re.sub(r"^(np|numpy)\.", "", function.id), nodes(*tree.args), named)
        raise _refusal(self.text, "only arithmetic, comparisons and known functions of columns are allowed")

    def _call(self, name: str, given: tuple[Node, ...], named: dict[str, Node]) -> Node:
        if name in _SPECIALS and name not in self.functions:
            place = "on the left of" if name == "Surv" else "as a whole term of"
            raise _refusal(
                self.text, f"{name}(...) is out of place; use it only {place} an analysis's formula"
            )
        if name not in self.functions:
            raise _refusal(self.text, f"there is no function {name!r}; {suggestion(name, self.functions)}")
        if not (parameters := TRANSFORMS.get(name) or _SPECIALS.get(name)):
            least, most = FUNCTIONS.get(name, (1, 1))
            if named or not least <= len(given) <= most:
                count = least if least == most else f"{least} to {most:,}"
                raise _refusal(self.text, f"{name} takes {count} unnamed argument{'s' * (most > 1)}")
            return Node(name, given)
        arguments = dict(zip(parameters, given, strict=False)) | named
        if len(arguments) < len(given) + len(named) or not {parameters[0]} <= set(arguments) <= {*parameters}:
            raise _refusal(self.text, f"{name} takes {', '.join(parameters)}, each at most once")
        return Node(name, tuple(arguments.get(parameter, Node("literal")) for parameter in parameters))


def _compares(node: Node) -> bool:
    """The middle of `a < b < c` is used twice, so nesting chains would double the work at each level."""
    return node.operation in ("<", "<=", ">", ">=", "==", "!=") or any(map(_compares, node.operands))


@lru_cache(maxsize=256)
def _call_factor(text: str) -> Factor:
    return _Translation(text, _tokens(text), [*FUNCTIONS, *TRANSFORMS]).factor()


#: Products in order of first mention, keyed so that `a:b` and `b:a` are one.
_Terms = dict[frozenset[str], Product]


class _Expansion:
    """Recursive descent, from the loosest operators to the tightest: `+ -`, `* /`, `:`, `**`."""

    def __init__(self, text: str, others: Sequence[str]) -> None:
        self.text, self.others = text, others
        self.tokens = [*_tokens(text), _Token("end", "", len(text))]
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
            return _refusal(self.text, f"{found!r} is out of place; {remedy}")
        return _refusal(self.text, "it ends too early; add the missing term or bracket")

    def _sum(self, terms: _Terms, depth: int) -> _Terms:
        if depth > MAX_DEPTH:
            raise _refusal(self.text, f"it nests more than {MAX_DEPTH} brackets; simplify it")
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
                raise _refusal(
                    self.text, f"** crosses terms 1 to {MAX_INTERACTION_ORDER} ways; use I(x ** 7)"
                )
            # Elsewhere `x ** 2` quietly means `x`, which nobody who writes it wants.
            if len(base) == 1 and all(token.text != "." for token in self.tokens[start : self.at]):
                raise _refusal(self.text, "** crosses terms in a formula; write a power like I(x ** 2)")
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
                raise _refusal(self.text, f"a term has over {MAX_INTERACTION_ORDER} factors; use fewer")
            terms.setdefault(frozenset(factors), tuple(factors.values()))
            self._spend(len(product), terms)
        return terms

    def _spend(self, work: int, terms: _Terms) -> None:
        self.work += work
        if len(terms) > MAX_DESIGN_WIDTH or self.work > _MAX_EXPANSION_WORK:
            raise _refusal(self.text, f"it expands to too many terms; keep to {MAX_DESIGN_WIDTH:,}")
