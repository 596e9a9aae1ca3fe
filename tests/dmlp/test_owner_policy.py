"""No setting, mode or order of messages lets the server override an option of `Owner`. Each option has a class."""

import dataclasses
import re

import numpy as np
import pandas as pd
import pytest

from flower_base.crypto.secure_aggregation import sum_masked_outputs
from flower_base.errors import RemoteSafeError, UserError
from flower_base.protocol.messages import HandshakeRequest
from flower_base.protocol.serialization import encode, has_type
from flower_base.storage.store import Store
from flower_dmlp import messages as m
from flower_dmlp.config import DmlpConfig
from flower_dmlp.node.alignment import SampleAligner
from flower_dmlp.node.gossip.prediction_handler import GossipPredictionHandler
from flower_dmlp.node.gossip.training_handler import GossipTrainingHandler
from flower_dmlp.owner import Owner
from tests.dmlp.federation import (
    decode_messages,
    get_error_reason,
    make_node,
    make_nodes,
    make_table,
    predict_rows,
    record_traffic,
    rewrite_requests,
    train_model,
)

X, Y = make_table(120)
IDS = np.array([f"{row:03d}" for row in range(len(X))])
CONFIG = DmlpConfig(max_rounds=1)
UNPAIRED_CONFIG = DmlpConfig(max_rounds=1, gossip=False)
OPTIONS_TESTED_ELSEWHERE = {"max_ids", "max_values", "score_noise"}  # In node/encrypted/test_budget.py, test_noise.py.


def test_every_option_has_test_class():
    class_names = [name.removeprefix("Test") for name in globals() if name.startswith("Test")]
    tested_options = {re.sub(r"\B([A-Z])", r"_\1", name).lower() for name in class_names}
    assert {field.name for field in dataclasses.fields(Owner)} <= tested_options | OPTIONS_TESTED_ELSEWHERE


def make_party(name, y=None, rows=slice(None), **owner_options):
    """Return a node with ids and two columns, which predicts its training rows."""
    x = X[rows, ["bank", "shop", "telco"].index(name) :: 3]
    return make_node(name, (x, None if y is None else y[rows], IDS[rows]), (x, None, IDS[rows]), **owner_options)


def make_bank_and_shop(**shop_options):
    bank = make_party("bank", Y, share_labels_with=["shop"])
    return [bank, make_party("shop", **{"accept_labels_from": ["bank"]} | shop_options)]


def forge_metadata(node, **fields):
    """Make the server act as if `node` had declared `fields` in the handshake."""
    start_job = node.node.start_job
    node.node.start_job = lambda *arguments: start_job(*arguments).model_copy(update=fields)
    return node


def get_learner(node):
    return node.node.get_handler(GossipTrainingHandler).learner


@pytest.fixture(scope="module")
def encrypted_federation():
    """A model of the encrypted mode, and its nodes. Tests replace the nodes' owners."""
    nodes = [make_party("bank", Y), make_party("shop")]
    return train_model(nodes, CONFIG), nodes


