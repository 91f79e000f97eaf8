"""Properties of `impute` over generated frames."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal, assert_series_equal

import micefleet


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def whole(z, scale=3):
    return np.rint(scale * z).astype(np.int64)


def rating(z):
    return np.searchsorted([-0.7, 0.2, 2.0], z)


def moments(z):
    return pd.to_datetime(1_700_000_000 + whole(z, 1e7), unit="s")


#: Each makes a column from a standard normal variable.
COLUMNS = {
    "float": lambda z: z,
    "float32": lambda z: z.astype("f4"),
    "offset": lambda z: 1e9 + z,
    "tiny": lambda z: 1e-12 * z,
    "outlier": lambda z: np.where(z == z.max(), 1e12, z),
    "constant": lambda z: np.full(len(z), 2.5),
    "whole floats": lambda z: whole(z).astype(float),
    "UInt8": lambda z: pd.array(whole(z, 200).clip(0, 255), "UInt8"),
    "past 2**53": lambda z: pd.array(2**60 + whole(z, 1), "Int64"),
    "arrow int": lambda z: pd.array(whole(z), "int32[pyarrow]"),
    "boolean": lambda z: pd.array(z > 0, "boolean"),
    "text": lambda z: np.array(["none", "NA", "x y", "é"])[rating(z)],
    "objects": lambda z: pd.Series(np.where(z > 1, "yes", "no"), dtype=object),
    "ordered": lambda z: pd.Categorical.from_codes(rating(z), list("dcbae"), ordered=True),
    "categories": lambda z: pd.Categorical.from_codes(rating(z), [7, 3, 5, 1, 9]),
    "zoned": lambda z: moments(z).tz_localize("UTC").tz_convert("Europe/Paris"),
    "days": lambda z: moments(z).normalize().as_unit("ns"),
    "dates": lambda z: moments(z).date,
    "durations": lambda z: pd.to_timedelta(whole(z, 1000), "s"),
    "decimals": lambda z: pd.array(
        [Decimal(int(n)) / 100 for n in whole(z, 500)], pd.ArrowDtype(pa.decimal128(6, 2))
    ),
    "identifiers": lambda z: [f"P{n}" for n in range(len(z))],
    "lists": lambda z: [[int(n)] for n in whole(z)],
}
WHOLE = ("whole floats", "UInt8", "past 2**53", "arrow int")
LEVELS = ("constant", "boolean", "text", "objects", "ordered", "categories")
INDEXES = [
    pd.RangeIndex,
    lambda rows: pd.Index(np.arange(rows)[::-1] // 2, name="row"),
    lambda rows: pd.MultiIndex.from_arrays([["a"] * rows, pd.to_datetime(np.arange(rows), unit="D")]),
]
labels = st.one_of(
    st.text(max_size=6), st.integers(0, 3), st.sampled_from(["row", "imputation", "a/b", ".", "A", "a"])
)


@st.composite
def frames(draw, makers=tuple(COLUMNS), rows=(1, 2, 3, 12, 60, 200), gap_shares=(0, 0.2, 0.6, 0.97)):
    names = draw(st.lists(st.sampled_from(makers), min_size=1, max_size=6, unique=True))
    count, rng = draw(st.sampled_from(rows)), np.random.default_rng(draw(st.integers(0, 1000)))
    shared = rng.normal(size=count)
    frame = pd.DataFrame({name: COLUMNS[name](0.8 * shared + 0.6 * rng.normal(size=count)) for name in names})
    for name in names:
        frame[name] = frame[name].mask(rng.random(count) < draw(st.sampled_from(gap_shares)))
    return frame.set_axis(draw(st.sampled_from(INDEXES))(count))


def complete(frame, **options):
    return micefleet.impute(frame, m=1, sweeps=2, **options).complete(0)


def share_taken(check, *strategies):
    """The share of generated cases that are not refused."""
    taken = []

    @seeded(80)
    @given(st.tuples(*strategies))
    def attempt(case):
        try:
            check(*case)
        except micefleet.InputError:
            taken.append(False)
        else:
            taken.append(True)

    attempt()
    return np.mean(taken)


@seeded(70)
@given(frames(), st.sampled_from(["pmm", "norm"]))
def test_observed_cells_survive_and_draws_are_legal(frame, method):
    before = frame.copy(deep=True)
    run = micefleet.impute(
        frame, m=2, sweeps=2, methods=dict.fromkeys(["continuous", "count", "datetime"], method)
    )
    completed = run.complete(1)
    assert_frame_equal(frame, before)
    assert list(completed) == list(frame)
    for name, given_cells in frame.items():
        seen, cells = given_cells.notna().to_numpy(), completed[name]
        assert_series_equal(cells[seen], given_cells[seen], check_exact=True)
        if not run.schema[name].modelled:
            assert name in ("identifiers", "lists", "past 2**53") or not seen.any()
            assert cells[~seen].isna().all()
            continue
        assert cells.notna().all()
        if name in LEVELS:
            assert set(cells) == set(given_cells[seen])
        if name in WHOLE:
            assert all(cell == int(cell) for cell in cells)
        if name == "days":
            assert (cells == cells.dt.normalize()).all()
        if cells.dtype.kind == "f":
            assert np.isfinite(cells.to_numpy(float)).all()


@seeded(12)
@given(frames(("float", "ordered", "text", "zoned", "boolean"), rows=(60,)), st.data())
def test_renaming_changes_nothing(frame, data):
    names = data.draw(st.lists(labels, min_size=frame.shape[1], max_size=frame.shape[1], unique_by=str))
    assert_frame_equal(complete(frame.set_axis(names, axis=1)), complete(frame).set_axis(names, axis=1))


@seeded(12)
@given(
    frames(("float32", "ordered", "boolean"), rows=(200,), gap_shares=(0, 0.2)),
    st.sampled_from([1e-9, 0.37, 1e9]),
    st.sampled_from([0, -40, 1e6]),
)
def test_units_and_offsets_change_nothing_of_substance(frame, scale, shift):
    rng = np.random.default_rng(0)
    frame["x"] = np.where(rng.random(len(frame)) < 0.3, np.nan, rng.normal(size=len(frame)))
    plain = complete(frame, methods={"continuous": "norm"})
    moved = complete(frame.assign(x=(frame.x + shift) * scale), methods={"continuous": "norm"})
    assert_frame_equal(moved.assign(x=moved.x / scale - shift), plain, atol=1e-3)


cells = st.one_of(
    st.none(),
    st.floats(),
    st.integers(-(2**70), 2**70),
    st.booleans(),
    st.text(max_size=3),
    st.binary(max_size=2),
    st.decimals(places=2),
    st.datetimes(),
    st.timedeltas(),
    st.just(dt.datetime(2024, 1, 1, tzinfo=dt.UTC)),
    st.lists(st.integers(0, 3), max_size=2),
)
options = st.fixed_dictionaries(
    {},
    optional={
        "kind": st.sampled_from(
            ["continuous", "count", "binary", "ordinal", "nominal", "datetime", "id", "odd"]
        ),
        "method": st.sampled_from(["norm", "pmm", "logreg", "polr", "polyreg", "sample"]),
        "levels": st.lists(st.sampled_from([0, 1, 2.5, "none", True]), max_size=3),
        "missing_codes": st.lists(st.sampled_from([0, -99, 2.5, "none", 2**70]), max_size=2),
        "merge": st.just({"some": [0, 1, "none"]}),
    },
)


def test_any_cells_are_imputed_or_refused():
    def check(rows):
        frame = pd.DataFrame(rows)
        run = micefleet.impute(frame, m=1, sweeps=2)
        for name, cells in run.complete(0).items():
            gaps, texts = frame[name].isna(), frame[name].dropna()
            if all(isinstance(text, str) for text in texts) and not cells[~gaps].equals(texts):
                # Untidy text is read as in a CSV file, and the summary must say so.
                assert not all(text.isalpha() and text.lower() != "nan" for text in texts)
                assert f"Column '{name}'" in run.summary()
            else:
                assert_series_equal(cells.mask(gaps), frame[name].mask(gaps), check_exact=True)

    assert share_taken(check, st.lists(st.tuples(cells, cells), max_size=4)) > 0.5


def test_any_column_settings_are_applied_or_refused():
    def check(frame, chosen):
        assert complete(frame, columns={frame.columns[0]: chosen}).shape == frame.shape

    assert share_taken(check, frames(rows=(2, 12)), options) > 0.3


fragments = st.sampled_from(
    [
        *',;\t"\n\r .-',
        ",",
        "\n",
        "1",
        "007",
        "2.5",
        "1e999",
        "NA",
        "a",
        "B",
        "é",
        "\0",
        "2024-01-31",
        "3/4/2024",
        "true",
    ]
)


def test_any_text_file_is_imputed_or_refused(tmp_path_factory):
    def check(start, rest):
        (path := tmp_path_factory.mktemp("text") / "table.csv").write_bytes((start + "".join(rest)).encode())
        assert len(complete(path)) > 0

    starts = st.sampled_from(["", "a,b\n", "a;b\n1;2\n", "a,b\n1,x\n,y\n3,"])
    assert share_taken(check, starts, st.lists(fragments, max_size=14)) > 0.15
