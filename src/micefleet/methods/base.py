"""What a method is given, and what it must give back."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from micefleet.design.expressions import Expression
from micefleet.design.fields import Design
from micefleet.methods.response import Response
from micefleet.numerics.matching import bootstrap
from micefleet.numerics.matrix import Matrix
from micefleet.numerics.noise import Noise
from micefleet.numerics.vectors import gather
from micefleet.schema import Column, Kind, Margin

#: Numbers, text and arrays by name, perhaps nested. Nothing else can be saved in a store.
Record = dict[str, Any]
# A share of the target's variance or deviance.
_DETERMINED = 0.12


@dataclass(frozen=True)
class Target:
    """A column to impute."""

    column: Column
    margin: Margin
    method: str
    #: Whether the user named the method. If not, it may give way to a better one.
    named: bool = False
    #: The design slot that holds the column as a number (0 if none), with its centre and scale.
    slot: int = 0
    centre: float = 0.0
    scale: float = 1.0
    delta: float = 0.0
    #: In place of `delta`, one that differs by row. `Recipients.delta` has either.
    shift: Expression | None = None
    #: The least share of the observed rows in which a predictor may be observed too.
    overlap: float = 1.0
    #: The slots whose effects are never shrunk, however few the rows.
    unshrunk: tuple[int, ...] = ()
    #: A slot of level codes (see `code_field`). Donors then come from the recipient's own level.
    strata: int = 0
    #: The slot of a `ByLevel` field, if each of its levels has a model of its own.
    by: int = 0
    #: Of a Cox model, the first slot of its `RiskPlaces`.
    survival: int = 0
    #: Of a number whose method `takes_response`, if a straight line with even noise does not suit it.
    response: Response | None = None

    def spares(self, slots: np.ndarray) -> np.ndarray:
        """The places among `slots` of those that are never shrunk."""
        return np.flatnonzero((slots[:, None] == np.array(self.unshrunk, np.intp)).any(axis=1))


class Cases(NamedTuple):
    """One block's rows to learn from."""

    #: The intercept and the predictors' current values, standardised.
    matrix: Matrix
    #: The target in every row of the block: see `y`.
    column: np.ndarray
    #: Of a censored target, what it is known to lie between in every row of the block: shape (rows, 2).
    limits: np.ndarray | None = None

    @property
    def rows(self) -> np.ndarray:
        return self.matrix.rows

    @property
    def y(self) -> np.ndarray:
        """The target's working values or level codes."""
        return gather(self.column, self.rows)

    def subset(self, chosen: np.ndarray | slice) -> Cases:
        return Cases(self.matrix[chosen], self.column, self.limits)

    def resampled(self, key: int, halving: bool = False) -> tuple[Cases, np.ndarray]:
        """The rows that a `bootstrap` keeps, and the copies of each."""
        rows, copies = bootstrap(self.rows, key, halving)
        return self._replace(matrix=Matrix(self.matrix.x, rows, self.matrix.slots)), copies

    def on(self, slots: np.ndarray) -> Cases:
        return Cases(replace(self.matrix, slots=slots), self.column, self.limits)


def _count_levels(levels: int, cases: Cases) -> np.ndarray:
    return np.bincount(cases.y, minlength=levels)


def gram_of(cases: Cases, precise: bool = True) -> np.ndarray:
    return cases.matrix.gram(precise=precise)


@dataclass(frozen=True)
class Training:
    """All rows to learn from, wherever they are."""

    target: Target
    design: Design
    #: The intercept and the predictors.
    slots: np.ndarray
    rng: np.random.Generator
    #: Kept from one update to the next, and in checkpoints.
    memory: Record
    #: True in the first round of starting values, which later updates replace.
    starting: bool
    #: True if some predictors are imputed, and if they may still hold starting values.
    moving: bool
    unsettled: bool

    def total[Summary](self, summarise: Callable[[Cases], Summary], share: float = 1.0) -> Summary:
        """The sum over blocks of a picklable function, on all rows or a fair sample of about this share."""
        raise NotImplementedError

    def cross_products(self, precise: bool) -> tuple[np.ndarray, float]:
        """Of the intercept, the predictors and the standardised target. Needs `Method.linear`.

        Also their relative error. It is 0 if `precise`; otherwise large tables may trade digits for speed.
        """
        with_target = partial(Cases.on, slots=np.append(self.slots, self.target.slot))
        return self.through(with_target).total(gram_of), 0.0

    def level_counts(self) -> np.ndarray:
        return self.total(partial(_count_levels, len(self.target.column.levels)))

    def through(self, view: Callable[[Cases], Cases], **changes: Any) -> Training:
        """The rows as a picklable function selects or recodes them."""
        own = {each.name: getattr(self, each.name) for each in fields(Training)}
        return _Viewed(**own | changes, whole=self, view=view)


def _of_view[Summary](
    view: Callable[[Cases], Cases], summarise: Callable[[Cases], Summary], cases: Cases
) -> Summary:
    return summarise(view(cases))


@dataclass(frozen=True)
class _Viewed(Training):
    whole: Training
    view: Callable[[Cases], Cases]

    def total[Summary](self, summarise: Callable[[Cases], Summary], share: float = 1.0) -> Summary:
        return self.whole.total(partial(_of_view, self.view, summarise), share)


