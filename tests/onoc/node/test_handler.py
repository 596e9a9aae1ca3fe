import errno
import math

import numpy as np
import pytest

from flower_base.errors import UserError
from flower_base.node.identity import NodeIdentity
from flower_base.node.runtime import NodeRuntime
from flower_base.protocol.serialization import encode, has_type
from flower_base.storage.store import Store
from flower_onoc import OnocConfig, Owner
from flower_onoc.messages import PlaintextQueryRequest
from flower_onoc.node.handler import OnocNode
from tests.onoc.federation import (
    create_blob_runtimes,
    create_runtime,
    generate_blob_probes,
    generate_blobs,
    load_digit_images,
    run_job,
)

PROBES, LABELS = generate_blob_probes(5)


class ReadOnlyRecords(dict):
    def __setitem__(self, name, data):
        raise OSError(errno.EROFS, "Read-only file system")


class NearestCentroidDecoder:
    def fit(self, centroids, sizes):
        return {"centroids": centroids}

    def errors(self, arrays, codes):
        return np.log(np.square(codes[:, None] - arrays["centroids"]).sum(axis=2).min(axis=1))


def create_replacing_runtime(store_directory, x, y):
    identity = NodeIdentity("a", Store(store_directory))
    return NodeRuntime(identity, OnocNode(identity, lambda: (x, y), replace_models=True))


def test_adding_class_preserves_stored_model():
    original = create_runtime("a", generate_blobs(0), 0)
    expected_errors = run_job([original], PROBES).errors
    x = np.vstack([generate_blobs(0, seed=9), generate_blobs(1)])
    extended = create_runtime("a", x, [0] * 40 + [1] * 40, identity=original.identity)
    prediction = run_job([extended, create_runtime("b", generate_blobs(2), 2)], PROBES)
    assert prediction.labels.tolist() == LABELS
    np.testing.assert_array_equal(prediction.errors[:, :1], expected_errors)


def test_prediction_before_training_names_fit_command():
    with pytest.raises(UserError, match="flower-onoc fit"):
        run_job(create_blob_runtimes(), PROBES, config=None)


def test_node_keeps_serving_after_malformed_request():
    (runtime,) = create_blob_runtimes(1)
    run_job([runtime])
    request = PlaintextQueryRequest(numbers=PROBES, missing_mask=np.zeros(3, bool), common_size=5)
    assert b"format of the node's training data" in runtime(encode(request))
    assert len(run_job([runtime], PROBES).labels) == len(PROBES)


def test_nodes_in_one_process_encode_probes_once():
    batch_sizes = []

    def scale_pixels(images):
        batch_sizes.append(len(images))
        return images / 255

    runtimes = [create_runtime(f"n{label}", load_digit_images(label), label, Owner(scale_pixels)) for label in range(3)]
    run_job(runtimes)
    batch_sizes.clear()
    for label in (1, 2):
        assert set(run_job(runtimes, load_digit_images(label, slice(5)), config=None).labels) == {label}
    assert batch_sizes == [5, 5]


def test_feature_cache_is_cleared_between_jobs():
    column_step = 1

    def encode_pixels(images):
        return images[:, :, ::column_step] / 255

    def compute_errors():
        runtime = create_runtime("a", load_digit_images(4), 4, Owner(encode_pixels))
        return run_job([runtime], load_digit_images(4, slice(5))).errors

    expected_errors = compute_errors()
    column_step = -1
    np.testing.assert_allclose(compute_errors(), expected_errors, atol=0.2)


def test_custom_decoder_is_fitted_and_stored():
    owner = Owner(decoder=NearestCentroidDecoder())
    runtimes = [create_runtime(f"n{label}", generate_blobs(label), label, owner) for label in range(3)]
    assert run_job(runtimes, PROBES, OnocConfig(decoder="subspace")).labels.tolist() == LABELS
    assert set(runtimes[0].node.models[0].fitted.arrays) == {"centroids"}


@pytest.mark.parametrize("dtype", [str, bytes, object])
def test_labels_that_differ_only_in_case_are_refused(dtype, caplog):
    x = np.vstack([generate_blobs(0), generate_blobs(1)])
    runtime = create_runtime("a", x, np.repeat(["Cat", "cat"], 40).astype(dtype))
    with pytest.raises(UserError, match="`a` cannot use its data"):
        run_job([runtime])
    assert "'Cat', 'cat' differ only in letter case" in caplog.text


def test_label_that_differs_from_stored_label_only_in_case_is_refused():
    identity = NodeIdentity("a")
    OnocNode(identity, lambda: (generate_blobs(0), "Cat")).fit()
    with pytest.raises(UserError, match="has the class 'Cat', and the data has 'cat'"):
        OnocNode(identity, lambda: (generate_blobs(1), "cat")).fit(overwrite=True)


def test_refit_during_job_fails_query():
    runtime = create_runtime("a", generate_blobs(0), 0)
    run_job([runtime])

    def refit_before_query(request):
        if has_type(request, PlaintextQueryRequest):
            snapshot = runtime.save_snapshot()
            OnocNode(runtime.identity, lambda: (generate_blobs(1), 0)).fit(overwrite=True)
            runtime.restore_snapshot(snapshot)  # As if a new process handled the query.
        return runtime(request)

    with pytest.raises(UserError, match="A model is missing from the node's store"):
        run_job([refit_before_query], PROBES, config=None)


def test_read_only_store_is_accepted_when_nothing_needs_fitting():
    trained = create_runtime("node-0", generate_blobs(0), 0, Owner(max_probes=math.inf))
    untrained = create_runtime("node-1", generate_blobs(1), 1)
    run_job([trained])
    store = trained.identity.store
    store.serialized_records = ReadOnlyRecords(store.serialized_records)
    assert run_job([trained, untrained], PROBES[:10]).labels.tolist() == LABELS[:10]
    assert trained.node.fit() == []


def test_replace_models_refits_stored_class(tmp_path):
    probes = generate_blobs(1)
    first = run_job([create_replacing_runtime(tmp_path, generate_blobs(0), "flu")], probes)
    second = run_job([create_replacing_runtime(tmp_path, generate_blobs(1), "flu")], probes)
    assert second.errors.mean() < first.errors.mean() - 5


def test_replace_models_refuses_to_delete_other_classes(tmp_path):
    run_job([create_replacing_runtime(tmp_path, generate_blobs(0), "flu")])
    with pytest.raises(UserError, match="has models of other classes"):
        run_job([create_replacing_runtime(tmp_path, generate_blobs(2), "fraud")])
