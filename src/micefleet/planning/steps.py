"""The updates of a plan, made once every field of the design is known."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from micefleet.design.fields import Design
from micefleet.errors import InputError
from micefleet.limits import MAX_DESIGN_WIDTH
from micefleet.methods import Target, method_named
from micefleet.planning.choices import bind_shift, named_method
from micefleet.planning.dependencies import Dependencies
from micefleet.planning.predictors import Predictors
from micefleet.planning.relations.adoption import Ruled
from micefleet.planning.systems import Systems
from micefleet.planning.views import View
from micefleet.sampler.plan import SlowPair, Step
from micefleet.schema import Column, Margin
from micefleet.settings import Settings


@dataclass(frozen=True)
class Model:
    method: str
    #: Fields, by number.
    predictors: list[int]
    response: int | None
    of_analysis: bool = False
    strata: int | None = None


@dataclass
class Steps:
    ruled: Ruled
    settings: Settings
    dependencies: Dependencies
    systems: Systems
    predictors: Predictors
    slow_pairs: Mapping[str, SlowPair]
    targets: Sequence[str]
    views: Sequence[View]

    def __post_init__(self) -> None:
        self.design = Design(tuple(self.predictors.fields))
        if self.design.size > MAX_DESIGN_WIDTH:
            raise InputError(
                f"The models need {self.design.size:,} design columns, over the limit of "
                f"{MAX_DESIGN_WIDTH:,}; merge levels, or set unneeded columns to kind id."
            )
        self.formulas = {view.column.name: view.formula for view in self.views}
        self.formulas |= {view.strata.text: view.strata for view in self.views if view.strata}

    @cached_property
    def _readers(self) -> dict[str, list[int]]:
        readers: dict[str, list[int]] = {name: [] for name in (*self.ruled.rules, *self.formulas)}
        for number, field in enumerate(self.design.fields):
            for source in field.sources:
                readers[source].append(number)
        return readers

    @cached_property
    def _gaps(self) -> list[int]:
        """For each field, the most gaps that any of its sources has to be drawn."""
        drawn = {name: self.ruled.margins[name].missing for name in self.targets}
        return [max(drawn.get(source, 0) for source in field.sources) for field in self.design.fields]

    def fields_reading(self, *names: str) -> set[int]:
        return {number for name in names for number in self._readers[name]}

    def reads(self, model: Model, name: str) -> bool:
        return method_named(model.method).uses_predictors and not self.fields_reading(name).isdisjoint(
            model.predictors
        )

    def of_column(self, name: str, model: Model, unfilled: set[int]) -> Step:
        ruled = self.ruled
        compatible = self.predictors.needs_compatible_draws(name)
        # A compatible draw meets the outcome through the analysis. The start has none yet, and may use it.
        unseen = self.predictors.outcomes if compatible else ()
        barred, equations = self.fields_reading(*unseen), self.systems.equations_of(name)
        own = [view for view in self.views if view.move.columns == (name,)]
        # The start draws parts in the light of their total, so that little is left to reconcile.
        totals = self.predictors.own(
            each for each in equations if ruled.margins[each].missing <= 0.02 * ruled.schema.rows
        )
        named = self.settings.column(name).predictors is not None
        starting = [number for number in model.predictors if number not in unfilled] + totals * (not named)
        step = Step(
            self._target(ruled.schema[name], ruled.margins[name], model),
            self.design.slots(number for number in model.predictors if number not in barred),
            self.design.slots(sorted(starting)),
            compatible=compatible,
            fits_completed=compatible
            or model.of_analysis
            or bool(ruled.rules[name].censored)
            or self._partly_known(name, model),
            predictors=tuple(other for other in self.predictors.readable(name) if other not in unseen),
            named_terms=named,
            yields=(*equations, *(each for view in own for each in view.move.given)),
            starts_only=any(not view.move.given for view in own),
        )
        return self._following(step, name, self._solves(name))

    def of_view(self, view: View, model: Model) -> Step:
        (name, *partners), margins = view.move.columns, self.ruled.margins
        known = {*view.holds, *(each for each, margin in margins.items() if not margin.missing)}
        starting = (
            number for number in model.predictors if known.issuperset(self.design.fields[number].sources)
        )
        step = Step(
            self._target(view.column, view.margin, model),
            self.design.slots(model.predictors),
            self.design.slots(starting),
            predictors=self.predictors.readable_by_move(view),
            named_terms=any(self.settings.column(each).predictors is not None for each in view.move.columns),
            move=view.move,
            yields=view.yields,
        )
        return self._following(step, name, tuple(partners) or self._solves(name))

    def _following(self, step: Step, name: str, solves: tuple[str, ...]) -> Step:
        """With all that a change to a column, and to those that are solved for after it, brings about."""
        dependencies, rules = self.dependencies, self.ruled.rules
        changed = {
            name,
            *solves,
            *(other for each in (name, *solves) for other in dependencies.downstream(each)),
        }
        views = tuple(
            each for each, formula in self.formulas.items() if not changed.isdisjoint(formula.columns)
        )
        guards = {
            *dependencies.guards(name),
            *(other for each in solves for other in (each, *dependencies.guards(each))),
        }
        guards |= {each for each in changed if rules[each].derive and self._restricts(each, bool(solves))}
        return replace(
            step,
            downstream=tuple(each for each in rules if each in changed and each != step.name),
            fields=tuple(sorted(self.fields_reading(*changed, *views))),
            guards=tuple(each for each in rules if each in guards and each != name),
            solves=solves,
            views=views,
        )

    def _restricts(self, derived: str, solving: bool) -> bool:
        """Whether a draw could contradict a derived column's observed cells."""
        return (solving or not self.ruled.rules[derived].equation) and derived in self.ruled.recorded

    def _solves(self, name: str) -> tuple[str, ...]:
        """A column that acts on equations but cannot be solved for leaves that to their other sources."""
        if name in self.systems.slopes:
            return ()
        following = set(self.dependencies.downstream(name))
        for system in self.systems.all:
            if any(self.ruled.rules[each].equation for each in following.intersection(system.derived)):
                return tuple(
                    each for each in system.unknowns if each in self.targets and each not in following
                )
        return ()

    def _partly_known(self, name: str, model: Model) -> bool:
        """Where some rows narrow a category down and others do not, its observed rows are no fair sample."""
        ruled = self.ruled
        fixed = [
            each
            for each in self.dependencies.downstream(name)
            if ruled.rules[each].lookup and ruled.margins[each].missing
        ]
        if not fixed or method_named(model.method).uses_donors:
            return False
        values = ruled.specimen().values
        return any((np.isnan(values[name]) & ~np.isnan(values[each])).any() for each in fixed)

    def _target(self, column: Column, margin: Margin, model: Model) -> Target:
        name, gaps = column.name, max((self._gaps[number] for number in model.predictors), default=0)
        overlap = max(1 - gaps / max(margin.observed, 1), 0)
        # The margins also count rows that are gated or held out, which can hide how little a pair overlaps.
        if (pair := self.slow_pairs.get(name)) and self.reads(model, pair.partner):
            overlap = min(overlap, pair.share)
        given, places = self.settings.column(name), self.predictors.places if model.of_analysis else None
        target = Target(
            column,
            margin,
            model.method,
            named=name not in self.formulas and bool(named_method(column, self.settings)),
            delta=0.0 if isinstance(given.delta, str) else given.delta,
            shift=bind_shift(name, given, self.ruled.schema),
            survival=0 if places is None else self.design.spans[places].start,
            overlap=overlap,
            unshrunk=tuple(self.design.slots(self.predictors.declared(name, model.predictors))[1:].tolist()),
            strata=0 if model.strata is None else self.design.spans[model.strata].start,
        )
        if model.response is None:
            return target
        slot = self.design.spans[model.response].start
        return replace(
            target, slot=slot, centre=float(self.design.centres[slot]), scale=float(self.design.scales[slot])
        )


def start_order(columns: Iterable[str], views: Sequence[View]) -> tuple[str, ...]:
    """Moves come first, since they know the most about the rows that they serve.

    Columns that are drawn by their distances fill each other, upward and then downward. They do so again
    after each column's own step, for the rows that had none of them.
    """
    alone = [view for view in views if len(view.move.columns) == 1]
    links = [view for view in alone if not view.move.given]
    order, pending = [view.column.name for view in alone], list(links)
    for name in columns:
        order.append(name)
        linked = {name}
        while (
            new := {each for view in pending if view.holds[0] in linked for each in view.move.columns}
            - linked
        ):
            linked |= new
        order += [view.column.name for view in pending if view.holds[0] in linked]
        pending = [view for view in pending if view.holds[0] not in linked]
    return tuple(order)
