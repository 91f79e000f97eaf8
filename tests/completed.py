"""Completed tables held in plain DataFrames, for testing formulas and pooling without imputing."""

import numpy as np
import pandas as pd

from micefleet.schema import Column, Margin, Schema


def column_of(name, series):
    missing = int(series.isna().sum())
    if series.dtype == "category":
        levels = tuple(series.cat.categories.tolist())
        kind = "binary" if len(levels) == 2 else "ordinal" if series.cat.ordered else "nominal"
        return Column(name, kind, "int16", missing, levels)
    if series.dtype == bool:
        return Column(name, "binary", "int16", missing, (False, True))
    kind = {"f": "continuous", "i": "count", "M": "datetime"}.get(series.dtype.kind, "id")
    return Column(name, kind, "str" if kind == "id" else str(series.dtype), missing)


def schema_of(table):
    return Schema(tuple(column_of(name, table[name]) for name in table), len(table))


def working(table, schema=None):
    values = {}
    for column in (schema or schema_of(table)).modelled:
        series = table[column.name]
        stored = series.cat.codes if series.dtype == "category" else series
        values[column.name] = column.to_working(stored.to_numpy(), series.isna().to_numpy())
    return values


def margins_of(table):
    schema, margins = schema_of(table), {}
    for name, values in working(table).items():
        seen, levels = values[~np.isnan(values)], schema[name].levels
        margins[name] = Margin(
            observed=len(seen),
            missing=len(values) - len(seen),
            mean=seen.mean(),
            sd=seen.std(ddof=1),
            quantiles=np.quantile(seen, np.linspace(0, 1, 1025)),
            support=np.unique(seen),
            counts=np.bincount(seen.astype(int), minlength=len(levels)) if levels else np.zeros(0),
        )
    return margins


def mixed_table(rows=200, seed=0):
    random = np.random.default_rng(seed)

    def categories(levels, ordered=False):
        return pd.Categorical(random.choice(levels, rows), levels, ordered)

    return pd.DataFrame(
        {
            "x": random.gamma(3, size=rows) + 1,
            "z": random.normal(size=rows),
            "g": categories(["a", "b", "c"]),
            "h": categories(["no", "yes"]),
            "pain": categories(["none", "mild", "severe"], ordered=True),
            "flag": random.random(rows) < 0.4,
            "k": random.integers(1, 4, rows),
            "odd name": random.random(rows) + 1,
            "y": random.normal(size=rows),
        }
    )
