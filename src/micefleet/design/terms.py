"""The terms of a formula as design columns, named, ordered and coded as formulaic does it."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from micefleet.design.expressions import Values
from micefleet.design.factors import Contrasts, Levels, Numbers, bind_factor
from micefleet.errors import InputError
from micefleet.grammar import Node, Product
from micefleet.limits import MAX_DESIGN_WIDTH
from micefleet.schema import Margin, Schema

#: Factors by label, each with whether it leaves out its reference level.
_Coding = dict[str, bool]
_Block = tuple[Numbers | Contrasts, ...]


@dataclass(frozen=True)
class Term:
    label: str
    #: The names of the design columns.
    names: tuple[str, ...]
    #: The table's columns that the term reads.
    columns: tuple[str, ...]
    #: Whether the term is one column as it stands.
    plain: bool
    #: Whether it spans what one column does: it is plain, or only centred, scaled or given another reference.
    main_effect: bool
    factors: tuple[Numbers | Levels, ...]
    _blocks: tuple[_Block, ...]

    def evaluate(self, values: Values) -> np.ndarray:
        """Float64 of shape (len(names), rows), NaN where a source is NaN. It may be a view of `values`."""
        with np.errstate(all="ignore"):
            blocks = [products([part.evaluate(values) for part in block]) for block in self._blocks]
        if len(blocks) == 1:
            return blocks[0]
        return np.concatenate([np.empty((0, len(values[self.columns[0]]))), *blocks])


def other_columns(schema: Schema, outcomes: Sequence[str]) -> list[str]:
    return [column.name for column in schema.modelled if column.name not in outcomes]


def code_terms(wanted: Sequence[Product], schema: Schema, margins: Mapping[str, Margin]) -> list[Term]:
    """Give each product just the columns that the products before it do not span."""
    distinct = {factor.label: factor for product in wanted for factor in product}
    factors = {label: bind_factor(factor, schema, margins) for label, factor in distinct.items()}
    spanned: set[frozenset[str]] = set()
    terms, width = [], 0
    for product in wanted:
        own = {factor.label: factors[factor.label] for factor in product}
        pieces = [piece for piece in _pieces(own) if frozenset(piece) not in spanned]
        spanned.update(map(frozenset, pieces))
        if not product:
            continue
        plain = len(product) == 1 and product[0].node.operation == "column"
        blocks = tuple(
            tuple(_coded(own[label], reduced) for label, reduced in piece.items())
            for piece in _merged(pieces)
        )
        parts = [[part.names for part in block] for block in blocks]
        width += sum(math.prod(map(len, block)) for block in parts)
        if width > MAX_DESIGN_WIDTH:
            raise InputError(
                f"With the term {':'.join(own)} the model has over {MAX_DESIGN_WIDTH:,} columns; "
                "use fewer terms or levels."
            )
        names = tuple(":".join(each[::-1]) for block in parts for each in itertools.product(*block[::-1]))
        columns = tuple(dict.fromkeys(name for factor in product for name in factor.node.columns))
        main_effect = len(product) == 1 and _spans_a_column(product[0].node, schema)
        terms.append(Term(":".join(own), names, columns, plain, main_effect, tuple(own.values()), blocks))
    return terms


def _spans_a_column(node: Node, schema: Schema) -> bool:
    if node.operation in ("C", "center", "scale") and (inner := node.operands[0]).operation == "column":
        column = schema[inner.value]
        return node.operation != "C" or column.categorical
    return node.operation == "column"


def _coded(factor: Numbers | Levels, reduced: bool) -> Numbers | Contrasts:
    return Contrasts(factor, reduced) if isinstance(factor, Levels) else factor


def _pieces(factors: Mapping[str, Numbers | Levels]) -> list[_Coding]:
    """Independent parts of a product's span: a set of levels spans its contrasts and the constant."""
    choices = [(True, None) if isinstance(factor, Levels) else (False,) for factor in factors.values()]
    return [
        {label: reduced for label, reduced in zip(factors, choice, strict=True) if reduced is not None}
        for choice in itertools.product(*choices)
    ]


def _merged(pieces: list[_Coding]) -> list[_Coding]:
    """A piece, and the same piece times a factor's contrasts, are that piece times all its levels."""
    merged: list[_Coding] = []
    for piece in sorted(pieces, key=len):
        for smaller in merged:
            extra = piece.keys() - smaller.keys()
            if len(extra) == 1 and smaller.items() <= piece.items() and piece[label := extra.pop()]:
                merged.remove(smaller)
                merged = _merged([*merged, piece | {label: False}])
                break
        else:
            merged.append(piece)
    return merged


def products(matrices: list[np.ndarray]) -> np.ndarray:
    """Every product of one row from each matrix, with the first matrix varying fastest."""
    result = matrices[0]
    for matrix in matrices[1:]:
        result = (matrix[:, None] * result).reshape(len(matrix) * len(result), result.shape[1])
    return result
