import numpy as np
import pytest

from flower_base.cli.command import rotate_key_command
from flower_base.errors import UserError
from flower_base.node.identity import NodeIdentity, rotate_key
from flower_base.protocol.workflow import LOCAL_ADDRESS
from flower_base.server.session import Session
from flower_base.storage.pinned_keys import PinnedKeyStore
from flower_base.storage.store import Store
from flower_base.transport.local import LocalTransport
from tests.base.echo import create_job_spec, create_runtime
from tests.dmlp.encrypted_federation import TWO_ROUND_CONFIG, create_encrypted_nodes, load_spent
from tests.dmlp.federation import make_nodes, make_table, predict_rows, train_model


def test_rotated_key_needs_trust_once_at_peers_and_keeps_model_and_budgets(tmp_path, capsys):
    nodes = create_encrypted_nodes(directory=tmp_path)
    training = train_model(nodes, TWO_ROUND_CONFIG)
    expected_values = predict_rows(training, nodes).values
    spent = load_spent(Store(tmp_path / "b"))

    rotate_key_command(tmp_path / "b")
    new_key = capsys.readouterr().out.strip()
    assert load_spent(Store(tmp_path / "b")) == spent
    with pytest.raises(UserError, match="start a once with --trust b=KEY") as error:
        predict_rows(training, create_encrypted_nodes(directory=tmp_path))
    assert str(error.value).count("pinned another key") == 1

    for trusted_keys in ({"b": new_key}, {}):
        nodes = create_encrypted_nodes(directory=tmp_path)
        nodes[0].identity.trusted_keys = trusted_keys
        np.testing.assert_allclose(predict_rows(training, nodes).values, expected_values)


def test_node_that_lost_its_key_needs_no_trust_for_itself():
    x, y = make_table(60)
    a, b = make_nodes(x, y, x, "ab")
    train_model([a, b], TWO_ROUND_CONFIG)
    b.identity.store.delete("identity")
    b.identity = b.node.identity = NodeIdentity("b", b.identity.store)
    a.identity.trusted_keys = {"b": b.identity.key_pair.public_key.hex()}
    assert train_model([a, b], TWO_ROUND_CONFIG).nodes == ["a", "b"]


def test_server_accepts_its_local_node_without_replacing_a_pinned_key():
    pinned_keys = PinnedKeyStore()
    pinned_keys.pin_keys({"a": b"\1" * 32})
    transport = LocalTransport([])
    transport.handlers = {LOCAL_ADDRESS: create_runtime("a")}
    (replies,) = Session(create_job_spec(1), transport, join_timeout=0, pinned_keys=pinned_keys).run()
    assert list(replies.results) == ["a"]
    assert pinned_keys.load_keys() == {"a": "01" * 32}


def test_rotation_keeps_private_seed_and_revokes_old_key_in_own_store():
    original = NodeIdentity("a")
    PinnedKeyStore(original.store).pin_keys({"a": original.key_pair.public_key, "b": b"\1" * 32})
    rotate_key(original.store)
    new_key = rotate_key(original.store)
    restarted = NodeIdentity("a", original.store)
    assert restarted.key_pair.public_key == new_key != original.key_pair.public_key
    assert restarted.private_seed == original.private_seed
    assert PinnedKeyStore(original.store).load_keys() == {"a": new_key.hex(), "b": "01" * 32}


def test_rotation_rejects_store_without_key(tmp_path):
    with pytest.raises(UserError, match="holds no node's key"):
        rotate_key_command(tmp_path)
