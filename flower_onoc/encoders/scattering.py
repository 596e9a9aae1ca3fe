"""The scattering transform of Bruna and Mallat (2013), with kymatio's filters and results."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor, nn

from flower_base.errors import UserError
from flower_onoc.encoders.convolutions import FourierWavelets, MatrixWavelets, SeparableTransform

_PIXELS_PER_BATCH = {"cpu": 40_000, "cuda": 4_000_000}  # Enough for long matrix rows, and within a CPU's cache.
_MAX_MATRIX_PIXELS = 6_000  # For larger padded images, the FFT is faster than matrix products.
_SIMD_WIDTH = 16  # A batch of this multiple fills whole vector registers.
_FILTER_PERIODS = 2  # A filter wraps around the periodic grid this often on each side.
_FILTER_SUPPORT = 7  # Beyond this many standard deviations, a Gaussian is below the rounding error.


class Scattering(nn.Module):
    """Scattering coefficients of orders 0, 1 and 2, in the channel order of `kymatio.Scattering2D`.

    Maps a tensor of shape (..., H, W) to one of shape (..., 1 + J L + J (J - 1) L^2 / 2, H // 2^J, W // 2^J), in
    float32. The transform is a fixed encoder, and propagates no gradient.

    Parameters
    ----------
    J : int
        The number of scales. Coefficients are averaged over 2^J pixels.
    shape : tuple of (int, int)
        The height and width of the images, each at least 2^J.
    L : int, default=8
        The number of angles.

    Raises
    ------
    UserError
        If `J` or `L` is below 1, or `shape` is too small for `J`.
    """

    def __init__(self, J: int, shape: tuple[int, int], L: int = 8) -> None:
        super().__init__()
        if J < 1 or L < 1 or min(shape) < 2**J:
            raise UserError(
                f"Scattering needs J and L of at least 1 and sides of at least 2^J pixels, but got "
                f"J={J}, L={L} and shape {tuple(shape)}. Lower J or enlarge the images."
            )
        self.J = J
        self.L = L
        self.shape = tuple(shape)
        padded_shape = ((shape[0] >> J) + 2) << J, ((shape[1] >> J) + 2) << J
        self._padded_pixels = padded_shape[0] * padded_shape[1]
        gaussian = _create_gabor(padded_shape, 0.8 * 2 ** (J - 1), theta=0, frequency=0, slant=1)
        phi = np.fft.fft2(gaussian).real  # The low-pass filter.
        psi = [_create_morlet_wavelets(padded_shape, j, L) for j in range(J)]
        backend = MatrixWavelets if self._padded_pixels <= _MAX_MATRIX_PIXELS else FourierWavelets

        def create_wavelets(scale: int, level: int) -> nn.Module:
            return backend(_subsample_filters(psi[scale], level), 2 ** (scale - level))

        self.pad = SeparableTransform(*map(_create_padding_matrix, shape, padded_shape, strict=True))
        self.spectrum = nn.ModuleList(
            backend.create_spectrum_transform(*(size >> j for size in padded_shape)) for j in range(max(J - 1, 1))
        )
        self.average = nn.ModuleList(_create_low_pass(_subsample_filters(phi, j), 2 ** (J - j)) for j in range(J))
        self.first_order = nn.ModuleList(create_wavelets(j, 0) for j in range(J))
        self.second_order = nn.ModuleDict(
            {f"{j1},{j2}": create_wavelets(j2, j1) for j1 in range(J) for j2 in range(j1 + 1, J)}
        )

    @property
    def channels_by_order(self) -> tuple[int, int, int]:
        """The number of channels of orders 0, 1 and 2."""
        return 1, self.J * self.L, len(self.second_order) * self.L**2

    def forward(self, images: Tensor) -> Tensor:
        """Compute the coefficients of `images`, whose last two dimensions must equal `shape`."""
        if tuple(images.shape[-2:]) != self.shape:
            raise UserError(
                f"This Scattering takes images of shape {self.shape}, but got "
                f"{tuple(images.shape)}. Put height and width last, or create one for that shape."
            )
        planes = images.detach().reshape(-1, *self.shape).float()
        output = planes.new_empty(len(planes), sum(self.channels_by_order), *(size >> self.J for size in self.shape))
        batch_size = _PIXELS_PER_BATCH["cuda" if images.is_cuda else "cpu"] // self._padded_pixels + 1
        if self._padded_pixels <= _MAX_MATRIX_PIXELS:
            batch_size = max(batch_size // _SIMD_WIDTH, 1) * _SIMD_WIDTH

        def process_batch(start: int) -> None:
            x = planes[start : start + batch_size].permute(1, 2, 0).contiguous()
            output[start : start + batch_size] = self._transform(x).permute(3, 2, 0, 1)

        run_batches_in_threads(process_batch, range(0, len(planes), batch_size), images.device)
        return output.view(*images.shape[:-2], *output.shape[1:])

    def _transform(self, x: Tensor) -> Tensor:
        """Map (H, W, batch) to (h, w, channel, batch)."""
        batch_size = x.shape[2]
        x = self.pad(x)
        spectrum = self.spectrum[0](x)
        lower_orders = [self.average[0](x)]
        second_order = []
        for j1 in range(self.J):
            u1 = self.first_order[j1](spectrum)
            lower_orders.append(self.average[j1](u1))
            if j1 + 1 < self.J:
                u1 = self.spectrum[j1](u1)
                s2 = [self.average[j2](self.second_order[f"{j1},{j2}"](u1)) for j2 in range(j1 + 1, self.J)]
                # The channels are computed as (scale 2, angle 2, angle 1), and kymatio has angle 1 first.
                channels = torch.cat(s2, 2).unflatten(2, (-1, self.L, batch_size))
                second_order.append(channels.transpose(2, 3).flatten(2))
        return torch.cat(lower_orders + second_order, 2).unflatten(2, (-1, batch_size))


def run_batches_in_threads(process_batch: Callable[[int], None], starts: Sequence[int], device: torch.device) -> None:
    """Call `process_batch` for each of `starts`, on as many threads as PyTorch may use.

    A batch consists of many small products that fit one core's cache. Splitting each product among threads, as
    PyTorch does, gains nothing, whereas one batch for each thread scales.
    """
    thread_count = torch.get_num_threads()
    if device.type != "cpu" or thread_count == 1 or len(starts) < 2:
        for start in starts:
            process_batch(start)
        return
    is_inference_mode = torch.is_inference_mode_enabled()  # The mode is thread-local.

    def process_in_thread(start: int) -> None:
        with torch.inference_mode(is_inference_mode):
            process_batch(start)

    try:
        with ThreadPoolExecutor(thread_count, initializer=_disable_intra_op_threads) as pool:
            list(pool.map(process_in_thread, starts))
    finally:
        torch.set_num_threads(thread_count)  # Otherwise later threads would inherit the workers' count of 1.


def _disable_intra_op_threads() -> None:
    torch.get_num_threads()  # A thread's first call initializes its count, which would overwrite the next line's.
    torch.set_num_threads(1)


def _create_padding_matrix(size: int, padded_size: int) -> np.ndarray:
    """Create the matrix that pads a vector by reflection."""
    padding = padded_size - size
    return np.pad(np.eye(size), ((padding // 2, (padding + 1) // 2), (0, 0)), mode="reflect")


def _create_low_pass(phi: np.ndarray, step: int) -> SeparableTransform:
    """Create the transform that averages with the Gaussian `phi`, subsamples by `step`, and drops the padding."""
    matrices = []
    for response in (phi[:, 0], phi[0] / phi[0, 0]):
        size = len(response)
        positions = np.arange(step, size - step, step)
        matrices.append(np.fft.ifft(response).real[(positions[:, None] - np.arange(size)) % size])
    return SeparableTransform(*matrices)


def _create_morlet_wavelets(shape: tuple[int, int], scale: int, angle_count: int) -> np.ndarray:
    """Create the Fourier transform of ψ(u) = g(u) (exp(i ξ·u) − β) for each angle, where β makes the mean zero."""
    sigma = 0.8 * 2**scale
    slant = 4 / angle_count
    filters = []
    for index in range(angle_count):
        theta = (int(angle_count / 2 - 1) - index) * np.pi / angle_count
        gabor = _create_gabor(shape, sigma, theta, frequency=0.75 * np.pi / 2**scale, slant=slant)
        envelope = _create_gabor(shape, sigma, theta, frequency=0, slant=slant)
        filters.append(gabor - envelope * gabor.sum() / envelope.sum())
    return np.fft.fft2(filters).real


def _subsample_filters(filters: np.ndarray, level: int) -> np.ndarray:
    """Keep the lowest frequencies of `filters`, for images that are subsampled by 2^`level`."""
    for axis in (-2, -1):
        size = filters.shape[axis] >> level
        filters = filters.take(np.r_[: size // 2, size // 2 - size : 0], axis)
    return filters


def _create_gabor(shape: tuple[int, int], sigma: float, theta: float, frequency: float, slant: float) -> np.ndarray:
    """Create kymatio's periodic Gabor filter, but evaluate it only on its support.

    kymatio evaluates 25 whole periods, which takes as long as transforming hundreds of small images.
    """
    radius = int(_FILTER_SUPPORT * sigma / min(slant, 1)) + 1
    x, y = np.ix_(*(np.r_[-min(radius, _FILTER_PERIODS * n) : min(radius, (_FILTER_PERIODS + 1) * n)] for n in shape))
    parallel = x * np.cos(theta) + y * np.sin(theta)
    orthogonal = y * np.cos(theta) - x * np.sin(theta)
    values = np.exp(1j * frequency * parallel - (parallel**2 + (slant * orthogonal) ** 2) / (2 * sigma**2))
    periodic = np.zeros(shape, complex)
    np.add.at(periodic, (x % shape[0], y % shape[1]), values)
    return periodic * slant / (2 * 3.1415 * sigma**2)  # kymatio rounds π like this.
