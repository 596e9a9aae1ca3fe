"""Two implementations of the scattering transform's convolutions: by matrix products, and by FFT.

Both take and return images indexed as (row, column, batch), and take filters as their Fourier transforms. On small
images an FFT is bound by memory traffic, and real matrix products that stay in the cache are several times faster.
On large images the FFT's lower operation count wins.
"""

import numpy as np
import torch
from torch import Tensor, nn


def _register_constants(module: nn.Module, **arrays: np.ndarray) -> None:
    """Register `arrays` as buffers, which follow `module` to its device but are not in its `state_dict`."""
    for name, array in arrays.items():
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        module.register_buffer(name, tensor.float() if tensor.is_floating_point() else tensor, persistent=False)


def _create_hartley_matrix(n: int) -> np.ndarray:
    """Create the Hartley transform's matrix, a real analogue of the Fourier matrix whose square is n I."""
    angles = 2 * np.pi * np.outer(np.arange(n), np.arange(n)) / n
    return np.cos(angles) + np.sin(angles)


class SeparableTransform(nn.Module):
    """Multiplies each column of an image by `vertical`, and each row by `horizontal`."""

    vertical: Tensor
    horizontal: Tensor

    def __init__(self, vertical: np.ndarray, horizontal: np.ndarray) -> None:
        super().__init__()
        _register_constants(self, vertical=vertical, horizontal=horizontal)

    def forward(self, x: Tensor) -> Tensor:
        if x.stride(1) == 1:  # After an FFT, each image is contiguous.
            return (self.vertical @ (x.permute(2, 0, 1) @ self.horizontal.T)).permute(1, 2, 0)
        x = (self.vertical @ x.flatten(1)).view(-1, *x.shape[1:])
        return torch.bmm(self.horizontal.expand(len(x), -1, -1), x)


