"""A node's audit log says what it sent and to whom, and contains none of the data."""

import re

from flower_base.storage.audit_log import SERVER_PEER, read_summaries
from tests.dmlp.encrypted_federation import TWO_ROUND_CONFIG, create_encrypted_nodes
from tests.dmlp.federation import predict_rows, record_traffic, train_model


def run_audited_jobs(directory, **options):
    """Train and predict, check each node's audit log against its traffic, and return its summaries."""
    nodes = create_encrypted_nodes(
        "abc", passive_rows=slice(50, None), passive_test_rows=slice(30, None), directory=directory, **options
    )
    traffic_by_node = {name: [] for name in "abc"}
    recorded_nodes = list(map(record_traffic, nodes, traffic_by_node.values(), strict=True))
    training = train_model(recorded_nodes, TWO_ROUND_CONFIG)
    predict_rows(training, recorded_nodes)
    predict_rows(training, recorded_nodes[:2], allow_missing=True)
    summaries_by_node = {name: read_summaries(directory / name) for name in "abc"}
    for name, summaries in summaries_by_node.items():
        traffic = traffic_by_node[name]
        assert sum(summary.message_count for summary in summaries) == len(traffic) / 2
        assert sum(summary.bytes_in + summary.bytes_out for summary in summaries) == sum(map(len, traffic))
        assert summaries[-1].model_id == training.model_id
        assert "planted" not in (directory / name / "audit.jsonl").read_text()
    return summaries_by_node


def has_disclosure(summaries, pattern, peers, row_count=None):
    return any(
        re.search(pattern, summary.description) and summary.peers == peers and row_count in (None, summary.row_count)
        for summary in summaries
    )


def test_audit_describes_encrypted_mode(tmp_path):
    audit = run_audited_jobs(tmp_path)
    assert has_disclosure(audit["a"], "its ids, blinded", ["b", "c"], 600)
    assert has_disclosure(audit["a"], "residuals and directions, encrypted", ["b", "c"])
    assert has_disclosure(audit["a"], "weights, encrypted", ["b", "c"])
    assert has_disclosure(audit["a"], "predictions, with their ids", [SERVER_PEER], 400)
    assert has_disclosure(audit["b"], "^tags", ["a"], 600)
    assert has_disclosure(audit["b"], "^sums of its features", ["a"], 3 * 600)
    assert has_disclosure(audit["b"], "^scores", ["a"], 400)
    assert not any("labels" in summary.description for summaries in audit.values() for summary in summaries)


def test_audit_describes_gossip(tmp_path):
    audit = run_audited_jobs(tmp_path, share_labels_with=["b", "c"], accept_labels_from=["a"], allow_missing=True)
    assert has_disclosure(audit["a"], "labels and weights to b, c", [SERVER_PEER, "b", "c"], 550)
    assert has_disclosure(audit["a"], "ids to predict", [SERVER_PEER], 400)
    assert has_disclosure(audit["a"], "a calibration", [SERVER_PEER])
    assert has_disclosure(audit["b"], "^tags", ["a"], 550)
    assert has_disclosure(audit["b"], "validation rows", ["a"])
    assert has_disclosure(audit["b"], "^masked outputs$", [SERVER_PEER], 370)
    assert any(
        "its estimate" in summary.description and summary.row_count >= 550 for summary in audit["b"] + audit["c"]
    )
