"""A passive party in training. It answers each position once, with new noise, and charges its budgets for that."""

import secrets
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import msgpack
import numpy as np
from pydantic import Field

from flower_base.crypto.bfv import PublicKey
from flower_base.crypto.encrypted_matmul import PlaintextMatrix, Side, TileLayout, compute_quantized_norm
from flower_base.crypto.keys import compute_digest
from flower_base.crypto.noise import derive_noise
from flower_base.errors import RemoteSafeError
from flower_base.protocol.progress import report_progress
from flower_base.protocol.serialization import ProtocolMessage
from flower_base.storage.audit_log import Disclosure
from flower_base.storage.query_budget import QueryBudget
from flower_base.storage.store import Record, StoredSchema
from flower_dmlp import messages as m
from flower_dmlp.node.encrypted import handler, messages
from flower_dmlp.node.encrypted.feature_extractor import FeatureExtractor
from flower_dmlp.node.encrypted.handler import PhaseDisclosure
from flower_dmlp.node.encrypted.messages import LabelHolderRequest, PassivePartyReply, ProductReply, ProductRequest
from flower_dmlp.node.encrypted.passive_party import products
from flower_dmlp.node.encrypted.passive_party.training_ledger import TrainingLedger
from flower_dmlp.node.id_matching import OPRF_KEY_BYTES
from flower_dmlp.node.job_handler import INTERSECTION_TAGS, create_out_of_order_error
from flower_dmlp.node.model_records import (
    MODEL_RECORD_PREFIX,
    WEIGHTS_ARRAY_KEY,
    ScoreNoise,
    StoredWeightGroup,
    StoredWeights,
)
from flower_dmlp.node.peer_consent import admit_label_holder
from flower_dmlp.owner import ID_BUDGET, VALUE_BUDGET
from flower_dmlp.rows import Rows, compute_checksum, require_same_checksum

_LOCK_NAME = "reply"
_LOCK_TIMEOUT = 60.0  # Another process may still be answering a request that the server has repeated.

# Stored keys: in the main checkpoint, in a block's, and in the last reply's.
_OPRF_VALUES_KEY = "values"
_TAG_ORDER_KEY = "order"
_FEATURES_KEY = "features"
_POSITION_KEY = "position"
_REPLY_KEY = "reply"


class _CheckpointMetadata(StoredSchema):
    extractor: dict[str, Any] = Field(alias="part")
    data_checksum: int = Field(alias="checksum")
    oprf_key_hex: str = Field(alias="key")
    max_column_norm: float = Field(alias="length")
    noise_secret_hex: str = Field(default="", alias="noise_secret")  # Formats 2 and 3 lack it.


class _Checkpoint(NamedTuple):
    metadata: _CheckpointMetadata
    extractor_record: Record
    oprf_values: np.ndarray
    tag_order: np.ndarray  # For each row of F, its index among the rows sorted by id.
    noise_secret: bytes