class MatrixWavelets(nn.Module):
    """Computes |x * ψ| for each wavelet ψ, subsampled by `step`, from the Hartley spectrum of x.

    Each output frequency is a combination of the input frequencies that alias to it and of their mirror images, which
    takes one gather and one small matrix. With a `step` of 1, the four phases of the pixel grid are computed as four
    subsampled images, which halves the cost of the inverse transform.
    """

    source_indices: Tensor
    weights: Tensor
    vertical: Tensor
    horizontal: Tensor

    @staticmethod
    def create_spectrum_transform(height: int, width: int) -> nn.Module:
        return SeparableTransform(_create_hartley_matrix(height), _create_hartley_matrix(width))

    def __init__(self, filters: np.ndarray, step: int) -> None:
        super().__init__()
        _, height, width = filters.shape
        self.phase_count = 2 if step == 1 else 1  # Along each axis.
        step *= self.phase_count
        rows, columns = height // step, width // step
        psi = np.fft.ifft2(filters)
        shifts = [(-i, -j) for i in range(self.phase_count) for j in range(self.phase_count)]
        psi = np.concatenate([np.roll(psi, shift, (1, 2)) for shift in shifts])
        weights = _create_hartley_matrix(height) @ np.concatenate([psi.real, psi.imag]) @ _create_hartley_matrix(width)
        # Split the weights into even and odd parts along each axis. Each part multiplies one mirror image.
        source_indices = np.arange(height * width).reshape(1, height, width)
        for axis in (1, 2):
            mirror = -np.arange(weights.shape[axis])
            mirrored = weights.take(mirror, axis)
            weights = np.concatenate([weights + mirrored, weights - mirrored]) / 2
            source_indices = np.concatenate([source_indices, source_indices.take(mirror, axis)])
        # The imaginary part is computed at the horizontally mirrored frequency, which `horizontal` reverses. For a
        # centred wavelet, with an even real and an odd imaginary part, both then need the same two mirror images.
        real, imaginary = np.split(weights.reshape(4, -1, height, width), 2, axis=1)
        weights = np.concatenate([real, imaginary[[2, 3, 0, 1]].take(mirror, 3)], axis=1)
        mirrors = [0, 3] if self.phase_count == 1 else [0, 1, 2, 3]
        alias_shape = step, rows, step, columns
        weights = weights[mirrors].reshape(len(mirrors), -1, *alias_shape).transpose(3, 5, 1, 0, 2, 4)
        horizontal = _create_hartley_matrix(columns)
        _register_constants(
            self,
            weights=weights.reshape(rows * columns, 2 * len(psi), -1) / (height * width),
            source_indices=source_indices[mirrors].reshape(-1, *alias_shape).transpose(2, 4, 0, 1, 3).flatten(),
            vertical=_create_hartley_matrix(rows),
            horizontal=np.stack([horizontal, horizontal[-np.arange(columns)]]),
        )

    def forward(self, spectrum: Tensor) -> Tensor:
        rows, columns = len(self.vertical), self.horizontal.shape[1]
        batch_size = spectrum.shape[2]
        frequency_count, output_count, input_count = self.weights.shape
        # The products alternate between two buffers. Allocating one for each would take a third more time.
        buffers = spectrum.new_empty(2, frequency_count * max(output_count, input_count) * batch_size)
        gathered = buffers[0, : frequency_count * input_count * batch_size].view(-1, batch_size)
        first, second = buffers[:, : frequency_count * output_count * batch_size].view(2, rows, columns, -1)
        torch.index_select(spectrum.flatten(0, 1), 0, self.source_indices, out=gathered)
        by_frequency = frequency_count, -1, batch_size
        torch.bmm(self.weights, gathered.view(by_frequency), out=second.view(by_frequency))
        torch.mm(self.vertical, second.flatten(1), out=first.flatten(1))
        real, imaginary = second.view(2, rows, columns, -1)
        for matrix, source, target in zip(self.horizontal, first.chunk(2, 2), (real, imaginary), strict=True):
            torch.bmm(matrix.expand(rows, -1, -1), source, out=target)
        modulus = real.mul_(real).addcmul_(imaginary, imaginary).sqrt_()
        modulus = modulus.view(rows, columns, self.phase_count, self.phase_count, -1).transpose(1, 2)
        return modulus.reshape(rows * self.phase_count, columns * self.phase_count, -1)


class _FourierTransform(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.fft.fft2(x.permute(2, 0, 1).contiguous())


class FourierWavelets(nn.Module):
    """Computes |x * ψ| for each wavelet ψ, subsampled by `step`, from the Fourier spectrum of x."""

    filters: Tensor

    @staticmethod
    def create_spectrum_transform(height: int, width: int) -> nn.Module:
        return _FourierTransform()

    def __init__(self, filters: np.ndarray, step: int) -> None:
        super().__init__()
        filter_count, height, width = filters.shape
        self.step = step
        gains = np.repeat(filters / (height * width), 2, axis=2)  # Once for the real and once for the imaginary part.
        _register_constants(self, filters=gains.reshape(filter_count, step, height // step, step, -1))

    def forward(self, spectrum: Tensor) -> Tensor:
        filter_count, _, rows, _, row_length = self.filters.shape
        blocks = torch.view_as_real(spectrum).reshape(-1, *self.filters.shape[1:])
        output = blocks.new_empty(filter_count, len(blocks), rows, row_length // 2)
        for gains, modulus in zip(self.filters, output, strict=True):
            # Subsampling an image sums the blocks of its spectrum that alias to each other.
            aliased = blocks[:, 0, :, 0] * gains[0, :, 0]
            for alias in range(1, self.step**2):
                i, j = divmod(alias, self.step)
                aliased.addcmul_(blocks[:, i, :, j], gains[i, :, j])
            response = torch.fft.ifft2(torch.view_as_complex(aliased.unflatten(2, (-1, 2))), norm="forward")
            squares = torch.view_as_real(response).square_()
            torch.add(squares[..., 0], squares[..., 1], out=modulus).sqrt_()
        return output.flatten(0, 1).permute(1, 2, 0)
