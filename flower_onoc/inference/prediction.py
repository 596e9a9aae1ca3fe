"""The result of classifying probes: the class with the lowest error wins (equation 11 of the paper)."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

_UNKNOWN = "unknown"


@dataclass(frozen=True)
class Prediction:
    """ON-OC's prediction for some probes.

    Attributes
    ----------
    classes : ndarray of shape (n_classes,)
        The sorted class labels, which index the columns of `errors` and `probabilities`.
    errors : ndarray of shape (n_probes, n_classes)
        The reconstruction errors, including any calibrated bias. Infinite for the classes of a missing node.
    probabilities : ndarray of shape (n_probes, n_classes)
        The softmax of the negated errors.
    novelty : ndarray of shape (n_probes,)
        The minimum over classes of the error minus the rejection threshold. A probe is rejected if this is positive.
        Minus infinity if no false-rejection rate was given.
    missing : ndarray of shape (n_probes,)
        The names of the nodes that did not score each probe, or "".
    attributions : dict of str to ndarray
        The columns of the explanation of a batch, if one was requested.
    """

    classes: np.ndarray
    errors: np.ndarray
    probabilities: np.ndarray
    novelty: np.ndarray
    missing: np.ndarray
    attributions: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def concatenate(cls, classes: np.ndarray, batches: Sequence[Prediction]) -> Prediction:
        """Concatenate zero or more `batches`, without their attributions."""
        empty_matrix = np.empty((0, len(classes)))
        return cls(
            classes,
            errors=np.concatenate([empty_matrix, *(batch.errors for batch in batches)]),
            probabilities=np.concatenate([empty_matrix, *(batch.probabilities for batch in batches)]),
            novelty=np.concatenate([np.empty(0), *(batch.novelty for batch in batches)]),
            missing=np.concatenate([np.empty(0, object), *(batch.missing for batch in batches)]),
        )

    @property
    def labels(self) -> np.ndarray:
        """The class with the lowest error, argmin_m e_m(x), even for a rejected probe. Ties go to the first class."""
        return self.classes[self.errors.argmin(axis=1)]

    @property
    def ranked(self) -> np.ndarray:
        """All classes for each probe, in order of increasing error."""
        return self.classes[self.errors.argsort(axis=1, kind="stable")]

    @property
    def confidence(self) -> np.ndarray:
        """The probability of the predicted class."""
        return self.probabilities.max(axis=1)

    @property
    def unknown(self) -> np.ndarray:
        """Whether each probe is rejected."""
        return self.novelty > 0

    def frame(self, ids: Sequence[str] | None = None) -> pd.DataFrame:
        """Return the rows of a prediction file.

        Parameters
        ----------
        ids : sequence of str, optional
            The id of each probe. By default, probes are numbered from 1.

        Returns
        -------
        DataFrame
            The columns `id`, `prediction`, `error_CLASS`, `confidence`, `rank_2`, `rank_3` and `status`.
        """
        import pandas as pd

        return pd.DataFrame(self.to_columns(ids))

    def to_columns(self, ids: Sequence[str] | None = None) -> dict[str, Any]:
        """Return the columns of `frame(ids)` by name, without importing pandas."""
        status = np.where(self.unknown, _UNKNOWN, "ok").astype(object)
        return {
            "id": range(1, len(self.errors) + 1) if ids is None else ids,
            "prediction": np.where(self.unknown, _UNKNOWN, self.labels.astype(str)),
            **{f"error_{label}": errors for label, errors in zip(self.classes, self.errors.T, strict=True)},
            "confidence": self.confidence,
            **{f"rank_{rank}": labels for rank, labels in enumerate(self.ranked.T[1:3], start=2)},
            "status": np.where(self.missing == "", status, status + "; missing " + self.missing),
            **self.attributions,
        }
