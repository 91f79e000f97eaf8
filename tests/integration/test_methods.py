"""The contract that every method keeps, and what is particular to some."""

import numpy as np
import pandas as pd
import pytest

import micefleet
from micefleet.methods import method_named
from tests.tables import draws, hide, linear_table

RATINGS = ["none", "mild", "moderate", "severe"]
CASES = [
    *(("y", method) for method in ("norm", "pmm", "sample")),
    *(("visits", method) for method in ("norm", "pmm", "poisson", "negbin")),
    *(("flag", method) for method in ("logreg", "pmm", "polyreg")),
    *(("rating", method) for method in ("polr", "acat", "cratio", "polyreg", "pmm")),
    *(("region", method) for method in ("polyreg", "nearest", "sample")),
    *(("day", method) for method in ("pmm", "norm")),
]


@pytest.fixture(scope="module")
def truth():
    table, rng = linear_table(3000), np.random.default_rng(3)
    latent = 2 * table.x.to_numpy() + rng.logistic(size=(3, 3000))
    return table.assign(
        visits=pd.array(rng.poisson(np.exp(1 + table.x / 2)), "Int32"),
        flag=pd.array(latent[0] > 0, "boolean"),
        rating=pd.Categorical.from_codes(np.digitize(latent[1], [-1, 0.5, 2]), RATINGS, ordered=True),
        region=pd.Categorical.from_codes(np.digitize(latent[2], [-1, 1]), ["east", "north", "west"]),
        day=pd.Timestamp("2024-06-01") + pd.to_timedelta((30 * table.y).round(), unit="D"),
    ).set_axis(pd.Index(np.arange(3000)[::-1] * 2, name="case"))


def as_numbers(column):
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.codes.to_numpy(float)
    return column.astype("int64" if column.dtype.kind == "M" else float).to_numpy(float)


@pytest.mark.parametrize(("name", "method"), CASES)
def test_contract(truth, name, method):
    truth = truth[["x", "z", name]]
    table = hide(truth, columns=["z", name])
    gaps, before = table[name].isna().to_numpy(), table.copy()
    settings = {"m": 3, "sweeps": 3, "columns": {name: {"method": method}}, "block_rows": 800}
    run = micefleet.impute(table, **settings)
    completed = run.complete(0)

    pd.testing.assert_frame_equal(table, before)
    pd.testing.assert_frame_equal(completed.mask(table.isna()), table)
    assert not completed.isna().any().any() and not completed.equals(run.complete(1))
    pd.testing.assert_frame_equal(micefleet.impute(table, **settings).complete(0), completed)
    assert not micefleet.impute(table, seed=1, **settings).complete(0).equals(completed)

    imputed, hidden = as_numbers(completed[name])[gaps], as_numbers(truth[name])[gaps]
    assert abs(imputed.mean() - hidden.mean()) < 0.15 * hidden.std()
    assert imputed.std() == pytest.approx(hidden.std(), rel=0.15)
    slope = np.corrcoef(imputed, truth.x[gaps])[0, 1]
    assert slope == pytest.approx(
        0 if method == "sample" else np.corrcoef(hidden, truth.x[gaps])[0, 1], abs=0.1
    )
    if not method_named(method).extrapolates:
        assert set(completed[name]) <= set(table[name].dropna())

    log = run.audit(column=name)
    assert len(log) == 9 and (log.method == method).all() and (log.rows_fitted == (~gaps).sum()).all()
    assert (log.cells == gaps.sum()).all() and log.checksum.is_unique
    assert all(row.fitted.keys() == row.drawn.keys() for row in log.itertuples())
    assert all(row.fitted != row.drawn for row in log.itertuples()) or method in ("sample", "nearest")


