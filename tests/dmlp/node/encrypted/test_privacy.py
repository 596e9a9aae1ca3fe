"""What each side can observe of a job in the encrypted mode."""

import re
from functools import partial

import msgpack
import numpy as np
import pytest

from flower_base.crypto import psi
from flower_base.crypto.bfv import MODULUS
from flower_base.crypto.encrypted_matmul import derive_row_masks, to_signed
from flower_base.crypto.secure_channel import SecureChannel
from flower_base.errors import RemoteSafeError, UserError
from flower_base.protocol.messages import ErrorReply
from flower_base.protocol.serialization import decode, encode, has_type
from flower_dmlp import messages as m
from flower_dmlp.config import DmlpConfig
from flower_dmlp.node.dispatcher import DmlpNode
from flower_dmlp.node.encrypted.label_holder.row_alignment import RowAlignment
from flower_dmlp.node.encrypted.label_holder.training_handler import LabelHolderTrainingHandler
from flower_dmlp.node.model_records import StoredWeights
from flower_dmlp.owner import Owner
from tests.dmlp.encrypted_federation import (
    DEFAULT_CONFIG,
    IDS,
    TEST_IDS,
    TWO_ROUND_CONFIG,
    X_TEST,
    X,
    Y,
    create_encrypted_nodes,
    load_spent,
    record_results,
)
from tests.dmlp.federation import make_node, predict_rows, record_traffic, train_model

RANDOM_FIELDS = {"model_id", "current_model_id", "training_id", "roster"}


