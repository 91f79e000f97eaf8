"""A store is read through the plan that it holds, whatever the installed code would plan."""

import pandas as pd
import pytest

import micefleet
from micefleet.demo import clinic_table
from micefleet.design import fields
from micefleet.planning import encoder
from tests.integration.test_resume import damage, interrupt
from tests.runs import assert_same_run, contents

TABLE, NEW = (
    clinic_table(400),
    clinic_table(100, seed=1).assign(age=lambda table: table.age.mask(table.age > 80)),
)
SETTINGS = {"m": 2, "sweeps": 3, "seed": 1, "block_rows": 150, "methods": {"continuous": "norm"}}


def impute(out, **changes):
    return micefleet.impute(TABLE, out, **SETTINGS | changes)


def design(run):
    return run._stored.plan.design.names, run._stored.plan.design.scales.tolist()


@pytest.fixture(params=["scales", "slots"])
def replan(request, monkeypatch):
    """Call it to make the installed code plan otherwise."""

    def replan():
        before, spread = design(impute(None)), fields.robust_spread
        if request.param == "scales":
            monkeypatch.setattr(fields, "robust_spread", lambda quantiles: 1.5 * spread(quantiles))
        else:
            monkeypatch.setattr(encoder, "MOST_INDICATORS", 2)
        assert design(impute(None)) != before

    return replan


def test_chains_are_continued_added_and_resumed_as_they_began(tmp_path, replan):
    longer, wider, whole = impute(None, sweeps=6), impute(None, m=3), impute(tmp_path / "old")
    interrupt(TABLE, tmp_path / "unfinished", "Imputing", 2, **SETTINGS)
    replan()
    assert_same_run(impute(tmp_path / "longer", sweeps=6, continue_from=tmp_path / "old"), longer)
    assert_same_run(impute(tmp_path / "unfinished"), whole)
    assert_same_run(impute(tmp_path / "old", m=3), wider)


def test_a_run_is_diagnosed_verified_and_applied_as_before(tmp_path, replan):
    run = impute(tmp_path / "old")
    report, findings, filled = run.report(), run.diagnostics().findings, run.apply(NEW).complete(1)
    replan()
    run = micefleet.open(tmp_path / "old")
    assert (run.report(), run.diagnostics().findings) == (report, findings)
    assert run.verify().ok
    assert run.verify().note.startswith("Replayed 2 of 2")
    pd.testing.assert_frame_equal(run.apply(NEW).complete(1), filled, check_exact=True)


def test_models_whose_plan_is_lost_are_all_drawn_again(tmp_path, replan):
    impute(tmp_path / "used").apply(NEW)
    impute(tmp_path / "unused")
    damage(next(tmp_path.glob("used/state/models/*/*/shared")), "missing")
    replan()
    used, unused = (micefleet.open(tmp_path / name).apply(NEW).complete(1) for name in ("used", "unused"))
    pd.testing.assert_frame_equal(used, unused, check_exact=True)


def test_chains_whose_plan_is_lost_start_again(tmp_path, replan):
    interrupt(TABLE, tmp_path / "out", "Imputing", 2, **SETTINGS)
    damage(tmp_path / "out/state/prepared", "missing")
    replan()
    assert_same_run(impute(tmp_path / "out"), impute(None))


def test_chains_of_two_plans_are_never_mixed(tmp_path, replan):
    impute(tmp_path / "old")
    replan()
    interrupt(TABLE, tmp_path / "out", "Imputing", 2, **SETTINGS | {"sweeps": 6})
    with pytest.raises(micefleet.InputError, match="was not begun from"):
        impute(tmp_path / "out", sweeps=6, continue_from=tmp_path / "old")


def test_a_finished_run_whose_plan_is_lost_gets_no_chains(tmp_path):
    impute(tmp_path / "out")
    damage(tmp_path / "out/state/prepared", "altered")
    before = contents(tmp_path / "out")
    with pytest.raises(micefleet.StoreError, match="state/prepared fails its checksum"):
        impute(tmp_path / "out", m=3)
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("how", ["missing", "altered"])
def test_a_stripe_that_the_origin_lost_is_read_from_the_input(tmp_path, how):
    impute(tmp_path / "old")
    damage(tmp_path / "old/state/observed/00000.rows", how)
    assert_same_run(
        impute(tmp_path / "out", sweeps=6, continue_from=tmp_path / "old"), impute(None, sweeps=6)
    )
