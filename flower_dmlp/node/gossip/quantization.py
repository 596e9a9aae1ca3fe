"""Quantization of the estimates that peers exchange."""

from dataclasses import dataclass

import numpy as np

from flower_base.errors import RemoteSafeError

MAX_ABS_VALUE = 1000.0  # Larger values are clipped. No logit or standardized target needs more.
# Integer codes are uniform in asinh(value), so the error is absolute near zero and relative further out.
# Eight bits cover ±64 with a smallest step of 0.04, and four bits cover ±8 with a smallest step of 0.4.
_ASINH_STEPS = {8: np.float32(np.arcsinh(64) / 127), 4: np.float32(np.arcsinh(8) / 7)}
_FLOAT_DTYPES = {16: np.float16, 32: np.float32}


@dataclass(frozen=True)
class Quantizer:
    """Encodes float32 values of `shape` (outputs, rows) in `bits` bits each."""

    bits: int
    shape: tuple[int, int]

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Return the vector to send for `values`. With four bits, each byte holds two consecutive rows."""
        if self.bits in _FLOAT_DTYPES:
            return np.clip(values, -MAX_ABS_VALUE, MAX_ABS_VALUE).astype(_FLOAT_DTYPES[self.bits], order="C")
        zero_point = 2 ** (self.bits - 1)
        levels = np.arcsinh(values, order="C")
        levels /= _ASINH_STEPS[self.bits]
        np.clip(np.rint(levels, out=levels), 1 - zero_point, zero_point - 1, out=levels)
        codes = np.add(levels, zero_point, out=levels).astype(np.uint8)
        if self.bits == 8:
            return codes
        codes = np.pad(codes, ((0, 0), (0, codes.shape[1] % 2)))
        return codes[:, ::2] << 4 | codes[:, 1::2]

    def decode(self, vector: np.ndarray, outputs: slice = slice(None)) -> np.ndarray:
        """Return the values of the selected `outputs`. Reject a `vector` that `encode` cannot have returned."""
        output_count, row_count = self.shape
        expected_shape = (output_count, (row_count + 1) // 2 if self.bits == 4 else row_count)
        expected_dtype: np.dtype = np.dtype(_FLOAT_DTYPES.get(self.bits, np.uint8))
        if vector.shape != expected_shape or vector.dtype != expected_dtype:
            raise RemoteSafeError(
                f"A peer's vector must be {expected_dtype} {expected_shape}, but is {vector.dtype} {vector.shape}. "
                "Check that all nodes have the same rows and labels, and run the same version."
            )
        codes = vector[outputs]
        if self.bits in _FLOAT_DTYPES:
            values = codes.astype(np.float32)
            if not np.abs(values).max() <= MAX_ABS_VALUE:  # The negation rejects NaN too.
                raise RemoteSafeError(f"A peer's vector has values that are out of range (±{MAX_ABS_VALUE:g}).")
            return values
        if self.bits == 4:
            codes = np.stack([codes >> 4, codes & 15], axis=2).reshape(len(codes), -1)[:, :row_count]
        zero_point = 2 ** (self.bits - 1)
        return np.sinh(np.arange(-zero_point, zero_point, dtype=np.float32) * _ASINH_STEPS[self.bits]).take(codes)
