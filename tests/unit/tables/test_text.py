import bz2
import datetime as dt
import gzip
import io
import lzma
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from micefleet import InputError, tables
from micefleet.settings import Settings
from micefleet.tables.text import delimited
from tests.unit.tables.trip import back, filled, read

CLEAN = "code,kg,n,smoker,day\n00123,70.5,1200,Yes,2024-01-31\n04567,,3,No,2024-02-03\n00123,-81.25,,Yes,\n"
EXPECTED = pd.DataFrame(
    {
        "code": ["00123", "04567", "00123"],
        "kg": [70.5, np.nan, -81.25],
        "n": [1200, 3, np.nan],
        "smoker": ["Yes", "No", "Yes"],
        "day": pd.to_datetime(["2024-01-31", "2024-02-03", None]).as_unit("us"),
    }
)


@pytest.fixture
def load(tmp_path):
    def load(content, name="table.csv", **settings):
        (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return back(path, **settings)

    return load


def respelled(*changes):
    text = CLEAN
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    return text


def quoted(text):
    return "".join('"' + line.replace(",", '","') + '"\n' for line in text.splitlines())


SAME = {
    "semicolons": respelled(",", ";"),
    "tabs": respelled(",", "\t"),
    "bars": respelled(",", "|"),
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": respelled("\n", "\r\n"),
    "cr": respelled("\n", "\r"),
    "mixed line ends": respelled("31\n", "31\r\n"),
    "no last line end": CLEAN.rstrip(),
    "blank rows": respelled("31\n", "31\n\n   \n,,,,\n") + ",,,,\n\n",
    "rule": respelled("day\n", "day\n,-,---,,\n"),
    "full stop": respelled(",,Yes", ",,Yes."),
    "title": "Clinic report\n\n" + CLEAN,
    "padded title": "Clinic report,,,,\n,,,,\n" + CLEAN,
    "comments": "# Exported: Jan 2, 2024\n# Source: clinic\n" + CLEAN,
    "title and decimal commas": "Visits\n" + respelled(",", ";", ".", ","),
    "separator hint": "sep=;\n" + respelled(",", ";"),
    "padding": respelled(",", " , "),
    "quotes": quoted(CLEAN),
    "spaces before quotes": quoted(CLEAN).replace(",", ", "),
    "trailing separator": respelled("\n", ",\n"),
    "trailing separator in data": respelled("\n", ",\n", "day,", "day"),
    "decimal comma": respelled(",", ";", ".", ",", "1200", "1.200"),
    "thousands": respelled("1200", '"1,200"'),
    "thin spaces": respelled("1200", "1\u202f200", "-81", "\u221281"),
    "exponent": respelled("70.5", "+7.05E1"),
    "gap marks": respelled(",,3", ",#N/A,3", ",,Yes,", ",.,Yes,NULL"),
    "letter case": respelled(",,Yes", ",,yes "),
    "day first": respelled("2024-01-31", "31/01/2024", "2024-02-03", "03/02/2024"),
    "month first": respelled("2024-01-31", "1/31/2024", "2024-02-03", "2/3/2024 12:00 AM"),
    "dots": respelled("2024-01-31", "31.01.2024", "2024-02-03", "2024/02/03"),
    "month names": respelled("2024-01-31", "31JAN2024", "2024-02-03", '"February 3, 2024"'),
}


@pytest.mark.parametrize("name", SAME)
def test_files_as_people_save_them_equal_the_clean_one(load, name):
    assert_frame_equal(load(SAME[name]), EXPECTED)


def zipped(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("table.csv", content)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("suffix", "pack"),
    [("", bytes), (".GZ", gzip.compress), (".bz2", bz2.compress), (".xz", lzma.compress), (".zip", zipped)],
)
def test_pieces_split_no_row_and_agree_on_types(load, monkeypatch, tmp_path, suffix, pack):
    monkeypatch.setattr(delimited, "PIECE_BYTES", 3000)
    monkeypatch.setattr(delimited, "_HEAD_BYTES", 500)
    monkeypatch.setattr(delimited, "_SMALL_BYTES", 0)
    rows = np.arange(900)
    frame = pd.DataFrame(
        {
            "note": [f'line "{n % 3}",\nand more' for n in rows],
            "late fraction": np.where(rows < 899, rows % 7, 0.5).astype(object),
            "late zero": [*["123"] * 899, "0123"],
            "late value": np.where(rows < 800, np.nan, rows / 8),
        }
    )
    text = frame.to_csv(index=False).replace(".0,", ",")
    assert_frame_equal(load(pack(text.encode()), f"t.csv{suffix}"), frame.astype({"late fraction": float}))
    assert len(tables.open_source(tmp_path, Settings(), map).pieces) > 5


@pytest.mark.parametrize("name", SAME)
def test_a_large_file_is_read_as_a_small_one_is(load, monkeypatch, name):
    monkeypatch.setattr(delimited, "_SMALL_BYTES", 0)
    assert_frame_equal(load(SAME[name]), EXPECTED)


def fractions_ending_in(cell, quote=""):
    rows = [*(f"{row / 4},{quote}a{quote}" for row in range(60_000)), ",", f"{cell},{quote}b{quote}"]
    return "\n".join([f"{quote}x{quote},{quote}g{quote}", *rows, ""])


@pytest.mark.parametrize("quote", ["", '"'])
@pytest.mark.parametrize(
    ("cell", "value"),
    [("", np.nan), ("NA", np.nan), ("Nan", np.nan), (" 2.5 ", 2.5), ("007", 7), ('"1,234.5"', 1234.5)],
)
def test_a_late_cell_among_fractions_is_read_like_an_early_one(load, cell, value, quote):
    np.testing.assert_array_equal(load(fractions_ending_in(cell, quote)).x, [*np.arange(60_000) / 4, value])


@pytest.mark.parametrize("cell", ["high", "inf", "0x1A"])
def test_a_late_word_among_fractions_is_refused(load, cell):
    with pytest.raises(InputError, match=rf"'x'(?=.*{cell}).*row 60001"):
        load(fractions_ending_in(cell))


def test_identifiers_that_begin_like_fractions_keep_their_spelling(load, monkeypatch):
    monkeypatch.setattr(delimited, "PIECE_BYTES", 250_000)
    monkeypatch.setattr(delimited, "_HEAD_BYTES", 500)
    codes = load(fractions_ending_in("V1.50"), columns={"x": {"kind": "id"}}).x
    assert codes.iloc[[0, -1]].tolist() == ["0.0", "V1.50"]


def test_a_folder_of_csv_files_is_one_table(tmp_path):
    for name, text in {"y=1/a.csv": "x,g\n1,a\n", "y=2/a.csv": "g;x\nb;2,5\n", "y=2/b.csv": "x,g\n"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert back(tmp_path).to_dict("list") == {"x": [1, 2.5], "g": ["a", "b"], "y": [1, 2]}


@pytest.mark.parametrize("cell", ["red", "2024-01-31", "true"])
def test_a_large_file_of_nothing_but_missing_codes_says_nothing_of_the_type(tmp_path, monkeypatch, cell):
    monkeypatch.setattr(delimited, "_SMALL_BYTES", 0)
    (tmp_path / "1.csv").write_text("x,g\n1,-99\n2,-99\n")
    (tmp_path / "2.csv").write_text(f"x,g\n3,{cell}\n4,-99\n")
    assert back(tmp_path, read={"missing_codes": [-99]}).g.isna().tolist() == [True, True, False, True]


def test_completed_csv_columns_have_the_expected_dtypes(tmp_path):
    (path := tmp_path / "t.csv").write_text(
        "n,b,t,o,id\n1,TRUE,2024-01-01T05:30:00+05:30,MILD,18446744073709551615\n"
        ",,,,\n,false,2024-01-01 00:00Z,,5\n3,,,none,\n"
    )
    schema, [stripe] = read(path, columns={"o": {"kind": "ordinal", "levels": ["none", "mild", "bad"]}})
    table = tables.to_pandas(schema, [filled(stripe)])
    assert list(map(str, table.dtypes)) == ["int64", "bool", "datetime64[us, UTC]", "category", "UInt64"]
    assert table.o.dtype == pd.CategoricalDtype(["none", "mild", "bad"], ordered=True)
    assert (table.o[0], table.id[0], table.t.nunique()) == ("mild", 2**64 - 1, 1)


@pytest.mark.parametrize(
    ("text", "settings", "cells"),
    [
        ("g,x\nnone,1\nmild,NA\nNA,3\n", {}, ["none", "mild", None]),
        ("g,x\nNone,1\nMild,None\nNULL,3\n", {}, ["None", "Mild", None]),
        ("g,x\nNA,1\nZA,\nUS,3\n", {}, ["NA", "ZA", "US"]),
        ('"g","x"\n"NA",1\n"ZA",NA\nNA,NA\n', {}, ["NA", "ZA", None]),
        ("g,x\nNA,1\nZA,NA\n", {"read": {"real_levels": ["NA"]}}, ["NA", "ZA"]),
        ("g,x\nNA,1\nZA,NA\n", {"read": {"missing_codes": ["NA"]}}, [None, "ZA"]),
        ("g,x\nNA,1\nZA,NA\n", {"columns": {"g": {"levels": ["ZA", "NA"]}}}, ["NA", "ZA"]),
        ('"g","x"\n"N/A",1\n"good",NA\nNA,NA\n', {}, ["N/A", "good", None]),
        ("g,x\nAA,1\nAa,2\naa,3\n", {}, ["AA", "Aa", "aa"]),
        ("g,x\ncafé,1\ncafé,1\ncafe\u0301,2\n", {}, ["café"] * 3),
        ("g,x\n5'11\",1\n6',2\n", {}, ["5'11\"", "6'"]),
        (
            "g,x\n1,1\n-99,2\nrefused,3\n",
            {"columns": {"g": {"missing_codes": [-99, "refused"]}}},
            [1, None, None],
        ),
        ("g,x\n1.5,1\n-99.0,2\n", {"read": {"missing_codes": [-99]}}, [1.5, None]),
        ("g,x\n1,1\n2,1\n3+,2\n", {"columns": {"g": {"kind": "ordinal"}}}, ["1", "2", "3+"]),
        ("g,x\n1,1\n2,1\n", {"columns": {"g": {"levels": [1, 2, "3+"]}}}, ["1", "2"]),
        ('g,x\n"1,234",1\n', {"read": {"decimal": ","}}, [1.234]),
        ('g,x\n"1,234",1\n', {"read": {"decimal": "."}}, [1234]),
        ("g,x\n1.234,1\n", {}, [1.234]),
        ("g,x\n03/04/2024,1\n", {"read": {"day_first": True}}, [pd.Timestamp("2024-04-03")]),
        ("g,x\n03/04/24,1\n", {"read": {"date_format": "%m/%d/%y"}}, [pd.Timestamp("2024-03-04")]),
        ("g,x\ncafé,1\n".encode("cp1252"), {"read": {"encoding": "cp1252"}}, ["café"]),
        ("g,x\ncafé,1\n".encode("utf-16"), {"read": {"encoding": "utf-16"}}, ["café"]),
        ("a,b\ng,x\n7,1\n", {"read": {"header_row": 2}}, [7]),
        ("g x\n7 1\n", {"read": {"separator": " "}}, [7]),
        ("g,x\n18.00.00,1\n10.05.30,2\n", {}, ["18.00.00", "10.05.30"]),
        ("g,x\nclerk,1\n?,2\n", {}, ["clerk", None]),
        ("g,x\nclerk,1\n?,2\n", {"read": {"real_levels": ["?"]}}, ["clerk", "?"]),
        ('g,x\nx,1\n"12\\" pizza",2\n', {}, ["x", '12" pizza']),
        ('g,x\nx,1\n"the \\"big\\", hot one",2\n', {}, ["x", 'the "big", hot one']),
        ("a,b\n7,1\n", {"read": {"header_row": 1, "names": ["g", "x"]}}, [7]),
        ("g,5,10,15\na,1,2,3\n", {}, ["a"]),
        ("g,2024-01-01\na,1\n", {}, ["a"]),
        ("Visits, 2024\ng;x\n1,5;1\n2,5;2\n", {}, [1.5, 2.5]),
        ("g\na\nb;c\nd\ne\n", {}, ["a", "b;c", "d", "e"]),
        ("g\tw, kg\na,b\t1\nc,d\t2\n", {}, ["a,b", "c,d"]),
        ("g\n7\n8\n", {}, [7, 8]),
        ("g,x\nNA,1\nAPAC,\n", {}, ["NA", "APAC"]),
        ('"g","x"\n"NA",1\n"Asia",2\n', {}, ["NA", "Asia"]),
        ("g,x\n250.10,1\n250.1,2\n", {"columns": {"g": {"kind": "id"}}}, ["250.10", "250.1"]),
        ("g,x\n038.9,1\n250.1,2\n", {"columns": {"g": {"kind": "nominal"}}}, ["038.9", "250.1"]),
        ("g,x\n1.0,1\n2.5,2\n", {"columns": {"g": {"kind": "nominal"}}}, [1, 2.5]),
        ("g,x\n1.10,1\n1.1,2\n", {"columns": {"g": {"levels": ["1.1", "1.10"]}}}, ["1.10", "1.1"]),
        ("g,x\n2024-01-01 10:00:00.123456789,1\n", {}, [pd.Timestamp("2024-01-01 10:00:00.123456789")]),
        ("g,x\n 9999-12-31,1\n0001-01-01,2\n", {}, [dt.datetime(9999, 12, 31), dt.datetime(1, 1, 1)]),
        ("g,dose (mg; daily)\n1,2\n3,4\n", {}, [1, 3]),
        ("g,2023,2024\na,1,2\nb,3,4\n", {}, ["a", "b"]),
        ('g,x\n"C:\\\\",1\n\n"Big" Jim,2\n"a\nb",3\n', {}, ["C:\\\\", "Big Jim", "a\nb"]),
    ],
)
@pytest.mark.parametrize("small_bytes", [0, 1000])
def test_what_a_cell_means(load, monkeypatch, small_bytes, text, settings, cells):
    monkeypatch.setattr(delimited, "_SMALL_BYTES", small_bytes)
    assert [None if pd.isna(cell) else cell for cell in load(text, **settings).g] == cells


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("a,b\n", "empty"),
        ("a b\n1 2\n3 4\n", "read.separator"),
        ("w, kg;h, m;n\n1,5;2,5;3\n1,5;2,5;3\n", "read.separator"),
        ("a,b,a\n1,2,3\n", "duplicate column name, 'a'"),
        ("1.5,2.5\n1,2\n", "read.header_row"),
        ("a,b\n1,2\n1,2,3\n4,5\n", "3 cells in the line '1,2,3'"),
        ('a,b\n1,"x\n2,y\n3,z\n', "never closed"),
        ('a,b\n1,"big one\n2,y\n3,a 5" cut\n4,z\n', "never closed, at '\"big one'"),
        ('a, b\n1, "big one\n3, a 5" cut\n4, z\n', "never closed"),
        ("a1,b2\na2,b1\na1,b2\na2,b2\na1,b1\n", "read.header_row to 0"),
        ("412,87,903\n55,610,72\n", "read.header_row to 0"),
        ("ann,34\nbob,51\n", "read.header_row to 0"),
        ("2024-01-31,x\n2024-02-01,y\n", "read.header_row to 0"),
        ("a,b\n31.01.24,1\n01.02.24,2\n", "read.date_format"),
        ("43,102,m\n51,130,f\n60,141,m\n", "read.header_row"),
        ("a,b\nNA,1\nAsia,\n", "read.real_levels"),
        ("a,b\n2024-01-01 10:00:00.123456789,1\n9999-12-31,2\n", "nanoseconds"),
        ("a,b\n1,2\nabout 3,4\n5,6\n", "row 2 has 'about 3'"),
        ("a,b\n1,2\ninf,4\n", "infinite"),
        ("a,b\n2024-01-01,1\n2024-01-02,1\n2024-02-30,1\n", "row 3 has '2024-02-30'"),
        ("a,b\n03/04/2024,1\n", "read.day_first"),
        ("a,b\n13/04/2024,1\n04/13/2024,1\n", "mixes two spellings"),
        ("a,b\n03/04/24,1\n", "read.date_format"),
        ("a,b\n2024-01-01 10:00,1\n2024-01-01 10:00Z,1\n", "mixes two spellings"),
        ('a,b\n"1,234",1\n', "read.decimal"),
        ("a;b\n1.234;1\n", "read.decimal"),
        ("a;b\n1.5;1\n2,5;1\n", "mixes two spellings"),
        ("a,b\nNA,NA\nZA,1\n", "read.real_levels"),
        ("a,b\nx,1\ny,2\nTotal,3\n", "row of totals"),
        ("a,b\n" + "".join(f"{n} kg,1\n" for n in range(30)), "units"),
        ("a,b\ncafé,1\n".encode("cp1252"), "read.encoding"),
        ("a,b\n1,2\n".encode("utf-16-le"), "read.encoding"),
    ],
)
def test_doubtful_files_are_refused_with_the_cause(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


def test_a_derived_column_with_few_values_has_room_for_fractions(load):
    assert load("x,half\n2,1\n4,2\n", columns={"half": {"derive": "x / 2"}}).half.dtype == float


def test_identifiers_keep_their_letter_case_however_many_they_are(load):
    for count in (20, 21_000):
        codes = [f"{prefix}{n}" for n in range(count) for prefix in "aA"]
        assert load("code,x\n" + "".join(f"{code},1\n" for code in codes)).code.tolist() == codes


def test_a_stray_word_far_down_is_found(load):
    with pytest.raises(InputError, match="'x' holds numbers, but row 900000 has 'oops'"):
        load("x,y\n" + "1234.5,678\n" * 899_999 + "oops,1\n1,1\n")


def test_workbooks_are_read_like_csv(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet("visits")
    for row in (
        ["Clinic report"],
        [],
        [None, *EXPECTED.columns],
        [None, "00123", 70.5, 1200, "Yes", dt.date(2024, 1, 31)],
        [],
        [None, "04567", "n/a", "3", "No", dt.datetime(2024, 2, 3)],
        [None, "00123", -81.25, None, "yes"],
    ):
        sheet.append(row)
    book.save(path := tmp_path / "t.xlsx")
    assert_frame_equal(back(path), EXPECTED)
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(InputError, match=r"read\.sheet"):
        back(path)
    assert_frame_equal(back(path, read={"sheet": "visits"}), EXPECTED)
