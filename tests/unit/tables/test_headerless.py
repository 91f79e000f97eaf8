import gzip

import pandas as pd
import pytest

from micefleet import InputError, tables
from micefleet.tables.text import delimited
from tests.unit.tables.trip import back, read, schema_of

NAMED = {"header_row": 0, "names": ["n", "g", "x"]}
CELLS = ['say "hi", twice', "C:\\dir\\", "a\\b, c", "two\nlines", '"Big" Jim', "N", None]
SPARK = [r'"say \"hi\", twice"', "C:\\dir\\", r'"a\\b, c"', '"two\nlines"', r'"\"Big\" Jim"', "N", ""]
SNOWFLAKE = [r'say "hi"\, twice', r"C:\\dir\\", r"a\\b\, c", "two\\\nlines", '"Big" Jim', "N", r"\N"]


def listed(cells):
    return [None if pd.isna(cell) else cell for cell in cells]


@pytest.mark.parametrize("plain_rows", [0, 300])
@pytest.mark.parametrize(
    ("name", "written", "quoting"),
    [
        ("part-0000{}-0b5e6b0c-c000.csv", SPARK, "backslash"),
        ("{}.csv", SPARK, "backslash"),
        ("data_0_{}_0.csv.gz", SNOWFLAKE, "none"),
        ("{}.csv.gz", SNOWFLAKE, "none"),
    ],
)
def test_what_spark_and_snowflake_write_by_default(tmp_path, monkeypatch, name, written, quoting, plain_rows):
    monkeypatch.setattr(delimited, "PIECE_BYTES", 700)
    monkeypatch.setattr(delimited, "_HEAD_BYTES", 500)
    cells = ["plain"] * plain_rows + written * 30
    content = "".join(
        f"{n % 5},{cell},{(cell == 'N' and written[-1]) or 0.5}\n" for n, cell in enumerate(cells)
    )
    for number in range(2):
        pack = gzip.compress if name.endswith("gz") else bytes
        (tmp_path / name.format(number)).write_bytes(pack(content.encode()))
        (tmp_path / f".{name.format(number)}.crc").write_bytes(b"crc\0")
    (tmp_path / "_SUCCESS").touch()
    schema, stripes = read(tmp_path, read=NAMED)
    table = tables.to_pandas(schema, stripes)
    assert listed(table.g) == (["plain"] * plain_rows + CELLS * 30) * 2
    assert table.x.dropna().unique().tolist() == [0.5]
    assert [note.values for note in schema.notes] == [{"quoting": quoting}]
    with pytest.raises(InputError, match=r"read\.header_row to 0"):
        read(tmp_path)
    with pytest.raises(InputError, match=r"quote|cells|columns"):
        read(tmp_path, read={**NAMED, "quoting": "doubled"})


@pytest.mark.parametrize("name", ["t.csv", "data_0_0_0.csv", "part-00000-0b5e6b0c-c000.csv"])
def test_doubled_quotes_are_read_whatever_the_file_is_called(tmp_path, name):
    (tmp_path / name).write_text('1,"a ""b""",\\N\n2,"c",2.5\n3,d\\e,1.5\n')
    assert back(tmp_path, read=NAMED).g.tolist() == ['a "b"', "c", "d\\e"]


@pytest.mark.parametrize(("name", "writer"), [("t.csv", "to_csv"), ("t.xlsx", "to_excel")])
def test_with_no_header_every_row_is_data(tmp_path, name, writer):
    frame = pd.DataFrame({"column_1": [None, 2.5], "column_2": [None, "a"], "column_3": [7, 8]})
    getattr(frame, writer)(tmp_path / name, index=False, header=False)
    assert back(tmp_path, read={"header_row": 0}).equals(frame)
    assert list(back(tmp_path, read=NAMED)) == NAMED["names"]
    with pytest.raises(InputError, match="3 columns, not 2"):
        back(tmp_path, read={"header_row": 0, "names": ["a", "b"]})
    with pytest.raises(InputError, match="names needs header_row"):
        back(tmp_path, read={"names": ["a", "b", "c"]})


@pytest.mark.parametrize(
    ("text", "notes"),
    [
        ("name,age\nann,34\nbob,51\n", []),
        ("ann,Oslo\nbob,Rome\n", ["doubtful_header"]),
        ("ann,1985\nbob,1990\n", ["doubtful_header"]),
        ("Visits\nname,age,town\nann,34,Oslo\n", ["title_rows"]),
    ],
)
def test_a_first_row_that_may_be_data_is_not_lost_in_silence(tmp_path, text, notes):
    (tmp_path / "t.csv").write_text(text)
    assert [note.code for note in schema_of(tmp_path).notes] == notes


def test_first_rows_of_data_do_not_become_the_columns_of_one_wide_table(tmp_path):
    (tmp_path / "1.csv").write_text("ann,Oslo\nbob,Rome\n")
    (tmp_path / "2.csv").write_text("cy,Bern\ndi,Riga\n")
    with pytest.raises(InputError, match="begin with different rows"):
        read(tmp_path)
    assert back(tmp_path, read={"header_row": 0}).shape == (4, 2)
