"""The label holder in a prediction: it locates its ids at each passive party, and decrypts their scores."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np

from flower_base.errors import RemoteSafeError
from flower_base.files.csv_writer import create_temporary_sibling, write_csv
from flower_base.protocol.progress import report_progress
from flower_base.protocol.serialization import ProtocolMessage
from flower_dmlp import messages as m
from flower_dmlp.ids import IdIndex
from flower_dmlp.match_rate import MatchRateMonitor
from flower_dmlp.node.data_profile import ColumnModel, DataProfile
from flower_dmlp.node.encrypted.handler import EncryptedPredictionHandler, PhaseDisclosure
from flower_dmlp.node.encrypted.label_holder import exchange
from flower_dmlp.node.encrypted.label_holder.exchange import Chunk, MaskedSlice, ProductSlice, Task
from flower_dmlp.node.encrypted.label_holder.model import LabelHolderModel, ScoredRows
from flower_dmlp.node.encrypted.label_holder.row_alignment import IdQuery, RowAlignment
from flower_dmlp.node.encrypted.messages import LabelHolderRequest, MatchReply, MatchRequest
from flower_dmlp.node.id_matching import BLINDING_SECRET_PURPOSE
from flower_dmlp.node.job_handler import BLINDED_IDS
from flower_dmlp.node.model_records import add_prefix, select_prefixed
from flower_dmlp.node.validation import evaluate_test_rows
from flower_dmlp.prediction import Prediction
from flower_dmlp.preprocessing.arrays import RawFeatures
from flower_dmlp.rows import Rows, group_rows_by_id

log = logging.getLogger(__name__)

_END_POSITION = m.ProtocolPosition(m.Phase.PRODUCTS).next_step()


@dataclass(repr=False)
class LabelHolderPredictionHandler(EncryptedPredictionHandler):
    """Runs `Phase.MATCHING`, and then one step of `Phase.PRODUCTS`."""

    disclosures: ClassVar = {
        m.Phase.MATCHING: PhaseDisclosure(BLINDED_IDS),
        m.Phase.PRODUCTS: PhaseDisclosure("nothing", counts_rows=False),
        m.Phase.LOOKUP: PhaseDisclosure(BLINDED_IDS),
    }

    def __post_init__(self) -> None:
        if not (self.owner.out or self.owner.share_predictions or self.request.use_test_data):
            raise RemoteSafeError(
                "In the encrypted mode, predictions stay with the label holder. Start it with --out FILE.csv, or set "
                "`out` or `share_predictions` in its `Owner`."
            )
        super().__post_init__()
        self.model = LabelHolderModel.from_record(self.record, self.owner.module)
        self.passive_parties = [name for name in self.model.metadata.passive_parties if name in self.request.peers.keys]
        self.schema = self.model.local_model.feature_extractor.schema
        self.data = self.load_rows(self.schema)
        # The result has one entry for each of `_result_ids`. Its row is -1 if the server named an id that is absent.
        self._result_ids, self._result_rows = _select_result_rows(self.data, self.request.ids)
        self._row_indices = self._result_rows[self._result_rows >= 0]
        self._position = m.ProtocolPosition(m.Phase.MATCHING)
        self._alignments: dict[str, RowAlignment] = {}
        self._scores: dict[str, np.ndarray] = {}

    def handle_request(self, request: ProtocolMessage) -> ProtocolMessage:
        if isinstance(request, m.EvaluateRequest) and self.request.use_test_data and self._position == _END_POSITION:
            prediction = self.create_prediction(explain=False, balanced=False)
            return evaluate_test_rows(self.data, np.arange(len(self.data)), prediction.values, prediction.classes)
        return super().handle_request(request)

    def get_state(self) -> dict[str, np.ndarray]:
        state = {"position": np.array(self._position), "checksum": self.data.checksum}
        for party, alignment in self._alignments.items():
            state |= alignment.to_arrays(party)
        return state | add_prefix("scores", self._scores)

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        self.data.require_unchanged(state["checksum"])
        self._position = m.ProtocolPosition(*state["position"].tolist())
        self._scores = {party: scores.copy() for party, scores in select_prefixed("scores", state).items()}
        self._alignments = {party: RowAlignment.from_arrays(party, state) for party in self._scores}

    @property
    def row_count(self) -> int:
        return len(self._row_indices)

    @cached_property
    def scored_rows(self) -> ScoredRows:
        """The queried rows with their scores, once the passive parties have answered."""
        return self.create_scored_rows(self.data.take_features(self._row_indices), self._readable_mask)

    @property
    def profiled_model(self) -> tuple[DataProfile, ColumnModel]:
        """The statistics of the label holder's training rows, and the model that reads those columns."""
        extractor = self.model.local_model.feature_extractor
        return extractor.metadata.data_profile, extractor

    @cached_property
    def match_monitor(self) -> MatchRateMonitor:
        """The monitor of how many of the queried ids each passive party of the model has."""
        metadata = self.model.metadata
        parties = [party for party in self.passive_parties if party not in metadata.exclusion_reasons]
        rates = {party: metadata.passive_parties[party].matched_row_count / metadata.row_count for party in parties}
        return MatchRateMonitor({} if self.owner.allow_drift else rates)

    def create_scored_rows(self, x: RawFeatures, readable_mask: np.ndarray) -> ScoredRows:
        """Combine the decrypted scores with `x`, the label holder's columns for the queried ids."""
        excluded_parties = self.model.metadata.exclusion_reasons
        membership = {
            party: alignment.membership & (party not in excluded_parties)
            for party, alignment in self._alignments.items()
        }
        return ScoredRows(self.model, x, readable_mask, self._scores, membership)

    def create_prediction(self, explain: bool, balanced: bool) -> Prediction:
        """Predict `scored_rows`, with an entry for every requested id, including those that the label holder lacks."""
        prediction = self.scored_rows.create_prediction(self._result_ids, explain, balanced)
        prediction = self.match_monitor.withhold_unmatched(prediction)

        def fill_absent(values: np.ndarray, fill_value: object = np.nan) -> np.ndarray:
            filled = np.full((len(self._result_rows), *values.shape[1:]), fill_value, values.dtype)
            filled[self._result_rows >= 0] = values
            return filled

        return replace(
            prediction,
            values=fill_absent(prediction.values),
            status=fill_absent(prediction.status, f"missing at {self.identity.name}"),
            attributions={name: fill_absent(column) for name, column in prediction.attributions.items()},
        )

    @cached_property
    def _readable_mask(self) -> np.ndarray:
        return self.model.local_model.feature_extractor.find_readable_rows(self.data, self.owner)[self._row_indices]

    @cached_property
    def _id_query(self) -> IdQuery:
        secret = self.channel.derive_local_secret(BLINDING_SECRET_PURPOSE)
        return IdQuery(self.data.get_ids(self._row_indices), len(self._row_indices), secret)

    def _open(self) -> m.RelayReply:
        """Check the rows and the output file before any passive party's budget is used."""
        if self.request.ids is not None and not self.owner.share_predictions:
            raise RemoteSafeError(
                "The label holder's messages would reveal which of the named ids it has. Omit --ids, and give the "
                "rows to score to the label holder. Or, to consent, its owner passes `Owner(share_predictions=True)`."
            )
        if self.request.ids is not None and self.data.ids is None:
            raise RemoteSafeError("The label holder's prediction data has no ids. Give ids at every node.")
        if self.owner.out:
            create_temporary_sibling(Path(self.owner.out)).close()
        _ = self._readable_mask  # Raises if the data has drifted.
        self.data.warn_of_case_variants()
        return self._send_chunk().model_copy(update={"id_count": len(set(self._id_query.ids or ()))})

    def _relay(self, relay: m.RelayRequest) -> m.RelayReply:
        if relay.position == self._position:  # Any other request is a retry, and gets the pending chunk again.
            chunk = Chunk(self.channel, self._position, self._list_tasks())
            for party, slices, reply in chunk.decrypt_replies(relay.ciphertexts):
                if self._position.phase is m.Phase.MATCHING:
                    assert reply.match
                    self._receive_match(party, reply.match)
                for product_slice, product in zip(slices, reply.products, strict=True):
                    self._receive_scores(party, product_slice.decrypt_scores(self.model.secret_key, product))
            self._position = chunk.next_position
        return self._send_chunk()

    def _list_tasks(self) -> list[Task]:
        tasks = []
        for party in self.passive_parties:
            metadata = self.model.metadata.passive_parties[party]
            if self._position.phase is m.Phase.MATCHING:
                tasks.append(exchange.create_match_task(party, len(self._row_indices), metadata.row_count))
            elif self._needs_scores(party):
                row_count = self._alignments[party].party_row_count
                tile_widths = [tile_width for _, tile_width in metadata.tiles]
                tasks += exchange.create_product_tasks(
                    party, row_count, metadata.feature_count, metadata.output_groups, tile_widths
                )
        return tasks

    def _needs_scores(self, party: str) -> bool:
        return True

    def _send_chunk(self) -> m.RelayReply:
        while self._position != _END_POSITION:
            if tasks := self._list_tasks():
                ciphertexts = Chunk(self.channel, self._position, tasks).encrypt_requests(self._create_request)
                return m.RelayReply(ciphertexts=ciphertexts, position=self._position)
            self._position = self._position.next_step()
        return m.RelayReply(is_final=True, prediction=self._finish())

    def _create_request(self, party: str, slices: list[ProductSlice]) -> LabelHolderRequest:
        if self._position.phase is m.Phase.MATCHING:
            return LabelHolderRequest(match=MatchRequest(blinded_ids=self._id_query.blinded_ids))
        return LabelHolderRequest(score_indices=[(item.block_index, item.group_index) for item in slices])

    def _receive_match(self, party: str, reply: MatchReply) -> None:
        self._align_rows(party, self._id_query, reply)

    def _align_rows(self, party: str, id_query: IdQuery, reply: MatchReply) -> None:
        self._alignments[party] = id_query.align_rows(party, reply)
        self._scores[party] = np.zeros((self.model.output_count, id_query.row_count))

    def _receive_scores(self, party: str, masked: MaskedSlice) -> None:
        scales = np.array(self.model.metadata.passive_parties[party].scales)[:, None]
        self._alignments[party].unmask_scores(masked, scales, out=self._scores[party])

    def _finish(self) -> m.SharedPrediction | None:
        """Write the owner's file, and return what the server may see. An explanation goes only to the file."""
        if self.request.use_test_data:
            return None
        report_progress("Predicting")
        for party, reason in self.model.metadata.exclusion_reasons.items():
            log.warning("The model does not use %s. In training: %s", party, reason)
        self.match_monitor.add_batch(self.data.get_ids(self._row_indices) or [], self.scored_rows.membership)
        if problem := self.match_monitor.describe_problem(self.identity.name):
            if self.owner.share_predictions:
                raise RemoteSafeError(problem)
            # A passive party that is also the server could test for an id by whether the job fails.
            log.error("%s The rows that do not match get no score.", problem)
        output_path = self.owner.out
        balanced = self.request.balanced
        prediction = self.create_prediction(explain=bool(output_path) and self.request.explain, balanced=balanced)
        if output_path:
            write_csv(output_path, prediction.frame(balanced))
            log.info(prediction.format_summary(output_path))
        if not self.owner.share_predictions:
            return None
        return m.SharedPrediction(
            ids=prediction.ids,
            values=np.nan_to_num(prediction.values),
            is_scored=self._result_rows >= 0,
            status=prediction.status.tolist(),
            classes=prediction.classes,
            class_priors=prediction.class_priors.tolist(),
        )


def _select_result_rows(data: Rows, requested_ids: list[str] | None) -> tuple[list[str] | None, np.ndarray]:
    """Return the id and the row of each entry of the result. The row of an id that `data` lacks is -1."""
    if data.ids is None:
        return None, np.arange(len(data))
    if requested_ids is None:
        return list(data.ids), np.arange(len(data))
    id_index = IdIndex(group_rows_by_id(data.ids))
    entries = [(id_, row) for id_ in requested_ids for row in id_index.get_rows(id_) or [-1]]
    return [id_ for id_, _ in entries], np.array([row for _, row in entries], int)
