"""Linear heads that the server computes in closed form, from sums over the nodes' features.

`class-means` is FedNCM (Legate et al., 2023). `ridge-head` is Fed3R (Fanì et al., 2024), which AFL also computes.
The sums are independent of the partition, and so are the heads.
"""

from collections.abc import Generator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
from pydantic import Field
from scipy import linalg, sparse, special

from flower_base.errors import UserError
from flower_dmlp.rows import split_into_batches
from sim.datasets.dataset import Indices
from sim.methods.features import FeatureConfig, get_kernel_width_candidates
from sim.methods.simple import Arrays, Party, Server, ServerGenerator, simple_method

RIDGE_CANDIDATES = (1.0, 3.0, 0.3, 10.0, 0.1, 30.0, 0.03, 100.0, 0.01, 1e-3, 1e-4)  # Most promising first.
MAX_GRAM_FEATURES = 8192  # The triangle of a Gram matrix then takes 134 MB. Wider inputs are hashed to this width.
_BATCH_SIZE = 4096
_MAX_REPLY_BYTES_PER_ROUND = 400e6
_MIN_EIGENVALUE = 1e-6  # Keeps the penalty positive if all features are constant.
_EPSILON = 1e-30

Heads = dict[Any, np.ndarray]  # By value of a setting: weights as (features + 1, outputs). The last row is the bias.


class _HeadConfig(FeatureConfig):
    validation_fraction: float = Field(
        0.1, ge=0, le=0.5, description="Fraction of each node's rows that is held out to select the head."
    )


class ClassMeansConfig(_HeadConfig):
    """Settings of the nearest-class-mean classifier."""

    distance: Literal["cosine", "euclidean", "centred"] | None = Field(
        None,
        description="FedNCM uses `cosine`. `centred` is the cosine after subtracting the mean of all rows. "
        "By default, selected on the validation rows.",
    )


class RidgeConfig(_HeadConfig):
    """Settings of the ridge head."""

    ridge: float | None = Field(
        None,
        gt=0,
        description="L2 penalty, relative to the mean eigenvalue of the features' scatter matrix. "
        "By default, selected on the validation rows.",
    )


def _handle_request(party: Party, request: Arrays) -> Arrays:
    train_rows, validation_rows = party.hold_out(party.config.validation_fraction)
    if "heads" in request:
        return _compute_validation_sums(party, validation_rows, request["heads"])
    return _compute_training_sums(party, train_rows)


def _hash_wide_features(x: np.ndarray, config: _HeadConfig) -> np.ndarray:
    """For the ridge head, reduce `x` to at most `MAX_GRAM_FEATURES` columns by signed feature hashing."""
    feature_count = x.shape[1]
    if not isinstance(config, RidgeConfig) or feature_count <= MAX_GRAM_FEATURES:
        return x
    rng = np.random.default_rng(0)
    buckets = rng.permutation(feature_count) % MAX_GRAM_FEATURES
    signs = rng.choice(np.array([-1, 1], np.float32), feature_count)
    return np.asarray(x @ sparse.csr_array((signs, (np.arange(feature_count), buckets))))


def _compute_training_sums(party: Party, rows: Indices) -> Arrays:
    """With z = [x, 1] and targets t, return Σ t zᵀ for this node's classes and, for the ridge head, Σ z zᵀ."""
    cross: Any = 0.0
    gram = None
    for batch in split_into_batches(len(rows), _BATCH_SIZE):
        x = _hash_wide_features(party.features[rows[batch]], party.config)
        z = np.pad(x, [(0, 0), (0, 1)], constant_values=1)
        batch_rows = rows[batch]
        targets = party.target.to_target_matrix(party.y[batch_rows])
        cross += targets.T.astype(np.float32) @ z
        if isinstance(party.config, RidgeConfig):
            gram = linalg.blas.ssyrk(1.0, z.T, 1.0, gram, overwrite_c=True)
    output_indices = np.flatnonzero(cross.any(axis=1))
    sums = {"outputs": output_indices, "cross": cross[output_indices]}
    return sums if gram is None else sums | {"gram": linalg.lapack.strttp(gram)[0]}


def _compute_validation_sums(party: Party, rows: Indices, heads: np.ndarray) -> Arrays:
    """Return the error statistics of each of `heads`, summed over `rows`."""
    outputs = _apply_heads(heads, _hash_wide_features(party.features[rows], party.config))
    targets = party.target.to_target_matrix(party.y[rows])
    sums = {"row_count": len(rows), "squared_error": np.square(outputs - targets).sum(axis=(1, 2))}
    if party.target.n_outputs > 2:
        sums["error_count"] = (outputs.argmax(axis=2) != party.y[rows]).sum(axis=1)
    elif party.target.n_outputs == 2:
        margins = (outputs[..., 1] - outputs[..., 0]).astype(float)
        sums["moments"] = np.stack([margins**power @ targets for power in range(3)])
    return sums


def _apply_heads(heads: np.ndarray, x: np.ndarray) -> np.ndarray:
    return np.asarray(x @ heads[..., :-1, :] + heads[..., -1:, :])


