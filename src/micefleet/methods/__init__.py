"""Imputation methods by name. Other packages add theirs under the entry point group `micefleet.methods`."""

from functools import cache
from importlib import import_module

from micefleet.errors import InputError, suggestion
from micefleet.methods.base import Cases, Draw, Method, Recipients, Record, Target, Training
from micefleet.methods.separately import SUFFIX, Separately
from micefleet.schema import Kind

__all__ = ["Cases", "Draw", "Method", "Recipients", "Record", "Target", "Training", "method_named"]

DEFAULT_METHODS: dict[Kind, str] = {
    "continuous": "pmm",
    "count": "pmm",
    "datetime": "pmm",
    "binary": "logreg",
    "ordinal": "polr",
    "nominal": "polyreg",
}
#: For a nominal column that its default does not suit.
MATCHING = "nearest"
#: For a bell-shaped number whose donors would mostly have imputed predictors.
NORMAL = "norm"
_BUILT_IN = {
    "norm": "norm.Norm",
    "pmm": "pmm.PredictiveMeanMatching",
    "logreg": "levels.Logistic",
    "polr": "levels.ProportionalOdds",
    "acat": "levels.AdjacentCategory",
    "cratio": "levels.ContinuationRatio",
    "polyreg": "levels.Multinomial",
    "nearest": "nearest.Nearest",
    "poisson": "counts.Poisson",
    "negbin": "counts.NegativeBinomial",
    "forest": "forest.Forest",
    "sample": "sample.Sample",
}
#: For a censored number, and for the outcome of a declared Cox model. Nobody names these.
CENSORED, COX = "censored", "cox"
_IMPLIED = {CENSORED: "censored.Censored", COX: "cox.CoxModel"}


@cache
def method_named(name: str) -> Method:
    if name.endswith(SUFFIX):
        return Separately(method_named(name.removesuffix(SUFFIX)))
    if place := _BUILT_IN.get(name) or _IMPLIED.get(name):
        module, attribute = place.split(".")
        return getattr(import_module(f"{__name__}.{module}"), attribute)()
    from importlib.metadata import entry_points

    installed = entry_points(group="micefleet.methods")
    if name not in installed.names:
        raise InputError(f"There is no method {name!r}; {suggestion(name, [*_BUILT_IN, *installed.names])}")
    return installed[name].load()()


def method_for(target: Target) -> Method:
    return method_named(target.method + SUFFIX * bool(target.by))
