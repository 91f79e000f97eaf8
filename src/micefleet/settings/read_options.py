"""Settings that settle what an input file leaves ambiguous."""

import codecs
import datetime
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from micefleet.limits import MAX_COLUMNS
from micefleet.settings.strict import StrictModel

Format = Literal["parquet", "csv", "json", "orc", "excel", "stata", "spss", "sas", "delta", "iceberg"]
Quoting = Literal["doubled", "backslash", "none"]


def _date_as_text(value: object) -> object:
    """YAML makes a date of one without quotes."""
    return value.isoformat() if isinstance(value, datetime.date) else value


class Reading(StrictModel):
    """How to read the input."""

    format: Format | None = None
    """The format of the files. By default their names tell."""
    encoding: str = "utf-8"
    """The encoding of a CSV, Stata, SPSS or SAS file, such as cp1252 or utf-16."""
    separator: Annotated[str, Field(pattern=r"^[\t -!#-~]$")] | None = None
    """The character between the cells of a CSV file. Detected by default."""
    quoting: Quoting | None = None
    """How a CSV file writes a quote within a cell: doubled, after a backslash as Spark does, or as it is,
    with no cell quoted and separators escaped, as Snowflake does. Detected by default."""
    header_row: Annotated[int, Field(ge=0, le=1000)] | None = None
    """The row that holds the column names, counting from 1, or 0 if none does. By default, the first that
    is not a title."""
    names: Annotated[tuple[str, ...], Field(min_length=1, max_length=MAX_COLUMNS)] | None = None
    """The names of all the file's columns. With no header, column_1, column_2 and so on by default."""
    sheet: str | None = None
    """The sheet of a workbook. Needed if several hold tables."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. Needed if no number in the file shows whether 1,234 is above a thousand."""
    day_first: bool | None = None
    """Whether 03/04/2024 is in April. Needed if no date in the file shows it."""
    date_format: str | None = None
    """A further spelling of dates, in strptime codes such as %d/%m/%y."""
    missing_codes: tuple[str | int | float, ...] = ()
    """Values that stand for a gap in every column."""
    real_levels: tuple[str, ...] = ()
    """Text that looks like a gap but is a level in text columns, such as NA for Namibia."""
    where: dict[str, Annotated[str | int | bool, BeforeValidator(_date_as_text)]] = Field(
        default_factory=dict
    )
    """Of a Delta, Iceberg or SQL table, read the rows in which these columns have these values."""
    table: Annotated[str, Field(min_length=1)] | None = None
    """The table or view of a database, as NAME or SCHEMA.NAME."""
    query: Annotated[str, Field(min_length=1)] | None = None
    """A SELECT statement, in place of table."""

    def of_any_rows(self) -> Self:
        """Without the settings that choose rows, which do not carry over to another input."""
        return self.model_copy(update={"where": {}, "table": None, "query": None})

    @property
    def codec(self) -> str:
        """The encoding under its standard name."""
        return codecs.lookup(self.encoding).name.removesuffix("-sig")

    @model_validator(mode="after")
    def _names_lose_no_row(self) -> Self:
        if self.names and self.header_row is None:
            raise ValueError(
                "names needs header_row: 0 if the file has no header, or the row that they replace"
            )
        return self

    @model_validator(mode="after")
    def _one_statement(self) -> Self:
        if self.table and self.query:
            raise ValueError("give table or query, not both")
        return self

    @field_validator("encoding")
    @classmethod
    def _known(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError, ValueError:
            raise ValueError(f"{encoding!r} is no text encoding; try utf-8, cp1252 or utf-16") from None
        return encoding
