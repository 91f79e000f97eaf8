import pandas as pd
import pytest

from benchmarks.validity.cells import CELLS


@pytest.mark.parametrize(
    ("cell", "coverage", "met"),
    [
        ("acat-mar", 0.985, [False, True]),
        ("acat-mar", 0.995, [False, False]),
        ("acat-mar", 0.92, [False, False]),
        ("polr-mar-blocks", 0.985, [False, True]),
        ("polyreg-mar", 0.985, [False, False]),
    ],
)
def test_only_an_analysis_that_knows_less_may_cover_more(cell, coverage, met):
    results = pd.DataFrame(
        {"estimand": CELLS[cell].estimands, "coverage": coverage, "bias_in_se": 0.1, "bias": 0}
    )
    for layout in (results, results.set_index("estimand")):
        assert CELLS[cell].meets_claim(layout).tolist() == met


@pytest.mark.parametrize(
    ("bias", "met"), [(0.01, [True, True]), (0.1, [False, True]), (-0.2, [False, False])]
)
def test_variance_components_are_judged_by_their_bias(bias, met):
    cell = CELLS["groups-slope"]
    results = pd.DataFrame({"estimand": cell.estimands[2:], "coverage": None, "bias_in_se": 1, "bias": bias})
    assert cell.meets_claim(results.astype({"coverage": float})).tolist() == met
