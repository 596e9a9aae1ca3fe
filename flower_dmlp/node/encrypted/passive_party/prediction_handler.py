"""A passive party in a prediction. An unchanged row gets the same score in every job, so a repeat discloses nothing."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from flower_base.crypto.bfv import PublicKey
from flower_base.crypto.encrypted_matmul import PlaintextMatrix, TileLayout, compute_quantized_norm
from flower_base.crypto.keys import compute_digest
from flower_base.crypto.noise import derive_row_noise
from flower_base.errors import RemoteSafeError
from flower_base.protocol.serialization import ProtocolMessage
from flower_base.storage.audit_log import Disclosure
from flower_base.storage.query_budget import QueryBudget
from flower_dmlp import messages as m
from flower_dmlp.node.encrypted import handler, messages
from flower_dmlp.node.encrypted.feature_extractor import FeatureExtractor
from flower_dmlp.node.encrypted.handler import PhaseDisclosure
from flower_dmlp.node.encrypted.messages import LabelHolderRequest, PassivePartyReply, ProductReply
from flower_dmlp.node.encrypted.passive_party import products
from flower_dmlp.node.job_handler import INTERSECTION_TAGS, create_out_of_order_error
from flower_dmlp.node.model_records import WEIGHTS_ARRAY_KEY, ScoreNoise, StoredWeights
from flower_dmlp.owner import ID_BUDGET

_OPRF_KEY_DOMAIN = b"prediction key "


class TaggedRows(NamedTuple):
    """The rows of the prediction data that can be scored, sorted by their tags under `oprf_key`."""

    row_indices: np.ndarray
    oprf_values: np.ndarray
    oprf_key: np.ndarray
    data_checksum: np.ndarray


@dataclass
class TaggedRowsCache:
    """In a service, it outlives the job, so that unchanged rows are not tagged again."""

    rows: TaggedRows | None = None


@dataclass(repr=False)
class PassivePartyPredictionHandler(handler.EncryptedPredictionHandler):
    """Applies the encrypted weights in `record` to all rows from `load_rows`."""

    disclosures: ClassVar = {
        m.Phase.MATCHING: PhaseDisclosure(INTERSECTION_TAGS),
        m.Phase.PRODUCTS: PhaseDisclosure("scores that open for the ids asked about"),
        m.Phase.LOOKUP: PhaseDisclosure("keys to the scores of the ids asked about"),
    }
    cache: TaggedRowsCache

    def __post_init__(self) -> None:
        super().__post_init__()
        self._extractor = FeatureExtractor.from_record(self.record, self.owner.module)
        self._weights = StoredWeights.from_array(self.record.arrays[WEIGHTS_ARRAY_KEY])
        self._noise = ScoreNoise.from_meta(self.record.meta)
        self._data = self.load_rows(self._extractor.schema)
        self._id_budget = QueryBudget(self.identity.store, ID_BUDGET, self.owner.max_ids)
        self._position = m.ProtocolPosition()  # The last position that was answered.
        self._id_count = -1  # The number of ids in the last match, once there was one.
        self._spent_id_count = 0  # What the last request cost.

    @property
    def row_count(self) -> int:
        """The number of ids that the label holder last asked about."""
        return self._id_count

    def describe_disclosure(self, request: ProtocolMessage, reply: ProtocolMessage) -> Disclosure:
        disclosure = super().describe_disclosure(request, reply)
        if isinstance(request, m.RelayRequest) and self._spent_id_count:
            disclosure.spent = {ID_BUDGET.name: self._spent_id_count}
        return disclosure

    def get_query_budget(self) -> QueryBudget:
        """Implement `QueryBudgetProvider`."""
        return self._id_budget

    def get_state(self) -> dict[str, np.ndarray]:
        return self._rows._asdict() | {"progress": np.array([self._id_count, *self._position])}

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        rows = TaggedRows(*(state[name] for name in TaggedRows._fields))
        self._data.require_unchanged(rows.data_checksum)  # Other rows at the same indices would leak their scores.
        self.cache.rows = rows
        self._id_count, *position = state["progress"].tolist()
        self._position = m.ProtocolPosition(*position)

    @property
    def _rows(self) -> TaggedRows:
        assert self.cache.rows
        return self.cache.rows

    def _open(self) -> m.RelayReply:
        self._id_budget.require(1)  # Failing now lets the label holder go on without this party.
        self._data.require_distinct_ids()
        if self.cache.rows is None or self.cache.rows.data_checksum != self._data.checksum:
            self.cache.rows = self._tag_rows()
        return m.RelayReply(remaining_ids=self._id_budget.get_status().remaining)

    def _tag_rows(self) -> TaggedRows:
        """Tag the rows under a key that is new for each model and each version of the data, but not for each job.

        The tags set each row's slot in a ciphertext, and the party cannot verify that all slots have the same weights.
        If a row moved between slots, each job could disclose another of its features.
        """
        data = self._data
        readable_mask = self._extractor.find_readable_rows(data, self.owner)
        data.warn_of_case_variants()
        row_indices = np.flatnonzero(readable_mask | (data.ids is None))
        version = compute_digest(self.request.model_id.encode(), data.checksum.tobytes(), row_indices.tobytes())
        oprf_key = self.identity.key_pair.derive_local_secret(_OPRF_KEY_DOMAIN + version)
        oprf_values, tag_order = products.sort_by_tag(data.get_ids(row_indices), len(row_indices), oprf_key)
        return TaggedRows(row_indices[tag_order], oprf_values, np.frombuffer(oprf_key, np.uint8), data.checksum)

    def _relay(self, relay: m.RelayRequest) -> m.RelayReply:
        label_holder = self._extractor.metadata.label_holder
        position = relay.position
        ciphertext = relay.ciphertexts.get(label_holder, b"")
        request = self.channel.decrypt(ciphertext, LabelHolderRequest, label_holder, position)
        if _get_sort_key(position) < _get_sort_key(self._position):
            raise RemoteSafeError(products.STALE_MESSAGE_ERROR)
        self._spent_id_count = 0
        if request.match:
            oprf_key = self._rows.oprf_key.tobytes()
            match, self._spent_id_count = products.answer_match(
                request.match, self._rows.oprf_values, oprf_key, self._id_budget
            )
            self._id_count = match.id_count
            reply = PassivePartyReply(match=match)
        elif self._id_count < 0:  # Rows without ids have no masks, so their scores would be free.
            raise create_out_of_order_error()
        else:
            reply = PassivePartyReply(products=[self._compute_scores(*indices) for indices in request.score_indices])
        self._position = position
        ciphertexts = {label_holder: self.channel.encrypt(reply, label_holder, position)}
        return m.RelayReply(ciphertexts=ciphertexts, position=position)

    def _compute_scores(self, block_index: int, group_index: int) -> ProductReply:
        rows = self._rows
        block = messages.split_into_blocks(len(rows.row_indices))[block_index]
        group = self._weights.groups[group_index]
        features = products.quantize_features(self._extractor, self._data.take_features(rows.row_indices[block]))
        noise = self._derive_noise(self._data.get_ids(rows.row_indices[block]), features, group_index)
        layout = TileLayout(group.output_count, len(features), features.shape[1], group.tile_width)
        matrix = PlaintextMatrix(features, layout)
        public_key = PublicKey(self._weights.public_key)
        return products.multiply_with_noise(
            matrix, public_key, {"right": group.ciphertexts}, {"right": noise}, rows.oprf_values[block]
        )

    def _derive_noise(self, ids: list[str] | None, features: np.ndarray, group_index: int) -> np.ndarray:
        """Return the (outputs, rows) noise. It is new for a row only if its id or its `features` are."""
        output_count = self._weights.groups[group_index].output_count
        if not self._noise.level:
            return np.zeros((output_count, len(features)))
        encoded_ids = [id_.encode(errors="surrogatepass") for id_ in ids or [""] * len(features)]
        rows = zip(encoded_ids, features.astype("<i2", copy=False), strict=True)
        contexts = ((group_index, id_, row.tobytes()) for id_, row in rows)
        std = self._noise.level * compute_quantized_norm(messages.compute_max_row_norm(features.shape[1]))
        return std * derive_row_noise(bytes.fromhex(self._noise.secret_hex), contexts, output_count).T


def _get_sort_key(position: m.ProtocolPosition) -> tuple[bool, m.ProtocolPosition]:
    """Order positions by time. Lookups have the lowest step, but come last."""
    return position.phase is m.Phase.LOOKUP, position
