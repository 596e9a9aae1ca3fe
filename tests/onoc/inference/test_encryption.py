import logging
from copy import copy
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

from flower_base.errors import UserError
from flower_base.protocol.serialization import decode
from flower_onoc import OnocClassifier, OnocConfig, Owner
from flower_onoc.inference import encryption, querier
from flower_onoc.messages import EncryptedQueryRequest
from flower_onoc.models import subspace
from flower_onoc.models.subspace_decoders import SubspaceDecoder
from tests.onoc.federation import TINY_CONFIG, create_runtime, generate_blobs, load_digit_images, run_job

PROBES = np.vstack([load_digit_images(label, slice(100, 103)) for label in range(3)])
LABELS = np.arange(3).repeat(3)
SUBSPACE_CONFIG = OnocConfig(decoder="subspace")


@pytest.fixture(scope="module")
def runtimes():
    runtimes = [
        create_runtime("a", np.vstack([load_digit_images(0), load_digit_images(1, slice(90))]), [0] * 40 + [1] * 90),
        create_runtime("b", load_digit_images(2, slice(6)), 2),
    ]
    with patch.object(subspace, "_WITHIN_CLUSTER_SAMPLES", 80):  # One class then stores a within-cluster covariance.
        run_job(runtimes)
    return runtimes


def test_encrypted_errors_equal_rounded_errors_for_any_chunk_size(runtimes, monkeypatch):
    rounded = run_job(runtimes, PROBES, config=None, query_mode="rounded", reject=0.1)
    assert (rounded.labels == LABELS)[:6].all()
    monkeypatch.setattr(encryption, "MAX_QUERY_BYTES", 2**21)
    encrypted = run_job(runtimes, PROBES, config=None, query_mode="hidden", reject=0.1)
    np.testing.assert_array_equal(encrypted.errors, rounded.errors)
    np.testing.assert_array_equal(encrypted.novelty, rounded.novelty)


def test_unencrypted_fields_of_request_do_not_depend_on_probes(runtimes):
    def capture_requests(probes):
        requests = []

        def record_request(request):
            requests.append(request)
            return runtimes[0](request)

        run_job([record_request, runtimes[1]], probes, config=None, query_mode="hidden")
        _, query = requests
        return list(map(len, requests)), decode(query, [EncryptedQueryRequest])

    first_sizes, first_query = capture_requests(PROBES[:2])
    second_sizes, second_query = capture_requests(np.full((2, 90, 70, 3), 255, np.uint8))
    random_fields = {"public_key", "blocks"}
    assert first_sizes == second_sizes
    assert first_query.model_dump(exclude=random_fields) == second_query.model_dump(exclude=random_fields)
    assert first_query.plaintext is None
    assert first_query.public_key != second_query.public_key


@pytest.mark.parametrize(
    ("x", "config", "owner", "message"),
    [
        (generate_blobs(0), TINY_CONFIG, None, "decoder=mixture"),
        (generate_blobs(0), TINY_CONFIG, Owner(reference=generate_blobs(1)), "decoder=subspace"),
        (load_digit_images(0), OnocConfig(preset="paper"), None, "the paper's decoder"),
        (load_digit_images(0), TINY_CONFIG, Owner(decoder=SubspaceDecoder(3)), "a custom decoder"),
        (load_digit_images(0), TINY_CONFIG, Owner(encoder=np.asarray), "the nodes' encoder is asarray"),
    ],
)
def test_unsupported_model_fails_before_training(x, config, owner, message):
    runtime = create_runtime("a", x, 0, owner)
    with pytest.raises(UserError, match=f"{message}.*--open-probes"):
        run_job([runtime], x, config, query_mode="hidden")
    assert not runtime.identity.store.list_names("onoc")


def predict_shifted_blobs(probes, shift):
    runtimes = [create_runtime(str(label), np.tile(generate_blobs(label), 5) + shift, label) for label in range(2)]
    return run_job(runtimes, np.tile(probes, 5) + shift, SUBSPACE_CONFIG, query_mode="hidden", reject=0.05)


def test_features_too_far_from_zero_to_quantize_are_refused():
    with pytest.raises(UserError, match="too far from zero"):
        predict_shifted_blobs(generate_blobs(0, 1), shift=1e4)


def test_distant_probe_is_rejected_without_overflow():
    assert predict_shifted_blobs(np.outer([-1e6, -300, -40], np.ones(4)), shift=0).unknown.all()


