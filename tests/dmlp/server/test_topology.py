from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flower_base.errors import UserError
from flower_dmlp.config import DmlpConfig
from flower_dmlp.server.topology import Topology
from tests.dmlp.federation import make_nodes, make_table, predict_rows, train_model


def count_pairings(topology, round_count=200):
    """Count how often each pair of one-letter nodes, such as "ab", is matched."""
    matchings = (topology.compute_matching(index + 1, topology.names) for index in range(round_count))
    return Counter(node + peer for matching in matchings for node, peer in matching.items() if node < peer)


@given(st.sampled_from(["complete", "ring", "star", "regular:2", "regular:3"]), st.integers(2, 100))
def test_matching_is_symmetric_and_excludes_absent_nodes(spec, node_count):
    names = [f"n{index}" for index in range(node_count)]
    topology = Topology(spec, names, seed=node_count)
    matching = topology.compute_matching(1, names[:-1])
    assert all(matching[peer] == node != peer for node, peer in matching.items())
    assert names[-1] not in matching
    assert topology.compute_matching(1, names)
    assert matching == Topology(spec, names, seed=node_count).compute_matching(1, names[:-1])


@pytest.mark.parametrize(
    ("spec", "expected_edges"),
    [
        ("complete", "ab ac ad bc bd cd"),
        ("ring", "ab bc cd ad"),
        ("star", "ab ac ad"),
        ("a-c, c-b,b-d", "ac bc bd"),
        ("0-1,1-2,2-3", "ab bc cd"),
    ],
)
def test_matchings_use_exactly_the_graph_edges(spec, expected_edges):
    assert set(count_pairings(Topology(spec, list("abcd"), 0))) == set(expected_edges.split())


@given(st.sampled_from([("complete", 3, 3), ("complete", 4, 3), ("star", 5, 4)]), st.integers(0, 99))
def test_small_graph_uses_every_edge_before_repeating_one(case, seed):
    spec, node_count, cycle_length = case
    topology = Topology(spec, list("abcde"[:node_count]), seed)
    assert set(count_pairings(topology, 5 * cycle_length).values()) == {5}
    assert set(count_pairings(topology, cycle_length).values()) == {1}


def test_unfair_matchings_are_uniformly_random():
    topology = Topology("complete", list("abc"), 0, is_fair=False)
    matchings = [topology.compute_matching(round_number, "abc") for round_number in range(1, 301)]
    assert 70 < sum(previous == current for previous, current in pairwise(matchings)) < 130


def test_matching_is_independent_of_earlier_calls():
    names = list("abcdefg")
    uninterrupted = Topology("complete", names, 1)
    for round_number in range(1, 9):
        uninterrupted.compute_matching(round_number, "abcd")
    assert uninterrupted.compute_matching(9, names) == Topology("complete", names, 1).compute_matching(9, names)


def test_regular_graph_has_requested_degree():
    edges = count_pairings(Topology("regular:3", list("abcdefgh"), 0))
    assert set(Counter("".join(edges)).values()) == {3}


def test_edge_list_accepts_names_with_hyphens():
    assert Topology("n-1-n-2", ["n-1", "n-2"], 0).compute_matching(1, ["n-1", "n-2"])["n-1"] == "n-2"


@pytest.mark.parametrize(
    ("spec", "message"),
    [("a-b,c-d", "disconnected"), ("regular:1", "disconnected"), ("mesh", "Use complete, ring")],
)
def test_invalid_topology_is_rejected(spec, message):
    with pytest.raises(UserError, match=message):
        Topology(spec, list("abcd"), 0)


@pytest.mark.parametrize(("node_count", "spec"), [(2, "complete"), (5, "ring"), (5, "star"), (100, "complete")])
def test_training_converges_for_any_size_and_topology(node_count, spec):
    column_count = max(node_count, 10)
    x, y = make_table(2000, column_count)
    x_test, y_test = make_table(300, column_count, seed=1)
    nodes = make_nodes(x, y, x_test, [f"n{index}" for index in range(node_count)])
    training = train_model(nodes, DmlpConfig(topology=spec, max_rounds=25))
    assert (predict_rows(training, nodes).labels() == y_test).mean() > 0.8
