"""Each law takes a generator and a number of rows. Gaps are random given a complete column."""

import numpy as np
import pandas as pd
from scipy.special import expit

from benchmarks.lifelike.trial import Trial


def _slope(y, x, *others):
    design = np.column_stack([x, *others, np.ones(len(y))]).astype(float)
    return np.linalg.lstsq(design, np.asarray(y, float), rcond=None)[0][0]


def _hide(rng, cause, *names):
    """About a quarter of each column, more where `cause` is high."""
    chance = expit(0.7 * (cause - cause.mean()) / cause.std() - 1.2)
    return {name: rng.random(len(cause)) < chance for name in names}


def _choose(rng, labels, *logits):
    odds = np.stack(np.broadcast_arrays(*logits), axis=1)
    return np.array(labels)[(odds + rng.gumbel(size=odds.shape)).argmax(axis=1)]


def heavy_tails(rng, rows):
    """A straight line with wild noise, which must stay a straight line."""
    a, b = rng.normal(size=(2, rows))
    truth = pd.DataFrame({"a": a, "b": b, "gain": a - 0.5 * b + rng.standard_t(3, rows)})
    statistics = {"slope": lambda t: _slope(t.gain, t.a, t.b), "tail": lambda t: (t.gain > 5).mean()}
    return Trial(truth, _hide(rng, a, "gain"), statistics)


def top_coded(rng, rows):
    school, tenure = rng.integers(8, 21, rows), rng.gamma(2, 5, rows)
    pay = np.exp(9 + 0.1 * school + 0.25 * np.log1p(tenure) + 0.4 * rng.normal(size=rows))
    truth = pd.DataFrame({"school": school, "tenure": tenure, "pay": pay.round(-1).clip(max=100_000)})
    statistics = {
        "at the cap": lambda t: (t.pay == 100_000).mean(),
        "school": lambda t: _slope(np.log(t.pay), t.school, np.log1p(t.tenure)),
        "tenure": lambda t: _slope(np.log(t.pay), np.log1p(t.tenure), t.school),
    }
    return Trial(truth, _hide(rng, school, "pay", "tenure"), statistics)


def easy_exam(rng, rows):
    """Marks crowd towards 100."""
    hours, sleep = rng.normal(size=(2, rows))
    mark = 100 - np.exp(2.3 - 0.5 * hours - 0.2 * sleep + 0.5 * rng.normal(size=rows))
    truth = pd.DataFrame({"hours": hours, "sleep": sleep, "mark": mark.round(1)})
    statistics = {"mean": lambda t: t.mark.mean(), "failing": lambda t: t.hours[t.mark < 70].mean()}
    return Trial(truth, _hide(rng, -sleep, "mark", "hours"), statistics, {"over 100": lambda t: t.mark > 100})


def step(rng, rows):
    age, noise = rng.uniform(20, 90, rows), rng.normal(size=rows)
    truth = pd.DataFrame(
        {"age": age, "noise": noise, "hours": 38 - 30 * (age > 65) + 6 * rng.normal(size=rows)}
    )
    statistics = {
        "50s": lambda t: t.hours[t.age.between(50, 60)].mean(),
        "old": lambda t: t.hours[t.age > 75].mean(),
    }
    return Trial(truth, _hide(rng, age, "hours"), statistics)


def two_modes(rng, rows):
    """One column sets the odds of the upper mode, and another moves both."""
    heat, depth = rng.normal(size=(2, rows))
    wait = 6 * (rng.random(rows) < expit(1.5 * heat)) + 1.5 * depth + 0.6 * rng.normal(size=rows)
    statistics = {
        "between the modes": lambda t: (t.wait - 1.5 * t.depth).between(1.2, 4.8).mean(),
        "upper mode": lambda t: _slope(t.wait - 1.5 * t.depth > 3, t.heat, t.depth),
    }
    return Trial(
        pd.DataFrame({"heat": heat, "depth": depth, "wait": wait}), _hide(rng, heat, "wait"), statistics
    )


