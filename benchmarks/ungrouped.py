"""Tables of independent rows, whose counts, dates and labels could be mistaken for groups or a time."""

import numpy as np
import pandas as pd
from scipy.special import expit


def ages(rng, rows):
    """A curve, a step at retirement, and ages that people round to fives."""
    age = rng.integers(18, 96, rows)
    age = np.where(rounds := rng.random(rows) < 0.2, 5 * np.rint(age / 5), age)
    y = ((age - 50) / 20) ** 2 - 1.5 * (age >= 65) - rounds + rng.normal(size=rows) * age / 50
    band = np.array(["young", "middle", "old"])[np.digitize(age, [35, 65])]
    return {
        "age": age,
        "band": band,
        "squared": age**2,
        "y": y,
        "ill": rng.random(rows) < expit(age / 15 - 7),
    }


def calendar(rng, rows):
    year, month, hour = rng.integers(1990, 2025, rows), rng.integers(1, 13, rows), rng.integers(0, 24, rows)
    day = rng.integers(1, 366, rows)
    y = (
        rng.normal(size=35)[year - 1990]
        + 2 * np.sin(month / 2)
        + 2 * np.isin(hour, [8, 17])
        + np.cos(hour / 4)
    )
    y = y + np.sin(day / 58) - 1.5 * (day % 7 > 4) + rng.normal(size=rows)
    return {"a": year, "b": month, "c": hour, "d": day, "weekend": day % 7 > 4, "y": y}


def prices(rng, rows):
    size, count = rng.lognormal(size=rows), 1 + rng.poisson(5, rows)
    price = np.rint(30 * size**0.8 * rng.lognormal(0, 0.3, rows)) + 1
    rounded = np.rint(rng.normal(500, 150, rows) / 10) * 10
    y = rounded / 150 - np.log(price) + rng.standard_t(2, rows)
    return {"size": size, "count": count, "price": price, "total": price * count, "rounded": rounded, "y": y}


def counts(rng, rows):
    """Many columns, each a further chance of a false find."""
    cause = rng.normal(size=rows)
    columns = {
        f"k{i}": rng.poisson(np.exp(i / 3 + 0.5 * cause)) * (rng.random(rows) < 0.7) for i in range(12)
    }
    return columns | {"rare": rng.random(rows) < 0.02, "y": np.exp(cause + rng.normal(size=rows))}


def idle_ids(rng, rows):
    """Ids that repeat, and mean nothing."""
    x = rng.normal(size=rows)
    return {
        "row_id": rng.permutation(rows),
        "patient_id": rng.integers(0, rows // 3, rows),
        "batch": rng.integers(0, 100, rows),
        "label": np.char.add("l", rng.integers(0, 80, rows).astype(str)),
        "region": rng.choice(list("abcdefghijkl"), rows),
        "x": x,
        "rare": rng.random(rows) < 0.03,
        "y": np.exp(x + rng.normal(size=rows)),
    }


def dates(rng, rows):
    when = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 730 * 86_400, rows), "s")
    y = (
        2 * np.cos(when.day_of_year / 58)
        - np.cos(when.hour / 3.8)
        - (when.day_of_week > 4)
        + rng.normal(size=rows)
    )
    stamp = when.strftime("%Y%m%d").astype(int)
    return {
        "when": when,
        "day": when.normalize(),
        "stamp": stamp,
        "x": rng.normal(size=rows),
        "y": np.asarray(y),
    }


LAWS = (ages, calendar, prices, counts, idle_ids, dates)


def ungrouped_table(law, rng, rows):
    table = pd.DataFrame(law(rng, rows))
    return table.assign(y=table.y.mask(rng.random(rows) < expit(table.iloc[:, 0].rank(pct=True) * 2 - 2)))
