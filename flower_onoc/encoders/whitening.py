"""Public whitening of scattering features, by the covariance of generated images.

No node can estimate the covariance that all classes share, but most of it is that of any natural image.
`sim/reproduce/onoc/whitening_matrix.py` computes the matrix. Stored models depend on it, so a released version's file
must never change.
"""

from functools import lru_cache
from importlib.resources import files

import numpy as np
import torch
from pydantic import BaseModel
from scipy.fft import dct
from torch import Tensor
from torch.nn import functional as F

from flower_onoc.config import FINE_DETAIL_FEATURES, WHITENED_SCATTERING
from flower_onoc.encoders.images import ScatteringEncoder

MAP_SIDE = 7
UNWHITENED_WEIGHT = 16.0
"""About the factor by which whitening lengthens a vector, so a feature with this weight keeps its influence."""


class WhiteningMatrix(BaseModel):
    """Whitened feature i is `scales[i] * (weights[i] · x) - offsets[i]`, for the channels x of `frequencies[i]`.

    The first three are the mean brightness and colours. The rest are in order of their variance before whitening.
    """

    frequencies: list[int]  # Indices into the flattened two-dimensional cosine transform of a map.
    scales: list[float]
    offsets: list[float]
    weights: list[list[int]]


def compute_map_spectra(features: Tensor) -> Tensor:
    """Return the cosine transform (frequencies, images, channels) of the maps in scattering `features`."""
    cosines = dct(np.eye(MAP_SIDE, dtype=np.float32), axis=0, norm="ortho")
    transform = torch.from_numpy(np.kron(cosines, cosines)).to(features.device)
    maps = features[:, :-FINE_DETAIL_FEATURES].reshape(-1, MAP_SIDE**2)
    return (transform @ maps.T).unflatten(1, (len(features), -1))


class WhitenedScatteringEncoder(ScatteringEncoder):
    """The fine detail and then the whitened scattering features, at unit length. It keeps `feature_count` of them."""

    def __init__(self, version: str, device: str, feature_count: int | None = None) -> None:
        super().__init__(*WHITENED_SCATTERING, device)
        self._feature_count = feature_count
        matrix_file = files("flower_onoc.encoders").joinpath(f"whitening-{version}.json")
        matrix = WhiteningMatrix.model_validate_json(matrix_file.read_bytes())
        frequencies = torch.tensor(matrix.frequencies)
        # One block per frequency, padded with zeros, so that a single batched product applies them all.
        columns = torch.tril(frequencies[:, None] == frequencies, diagonal=-1).sum(1)
        blocks = torch.zeros(MAP_SIDE**2, len(matrix.weights[0]), int(columns.max()) + 1)
        blocks[frequencies, :, columns] = torch.tensor(matrix.weights) * torch.tensor(matrix.scales)[:, None]
        self._blocks = blocks.to(device)
        self._frequencies = frequencies.to(device)
        self._columns = columns.to(device)
        self._offsets = torch.tensor(matrix.offsets, device=device)

    def _encode(self, x: Tensor, fine_detail: Tensor) -> Tensor:
        projected = compute_map_spectra(super()._encode(x, fine_detail)) @ self._blocks
        whitened = projected[self._frequencies, :, self._columns].T - self._offsets
        features = torch.cat([UNWHITENED_WEIGHT * fine_detail, whitened], 1)
        return F.normalize(features[:, : self._feature_count])


get_whitened_encoder = lru_cache(4)(WhitenedScatteringEncoder)  # Shared, like `get_scattering_encoder`.
