"""The equations of DMLP's gossip exchange, and the gradient of each preset. Arrays have shape (outputs, rows).

Node i has a network f_i, and the model is the mean of all nodes' outputs. No node can compute that mean, so each
keeps an offset o_i for every row and uses e_i = f_i(x_i) + o_i as its estimate. In a round, each node of a pair:

1. updates its weights along `compute_tracking_gradient` or `compute_paper_gradient` (`node/gossip/update_rules.py`);
2. sends e_i, encrypted, and receives its peer's e_j (`node/gossip/training_handler.py`, `server/gossip_training.py`);
3. calls `average_with_peer` and, if all nodes are low-dimensional, `apply_momentum`.
"""

import numpy as np

from flower_dmlp.models.head import OutputHead
from flower_dmlp.models.losses import Loss

_MOMENTUM_HORIZON = 2.5  # The velocity decays over √(this × nodes) rounds, as in accelerated gradient descent.


def average_with_peer(
    offset: np.ndarray, velocity: np.ndarray, local_estimate: np.ndarray, peer_estimate: np.ndarray, momentum: float
) -> None:
    """Update o_i ← o_i + φ and v_i ← v_i + `momentum` × φ in place, where φ = (e_j − e_i) / 2.

    The peer adds −φ, and both nodes use the quantized estimates. So the offsets sum to zero despite the
    quantization, and the mean of the estimates equals the model.
    """
    correction = (peer_estimate - local_estimate) / 2
    offset += correction
    if momentum:
        velocity += momentum * correction


def apply_momentum(offset: np.ndarray, velocity: np.ndarray, node_count: int, round_count: int) -> None:
    """Apply o_i ← o_i + v_i and v_i ← β v_i in place `round_count` times, with β = 1 − 1 / √(2.5 n).

    A node's update moves the model by only 1 / n of its size, so the offsets use Nesterov's acceleration. A node
    that was absent applies the rounds that it missed, which restores the offsets' zero sum.
    """
    beta = 1 - (_MOMENTUM_HORIZON * node_count) ** -0.5
    offset += (1 - beta**round_count) / (1 - beta) * velocity
    velocity *= beta**round_count


def compute_tracking_gradient(
    outputs: np.ndarray, offset: np.ndarray, targets: np.ndarray, loss: Loss, head: OutputHead
) -> np.ndarray:
    """Return the default preset's gradient: that of loss(f_i(x_i) + o_i, y) with respect to the `outputs` f_i(x_i).

    The offset persists between rounds, so the node fits the residual of all the other nodes.
    """
    estimate = outputs + offset
    return head.backward(estimate, loss.compute_gradient(head.forward(estimate), targets))


def compute_paper_gradient(logits: np.ndarray, offset: np.ndarray, targets: np.ndarray, loss: Loss) -> np.ndarray:
    """Return Algorithm 1's gradient: that of loss((ŷ_i + ŷ_j) / 2, y) with respect to the `logits` of prediction ŷ_i.

    The offset is cleared after each step, so here it equals (ŷ_j − ŷ_i) / 2, or zero if the node had no peer.
    """
    if not offset.any():
        return loss.compute_gradient(logits, targets)
    predictions = loss.predict(logits)
    return loss.backpropagate(predictions, loss.criterion.compute_gradient(predictions + offset, targets) / 2)
