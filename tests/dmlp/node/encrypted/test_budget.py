"""A passive party's budgets of values and ids, against any order of messages and a label holder that cheats."""

import errno
from datetime import timedelta

import numpy as np
import pytest

from flower_base.crypto.secure_channel import SecureChannel
from flower_base.errors import UserError
from flower_base.protocol.messages import ErrorReply
from flower_base.protocol.serialization import decode, encode, has_type
from flower_base.storage import query_budget
from flower_base.storage.audit_log import read_summaries
from flower_base.storage.store import Store
from flower_dmlp import messages as m
from flower_dmlp.config import DmlpConfig
from flower_dmlp.node.channel import create_channel
from flower_dmlp.node.encrypted.messages import LabelHolderRequest, PassivePartyReply
from flower_dmlp.node.encrypted.passive_party import products
from flower_dmlp.node.encrypted.passive_party.training_handler import PassivePartyTrainingHandler
from flower_dmlp.node.encrypted.passive_party.training_ledger import TrainingLedger
from tests.dmlp.encrypted_federation import (
    DEFAULT_CONFIG,
    IDS,
    TWO_ROUND_CONFIG,
    X_TEST,
    X,
    Y,
    create_encrypted_nodes,
    load_spent,
    modify_requests,
    record_results,
)
from tests.dmlp.federation import make_node, predict_rows, train_model

ONE_ROUND_CONFIG = DmlpConfig(max_rounds=1)


def test_budgets_persist_across_trainings_settings_and_restarts(tmp_path):
    def restart_nodes(max_values=3, max_ids=2200):
        return create_encrypted_nodes(directory=tmp_path, max_values=max_values, max_ids=max_ids)

    training = train_model(restart_nodes(), ONE_ROUND_CONFIG)
    train_model(restart_nodes(), DmlpConfig(max_rounds=1, seed=1))
    with pytest.raises(UserError, match=r"b: .*3 values in any 365 days.*spent 2.*--max-values 4.*max_values=4"):
        train_model(restart_nodes(), TWO_ROUND_CONFIG)
    for _ in range(2):
        predict_rows(training, restart_nodes())
    with pytest.raises(UserError, match=r"b: .*2,200 ids in any 30 days.*spent 2,000.*--max-ids 2400"):
        predict_rows(training, restart_nodes())
    train_model(restart_nodes(max_values=4, max_ids=2600), TWO_ROUND_CONFIG)
    assert set(predict_rows(training, restart_nodes(max_values=0, max_ids=3000)).status) == {"ok"}


def test_ids_are_renewed_before_values(monkeypatch):
    nodes = create_encrypted_nodes()
    train_model(nodes, ONE_ROUND_CONFIG)
    today = query_budget.get_today()
    for day_count, expected in [(29, [1, 600]), (31, [1, 0]), (364, [1, 0]), (366, [0, 0])]:
        monkeypatch.setattr(query_budget, "get_today", lambda days=day_count: today + timedelta(days))
        assert list(load_spent(nodes[1].identity.store).values()) == expected


def test_default_budget_refuses_many_classes_before_any_cost():
    nodes = create_encrypted_nodes(y=np.arange(len(X)) % 7, task="classification")
    with pytest.raises(UserError, match=r"b: .*allows 24 values.*--max-values 28"):
        train_model(nodes, DEFAULT_CONFIG)
    assert load_spent(nodes[1].identity.store) == {"values": 0, "ids": 0}


def test_label_holder_that_understates_its_plan_is_stopped_at_the_limit(monkeypatch):
    def understate_plan(request):
        if not request.match:
            return request
        return LabelHolderRequest(match=request.match.model_copy(update={"planned_value_count": 0}))

    modify_requests(monkeypatch, understate_plan)
    with pytest.raises(UserError, match=r"allows 2 values .* spent 2"):
        train_model(create_encrypted_nodes(max_values=2), DEFAULT_CONFIG)


@pytest.mark.parametrize("max_values", [1, 5])
def test_stored_vectors_beyond_one_for_each_output_are_charged(monkeypatch, max_values):
    modify_requests(
        monkeypatch, lambda request: request.model_copy(update={"weights": request.weights and request.weights * 5})
    )
    nodes = create_encrypted_nodes(max_values=max_values)
    store = nodes[1].identity.store
    if max_values == 1:
        with pytest.raises(UserError, match="--max-values 5"):
            train_model(nodes, ONE_ROUND_CONFIG)
        assert not store.list_names("model-")
    else:
        train_model(nodes, ONE_ROUND_CONFIG)
        assert load_spent(store)["values"] == 5


def test_ledger_counts_the_larger_side_of_the_costliest_block():
    ledger = TrainingLedger(vector_counts={"x 1": {"left 0": 3}, "x 2": {"left 0": 1, "right 0": 3, "right 1": 5}})
    assert ledger.value_count == 5


