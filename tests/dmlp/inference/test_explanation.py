from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from flower_base.transport.local import run_local_job
from flower_dmlp.config import DmlpConfig
from flower_dmlp.inference.querier import create_querier_spec
from tests.dmlp.federation import make_node, predict_rows, record_traffic, train_model
from tests.dmlp.inference.customer_federation import MODES, CustomerFederation, make_customers, make_rows

PARTY_COLUMNS = ["from_bank", "from_shop", "from_telco"]


def compute_explained_scores(frame):
    """Return the quantity that attributions sum to: the log-odds of a class, or the regression value."""
    probabilities = frame.filter(regex="^p_")
    if probabilities.empty:
        return frame["prediction"]
    probability = probabilities.iloc[:, 1] if probabilities.shape[1] == 2 else probabilities.max(axis=1)
    return np.log(probability / (1 - probability))


@pytest.mark.parametrize(
    ("mode", "class_count", "settings"),
    [
        *((mode, class_count, {}) for mode in MODES for class_count in (0, 2, 3)),
        ("gossip", 2, {"joint_units": 4}),
        ("gossip", 2, {"preset": "paper"}),
    ],
)
def test_attributions_sum_to_prediction_for_any_membership(mode, class_count, settings):
    federation = CustomerFederation(mode, class_count, settings=settings, allow_missing=True)
    explained = federation.explain_rows(allow_missing=True)
    plain = federation.predict_rows(allow_missing=True).frame().set_index("id")
    pd.testing.assert_frame_equal(explained[plain.columns], plain)
    assert set(explained["status"]) == {"ok", "without shop", "without telco"}
    total = explained["base"] + explained[[*PARTY_COLUMNS, "from_missing_record"]].sum(axis=1)
    assert list(total) == pytest.approx(list(compute_explained_scores(plain)), abs=1e-4)
    assert list(explained["score"]) == pytest.approx(list(total))
    assert list(explained.filter(regex="^own_").sum(axis=1)) == pytest.approx(list(explained["from_bank"]))
    for party in ("shop", "telco"):
        assert list(explained.loc[explained["status"] == f"without {party}", f"from_{party}"].unique()) == [0]
    assert list(explained.loc[explained["status"] == "ok", "from_missing_record"].unique()) == [0]
    assert explained["base"].round(6).nunique() <= max(class_count, 1)


@pytest.mark.parametrize("mode", MODES)
def test_attributions_match_true_effects(mode):
    federation = CustomerFederation(mode, class_count=0, allow_missing=True)
    explained = federation.explain_rows().iloc[50:]
    x = federation.x.iloc[50:]
    true_effects = {
        "own_a": 10 * x["a"],
        "own_plan": 10 * (x["plan"] == "gold"),
        "own_idle": 0,
        "own_since": 0,
        "from_shop": 20 * x["b"],
        "from_telco": 10 * x["c"],
    }
    for name, effect in true_effects.items():
        assert (explained[name] - effect).abs().mean() < 3, name
    assert explained["base"].std() < 1e-6


@pytest.mark.parametrize("mode", MODES)
def test_absent_party_gets_no_attribution(mode):
    federation = CustomerFederation(mode, class_count=0, allow_missing=True)
    del federation.nodes[1]
    explained = federation.explain_rows(allow_missing=True).iloc[50:]
    assert set(explained["status"]) == {"without shop"}
    assert not explained["from_shop"].any()
    assert list(explained["score"]) == pytest.approx(list(explained["prediction"]))
    assert (explained["own_a"] - 10 * federation.x["a"].iloc[50:]).abs().mean() < 3


@pytest.mark.parametrize(("shop_row_count", "is_used"), [(400, True), (5, False)])
def test_learned_effect_of_missing_record_is_attributed_to_neither_party(shop_row_count, is_used):
    x, y = make_customers(600, 0, class_count=0)
    y[400:] += 30  # The customers whom the shop lacks differ from the others.
    bank_x = x[["a", "c"]]
    shop_x = pd.concat([x[:shop_row_count], make_customers(200, 2, class_count=0)[0]])[["b"]]
    bank = make_node("bank", make_rows(bank_x, y), make_rows(bank_x), share_predictions=True)
    nodes = [bank, make_node("shop", make_rows(shop_x), make_rows(shop_x))]
    training = train_model(nodes, DmlpConfig(max_rounds=2))
    spec = create_querier_spec(
        training, bank.node, lambda querier: querier.predict_with_attributions(None, balanced=False)
    )
    explained = run_local_job(spec, nodes).frame()[400:]
    assert not explained["from_shop"].any()
    assert list(explained["score"]) == pytest.approx(list(explained["prediction"]))
    assert list(explained["from_missing_record"]) == pytest.approx([30 * is_used] * 200, abs=5)


def test_gossip_attributes_to_peers_jointly_unless_all_allow_missing():
    federation = CustomerFederation("gossip")
    explained = federation.explain_rows([*federation.x.index[45:55], "unknown"])
    assert list(explained.filter(regex="^from_")) == ["from_bank", "from_shop+telco", "from_missing_record"]
    assert list(explained["score"].notna()) == [False] * 5 + [True] * 5 + [False]


def test_label_holder_writes_attributions_to_its_file_only(tmp_path):
    federation = CustomerFederation("encrypted")
    federation.local_node.owner = replace(federation.local_node.owner, out=tmp_path / "out.csv")
    message_sizes = []
    for explain in (False, True):
        messages = []
        nodes = [record_traffic(node, messages) for node in federation.nodes]
        assert not predict_rows(federation.training, nodes, explain=explain).attributions
        message_sizes.append(list(map(len, messages)))
    assert message_sizes[0] == message_sizes[1]
    assert "from_shop" in pd.read_csv(tmp_path / "out.csv")
