"""Deciding from the census of all rows how each text column is read, or that the file does not say."""

import re
import unicodedata
from collections import Counter, defaultdict
from typing import Any

import pyarrow as pa

from micefleet.errors import InputError, private
from micefleet.schema import CATEGORICAL_KINDS, Spellings
from micefleet.settings import ColumnSettings, Settings
from micefleet.tables import remarks
from micefleet.tables.kinds import is_free_text, is_identifier, is_personal, is_whole_by_chance, stray_word
from micefleet.tables.source import Source, Spelled
from micefleet.tables.text.cells import MACHINE_MARKS, NA_MARKS, TYPES
from micefleet.tables.text.census import FEW, Census, gap_codes
from micefleet.tables.text.delimited import CsvPiece

Spelling = dict[str, Any]
_PLAIN = re.compile(r"-?(0|[1-9]\d*)(\.0|\.\d*[1-9])?|(?i:true|false)")


def spell(census: dict[str, Census], source: Source, settings: Settings, trained: Spellings) -> Spelled:
    census = {name: census[name] for name in source.layout.names}
    judge, spellings, notes = Judge(census, source, settings), {}, {}
    for name, seen in census.items():
        spellings[name] = spelling = judge.column(name, seen, known := trained.get(name, {}))
        if spelling["type"] == "text":
            clear = {*judge.declared(name, known), *judge.marks.intersection(spelling["gaps"])}
            notes[name] = remarks.on_labels(seen, spelling, clear)
    return Spelled(
        pa.schema([(name, TYPES[each["type"]]) for name, each in spellings.items()]), spellings, notes
    )


