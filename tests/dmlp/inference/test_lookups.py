"""What the lookups of a service disclose in the encrypted mode, and how a passive party accounts for them."""

from dataclasses import replace

import numpy as np
import pytest

from flower_base.crypto.secure_channel import SecureChannel
from flower_base.protocol.workflow import NodeFailureError
from flower_base.server.session import Session
from flower_base.storage.audit_log import read_summaries
from flower_base.transport.local import LocalTransport
from flower_dmlp.inference.service import create_empty_rows, create_service_spec
from flower_dmlp.node.encrypted.label_holder.service_handler import LabelHolderServiceHandler
from flower_dmlp.node.encrypted.messages import LabelHolderRequest, PassivePartyReply
from flower_dmlp.rows import Rows
from tests.dmlp.inference.customer_federation import CustomerFederation


@pytest.fixture
def federation(tmp_path):
    federation = CustomerFederation("encrypted", directory=tmp_path)
    federation.local_node._load_prediction_data = create_empty_rows
    return federation


@pytest.fixture
def shop_messages(monkeypatch):
    """The plaintexts that the shop sends and receives."""
    messages = []
    encrypt = SecureChannel.encrypt

    def record_and_encrypt(self, message, recipient, *args, **kwargs):
        if "shop" in (self.name, recipient):
            messages.append(message)
        return encrypt(self, message, recipient, *args, **kwargs)

    monkeypatch.setattr(SecureChannel, "encrypt", record_and_encrypt)
    return messages


def open_service(federation):
    """Open the model, and return a function that scores the new customers at the given indices."""
    spec = create_service_spec(federation.training, federation.local_node, ["id"])
    session = Session(spec, LocalTransport(federation.nodes), join_timeout=0)
    model = session.run()
    rows = federation.get_new_customers("bank").reset_index().to_dict("records")

    def score_rows(*indices):
        request = model.parse_rows([rows[index] for index in indices])
        return session.run_next_job(
            model.score_requests([request], explain=False, check_drift=False, excluded_nodes=())
        )

    return score_rows


def get_cached_shop_scores(federation):
    return federation.local_node.get_handler(LabelHolderServiceHandler).score_cache["shop"]


def has_products(messages):
    return any(message.products for message in messages if isinstance(message, PassivePartyReply))


def test_lookup_hides_repeated_and_known_ids_from_passive_party(federation, shop_messages):
    score_rows = open_service(federation)
    shop_messages.clear()
    assert [score_rows(index)["status"][0] for index in (99, 99, 0)] == ["ok", "ok", "without shop"]
    requests = [message for message in shop_messages if isinstance(message, LabelHolderRequest)]
    blinded_ids = {request.match.blinded_ids.tobytes() for request in requests}
    assert len(blinded_ids) == 3
    assert set(map(len, blinded_ids)) == {32}
    assert not has_products(shop_messages)
    assert all(message.match.tags is None for message in shop_messages if isinstance(message, PassivePartyReply))


def test_label_holder_caches_masked_scores_across_sessions(federation, shop_messages):
    probability = open_service(federation)(99)["p_1"][0]
    masked_scores = get_cached_shop_scores(federation).slices[0].values
    assert np.abs(masked_scores).mean() == pytest.approx(2**38, rel=0.15)  # The mean of uniform values.
    shop_messages.clear()
    assert open_service(federation)(99)["p_1"][0] == probability
    assert not has_products(shop_messages)


def test_changed_prediction_data_invalidates_cached_scores(federation, shop_messages):
    probability = open_service(federation)(99)["p_1"][0]
    old_tags = set(map(bytes, get_cached_shop_scores(federation).tags))
    shop = federation.get_new_customers("shop")
    federation.nodes[1].node._load_prediction_data = lambda schema: Rows(shop + 1, None, shop.index)
    shop_messages.clear()
    assert open_service(federation)(99)["p_1"][0] > probability
    assert has_products(shop_messages)
    assert old_tags.isdisjoint(map(bytes, get_cached_shop_scores(federation).tags))


def test_lookups_consume_id_budget_and_are_audited(federation, tmp_path):
    shop = federation.nodes[1].node
    shop.owner = replace(shop.owner, max_ids=603)
    score_rows = open_service(federation)
    score_rows(1, 2, 2)
    score_rows(3)
    with pytest.raises(NodeFailureError, match=r"shop: .* 603 ids"):
        score_rows(4)
    with pytest.raises(NodeFailureError, match="--max-ids 604"):
        open_service(federation)
    (summary,) = (summary for summary in read_summaries(tmp_path / "shop") if "keys" in summary.description)
    assert (summary.message_count, summary.row_count, summary.peers) == (2, 3, ["bank"])
