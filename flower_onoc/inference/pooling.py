"""Pools the errors of a class that several nodes share, to approximate the error of one model of the whole class.

A shard is one node's samples of one class.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flower_onoc.models.decoder_profiles import DecoderProfile

_SIZE_EXPONENT = 1.5  # Above 1, because a large shard has both more samples and a better model of each.


class PooledErrors(NamedTuple):
    errors: np.ndarray  # Shape (probes, classes). Infinite for a class without a shard.
    shard_classes: np.ndarray  # The class index of each shard.
    responsibilities: np.ndarray  # Shape (probes, shards): each shard's share of its class's soft minimum.

    def compute_novelty(self, margins: np.ndarray) -> np.ndarray:
        """Return each probe's lowest margin over classes, given `margins` (error − threshold) by probe and shard.

        A class's margin is that of its most responsible shard. Otherwise the smallest shard, whose threshold is the
        highest, would accept every probe.
        """
        novelty = np.full(len(margins), np.inf)
        probe_indices = np.arange(len(margins))
        for class_index in np.unique(self.shard_classes):
            shards = np.flatnonzero(self.shard_classes == class_index)
            responsible_shards = shards[self.responsibilities[:, shards].argmax(axis=1)]
            novelty = np.minimum(novelty, margins[probe_indices, responsible_shards])
        return novelty


def pool_errors(
    errors: np.ndarray, shard_classes: np.ndarray, shard_sizes: Sequence[int], class_count: int, profile: DecoderProfile
) -> PooledErrors:
    """Reduce `errors` of shape (probes, shards) to one error per probe and class.

    For shards of n_i samples, N in total, with weights w_i ∝ n_i^1.5 that sum to one, and T, ρ and L from `profile`:

        e = −T log Σ w_i exp(−(e_i − ρ log(N / n_i)) / T) − Σ w_i (L(n_i) − L(N))

    The first term is a soft minimum, since a hard minimum would favour classes with many shards. ρ replaces the prior
    of the shard's size with that of the class's size. The second term removes the excess error of small models.
    A class with a single shard keeps its error.
    """
    class_errors = np.full((len(errors), class_count), np.inf)
    class_errors[:, shard_classes] = errors
    responsibilities = np.ones(errors.shape)
    for class_index in np.flatnonzero(np.bincount(shard_classes) > 1):
        in_class = shard_classes == class_index
        sizes = np.array(shard_sizes, float)[in_class]
        weights = sizes**_SIZE_EXPONENT / np.sum(sizes**_SIZE_EXPONENT)
        shard_errors = errors[:, in_class] - profile.size_prior_weight * np.log(sizes.sum() / sizes)
        min_errors = shard_errors.min(axis=1)
        terms = weights * np.exp((min_errors[:, None] - shard_errors) / profile.pooling_softness)
        soft_minimum = min_errors - profile.pooling_softness * np.log(terms.sum(axis=1))
        penalties = profile.compute_size_penalty(sizes) - profile.compute_size_penalty(sizes.sum())
        class_errors[:, class_index] = soft_minimum - weights @ penalties
        responsibilities[:, in_class] = terms / terms.sum(axis=1, keepdims=True)
    return PooledErrors(class_errors, shard_classes, responsibilities)
