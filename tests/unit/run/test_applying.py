import shutil

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import micefleet
from micefleet import geometry
from micefleet.demo import FORMULA, TRUTH, clinic_table
from micefleet.locations import Location

TRAINING = clinic_table(3_000, seed=0)


def new_rows(rows, seed=1):
    table = clinic_table(rows, seed)
    random = np.random.default_rng(seed)
    return table.assign(**{name: table[name].mask(random.random(rows) < 0.15) for name in ("age", "clinic")})


def twins(rows, seed):
    random = np.random.default_rng(seed)
    a = random.standard_normal(rows)
    return pd.DataFrame(
        {"a": a, "b": a + 0.15 * random.standard_normal(rows), "c": a + random.standard_normal(rows)}
    )


@pytest.fixture(scope="module")
def run():
    return micefleet.impute(TRAINING, m=3, sweeps=4)


@pytest.fixture
def saved(tmp_path):
    return micefleet.impute(TRAINING[:400], tmp_path / "trained", m=2, sweeps=2)


def test_every_gap_is_filled_and_the_rest_comes_back(run):
    table = (
        new_rows(300)
        .set_index(pd.date_range("2026-01-01", periods=300, name="day"))
        .iloc[:, ::-1]
        .assign(extra=[1.5, None] * 150)
    )
    applied = run.apply(table)
    first, second = applied.complete(0), applied.complete(1)
    assert_frame_equal(first.mask(table.isna()), table)
    assert not first.drop(columns="extra").isna().any().any()
    assert applied.m == 3 and not first.equals(second)
    assert (first.age % 1 == 0).all()
    assert "from the models of" in applied.summary() and "'extra' still has 150 gaps" in applied.summary()


def test_a_table_without_gaps_comes_back_as_it_is(run):
    table = TRAINING.dropna()[:5]
    assert_frame_equal(run.apply(table).complete(2), table)


def test_pooling_new_rows_finds_the_truth():
    pooled = micefleet.impute(clinic_table(20_000, 5), m=5, sweeps=4).apply(new_rows(10_000)).pool(FORMULA)
    assert (abs(pooled.estimate - pd.Series(TRUTH)) < 3.5 * pooled.std_error).all()


def test_near_twins_that_are_both_missing_still_follow_the_other_columns():
    run = micefleet.impute(twins(4_000, 0), m=1, sweeps=1)
    filled = run.apply(twins(4_000, 1).assign(a=np.nan, b=np.nan)).complete(0)
    assert filled.corr().to_numpy() == pytest.approx(twins(4_000, 1).corr().to_numpy(), abs=0.06)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {
            "methods": {"continuous": "norm", "nominal": "nearest"},
            "analysis": {"formula": "sbp ~ age * bmi + bs(age, df=4)"},
        },
    ],
)
def test_a_row_does_not_depend_on_its_batch(settings, monkeypatch):
    run, table = micefleet.impute(TRAINING[:800], m=2, sweeps=2, **settings), new_rows(400)
    whole = run.apply(table).complete(1)
    shuffled = table.sample(150, random_state=0)
    assert_frame_equal(run.apply(shuffled).complete(1), whole.loc[shuffled.index], check_exact=True)
    for row in table.index[table.isna().sum(axis=1) > 1][:4]:
        assert_frame_equal(
            run.apply(table.loc[[row]]).complete(1).astype(whole.dtypes), whole.loc[[row]], check_exact=True
        )
    monkeypatch.setattr(geometry, "_STRIPE_BYTES", (4_000, 4_000))
    striped = run.apply(table)
    assert striped._stored.tables.stripe_count > 3
    assert_frame_equal(striped.complete(1), whole, check_exact=True)


def test_rows_alike_get_draws_of_their_own():
    alike = TRAINING.dropna().iloc[[0] * 200].assign(sbp=np.nan, site="A")
    training = TRAINING[:500].assign(site="A")
    for columns in (["patient"], []):
        run = micefleet.impute(
            training.drop(columns=columns),
            m=1,
            sweeps=1,
            columns={"site": {"kind": "id"}},
            methods={"continuous": "norm"},
        )
        applied = run.apply(
            alike.assign(patient=[None] * 100 + list(map(str, range(100)))).drop(columns=columns)
        )
        assert applied.complete(0).sbp.nunique() == 200
        assert applied.manifest["applied"]["id"] == (None if columns else "patient")


