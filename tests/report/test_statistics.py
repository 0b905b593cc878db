import numpy as np
import pytest
from scipy import stats

import rlpolicy as rp
from rlpolicy.report.curves import MAX_POINTS, band, interquartile_mean


@pytest.mark.parametrize("seeds", [2, 3, 4, 5, 7, 8, 10, 33])
def test_the_interquartile_mean_and_its_interval_are_scipys(seeds):
    scores = np.random.default_rng(seeds).lognormal(size=seeds)
    value, low, high = interquartile_mean(scores)
    assert value == pytest.approx(stats.trim_mean(scores, 0.25))
    # Against a sample without spread, Yuen's two-sample interval is that of one sample.
    assert (low, high) == pytest.approx(
        stats.ttest_ind(scores, np.zeros(8), equal_var=False, trim=0.25).confidence_interval()
    )


def test_one_seed_has_a_value_and_no_interval():
    np.testing.assert_equal(tuple(interquartile_mean([3.0])), (3.0, np.nan, np.nan))
    np.testing.assert_equal(tuple(band([([1, 2], [5, 6])])), ([1, 2], [5, 6], [np.nan] * 2, [np.nan] * 2))


def test_a_band_is_students_interval_at_each_step():
    values = np.random.default_rng(0).normal(size=(5, 7))
    found = band([(np.arange(7), seed) for seed in values])
    np.testing.assert_allclose(found.mean, values.mean(0))
    np.testing.assert_allclose((found.low, found.high), stats.t.interval(0.95, 4, values.mean(0), stats.sem(values)))


def test_a_band_interpolates_and_never_extrapolates():
    found = band([([0, 10, 20, 30], [0, 10, 20, 30]), ([25, 5], [50, 10])])
    assert (found.steps.tolist(), found.mean.tolist()) == ([5, 10, 20, 25], [7.5, 15, 30, 37.5])
    assert band([([0, 1], [0, 0]), ([2, 3], [0, 0])]).steps.size == 0


def test_a_value_that_is_not_finite_leaves_a_gap():
    found = band([([1, 2, 3, 4], [1, np.nan, 3, np.inf]), ([1, 2, 3, 4], [3, 3, 3, 3])])
    np.testing.assert_equal(found.mean, [2, np.nan, 3, np.nan])


def test_a_long_band_is_thinned_and_keeps_its_ends():
    steps = band([(np.arange(5000), np.arange(5000))]).steps
    assert (len(steps), steps[0], steps[-1]) == (MAX_POINTS, 0, 4999)


@pytest.mark.parametrize("curves", [[], [([], [])], [([1, 2], [1])]])
def test_bad_curves_are_refused(curves):
    with pytest.raises(rp.ConfigError, match="at least one"):
        band(curves)
