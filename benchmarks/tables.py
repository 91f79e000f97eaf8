"""Synthetic tables of correlated columns, missing at random, written in pieces so that any size fits.

    python -m benchmarks.tables SHAPE ROWS PATH

The complete columns `a0` and `a1` drive the gaps. Numbers are x0, x1, ..., binary columns b0, ordinal o0,
nominal n0, dates d0 and groups `id`.
"""

import itertools
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.special import ndtr, ndtri

from benchmarks.report import WORK

PIECE_CELLS = 5_000_000
FACTORS = 4
SCORED_ROWS = 5000
"""Errors are taken on the hidden cells of the first rows, which every contestant sees."""


@dataclass(frozen=True)
class Shape:
    numbers: int = 0
    binary: int = 0
    ordinal: int = 0
    nominal: int = 0
    dates: int = 0
    levels: int = 4
    missing: float = 0.15
    as_text: bool = False
    curved: bool = False
    #: If given, so many rows share an `id`, and half of each factor's variance.
    group_rows: int = 0


MIXED = Shape(numbers=8, binary=4, ordinal=4, nominal=2)
SHAPES = {
    "continuous": Shape(numbers=18),
    "mixed": MIXED,
    "ordinal": Shape(ordinal=18),
    "wide": Shape(numbers=198, missing=0.05),
    "few-gaps": replace(MIXED, missing=0.01),
    "most-gaps": replace(MIXED, missing=0.7),
    "very-wide": Shape(numbers=998, missing=0.05),
    "many-levels": replace(MIXED, levels=40),
    "strings": replace(MIXED, as_text=True),
    "dates": Shape(numbers=12, dates=6),
    "curved": Shape(numbers=6, binary=1, nominal=1, curved=True),
    "grouped": Shape(numbers=6, binary=1, group_rows=10),
}


def piece(shape, rows, number=0):
    """A run of rows: the complete table, and a mask of the cells to hide. All pieces follow one law."""
    law, rng = np.random.default_rng(0), np.random.default_rng([1, number])
    factors = rng.standard_normal((FACTORS, rows), np.float32)
    members = np.arange(rows) // max(shape.group_rows, 1)
    if shape.group_rows:
        factors = (factors + rng.standard_normal((FACTORS, members[-1] + 1), np.float32)[:, members]) / 2**0.5
    bent = np.stack([factors[0], factors[0] * factors[1], 1.66 * np.abs(factors[1]) - 1.32, factors[2]])

    def signal(basis=bent if shape.curved else factors, strength=0.92 if shape.curved else 0.75):
        direction = law.standard_normal(FACTORS, np.float32)
        shared = direction * (strength / np.linalg.norm(direction)) @ basis
        return shared + (1 - strength**2) ** 0.5 * rng.standard_normal(rows, np.float32)

    def category(codes, count, ordered=False):
        values = pd.Categorical.from_codes(codes, [f"level {k:02}" for k in range(count)], ordered=ordered)
        return values.astype("str") if shape.as_text else values

    def cut(shares):
        values = signal()
        return sum((values > edge).view(np.int8) for edge in ndtri(shares))

    columns = {f"a{i}": signal(factors).astype(float) for i in range(2)}
    for i in range(shape.numbers):
        columns[f"x{i}"] = 50 + (2.1 + i % 7) * signal().astype(float)
    for i in range(shape.binary):
        columns[f"b{i}"] = category(cut([0.5 + 0.1 * (i % 4)]), 2)
    for i in range(shape.ordinal):
        columns[f"o{i}"] = category(cut([0.2, 0.5, 0.75, 0.92]), 5, ordered=True)
    for i in range(shape.nominal):
        columns[f"n{i}"] = category(np.argmax([signal() for _ in range(shape.levels)], axis=0), shape.levels)
    for i in range(shape.dates):
        columns[f"d{i}"] = np.datetime64("2020-01-01", "ms") + (400 * signal()).astype("timedelta64[D]")

    reach = 1.8 * min(shape.missing, 1 - shape.missing)
    chances = [shape.missing + reach * (ndtr(columns[name]) - 0.5) for name in ("a0", "a1")]
    hidden = {name: rng.random(rows, np.float32) < chances[i % 2] for i, name in enumerate(columns)}
    if shape.group_rows:
        columns["id"], hidden["id"] = number * PIECE_CELLS + members, False
    return pd.DataFrame(columns, copy=False), pd.DataFrame(hidden | {"a0": False, "a1": False}, copy=False)


