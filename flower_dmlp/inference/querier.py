"""The interface for explanation, evaluation and serving in either mode, and the jobs that use it."""

from collections.abc import Callable, Collection
from typing import Protocol

import numpy as np
import pandas as pd

from flower_base.evaluation.result import EvaluationResult
from flower_base.files.schema import Schema
from flower_base.protocol.workflow import Job, JobSpec, Participants
from flower_dmlp import messages as m
from flower_dmlp.inference.encrypted_querier import EncryptedQuerier
from flower_dmlp.inference.gossip_querier import GossipQuerier
from flower_dmlp.match_rate import MatchRateMonitor
from flower_dmlp.node.data_profile import ColumnModel, DataProfile
from flower_dmlp.node.dispatcher import DmlpNode
from flower_dmlp.prediction import Prediction
from flower_dmlp.rows import Rows
from flower_dmlp.server.predictor import Predictor
from flower_dmlp.server.records import TrainingRecord


class RowReader(Protocol):
    """The part of the local node's handler that describes the rows of a service's requests."""

    @property
    def schema(self) -> Schema:
        """The columns that the local model reads."""

    @property
    def profiled_model(self) -> tuple[DataProfile, ColumnModel]:
        """The statistics of the training rows, and the model that reads those columns."""


class Querier(Predictor, Protocol):
    """A `Predictor` that can also read the local node's data and model."""

    excluded_nodes: Collection[str]  # The nodes that have opened the model, but that `score_rows` must not query.

    @property
    def present_nodes(self) -> list[str]:
        """The nodes that have opened the model."""

    @property
    def match_monitor(self) -> MatchRateMonitor:
        """The monitor that has tested the ids of the latest call of `score_rows`."""

    def predict_with_attributions(self, ids: list[str] | None, *, balanced: bool) -> Job[Prediction]:
        """Predict `ids`, with attributions to the local columns and to the other parties."""

    def evaluate(self, data: Rows) -> Job[EvaluationResult]:
        """Evaluate the model on `data`, the local node's prediction data. The labels stay in this process."""

    def open_service(self) -> Job[RowReader]:
        """Open the model for any number of calls of `score_rows`."""

    def can_predict_without(self, names: Collection[str]) -> bool:
        """Return whether the nodes' policies allow a prediction without the nodes `names`."""

    def score_rows(
        self, ids: list[str], x: pd.DataFrame, is_readable: np.ndarray, *, explain: bool, balanced: bool
    ) -> Job[Prediction]:
        """Predict `ids`, whose values in the local columns are `x`."""


def create_querier_spec[T](
    training: TrainingRecord,
    node: DmlpNode | None,
    create_job: Callable[[Querier], Job[T]],
    *,
    allow_missing: bool = False,
    purpose: str = "",
) -> JobSpec[T]:
    """Return a job that waits for the model's nodes, and then runs `create_job` with the querier for the model's mode.

    `node` is the local node. It may be None only to evaluate a gossip model.
    """

    def run_querier(participants: Participants[m.NodeMetadata]) -> Job[T]:
        querier_type = EncryptedQuerier if training.is_encrypted else GossipQuerier
        return (yield from create_job(querier_type(training, participants, allow_missing, node)))

    return JobSpec(m.METHOD, m.NodeMetadata, run_querier, training.nodes, allow_missing, purpose)
