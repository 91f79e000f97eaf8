import numpy as np
import pandas as pd
import pyreadstat
import pytest

from micefleet import InputError, tables
from tests.unit.tables.trip import back, read

LABELS = {1: "none", 2: "mild", 3: "bad"}


def test_spss_value_labels_measures_and_missing_codes(tmp_path):
    pyreadstat.write_sav(
        pd.DataFrame({"pain": [3.0, 1, 9], "age": [30.0, -99, 90], "town": ["a", "", "a"]}),
        str(path := tmp_path / "t.sav"),
        variable_value_labels={"pain": {**LABELS, 9: "refused"}, "age": {90: "90 or more"}},
        missing_ranges={"pain": [9], "age": [-99]},
        variable_measure={"pain": "ordinal"},
    )
    schema, stripes = read(path)
    assert (schema["pain"].kind, schema["pain"].levels) == ("ordinal", ("none", "mild", "bad"))
    assert [column.missing for column in schema.columns] == [1, 1, 1]
    assert tables.to_pandas(schema, stripes).iloc[0].tolist() == ["bad", 30, "a"]


def test_stata_value_labels_and_lettered_gaps(tmp_path):
    pyreadstat.write_dta(
        pd.DataFrame({"pain": [3, 1, "a"], "n": [1.5, np.nan, 2]}),
        str(path := tmp_path / "t.dta"),
        variable_value_labels={"pain": {**LABELS, "a": "refused"}},
        missing_user_values={"pain": ["a"]},
    )
    schema, [stripe] = read(path)
    assert schema["pain"].levels == ("none", "mild", "bad")
    assert stripe.values["pain"].tolist() == [2, 0, -1]


def test_sas_transport_files(tmp_path):
    frame = pd.DataFrame({"X": [1.5, np.nan, 2], "G": ["a", "b", "a"]})
    pyreadstat.write_xport(frame, str(tmp_path / "t.xpt"))
    pd.testing.assert_frame_equal(back(tmp_path / "t.xpt"), frame)


@pytest.mark.parametrize("suffix", ["dta", "sav", "sas7bdat", "xlsx", "csv.gz", "unknown"])
def test_a_damaged_file_is_refused_by_name(tmp_path, suffix):
    (path := tmp_path / f"t.{suffix}").write_text("something else entirely")
    with pytest.raises(InputError, match=path.name):
        back(path)


def test_the_encoding_overrules_the_one_that_a_file_declares(tmp_path):
    pyreadstat.write_sav(pd.DataFrame({"t": ["cafQ x", "b", "b"]}), str(path := tmp_path / "t.sav"))
    path.write_bytes(path.read_bytes().replace(b"cafQ", b"caf\xe9"))
    assert back(path, read={"encoding": "latin-1"}).t[0] == "café x"
    with pytest.raises(InputError, match=r"read\.encoding"):
        back(path)


@pytest.mark.parametrize(
    ("name", "write", "shown"),
    [
        ("t.sav", pyreadstat.write_sav, "DATE11"),
        ("t.sav", pyreadstat.write_sav, "DATETIME20"),
        ("t.dta", pyreadstat.write_dta, "%td"),
    ],
)
def test_a_date_beyond_the_calendar_is_refused_with_its_column(tmp_path, name, write, shown):
    frame = pd.DataFrame({"a": 1.0, "b": 2.0, "day": [100, 3e11], "c": 3.0, "d": 4.0})
    write(frame, str(tmp_path / name), variable_format={"day": shown})
    with pytest.raises(InputError, match=f"'day' of .*{name} has a date"):
        back(tmp_path / name)
