"""Feature screening: estimates from the training rows which of a node's many inputs are informative.

A network memorizes its rows through thousands of useless inputs before it finds the few useful ones. So each input
gets a *relevance* in (0, 1], which scales its weights and their learning rate. Residuals have shape (outputs, rows):
they are the centered targets at first, and later the federation's errors. A *score* is a squared z-statistic.
"""

import numpy as np

from flower_dmlp.models.mlp import CHUNK_ROWS
from flower_dmlp.preprocessing.arrays import Matrix

_MAX_UNSCREENED_INPUTS = 20  # A network selects among this many inputs by itself,
_ROWS_PER_INPUT = 100  # or among one input for every so many rows.
_ROWS_PER_JOINT_INPUT = 10  # With joint units fewer are screened, since no node can detect an interaction alone.
_MAX_PAIRWISE_SIZE = 1000  # Products of inputs are scored up to this many inputs × outputs, at the cost of ten rounds.
_PRIOR_ODDS_PER_TEST = 15.0  # The odds against an input are this times the number of tests, since all nodes test.
_TYPICAL_SIGNAL_SCORE = 20  # If informative inputs have this score, a mean excess e means one in 20 / e is informative.
_MIN_RELEVANCE_NORM = 0.6  # Lets a signal that is too diffuse to detect still be learned when there is no other.
_PERMUTATION_COUNT = 16  # Enough to estimate the mean and the deviation of the null distribution.
_MAX_SCORE = 100  # Keeps exp(−score / 2) from underflowing in float32.
_VARIANCE_FLOOR = 1e-3  # Keeps rounding errors from scoring where an input or a residual is constant.


def screen_features(inputs: Matrix, targets: np.ndarray, joint: bool = False) -> np.ndarray:
    """Return each input's relevance: the posterior probability that it is informative, or a floor if that is higher.

    The floor is 1 for few inputs, and rises with the evidence that the signal is diffuse. `joint` is whether the
    model can learn interactions between nodes.
    """
    row_count, input_count = inputs.shape
    unscreened_count = max(_MAX_UNSCREENED_INPUTS, row_count / (_ROWS_PER_JOINT_INPUT if joint else _ROWS_PER_INPUT))
    if input_count <= unscreened_count:
        return np.ones(input_count, np.float32)
    residuals = targets - targets.mean(axis=1, keepdims=True, dtype=np.float32)
    scores = _compute_scores(inputs, residuals)
    best_scores = scores.max(axis=1)
    prior_odds = _PRIOR_ODDS_PER_TEST * scores.size
    excess = _compute_excess_score(inputs, residuals, _compute_posterior(best_scores, prior_odds) < 0.5)
    adjusted_odds = min(prior_odds, _TYPICAL_SIGNAL_SCORE / excess) if excess else prior_odds
    relevance = _compute_posterior(best_scores, adjusted_odds)
    floor = max((unscreened_count / input_count) ** 2, _MIN_RELEVANCE_NORM / input_count**0.5, excess**0.5 / 2)
    can_score_pairs = input_count <= min(row_count / 2, _MAX_PAIRWISE_SIZE / len(targets))
    if floor < 1 and can_score_pairs and isinstance(inputs, np.ndarray):
        pair_scores = np.max([_compute_pair_scores(inputs, residual) for residual in residuals], axis=0)
        relevance = np.maximum(relevance, _compute_posterior(pair_scores, prior_odds * input_count))
    return np.clip(relevance, min(floor, 1), 1).astype(np.float32)


def compute_marginal_relevance(inputs: Matrix, residuals: np.ndarray) -> np.ndarray:
    """Return the posterior probability that each input is by itself correlated with `residuals`."""
    scores = _compute_scores(inputs, residuals - residuals.mean(axis=1, keepdims=True))
    return _compute_posterior(scores.max(axis=1), _PRIOR_ODDS_PER_TEST * scores.size)


def _compute_posterior(scores: np.ndarray, prior_odds: float) -> np.ndarray:
    """Return the probability that each score z² is a true effect: 1 / (1 + `prior_odds` × exp(−z² / 2))."""
    return (1 / (1 + prior_odds * np.exp(-np.minimum(scores, _MAX_SCORE) / 2))).astype(np.float32)


def _compute_scores(inputs: Matrix, residuals: np.ndarray) -> np.ndarray:
    """Return the (inputs, outputs) scores of the covariances of `inputs` x with the centered `residuals` r."""
    squared_inputs = inputs * inputs
    squared_residuals = np.square(residuals.T)
    mean = inputs.mean(axis=0)[:, None]
    residual_sums = squared_residuals.sum(axis=0)
    robust_variance = (
        squared_inputs.T @ squared_residuals - 2 * mean * (inputs.T @ squared_residuals) + mean**2 * residual_sums
    )
    pooled_variance = (squared_inputs.mean(axis=0)[:, None] - mean**2) * residual_sums
    return _standardize_sums(inputs.T @ residuals.T, robust_variance, pooled_variance)


def _compute_pair_scores(inputs: np.ndarray, residual: np.ndarray) -> np.ndarray:
    """Return each input's best score for the (rows,) `residual` in a product with any input, itself included."""
    mean = inputs.mean(axis=0)
    variance = inputs.var(axis=0)
    sums, robust_variance = np.zeros((2, len(mean), len(mean)), np.float32)
    for start in range(0, len(inputs), CHUNK_ROWS):
        centered = inputs[start : start + CHUNK_ROWS] - mean
        weighted = centered * residual[start : start + CHUNK_ROWS, None]
        sums += weighted.T @ centered
        robust_variance += np.square(weighted).T @ np.square(centered)
    pooled_variance = np.outer(variance, variance) * (residual @ residual)
    return _standardize_sums(sums, robust_variance, pooled_variance).max(axis=1)


def _standardize_sums(sums: np.ndarray, robust_variance: np.ndarray, pooled_variance: np.ndarray) -> np.ndarray:
    """Return (Σ x r)² / v, where v is the larger of `robust_variance` Σ x² r² and `pooled_variance` Σ x² Σ r² / rows.

    Either variance alone inflates the scores of rare words, long tails or a rare class.
    """
    return np.square(sums) / (np.maximum(robust_variance, pooled_variance).clip(0) + _VARIANCE_FLOOR)


def _compute_excess_score(inputs: Matrix, residuals: np.ndarray, is_undetected: np.ndarray) -> float:
    """Return max(0, z̄² − μ − 2σ), where z̄² is the mean score of the inputs in the mask `is_undetected`.

    μ and σ are the mean and the deviation of z̄² under permuted residuals. σ is capped at twice its value for
    independent inputs, since correlated inputs are few in effect and need no screening.
    """
    if not is_undetected.any():
        return 0.0
    repeated = residuals[np.arange(_PERMUTATION_COUNT) % len(residuals)]
    permuted = np.random.default_rng(0).permuted(repeated, axis=1)
    mean_scores = _compute_scores(inputs, np.vstack([permuted, residuals]))[is_undetected].mean(axis=0)
    null_scores, observed_scores = np.split(mean_scores, [_PERMUTATION_COUNT])
    deviation = min(null_scores.std(), 2 * (2 / is_undetected.sum()) ** 0.5)
    return float(max(observed_scores.mean() - null_scores.mean() - 2 * deviation, 0))