def test_weights_stored_again_after_the_same_step_are_a_free_copy(tmp_path):
    nodes = create_encrypted_nodes(directory=tmp_path, max_values=1)
    server_store = Store(tmp_path / "server")

    def abort_after_storing(request):
        reply = nodes[1](request)
        if nodes[1].identity.store.list_names("model-"):
            raise KeyboardInterrupt
        return reply

    with pytest.raises(KeyboardInterrupt):
        train_model([nodes[0], abort_after_storing], ONE_ROUND_CONFIG, store=server_store)
    store = nodes[1].identity.store
    (first,) = map(store.load, store.list_names("model-"))
    training = train_model(nodes, None, store=server_store, resume=True)
    (second,) = map(store.load, store.list_names("model-"))
    assert first.meta == second.meta
    np.testing.assert_equal(first.arrays, second.arrays)
    assert set(predict_rows(training, nodes).status) == {"ok"}


def replay_each_earlier_relay(node, errors):
    """Wrap `node` so that it gets each earlier relay again after a later one. Append the errors to `errors`."""
    relays = []

    def handle_request(request):
        reply = node(request)
        if has_type(request, m.RelayRequest) and decode(request, [m.RelayRequest]).position.phase >= 0:
            errors.extend(decode(node(relay), [ErrorReply]).reason for relay in relays)
            relays.append(request)
        return reply

    return handle_request


def test_earlier_message_is_refused_at_its_own_position():
    a, b = create_encrypted_nodes()
    training_errors = []
    prediction_errors = []
    training = train_model([a, replay_each_earlier_relay(b, training_errors)], ONE_ROUND_CONFIG)
    predict_rows(training, [a, replay_each_earlier_relay(b, prediction_errors)])
    assert training_errors == [products.STALE_MESSAGE_ERROR] * 3
    assert prediction_errors == [products.STALE_MESSAGE_ERROR]
    assert load_spent(b.identity.store) == {"values": 1, "ids": 1000}


def test_repeated_position_gets_the_same_products_whatever_it_asks(monkeypatch):
    a, b = create_encrypted_nodes()
    messages = record_results(monkeypatch, SecureChannel, "decrypt")
    repeated_products = []

    def ask_again_for_twice_as_much(request):
        reply = b(request)
        if has_type(request, m.RelayRequest) and messages[-1].products:
            position = decode(request, [m.RelayRequest]).position
            channel = create_channel(a.identity, b.node.get_handler(PassivePartyTrainingHandler).request)
            doubled = messages[-1].model_copy(update={"products": messages[-1].products * 2})
            relay = m.RelayRequest(position=position, ciphertexts={"a": channel.encrypt(doubled, "b", position)})
            ciphertexts = (decode(item, [m.RelayReply]).ciphertexts["a"] for item in (reply, b(encode(relay))))
            repeated_products.append([channel.decrypt(item, PassivePartyReply, "b", position) for item in ciphertexts])
        return reply

    train_model([a, ask_again_for_twice_as_much], ONE_ROUND_CONFIG)
    assert [first == second for first, second in repeated_products] == [True, True]
    assert load_spent(b.identity.store)["values"] == 1


def test_failed_request_is_not_charged(monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    nodes = create_encrypted_nodes()
    monkeypatch.setattr(products, "multiply_with_noise", fail)
    with pytest.raises(UserError, match=r"b: .*cannot use its data or store"):
        train_model(nodes, ONE_ROUND_CONFIG)
    assert load_spent(nodes[1].identity.store)["values"] == 0


def test_rows_without_ids_count_as_ids():
    nodes = [
        make_node("a", (X[:, :3], Y), X_TEST[:, :3], share_predictions=True),
        make_node("b", (X[:, 3:], None), X_TEST[:, 3:], max_ids=999),
    ]
    training = train_model(nodes, ONE_ROUND_CONFIG)
    with pytest.raises(UserError, match="--max-ids 1000"):
        predict_rows(training, nodes)


def test_read_only_store_refuses_a_prediction(monkeypatch):
    def fail(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    nodes = create_encrypted_nodes()
    training = train_model(nodes, ONE_ROUND_CONFIG)
    monkeypatch.setattr(nodes[1].identity.store, "save", fail)
    with pytest.raises(UserError, match=r"b: .*read-only.*--max-ids inf"):
        predict_rows(training, nodes)


def test_audit_has_the_ids_asked_about_and_the_values_spent(tmp_path):
    label_holder = make_node("a", (X[:250, :3], Y[:250], IDS[:250]), (X[:7, :3], None, IDS[:7]), share_predictions=True)
    passive_data = (X[:, 3:], None, IDS)
    nodes = [label_holder, make_node("b", passive_data, passive_data, Store(tmp_path))]
    predict_rows(train_model(nodes, TWO_ROUND_CONFIG), nodes)
    summaries = [summary for summary in read_summaries(tmp_path) if summary.row_count]
    assert [(summary.row_count // summary.message_count, summary.spent) for summary in summaries] == [
        (250, {"ids": 250}),
        (250, {"values": 2}),
        (7, {"ids": 7}),
        (7, {}),
    ]
