"""Evaluate DMLP on generated data with a weak or widely spread signal, beside pooled scikit-learn models."""

from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LassoCV, LogisticRegression
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier

from flower_base.evaluation.html_page import ReportSection
from flower_base.evaluation.metrics import compute_accuracy, compute_auc
from flower_dmlp import DmlpClassifier, DmlpRegressor
from sim.reproduce import create_table_section


class RareClassCase(NamedTuple):
    row_count: int
    rare_fraction: float
    class_count: int
    informative_count: int  # Number of the ten columns in which the rare class differs.
    node_count: int


class SparseSignalCase(NamedTuple):
    row_count: int
    column_count: int
    node_count: int
    is_signal_at_one_node: bool = False
    is_regression: bool = False


_RARE_CLASS_CASES = (
    RareClassCase(30_000, 0.002, 2, 10, 3),
    RareClassCase(30_000, 0.002, 2, 10, 10),
    RareClassCase(30_000, 0.002, 2, 2, 5),
    RareClassCase(100_000, 0.001, 2, 10, 5),
    RareClassCase(5_000, 0.002, 2, 10, 2),
    RareClassCase(5_000, 0.02, 2, 10, 10),
    RareClassCase(20_000, 0.003, 4, 10, 3),
)
_SPARSE_SIGNAL_CASES = (
    SparseSignalCase(500, 10_000, 2),
    SparseSignalCase(500, 10_000, 10),
    SparseSignalCase(500, 10_000, 4, is_signal_at_one_node=True),
    SparseSignalCase(200, 1_000, 4),
    SparseSignalCase(200, 20_000, 4),
    SparseSignalCase(2_000, 1_000, 10),
    SparseSignalCase(500, 5_000, 4, is_regression=True),
)
# Pairs of a row count and a signal type.
_MANY_NODE_CASES = (
    (2_000, "even"),
    (10_000, "even"),
    (5_000, "uneven"),
    (5_000, "correlated"),
    (5_000, "curved"),
    (5_000, "products"),
)
_TEST_ROW_COUNT = 2_000
_MANY_NODE_TEST_ROW_COUNT = 10_000
_SIGNAL_COLUMN_COUNT = 5


def evaluate_rare_class(seed_count: int) -> ReportSection:
    """Compare the AUC and the mean predicted probability of a rare class with pooled logistic regression."""
    rows = []
    for case in _RARE_CLASS_CASES:
        aucs, probabilities = np.mean([_score_rare_class(case, seed) for seed in range(seed_count)], axis=0)
        counts = map(str, (case.class_count, case.informative_count, case.node_count))
        scores = [f"{auc:.3f}" for auc in aucs] + [f"{probability:.2%}" for probability in probabilities]
        rows.append([f"{case.row_count:,}", f"{case.rare_fraction:.1%}", *counts, *scores])
    header = ["Rows", "Share", "Classes", "Useful columns", "Nodes"]
    header += ["AUC", "Logistic AUC", "Mean probability", "Logistic mean"]
    return create_table_section("A rare class", header, rows)


def _score_rare_class(case: RareClassCase, seed: int) -> tuple[list[float], list[float]]:
    """Return both models' AUCs and mean probabilities. The rare class is 1.55 from the other unit Gaussians' mean."""
    rng = np.random.default_rng([seed, 7])
    rare_label = case.class_count - 1
    means = rng.normal(scale=0.5, size=(case.class_count, 10))
    is_informative = np.arange(10) < case.informative_count
    means[rare_label] = means[:rare_label].mean(axis=0) + is_informative * 1.55 / case.informative_count**0.5
    y = rng.permutation(np.arange(case.row_count) % rare_label)
    y[: round(case.rare_fraction * case.row_count)] = rare_label
    # The test set is balanced, and the weights restore the training class frequencies.
    y_test = np.arange(case.class_count * _TEST_ROW_COUNT) % case.class_count
    weights = np.bincount(y)[y_test]
    x, x_test = (rng.normal(size=(len(labels), 10)) + means[labels] for labels in (y, y_test))
    models = DmlpClassifier(case.node_count, random_state=seed), LogisticRegression(tol=1e-7, max_iter=500)
    predictions = [model.fit(x, y).predict_proba(x_test)[:, rare_label] for model in models]
    aucs = [compute_auc(y_test == rare_label, probabilities) for probabilities in predictions]
    return aucs, [np.average(probabilities, weights=weights) for probabilities in predictions]


