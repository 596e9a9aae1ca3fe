"""Compute ON-OC's public whitening matrix from generated images, and print it as JSON.

    python -m sim.reproduce.onoc.whitening_matrix > flower_onoc/encoders/whitening-VERSION.json

Random streams and eigenvectors differ between versions of NumPy, so the result is shipped rather than recomputed.
"""

from typing import NamedTuple

import numpy as np
import torch

from flower_onoc.config import WHITENED_SCATTERING
from flower_onoc.encoders.images import ScatteringEncoder
from flower_onoc.encoders.whitening import UNWHITENED_WEIGHT, WhiteningMatrix, compute_map_spectra
from flower_onoc.samples import Images

_IMAGES_PER_STYLE = 2000
_IMAGE_SIDE = 32
_DIRECTION_COUNT = 989  # With the mean colour and the fine detail, there are 1,024 features, which fill ciphertexts.
_COLOUR_CHANNELS = [0, 81, 82]  # The maps of brightness and of the two opponent colours.
_REGULARIZATION_RANK = 200  # The variance of this direction is added to all, so that weak ones are not amplified.
_MAX_WEIGHT = 127  # Short integers keep the file small.
_MAX_ASPECT_RATIO = 2.5
_OBJECT_ELLIPSES = ((0.5, 0.4), (0.35, 0.5), (0.25, 0.6))  # The radius of each, and its greatest offset.


class ImageStyle(NamedTuple):
    leaf_count: int
    min_radius: float  # The radii fall geometrically from 1, which is half of the image's side.
    has_black_background: bool = False


_STYLES = (
    ImageStyle(70, 0.05),
    ImageStyle(35, 0.1),
    ImageStyle(18, 0.16),
    ImageStyle(70, 0.05, has_black_background=True),
)


def generate_images(count: int, style: ImageStyle, rng: np.random.Generator) -> np.ndarray:
    """Draw images from the dead-leaves model (Lee, Mumford and Huang, 2001): opaque ellipses of power-law radii."""
    base_colours = rng.uniform(0.25, 0.75, (count, 1, 1, 1)) + rng.normal(0, 0.08, (count, 1, 1, 3))
    images = np.broadcast_to(base_colours, (count, _IMAGE_SIDE, _IMAGE_SIDE, 3)).astype(np.float32)
    for radius in np.geomspace(1, style.min_radius, style.leaf_count).tolist():
        colours = base_colours + rng.normal(0, 0.22, (count, 1, 1, 1)) + rng.normal(0, 0.06, (count, 1, 1, 3))
        images += _draw_ellipses(count, radius, 1, rng) * (colours.astype(np.float32) - images)
    if style.has_black_background:
        images *= np.max([_draw_ellipses(count, radius, offset, rng) for radius, offset in _OBJECT_ELLIPSES], axis=0)
    return np.asarray(images.clip(0, 1) * 255, np.uint8)


def _draw_ellipses(count: int, radius: float, max_offset: float, rng: np.random.Generator) -> np.ndarray:
    """Return the antialiased masks (images, H, W, 1) of one random ellipse per image."""
    axis = np.linspace(-1, 1, _IMAGE_SIDE, dtype=np.float32)
    centre_x, centre_y, angle, log_aspect = rng.uniform(-1, 1, (4, count, 1, 1)).astype(np.float32)
    positions: np.ndarray = (axis - max_offset * centre_x) + 1j * (axis[:, None] - max_offset * centre_y)
    rotated: np.ndarray = positions * np.exp(-1j * np.pi * angle)
    aspect: np.ndarray = _MAX_ASPECT_RATIO**log_aspect
    distances: np.ndarray = np.hypot(rotated.real * aspect, rotated.imag / aspect)
    coverage: np.ndarray = 0.5 + (radius - distances) * (_IMAGE_SIDE / 2)
    return coverage.clip(0, 1)[..., None]


def compute_whitening_matrix(images_per_style: int = _IMAGES_PER_STYLE) -> WhiteningMatrix:
    """Whiten the channels of each spatial frequency separately, and keep the directions of greatest variance."""
    rng = np.random.default_rng(0)
    images = np.concatenate([generate_images(images_per_style, style, rng) for style in _STYLES])
    features = ScatteringEncoder(*WHITENED_SCATTERING, "cpu")(Images.from_arrays(images))
    spectra = compute_map_spectra(torch.from_numpy(features)).numpy().astype(np.float64)
    means = spectra.mean(axis=1)
    spectra -= means[:, None]
    variances, axes = np.linalg.eigh(spectra.mT @ spectra / len(images))
    leading = np.argsort(-variances, axis=None)[:_DIRECTION_COUNT]
    frequencies, columns = np.unravel_index(leading, variances.shape)
    leading_variances = variances[frequencies, columns]
    gains = 1 / np.sqrt(leading_variances + leading_variances[_REGULARIZATION_RANK])
    # Whitening would all but remove the mean colour, which is what some classes differ in.
    colour_directions = UNWHITENED_WEIGHT * np.eye(spectra.shape[2])[_COLOUR_CHANNELS]
    directions = np.vstack([colour_directions, axes[frequencies, :, columns] * gains[:, None]])
    frequencies = np.concatenate([np.zeros(len(_COLOUR_CHANNELS), np.intp), frequencies])
    scales = np.abs(directions).max(axis=1) / _MAX_WEIGHT
    weights = np.rint(directions / scales[:, None])
    offsets = scales * np.einsum("ij,ij->i", weights, means[frequencies])
    return WhiteningMatrix(
        frequencies=frequencies.tolist(),
        scales=scales.round(6).tolist(),
        offsets=offsets.round(4).tolist(),
        weights=weights.astype(int).tolist(),
    )


if __name__ == "__main__":
    print(compute_whitening_matrix().model_dump_json())
