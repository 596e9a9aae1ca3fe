"""Pooled networks and tree ensembles, and the local baseline of the best single party."""

from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import nn

from flower_base.errors import import_optional_dependency
from flower_base.settings import Settings
from flower_dmlp.config import DmlpConfig
from sim.datasets import Dataset
from sim.datasets.dataset import Indices, split_holdout
from sim.method import MethodVariant
from sim.methods.fedavg.config import FedAvgConfig
from sim.methods.fedavg.training import BestCheckpoint, LocalTrainer, SharedNetwork
from sim.methods.inputs import EncodedInputs, TargetTransform, encode_column_partitions, encode_rows
from sim.partitions import count_columns, partition_dataset
from sim.spec import Outcome, RunSpec

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

REFERENCE_HIDDEN_UNITS = 256
"""Width of the pooled MLPs in the DMLP reproduction."""


class MlpConfig(FedAvgConfig):
    """Settings of an MLP with early stopping, and as many hidden units as all nodes together."""

    optimizer: Literal["sgd", "adam"] = Field("adam", description="The optimizer.")
    learning_rate: float = Field(0.003, gt=0, le=1000, description="Initial learning rate.")
    batch_size: int = Field(128, ge=2, description="Rows per step.")
    max_rounds: int = Field(200, ge=1, description="Maximum number of epochs.")
    patience: int = Field(10, ge=1, description="Epochs without improvement before training stops.")
    hidden_units: int = Field(DmlpConfig().hidden_units, ge=1, description="Hidden units per node.")


class ForestConfig(Settings):
    """Settings of scikit-learn's random forest."""

    seed: int = Field(0, ge=0, description="Random seed.")
    trees: int = Field(200, ge=10, description="Number of trees.")
    min_leaf: int = Field(1, ge=1, description="Minimum number of rows in a leaf.")
    column_share: float | None = Field(
        None, gt=0, le=1, description="Fraction of columns tried per split; by default the square root of their count."
    )


class BoostingConfig(Settings):
    """Settings of XGBoost."""

    seed: int = Field(0, ge=0, description="Random seed.")
    trees: int = Field(1000, ge=1, description="Maximum number of boosting rounds.")
    max_depth: int = Field(6, ge=1, description="Maximum depth of a tree.")
    shrinkage: float = Field(0.1, gt=0, le=1, description="Weight of each tree.")


def create_two_layer_mlp(input_shape: tuple[int, ...], output_count: int) -> nn.Module:
    """Create an MLP with two hidden layers. This is a model factory, as `--model` takes."""
    units = REFERENCE_HIDDEN_UNITS
    hidden_layers = nn.Linear(prod(input_shape), units), nn.ReLU(), nn.Linear(units, units), nn.ReLU()
    return nn.Sequential(*hidden_layers, nn.Linear(units, output_count))


def train_network(
    config: FedAvgConfig,
    target: TargetTransform,
    train: EncodedInputs,
    test: EncodedInputs,
    model_factory: str | None = None,
    patience: float = np.inf,
) -> tuple[Outcome, SharedNetwork]:
    """Train a network on `train`, and return its predictions for `test` and the network at its best epoch."""
    model = SharedNetwork(config, train.shape, target.n_outputs, model_factory)
    trainer = LocalTrainer(config, model, train, node_index=0)
    best = BestCheckpoint(target.n_outputs, [])
    optimizer = trainer.create_optimizer()
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=2)
    history = []
    for epoch in range(1, config.max_rounds + 1):
        metrics = {"round": epoch, **trainer.train(epoch, optimizer), **trainer.validate()}
        history.append(metrics)
        best.update(epoch, model.get_weights(), metrics)
        scheduler.step(metrics["validation_loss"])
        if epoch - best.round_number >= patience:
            break
    return replace(best.create_outcome(model, target, test), history=history), model


def fit_network(spec: RunSpec, config: FedAvgConfig) -> Outcome:
    """Fit FedAvg's network to all rows, with one epoch per round."""
    dataset = spec.load_dataset()
    target = TargetTransform.from_dataset(dataset)
    train, test = encode_rows(dataset, target)
    return train_network(config, target, train, test, spec.model)[0]


def fit_mlp(spec: RunSpec, config: MlpConfig, columns: Indices | None = None) -> Outcome:
    """Fit an MLP to `columns`, or by default to all columns."""
    config = config.model_copy(update={"hidden_units": config.hidden_units * (spec.nodes or 1)})
    target, train, test = _encode_columns(spec.load_dataset(), columns)
    return train_network(config, target, train, test, spec.model, config.patience)[0]


def fit_best_party(spec: RunSpec, config: MlpConfig) -> Outcome:
    """Fit an MLP to each party's columns, and return the outcome with the lowest validation loss."""
    partitions = partition_dataset(spec.load_dataset(), "column", spec.nodes or 1, config.overlap_ratio, config.seed)
    outcomes = (fit_mlp(spec, config, columns) for columns in partitions)
    return min(outcomes, key=lambda outcome: outcome.validation or 0)


