"""Stores of the encrypted mode and of local baselines. Never regenerate these samples."""

import json
import shutil
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from flower_base.node.identity import NodeIdentity
from flower_base.storage import query_budget
from flower_base.storage.store import Store
from flower_dmlp.config import DmlpConfig
from flower_dmlp.node.encrypted.passive_party.budgets import load_budgets
from flower_dmlp.node.gossip.local_baseline import predict_local_baseline
from flower_dmlp.server.records import load_training_record
from tests.dmlp.federation import make_node, predict_rows, train_model

ROW_INDEX = np.arange(400)
IDS = np.array([f"{index:05d}" for index in ROW_INDEX])
COLUMNS = {
    "a": pd.DataFrame({"amount": ROW_INDEX * 37 % 101, "age": ROW_INDEX * 11 % 53}),
    "b": pd.DataFrame({"plan": np.array(["basic", "plus", "pro"])[ROW_INDEX % 3]}),
}
IS_POSITIVE = (COLUMNS["a"]["amount"] // 13 % 2 == 1) & (COLUMNS["a"]["age"] > 9)
LABELS = np.where(IS_POSITIVE | (ROW_INDEX % 6 == 0), "bad", "good")
PREDICTED_ROW_COUNT = 8


def copy_sample(name, tmp_path):
    return shutil.copytree(Path(__file__).with_name(name), tmp_path / name)


def create_nodes(directory, **owner_options):
    predicted = slice(PREDICTED_ROW_COUNT)
    return [
        make_node(
            name,
            (x, LABELS if name == "a" else None, IDS),
            (x[predicted], None, IDS[predicted]),
            identity=NodeIdentity(name, Store(directory / name)),
            share_predictions=True,
            **owner_options,
        )
        for name, x in COLUMNS.items()
    ]


def assert_recorded_predictions(prediction, directory, tolerance):
    expected = json.loads((directory / "predictions.json").read_text())
    assert prediction.classes == expected["classes"]
    np.testing.assert_allclose(prediction.values, expected["values"], atol=tolerance)


@pytest.mark.parametrize("sample", ["format_3_blind", "format_4_blind"])
def test_stored_model_gives_recorded_predictions(tmp_path, sample):
    directory = copy_sample(sample, tmp_path)
    prediction = predict_rows(load_training_record(Store(directory / "server")), create_nodes(directory))
    assert_recorded_predictions(prediction, directory, tolerance=1e-5)


@pytest.mark.parametrize(("version", "score_noise"), [(3, 0), (4, 0.05)])
def test_unfinished_run_resumes_to_recorded_predictions(tmp_path, version, score_noise):
    directory = copy_sample(f"format_{version}_blind_unfinished", tmp_path)
    nodes = create_nodes(directory, score_noise=score_noise)
    rounds = []
    training = train_model(nodes, None, rounds.append, store=Store(directory / "server"), resume=True)
    assert "Aligning rows" not in {round_.activity for round_ in rounds}
    assert_recorded_predictions(predict_rows(training, nodes), directory, tolerance=1e-3)


def test_unfinished_run_of_format_3_resumes_with_noise(tmp_path):
    directory = copy_sample("format_3_blind_unfinished", tmp_path)
    nodes = create_nodes(directory)
    prediction = predict_rows(train_model(nodes, None, store=Store(directory / "server"), resume=True), nodes)
    expected = json.loads((directory / "predictions.json").read_text())["values"]
    assert 1e-3 < np.abs(prediction.values - expected).max() < 0.15


def test_stored_budgets_keep_their_charges(monkeypatch):
    monkeypatch.setattr(query_budget, "get_today", lambda: date(2027, 1, 20))
    budgets = load_budgets(Store(Path(__file__).with_name("format_4_blind") / "b"))
    assert [(budget.name, budget.spent) for budget in budgets] == [("values", 3), ("ids", 408)]


def test_undated_counters_are_shown_and_not_counted(tmp_path):
    directory = copy_sample("format_3_blind", tmp_path)
    train_model(create_nodes(directory, max_values=1, max_ids=400), DmlpConfig(max_rounds=1))
    budgets = load_budgets(Store(directory / "b"))
    assert [(budget.name, budget.spent, budget.undated) for budget in budgets] == [("values", 1, 3), ("ids", 400, 408)]


@pytest.mark.parametrize("model_type", ["network", "trees"])
def test_stored_local_baseline_gives_recorded_predictions(model_type):
    directory = Path(__file__).with_name("format_3_alone")
    expected = json.loads((directory / "predictions.json").read_text())[model_type]
    x = COLUMNS["a"][:PREDICTED_ROW_COUNT]
    values = predict_local_baseline(Store(directory), expected["model_id"], DmlpConfig(), 2, x)
    np.testing.assert_allclose(values, expected["values"], atol=1e-5)
