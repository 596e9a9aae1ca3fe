"""The end of a training under a separate coordinator, and a kill of any process at each of its writes."""

import shutil

import numpy as np
import pytest

from flower_base.errors import UserError
from flower_base.server.session import Session
from flower_base.storage.change_detector import FileChangeDetector
from flower_base.storage.store import Store, _DirectoryBackend
from flower_base.transport.local import LocalTransport
from flower_dmlp.cli import versions
from flower_dmlp.config import DmlpConfig
from flower_dmlp.messages import CommitRequest, CommittedModel
from flower_dmlp.server.coordinator import Coordinator
from flower_dmlp.server.records import load_training_record
from tests.dmlp.encrypted_federation import create_encrypted_nodes
from tests.dmlp.federation import predict_rows, rewrite_requests, train_model

CONFIG = DmlpConfig(max_rounds=1)
OWNER_OPTIONS = {"encrypted": {}, "gossip": {"share_labels_with": ["b"], "accept_labels_from": ["a"]}}
PERMANENT_RECORDS = {"identity", "pins", "peer-sets", "holders", "secret-count", "model", "model.current"}

# The commit is the same in both modes, and gossip trains faster.
in_gossip_only = pytest.mark.parametrize("history", ["gossip"], indirect=True)


class Federation:
    """The stores `a` (with the labels), `b` and `server` in `directory`. Every job starts new nodes."""

    def __init__(self, directory, mode):
        self.directory = directory
        self.mode = mode

    def copy_to(self, directory):
        return Federation(shutil.copytree(self.directory, directory), self.mode)

    def open_store(self, name):
        return Store(self.directory / name)

    def create_nodes(self):
        return create_encrypted_nodes(directory=self.directory, **OWNER_OPTIONS[self.mode])

    def train(self, nodes=None, **options):
        nodes = nodes or self.create_nodes()
        return train_model(nodes, CONFIG, store=self.open_store("server"), checkpoint_every=0, **options)

    def list_ids(self, name):
        return [version.id for version in versions.list_model_versions(self.open_store(name))]

    def select_training(self):
        return versions.select_training(self.open_store("a"), None, "a")

    def list_leftovers(self):
        """Return the files that are neither permanent, nor part of a model that the server lists."""
        model_ids = tuple(self.list_ids("server"))
        names = (path.name.removesuffix(".safetensors") for path in self.directory.glob("*/*.safetensors*"))
        return [
            name
            for name in names
            if not (name in PERMANENT_RECORDS or name.startswith("budget-"))
            and not (name.startswith(("model-", "training-", "commit-")) and name.endswith(model_ids))
        ]


@pytest.fixture(scope="module", params=["gossip", "encrypted"])
def history(request, tmp_path_factory):
    """Two trainings: their records, the final stores, and the stores after each write that ends the second one."""
    root = tmp_path_factory.mktemp(request.param)
    federation = Federation(root / "final", request.param)
    first = federation.train()
    snapshots = []

    def snapshot_after(method):
        def write_and_snapshot(backend, name, *data):
            method(backend, name, *data)
            if snapshots or name.startswith("model-"):
                snapshots.append(federation.copy_to(root / f"snapshot-{len(snapshots)}"))

        return write_and_snapshot

    with pytest.MonkeyPatch.context() as patch:
        for method_name in ("__setitem__", "__delitem__"):
            patch.setattr(_DirectoryBackend, method_name, snapshot_after(getattr(_DirectoryBackend, method_name)))
        second = federation.train(overwrite=True)
    return first, second, federation, snapshots


def test_label_holder_follows_retraining_and_predicts_from_own_store(history):
    first, second, federation, _ = history
    listed = versions.list_model_versions(federation.open_store("a"))
    assert [(version.id, version.is_current) for version in listed] == [
        (first.model_id, False),
        (second.model_id, True),
    ]
    expected_values = predict_rows(second, federation.create_nodes()).values
    values = predict_rows(federation.select_training(), federation.create_nodes()).values
    np.testing.assert_array_equal(values, expected_values)
    assert federation.list_leftovers() == []


def test_use_selects_model_in_label_holders_store_and_notifies_service(history, tmp_path):
    first, _, federation, _ = history
    federation = federation.copy_to(tmp_path / "stores")
    store = federation.open_store("a")
    detector = FileChangeDetector(lambda: store.list_paths("model"))
    detector._baseline = detector._read_signatures()
    versions.set_current_version(store, first.model_id)
    assert federation.select_training().model_id == first.model_id
    assert detector.has_changed()
    with pytest.raises(UserError, match="only a node's part"):
        versions.set_current_version(federation.open_store("b"), first.model_id)


