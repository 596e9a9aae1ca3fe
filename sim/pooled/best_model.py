"""The `pooled` baseline: an upper bound for row splits, selected among several learners by validation loss."""

from dataclasses import replace
from itertools import product
from typing import Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from flower_base.errors import UserError
from flower_base.evaluation.metrics import compute_auc
from flower_dmlp.rows import split_into_batches
from sim.datasets.dataset import Indices, split_holdout
from sim.method import MethodVariant
from sim.methods.features import EncoderConfig, FeatureConfig, get_shared_features
from sim.methods.fedavg.config import LEARNING_RATE_CANDIDATES, FedAvgConfig
from sim.methods.inputs import TargetTransform, encode_rows
from sim.pooled.models import fit_network, train_network
from sim.spec import Outcome, RunSpec

_KERNEL_WIDTHS = (1.0, 2.0, 4.0, 0.5, 0.35, 0.25)
_RIDGES = (0.01, 0.1, 0.001, 1.0, 10.0)
_MAX_SEARCH_ROWS = 4000  # The grid search factorizes one kernel matrix per candidate.
_MAX_KERNEL_ROWS = 20_000  # A kernel matrix of this size takes 1.6 GB.
_MAX_BOOSTING_COLUMNS = 1000  # Each split of a boosted tree scans all columns.
_QUERY_BATCH_SIZE = 2048  # Bounds the copy of the query distances.
_MIN_EXPONENT = -20  # Smaller kernel values lead to denormal numbers, which are slow.

Learner = Literal["kernel", "forest", "boosting", "network"]


class PooledConfig(FedAvgConfig, EncoderConfig):
    """Settings of the pooled model. FedAvg's settings apply to the `network` learner."""

    learner: Learner | None = Field(None, description="By default selected by validation loss.")
    kernel_width: float | None = Field(None, gt=0, description="In total standard deviations of the features.")
    ridge: float | None = Field(None, gt=0, description="Added to the diagonal of the kernel matrix.")
    validation_fraction: float = Field(0.1, ge=0, le=0.5, description="Fraction of rows held out for validation.")


class _FitResult(NamedTuple):
    validation_loss: tuple[float, float]
    settings: dict[str, str | float]
    outcome: Outcome


