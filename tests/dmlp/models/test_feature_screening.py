"""The relevance that screening assigns to informative and uninformative inputs."""

import numpy as np
import pytest
from scipy import sparse

from flower_dmlp.models.feature_screening import screen_features


def make_inputs(row_count, input_count):
    return np.random.default_rng(0).standard_normal((row_count, input_count), np.float32)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_screening_keeps_informative_inputs_and_shrinks_others(container):
    x = (make_inputs(600, 2000) > 1).astype(np.float32)
    relevance = screen_features(container(x), x[None, :, :3].max(axis=2))
    assert relevance[:3].min() > 0.99
    assert np.linalg.norm(relevance[3:]) < 1


def test_screening_detects_squares_and_products():
    x = make_inputs(2000, 200)
    relevance = screen_features(x, (x[:, 0] * x[:, 1] + x[:, 2] ** 2)[None])
    assert np.flatnonzero(relevance > 0.5).tolist() == [0, 1, 2]


def test_few_inputs_are_not_screened():
    targets = np.arange(100, dtype=np.float32)[None] % 2
    assert screen_features(make_inputs(100, 20), targets).min() == 1


def test_diffuse_signal_raises_relevance_of_all_inputs():
    targets = np.arange(100, dtype=np.float32)[None] % 2
    assert screen_features(make_inputs(100, 1000) + 0.4 * (targets.T - 0.5), targets).min() > 0.4
