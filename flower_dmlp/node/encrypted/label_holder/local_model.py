"""The label holder's model of its own columns: the margins of boosted trees, beside its extracted features."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from flower_base.storage.store import Record
from flower_dmlp.node.encrypted.feature_extractor import FeatureExtractor
from flower_dmlp.node.encrypted.label_holder.boosted_trees import BoostedTrees
from flower_dmlp.node.encrypted.label_holder.category_effects import CategoryEffects
from flower_dmlp.node.model_records import add_prefix, select_prefixed
from flower_dmlp.preprocessing.arrays import RawFeatures
from flower_dmlp.rows import Rows, split_into_batches

_BATCH_ROWS = 2**15  # Bounds the memory of the inputs.
_TREES_ARRAY_PREFIX = "trees"
_CATEGORY_EFFECTS_ARRAY_PREFIX = "category_effects"


@dataclass
class LocalModel:
    """Fixed before the first round.

    Its inputs are a constant, the trees' centered margins, those of any category effects, and the features.
    """

    feature_extractor: FeatureExtractor
    trees: BoostedTrees | None
    baseline_weights: np.ndarray  # (outputs, inputs): the weights of the local baseline, which uses no passive party.
    mean_tree_margins: np.ndarray
    mean_baseline_margins: np.ndarray
    category_effects: CategoryEffects | None = None

    @classmethod
    def from_record(cls, record: Record, module: Any) -> LocalModel:
        tree_arrays = select_prefixed(_TREES_ARRAY_PREFIX, record.arrays)
        trees = BoostedTrees.from_arrays(tree_arrays) if tree_arrays else None
        mean_tree_margins, mean_baseline_margins = record.arrays["levels"]
        extractor = FeatureExtractor.from_record(record, module)
        effect_arrays = select_prefixed(_CATEGORY_EFFECTS_ARRAY_PREFIX, record.arrays)
        effects = CategoryEffects.from_arrays(effect_arrays) if effect_arrays else None
        return cls(extractor, trees, record.arrays["alone"], mean_tree_margins, mean_baseline_margins, effects)

    def to_record(self) -> Record:
        record = self.feature_extractor.to_record()
        mean_margins = np.array([self.mean_tree_margins, self.mean_baseline_margins])
        arrays = record.arrays | {"alone": self.baseline_weights, "levels": mean_margins}
        if self.trees:
            arrays |= add_prefix(_TREES_ARRAY_PREFIX, self.trees.to_arrays())
        if self.category_effects:
            arrays |= add_prefix(_CATEGORY_EFFECTS_ARRAY_PREFIX, self.category_effects.to_arrays())
        return Record(record.meta, arrays)

    @property
    def first_feature_index(self) -> int:
        """The index of the first input that is an extracted feature."""
        return int(self.baseline_weights.shape[1]) - len(self.feature_extractor.variances)

    def compute_inputs(self, x: RawFeatures, out_of_fold_margins: np.ndarray | None = None) -> np.ndarray:
        """Return the (rows, inputs) of `x`. For training rows, `out_of_fold_margins` replace the margins among them."""
        output_count, input_count = self.baseline_weights.shape
        inputs = np.zeros((x.shape[0], input_count), np.float32)
        inputs[:, 0] = 1
        for batch, encoded, features in self.feature_extractor.iter_batches(x):
            inputs[batch, self.first_feature_index :] = features
            if self.trees:
                margins = (
                    self.trees.predict(encoded)
                    if out_of_fold_margins is None
                    else out_of_fold_margins[batch, :output_count]
                )
                inputs[batch, 1 : 1 + output_count] = margins - self.mean_tree_margins
            if self.category_effects:
                effects = self.category_effects
                margins = (
                    effects.predict(encoded)
                    if out_of_fold_margins is None
                    else out_of_fold_margins[batch, output_count:]
                )
                inputs[batch, 1 + output_count : self.first_feature_index] = margins
        return inputs

    def compute_margins(self, x: RawFeatures, *other_weights: np.ndarray) -> np.ndarray:
        """Return the (models, outputs, rows) margins of `x`: the baseline's, then those under `other_weights`."""
        data = Rows(x)
        weights = np.array([self.baseline_weights, *other_weights])
        margins = np.zeros((*weights.shape[:2], len(data)))
        for batch in split_into_batches(len(data), _BATCH_ROWS):
            margins[:, :, batch] = weights @ self.compute_inputs(data.take_features(batch)).astype(np.float64).T
        return margins

    def create_missing_row_inputs(self, baseline_margins: np.ndarray, membership: np.ndarray) -> np.ndarray:
        """Return the (rows, 1 + outputs) inputs that replace a passive party's score outside its `membership`.

        They are an indicator and the centered `baseline_margins`, which get more weight where a party lacks the row.
        """
        inputs = np.column_stack([np.ones(len(membership)), baseline_margins.T - self.mean_baseline_margins])
        inputs[membership] = 0
        return inputs.astype(np.float32)
