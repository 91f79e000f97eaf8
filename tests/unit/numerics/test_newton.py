from functools import partial

import numpy as np
import pytest

from micefleet.numerics.families import Binomial
from micefleet.numerics.matrix import Matrix
from micefleet.numerics.newton import likelihood_sums, maximise


@pytest.mark.filterwarnings("error")
def test_a_start_that_is_sure_of_every_row_still_reaches_the_optimum():
    rng, family = np.random.default_rng(0), Binomial(2)
    x = rng.standard_normal(200)
    y = (x + rng.logistic(size=200) > 0).astype(np.int8)
    sums = partial(likelihood_sums, family, Matrix.of(np.column_stack([np.ones(200), x])), y)
    cold, sure = (maximise(family, sums, np.array([start, 0.0]), tolerance=1e-6) for start in (0, 60))
    assert sure.parameters == pytest.approx(cold.parameters, abs=1e-4)


def test_a_sharp_fit_keeps_the_columns_that_differ_only_where_it_is_sure():
    rng, family = np.random.default_rng(0), Binomial(2)
    x = rng.standard_normal(5000)
    y = (60 * x + rng.logistic(size=5000) > 0).astype(np.int8)
    design = Matrix.of(np.column_stack([np.ones(5000), x, x.clip(-1, 1)]))
    fit = partial(maximise, family, partial(likelihood_sums, family, design, y), slope_precision=0.01)
    first = fit(np.zeros(3), tolerance=1e-6, dependent=1e-6)
    again = fit(first.parameters, tolerance=1e-6, dependent=1e-6)
    assert again.parameters == pytest.approx(first.parameters, abs=1e-3)
    assert again.passes == 1