class TestAcceptLabelsFrom:
    REFUSAL = (
        r"shop: .*--accept-labels-from bank, or pass `Owner\(accept_labels_from=\[\"bank\"\]\)`.*"
        "encrypted mode: omit --share-labels-with"
    )

    @pytest.mark.parametrize("accepted", [[], ["telco"], ["shop"]])
    def test_server_stops_after_handshake(self, accepted):
        traffic = []
        nodes = [record_traffic(node, traffic) for node in make_bank_and_shop(accept_labels_from=accepted)]
        with pytest.raises(UserError, match=self.REFUSAL):
            train_model(nodes, CONFIG)
        assert [has_type(request, HandshakeRequest) for request in traffic[::2]] == [True, True]

    def test_node_refuses_server_that_ignores_handshake(self):
        bank, shop = make_bank_and_shop(accept_labels_from=[])
        with pytest.raises(UserError, match=self.REFUSAL):
            train_model([bank, forge_metadata(shop, accepts_labels_from=["bank"])], CONFIG)
        for request in (m.IntersectRequest(ciphertext=b""), m.StartRequest(ciphertext=b"")):
            assert "out of order" in get_error_reason(shop, request)

    def test_node_refuses_to_be_declared_labeled(self):
        bank, shop = make_bank_and_shop(accept_labels_from=[])
        with pytest.raises(UserError, match=self.REFUSAL):
            train_model([bank, forge_metadata(shop, has_labels=True)], CONFIG)

    @pytest.mark.parametrize("leader", ["shop", "absent"])
    def test_leader_must_be_peer(self, leader):
        bank, shop = make_bank_and_shop(accept_labels_from=[leader])
        forge_metadata(shop, accepts_labels_from=["bank"])
        with pytest.raises(UserError, match="shop: The leader must be one of the job's nodes, and have labels"):
            train_model([bank, rewrite_requests(shop, m.BeginGossipRequest, leader=leader)], CONFIG)

    def test_accepted_name_does_not_admit_labels_of_another_leader(self):
        nodes = make_bank_and_shop(accept_labels_from=["telco"])
        forge_metadata(nodes[1], accepts_labels_from=["bank"])
        nodes[1] = rewrite_requests(nodes[1], m.BeginGossipRequest, leader="telco")
        with pytest.raises(UserError, match="bank: An encrypted message from shop is altered"):
            train_model([*nodes, make_party("telco", Y)], CONFIG)

    def test_server_selects_accepted_leader(self):
        telco = make_party("telco", Y, share_labels_with=["shop"])
        assert train_model([*make_bank_and_shop(accept_labels_from=["telco"]), telco], CONFIG).leader == "telco"

    def test_former_passive_party_refuses_gossip(self, encrypted_federation):
        _, (bank, shop) = encrypted_federation
        bank.node.owner = Owner(["shop"])
        shop.node.owner = Owner(allow_new_peers=True)
        with pytest.raises(UserError, match=self.REFUSAL):
            train_model([bank, forge_metadata(shop, accepts_labels_from=["bank"])], CONFIG)

    def test_checkpoint_does_not_replace_consent(self, tmp_path):
        bank, shop = make_bank_and_shop()
        options = {"store": Store(tmp_path), "checkpoint_every": 0}
        with pytest.raises(UserError, match="The model was not stored"):
            train_model([bank, rewrite_requests(shop, m.FinishRequest, nodes=[])], CONFIG, **options)
        assert shop.identity.store.list_names(m.CHECKPOINT_PREFIX)
        shop.node.owner = Owner()
        with pytest.raises(UserError, match=self.REFUSAL):
            train_model([bank, forge_metadata(shop, accepts_labels_from=["bank"])], CONFIG, resume=True, **options)

    def test_snapshot_does_not_replace_consent(self):
        bank, shop = make_bank_and_shop()
        train_model([bank, shop], CONFIG)
        with pytest.raises(RemoteSafeError, match="--accept-labels-from bank"):
            make_party("shop").restore_snapshot(shop.save_snapshot())

    def test_stored_model_predicts_without_consent(self):
        nodes = make_bank_and_shop()
        training = train_model(nodes, CONFIG)
        expected = predict_rows(training, nodes).values
        for node in nodes:
            node.node.owner = Owner()
        np.testing.assert_array_equal(predict_rows(training, nodes).values, expected)


@pytest.fixture
def skip_label_comparison(monkeypatch):
    """Let a node with made-up labels continue, as a peer that only claims to have the labels would."""
    monkeypatch.setattr(SampleAligner, "_compute_label_proof", lambda *_: b"")


class TestShareLabelsWith:
    def test_unnamed_peer_gets_no_labels(self):
        bank = forge_metadata(make_party("bank", Y, share_labels_with=["telco"]), shares_labels_with=["shop"])
        remedy = r'--share-labels-with shop,telco, or pass `Owner\(share_labels_with=\["shop", "telco"\]\)`'
        with pytest.raises(UserError, match=f"bank: shop would need this node's labels.*{remedy}"):
            train_model([bank, make_party("shop", accept_labels_from=["bank"])], CONFIG)

    @pytest.mark.usefixtures("skip_label_comparison")
    def test_peer_that_claims_labels_cannot_decrypt_vectors(self):
        with pytest.raises(UserError, match="shop: An encrypted message from bank is altered"):
            train_model([make_party("bank", Y), make_party("shop", 1 - Y)], CONFIG)

    def test_unnamed_peer_cannot_select_rows(self):
        with pytest.raises(UserError, match=r"bank: shop could learn this node's ids and labels.*-with shop"):
            train_model([make_party("bank", Y), make_party("shop", Y, slice(5), share_labels_with=["bank"])], CONFIG)

    def test_unnamed_leader_gets_no_intersection(self):
        with pytest.raises(UserError, match=r"shop: bank could learn this node's ids and labels.*-with bank"):
            train_model([make_party("bank", Y, slice(5), share_labels_with=["shop"]), make_party("shop", Y)], CONFIG)

    def test_unnamed_leader_cannot_list_rows(self):
        bank = make_party("bank", Y, share_labels_with=["shop", "telco"])
        telco = make_party("telco", rows=slice(40), accept_labels_from=["bank"])
        with pytest.raises(UserError, match="shop: bank could learn this node's ids and labels"):
            train_model([bank, make_party("shop", Y), telco], CONFIG)

    def test_named_peers_train_on_common_rows(self):
        shop = make_party("shop", Y, slice(60), share_labels_with=["bank"])
        assert train_model([make_party("bank", Y, share_labels_with=["shop"]), shop], CONFIG).row_count == 60

    def test_label_holder_refuses_to_be_passive_party(self):
        nodes = [make_party("bank", Y), forge_metadata(make_party("shop", Y), has_labels=False)]
        with pytest.raises(UserError, match="shop: The node has labels, but was not named as the label holder"):
            train_model(nodes, CONFIG)


