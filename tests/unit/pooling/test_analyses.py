import pickle

import numpy as np
import pandas as pd
import pytest

from micefleet.errors import InputError
from micefleet.pooling import analyses, passes
from micefleet.pooling.rubin import PoolingWarning
from tests.completed import Completed, outcome_tables

pytestmark = pytest.mark.filterwarnings("error")

FRAMES = outcome_tables()
RUN = Completed(FRAMES)
OUTCOMES = {
    "gaussian": "y",
    "binomial": "event",
    "poisson": "count",
    "ordinal": "grade",
    "multinomial": "grade",
}
every_family = pytest.mark.parametrize(("family", "outcome"), OUTCOMES.items())


def changed(**columns):
    return Completed([frame.assign(**columns) for frame in FRAMES])


@every_family
def test_holding_or_streaming_rows_on_other_workers_changes_no_bit(family, outcome, monkeypatch):
    def results(run):
        formula = f"{outcome} ~ bs(x, df=4) + g"
        return run.pool(formula, family, robust=True), run.compare(
            formula, f"{outcome} ~ x", family, method="D3"
        )

    def remote(function, items):
        for item in items:
            reply = pickle.dumps(pickle.loads(pickle.dumps(function))(item))
            assert len(reply) < 4000
            yield pickle.loads(reply)

    expected = results(RUN)
    monkeypatch.setattr(analyses, "_FEW_ROWS", 0)
    for limit in (passes.HELD_BYTES, 0):
        monkeypatch.setattr(passes, "HELD_BYTES", limit)
        assert all(
            map(lambda a, b: a.equals(b), results(Completed(FRAMES, mapper=remote)), expected, strict=True)
        )


@every_family
def test_sorted_rows_in_many_stripes_give_the_same_result(family, outcome):
    run = Completed([frame.sort_values([outcome, "g"]) for frame in FRAMES], stripes=40)
    formula = f"{outcome} ~ x * g"
    pd.testing.assert_frame_equal(run.pool(formula, family), RUN.pool(formula, family), rtol=1e-6)


@every_family
@pytest.mark.parametrize(("offset", "unit"), [(1e9, 1), (0, 1e-12), (-1e15, 1e9)])
def test_offsets_and_units_do_not_matter(family, outcome, offset, unit):
    moved = changed(x=lambda frame: frame.x * unit + offset)
    back = Completed([frame.assign(x=(frame.x - offset) / unit) for frame in moved.frames])
    ours, expected = (
        run.pool(f"{outcome} ~ x + g", family).filter(regex="x$", axis=0) for run in (moved, back)
    )
    np.testing.assert_allclose(
        ours[["estimate", "std_error"]] * unit, expected[["estimate", "std_error"]], 1e-8
    )


def test_a_close_fit_far_from_zero_keeps_its_standard_errors():
    run = changed(y=lambda frame: 1e9 + 1e6 * frame.z + frame.y)
    np.testing.assert_allclose(run.pool("y ~ x + z")["std_error"], RUN.pool("y ~ x + z")["std_error"], 1e-6)


def test_raw_powers_of_a_year_fit_as_well_as_centred_ones():
    run = changed(year=lambda frame: frame.x + 2000)
    raw, centred = (run.pool(f"y ~ poly({name}, 3, raw=True)").iloc[-1] for name in ("year", "x"))
    np.testing.assert_allclose(raw, centred, 1e-5)


def test_odds_ratios():
    logs, ratios = (RUN.pool("h ~ x", "binomial", exponentiate=flag) for flag in (False, True))
    scaled = ["estimate", "ci_low", "ci_high"]
    np.testing.assert_allclose(ratios[scaled], np.exp(logs[scaled]))
    assert ratios.drop(columns=scaled).equals(logs.drop(columns=scaled))


