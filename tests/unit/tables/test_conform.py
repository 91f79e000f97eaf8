import datetime as dt

import numpy as np
import pandas as pd
import pytest

from micefleet import InputError, tables
from tests.unit.tables.trip import read, schema_of

TRAINING = pd.DataFrame(
    {
        "id": ["a", "b", "c", "d"],
        "bmi": [20.5, np.nan, 31.25, 27],
        "visits": [0, 3, 1, 3],
        "smoker": [0, 1, 1, np.nan],
        "site": pd.Categorical(["south", "north", "east", None], ["south", "north", "east"]),
        "seen": pd.to_datetime(["2024-01-01", "2024-02-01", None, "2024-03-05"]).as_unit("ns"),
    }
)
TRAINED = schema_of(TRAINING)
NEW = {"bmi": [22], "visits": [2.0], "smoker": [1], "site": ["north"], "seen": [dt.date(2024, 1, 2)]}


def test_new_rows_keep_the_training_scale_and_codes_whatever_their_dtypes():
    schema, [stripe] = read(pd.DataFrame({"extra": [1.5], **NEW}), trained=TRAINED)
    working = {c.name: c.to_working(stripe.values[c.name]).item() for c in schema.modelled}
    assert working == {"bmi": 22, "visits": 2, "smoker": 1, "site": 1, "seen": pytest.approx(1704153600)}
    assert [(c.kind, c.step * c.unit) for c in schema.modelled] == [
        (c.kind, c.step * c.unit) for c in TRAINED.modelled
    ]
    assert tables.to_pandas(schema, [stripe]).iloc[0].tolist() == [1.5, *(cells[0] for cells in NEW.values())]


def test_unseen_labels_follow_the_training_levels():
    schema, [stripe] = read(pd.DataFrame({**NEW, "site": pd.Categorical(["abroad"])}), trained=TRAINED)
    assert schema["site"].levels == ("south", "north", "east", "abroad")
    assert tables.to_pandas(schema, [stripe]).site.tolist() == ["abroad"]


@pytest.mark.parametrize("gap", [None, np.nan, pd.NaT, pd.NA])
def test_columns_of_gaps_keep_their_kind_and_can_be_filled(gap):
    schema, [stripe] = read(pd.DataFrame({name: [gap] for name in NEW}), trained=TRAINED)
    assert [c.kind for c in schema.modelled] == [c.kind for c in TRAINED.modelled]
    assert stripe.gaps.keys() == NEW.keys()
    draws = zip(schema.modelled, [20.5, 3, 1, 2, 86_400], strict=True)
    stripe.values, stripe.gaps = {c.name: c.to_stored(np.array([draw], float)) for c, draw in draws}, {}
    assert tables.to_pandas(schema, [stripe]).iloc[0].tolist() == [
        20.5,
        3,
        1,
        "east",
        pd.Timestamp("1970-01-02"),
    ]


def test_a_float_column_stays_one_when_a_batch_has_only_gaps():
    schema, stripes = read(pd.DataFrame({**NEW, "visits": [np.nan]}), trained=TRAINED)
    assert tables.to_pandas(schema, stripes).visits.dtype == np.float64


def test_a_small_csv_is_read_as_the_training_file_was(tmp_path):
    (tmp_path / "old.csv").write_text(
        "zip,land,day,ok,n\n00123,NA,31/01/2024,Yes,\n45678,ZA,01/02/2024,No,1\n"
    )
    (tmp_path / "new.csv").write_text("zip,land,day,ok,n\n45678,NA,03/04/2024,YES,\n")
    row = tables.to_pandas(*read(tmp_path / "new.csv", trained=schema_of(tmp_path / "old.csv"))).iloc[0]
    assert row.tolist()[:4] == ["45678", "NA", pd.Timestamp("2024-04-03"), "Yes"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.DataFrame(NEW).drop(columns="bmi"), "lacks the column 'bmi'"),
        (pd.DataFrame({**NEW, "bmi": ["tall"]}), "'bmi' holds text"),
        (pd.DataFrame({**NEW, "site": [3]}), "'site' holds numbers"),
        (pd.DataFrame({**NEW, "bmi": [np.inf]}), "infinite"),
    ],
)
def test_incompatible_tables_are_refused(table, message):
    with pytest.raises(InputError, match=message):
        read(table, trained=TRAINED)