class Judge:
    def __init__(self, census: dict[str, Census], source: Source, settings: Settings) -> None:
        self.source, self.settings = source, settings
        measured = [c for c in census.values() if c.counts["number"] + c.counts["date"] > c.counts["word"]]
        # What the table's columns of numbers and dates show of its writer: classes of cells, and gap marks.
        self.habits = sum((each.counts for each in measured), Counter[str]())
        self.marks = {mark for each in measured for mark in each.marks}
        self.has_empty_cells = any(each.counts["empty"] for each in census.values())
        dialects = [piece.dialect for piece in source.pieces if isinstance(piece, CsvPiece)]
        self.semicolons = any(dialect.separator == ";" for dialect in dialects)
        self.quotes_text = any(dialect.bare_na for dialect in dialects)

    def is_text(self, name: str, seen: Census, trained: Spelling) -> bool:
        """Whether the column is text even if all its cells are numbers or dates."""
        options, counts = self.settings.column(name), seen.counts
        # A code such as 250.10 keeps its zeros, unless a training table had numbers here.
        if trained.get("type") == "text" or (counts["padded"] and is_coded(options) and not trained):
            return True
        if options.kind == "id":
            # Identifiers keep their spelling unless they are plain integers.
            odd = "word code overlong unsigned has_comma either_order day_first month_first"
            mixed = (counts["date"] and counts["number"]) or (counts["zoned"] and counts["local"])
            return bool(mixed) or any(counts[each] for each in odd.split())
        return any(isinstance(level, str) and not _PLAIN.fullmatch(level) for level in options.levels or ())

    def declared(self, name: str, trained: Spelling) -> list[str]:
        """The labels that the settings or a training table say are real."""
        options = self.settings.column(name)
        merged = [old for olds in options.merge.values() for old in olds]
        known = (
            *(options.levels or ()),
            *merged,
            *trained.get("levels", ()),
            *self.settings.read.real_levels,
        )
        return list(map(str, known))

    def column(self, name: str, seen: Census, trained: Spelling) -> Spelling:
        options, counts = self.settings.column(name), seen.counts
        gaps = gap_codes(name, self.settings)
        typed = counts["number"] + counts["date"]
        if self.is_text(name, seen, trained):
            return self._text(name, seen, gaps, trained)
        if not typed and not counts["word"]:
            real = seen.marks.keys() & self.declared(name, {})
            return self._text(name, seen, gaps, trained) if real else {"type": "empty", "gaps": gaps}
        if not typed and seen.is_boolean:
            return {"type": "boolean", "gaps": gaps}
        if counts["word"] or (counts["number"] and counts["date"]):
            if options.kind not in CATEGORICAL_KINDS and not options.levels and not options.merge:
                self._refuse_strays(name, seen, options)
            return self._text(name, seen, gaps, trained)
        if counts["date"]:
            return {**self._dates(name, seen, trained), "gaps": gaps}
        codes = counts["code"] or counts["overlong"] or (counts["unsigned"] and counts["negative"])
        if codes and options.kind not in ("continuous", "count") and not counts["point"] + counts["comma"]:
            return self._text(name, seen, gaps, trained)
        return {**self._numbers(name, seen, trained), "gaps": gaps}

    def _cite(self, seen: Census, cell_class: str) -> str:
        row, text = seen.first[cell_class]
        return f"{private(repr(text[:80]))} in {self.source.locate(row)}"

    def _refuse_strays(self, name: str, seen: Census, options: ColumnSettings) -> None:
        counts = seen.counts
        kinds_of_words = FEW + 1 if seen.words is None else len(seen.words)
        # Some clock times, such as 10.05.30, look like dates too.
        if counts["short_year"] > 0.9 * counts["word"] and counts["short_year"] > counts["number"]:
            raise InputError(
                f"Column {name!r} has dates with no century, such as {self._cite(seen, 'short_year')}; "
                "set read.date_format, for example to %d/%m/%y."
            )
        if 2 * counts["with_unit"] > counts["word"] + counts["number"] and kinds_of_words > FEW:
            raise InputError(
                f"Column {name!r} has units in its cells, such as {self._cite(seen, 'with_unit')}; "
                "remove them, or set the column's kind to nominal or id."
            )
        usual, other = ("date", "number") if counts["date"] > counts["number"] else ("number", "date")
        strays = counts["word"] + counts[other]
        if options.kind not in ("continuous", "count", "datetime"):
            varied = len(seen.numbers) > FEW // 2 or counts["date"] > FEW // 2
            # Codes such as ticket numbers mix digits and letters in many ways.
            measured = counts["point"] + counts["comma"] + counts["date"]
            mixed_codes = kinds_of_words > FEW and 20 * strays > counts[usual] and not measured
            if mixed_codes or (strays > counts[usual] and not (varied and kinds_of_words <= 3)):
                return
        row, word = min(seen.first[each] for each in ("word", other) if each in seen.first)
        raise stray_word(name, word, self.source.locate(row), f"{usual}s")

    def _settle(
        self, name: str, seen: Census, one: str, other: str, given: bool | None, remedy: str
    ) -> bool | None:
        """Whether the column follows the convention `one` rather than `other`; None if nothing tells."""
        if seen.counts[one] and seen.counts[other]:
            raise InputError(
                f"Column {name!r} mixes two spellings, {self._cite(seen, one)} and "
                f"{self._cite(seen, other)}; use one throughout."
            )
        if given is not None and seen.counts[against := other if given else one]:
            raise InputError(
                f"Column {name!r} has {self._cite(seen, against)}, against {remedy}; correct one of them."
            )
        for counts in (seen.counts, self.habits):
            if given is None and bool(counts[one]) != bool(counts[other]):
                given = bool(counts[one])
        return given

    def _numbers(self, name: str, seen: Census, trained: Spelling) -> Spelling:
        counts, given = seen.counts, self.settings.read.decimal
        point = self._settle(name, seen, "point", "comma", given and given == ".", "read.decimal")
        if point is None and trained.get("settled"):
            point = trained["decimal"] == "."
        unclear = "either_comma" if counts["either_comma"] else "either_point"
        commas_likely = self.semicolons or self.habits["comma"]
        if point is None and (counts["either_comma"] or (counts["either_point"] and commas_likely)):
            raise InputError(
                f"Column {name!r} has {self._cite(seen, unclear)}, which is ambiguous: the mark may separate "
                "decimals or thousands; set read.decimal to '.' or ','."
            )
        fractional = counts["has_comma" if point is False else "has_point"] or counts["overlong"]
        missing = self.source.rows - counts["number"]
        fractional |= is_whole_by_chance(self.settings.column(name), counts["number"], missing)
        kind = "fraction" if fractional else "unsigned" if counts["unsigned"] else "integer"
        return {"type": kind, "decimal": "," if point is False else ".", "settled": point is not None}

    def _dates(self, name: str, seen: Census, trained: Spelling) -> Spelling:
        reading = self.settings.read
        day_first = self._settle(name, seen, "day_first", "month_first", reading.day_first, "read.day_first")
        if day_first is None and trained.get("settled"):
            day_first = trained.get("day_first")
        if day_first is None and seen.counts["either_order"]:
            raise InputError(
                f"Column {name!r} has {self._cite(seen, 'either_order')}, which is ambiguous: the day or "
                "the month may come first; set read.day_first to true or false."
            )
        zoned = self._settle(name, seen, "zoned", "local", None, "")
        if seen.counts["fine"] and seen.counts["distant"]:
            raise InputError(
                f"Column {name!r} has nanoseconds, such as {self._cite(seen, 'fine')}, and dates outside "
                "1678 to 2262, which no type holds together; list those in the column's missing_codes."
            )
        return {
            "type": "fine " * bool(seen.counts["fine"]) + ("zoned" if zoned else "time"),
            "day_first": bool(day_first),
            "date_format": reading.date_format,
            "settled": day_first is not None,
        }

    def _text(self, name: str, seen: Census, gaps: list[str], trained: Spelling) -> Spelling:
        options, known = self.settings.column(name), self.declared(name, trained)
        gaps = gaps + sorted(m for m in seen.marks if m not in known and self.is_gap(name, m, seen, trained))
        words = (seen.words or Counter()) + Counter({m: n for m, n in seen.marks.items() if m not in gaps})
        unique = is_identifier(name, len(words), words.total()) or is_free_text(words, words.total())
        unique |= is_personal(name, words)
        identifies = options.kind == "id" or (unique and not options.kind)
        declared = options.levels or options.merge
        labels = {} if identifies and not declared else one_spelling_each(words, known)
        # pandas writes the level 1 as 1.0 in a column that has gaps.
        whole = [n for n in sorted(seen.numbers) if declared and n.endswith(".0") and n not in known]
        labels |= {number: number[:-2] for number in whole if number[:-2] in known}
        kind = "varied text" if seen.words is None and not labels else "text"
        return {"type": kind, "gaps": gaps, "labels": labels}

    def is_gap(self, name: str, mark: str, seen: Census, trained: Spelling) -> bool:
        if mark in MACHINE_MARKS or mark in trained.get("gaps", ()):
            return True
        if self.settings.column(name).levels:
            return mark != "None"
        if mark not in NA_MARKS:
            return mark in self.marks and mark != "None"
        # Where text is quoted and gaps are not, or in free text, only the writer's own mark is a gap.
        if (
            (words := seen.words) is None
            or (self.quotes_text and (self.has_empty_cells or mark == "NA"))
            or (self.has_empty_cells and is_free_text(words, words.total()))
        ):
            return mark in self.marks
        # Namibia, North America: NA fits among other codes in capitals.
        among_codes = mark == "NA" and all(re.fullmatch("[A-Z]{2,5}", word) for word in words)
        among_codes &= any(re.fullmatch("..|EMEA|APAC|LATAM", word) for word in words)
        among_codes &= not words.keys() <= {"YES", "NO", "TRUE", "FALSE"}
        if among_codes and mark not in self.marks and self.has_empty_cells:
            return False
        # A writer that leaves gaps among numbers empty did not write NA for one.
        gaps_are_empty = seen.counts["empty"] or (mark == "NA" and self.habits["empty"])
        if not among_codes and (mark in self.marks or not gaps_are_empty):
            return True
        raise InputError(
            f"Column {name!r} has {mark!r}, which is ambiguous: it may be a level or a gap; list it in "
            "read.real_levels or read.missing_codes, or declare the column's levels."
        )


def is_coded(options: ColumnSettings) -> bool:
    return options.kind in ("id", "nominal", "binary") and not options.levels


def _folded(label: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", label).casefold().split()).removesuffix(".")


def one_spelling_each(words: Counter[str], known: list[str]) -> dict[str, str]:
    """Maps each variant of a label to its known spelling, or else to the commonest."""
    groups = defaultdict(list)
    for word in sorted(words, key=lambda word: (-words[word], word)):
        groups[_folded(word)].append(word)
    # Genotypes such as AA, Aa and aa differ in nothing but case.
    if len(groups) == 1 and all(len(word) <= 2 for word in words):
        return {}
    exact, chosen = set(known), {_folded(label): label for label in reversed(known)}
    pairs = ((word, chosen.get(key, group[0])) for key, group in groups.items() for word in group)
    return {word: usual for word, usual in pairs if word != usual and word not in exact}
