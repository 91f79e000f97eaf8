"""Completed tables held in plain DataFrames, for testing formulas and pooling without imputing."""

import contextlib
import dataclasses

import numpy as np
import pandas as pd

from micefleet.pooling.analyses import Analyses
from micefleet.sampler.groups import key_of
from micefleet.sampler.identities import group_keys
from micefleet.schema import Column, Margin, Schema
from micefleet.settings.imputation import SurveyDesign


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


class Tables:
    def __init__(self, frames, stripes):
        first = frames[0]
        self.m, self.stripe_count, self.schema = len(frames), stripes, schema_of(first)
        self.values = [working(frame, self.schema) for frame in frames]
        self.margins = margins_of(first)
        for name, margin in self.margins.items():
            if not all(frame[name].equals(first[name]) for frame in frames):
                self.margins[name] = dataclasses.replace(margin, missing=1)

    def working(self, imputation, stripe, names):
        values = {
            name: np.array_split(self.values[imputation][name], self.stripe_count)[stripe] for name in names
        }
        for column in values.values():
            column.flags.writeable = False
        return values

    def keys(self, stripe, names):
        values = self.working(0, stripe, names)
        return {key_of(name): group_keys(self.schema[name], values, None) for name in names}


class Completed(Analyses):
    """A run whose completed tables are given. Its margins are those of the first."""

    def __init__(self, frames, stripes=3, ignored=(), mapper=map, grouping=None, survey=None):
        self.frames = frames
        super().__init__(
            lambda labelled: Tables(frames, stripes),
            frames.__getitem__,
            lambda: contextlib.nullcontext(mapper),
            lambda outcome, terms: [term.label for term in terms if term.label in ignored],
            grouping,
            survey and SurveyDesign(**survey),
        )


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


def outcome_tables(rows=400, m=3):
    """Tables with an outcome for each family, which differ in a fifth of `x` and `g`."""
    table, random = mixed_table(rows), np.random.default_rng(1)
    score = 0.3 * (table.x - 4) + 0.5 * (table.g == "b") + 0.2 * table.z
    table["y"] += score
    table["event"] = (score + random.logistic(size=rows) > 0).astype(int)
    table["count"] = random.poisson(np.exp(score / 2))
    table["grade"] = pd.cut(
        score + random.logistic(size=rows), [-99, -0.5, 1, 99], labels=["low", "mid", "top"]
    )
    imputed = random.random(rows) < 0.2
    draws = [mixed_table(rows, seed) for seed in range(2, 2 + m)]
    return [table.assign(x=table.x.mask(imputed, draw.x), g=table.g.mask(imputed, draw.g)) for draw in draws]
