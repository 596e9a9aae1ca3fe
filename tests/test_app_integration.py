"""Integration with an existing Flower app: its loaders, test data, metrics and mods."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Error, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import LocalDpMod
from flwr.serverapp.strategy import Strategy
from torch.utils.data import DataLoader, TensorDataset

import flower_dmlp
import flower_onoc
from flower_base.errors import UserError
from flower_base.protocol.serialization import decode, has_type
from flower_base.transport import client_app
from flower_dmlp import DmlpConfig, DmlpStrategy
from flower_dmlp.messages import MaskedOutputsReply
from flower_onoc import OnocStrategy
from flower_onoc.inference import encryption
from flower_onoc.messages import EvaluateReply
from sim.transports.grids import LocalGrid
from tests.dmlp.federation import make_table
from tests.onoc.federation import TINY_CONFIG, generate_blobs, load_digit_images

EXPECTED_DIGIT_METRICS = {"accuracy": 11 / 12, "loss": pytest.approx(1 / 12), "num-examples": 12}
LOCAL_DP_MOD = LocalDpMod(1.0, 1.0, 1.0, 1e-5)


class RecordingApp:
    """Calls `app`, and keeps its replies."""

    def __init__(self, app):
        self.app = app
        self.replies = []

    def __call__(self, message, context):
        reply = self.app(message, context)
        self.replies.append(reply)
        return reply

    def get_encoded_replies(self, method):
        return [reply.content["config"][method] for reply in self.replies]


def get_index(context):
    return context.node_config["partition-id"]


def create_image_loader(images, labels, pixel_offset=0):
    dataset = TensorDataset(torch.tensor(images)[:, None] / 255 - pixel_offset, torch.tensor(labels))
    return DataLoader(dataset, batch_size=16, shuffle=True)


def load_training_digits(context, pixel_offset=0):
    label = get_index(context)
    return create_image_loader(load_digit_images(label), [label] * 40, pixel_offset)


def load_test_digits(context):
    """Return three images of each class at node 0, one of them mislabelled; one of each at node 1; none at node 2."""
    class_size = (3, 1, 0)[get_index(context)]
    images = np.vstack([load_digit_images(label, slice(50, 50 + class_size)) for label in range(3)])
    labels = np.arange(3).repeat(class_size) + (np.arange(3 * class_size) == 4)
    return create_image_loader(images, labels) if class_size else (images, labels)


def load_blobs(context):
    return generate_blobs(get_index(context)), get_index(context)


@pytest.fixture(scope="module")
def onoc_evaluation():
    """An ON-OC job that tests on the nodes with encrypted probes, as if each message reached a new process."""
    app = ClientApp()
    flower_onoc.register(app, load_training_digits, load_test=load_test_digits)

    def handle_without_cache(message, context):
        client_app._runtime_cache.clear()
        return app(message, context)

    recording_app = RecordingApp(handle_without_cache)
    metric_calls = []
    strategy = OnocStrategy(TINY_CONFIG, 3, on_metrics=lambda *call: metric_calls.append(call))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(encryption, "MAX_QUERY_BYTES", 2**20)
        result = Strategy.start(strategy, LocalGrid(recording_app, 3), ArrayRecord(), num_rounds=1)
    return SimpleNamespace(result=result, metric_calls=metric_calls, replies=recording_app.get_encoded_replies("onoc"))


def test_onoc_reports_training_and_test_metrics_to_flower(onoc_evaluation):
    assert dict(onoc_evaluation.result.train_metrics_clientapp[1]) == {"classes": 3, "num-examples": 120}
    assert dict(onoc_evaluation.result.evaluate_metrics_clientapp[1]) == EXPECTED_DIGIT_METRICS


def test_onoc_passes_prefixed_test_metrics_to_on_metrics(onoc_evaluation):
    expected = {f"test_{name}": value for name, value in EXPECTED_DIGIT_METRICS.items()}
    assert onoc_evaluation.metric_calls[1] == (1, expected)


def test_onoc_nodes_report_only_total_counts_of_multi_batch_test(onoc_evaluation):
    replies = [decode(reply, [EvaluateReply]) for reply in onoc_evaluation.replies[6:]]  # After the training.
    assert len(replies) > 9
    assert {(reply.row_count, reply.correct_count) for reply in replies} == {(0, 0), (9, 8), (3, 3)}


def evaluate_table_model(owner):
    test_rows = np.vstack([generate_blobs(0, 5, 1), generate_blobs(1, 5, 1)])
    app = ClientApp()
    flower_onoc.register(app, load_blobs, owner, load_test=lambda context: (test_rows, [0] * 5 + [1] * 5))
    return OnocStrategy().start(LocalGrid(app, 2)).evaluate_metrics_clientapp[1]


def test_onoc_does_not_send_plaintext_test_rows_by_default():
    with pytest.raises(UserError, match="open_probes=True"):
        evaluate_table_model(owner=None)


def test_onoc_sends_plaintext_test_rows_if_owner_allows():
    assert evaluate_table_model(flower_onoc.Owner(open_probes=True))["accuracy"] == 1


def test_error_for_normalized_pixels_names_node_and_remedy():
    app = ClientApp()
    flower_onoc.register(app, lambda context: load_training_digits(context, pixel_offset=get_index(context) / 2))
    with pytest.raises(UserError, match=r"node-1: .*[Pp]ixel.*Normalize"):
        OnocStrategy(TINY_CONFIG).start(LocalGrid(app, 2))


@pytest.mark.parametrize("num_rounds", [None, 2])
@pytest.mark.parametrize("label_recipients", [[], ["node-1"]], ids=["encrypted", "gossip"])
def test_dmlp_reports_round_and_test_metrics_with_shuffled_loaders(label_recipients, num_rounds):
    def load_columns(seed, context):
        x, y = map(torch.tensor, make_table(seed=seed))
        columns = x[:, get_index(context) :: 2]
        dataset = TensorDataset(columns, y) if get_index(context) == 0 else TensorDataset(columns)
        return DataLoader(dataset, batch_size=32, shuffle=True)

    app = ClientApp()
    owner = flower_dmlp.Owner(label_recipients, accept_labels_from=["node-0"])
    flower_dmlp.register(app, partial(load_columns, 0), owner=owner, load_test=partial(load_columns, 1))
    metric_calls = []
    strategy = DmlpStrategy(DmlpConfig(max_rounds=3), on_metrics=lambda *call: metric_calls.append(call))
    result = strategy.start(LocalGrid(app, 2), num_rounds=num_rounds)

    (test_metrics,) = result.evaluate_metrics_clientapp.values()
    assert test_metrics["auc"] > 0.93
    assert test_metrics["num-examples"] == 400
    round_count = num_rounds or 3
    assert [round_number for round_number, _ in metric_calls] == [*range(1, round_count + 1), round_count]
    assert all(("loss" in metrics) == bool(label_recipients) for _, metrics in metric_calls[:-1])
    assert {type(value) for _, metrics in metric_calls for value in metrics.values()} == {float}


def test_dmlp_keeps_model_if_evaluation_fails(caplog):
    x, y = make_table()
    app = ClientApp()
    flower_dmlp.register(app, lambda context: (x[:, get_index(context) :: 2], y), load_test=lambda context: x)
    strategy = DmlpStrategy(DmlpConfig(max_rounds=2))
    strategy.start(LocalGrid(app, 2))
    assert strategy.result.rounds == 2
    assert "was not tested" in caplog.text


def test_server_cannot_unmask_predictions_of_gossip_evaluation():
    x, y = make_table()

    def load_columns(context):
        return x[:, get_index(context) :: 3], y

    app = ClientApp()
    flower_dmlp.register(app, load_columns, load_test=load_columns)
    recording_app = RecordingApp(app)
    DmlpStrategy(DmlpConfig(max_rounds=2), 3).start(LocalGrid(recording_app, 3))
    replies = list(recording_app.get_encoded_replies("dmlp"))
    assert has_type(replies[-1], EvaluateReply)
    assert not any(has_type(reply, MaskedOutputsReply) for reply in replies)


def test_app_wide_mod_is_reported_without_waiting():
    app = ClientApp(mods=[LOCAL_DP_MOD])
    flower_onoc.register(app, load_blobs)
    recording_app = RecordingApp(app)
    with pytest.raises(UserError, match=r"(?s)failed on 2.*Put mods on your own.*LocalDpMod"):
        OnocStrategy(join_timeout=1e6).start(LocalGrid(recording_app, 2))
    assert len(recording_app.replies) == 2


def test_mod_on_custom_handler_does_not_affect_job():
    app = ClientApp()
    app.train(mods=[LOCAL_DP_MOD])(lambda message, context: message)
    flower_onoc.register(app, load_blobs)
    assert OnocStrategy().start(LocalGrid(app, 2)).train_metrics_clientapp[1]["classes"] == 2


@pytest.mark.parametrize("code", range(9))
def test_only_delivery_error_codes_count_as_absence_and_retries_are_limited(code):
    recording_app = RecordingApp(lambda message, context: Message(Error(code, "Cause"), reply_to=message))
    expected = "did not join" if code in (3, 4, 5, 8) else f"code {code}.*Cause"
    with pytest.raises(UserError, match=expected):
        OnocStrategy(nodes=1, join_timeout=0.1).start(LocalGrid(recording_app, 1))
    assert len(recording_app.replies) <= 4
