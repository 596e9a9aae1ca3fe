"""The measures of class imbalance, and the reweighted validation loss."""

import numpy as np
import pytest

from flower_base.evaluation.metrics import compute_squared_error
from flower_dmlp.models.class_imbalance import ClassImbalance
from flower_dmlp.models.losses import Loss


def make_targets(class_counts):
    return Loss(len(class_counts)).encode_targets(np.repeat(np.arange(len(class_counts)), class_counts))


@pytest.mark.parametrize(
    ("class_counts", "minority_balance", "rarest_class_balance"),
    [
        ((900, 100), 1, 1),
        ((9980, 20), 0.02, 0.02),
        ((20, 9980), 0.02, 0.02),
        ((5000, 4980, 20), 1, 0.03),
        ((5000, 4999, 1), 1, 1),
    ],
)
def test_only_learnable_rare_classes_lower_the_balance(class_counts, minority_balance, rarest_class_balance):
    imbalance = ClassImbalance.from_targets(make_targets(class_counts), len(class_counts))
    assert imbalance.minority_balance == pytest.approx(minority_balance)
    assert imbalance.rarest_class_balance == pytest.approx(rarest_class_balance)


@pytest.mark.parametrize("n_classes", [0, 2])
def test_balanced_error_is_squared_error_without_rare_classes(n_classes):
    targets = make_targets((70, 30))
    predictions = np.linspace(0, 1, 100)[None]
    imbalance = ClassImbalance.from_targets(targets, n_classes)
    assert imbalance.mean_balance == 1
    assert imbalance.compute_balanced_error(predictions, targets) == compute_squared_error(predictions, targets)


def test_balanced_error_is_minimized_by_true_prior():
    targets = make_targets((9980, 20))
    imbalance = ClassImbalance.from_targets(targets, 2)
    errors = [imbalance.compute_balanced_error(np.full((1, 10_000), p), targets) for p in (0.0015, 0.002, 0.0025)]
    weighted_prior = 1000 / 10_980  # The 20 rows have the weight of 10% of all rows.
    assert errors[1] == min(errors) == pytest.approx(weighted_prior * (1 - weighted_prior))
