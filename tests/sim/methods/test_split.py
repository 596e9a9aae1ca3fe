import numpy as np
import pytest

from flower_base.transport.local import run_local_job
from sim.methods.split import METHOD
from sim.methods.split.messages import QuantizedMatrix, StepRequest
from sim.run import run
from sim.spec import RunSpec
from tests.sim.methods.support import create_stateless_handlers


@pytest.fixture(scope="module")
def results_by_bits():
    return {
        8: run(RunSpec(method="split", dataset="digits", nodes=4)),
        32: run(RunSpec(method="split", dataset="digits", nodes=4, settings={"vector_bits": 32})),
    }


def test_default_quantization_preserves_accuracy(results_by_bits):
    accuracy = results_by_bits[8].scores["accuracy"]
    assert accuracy > 0.93
    assert accuracy > results_by_bits[32].scores["accuracy"] - 0.015


@pytest.mark.parametrize("bits", [8, 32])
def test_bytes_down_count_one_gradient_per_node_and_step(results_by_bits, bits):
    outcome = results_by_bits[bits].outcome
    gradient_bytes = 1150 // 3 * 4 * bits // 8  # A batch is about a third of the training rows, with 4 values per row.
    assert 1 < outcome.bytes_down / (outcome.rounds * 4 * gradient_bytes) < 1.3


@pytest.mark.parametrize("magnitude", [0, 1e-9, 1e5])
def test_eight_bit_quantization_has_small_relative_error(magnitude):
    values = np.random.default_rng(0).standard_normal((2, 501), np.float32) * magnitude
    values[1] /= 1000
    quantized = QuantizedMatrix.from_array(values, 8)
    assert quantized.codes.nbytes == values.size
    errors = np.linalg.norm(quantized.to_array(8) - values, axis=1)
    assert (errors <= 0.015 * np.linalg.norm(values, axis=1)).all()


@pytest.mark.parametrize("refit", [True, False])
def test_refit_restores_best_weights_and_uses_all_rows(refit):
    spec = RunSpec(method="split", nodes=2, settings={"refit": refit, "patience": 2})
    runtimes = [METHOD.create_runtime(spec, index) for index in range(2)]
    rounds = []

    run_local_job(METHOD.create_job_spec(spec), runtimes, rounds.append)

    setup, *requests = (sent_round.requests["node-000"] for sent_round in rounds)
    steps = [request for request in requests if isinstance(request, StepRequest)]
    assert sum(step.load_best for step in steps) == refit
    assert max(step.batch[1] for step in steps) == (len(setup.rows) if refit else setup.train_count)
    assert (steps[-1].lr_scale < 0.5) == refit


def test_regression_learns_interaction_between_nodes(tmp_path):
    x = np.random.default_rng(0).normal(size=(1200, 4))
    np.savez(tmp_path / "product.npz", x=x, y=1000 + 10 * x[:, 0] * x[:, 1])
    assert run(RunSpec(method="split", dataset=str(tmp_path / "product.npz"))).scores["rmse"] < 2


def test_restored_state_and_repeated_requests_give_same_result():
    spec = RunSpec(method="split", nodes=2, settings={"max_rounds": 35})
    outcome = run_local_job(METHOD.create_job_spec(spec), create_stateless_handlers(METHOD, spec))
    np.testing.assert_array_equal(outcome.probabilities, run(spec).outcome.probabilities)
