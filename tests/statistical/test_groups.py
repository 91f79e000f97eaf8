"""Rows in groups and in time, judged against the table from which their cells were hidden."""

import numpy as np
import pandas as pd
import pytest

import micefleet


def within(table, name, ids="id"):
    return table[name] - table.groupby(ids)[name].transform("mean")


def intraclass(table, name, ids="id"):
    table = table.assign(**{name: table[name].astype(float)})
    spread = (within(table, name, ids) ** 2).sum() / (len(table) - table.groupby(ids).ngroups)
    return 1 - spread / table[name].var()


def hidden(full, **gaps):
    return full.assign(**{name: full[name].mask(rows) for name, rows in gaps.items()})


def completed(table, **settings):
    return micefleet.impute(table, **{"m": 1, "groups": "id", **settings}).complete(0)


def people(count=1200, most=14, seed=0):
    """Shuffled, with groups of one row among them. `level` is each row's true intercept."""
    rng = np.random.default_rng(seed)
    who = rng.permutation(np.arange(count).repeat(rng.integers(1, most, count)))
    x, level = rng.standard_normal(len(who)), rng.standard_normal(count)[who]
    return rng, pd.DataFrame({"id": who, "x": x}), level


KINDS = {
    "number": (lambda rng, eta: eta + rng.standard_normal(len(eta)), {}),
    "norm": (lambda rng, eta: eta + rng.standard_normal(len(eta)), {"method": "norm"}),
    "binary": (lambda rng, eta: 1.0 * (2 * eta + rng.logistic(size=len(eta)) > 1), {}),
    "ordinal": (
        lambda rng, eta: np.searchsorted([-2, 0, 1, 3], 2 * eta + rng.logistic(size=len(eta))),
        {"kind": "ordinal"},
    ),
    "count": (lambda rng, eta: rng.poisson(np.exp(1 + 0.5 * eta)), {"kind": "count", "method": "poisson"}),
    "spending": (
        lambda rng, eta: (
            np.exp(0.3 * (eta + rng.normal(size=len(eta)))) * (2 * eta > rng.logistic(size=len(eta)))
        ),
        {},
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_keeps_its_intraclass_correlation(kind):
    (rng, full, level), (draw, column) = people(), KINDS[kind]
    full["y"] = draw(rng, level + 0.5 * full.x.to_numpy())
    table = hidden(full, y=(rng.random(len(full)) < 0.4) | (full.id % 10 == 0))
    truth = intraclass(full, "y")
    assert intraclass(completed(table, columns={"y": column}), "y") == pytest.approx(truth, abs=0.04)
    blind = completed(table, columns={"y": column, "id": {"kind": "id"}}, groups=[])
    assert intraclass(blind, "y") < truth - 0.15


def test_a_nominal_column_keeps_each_groups_favourite():
    rng, full, _ = people()
    tastes = 1.5 * rng.standard_normal((1200, 4))[full.id]
    full["brand"] = np.array(list("abcd"))[(tastes + rng.gumbel(size=tastes.shape)).argmax(axis=1)]
    filled = completed(hidden(full, brand=rng.random(len(full)) < 0.4))
    got, truth = (
        np.mean([intraclass(each.assign(y=each.brand == brand), "y") for brand in "abcd"])
        for each in (filled, full)
    )
    assert got == pytest.approx(truth, abs=0.03)


def test_slopes_differ_as_much_as_they_truly_do():
    rng, full, level = people(300, 60)
    full["y"] = (
        level + (0.5 + 0.6 * rng.standard_normal(300)[full.id]) * full.x + rng.standard_normal(len(full))
    )
    filled = completed(hidden(full, y=rng.random(len(full)) < 0.5))

    def spread(table):
        x = within(table, "x")
        sums = pd.DataFrame({"xy": x * table.y, "xx": x * x}).groupby(table.id).sum().query("xx > 10")
        return (sums.xy / sums.xx).std()

    assert spread(filled) == pytest.approx(spread(full), rel=0.08)


def test_a_column_of_the_group_is_copied_where_known_and_drawn_once_where_not():
    rng, full, level = people()
    full["budget"], full["kind"] = level.round(2), np.where(full.id % 3 == 0, "a", "b")
    full["y"] = level + rng.standard_normal(len(full))
    unknown = (full.id % 4 == 1).to_numpy()
    table = hidden(full, budget=unknown | (rng.random(len(full)) < 0.2), kind=rng.random(len(full)) < 0.3)
    filled = completed(table)
    assert (filled.groupby("id")[["budget", "kind"]].nunique() == 1).all().all()
    known = table.groupby("id").budget.transform("count") > 0
    assert (filled.budget == full.budget)[known].all()
    assert filled.budget[unknown].std() == pytest.approx(full.budget[unknown].std(), rel=0.12)
    assert filled.budget[unknown].corr(full.budget[unknown]) > 0.75


@pytest.mark.parametrize("kind", ["continuous", "nominal"])
def test_a_groups_value_is_copied_behind_a_gate_that_opens(kind):
    rng, full, level = people(300)
    fee = level.round(2) if kind == "continuous" else np.array(list("abcd"))[full.id % 4]
    full["asked"] = np.where(rng.random(len(full)) < 0.6, "yes", "no")
    full["fee"] = pd.Series(fee).where(full.asked == "yes")
    lost = rng.random(len(full)) < 0.3
    table = hidden(full, asked=lost, fee=lost)
    filled = completed(table, columns={"fee": {"only_where": "asked == 'yes'"}})
    known = table.groupby("id").fee.transform("count") > 0
    assert (filled.fee == fee)[known & (filled.asked == "yes")].all()
    assert (filled.groupby("id").fee.nunique() <= 1).all()


def test_a_groups_value_keeps_the_bounds_of_all_its_rows():
    rng, full, level = people(300)
    full["cap"] = level.round(3)
    full["use"] = full.cap - rng.exponential(size=len(full))
    table = hidden(full, cap=full.id % 3 == 0)
    filled = completed(table, columns={"cap": {"bounds": ["use", None]}})
    assert (filled.cap >= filled.use).all()
    assert (filled.groupby("id").cap.nunique() == 1).all()


@pytest.mark.parametrize("second", ["nested", "crossed"])
def test_a_second_factor_keeps_its_share(second):
    rng, full, level = people(1500, 10)
    full["other"] = full.id % 100 if second == "nested" else rng.integers(0, 100, len(full))
    full["y"] = level + rng.standard_normal(100)[full.other] + full.x + rng.standard_normal(len(full))
    table = hidden(full, y=(rng.random(len(full)) < 0.4) | (full.id % 7 == 0))
    run = micefleet.impute(table, groups=["other", "id"])
    for ids in ("id", "other"):
        got = np.mean([intraclass(run.complete(number), "y", ids) for number in range(run.m)])
        assert got == pytest.approx(intraclass(full, "y", ids), abs=0.025)


def walks(count=40, length=200, uneven=False):
    rng = np.random.default_rng(1)
    waits = rng.exponential(size=(count, length)) if uneven else np.ones((count, length))
    y = (rng.standard_normal((count, length)) * waits**0.5).cumsum(axis=1) + 10 * rng.normal(size=(count, 1))
    return rng, pd.DataFrame(
        {"id": np.arange(count).repeat(length), "t": waits.cumsum(axis=1).ravel(), "y": y.ravel()}
    )


def steps(table):
    changes = table.sort_values("t").groupby("id")[["t", "y"]].diff()
    return (changes.y / changes.t**0.5).abs().median()


@pytest.mark.parametrize("uneven", [False, True])
def test_long_outages_are_bridged_from_both_ends(uneven):
    rng, full = walks(uneven=uneven)
    out = (rng.random(len(full) // 20) < 0.3).repeat(20)
    filled = completed(hidden(full, y=out).sample(frac=1, random_state=0), time="t").sort_index()
    assert steps(filled) == pytest.approx(steps(full), rel=0.05)
    # A bridge over 20 steps errs by about 2.6, and a walk from one end by 4.6.
    assert (filled.y - full.y)[out].abs().median() < 2.6


@pytest.mark.parametrize("ids", ["labels", "numbers"])
@pytest.mark.parametrize("time", ["dates", "numbers"])
def test_a_few_series_are_found_by_their_time(ids, time):
    rng, full = walks(6)
    table = hidden(full, y=rng.random(len(full)) < 0.3)
    table["id"] = "sensor " + table.id.astype(str) if ids == "labels" else table.id
    table["t"] = pd.Timestamp("2026-03-01") + pd.to_timedelta(table.t, "h") if time == "dates" else table.t
    filled = completed(table.rename(columns={"id": "where"}), groups=None)
    assert steps(full.assign(y=filled.y)) == pytest.approx(steps(full), rel=0.1)


def test_one_series_needs_no_ids():
    rng, full = walks(1, 3000)
    filled = completed(hidden(full, y=rng.random(3000) < 0.3).drop(columns="id"), groups=None, time="t")
    assert steps(filled.assign(id=0)) == pytest.approx(steps(full), rel=0.08)


def test_a_lasting_state_switches_as_seldom_as_it_truly_does():
    rng, full = walks(300, 20)
    full["y"] = (rng.random(len(full)) < 0.08).cumsum() % 2
    filled = completed(hidden(full, y=rng.random(len(full)) < 0.3), time="t")
    got, truth = (each.groupby("id").y.diff().abs().mean() for each in (filled, full))
    assert got == pytest.approx(truth, abs=0.025)


def test_dropout_after_a_bad_visit_is_mostly_made_good():
    rng, full = walks(3000, 5)
    full["y"] -= 0.9 * full.groupby("id").y.transform("first")
    leaves = (full.groupby("id").y.shift() + rng.logistic(size=len(full)) > 1.5).groupby(full.id).cummax()
    table, last = hidden(full, y=leaves), full.t == 5
    bias = table.y[last].mean() - full.y[last].mean()
    assert bias < -0.7
    run = micefleet.impute(table, m=10, groups="id", time="t")
    means = [run.complete(number).y[last].mean() for number in range(run.m)]
    # A random walk lies at the edge of the model, where an estimate can only err towards fading.
    assert np.mean(means) == pytest.approx(full.y[last].mean(), abs=-0.2 * bias)


def test_rows_with_no_id_are_groups_of_their_own():
    rng, full, level = people()
    full["y"] = 2 * level + rng.standard_normal(len(full))
    alone = rng.random(len(full)) < 0.2
    filled = completed(hidden(full, id=alone, y=alone))
    assert filled.id.isna().equals(pd.Series(alone))
    assert filled.y[alone].std() == pytest.approx(5**0.5, rel=0.08)


@pytest.fixture(scope="module")
def fitted():
    rng, full, level = people(400, 30)
    full["height"] = rng.normal(170, 9, 400).round()[full.id]
    full["y"] = 3 * level + full.x + 0.5 * rng.standard_normal(len(full))
    table = hidden(full, y=rng.random(len(full)) < 0.2)
    return full.assign(level=3 * level), table, micefleet.impute(table, m=2, groups="id")


def test_new_rows_of_a_returning_group_get_what_the_fit_knew(fitted):
    full, _, run = fitted
    new = full.drop_duplicates("id").assign(y=np.nan, height=np.nan)
    filled = run.apply(new.drop(columns="level")).complete(0)
    assert filled.height.equals(full.height[new.index])
    assert (filled.y - new.x - new.level).abs().median() < 0.5


def test_a_new_group_comes_from_the_prior_and_its_own_rows(fitted):
    full, _, run = fitted
    new = full.drop(columns="level").assign(id=full.id + 1000, height=np.nan)
    unknown = run.apply(new.assign(y=np.nan)).complete(0)
    assert intraclass(unknown, "y") == pytest.approx(intraclass(full, "y"), abs=0.04)
    assert abs(unknown.y.corr(full.level)) < 0.2
    assert (unknown.groupby("id").height.nunique() == 1).all()
    # Several copies, since the best that can be done is about 0.903.
    copies = pd.concat([new.assign(id=new.id + 1000 * copy) for copy in range(4)], ignore_index=True)
    later, level = copies.duplicated("id"), np.tile(full.level, 4)
    filled = run.apply(hidden(copies, y=later))
    assert np.mean([np.corrcoef(filled.complete(k).y[later], level[later])[0, 1] for k in range(2)]) > 0.9


def test_a_groups_new_values_do_not_depend_on_other_groups(fitted):
    _, table, run = fitted
    some = table.id % 3 == 0
    pd.testing.assert_frame_equal(run.apply(table[some]).complete(0), run.apply(table).complete(0)[some])


def test_like_rows_of_a_group_get_noise_of_their_own(fitted):
    _, table, run = fitted
    filled = run.apply(table.iloc[[0] * 200].assign(y=np.nan)).complete(0)
    assert filled.y.std() == pytest.approx(0.5, rel=0.5)


def test_a_returning_series_goes_on_from_where_it_ended():
    _, full = walks()
    full["outer"] = full.id // 4
    early = hidden(full[full.t < 150], y=lambda y: y.index % 9 == 0)
    run = micefleet.impute(early, m=1, groups=["outer", "id"], time="t")
    new = full[full.t.between(150, 152)]
    assert (run.apply(new.assign(y=np.nan)).complete(0).y - new.y).abs().median() < 2


def test_evaluate_hides_cells_or_whole_groups(fitted):
    _, table, _ = fitted
    cells, groups = (
        micefleet.evaluate(table, 0.2, whole_groups=whole, groups="id", m=4, sweeps=2)
        for whole in (False, True)
    )
    assert list(cells.index) == ["x", "height", "y"]
    assert cells.skill["y"] > 0.7 > 0.2 > groups.skill["y"] > -0.2
    assert groups.coverage["y"] == pytest.approx(groups.expected_coverage["y"], abs=0.15)
    with pytest.raises(micefleet.InputError, match="No groups were found"):
        micefleet.evaluate(table, whole_groups=True, groups=[])


def test_a_declared_interaction_is_kept_within_groups():
    rng, full, level = people()
    full["z"] = rng.standard_normal(len(full))
    full["y"] = level + full.x + full.z + 0.8 * full.x * full.z + 0.7 * rng.standard_normal(len(full))
    table = hidden(full, x=rng.random(len(full)) < 0.3, y=rng.random(len(full)) < 0.2)
    run = micefleet.impute(table, m=2, groups="id", analysis={"formula": "y ~ x * z"})
    assert run.pool("y ~ x * z").estimate["x:z"] == pytest.approx(0.8, abs=0.05)
    assert intraclass(run.complete(0), "y") == pytest.approx(intraclass(full, "y"), abs=0.025)


def test_a_sound_grouped_run_verifies_and_has_no_findings(tmp_path):
    rng, full, level = people(400)
    full["sex"] = np.where(full.id % 2 == 0, "f", "m")
    full["y"], full["ill"] = level + rng.standard_normal(len(full)), level + rng.logistic(size=len(full)) > 0
    table = hidden(full, **{name: rng.random(len(full)) < 0.2 for name in ("sex", "x", "y", "ill")})
    run = micefleet.impute(table, out=tmp_path / "run", m=3, groups="id")
    assert run.verify()
    assert (run.diagnostics().converged, run.diagnostics().findings) == (True, [])
    run.report(tmp_path / "report.html")
    assert "an intercept for each id" in (tmp_path / "report.html").read_text()


def test_a_grade_that_a_predictor_decides_keeps_to_it():
    rng, full, level = people(40, 12)
    full["x"] += level
    full["grade"] = np.searchsorted([-1.5, 0, 1.5], full.x)
    gaps = rng.random(len(full)) < 0.3
    filled = completed(hidden(full, grade=gaps), columns={"grade": {"kind": "ordinal"}}, sweeps=30)
    assert (filled.grade.astype(int) == full.grade)[gaps].mean() > 0.8


def test_found_labels_are_filled_in_new_rows():
    rng, full, level = people(100, 40)
    full["y"], full["town"] = level + rng.standard_normal(len(full)), "t" + full.pop("id").astype(str)
    run = micefleet.impute(hidden(full, y=rng.random(len(full)) < 0.2), m=1)
    assert "found to name" in run.summary()
    assert run.apply(hidden(full, town=full.index % 5 == 0)).complete(0).town.notna().all()
