"""The interface for prediction in either mode, and the jobs that use it."""

import logging
from collections.abc import Sequence
from typing import Protocol

from flower_base.errors import UserError
from flower_base.protocol.workflow import Job, JobSpec, Participants, Round, RoundMetrics
from flower_dmlp import messages as m
from flower_dmlp.prediction import Prediction
from flower_dmlp.server.encrypted_relay import EncryptedPredictor
from flower_dmlp.server.gossip_prediction import GossipPredictor
from flower_dmlp.server.records import TrainingRecord

log = logging.getLogger(__name__)


class Predictor(Protocol):
    """The server's part of one prediction with a trained model."""

    def predict(self, ids: list[str] | None, *, balanced: bool = False, explain: bool = False) -> Job[Prediction]:
        """Predict `ids`, or by default the leader's rows. The options apply to a label holder's output file."""

    def predict_test_data(self) -> Job[m.EvaluateRequest]:
        """Predict the nodes' test rows so that only the leader gets the result, and return its request to score it."""


def create_predictor(
    training: TrainingRecord, participants: Participants[m.NodeMetadata], *, allow_missing: bool = False
) -> Predictor:
    """Return the predictor for the mode that trained the model."""
    predictor_type = EncryptedPredictor if training.is_encrypted else GossipPredictor
    return predictor_type(training, participants, allow_missing)


def run_prediction(training: TrainingRecord, participants: Participants[m.NodeMetadata]) -> Job[Prediction]:
    """Predict the leader's rows directly after training, with the same `participants`."""
    return (yield from create_predictor(training, participants).predict(None))


def create_prediction_spec(
    training: TrainingRecord,
    ids: Sequence[str] | None = None,
    *,
    allow_missing: bool = False,
    balanced: bool = False,
    explain: bool = False,
) -> JobSpec[Prediction]:
    """Return the job that waits for the model's nodes, and then runs `Predictor.predict`."""

    def predict(participants: Participants[m.NodeMetadata]) -> Job[Prediction]:
        predictor = create_predictor(training, participants, allow_missing=allow_missing)
        text_ids = None if ids is None else [str(id_) for id_ in ids]
        return (yield from predictor.predict(text_ids, balanced=balanced, explain=explain))

    return JobSpec(m.METHOD, m.NodeMetadata, predict, training.nodes, allow_missing)


def run_federated_evaluation(training: TrainingRecord, participants: Participants[m.NodeMetadata]) -> Job[None]:
    """Report the model's metrics on the nodes' test data, if they have any. A failure is only logged."""
    without_test_data = [name for name in training.nodes if not participants[name].metadata.has_test_data]
    if len(without_test_data) == len(training.nodes):
        return
    try:
        if without_test_data:
            raise UserError(f"{', '.join(without_test_data)} gave no test rows. Pass `load_test` at every node.")
        request = yield from create_predictor(training, participants).predict_test_data()
        replies = yield Round({training.leader: request}, m.EvaluateReply, "evaluate", activity="Testing")
        reply = replies.require_all("The leader could not score its test rows:")[training.leader]
    except UserError as error:
        log.error("The model is trained, but was not tested. %s", error)
        return
    yield RoundMetrics("evaluate", training.rounds, reply.metrics)
