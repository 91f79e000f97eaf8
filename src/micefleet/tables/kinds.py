"""What a column is, judged from its type, its name and its tally."""

import re
from collections.abc import Collection
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from micefleet.errors import InputError, private
from micefleet.limits import MAX_LEVELS
from micefleet.methods import method_named
from micefleet.notes import Note
from micefleet.schema import CATEGORICAL_KINDS, Column, Kind, Label
from micefleet.settings import ColumnSettings
from micefleet.tables import arrays, values
from micefleet.tables.tally import Tally, wants_labels

IDENTIFIER = Note("identifier", "it is an identifier")
IDENTIFYING = Note("identifying", "its labels may identify people")
UNOBSERVED = Note("unobserved", "it has no observed value")
_ENTITIES = (
    "patient|subject|participant|respondent|person|customer|user|account|record|case|member|order|invoice"
)
_ID_NAME = re.compile(
    r"(^| )(id|uid|uuid|guid|identifier|mrn|ssn|pid|eid|seqn)$|^id |(patient|subj|user|case|row|record)id$"
)
_ENTITY_NAME = re.compile(
    rf"(^| )({_ENTITIES}|serial|key|code|ref|phone|email|name|row|number|no|nr)$|^index$|^unnamed"
)
_PEOPLE = f"{_ENTITIES}|client|employee|student|pupil|doctor|contact|owner"
_PERSONAL_NAME = re.compile(
    rf"^(({_PEOPLE}) )?((first|last|full|given|family|middle|maiden|sur|fore|nick|user|screen) ?)?name$"
    r"|(^| )(e ?mail|phone|telephone|mobile|passport|iban|ip|address)( (address|number|no))?( line)?( \d)?$"
)
_EMAIL = re.compile(r"[^@\s]+@[^@\s]+\.\w+")
#: A column with no more labels than this holds categories, whatever its name.
FEW_LABELS = 10
_QUANTITY_NAME = re.compile(
    r"(^| )(years?|months?|weeks?|days?|hours?|time|t|age|dose|rank|score|count|income|per)( |$)"
)
_POSTCODE_NAME = re.compile(r"(^| )(zip|zipcode|postcode|postal|plz|fips)( code)?( \d)?$")
_DECIMAL_NUMBER = re.compile(r"\s*-?\d+\.\d+\s*")


def infer_column(
    name: str, arrow_type: pa.DataType, tally: Tally, options: ColumnSettings, rows: int, keep_order: bool
) -> Column:
    """`keep_order` says that someone chose the order of the column's dictionary."""
    plain = arrays.plain_type(arrow_type)
    blank = Column(name, "id", "", rows - tally.observed)
    if options.kind == "id":
        return carried(blank, arrow_type, Note("declared_id", "its kind is set to id"))
    if options.levels and options.kind not in (None, *CATEGORICAL_KINDS):
        raise InputError(
            f"Column {name!r} has levels but the kind {options.kind}; drop one of the two settings."
        )
    if not tally.observed and not options.derive:
        return carried(blank, arrow_type, UNOBSERVED)
    if not tally.observed and not (options.levels or tally.dictionaries or types.is_boolean(plain)):
        dtype = arrays.stored_dtype(plain) or np.dtype("M8[us]" if options.kind == "datetime" else "f8")
        kind: Kind = "datetime" if dtype.kind in "mM" else "continuous"
        return replace(blank, kind=kind, dtype=dtype.name, step=int(dtype.kind != "f"))
    if wants_labels(arrow_type, options):
        return _from_labels(blank, arrow_type, tally, options, keep_order)
    if arrays.stored_dtype(plain) is not None:
        return _from_numbers(blank, plain, tally, options)
    if options.kind:
        raise _unsuited(name, options.kind, plain, "id")
    return carried(blank, arrow_type, Note("unsuited_type", f"values of type {plain} cannot be imputed"))


def carried(column: Column, arrow_type: pa.DataType, reason: Note) -> Column:
    plain, dtype = arrays.plain_type(arrow_type), ""
    if types.is_floating(plain) or (types.is_integer(plain) and not column.missing):
        dtype = str(arrays.stored_dtype(plain))
    elif arrays.is_text(plain) and not column.missing:
        dtype = "str"
    elif not values.can_be_labels(plain) and not arrays.is_storable(plain):
        raise InputError(f"Column {column.name!r} is {plain}, which cannot be stored; convert or drop it.")
    return Column(column.name, "id", dtype, column.missing, notes=(reason,))


def with_levels(column: Column, kind: Kind, levels: list[Any]) -> Column:
    if len(levels) > MAX_LEVELS:
        raise too_many_levels(column.name)
    dtype = np.min_scalar_type(-max(len(levels), 1)).name
    return Column(column.name, kind, dtype, column.missing, tuple(levels))


def too_many_levels(name: str) -> InputError:
    return InputError(
        f"Column {name!r} has more levels than the limit of {MAX_LEVELS:,}; merge some or set its kind to id."
    )


