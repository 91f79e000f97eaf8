import numpy as np
import pandas as pd
import pytest

import micefleet


def towns(rows):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(rows)
    near = {name: np.searchsorted(np.linspace(-1.5, 1.5, 29), x + rng.normal(0, 0.5, rows)) for name in "ab"}
    table = pd.DataFrame({"x": x, **{name: pd.Categorical(codes) for name, codes in near.items()}})
    return table, table.assign(a=table.a.mask(rng.random(rows) < 0.3))


def imputed(table, **settings):
    return micefleet.impute(
        table, m=1, sweeps=1, columns={name: {"kind": "nominal"} for name in "ab"}, **settings
    )


@pytest.mark.parametrize(("rows", "expected"), [(400, "nearest"), (2000, "polyreg")])
def test_a_large_multinomial_model_is_the_default_only_with_a_row_for_each_parameter(rows, expected):
    full, table = towns(rows)
    run, gaps = imputed(table), table.a.isna()
    assert set(run.audit().method) == {expected}
    drawn, hidden = (each.a[gaps].astype(int).corr(full.x[gaps]) for each in (run.complete(0), full))
    assert drawn == pytest.approx(hidden, abs=0.1)


def test_one_that_was_named_is_kept():
    assert set(imputed(towns(400)[1], methods={"nominal": "polyreg"}).audit().method) == {"polyreg"}