def test_the_last_level_is_the_event_unless_a_reference_is_chosen():
    expected = RUN.pool("I(h == 'yes') ~ x", "binomial")["estimate"]
    np.testing.assert_allclose(RUN.pool("h ~ x", "binomial")["estimate"], expected)
    np.testing.assert_allclose(RUN.pool("C(h, Treatment('yes')) ~ x", "binomial")["estimate"], -expected)
    assert list(RUN.pool("C(g, Treatment('c')) ~ 1", "multinomial").index) == ["a:Intercept", "b:Intercept"]


@every_family
def test_rows_with_an_empty_cell_are_left_out_and_counted(family, outcome):
    empty = np.arange(400) < 150
    with pytest.warns(PoolingWarning, match="150 of 400 rows were left out"):
        pooled = changed(z=lambda frame: frame.z.mask(empty)).pool(f"{outcome} ~ x + z", family)
    expected = Completed([frame[~empty] for frame in FRAMES]).pool(f"{outcome} ~ x + z", family)
    pd.testing.assert_frame_equal(pooled, expected, rtol=1e-7)
    assert (pooled.attrs["rows"], pooled.attrs["rows_left_out"]) == ([250] * 3, [150] * 3)


def test_terms_that_imputation_ignored_are_named():
    with pytest.warns(PoolingWarning, match="ignored x:g"):
        assert Completed(FRAMES, ignored=["x:g"]).pool("y ~ x * g").attrs["ignored_terms"] == ["x:g"]


FAULTY = changed(
    twice=lambda frame: 2 * frame.x - frame.z + 1e9,
    constant=0.1,
    single=pd.Categorical(["a"] * 400),
    spare=lambda frame: frame.g.cat.add_categories("d"),
    spare_first=lambda frame: frame.g.cat.set_categories(["-", "a", "b", "c"]),
    tell=lambda frame: frame.event + frame.z / 100,
    top=lambda frame: (frame.index < 40) & (frame.grade == "top"),
    zero=lambda frame: (frame.index < 40) & (frame["count"] == 0),
    sure=lambda frame: (frame.index < 40) & (frame.event == 1),
)


@pytest.mark.parametrize(
    ("formula", "family", "cause"),
    [
        ("y ~ x + z + g + twice", "gaussian", "'twice' is collinear with 'x', 'z';"),
        ("y ~ twice + x + z", "gaussian", "'z' is collinear with"),
        ("event ~ x + constant", "binomial", "'constant' is constant"),
        ("y ~ x + single", "gaussian", "only one level"),
        ("y ~ cr(x, df=4)", "gaussian", "constraints='center'"),
        ("y ~ spare", "gaussian", r"Level 'd' of 'spare' .* C\(spare, levels=\['a', 'b', 'c'\]\)"),
        ("y ~ x + spare_first", "gaussian", "Level '-'"),
        ("y ~ x:spare", "gaussian", r"'x:spare\[d\]' is zero in every row"),
        ("spare ~ x", "multinomial", "Level 'd'"),
        ("event ~ x + tell", "binomial", "'tell' predicts 'event' perfectly"),
        ("event ~ x + sure + g", "binomial", "'sure' predicts"),
        ("count ~ x + zero", "poisson", "'zero' predicts"),
        ("grade ~ x + top", "ordinal", "'top' predicts"),
        ("grade ~ x + top", "multinomial", "'top' predicts"),
        ("h ~ x", "gaussian", "use family='binomial'"),
        ("grade ~ x", "binomial", "3 levels but binomial needs 2"),
        ("y ~ x", "binomial", "too many distinct values"),
        ("g ~ x", "ordinal", "no order"),
        ("y ~ x", "poisson", "negative"),
        ("x ~ z", "poisson", "fractions"),
        ("y ~ x", "gausian", "did you mean 'gaussian'"),
        ("y ~ log(z)", "gaussian", r"log\(z\) is not a finite number"),
        ("y ~ y + x", "gaussian", "both the outcome and a predictor"),
        ("grade ~ 0 + x", "ordinal", "needs its intercept"),
    ],
)
def test_a_model_that_cannot_be_fitted_names_the_cause(formula, family, cause):
    with pytest.raises(InputError, match=cause):
        FAULTY.pool(formula, family)


