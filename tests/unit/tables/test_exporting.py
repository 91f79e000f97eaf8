import csv

import numpy as np
import pandas as pd
import pytest

from micefleet import InputError, tables
from micefleet.locations import Location
from tests.unit.tables.trip import filled, read


def export(frame, folder, format="parquet", m=2, **options):
    schema, stripes = read(frame, stripe_rows=2)
    where = Location.parse(folder)
    return tables.export(
        schema, lambda _, n: filled(stripes[n]), m, len(stripes), where, format, map, **options
    )


def test_parquet_reads_back_as_one_hive_table(tmp_path):
    frame = pd.DataFrame(
        {"x": [1.5, np.nan, 3], "g": pd.Categorical(["b", "a", "b"], ["b", "a"], ordered=True)}
    )
    keys = export(frame.set_axis(pd.Index([7, 8, 5], name="key")), tmp_path)
    assert keys == [f"imputation={i}/part-0000{n}.parquet" for i in (0, 1) for n in (0, 1)]
    table = pd.read_parquet(tmp_path)
    assert table.x.tolist() == [1.5, 1.5, 3] * 2
    assert table.key.tolist() == [7, 8, 5] * 2
    assert table.imputation.tolist() == [0, 0, 0, 1, 1, 1]
    assert table.g.dtype == frame.g.dtype


def test_a_column_named_imputation_is_kept(tmp_path):
    export(pd.DataFrame({"imputation": [5.5, 6.5]}), tmp_path)
    assert pd.read_parquet(tmp_path).to_dict("list") == {
        "imputation": [5.5, 6.5] * 2,
        "imputation_": [0, 0, 1, 1],
    }


def test_formulas_stay_text_in_csv(tmp_path):
    frame = pd.DataFrame(
        {
            "=head": ["=1+1", "-5"],
            "c": pd.Categorical(["@SUM(A1)", " +a"]),
            "n": [-1.5, 2],
            "l": [[1], None],
            "b": [b"\xff", b"a"],
            "d": pd.to_timedelta([1, 2], "D"),
        }
    )
    [key] = export(frame, tmp_path, "csv", m=1)
    assert list(csv.reader((tmp_path / key).read_text().splitlines())) == [
        ["'=head", "c", "n", "l", "b", "d"],
        ["'=1+1", "'@SUM(A1)", "-1.5", "[1]", "ff", "1 days"],
        ["-5", "' +a", "2", "", "61", "2 days"],
    ]


def test_nothing_is_overwritten_or_mixed_silently(tmp_path):
    frame = pd.DataFrame({"x": [1.5, 2]})
    export(frame, tmp_path, m=3)
    with pytest.raises(InputError, match="already holds an export"):
        export(frame, tmp_path)
    export(frame, tmp_path, "csv", m=1, overwrite=True)
    assert [path.name for path in tmp_path.rglob("*")] == ["imputation=0", "part-00000.csv"]
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"notes\.txt"):
        export(frame, tmp_path, overwrite=True)
    assert len(list(tmp_path.rglob("*"))) == 3
