"""Tables that keep exact rules, each with its gaps, the rules to find, and what must survive imputation."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

LAWS = {}


@dataclass
class Law:
    full: pd.DataFrame
    #: By column, the rows to hide, or the share of them to hide at random.
    gaps: dict
    found: list
    #: Conditions that every completed row must meet.
    holds: list
    #: Values for each row, whose mean over the rows with gaps must come out as it truly is.
    means: list = field(default_factory=list)

    def hidden(self, rng):
        masks = {
            name: rng.random(len(self.full)) < rows if np.isscalar(rows) else rows
            for name, rows in self.gaps.items()
        }
        return self.full.assign(**{name: self.full[name].mask(rows) for name, rows in masks.items()})


def law(function):
    LAWS[function.__name__] = function
    return function


def drawn(name, rows=6000, seed=0):
    rng = np.random.default_rng(seed)
    made = LAWS[name](rng, rows, rng.normal(size=rows))
    return made, made.hidden(rng)


def value(table, formula):
    return formula(table) if callable(formula) else table.eval(formula, engine="python")


def by_chance(rng, z, shift=-1):
    return rng.logistic(size=len(z)) < z + shift


def days(later, earlier):
    return lambda table: (table[later] - table[earlier]).dt.days


def fixes(source, target):
    return lambda table: table.groupby(source, observed=True)[target].transform("nunique") == 1


@law
def parts_missing_together(rng, n, z):
    spent = {"wine": rng.random(n) < 0.4, "bread": True, "fish": rng.random(n) < 0.8}
    parts = {
        name: (on * rng.gamma(2, size * np.exp(slope * z))).round(2)
        for (name, on), size, slope in zip(spent.items(), (9, 4, 15), (0.5, 0, -0.2), strict=True)
    }
    full = pd.DataFrame({"bill": sum(parts.values()).round(2), "z": z, **parts})
    return Law(
        full,
        dict.fromkeys(parts, by_chance(rng, z)),
        ["bill == wine + bread + fish"],
        ["abs(bill - wine - bread - fish) < 1e-6", "wine >= 0", "fish >= 0", "bread > 0"],
        ["wine", "fish", "wine == 0", "fish == 0", "wine * z", "bread ** 2"],
    )


@law
def small_counts(rng, n, z):
    full = pd.DataFrame({"boys": rng.poisson(np.exp(0.4 * z)), "girls": rng.poisson(1.2, n)}, dtype="Int16")
    full = full.assign(children=full.boys + full.girls, z=z)
    together = rng.random(n) < 0.3
    return Law(
        full,
        {"boys": together, "girls": together | (rng.random(n) < 0.1), "children": 0.1},
        ["children == boys + girls"],
        ["children == boys + girls", "boys >= 0", "girls >= 0"],
        ["boys", "boys == 0", "boys * girls", "boys * z"],
    )


@law
def rounded_shares(rng, n, z):
    sizes = rng.gamma(np.exp(np.outer(z, [0.4, 0, -0.3, 0]) + np.array([1, 1.5, 0.5, 0])))
    full = pd.DataFrame((100 * sizes / sizes.sum(axis=1, keepdims=True)).round(1), columns=list("abcd"))
    return Law(
        full.assign(z=z),
        dict.fromkeys("abcd", 0.3),
        ["a + b + c + d == 100"],
        ["abs(a + b + c + d - 100) < 0.26", "a >= 0", "d >= 0"],
        ["a", "d", "d ** 2", "a * z"],
    )


@law
def subtotals(rng, n, z):
    full = pd.DataFrame(
        {name: rng.gamma(3, 40 * np.exp(0.3 * z)).round() for name in ("x", "gas", "oil", "y")}
    )
    full = full.assign(fuel=full.gas + full.oil, z=z).eval("costs = fuel + x + y").astype("float32")
    return Law(
        full,
        dict.fromkeys(full.columns.drop("z"), 0.3),
        ["costs == x + gas + oil + y", "fuel == gas + oil"],
        ["fuel == gas + oil", "costs == fuel + x + y", "x >= 0", "gas % 1 == 0"],
        ["gas", "x ** 2", "fuel", "x * y"],
    )


@law
def product_in_a_difference(rng, n, z):
    full = pd.DataFrame(
        {"units": rng.integers(1, 9, n), "unit price": np.exp(rng.normal(2 + z / 3, 0.5)).round(2)}
    )
    gross = (full.units * full["unit price"]).round(2)
    rebate = (gross * rng.beta(2, 8, n) * (rng.random(n) < 0.6)).round(2)
    full = full.assign(net=(gross - rebate).round(2), rebate=rebate, gross=gross, z=z)
    return Law(
        full,
        dict.fromkeys(full.columns.drop("z"), 0.2),
        ["gross == units * `unit price`", "net == gross - rebate"],
        [
            "abs(gross - units * `unit price`) < 0.006",
            "abs(net + rebate - gross) < 0.006",
            "units % 1 == 0",
            "rebate >= 0",
        ],
        ["units", "`unit price`", "rebate", "rebate == 0", "net"],
    )


@law
def both_factors_missing(rng, n, z):
    full = pd.DataFrame(
        {"q": rng.integers(1, 10, n), "p": np.exp(rng.normal(2 + z / 3, 0.6)).round(2), "z": z}
    )
    return Law(
        full.assign(t=(full.q * full.p).round(2)),
        dict.fromkeys("qp", rng.random(n) < 0.3),
        ["t == q * p"],
        ["abs(t - q * p) < 0.006", "q % 1 == 0"],
        ["q", "p", "q == 1"],
    )


@law
def ratio(rng, n, z):
    height = rng.normal(170 + 4 * z, 8).round()
    full = pd.DataFrame({"cm": height, "kg": rng.normal(0.45 * height, 11).round(1), "z": z})
    return Law(
        full.assign(bmi=(1e4 * full.kg / full.cm**2).round(1)),
        dict.fromkeys(["cm", "kg", "bmi"], 0.25),
        ["bmi == 10000 * kg / cm ** 2"],
        ["abs(bmi - 1e4 * kg / cm ** 2) < 0.06", "cm % 1 == 0"],
        ["cm", "kg", "(bmi - 26) ** 2", "(cm - 170) ** 2"],
    )


@law
def conversions(rng, n, z):
    full = pd.DataFrame({"c": rng.normal(15 + 5 * z, 6).round(1), "minutes": rng.gamma(4, 90, n), "z": z})
    full = full.assign(f=(1.8 * full.c + 32).round(1), hours=full.minutes / 60, again=z)
    return Law(
        full,
        dict.fromkeys(["c", "f", "minutes", "hours", "again"], 0.3),
        ["again == z", "f == 1.8 * c + 32", "minutes == 60 * hours"],
        ["abs(f - 1.8 * c - 32) < 0.051", "abs(minutes - 60 * hours) < 1e-6", "abs(again - z) < 1e-9"],
        ["c", "f * z", "hours"],
    )


@law
def scored_items(rng, n, z):
    items = {f"q{number}": by_chance(rng, z, number / 3 - 1).astype(int) for number in range(6)}
    return Law(
        pd.DataFrame({**items, "score": sum(items.values()), "z": z}),
        dict.fromkeys([*items, "score"], 0.2),
        ["score == q0 + q1 + q2 + q3 + q4 + q5"],
        ["score == q0 + q1 + q2 + q3 + q4 + q5"],
        ["q0", "q5", "score"],
    )


@law
def partly_observed_one_hot(rng, n, z):
    names = ["bus", "car", "foot", "rail", "boat"]
    choice = (
        np.outer(z, [0, 0.8, -0.8, 0.3, 0]) + np.array([0, 1, 0, 0, -2]) + rng.gumbel(size=(n, 5))
    ).argmax(axis=1)
    full = pd.DataFrame(np.eye(5)[choice] == 1, columns=names, dtype="boolean").assign(z=z)
    return Law(
        full,
        dict(zip(names, (0.2, 0.6, 0.4, 0.1, 0.3), strict=True)),
        ["bus + car + foot + rail + boat == 1"],
        [lambda table: table[names].sum(axis=1) == 1],
        ["car", "foot", "bus", lambda table: table.car * table.z],
    )


@law
def places(rng, n, z):
    town = (300 * rng.beta(1, 2, n)).astype(int)
    full = pd.DataFrame({"state": town // 50, "town": town, "county": town // 10}).astype(str).radd("p")
    return Law(
        full.assign(z=z + town / 100),
        {"state": 0.3, "town": 0.2, "county": (rng.random(n) < 0.3) | (town % 29 == 0)},
        ["county == lookup(town)", "state == lookup(county)"],
        [fixes("town", "county"), fixes("county", "state")],
        ["state == 'p0'", lambda table: table.town.str[1:].astype(int)],
    )


@law
def price_list(rng, n, z):
    item = (np.outer(z, np.linspace(-1, 1, 12)) + rng.gumbel(size=(n, 12))).argmax(axis=1)
    full = pd.DataFrame({"item": [f"i{each}" for each in item], "count": 1 + rng.poisson(3, n), "z": z})
    full["price"] = np.array([1.5, 2.25, 9.99, 4, 4, 12.5, 7.1, 3.3, 20, 0.8, 6.45, 15])[item]
    return Law(
        full.assign(due=(full.price * full["count"]).round(2)),
        dict.fromkeys(["item", "count", "price", "due"], 0.2),
        ["due == count * price", "price == lookup(item)"],
        [fixes("item", "price"), "abs(due - count * price) < 0.006"],
        ["price", "count", "item == 'i3'"],
    )


@law
def three_dates(rng, n, z):
    ordered = pd.Timestamp("2019-01-01") + pd.to_timedelta(rng.integers(0, 1500, n), "D")
    shipped = ordered + pd.to_timedelta(rng.geometric(0.3, n) - 1, "D")
    arrived = shipped + pd.to_timedelta(rng.gamma(1.5, 4 * np.exp(z / 3)).round(), "D")
    return Law(
        pd.DataFrame({"arrived": arrived, "z": z, "ordered": ordered, "shipped": shipped}),
        dict.fromkeys(["ordered", "shipped", "arrived"], 0.25),
        ["ordered <= shipped", "shipped <= arrived"],
        ["ordered <= shipped", "shipped <= arrived", lambda table: days("arrived", "ordered")(table) < 150],
        [days("shipped", "ordered"), days("arrived", "shipped"), "ordered == shipped"],
    )


@law
def length_of_stay(rng, n, z):
    came = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 900, n), "D")
    nights = rng.poisson(np.exp(1 + z / 2))
    return Law(
        pd.DataFrame({"came": came, "left": came + pd.to_timedelta(nights, "D"), "nights": nights, "z": z}),
        dict.fromkeys(["came", "left", "nights"], 0.25),
        ["left == came + 86400 * nights"],
        [lambda table: days("left", "came")(table) == table.nights, "nights >= 0"],
        ["nights", "nights * z"],
    )


@law
def two_bounds(rng, n, z):
    low = rng.normal(10 + 2 * z, 3)
    high = low + rng.gamma(2, 3, n)
    return Law(
        pd.DataFrame({"close": low + rng.random(n) * (high - low), "high": high, "low": low, "z": z}),
        dict.fromkeys(["low", "close", "high"], 0.2),
        ["close <= high", "low <= close"],
        ["low <= close <= high"],
        ["close", "high", "low"],
    )


@law
def mostly_paid_in_full(rng, n, z):
    billed = np.exp(rng.normal(5 + z / 2, 0.8)).round(2)
    share = np.where(by_chance(rng, z, 1.5), 1, rng.random(n) * (rng.random(n) < 0.6))
    return Law(
        pd.DataFrame({"paid": (billed * share).round(2), "billed": billed, "z": z}),
        {"paid": by_chance(rng, -z), "billed": 0.1},
        ["paid <= billed"],
        ["0 <= paid <= billed"],
        ["paid == billed", "paid == 0", "paid / billed"],
    )
