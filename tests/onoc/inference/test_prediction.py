import numpy as np
import pytest

from flower_base.evaluation.calibration import Calibration
from flower_onoc.config import OnocConfig
from flower_onoc.inference.ensemble import ClassIndex
from flower_onoc.inference.pooling import pool_errors
from flower_onoc.inference.prediction import Prediction
from flower_onoc.models.decoder_profiles import get_decoder_profile
from flower_onoc.models.holdout import HoldoutStatistics
from tests.onoc.federation import create_blob_runtimes, generate_blob_probes, generate_blobs, run_job


def test_prediction_matches_manual_calculation():
    shard_labels = ["dog", "cat", "Cat", "ant"]
    shard_errors = np.array([[1.0, 5, 3, 2], [4, 9, 0.5, 6], [2, 7, 8, 2]])
    classes = ClassIndex(shard_labels)
    profile = get_decoder_profile("convolutional", OnocConfig(), 0, is_encrypted=False)
    errors = pool_errors(shard_errors, classes.get_indices(shard_labels), [9, 20, 5, 9], 3, profile).errors
    assert classes.labels.tolist() == ["Cat", "ant", "dog"]
    assert errors.round(6).tolist() == [[3, 2, 1], [0.5, 6, 4], [7, 2, 2]]

    probabilities = Calibration(1 / np.log(2)).compute_probabilities(errors)
    prediction = Prediction(classes.labels, errors, probabilities, np.array([-1, -1, 1]), np.full(3, "", object))
    assert prediction.labels.tolist() == ["dog", "Cat", "ant"]  # The tie goes to the first label.
    assert prediction.ranked[0].tolist() == ["dog", "ant", "Cat"]
    assert prediction.confidence[0] == pytest.approx(4 / 7)
    assert prediction.frame()["prediction"].tolist() == ["dog", "Cat", "unknown"]


def test_numeric_labels_sort_as_numbers():
    assert ClassIndex([10, 9]).labels.tolist() == [9, 10]


def test_numeric_label_matches_its_text():
    assert ClassIndex([3, "3", "x"]).labels.tolist() == ["3", "x"]


def test_calibration_recovers_known_bias_and_temperature():
    rng = np.random.default_rng(0)
    errors = rng.normal(size=(4000, 3))
    expected = Calibration(0.5, np.array([1.0, 0, -1]))
    labels = (expected.compute_probabilities(errors).cumsum(axis=1) < rng.random((4000, 1))).sum(axis=1)
    fitted = Calibration(2.0).fit(errors, labels)
    assert fitted.temperature == pytest.approx(0.5, abs=0.05)
    np.testing.assert_allclose(fitted.bias, expected.bias, atol=0.1)


class TestRejection:
    @pytest.fixture(scope="class")
    @classmethod
    def runtimes(cls):
        return create_blob_runtimes(3, size=600)

    @pytest.mark.parametrize("rate", [0.05, 0.2])
    def test_known_classes_are_rejected_at_requested_rate(self, runtimes, rate):
        probes, _ = generate_blob_probes(500)
        assert run_job(runtimes, probes, reject=rate).unknown.mean() == pytest.approx(rate, rel=0.5)

    @pytest.mark.parametrize("rate", [0.05, 0.2])
    def test_unseen_class_is_rejected(self, runtimes, rate):
        assert run_job(runtimes, generate_blobs(3), reject=rate).unknown.all()

    def test_nothing_is_rejected_without_rate(self, runtimes):
        assert not run_job(runtimes, generate_blobs(3)).unknown.any()


def test_rejection_threshold_extrapolates_beyond_holdout_errors():
    holdout = HoldoutStatistics(np.arange(9.0), np.empty(0), np.empty(0))
    assert holdout.compute_rejection_threshold(0.2) == pytest.approx(7)
    assert holdout.compute_rejection_threshold(0.1) == pytest.approx(8)
    assert holdout.compute_rejection_threshold(0.001) > holdout.compute_rejection_threshold(0.01) > 8


def test_size_offset_follows_learning_curve():
    holdout = HoldoutStatistics(np.zeros(2), np.array([10, 100, 1000]), np.array([3.0, 2.0, 1.5]))
    assert holdout.compute_size_offset(1000, 1000) == 0
    assert holdout.compute_size_offset(1000, 100) == pytest.approx(0.8 * 0.5)
    assert holdout.compute_size_offset(1000, 2000) < 0
