import numpy as np
import pytest

from flower_onoc.config import OnocConfig
from flower_onoc.inference.pooling import pool_errors
from flower_onoc.models.decoder_profiles import get_decoder_profile
from flower_onoc.owner import Owner
from tests.onoc.federation import create_runtime, run_job


def get_profile(decoder, column_count=0, is_encrypted=False):
    return get_decoder_profile(decoder, OnocConfig(), column_count, is_encrypted=is_encrypted)


def sample_around(centres, labels, rng):
    return centres[labels] + rng.normal(size=(len(labels), centres.shape[1]))


def create_shard_runtimes(centres, shards, rng, owner=None):
    """Create one node for each `(label, size)` in `shards`."""
    return [
        create_runtime(f"n{index}", sample_around(centres, [label] * size, rng), label, owner)
        for index, (label, size) in enumerate(shards)
    ]


@pytest.mark.parametrize("decoder", ["mixture", "kernel", "subspace", "convolutional"])
@pytest.mark.parametrize("is_encrypted", [False, True])
def test_pooling_changes_only_classes_with_several_shards(decoder, is_encrypted):
    errors = np.array([[2.0, 7.0, 3.0], [2.0, -7.0, 900.0]])
    pooled = pool_errors(errors, np.array([0, 1, 0]), [10, 30, 50], 3, get_profile(decoder, 4, is_encrypted))
    assert np.isfinite(pooled.errors[:, 0]).all()
    assert pooled.errors[:, 1].tolist() == [7, -7]
    assert pooled.errors[:, 2].tolist() == [np.inf, np.inf]
    np.testing.assert_allclose(pooled.responsibilities[:, [0, 2]].sum(axis=1), 1)


def test_mixture_pooling_sums_densities_and_removes_size_penalty():
    errors = np.array([[2.0, 2, 2, 2], [2, 900, 900, 900]])
    pooled = pool_errors(errors, np.zeros(4, int), [25] * 4, 1, get_profile("mixture", 10))
    size_penalty = 0.6 * 10 * (1 / 5 - 1 / 10)
    np.testing.assert_allclose(pooled.errors[:, 0], np.array([2 - np.log(4), 2]) - size_penalty)


def test_small_shard_with_low_error_has_low_responsibility():
    pooled = pool_errors(np.array([[1.0, 0.9, 0.97]]), np.array([0, 0, 1]), [125, 5, 130], 2, get_profile("subspace"))
    assert pooled.errors.argmin() == 1
    assert pooled.responsibilities[0, 1] / pooled.responsibilities[0, 0] == pytest.approx(np.exp(0.1 / 0.07) / 125)


def test_most_responsible_shard_determines_novelty():
    errors = np.array([[4.0, 9.0], [30.0, 12.0]])
    thresholds = [3, 20]
    pooled = pool_errors(errors, np.array([0, 0]), [500, 10], 2, get_profile("mixture", 2))
    assert pooled.compute_novelty(errors - thresholds).tolist() == [1, -8]


@pytest.mark.parametrize("query_mode", ["open", "rounded"])
def test_small_shards_do_not_attract_probes_of_other_classes(query_mode):
    rng = np.random.default_rng(0)
    labels = np.arange(400) % 2
    centres = 0.2 * rng.normal(size=(2, 200))
    centres = np.vstack([centres, -centres.sum(axis=0)])
    runtimes = create_shard_runtimes(centres, [(0, 100), (1, 100), (2, 100), (1, 5), (1, 6)], rng)
    probes = sample_around(centres, labels, rng)
    prediction = run_job(runtimes, probes, OnocConfig(decoder="subspace"), query_mode=query_mode)
    # With a hard minimum, the small shards would win every probe, and the accuracy would be 0.5.
    assert (prediction.labels == labels).mean() > 0.7


def test_sharded_class_keeps_recall_with_kernel_decoder():
    rng = np.random.default_rng(0)
    labels = np.arange(400) % 2
    centres = 1.8 * np.eye(2, 6)
    owner = Owner(reference=sample_around(centres, labels[:100], rng))
    runtimes = create_shard_runtimes(centres, [(0, 160), *[(1, 40)] * 4], rng, owner)
    prediction = run_job(runtimes, sample_around(centres, labels, rng), OnocConfig(decoder="kernel"))
    is_correct = prediction.labels == labels
    assert is_correct[labels == 0].mean() > 0.75
    assert is_correct[labels == 1].mean() > 0.75


def test_kernel_decoder_classifies_iid_shards_of_few_centroids():
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(24, 6))  # Each of four classes has six modes.
    modes = np.arange(1560) % 24
    rows = centres[modes] + 0.3 * rng.normal(size=(1560, 6))
    labels = modes % 4
    owner = Owner(reference=rows[:100])
    shards = np.split(np.arange(960), 3)
    runtimes = [create_runtime(f"n{index}", rows[shard], labels[shard], owner) for index, shard in enumerate(shards)]
    prediction = run_job(runtimes, rows[960:], OnocConfig(decoder="kernel"), query_mode="rounded", owner=owner)
    # Without the bound on the noise variance, the accuracy would be 0.84.
    assert (prediction.labels == labels[960:]).mean() > 0.92


@pytest.mark.parametrize("boundaries", [np.arange(1, 8) * 100, [480, 640, 720, 770]], ids=["equal", "unequal"])
def test_sharded_class_keeps_recall_and_calibration(boundaries):
    rng = np.random.default_rng(0)
    labels = np.arange(2000) % 2
    runtimes = [create_runtime("whole", rng.normal(0, size=(800, 2)), 0)]
    shards = np.split(rng.normal(1, size=(800, 2)), boundaries)
    runtimes += [create_runtime(f"n{index}", shard, 1) for index, shard in enumerate(shards)]
    prediction = run_job(runtimes, rng.normal(labels[:, None], size=(2000, 2)))
    is_correct = prediction.labels == labels
    # The Bayes-optimal recall is 0.76 for both classes. A hard minimum would give the sharded class about 0.35.
    assert is_correct[labels == 1].mean() == pytest.approx(0.76, abs=0.05)
    assert prediction.confidence.mean() == pytest.approx(is_correct.mean(), abs=0.04)