def density(rng, rows):
    people, area = np.exp(rng.normal([[8], [3]], 1, (2, rows)))
    rate = people / area * np.exp(0.2 * rng.normal(size=rows))
    truth = pd.DataFrame({"people": people.round(), "area": area, "rate": rate})
    statistics = {
        "elasticity": lambda t: _slope(np.log(t.rate), np.log(t.area), np.log(t.people)),
        "median": lambda t: t.rate.median(),
    }
    return Trial(truth, _hide(rng, np.log(people), "rate", "area"), statistics)


def claims(rng, rows):
    """Small counts, most of them zero for a reason of their own."""
    risk, cover = rng.normal(size=(2, rows))
    count = rng.poisson(np.exp(0.8 + 0.5 * risk)) * (rng.random(rows) < expit(1.5 * cover))
    statistics = {
        "any": lambda t: _slope(t.claims > 0, t.cover, t.risk),
        "how many": lambda t: _slope(t.claims[t.claims > 0], t.cover[t.claims > 0], t.risk[t.claims > 0]),
    }
    truth = pd.DataFrame({"risk": risk, "cover": cover, "claims": count.astype(float)})
    return Trial(truth, _hide(rng, risk, "claims"), statistics)


def smokers(rng, rows):
    """A predictor that is mostly zero, where being above zero matters most."""
    packs, age = rng.gamma(2, 8, rows) * (rng.random(rows) < 0.3), rng.normal(50, 10, rows)
    lung = 4 - 0.5 * (packs > 0) - 0.005 * packs - 0.02 * age + 0.3 * rng.normal(size=rows)
    statistics = {"any smoking": lambda t: _slope(t.lung, t.packs > 0, t.packs, t.age)}
    return Trial(
        pd.DataFrame({"packs": packs, "age": age, "lung": lung}), _hide(rng, age, "lung", "packs"), statistics
    )


def crossing_risks(rng, rows):
    age, sex = rng.normal(size=rows), rng.choice(["f", "m"], rows)
    died = rng.random(rows) < expit(-1.5 + 0.4 * age**2 + np.where(sex == "m", 0.8, -0.3) * age)
    grade = np.searchsorted([-1, 0.5, 2], age * (sex == "m") + rng.logistic(size=rows))
    grades = pd.Categorical.from_codes(grade, ["i", "ii", "iii", "iv"], ordered=True)
    truth = pd.DataFrame({"age": age, "sex": sex, "died": np.where(died, "yes", "no"), "grade": grades})
    statistics = {
        "old women": lambda t: (t.died[(t.age > 1) & (t.sex == "f")] == "yes").mean(),
        "middle age": lambda t: (t.died[t.age.abs() < 0.5] == "yes").mean(),
        "old men's grade": lambda t: (t.grade[(t.age > 1) & (t.sex == "m")] == "iv").mean(),
    }
    return Trial(truth, _hide(rng, age, "died", "grade"), statistics)


def commute(rng, rows):
    """The bus wins at middle distances only."""
    km, income = np.exp(rng.normal(1.5, 1, rows)), rng.normal(size=rows)
    far = np.log(km) - 1.5
    mode = _choose(rng, ["walk", "bus", "car"], -2.5 * far - 2, 1 - 1.5 * far**2, 0.7 * income)
    statistics = {
        "bus in the middle": lambda t: (t.by[t.km.between(3, 7)] == "bus").mean(),
        "walking far": lambda t: (t.by[t.km > 3] == "walk").mean(),
    }
    return Trial(pd.DataFrame({"km": km, "income": income, "by": mode}), _hide(rng, income, "by"), statistics)


def rush_hours(rng, rows):
    at = pd.Timestamp("2025-03-01") + pd.to_timedelta(rng.integers(0, 200 * 24 * 60, rows), "min")
    peak = at.hour.isin([8, 17]) & (at.day_of_week < 5)
    cars = rng.poisson(np.asarray(20 + 30 * at.hour.isin(range(7, 21)) + 60 * peak))
    statistics = {
        "rush": lambda t: t.cars[(t.when.dt.hour == 8) & (t.when.dt.day_of_week < 5)].mean(),
        "Sunday morning": lambda t: t.cars[(t.when.dt.hour == 8) & (t.when.dt.day_of_week == 6)].mean(),
        "night": lambda t: t.cars[t.when.dt.hour < 5].mean(),
    }
    truth = pd.DataFrame({"when": at, "rain": rng.normal(size=rows), "cars": cars.astype(float)})
    return Trial(truth, _hide(rng, truth.rain.to_numpy(), "cars"), statistics)


