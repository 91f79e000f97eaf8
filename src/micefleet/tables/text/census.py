"""What the cells of a text column look like, summed over pieces in bounded space."""

import json
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from micefleet.settings import Settings
from micefleet.tables import arrays
from micefleet.tables.text.cells import GAP_MARKS, among, without_codes
from micefleet.tables.text.dates import SHORT_YEAR, matches, parse_dates
from micefleet.tables.values import as_label

MAX_WORDS = 20_000
FEW = 20
_GAP = " '\u2019\u00a0\u202f"
_NUMBER = r"^[-+\x{2212}]?((\d+|[1-9]\d{0,2}([%s]\d{3})+%s)([%s]\d*)?|[%s]\d+)([eE][-+]?\d+)?$"
_INDIAN_GROUPS = r"|[1-9]\d?(,\d\d)+,\d{3}"
_WITH_POINT = _NUMBER % ("," + _GAP, _INDIAN_GROUPS, ".", ".") + "|(?i)^[-+]?inf(inity)?$"
_WITH_COMMA = _NUMBER % ("." + _GAP, "", ",", ",")
_WITH_UNIT = r"^[-(]?[$€£¥₹] ?-?\d[\d.,]*\)?$|^-?\d[\d.,]*( ?[%$€£]| [A-Za-zµ°/]{1,6}\d?)$"
_MORE_THAN_A_WORD = r"^([-+\x{2212}(.,$€£¥₹\d]|[A-Za-z]{3,9}\.?[-/ ]\d|(?i:inf))"


@dataclass
class Census:
    """Cells are counted by *class*: one of empty, mark, number, date and word, and any finer ones."""

    counts: Counter[str] = field(default_factory=Counter)
    #: The first row and text of each class.
    first: dict[str, tuple[int, str]] = field(default_factory=dict)
    #: How often each gap mark and each word occurs. `words` is None past `MAX_WORDS`.
    marks: Counter[str] = field(default_factory=Counter)
    words: Counter[str] | None = field(default_factory=Counter)
    #: Distinct numbers, up to a few more than `FEW`.
    numbers: set[str] = field(default_factory=set)
    #: The text of the last cell.
    last: str = ""

    @property
    def is_boolean(self) -> bool:
        return bool(self.words) and all(word.lower() in ("true", "false") for word in self.words or ())

    def add(self, later: Census, offset: int) -> None:
        """`offset` is the table's row number of the first row of `later`."""
        self.counts.update(later.counts)
        self.marks.update(later.marks)
        self.last = later.last if later.counts.total() else self.last
        self.first = {name: (row + offset, text) for name, (row, text) in later.first.items()} | self.first
        if self.words is not None and later.words is not None:
            self.words.update(later.words)
        if later.words is None or len(self.words or ()) > MAX_WORDS:
            self.words = None
        if len(self.numbers) <= FEW:
            self.numbers |= later.numbers


def gap_codes(name: str, settings: Settings) -> list[str]:
    codes = (*settings.read.missing_codes, *settings.column(name).missing_codes)
    return [str(as_label(code, pa.string())).strip() for code in codes]


def gather(table: pa.Table, settings: Settings) -> dict[str, Census]:
    """The census of a settled piece."""
    found = {}
    for column, cells in zip(table.schema, table.columns, strict=True):
        array, codes = arrays.single(cells), gap_codes(column.name, settings)
        if types.is_dictionary(array.type):
            found[column.name] = _of_text(array, codes, settings.read.date_format)
        else:
            marks = json.loads((column.metadata or {}).get(b"marks", "{}"))
            found[column.name] = _of_plain(array, codes, Counter(marks))
    return found


def _of_plain(array: pa.Array, codes: list[str], marks: Counter[str]) -> Census:
    census = Census(Counter(empty=array.null_count - marks.total()), marks=marks)
    if (array := without_codes(array, codes)).null_count == len(array):
        return census
    if types.is_timestamp(array.type):
        classes = ["date", "zoned" if array.type.tz else "local"]
    else:
        classes = ["number"] if types.is_integer(array.type) else ["number", "point", "has_point"]
    row = int(np.argmin(arrays.nulls_of(array)))
    census.counts.update(dict.fromkeys(classes, len(array) - array.null_count))
    census.first = dict.fromkeys(classes, (row, str(array[row].as_py())))
    if "number" in classes:
        distinct = array[:200].unique()
        distinct = (distinct if len(distinct) > FEW + 1 else array.unique()).drop_null()
        census.numbers = set(map(str, distinct[: FEW + 1].to_pylist()))
        if types.is_integer(array.type) and pc.min(array).as_py() < 0:
            census.counts["negative"] = 1
    elif _distant(arrays.to_numpy(array.drop_null()).view(np.int64)).any():
        census.counts["distant"] = 1
    return census


