"""The training loop of the paper's decoder and of a user's autoencoder."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from flower_base.errors import RemoteSafeError

INFERENCE_BATCH_SIZE = 256

_LEARNING_RATE = 3e-3
_MIN_BATCH_SIZE = 4
_MAX_BATCH_SIZE = 64
_MIN_STEPS_PER_EPOCH = 8  # A small class uses smaller batches, so that an epoch still makes progress.


@contextmanager
def use_torch_seed(seed: int, device: str = "cpu") -> Iterator[None]:
    """Seed PyTorch's generators of the CPU and of `device`, and restore their states afterwards."""
    cuda_indices = [] if device == "cpu" else [torch.device(device).index or torch.cuda.current_device()]
    with torch.random.fork_rng(devices=cuda_indices):
        torch.default_generator.manual_seed(seed)
        for index in cuda_indices:
            torch.cuda.default_generators[index].manual_seed(seed)
        yield


def train_network(
    network: nn.Module,
    compute_loss: Callable[[np.ndarray], Tensor],
    rows: np.ndarray,
    max_epochs: int,
    rng: np.random.Generator,
) -> Iterator[float]:
    """Minimize `compute_loss` of batches of `rows` with Adam and cosine decay, and yield each epoch's mean loss."""
    batch_size = max(min(_MAX_BATCH_SIZE, len(rows) // _MIN_STEPS_PER_EPOCH), _MIN_BATCH_SIZE)
    optimizer = torch.optim.Adam(network.parameters(), _LEARNING_RATE, fused=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, max_epochs)
    for epoch in range(1, max_epochs + 1):
        weighted_losses = []
        for batch_rows in np.array_split(rng.permutation(rows), max(len(rows) // batch_size, 1)):
            loss = compute_loss(batch_rows)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            weighted_losses.append(loss.detach() * len(batch_rows))
        scheduler.step()
        mean_loss = torch.stack(weighted_losses).sum().item() / len(rows)
        if not math.isfinite(mean_loss):
            raise RemoteSafeError(
                f"The autoencoder's loss is NaN or infinite in epoch {epoch}. Scale the samples to a range of about 1, "
                "and check the module for a division by zero, or a logarithm or root of a negative number."
            )
        yield mean_loss
