"""Full-batch gradient descent on a linear head, with per-sample clipping and Gaussian noise at each node.

It is DP-SGD (Abadi et al., 2016) without subsampling. Each reply is a sum of one term of norm at most 1 per sample, so
adding or removing a sample has sensitivity 1. The first round estimates the features' mean and the row count.
"""

import math
from collections.abc import Iterator

import numpy as np
from pydantic import Field
from scipy import special

from flower_base.crypto.gaussian_mechanism import add_gaussian_noise
from flower_base.errors import UserError
from flower_dmlp.rows import split_into_batches
from sim.datasets.dataset import Dataset, Indices
from sim.method import PrivacyModel
from sim.methods.features import PrivateFeatureConfig, get_kernel_width_candidates
from sim.methods.simple import Arrays, Party, Server, ServerGenerator, simple_method

_BATCH_SIZE = 256  # A batch stays in the CPU's cache between its several passes.
_BIAS_INPUT = 0.3  # The constant that is appended to a unit vector. A larger one takes sensitivity from the features.
_MAX_SQUARED_NORM = 1 + _BIAS_INPUT**2
_MIN_NORM = 1e-12


class GradientDescentConfig(PrivateFeatureConfig):
    """Settings of differentially private gradient descent."""

    max_rounds: int = Field(30, ge=2, description="Number of training rounds. The first estimates the features' mean.")
    learning_rate: float = Field(30.0, gt=0, le=1e4, description="Step size for the mean of the normalized gradients.")
    momentum: float = Field(0.8, ge=0, lt=1, description="Momentum of the server's steps.")
    clipping_norm: float = Field(0.5, gt=0, description="Bound on the L2 norm of each sample's gradient in the logits.")
    validation_fraction: float = Field(
        0.0, ge=0, le=0.5, description="Fraction of each node's rows for tuning. `epsilon` only holds if it is 0."
    )


def _normalize_rows(x: np.ndarray, min_norm: float = _MIN_NORM) -> np.ndarray:
    """Divide each row of `x` by its L2 norm, or by `min_norm` if that is larger."""
    norms = np.sqrt(np.einsum("ij,ij->i", x, x))
    return np.asarray(x / np.maximum(norms, min_norm)[:, None])


def _to_head_inputs(features: np.ndarray, centre: np.ndarray | None) -> np.ndarray:
    """Return the direction of each row of `features` from `centre`, followed by `_BIAS_INPUT`."""
    directions = _normalize_rows(features)
    if centre is not None:
        directions = _normalize_rows(directions - centre)
    return np.hstack([directions, np.full((len(features), 1), _BIAS_INPUT, np.float32)])


def _iterate_batches(party: Party, rows: Indices, request: Arrays) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for batch in split_into_batches(len(rows), _BATCH_SIZE):
        yield _to_head_inputs(party.features[rows[batch]], request.get("centre")), party.y[rows[batch]]


def compute_bounded_sum(party: Party, rows: Indices, request: Arrays) -> np.ndarray:
    """Sum the clipped gradients of `rows`, or their inputs if `request` has no weights. Each term has norm <= 1."""
    total = np.zeros(())
    for inputs, y in _iterate_batches(party, rows, request):
        if "weights" in request:
            residuals = special.softmax(inputs @ request["weights"], axis=1) - party.target.to_target_matrix(y)
            total = total + inputs.T @ _normalize_rows(residuals, party.config.clipping_norm)
        else:
            total = total + inputs.sum(axis=0)
    return total / math.sqrt(_MAX_SQUARED_NORM)


def _compute_validation_loss(party: Party, rows: Indices, request: Arrays) -> float:
    """Return the sum over `rows` of the errors, or for two classes of the cross-entropy."""
    total = 0.0
    for inputs, y in _iterate_batches(party, rows, request):
        log_probabilities = special.log_softmax(inputs @ request["weights"], axis=1)
        is_error = log_probabilities.argmax(axis=1) != y
        total += is_error.sum() if party.target.n_classes > 2 else -log_probabilities[np.arange(len(y)), y].sum()
    return float(total)


def handle_request(party: Party, request: Arrays) -> Arrays:
    config = party.config
    train_rows, validation_rows = party.hold_out(config.validation_fraction)
    if "validate" in request:
        return {"row_count": len(validation_rows), "loss": _compute_validation_loss(party, validation_rows, request)}
    # A node with state also caches its reply, so a repeated request gets the same noise.
    party.state["release_count"] = party.state.get("release_count", 0) + 1
    if party.state["release_count"] > config.max_rounds:
        raise UserError(f"`epsilon` covers max-rounds={config.max_rounds} rounds, but the server requested more.")
    bounded_sum = compute_bounded_sum(party, train_rows, request)
    return {"sum": add_gaussian_noise(bounded_sum, config.compute_noise_multiplier(config.max_rounds)).astype("f4")}


def _run_server(server: Server) -> ServerGenerator:
    config = server.config
    if server.target.classes is None:
        raise UserError("dp-gd requires classes. For a regression target, use dp-fedavg.")
    replies = yield {}
    input_sum: np.ndarray = np.sum([reply["sum"] for reply in replies], axis=0) * math.sqrt(_MAX_SQUARED_NORM)
    row_count = max(float(input_sum[-1]) / _BIAS_INPUT, float(server.nodes))
    centre = _normalize_rows(input_sum[None, :-1] / row_count, min_norm=1.0)
    weights = np.zeros((len(input_sum), server.target.n_classes), np.float32)
    velocity = np.zeros_like(weights)
    for _ in range(config.max_rounds - 1):
        replies = yield {"centre": centre, "weights": weights}
        velocity = config.momentum * velocity + sum(reply["sum"] for reply in replies) / row_count
        weights = weights - config.learning_rate * velocity

    outcome = server.target.create_outcome(server.target.decode(_to_head_inputs(server.features, centre) @ weights))
    outcome.rounds = config.max_rounds
    outcome.details |= {"epsilon": config.epsilon, "delta": config.delta}
    if config.validation_fraction:
        replies = yield {"validate": True, "centre": centre, "weights": weights}
        if validation_count := sum(reply["row_count"] for reply in replies):
            server.validation = sum(reply["loss"] for reply in replies) / validation_count
        outcome.details["chosen"] = {"validation-fraction": 0}
    return outcome


def _get_candidates(dataset: Dataset) -> list[dict[str, float]]:
    rates = [{"learning-rate": rate, "validation-fraction": 0.1} for rate in (30.0, 100.0, 10.0, 3.0)]
    return [width | rate for rate in rates for width in get_kernel_width_candidates(dataset)]


METHOD = simple_method(
    "DP gradient descent",
    "Sums of clipped gradients, with noise",
    _run_server,
    handle_request,
    GradientDescentConfig,
    _get_candidates,
    name="dp-gd",
    privacy=PrivacyModel("No one", "Tuning; the scaling of a table without a reference"),
)
