import pytest

from benchmarks.large_tables import order_gap, scaled_variance


@pytest.mark.parametrize("case", ["sorted, gaps last", "200 observed", "in one file"])
def test_row_order_does_not_matter(case):
    assert order_gap(case, 100_000, m=10, block_rows=25_000) < 4


@pytest.mark.parametrize("method", ["norm", "pmm", "sample", "logreg", "polr", "polyreg"])
def test_variance_between_imputations_falls_with_the_rows(method):
    assert 0.35 < scaled_variance(method, 200_000) / scaled_variance(method, 2_000) < 2.8
