"""Expressions: text becomes a tree of known operations, and is never run."""

import ast
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from micefleet.errors import InputError, suggestion
from micefleet.limits import MAX_DESIGN_WIDTH, MAX_EXPRESSION_CHARACTERS

MAX_DEPTH = 100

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


class Token(NamedTuple):
    kind: str
    text: str
    start: int


def parse_expression(text: str) -> Node:
    return Translation(text, tokenise(text), FUNCTIONS).factor().node


def parse_rule(text: str) -> Node:
    """An expression that may also call `lookup(column)`."""
    return Translation(text, tokenise(text), [*FUNCTIONS, "lookup"]).factor().node


def is_formula(text: str) -> bool:
    return any(token.text == "~" for token in tokenise(text))


def quote(name: str) -> str:
    """A column's name as expressions and formulas spell it."""
    return name if name.isidentifier() and name not in _WORDS else f"`{name}`"


def refusal(text: str, cause: str) -> InputError:
    shown = text if len(text) <= 80 else text[:77] + "..."
    return InputError(f"Cannot read {shown!r}: {cause}" + ("" if cause.endswith((".", "?")) else "."))


def tokenise(text: str) -> list[Token]:
    if not isinstance(text, str):
        raise InputError(f"A formula or expression must be text, not {type(text).__name__}.")
    if len(text) > MAX_EXPRESSION_CHARACTERS:
        raise refusal(text, f"it is longer than {MAX_EXPRESSION_CHARACTERS:,} characters; shorten it")
    return [Token(str(match.lastgroup), match[0], match.start()) for match in _TOKEN.finditer(text)]


class Translation:
    """Python's parser finds the structure. It sees stand-ins for names, which it might alter or refuse."""

    def __init__(self, text: str, tokens: Sequence[Token], functions: Iterable[str]) -> None:
        self.text, self.tokens, self.functions = text, tokens, list(functions)

    def factor(self) -> Factor:
        try:
            tree = ast.parse(" ".join(map(self._stand_in, range(len(self.tokens)))), mode="eval").body
        except SyntaxError, RecursionError, MemoryError:
            cause = "it is not a whole expression; check its brackets, and put odd column names in backticks"
            raise refusal(self.text, cause) from None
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
            raise refusal(self.text, f"{text!r} is not allowed there; {remedy}")
        return text

    def _spelling(self, stand_in: str) -> str:
        return self.tokens[int(stand_in[1:])].text

    def _node(self, tree: ast.expr, depth: int) -> Node:
        """Also puts the real names back in `tree`."""
        if depth > MAX_DEPTH:
            raise refusal(self.text, f"it nests more than {MAX_DEPTH} operations; simplify it")

        def nodes(*trees: ast.expr) -> tuple[Node, ...]:
            return tuple(self._node(each, depth + 1) for each in trees)

        match tree:
            case ast.Name():
                tree.id = self._spelling(tree.id)
                return Node("column", value=tree.id.strip("`"))
            case ast.Constant(value=str() | int() | float() as value):
                if not isinstance(value, str) and abs(value) > 1e308:
                    raise refusal(self.text, "a number is too large; use one below 1e308")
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
                    raise refusal(self.text, "& and | bind tighter than comparisons; write 'and' or 'or'")
                if len(sides) > 2 and any(map(_compares, sides[1:-1])):
                    raise refusal(self.text, "it nests chained comparisons; join them with 'and'")
                links = [Node(_OPERATORS[type(op)], sides[at : at + 2]) for at, op in enumerate(tree.ops)]
                return links[0] if len(links) == 1 else Node("and", tuple(links))
            case ast.Call(func=ast.Name() as function) if all(keyword.arg for keyword in tree.keywords):
                function.id = self._spelling(function.id)
                named = {}
                for keyword in tree.keywords:
                    keyword.arg = self._spelling(str(keyword.arg))
                    named[keyword.arg] = nodes(keyword.value)[0]
                return self._call(re.sub(r"^(np|numpy)\.", "", function.id), nodes(*tree.args), named)
        raise refusal(self.text, "only arithmetic, comparisons and known functions of columns are allowed")

    def _call(self, name: str, given: tuple[Node, ...], named: dict[str, Node]) -> Node:
        if name in _SPECIALS and name not in self.functions:
            place = "on the left of" if name == "Surv" else "as a whole term of"
            raise refusal(
                self.text, f"{name}(...) is out of place; use it only {place} an analysis's formula"
            )
        if name not in self.functions:
            raise refusal(self.text, f"there is no function {name!r}; {suggestion(name, self.functions)}")
        if not (parameters := TRANSFORMS.get(name) or _SPECIALS.get(name)):
            least, most = FUNCTIONS.get(name, (1, 1))
            if named or not least <= len(given) <= most:
                count = least if least == most else f"{least} to {most:,}"
                raise refusal(self.text, f"{name} takes {count} unnamed argument{'s' * (most > 1)}")
            return Node(name, given)
        arguments = dict(zip(parameters, given, strict=False)) | named
        if len(arguments) < len(given) + len(named) or not {parameters[0]} <= set(arguments) <= {*parameters}:
            raise refusal(self.text, f"{name} takes {', '.join(parameters)}, each at most once")
        return Node(name, tuple(arguments.get(parameter, Node("literal")) for parameter in parameters))


def _compares(node: Node) -> bool:
    """The middle of `a < b < c` is used twice, so nesting chains would double the work at each level."""
    return node.operation in ("<", "<=", ">", ">=", "==", "!=") or any(map(_compares, node.operands))
