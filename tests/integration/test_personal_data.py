"""Where a person's labels may be in a store, and where not."""

import numpy as np
import pandas as pd
import pytest

import micefleet

SECRET = "zq7"


def visits(label, people=150, first=0):
    rng = np.random.default_rng(first)
    person = rng.permutation(np.repeat(np.arange(people), 5))
    level = rng.normal(50, 10, people)[person]
    table = pd.DataFrame(
        {"who": [label.format(first + n) for n in person], "x": rng.normal(size=len(person))}
    )
    return table.assign(y=pd.Series(level + rng.normal(size=len(person))).mask(rng.random(len(person)) < 0.2))


def leaks(store):
    """The files that hold a label, beside the rows themselves. Those of `carried` are compressed."""
    data = ("carried", "completed")
    files = (path for path in store.rglob("*") if path.is_file())
    return [
        str(path.relative_to(store))
        for path in files
        if (path.name == "zarr.json" or path.relative_to(store).parts[0] not in data)
        and SECRET.encode() in path.read_bytes()
    ]


@pytest.mark.parametrize(
    ("label", "name", "settings", "form"),
    [
        ("zq7.{}@example.org", "contact", {"groups": []}, "frame"),
        ("Ann Zq7 zq7{}", "Customer Name", {"groups": []}, "csv"),
        ("zq7-{}", "who", {}, "frame"),
        ("zq7-{}", "who", {}, "csv"),
        ("zq7-{}", "who", {"groups": "who"}, "category"),
    ],
)
def test_labels_stay_with_the_rows(tmp_path, label, name, settings, form):
    def given(first):
        table = visits(label, first=first).rename(columns={"who": name})
        if form == "csv":
            table.to_csv(path := tmp_path / f"{first}.csv", index=False)
            return path, table
        return (table := table.astype({name: "category"} if form == "category" else {})), table

    source, table = given(0)
    run = micefleet.impute(source, tmp_path / "fit", m=2, sweeps=2, **settings)
    run.apply(given(100)[0], tmp_path / "later")
    assert leaks(tmp_path / "fit") == leaks(tmp_path / "later") == []
    assert SECRET not in run.summary() + run.report()
    pd.testing.assert_series_equal(run.complete(0)[name], table[name])
    assert not micefleet.open(tmp_path / "later").complete(0)[name].isin([label.format(0)]).any()


def test_a_returning_group_is_known_and_can_be_analysed_by():
    table = visits("zq7-{}")
    run = micefleet.impute(table, m=2, sweeps=3)
    usual = table.groupby("who").y.mean().dropna()
    again = pd.DataFrame({"who": usual.index, "x": 0.0, "y": np.nan})
    assert np.abs(run.apply(again).complete(0).y.to_numpy() - usual.to_numpy()).mean() < 2.5
    means = run.means("y", by="who", groups=[]).estimate
    expected = sum(run.complete(number).groupby("who").y.mean() for number in range(2)) / 2
    np.testing.assert_allclose(means.to_numpy(), expected.to_numpy())
    assert len(run.pool("y ~ who", groups=[])) == 150


def test_a_declared_category_keeps_its_levels():
    table = visits("zq7.{}@example.org")
    run = micefleet.impute(table, m=1, sweeps=1, columns={"who": {"kind": "nominal"}})
    assert len(run.schema["who"].levels) == 150


@pytest.mark.parametrize("form", ["frame", "csv", "parquet"])
def test_a_dropped_column_is_never_read_into_the_store(tmp_path, form):
    source = table = visits("zq7-{}").assign(dose=["5 mg", "1/2/03", "7"] * 250)
    if form != "frame":
        getattr(table, f"to_{form}")(source := tmp_path / f"table.{form}", index=False)
    dropped = {name: {"kind": "drop"} for name in ("who", "dose")}
    run = micefleet.impute(source, tmp_path / "fit", m=1, sweeps=1, columns=dropped)
    plain = micefleet.impute(table[["x", "y"]], m=1, sweeps=1)
    pd.testing.assert_frame_equal(run.complete(0), plain.complete(0))
    assert not (tmp_path / "fit/carried").exists()
    for later in (source, table[["x", "y"]]):
        assert list(run.apply(later).complete(0)) == ["x", "y"]


def test_a_misspelt_drop_is_refused():
    with pytest.raises(micefleet.InputError, match="did you mean 'who'"):
        micefleet.impute(visits("{}a"), columns={"whoo": {"kind": "drop"}})
