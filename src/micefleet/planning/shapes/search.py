"""What to look for in a model, by the kind of its target."""

import numpy as np

from micefleet.methods import MATCHING, Cases, method_named
from micefleet.methods.scores import bordered, discriminants, outside, target_sums
from micefleet.planning.encoder import MOST_INDICATORS
from micefleet.planning.shapes import labels
from micefleet.planning.shapes.candidates import MOST_VALUES
from micefleet.planning.shapes.crowding import clear_effects
from micefleet.planning.shapes.labels import Part, Shape
from micefleet.planning.shapes.levels import matching_shapes
from micefleet.planning.shapes.look import Look
from micefleet.planning.shapes.reshape import possible
from micefleet.planning.shapes.scales import better_scale
from micefleet.planning.shapes.selection import hinges
from micefleet.sampler.block import Current, is_gap

_FEWEST_ROWS = 40
_ROWS_PER_SLOT = 6
# The share of a number's variance that a close fit leaves.
_CLOSE_FIT = 0.01
# For each slot, in residual variances: what a mean must explain for its direction to be steady.
_STEADY_MEAN = 15
# A multinomial model that needs curves is matched instead, past so many parameters.
_MATCHED_PARAMETERS = 100
# One that the user named takes no more terms past so many.
_MOST_PARAMETERS = 300


