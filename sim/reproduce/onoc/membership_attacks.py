"""Membership inference against a class model. Each attack returns one score per candidate, higher for a member."""

from collections.abc import Sequence

import numpy as np
import scipy.linalg

from flower_base.crypto.quadratic_form import SCALE
from sim.reproduce.onoc.form_oracle import ZERO_MEAN_SCALE, DenseQuery

_PROBE_NORM = 1500  # The longest integer vector whose errors still fit in a reply.
_COVARIANCE_SHRINKAGE = 0.01  # The share of the mean variance that is added to each feature's.


def score_by_error(errors: np.ndarray) -> np.ndarray:
    """Score candidates by the node's `errors` alone."""
    return -errors


def score_by_calibrated_error(errors: np.ndarray, shadow_errors: Sequence[np.ndarray]) -> np.ndarray:
    """Score candidates by how far `errors` lie below those of shadow models, which were fitted to public samples."""
    return np.asarray(np.mean(shadow_errors, axis=0) - errors)


def compute_shrunk_covariance(features: np.ndarray) -> np.ndarray:
    """Return the covariance of `features` (samples, features), made positive definite."""
    centred = features - features.mean(axis=0)
    covariance: np.ndarray = (centred.T @ centred / len(features)).astype(np.float64)
    covariance[np.diag_indices_from(covariance)] += _COVARIANCE_SHRINKAGE * covariance.diagonal().mean()
    return covariance


def compute_crafted_directions(candidates: np.ndarray, public: np.ndarray) -> np.ndarray:
    """Return the direction in which each of the feature vectors `candidates` stands out most from `public` ones."""
    covariance = compute_shrunk_covariance(public)
    offsets = candidates - public.mean(axis=0)
    directions = scipy.linalg.solve(covariance, offsets.T, assume_a="pos").T
    return np.asarray(directions / np.sqrt((directions * offsets).sum(axis=1, keepdims=True)))


def score_by_subspace_probe(query: DenseQuery, directions: np.ndarray) -> np.ndarray:
    """Score each candidate with one crafted probe: the share of its direction that lies in the model's subspace."""
    vectors = _round_to_probe_norm(directions)
    return np.asarray(1 - query(vectors, ZERO_MEAN_SCALE) / (SCALE**2 * np.square(vectors).sum(axis=1)))


def score_by_mean_probes(query: DenseQuery, scale: float, directions: np.ndarray, public: np.ndarray) -> np.ndarray:
    """Score each candidate with two crafted probes, on either side of the `public` mean along its direction.

    The difference of their errors is linear in the class mean. `scale` is the largest that the node accepts.
    """
    centre = np.rint(public.mean(axis=0, dtype=np.float64) * scale)
    steps = _round_to_probe_norm(directions)
    differences = query(centre - steps, scale) - query(centre + steps, scale)
    return np.asarray(differences * np.linalg.norm(directions, axis=1))


def _round_to_probe_norm(directions: np.ndarray) -> np.ndarray:
    return np.asarray(np.rint(directions * (_PROBE_NORM / np.linalg.norm(directions, axis=1, keepdims=True))))
