"""The cells of the study: a law, a way to lose values, a method, and what to estimate."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from scipy.special import expit

from benchmarks.validity import populations as laws
from benchmarks.validity import studies, two_levels

M = 5
MCAR, MAR, STRONG = 0.0, 1.0, 2.0
MEAN, SLOPE = "y ~ 1", "y ~ x + z"

BANDS = {
    "right": (0.93, 0.97),
    "sparse": (0.93, 1.0),
    "selective": (0.91, 1.0),
    "found": (0.92, 1.0),
    "wrong": None,
}
"""The coverage that each claim requires. Where the model is wrong on purpose, nothing is claimed.
Where it is `found`, the run is told nothing and must learn the law's shape from the table."""
BIAS_LIMIT, FOUND_BIAS_LIMIT = 0.25, 0.3
COMPONENT_LIMITS = {two_levels.ICC: 0.02, two_levels.SLOPES: 0.15}
"""These are judged by their bias alone: the first outright, the second as a share of the truth."""
KNOWS_LESS_LIMIT = 0.99
"""The most that an analysis may cover if it knows less than the imputer, as Rubin's rules then err wide."""


def as_arrays(table):
    """Floats by column: categories as codes, gaps as NaN."""
    return {
        name: np.where(values.array.codes < 0, np.nan, values.array.codes)
        if isinstance(values.dtype, pd.CategoricalDtype)
        else values.to_numpy(float)
        for name, values in table.items()
    }


@dataclass(frozen=True)
class Cell:
    name: str
    law: Callable
    rows: int
    selection: float
    """The change in the log odds of a gap for one unit of x."""
    missing: float
    methods: dict[str, str | None]
    """The method of each incomplete column; None leaves it to the default."""
    estimands: tuple[str, ...] = (MEAN, SLOPE)
    """Regressions, each judged on its first term. `y=b` is the indicator of a level."""
    claim: str = "right"
    knows_less: tuple[str, ...] = ()
    """The estimands whose analysis discards something that the imputation model rightly uses."""
    sweeps: int = 1
    r_method: str | None = "same"
    """The method that R mice uses, or None where it is not run."""
    settings: dict = field(default_factory=dict)
    tables_of: str = ""
    """Another cell whose tables this one shares."""
    lose: Callable | None = None
    """Gives the gaps, if they do not fall row by row."""
    truths: tuple[float, ...] = ()
    """Of a study, whose law makes its own gaps. Each estimand is then `TERM in FORMULA`, for `run.pool`."""

    def draw(self, replicate):
        """The table of a replicate, with its gaps."""
        rng = np.random.default_rng([zlib.crc32((self.tables_of or self.name).encode()), replicate])
        complete = self.law(rng, self.rows)
        if self.truths:
            return complete
        if self.lose:
            gaps = {
                name: complete[name].mask(self.lose(rng, complete, self.missing)) for name in self.methods
            }
            return complete.assign(**gaps)
        logits = self.selection * complete.x.to_numpy()
        for _ in range(8):  # Newton steps to the stated share of gaps
            chance = expit(logits)
            logits = logits + (self.missing - chance.mean()) / (chance * (1 - chance)).mean()
        gaps = {name: complete[name].mask(rng.random(self.rows) < chance) for name in self.methods}
        return complete.assign(**gaps)

    def meets_claim(self, results):
        """For each row of results, whether it lies in this cell's band."""
        if not BANDS[self.claim]:
            return pd.Series(True, results.index)
        limit = FOUND_BIAS_LIMIT if self.claim == "found" else BIAS_LIMIT
        unbiased = (results.bias_in_se.abs() < limit) | (self.claim == "selective")
        low, high = BANDS[self.claim]
        estimands = results.reset_index().estimand
        knows_less, limits = (
            estimands.isin(self.knows_less).to_numpy(),
            estimands.map(COMPONENT_LIMITS).to_numpy(float),
        )
        covers = results.coverage.between(low, np.where(knows_less, KNOWS_LESS_LIMIT, high)) & unbiased
        return covers.where(np.isnan(limits), results.bias.abs() < limits)


def _single(method, case, law, rows, selection, missing, level=None, **more):
    if level:
        more.setdefault("estimands", (f"y={level} ~ 1", f"y={level} ~ x + z"))
    return Cell(f"{method}-{case}", law, rows, selection, missing, {"y": method}, **more)


def _variant(cell, suffix, **settings):
    name = f"{cell.name}-{suffix}"
    return replace(cell, name=name, tables_of=cell.name, settings=settings, claim="right", r_method=None)