def _distant(microseconds: np.ndarray) -> np.ndarray:
    """Too far from 1970 to be counted in nanoseconds."""
    return np.abs(microseconds) >= 2**63 // 1000


def _of_text(array: pa.DictionaryArray, codes: list[str], date_format: str | None) -> Census:
    texts = pc.utf8_trim_whitespace(array.dictionary)
    positions = np.where(arrays.nulls_of(array), len(texts), arrays.to_numpy(array.indices))
    counts = np.bincount(positions, minlength=len(texts) + 1)[:-1]
    census = Census(Counter(empty=array.null_count, spaced=not texts.equals(array.dictionary)))
    census.last = "".join(array[-1:].drop_null().to_pylist()).strip()

    def counted(chosen: np.ndarray) -> Counter[str]:
        total: Counter[str] = Counter()
        for text, count in zip(arrays.chosen(texts, chosen).to_pylist(), counts[chosen], strict=True):
            total[text] += int(count)
        return total

    coded = among(texts, codes)
    classes = {"empty": among(texts, [""]), "mark": among(texts, GAP_MARKS) & ~coded}
    rest = ~(coded | classes["empty"] | classes["mark"])
    if len(rows := np.flatnonzero(rest & matches(texts, r"\d" if date_format else _MORE_THAN_A_WORD))):
        for name, chosen in _classify(arrays.chosen(texts, rows), date_format).items():
            classes[name] = np.zeros(len(texts), bool)
            classes[name][rows] = chosen
        rest &= ~(classes["number"] | classes["date"])
        census.numbers = set(arrays.chosen(texts, classes["number"])[: FEW + 1].to_pylist())
    classes["word"] = rest
    for name, chosen in classes.items():
        if chosen.any():
            # A dictionary lists cells in order of appearance.
            position = int(np.argmax(chosen))
            census.counts[name] += int(counts[chosen].sum())
            census.first[name] = int(np.argmax(positions == position)), texts[position].as_py()
    census.marks = counted(classes["mark"])
    census.words = counted(rest) if rest.sum() <= 2 * MAX_WORDS else None
    return census


def _classify(texts: pa.Array, date_format: str | None) -> dict[str, np.ndarray]:
    by_point, by_comma = matches(texts, _WITH_POINT), matches(texts, _WITH_COMMA)
    by_day = parse_dates(texts, True, date_format)
    by_month = parse_dates(texts, False, date_format) if by_day.order_matters else by_day
    date = by_day.valid | by_month.valid
    number = (by_point | by_comma) & ~date
    classes = {"number": number, "date": date}
    if number.any():
        has_point, has_comma = number & matches(texts, "[.eEiI]"), number & matches(texts, "[,eEiI]")
        classes |= {
            "point": number & ~by_comma & matches(texts, "[.,]"),
            "comma": number & ~by_point,
            "has_point": has_point,
            "has_comma": has_comma,
            "either_point": by_point & by_comma & has_point & ~has_comma,
            "either_comma": by_point & by_comma & has_comma & ~has_point,
            "negative": number & matches(texts, "^[-\u2212]"),
            "padded": number & matches(texts, r"^0\d+\.|\.\d+0$"),
            "code": number & matches(texts, r"^\+?0\d+$|^\+\d{9,}$"),
        }
        long = np.flatnonzero(number & matches(texts, r"^[-+]?\d{19,}$"))
        for name, limit in (("unsigned", 2**63), ("overlong", 2**64)):
            classes[name] = np.zeros(len(texts), bool)
            classes[name][long] = [
                not -(2**63) <= int(text[:30]) < limit for text in arrays.chosen(texts, long).to_pylist()
            ]
    if date.any():
        zoned = by_day.zoned | by_month.zoned
        classes |= {
            "day_first": date & ~by_month.valid,
            "month_first": date & ~by_day.valid,
            "either_order": by_day.valid & by_month.valid & (by_day.microseconds != by_month.microseconds),
            "fine": date & (by_day.nanoseconds + by_month.nanoseconds > 0),
            "distant": date & _distant(by_day.microseconds),
            "zoned": date & zoned,
            "local": date & ~zoned,
        }
    if (word := ~(number | date)).any():
        classes |= {
            "short_year": word & matches(texts, SHORT_YEAR),
            "with_unit": word & matches(texts, _WITH_UNIT),
        }
    return classes
