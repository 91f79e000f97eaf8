"""The shapes that a model can have, and how they are spelled in summaries and settings."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from micefleet.design.curves import CALENDAR_PARTS, PERIODS
from micefleet.errors import InputError, suggestion
from micefleet.grammar import quote
from micefleet.schema import Schema

SEPARATOR = " ~ "
CELLS = "cells"
#: Functions of a predictor. The first is the column as it stands, which only a product adds.
CURVES = ("", CELLS, "log", "square", "curve", "fine_curve", "spikes", "values", *PERIODS, *CALENDAR_PARTS)


class Part(NamedTuple):
    kind: str
    column: str | None = None

    def __str__(self) -> str:
        if self.column is None:
            return self.kind
        return f"{self.kind}({quote(self.column)})" if self.kind else quote(self.column)


#: One part, or the two curves of a product.
Shape = tuple[Part, ...]
#: By target.
Shapes = dict[str, set[Shape]]

_OF_TARGET = [
    LOG := (Part("log scale"),),
    SHIFTED_LOG := (Part("shifted log scale"),),
    SPIKES := (Part("spikes"),),
    UNEVEN := (Part("uneven spread"),),
    MODES := (Part("modes"),),
    CLOSE_FIT := (Part("close fit"),),
    MATCHED := (Part("matching"),),
    NORMAL_DRAWS := (Part("normal draws"),),
]
WITHIN, UNSHRUNK = "within", "unshrunk"


def is_term(shape: Shape) -> bool:
    return shape[0].column is not None and shape[0].kind in CURVES


def is_lasting(shape: Shape) -> bool:
    """Whether the observed values decide it, whatever fills the gaps of other columns."""
    return shape in (LOG, SHIFTED_LOG, SPIKES, MATCHED, NORMAL_DRAWS) or shape[0].kind == WITHIN


def columns_with(kind: str, shapes: Iterable[Shape]) -> list[str]:
    return sorted(str(shape[0].column) for shape in shapes if shape[0].kind == kind)


def product(first: Part, second: Part) -> Shape:
    return tuple(sorted((first, second), key=str))


def spelled(shape: Shape) -> str:
    return ":".join(map(str, shape))


def label(target: str, shape: Shape) -> str:
    return f"{quote(target)}{SEPARATOR}{spelled(shape)}"


def read_labels(labels: Iterable[str], schema: Schema, setting: str) -> Shapes:
    """Those of `labels` that are shapes. The rest are rules."""
    shapes: Shapes = {}
    if not (labels := [text for text in labels if SEPARATOR in _outside_quotes(text)]):
        return shapes
    names = {quote(column.name): column.name for column in schema.columns}
    every = (Part(kind, name) for name in names.values() for kind in (*CURVES, WITHIN, UNSHRUNK))
    parts = {str(part): part for part in every}
    single = {text: (part,) for text, part in parts.items() if part.kind}
    single |= {spelled(shape): shape for shape in _OF_TARGET}
    for text in labels:
        at = _outside_quotes(text).index(SEPARATOR)
        target, right = text[:at].strip(), text[at + len(SEPARATOR) :].strip()
        if target not in names and target.startswith("`"):
            # A rule's own column, which exists only while the rule has gaps to fill.
            continue
        if target not in names:
            raise InputError(f"Bad setting {setting}: {text!r} names no column; {suggestion(target, names)}")
        if not (shape := single.get(right) or next(_products(right, parts), None)):
            raise InputError(f"Bad setting {setting}: {text!r} names no shape; {suggestion(right, single)}")
        shapes.setdefault(names[target], set()).add(shape)
    return shapes


def _outside_quotes(text: str) -> str:
    return "`".join("_" * len(piece) if at % 2 else piece for at, piece in enumerate(text.split("`")))


def _products(text: str, parts: dict[str, Part]) -> Iterator[Shape]:
    for at in (at for at, character in enumerate(text) if character == ":"):
        first, second = parts.get(text[:at]), parts.get(text[at + 1 :])
        if (
            first
            and second
            and {first.kind, second.kind} <= set(CURVES)
            and (first.kind == CELLS) == (second.kind == CELLS)
        ):
            yield product(first, second)
