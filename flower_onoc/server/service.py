"""ON-OC as the model behind the HTTP service. A request contains table rows or images."""

from collections.abc import Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from flower_base.files import json_images, json_rows
from flower_base.protocol.messages import SERVE_PURPOSE
from flower_base.protocol.workflow import Job, JobSpec, Participants
from flower_base.serving.request_queue import ServedModel
from flower_base.serving.schemas import ServedModelMetadata
from flower_onoc.inference.explanation import classify_and_explain, count_explanation_queries
from flower_onoc.inference.querier import Querier
from flower_onoc.messages import NodeMetadata
from flower_onoc.samples import MAX_IMAGE_SIDE, Images, Samples, Table
from flower_onoc.server.coordinator import Coordinator

type ParsedRequest = tuple[Sequence[Any], Any]  # The ids of one request's rows, and their columns or images.


def create_service_spec(coordinator: Coordinator, id_columns: Sequence[str]) -> JobSpec[ServedModel]:
    """Return the job that opens the models. Without `id_columns`, the rows of each request are numbered from 1."""

    def open_models(participants: Participants[NodeMetadata]) -> Job[ServedModel]:
        querier = yield from coordinator.prepare_querier(participants, is_service=True)
        querier.probe_usage = {}  # It would go stale. The `ModelServer` checks the budgets before each request.
        return OnocService(querier, id_columns)

    return replace(coordinator.create_job_spec().replace_job(open_models), purpose=SERVE_PURPOSE)


@dataclass
class OnocService:
    """Implements `ServedModel`. The baseline of an explanation comes from calibration probes, never from a request."""

    querier: Querier
    id_columns: Sequence[str]
    health_problem = ""

    def __post_init__(self) -> None:
        self.loading_query_count = self.querier.query_count
        self._ensemble = self.querier.ensemble  # With every node that loaded its models.

    @property
    def metadata(self) -> ServedModelMetadata:
        ensemble = self._ensemble
        columns = {name: column_format.describe() for name, column_format in ensemble.schema.items()}
        return ServedModelMetadata(
            nodes=list(ensemble.active_nodes),
            missing_nodes=ensemble.missing_nodes,
            classes=ensemble.classes.labels.tolist(),
            id_columns=self.id_columns,
            columns=columns if ensemble.columns else {json_images.IMAGE_KEY: "a file, in base64"},
        )

    def can_score_without(self, names: Collection[str]) -> bool:
        return self.querier.allow_missing and bool(self._ensemble.active_nodes.keys() - names)

    def parse_rows(self, rows: list[dict[str, Any]]) -> ParsedRequest:
        ids = json_rows.read_ids(rows, self.id_columns) if self.id_columns else range(1, len(rows) + 1)
        if self.querier.ensemble.columns:
            return ids, json_rows.read_columns(rows, self.querier.ensemble.schema)
        return ids, json_images.read_images(rows, MAX_IMAGE_SIDE, self.querier.ensemble.dicom_scale)

    def count_queries(self, requests: list[ParsedRequest], explain: bool) -> int:
        probe_count = sum(len(ids) for ids, _ in requests)
        return count_explanation_queries(self.querier, probe_count) if explain else probe_count

    def score_requests(
        self, requests: list[ParsedRequest], explain: bool, check_drift: bool, excluded_nodes: Collection[str]
    ) -> Job[Mapping[str, Any]]:
        ids = [id_ for request_ids, _ in requests for id_ in request_ids]
        probes: Samples
        if columns := self.querier.ensemble.columns:
            frame = json_rows.concatenate_columns([cells for _, cells in requests], len(ids))
            probes = Table.from_array_like(frame, columns)
        else:
            probes = Images.from_arrays([image for _, images in requests for image in images])
        # A node that is excluded, or that the querier removes after a failure, is missing only for this batch.
        ensemble = self.querier.ensemble = copy(self._ensemble)
        ensemble.active_nodes = dict(ensemble.active_nodes)
        ensemble.missing_nodes = list(ensemble.missing_nodes)
        for name in excluded_nodes:
            ensemble.remove_node(name)
        outputs = []
        for batch in self.querier.split_into_batches([probes]):
            if explain:
                prediction = yield from classify_and_explain(self.querier, batch, check_drift=check_drift)
            else:
                prediction, _ = yield from self.querier.classify(batch, check_drift=check_drift)
            outputs.append(prediction.to_columns())
        return {name: np.concatenate([output[name] for output in outputs]) for name in outputs[0]} | {"id": ids}