def test_levels_match_by_label_and_unseen_ones_count_as_gaps(run):
    table = new_rows(200)
    expected = run.apply(table).complete(0)
    reordered = table.assign(
        clinic=table.clinic.cat.reorder_categories(["south", "east", "north"]),
        smoker=table.smoker.astype(object),
    )
    assert_frame_equal(run.apply(reordered).complete(0).astype(str), expected.astype(str))

    applied = run.apply(table.assign(clinic=table.clinic.astype(object).fillna("annex")))
    assert (applied.complete(0).clinic == "annex").tolist() == table.clinic.isna().tolist()
    assert_frame_equal(applied.complete(0).drop(columns="clinic"), expected.drop(columns="clinic"))
    assert applied.manifest["applied"]["unseen"] == {"clinic": table.clinic.isna().sum()}


def test_a_label_outside_declared_levels_is_refused():
    run = micefleet.impute(TRAINING[:200], m=1, sweeps=1, columns={"smoker": {"levels": ["no", "yes"]}})
    with pytest.raises(micefleet.InputError, match="not among its declared levels"):
        run.apply(new_rows(5).assign(smoker="pipe"))


def test_rules_hold_for_new_rows():
    def ruled(table):
        packs = (1 + table.index % 3).where((table.smoker == "yes") & (table.index % 4 > 0))
        return table.assign(packs=packs, load=table.bmi * table.sbp, smoker=table.smoker.astype(object))

    columns = {
        "packs": {"only_where": "smoker != 'no'", "otherwise": 0},
        "load": {"derive": "bmi * sbp"},
        "bmi": {"bounds": [24, "20 + age / 2"], "method": "norm"},
    }
    run = micefleet.impute(ruled(TRAINING), m=1, sweeps=3, columns=columns)
    table = ruled(clinic_table(600, 2))
    table.loc[table.index[table.smoker == "no"][:20], "smoker"] = "pipe"
    filled = run.apply(table).complete(0)
    assert ((filled.packs > 0) == (filled.smoker != "no")).all()
    assert filled.load.to_numpy() == pytest.approx(filled.bmi * filled.sbp)
    drawn = filled[table.bmi.isna()]
    assert ((drawn.bmi > 24) & (drawn.bmi < 20 + drawn.age / 2)).all()


def test_a_delta_shifts_new_rows():
    table = clinic_table(1_000, 4).dropna().assign(sbp=np.nan)
    plain, shifted = (
        micefleet.impute(TRAINING.dropna(), m=1, sweeps=1, columns={"sbp": {"delta": delta}})
        .apply(table)
        .complete(0)
        .sbp
        for delta in (0, 7)
    )
    assert (shifted - plain).to_numpy() == pytest.approx(7)


def test_a_category_with_many_levels_predicts_a_column_that_was_complete():
    def table(seed):
        random = np.random.default_rng(seed)
        ward = random.integers(100, size=3_000)
        return pd.DataFrame(
            {"ward": [f"w{each}" for each in ward], "y": ward % 7 + random.standard_normal(3_000)}
        )

    filled = micefleet.impute(table(0), m=1, sweeps=1).apply(table(1).assign(y=np.nan)).complete(0)
    assert filled.y.corr(table(1).y) > 0.7


def test_saved_models_need_no_training_rows(saved, tmp_path):
    expected = saved.apply(new_rows(50)).complete(1)
    for folder in ("state/observed", "state/chains", "completed", "carried"):
        shutil.rmtree(tmp_path / "trained" / folder)
    assert_frame_equal(micefleet.open(tmp_path / "trained").apply(new_rows(50)).complete(1), expected)


def test_damaged_models_are_fitted_again(saved, tmp_path):
    expected = saved.apply(new_rows(50)).complete(1)
    next((tmp_path / "trained").glob("state/models/*/*/*-1")).write_bytes(b"broken")
    assert_frame_equal(micefleet.open(tmp_path / "trained").apply(new_rows(50)).complete(1), expected)
    assert saved.verify().ok


def test_a_read_only_store_keeps_the_models_in_memory(saved, tmp_path, monkeypatch):
    put = Location.put

    def refuse(self, key, content):
        if self.url.endswith("trained"):
            raise micefleet.StoreError("Read-only file system")
        put(self, key, content)

    with monkeypatch.context() as patch:
        patch.setattr(Location, "put", refuse)
        filled = saved.apply(new_rows(50)).complete(0)
    assert not (tmp_path / "trained/state/models").exists()
    assert_frame_equal(micefleet.open(tmp_path / "trained").apply(new_rows(50)).complete(0), filled)


