import numpy as np
import pandas as pd
import pytest

from flower_base.errors import UserError
from flower_base.protocol.serialization import encode, has_type
from flower_onoc.inference import querier
from flower_onoc.messages import PlaintextQueryReply, PlaintextQueryRequest
from tests.onoc.federation import (
    create_blob_runtimes,
    create_runtime,
    generate_blob_probes,
    generate_blobs,
    load_digit_images,
    run_job,
)

PROBES, LABELS = generate_blob_probes(5)


@pytest.fixture(scope="module")
def runtimes():
    return create_blob_runtimes()


@pytest.mark.parametrize(
    ("probes", "message"),
    [
        (load_digit_images(0), "probes are images"),
        (PROBES[:, :3], "array of 3 columns"),
        (np.full((2, 4), np.inf), "an infinite"),
    ],
    ids=["images", "too-few-columns", "infinite"],
)
def test_invalid_probes_are_refused(runtimes, probes, message):
    with pytest.raises(UserError, match=message):
        run_job(runtimes, probes)


class TestFailingNode:
    @pytest.fixture(params=[None, encode(PlaintextQueryReply(errors=np.zeros((1, 1))))], ids=["lost", "malformed"])
    def handlers(self, request, runtimes):
        def fail_queries(message):
            return request.param if has_type(message, PlaintextQueryRequest) else runtimes[2](message)

        return [*runtimes[:2], fail_queries]

    def test_job_fails_with_node_name(self, handlers):
        with pytest.raises(UserError, match=r"(?s)--allow-missing.*node-2"):
            run_job(handlers, PROBES)

    def test_allow_missing_predicts_without_node(self, handlers):
        prediction = run_job(handlers, PROBES, allow_missing=True)
        assert prediction.labels[:10].tolist() == LABELS[:10]
        assert (prediction.probabilities[:, 2] == 0).all()
        assert set(prediction.frame()["status"]) == {"ok; missing node-2"}


def test_iterator_of_probes_is_streamed(runtimes, monkeypatch):
    monkeypatch.setattr(querier, "MAX_BATCH_ROWS", 4)
    events = []

    def iter_probes():
        for chunk in (PROBES[:9], PROBES[9:]):
            events.append("read")
            yield chunk

    result = run_job(runtimes, iter_probes(), on_batch=lambda batch: events.append(len(batch.labels)))
    assert events == ["read", 4, 4, 1, "read", 4, 2]
    assert len(result.labels) == 0


def test_batches_are_concatenated_in_order(runtimes, monkeypatch):
    monkeypatch.setattr(querier, "MAX_BATCH_ROWS", 4)
    assert run_job(runtimes, PROBES).labels.tolist() == LABELS


class TestCalibration:
    AMBIGUOUS_PROBES = (generate_blobs(0, 200, seed=1) + generate_blobs(1, 200, seed=1)) / 2

    def test_labelled_probes_shift_predictions(self):
        runtimes = create_blob_runtimes(2)
        uncalibrated = run_job(runtimes, self.AMBIGUOUS_PROBES)
        calibrated = run_job(runtimes, self.AMBIGUOUS_PROBES, labelled=(self.AMBIGUOUS_PROBES, [1] * 200))
        assert (uncalibrated.labels == 1).mean() < 0.8
        assert (calibrated.labels == 1).mean() > 0.95

    def test_unknown_label_is_refused(self, runtimes):
        with pytest.raises(UserError, match="calibration label 7"):
            run_job(runtimes, self.AMBIGUOUS_PROBES, labelled=(self.AMBIGUOUS_PROBES, [7] * 200))


class TestBlankProbes:
    PROBES = pd.DataFrame({"age": [np.nan] * 3 + [6], "ward": [None, "new", "west", "new"]})

    @pytest.fixture(scope="class")
    @classmethod
    def runtimes(cls):
        return [
            create_runtime("a", pd.DataFrame({"age": generate_blobs(0)[:, 0], "ward": "east"}), "a"),
            create_runtime("b", pd.DataFrame({"age": generate_blobs(1)[:, 0], "ward": "west"}), "b"),
        ]

    def test_blank_probe_is_unknown(self, runtimes):
        assert run_job(runtimes, self.PROBES).frame()["prediction"].tolist() == ["unknown", "unknown", "b", "a"]

    def test_input_of_only_blank_probes_is_refused(self, runtimes):
        with pytest.raises(UserError, match="Every probe has only missing values"):
            run_job(runtimes, pd.concat([self.PROBES[:2]] * 5))


def create_ward_table(label, month="May"):
    return pd.DataFrame(generate_blobs(label)[:, :2], columns=["a", "b"]).assign(month=month, ward=f"w{label}")


class TestColumnDrift:
    @pytest.fixture(scope="class")
    @classmethod
    def runtimes(cls):
        return [create_runtime(f"n{label}", create_ward_table(label), label) for label in range(2)]

    def test_new_category_in_uninformative_column_is_accepted(self, runtimes):
        assert set(run_job(runtimes, create_ward_table(1, month="June")).labels) == {1}

    def test_allow_gaps_accepts_empty_column(self, runtimes):
        assert set(run_job(runtimes, create_ward_table(1).assign(a=np.nan), allow_gaps=True).labels) == {1}

    def test_empty_numeric_column_is_refused(self, runtimes):
        with pytest.raises(UserError, match="columns 'a', most values are missing"):
            run_job(runtimes, create_ward_table(1).assign(a=np.nan))

    def test_mostly_empty_text_column_is_refused(self, runtimes):
        with pytest.raises(UserError, match="columns 'ward', most values"):
            run_job(runtimes, create_ward_table(1).assign(ward=[None] * 39 + ["w1"]))

    def test_new_category_in_only_informative_column_is_refused(self):
        noise = pd.DataFrame(np.random.default_rng(0).normal(size=(600, 2)), columns=["a", "b"])
        runtimes = [
            create_runtime(label, noise[offset::3].assign(test=label), label)
            for offset, label in enumerate(["neg", "pos"])
        ]
        with pytest.raises(UserError, match="columns 'test', most values"):
            run_job(runtimes, noise[2::3].assign(test="UNKNOWN"))