def mask_random_values(value, key=None):
    """Return a message in which every random or encrypted value is replaced by its size."""
    if isinstance(value, dict):
        return {name: mask_random_values(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [mask_random_values(item) for item in value]
    if isinstance(value, np.ndarray):
        return value.shape
    if key == "date":
        return None
    if key == "metadata":
        return msgpack.unpackb(value)
    return len(value) if isinstance(value, bytes) or key in RANDOM_FIELDS else value


def observe_job(monkeypatch, nodes, config):
    """Return what a separate server relays and stores, and what the passive parties decrypt."""
    traffic = []
    plaintexts = []
    decrypt = SecureChannel.decrypt

    def spy(channel, *arguments):
        message = decrypt(channel, *arguments)
        if channel.name != "a":
            plaintexts.append(message.model_dump())
        return message

    with monkeypatch.context() as patch:
        patch.setattr(SecureChannel, "decrypt", spy)
        recorded_nodes = [record_traffic(node, traffic) for node in nodes]
        training = train_model(recorded_nodes, config)
        assert predict_rows(training, recorded_nodes).kept_by == "a"
    assert b"planted" not in b"".join(traffic)
    server_view = mask_random_values([*map(msgpack.unpackb, traffic), training.model_dump()])
    return server_view, mask_random_values(plaintexts), list(map(len, traffic))


@pytest.mark.parametrize("config", [DEFAULT_CONFIG, DmlpConfig(max_rounds=3, seed=5)])
def test_observable_traffic_is_independent_of_labels_weights_and_ids(monkeypatch, tmp_path, config):
    def observe(y, ids=IDS, weights=None):
        prediction_data = (X_TEST[:, ::2], None, TEST_IDS)
        label_holder = make_node("a", (X[:, ::2], y, ids, weights), prediction_data, out=tmp_path / "scores.csv")
        return observe_job(monkeypatch, [label_holder, create_encrypted_nodes()[1]], config)

    expected = observe(Y)
    rare_labels = np.where(X[:, 0] * X[:, 2] > 1.5, "planted-yes", "planted-no")
    half_matching_ids = [id_ + "x" * (row % 2) for row, id_ in enumerate(IDS)]
    assert observe(rare_labels, half_matching_ids, 1 + X[:, 1] ** 2) == expected
    assert observe(X[:, 3]) == expected  # A column of the passive party.
    assert observe(Y, [f"{id_}x" for id_ in IDS]) == expected


class TestPassivePartyStore:
    @pytest.fixture(scope="class")
    @classmethod
    def runs(cls):
        """The nodes, the passive party's record and its stored weights, for two different labelings."""
        runs = []
        for y in (Y, X[:, 0] + X[:, 1] > 1):
            nodes = create_encrypted_nodes(y=y)
            record = nodes[1].identity.store.load(f"model-{train_model(nodes, TWO_ROUND_CONFIG).model_id}")
            runs.append((nodes, record, record.arrays.pop("encrypted")))
        return runs

    def test_holds_no_record_of_the_rounds(self, runs):
        for nodes, _, _ in runs:
            names = [name for name in nodes[1].identity.store.list_names() if not name.startswith("model-")]
            assert names == ["budget-ids", "budget-values", "holders", "identity", "pins", "secret-count"]

    def test_only_ciphertexts_depend_on_labels(self, runs):
        (_, first_record, first_weights), (_, second_record, second_weights) = runs
        assert first_record.meta == second_record.meta
        np.testing.assert_equal(first_record.arrays, second_record.arrays)
        first_fields = msgpack.unpackb(first_weights.tobytes())
        second_fields = msgpack.unpackb(second_weights.tobytes())
        assert mask_random_values(first_fields) == mask_random_values(second_fields)

    def test_weights_have_stored_layout(self, runs):
        _, type_name, fields = msgpack.unpackb(runs[0][2].tobytes())
        assert type_name == "Request"
        assert list(fields) == ["match", "key", "questions", "weights", "scores"]
        assert list(fields["weights"][0]) == ["vectors", "width", "ciphertexts"]

    def test_label_holder_key_decrypts_weights(self, runs):
        nodes, _, stored_weights = runs[1]
        state = nodes[0].node.get_handler(LabelHolderTrainingHandler).training_state
        expected = state.learner.subspaces["b"].weights[0]
        (group,) = StoredWeights.from_array(stored_weights).groups
        tiles = [
            to_signed(state.secret_key.decrypt(ciphertext)[: group.tile_width]) for ciphertext in group.ciphertexts
        ]
        assert np.corrcoef(np.hstack(tiles)[: len(expected)], expected)[0, 1] > 0.9999


@pytest.mark.parametrize("job", ["training", "prediction"])
def test_label_holder_cannot_unmask_scores_of_ids_it_lacks(monkeypatch, job):
    """The passive party has only two distinct rows, so its unmasked scores take at most two values."""
    passive_data = (np.resize([[0.0], [1.0]], (len(IDS), 1)), None, IDS)
    nodes = [
        make_node("a", (X[:300, :2], Y[:300], IDS[:300]), (X[:300, :2], None, IDS[:300]), share_predictions=True),
        make_node("b", passive_data, passive_data, score_noise=0),
    ]
    training = train_model(nodes, TWO_ROUND_CONFIG) if job == "prediction" else None
    sent_tags = record_results(monkeypatch, psi, "get_tags")
    observations = []
    unmask_scores = RowAlignment.unmask_scores

    def spy(alignment, masked, scales, out):
        unmask_scores(alignment, masked, scales, out)
        observations.append((masked, alignment.party_row_indices, out.copy()))

    monkeypatch.setattr(RowAlignment, "unmask_scores", spy)
    if training:
        predict_rows(training, nodes)
    else:
        train_model(nodes, TWO_ROUND_CONFIG)
    tags = next(tags for tags in sent_tags if len(tags) == len(IDS))
    unmatched_values = []
    for masked, matched_rows, scores in observations:
        for guessed_secrets in (tags, tags[:, ::-1], np.zeros_like(tags)):
            assert (
                len(np.unique(to_signed(masked.values[0] - derive_row_masks(guessed_secrets, masked.nonce, 1)))) == 600
            )
        assert len(np.unique(scores)) <= 2
        values = np.delete(masked.values[0], matched_rows)
        assert len(np.unique(values)) == 300
        assert np.histogram(values, 2, (-MODULUS / 2, MODULUS / 2))[0].min() > 100
        unmatched_values.append(values)
    assert len(np.unique(unmatched_values)) == 300 * len(observations) > 0


def test_row_secrets_differ_between_trainings_and_models(monkeypatch):
    oprf_values = record_results(monkeypatch, psi, "unblind_ids")
    unlabeled_data = (X[:, :1], None, IDS)
    nodes = [
        make_node("a", (X[:, :1], Y, IDS), unlabeled_data, share_predictions=True),
        make_node("b", unlabeled_data, unlabeled_data),
    ]
    for _ in range(2):
        predict_rows(train_model(nodes, DmlpConfig(max_rounds=1)), nodes)
    assert len(np.unique(np.vstack(oprf_values), axis=0)) == 4 * len(IDS)


class TestPredictionDestination:
    @pytest.fixture(scope="class")
    @classmethod
    def federation(cls):
        nodes = create_encrypted_nodes()
        return train_model(nodes, TWO_ROUND_CONFIG), nodes

    def test_prediction_requires_out_or_share_predictions(self, federation):
        training, nodes = federation
        nodes[0].node.owner = Owner()
        with pytest.raises(UserError, match=r"a: .*stay with the label holder.*--out"):
            predict_rows(training, nodes)

    def test_out_file_keeps_predictions_from_server(self, federation, tmp_path):
        training, nodes = federation
        nodes[0].node.owner = Owner(out=tmp_path / "scores.csv")
        assert predict_rows(training, nodes).ids == []
        assert (tmp_path / "scores.csv").read_text().count("planted-new") == len(TEST_IDS)

    def test_requested_ids_require_share_predictions(self, federation, tmp_path):
        training, nodes = federation
        nodes[0].node.owner = Owner(out=tmp_path / "scores.csv")
        with pytest.raises(UserError, match="would reveal which of the named ids it has"):
            predict_rows(training, nodes, ids=TEST_IDS[:1])
        assert not (tmp_path / "scores.csv").exists()

    def test_refused_prediction_accepts_no_further_request(self, federation):
        training, nodes = federation
        nodes[0].node.owner = Owner(out="scores.csv")
        with pytest.raises(UserError):
            predict_rows(training, nodes, ids=TEST_IDS[:1])
        relay = m.RelayRequest(position=m.ProtocolPosition(m.Phase.PRODUCTS), ciphertexts={})
        assert "out of order" in decode(nodes[0](encode(relay)), [ErrorReply]).reason

    def test_unwritable_out_file_consumes_no_id_budget(self, federation, tmp_path):
        training, nodes = federation
        nodes[0].node.owner = Owner(out=tmp_path)
        usage = load_spent(nodes[1].identity.store)
        with pytest.raises(UserError, match=r"a: .* log"):
            predict_rows(training, nodes)
        assert load_spent(nodes[1].identity.store) == usage


def test_new_label_holder_requires_consent_of_passive_party():
    a, b = create_encrypted_nodes()
    c = make_node("c", (X[:, :1], None, IDS))
    train_model([a, b], DmlpConfig(max_rounds=1))
    train_model([a, b, c], DmlpConfig(max_rounds=1))
    c.node._load_training_data = lambda: (X[:, :1], Y, IDS)
    b.node.owner = Owner(accept_labels_from=["c"])
    for share_labels_with in ([], ["b"]):
        c.node.owner = Owner(share_labels_with, allow_new_peers=True)
        with pytest.raises(UserError, match=r"b: .*--allow-new-peers") as error:
            train_model([c, b], DmlpConfig(max_rounds=1))
        assert "with a," not in str(error.value)
    b.node.owner = Owner(allow_new_peers=True)
    c.node.owner = Owner()
    assert train_model([c, b], DmlpConfig(max_rounds=1)).leader == "c"


@pytest.mark.parametrize("node_index", [0, 1])
def test_restoring_prediction_rejects_changed_rows(node_index):
    nodes = create_encrypted_nodes()
    predict_rows(train_model(nodes, TWO_ROUND_CONFIG), nodes)
    original = nodes[node_index].node
    reversed_data = (X_TEST[::-1, node_index::2], None, TEST_IDS[::-1])
    restored = DmlpNode(original.identity, None, lambda schema: reversed_data, original.owner)
    with pytest.raises(RemoteSafeError, match="changed during the prediction"):
        restored.set_state(original.get_state())


@pytest.mark.parametrize(
    ("passive_ids", "weights", "reason"),
    [
        ([*IDS[:3], *range(597)], None, "knows 3 of the 600"),
        (IDS, np.where(np.arange(600) < 3, 1, 1e-6), "weights make them count as [123],"),
    ],
    ids=["ids", "weights"],
)
def test_nothing_is_asked_about_few_effective_rows(monkeypatch, caplog, passive_ids, weights, reason):
    operands = record_results(monkeypatch, LabelHolderTrainingHandler, "_compute_operands")
    train_model([make_node("a", (X[:, :2], Y, IDS, weights)), make_node("b", (X, None, passive_ids))], TWO_ROUND_CONFIG)
    assert re.search(reason, caplog.text)
    assert {side for step in operands for side in step} == {"left", "right"}
    assert not any(operand.quantized.any() for step in operands for operand in step.values())


def test_rows_keep_their_slots_until_the_data_changes(monkeypatch):
    """A label holder may store other weights for each slot, so a row that moved would disclose another feature."""
    nodes = create_encrypted_nodes()
    training = train_model(nodes, DmlpConfig(max_rounds=1))
    positions = record_results(monkeypatch, psi, "find_matches")
    for shift in (0, 0, 0.01):
        nodes[1].node._load_prediction_data = lambda schema, shift=shift: (X_TEST[:, 1::2] + shift, None, TEST_IDS)
        predict_rows(training, nodes)
    assert [np.array_equal(positions[0], other) for other in positions[1:]] == [True, False]


def replay_second_relay(node, relays, request):
    """Pass `request` to `node`, but from the third relay on with the ciphertexts of the second."""
    if has_type(request, m.RelayRequest):
        relays.append(decode(request, [m.RelayRequest]))
        if len(relays) > 2:
            request = encode(relays[-1].model_copy(update={"ciphertexts": relays[1].ciphertexts}))
    return node(request)


def test_ciphertext_replayed_at_later_position_is_rejected():
    a, b = create_encrypted_nodes()
    with pytest.raises(UserError, match="b: An encrypted message from a is altered, replayed"):
        train_model([a, partial(replay_second_relay, b, [])], DEFAULT_CONFIG)


def test_server_cannot_give_the_parties_different_settings():
    a, b = create_encrypted_nodes()

    def change_settings(request):
        if has_type(request, m.BeginEncryptedRequest):
            request = encode(decode(request, [m.BeginEncryptedRequest]).model_copy(update={"config": DEFAULT_CONFIG}))
        return b(request)

    with pytest.raises(UserError, match="b: An encrypted message from a is altered"):
        train_model([a, change_settings], TWO_ROUND_CONFIG)
