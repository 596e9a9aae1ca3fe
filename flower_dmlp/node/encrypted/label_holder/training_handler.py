"""The label holder in training. It drives the exchange with the passive parties, one chunk at a time.

`Phase.MATCHING` aligns the rows. Each step of `Phase.PRODUCTS` requests both Fᵀr and F d, where d follows from the
previous step, which halves the round trips. `Phase.STORING` sends each passive party its encrypted weights.
The checkpoint is saved after every chunk, so any process can handle the next.
"""

import logging
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from flower_base.crypto.bfv import QUERY_CIPHERTEXT_BYTES, SecretKey
from flower_base.crypto.encrypted_matmul import Side, TileLayout, encrypt_vectors, quantize_vectors
from flower_base.crypto.keys import compute_digest
from flower_base.protocol.progress import report_progress
from flower_dmlp.messages import Phase, ProtocolPosition, RelayReply, RelayRequest, format_noise_cost
from flower_dmlp.node.alignment import is_overlap_too_small
from flower_dmlp.node.encrypted import handler, messages
from flower_dmlp.node.encrypted.label_holder import exchange
from flower_dmlp.node.encrypted.label_holder.exchange import Chunk, ProductSlice, Task
from flower_dmlp.node.encrypted.label_holder.learner import LabelHolderLearner
from flower_dmlp.node.encrypted.label_holder.row_alignment import IdQuery
from flower_dmlp.node.encrypted.label_holder.subspace import SearchSubspace
from flower_dmlp.node.encrypted.label_holder.training_rows import TrainingRows
from flower_dmlp.node.encrypted.label_holder.training_state import CheckpointMetadata, TrainingState
from flower_dmlp.node.encrypted.messages import LabelHolderRequest, PassivePartyReply
from flower_dmlp.node.job_handler import BLINDED_IDS
from flower_dmlp.node.model_records import PassivePartyMetadata
from flower_dmlp.rows import ID_MISMATCH_HINT

log = logging.getLogger(__name__)

_BLINDING_SECRET_DOMAIN = b"blinding secret "
_MIN_EFFECTIVE_IDS = 30
_MIN_EFFECTIVE_FRACTION = 0.25  # Applies instead to a table that is too small for that count.


class _Operand(NamedTuple):
    quantized: np.ndarray
    scales: np.ndarray