def test_the_audit_log_summarises_the_values_drawn(truth):
    # From `day`, y would be computed rather than drawn.
    table = hide(truth.drop(columns="day"), columns=["y", "rating"])
    run = micefleet.impute(table, m=2, sweeps=2)
    last = run.audit(chain=1, sweep=2).set_index("column")
    drawn = pd.Series(draws(run, table, "y")[1])
    assert last.loc["y", ["mean", "sd", "min", "max"]].tolist() == pytest.approx(
        drawn.agg(["mean", "std", "min", "max"]).tolist()
    )
    assert last.shares["rating"] == pytest.approx(
        pd.Series(draws(run, table, "rating")[1]).value_counts(normalize=True).to_dict()
    )
    assert "rating[T.severe]" in last.predictors["y"] and "y" not in last.predictors["y"]
    assert len(run.audit()) == 8 and len(run.audit(start=True)) == 12


def test_counts_drawn_by_norm_are_whole_and_never_negative(truth):
    table = hide(truth[["x", "visits"]], columns=["visits"])
    assert draws(micefleet.impute(table, methods={"count": "norm"}), table, "visits").min() == 0


def test_negbin_keeps_the_excess_variance_that_poisson_loses():
    rng = np.random.default_rng(0)
    table = hide(linear_table(6000).assign(y=rng.negative_binomial(1.5, 0.2, 6000)))
    spread = {
        method: draws(micefleet.impute(table, methods={"count": method}), table, "y").var()
        for method in ("poisson", "negbin")
    }
    assert spread == pytest.approx({"poisson": 6, "negbin": 30}, rel=0.12)


def test_pmm_keeps_a_spike_at_zero():
    truth = linear_table(4000)
    truth["y"] = np.where(truth.y > 1, np.exp(truth.y), 0)
    table = hide(truth)
    assert (draws(micefleet.impute(table), table, "y") == 0).mean() == pytest.approx(
        (truth.y == 0).mean(), abs=0.04
    )


def unequal_odds():
    """High x makes both ends likelier, which no common slope can say. Gaps fall where x is high."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal(8000)
    codes = (np.column_stack([1.5 * x, 0 * x, 1.5 * x]) + rng.gumbel(size=(8000, 3))).argmax(axis=1)
    truth = pd.DataFrame({"x": x, "y": pd.Categorical.from_codes(codes, RATINGS[:3], ordered=True)})
    return truth, truth.assign(y=truth.y.mask(x + rng.logistic(size=8000) / 2 > 0.5))


def test_the_default_gives_way_to_the_multinomial_model_where_proportional_odds_is_wrong():
    truth, table = unequal_odds()
    run = micefleet.impute(table)
    assert (draws(run, table, "y") == "mild").mean() == pytest.approx(
        (truth.y[table.y.isna()] == "mild").mean(), abs=0.02
    )
    assert (run.audit().method == "polyreg").all() and run.audit().fallback.str.contains(
        "proportional_odds"
    ).all()


def test_a_named_method_is_kept_even_where_it_is_wrong():
    log = micefleet.impute(unequal_odds()[1], methods={"ordinal": "polr"}).audit()
    assert (log.method == "polr").all() and log.fallback.str.contains("polr was kept").all()


PLUGIN = """
from micefleet.methods import Draw, Method


def sums(cases):
    return len(cases.y), cases.y.sum()


class Mean(Method):
    name = "mean"
    kinds = ("continuous",)

    def fit(self, training):
        rows, total = training.total(sums)
        return Draw(self.name, training.slots, rows, details={"mean": total / rows})

    def fill(self, recipients, draw, pool):
        return draw.details["mean"] + 1e-9 * recipients.noise.normal()
"""


def test_another_package_can_add_a_method(tmp_path, monkeypatch):
    (tmp_path / "mean_plugin.py").write_text(PLUGIN)
    (info := tmp_path / "mean_plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mean-plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[micefleet.methods]\nmean = mean_plugin:Mean\n")
    monkeypatch.syspath_prepend(tmp_path)
    table = hide(linear_table())
    run = micefleet.impute(table, columns={"y": {"method": "mean"}}, block_rows=100)
    method_named.cache_clear()
    np.testing.assert_allclose(draws(run, table, "y"), table.y.mean())
