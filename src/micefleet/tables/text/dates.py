"""The usual spellings of dates and times."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from micefleet.tables import arrays

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {
    spelling: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for spelling in (name, name[:3], name[:4], str(number), f"{number:02}")
}
_TIME = (
    r"(?:[ t,:]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,9})\d*)?)?"
    r" ?(?P<half>[ap]m)? ?(?P<zone>z|utc|gmt|(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?)?"
)
_CLEAR = (
    r"(?P<year>[12]\d{3}|0001|9999)[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
    r"(?P<day>\d\d?)\. ?(?P<month>\d\d?)\. ?(?P<year>\d{4})",
    r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[-/ ]?(?P<month>[a-z]{3,9})\.?,?[-/ ]?(?P<year>\d{4})",
    r"(?P<month>[a-z]{3,9})\.?[-/ ](?P<day>\d\d?)(?:st|nd|rd|th)?,?[-/ ](?P<year>\d{4})",
)
_DAY_FIRST = r"(?P<day>\d\d?)[-/](?P<month>\d\d?)[-/](?P<year>\d{4})"
_MONTH_FIRST = r"(?P<month>\d\d?)[-/](?P<day>\d\d?)[-/](?P<year>\d{4})"
_DAY, _MONTH = r"(0[1-9]|[12]\d|3[01])[-.]", "(0[1-9]|1[0-2])[-.]"
#: Dates whose century is unknown.
SHORT_YEAR = rf"(?i)^(\d\d?/\d\d?/|\d\d[-.]{_MONTH}|{_MONTH}{_DAY}|\d\d?[- ][a-z]{{3}}[- ])\d\d( |$)"


@dataclass
class Dates:
    microseconds: np.ndarray
    #: Past the last microsecond.
    nanoseconds: np.ndarray
    valid: np.ndarray
    zoned: np.ndarray
    #: Whether any cell looks like a date in none of the spellings whose order is clear.
    order_matters: bool = False


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return arrays.trues_of(pc.match_substring_regex(texts, pattern))


def parse_dates(texts: pa.Array, day_first: bool, date_format: str | None) -> Dates:
    """Times with an offset are given in UTC."""
    ticks, flags = np.zeros((2, len(texts)), np.int64), np.zeros((2, len(texts)), bool)
    dates = Dates(ticks[0], ticks[1], flags[0], flags[1])
    if date_format:
        _parse_by_format(texts, date_format, dates)
    candidates = matches(
        texts, r"^\d{4}[-/.]\d\d?[-/.]\d|^(\d\d?|[A-Za-z]{3})[-/. A-Za-z].*[-/. A-Za-z]\d{4}"
    )
    for pattern in (*_CLEAR, _DAY_FIRST if day_first else _MONTH_FIRST):
        rows = np.flatnonzero(candidates & ~dates.valid)
        dates.order_matters = len(rows) > 0
        if len(rows):
            found = pc.extract_regex(arrays.chosen(texts, rows), f"(?i)^{pattern}{_TIME}$")
            if found.null_count < len(found):
                _assemble(found.drop_null(), rows[~arrays.nulls_of(found)], dates)
    return dates


def _parse_by_format(texts: pa.Array, date_format: str, dates: Dates) -> None:
    for row in np.flatnonzero(matches(texts, r"\d")):
        with suppress(ValueError):
            moment = datetime.strptime(texts[row].as_py(), date_format)
            dates.valid[row], dates.zoned[row] = True, moment.tzinfo is not None
            naive = moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
            dates.microseconds[row] = np.datetime64(naive, "us").astype(np.int64)


def _assemble(found: pa.StructArray, rows: np.ndarray, dates: Dates) -> None:
    def number(name: str) -> np.ndarray:
        return arrays.to_numpy(pc.utf8_lpad(found.field(name), 1, "0").cast(pa.int64()))

    def equals(name: str, text: str) -> np.ndarray:
        return arrays.trues_of(pc.match_like(found.field(name), text, ignore_case=True))

    spelled = pc.utf8_lower(found.field("month")).dictionary_encode()
    month = np.array([_MONTHS.get(name, 0) for name in spelled.dictionary.to_pylist()])[
        arrays.to_numpy(spelled.indices)
    ]
    months = ((number("year") - 1970) * 12 + month - 1).astype("M8[M]")
    days = months.astype("M8[D]") + (number("day") - 1)
    hour, minute, second = number("hour"), number("minute"), number("second")
    dates.valid[rows] = (
        (month > 0) & (days.astype("M8[M]") == months) & (hour < 24) & (minute < 60) & (second <= 60)
    )
    dates.zoned[rows] = ~equals("zone", "")
    hour = np.where(equals("half", ""), hour, hour % 12 + 12 * equals("half", "pm"))
    offset = np.where(equals("sign", "-"), -1, 1) * (60 * number("zone_hour") + number("zone_minute"))
    seconds = ((days.astype(np.int64) * 24 + hour) * 60 + minute - offset) * 60 + second
    fraction = arrays.to_numpy(pc.utf8_rpad(found.field("fraction"), 9, "0").cast(pa.int64()))
    dates.microseconds[rows] = seconds * 1_000_000 + fraction // 1000
    dates.nanoseconds[rows] = fraction % 1000