def test_naming_the_levels_that_occur_cures_an_unobserved_one():
    cured = FAULTY.pool("y ~ C(spare, levels=['a', 'b', 'c'])")
    np.testing.assert_allclose(cured, RUN.pool("y ~ g"))


@every_family
def test_a_level_that_a_later_imputation_lacks_is_found(family, outcome):
    run = Completed([FRAMES[0], FRAMES[1].assign(g=FRAMES[1].g.mask(FRAMES[1].g == "c", "a"))])
    with pytest.raises(InputError, match=r"imputation 1.*'c' of 'g'"):
        run.pool(f"{outcome} ~ x + g", family)


def test_a_rare_group_in_a_large_table_is_not_taken_for_separation():
    rows = np.arange(200_000)
    table = pd.DataFrame({"event": (rows == 0) | (rows > 199_997), "group": rows < 3})
    pooled = Completed([table, table]).pool("event ~ group", "binomial").loc["group"]
    assert pooled["estimate"] == pytest.approx(np.log(199_995 / 4), abs=1e-8)
    assert pooled["std_error"] == pytest.approx((2 + 1 / 199_995) ** 0.5, rel=1e-6)


def test_a_number_used_as_levels_keeps_values_that_its_margin_lacks():
    frames = [frame.assign(k=frame.k.mask(frame.index < 5, 7)) for frame in FRAMES]
    run = Completed(frames)
    run._tables.margins["k"] = RUN._tables.margins["k"]
    assert run.pool("y ~ C(k)").equals(Completed(frames).pool("y ~ C(k)"))
    assert run.means("y", by="k")["rows"][7, "y"] == 5


def test_a_far_outlier_is_not_taken_for_separation():
    frames = [frame.assign(x=frame.x.mask(frame.index == frame.event.idxmax(), 1e6)) for frame in FRAMES]
    without = Completed([frame.drop(frame.event.idxmax()) for frame in FRAMES])
    ours, expected = (run.pool("event ~ x", "binomial")["estimate"] for run in (Completed(frames), without))
    np.testing.assert_allclose(ours, expected, rtol=1e-6)


def test_too_few_rows_are_refused():
    with pytest.raises(InputError, match="3 parameters but only 3 rows"):
        Completed([frame[:3] for frame in FRAMES]).pool("y ~ x + z")


def test_one_imputation_is_refused():
    with pytest.raises(InputError, match="at least 2 imputations"):
        Completed(FRAMES[:1]).pool("y ~ x")


@every_family
def test_d1_and_d3_roughly_agree(family, outcome):
    d1, d3 = (
        RUN.compare(f"{outcome} ~ x + g + z", f"{outcome} ~ x", family, method=name) for name in ("D1", "D3")
    )
    assert d3["df1"] == d1["df1"]
    assert d3["statistic"] == pytest.approx(d1["statistic"], rel=0.1)
    assert d3["riv"] == pytest.approx(d1["riv"], abs=0.05)


def test_d1_outside_the_range_of_reiters_formula_stays_below_the_complete_df():
    assert 0 < Completed([frame[:8] for frame in FRAMES]).compare("y ~ x + z", "y ~ z")["df2"] < 5


@pytest.mark.parametrize(
    "null", ["y ~ x + z + g", "y ~ g", "y ~ log(x)", "y ~ z + x", "count ~ x", "y ~ 0 + x"]
)
def test_models_that_are_not_nested_are_refused(null):
    with pytest.raises(InputError, match=r"smaller case|same outcome"):
        RUN.compare("y ~ x + z", null)


def test_analyze_takes_pairs_and_refuses_anything_else():
    pooled = RUN.analyze(lambda table: (table.x.mean(), table.x.sem() ** 2), df_complete=399)
    np.testing.assert_allclose(pooled, RUN.pool("x ~ 1"))
    with pytest.raises(InputError, match="returned int"):
        RUN.analyze(len)