@dataclass(repr=False)
class LabelHolderTrainingHandler(handler.EncryptedTrainingHandler):
    disclosures: ClassVar = {
        Phase.MATCHING: handler.PhaseDisclosure(BLINDED_IDS),
        Phase.PRODUCTS: handler.PhaseDisclosure("residuals and directions, encrypted", counts_rows=False),
        Phase.STORING: handler.PhaseDisclosure("the peer's weights, encrypted", counts_rows=False),
    }
    _cached_state: TrainingState | None = field(default=None, init=False)
    _cached_id_query: IdQuery | None = field(default=None, init=False)

    @cached_property
    def passive_parties(self) -> list[str]:
        return [name for name in self.request.peers.keys if name != self.identity.name]

    @property
    def training_state(self) -> TrainingState:
        """The progress of the training, which is loaded from the checkpoint if this process does not have it."""
        if self._cached_state is None:
            store = self.identity.store
            name = self._checkpoint_name if self._checkpoint_name in store else self._main_checkpoint_name
            state = TrainingState.from_record(store.load(name), self._rows, self.owner.module)
            if state.passive_parties != self.passive_parties:
                state.retain_parties(self.passive_parties)
            self._cached_state = state
        return self._cached_state

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        self._cached_state = None  # Another process may have advanced the checkpoint.

    @cached_property
    def _rows(self) -> TrainingRows:
        return TrainingRows.from_data(self.load_rows(), self.owner, self.request.config)

    @property
    def _id_query(self) -> IdQuery:
        if self._cached_id_query is None:
            # Every attempt at this training sends the same blinded ids, so that a passive party charges them once.
            secret = compute_digest(_BLINDING_SECRET_DOMAIN, self.training_state.secret_key.serialized)
            self._cached_id_query = IdQuery(self._rows.ids, len(self._rows.labels.values), secret)
        return self._cached_id_query

    @cached_property
    def _checkpoint_name(self) -> str:
        """A training that lost a party continues under another name, so that the complete one can be resumed."""
        main_record = self.identity.store.load(self._main_checkpoint_name)
        if CheckpointMetadata.model_validate(main_record.meta).passive_parties == self.passive_parties:
            return self._main_checkpoint_name
        return f"{self._main_checkpoint_name}.{compute_digest(repr(self.passive_parties).encode())[:8].hex()}"

    def _open(self) -> RelayReply:
        store = self.identity.store
        if self._main_checkpoint_name not in store:
            report_progress("Fitting the local model")
            handler.delete_checkpoints(store)
            learner = LabelHolderLearner.from_local_fit(self._rows, self.identity, self.owner.module)
            self._cached_state = TrainingState(learner, SecretKey(), self.passive_parties)
            store.save(self._main_checkpoint_name, self._cached_state.to_record())
        return self._send_chunk()

    def _relay(self, relay: RelayRequest) -> RelayReply:
        if relay.position.phase is Phase.STORING:
            return self._send_weights(acknowledged=relay.position)
        # A request for an earlier position is a retry, and gets the pending chunk again.
        if relay.position == self.training_state.position and (relay.ciphertexts or not self.passive_parties):
            try:
                self._receive_chunk(relay.ciphertexts)
                self.identity.store.save(self._checkpoint_name, self.training_state.to_record())
            except BaseException:
                self._cached_state = None  # It may be partly updated, so the checkpoint is loaded again.
                raise
        return self._send_weights() if relay.stop else self._send_chunk()

    def _get_pending_chunk(self) -> Chunk:
        state = self.training_state
        tasks = []
        for party in self.passive_parties:
            row_count = self.request.row_counts[party]
            if state.position.phase is Phase.MATCHING:
                tasks.append(exchange.create_match_task(party, self.row_count, row_count))
            else:
                feature_count = len(state.learner.subspaces[party].variances)
                output_groups = exchange.group_outputs(row_count, self._rows.output_count)
                tasks += exchange.create_product_tasks(party, row_count, feature_count, output_groups)
        return Chunk(self.channel, state.position, tasks)

    def _send_chunk(self) -> RelayReply:
        position = self.training_state.position
        round_number = max(position.step - 1, 0)  # The first step of products brings only a gradient.
        if round_number > self._rows.planned_rounds:
            return self._send_weights()
        chunk = self._get_pending_chunk()
        return RelayReply(
            ciphertexts=chunk.encrypt_requests(self._create_request),
            position=position,
            rounds=round_number,
            planned_rounds=self._rows.planned_rounds,
            ends_round=round_number > 0 and chunk.ends_step,
        )

    def _create_request(self, party: str, slices: list[ProductSlice]) -> LabelHolderRequest:
        state = self.training_state
        if state.position.phase is Phase.MATCHING:
            value_count = self._rows.planned_rounds * self._rows.output_count
            match = messages.MatchRequest(blinded_ids=self._id_query.blinded_ids, planned_value_count=value_count)
            return LabelHolderRequest(match=match)
        operands = self._compute_operands(party)
        products = []
        for block_index, rows, _, outputs, layout in slices:
            ciphertexts = {}
            for side, operand in operands.items():
                vectors = operand.quantized[outputs, rows] if side == "left" else operand.quantized[outputs]
                ciphertexts[side] = encrypt_vectors(state.secret_key, layout, side, vectors)
            products.append(
                messages.ProductRequest(block_index=block_index, vector_count=layout.vector_count, operands=ciphertexts)
            )
        return LabelHolderRequest(public_key=state.secret_key.public_key, products=products)

    def _compute_operands(self, party: str) -> dict[Side, _Operand]:
        """Return the residuals r (`left`) and the directions d (`right`) that `party` multiplies in this step."""
        state = self.training_state
        subspace = state.learner.subspaces[party]
        operands: dict[Side, _Operand] = {}
        if state.position.step <= self._rows.planned_rounds:
            # An excluded party gets zeros, since a sum over few rows would reveal their features.
            residuals = state.learner.compute_residuals() * subspace.membership
            operands["left"] = _Operand(*state.alignments[party].quantize_residuals(residuals))
        if state.position.step > Phase.PRODUCTS:
            operands["right"] = _quantize_weights(subspace.pending_directions, min_norm=1)
        return operands

    def _receive_chunk(self, ciphertexts: dict[str, bytes]) -> None:
        state = self.training_state
        is_matching = state.position.phase is Phase.MATCHING
        chunk = self._get_pending_chunk()
        for party, slices, reply in chunk.decrypt_replies(ciphertexts):
            if is_matching:
                self._receive_match(party, reply)
            else:
                self._receive_products(party, slices, reply)
        state.position = chunk.next_position
        if chunk.ends_step and is_matching:
            self._cached_id_query = None  # Frees the blinded ids.
        elif chunk.ends_step:
            state.learner.complete_step()

    def _receive_match(self, party: str, reply: PassivePartyReply) -> None:
        assert reply.match
        state = self.training_state
        alignment = self._id_query.align_rows(party, reply.match)
        state.alignments[party] = alignment
        state.learner.add_party(party, reply.match.variances, alignment.membership)
        common_count = len(np.unique(alignment.party_row_indices[alignment.membership]))
        smallest_count = min(self.row_count, alignment.party_row_count)
        effective_count = self._rows.count_effective_ids(alignment.membership)
        min_effective_count = min(_MIN_EFFECTIVE_IDS, _MIN_EFFECTIVE_FRACTION * common_count)
        summary = (
            f"{party} has {alignment.party_row_count:,} rows, and knows {common_count:,} of the {self.row_count:,} "
            "ids here"
        )
        if is_overlap_too_small(common_count, smallest_count):
            state.learner.exclude_party(party, f"{summary}, too few to train. {ID_MISMATCH_HINT}")
        elif effective_count < min_effective_count:
            reason = f"{summary}, but their weights make them count as {effective_count:.0f}, too few to train."
            state.learner.exclude_party(party, f"{reason} Check the weights and the validation rows.")
        elif common_count < smallest_count / 4:
            log.warning("%s, under a quarter of either. %s", summary, ID_MISMATCH_HINT)
        elif self._rows.ids:
            log.info("%s.", summary)

    def _receive_products(self, party: str, slices: list[ProductSlice], reply: PassivePartyReply) -> None:
        state = self.training_state
        subspace = state.learner.subspaces[party]
        subspace.score_noise = reply.score_noise
        operands = self._compute_operands(party)
        for product_slice, product in zip(slices, reply.products, strict=True):
            if "left" in operands:
                gradient = product_slice.decrypt_gradient(state.secret_key, product, operands["left"].scales)
                subspace.gradient[product_slice.outputs] += gradient
            if "right" in operands:
                masked = product_slice.decrypt_scores(state.secret_key, product)
                state.alignments[party].unmask_scores(masked, operands["right"].scales, out=subspace.pending_scores)

    def _send_weights(self, acknowledged: ProtocolPosition | None = None) -> RelayReply:
        """Store the local model and send the first chunk of weights, or send the chunk after `acknowledged`."""
        state = self.training_state
        name = self.identity.name
        completed_rounds = state.learner.completed_rounds
        weights = {
            party: _FinalWeights(
                state.learner.subspaces[party], self.request.row_counts[party], state.learner.prediction_min_norm
            )
            for party in self.passive_parties
        }
        tasks = [Task(party, party_weights.byte_count) for party, party_weights in weights.items()]
        task_index = 0 if acknowledged is None else Chunk(self.channel, acknowledged, tasks).end_index
        if task_index == 0:
            model = state.learner.create_model(state.secret_key, {party: weights[party].metadata for party in weights})
            model.save(self.identity.store, self.request.model_id)
            if self.identity.store.is_persistent:
                log.info(model.metadata.contributions[name].headline(name))
                if model.metadata.noise_cost:
                    log.info(format_noise_cost(model.metadata.noise_cost, len(model.metadata.classes)))
        position = ProtocolPosition(Phase.STORING, task_index)
        chunk = Chunk(self.channel, position, tasks)
        return RelayReply(
            ciphertexts=chunk.encrypt_requests(
                lambda party, _: weights[party].create_request(state.secret_key, completed_rounds)
            ),
            position=position,
            rounds=completed_rounds,
            planned_rounds=self._rows.planned_rounds,
            is_final=chunk.ends_step,
        )


