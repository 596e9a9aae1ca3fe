from copy import copy

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

from flower_base.errors import UserError
from flower_base.storage.audit_log import read_summaries
from flower_dmlp.config import DmlpConfig
from flower_dmlp.node.gossip.local_baseline import predict_local_baseline
from flower_dmlp.rows import Rows
from tests.dmlp.federation import make_node, record_traffic, train_model
from tests.dmlp.inference.customer_federation import MODES, CustomerFederation


@pytest.mark.parametrize(("class_count", "metric"), [(2, "auc"), (3, "accuracy"), (0, "rmse")])
@pytest.mark.parametrize("mode", MODES)
def test_evaluation_ranks_parties_by_gain(mode, class_count, metric):
    result = CustomerFederation(mode, class_count, allow_missing=True).evaluate_model(allow_missing=True)
    assert (result["metric"], result["rows"]) == (metric, 300)
    assert {tuple(group["parties"]): group["rows"] for group in result["by_parties"]} == {
        ("bank", "shop", "telco"): 250,
        ("bank", "telco"): 30,
        ("bank", "shop"): 20,
    }
    baseline, with_shop, with_telco, with_both = result["comparison"]
    assert (baseline["parties"], with_shop["parties"]) == (["bank"], ["bank", "shop"])
    assert with_both["gain"] > with_shop["gain"] > max(with_telco["gain"], 0)
    assert with_both["gain_interval"][0] > 0
    assert with_both[metric] == result[metric]
    assert with_both["gain"] == pytest.approx(abs(with_both[metric] - baseline[metric]))


@pytest.fixture(scope="module")
def strict_federation():
    """A gossip model whose peers do not allow missing nodes."""
    return CustomerFederation("gossip")


def test_gossip_evaluation_requests_only_allowed_sums(strict_federation):
    probabilities = strict_federation.predict_rows().values[50:, 1]
    result = strict_federation.evaluate_model()
    assert (result["rows"], result["unscored"], len(result["comparison"])) == (250, 50, 2)
    assert result["auc"] == pytest.approx(roc_auc_score(strict_federation.y[50:], probabilities))
    assert "--allow-missing" in result["notes"][0]


def test_gossip_evaluation_message_sizes_are_independent_of_labels(strict_federation):
    def get_message_sizes(y):
        messages = []
        federation = copy(strict_federation)
        federation.nodes = [record_traffic(node, messages) for node in federation.nodes]
        federation.evaluate_model(y)
        return list(map(len, messages))

    assert get_message_sizes(np.zeros(300, int)) == get_message_sizes(strict_federation.y)


def test_gossip_evaluation_works_without_local_node(strict_federation):
    expected = strict_federation.evaluate_model()["auc"]
    assert strict_federation.evaluate_model(as_party=False)["auc"] == pytest.approx(expected)


def test_evaluation_rejects_unknown_label(strict_federation):
    with pytest.raises(UserError, match="The label 2 is none of the model's classes"):
        strict_federation.evaluate_model(strict_federation.y + 1)


def test_local_baseline_matches_boosted_trees_on_all_local_rows():
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.random((4000, 3))).add_prefix("x")
    y = ((np.sin(25 * x["x0"]) > 0) ^ (rng.random(4000) < 0.1)).to_numpy(int)
    ids = np.arange(3000)
    bank = make_node("bank", Rows(x[:3000], y[:3000], ids), share_labels_with=["shop"])
    shop = make_node("shop", Rows(rng.random((900, 2)), None, ids[:900]), accept_labels_from=["bank"])
    config = DmlpConfig(max_rounds=12)
    training = train_model([bank, shop], config, alone=True)

    baseline = predict_local_baseline(bank.identity.store, training.model_id, config, 2, x[3000:])
    baseline_auc = roc_auc_score(y[3000:], baseline[:, 1])
    trees = HistGradientBoostingClassifier(random_state=0).fit(x[:3000], y[:3000])
    assert baseline_auc > roc_auc_score(y[3000:], trees.predict_proba(x[3000:])[:, 1]) - 0.01
    contribution = training.contributions["bank"]
    assert contribution.score_alone == pytest.approx(baseline_auc, abs=0.06)
    # The shop has only noise, and a tenth of the labels are flipped, so the best possible AUC is 0.9.
    assert contribution.score_alone > max(0.87, contribution.score - 0.01)


def test_querier_never_sends_reference_outputs_to_calibrate_pair(tmp_path):
    names = "telco", "bank", "shop"  # The querier is last in sorted order.
    CustomerFederation("gossip", directory=tmp_path, names=names, allow_missing=True).evaluate_model()
    disclosures = [summary.description for summary in read_summaries(tmp_path / "telco")]
    assert "a calibration" in disclosures
    assert "masked outputs for validation rows" not in disclosures
