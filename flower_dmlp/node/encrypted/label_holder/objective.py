"""The objective of the label holder's output layer, a ridge-penalized linear model, and its solver."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from threadpoolctl import threadpool_limits

from flower_dmlp.models.losses import EPSILON, Loss
from flower_dmlp.rows import subsample_evenly

INTERCEPT_RIDGE = 1e-3  # Leaves the intercept nearly unpenalized.
_MAX_HESSIAN_ROWS = 16_384  # The Hessian is only a preconditioner, so a sample is enough.
_HESSIAN_DAMPING = 1e-4  # Keeps it positive definite despite the rounding of float32.
_LBFGS_OPTIONS = {"maxfun": 40, "gtol": 0.02, "ftol": 1e-7}  # Loose, since each fit starts from the previous one.


@dataclass(frozen=True)
class Objective:
    """The weighted sum of the rows' losses. `targets` and all margins are (outputs, rows)."""

    loss: Loss
    targets: np.ndarray
    weights: np.ndarray

    @cached_property
    def prior_margins(self) -> np.ndarray:
        """The best constant margins, as (outputs, 1)."""
        mean = self.targets @ self.weights / self.weights.sum()
        return self.loss.compute_prior_logits(mean[:, None])[:, None]

    def compute_residuals(self, margins: np.ndarray) -> np.ndarray:
        """Return the negative gradient with respect to `margins`."""
        return np.asarray((self.targets - self.loss.predict(margins)) * self.weights)

    def compute_curvatures(self, margins: np.ndarray) -> np.ndarray:
        """Return each row's second derivative at `margins`, averaged over the outputs."""
        if not self.loss.n_classes:
            return self.weights
        probabilities = self.loss.predict(margins)
        return np.asarray(((probabilities * (1 - probabilities)).mean(axis=0) + EPSILON) * self.weights)

    def compute_value(self, margins: np.ndarray) -> float:
        """Return the cross-entropy, or half the squared error, at `margins`."""
        if not self.loss.n_classes:
            row_losses = np.square(margins[0] - self.targets[0]) / 2
        elif self.loss.n_classes == 2:
            row_losses = np.logaddexp(0, margins[0]) - margins[0] * self.targets[0]
        else:
            margins = margins - margins.max(axis=0)
            row_losses = np.log(np.exp(margins).sum(axis=0)) - (margins * self.targets).sum(axis=0)
        return float(row_losses @ self.weights)

    def minimize(
        self, input_blocks: list[np.ndarray], ridges: list[np.ndarray], initial_weights: list[np.ndarray]
    ) -> list[np.ndarray]:
        """Return the (outputs, k) weights W of each (rows, k) input block, under the penalty tr(W R Wᵀ) / 2.

        Each of `ridges` is the (k, k) matrix R, or its diagonal. It runs L-BFGS in coordinates in which the Hessian
        at `initial_weights` is near the identity.
        """
        from scipy.linalg import block_diag, solve_triangular
        from scipy.optimize import minimize

        ridge = block_diag(*(np.diag(block) if block.ndim == 1 else block for block in ridges))
        origin = np.hstack(initial_weights)
        boundaries = np.cumsum([len(block_ridge) for block_ridge in ridges])[:-1]
        hessian = self._estimate_hessian(input_blocks, compute_margins(input_blocks, initial_weights), ridge)
        cholesky_factor = np.linalg.cholesky(hessian)

        def to_weights(point: np.ndarray) -> np.ndarray:
            return origin + solve_triangular(cholesky_factor.T, point.reshape(-1, len(origin))).T

        def compute_value_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
            weights = to_weights(point)
            margins = compute_margins(input_blocks, np.split(weights, boundaries, axis=1))
            residuals = self.compute_residuals(margins).astype(np.float32)
            penalty_gradient = weights @ ridge
            gradient = penalty_gradient - np.hstack([residuals @ block for block in input_blocks])
            value = self.compute_value(margins) + (penalty_gradient * weights).sum() / 2
            return value, solve_triangular(cholesky_factor, gradient.T, lower=True).ravel()

        start = np.zeros(origin.size)
        with threadpool_limits(1, "blas"):  # SciPy has its own BLAS, which was not loaded until now.
            result = minimize(compute_value_and_gradient, start, jac=True, method="L-BFGS-B", options=_LBFGS_OPTIONS)
        return np.split(to_weights(result.x), boundaries, axis=1)

    def _estimate_hessian(self, input_blocks: list[np.ndarray], margins: np.ndarray, ridge: np.ndarray) -> np.ndarray:
        curvatures = self.compute_curvatures(margins)
        rows = subsample_evenly(np.flatnonzero(curvatures), _MAX_HESSIAN_ROWS)
        row_scales = np.sqrt(curvatures[rows] * curvatures.sum() / curvatures[rows].sum())
        x = np.hstack([block[rows] for block in input_blocks]) * row_scales[:, None].astype(np.float32)
        hessian = (x.T @ x).astype(np.float64)
        return hessian + ridge + np.diag(_HESSIAN_DAMPING * hessian.diagonal() + EPSILON)


def compute_margins(input_blocks: list[np.ndarray], weights: list[np.ndarray]) -> np.ndarray:
    """Return the (outputs, rows) sum of the products of each input block with its weights."""
    pairs = zip(input_blocks, weights, strict=True)
    terms = (block_weights.astype(np.float32) @ block.T for block, block_weights in pairs)
    return np.asarray(sum(term.astype(np.float64) for term in terms))
