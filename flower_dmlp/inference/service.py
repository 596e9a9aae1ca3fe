"""A DMLP model that stays open for HTTP requests. A request has ids, and the querier's own columns for them."""

import logging
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from flower_base.errors import RemoteSafeError, UserError
from flower_base.files.json_rows import Columns, concatenate_columns, read_columns, read_ids
from flower_base.files.schema import Schema
from flower_base.node.runtime import use_single_blas_thread
from flower_base.protocol.messages import SERVE_PURPOSE
from flower_base.protocol.workflow import Job, JobSpec
from flower_base.serving.request_queue import ServedModel
from flower_base.serving.schemas import ServedModelMetadata
from flower_dmlp.inference.querier import Querier, create_querier_spec
from flower_dmlp.inference.request_validation import RequestValidator
from flower_dmlp.node.dispatcher import DmlpNode
from flower_dmlp.prediction import Prediction
from flower_dmlp.rows import Rows
from flower_dmlp.server.records import TrainingRecord

log = logging.getLogger(__name__)

_MATCH_PROBLEM_SECONDS = 60  # An unhealthy service may get no requests, and so could not find that it has recovered.

type ParsedRequest = tuple[list[str], Columns]


def create_service_spec(
    training: TrainingRecord,
    node: DmlpNode,
    id_columns: Sequence[str],
    *,
    allow_missing: bool = False,
    balanced: bool = False,
) -> JobSpec[ServedModel]:
    """Return the job that opens the model for serving. The local `node` must load `create_empty_rows`."""

    def open_model(querier: Querier) -> Job[ServedModel]:
        reader = yield from querier.open_service()
        schema = reader.schema
        metadata = ServedModelMetadata(
            model_id=training.model_id,
            nodes=sorted(querier.present_nodes),
            missing_nodes=[name for name in training.nodes if name not in querier.present_nodes],
            id_columns=list(id_columns),
            columns={name: column.describe() for name, column in schema.items()},
        )
        validator = RequestValidator(*reader.profiled_model, node.owner)
        return _ServedDmlpModel(querier, validator, schema, metadata, node.identity.name, balanced)

    return create_querier_spec(training, node, open_model, allow_missing=allow_missing, purpose=SERVE_PURPOSE)


def create_empty_rows(schema: Schema) -> Rows:
    """Return the local node's prediction data before the first request: no rows, with the columns of `schema`."""
    return Rows(concatenate_columns([read_columns([], schema)], 0), ids=[])


@dataclass
class _ServedDmlpModel:
    """Implements `ServedModel`."""

    querier: Querier
    validator: RequestValidator
    schema: Schema
    metadata: ServedModelMetadata
    node_name: str
    balanced: bool
    loading_query_count = 0
    _match_problem: str = field(default="", init=False)
    _match_problem_expiry: float = field(default=0.0, init=False)

    @property
    def health_problem(self) -> str:
        return self._match_problem if time.monotonic() < self._match_problem_expiry else ""

    def can_score_without(self, names: Collection[str]) -> bool:
        return self.node_name not in names and self.querier.can_predict_without(names)

    def parse_rows(self, rows: list[dict[str, Any]]) -> ParsedRequest:
        self.validator.check_ids(rows, self.metadata.id_columns)
        return read_ids(rows, self.metadata.id_columns), read_columns(rows, self.schema)

    def count_queries(self, parsed_requests: list[ParsedRequest], explain: bool) -> int:
        return len({id_ for request_ids, _ in parsed_requests for id_ in request_ids})

    def score_requests(
        self,
        parsed_requests: list[ParsedRequest],
        explain: bool,
        check_drift: bool,
        excluded_nodes: Collection[str] = (),
    ) -> Job[Mapping[str, Any]]:
        self.querier.excluded_nodes = excluded_nodes
        ids = [id_ for request_ids, _ in parsed_requests for id_ in request_ids]
        batches = [columns for _, columns in parsed_requests]
        x = concatenate_columns(batches, len(ids))
        with use_single_blas_thread():
            try:
                is_readable = self.validator.find_readable_rows(Rows(x, ids=ids), batches, is_large=check_drift)
            except RemoteSafeError as error:
                # The client sent these rows, so it may see the details that a node withholds from the server.
                details = error.__cause__ or ""
                raise UserError(f"{self.node_name} cannot read the request. {error} {details}".strip()) from None
            prediction = yield from self.querier.score_rows(
                ids, x, is_readable, explain=explain, balanced=self.balanced
            )
        return self._check_match_rate(prediction).to_columns(self.balanced)

    def _check_match_rate(self, prediction: Prediction) -> Prediction:
        """Withhold scores instead of failing, since a retry would show a party that it lacks the ids."""
        monitor = self.querier.match_monitor
        problem = monitor.describe_problem(self.node_name)
        if problem and not self.health_problem:
            log.warning(problem)
        self._match_problem = problem
        self._match_problem_expiry = time.monotonic() + _MATCH_PROBLEM_SECONDS
        return monitor.withhold_unmatched(prediction)
