"""The local baseline of a gossip model: the best model that the leader can train on its own data.

The candidates are the leader's network trained without peers, and the encrypted mode's local ensemble (boosted trees
and a random-feature layer) trained on all of the leader's rows. The one that is better on the validation rows is kept.
"""

import operator

import numpy as np
from pydantic import Field

from flower_base.files.labels import validate_labels
from flower_base.node.identity import NodeIdentity
from flower_base.storage.store import Record, Store, StoredSchema
from flower_dmlp.config import DmlpConfig
from flower_dmlp.messages import Contribution
from flower_dmlp.models.head import format_predictions, predict_from_mean_outputs
from flower_dmlp.models.losses import Loss
from flower_dmlp.models.lower_bound import LowerBound
from flower_dmlp.models.node_model import NETWORK_KEY, NodeModel
from flower_dmlp.node.alignment import AlignedSamples
from flower_dmlp.node.encrypted.label_holder.learner import LabelHolderLearner
from flower_dmlp.node.encrypted.label_holder.local_model import LocalModel
from flower_dmlp.node.encrypted.label_holder.training_rows import TrainingRows
from flower_dmlp.node.encrypted.messages import MAX_CLASSES
from flower_dmlp.node.gossip.learner import GossipLearner
from flower_dmlp.node.labels import encode_labels
from flower_dmlp.node.model_records import BASELINE_RECORD_PREFIX
from flower_dmlp.owner import Owner
from flower_dmlp.preprocessing.arrays import RawFeatures
from flower_dmlp.rows import Rows


class BaselineMetadata(StoredSchema):
    """The JSON that every baseline adds to its model's record."""

    lower_bound: LowerBound | None = Field(default=None, alias="lower_bound")  # Only for regression, from format 4.


class EnsembleBaselineMetadata(StoredSchema):
    """The JSON that a baseline also adds to the record of a local ensemble."""

    target_scaling: tuple[float, float] = Field(alias="unit")  # The regression target's mean and scale.


def train_local_baseline(
    learner: GossipLearner, data: Rows, aligned: AlignedSamples, identity: NodeIdentity, owner: Owner, model_id: str
) -> Contribution:
    """Train and store the baseline of `model_id`. Return the leader's contribution, with the baseline's scores."""
    network, predictions = learner.train_without_peers()
    record = network.to_record()
    contribution = learner.compute_contribution(predictions)
    has_inputs = learner.data.inputs.shape[1] > 0
    if has_inputs and owner.module is None and len(aligned.labels.classes) <= MAX_CLASSES:
        ensemble_record, ensemble_predictions = _train_ensemble(learner, data, aligned, identity, owner)
        ensemble_contribution = learner.compute_contribution(ensemble_predictions)
        is_better = operator.lt if contribution.metric == "rmse" else operator.gt
        if is_better(ensemble_contribution.score_alone or 0, contribution.score_alone or 0):
            record, predictions, contribution = ensemble_record, ensemble_predictions, ensemble_contribution
    metadata = BaselineMetadata(lower_bound=learner.data.fit_lower_bound(predictions)).model_dump(mode="json")
    identity.store.save(BASELINE_RECORD_PREFIX + model_id, Record(record.meta | metadata, record.arrays))
    return contribution


def predict_local_baseline(
    store: Store, model_id: str, config: DmlpConfig, n_classes: int, x: RawFeatures
) -> np.ndarray | None:
    """Return the baseline's probabilities or values for `x`, or None if `store` has no baseline of `model_id`."""
    name = BASELINE_RECORD_PREFIX + model_id
    if name not in store:
        return None
    record = store.load(name)
    if NETWORK_KEY in record.meta:
        outputs = NodeModel.from_record(record, module=None).compute_outputs(x)
        values = predict_from_mean_outputs(outputs, config, n_classes)
    else:
        mean, scale = EnsembleBaselineMetadata.model_validate(record.meta).target_scaling
        (margins,) = LocalModel.from_record(record, module=None).compute_margins(x)
        values = format_predictions(Loss(n_classes).predict(margins) * scale + mean, n_classes)
    lower_bound = BaselineMetadata.model_validate(record.meta).lower_bound
    return lower_bound.apply(values) if lower_bound else values


def _train_ensemble(
    learner: GossipLearner, data: Rows, aligned: AlignedSamples, identity: NodeIdentity, owner: Owner
) -> tuple[Record, np.ndarray]:
    """Train the local ensemble on all rows of `data` with a known class, holding out the validation rows of gossip.

    Return its record, and its predictions as `GossipLearner.train_without_peers` does.
    """
    gossip_data = learner.data
    classes = aligned.labels.classes
    y = validate_labels(data.y, "The labels")
    rows = data.sort_by_id(np.flatnonzero(np.isin(y, classes)) if classes else np.arange(len(y)))
    labels = encode_labels(data, rows, "classification" if classes else "regression", owner.keep)
    gossip_rows = aligned.row_indices[gossip_data.original_indices]  # Each shuffled row's index in `data`.
    validation_mask = np.isin(rows, gossip_rows[gossip_data.train_row_count :])
    training_rows = TrainingRows.from_split(data, rows, labels, validation_mask, owner, learner.config)
    ensemble_learner = LabelHolderLearner.from_local_fit(training_rows, identity, None)

    ensemble_indices = np.zeros(len(data), int)
    ensemble_indices[rows] = np.arange(len(rows))
    evaluation_indices = ensemble_indices[gossip_rows[gossip_data.resampled_evaluation_rows]]
    predictions = training_rows.loss.predict(ensemble_learner.baseline_margins[:, evaluation_indices])
    mean, scale = training_rows.target_scaling
    gossip_mean, gossip_scale = gossip_data.architecture.target_scaling
    predictions = (predictions * scale + mean - gossip_mean) / gossip_scale

    record = ensemble_learner.local_model.to_record()
    metadata = EnsembleBaselineMetadata(target_scaling=(mean, scale)).model_dump(mode="json")
    return Record(record.meta | metadata, record.arrays), predictions