def evaluate_sparse_signal(seed_count: int) -> ReportSection:
    """Compare with a cross-validated least-squares lasso on the pooled columns, of which few are informative."""
    rows = []
    for case in _SPARSE_SIGNAL_CASES:
        scores = np.mean([_score_sparse_signal(case, seed) for seed in range(seed_count)], axis=0)
        sizes = [f"{case.row_count:,}", f"{case.column_count:,}", str(case.node_count)]
        location = "one node" if case.is_signal_at_one_node else "random"
        metric = "R²" if case.is_regression else "accuracy"
        rows.append([*sizes, location, metric, *(f"{score:.3f}" for score in scores)])
    header = ["Rows", "Columns", "Nodes", "Useful ones at", "Score", "DMLP", "Lasso"]
    return create_table_section("Few useful columns", header, rows)


def _score_sparse_signal(case: SparseSignalCase, seed: int) -> tuple[float, float]:
    """Score DMLP and the lasso. The target is the standardized sum of the first columns, plus noise."""
    rng = np.random.default_rng([seed, 8])
    x = rng.standard_normal((case.row_count + _TEST_ROW_COUNT, case.column_count), np.float32)
    y = x[:, :_SIGNAL_COLUMN_COUNT].sum(axis=1) / _SIGNAL_COLUMN_COUNT**0.5 + 0.2 * rng.normal(size=len(x))
    x_train, x_test = np.split(x, [case.row_count])
    y_train, y_test = np.split(y if case.is_regression else y > 0, [case.row_count])
    groups = np.array_split(np.arange(case.column_count), case.node_count) if case.is_signal_at_one_node else None
    estimator_class = DmlpRegressor if case.is_regression else DmlpClassifier
    dmlp_predictions = estimator_class(case.node_count, groups, random_state=seed).fit(x_train, y_train).predict(x_test)
    lasso_predictions = LassoCV(alphas=20, eps=0.03, cv=3).fit(x_train, y_train).predict(x_test)
    if case.is_regression:
        return r2_score(y_test, dmlp_predictions), r2_score(y_test, lasso_predictions)
    return compute_accuracy(y_test, dmlp_predictions), compute_accuracy(y_test, lasso_predictions > 0.5)


def evaluate_many_nodes() -> ReportSection:
    """Compare nodes of one column each with a cross-validated logistic regression and an early-stopped MLP."""
    rows = []
    node_count = 100
    for row_count, signal in _MANY_NODE_CASES:
        x, y = _generate_additive_data(row_count + _MANY_NODE_TEST_ROW_COUNT, node_count, signal)
        dmlp = DmlpClassifier(node_count)
        logistic = GridSearchCV(LogisticRegression(max_iter=500), {"C": np.logspace(-3, 2, 6)}, scoring="neg_log_loss")
        row = [f"{row_count:,}", signal]
        for model in (dmlp, logistic, MLPClassifier(early_stopping=True, random_state=0)):
            probabilities = model.fit(x[:row_count], y[:row_count]).predict_proba(x[row_count:])[:, 1]
            row.append(f"{compute_auc(y[row_count:], probabilities):.3f}")
        rows.append([*row, str(dmlp.n_iter_)])
    header = ["Rows", "Signal", "DMLP", "Pooled logistic", "Pooled MLP", "Rounds"]
    return create_table_section("Many nodes", header, rows, "Test AUC.")


def _generate_additive_data(row_count: int, column_count: int, signal: str) -> tuple[np.ndarray, np.ndarray]:
    """Generate unit Gaussians, and labels whose logit is a weighted sum of one term per column."""
    rng = np.random.default_rng(11)
    x = rng.normal(size=(row_count, column_count))
    weights = 0.4 * rng.normal(size=column_count)
    if signal == "correlated":
        x = (x + rng.normal(size=(row_count, 5)) @ rng.normal(size=(5, column_count)) / 5**0.5) / 2**0.5
    terms = x.copy()
    if signal == "curved":
        terms[:, ::2] = 2 * np.abs(x[:, ::2]) - 1.6
    if signal == "products":
        terms[:, ::2] *= x[:, 1::2]
    logits = terms.sum(axis=1) if signal == "even" else terms @ weights
    return x, logits + rng.logistic(size=row_count) > 0
