"""The differentially private baselines: their sensitivity, their noise, and their accuracy."""

import secrets

import numpy as np
import pytest
from flwr.clientapp import ClientApp

from flower_base.crypto.gaussian_mechanism import compute_noise_scale
from flower_base.errors import UserError
from sim.methods.fedavg.federation import Federation, handle_node_message
from sim.methods.fedavg.method import PRIVATE_FEDAVG
from sim.methods.private_gradient_descent import GradientDescentConfig, compute_bounded_sum, handle_request
from sim.methods.simple import Party
from sim.run import run
from sim.spec import RunSpec
from sim.transports.grids import LocalGrid

FEATURE_COUNT = 500


@pytest.fixture(autouse=True)
def seed_noise(monkeypatch):
    monkeypatch.setattr(secrets, "token_bytes", np.random.default_rng(0).bytes)
    monkeypatch.setattr(np.random, "normal", np.random.default_rng(2).normal)  # Flower draws its noise from this.


@pytest.fixture(scope="module")
def create_spec(tmp_path_factory):
    """A function that creates the spec of a run on three separable classes of unequal size."""
    path = tmp_path_factory.mktemp("private") / "classes.npz"
    rng = np.random.default_rng(0)
    y = np.repeat([0, 1, 2], [200, 120, 80])
    np.savez(path, x=rng.normal(size=(3, FEATURE_COUNT))[y] + rng.normal(size=(len(y), FEATURE_COUNT)), y=y)
    return lambda method, **settings: RunSpec(
        method=method, dataset=str(path), task="classification", split="iid", nodes=3, settings={"waves": 0, **settings}
    )


def create_party(spec):
    return Party(spec, GradientDescentConfig.parse(spec.settings), by_column=False, index=0)


def create_gradient_request(weight_scale):
    rng = np.random.default_rng(1)
    weights = weight_scale * rng.normal(size=(FEATURE_COUNT + 1, 3))
    return {"centre": 0.02 * rng.normal(size=(1, FEATURE_COUNT)), "weights": weights}


@pytest.mark.parametrize("arrays", [{}, create_gradient_request(0.1), create_gradient_request(100)])
def test_removing_one_sample_changes_sum_by_at_most_one(create_spec, arrays):
    party = create_party(create_spec("dp-gd"))
    rows = np.arange(0, 100, 5)
    complete_sum = compute_bounded_sum(party, rows, arrays)
    distances = [np.linalg.norm(complete_sum - compute_bounded_sum(party, rows[rows != row], arrays)) for row in rows]
    assert max(distances) == pytest.approx(1, abs=1e-4)


def test_gradient_noise_is_calibrated_for_all_rounds(create_spec):
    party = create_party(create_spec("dp-gd", epsilon=2, delta=1e-3, max_rounds=9))
    request = create_gradient_request(0.1)
    noise = handle_request(party, request)["sum"] - compute_bounded_sum(party, np.arange(len(party.y)), request)
    assert noise.std() == pytest.approx(3 * compute_noise_scale(2, 1e-3), rel=0.05)


def test_node_rejects_rounds_beyond_its_budget(create_spec):
    party = create_party(create_spec("dp-gd", max_rounds=2))
    handle_request(party, {})
    handle_request(party, {})
    with pytest.raises(UserError, match="max-rounds=2"):
        handle_request(party, {})


def test_flower_noise_is_calibrated_for_reversed_update_and_equal_weights(create_spec):
    spec = create_spec("dp-fedavg", epsilon=2, delta=1e-3, max_rounds=4, clipping_norm=0.5, min_steps=1)
    federation = Federation(spec)
    global_weights, reply_weights = [], set()
    app = ClientApp()

    @app.train()
    @app.evaluate()
    def handle_message(message, context):
        reply = handle_node_message(federation.get_trainer(context.node_config["partition-id"]), message)
        if message.metadata.message_type == "train":
            reply_weights.add(reply.content["metrics"]["num-examples"])
        else:
            global_weights.extend(message.content["arrays"].to_numpy_ndarrays())
        return reply

    PRIVATE_FEDAVG.run_on_grid(spec, LocalGrid(app, 3), lambda _: None, listen=None)

    sensitivity = 2 * 0.5 / 3
    assert global_weights[0].std() == pytest.approx(sensitivity * compute_noise_scale(2, 1e-3) * 4**0.5, rel=0.05)
    assert len(reply_weights) == 1


@pytest.mark.parametrize(("method", "sufficient_epsilon"), [("dp-gd", 8), ("dp-fedavg", 1000)])
def test_accuracy_increases_with_epsilon(create_spec, method, sufficient_epsilon):
    noisy, accurate = (run(create_spec(method, epsilon=epsilon)) for epsilon in (0.01, sufficient_epsilon))
    assert noisy.scores["accuracy"] < 0.7 < 0.95 < accurate.scores["accuracy"]
    assert accurate.get_summary()["epsilon"] == sufficient_epsilon