def _aggregate_sums(server: Server, feature_count: int, reply_size: int) -> Generator[Any, Any, tuple[Any, Any]]:
    """Return the totals of the nodes' `cross` and `gram`. Nodes are queried in groups, to limit the server's memory."""
    cross = np.zeros((server.target.n_outputs, feature_count + 1))
    gram: Any = np.float64(0)
    for group in split_into_batches(server.nodes, max(1, int(_MAX_REPLY_BYTES_PER_ROUND // reply_size))):
        queried_nodes = range(server.nodes)[group]
        for reply in (yield [{} if node in queried_nodes else None for node in range(server.nodes)]):
            cross[reply["outputs"]] += reply["cross"]
            gram += reply.get("gram", 0)
    return cross, gram


def _predict_with_best_head(server: Server, setting: str, heads: Heads) -> ServerGenerator:
    """Predict with the head that has the lowest validation loss, or with the first if there are no validation rows."""
    stacked_heads = np.array(list(heads.values()), np.float32)
    has_validation_round = server.config.validation_fraction > 0
    best_index = 0
    if has_validation_round:
        replies = yield {"heads": stacked_heads}
        totals: Arrays = {key: sum(reply[key] for reply in replies) for key in replies[0]}
        if totals["row_count"]:
            losses = _compute_losses(totals)
            best_index = int(np.lexsort([totals["squared_error"], losses])[0])
            server.validation = losses[best_index]
    outputs = _apply_heads(stacked_heads[best_index], _hash_wide_features(server.features, server.config))
    outcome = server.target.create_outcome(server.target.decode(outputs))
    if server.validation is not None:
        outcome.details["chosen"] = {setting: list(heads)[best_index], "validation-fraction": 0}
    return replace(outcome, rounds=2 if has_validation_round else 1)


def _compute_losses(totals: Arrays) -> np.ndarray:
    """Return each head's error rate, mean squared error, or for two classes 1 - AUC = Φ((μ₀ - μ₁) / √(v₀ + v₁)).

    A node with one class cannot compute an AUC, so that formula assumes normally distributed margins.
    """
    if "moments" not in totals or not totals["moments"][0].all():
        return np.asarray(totals.get("error_count", totals["squared_error"]) / totals["row_count"])
    _, means, mean_squares = totals["moments"] / totals["moments"][0]
    pooled_std = np.sqrt(np.maximum((mean_squares - means**2).sum(axis=1), _EPSILON))
    return np.asarray(special.ndtr((means[:, 0] - means[:, 1]) / pooled_std))


def _normalize_rows(matrix: np.ndarray) -> np.ndarray:
    return np.asarray(matrix / (np.linalg.norm(matrix, axis=1, keepdims=True) + _EPSILON))


def _run_class_means_server(server: Server) -> ServerGenerator:
    if server.target.classes is None:
        raise UserError("class-means requires classes. For a regression target, use ridge-head.")
    feature_count = server.features.shape[1]
    cross, _ = yield from _aggregate_sums(server, feature_count, reply_size=4 * feature_count * server.target.n_outputs)
    class_means = cross[:, :-1] / cross[:, -1:]
    global_mean = cross[:, :-1].sum(axis=0) / cross[:, -1].sum()
    centred_directions = _normalize_rows(class_means - global_mean)
    heads = {
        "cosine": np.c_[_normalize_rows(class_means), np.zeros(len(class_means))].T,
        "euclidean": np.c_[class_means, -np.square(class_means).sum(axis=1) / 2].T,
        "centred": np.c_[centred_directions, -centred_directions @ global_mean].T,
    }
    if distance := server.config.distance:
        heads = {distance: heads[distance]}
    return (yield from _predict_with_best_head(server, "distance", heads))


def _run_ridge_server(server: Server) -> ServerGenerator:
    """Solve W = (S + λ tr(S) / d · I)⁻¹ Σ (x - x̄) tᵀ and b = t̄ - Wᵀ x̄, where S = Σ (x - x̄)(x - x̄)ᵀ."""
    feature_count = min(server.features.shape[1], MAX_GRAM_FEATURES)
    cross, packed_gram = yield from _aggregate_sums(server, feature_count, reply_size=2 * feature_count**2)
    gram = linalg.lapack.dtpttr(feature_count + 1, packed_gram)[0]  # Only the upper triangle is read.
    row_count = gram[-1, -1]
    mean = gram[:-1, -1] / row_count
    scatter = linalg.blas.dsyr(-row_count, mean, a=gram[:-1, :-1])
    right_side = cross[:, :-1].T - np.outer(mean, cross[:, -1])
    diagonal = scatter.diagonal().copy()
    candidates = RIDGE_CANDIDATES if server.config.validation_fraction else RIDGE_CANDIDATES[:1]
    heads = Heads()
    for ridge in [server.config.ridge] if server.config.ridge else candidates:
        np.fill_diagonal(scatter, diagonal + ridge * max(diagonal.mean(), _MIN_EIGENVALUE))
        with suppress(linalg.LinAlgError):  # With float32 sums, a small penalty can leave the matrix indefinite.
            weights = linalg.cho_solve(linalg.cho_factor(scatter, check_finite=False), right_side, check_finite=False)
            heads[ridge] = np.vstack([weights, cross[:, -1] / row_count - mean @ weights])
    if not heads:
        raise UserError("The penalty is smaller than the rounding error of the nodes' sums. Increase `ridge`.")
    return (yield from _predict_with_best_head(server, "ridge", heads))


_DISCLOSURE = "Each class's count and sum of features"
_create_method = partial(simple_method, node=_handle_request, candidates=get_kernel_width_candidates)
CLASS_MEANS = _create_method(
    "Class means", _DISCLOSURE, _run_class_means_server, config=ClassMeansConfig, name="class-means"
)
RIDGE_HEAD = _create_method(
    "Ridge head", f"{_DISCLOSURE}, and their Gram matrix", _run_ridge_server, config=RidgeConfig, name="ridge-head"
)
