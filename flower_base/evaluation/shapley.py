"""Shapley values: attributions to features, such as columns and parties, that add up to a model's score.

The features are enabled one at a time, and each is credited with the resulting change in the score. The estimate is
the mean over a few fixed permutations and their reverses, so it is exact if at most two features interact at a time.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from flower_base.errors import RemoteSafeError
from flower_base.evaluation.calibration import MIN_PROBABILITY
from flower_base.protocol.progress import track_progress

MAX_FEATURES = 1000
_PERMUTATION_COUNT = 4  # Each permutation and its reverse cost two model evaluations per feature and row.
_MAX_BATCH_ELEMENTS = 2**20  # Bounds the memory of one batch of coalition masks.


class ShapleyEstimator:
    """Computes `base_values` (rows,) and `attributions` (features, rows) from scores that the caller provides.

    Score each batch of `iter_coalitions`, and pass the result to `add_scores`.
    """

    def __init__(self, row_count: int, feature_count: int) -> None:
        if feature_count > MAX_FEATURES:
            raise RemoteSafeError(
                f"At most {MAX_FEATURES:,} columns and parties can be explained, but there are {feature_count:,}. "
                "Use fewer."
            )
        rng = np.random.default_rng(0)
        positions = np.array([rng.permutation(feature_count) for _ in range(_PERMUTATION_COUNT)])
        positions = np.vstack([positions, feature_count - 1 - positions])
        prefix_masks = positions[:, None] < np.arange(feature_count + 1)[:, None]
        self._coalitions, inverse = np.unique(prefix_masks.reshape(-1, feature_count), axis=0, return_inverse=True)
        coalition_indices = inverse.reshape(len(positions), feature_count + 1)
        self._indices_without_feature = np.take_along_axis(coalition_indices, positions, 1)
        self._indices_with_feature = np.take_along_axis(coalition_indices, positions + 1, 1)
        self.base_values = np.empty(row_count)
        self.attributions = np.empty((feature_count, row_count))

    def iter_coalitions(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield batches of row indices (n,) and the mask (n, features) of the features that are enabled for each."""
        row_indices = np.arange(len(self.base_values))
        batch_size = max(_MAX_BATCH_ELEMENTS // self._coalitions.size, 1)
        starts = range(0, len(row_indices), batch_size)
        for start in track_progress(starts, "Explaining", len(starts)):
            batch = row_indices[start : start + batch_size]
            yield np.tile(batch, len(self._coalitions)), self._coalitions.repeat(len(batch), axis=0)

    def add_scores(self, row_indices: np.ndarray, scores: np.ndarray) -> None:
        """Record the `scores` for one batch of `iter_coalitions`."""
        scores = scores.reshape(len(self._coalitions), -1)
        batch = row_indices[: scores.shape[1]]
        self.base_values[batch] = scores[0]  # The empty coalition sorts first.
        contributions = scores[self._indices_with_feature] - scores[self._indices_without_feature]
        self.attributions[:, batch] = contributions.mean(axis=0)


def compute_log_odds(probabilities: np.ndarray, class_indices: np.ndarray) -> np.ndarray:
    """Return log(p / (1 − p)) for one class per row, from `probabilities` (rows, classes)."""
    is_selected = np.arange(probabilities.shape[1]) == class_indices[:, None]
    selected = np.maximum((probabilities * is_selected).sum(axis=1), MIN_PROBABILITY)
    remaining = np.maximum((probabilities * ~is_selected).sum(axis=1), MIN_PROBABILITY)
    return np.asarray(np.log(selected) - np.log(remaining))


def create_attribution_columns(
    base_values: np.ndarray, party_attributions: Mapping[str, np.ndarray], column_attributions: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Return the columns that an explanation adds to a prediction file."""
    return {
        "score": sum(party_attributions.values(), base_values),
        "base": base_values,
        **{f"from_{name}": values for name, values in party_attributions.items()},
        **{f"own_{name}": values for name, values in column_attributions.items()},
    }