def stray_word(name: str, word: str, where: str, meaning: str = "numbers") -> InputError:
    return InputError(
        f"Column {name!r} holds {meaning}, but {where} has {private(repr(word[:80]))}; correct it, list it "
        "in the column's missing_codes, or set the column's kind to nominal or id."
    )


def first_word_among_numbers(tally: Tally) -> tuple[int, str] | None:
    """The mark of a text column that would be numeric but for a few words: a row and its word."""
    labels = tally.labels or {}
    words = []
    for label, row in labels.items():
        if not isinstance(label, str):
            return None
        if not _DECIMAL_NUMBER.fullmatch(label) and not re.fullmatch(
            r"-?(0|[1-9]\d*)|-?[\d.]+e[-+]?\d+", label
        ):
            words.append((row, label))
            if len(words) > 5:
                return None
    return min(words) if words and len(labels) > 10 * len(words) else None


def is_identifier(name: str, distinct: int, observed: int) -> bool:
    """Whether text with this many distinct values names rows rather than groups them."""
    words = _words(name)
    if _ID_NAME.search(words):
        # A site's id groups rows, but a patient's must never be given to another, however often it repeats.
        of_groups = observed >= 10 * distinct and not re.search(f"^id$|{_ENTITIES}", words)
        return distinct == observed or (distinct > 10 and not of_groups)
    return distinct > 0.9 * observed and (observed >= 8 or bool(_ENTITY_NAME.search(words)))


def is_personal(name: str, labels: Collection[Label]) -> bool:
    """Whether text holds names or ways to reach people, however often they repeat."""
    if 2 * sum(isinstance(each, str) and "@" in each and bool(_EMAIL.search(each)) for each in labels) > len(
        labels
    ):
        return True
    return len(labels) > FEW_LABELS and bool(_PERSONAL_NAME.search(_words(name)))


def is_named_for_people(name: str) -> bool:
    return bool(re.search(rf"(^| )({_PEOPLE})$", _words(name)))


def is_free_text(labels: Collection[Label], observed: int) -> bool:
    """Whether the labels seldom repeat, and run to five words or so."""
    varied = len(labels) > max(7, 0.2 * observed)
    return varied and sum(str(label).count(" ") for label in labels) >= 4 * len(labels)


def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def _is_to_be_modelled(options: ColumnSettings) -> bool:
    return bool(
        options.kind or options.levels or options.merge or options.method or options.derive or options.bounds
    )


def _unsuited(name: str, kind: str, plain: pa.DataType, remedy: str) -> InputError:
    held = "text" if arrays.is_text(plain) else f"{plain} values"
    return InputError(
        f"Column {name!r} holds {held}, so its kind cannot be {kind}; use {remedy}, or convert the column."
    )


def _from_labels(
    blank: Column, arrow_type: pa.DataType, tally: Tally, options: ColumnSettings, keep_order: bool
) -> Column:
    name, plain = blank.name, arrays.plain_type(arrow_type)
    ordered = types.is_dictionary(arrow_type) and arrow_type.ordered
    if options.kind not in (None, *CATEGORICAL_KINDS):
        raise _unsuited(name, str(options.kind), plain, "binary, ordinal, nominal or id")
    if not (_is_to_be_modelled(options) or ordered or types.is_boolean(plain)) and (
        reason := why_carried(name, tally)
    ):
        return carried(blank, arrow_type, reason)
    if tally.labels is None:
        raise too_many_levels(name)
    if options.levels:
        levels = values.declared_levels(name, arrow_type, options)
    elif types.is_boolean(plain) and not options.merge:
        levels = [False, True]
    elif tally.dictionaries and (ordered or keep_order):
        levels = _dictionary_order(name, tally.dictionaries, ordered)
    elif (
        options.kind == "ordinal" and len(tally.labels) > 2 and not all(map(_starts_with_digit, tally.labels))
    ):
        levels = _natural_order(name, list(tally.labels))
    else:
        levels = sorted(tally.labels, key=_numeric_order if options.kind == "ordinal" else None)
    if options.kind == "binary" and len(levels) > 2:
        listed = private(", ".join(map(repr, levels[:5])))
        raise InputError(
            f"Column {name!r} has {len(levels)} levels ({listed}), too many for binary; use nominal."
        )
    kind: Any = options.kind or ("binary" if len(levels) == 2 else "ordinal" if ordered else "nominal")
    return with_levels(blank, kind, levels)


def _starts_with_digit(label: Label) -> bool:
    return not isinstance(label, str) or label[:1].isdigit()


def _numeric_order(label: Any) -> Any:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), label) if isinstance(label, str) else label


def _natural_order(name: str, labels: list[Any]) -> list[Label]:
    """Labels such as grade1 and grade2 have an order of their own. Words do not."""
    if len({re.sub(r"\d+", "", label) for label in labels}) > 1 and max(map(len, labels)) > 1:
        listed = private(", ".join(map(repr, sorted(labels)[:5])))
        raise InputError(
            f"Column {name!r} is ordinal, but the order of {listed} is unknown; list its levels in order."
        )
    return sorted(labels, key=_numeric_order)