def numbered_shops(rng, rows):
    """Two hundred shops, known by a number that means nothing."""
    shop, price, effects = rng.integers(0, 200, rows), rng.normal(size=rows), rng.normal(size=200)
    truth = pd.DataFrame(
        {"outlet": shop, "price": price, "sales": effects[shop] - price + rng.normal(size=rows)}
    )
    statistics = {"shop effect": lambda t: _slope(t.sales, effects[t.outlet.to_numpy(int)], t.price)}
    return Trial(truth, _hide(rng, price, "sales"), statistics)


def suppliers(rng, rows):
    """A product mostly comes from one of 100 suppliers."""
    item, usual, weight = rng.integers(0, 400, rows), rng.integers(0, 100, 400), rng.normal(size=rows)
    maker = np.where(rng.random(rows) < 0.85, usual[item], rng.integers(0, 100, rows))
    items, makers = np.char.add("p", np.arange(400).astype(str)), np.char.add("s", np.arange(100).astype(str))
    truth = pd.DataFrame({"product": items[item], "supplier": makers[maker], "weight": weight})
    expected = dict(zip(items, makers[usual], strict=True))
    statistics = {
        "usual supplier": lambda t: (t["product"].astype(str).map(expected) == t.supplier.astype(str)).mean()
    }
    return Trial(truth, _hide(rng, weight, "supplier"), statistics)


def invoices(rng, rows):
    units, season = rng.integers(1, 20, rows).astype(float), rng.normal(size=rows)
    each = np.exp(3 + 0.4 * season + 0.5 * rng.normal(size=rows)).round(2)
    truth = pd.DataFrame({"season": season, "due": (units * each).round(2), "units": units, "each": each})
    rules = {"product": lambda t: (t.due - t.units * t.each).abs() > 0.011}
    statistics = {"due": lambda t: t.due.mean(), "units": lambda t: t.units.mean()}
    return Trial(truth, _hide(rng, season, "due", "units", "each"), statistics, rules)


def day_in_hours(rng, rows):
    """Four shares of 24 hours."""
    age, names = rng.normal(size=rows), ["sleep", "work", "chores", "rest"]
    shares = rng.gamma(np.column_stack(np.broadcast_arrays(30, 12 * np.exp(-0.4 * age), 5, 10)))
    truth = pd.DataFrame(24 * shares / shares.sum(axis=1, keepdims=True), columns=names).assign(age=age)
    rules = {"24 hours": lambda t: ((t[names].sum(axis=1) - 24).abs() > 1e-6) | (t[names] < 0).any(axis=1)}
    statistics = {"work": lambda t: _slope(t.work, t.age), "chores": lambda t: t.chores.std()}
    return Trial(truth, _hide(rng, age, *names), statistics, rules)


def stays(rng, rows):
    frailty = rng.normal(size=rows)
    came = pd.Timestamp("2019-01-01") + pd.to_timedelta(rng.integers(0, 2000, rows), "D")
    left = came + pd.to_timedelta(rng.geometric(expit(-1 - 0.5 * frailty)) - 1, "D")
    statistics = {
        "days": lambda t: (t.left - t.came).dt.days.mean(),
        "frailty": lambda t: _slope((t.left - t.came).dt.days, t.frailty),
    }
    truth = pd.DataFrame({"frailty": frailty, "came": came, "left": left})
    return Trial(truth, _hide(rng, frailty, "came", "left"), statistics, {"order": lambda t: t.left < t.came})


SHAPES = (
    *(heavy_tails, top_coded, easy_exam, step, two_modes, density, claims, smokers),
    *(crossing_risks, commute, rush_hours, numbered_shops, suppliers),
)
RULES = (invoices, day_in_hours, stays)
LAWS = {law.__name__: law for law in (*SHAPES, *RULES)}