def _found_cells():
    found = {"claim": "found", "r_method": "pmm"}
    product = {"estimands": (MEAN, "y ~ x:z + x + z"), "sweeps": 5}
    for rows in (500, 20_000):
        for name, law in (("lognormal", laws.lognormal), ("spike", laws.spiked), ("fanning", laws.fanning)):
            yield Cell(f"found-{name}-{rows}", law, rows, MAR, 0.4, {"y": None}, **found)
        yield Cell(f"found-curve-{rows}", laws.bent, rows, MAR, 0.4, {"y": None}, **found)
        both = {"y": None, "z": None}
        yield Cell(f"found-interaction-{rows}", laws.interacting, rows, MAR, 0.25, both, **product, **found)
    yield Cell("found-crowded", laws.crowded, 120, MCAR, 0.3, {"y": None}, **found)


def _two_level_cells():
    def cell(name, law, outcome="y", *more, **changes):
        slopes = (f"{outcome} ~ within(x) + between(x) + z", f"{outcome} ~ between(x) + within(x) + z")
        given = {"estimands": (*slopes, two_levels.ICC, *more), "settings": {"groups": "g"}, "r_method": None}
        return replace(
            Cell(f"groups-{name}", law, two_levels.ROWS, MAR, 0.3, {"y": None}, **given), **changes
        )

    yield cell("number", two_levels.number, r_method="2l.pan")
    yield cell("binary", two_levels.binary, "y=b")
    yield cell("ordinal", two_levels.ordinal)
    yield cell("slope", two_levels.sloped, "y", two_levels.SLOPES, r_method="2l.pan")
    yield cell("whole", two_levels.number, lose=two_levels.lose_groups, r_method="2l.pan")
    estimands = ("y ~ within(x) + between(x) + z", "y ~ z + within(x) + between(x)", "z ~ 1")
    own = {"methods": {"z": None}, "lose": two_levels.lose_groups, "estimands": estimands}
    yield cell("column", two_levels.with_group_column, **own)
    estimands = ("y ~ x + z + x:z", "y ~ x:z + x + z", "y ~ 1", two_levels.ICC)
    own = {"lose": two_levels.drop_out, "estimands": estimands, "settings": {"groups": "g", "time": "x"}}
    yield cell("dropout", two_levels.trial, rows=1000, **own)


def _study_cells():
    def cell(name, law, rows, missing, truths, sweeps=5, **settings):
        own = {"truths": tuple(truths.values()), "settings": settings, "sweeps": sweeps, "r_method": None}
        return Cell(f"study-{name}", law, rows, MAR, missing, {}, tuple(truths), **own)

    cox = "Surv(time, dead) ~ x + z"
    truths = {f"x in {cox}": 0.8, f"z in {cox}": -0.5}
    yield cell("cox", studies.cohort, 500, 0.4, truths, analysis={"formula": cox, "family": "cox"})
    mixed = "y ~ x + z + (1 + x | g)"
    truths = {f"x in {mixed}": 0.7, f"z in {mixed}": 0.5, f"var(x | g) in {mixed}": 0.25}
    yield cell("mixed", studies.schools, 1000, 0.3, truths, analysis={"formula": mixed})
    truths = {"Intercept in y ~ 1": 1.2, "x in y ~ x": 0.65}
    yield cell("survey", studies.survey, 1000, 0.4, truths, 1, survey={"weights": "w"})
    truths = {"arm in y ~ arm * x + z": 0.5, "arm:x in y ~ arm * x + z": 0.8}
    yield cell("arms", studies.arms, 500, 0.25, truths, by="arm")
    truths = {"log(dose) in y ~ log(dose) + z": 0.5, "Intercept in log(dose) ~ 1": 0.0}
    yield cell("censored", studies.assay, 500, 0.3, truths, 1, columns={"dose": {"censored": [0, "limit"]}})


