"""What to impute, how, and where."""

import datetime
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, field_validator, model_validator

from micefleet import grammar
from micefleet.limits import MAX_COLUMNS, MAX_DESIGN_WIDTH, MAX_IMPUTATIONS, MAX_LEVELS, MAX_SWEEPS
from micefleet.schema import Kind, Label
from micefleet.settings.read_options import Reading
from micefleet.settings.strict import StrictModel

_DISCOVERIES: Any = ("shapes", "rules", "groups")


def _plain(value: Any) -> Any:
    """NumPy scalars as Python's, and dates as ISO text."""
    if isinstance(value, datetime.date):
        return value.isoformat()
    return value.item() if hasattr(value, "item") else value


def _checked_by(parse: Any) -> AfterValidator:
    def check(text: Any) -> Any:
        if isinstance(text, str):
            parse(text)
        return text

    return AfterValidator(check)


def _bound(value: Any) -> Any:
    return None if value in (float("inf"), float("-inf")) else _plain(value)


def _in_order(chosen: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(each for each in _DISCOVERIES if each in chosen)


def as_list(names: Any) -> Any:
    return [names] if isinstance(names, str | int) else names


def as_expression(value: Label) -> str:
    """A number, an ISO date or an expression, as an expression."""
    if not isinstance(value, str):
        return repr(float(value))
    return f"date({value!r})" if re.match(r"\d{4}-\d\d-\d\d", value) else value


Name = Annotated[str, BeforeValidator(str)]
Level = Annotated[Label, BeforeValidator(_plain)]
ExpressionText = Annotated[str, _checked_by(grammar.parse_expression)]
TermText = Annotated[Name, _checked_by(grammar.parse_predictor)]
FormulaText = Annotated[str, _checked_by(grammar.parse_formula)]
Bound = Annotated[
    float | str | None,
    BeforeValidator(_bound),
    _checked_by(lambda text: grammar.parse_expression(as_expression(text))),
]


class ColumnSettings(StrictModel):
    """Overrides for one column."""

    kind: Literal[Kind, "drop"] | None = None
    """What the column holds, or drop to leave it out. Inferred from its dtype and values by default."""
    levels: Annotated[tuple[Level, ...], Field(min_length=1, max_length=MAX_LEVELS)] | None = None
    """The categories, in order. The first is the reference."""
    merge: dict[Name, tuple[Level, ...]] = Field(default_factory=dict)
    """Levels to merge: each new label with the labels that it replaces."""
    missing_codes: tuple[Level, ...] = ()
    """Values that stand for a gap, such as -99."""
    method: str | None = None
    """The imputation method, in place of the default for the column's kind."""
    predictors: tuple[TermText, ...] | None = None
    """The terms of the column's model. "." stands for every other column."""
    exclude: tuple[Name, ...] = ()
    """Columns to leave out of the column's model."""
    bounds: tuple[Bound, Bound] | None = None
    """Least and greatest value to impute: each a number, a date, an expression or null."""
    only_where: ExpressionText | None = None
    """The rows in which the column applies."""
    otherwise: Level | None = None
    """The value for gaps outside `only_where`. They stay gaps by default."""
    derive: ExpressionText | None = None
    """Fill gaps by computing this expression."""
    reimpute: ExpressionText | None = None
    """The rows in which to discard the observed value and impute it."""
    delta: Annotated[float | ExpressionText, Field(union_mode="left_to_right")] = 0.0
    """For sensitivity analysis, a shift of imputed values or their log odds: a number or an expression."""
    censored: tuple[Bound, Bound] | None = None
    """Limits that the value of each gap is known to lie between, such as [null, "limit"]."""

    @field_validator("levels")
    @classmethod
    def _distinct(cls, levels: tuple[Label, ...] | None) -> tuple[Label, ...] | None:
        if levels and len(set(levels)) < len(levels):
            raise ValueError("a level is listed twice; list each once")
        return levels

    @field_validator("bounds", "censored")
    @classmethod
    def _rising(cls, bounds: Any) -> Any:
        if bounds and all(isinstance(bound, float) for bound in bounds) and bounds[0] > bounds[1]:
            raise ValueError(f"the lower bound {bounds[0]:g} is above the upper {bounds[1]:g}; swap them")
        return bounds

    @model_validator(mode="after")
    def _dropped_alone(self) -> Self:
        if self.kind == "drop" and (others := self.model_dump(exclude_defaults=True, exclude={"kind"})):
            raise ValueError(
                f"a column that is dropped has no use for {next(iter(others))}; remove one of the two"
            )
        return self

    @model_validator(mode="after")
    def _censored_alone(self) -> Self:
        if self.censored == (None, None):
            raise ValueError('censored needs a limit; write it like [null, 0.5] or [null, "limit"]')
        if self.censored and (self.method or self.derive):
            raise ValueError("a censored column has a model of its own; remove its method or derive")
        return self


class Analysis(StrictModel):
    """The model that imputations must be compatible with."""

    formula: FormulaText
    family: Literal["gaussian", "binomial", "cox"] = "gaussian"

    @model_validator(mode="after")
    def _suits_its_family(self) -> Self:
        grammar.check_formula(formula := grammar.parse_formula(self.formula), self.family)
        if formula.offsets:
            raise ValueError("imputation estimates every coefficient; write the offset as a plain term")
        return self


class SurveyDesign(StrictModel):
    """How the rows were sampled. Each names a column with no gaps."""

    weights: Name | None = None
    """How many members of the population each row stands for."""
    strata: Name | None = None
    """The parts of the population that were sampled separately."""
    units: Name | None = None
    """The primary sampling units. Their ids may start afresh in each stratum."""

    @property
    def columns(self) -> dict[str, str]:
        """By role."""
        return self.model_dump(exclude_none=True)

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        if not self.columns or len(set(self.columns.values())) < len(self.columns):
            raise ValueError("name at least one of weights, strata and units, each a column of its own")
        return self


class Cluster(StrictModel):
    """Where the work runs. None of this changes a result."""

    scheduler: str | None = None
    """Address of a running Dask scheduler."""
    workers: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Start this many Dask worker processes on this machine."""
    memory_limit: ByteSize | None = None
    """Memory for each worker started here, such as 2GB."""
    placement: Literal["auto", "whole", "spread"] = "auto"
    """Whether a chain holds the whole table on one worker, or spreads it over all."""


class Settings(StrictModel):
    m: Annotated[int, BeforeValidator(_plain), Field(ge=1, le=MAX_IMPUTATIONS, strict=True)] = 5
    """The number of completed tables."""
    sweeps: Annotated[int, Field(ge=1, le=MAX_SWEEPS)] | Literal["auto"] = "auto"
    """Sweeps of each chain, or "auto" to run until the chains agree."""
    seed: Annotated[int, Field(ge=0, lt=2**64)] = 0
    """The root of all random draws."""
    columns: Annotated[dict[Name, ColumnSettings], Field(max_length=MAX_COLUMNS)] = Field(
        default_factory=dict
    )
    """Overrides, by column name."""
    methods: dict[Kind, str] = Field(default_factory=dict)
    """The method for a whole kind of column."""
    discover: Annotated[tuple[Literal["shapes", "rules", "groups"], ...], AfterValidator(_in_order)] = (
        _DISCOVERIES
    )
    """What to learn from the table itself. With none, models are straight lines over independent rows."""
    groups: Annotated[tuple[Name, ...], BeforeValidator(as_list), Field(max_length=3)] | None = None
    """The columns that name each row's groups, outermost first. Found by default; an empty list for none."""
    time: Name | None = None
    """The column that orders the rows of the innermost group. Found by default."""
    pin: Annotated[tuple[str, ...], Field(max_length=MAX_DESIGN_WIDTH)] = ()
    """Shapes and rules to adopt without a test, spelled as `inspect` lists them."""
    ignore: Annotated[tuple[str, ...], Field(max_length=MAX_DESIGN_WIDTH)] = ()
    """Shapes and rules never to adopt, spelled as `inspect` lists them."""
    visit_order: tuple[Name, ...] = ()
    """Columns to update first in each sweep, in this order. The rest follow from left to right."""
    max_predictors: Annotated[int, Field(ge=1)] | None = None
    """Select at most this many columns to predict each. By default only very wide tables select."""
    fit_where: ExpressionText | None = None
    """The rows that models learn from. Other rows are imputed only."""
    analysis: Analysis | None = None
    """An analysis that imputation must respect: with interactions or curves, or a Cox or mixed model."""
    survey: SurveyDesign | None = None
    """A survey's weights, strata and units. They enter the models, and pooled results follow them."""
    by: Name | None = None
    """A column with no gaps, each of whose levels gets models of its own."""
    block_rows: Annotated[int, Field(ge=1)] | None = None
    """Rows in a block. By default this follows from the table's shape."""
    read: Reading = Field(default_factory=Reading)
    """How to read the input."""
    cluster: Cluster = Field(default_factory=Cluster)
    """Where the work runs."""

    def column(self, name: str) -> ColumnSettings:
        return self.columns.get(name) or _DEFAULTS

    @property
    def dropped(self) -> set[str]:
        return {name for name, given in self.columns.items() if given.kind == "drop"}

    def defining(self) -> Mapping[str, Any]:
        """As JSON, the settings that shape a chain's result, defaults left out."""
        shaping = set(Settings.model_fields) - {"m", "sweeps", "cluster"}
        return self.model_dump(mode="json", include=shaping, exclude_defaults=True)


_DEFAULTS = ColumnSettings.model_construct()
