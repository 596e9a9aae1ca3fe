"""The NumPy backward pass and Adam, with torch as the reference."""

import numpy as np
import pytest
import torch
from scipy import sparse

from flower_dmlp.config import DmlpConfig
from flower_dmlp.messages import StepDirective
from flower_dmlp.models.head import OutputHead
from flower_dmlp.models.losses import Loss
from flower_dmlp.models.mlp import Mlp
from flower_dmlp.models.optimizer import Adam
from tests.dmlp.federation import make_learner

ROW_COUNT = 24
ACTIVATIONS = {"relu": torch.relu, "sigmoid": torch.sigmoid, "tanh": torch.tanh, "linear": lambda values: values}


def compute_torch_outputs(mlp, weights, x):
    """Return the (rows, outputs) outputs of a network that has the shape of `mlp` and the torch `weights`."""
    values = torch.tensor(x, dtype=torch.float64)
    start = 0
    for index, layer in enumerate(mlp.layers):
        fan_in, fan_out = layer.matrix.shape
        block = weights[start : start + (fan_in + 1) * fan_out].view(fan_in + 1, fan_out)
        start += block.numel()
        if index:
            values = ACTIVATIONS[mlp.activation](values)
        values = values @ block[:-1] + block[-1]
    return values


def compute_torch_predictions(logits, n_classes):
    if n_classes == 0:
        return logits
    return logits.sigmoid() if n_classes == 2 else logits.softmax(1)


def compute_torch_loss(predictions, targets, n_classes, loss_name):
    targets = torch.tensor(targets.T, dtype=torch.float64)
    if loss_name == "squared" or n_classes == 0:
        return 0.5 * ((predictions - targets) ** 2).sum(1).mean()
    if n_classes == 2:
        return torch.nn.functional.binary_cross_entropy(predictions, targets)
    return torch.nn.functional.nll_loss(predictions.log(), targets.argmax(1))


def make_labels(rng, n_classes):
    return np.arange(ROW_COUNT) % n_classes if n_classes else rng.normal(size=ROW_COUNT)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("loss_name", ["cross-entropy", "squared"])
@pytest.mark.parametrize(("n_classes", "layer_count"), [(2, 1), (2, 3), (4, 2), (0, 1), (3, 0)])
def test_paper_step_matches_autograd_on_loss_of_pair(activation, loss_name, n_classes, layer_count):
    rng = np.random.default_rng(0)
    y = make_labels(rng, n_classes)
    config = DmlpConfig(
        preset="paper", activation=activation, loss=loss_name, hidden_layers=layer_count, learning_rate=0.5
    )
    learners = [
        make_learner(config, rng.normal(size=(ROW_COUNT, 3 + i)), y, n_classes=n_classes, n_nodes=2, private_seed=i)
        for i in range(2)
    ]
    vectors = [learner.step(1, StepDirective())[0] for learner in learners]
    torch_weights = [torch.tensor(learner.weights, dtype=torch.float64, requires_grad=True) for learner in learners]
    predictions = [
        compute_torch_predictions(compute_torch_outputs(learner.rule.network, weights, learner.data.inputs), n_classes)
        for learner, weights in zip(learners, torch_weights, strict=True)
    ]
    compute_torch_loss(sum(predictions) / 2, learners[0].data.targets, n_classes, loss_name).backward()

    for learner, peer_vector, weights in zip(learners, vectors[::-1], torch_weights, strict=True):
        learner.average_with_peer(peer_vector)
        learner.step(2, StepDirective())
        assert weights.grad.abs().max() > 1e-4
        update = weights.detach().numpy() - learner.weights
        np.testing.assert_allclose(update, 0.5 * weights.grad, atol=2e-7, rtol=1e-3)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("loss_name", ["cross-entropy", "squared"])
@pytest.mark.parametrize("n_classes", [0, 2, 5])
def test_loss_and_gradient_with_joint_units_match_autograd(n_classes, loss_name, container):
    rng = np.random.default_rng(1)
    head = OutputHead(DmlpConfig(joint_units=6), n_classes)
    loss = Loss(n_classes, loss_name)
    targets = loss.encode_targets(make_labels(rng, n_classes))
    mlp = Mlp((4, 5, head.output_count), "relu")
    mlp.weights[:] = rng.normal(size=mlp.weights.size) / 2
    x = rng.normal(size=(ROW_COUNT, 4)).astype(np.float32)
    offset = rng.normal(size=(head.output_count, ROW_COUNT)).astype(np.float32)

    estimate = mlp.forward(container(x)) + offset
    logits = head.forward(estimate)
    gradient = mlp.backward(head.backward(estimate, loss.compute_gradient(logits, targets)))

    torch_weights = torch.tensor(mlp.weights, dtype=torch.float64, requires_grad=True)
    torch_estimate = compute_torch_outputs(mlp, torch_weights, x) + torch.tensor(offset.T)
    mixing_matrix = torch.tensor(head.forward(np.eye(head.output_count)[:, head.logit_count :]).T)
    torch_logits = torch_estimate[:, : head.logit_count] + torch_estimate[:, head.logit_count :].relu() @ mixing_matrix
    torch_loss = compute_torch_loss(compute_torch_predictions(torch_logits, n_classes), targets, n_classes, loss_name)
    torch_loss.backward()
    np.testing.assert_allclose(gradient, torch_weights.grad, atol=1e-5)
    assert loss.compute_value(loss.predict(logits), targets) == pytest.approx(torch_loss.item(), rel=1e-4)


def test_adam_matches_torch():
    rng = np.random.default_rng(2)
    weights = rng.normal(size=7).astype(np.float32)
    torch_weights = torch.tensor(weights, requires_grad=True)
    torch_adam = torch.optim.Adam([torch_weights], lr=0.05, betas=Adam.BETAS, eps=Adam.EPSILON)
    adam = Adam(np.full(7, 0.1, np.float32))
    for gradient in rng.normal(size=(20, 7)).astype(np.float32):
        torch_weights.grad = torch.tensor(gradient)
        torch_adam.step()
        adam.step(weights, gradient, learning_rate_scale=0.5)
    np.testing.assert_allclose(weights, torch_weights.detach(), atol=1e-5)


def test_paper_step_without_peer_recovers_from_saturated_outputs():
    config = DmlpConfig(preset="paper", learning_rate=1.0, hidden_layers=0)
    learner = make_learner(config, np.ones((4, 1)), np.array([0, 1, 1, 1]), n_classes=2, n_nodes=1, private_seed=0)
    learner.weights[:] = -40
    learner.step(1, StepDirective(learning_rate_scale=0))
    learner.step(2, StepDirective())
    assert learner.weights == pytest.approx([-40 + 3 / 4])
