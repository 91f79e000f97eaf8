"""Settings that settle what an input file leaves ambiguous."""

import codecs
from typing import Annotated, Literal

from pydantic import Field, field_validator

from micefleet.settings.strict import StrictModel

Format = Literal["parquet", "csv", "excel", "stata", "spss", "sas"]


class Reading(StrictModel):
    """How to read the input."""

    format: Format | None = None
    """The format of the files. By default their names tell."""
    encoding: str = "utf-8"
    """The encoding of a CSV, Stata, SPSS or SAS file, such as cp1252 or utf-16."""
    separator: Annotated[str, Field(pattern=r"^[\t -!#-~]$")] | None = None
    """The character between the cells of a CSV file. Detected by default."""
    header_row: Annotated[int, Field(ge=1, le=1000)] | None = None
    """The row that holds the column names, counting from 1. By default, the first that is not a title."""
    sheet: str | None = None
    """The sheet of a workbook. Needed if several hold tables."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. Needed if no number in the file shows whether 1,234 is above a thousand."""
    day_first: bool | None = None
    """Whether 03/04/2024 is in April. Needed if no date in the file shows it."""
    date_format: str | None = None
    """A further spelling of dates, in strptime codes such as %d/%m/%y."""
    missing_codes: tuple[str | int | float, ...] = ()
    """Values that stand for a gap in every column of a CSV file or workbook."""
    real_levels: tuple[str, ...] = ()
    """Text that looks like a gap but is a level in text columns, such as NA for Namibia."""

    @property
    def codec(self) -> str:
        """The encoding under its standard name."""
        return codecs.lookup(self.encoding).name.removesuffix("-sig")

    @field_validator("encoding")
    @classmethod
    def _known(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except (LookupError, ValueError):
            raise ValueError(f"{encoding!r} is no text encoding; try utf-8, cp1252 or utf-16") from None
        return encoding
