"""The result of a prediction."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

PREDICTION_FAILED = "The prediction failed:"

_MIN_PRIOR = 1e-12  # Avoids a division by zero for a class without weight.


@dataclass(frozen=True)
class Prediction:
    """The predictions for the requested rows.

    Attributes
    ----------
    ids : list of str or None
        Each row's id, or None if rows are matched by position.
    values : ndarray
        Probabilities of shape (rows, classes) or, for regression, values of shape (rows,). NaN if not predicted.
    status : ndarray of str
        For each row: ``ok``; ``without NODES``, with a prediction; or ``missing at NODES``, with none.
    classes : list
        The classes, in the order of the columns of `values`. Empty for regression.
    class_priors : ndarray
        Each class's fraction of the training labels.
    kept_by : str or None
        The label holder, if it wrote the predictions to its own file. This object then has no rows.
    attributions : dict of str to ndarray
        The columns of an explanation, if one was requested.
    """

    ids: list[str] | None
    values: np.ndarray
    status: np.ndarray
    classes: list[Any]
    class_priors: np.ndarray
    kept_by: str | None = None
    attributions: dict[str, np.ndarray] = field(default_factory=dict)

    def labels(self, balanced: bool = False) -> np.ndarray:
        """Return each row's most probable class, or its value for regression.

        Parameters
        ----------
        balanced : bool, default False
            Choose as if all classes were equally common.

        Returns
        -------
        ndarray of shape (rows,)
            A row without a prediction has None, or NaN for regression.
        """
        if not self.classes:
            return self.values
        labels = np.array(self.classes)[self.get_class_indices(balanced)]
        is_missing = np.isnan(self.values[:, 0])
        if is_missing.any():
            labels = labels.astype(object)
            labels[is_missing] = None
        return np.asarray(labels)

    def get_class_indices(self, balanced: bool) -> np.ndarray:
        """Return the indices into `classes` of the result of `labels`."""
        scores = self.values / np.maximum(self.class_priors, _MIN_PRIOR) if balanced else self.values
        return np.asarray(scores.argmax(axis=1))

    def frame(self, balanced: bool = False) -> pd.DataFrame:
        """Return the result of `to_columns` as a DataFrame."""
        import pandas as pd

        return pd.DataFrame(self.to_columns(balanced))

    def to_columns(self, balanced: bool = False) -> dict[str, Any]:
        """Return the columns of a prediction file: `id`, `prediction`, each `p_CLASS`, `status`, and attributions."""
        ids = range(len(self.values)) if self.ids is None else self.ids
        probabilities = {f"p_{name}": self.values[:, index] for index, name in enumerate(self.classes)}
        columns = {"id": ids, "prediction": self.labels(balanced), **probabilities, "status": self.status}
        return columns | self.attributions

    def format_summary(self, path: str | Path) -> str:
        """Return a sentence with the number of rows written to `path`, by status."""
        counts = ", ".join(f"{count:,} {status}" for status, count in Counter(self.status).items())
        return f"Wrote {len(self.status):,} rows to {path}: {counts or 'the prediction data is empty'}."
