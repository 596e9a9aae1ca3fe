"""Sample stores of each format. Never regenerate them: later versions must read them as they are."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from flower_base.node.identity import NodeIdentity
from flower_base.server.session import Session
from flower_base.storage.pinned_keys import PinnedKeyStore
from flower_base.storage.store import Store
from flower_base.transport.local import LocalTransport
from flower_dmlp.node.gossip.trained_model import GossipModel
from flower_dmlp.server.coordinator import Coordinator
from flower_dmlp.server.predictor import create_prediction_spec
from flower_dmlp.server.records import load_training_record
from tests.dmlp.federation import make_node, predict_rows

ROW_INDEX = np.arange(120)
WORDS = np.array(["late", "paid", "moved", "called", "new", "card", "loan"])
COLUMNS = {
    "a": pd.DataFrame({"amount": np.where(ROW_INDEX % 11, 1 << ROW_INDEX % 17, np.nan), "plan": WORDS[ROW_INDEX % 3]}),
    "b": pd.DataFrame(
        {
            "since": pd.Timestamp("2020-01-01") + pd.to_timedelta(ROW_INDEX * 31 % 500, "D"),
            "note": [f"{WORDS[row % 7]} {WORDS[row % 5]} {row}" for row in ROW_INDEX],
        }
    ),
}
LABELS = np.array(["low", "mid", "high"])[(ROW_INDEX % 3 + (ROW_INDEX % 7 > 4)) % 3]


def copy_sample(name, tmp_path):
    return shutil.copytree(Path(__file__).with_name(name), tmp_path / name)


def load_identity(name, directory):
    return NodeIdentity(name, Store(directory / name))


def run_job(job_spec, directory):
    nodes = [
        make_node(name, (x, LABELS), x[:5], identity=load_identity(name, directory), max_joint_units=2)
        for name, x in COLUMNS.items()
    ]
    pinned_keys = PinnedKeyStore(Store(directory / "server"))
    return Session(job_spec, LocalTransport(nodes), join_timeout=0, pinned_keys=pinned_keys).run()


def assert_recorded_predictions(prediction, directory):
    expected = json.loads((directory / "predictions.json").read_text())
    assert prediction.classes == expected["classes"]
    np.testing.assert_allclose(prediction.values, expected["values"], atol=1e-5)


@pytest.fixture(params=["format_1", "format_2", "format_3", "format_4"])
def directory(tmp_path, request):
    return copy_sample(request.param, tmp_path)


def test_stored_model_gives_recorded_predictions(directory):
    training = load_training_record(Store(directory / "server"))
    assert_recorded_predictions(run_job(create_prediction_spec(training), directory), directory)


def test_unfinished_run_resumes_from_stored_round(directory):
    store = Store(directory / "server")
    stored = load_training_record(store)
    original_config = stored.config.model_copy(update={"patience": None})
    resumed = run_job(Coordinator(original_config, store=store, resume=True).create_job_spec(), directory)
    assert resumed.history[:2] == stored.history[:2]
    assert resumed.rounds > stored.rounds


def test_stored_model_keeps_column_formats(directory):
    model_id = load_training_record(Store(directory / "server")).model_id
    schema = GossipModel.load(load_identity("a", directory), model_id).schema
    number_format = "number in kg, decimal comma" if directory.name == "format_2" else "number"
    assert [column.describe() for column in schema.values()] == [number_format, "text"]


@pytest.mark.parametrize("sample", ["format_1_randomized", "format_2_blind"])
def test_stored_model_with_private_labels_gives_recorded_predictions(sample, tmp_path):
    directory = copy_sample(sample, tmp_path)
    tables = {"a": COLUMNS["a"], "b": pd.DataFrame({"word": WORDS[ROW_INDEX % 7]})}
    nodes = [
        make_node(
            name, None, (x[:5], None, list("vwxyz")), identity=load_identity(name, directory), share_predictions=True
        )
        for name, x in tables.items()
    ]
    assert_recorded_predictions(predict_rows(load_training_record(Store(directory / "server")), nodes), directory)
