"""The commands `models`, `use` and `remove`."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from flower_base.errors import UserError
from flower_base.storage.store import Store
from flower_dmlp.cli import commands
from flower_dmlp.config import DmlpConfig
from flower_dmlp.server.records import load_training_record
from tests.dmlp.encrypted_federation import TWO_ROUND_CONFIG, create_encrypted_nodes
from tests.dmlp.federation import predict_rows, train_model


@pytest.fixture
def list_models(capsys):
    def run_command(directory):
        capsys.readouterr()
        commands.list_models(directory, as_json=True)
        return json.loads(capsys.readouterr().out)

    return run_command


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """An encrypted model and a later gossip model of nodes a and b. The coordinator shares the store of a."""
    directory = tmp_path_factory.mktemp("stores")
    store = Store(directory / "a")
    nodes = create_encrypted_nodes(directory=directory)
    encrypted = train_model(nodes, TWO_ROUND_CONFIG, store=store)
    encrypted_values = predict_rows(encrypted, nodes).values
    nodes = create_encrypted_nodes(directory=directory, share_labels_with=["b"], accept_labels_from=["a"])
    gossip = train_model(nodes, TWO_ROUND_CONFIG, store=store, overwrite=True, alone=True)
    return SimpleNamespace(directory=directory, encrypted=encrypted, gossip=gossip, encrypted_values=encrypted_values)


@pytest.fixture
def stores(trained, tmp_path):
    """A copy of the trained stores that a test may change."""
    return shutil.copytree(trained.directory, tmp_path / "stores")


def test_coordinator_lists_all_models_with_scores(trained, stores, list_models):
    versions = list_models(stores / "a")
    assert [(version["id"], version["about"], version["current"]) for version in versions] == [
        (trained.encrypted.model_id, "blind partners", False),
        (trained.gossip.model_id, "gossip", True),
    ]
    assert all(version["parties"] == ["a", "b"] and version["scores"]["auc"] > 0.8 for version in versions)


def test_node_without_labels_lists_models_without_scores(stores, list_models):
    assert [(version["parties"], version["scores"]) for version in list_models(stores / "b")] == [(["a", "b"], {})] * 2


def test_earlier_model_still_predicts(trained, stores):
    training = load_training_record(Store(stores / "a"), trained.encrypted.model_id)
    prediction = predict_rows(training, create_encrypted_nodes(directory=stores))
    np.testing.assert_array_equal(prediction.values, trained.encrypted_values)


def test_use_makes_earlier_model_current(trained, stores, list_models):
    commands.use_model(stores / "a", trained.encrypted.model_id)
    assert load_training_record(Store(stores / "a")) == trained.encrypted
    assert [version["current"] for version in list_models(stores / "a")] == [True, False]


def test_remove_rejects_current_model_while_others_exist(trained, stores):
    with pytest.raises(UserError, match="First `use` another"):
        commands.remove_model(stores / "a", trained.gossip.model_id)


def test_use_rejects_removed_model(trained, stores):
    commands.use_model(stores / "a", trained.encrypted.model_id)
    commands.remove_model(stores / "a", trained.gossip.model_id)
    with pytest.raises(UserError, match=f"no model .*: {trained.encrypted.model_id}.$"):
        commands.use_model(stores / "a", trained.gossip.model_id)


def test_prediction_fails_after_node_removes_model(trained, stores):
    commands.remove_model(stores / "b", trained.encrypted.model_id)
    with pytest.raises(UserError, match=f"b: .* holds no part of model {trained.encrypted.model_id}"):
        predict_rows(trained.encrypted, create_encrypted_nodes(directory=stores))


def test_removing_all_models_leaves_no_records(trained, stores, list_models):
    commands.use_model(stores / "a", trained.encrypted.model_id)
    commands.remove_model(stores / "a", trained.gossip.model_id)
    commands.remove_model(stores / "a", trained.encrypted.model_id)
    store = Store(stores / "a")
    assert list_models(stores / "a") == store.list_names("model") == store.list_names("training") == []


def test_format_1_model_is_archived_by_new_training(tmp_path, list_models):
    directory = shutil.copytree(Path(__file__).parents[1] / "format_1/server", tmp_path / "server")
    store = Store(directory)
    (old_version,) = list_models(directory)
    old_record = load_training_record(store)
    train_model(create_encrypted_nodes("xy"), DmlpConfig(max_rounds=1), store=store, overwrite=True)
    assert list_models(directory)[0] == old_version | {"current": False}
    assert load_training_record(store, old_version["id"]).history == old_record.history


def test_models_rejects_nonexistent_store(tmp_path):
    with pytest.raises(UserError, match="There is no store"):
        commands.list_models(tmp_path / "nonexistent")
