"""The label holder's gradient-boosted trees on its own columns, cross-fitted and stored as plain arrays."""

from importlib.metadata import version
from typing import Any

import numpy as np
from pydantic import Field
from threadpoolctl import threadpool_limits

from flower_base.errors import RemoteSafeError
from flower_base.protocol.progress import report_progress
from flower_dmlp.node.encrypted.label_holder.objective import Objective
from flower_dmlp.node.encrypted.label_holder.training_rows import TrainingRows
from flower_dmlp.preprocessing.arrays import Matrix, StoredArrays, to_dense
from flower_dmlp.preprocessing.feature_encoder import FeatureEncoder

MAX_DEPTH = 10
_MAX_ITERATIONS = 400
_EARLY_STOPPING_PATIENCE = 15
_MIN_ID_COUNT = 30  # Fewer cannot fill the folds.
_MAX_SPARSE_INPUTS = 500  # The trees need dense inputs.
_MIN_MULTITHREADED_CELLS = 2**21  # On fewer, threads spend more time waiting than they save.
_BATCH_NODES = 2**17  # The rows × trees that are traversed at once.
_VERIFIED_ROW_COUNT = 256
# With many classes, trees' margins combine badly with the passive parties' scores, so trees must win clearly.
_MULTICLASS_LOSS_RATIO = 1.1


