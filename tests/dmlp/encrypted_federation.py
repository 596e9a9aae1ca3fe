"""A label holder and its passive parties in one process."""

import numpy as np

from flower_base.crypto.secure_channel import SecureChannel
from flower_base.evaluation.metrics import compute_auc
from flower_base.node.identity import create_seeded_identity
from flower_base.storage.store import Store
from flower_dmlp.config import DmlpConfig
from flower_dmlp.node.encrypted.messages import LabelHolderRequest
from flower_dmlp.node.encrypted.passive_party.budgets import load_budgets
from tests.dmlp.federation import make_node, make_table

X, Y = make_table(600)
X_TEST, Y_TEST = make_table(seed=1)
# The prefix is a marker that privacy tests search for in messages and logs.
IDS = np.array([f"planted-{row:04d}" for row in range(len(X))])
TEST_IDS = np.array([f"planted-new-{row:04d}" for row in range(len(X_TEST))])
ALL_ROWS = slice(None)
DEFAULT_CONFIG = DmlpConfig()
TWO_ROUND_CONFIG = DmlpConfig(max_rounds=2)


def create_encrypted_nodes(
    names="ab", y=Y, passive_rows=ALL_ROWS, passive_test_rows=ALL_ROWS, directory=None, **options
):
    """Return a label holder and passive parties, which have only `passive_rows` and `passive_test_rows`."""
    nodes = []
    for index, name in enumerate(names):
        is_passive = index > 0
        rows = passive_rows if is_passive else ALL_ROWS
        test_rows = passive_test_rows if is_passive else ALL_ROWS
        columns = slice(index, None, len(names))
        data = (X[rows, columns], None if is_passive else y, IDS[rows])
        prediction_data = (X_TEST[test_rows, columns], None, TEST_IDS[test_rows])
        identity = create_seeded_identity(name, 0, index, directory and Store(directory / name))
        nodes.append(make_node(name, data, prediction_data, identity=identity, **{"share_predictions": True} | options))
    return nodes


def compute_test_auc(prediction):
    return compute_auc(Y_TEST == 1, prediction.values[:, 1])


def load_spent(store):
    """Return what a passive party with `store` has spent, by the budget's name."""
    return {budget.name: budget.spent for budget in load_budgets(store)}


def modify_requests(monkeypatch, modify):
    """Make the label holder send `modify(request)` in place of each `LabelHolderRequest`."""
    encrypt = SecureChannel.encrypt

    def encrypt_modified(channel, message, *arguments):
        return encrypt(channel, modify(message) if isinstance(message, LabelHolderRequest) else message, *arguments)

    monkeypatch.setattr(SecureChannel, "encrypt", encrypt_modified)


def record_results(monkeypatch, target, name):
    """Patch the function `name` of `target`, and return the list to which its results are appended."""
    results = []
    function = getattr(target, name)

    def spy(*arguments):
        results.append(function(*arguments))
        return results[-1]

    monkeypatch.setattr(target, name, spy)
    return results
