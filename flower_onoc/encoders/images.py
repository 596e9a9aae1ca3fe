"""The default encoder of images: contrast-normalized scattering coefficients."""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from flower_onoc.encoders.scattering import Scattering, run_batches_in_threads
from flower_onoc.samples import Images

# From RGB to luminance, red minus green, and yellow minus blue.
_OPPONENT_COLOURS = torch.tensor([[0.299, 0.587, 0.114], [0.5, -0.5, 0.0], [0.25, 0.25, -0.5]])
# The weights of the feature blocks. They and the normalization define the features of stored models.
_ORDER_WEIGHTS = (1.0, 1.0, 1.2)
_COLOUR_WEIGHT = 4.0
_CONTRAST_REMOVAL = 0.9  # The share of the mean over channels that is subtracted at each position.
_GLOBAL_ENERGY_WEIGHT = 0.3  # Limits the gain at positions with little contrast.
_GAIN_EXPONENT = -0.2  # An exponent of −0.5 would give all positions the same energy.
_MAX_MAP_SIZE = 8  # Larger maps are pooled, which bounds the number of features.
_DETAIL_OCTAVES = 4
_DETAIL_DIRECTIONS = 8
_BATCH_SIZES = {"cpu": 64, "cuda": 256}  # On a CPU, a larger batch would exceed the cache.
# Small changes to an affine map of [-1, 1]²: a rotation, two shifts and a stretch. Each is used with both signs.
_WARP_DIRECTIONS = torch.tensor(
    [
        [[0, -0.1, 0], [0.1, 0, 0]],
        [[0, 0, 0.05], [0, 0, 0]],
        [[0, 0, 0], [0, 0, 0.05]],
        [[0.08, 0, 0], [0, 0, 0]],
    ]
)
_WARPS = torch.stack([_WARP_DIRECTIONS, -_WARP_DIRECTIONS], 1).flatten(0, 1)


def to_channels_first(batch: np.ndarray, device: str) -> Tensor:
    """Convert a batch of grey or colour images to shape (N, 1 or 3, H, W), with values from 0 to 1."""
    x = torch.tensor(batch, device=device)
    x = x / 255 if x.dtype == torch.uint8 else x
    return x[:, None] if x.ndim == 3 else x.permute(0, 3, 1, 2)


def resize_images(x: Tensor, size: int) -> Tensor:
    """Resize images to a square of `size` pixels, without preserving their aspect ratio."""
    if x.shape[2:] == (size, size):
        return x
    return F.interpolate(x, (size, size), mode="bicubic", antialias=True).clamp(0, 1)


def to_opponent_colours(x: Tensor) -> Tensor:
    """Convert colour images to luminance and two planes that are zero for grey pixels. Grey images are unchanged."""
    return x if x.shape[1] == 1 else torch.einsum("oc,nchw->nohw", _OPPONENT_COLOURS.to(x.device), x)


