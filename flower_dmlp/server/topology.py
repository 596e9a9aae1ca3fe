"""The communication graph of gossip training, and the matching of its nodes in each round."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from flower_base.errors import UserError

if TYPE_CHECKING:
    import networkx as nx

_MATCHING_STREAM = 3  # Separates the matchings from the other random streams of the public seed.
_MAX_GRAPH_DRAWS = 100  # A random regular graph of degree 3 or more is almost always connected.


@dataclass
class Topology:
    """A connected graph on the sorted node `names`, as the setting `topology` specifies it in `spec`.

    The first node is the hub of a star. If `is_fair` is false, matchings are uniformly random, as in the paper.
    """

    spec: str
    names: list[str]
    seed: int
    is_fair: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        self._removed_names: list[str] = []
        self._rebuild()

    def remove_node(self, name: str) -> None:
        """Remove a node. A named graph is rebuilt on the other nodes, and an edge list must stay connected."""
        self._removed_names.append(name)
        self.names = [other for other in self.names if other != name]
        self._rebuild()

    def compute_matching(self, round_number: int, present: Collection[str]) -> dict[str, str]:
        """Return the peer of each `present` node that is paired in `round_number`.

        With random matchings, one of three nodes is often unpaired for so long that early stopping ends the run. Fair
        matchings prevent that. They use the pairings of a run without absences, so that a resumed run has the same.
        """
        if self._last_paired.max() >= round_number:
            self._last_paired.fill(0)
        if self.is_fair:
            for earlier_round in range(self._last_paired.max() + 1, round_number):
                for first, second in self._select_pairs(earlier_round, np.ones(len(self.names), bool)):
                    self._last_paired[first, second] = self._last_paired[second, first] = earlier_round
        matching = {}
        for first, second in self._select_pairs(round_number, np.array([name in present for name in self.names])):
            matching[self.names[first]] = self.names[second]
            matching[self.names[second]] = self.names[first]
        return matching

    def _select_pairs(self, round_number: int, is_available: np.ndarray) -> list[tuple[int, int]]:
        """Pair the available nodes greedily, and clear their entries in `is_available`.

        The node that has been unpaired for the most rounds selects its least recently paired neighbor. Ties are broken
        at random.
        """
        rng = np.random.default_rng([self.seed, _MATCHING_STREAM, round_number])
        latest_rounds = self._last_paired.max(axis=1)
        pairs = []
        for node in sorted(rng.permutation(len(is_available)), key=lambda index: latest_rounds[index]):
            if not is_available[node]:
                continue
            neighbors = np.flatnonzero(self._adjacency[node] & is_available)
            if len(neighbors):
                last_paired = self._last_paired[node, neighbors]
                candidates = neighbors[last_paired == last_paired.min()]
                peer = candidates[rng.integers(len(candidates))]
                is_available[[node, peer]] = False
                pairs.append((int(node), int(peer)))
        return pairs

    def _rebuild(self) -> None:
        self._adjacency = self._create_adjacency_matrix()
        self._last_paired = np.zeros(self._adjacency.shape, int)  # The last round of each pair, or 0.

    def _create_adjacency_matrix(self) -> np.ndarray:
        if self.spec == "complete" or len(self.names) == 1:
            return ~np.eye(len(self.names), dtype=bool)
        import networkx as nx

        graph = self._create_graph()
        if not nx.is_connected(graph):
            components = (sorted(self.names[index] for index in nodes) for nodes in nx.connected_components(graph))
            raise UserError(
                f"`topology` is disconnected, with the components {' and '.join(map(str, components))}. "
                "Add edges between them."
            )
        adjacency: np.ndarray = nx.to_numpy_array(graph, range(len(self.names)), dtype=bool)
        np.fill_diagonal(adjacency, False)
        return adjacency

    def _create_graph(self) -> nx.Graph:
        import networkx as nx

        node_count = len(self.names)
        graph_type, _, degree = self.spec.partition(":")
        if self.spec == "ring":
            return nx.cycle_graph(node_count)
        if self.spec == "star":
            return nx.star_graph(node_count - 1)
        if graph_type == "regular" and degree.isdecimal():
            return _create_regular_graph(node_count, int(degree), self.seed)
        graph = nx.empty_graph(node_count)
        for first, second in map(self._parse_edge, self.spec.split(",")):
            if first in self.names and second in self.names:
                graph.add_edge(self.names.index(first), self.names.index(second))
        return graph

    def _parse_edge(self, text: str) -> tuple[str, str]:
        """Split `text` at the one hyphen that separates two node names or indices. Names may contain hyphens."""
        text = text.strip()
        all_names = sorted([*self.names, *self._removed_names])
        names = {str(index): name for index, name in enumerate(all_names)} | {name: name for name in all_names}
        splits = [(text[:index], text[index + 1 :]) for index, character in enumerate(text) if character == "-"]
        edges = [(names[first], names[second]) for first, second in splits if first in names and second in names]
        if len(edges) != 1:
            raise UserError(
                f"`topology` contains {text!r}, which is not one edge between two of {', '.join(all_names)}. "
                "Use complete, ring, star, regular:DEGREE, or edges such as a-b,b-c."
            )
        return edges[0]


def _create_regular_graph(node_count: int, degree: int, seed: int) -> nx.Graph:
    import networkx as nx

    if degree >= node_count - 1:
        return nx.complete_graph(node_count)
    if degree == 2:
        return nx.cycle_graph(np.random.default_rng(seed).permutation(node_count).tolist())
    # No regular graph has an odd degree and an odd node count, so an extra node is added and merged into the first.
    extra_count = node_count * degree % 2
    for draw in range(_MAX_GRAPH_DRAWS):
        graph = nx.random_regular_graph(degree, node_count + extra_count, seed + draw)
        if nx.is_connected(graph):
            break
    return nx.contracted_nodes(graph, 0, node_count, store_contraction_as=None) if extra_count else graph
