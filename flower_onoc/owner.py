"""A node's local policy: the components and limits that its owner chooses, and the server cannot change."""

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeGuard, get_args

import numpy as np
from numpy.typing import ArrayLike

from flower_base.errors import UserError
from flower_onoc.limits import DEFAULT_DELTA, MAX_PROBES, MIN_CLUSTER_SIZE, PROBE_BUDGET, SmallClassPolicy

if TYPE_CHECKING:
    import pandas as pd
    from torch import Tensor, nn

_MIN_CLUSTER_COUNT = 4
"""Without an explicit `grain`, clusters are made small enough for a small class to have this many."""
_EPSILON_BOUNDS = (0.01, 50)
_DELTA_BOUNDS = (1e-10, 0.01)

Arrays = dict[str, np.ndarray]
Quantizer = Callable[[np.ndarray, int, int, np.random.Generator], np.ndarray]
"""Maps `(features, max_clusters, min_cluster_size, rng)` to the zero-based cluster index of each feature vector."""
type EncoderLike = str | Path | Callable[[Any], ArrayLike | Tensor]
type ModuleFactory = Callable[[], nn.Module]
type Distortion = Callable[[Tensor, Tensor], Tensor]
type ReferenceLike = str | Path | np.ndarray | pd.DataFrame


class Decoder(Protocol):
    """A custom decoder, which reconstructs feature vectors from a codebook."""

    def fit(self, centroids: np.ndarray, sizes: np.ndarray) -> Arrays:
        """Return the arrays to store, given the `centroids` and the `sizes` of their clusters."""

    def errors(self, arrays: Mapping[str, np.ndarray], codes: np.ndarray) -> np.ndarray:
        """Return the log reconstruction error of each feature vector in `codes`, given the stored `arrays`."""