class TestLabelsOfTestData:
    """Only scores over all test rows leave the leader, whatever its options."""

    @pytest.fixture(scope="class", params=[None, IDS], ids=["by position", "by id"])
    @classmethod
    def federation(cls, request):
        """The nodes after an evaluation, and the request for its scores."""
        nodes = make_nodes(X, Y, X, "ab")
        for index, node in enumerate(nodes):
            node.node._load_test_data = lambda index=index: (X[:, index::2], Y, request.param)
        traffic = []
        train_model([record_traffic(node, traffic) for node in nodes], CONFIG)
        assert decode_messages(traffic, m.EvaluateReply)[0].metrics["num-examples"] == len(X)
        assert not decode_messages(traffic, m.MaskedOutputsReply)
        return nodes, decode_messages(traffic, m.EvaluateRequest)[0]

    def test_leader_gives_no_outputs(self, federation):
        (leader, _), evaluation = federation
        assert "no outputs for its test rows" in get_error_reason(leader, evaluation.outputs_request)

    def test_single_row_is_not_scored(self, federation):
        (leader, peer), evaluation = federation
        ids = evaluation.outputs_request.ids
        one_row = evaluation.outputs_request.model_copy(update={"ids": ids and ids[:1], "stop": 1})
        (reply,) = decode_messages([peer(encode(one_row))], m.EncryptedReply)
        request = evaluation.model_copy(update={"outputs_request": one_row, "ciphertexts": {"b": reply.ciphertext}})
        assert "only all common test rows" in get_error_reason(leader, request)

    def test_term_for_another_request_is_rejected(self, federation):
        (leader, _), evaluation = federation
        reordered = evaluation.outputs_request.model_copy(update={"nodes": ["b", "a"]})
        assert "altered" in get_error_reason(leader, evaluation.model_copy(update={"outputs_request": reordered}))


class TestMinPeers:
    def test_single_node_does_not_train(self):
        with pytest.raises(UserError, match=r"at least 2 nodes.*`Owner\(min_peers=0\)`"):
            train_model(make_nodes(X, Y, X, "a"), CONFIG)

    @pytest.mark.parametrize(
        ("model_nodes", "reason"),
        [
            (["a", "b"], "at least 3 nodes"),
            (["a", "b", "b"], "distinct nodes of this training"),
            (["a", "b", "stranger"], "distinct nodes of this training"),
            (["b", "c", "d"], "including this one"),
        ],
    )
    def test_model_is_not_stored_with_other_nodes(self, model_nodes, reason):
        a, *peers = make_nodes(X, Y, X, "abcd", min_peers=2)
        with pytest.raises(UserError, match=f"a: .*{reason}"):
            train_model([rewrite_requests(a, m.FinishRequest, nodes=model_nodes), *peers], CONFIG)
        assert not a.identity.store.list_names("model-")

    def test_training_stops_when_too_few_nodes_remain(self):
        a, *peers = make_nodes(X, Y, X, min_peers=2)
        with pytest.raises(UserError, match=r"(?s)Training stopped.*a: .*at least 3 nodes"):
            train_model([rewrite_requests(a, m.StepRequest, membership_version=1, node_count=2), *peers], CONFIG)

    def test_allow_missing_does_not_lower_it(self):
        nodes = make_nodes(X, Y, X, min_peers=2, allow_missing=True)
        predict_rows(train_model(nodes, CONFIG), nodes)
        for request in (m.MaskedOutputsRequest(nodes=["a", "b"], stop=5), m.ReferenceOutputsRequest(nodes=["b", "a"])):
            assert "at least 3 nodes" in get_error_reason(nodes[0], request)

    @pytest.mark.usefixtures("skip_label_comparison")
    def test_unpaired_peer_without_labels_cannot_remove_masks(self):
        nodes = [make_party("bank", Y), make_party("shop", Y[::-1])]
        training = train_model(nodes, UNPAIRED_CONFIG)
        traffic = []
        predict_rows(training, [record_traffic(node, traffic) for node in nodes], ids=IDS)
        handlers = [node.node.get_handler(GossipPredictionHandler) for node in nodes]
        output_sum = sum(handler.model.compute_outputs(handler.data.x) for handler in handlers)
        terms = [reply.values for reply in decode_messages(traffic, m.MaskedOutputsReply)]
        exponent = decode_messages(traffic, m.OpenGossipModelReply)[0].exponent
        assert (np.abs(sum_masked_outputs(terms, exponent) - output_sum) > 1).all()


