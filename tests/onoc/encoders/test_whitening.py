"""The public whitening, and federations whose stored models predate it."""

import hashlib
from importlib.resources import files

import numpy as np
import pytest
import torch

from flower_base.errors import UserError
from flower_base.node.identity import NodeIdentity
from flower_base.node.runtime import NodeRuntime
from flower_base.storage.store import Store
from flower_onoc import OnocConfig
from flower_onoc.encoders.whitening import WhitenedScatteringEncoder, WhiteningMatrix
from flower_onoc.node.handler import OnocNode
from flower_onoc.samples import Images
from sim.reproduce.onoc.whitening_matrix import ImageStyle, compute_whitening_matrix, generate_images
from tests.onoc.federation import create_runtime, generate_blobs, load_digit_images, run_job

MATRIX_BYTES = files("flower_onoc.encoders").joinpath("whitening-v1.json").read_bytes()
CONFIG = OnocConfig(augment=False, balance=False)
UNWHITENED_CONFIG = OnocConfig(augment=False, balance=False, whitening="none")
PROBES = np.vstack([load_digit_images(label, slice(3)) for label in range(2)])


def fit_offline(identity, label, config):
    node = OnocNode(identity, lambda: (load_digit_images(label, slice(10)), label))
    node.fit(config)
    return node


def test_released_matrix_is_unchanged():
    assert hashlib.sha256(MATRIX_BYTES.strip()).hexdigest()[:16] == "7875684f99e1ba13"


def test_script_reproduces_matrix_from_fewer_images():
    shipped = WhiteningMatrix.model_validate_json(MATRIX_BYTES)
    computed = compute_whitening_matrix(images_per_style=100)
    counts = [np.bincount(matrix.frequencies, minlength=49) for matrix in (shipped, computed)]
    assert np.abs(counts[0] - counts[1]).max() <= 4


def test_features_have_unit_norm_and_a_flat_spectrum():
    images = generate_images(200, ImageStyle(50, 0.07), np.random.default_rng(1))
    features = WhitenedScatteringEncoder("v1", "cpu")(Images.from_arrays(images))
    assert features.shape == (200, 1024)
    np.testing.assert_allclose(np.linalg.norm(features, axis=1), 1, rtol=1e-5)
    leading_variances = features[:, 35:135].var(axis=0)  # After the fine detail and the mean colour.
    assert np.percentile(leading_variances, 90) < 3 * np.percentile(leading_variances, 10)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_features_match_cpu():
    cpu, cuda = (WhitenedScatteringEncoder("v1", device)(Images.from_arrays(PROBES)) for device in ("cpu", "cuda"))
    np.testing.assert_allclose(cuda, cpu, atol=1e-3)


def test_only_default_scattering_is_whitened():
    identity = NodeIdentity("a")
    assert fit_offline(identity, 0, CONFIG).models[0].config.whitening == "v1"
    assert fit_offline(NodeIdentity("b"), 0, OnocConfig(image_size=8)).models[0].config.whitening == "none"
    table_node = OnocNode(NodeIdentity("c"), lambda: (generate_blobs(0), 0))
    table_node.fit(OnocConfig(whitening="v1"))
    assert table_node.models[0].config.whitening == "none"


def test_new_class_adopts_whitening_of_store():
    identity = NodeIdentity("a")
    fit_offline(identity, 0, UNWHITENED_CONFIG)
    assert [model.config.whitening for model in fit_offline(identity, 1, CONFIG).models] == ["none", "none"]


@pytest.mark.parametrize("replace_models", [False, True])
def test_new_node_adopts_whitening_of_federation(tmp_path, replace_models):
    identity = NodeIdentity("old", Store(tmp_path))
    fit_offline(identity, 0, UNWHITENED_CONFIG)
    old_node = OnocNode(identity, lambda: (load_digit_images(0, slice(10)), 0), replace_models=replace_models)
    new_runtime = create_runtime("new", load_digit_images(1, slice(10)), 1)
    prediction = run_job([new_runtime, NodeRuntime(identity, old_node)], PROBES, CONFIG, query_mode="rounded")
    assert prediction.labels.tolist() == [0, 0, 0, 1, 1, 1]
    assert new_runtime.node.models[0].config.whitening == "none"


def test_offline_fit_with_other_whitening_gets_remedy():
    identities = [NodeIdentity("old"), NodeIdentity("new")]
    for label, (identity, config) in enumerate(zip(identities, [UNWHITENED_CONFIG, CONFIG], strict=True)):
        fit_offline(identity, label, config)
    with pytest.raises(UserError, match="--set whitening=none"):
        run_job([create_runtime(identity.name, identity=identity) for identity in identities], PROBES, None)
