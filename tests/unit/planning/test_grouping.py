"""Groups and time are found by the data, or taken as declared."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest

import micefleet
from benchmarks import ungrouped
from micefleet import InputError, pipeline
from micefleet.cli import main
from micefleet.cluster import connect
from micefleet.geometry import Geometry
from micefleet.planning import planner, rows
from micefleet.planning.groups import census
from micefleet.planning.groups.sample import sample_groups
from micefleet.sampler.groups import Grouping, key_of
from micefleet.sampler.identities import with_keys
from micefleet.schema import Column, Schema
from micefleet.settings import Settings
from micefleet.settings.job import load_job
from micefleet.sklearn import MiceImputer
from micefleet.store.layout import plan_from_cells

SHORT = {"m": 2, "sweeps": 2}


class Found(Exception):
    pass


def grouping_of(table, **given):
    """Planning stops once the grouping is known."""
    find, settings = planner.find_grouping, Settings(**given)

    def stop(*arguments):
        raise Found(find(*arguments))

    with pytest.MonkeyPatch.context() as patch, connect(settings.cluster) as workers:
        patch.setattr(planner, "find_grouping", stop)
        with pytest.raises(Found) as found:
            pipeline.inspect(table, settings, workers)
    return found.value.args[0]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    """A large table is one of which the samples hold a small part."""
    if request.param == "large":
        monkeypatch.setattr(rows, "_SAMPLE_ROWS", 1500)
        monkeypatch.setattr(rows, "_SAMPLE_OBSERVED", 500)


def shuffled(rng, y, **columns):
    table = pd.DataFrame({**columns, "y": np.where(rng.random(len(y)) < 0.2, np.nan, y)})
    return table.iloc[rng.permutation(len(y))].reset_index(drop=True)


def patients(rng, count=1000, visits=5):
    who = np.repeat(np.arange(count), visits)
    x, sex = rng.normal(size=len(who)), rng.choice(["f", "m"], count)[who]
    height = rng.normal(170, 9, count).round()[who]
    y = rng.normal(size=count)[who] + x + rng.normal(size=len(who))
    return shuffled(rng, y, who=who, sex=sex, height=height, x=x)


def wandering(rng, count, steps, link=0.7):
    noise = rng.normal(size=(count, steps))
    for step in range(1, steps):
        noise[:, step] = link * noise[:, step - 1] + (1 - link**2) ** 0.5 * noise[:, step]
    return (noise + rng.normal(size=(count, 1))).ravel()


def pupils(rng, schools=40, each=25, tests=5):
    pupil = np.repeat(np.arange(schools * each), tests)
    school = pupil // each
    y = (
        rng.normal(size=schools)[school]
        + rng.normal(size=schools * each)[pupil]
        + rng.normal(size=len(pupil))
    )
    budget, born = rng.normal(size=schools)[school], rng.normal(size=schools * each)[pupil]
    return shuffled(rng, y, school=school, pupil=pupil, budget=budget, born=born)


def ratings(rng, judges=800, items=100, rows=6000):
    judge, item = rng.integers(0, judges, rows), rng.integers(0, items, rows)
    y = rng.normal(size=judges)[judge] + rng.normal(size=items)[item] + rng.normal(size=rows)
    return shuffled(rng, y, judge=judge, item=item)


@pytest.mark.parametrize("name", ["patient_id", "age"])
@pytest.mark.parametrize(
    "spell",
    [
        lambda ids: ids,
        lambda ids: ids + 1e4,
        lambda ids: "p" + ids.astype(str),
        lambda ids: ids * 7919 % 999_983,
    ],
    ids=["integers", "floats", "text", "scattered"],
)
def test_ids_are_found_in_any_form_under_any_name(rng, size, name, spell):
    table = patients(rng)
    found = grouping_of(table.drop(columns="who").assign(**{name: spell(table.who)}))
    assert found == Grouping((name,), (1000,), constant={"sex": 0, "height": 0}, found=(name,))


def test_sorted_ids_are_found_though_the_sample_of_rows_has_no_pair(rng, size):
    table = patients(rng, 3000, 2).sort_values("who", ignore_index=True)[["who", "x", "y"]]
    assert grouping_of(table).ids == ("who",)


def test_a_few_small_groups_are_found(rng):
    who = np.repeat(np.arange(30), 8)
    assert grouping_of(shuffled(rng, 1.5 * rng.normal(size=30)[who] + rng.normal(size=240), k=who)).ids == (
        "k",
    )


@pytest.mark.parametrize("law", ungrouped.LAWS, ids=lambda law: law.__name__)
def test_independent_rows_have_no_groups(rng, size, law):
    assert grouping_of(ungrouped.ungrouped_table(law, rng, 5000)) is None


def test_fractions_and_few_labels_cost_no_pass(rng, monkeypatch):
    table = shuffled(
        rng, rng.normal(size=30_000), x=rng.normal(size=30_000), k=rng.choice(list("abcdef"), 30_000)
    )
    monkeypatch.setattr(rows.ObservedRows, "total", None)
    assert grouping_of(table) is None


def test_two_levels_are_found_with_their_constants(rng, size):
    found = grouping_of(pupils(rng))
    assert (found.ids, found.counts, found.crossed) == (("school", "pupil"), (40, 1000), None)
    assert found.constant == {"budget": 0, "born": 1}


@pytest.mark.parametrize("order", [["school", "pupil"], ["pupil", "school"]])
@pytest.mark.parametrize("afresh", [False, True])
def test_declared_levels_come_outermost_first(rng, size, order, afresh):
    table = pupils(rng)
    found = grouping_of(table.assign(pupil=table.pupil % 25) if afresh else table, groups=order)
    assert found == Grouping(("school", "pupil"), (40, 1000), constant={"budget": 0, "born": 1})


@pytest.mark.parametrize("groups", [None, ["item", "judge"], ["judge", "item"]])
def test_of_two_that_cross_the_larger_is_dealt_by(rng, size, groups):
    found = grouping_of(ratings(rng), groups=groups)
    assert (found.ids, found.crossed) == (("judge",), "item")


def test_ids_that_cross_with_repeats_are_not_taken_as_nested(rng):
    found = grouping_of(ratings(rng, judges=40, items=20), groups=["judge", "item"])
    assert (found.ids, found.crossed) == (("judge",), "item")


@pytest.mark.parametrize("groups", [None, ["marker", "pupil", "school"]])
def test_a_third_column_may_cross_two_levels(rng, groups):
    table = pupils(rng).assign(marker=rng.integers(0, 100, 5000))
    found = grouping_of(table.assign(y=table.y + rng.normal(size=100)[table.marker]), groups=groups)
    assert (found.ids, found.crossed) == (("school", "pupil"), "marker")


def test_few_labels_are_groups_only_where_indicators_fail(rng, size):
    site = rng.integers(0, 12, 5000)
    y = rng.normal(size=12)[site] + rng.normal(size=5000)
    table = partial(shuffled, rng, site=np.array(list("abcdefghijkl"))[site])
    assert grouping_of(table(y)) is None
    assert grouping_of(table(np.where(site < 2, np.nan, y))).ids == ("site",)
    assert grouping_of(table(rng.normal(size=12)[site])).constant == {"y": 0}
    gated = {"y": {"only_where": "site not in ['a', 'b']"}}
    assert grouping_of(table(np.where(site < 2, np.nan, y)), columns=gated) is None


def test_found_labels_stay_imputed_unless_too_many_are_missing(rng):
    table = patients(rng, 100, 20)
    table["who"] = "t" + table.who.astype(str)
    assert grouping_of(table.assign(who=table.who.mask(rng.random(2000) < 0.15))) is None
    run = micefleet.impute(table.assign(who=table.who.mask(rng.random(2000) < 0.05)), **SHORT)
    completed = run.complete(0)
    assert run._stored.plan.grouping.imputed == ("who",)
    assert completed.notna().all().all()
    assert (completed.groupby("who").sex.nunique() == 1).all()


def test_what_the_user_models_is_left_to_that(rng):
    table = patients(rng)
    for columns in (
        {"who": {"kind": "count"}},
        {"who": {"method": "norm"}},
        {"y": {"predictors": ["who", "x"]}},
    ):
        assert grouping_of(table[["who", "x", "y"]], columns=columns) is None
    assert grouping_of(table, groups=[]) is None
    assert grouping_of(table, discover=["shapes", "rules"]) is None


def test_a_constant_must_hold_on_every_row_and_not_by_chance(rng, size, monkeypatch):
    monkeypatch.setattr(census, "_MOST_HELD", 1000)
    table = patients(rng)
    table["rare"] = np.arange(5000) == 0
    table.loc[0, "who"] = 1000
    table.loc[4999, "height"] += 1
    found = grouping_of(table, groups="who")
    assert (found.counts, found.constant) == ((1001,), {"sex": 0})


@pytest.mark.parametrize(
    "clock",
    [lambda steps: steps, lambda steps: pd.Timestamp("2026-01-01") + pd.to_timedelta(steps * 30, "D")],
    ids=["number", "date"],
)
@pytest.mark.parametrize(("count", "steps"), [(800, 6), (10, 600)])
def test_a_time_is_found_where_neighbours_agree(rng, size, clock, count, steps):
    who, step = np.divmod(np.arange(count * steps), steps)
    table = partial(shuffled, rng, who=who, t=clock(step), x=rng.normal(size=len(who)))
    assert grouping_of(table(wandering(rng, count, steps)), groups="who").time == "t"
    assert grouping_of(table(wandering(rng, count, steps, 0) + np.sin(step)), groups="who").time is None


def test_uneven_times_are_told_from_a_slope_that_varies(rng):
    who, t = np.repeat(np.arange(800), 8), rng.exponential(size=(800, 8)).cumsum(axis=1).ravel()
    assert grouping_of(shuffled(rng, wandering(rng, 800, 8), who=who, t=t)).time == "t"
    sloped = wandering(rng, 800, 8, 0) + rng.normal(size=800)[who] * t + t**2 / 9
    assert grouping_of(shuffled(rng, sloped, who=who, t=t)).time is None


def test_dropout_shows_the_visit(rng):
    who, visit = np.divmod(np.arange(3000), 5)
    y = np.where(visit > rng.integers(0, 8, 600)[who], np.nan, wandering(rng, 600, 5, 0))
    assert grouping_of(pd.DataFrame({"who": who, "visit": visit, "y": y})).time == "visit"


def test_one_series_needs_a_date_and_clear_correlation(rng, size):
    when = pd.date_range("2026-01-01", periods=5000, freq="h")
    table = shuffled(rng, wandering(rng, 1, 5000), when=when)
    assert grouping_of(table) == Grouping((), (), "when", found=("when",))
    assert grouping_of(table, groups=[]) is None
    assert grouping_of(table, groups=[], time="when") == Grouping((), (), "when")
    assert grouping_of(shuffled(rng, wandering(rng, 1, 5000, 0) + np.sin(when.hour), when=when)) is None


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"groups": "pupl"}, "no column 'pupl', which groups names; .*'pupil'"),
        ({"time": "tim"}, "no column 'tim', which time names"),
        ({"groups": ["pupil", "pupil"]}, "'pupil' is twice in groups"),
        ({"groups": "empty"}, "'empty' has no observed value"),
        ({"groups": "lists"}, "'lists' holds no text or numbers"),
        ({"groups": "pupil", "time": "pupil"}, "both in groups and the time"),
        ({"time": "term"}, "'term' is nominal.*ordinal"),
        ({"time": "row_id"}, "'row_id' is carried through.*set its kind"),
        ({"groups": ["pupil", "born"]}, "name the same groups"),
        ({"groups": ["region", "school", "pupil"]}, "three nested levels"),
        ({"groups": ["pupil", "a", "b"]}, "all cross each other"),
    ],
)
def test_a_declaration_that_cannot_hold_is_refused(rng, given, message):
    table = pupils(rng, 10, 10)
    table = table.assign(
        empty=np.nan, term=rng.choice(list("abc"), 500), row_id=range(500), region=table.school // 2
    )
    table = table.assign(a=rng.integers(0, 60, 500), b=rng.integers(0, 70, 500), lists=[[1]] * 500)
    with pytest.raises(InputError, match=message):
        micefleet.impute(table, **given)


def sampled(values, grouping, stripes):
    count = len(values["who"])
    schema = Schema(tuple(Column(name, "continuous", "float64") for name in values), count)
    geometry = Geometry(count, 1, -(-count // stripes))

    def read(number, ids):
        return with_keys(
            schema, ids, {name: each[slice(*geometry.span(number))] for name, each in values.items()}, None
        )

    return sample_groups(schema, grouping, rows.ObservedRows(geometry, partial(range, stripes), read, map))


def test_a_sample_has_whole_groups_however_the_rows_are_cut(rng):
    who, grouping = rng.integers(0, 10_000, 100_000), Grouping(("who",), (10_000,))
    one, several = (sampled({"who": who * 1.0}, grouping, stripes) for stripes in (1, 7))
    assert np.array_equal(one.places, several.places)
    assert np.array_equal(one.places, np.flatnonzero(np.isin(who, who[one.places])))
    assert 20_000 <= len(one.values[key_of("who")]) < 20_100


def test_a_sample_cuts_huge_groups_to_runs_in_time(rng):
    who, t = np.divmod(rng.permutation(100_000), 2_000)
    values, grouping = {"who": who * 1.0, "t": t * 1.0}, Grouping(("who",), (50,), "t")
    sample = sampled(values, grouping, 7)
    runs = pd.DataFrame(sample.values).groupby("who").t
    assert np.array_equal(sample.places, sampled(values, grouping, 1).places)
    assert runs.size().tolist() == (runs.max() - runs.min() + 1).tolist() == [400] * 50
    assert len(sampled(values, replace(grouping, time=None), 3).places) == 20_000


@pytest.fixture(scope="module")
def trial():
    rng = np.random.default_rng(1)
    who, visit = np.divmod(np.arange(1500), 5)
    ids = pd.array(who, "Int64")
    ids[:40:4] = pd.NA
    return shuffled(rng, wandering(rng, 300, 5), who=ids, visit=visit)


@pytest.fixture(scope="module")
def run(trial):
    return micefleet.impute(trial, **SHORT)


def test_an_id_predicts_nothing_and_keeps_its_gaps(trial, run):
    plan = run._stored.plan
    assert list(plan.steps) == ["y"]
    assert not any("who" in field.sources for field in plan.design.fields)
    pd.testing.assert_series_equal(run.complete(0).who, trial.who)
    assert run.manifest["gaps_left"] == {"who": 10}
    assert "Column 'who' still has 10 gaps: ids of groups are not imputed." in run.summary()


def test_what_was_found_is_named(run):
    notes = {note["code"]: note["values"] for each in run.manifest["columns"] for note in each["notes"]}
    assert notes["groups"] == {"count": 300, "level": 0, "found": True}
    assert notes["time"] == {"found": True}
    for text in (run.summary(), run.report()):
        assert "it was found to name 300 groups of rows" in text
        assert "it was found to be the time" in text


def test_inspect_shows_it_and_drafts_it(trial, tmp_path, capsys):
    trial.to_parquet(source := str(tmp_path / "trial.parquet"))
    main(["inspect", source, "--write", str(tmp_path / "job.yaml")])
    assert "Found, as the settings groups and time take them:\n  groups:" in capsys.readouterr().out
    job = load_job(tmp_path / "job.yaml")
    assert (job.groups, job.time) == (("who",), "visit")
    main(["inspect", source, "--json"])
    shown = json.loads(capsys.readouterr().out)
    assert (shown["groups"], shown["time"]) == (["who"], "visit")


def test_the_models_for_new_rows_reuse_it(run, monkeypatch):
    stored = run._stored
    monkeypatch.setattr(planner, "find_grouping", None)
    assert (
        plan_from_cells(stored.store, stored.prepared.margins, map, stored.plan).grouping
        == stored.plan.grouping
    )


def test_the_transformer_leaves_no_gap_in_a_column_like_an_id(rng):
    table = patients(rng, 100)
    table["who"] = "t" + table.who.astype(str)
    imputer = MiceImputer(sweeps=2).set_output(transform="pandas").fit(table)
    assert imputer.transform(table.assign(who=table.who.mask(table.x > 1))).notna().all().all()
