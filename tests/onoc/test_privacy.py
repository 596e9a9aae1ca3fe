import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flower_base.errors import UserError
from flower_base.protocol.messages import HandshakeReply
from flower_base.protocol.serialization import decode, encode
from flower_onoc import OnocConfig, Owner
from flower_onoc.messages import NodeMetadata, PlaintextQueryReply, TrainRequest
from flower_onoc.models.quantizer import fit_constrained_k_means
from tests.onoc.federation import TINY_CONFIG, create_runtime, generate_blobs, load_digit_images, run_job


@given(st.integers(5, 200), st.integers(1, 50), st.integers(5, 9), st.integers(0, 99))
def test_clusters_have_minimum_size_despite_outliers_and_ties(row_count, max_clusters, min_size, seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_cauchy((max(row_count, min_size), 2)).round(seed % 3)
    cluster_sizes = np.bincount(fit_constrained_k_means(x, max_clusters, min_size, rng))
    assert cluster_sizes.min() >= min_size
    assert len(cluster_sizes) == min(max_clusters, len(x) // min_size)


def test_duplicated_sample_does_not_become_centroid():
    duplicated_outlier = np.full((50, 4), 1000.0)
    runtime = create_runtime("a", np.vstack([generate_blobs(0), duplicated_outlier]), 0)
    run_job([runtime], config=OnocConfig(decoder="subspace"))
    arrays = runtime.node.models[0].fitted.arrays
    centroids = arrays["mean"] + arrays["codebook"] @ arrays["basis"].T
    assert centroids.max() < 210  # The outlier has a weight of at most one fifth.


@pytest.mark.parametrize(
    "x",
    [load_digit_images(0, slice(4)), load_digit_images(0, slice(4)).repeat(9, axis=0), generate_blobs(0, 4)],
    ids=["images", "duplicated-images", "rows"],
)
def test_class_with_fewer_than_five_distinct_samples_is_refused(x):
    with pytest.raises(UserError, match="fewer than 5 distinct samples"):
        run_job([create_runtime("a", x, "rare")])


def test_node_can_skip_some_or_all_small_classes():
    owner = Owner(small_classes="skip")
    runtimes = [
        create_runtime("a", generate_blobs(0, 13), [0] * 10 + [1] * 3, owner),
        create_runtime("b", generate_blobs(2, 2), 2, owner),
    ]
    run_job(runtimes)
    assert run_job(runtimes, generate_blobs(1), config=None).classes.tolist() == [0]


def test_owner_cannot_lower_minimum_cluster_size():
    with pytest.raises(UserError, match="`floor` must be at least 5, but is 1"):
        Owner(floor=1)


def test_custom_quantizer_cannot_lower_minimum_cluster_size():
    def assign_singleton_clusters(features, max_clusters, min_size, rng):
        return np.arange(len(features))

    with pytest.raises(UserError, match="at least 5"):
        run_job([create_runtime("a", generate_blobs(0), 0, Owner(quantizer=assign_singleton_clusters))])


@pytest.mark.parametrize("setting", OnocConfig.model_fields)
def test_public_setting_cannot_name_path(setting):
    with pytest.raises(UserError, match="='some/path': Input should be"):
        OnocConfig.parse({setting: "some/path"})


@pytest.mark.parametrize("config", [TINY_CONFIG, OnocConfig(preset="paper", image_size=8, max_epochs=1)])
def test_node_sends_only_metadata_and_one_error_per_probe_and_class(config):
    owner = Owner(allow_paper_decoder=True)
    runtime = create_runtime("a", np.vstack([load_digit_images(0), load_digit_images(1)]), [0] * 40 + [1] * 40, owner)
    replies = []

    def record_reply(request):
        replies.append(runtime(request))
        return replies[-1]

    run_job([record_reply], load_digit_images(2, slice(7)), config)

    reply_types = HandshakeReply, NodeMetadata, PlaintextQueryReply
    handshake, trained_metadata, query_reply = (decode(reply, reply_types) for reply in replies)
    metadata = decode(handshake.metadata, [NodeMetadata])
    assert sorted(metadata.classes) == [(0, 40), (1, 40)]
    assert metadata.columns is None
    assert metadata.component_fingerprints == {}
    assert metadata.config is None
    assert trained_metadata.classes == metadata.classes
    assert query_reply.errors.shape == (7, 2)
    assert query_reply.thresholds is None
    assert sum(map(len, replies)) < 1200


def test_server_cannot_force_refit():
    runtime = create_runtime("a", generate_blobs(0), 0)
    run_job([runtime])
    expected_records = dict(runtime.identity.store.serialized_records)
    run_job([runtime], config=TINY_CONFIG.model_copy(update={"seed": 7}))
    assert b"--overwrite" in runtime(encode(TrainRequest(config=OnocConfig(centroids=2), nodes=["a"])))
    assert runtime.identity.store.serialized_records == expected_records


def test_model_stores_no_rare_category():
    frame = pd.DataFrame({"age": np.arange(40), "name": [f"patient{index}" for index in range(40)], "ward": "east"})
    runtime = create_runtime("a", pd.concat([frame, *[frame[:1]] * 20]), 0)
    run_job([runtime])
    stored_bytes = b"".join(runtime.identity.store.serialized_records.values())
    assert b"east" in stored_bytes
    assert b"patient" not in stored_bytes


def test_larger_clusters_resist_membership_inference():
    members = generate_blobs(0, 200)
    non_members = generate_blobs(0, 2000, seed=1)

    def compute_attack_auc(grain):
        runtime = create_runtime("a", members, 0, Owner(grain=grain))
        errors = run_job([runtime], np.vstack([members, non_members])).errors[:, 0]
        return (errors[:200, None] < errors[200:]).mean()

    assert compute_attack_auc(grain=None) < 0.6
    assert compute_attack_auc(grain=5) > 0.62
