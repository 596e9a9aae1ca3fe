"""The export of scikit-learn's boosted trees from their private format."""

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier

from flower_base.errors import UserError
from flower_dmlp.node.encrypted.label_holder.boosted_trees import MAX_DEPTH, BoostedTrees
from tests.dmlp.encrypted_federation import TWO_ROUND_CONFIG
from tests.dmlp.federation import make_node, make_table, train_model

X = np.random.default_rng(0).uniform(size=(600, 3))
Y = (X[:, 0] * 8).astype(int) % 2 ^ (X[:, 1] > 0.9)


@pytest.mark.parametrize("class_count", [2, 3])
def test_exported_trees_match_sklearn_margins(class_count):
    x, _ = make_table(600)
    y = np.digitize(x[:, 0] * x[:, 1], [0, 1][: class_count - 1])
    x = x.astype(np.float32)
    models = [
        HistGradientBoostingClassifier(max_iter=iteration_count, max_depth=MAX_DEPTH, min_samples_leaf=2).fit(x, y)
        for iteration_count in (3, 8)
    ]
    expected = np.mean([model.decision_function(x) for model in models], axis=0)
    np.testing.assert_allclose(BoostedTrees.from_sklearn(models, np.arange(6)).predict(x).squeeze(), expected)


def swap_children(trees):
    trees.links[1:] = trees.links[:0:-1].copy()
    return trees


def remove_field(trees):
    raise ValueError("no field of name num_threshold")


@pytest.mark.parametrize("change_format", [swap_children, remove_field])
def test_changed_tree_format_stops_training(change_format, monkeypatch):
    export = BoostedTrees.from_sklearn
    monkeypatch.setattr(BoostedTrees, "from_sklearn", lambda *arguments: change_format(export(*arguments)))
    with pytest.raises(UserError, match=r"trees of scikit-learn .* cannot be exported"):
        train_model([make_node("a", (X[:, :2], Y)), make_node("b", (X[:, 2:], None))], TWO_ROUND_CONFIG)