class _FinalWeights:
    """The quantized weights of a passive party with `row_count` rows, and the `metadata` to decrypt its scores."""

    def __init__(self, subspace: SearchSubspace, row_count: int, min_norm: float) -> None:
        output_count, feature_count = subspace.weights.shape
        self._quantized, scales = _quantize_weights(subspace.weights, min_norm)
        self._layouts = []
        for outputs in exchange.group_outputs(row_count, output_count):
            vector_count = outputs.stop - outputs.start
            best_layout = TileLayout.from_shape(vector_count, min(row_count, messages.BLOCK_ROWS), feature_count)
            tile_width = min(best_layout.tile_width, messages.MAX_STORED_TILE_WIDTH)
            self._layouts.append(TileLayout(vector_count, row_count, feature_count, tile_width))
        self.metadata = PassivePartyMetadata(
            row_count=row_count,
            matched_row_count=int(np.count_nonzero(subspace.membership)),
            feature_count=feature_count,
            tiles=[(layout.vector_count, layout.tile_width) for layout in self._layouts],
            scales=scales.ravel().tolist(),
        )
        self.byte_count = sum(layout.count_ciphertexts("right")[0] for layout in self._layouts) * QUERY_CIPHERTEXT_BYTES

    def create_request(self, key: SecretKey, completed_rounds: int) -> LabelHolderRequest:
        weights = [
            messages.EncryptedWeights(
                output_count=layout.vector_count,
                tile_width=layout.tile_width,
                ciphertexts=encrypt_vectors(key, layout, "right", self._quantized[outputs]),
            )
            for outputs, layout in zip(self.metadata.output_groups, self._layouts, strict=True)
        ]
        return LabelHolderRequest(public_key=key.public_key, weights=weights, completed_rounds=completed_rounds)


def _quantize_weights(weights: np.ndarray, min_norm: float) -> _Operand:
    """Quantize (outputs, features) `weights`, so that their product with any row of 16-bit features is in range."""
    return _Operand(*quantize_vectors(weights, messages.compute_max_row_norm(weights.shape[1]), min_norm))
