"""The Gaussian mechanism of differential privacy, calibrated exactly (Balle and Wang, ICML 2018, Theorem 8)."""

import math
import secrets

import numpy as np

_LOG_NOISE_SCALE_BOUNDS = (-20.0, 40.0)


def compute_noise_scale(epsilon: float, delta: float) -> float:
    """Return the least standard deviation that makes a statistic of L2 sensitivity 1 (`epsilon`, `delta`)-private.

    Adaptive releases with standard deviations `noise_scale / √share` have the same guarantee together, if their
    shares sum to 1, even if a share depends on earlier releases (Smith and Thakurta, "Fully adaptive composition for
    Gaussian differential privacy", 2022).
    """
    from scipy.optimize import brentq
    from scipy.special import log_ndtr, ndtr

    def compute_excess_delta(log_scale: float) -> float:
        scale = math.exp(log_scale)
        upper_tail = ndtr(0.5 / scale - epsilon * scale)
        weighted_lower_tail = math.exp(epsilon + log_ndtr(-0.5 / scale - epsilon * scale))
        return float(upper_tail - weighted_lower_tail - delta)

    return math.exp(brentq(compute_excess_delta, *_LOG_NOISE_SCALE_BOUNDS))


def add_gaussian_noise(statistic: np.ndarray, standard_deviation: float) -> np.ndarray:
    """Return `statistic` plus independent noise in each entry, from the operating system's randomness.

    Each tail probability has 128 random bits, so the noise extends to 13 standard deviations.
    """
    from scipy.special import ndtri

    high_bits, low_bits, sign_bits = np.frombuffer(secrets.token_bytes(24 * statistic.size), np.uint64).reshape(3, -1)
    tail_probabilities: np.ndarray = (high_bits + (low_bits + 0.5) / 2.0**64) / 2.0**65
    noise: np.ndarray = np.where(sign_bits % 2, 1, -1) * ndtri(tail_probabilities)
    return statistic + standard_deviation * noise.reshape(statistic.shape)
