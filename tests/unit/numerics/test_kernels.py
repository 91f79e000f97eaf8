import os
import subprocess
import sys

import numpy as np
import pytest
from scipy import special, stats

from micefleet.numerics.linalg import Cholesky
from micefleet.numerics.matching import bootstrap, deal_donors, nearest, nearest_in_cells, rank_donors, snap
from micefleet.numerics.matrix import Matrix, Packed
from micefleet.numerics.noise import Noise
from micefleet.numerics.sums import merge_subtrees, tree_total
from micefleet.numerics.vectors import gather, logistic, true_rows
from micefleet.sampler.shard import even_ranges


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def packed(rng, rows, numbers, bits):
    return Packed(
        rng.standard_normal((rows, numbers), np.float32), rng.integers(0, 256, (rows, bits // 8), np.uint8)
    )


def unpacked(x):
    return np.hstack([x.numbers, np.unpackbits(x.flags, axis=1, bitorder="little")]).astype(float)


@pytest.mark.parametrize("count", [0, 1, 63, 64, 65, 1301])
@pytest.mark.parametrize(
    ("numbers", "bits", "chosen"),
    [(8, 0, 8), (24, 0, 20), (72, 0, 5), (8, 80, 70), (16, 16, 32), (200, 32, 3)],
)
def test_products_match_numpy(rng, count, numbers, bits, chosen):
    x = packed(rng, 2000, numbers, bits)
    rows, slots = rng.permutation(2000)[:count].astype(np.int32), rng.permutation(x.width)[:chosen]
    matrix, dense = Matrix(x, rows, slots), unpacked(x)[rows][:, slots]
    np.testing.assert_array_equal(matrix.dense(), dense)
    weights, coefficients = rng.random((3, count), np.float32), rng.standard_normal((2, chosen))
    np.testing.assert_allclose(matrix.gram(), dense.T @ dense, atol=1e-10)
    np.testing.assert_allclose(matrix.gram(weights[0]), dense.T * weights[0] @ dense, atol=1e-10)
    np.testing.assert_allclose(
        matrix.gram(weights[0], precise=False), dense.T * weights[0] @ dense, atol=1e-4, rtol=1e-6
    )
    np.testing.assert_allclose(matrix.scores(coefficients), coefficients @ dense.T, atol=1e-5)
    np.testing.assert_allclose(matrix.weighted_sums(weights), weights @ dense, atol=1e-3)


@pytest.mark.parametrize("bits", [32, 80, 208])
def test_products_of_sparse_flags_match_numpy(rng, bits):
    flags = np.packbits(rng.random((900, bits)) < 0.03, axis=1, bitorder="little")
    x = Packed(rng.standard_normal((900, 8), np.float32), flags)
    rows, slots = np.arange(0, 900, 2, dtype=np.int32), rng.permutation(x.width)[3:]
    matrix, dense, weights = (
        Matrix(x, rows, slots),
        unpacked(x)[rows][:, slots],
        rng.random((3, 450), np.float32),
    )
    expected = [dense.T * each @ dense for each in weights]
    np.testing.assert_allclose(matrix.gram(), dense.T @ dense, atol=1e-10)
    np.testing.assert_allclose(matrix.gram(weights[0], precise=False), expected[0], atol=1e-4)
    np.testing.assert_allclose(matrix.grams(weights), expected, atol=1e-3)


def test_the_single_precision_logistic_keeps_its_digits_in_both_tails():
    z = np.linspace(-85, 85, 100_001, dtype=np.float32)
    np.testing.assert_allclose(logistic(z), special.expit(z.astype(float)), rtol=3e-7)
    ends = logistic(np.array([-np.inf, np.inf], np.float32))
    assert 0 < ends[0] < 1e-37 and ends[1] == 1


@pytest.mark.parametrize("size", [0, 7, 8, 9, 10_003])
@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_listed_and_gathered_rows_match_numpy(rng, size, share):
    mask, values = rng.random(size) < share, rng.standard_normal(size)
    np.testing.assert_array_equal(true_rows(mask), np.flatnonzero(mask))
    np.testing.assert_array_equal(gather(values, true_rows(mask)), values[mask])


def test_a_half_can_hold_any_row_and_no_other():
    rows = np.arange(100, 170, dtype=np.int32)
    counts = np.bincount(np.concatenate([bootstrap(rows, key, halving=True)[0] for key in range(2000)]))
    assert len(counts) == 170 and not counts[:100].any()
    assert abs(counts[100:] - 1000).max() < 4 * 500**0.5


def test_donors_in_cells_are_matched_as_if_they_were_sorted(rng):
    cells = np.rint(rng.standard_normal(300) * 40 + 200).astype(np.int32)
    copies = rng.integers(1, 4, 300).astype(np.int8)
    values, starts = deal_donors(cells, copies, cells, 400)
    assert values.tolist() == np.sort(cells.repeat(copies)).tolist()
    for place in (-50.0, 120.3, 200.6, 1e9):
        places, uniforms = np.full(5000, place, np.float32), (np.arange(5000) + 0.5) / 5000
        found, gaps = nearest_in_cells(starts, places, 5, uniforms)
        nearest_five = sorted(values.tolist(), key=lambda cell: abs(cell + 0.5 - place))[:5]
        assert values[found].tolist() == np.repeat(nearest_five, 1000).tolist()
        assert set(found) == set(np.flatnonzero(np.isin(values, nearest_five)))
        np.testing.assert_allclose(gaps, place - values[found] - 0.5, rtol=1e-5, atol=1e-4)


def test_products_hold_on_a_processor_without_wide_vectors(tmp_path):
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", __file__, "-k", "match_numpy or replacing or five_nearest"]
    subprocess.run(command, env=os.environ | generic, check=True)


@pytest.mark.parametrize("first", [6, 22])
def test_replacing_cells_keeps_cross_products_up_to_date(rng, first):
    x, rows, slots = packed(rng, 900, 16, 16), np.arange(0, 900, 3, dtype=np.int32), slice(first, first + 3)
    expected, change = unpacked(x), np.zeros((3, 32))
    cross, cells = expected.T @ expected, rng.standard_normal((3, 300), np.float32)
    cells = cells if first < 16 else (cells > 0).astype(np.float32)
    x.write(rows, range(first, first + len(cells)), cells, change)
    cross[slots] += change
    cross[:, slots] += change.T
    expected[rows, slots] = cells.T
    np.testing.assert_array_equal(unpacked(x), expected)
    np.testing.assert_allclose(cross, expected.T @ expected, atol=1e-10)


@pytest.mark.parametrize("workers", [1, 2, 3, 7, 23])
def test_a_sum_does_not_depend_on_who_holds_the_blocks(rng, workers):
    leaves = [(number, 1, rng.standard_normal(50) * 10.0**number) for number in range(23)]
    parts = [merge_subtrees(leaves[own.start : own.stop]) for own in even_ranges(23, workers)]
    total = tree_total(subtree for part in parts for subtree in part)
    np.testing.assert_array_equal(total, tree_total(leaves))
    np.testing.assert_allclose(total, sum(leaf[2] for leaf in leaves))


def test_dependent_columns_are_held_at_zero_and_the_intercept_is_kept(rng):
    a, b = rng.standard_normal((2, 100))
    x = np.column_stack([np.ones(100), a, np.full(100, 3.0), b, a + b, np.zeros(100)])
    factor = Cholesky.of(x.T @ x)
    assert factor.identified[0] and factor.identified.sum() == 3
    np.testing.assert_allclose(x @ factor.solve(x.T @ (1 + a - b)), 1 + a - b, atol=1e-9)
    assert not factor.deviate(rng)[~factor.identified].any()


def test_deviates_have_the_inverse_as_their_covariance(rng):
    information = np.array([[4.0, 1.5, 0], [1.5, 2, -0.5], [0, -0.5, 9]])
    factor = Cholesky.of(information)
    draws = np.array([factor.deviate(rng) for _ in range(20_000)])
    np.testing.assert_allclose(np.cov(draws.T), np.linalg.inv(information), atol=0.02)


def test_noise_has_its_distribution_out_to_the_tails():
    noise = Noise(7, np.arange(2_000_000))
    normal, uniform = noise.normal(), noise.uniform()
    assert stats.kstest(normal, "norm").pvalue > 0.001
    assert stats.kstest(uniform, "uniform").pvalue > 0.001
    for cut in (3.0, 3.7, 4.2):
        expected = len(normal) * 2 * stats.norm.sf(cut)
        assert abs((abs(normal) > cut).sum() - expected) < 4 * expected**0.5
    assert max(abs(np.corrcoef(normal[1:], other)[0, 1]) for other in (normal[:-1], uniform[1:])) < 0.003


def test_a_rows_noise_does_not_depend_on_the_other_rows():
    assert Noise(1, np.array([5, 9, 2])).normal()[1] == Noise(1, np.array([9])).normal()[0]


@pytest.mark.parametrize("halving", [False, True])
def test_resampling_weights_vary_as_a_bootstraps_do(halving):
    kept, copies = bootstrap(np.arange(200_000, dtype=np.int32), 3, halving)
    weights = np.bincount(kept, copies, 200_000)
    assert (weights / weights.mean()).var() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(("size", "most"), [(5, 1), (20, 1), (21, 1), (261, 1), (300, 3), (5000, 1)])
def test_matches_are_among_the_five_nearest(rng, size, most):
    scores, copies = rng.standard_normal(size, np.float32), rng.integers(1, most + 1, size).astype(np.int8)
    ranked, donors = rank_donors(scores, copies)
    np.testing.assert_array_equal(ranked, np.sort(scores.repeat(copies)))
    np.testing.assert_array_equal(scores[donors], ranked)
    wanted = 2 * rng.standard_normal(2000, np.float32)
    distances = abs(ranked[nearest(ranked, wanted, 5, rng.random(2000))] - wanted)
    fifth = np.sort(abs(ranked - wanted[:, None]), axis=1)[:, 4]
    assert (distances <= fifth).all() and 0.1 < (distances == fifth).mean() < 0.7


def test_tied_donors_are_all_equally_likely(rng):
    ranked = np.repeat(np.float32([-1, 0, 1]), [50, 100, 50])
    counts = np.bincount(nearest(ranked, np.zeros(50_000, np.float32), 5, rng.random(50_000)), minlength=200)
    assert counts[50:150].sum() == 50_000 and stats.chisquare(counts[50:150]).pvalue > 0.001


def test_snap_moves_to_the_nearest_value():
    assert snap(np.array([-9, 0.4, 0.6, 2.9, 99]), np.array([0.0, 1, 5])).tolist() == [0, 0, 1, 1, 5]
