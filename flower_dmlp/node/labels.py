"""Encoded labels, as a node trains on them and shares them with the peers that its owner names."""

from collections.abc import Sequence

import msgpack
import numpy as np

from flower_base.crypto.keys import compute_digest
from flower_base.errors import RemoteSafeError
from flower_base.files.labels import Task, infer_task, validate_labels
from flower_base.name_matching import normalize_label
from flower_base.protocol.serialization import ProtocolMessage
from flower_dmlp.models.lower_bound import compute_min_prediction
from flower_dmlp.node.label_outliers import check_label_outliers
from flower_dmlp.rows import Rows

MAX_CLASSES = 1_000
_SECRET_DOMAIN = b"label secret"  # Domain separation from the digest, which checkpoints depend on.


class Labels(ProtocolMessage):
    """The targets of some rows."""

    classes: list[bool | int | float | str]  # Empty for regression.
    values: np.ndarray  # Indices into `classes`, or the regression targets.
    weights: np.ndarray | None = None  # Sample weights with a mean of 1, or None if all are equal.

    @classmethod
    def from_array(cls, y: np.ndarray, regression: bool) -> Labels:
        """Encode the raw labels `y`."""
        if regression:
            if y.dtype.kind not in "biuf":
                raise RemoteSafeError("Regression needs numeric labels. Check the label column.")
            return cls(classes=[], values=y.astype(np.float64))
        unique_labels, class_indices = np.unique(y, return_inverse=True)
        if not 2 <= len(unique_labels) <= MAX_CLASSES:
            raise RemoteSafeError(
                f"The training rows must have 2 to {MAX_CLASSES} classes, but have {len(unique_labels)}. "
                "Check the label column."
            )
        classes = unique_labels.tolist()
        # Parties may write a class in different letter cases, and must still give it the same index.
        sort_keys = [normalize_label(label) if isinstance(label, str) else label for label in classes]
        order = np.argsort(sort_keys, stable=True)
        values = np.argsort(order).astype(np.int16)[class_indices]
        return cls(classes=[classes[index] for index in order], values=values)

    @property
    def min_prediction(self) -> float | None:
        """The least value that a regression may predict, or None for classes."""
        return None if self.classes else compute_min_prediction(self.values, self.weights)

    def compute_digest(self) -> bytes:
        """Return a hash that is equal at two nodes exactly if their labels and weights agree."""
        return compute_digest(self._serialize())

    def compute_secret(self) -> bytes:
        """Return another such hash, which is never sent, so that only a node with these labels knows it."""
        return compute_digest(_SECRET_DOMAIN, self._serialize())

    def _serialize(self) -> bytes:
        names = [normalize_label(label) if isinstance(label, str) else float(label) for label in self.classes]
        arrays = [array.tobytes() for array in (self.values, self.weights) if array is not None]
        serialized: bytes = msgpack.packb([names, *arrays])
        return serialized


def encode_labels(data: Rows, row_indices: np.ndarray, task: Task | None, keep: Sequence[str] = ()) -> Labels:
    """Encode the labels and normalize the weights of the rows `row_indices` of `data`. `keep` is as in `Owner`."""
    all_labels = validate_labels(data.y, "The labels")
    y = all_labels[row_indices]
    labels = Labels.from_array(y, regression=(task or infer_task(y)) == "regression")
    if not labels.classes:
        check_label_outliers(data, all_labels, keep)  # A local baseline trains on all rows.
    if data.weights is None:
        return labels
    weights = data.weights[row_indices]
    if not weights.any():
        raise RemoteSafeError("Every training row has the weight 0. Check the sample weights.")
    if np.ptp(weights) == 0:
        return labels
    return Labels(classes=labels.classes, values=labels.values, weights=(weights / weights.mean()).astype(np.float32))