def pieces(shape, rows):
    columns = 2 + shape.numbers + shape.binary + shape.ordinal + shape.nominal + shape.dates
    step = PIECE_CELLS // columns
    for number, start in enumerate(range(0, rows, step)):
        yield piece(shape, min(step, rows - start), number)


def write(shape, rows, path):
    tables = (pa.Table.from_pandas(complete.mask(hidden)) for complete, hidden in pieces(shape, rows))
    first = next(tables)
    labelled = [field.name for field in first.schema if not pa.types.is_floating(field.type)]
    with pq.ParquetWriter(path, first.schema, use_dictionary=labelled) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)


def _hide_further_cells(path):
    """Another generator keeps its truth to itself, so hide 5% more of the scored rows' cells."""
    group_rows = pq.read_metadata(path).row_group(0).num_rows
    table = pd.read_parquet(path)
    top = table.head(SCORED_ROWS)
    hidden = (np.random.default_rng(0).random(top.shape) < 0.05) & top.isna().any().to_numpy()
    pd.concat([top.mask(hidden), table[SCORED_ROWS:]]).to_parquet(path, row_group_size=group_rows)
    return top.where(hidden)


def prepared(name, rows, generator=None, scored=False):
    """The path of a table, which is made once. If `scored`, `truth_of` has values for it."""
    rows = max(round(rows), 1)
    path = WORK / "tables" / f"{name}-{rows}{'-given' * bool(generator)}{'-scored' * scored}.parquet"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft.parquet")
    if generator:
        subprocess.run([sys.executable, generator, name, str(rows), draft], check=True)
    else:
        write(SHAPES[name], rows, draft)
    if scored:
        if generator:
            truth = _hide_further_cells(draft)
        else:
            complete, hidden = next(pieces(SHAPES[name], rows))
            truth = complete.where(hidden).head(SCORED_ROWS)
        truth.to_parquet(path.with_suffix(".truth"))
    return draft.rename(path)


def truth_of(path):
    """The first rows of a scored table, with values in the hidden cells alone."""
    return pd.read_parquet(path.with_suffix(".truth"))


def in_files(path, count):
    """The same rows as a folder of small files."""
    folder = path.with_name(f"{path.stem}-in-{count}")
    folder.mkdir(exist_ok=True)
    table = pq.read_table(path)
    edges = np.linspace(0, len(table), count + 1, dtype=int)
    for i, (start, stop) in enumerate(itertools.pairwise(edges)):
        pq.write_table(table.slice(start, stop - start), folder / f"part-{i:05}.parquet")
    return folder


def score(truth, completed):
    """The mean score of completed tables on the hidden cells; lower is better.

    For several tables it is the fair CRPS in standard deviations (numbers) or half the fair Brier score
    (categories), both proper. For one, it is the absolute error in standard deviations or the share wrong.
    """
    scores = []
    for name, values in truth.head(len(completed[0])).items():
        if (known := values.dropna()).empty:
            continue
        draws = [table[name].to_numpy()[known.index] for table in completed]
        numeric = pd.api.types.is_numeric_dtype(known)
        pairs = [[(draw, known.to_numpy()) for draw in draws], list(itertools.combinations(draws, 2))]
        error, spread = (
            np.mean([np.abs(a - b) / known.std() if numeric else a != b for a, b in group] or 0)
            for group in pairs
        )
        scores.append(error - spread / 2)
    return float(np.mean(scores))


if __name__ == "__main__":
    write(SHAPES[sys.argv[1]], int(sys.argv[2]), Path(sys.argv[3]))