@dataclass
class Draw:
    """A model with drawn parameters: all that filling a block needs."""

    #: The method that fills, which after a fallback is not the one that was asked to fit.
    method: str
    slots: np.ndarray
    rows: int
    fitted: np.ndarray = field(default_factory=lambda: np.empty(0))
    drawn: np.ndarray = field(default_factory=lambda: np.empty(0))
    #: The method's own. No other layer reads it.
    details: Record = field(default_factory=dict)
    #: Fallbacks and warning signs: by code, the reason in words.
    events: dict[str, str] = field(default_factory=dict)
    #: Of a model of levels, those that it can draw.
    codes: np.ndarray = field(default_factory=lambda: np.empty(0, np.intp))
    #: The slots that all but determine the target, if a starting model finds that any do.
    determinants: np.ndarray = field(default_factory=lambda: np.empty(0, np.intp))
    #: Of libraries that the draws rest on, beyond those that every method uses.
    versions: dict[str, str] = field(default_factory=dict)
    #: The sampler's: the mixed models that drew the group effects among `slots`.
    effects: list[Record] = field(default_factory=list)
    #: If donors are kept apart by level, the `rows` of the level that has fewest.
    fewest_rows: int = 0


@dataclass(frozen=True, slots=True)
class Recipients:
    """Cells to fill."""

    target: Target
    matrix: Matrix
    #: The only randomness that a fill may use.
    noise: Noise
    #: Counts for the audit log, by code.
    tally: Counter[str]
    #: Limits for each cell. A method may ignore them: draws outside are rejected and asked for again.
    bounds: tuple[np.ndarray, np.ndarray] | None = None
    #: The fewest donors to choose among. It grows when draws are rejected.
    reach: int = 0
    #: The shift for a sensitivity analysis: one number, or one for each cell.
    delta: float | np.ndarray = 0.0


class Method:
    """Draws a model from sums over blocks, then fills each block from it. Instances hold no state."""

    name: ClassVar[str]
    kinds: ClassVar[tuple[Kind, ...]]
    #: Whether `fit` calls `Training.cross_products`.
    linear: ClassVar[bool] = False
    #: Whether fills need `donate` and `pool`.
    uses_donors: ClassVar[bool] = False
    #: Whether `fill` can go beyond the observed values.
    extrapolates: ClassVar[bool] = False
    #: Whether the method shifts by `Recipients.delta` on its own scale. If not, the sampler shifts values.
    applies_delta: ClassVar[bool] = False
    uses_predictors: ClassVar[bool] = True
    #: Whether it finds curves and interactions without being given their terms.
    flexible: ClassVar[bool] = False
    #: Whether it gains from the curves and products that the rows show.
    takes_terms: ClassVar[bool] = False
    #: Whether it follows `Target.response`.
    takes_response: ClassVar[bool] = False
    #: Whether it rests on the order of the target's levels.
    ordered: ClassVar[bool] = False
    #: Whether its last parameter is the residual standard deviation.
    has_sigma: ClassVar[bool] = False

    def objection(self, column: Column, levels: int, width: int) -> tuple[str, str] | None:
        """If it cannot model so many levels from so many design columns: why, and a method that can."""
        return None

    def better_default(self, levels: int, width: int, rows: int) -> tuple[str, str] | None:
        """As `objection`, but only where nobody named the method."""
        return None

    def fit(self, training: Training) -> Draw:
        raise NotImplementedError

    def donate(self, cases: Cases, draw: Draw, key: int) -> tuple[np.ndarray, ...]:
        """What one block gives to its group's pool: arrays with one entry for each donor."""
        raise NotImplementedError

    def pool(self, donations: tuple[np.ndarray, ...], target: Target, draw: Draw, key: int) -> Record:
        """Prepare the donations of a group of blocks, joined in block order, for `fill`."""
        raise NotImplementedError

    def fill(self, recipients: Recipients, draw: Draw, pool: Record) -> np.ndarray:
        """A working value for each recipient."""
        raise NotImplementedError

    def probabilities(self, recipients: Recipients, draw: Draw, pool: Record) -> np.ndarray | None:
        """If known, shape (levels, recipients). The sampler then picks the levels, and never calls `fill`."""
        return None

    def coefficients(self, draw: Draw) -> np.ndarray | None:
        """Of a regression, as fitted on the standardised design: shape (scores, slots)."""
        return None

    def fitted_means(self, matrix: Matrix, target: Target, draw: Draw) -> np.ndarray | None:
        """Of a regression for a number, in working units."""
        return None

    def fitted_chances(self, matrix: Matrix, draw: Draw) -> np.ndarray | None:
        """Of a regression for levels: shape (len(draw.codes), rows)."""
        return None

    def residuals(self, cases: Cases, draw: Draw) -> tuple[np.ndarray, np.ndarray] | None:
        """Of a likelihood: its slope in each score, shape (scores, rows), and each row's information."""
        return None

    def width_errors(self, fitted: np.ndarray, drawn: np.ndarray, levels: int) -> np.ndarray | None:
        """For each row of logged parameters, how far the draw moved the width of each inner level."""
        return None

    def parameter_names(self, target: Target, design: Design, draw: Draw) -> list[str]:
        return [f"parameter {number}" for number in range(len(draw.drawn))]

    def in_own_units(self, parameters: np.ndarray, target: Target, design: Design, draw: Draw) -> np.ndarray:
        """Parameters as the audit log shows them."""
        return parameters


def note_determinants(draw: Draw, coefficients: np.ndarray, unexplained: float) -> None:
    """If a starting model all but determines its target, name the slots that it rests on."""
    if unexplained < _DETERMINED:
        weights = np.abs(coefficients[:, 1:]).max(axis=0)
        draw.determinants = draw.slots[1:][weights > 0.05 * weights.max(initial=0)]


def held_event(training: Training, identified: np.ndarray) -> dict[str, str]:
    held = [training.design.names[slot] for slot in training.slots[1:][~identified[1:]]]
    if not held:
        return {}
    listed = ", ".join(held[:10]) + (f" and {len(held) - 10} more" if len(held) > 10 else "")
    return {"held_at_zero": f"constant or redundant in the rows fitted: {listed}"}
