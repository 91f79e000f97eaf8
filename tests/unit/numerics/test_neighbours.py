import numpy as np

from micefleet.numerics import neighbours


def picks(donors, recipients, count, strata=(None, None)):
    tree = neighbours.grow(neighbours.points(donors, strata[0]))
    uniforms = np.random.default_rng(1).random(len(recipients))
    return neighbours.pick(
        tree, neighbours.points(recipients, strata[1]), np.full(len(recipients), count), uniforms
    )


def ranks(donors, recipients, chosen):
    distances = np.square(recipients[:, None] - donors).sum(axis=2)
    return (distances < distances[np.arange(len(chosen)), chosen][:, None]).sum(axis=1)


def test_within_one_leaf_each_of_the_nearest_is_as_likely():
    rng = np.random.default_rng(0)
    donors, recipients = rng.normal(size=(30, 3)), rng.normal(size=(5000, 3))
    shares = np.bincount(ranks(donors, recipients, picks(donors, recipients, 5))) / 5000
    np.testing.assert_allclose(shares, [0.2] * 5, atol=0.03)


def test_among_many_donors_a_pick_is_close():
    rng = np.random.default_rng(0)
    donors, recipients = (
        rng.normal(size=(5000, 2)) * [100, 1] + 1e4,
        rng.normal(size=(500, 2)) * [100, 1] + 1e4,
    )
    found = ranks(donors, recipients, picks(donors, recipients, 5))
    assert np.median(found) < 5 and np.quantile(found, 0.95) < 25


def test_tied_donors_are_all_used():
    donors = np.repeat([[0.0, 0.0], [0.0, 1.0], [5.0, 0.0]], [200, 20, 3], axis=0)
    assert set(picks(donors, np.zeros((5000, 2)), 5)) == set(range(200))
    assert set(picks(donors, np.tile([0.0, 1.0], (1000, 1)), 5)) == set(range(200, 220))


def test_a_stratum_outweighs_every_score():
    rng = np.random.default_rng(0)
    strata = np.repeat(np.arange(1, 301), 6), rng.integers(1, 301, 2000)
    chosen = picks(rng.normal(size=(1800, 2)) * 100, rng.normal(size=(2000, 2)) * 100, 5, strata)
    assert (strata[0][chosen] == strata[1]).all()
