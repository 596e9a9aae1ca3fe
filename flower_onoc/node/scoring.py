"""Computes a node's errors for plaintext and encrypted probes, and charges both kinds to its query budget."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from flower_base.crypto.keys import compute_digest
from flower_base.errors import RemoteSafeError
from flower_base.node.identity import NodeIdentity
from flower_base.node.runtime import use_single_blas_thread
from flower_base.protocol.progress import report_progress
from flower_base.protocol.serialization import encode
from flower_base.storage.query_budget import QueryBudget
from flower_onoc.messages import EncryptedQueryReply, EncryptedQueryRequest, PlaintextQueryReply, PlaintextQueryRequest
from flower_onoc.node.components import ClassModelPipeline, create_pipeline
from flower_onoc.node.model_records import ClassModel, find_missing_cells
from flower_onoc.owner import Owner
from flower_onoc.samples import Table

if TYPE_CHECKING:
    from flower_onoc.node.encrypted_scoring import EncryptedScorer

AnyQueryRequest = PlaintextQueryRequest | EncryptedQueryRequest
AnyQueryReply = PlaintextQueryReply | EncryptedQueryReply

_MASK_SEED_DOMAIN = b"onoc masks"


@dataclass
class Scorer:
    """Scores probes with `models`. The encoder and SEAL are each loaded on the first request that needs them."""

    models: list[ClassModel]
    model_id: str
    owner: Owner
    budget: QueryBudget
    identity: NodeIdentity
    last_charge: int = 0  # The probes that the latest `answer_queries` added to `budget`.
    _pipeline: ClassModelPipeline | None = None

    def load_pipeline(self) -> ClassModelPipeline:
        """Return the pipeline for plaintext probes, which the first call creates."""
        if self._pipeline is None:
            model = self.models[0]
            is_table = model.columns is not None
            self._pipeline = create_pipeline(model.config, self.owner, is_table, model.component_fingerprints)
        return self._pipeline

    @cached_property
    def _encrypted_scorer(self) -> EncryptedScorer:
        from flower_onoc.node.encrypted_scoring import EncryptedScorer

        return EncryptedScorer(self.models)

    @cached_property
    def _bounded_scorer(self) -> Scorer:
        return replace(self, models=[model.bound_kernel() for model in self.models])

    @contextmanager
    def answer_queries(self, requests: Sequence[AnyQueryRequest]) -> Iterator[list[AnyQueryReply]]:
        """Yield the replies to other parties' `requests`, and charge the budget unless the block raises.

        The same requests to the same models are a retry. It is free, since its replies decrypt to the same values.
        """
        self.last_charge = 0
        if not requests:
            yield []
            return
        probe_count = sum(map(self._count_probes, requests))
        request_key = compute_digest(self.model_id.encode(), *map(encode, requests))
        self.budget.require(probe_count, request_key)
        secret = self.identity.key_pair.derive_local_secret(_MASK_SEED_DOMAIN + request_key)
        yield [self._score(request, secret + index.to_bytes(4)) for index, request in enumerate(requests)]
        self.last_charge = self.budget.charge(probe_count, request_key)

    def score_local_probes(self, request: AnyQueryRequest) -> AnyQueryReply:
        """Score the owner's test data, which is free because the reply does not leave the node."""
        self._require_models()
        return self._score(request, mask_seed=b"")

    def _require_models(self) -> None:
        if not self.models:
            raise RemoteSafeError("The node has no model. Train it first.")

    def _count_probes(self, request: AnyQueryRequest) -> int:
        """Return the number of probes for which the reply to `request` has errors."""
        self._require_models()
        if isinstance(request, EncryptedQueryRequest):
            return request.probe_count  # `EncryptedScorer` answers no further slot or row.
        probe_count = len(request.to_samples(self.models[0].columns))
        if not probe_count:  # Its reply would disclose rejection thresholds at no charge.
            raise RemoteSafeError("The request has no probes. Send at least one.")
        return probe_count

    def _score(self, request: AnyQueryRequest, mask_seed: bytes) -> AnyQueryReply:
        report_progress("Scoring probes")
        scorer = self._bounded_scorer if request.bound_kernel else self
        if isinstance(request, PlaintextQueryRequest):
            return scorer._score_plaintext(request)
        with use_single_blas_thread():
            return scorer._encrypted_scorer.score(request, mask_seed)

    def _score_plaintext(self, request: PlaintextQueryRequest) -> PlaintextQueryReply:
        pipeline = self.load_pipeline()
        probes = request.to_samples(self.models[0].columns)
        features = pipeline.encode(probes)
        errors = []
        thresholds = []
        for model in self.models:
            offset = model.compute_offset(request.common_size, is_encrypted=False)
            errors.append(pipeline.compute_errors(model.fitted, features) + offset)
            if request.rejection_rate:
                threshold = model.holdout.compute_rejection_threshold(request.rejection_rate)
                thresholds.append(None if threshold is None else threshold + offset)
        blank_rows = []
        drifted_columns = []
        if isinstance(probes, Table):
            is_missing = find_missing_cells(probes, [model.fitted for model in self.models])
            blank_rows = np.flatnonzero(is_missing.all(axis=1)).tolist()
            training_rates = np.max([model.missing_rates for model in self.models], axis=0)
            drifted_columns = probes.find_drifted_columns(is_missing, training_rates)
        return PlaintextQueryReply(
            errors=np.stack(errors, axis=1),
            thresholds=thresholds or None,
            blank_rows=blank_rows,
            drifted_columns=drifted_columns,
        )