@dataclass(frozen=True)
class Owner:
    """A node's local components and limits. All nodes need the same components, which the handshake verifies.

    Parameters
    ----------
    encoder : str, Path, torch.nn.Module or callable, optional
        The name or directory of a pretrained image model, or a function from a batch to an array of feature vectors.
        A batch is a stack of images of one shape, an array of rows or a DataFrame. A module instead receives float32
        tensors on `device`: images of shape (N, C, H, W) from 0 to 1, or rows of shape (N, D).
    reference : str, Path, ndarray or DataFrame, optional
        A public table, or its file, that defines the scale of each column for all nodes.
    quantizer : callable, optional
        Replaces k-means. Maps `(features, max_clusters, min_cluster_size, rng)` to each sample's cluster index.
    decoder : Decoder, optional
        Replaces the subspace decoder.
    distortion : callable, optional
        Replaces the distortion of the `paper` preset. Maps two tensors of images to one error per image.
    floor : int, default=5
        The minimum cluster size: each centroid is the mean of at least this many distinct samples.
    small_classes : {"refuse", "skip", "keep"}, default="refuse"
        How to handle a class of fewer than `floor` distinct samples. With "keep", a server can recover its samples.
    device : str, default="cpu"
        The PyTorch device of the encoders, `autoencoder` and the paper's decoder: "cpu" or "cuda".
    grain : int, optional
        The target cluster size, where a class is large enough: by default 12, or 20 for the mixture decoder.
        Larger clusters resist membership inference better, at a cost in accuracy.
    max_probes : int or math.inf, optional
        The maximum number of probes to score for others in any 365 days, plaintext and encrypted together: by default
        20,000, or no limit for models with differential privacy. A node cannot verify that probes are real samples,
        and crafted probes extract its models.
    open_probes : bool, default=False
        Send this node's test data to the other nodes as plaintext, which is faster and works with every decoder.
    allow_paper_decoder : bool, default=False
        Let a server train the decoder of the `paper` preset. It is fitted to the samples, not to centroids, so `floor`
        and `grain` do not protect them.
    autoencoder : callable, optional
        Replaces the quantizer and the decoder. A function without arguments that returns a new `torch.nn.Module`, which
        is trained to reconstruct one class's samples, or their features under `encoder` or `reference`. It requires
        plaintext probes, and `floor` and `grain` do not protect the samples.
    epsilon : float, optional
        Fit each class with (`epsilon`, `delta`)-differential privacy, for one added or removed sample. It requires
        the default encoder, a pretrained one, or `reference` with `decoder="kernel"`. All nodes or none must set it.
    delta : float, default=1e-5
        It should be below one over the number of samples.

    Raises
    ------
    UserError
        If `floor` or `grain` is below 5, another value is invalid, two options exclude each other, or `device` is
        unavailable.
    """

    encoder: EncoderLike | None = None
    reference: ReferenceLike | None = None
    quantizer: Quantizer | None = None
    decoder: Decoder | None = None
    distortion: Distortion | None = None
    floor: int = MIN_CLUSTER_SIZE
    small_classes: SmallClassPolicy = "refuse"
    device: str = "cpu"
    grain: int | None = None
    max_probes: float | None = None
    open_probes: bool = False
    allow_paper_decoder: bool = False
    autoencoder: ModuleFactory | None = None
    epsilon: float | None = None
    delta: float = DEFAULT_DELTA

    def __post_init__(self) -> None:
        if self.grain is not None and self.grain < MIN_CLUSTER_SIZE:
            raise UserError(f"`grain` must be at least {MIN_CLUSTER_SIZE}, but is {self.grain}.")
        if self.floor < MIN_CLUSTER_SIZE:
            raise UserError(f"`floor` must be at least {MIN_CLUSTER_SIZE}, but is {self.floor}.")
        if self.small_classes not in get_args(SmallClassPolicy):
            raise UserError(f"`small_classes` must be 'refuse', 'skip' or 'keep', but is {self.small_classes!r}.")
        if self.max_probes is not None:
            PROBE_BUDGET.check_limit(self.max_probes)
        if self.encoder is not None and self.reference is not None:
            raise UserError("`encoder` and `reference` both define the encoder. Pass only one of them.")
        if self.autoencoder is not None:
            self._validate_autoencoder()
        if self.epsilon is not None or self.delta != DEFAULT_DELTA:
            self._validate_privacy()
        if self.device != "cpu" and not _is_available_cuda_device(self.device):
            raise UserError(f"PyTorch finds no device {self.device!r} on this machine. Use `cpu`.")

    def _validate_autoencoder(self) -> None:
        if is_torch_module(self.autoencoder) or not callable(self.autoencoder):
            raise UserError(
                "`autoencoder` must be a function that returns a new module for each class, but is a "
                f"{type(self.autoencoder).__name__}. Pass `build_module`, not `build_module()`."
            )
        for option in ("quantizer", "decoder", "distortion"):
            if getattr(self, option) is not None:
                raise UserError(f"`autoencoder` replaces `{option}`. Pass only one of them.")

    def _validate_privacy(self) -> None:
        if self.epsilon is None:
            raise UserError("`delta` applies only with `epsilon`. Pass both, or neither.")
        for name, value, (low, high) in (
            ("epsilon", self.epsilon, _EPSILON_BOUNDS),
            ("delta", self.delta, _DELTA_BOUNDS),
        ):
            if not isinstance(value, Real) or not low <= value <= high:
                raise UserError(f"`{name}` must be a number from {low:g} to {high:g}, but is {value!r}.")
        custom_options = [
            name for name in ("quantizer", "decoder", "distortion", "autoencoder") if getattr(self, name) is not None
        ]
        if callable(self.encoder):  # It could mix the samples of a batch, or have been trained on them.
            custom_options.append("encoder")
        if custom_options:
            raise UserError(f"`epsilon` cannot cover the custom code in `{custom_options[0]}`. Pass only one of them.")

    def get_probe_limit(self, has_private_models: bool) -> float:
        """Return `max_probes` or its default. No number of probes discloses more than a private model's guarantee."""
        if self.max_probes is not None:
            return self.max_probes
        return math.inf if has_private_models else MAX_PROBES

    def compute_cluster_size(self, sample_count: int, min_size: int, default_size: int) -> int:
        """Return the target cluster size for a class of `sample_count` samples. `grain` overrides `default_size`."""
        target_size = self.grain or min(default_size, sample_count // _MIN_CLUSTER_COUNT)
        return min(max(target_size, min_size), sample_count)

    def limit_cluster_count(self, requested_count: int, sample_count: int) -> int:
        """Lower `requested_count`, a server's setting, until the clusters have `grain` samples on average."""
        return min(requested_count, max(sample_count // self.grain, 1)) if self.grain else requested_count


def is_torch_module(value: object) -> TypeGuard[nn.Module]:
    """Test whether `value` is a `torch.nn.Module`, without importing torch."""
    torch_nn = sys.modules.get("torch.nn")
    return torch_nn is not None and isinstance(value, torch_nn.Module)


def _is_available_cuda_device(device: str) -> bool:
    import torch

    device_type, _, index = device.partition(":")
    index = index or "0"
    return device_type == "cuda" and index.isdecimal() and int(index) < torch.cuda.device_count()