def why_carried(name: str, tally: Tally) -> Note | None:
    if tally.labels is None:
        return Note(
            "many_values", f"it has over {MAX_LEVELS:,} distinct values, like an identifier or free text"
        )
    if is_free_text(tally.labels, tally.observed):
        return Note("free_text", "it is free text")
    if is_identifier(name, len(tally.labels), tally.observed):
        return IDENTIFIER
    return IDENTIFYING if is_personal(name, tally.labels) else None


def _dictionary_order(name: str, dictionaries: list[tuple[Label, ...]], ordered: bool) -> list[Label]:
    """The one order that agrees with every file's dictionary, or else sorted if order means nothing."""
    if len(dictionaries) == 1:
        return list(dictionaries[0])
    sorter: TopologicalSorter[Label] = TopologicalSorter({labels[0]: () for labels in dictionaries if labels})
    for labels in dictionaries:
        for before, after in pairwise(labels):
            sorter.add(after, before)
    levels: list[Label] = []
    try:
        sorter.prepare()
        while len(ready := sorter.get_ready()) == 1:
            levels += ready
            sorter.done(*ready)
        if not ready:
            return levels
    except CycleError:
        pass
    if ordered:
        raise InputError(
            f"The files do not settle the order of the levels of {name!r}; list its levels in order."
        )
    return sorted({label for labels in dictionaries for label in labels})


def _from_numbers(blank: Column, plain: pa.DataType, tally: Tally, options: ColumnSettings) -> Column:
    dtype = arrays.stored_dtype(plain)
    assert dtype is not None
    column = replace(blank, dtype=dtype.name, step=tally.step)
    if dtype.kind in "mM":
        if options.kind not in (None, "datetime", "continuous"):
            raise _unsuited(blank.name, str(options.kind), plain, "datetime")
        return replace(column, kind="datetime")
    if options.kind == "datetime":
        raise _unsuited(blank.name, "datetime", plain, "continuous")
    if dtype.kind == "f" and is_whole_by_chance(options, tally.observed, blank.missing):
        column = replace(column, step=0)
    counts = column.step == 1 and tally.low >= 0
    if options.kind == "count" and not counts:
        raise InputError(
            f"Column {blank.name!r} is no count: it has negative or fractional values; use continuous."
        )
    if types.is_decimal(plain):
        column = replace(column, step=10.0**-plain.scale)
    elif dtype.kind in "iu" and max(-tally.low, tally.high) > 2**53 > tally.high - tally.low:
        column = replace(column, origin=tally.low)
    if tally.step and not _is_to_be_modelled(options) and _is_integer_identifier(blank, tally, dtype):
        return carried(blank, plain, IDENTIFIER)
    if tally.sample is not None and not types.is_decimal(plain) and _may_be_levels(options):
        levels = tally.sample.tolist()
        if len(levels) == 2 and (levels == [0, 1] or tally.observed >= 10):
            return with_levels(blank, "binary", levels)
    kind: Any = options.kind or ("count" if counts else "continuous")
    return replace(column, kind=kind)


def is_whole_by_chance(options: ColumnSettings, observed: int, missing: int) -> bool:
    """Whether a derived column has too few values to show that what its formula gives should be rounded."""
    return bool(options.derive) and options.kind != "count" and observed < max(30, missing)


def _may_be_levels(options: ColumnSettings) -> bool:
    return not (options.kind or options.derive or options.bounds or _wants_numbers(options.method))


def _wants_numbers(method: str | None) -> bool:
    return bool(method and method_named(method).has_sigma)


def holds_codes(column: Column, tally: Tally, options: ColumnSettings) -> bool:
    """Whether a column of whole numbers is named like a postcode or a clinic's id, and so is nominal."""
    return (
        is_named_as_code(column.name)
        and column.kind == "count"
        and tally.step == 1
        and _may_be_levels(options)
    )


def is_named_as_code(name: str) -> bool:
    return bool(_ID_NAME.search(words := _words(name)) or _POSTCODE_NAME.search(words))


def _is_integer_identifier(blank: Column, tally: Tally, dtype: np.dtype) -> bool:
    assert tally.sample is not None and tally.counts is not None
    words, sampled = _words(blank.name), int(tally.counts.sum())
    if _ID_NAME.search(words):
        return is_identifier(blank.name, len(tally.sample), sampled)
    if len(tally.sample) < 0.98 * sampled or sampled < 3:
        return False
    if dtype.kind != "f" and np.median(np.abs(tally.sample.astype(float))) >= 1e15:
        return True
    if _QUANTITY_NAME.search(words):
        return False
    dense = tally.high - tally.low < 1.25 * (tally.observed + blank.missing)
    if _ENTITY_NAME.search(words):
        return dense or sampled >= 20
    return dense and sampled >= 30 and (dtype.kind != "f" or tally.low >= 1000)