def test_kill_at_any_write_lists_only_models_that_every_party_stored(history):
    first, second, _, snapshots = history
    current_ids = []
    for snapshot in snapshots:
        stored_ids = {
            model_id
            for model_id in (first.model_id, second.model_id)
            if all(f"model-{model_id}" in snapshot.open_store(name) for name in "ab")
        }
        for name in ("a", "b", "server"):
            assert {first.model_id} <= set(snapshot.list_ids(name)) <= stored_ids
        current_ids.append(snapshot.select_training().model_id)
        assert current_ids[-1] in stored_ids
    assert (current_ids[0], current_ids[-1]) == (first.model_id, second.model_id)


def assert_consistent(federation, training):
    assert federation.list_leftovers() == []
    assert sorted(federation.list_ids("a")) == sorted(federation.list_ids("b")) == sorted(federation.list_ids("server"))
    assert federation.select_training().model_id == load_training_record(federation.open_store("server")).model_id
    assert federation.select_training().model_id == training.model_id


def test_resume_finishes_after_kill_at_any_write(history, tmp_path):
    *_, snapshots = history
    assert "checkpoint" not in snapshots[-1].open_store("server")
    for index, snapshot in enumerate(snapshots[:-1]):
        federation = snapshot.copy_to(tmp_path / str(index))
        assert_consistent(federation, federation.train(resume=True))


@pytest.mark.parametrize("is_recorded", [False, True])
@in_gossip_only
def test_next_training_resolves_pending_model(history, tmp_path, is_recorded):
    _, second, _, snapshots = history
    snapshot = next(item for item in snapshots if (second.model_id in item.list_ids("server")) == is_recorded)
    federation = snapshot.copy_to(tmp_path / "stores")
    for name in ("a", "b", "server"):
        (federation.directory / name / ".model.safetensors.x1y2z3").touch()
    assert_consistent(federation, federation.train(overwrite=True))
    assert (second.model_id in federation.list_ids("a")) == is_recorded


@in_gossip_only
def test_node_that_restarts_before_commit_receives_it(history, tmp_path):
    federation = history[2].copy_to(tmp_path / "stores")
    nodes = federation.create_nodes()
    running = [nodes[0]]

    def restart_once(round_):
        if running[0] is nodes[0] and isinstance(round_.requests.get("a"), CommitRequest):
            running[0] = federation.create_nodes()[0]

    # A restarted node first answers that it has no job, and then needs a handshake within the join timeout.
    spec = Coordinator(CONFIG, 2, federation.open_store("server"), overwrite=True).create_job_spec()
    transport = LocalTransport([lambda request: running[0](request), nodes[1]])
    assert_consistent(federation, Session(spec, transport, on_round=restart_once).run())


@in_gossip_only
def test_server_cannot_discard_or_reselect_committed_model(history, tmp_path):
    first, second, federation, _ = history
    federation = federation.copy_to(tmp_path / "stores")
    a, b = federation.create_nodes()
    model = CommittedModel(model_id=first.model_id, leader="a", config=CONFIG, mean_outputs={"a": [0.0]})
    fields = {"models": [model], "current_model_id": first.model_id, "discarded_model_ids": [second.model_id]}
    federation.train([rewrite_requests(a, CommitRequest, **fields), b], overwrite=True)
    assert federation.list_ids("a") == [first.model_id, second.model_id]
    assert federation.select_training().model_id == second.model_id


@in_gossip_only
def test_interrupted_run_does_not_replace_label_holders_model(history, tmp_path):
    _, second, federation, _ = history
    federation = federation.copy_to(tmp_path / "stores")
    spec = Coordinator(DmlpConfig(max_rounds=5), 2, federation.open_store("other-server")).create_job_spec()
    session = Session(spec, LocalTransport(federation.create_nodes()))
    session.on_metrics = lambda _: vars(session).update(stop_requested=True, is_interrupted=True)
    assert session.run().model_id in federation.list_ids("a")
    assert federation.select_training().model_id == second.model_id


def test_store_without_commit_records_uses_its_newest_model(history, tmp_path):
    first, second, federation, _ = history
    federation = federation.copy_to(tmp_path / "stores")
    store = federation.open_store("a")
    for name in ["model.current", *store.list_names("commit-")]:
        store.delete(name)
    training = federation.select_training()
    assert training.model_id == second.model_id
    expected_values = predict_rows(second, federation.create_nodes()).values
    np.testing.assert_array_equal(predict_rows(training, federation.create_nodes()).values, expected_values)
    versions.set_current_version(store, first.model_id)
    assert federation.select_training().model_id == first.model_id
