"""Text in tables that have types, read by the rules for the cells of a CSV file.

A column's tally shows whether those rules could change anything, so a clean table needs no further pass.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import pyarrow as pa

from micefleet.schema import Spellings
from micefleet.settings import Settings
from micefleet.tables import arrays, kinds, remarks
from micefleet.tables.source import Part, Source, Spelled
from micefleet.tables.tally import Tally
from micefleet.tables.text import cells
from micefleet.tables.text.census import FEW, Census, gap_codes, gather
from micefleet.tables.text.conventions import Judge, one_spelling_each
from micefleet.tasks import Mapper

_NUMBER = re.compile(r"[-+\u2212]?(?!0\d|\d{16})[.,]?\d[\d.,' ]*([eE][-+]?\d+)?")
_DATE = re.compile(r"\d+[-/.]\w+[-/.]\d.*")
_VALUE_KINDS = ("continuous", "count", "datetime")


def respell(
    source: Source, tallies: Mapping[str, Tally], settings: Settings, trained: Spellings, mapper: Mapper
) -> Spelled:
    """With a spelling for just those text columns that are not to be taken as they stand."""
    names = [
        name
        for name, tally in tallies.items()
        if tally.examples and _needs_census(name, tally, source, settings, trained.get(name, {}))
    ]
    census: dict[str, Census] = defaultdict(Census)
    for start, found in (
        mapper(partial(_gather, source.layout, names, settings), source.parts()) if names else ()
    ):
        for name, seen in found.items():
            census[name].add(seen, start)
    judge, layout, spellings, notes = _HeldJudge(census, source, settings), source.layout, {}, {}
    for name, seen in census.items():
        known, options = trained.get(name, {}), settings.column(name)
        spelling = judge.column(name, seen, known)
        if spelling["type"] in ("text", "varied text"):
            # Letter case is the user's own here, unless the training table was a file that had it folded.
            folds = "labels" in known and not known.get("keeps_case")
            variants = {} if known or options.levels else one_spelling_each(seen.words or Counter(), [])
            labels = spelling["labels"] if folds or options.levels else {}
            spelling |= {"type": "text", "labels": labels, "keeps_case": not folds}
            notes[name] = remarks.on_labels(seen, spelling, judge.declared(name, known))
            notes[name] += remarks.on_variants({} if options.merge else variants)
            changes = labels or spelling["gaps"] or seen.counts["spaced"] or "empty" in seen.first
        else:
            changes = True
            layout = layout.set(layout.get_field_index(name), pa.field(name, cells.TYPES[spelling["type"]]))
        declared = not _is_open(name, source, settings)
        notes[name] = [*notes.get(name, ()), *remarks.on_held_text(seen, spelling, declared)]
        if changes:
            spellings[name] = spelling
    return Spelled(layout, spellings, notes)


class _HeldJudge(Judge):
    """A table with types has gaps of its own, and text that someone may have chosen as labels."""

    def is_text(self, name: str, seen: Census, trained: dict[str, Any]) -> bool:
        counts, options = seen.counts, self.settings.column(name)
        if pa.types.is_dictionary(self.source.layout.field(name).type) or trained.get("type") == "text":
            return True
        if trained or options.kind in _VALUE_KINDS:
            return not (counts["number"] or counts["date"] or seen.is_boolean)
        measured = counts["point"] or len(seen.numbers) > FEW // 2
        return bool(counts["word"] or counts["date"] or not measured) or not _is_open(
            name, self.source, self.settings
        )

    def is_gap(self, name: str, mark: str, seen: Census, trained: dict[str, Any]) -> bool:
        # These words can be real labels.
        if mark in (*cells.NA_MARKS, "NULL") and not self.settings.column(name).levels:
            return mark in trained.get("gaps", ())
        return super().is_gap(name, mark, seen, trained)


def _is_open(name: str, source: Source, settings: Settings) -> bool:
    """Whether no setting, name or dtype says what the column's text is."""
    options, is_category = settings.column(name), pa.types.is_dictionary(source.layout.field(name).type)
    return not (
        options.kind or options.levels or options.merge or is_category or kinds.is_named_as_code(name)
    )


def _needs_census(
    name: str, tally: Tally, source: Source, settings: Settings, trained: dict[str, Any]
) -> bool:
    options, forms = settings.column(name), source.original.get("frame", {}).get("forms", {})
    if not arrays.is_text(arrays.plain_type(source.layout.field(name).type)) or "tagged" in forms.get(
        name, {}
    ):
        return False
    merged = [old for olds in options.merge.values() for old in olds]
    declared = [str(label) for label in (*(options.levels or ()), *merged, *trained.get("levels", ()))]
    if any(not label or label != label.strip() for label in declared):
        return False
    labels = {str(label) for each in (tally.labels or (), *tally.dictionaries) for label in each}
    if options.kind in _VALUE_KINDS or (trained and trained["type"] != "text"):
        return True
    if trained or options.levels:
        return not labels <= set(declared) or not labels.isdisjoint(gap_codes(name, settings))
    marks = {"", *cells.GAP_MARKS, *gap_codes(name, settings)}
    examples = [text for label in tally.examples if (text := str(label).strip()) not in marks]
    is_open = _is_open(name, source, settings)
    if is_open and all(map(_NUMBER.fullmatch, examples)):
        return True
    if not options.kind and kinds.why_carried(name, tally):
        return False
    return (
        not labels.isdisjoint(marks)
        or any(label != label.strip() for label in labels)
        or len(set(map(str.casefold, labels))) < len(labels)
        or (is_open and any(_NUMBER.fullmatch(text) or _DATE.fullmatch(text) for text in examples))
    )


def _gather(
    layout: pa.Schema, names: list[str], settings: Settings, part: Part
) -> tuple[int, dict[str, Census]]:
    table = part.read(layout, {}, again=True)
    texts = {name: cells.encoded(arrays.single(table[name].cast(pa.large_string()))) for name in names}
    return part.start, gather(arrays.table_of(texts), settings)
