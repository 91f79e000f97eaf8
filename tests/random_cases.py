"""Random tables with settings, and the rules that any completion of them must obey.

Each table is drawn whole and true to its rules before cells are hidden, so the rules can be met.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

NEW_ROWS = 25
METHODS = {
    "continuous": ["pmm", "norm", "forest", "sample"],
    "datetime": ["pmm", "norm", "forest", "sample"],
    "count": ["pmm", "norm", "poisson", "negbin", "forest", "sample"],
    "binary": ["logreg", "pmm", "polyreg", "nearest", "forest", "sample"],
    "ordinal": ["polr", "acat", "cratio", "pmm", "polyreg", "nearest", "forest", "sample"],
    "nominal": ["polyreg", "nearest", "forest", "sample"],
}
SHIFTS_LEVELS = ("logreg", "polr", "acat", "cratio")


def _graded(z, labels, ordered):
    cuts = np.linspace(-1.2, 1.5, len(labels) - 1)
    return pd.Categorical.from_codes(np.searchsorted(cuts, z), labels, ordered=ordered)


def _moments(z):
    return pd.to_datetime(1_700_000_000 + np.rint(1e7 * z).astype(int), unit="s")


#: The kind of each sort of column, and how to make one from a standard normal variable.
PLAIN = {
    "normal": ("continuous", lambda z: 50 + 10 * z),
    "skewed": ("continuous", lambda z: np.exp(1.5 * z)),
    "narrow": ("continuous", lambda z: z.astype("f4")),
    "zeros": ("continuous", lambda z: np.maximum(z, 0)),
    "constant": ("continuous", lambda z: np.full(len(z), 2.5)),
    "visits": ("count", lambda z: pd.array(np.exp(1 + z).astype(int), "Int64")),
    "flag": ("binary", lambda z: pd.array(z > 0, "boolean")),
    "answer": ("binary", lambda z: _graded(z - 1.7, ["no", "yes"], False)),
    "grade": ("ordinal", lambda z: _graded(z, ["none", "mild", "bad", "worst"], True)),
    "site": ("nominal", lambda z: _graded(z, ["b", "c", "a"], False)),
    "town": ("nominal", lambda z: np.asarray(_graded(z, [f"town {at}" for at in range(12)], False))),
    "day": ("datetime", lambda z: _moments(z).normalize()),
    "moment": ("datetime", lambda z: _moments(z).tz_localize("UTC")),
    "id": ("id", lambda z: [f"P{at}" for at in range(len(z))]),
}


@dataclass
class Gate:
    #: The column that it reads.
    source: str
    is_open: Callable[[pd.DataFrame], pd.Series]
    otherwise: object


@dataclass
class Case:
    seed: int
    table: pd.DataFrame = None
    new_rows: pd.DataFrame = None
    settings: dict = field(default_factory=dict)
    kinds: dict[str, str] = field(default_factory=dict)
    gates: dict[str, Gate] = field(default_factory=dict)
    #: By column, its sources and its value in a table.
    derived: dict[str, tuple[list[str], Callable]] = field(default_factory=dict)
    #: By column, the least and greatest value: each a number, a column or None.
    bounds: dict[str, tuple] = field(default_factory=dict)
    #: An outcome and a predictor, both numbers.
    regression: tuple[str, str] = ()


class _Maker:
    def __init__(self, seed):
        self.rng, self.case, self.columns = np.random.default_rng(seed), Case(seed), {}
        self.rows = int(self.rng.choice([4, 10, 30, 80, 200, 400], p=[0.04, 0.08, 0.18, 0.3, 0.3, 0.1]))
        self.truth = pd.DataFrame(index=range(self.rows + NEW_ROWS))
        self.shared = self.rng.standard_normal(len(self.truth))
        # They would take most of the time.
        self.forests = self.chance(0.15) and self.rows <= 80
        #: Float columns with a value in every row, on which others may build.
        self.numbers = [self.plain("normal"), self.plain(self.pick(["normal", "skewed"]))]
        self.case.regression = tuple(self.numbers)

    def pick(self, options):
        return list(options)[self.rng.integers(len(options))]

    def chance(self, share):
        return self.rng.random() < share

    def two_numbers(self):
        return self.rng.choice(self.numbers, 2, replace=False).tolist()

    def normal(self):
        link = self.pick([0, 0.5, 0.8, 0.95])
        return link * self.shared + (1 - link**2) ** 0.5 * self.rng.standard_normal(len(self.truth))

    def add(self, sort, kind, values, **given):
        name = f"{sort}{len(self.case.kinds)}"
        self.truth[name], self.case.kinds[name], self.columns[name] = values, kind, given
        return name

    def plain(self, sort):
        kind, make = PLAIN[sort]
        return self.add(sort, kind, make(self.normal()))

    def related(self):
        """A column that follows from others, with no setting to say so."""
        x, z = (self.truth[name] for name in self.two_numbers())
        sort = self.pick(["twin", "rounded", "curve", "total", "product", "lookup", "recoded", "after"])
        if sort in ("lookup", "recoded"):
            codes = self.truth[self.plain(self.pick(["site", "grade", "town"]))].factorize()[0]
            if sort == "recoded":
                return self.add(sort, "binary", pd.Categorical.from_codes(codes % 2, ["east", "west"]))
            return self.add(sort, "continuous", self.rng.random(40)[codes])
        values = {
            "twin": 2.2 * x,
            "rounded": (2.2 * x).round(1),
            "curve": ((x - x.mean()) / x.std()) ** 2 + 0.2 * self.normal(),
            "total": x + z,
            "product": x * z,
            "after": x + np.exp(self.normal()),
        }
        self.numbers.append(name := self.add(sort, "continuous", values[sort]))
        if sort == "after" and self.chance(0.6):
            self.bound(name, x.name, None)
        return name

    def bound(self, name, low, high):
        self.case.bounds[name] = self.columns[name]["bounds"] = low, high

    def derive(self):
        x, z = sources = self.two_numbers()
        text, compute = self.pick(
            [
                (f"{x} + {z}", lambda table: table[x] + table[z]),
                (f"{x} - 2 * {z}", lambda table: table[x] - 2 * table[z]),
                (f"{x} * {z}", lambda table: table[x] * table[z]),
            ]
        )
        self.numbers.append(name := self.add("derived", "continuous", compute(self.truth), derive=text))
        self.case.derived[name] = sources, compute

    def gate(self, source, depth):
        """A column that applies only at some values of `source`, and perhaps others behind it."""
        cells = self.truth[source].dropna()
        if self.case.kinds[source] in ("continuous", "count"):
            cut = max(round(float(cells.quantile(0.4)), 2), 0) if len(cells) else 0
            text, test = f"{source} > {cut}", lambda table: table[source] > cut
        else:
            level = self.pick(cells.tolist()) if len(cells) else self.truth[source].cat.categories[0]
            text, test = f"{source} == {level!r}", lambda table: table[source] == level

        def is_open(table):
            return test(table).fillna(False).astype(bool)

        sort = self.pick(["skewed", "visits", "answer", "grade"])
        kind, make = PLAIN[sort]
        values, otherwise = pd.Series(make(self.normal())), None
        if self.chance(0.5):
            otherwise = values.cat.categories[0] if values.dtype == "category" else 0
        values = values.where(is_open(self.truth), np.nan if otherwise is None else otherwise)
        name = self.add(f"gated_{sort}", kind, values, only_where=text, otherwise=otherwise)
        self.case.gates[name] = Gate(source, is_open, otherwise)
        if depth < 3 and self.chance(0.5):
            self.gate(name, depth + 1)

    def hide(self):
        table, size = self.truth.copy(), len(self.truth)
        gaps, place = np.zeros(size, bool), self.rng.permutation(size) / size
        for name in table:
            share = self.pick([0.05, 0.2, 0.2, 0.4, 0.7])
            patterns = {
                "none": np.zeros(size, bool),
                "at random": self.rng.random(size) < share,
                "by value": self.shared + self.rng.standard_normal(size) > 1.8 - 3.6 * share,
                "dropout": place < share,
                "as the last": gaps,
                "apart from the last": ~gaps if 0.15 < gaps.mean() < 0.85 else gaps,
                "one cell": np.arange(size) == self.rng.integers(self.rows),
            }
            gaps = patterns[self.pick([*patterns, "at random", "at random", "by value"])].copy()
            # New rows have gaps where the first had none.
            gaps[self.rows :] |= self.rng.random(NEW_ROWS) < 0.15
            if name in self.case.derived and self.chance(0.5):
                gaps = np.ones(size, bool)
            elif table[name][: self.rows].mask(gaps[: self.rows]).isna().all():
                gaps[: self.rows // 2] = False
            table[name] = table[name].mask(gaps)
        return table

    def tune(self, name, kind, given):
        if kind != "id" and self.chance(0.4):
            given["method"] = self.pick([each for each in METHODS[kind] if each != "forest" or self.forests])
        if kind in ("continuous", "count") and name not in self.case.bounds and self.chance(0.25):
            cells = self.truth[name].astype(float).fillna(0)
            self.bound(name, float(np.floor(cells.min())), self.pick([None, float(np.ceil(cells.max()) + 1)]))
        if (kind in ("continuous", "count") or given.get("method") in SHIFTS_LEVELS) and self.chance(0.12):
            given["delta"] = self.pick([-1.5, 0.5, 3])
        if name not in self.numbers and kind != "id" and self.chance(0.08):
            x = self.pick([each for each in self.numbers if each not in self.case.derived])
            if name not in self.case.gates:
                given["predictors"] = [".", self.pick([f"I({x} ** 2)", f"poly({x}, 2)", f"{x}:normal0"])]

    def grouped(self, table):
        """Ids with gaps, within which one column is constant; perhaps a second level, and a time."""
        size, settings, rng = len(table), self.case.settings, self.rng
        constant = pd.factorize(self.truth[self.pick(list(self.case.kinds))])[0] * self.chance(0.6)
        unit = pd.Series(1000 * constant + rng.integers(self.pick([2, 8, 40]), size=size))
        added = {"unit": unit.mask(rng.random(size) < self.pick([0, 0.05]))}
        if self.chance(0.4):
            added["ward"] = unit % 1000 // 4 if self.chance(0.6) else pd.Series(rng.integers(9, size=size))
        settings["groups"] = list(added)
        for name in added:
            self.case.kinds[name], self.columns[name] = "id", {"kind": "id"}
        if self.chance(0.5):
            added["moment"] = pd.Series(self.shared + 0.3 * rng.standard_normal(size))
            settings["time"], self.case.kinds["moment"] = "moment", "continuous"
        return table.assign(**{name: cells.to_numpy() for name, cells in added.items()})

    def designed(self, table):
        """Arms, a survey, a declared Cox or mixed model, or a censored column."""
        settings, rng, size, (outcome, x) = self.case.settings, self.rng, len(table), self.case.regression
        added = {}
        if self.chance(0.5):
            settings["by"], added["arm"] = "arm", rng.choice(3, size, p=[0.6, 0.35, 0.05])
            if self.columns[x].get("delta"):
                self.columns[x]["delta"] = "2 * (arm > 0)"
        if self.chance(0.3):
            settings["survey"] = {"weights": "weight", "strata": "stratum"}
            added |= {"weight": np.exp(self.normal() / 2), "stratum": np.arange(size) % 2}
        if self.chance(0.3):
            z = self.pick([name for name, kind in self.case.kinds.items() if kind != "id"])
            added |= {"days": np.exp(2 + self.normal()).round(1) + 1, "dead": np.arange(size) % 3 < 2}
            settings["analysis"] = {"formula": f"Surv(days, dead) ~ {x} + {z}", "family": "cox"}
        elif "groups" in settings and self.chance(0.7):
            settings["analysis"] = {"formula": f"{outcome} ~ {x} + ({x} | unit)"}
        if self.chance(0.4) and "method" not in self.columns[x]:
            added["limit"] = self.truth[x].to_numpy() + np.where(rng.random(size) < 0.8, 1, np.nan)
            self.columns[x]["censored"] = None, "limit"
            self.columns["limit"] = {"kind": "continuous"}
        self.case.kinds |= {"limit": "continuous"} if "limit" in added else {}
        settings["sweeps"] = 4 if settings["sweeps"] == "auto" else settings["sweeps"]
        return table.assign(**added)

    def make(self):
        case, rng = self.case, self.rng
        for _ in range(rng.integers(5)):
            self.plain(self.pick(PLAIN))
        for _ in range(self.pick([0, 0, 1, 1, 2])):
            self.related()
        for _ in range(self.pick([0, 0, 0, 1, 1, 2])):
            self.derive()
        if self.chance(0.45):
            self.gate(self.plain(self.pick(["answer", "flag", "site", "grade", "normal"])), 1)
        for name, given in self.columns.items():
            if name not in case.derived:
                self.tune(name, case.kinds[name], given)
            # Tiny columns and those with few values are rightly taken for other kinds.
            if given or self.chance(0.5):
                given["kind"] = case.kinds[name]
        table = self.hide()
        case.settings = {
            "m": self.pick([2, 2, 3]),
            "seed": case.seed,
            "sweeps": self.pick([1, 2, 3, 3, 4, 4, 6, 6, 10, "auto"]),
            "columns": self.columns,
        }
        if self.chance(0.15):
            table["train"] = np.arange(len(table)) % 5 > 0
            case.settings["fit_where"] = "train"
        if self.chance(0.2):
            outcome, x = case.regression
            z = self.pick([name for name, kind in case.kinds.items() if kind != "id" and name != outcome])
            terms = f"{x} + I({x} ** 2)" if z == x or z in case.derived else f"{x} * {z}"
            case.settings["analysis"] = {"formula": f"{outcome} ~ {terms}"}
        if self.chance(0.3):
            case.settings["block_rows"] = max(self.rows // int(rng.integers(2, 5)), 2)
        if self.chance(0.1):
            case.settings["max_predictors"] = 2
        restricted = case.gates or case.bounds or "analysis" in case.settings
        if restricted and case.settings["sweeps"] == "auto":
            # Hundreds of sweeps of rejected draws would take minutes.
            case.settings["sweeps"] = 12
        table = table[rng.permutation(table.columns).tolist()]
        table = self.grouped(table) if self.chance(0.25) else table
        table = self.designed(table) if self.chance(0.25) else table
        case.table, case.new_rows = table[: self.rows], table[self.rows :]
        return case


def random_case(seed):
    return _Maker(seed).make()
