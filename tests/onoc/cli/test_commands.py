"""The commands with which an owner fits and manages a store."""

import json
import signal

import numpy as np
import pandas as pd
import pytest

from flower_base.cli.options import ClientOptions, SettingsOptions
from flower_base.errors import UserError
from flower_base.node.identity import NodeIdentity
from flower_base.storage.store import Store
from flower_onoc.cli.commands import list_models_command, remove_command, run_node_command, use_model_command
from flower_onoc.cli.options import OwnerOptions, TrainingDataOptions
from flower_onoc.messages import PREDICT_PURPOSE
from flower_onoc.node.handler import OnocNode
from flower_onoc.node.model_index import load_current_index
from sim.transports.processes import find_free_port
from tests.onoc.cli.support import create_blob_table, fit_table
from tests.support import wait_until


@pytest.fixture
def table_path(tmp_path):
    create_blob_table("a", "b").to_csv(tmp_path / "rows.csv", index=False)
    return tmp_path / "rows.csv"


@pytest.fixture
def store_directory(tmp_path):
    return tmp_path / "store"


def get_centroid_settings(store_directory):
    """Return the `centroids` setting of each class's current model."""
    store = Store(store_directory)
    return {model.label: model.config.centroids for model in load_current_index(store).load_models(store)}


def count_class_records(store_directory):
    return len(Store(store_directory).list_names("onoc-class"))


def run_node_without_server(store_directory):
    client = ClientOptions(address=f"127.0.0.1:{find_free_port()}", timeout=0)
    run_node_command(
        "a",
        store_directory,
        client,
        data_options=TrainingDataOptions(),
        settings=SettingsOptions(),
        owner_options=OwnerOptions(),
    )


def test_fit_requires_labels(table_path, store_directory):
    with pytest.raises(UserError, match="--label"):
        fit_table(table_path, store_directory, label_column=None)


def test_node_requires_model(store_directory):
    with pytest.raises(UserError, match="has no model"):
        run_node_without_server(store_directory)


class TestRefit:
    @pytest.fixture(autouse=True)
    def fit_first_model(self, table_path, store_directory):
        fit_table(table_path, store_directory, settings=["centroids=2"])

    def test_refit_requires_overwrite(self, table_path, store_directory):
        with pytest.raises(UserError, match="--overwrite"):
            fit_table(table_path, store_directory)

    def test_overwrite_replaces_models(self, table_path, store_directory):
        fit_table(table_path, store_directory, settings=["centroids=3"], overwrite=True)
        assert get_centroid_settings(store_directory) == {"a": 3, "b": 3}

    def test_remove_class_ignores_letter_case(self, store_directory):
        remove_command(store_directory, class_name="B")
        assert get_centroid_settings(store_directory) == {"a": 2}

    def test_added_class_cannot_have_other_settings(self, table_path, store_directory):
        remove_command(store_directory, class_name="b")
        with pytest.raises(UserError, match="centroids 2, not 3"):
            fit_table(table_path, store_directory, settings=["centroids=3"])

    def test_added_class_inherits_stored_settings(self, table_path, store_directory):
        remove_command(store_directory, class_name="b")
        fit_table(table_path, store_directory)
        assert get_centroid_settings(store_directory) == {"a": 2, "b": 2}


class TestModelVersions:
    @pytest.fixture
    def list_models(self, store_directory, capsys):
        def list_field(key):
            capsys.readouterr()
            list_models_command(store_directory, as_json=True)
            return [version[key] for version in json.loads(capsys.readouterr().out)]

        return list_field

    @pytest.fixture(autouse=True)
    def model_ids(self, table_path, store_directory, list_models):
        for centroid_count in (2, 3, 4):
            fit_table(table_path, store_directory, settings=[f"centroids={centroid_count}"], overwrite=True)
        return list_models("id")

    @staticmethod
    def get_served_centroids(store_directory, model_id=None):
        node = OnocNode(NodeIdentity("a", Store(store_directory)), model_id=model_id)
        return node.start_job(b"", PREDICT_PURPOSE).config.centroids

    def test_latest_version_is_current(self, store_directory, list_models):
        assert list_models("current") == [False, False, True]
        assert len(set(list_models("about"))) == 1
        assert self.get_served_centroids(store_directory) == 4

    def test_node_serves_requested_version(self, store_directory, model_ids):
        assert self.get_served_centroids(store_directory, model_ids[0]) == 2

    def test_use_selects_version_and_preserves_order(self, store_directory, model_ids, list_models):
        use_model_command(store_directory, model_ids[1])
        assert self.get_served_centroids(store_directory) == 3
        assert list_models("id") == model_ids

    def test_current_version_cannot_be_removed(self, store_directory, model_ids):
        use_model_command(store_directory, model_ids[1])
        with pytest.raises(UserError, match="is the current model"):
            remove_command(store_directory, model_id=model_ids[1])

    def test_remove_version_deletes_its_records(self, store_directory, model_ids, list_models):
        use_model_command(store_directory, model_ids[1])
        remove_command(store_directory, model_id=model_ids[2])
        assert list_models("id") == model_ids[:2]
        assert count_class_records(store_directory) == 4

    def test_remove_class_deletes_it_from_every_version(self, store_directory, model_ids, list_models):
        use_model_command(store_directory, model_ids[1])
        remove_command(store_directory, class_name="b")
        assert list_models("about") == ["a (40)"] * 3
        assert list_models("current") == [False, True, False]
        assert self.get_served_centroids(store_directory) == 3
        assert count_class_records(store_directory) == 3


def kill_fit_midway(group, table_path, store_directory):
    """Kill a fit of 100 classes after it has written a few, and check that it held the store's lock until then."""
    initial_count = count_class_records(store_directory)
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(60_000, 4)), columns=list("abcd"))
    table.assign(kind=["b", *(f"class {index}" for index in range(99))] * 600).to_csv(table_path, index=False)
    options = "--data", table_path, "--label", "kind", "--store", store_directory, "--overwrite"
    process = group.start("fit", "flower-onoc", "fit", *options)
    wait_until(lambda: count_class_records(store_directory) > initial_count + 2)
    process.send_signal(signal.SIGSTOP)
    with pytest.raises(UserError, match="Another fit is using"):
        remove_command(store_directory, class_name="b")
    process.kill()
    process.wait()


def test_killed_first_fit_leaves_no_model(group, table_path, store_directory):
    kill_fit_midway(group, table_path, store_directory)
    assert load_current_index(Store(store_directory)) is None
    with pytest.raises(UserError, match="has no model"):
        run_node_without_server(store_directory)


def test_killed_refit_preserves_current_models(group, table_path, store_directory):
    store = Store(store_directory)
    fit_table(table_path, store_directory)
    index = load_current_index(store)
    kill_fit_midway(group, table_path, store_directory)
    assert load_current_index(store) == index
    assert [model.size for model in index.load_models(store)] == [40, 40]
    remove_command(store_directory, class_name="b")  # The next change also deletes the killed fit's records.
    assert count_class_records(store_directory) == 1