@dataclass(repr=False)
class PassivePartyTrainingHandler(handler.EncryptedTrainingHandler):
    """Stores F in a checkpoint, multiplies it in each step, and finally stores the encrypted weights."""

    disclosures: ClassVar = {
        m.Phase.MATCHING: PhaseDisclosure(INTERSECTION_TAGS),
        m.Phase.PRODUCTS: PhaseDisclosure("sums of its features, and scores that open for the ids asked about"),
        m.Phase.STORING: PhaseDisclosure("nothing", counts_rows=False),
    }
    _matrix_cache: dict[tuple[int, int], PlaintextMatrix] = field(default_factory=dict, init=False)
    _ledger: TrainingLedger = field(default_factory=TrainingLedger, init=False)  # Loaded for each request.
    _spent: dict[str, int] = field(default_factory=dict, init=False)  # What the last request cost.

    def __post_init__(self) -> None:
        super().__post_init__()
        self._id_budget = QueryBudget(self.identity.store, ID_BUDGET, self.owner.max_ids)
        self._value_budget = QueryBudget(self.identity.store, VALUE_BUDGET, self.owner.max_values)

    @property
    def row_count(self) -> int:
        """The number of ids that the label holder asked about."""
        return self._ledger.id_count or 0

    def describe_disclosure(self, request: ProtocolMessage, reply: ProtocolMessage) -> Disclosure:
        disclosure = super().describe_disclosure(request, reply)
        if isinstance(request, m.RelayRequest):
            disclosure.spent = {name: amount for name, amount in self._spent.items() if amount}
        return disclosure

    def _open(self) -> m.RelayReply:
        data = self.load_rows()
        if data.y is not None:
            raise RemoteSafeError("The node has labels, but was not named as the label holder. Run the job again.")
        admit_label_holder(self.identity, self.owner, self.request.label_holder)
        data.require_distinct_ids()
        row_indices = data.sort_by_id(np.arange(len(data)))
        x = data.take_features(row_indices)
        checksum = compute_checksum(x, repr(data.get_ids(row_indices)).encode())
        if self._main_checkpoint_name not in self.identity.store:
            report_progress("Encoding rows")
            handler.delete_checkpoints(self.identity.store)
            extractor = FeatureExtractor.fit(self.identity, x, self.request.label_holder, self.owner.module)
            extractor.metadata.data_profile.record_ids(data.ids)
            data.warn_of_case_variants()
            self._save_checkpoint(extractor, data, row_indices, checksum)
            return m.RelayReply()
        require_same_checksum(self._checkpoint.metadata.data_checksum, checksum)
        if self._extractor.metadata.label_holder != self.request.label_holder:
            raise RemoteSafeError("The run began with another label holder. Start a new run with --overwrite.")
        return m.RelayReply()

    def _relay(self, relay: m.RelayRequest) -> m.RelayReply:
        label_holder = self.request.label_holder
        position = relay.position
        ciphertext = relay.ciphertexts.get(label_holder, b"")
        request = self.channel.decrypt(ciphertext, LabelHolderRequest, label_holder, position)
        store = self.identity.store
        self._spent = {}
        with store.acquire_lock(_LOCK_NAME, _LOCK_TIMEOUT):
            if self._main_checkpoint_name not in store:  # Without the ledger, noise could be used twice.
                raise RemoteSafeError(products.STALE_MESSAGE_ERROR)
            self._ledger = self._load_ledger()
            if position.phase is m.Phase.STORING:
                reply = self._store_model(request)
            elif position < self._ledger.positions.get(self._branch, position):
                raise RemoteSafeError(products.STALE_MESSAGE_ERROR)
            elif position.phase is m.Phase.MATCHING:
                reply = self._match(request, position)
            elif position == self._ledger.positions.get(self._branch):
                reply = self._load_reply(position)
            else:
                reply = self._answer_products(request, position)
            store.save(self._ledger_name, Record(self._ledger.model_dump()))
        ciphertexts = {label_holder: self.channel.encrypt(reply, label_holder, position)}
        return m.RelayReply(ciphertexts=ciphertexts, position=position)

    def _match(self, request: LabelHolderRequest, position: m.ProtocolPosition) -> PassivePartyReply:
        metadata = self._checkpoint.metadata
        if request.match:  # A plan that exceeds the budget is refused before it costs anything.
            self._value_budget.require(max(request.match.planned_value_count - self._ledger.value_count, 0))
        oprf_values = self._checkpoint.oprf_values
        oprf_key = bytes.fromhex(metadata.oprf_key_hex)
        match, self._spent[ID_BUDGET.name] = products.answer_match(
            request.match, oprf_values, oprf_key, self._id_budget
        )
        self._ledger.id_count = match.id_count
        self._ledger.positions[self._branch] = position
        sizes = {"variances": self._extractor.variances, "max_column_norm": metadata.max_column_norm}
        return PassivePartyReply(match=match.model_copy(update=sizes))

    def _answer_products(self, request: LabelHolderRequest, position: m.ProtocolPosition) -> PassivePartyReply:
        """Multiply and charge `request`, and store the reply for a retry."""
        if self._ledger.id_count is None:  # Rows without ids have no masks, and only a match charges them as ids.
            raise create_out_of_order_error()
        paid_count = self._ledger.value_count
        self._ledger.positions[self._branch] = position
        self._ledger.add_products(self._branch, request.products)
        cost = self._ledger.value_count - paid_count
        request_key = self._create_request_key(*position, cost)
        self._value_budget.require(cost, request_key)
        public_key = PublicKey(request.public_key)
        results = [
            self._multiply(product, public_key, noise_context=(self._branch, *position, index))
            for index, product in enumerate(request.products)
        ]
        reply = PassivePartyReply(products=results, score_noise=self.owner.score_noise)
        self._save_reply(reply, position)
        self._spent[VALUE_BUDGET.name] = self._value_budget.charge(cost, request_key)
        return reply

    def _multiply(
        self, request: ProductRequest, public_key: PublicKey, noise_context: tuple[object, ...]
    ) -> ProductReply:
        cache_key = (request.block_index, request.vector_count)
        matrix = self._matrix_cache.get(cache_key)
        if matrix is None:
            features = self.identity.store.load(self._get_block_name(request.block_index)).arrays[_FEATURES_KEY]
            layout = TileLayout.from_shape(request.vector_count, *features.shape)
            matrix = PlaintextMatrix(features, layout, cache_tiles=True)
            if matrix.is_cached:
                self._matrix_cache[cache_key] = matrix
        noise = {side: self._derive_noise(side, request, matrix.layout, noise_context) for side in request.operands}
        oprf_values = self._checkpoint.oprf_values
        block = messages.split_into_blocks(len(oprf_values))[request.block_index]
        return products.multiply_with_noise(matrix, public_key, request.operands, noise, oprf_values[block])

    def _derive_noise(
        self, side: Side, request: ProductRequest, layout: TileLayout, context: tuple[object, ...]
    ) -> np.ndarray:
        """Return the (vectors, results) noise of one side of a product.

        F is white, so a result's standard deviation is the norm to which the label holder quantizes its vectors. The
        residuals' norm is over all blocks. Rows draw their noise in the order of their ids, and not of the random tags.
        """
        checkpoint = self._checkpoint
        blocks = messages.split_into_blocks(len(checkpoint.tag_order))
        if side == "right":
            indices = checkpoint.tag_order[blocks[request.block_index]]
            shape = (len(checkpoint.tag_order), request.vector_count)
            norm = compute_quantized_norm(messages.compute_max_row_norm(layout.column_count))
        else:
            indices = np.arange(layout.column_count)
            shape = (layout.column_count, request.vector_count)
            norm = compute_quantized_norm(checkpoint.metadata.max_column_norm) / len(blocks) ** 0.5
        std = messages.TRAINING_NOISE_FACTOR * self.owner.score_noise * norm
        return std * derive_noise(checkpoint.noise_secret, (*context, side), shape, indices).T

    def _store_model(self, request: LabelHolderRequest) -> PassivePartyReply:
        """Store the extractor with the weights of `request`, which only the label holder could decrypt.

        A model that was stored after the same round is copied instead, with its noise, so a retry discloses nothing.
        """
        store = self.identity.store
        name = MODEL_RECORD_PREFIX + self.request.model_id
        weights_key = f"{self._branch} {request.completed_rounds}"
        if name in store:
            return PassivePartyReply()
        earlier_name = MODEL_RECORD_PREFIX + self._ledger.model_ids.get(weights_key, "")
        if earlier_name in store:
            store.save(name, store.load(earlier_name))
            return PassivePartyReply()
        groups = [StoredWeightGroup(**group.model_dump()) for group in request.weights or ()]
        paid_count = self._ledger.value_count
        self._ledger.stored_vector_count += sum(group.output_count for group in groups)
        self._ledger.model_ids[weights_key] = self.request.model_id
        cost = self._ledger.value_count - paid_count
        request_key = self._create_request_key(m.Phase.STORING.value, self._ledger.stored_vector_count)
        self._spent[VALUE_BUDGET.name] = self._value_budget.charge(cost, request_key)
        secret = compute_digest(self._checkpoint.noise_secret, weights_key.encode())
        noise = ScoreNoise(level=self.owner.score_noise, secret_hex=secret.hex())
        weights = StoredWeights(public_key=request.public_key, groups=groups)
        record = self._checkpoint.extractor_record
        store.save(name, Record(noise.add_to(record.meta), record.arrays | {WEIGHTS_ARRAY_KEY: weights.to_array()}))
        return PassivePartyReply()

    def _create_request_key(self, *context: int) -> bytes:
        return compute_digest(self._checkpoint.noise_secret, repr((self._branch, *context)).encode())

    def _save_checkpoint(self, extractor: FeatureExtractor, data: Rows, row_indices: np.ndarray, checksum: int) -> None:
        """Store F in blocks, and then the main record, which marks the checkpoint as complete."""
        store = self.identity.store
        oprf_key = secrets.token_bytes(OPRF_KEY_BYTES)
        oprf_values, tag_order = products.sort_by_tag(data.get_ids(row_indices), len(data), oprf_key)
        squared_norms = np.zeros(len(extractor.variances))
        for block_index, block in enumerate(messages.split_into_blocks(len(data))):
            block_order = tag_order[block]
            features = products.quantize_features(extractor, data.take_features(row_indices[block_order]))
            squared_norms += np.einsum("ij,ij->j", features, features, dtype=np.float64)
            store.save(self._get_block_name(block_index), Record({}, {_FEATURES_KEY: features}))
        store.save(self._ledger_name, Record(TrainingLedger().model_dump()))
        record = extractor.to_record()
        metadata = _CheckpointMetadata(
            extractor=record.meta,
            data_checksum=checksum,
            oprf_key_hex=oprf_key.hex(),
            max_column_norm=squared_norms.max(initial=0) ** 0.5,
            noise_secret_hex=self.identity.generate_secret().hex(),
        )
        arrays = {_OPRF_VALUES_KEY: oprf_values, _TAG_ORDER_KEY: tag_order} | record.arrays
        store.save(self._main_checkpoint_name, Record(metadata.model_dump(), arrays))

    @cached_property
    def _checkpoint(self) -> _Checkpoint:
        """The main record. In formats 2 and 3 it has neither the order of the tags nor a secret for the noise."""
        record = self.identity.store.load(self._main_checkpoint_name)
        metadata = _CheckpointMetadata.model_validate(record.meta)
        oprf_values = record.arrays.pop(_OPRF_VALUES_KEY)
        tag_order = record.arrays.pop(_TAG_ORDER_KEY, np.arange(len(oprf_values)))
        noise_secret = bytes.fromhex(metadata.noise_secret_hex) or compute_digest(metadata.oprf_key_hex.encode())
        return _Checkpoint(metadata, Record(metadata.extractor, record.arrays), oprf_values, tag_order, noise_secret)

    @cached_property
    def _extractor(self) -> FeatureExtractor:
        return FeatureExtractor.from_record(self._checkpoint.extractor_record, self.owner.module)

    def _load_ledger(self) -> TrainingLedger:
        if self._ledger_name not in self.identity.store:  # A checkpoint of format 2 or 3.
            return TrainingLedger(id_count=self.request.row_counts[self.request.label_holder])
        return TrainingLedger.model_validate(self.identity.store.load(self._ledger_name).meta)

    def _save_reply(self, reply: PassivePartyReply, position: m.ProtocolPosition) -> None:
        data = np.frombuffer(msgpack.packb(reply.model_dump()), np.uint8)
        self.identity.store.save(self._reply_name, Record({_POSITION_KEY: position}, {_REPLY_KEY: data}))

    def _load_reply(self, position: m.ProtocolPosition) -> PassivePartyReply:
        """Return the reply that `position` got before, whatever is asked now, so that a retry discloses nothing."""
        record = self.identity.store.load(self._reply_name)
        if record.meta[_POSITION_KEY] != list(position):  # A later request failed before it was charged.
            raise RemoteSafeError(products.STALE_MESSAGE_ERROR)
        return PassivePartyReply.model_validate(msgpack.unpackb(record.arrays[_REPLY_KEY].tobytes()))

    @cached_property
    def _branch(self) -> str:
        return compute_digest(repr(list(self.request.peers.keys)).encode())[:8].hex()

    @property
    def _ledger_name(self) -> str:
        return f"{self._main_checkpoint_name}.ledger"

    @property
    def _reply_name(self) -> str:
        return f"{self._main_checkpoint_name}.reply-{self._branch}"

    def _get_block_name(self, block_index: int) -> str:
        return f"{self._main_checkpoint_name}.block-{block_index}"