def search(look: Look, first: bool) -> None:
    """Add to `look.shapes`. Scales, spikes and methods are chosen in the `first` look."""
    step, target, rows = look.step, look.step.target, len(look.cases.rows)
    column, slots, method = target.column, len(step.slots), method_named(target.method)
    slow = step.name in look.pilot.plan.slow_pairs
    if slow and look.catalogue.column(step.name).is_bell_shaped and _try(look, labels.NORMAL_DRAWS):
        return
    rematched = column.kind == "nominal" and first and rows >= _FEWEST_ROWS and _try_matching(look)
    # Terms wait until the pilot has the method that the run will have.
    if rematched or look.pilot.steps[step.name].target.method != target.method:
        return
    if rows < 10 or slots == 1:
        return
    events = rows - int(np.bincount(look.cases.y).max()) if column.categorical else rows
    # The methods shrink their slopes from about here, by the rows of the whole table.
    unshrunk = (0.45 * rows if method.has_sigma else 0.2 * events) * max(target.margin.observed / rows, 1)
    if slots > unshrunk and target.method != MATCHING:
        _spare_clear_effects(look)
        return
    look.room = min(look.room, events // _ROWS_PER_SLOT - slots)
    if rows < max(_FEWEST_ROWS, 2 * slots):
        return
    if method.has_sigma:
        _number(look, first)
    elif target.method != MATCHING:
        _likelihood(look)
    elif len(column.levels) <= MOST_INDICATORS:
        look.sharpen_scores(look.cases, _level_scores(look.cases, look.cases.y))


def _try(look: Look, shape: Shape) -> bool:
    return bool(possible(look.step, [shape], look.catalogue)) and look.adopt(shape)


def _likelihood(look: Look) -> None:
    draw, slots = look.pilot.draw(look.step), len(look.step.slots)
    if (found := method_named(draw.method).residuals(look.cases, draw)) is None:
        return
    residuals, weights = found
    # Rows that the model is all but sure of tell nothing of its shape.
    look.room = min(look.room, int(4 * weights.sum()) // _ROWS_PER_SLOT - slots)
    if not possible(look.step, {labels.MATCHED} - look.barred, look.catalogue):
        look.room = min(look.room, _MOST_PARAMETERS // len(residuals) - slots)
    grown = look.explain(look.cases, residuals, weights + 1e-6)
    if grown and len(residuals) * (slots + look.cost(look.added)) > _MATCHED_PARAMETERS:
        _try(look, labels.MATCHED)


def _number(look: Look, first: bool) -> None:
    target, own = look.step.target, look.catalogue.column(look.step.name)
    if len(own.values) < 2:
        return
    flexible = (
        method_named(target.method).takes_response and not target.column.categorical and len(own.values) > 2
    )
    smooth = len(outside(own.ends, look.cases).rows)
    if first and flexible and smooth >= max(_FEWEST_ROWS, _ROWS_PER_SLOT * len(look.step.slots)):
        _try(look, labels.SPIKES)
    cases = outside(own.ends, look.cases) if labels.SPIKES in look.shapes else look.cases
    if target.response and target.response.spikes:
        _likelihood(look)
    if len(cases.rows) < _FEWEST_ROWS:
        return
    if first and flexible:
        _choose_scale(look, surest := _least_imputed(look, cases))
        cases = surest if look.shapes.intersection(own.scales) else cases
    y = own.response(look.shapes, target.named).modelled(cases.y)
    residuals = look.residuals(cases, y)
    # What an exact fit leaves is rounding.
    exact = not residuals.std() > 1e-3 * y.std() > 0
    if not exact and look.explain(cases, residuals[None]):
        residuals = look.residuals(cases, y)
    if not flexible:
        return
    if residuals.var() < _CLOSE_FIT * y.var() and len(own.values) > MOST_VALUES and not target.named:
        look.adopt(labels.CLOSE_FIT)
    if exact:
        return
    known, sizes = hinges(y - residuals), np.minimum(np.abs(residuals), 4 * residuals.std())[None]
    # A mean that is mostly noise points elsewhere at each draw, so a spread that it chances on is news.
    steady = len(y) * (y - residuals).var() >= _STEADY_MEAN * len(look.step.slots) * residuals.var()
    if look.earns_score(labels.UNEVEN, cases, sizes, known if steady else np.ones_like(known[:1])):
        known = look.sharpen_scores(cases, sizes, known)
    bins = np.searchsorted(own.cuts, cases.y)
    if (
        look.earns_score(labels.MODES, cases, bins == np.unique(bins)[1:, None], known)
        and own.may_be_numbered
    ):
        look.sharpen_scores(cases, _level_scores(cases, bins), known)


def _least_imputed(look: Look, cases: Cases) -> Cases:
    """Without the rows where the likeliest predictors were filled by straight lines, while enough remain."""
    values, kept = look.pilot.block.observed.values, np.ones(len(cases.rows), bool)
    for name in look.predictors if look.catalogue.column(look.step.name).scales else ():
        seen = kept & ~is_gap(values[name][cases.rows])
        if seen.sum() >= max(len(kept) / 4, 3 * _FEWEST_ROWS, _ROWS_PER_SLOT * len(look.step.slots)):
            kept = seen
    return cases.subset(kept)


def _choose_scale(look: Look, cases: Cases) -> None:
    offered = look.catalogue.column(look.step.name).scales
    scales = {shape: scale for shape, scale in offered.items() if shape not in look.barred}
    if not scales or look.shapes.intersection(offered):
        return

    def with_curves(*kinds: str) -> np.ndarray:
        terms = (
            (Part(kind, name),)
            for name in look.predictors[: len(cases.rows) // _FEWEST_ROWS]
            for kind in kinds
        )
        return look.design(cases, (term for term in terms if look.catalogue.offers(look.step.name, term)))

    if shape := better_scale(cases.y, scales, with_curves("log"), with_curves("log", "square")):
        look.adopt(shape)


def _level_scores(cases: Cases, levels: np.ndarray) -> np.ndarray:
    """Each row's level, as its mean on the best two discriminants."""
    sums = cases.matrix.level_sums(levels, int(levels.max()) + 1)
    means = discriminants(cases.matrix.gram(precise=False), sums, 2) @ sums.T / sums[:, 0].clip(1)
    return means[:, levels]


def _try_matching(look: Look) -> bool:
    step, schema, current = look.step, look.pilot.plan.schema, Current(look.pilot.block, look.cases.rows)
    if not possible(step, [labels.MATCHED], look.catalogue):
        return False
    modelled = step.target.method != MATCHING
    # A model has indicators of few levels, and so no use for them as strata.
    fewest = MOST_INDICATORS if modelled else 2
    strata = ((Part(labels.WITHIN, name),) for name in step.predictors if len(schema[name].levels) > fewest)
    names = labels.columns_with(labels.WITHIN, possible(step, strata, look.catalogue) - look.barred)
    others = {name: np.nan_to_num(current[name], nan=-1).astype(np.intp) + 1 for name in names}
    found = (
        matching_shapes(look.cases, len(schema[step.name].levels), others, modelled)
        if others or modelled
        else ()
    )
    return any(map(look.adopt, found))


def _spare_clear_effects(look: Look) -> None:
    target, matrix, y = look.step.target, look.cases.matrix, look.cases.y
    if target.column.kind == "nominal":
        y = y == np.bincount(y).argmax()
    cross = bordered(matrix.gram(), target_sums(matrix, (y - y.mean()) / (y.std() or 1)))
    sources = look.pilot.plan.design.by_slot((), lambda field: [field.sources] * len(field.names))
    for place in clear_effects(cross, [0, *target.spares(matrix.slots).tolist()]):
        for name in sources[matrix.slots[place]]:
            _try(look, (Part(labels.UNSHRUNK, name),))