def _cells():
    rare = {"claim": "sparse"}
    # An ordinal imputer learns one slope from every level. This analysis learns it from the top level alone.
    top = {"level": "d", "knows_less": ("y=d ~ x + z",)}
    mixed = {
        "methods": {"y": "pmm", "b": "logreg", "o": "polr", "n": "polyreg"},
        "estimands": (MEAN, "o=c ~ 1", "n=b ~ 1", "y ~ b=b + x + o=b + o=c + n=b + n=c"),
        "sweeps": 5,
    }
    product = {"methods": {"x": "norm", "z": "norm"}, "estimands": ("y ~ x:z + x + z",), "sweeps": 5}
    declared = {"analysis": {"formula": "y ~ x * z", "family": "gaussian"}}
    tight = {
        "methods": {"x": "pmm", "y": "pmm"},
        "estimands": ("y ~ x + z + x:z", "y ~ x:z + x + z"),
        "sweeps": 10,
    }
    listed = [
        _single("norm", "mcar", laws.linear, 300, MCAR, 0.2),
        _single("norm", "mar", laws.linear, 300, MAR, 0.6, estimands=(MEAN, SLOPE, "x ~ y + z")),
        _single("pmm", "mcar", laws.linear, 300, MCAR, 0.2),
        _single("pmm", "mar", laws.linear, 1000, MAR, 0.6),
        _single("pmm", "strong", laws.linear, 1000, STRONG, 0.6, claim="selective"),
        _single("pmm", "ties", laws.tied, 500, MAR, 0.5, estimands=(MEAN, "y ~ x")),
        _single("pmm", "skew", laws.skewed, 500, MAR, 0.4),
        _single("logreg", "mcar", laws.logistic, 300, MCAR, 0.2, "b"),
        _single("logreg", "mar", laws.logistic, 300, MAR, 0.6, "b"),
        _single(
            "logreg", "separation", laws.separated, 300, MAR, 0.4, estimands=("y=b ~ 1", "y=b ~ x"), **rare
        ),
        _single("logreg", "rare", laws.rare_event, 1000, MCAR, 0.4, "b", **rare),
        _single("polr", "mcar", laws.proportional, 300, MCAR, 0.2, **top),
        _single("polr", "mar", laws.proportional, 300, MAR, 0.6, **top),
        _single("polr", "slope", laws.proportional, 300, MAR, 0.6, estimands=("polr(y) ~ x + z",)),
        _single(
            "polr", "rare", laws.rare_first_level, 1000, MAR, 0.4, estimands=("y=a ~ 1", "y=b ~ 1"), **rare
        ),
        _single("polyreg", "mcar", laws.multinomial, 300, MCAR, 0.2, "c"),
        _single("polyreg", "mar", laws.multinomial, 300, MAR, 0.6, "c"),
        _single("polyreg", "rare", laws.rare_last_level, 1000, MCAR, 0.4, "c", **rare),
        _single("acat", "mar", laws.adjacent, 500, MAR, 0.5, r_method=None, **top),
        _single("cratio", "mar", laws.sequential, 500, MAR, 0.5, r_method=None, **top),
        _single("acat", "slope", laws.adjacent, 500, MAR, 0.5, estimands=("acat(y) ~ x + z",), r_method=None),
        _single(
            "cratio", "slope", laws.sequential, 500, MAR, 0.5, estimands=("cratio(y) ~ x + z",), r_method=None
        ),
        _single("poisson", "mar", laws.poisson, 500, MAR, 0.4, r_method="pmm"),
        _single("negbin", "mar", laws.overdispersed, 500, MAR, 0.4, r_method="pmm"),
        _single("forest", "mar", laws.curved, 500, MAR, 0.3, r_method="cart"),
        _single("sample", "mcar", laws.linear, 300, MCAR, 0.4, estimands=(MEAN,)),
        Cell(
            "interaction",
            laws.interacting,
            500,
            MCAR,
            0.25,
            claim="wrong",
            settings={"discover": []},
            **product,
        ),
        Cell(
            "declared-tight",
            laws.tightly_interacting,
            2000,
            MCAR,
            0.3,
            r_method=None,
            settings=declared,
            **tight,
        ),
        Cell("mixed-mar", laws.mixed, 400, MAR, 0.25, **mixed),
        Cell("mixed-mcar", laws.mixed, 400, MCAR, 0.4, r_method=None, **mixed),
    ]
    cells = []
    for cell in listed:
        cells.append(cell)
        if cell.name in (
            "norm-mar",
            "pmm-mar",
            "logreg-mar",
            "polr-mar",
            "polr-slope",
            "polyreg-mar",
            "mixed-mar",
        ):
            cells.append(_variant(cell, "blocks", block_rows=cell.rows // 4))
        if cell.name == "interaction":
            cells.append(_variant(cell, "declared", **declared))
    return {cell.name: cell for cell in (*cells, *_found_cells(), *_two_level_cells(), *_study_cells())}


CELLS = _cells()