class _LearnerSearch:
    """Fits each learner to the pooled training rows. Learners output probabilities or standardized values."""

    def __init__(self, spec: RunSpec, config: PooledConfig) -> None:
        self.config = config
        self.dataset = spec.load_dataset()
        self.target = TargetTransform.from_dataset(self.dataset)
        self.y = self.target.encode(self.dataset.y_train)
        self.is_classification = self.target.n_classes > 0
        encoder_settings = config.model_dump(include=set(EncoderConfig.model_fields))
        self.features = get_shared_features(self.dataset, FeatureConfig(**encoder_settings, waves=0))
        self.train_rows, self.validation_rows = split_holdout(
            self.y, config.validation_fraction, config.seed, stratify=self.is_classification
        )
        self._shuffled_rows = np.random.default_rng(config.seed).permutation(self.train_rows)

    def list_learners(self) -> list[Learner]:
        if self.config.learner or not len(self.validation_rows):
            return [self.config.learner or "kernel"]
        learners: list[Learner] = ["kernel", "network"]
        if self.dataset.is_table:
            learners.append("forest")
            if self.features.feature_count <= _MAX_BOOSTING_COLUMNS:
                learners.append("boosting")
        return learners

    def fit(self, learner: Learner) -> _FitResult:
        settings: dict[str, str | float] = {"learner": learner}
        if learner == "network":
            train, test = encode_rows(self.dataset, self.target)
            outcome, model = train_network(self.config, self.target, train, test)
            outputs = model.compute_outputs(train.select_rows(self.validation_rows))
            if self.is_classification:
                outputs = self.target.decode(outputs)
            return _FitResult(self._compute_validation_loss(outputs), settings, outcome)

        if learner == "kernel":
            width, ridge = self._tune_kernel()
            settings |= {"kernel-width": width, "ridge": ridge}
            outputs = self._predict_with_kernel(width, ridge)
        else:
            outputs = self._predict_with_trees(learner)
        validation_outputs, test_outputs = np.vsplit(outputs, [len(self.validation_rows)])
        if not self.is_classification:
            test_outputs = self.target.decode(test_outputs)
        outcome = self.target.create_outcome(test_outputs)
        outcome.details["encoder"] = self.features.description
        return _FitResult(self._compute_validation_loss(validation_outputs), settings, outcome)

    def _compute_validation_loss(self, outputs: np.ndarray) -> tuple[float, float]:
        """Return the loss of the primary metric, and the mean squared error to break ties."""
        y = self.y[self.validation_rows]
        if not len(y):
            return 0.0, 0.0
        squared_error = float(np.mean(np.square(outputs - self._get_targets(self.validation_rows))))
        if not self.is_classification:
            return squared_error, squared_error
        if self.target.n_outputs == 2 and len(set(y)) == 2:
            return 1 - compute_auc(y == 1, outputs[:, 1]), squared_error
        return float(np.mean(outputs.argmax(axis=1) != y)), squared_error

    def _get_targets(self, rows: Indices) -> np.ndarray:
        return self.target.to_target_matrix(self.y[rows]).astype(np.float32)

    def _get_queries(self) -> np.ndarray:
        """Return the features of the validation rows, followed by those of the test rows."""
        return np.vstack([self.features.get_train_features(self.validation_rows), self.features.test_features])

    def _tune_kernel(self) -> tuple[float, float]:
        """Select the kernel width and the ridge by a grid search on a sample of the training rows."""
        widths = [self.config.kernel_width] if self.config.kernel_width else _KERNEL_WIDTHS
        ridges = [self.config.ridge] if self.config.ridge else _RIDGES
        grid = list(product(widths, ridges))
        if not len(self.validation_rows) or len(grid) == 1:
            return grid[0]
        rows = self._shuffled_rows[:_MAX_SEARCH_ROWS]
        queries = self.features.get_train_features(self.validation_rows)
        train_distances, query_distances = self._compute_squared_distances(rows, queries)

        def compute_loss(candidate: tuple[float, float]) -> tuple[float, float]:
            outputs = _solve_kernel_ridge(train_distances.clone(), query_distances, self._get_targets(rows), *candidate)
            return (np.inf, np.inf) if outputs is None else self._compute_validation_loss(outputs)

        return min(grid, key=compute_loss)

    def _predict_with_kernel(self, width: float, ridge: float) -> np.ndarray:
        """Average Gaussian kernel ridge regressions on disjoint batches of at most `_MAX_KERNEL_ROWS` rows."""
        queries = self._get_queries()
        batch_outputs = []
        for batch in split_into_batches(len(self._shuffled_rows), _MAX_KERNEL_ROWS):
            rows = self._shuffled_rows[batch]
            train_distances, query_distances = self._compute_squared_distances(rows, queries)
            outputs = _solve_kernel_ridge(train_distances, query_distances, self._get_targets(rows), width, ridge)
            if outputs is None:
                raise UserError(f"The kernel matrix is singular with ridge={ridge}. Increase pooled.ridge.")
            batch_outputs.append(outputs)
        return np.mean(np.array(batch_outputs), axis=0)

    def _predict_with_trees(self, learner: Learner) -> np.ndarray:
        from sklearn import ensemble

        if learner == "forest":
            forest_class = ensemble.ExtraTreesClassifier if self.is_classification else ensemble.ExtraTreesRegressor
            model = forest_class(n_estimators=200, max_features="sqrt", n_jobs=torch.get_num_threads())
        elif self.is_classification:
            model = ensemble.HistGradientBoostingClassifier(early_stopping=False)
        else:
            model = ensemble.HistGradientBoostingRegressor(early_stopping=False)
        model.set_params(random_state=self.config.seed)
        model.fit(self.features.get_train_features(self.train_rows), self.y[self.train_rows])
        queries = self._get_queries()
        return model.predict_proba(queries) if self.is_classification else model.predict(queries)[:, None]

    def _compute_squared_distances(self, rows: Indices, queries: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the distances among `rows` and from `queries` to `rows`, in units of the rows' total variance."""
        x = torch.from_numpy(self.features.get_train_features(rows))
        mean = x.mean(0)
        scale = float(x.var(0, correction=0).sum()) ** 0.5 or 1.0
        x = x.sub_(mean).div_(scale)

        def compute_distances(points: Tensor) -> Tensor:
            products = (points @ x.T).mul_(-2)
            return products.add_(points.square().sum(1)[:, None]).add_(x.square().sum(1)).clamp_min_(0)

        return compute_distances(x), compute_distances((torch.from_numpy(queries) - mean) / scale)


def _solve_kernel_ridge(
    train_distances: Tensor, query_distances: Tensor, targets: np.ndarray, width: float, ridge: float
) -> np.ndarray | None:
    """Return k (K + λ I)⁻¹ (t - t̄) + t̄ with K = exp(-d² / 2w²), or None if the system is singular.

    `train_distances` is overwritten, to save memory.
    """

    def apply_kernel_in_place(squared_distances: Tensor) -> Tensor:
        return squared_distances.mul_(-0.5 / width**2).clamp_min_(_MIN_EXPONENT).exp_()

    kernel = apply_kernel_in_place(train_distances)
    kernel.diagonal().add_(ridge)
    factor, error_code = torch.linalg.cholesky_ex(kernel.T, out=(kernel.T, torch.zeros((), dtype=torch.int32)))
    if error_code:
        return None
    mean = targets.mean(axis=0)
    forward_solution = torch.linalg.solve_triangular(factor, torch.from_numpy(targets - mean), upper=False)
    weights = torch.linalg.solve_triangular(factor.T, forward_solution, upper=True)
    outputs = [apply_kernel_in_place(batch.clone()) @ weights for batch in query_distances.split(_QUERY_BATCH_SIZE)]
    return torch.cat(outputs).numpy() + mean


def fit_best_model(spec: RunSpec, config: PooledConfig) -> Outcome:
    """Fit each applicable learner, and return the outcome with the lowest validation loss."""
    search = _LearnerSearch(spec, config)
    best = min(map(search.fit, search.list_learners()), key=lambda result: result.validation_loss)
    if len(search.validation_rows):
        best.outcome.validation = best.validation_loss[0]
        final_settings = dict(best.settings)
        if best.settings["learner"] != "network":
            final_settings["validation-fraction"] = 0
        if best.settings["learner"] == "kernel" and len(search.y) <= _MAX_KERNEL_ROWS:
            final_settings["seed"] = 0  # This fit is deterministic, so all seeds share one cached run.
        best.outcome.details["chosen"] = final_settings
    return best.outcome


BEST_MODEL = MethodVariant("Pooled, best model", "All rows", PooledConfig, fit=fit_best_model, uses_split=False)
CUSTOM_NETWORK = replace(
    BEST_MODEL,
    title="Pooled network",
    config=FedAvgConfig,
    candidates=LEARNING_RATE_CANDIDATES,
    fit=fit_network,
    takes_model=True,
)
"""Replaces `BEST_MODEL` when the user passes `--model`."""