def test_a_store_of_new_rows_reopens_exports_and_resumes(saved, tmp_path):
    out, path = tmp_path / "night", tmp_path / "night.csv"
    new_rows(200).to_csv(path, index=False)
    expected = saved.apply(path, out).complete(1)
    assert_frame_equal(
        expected.astype(str), saved.apply(new_rows(200)).complete(1).astype(expected.dtypes).astype(str)
    )
    reopened = micefleet.open(out)
    assert_frame_equal(reopened.to_dask(1).compute(), expected)
    assert len(reopened.export(tmp_path / "exported")) >= 2
    written = (out / "manifest.json").stat().st_mtime_ns
    saved.apply(path, out)
    assert (out / "manifest.json").stat().st_mtime_ns == written
    (out / "manifest.json").unlink()
    shutil.rmtree(out / "completed/bmi")
    assert_frame_equal(saved.apply(path, out).complete(1), expected)


def test_no_other_run_is_overwritten_or_passed_off_as_this_one(saved, run, tmp_path):
    out, table = tmp_path / "night", new_rows(40)
    saved.apply(table, out)
    for attempt, message in [
        (lambda: saved.apply(new_rows(40, 2), out), "input has changed"),
        (lambda: run.apply(table, out), "not filled from these models"),
        (lambda: micefleet.impute(table, out, m=2, sweeps=2), "holds new rows"),
        (lambda: saved.apply(table, tmp_path / "trained", overwrite=True), "models come from"),
    ]:
        with pytest.raises(micefleet.InputError, match=message):
            attempt()
    assert run.apply(table, out, overwrite=True).m == 3


def test_what_needs_chains_is_refused(run):
    applied = run.apply(new_rows(20))
    for attempt in (
        applied.verify,
        applied.audit,
        lambda: applied.reconstruct(0, 1, "bmi"),
        lambda: applied.apply(TRAINING),
    ):
        with pytest.raises(micefleet.InputError, match="holds new rows"):
            attempt()


def test_a_table_that_does_not_fit_the_models_is_refused_before_anything_is_written(run, tmp_path):
    for table, message in [
        (TRAINING.drop(columns="bmi"), "lacks the column 'bmi'"),
        (TRAINING.assign(age="old"), "'age'"),
    ]:
        with pytest.raises(micefleet.InputError, match=message):
            run.apply(table, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_codes_trained_as_numbers_are_numbers_in_a_csv_file_that_pads_them(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"dose": rng.choice([0.5, 1.25, 2.5], 90), "x": rng.standard_normal(90)})
    run = micefleet.impute(table.mask(rng.random((90, 2)) < 0.1), m=1, columns={"dose": {"kind": "nominal"}})
    (path := tmp_path / "new.csv").write_text("dose,x\n0.50,\n2.50,0.1\n")
    assert run.apply(path).complete(0).dose.tolist() == [0.5, 2.5]


@pytest.mark.parametrize(
    ("name", "given", "cause"),
    [
        ("age", {"predictors": ["poly(ward, 3)"]}, "too few distinct values"),
        ("age", {"predictors": ["bs(ward, df=6)"]}, "do not rise"),
        ("age", {"predictors": ["poly(clinic, 2)"]}, "holds labels"),
        ("age", {"predictors": ["poly(age, 2)"], "reimpute": "age > 200"}, "from itself"),
        ("ward", {"kind": "ordinal", "method": "pmm", "delta": 1}, "no log odds"),
        ("grade", {"kind": "ordinal", "delta": 1}, "no log odds"),
    ],
)
def test_a_column_with_no_model_is_refused_only_if_it_has_gaps(tmp_path, name, given, cause):
    table = clinic_table(280).assign(ward=lambda table: table.index % 3 * 1.5, grade=lambda t: t.index % 70)
    run, new = micefleet.impute(table, m=1, sweeps=1, columns={name: given}), table[:50]
    unseen = new.assign(**{name: 99})
    for rows in (new, unseen):
        filled = run.apply(rows).complete(0)
        assert filled.notna().all().all()
        assert filled[name].tolist() == rows[name].tolist()
    gappy = new.assign(**{name: new[name].mask(new.index < 2, 999 if "reimpute" in given else np.nan)})
    with pytest.raises(micefleet.InputError, match=f"'{name}' has 2 gaps .* no model. .*{cause}"):
        run.apply(gappy, tmp_path / "out")
    assert not (tmp_path / "out").exists()
