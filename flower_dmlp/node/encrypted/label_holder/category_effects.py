"""The label holder's cross-fitted effects of rare categories, which are too many to be dense features."""

from dataclasses import replace

import numpy as np
from pydantic import Field
from threadpoolctl import threadpool_limits

from flower_base.protocol.progress import report_progress
from flower_dmlp.models.losses import EPSILON
from flower_dmlp.models.ridge import select_ridge
from flower_dmlp.node.encrypted.label_holder.objective import Objective
from flower_dmlp.preprocessing.arrays import Matrix, StoredArrays

_LBFGS_OPTIONS = {"maxfun": 30, "maxcor": 5, "gtol": 0.02}  # Loose, since the problem is nearly diagonal.


class CategoryEffects(StoredArrays):
    """A ridge-penalized linear model of category indicators: the mean of one model for each fold."""

    input_indices: np.ndarray = Field(alias="inputs")  # The encoded inputs that are those indicators.
    weights: np.ndarray = Field(alias="weights")  # (indicators, outputs).

    def predict(self, inputs: Matrix) -> np.ndarray:
        """Return the (rows, outputs) margins of encoded `inputs`."""
        return np.asarray(inputs[:, self.input_indices] @ self.weights)


def fit_category_effects(
    inputs: Matrix, input_indices: np.ndarray, objective: Objective, base_margins: np.ndarray, folds: np.ndarray
) -> tuple[CategoryEffects, np.ndarray]:
    """Fit what the `inputs` at `input_indices` add to the (outputs, rows) `base_margins`.

    Return the model and its (rows, outputs) out-of-fold margins, for the fold that `folds` gives each row.
    """
    from scipy import sparse

    indicators = sparse.csr_array(inputs[:, input_indices], dtype=np.float64)
    margins = np.zeros(base_margins.T.shape, np.float32)
    fold_indices = np.unique(folds)
    mean_weights = np.zeros((len(input_indices), len(base_margins)))
    for fold in fold_indices:
        report_progress("Fitting the local model")
        fold_objective = replace(objective, weights=objective.weights * (folds != fold))
        weights = _fit_weights(indicators, fold_objective, base_margins)
        margins[folds == fold] = indicators[folds == fold] @ weights
        mean_weights += weights / len(fold_indices)
    return CategoryEffects(input_indices=input_indices, weights=mean_weights), margins


def _fit_weights(indicators: Matrix, objective: Objective, base_margins: np.ndarray) -> np.ndarray:
    """Return the (indicators, outputs) weights, under the ridge that maximizes the marginal likelihood."""
    from scipy.optimize import minimize

    curvatures = indicators.T @ objective.compute_curvatures(base_margins) + EPSILON
    gradient = objective.compute_residuals(base_margins) @ indicators
    ridge = select_ridge(gradient / np.sqrt(curvatures), variances=curvatures, curvature=1.0)
    scales = (curvatures[:, None] + ridge) ** -0.5  # In these units the Hessian is near the identity.

    def compute_value_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        weights = scales * point.reshape(len(scales), -1)
        margins = base_margins + (indicators @ weights).T
        gradient = ridge * weights - indicators.T @ objective.compute_residuals(margins).T
        return objective.compute_value(margins) + ridge * np.square(weights).sum() / 2, (scales * gradient).ravel()

    start = np.zeros(gradient.size)
    with threadpool_limits(1, "blas"):
        result = minimize(compute_value_and_gradient, start, jac=True, method="L-BFGS-B", options=_LBFGS_OPTIONS)
    return np.asarray(scales * result.x.reshape(len(scales), -1))
