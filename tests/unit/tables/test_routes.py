"""One table, sent by every route, is read in one way, or the notes say how the routes differ."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pandas.testing import assert_frame_equal

from micefleet import InputError, tables
from micefleet.schema import Column, Schema
from tests.unit.tables.trip import back, filled, read, schema_of

ROWS = np.arange(60)


def cycled(*cells):
    return [cells[row % len(cells)] for row in ROWS]


def saved(name, writer):
    def save(frame, folder):
        getattr(frame, writer)(folder / name, index=False)
        return folder / name

    return save


ROUTES = {
    "pandas": lambda frame, _: frame,
    "objects": lambda frame, _: frame.astype({"g": object}),
    "polars": lambda frame, _: pl.from_pandas(frame),
    "arrow": lambda frame, _: pa.table({"x": frame.x, "g": pa.array(frame.g).cast(pa.string())}),
    "views": lambda frame, _: pa.table({"x": frame.x, "g": pa.array(frame.g).cast(pa.string_view())}),
    "dask": lambda frame, _: dd.from_pandas(frame, 3),
    "parquet": saved("t.parquet", "to_parquet"),
    "csv": saved("t.csv", "to_csv"),
}
ANSWERS = cycled("No", "No ", "Yes", "   ", "", None)
#: The cells as given, the settings, and the cells as read.
TABLES = {
    "blanks and padding": (ANSWERS, {}, cycled("No", "No", "Yes", None, None, None)),
    "declared levels": (
        ANSWERS,
        {"columns": {"g": {"levels": ["No", "Yes"]}}},
        cycled("No", "No", "Yes", None, None, None),
    ),
    "question marks": (
        cycled("clerk", "?", " ?", "nan", "cook"),
        {},
        cycled("clerk", None, None, None, "cook"),
    ),
    "real question marks": (cycled("a", "?"), {"read": {"real_levels": ["?"]}}, cycled("a", "?")),
    "missing codes": (cycled("a", "b", "-9"), {"read": {"missing_codes": [-9]}}, cycled("a", "b", None)),
    "integers": ([*map(str, ROWS[3:] % 19 * 7), "?", "", None], {}, [*ROWS[3:] % 19 * 7, None, None, None]),
    "fractions": ([f" {row / 8}" for row in ROWS], {}, list(ROWS / 8)),
    "few fractions": (cycled("1.5", "2", "NA"), {}, cycled(1.5, 2, None)),
    "declared count": (cycled("4", "6", "8"), {"columns": {"g": {"kind": "count"}}}, cycled(4, 6, 8)),
    "declared dates": (
        cycled("2024-01-31", ""),
        {"columns": {"g": {"kind": "datetime"}}},
        cycled(pd.Timestamp("2024-01-31"), None),
    ),
    "leading zeros": ([f"{row % 15:03}" for row in ROWS], {}, [f"{row % 15:03}" for row in ROWS]),
}


def table(cells):
    return pd.DataFrame({"x": ROWS / 4, "g": cells})


def cells_of(frame):
    return [None if pd.isna(cell) else cell for cell in frame.g]


def codes(owner):
    return [note.code for note in owner.notes]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", TABLES)
def test_every_route_reads_the_same_cells(tmp_path, name, route):
    given, settings, expected = TABLES[name]
    schema, stripes = read(ROUTES[route](table(given), tmp_path), stripe_rows=25, **settings)
    assert cells_of(tables.to_pandas(schema, stripes)) == expected
    clean = schema_of(table(expected), **settings)["g"]
    assert (schema["g"].kind, schema["g"].levels, schema["g"].missing) == (
        clean.kind,
        clean.levels,
        clean.missing,
    )


@pytest.mark.parametrize("new_route", ["pandas", "parquet", "csv"])
@pytest.mark.parametrize("route", ["pandas", "csv"])
@pytest.mark.parametrize("name", TABLES)
def test_a_few_new_rows_are_read_as_the_training_table_was(tmp_path, name, route, new_route):
    given, settings, expected = TABLES[name]
    trained = schema_of(ROUTES[route](table(given), tmp_path), **settings)
    schema, stripes = read(ROUTES[new_route](table(given)[-5:], tmp_path), trained=trained, **settings)
    assert cells_of(tables.to_pandas(schema, stripes)) == expected[-5:]
    assert (schema["g"].kind, schema["g"].levels) == (trained["g"].kind, trained["g"].levels)


@pytest.mark.parametrize(
    ("cells", "of_frame", "of_csv"),
    [
        (cycled("a", "b"), [], []),
        (ANSWERS, ["blank_text", "padded_labels"], []),
        (cycled("a", "b", "?"), ["gap_marks"], ["gap_marks"]),
        (cycled("a", "b", "NA"), ["marks_as_levels"], ["gap_marks"]),
        (cycled("yes", "Yes", "no"), ["similar_labels"], ["merged_labels"]),
        (cycled("4", "6", "8"), ["values_as_labels"], []),
        (cycled("2024-01-01", "2024-02-01"), ["values_as_labels"], []),
        (list(map(str, ROWS % 20)), ["text_as_numbers"], []),
    ],
)
def test_the_notes_say_what_was_done(tmp_path, cells, of_frame, of_csv):
    assert codes(schema_of(table(cells))["g"]) == of_frame
    assert codes(schema_of(ROUTES["csv"](table(cells), tmp_path))["g"]) == of_csv


@pytest.mark.parametrize("route", [*ROUTES, "excel"])
def test_empty_rows_are_kept_or_counted(tmp_path, route):
    frame = table(cycled("a", "b"))
    frame[10:19] = None
    schema = schema_of(ROUTES.get(route, saved("t.xlsx", "to_excel"))(frame, tmp_path))
    left_out = [note.values["rows"] for note in schema.notes if note.code == "blank_rows"]
    assert (schema.rows, left_out) == ((51, [9]) if route in ("csv", "excel") else (60, []))


@pytest.mark.parametrize("route", ["pandas", "dask", "parquet"])
def test_a_category_loses_its_blanks_and_keeps_its_order(tmp_path, route):
    cells = pd.Categorical(
        cycled("low ", "", "high", "low"), ["", "low", "low ", "mid", "high"], ordered=True
    )
    schema, [stripe] = read(ROUTES[route](table(cells), tmp_path))
    assert (schema["g"].kind, schema["g"].missing) == ("ordinal", 15)
    completed = tables.to_pandas(schema, [filled(stripe)])
    assert completed.g.dtype == pd.CategoricalDtype(["low", "mid", "high"], ordered=True)


@pytest.mark.parametrize("route", ["pandas", "parquet"])
def test_missing_codes_are_gaps_among_typed_numbers_too(tmp_path, route):
    frame = ROUTES[route](table(cycled(3, -9, 5)), tmp_path)
    assert cells_of(back(frame, read={"missing_codes": [-9, "NA"]})) == cycled(3, None, 5)


def test_what_is_carried_or_declared_stays_as_it_was_given():
    frame = pd.DataFrame(
        {
            "n": [*map(str, ROWS[1:] + 100), ""],
            "user_id": [f" u{row}" for row in ROWS],
            "zip": list(map(str, 10_000 + ROWS % 20)),
            "nothing": "",
            "g": cycled("", "a "),
            "kept": list(map(str, ROWS % 20)),
        }
    )
    assert_frame_equal(back(frame, columns={"g": {"levels": ["", "a "]}, "kept": {"kind": "nominal"}}), frame)


def test_more_numbers_than_a_tally_keeps_are_found():
    numbers = np.arange(120_000) / 8
    np.testing.assert_array_equal(
        back(pd.DataFrame({"g": numbers.astype(str)}), stripe_rows=10**5).g, numbers
    )


def test_new_rows_keep_the_labels_that_a_run_was_trained_on(tmp_path):
    schema = schema_of(table(cycled("a", "b")))
    for levels in [("", "No", "No "), ("1", "?", "NULL")]:
        trained = Schema((schema["x"], Column("g", "nominal", "int8", 0, levels)), 60, schema.original)
        assert cells_of(back(table(cycled(*levels)), trained=trained)) == cycled(*levels)
    new = table(cycled("YES", "no"))
    for route, first in {"csv": "yes", "pandas": "YES"}.items():
        assert (
            back(new, trained=schema_of(ROUTES[route](table(cycled("yes", "no ")), tmp_path))).g[0] == first
        )


def test_a_word_among_new_numbers_is_refused_with_its_row():
    with pytest.raises(InputError, match="row 2 has 'tall'"):
        read(table(cycled("1.5", "tall")), trained=schema_of(table(ROWS / 8)))