def fit_forest(dataset: Dataset, config: ForestConfig) -> Outcome:
    """Fit a random forest. Its validation loss is the out-of-bag mean squared error."""
    from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

    target, x, y, x_test = _encode_for_trees(dataset)
    forest_class = RandomForestRegressor if target.classes is None else RandomForestClassifier
    forest = forest_class(
        config.trees,
        min_samples_leaf=config.min_leaf,
        max_features=config.column_share or "sqrt",
        oob_score=True,
        n_jobs=torch.get_num_threads(),
        random_state=config.seed,
    ).fit(x, y)
    if target.classes is None:
        errors = forest.oob_prediction_ - y
    else:
        errors = forest.oob_decision_function_ - np.eye(target.n_outputs)[y]
    return replace(_predict_with_trees(forest, target, x_test), validation=float(np.mean(np.square(errors))))


def fit_xgboost(dataset: Dataset, config: BoostingConfig) -> Outcome:
    """Fit XGBoost with early stopping on a tenth of the rows, then refit that many trees to all rows."""
    xgboost = import_optional_dependency("xgboost", "xgboost")
    target, x, y, x_test = _encode_for_trees(dataset)
    booster_class = xgboost.XGBRegressor if target.classes is None else xgboost.XGBClassifier
    booster = booster_class(
        n_estimators=config.trees,
        max_depth=config.max_depth,
        learning_rate=config.shrinkage,
        subsample=0.8,
        colsample_bytree=0.8,
        early_stopping_rounds=20,
        n_jobs=torch.get_num_threads(),
        random_state=config.seed,
    )
    train_rows, validation_rows = split_holdout(y, 0.1, config.seed, stratify=target.classes is not None)
    if not len(validation_rows):
        validation_rows = train_rows
    booster.fit(x[train_rows], y[train_rows], eval_set=[(x[validation_rows], y[validation_rows])], verbose=False)
    validation_loss = float(booster.best_score)
    booster.set_params(n_estimators=booster.best_iteration + 1, early_stopping_rounds=None).fit(x, y)
    return replace(_predict_with_trees(booster, target, x_test), validation=validation_loss)


def _encode_columns(dataset: Dataset, columns: Indices | None) -> tuple[TargetTransform, EncodedInputs, EncodedInputs]:
    target = TargetTransform.from_dataset(dataset)
    if columns is None:
        columns = np.arange(count_columns(dataset.x_train))
    (train,), test = encode_column_partitions(dataset, target, [columns])
    return target, train, test


def _encode_for_trees(dataset: Dataset) -> tuple[TargetTransform, Any, np.ndarray, Any]:
    """Return the target transform, x, y and x_test. Both matrices are dense, or both are sparse."""
    from scipy import sparse

    target, train, test = _encode_columns(dataset, None)
    if not sparse.issparse(train.x):
        return target, train.x, train.y, test.get_batch(np.arange(len(test.y)))
    # XGBoost treats an implicit zero as a missing value, so the two formats must match.
    # The conversion through COO yields the 32-bit indices that trees require.
    x, x_test = (sparse.csr_matrix(sparse.coo_matrix(inputs.x)) for inputs in (train, test))
    return target, x, train.y, x_test


def _predict_with_trees(model: BaseEstimator, target: TargetTransform, x_test: Any) -> Outcome:
    if target.classes is None:
        return target.create_outcome(target.decode(model.predict(x_test)[:, None]))
    return target.create_outcome(model.predict_proba(x_test))


def _create_tree_variant[C: Settings](
    title: str, config_class: type[C], candidates: list[dict[str, float]], fit: Callable[[Dataset, C], Outcome]
) -> MethodVariant:
    def fit_spec(spec: RunSpec, config: C) -> Outcome:
        return fit(spec.load_dataset(), config)

    return MethodVariant(title, "All columns", config_class, candidates=candidates, fit=fit_spec, uses_split=False)


_MLP_CANDIDATES = [
    {"learning-rate": rate, "weight-decay": decay} for rate, decay in ((0.003, 1e-4), (0.01, 1e-5), (0.0003, 1e-2))
]
_FOREST_CANDIDATES: list[dict[str, float]] = [{"min-leaf": 1}, {"min-leaf": 5}, {"min-leaf": 1, "column-share": 0.3}]
XGBOOST_CANDIDATES: list[dict[str, float]] = [{"max-depth": depth} for depth in (6, 3, 9)]

COLUMN_BASELINES = {
    "best-party": MethodVariant(
        "Best single party", "Nothing", MlpConfig, candidates=_MLP_CANDIDATES, fit=fit_best_party
    ),
    "mlp": MethodVariant(
        "Pooled MLP", "All columns", MlpConfig, candidates=_MLP_CANDIDATES, fit=fit_mlp, takes_model=True
    ),
    "forest": _create_tree_variant("Pooled random forest", ForestConfig, _FOREST_CANDIDATES, fit_forest),
    "xgboost": _create_tree_variant("Pooled XGBoost", BoostingConfig, XGBOOST_CANDIDATES, fit_xgboost),
}
