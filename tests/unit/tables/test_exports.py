import csv

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow.dataset import dataset

from micefleet import InputError, tables
from tests.unit.tables.trip import Completed, read


def export(frame, folder, format="parquet", m=2, **options):
    schema, stripes = read(frame, stripe_rows=2)
    return tables.export(Completed(schema, stripes, m), folder, map, format, **options)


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
            "c": pd.Categorical(["@SUM(A1)", "+a"]),
            "user_id": [" =a", "b"],
            "n": [-1.5, 2],
            "l": [[1], None],
            "b": [b"\xff", b"a"],
            "d": pd.to_timedelta([1, 2], "D"),
        }
    )
    [key] = export(frame, tmp_path, "csv", m=1)
    assert list(csv.reader((tmp_path / key).read_text().splitlines())) == [
        ["'=head", "c", "user_id", "n", "l", "b", "d"],
        ["'=1+1", "'@SUM(A1)", "' =a", "-1.5", "[1]", "ff", "1 days"],
        ["-5", "'+a", "b", "2", "", "61", "2 days"],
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


@pytest.mark.parametrize("format", ["parquet", "csv"])
@pytest.mark.parametrize("earlier", [None, "parquet", "csv"])
def test_a_failed_export_cannot_be_read_and_can_be_tried_again(tmp_path, format, earlier):
    frame = pd.DataFrame({"x": [1.5, 2, 3]})
    schema, stripes = read(frame, stripe_rows=2)
    if earlier:
        export(frame * 2, tmp_path, earlier, m=5)

    def failing(imputation, stripe):
        if (imputation, stripe) == (1, 1):
            raise OSError("The store is gone.")
        return stripes[stripe]

    completed = Completed(schema, stripes, 3)
    completed.stripe = failing
    with pytest.raises(OSError, match="gone"):
        tables.export(completed, tmp_path, map, format, overwrite=True)
    for folder in (tmp_path, *tmp_path.iterdir()):
        with pytest.raises((pa.ArrowInvalid, OSError)):
            dataset(folder, format=format).to_table()
    (tmp_path / "imputation=1" / f"part-00001.{format}#1").write_text("What a killed writer leaves.")
    keys = export(frame, tmp_path, format, m=3)
    assert sorted(str(path.relative_to(tmp_path)) for path in tmp_path.glob("*/*")) == keys
    assert dataset(tmp_path, format=format).to_table()["x"].to_pylist() == [1.5, 2, 3] * 3
