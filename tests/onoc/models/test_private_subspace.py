"""The sensitivity of a private fit's releases, and the model that follows from them."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis.extra.numpy import arrays

from flower_base.crypto.gaussian_mechanism import compute_noise_scale
from flower_onoc.models import private_statistics
from flower_onoc.models.private_statistics import PrivateStatistics
from flower_onoc.models.private_subspace import fit_private_subspace
from flower_onoc.models.quadratic_form import compute_log_errors, compute_quadratic_form

FEATURE_COUNT = 32
NOISE_SCALE = compute_noise_scale(3, 1e-5)


def generate_features(count, seed=0):
    """Return unit vectors that vary most along their first four features."""
    scales = np.r_[np.full(4, 5), np.ones(FEATURE_COUNT - 4)]
    features = np.random.default_rng(seed).normal(2, scales, (count, FEATURE_COUNT))
    return features / np.linalg.norm(features, axis=1, keepdims=True)


def fit_with_releases(features, replayed_outputs=None):
    """Return a fit, and the (statistic, standard deviation, output) of each release. The noise is seeded."""
    rng = np.random.default_rng(0)
    releases = []

    def add_noise(statistic, standard_deviation):
        output = replayed_outputs[len(releases)] if replayed_outputs else rng.normal(statistic, standard_deviation)
        releases.append((statistic, standard_deviation, output))
        return output

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(private_statistics, "add_gaussian_noise", add_noise)
        return fit_private_subspace(PrivateStatistics(features, NOISE_SCALE), min_size=20), releases


@settings(max_examples=30)
@given(arrays(np.float32, FEATURE_COUNT))
@example(-np.ones(FEATURE_COUNT, np.float32))
@example(np.full(FEATURE_COUNT, np.nan, np.float32))
def test_any_added_sample_stays_within_budget_and_acts_only_through_releases(sample):
    features = generate_features(300)
    fit, releases = fit_with_releases(features)
    outputs = [output for _, _, output in releases]
    adjacent_fit, adjacent_releases = fit_with_releases(np.vstack([features, sample]), outputs)
    squared_shifts = [
        np.square(statistic - adjacent_statistic).sum() / standard_deviation**2
        for (statistic, standard_deviation, _), (adjacent_statistic, _, _) in zip(
            releases, adjacent_releases, strict=True
        )
    ]
    assert sum(squared_shifts) ** 0.5 <= (1 + 1e-9) / NOISE_SCALE
    np.testing.assert_equal(adjacent_fit, fit)


def test_opposite_sample_uses_whole_budget():
    features = generate_features(300)
    _, releases = fit_with_releases(features)
    _, adjacent = fit_with_releases(np.vstack([features, -np.ones(FEATURE_COUNT)]), [output for *_, output in releases])
    shifts = [np.linalg.norm(first[0] - second[0]) for first, second in zip(releases, adjacent, strict=True)]
    assert shifts == pytest.approx([1, 1, 1, 1])
    assert sum(standard_deviation**-2 for _, standard_deviation, _ in releases) == pytest.approx(NOISE_SCALE**-2)


def test_release_beyond_budget_is_refused():
    statistics = PrivateStatistics(generate_features(10), NOISE_SCALE)
    statistics.release_sum(0.6)
    with pytest.raises(ValueError, match="`share` must be"):
        statistics.release_count(0.5)


def test_small_class_gets_only_a_noisy_count():
    fit, releases = fit_with_releases(generate_features(5))
    assert (fit, len(releases)) == (None, 1)


def test_model_finds_leading_directions_and_rejects_at_requested_rate():
    fit, _ = fit_with_releases(generate_features(3000))
    assert np.square(fit.arrays["basis"][:4, :4]).sum() > 3.8
    errors = compute_log_errors(*compute_quadratic_form(fit.arrays, None), generate_features(4000, seed=1))
    assert (errors > fit.holdout.compute_rejection_threshold(0.1)).mean() == pytest.approx(0.1, abs=0.05)