class TestAllowMissing:
    @pytest.fixture(scope="class")
    @classmethod
    def federation(cls):
        """A model whose nodes have 120, 60 and 30 rows to predict. Only the first allows missing peers."""
        nodes = [
            make_node(name, (X, Y), (X[:row_count], None, IDS[:row_count]), allow_missing=name == "a")
            for name, row_count in zip("abc", (120, 60, 30), strict=True)
        ]
        return train_model(nodes, CONFIG), nodes

    @pytest.mark.parametrize("node_names", [["a", "b"], ["a", "b", "b"]])
    def test_node_refuses_partial_sum(self, federation, node_names):
        predict_rows(*federation, allow_missing=True)
        _, (_, b, _) = federation
        for request in (m.MaskedOutputsRequest(nodes=node_names), m.ReferenceOutputsRequest(nodes=node_names)):
            assert "--allow-missing, or pass `Owner(allow_missing=True)`" in get_error_reason(b, request)

    def test_leader_lists_no_ids_that_peer_would_refuse(self, federation):
        training, (a, *peers) = federation
        a = rewrite_requests(a, m.ListRowsRequest, min_nodes=dict.fromkeys("abc", 0))
        assert predict_rows(training, [a, *peers], allow_missing=True).ids == list(IDS[:30])


class TestMaxJointUnits:
    def test_setting_cannot_exceed_it(self):
        with pytest.raises(UserError, match=r"--max-joint-units 3, or pass `Owner\(max_joint_units=3\)`"):
            train_model(make_nodes(X, Y, X, max_joint_units=2), DmlpConfig(joint_units=3))

    @pytest.mark.parametrize("settings", [{"vector_bits": 32}, {"hidden_units": 64}, {"preset": "paper"}])
    def test_other_settings_add_no_value_to_vector(self, settings):
        nodes = make_nodes(X, Y, X, "ab")
        train_model(nodes, DmlpConfig(max_rounds=1, **settings))
        learner = get_learner(nodes[0])
        assert learner.quantizer.decode(learner.sent_vector).shape == (1, len(X))


class TestTask:
    @pytest.mark.parametrize("settings", [{}, {"loss": "squared"}, {"preset": "paper"}])
    def test_settings_do_not_change_it(self, settings):
        nodes = make_nodes(X, Y, X, "ab", task="regression")
        assert train_model(nodes, DmlpConfig(max_rounds=1, **settings)).n_classes == 0

    def test_leader_does_not_override_it(self):
        with pytest.raises(UserError, match="shop: The node's labels disagree"):
            train_model([make_party("bank", Y), make_party("shop", Y, task="regression")], CONFIG)


class TestHidden:
    @pytest.mark.parametrize("settings", [{"hidden_units": 64}, {"hidden_layers": 0}, {"preset": "paper"}])
    def test_settings_do_not_change_it(self, settings):
        nodes = make_bank_and_shop(hidden=(5, 3))
        train_model(nodes, DmlpConfig(max_rounds=1, **settings))
        assert get_learner(nodes[1]).data.architecture.hidden_widths == (5, 3)

    def test_encrypted_mode_does_not_ignore_it(self):
        with pytest.raises(UserError, match=r"shop: `Owner\(hidden=\)` or --hidden has no effect"):
            train_model([make_party("bank", Y), make_party("shop", hidden=5)], CONFIG)


class TestModule:
    @pytest.mark.parametrize("settings", [{"hidden_units": 64}, {"preset": "paper"}])
    def test_settings_do_not_replace_it(self, settings):
        torch = pytest.importorskip("torch")
        nodes = make_bank_and_shop(module=torch.nn.Linear)
        train_model(nodes, DmlpConfig(max_rounds=1, **settings))
        assert get_learner(nodes[1]).weights.size == 3  # Two inputs and a bias.


