"""Evaluates the nodes' stored models on labelled probes. The labels stay on the server."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from flower_base.errors import UserError
from flower_base.evaluation.metrics import NO_CLASS, LabeledPredictions
from flower_base.evaluation.result import Ablation, EvaluationResult, encode_labels
from flower_base.protocol.workflow import Job, Participants
from flower_onoc.inference.ensemble import Ensemble, NodeErrors
from flower_onoc.inference.prediction import Prediction
from flower_onoc.messages import NodeMetadata
from flower_onoc.server.coordinator import Coordinator


def evaluate_models(
    coordinator: Coordinator, get_labels: Callable[[], Any], participants: Participants[NodeMetadata]
) -> Job[EvaluationResult]:
    """Classify `coordinator.probes`, and compare with `get_labels()`, which is called once all probes are read."""
    querier = yield from coordinator.prepare_querier(participants)
    ensemble = querier.ensemble
    prediction, batch_errors = yield from querier.classify_all(coordinator.probes, "Scoring probes")
    if len(ensemble.active_nodes) < len(ensemble.nodes):
        raise UserError("A node failed during the evaluation. Run it again.")

    classes = ensemble.classes.labels.tolist()
    y_true = encode_labels(np.asarray(get_labels()), classes)
    has_unknown_label = y_true == NO_CLASS
    if has_unknown_label.all():
        examples = ", ".join(map(str, classes[:10]))
        raise UserError(f"No node has any of the labels. Spell them as the nodes do: {examples}.")
    nodes_by_class = [
        ", ".join(name for name, class_indices in ensemble.active_nodes.items() if class_index in class_indices)
        for class_index in range(len(classes))
    ]
    row_parties = np.array([*nodes_by_class, ""], object)[y_true]  # `NO_CLASS` indexes the last entry.
    result = EvaluationResult.from_predictions(
        LabeledPredictions.from_arrays(classes, y_true, prediction.probabilities, is_rejected=prediction.unknown),
        row_parties,
        _iter_ablations(ensemble, batch_errors),
        {"nodes": list(ensemble.nodes)},
    )

    rejected_count = int(prediction.unknown.sum())
    result.metadata |= {"unknown": rejected_count, "missing": ensemble.missing_nodes}
    if has_unknown_label.any():
        result.notes.append(f"{has_unknown_label.sum():,} rows have a class that no node has.")
    if rejected_count:
        result.notes.append(
            f"{rejected_count:,} were predicted `unknown`, which is correct only if no node has the class."
        )
    result.notes += [f"Missing: {name}." for name in ensemble.missing_nodes]
    return result


def _iter_ablations(ensemble: Ensemble, batch_errors: list[NodeErrors]) -> Iterator[Ablation]:
    """Yield the predictions of all nodes, and then those without each node in turn."""
    if len(ensemble.nodes) < 2:
        return
    for excluded_node in (None, *ensemble.nodes):
        predictions = []
        for node_errors in batch_errors:
            remaining_errors = {name: reply for name, reply in node_errors.items() if name != excluded_node}
            predictions.append(ensemble.predict(remaining_errors))
        prediction = Prediction.concatenate(ensemble.classes.labels, predictions)
        yield Ablation(list(remaining_errors), prediction.probabilities, prediction.unknown)
