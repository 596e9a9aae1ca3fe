import numpy as np
import pytest
from flwr.app import Error, Message
from flwr.clientapp import ClientApp
from PIL import Image

from flower_base.errors import UserError
from sim.methods.fedavg.federation import Federation, handle_node_message
from sim.methods.fedavg.method import FEDAVG
from sim.methods.fedavg.training import BestCheckpoint
from sim.run import run
from sim.spec import RunSpec
from sim.transports.grids import LocalGrid

CUSTOM_NETWORKS = """
from torch import nn

def build(shape, outputs):
    return nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64), nn.Linear(64, outputs))

def build_wrong_shape(shape, outputs):
    return nn.Flatten()
"""


def create_spec(method="fedavg", nodes=3, split="iid", dataset=None, model=None, **settings):
    settings = {"max_rounds": 2, **settings}
    return RunSpec(method=method, nodes=nodes, split=split, dataset=dataset, model=model, settings=settings)


@pytest.fixture
def regression_path(tmp_path):
    x = np.random.default_rng(0).normal(size=(400, 3))
    np.savez(tmp_path / "regression.npz", x=x, y=1000 + 50 * x[:, 0])
    return str(tmp_path / "regression.npz")


@pytest.fixture
def custom_networks(tmp_path, monkeypatch):
    (tmp_path / "custom_networks.py").write_text(CUSTOM_NETWORKS)
    monkeypatch.syspath_prepend(tmp_path)


def test_fedavg_is_accurate_on_iid_split():
    assert run(create_spec(max_rounds=6)).scores["accuracy"] > 0.9


def test_fedavg_is_inaccurate_with_one_class_per_node():
    assert run(create_spec(nodes=10, split="class", min_steps=6, max_rounds=6)).scores["accuracy"] < 0.5


def test_round_averages_node_weights_by_row_count():
    spec = create_spec(dataset="breast-cancer", nodes=2, split="class", max_rounds=1)
    federation = Federation(spec)
    model = federation.model
    initial_weights = model.get_weights()
    node_weights, row_counts = [], []
    for trainer in map(federation.get_trainer, range(2)):
        model.set_weights(initial_weights)
        trainer.train(1)
        node_weights.append(model.get_weights())
        row_counts.append(len(trainer.train_rows))
    model.set_weights([np.average(arrays, 0, row_counts) for arrays in zip(*node_weights, strict=True)])
    expected = federation.target.decode(model.compute_outputs(federation.test_inputs))

    outcome = run(spec).outcome

    np.testing.assert_allclose(outcome.probabilities, expected, atol=1e-5)
    model_size = sum(array.nbytes for array in initial_weights)
    assert (outcome.bytes_up, outcome.bytes_down) == (2 * model_size, 4 * model_size)


def test_proximal_term_keeps_weights_near_global_weights():
    federation = Federation(create_spec(dataset="breast-cancer"))
    initial_weights = federation.model.get_weights()
    distances = {}
    for proximal_mu in (0, 10):
        federation.model.set_weights(initial_weights)
        federation.get_trainer(0).train(1, proximal_mu=proximal_mu)
        distances[proximal_mu] = np.linalg.norm(federation.model.get_weights()[0] - initial_weights[0])
    assert distances[10] < distances[0] / 3


class TestFedProx:
    SPEC = create_spec("fedprox", nodes=2, dataset="breast-cancer", proximal_mu=5)

    @pytest.fixture(scope="class")
    @classmethod
    def local_outcome(cls):
        return run(cls.SPEC).outcome

    def test_grpc_matches_local_transport(self, local_outcome):
        outcome = run(self.SPEC.model_copy(update={"link": "grpc"})).outcome
        np.testing.assert_allclose(outcome.probabilities, local_outcome.probabilities, atol=1e-4)
        assert outcome.bytes_down == local_outcome.bytes_down

    def test_predictions_differ_from_fedavg(self, local_outcome):
        fedavg_outcome = run(create_spec(nodes=2, dataset="breast-cancer")).outcome
        assert np.abs(fedavg_outcome.probabilities - local_outcome.probabilities).max() > 0.05


def test_best_checkpoint_keeps_lowest_loss_and_ignores_nan():
    best = BestCheckpoint(output_count=2, weights=[])
    for round_number, loss in enumerate([0.5, 0.2, np.nan, 0.3], 1):
        best.update(round_number, [np.array([round_number])], {"validation_loss": loss})
    assert (best.round_number, best.weights) == (2, [2])


def test_column_split_zero_fills_columns_of_other_nodes():
    federation = Federation(create_spec(dataset="breast-cancer", split="column"))
    nonzero_masks = [federation.get_trainer(index).inputs.get_batch(np.arange(50)).any(axis=0) for index in range(3)]
    assert np.sum(nonzero_masks, axis=0).tolist() == [1] * federation.test_inputs.shape[0]


@pytest.mark.parametrize("failing_nodes", [{1}, {0, 1, 2}])
def test_node_failure_fails_run(failing_nodes):
    spec = create_spec(dataset="breast-cancer")
    federation = Federation(spec)
    app = ClientApp()

    @app.train()
    @app.evaluate()
    def handle_message(message, context):
        index = context.node_config["partition-id"]
        if index in failing_nodes:
            return Message(Error(0, "out of memory"), reply_to=message)
        return handle_node_message(federation.get_trainer(index), message)

    with pytest.raises(UserError, match="A node failed in round 1"):
        FEDAVG.run_on_grid(spec, LocalGrid(app, 3), lambda _: None, listen=None)


def test_regression_predicts_in_target_units(regression_path):
    assert run(create_spec(dataset=regression_path)).scores["rmse"] < 15


def test_regression_rejects_class_split(regression_path):
    with pytest.raises(UserError, match="requires classes"):
        run(create_spec(dataset=regression_path, split="class"))


def test_images_of_mixed_sizes_are_resized(tmp_path):
    for colour in ("red", "blue"):
        (tmp_path / colour).mkdir()
        for width in range(9, 21):
            Image.new("RGB", (width, 13), colour).save(tmp_path / colour / f"{width}.png")
    assert run(create_spec(nodes=2, dataset=str(tmp_path))).scores["accuracy"] == 1


def test_custom_network_is_trained(custom_networks):
    result = run(create_spec(model="custom_networks:build"))
    assert result.scores["accuracy"] > 0.85
    weight_count = 4 * 64 + 65 * 10
    assert result.outcome.bytes_up == 2 * 3 * 4 * weight_count  # 2 rounds, 3 nodes, 4 bytes per weight.


@pytest.mark.parametrize(("factory", "message"), [("build_wrong_shape", r"shape \(2, 10\)"), ("absent", "not found")])
def test_invalid_custom_network_is_rejected(custom_networks, factory, message):
    with pytest.raises(UserError, match=message):
        run(create_spec(model=f"custom_networks:{factory}"))