class TestAllowNewPeers:
    REFUSAL = r"a: .*--allow-new-peers, or pass `Owner\(allow_new_peers=True\)`"

    def test_subset_in_finish_request_gives_no_second_sum(self):
        a, b, c = make_nodes(X, Y, X)
        train_model([a, b, c], CONFIG)
        reducing_nodes = [rewrite_requests(node, m.FinishRequest, nodes=["a", "b"]) for node in (a, b)]
        reduced = train_model([*reducing_nodes, c], CONFIG).model_copy(update={"nodes": ["a", "b"]})
        with pytest.raises(UserError, match=self.REFUSAL):
            predict_rows(reduced, [a, b])

    def test_gossip_peer_refuses_new_label_holder(self):
        bank, a = make_node("bank", (X, Y), share_labels_with=["a"]), make_node("a", X, accept_labels_from=["bank"])
        train_model([bank, a], CONFIG)
        with pytest.raises(UserError, match=self.REFUSAL):
            train_model([make_node("telco", (X, Y)), a], CONFIG)


class TestAllowGaps:
    def test_refused_node_answers_no_further_request(self):
        table = pd.DataFrame(X[:, :2], columns=["spend", "visits"])
        nodes = [make_node("a", (X, Y), X), make_node("b", (table, Y), table.assign(spend=np.nan))]
        with pytest.raises(UserError, match=r"--allow-gaps, or pass `Owner\(allow_gaps=True\)`"):
            predict_rows(train_model(nodes, CONFIG), nodes, allow_missing=True)
        assert "out of order" in get_error_reason(nodes[1], m.MaskedOutputsRequest(nodes=["a", "b"], stop=5))


class TestAllowDrift:
    def test_refused_node_answers_no_further_request(self):
        nodes = [make_node("a", (X, Y), X), make_node("b", (X, Y), 100 * X)]
        with pytest.raises(UserError, match=r"--allow-drift, or pass `Owner\(allow_drift=True\)`"):
            predict_rows(train_model(nodes, CONFIG), nodes, allow_missing=True)
        assert "out of order" in get_error_reason(nodes[1], m.MaskedOutputsRequest(nodes=["a", "b"], stop=5))


class TestKeep:
    def test_refused_node_takes_no_step(self):
        bank, _ = make_bank_and_shop()
        shop = make_node("shop", (pd.DataFrame({"copy": Y}), None, IDS), accept_labels_from=["bank"], keep=["other"])
        with pytest.raises(UserError, match=r"--keep COLUMN or `Owner\(keep="):
            train_model([bank, shop], UNPAIRED_CONFIG)
        step = m.StepRequest(
            membership_version=0, round=1, node_count=2, directive=m.StepDirective(), peer_vector=None, peer="bank"
        )
        assert "before the samples were aligned" in get_error_reason(shop, step)


class TestOut:
    def test_test_data_flag_does_not_replace_it(self, encrypted_federation):
        training, (bank, shop) = encrypted_federation
        bank.node.owner = Owner()
        with pytest.raises(UserError, match="--out FILE"):
            predict_rows(training, [bank, shop])
        with pytest.raises(UserError, match="bank: The node has no prediction data"):
            predict_rows(training, [rewrite_requests(bank, m.OpenEncryptedModelRequest, use_test_data=True), shop])


class TestSharePredictions:
    @pytest.fixture
    def federation(self, encrypted_federation, tmp_path):
        training, nodes = encrypted_federation
        nodes[0].node.owner = Owner(out=tmp_path / "scores.csv")
        return training, nodes

    def test_request_options_do_not_share_predictions(self, federation):
        assert predict_rows(*federation, balanced=True, allow_missing=True).kept_by == "bank"
        evaluation = m.EvaluateRequest(config=CONFIG)
        assert "out of order" in get_error_reason(federation[1][0], evaluation)

    def test_server_cannot_name_ids(self, federation):
        with pytest.raises(UserError, match="Omit --ids"):
            predict_rows(*federation, ids=IDS[:1])

    def test_encrypted_model_does_not_open_for_gossip(self, federation):
        training, nodes = federation
        with pytest.raises(UserError, match=r"(?s)bank: .*in the encrypted mode.*shop: .*in the encrypted mode"):
            predict_rows(training.model_copy(update={"is_encrypted": False}), nodes)

    def test_gossip_model_does_not_open_in_encrypted_mode(self):
        nodes = make_bank_and_shop()
        with pytest.raises(UserError, match=r"(?s)bank: .*trained by gossip.*shop: .*trained by gossip"):
            predict_rows(train_model(nodes, CONFIG).model_copy(update={"is_encrypted": True}), nodes)
