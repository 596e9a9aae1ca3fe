"""The label holder in a service. It fetches the masked scores of all rows once, and unmasks a few for each request.

A lookup sends each passive party only the blinded ids, so the party learns only their number.
"""

import secrets
from dataclasses import dataclass, field

import numpy as np

from flower_base.protocol.serialization import ProtocolMessage
from flower_dmlp import messages as m
from flower_dmlp.node.encrypted.label_holder.exchange import MaskedSlice
from flower_dmlp.node.encrypted.label_holder.prediction_handler import LabelHolderPredictionHandler
from flower_dmlp.node.encrypted.label_holder.row_alignment import IdQuery
from flower_dmlp.node.encrypted.messages import LabelHolderRequest, MatchReply, MatchRequest, PassivePartyReply

_BLINDING_SECRET_BYTES = 32


@dataclass
class MaskedScores:
    """The scores of one version of a passive party's data, and the `tags` of its rows."""

    tags: np.ndarray
    slices: list[MaskedSlice] = field(default_factory=list)


@dataclass(repr=False)
class LabelHolderServiceHandler(LabelHolderPredictionHandler):
    """Opens as a prediction of no rows. A party's entry in `score_cache` is reused if its tags are unchanged."""

    score_cache: dict[str, MaskedScores]
    _fetched_scores: dict[str, MaskedScores] = field(default_factory=dict, init=False)
    _lookup: IdQuery = field(default_factory=lambda: IdQuery([], 0, b""), init=False)

    @property
    def row_count(self) -> int:
        return self._lookup.row_count

    def set_lookup_ids(self, ids: list[str]) -> None:
        """Set the `ids` that the next `LookupRequest` queries."""
        self._lookup = IdQuery(ids, len(ids), secrets.token_bytes(_BLINDING_SECRET_BYTES))
        self._alignments = {}
        self._scores = {}

    def handle_request(self, request: ProtocolMessage) -> ProtocolMessage:
        if not isinstance(request, m.LookupRequest):
            return super().handle_request(request)
        self._position = m.ProtocolPosition(m.Phase.LOOKUP, self._position.task_index + 1)
        lookup = LabelHolderRequest(match=MatchRequest(blinded_ids=self._lookup.blinded_ids, include_tags=False))
        ciphertexts = {party: self.channel.encrypt(lookup, party, self._position) for party in self.passive_parties}
        return m.RelayReply(ciphertexts=ciphertexts, position=self._position)

    def _relay(self, relay: m.RelayRequest) -> m.RelayReply:
        if self._position.phase is not m.Phase.LOOKUP:
            return super()._relay(relay)
        for party in (party for party in self.passive_parties if party in relay.ciphertexts):
            reply = self.channel.decrypt(relay.ciphertexts[party], PassivePartyReply, party, self._position)
            assert reply.match
            cached = self.score_cache[party]
            self._align_rows(party, self._lookup, reply.match.model_copy(update={"tags": cached.tags}))
            for masked in cached.slices:
                super()._receive_scores(party, masked)
        return m.RelayReply(is_final=True)

    def _receive_match(self, party: str, reply: MatchReply) -> None:
        super()._receive_match(party, reply)
        assert reply.tags is not None
        if party not in self.score_cache or not np.array_equal(self.score_cache[party].tags, reply.tags):
            self.score_cache.pop(party, None)
            self._fetched_scores[party] = MaskedScores(reply.tags)

    def _needs_scores(self, party: str) -> bool:
        return party in self._fetched_scores

    def _receive_scores(self, party: str, masked: MaskedSlice) -> None:
        self._fetched_scores[party].slices.append(masked)

    def _finish(self) -> None:
        self.score_cache |= self._fetched_scores