class BoostedTrees(StoredArrays):
    """The mean of several boosted models. Nodes are numbered through all of their trees."""

    links: np.ndarray = Field(alias="links")
    """(3, nodes): each node's input, left child and right child. A leaf is its own child."""
    values: np.ndarray = Field(alias="values")  # (2, nodes): each node's threshold and value.
    roots: np.ndarray = Field(alias="roots")  # (trees, outputs).
    base_margins: np.ndarray = Field(alias="start")
    input_indices: np.ndarray = Field(alias="used")  # The encoded inputs that the trees were fitted on.

    @classmethod
    def from_sklearn(cls, models: list[Any], input_indices: np.ndarray) -> BoostedTrees:
        """Export scikit-learn's `models`, which expose their trees only in private attributes."""
        trees = [tree.nodes for model in models for iteration in model._predictors for tree in iteration]
        sizes = np.array([len(tree) for tree in trees])
        nodes = np.concatenate(trees)
        roots = np.cumsum(sizes) - sizes
        left, right = nodes["left"], nodes["right"]
        children = np.array([left, right]) + roots.repeat(sizes)
        children = np.where(nodes["is_leaf"], np.arange(len(nodes)), children)
        return cls(
            links=np.vstack([nodes["feature_idx"], children]).astype(np.int32),
            values=np.array([nodes["num_threshold"], nodes["value"] / len(models)]),
            roots=roots.reshape(-1, len(models[0]._predictors[0])),
            base_margins=np.mean([model._baseline_prediction[0] for model in models], axis=0),
            input_indices=input_indices,
        )

    def predict(self, inputs: Matrix) -> np.ndarray:
        """Return the (rows, outputs) margins of encoded `inputs`: logits, or the standardized regression target."""
        x = _to_dense(inputs, self.input_indices)
        thresholds, leaf_values = self.values
        split_inputs = self.links[0]
        children = self.links[1:].T.ravel()
        margins = np.empty((len(x), self.roots.shape[1]))
        batch_size = max(_BATCH_NODES // self.roots.size, 1)
        for start in range(0, len(x), batch_size):
            batch = x[start : start + batch_size]
            row_offsets = np.arange(len(batch))[:, None, None] * batch.shape[1]
            nodes = self.roots[None]
            for _ in range(MAX_DEPTH):
                goes_right = batch.take(row_offsets + split_inputs.take(nodes)) > thresholds.take(nodes)
                nodes = children.take(2 * nodes + goes_right)
            margins[start : start + batch_size] = leaf_values.take(nodes).sum(axis=1)
        return margins + self.base_margins


def fit_trees(
    rows: TrainingRows, encoder: FeatureEncoder, validation_objective: Objective, linear_margins: np.ndarray
) -> tuple[BoostedTrees, np.ndarray] | None:
    """Fit one model for each fold, and return their mean with the (rows, outputs) out-of-fold margins.

    The first fold is the validation rows. Return None if its model does not beat `linear_margins` on them.
    """
    rare_inputs = encoder.find_rare_categories()  # `CategoryEffects` models these.
    if len(encoder.source_columns) == len(rare_inputs) or rows.id_indices[-1] < _MIN_ID_COUNT:
        return None
    inputs = encoder.transform(rows.x)
    input_indices = _select_inputs(inputs, np.delete(np.arange(inputs.shape[1]), rare_inputs))
    x = _to_dense(inputs, input_indices)
    seed = rows.config.seed
    folds = rows.assign_folds()
    max_loss = validation_objective.compute_value(linear_margins)
    if rows.output_count > 1:
        max_loss /= _MULTICLASS_LOSS_RATIO
    margins = np.zeros(linear_margins.T.shape, np.float32)
    models = []
    for fold in np.unique(folds).tolist():
        report_progress("Fitting the local model")
        model, margins[folds == fold] = _fit_fold(x, rows, folds == fold, seed + fold)
        if fold == 0 and validation_objective.compute_value(margins.T) >= max_loss:
            return None
        models.append(model)
    try:
        trees = BoostedTrees.from_sklearn(models, input_indices)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise _create_export_error() from error
    _verify_export(trees, models, inputs)
    return trees, margins


def _fit_fold(x: np.ndarray, rows: TrainingRows, fold_mask: np.ndarray, seed: int) -> tuple[Any, np.ndarray]:
    """Fit a model to the rows outside `fold_mask`, stop early on those inside, and return it with their margins."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    y = rows.y
    weights = rows.weights
    model_type = HistGradientBoostingClassifier if rows.loss.n_classes else HistGradientBoostingRegressor
    # With more inputs than rows, some input splits the rows well by chance, and the fold is too small to stop by.
    # Many trees on random inputs are safer.
    is_wide = x.shape[1] > len(x)
    min_iterations = 40 if is_wide else 1
    model = model_type(
        max_iter=_MAX_ITERATIONS,
        max_depth=MAX_DEPTH,
        min_samples_leaf=int(np.clip(len(x) // 300, 3, 20)),
        l2_regularization=1.0,
        max_features=0.1 if is_wide else 0.8,
        max_bins=int(np.clip(len(x) // 8, 16, 255)),
        early_stopping=True,
        n_iter_no_change=max(_EARLY_STOPPING_PATIENCE, min_iterations),
        random_state=seed % 2**32,
    )
    train_mask = ~fold_mask
    if rows.loss.n_classes:  # Every class needs a training row.
        train_mask[np.unique(y, return_index=True)[1]] = True
    is_weighted = np.ptp(weights) != 0  # Uniform weights would only slow the fit.
    with threadpool_limits(None if x.size > _MIN_MULTITHREADED_CELLS else 1, "openmp"):
        model.fit(
            x[train_mask],
            y[train_mask],
            weights[train_mask] if is_weighted else None,
            X_val=x[fold_mask],
            y_val=y[fold_mask],
            sample_weight_val=weights[fold_mask] + 1e-9 if is_weighted else None,
        )
        if not hasattr(model, "_predictors"):
            raise _create_export_error()
        del model._predictors[max(int(np.argmax(model.validation_score_)), min_iterations) :]
        return model, _predict_margins(model, x[fold_mask])


def _verify_export(trees: BoostedTrees, models: list[Any], inputs: Matrix) -> None:
    """Raise `RemoteSafeError` unless `trees` and the fitted `models` agree on a sample of `inputs`."""
    sample = inputs[:: max(inputs.shape[0] // _VERIFIED_ROW_COUNT, 1)]
    x = _to_dense(sample, trees.input_indices)
    with threadpool_limits(1, "openmp"):
        expected = np.mean([_predict_margins(model, x) for model in models], axis=0)
    if not np.allclose(trees.predict(sample), expected, rtol=1e-6, atol=1e-6):
        raise _create_export_error()


def _predict_margins(model: Any, x: np.ndarray) -> np.ndarray:
    """Return a fitted model's (rows, outputs) margins, through scikit-learn's public API."""
    predict = getattr(model, "decision_function", model.predict)
    return predict(x).reshape(len(x), -1)


def _create_export_error() -> RemoteSafeError:
    return RemoteSafeError(
        f"The boosted trees of scikit-learn {version('scikit-learn')} cannot be exported, since "
        "their private format has changed. Upgrade flower-onoc-dmlp, or install scikit-learn 1.10."
    )


def _select_inputs(inputs: Matrix, candidates: np.ndarray) -> np.ndarray:
    """Return all the indices `candidates` into dense `inputs`, or into sparse ones those with most nonzero values."""
    if isinstance(inputs, np.ndarray):
        return candidates
    nonzero_counts = np.bincount(inputs.indices, minlength=inputs.shape[1])
    candidate_counts = nonzero_counts[candidates]
    order = np.argsort(-candidate_counts, stable=True)
    selected = candidates[order[:_MAX_SPARSE_INPUTS]]
    return np.sort(selected)


def _to_dense(inputs: Matrix, input_indices: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(to_dense(inputs if len(input_indices) == inputs.shape[1] else inputs[:, input_indices]))