class ScatteringEncoder:
    """Scattering coefficients, normalized so that distances depend more on shape and texture than on contrast.

    The number of features does not depend on an image's size or colour mode, so nodes may differ in those.
    """

    name = "scattering"

    def __init__(self, size: int, scales: int, angles: int, colour: str, device: str) -> None:
        self.size = size
        self.colour = colour
        self.device = device
        self.scattering = Scattering(scales, (size, size), angles).to(device)
        self._batch_size = _BATCH_SIZES["cuda" if device.startswith("cuda") else "cpu"]

    def __call__(self, data: Images) -> np.ndarray:
        return self._encode_in_batches(self._encode, data, self._batch_size)

    def encode_with_warps(self, data: Images, pair_count: int) -> np.ndarray:
        """Return the features (images, 1 + 2 `pair_count`, D) of each image and of one to four pairs of warps."""
        return self._encode_in_batches(partial(self._encode_views, pair_count), data, self._batch_size // 4)

    def _encode_in_batches(
        self, encode: Callable[[Tensor, Tensor], Tensor], data: Images, batch_size: int
    ) -> np.ndarray:
        def encode_batch(start: int) -> np.ndarray:
            prepared = map(self._preprocess, data[start : start + batch_size].iter_batches())
            x, fine_detail = map(torch.cat, zip(*prepared, strict=True))
            return encode(x, fine_detail).cpu().numpy()

        first_batch = encode_batch(0)
        features = np.empty((len(data), *first_batch.shape[1:]), np.float32)
        features[:batch_size] = first_batch

        def process_batch(start: int) -> None:
            features[start : start + batch_size] = encode_batch(start)

        run_batches_in_threads(process_batch, range(batch_size, len(data), batch_size), torch.device(self.device))
        return features

    def _preprocess(self, batch: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the resized images in three opponent planes, and their fine detail."""
        x = to_channels_first(batch, self.device)
        resized = to_opponent_colours(resize_images(x, self.size))
        resized = F.pad(resized, (0, 0, 0, 0, 0, 3 - resized.shape[1]))
        return resized, _compute_fine_detail(to_opponent_colours(x)[:, 0], self.size)

    def _encode_views(self, pair_count: int, x: Tensor, fine_detail: Tensor) -> Tensor:
        views = torch.cat([x[None], _warp_images(x, _WARPS[: 2 * pair_count])]).transpose(0, 1)
        features = self._encode(views.flatten(0, 1), fine_detail.repeat_interleave(views.shape[1], 0))
        return features.unflatten(0, views.shape[:2])

    def _encode(self, x: Tensor, fine_detail: Tensor) -> Tensor:
        """Concatenate orders 0, 1 and 2, the coarse colour, and the fine detail."""
        maps = self.scattering(x if self.colour == "full" else x[:, :1])
        if maps.shape[-1] > _MAX_MAP_SIZE:
            maps = F.adaptive_avg_pool2d(maps.flatten(1, 2), _MAX_MAP_SIZE).unflatten(1, maps.shape[1:3])
        side = maps.shape[-1]
        low_pass, *higher_orders = maps.split(self.scattering.channels_by_order, 2)
        blocks = [low_pass[:, 0].flatten(1) * (_ORDER_WEIGHTS[0] / side)]
        for order_maps, weight in zip(higher_orders, _ORDER_WEIGHTS[1:], strict=True):
            if order_maps.shape[2]:
                blocks.append(_normalize_contrast(order_maps, weight))
        if self.colour != "none":
            blocks.append(F.adaptive_avg_pool2d(x[:, 1:], side).flatten(1) * (_COLOUR_WEIGHT / side))
        return torch.cat([*blocks, fine_detail], 1)


def _warp_images(x: Tensor, warps: Tensor) -> Tensor:
    """Apply each of `warps` to each image, giving shape (warp, N, plane, H, W)."""
    theta = (torch.eye(2, 3) + warps).to(x.device)
    grid = F.affine_grid(theta, [len(warps), *x.shape[1:]], align_corners=False)
    warped = x.new_zeros(len(warps), *x.shape)
    is_nonzero = x.flatten(2).any(2)  # The colour planes of a grey image are skipped.
    if is_nonzero.any():
        # As channels of one image, all planes share the interpolation weights.
        planes = x[is_nonzero].expand(len(warps), -1, -1, -1)
        warped[:, is_nonzero] = F.grid_sample(planes, grid, "bicubic", "border", align_corners=False)
    return warped.clamp_(-1, 1)


def _normalize_contrast(maps: Tensor, norm: float) -> Tensor:
    """Flatten one order's `maps` (N, plane, channel, h, w) to vectors of approximately the given `norm`."""
    maps = maps.clamp_min(0).sqrt_()
    # At each position, the mean over channels reflects contrast, and the deviations from it reflect shape.
    maps = maps.sub_(maps.mean(2, keepdim=True), alpha=_CONTRAST_REMOVAL).flatten(1, 2).flatten(2)
    energy = maps.square().mean(1, keepdim=True)
    gain = (energy + _GLOBAL_ENERGY_WEIGHT * energy.mean(2, keepdim=True) + 1e-6) ** _GAIN_EXPONENT
    power = (energy * gain**2).mean(2, keepdim=True) + 1e-4  # The constant keeps a flat image's noise small.
    return maps.mul_(gain * norm / (power * maps[0].numel()).sqrt()).flatten(1)


def _compute_fine_detail(x: Tensor, size: int) -> Tensor:
    """Compute the root of the share of spectral power that resizing to `size` loses, by octave and direction."""
    shares = x.new_zeros(len(x), 1 + _DETAIL_OCTAVES * _DETAIL_DIRECTIONS)  # Band 0 is what resizing keeps.
    height, width = x.shape[1:]
    if max(height, width) > size:
        vertical = torch.fft.fftfreq(height, 1 / height, device=x.device)[:, None]
        horizontal = torch.fft.rfftfreq(width, 1 / width, device=x.device)
        cycles = torch.maximum(vertical.abs(), horizontal).round()
        octave = (2 * cycles / size).log2().ceil().clamp(0, _DETAIL_OCTAVES)
        direction = (torch.atan2(vertical, horizontal) / torch.pi * _DETAIL_DIRECTIONS).round() % _DETAIL_DIRECTIONS
        band = ((octave - 1) * _DETAIL_DIRECTIONS + direction + 1) * (octave > 0)
        spectrum = torch.fft.rfft2(x - x.mean((1, 2), keepdim=True), norm="forward")
        power = torch.view_as_real(spectrum).square().sum(3) * (1 + (horizontal > 0))
        shares.index_add_(1, band.flatten().long(), power.flatten(1))
        shares /= shares.sum(1, keepdim=True) + 1e-6
    return shares[:, 1:].sqrt()


# All nodes of a process share one encoder, so that `encode_with_cache` encodes each probe once.
get_scattering_encoder = lru_cache(4)(ScatteringEncoder)
