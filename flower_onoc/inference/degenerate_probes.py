"""Finds the probes that have no content, such as black images.

A rejection threshold does not catch them: the less detail a probe has, the better every class reconstructs it.
"""

import numpy as np

from flower_onoc.samples import Samples, Table

_MIN_IMAGE_SIDE = 4
_MIN_PIXEL_RANGE = 1e-6  # Above the rounding error of resizing a constant image.
_MAX_FAINT_RANGE = 8  # In 8-bit levels.
_MAX_NOISE_DEVIATION = 2.5 / 255
_MAX_NOISE_CORRELATION = 0.2  # Of adjacent pixels.
_SAMPLED_SIDE = 32  # The deviation of a larger image is estimated from a grid of about this size.
_MIN_CONSTANT_COLUMNS = 64  # In a narrower table, a real row may well have the same value in every column.


def find_degenerate_probes(probes: Samples) -> list[int]:
    """Return the indices of the tiny or featureless images, or of the constant rows of a wide numeric table."""
    if not isinstance(probes, Table):
        return np.flatnonzero(np.concatenate(list(map(_find_degenerate_images, probes.iter_batches())))).tolist()
    if probes.texts.size or len(probes.columns) < _MIN_CONSTANT_COLUMNS:
        return []
    return np.flatnonzero(np.ptp(probes.numbers, axis=1) == 0).tolist()


def _find_degenerate_images(stack: np.ndarray) -> np.ndarray:
    """Return a mask of the degenerate images in `stack`, which has shape (N, H, W) or (N, H, W, 3)."""
    min_side = min(stack.shape[1:3])
    if min_side < _MIN_IMAGE_SIDE:
        return np.ones(len(stack), bool)
    step = max(min_side // _SAMPLED_SIDE, 1)
    sample = stack[:, ::step, ::step] / np.float32(255 if stack.dtype == np.uint8 else 1)
    deviations = np.abs(sample - sample.mean(axis=(1, 2), keepdims=True)).reshape(len(stack), -1).mean(axis=1)
    is_degenerate = deviations <= _MAX_NOISE_DEVIATION
    is_degenerate[is_degenerate] = [_is_featureless(stack[index]) for index in np.flatnonzero(is_degenerate)]
    return is_degenerate


def _is_featureless(image: np.ndarray) -> bool:
    """Test whether a faint `image` is constant or mere noise. A mask of zeros and ones or a dim scan is neither."""
    channels = np.atleast_3d(image).astype(np.float64)
    pixel_range = np.ptp(channels, axis=(0, 1)).max()
    if pixel_range < _MIN_PIXEL_RANGE or (image.dtype == np.uint8 and pixel_range <= _MAX_FAINT_RANGE < image.max()):
        return True
    channels -= channels.mean(axis=(0, 1))
    covariance = max(np.mean(channels[1:] * channels[:-1]), np.mean(channels[:, 1:] * channels[:, :-1]))
    return bool(covariance < _MAX_NOISE_CORRELATION * np.square(channels).mean())
