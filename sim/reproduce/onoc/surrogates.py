"""Extracts a class model from plaintext probes, by fitting a surrogate model to their errors."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

_LEVEL_COUNT = 3
_DEGREES_OF_FREEDOM = 15
_BATCH_SIZE = 256
_LEARNING_RATE = 0.03
_LOG_WEIGHT_GAIN = 5  # The log weights must move further than the other parameters.
_MAX_BLEND = 0.3
_NOISE_SCALE = 0.3  # In standard deviations of a column.


def create_blended_probes(public: np.ndarray, count: int) -> np.ndarray:
    """Return `count` probes near the class: each is one of the `public` images or rows, blended with another."""
    rng = np.random.default_rng(0)
    first, second = public[rng.integers(len(public), size=(2, count))].astype(np.float32)
    weights = rng.uniform(0, _MAX_BLEND, (count, *[1] * (public.ndim - 1))).astype(np.float32)
    probes: np.ndarray = first + weights * (second - first)
    if public.ndim > 2:
        return (probes / 255 if public.dtype == np.uint8 else probes).clip(0, 1)
    noisy = probes[::2]  # A view.
    noisy += _NOISE_SCALE * public.std(axis=0) * rng.normal(size=noisy.shape) * (noisy != 0)
    return probes


def fit_mixture_surrogate(
    probes: np.ndarray, errors: np.ndarray, component_count: int, step_count: int
) -> Callable[[np.ndarray], np.ndarray]:
    """Fit a density of the mixture decoder's family to the `errors` of numeric `probes`, and return its error."""
    mean = probes.mean(axis=0)
    std = probes.std(axis=0) + 1e-9
    x = torch.tensor((probes - mean) / std, dtype=torch.float32)
    is_zero = torch.tensor(probes == 0, dtype=torch.float32)
    targets = torch.tensor(errors - errors.mean(), dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    column_count = x.shape[1]
    total_count = _LEVEL_COUNT * component_count
    centres = (0.5 * x[torch.randint(len(x), [total_count], generator=generator)]).requires_grad_()
    whitening = torch.eye(column_count).repeat(total_count, 1, 1).requires_grad_()
    log_weights = torch.zeros(total_count, requires_grad=True)
    zero_costs = torch.zeros(column_count, requires_grad=True)

    def compute_errors(x: Tensor, is_zero: Tensor) -> Tensor:
        distances = ((x - centres[:, None]) @ whitening).square().sum(2).T
        exponent = (_DEGREES_OF_FREEDOM + column_count) / 2
        log_densities = _LOG_WEIGHT_GAIN * log_weights - exponent * (distances / _DEGREES_OF_FREEDOM).log1p()
        return is_zero @ zero_costs - log_densities.unflatten(1, (_LEVEL_COUNT, -1)).logsumexp(2).mean(1)

    optimizer = torch.optim.Adam([centres, whitening, log_weights, zero_costs])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _LEARNING_RATE, total_steps=step_count)
    for rows in torch.randint(len(x), [step_count, _BATCH_SIZE], generator=generator):
        residuals = compute_errors(x[rows], is_zero[rows]) - targets[rows]
        optimizer.zero_grad()
        (residuals - residuals.mean()).abs().mean().backward()
        optimizer.step()
        schedule.step()

    def predict_errors(rows: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            return compute_errors(torch.tensor((rows - mean) / std).float(), torch.tensor(rows == 0).float()).numpy()

    return predict_errors