def generate_ring_table(label, row_count=500, seed=0):
    angles = np.random.default_rng([label, seed]).random(row_count) * 7
    radius = 1 + 2 * label
    wards = np.resize(["east", "west"], row_count)
    return pd.DataFrame({"x": 1e3 * np.cos(angles) * radius, "y": np.sin(angles) * radius, "ward": wards})


class TestKernelDecoder:
    OWNER = Owner(reference=pd.concat([generate_ring_table(label, 20, seed=5) for label in range(2)]))
    PROBES = pd.concat([generate_ring_table(label, 10, seed=1) for label in range(2)])

    @pytest.fixture(scope="class")
    @classmethod
    def runtimes(cls):
        runtimes = [create_runtime(str(label), generate_ring_table(label), label, cls.OWNER) for label in range(2)]
        run_job(runtimes, config=OnocConfig(decoder="kernel"))
        return runtimes

    @pytest.mark.parametrize("query_mode", ["open", "hidden"])
    def test_rings_are_classified(self, runtimes, query_mode):
        prediction = run_job(runtimes, self.PROBES, config=None, query_mode=query_mode, owner=self.OWNER)
        assert prediction.labels.tolist() == [0] * 10 + [1] * 10

    def test_blank_probe_is_unknown(self, runtimes):
        probes = pd.DataFrame({"x": [np.nan], "y": np.nan, "ward": "new"})
        assert run_job(runtimes, probes, config=None, query_mode="rounded", owner=self.OWNER).unknown.all()

    def test_empty_column_is_refused(self, runtimes):
        with pytest.raises(UserError, match="'x', most values are missing"):
            run_job(runtimes, self.PROBES.assign(x=np.nan), config=None, query_mode="rounded", owner=self.OWNER)


class TestUnbalancedClasses:
    PROBES = np.vstack([load_digit_images(label, slice(125, 170)) for label in range(4)])
    LABELS = np.arange(4).repeat(45)

    @pytest.fixture(scope="class")
    @classmethod
    def classifier(cls):
        class_sizes = [120, 15, 120, 15]
        x = np.vstack([load_digit_images(label, slice(size)) for label, size in enumerate(class_sizes)])
        return OnocClassifier(probes="rounded").fit(x, np.repeat(range(4), class_sizes))

    def test_accuracy_is_close_to_plaintext(self, classifier):
        plaintext_accuracy = copy(classifier).set_params(probes="open").score(self.PROBES, self.LABELS)
        assert classifier.score(self.PROBES, self.LABELS) > plaintext_accuracy - 0.06

    def test_rejection_separates_unseen_class(self, classifier):
        assert classifier.vote(load_digit_images(4), reject=0.1).unknown.mean() > 0.8
        assert classifier.vote(self.PROBES, reject=0.1).unknown.mean() < 0.35

    def test_calibrated_confidence_matches_accuracy(self, classifier):
        prediction = classifier.vote(self.PROBES[::2], labelled=(self.PROBES[1::2], self.LABELS[1::2]))
        accuracy = (prediction.labels == self.LABELS[::2]).mean()
        assert prediction.confidence.mean() == pytest.approx(accuracy, abs=0.06)


def test_short_job_logs_no_warning(runtimes, caplog):
    run_job(runtimes, PROBES[:1], config=None, query_mode="hidden")
    assert not caplog.text


def test_slow_job_logs_duration_and_alternative(runtimes, monkeypatch, caplog):
    monkeypatch.setattr(querier, "_SLOW_JOB_SECONDS", 0)
    with caplog.at_level(logging.WARNING):
        run_job(runtimes, PROBES[:1], config=None, query_mode="hidden")
    assert "will take about 0 min. For a faster job, pass --open-probes" in caplog.text


def predict_with_renamed_column(other_name):
    """Predict probes of class 0, where the node of class 1 spells the column `aa` as `other_name`."""
    runtimes = [
        create_runtime(str(label), pd.DataFrame(generate_blobs(label), columns=[name, "ab", "c", "d"]), label)
        for label, name in enumerate(["aa", other_name])
    ]
    probes = pd.DataFrame(generate_blobs(0, 2), columns=["aa", "ab", "c", "d"])
    return run_job(runtimes, probes, SUBSPACE_CONFIG, query_mode="rounded")


def test_column_spellings_with_same_order_are_accepted():
    assert predict_with_renamed_column("AA").labels.tolist() == [0, 0]


def test_column_spellings_with_different_order_are_refused():
    with pytest.raises(UserError, match="different column orders"):
        predict_with_renamed_column("a_a")
