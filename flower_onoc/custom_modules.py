"""Runs and identifies a user's PyTorch module, which is either an encoder or an autoencoder."""

import logging
from collections.abc import Iterator
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn

from flower_base.crypto.keys import compute_stream_digest
from flower_base.errors import RemoteSafeError

log = logging.getLogger(__name__)


def copy_module(module: nn.Module, device: str) -> nn.Module:
    """Return a float32 copy of `module` on `device`, so that the user's object is never changed."""
    return deepcopy(module).to(device).float()


def run_module(module: nn.Module, inputs: Tensor, option: str) -> Tensor:
    """Return the output of `module`, the `Owner` field `option`, for a contiguous copy of `inputs`."""
    try:
        outputs = module(inputs.clone(memory_format=torch.contiguous_format))
    except Exception as error:
        log.error("`%s` raised %s: %s", option, type(error).__name__, error)  # It may quote data, so it stays local.
        alternative = ", or pass `module.forward` if it takes NumPy arrays" if option == "encoder" else ""
        raise RemoteSafeError(
            f"`{option}` raised {type(error).__name__} on a float32 tensor of shape {format_batch_shape(inputs)}. "
            f"Make the module accept that input{alternative}. The local log has the exception's message."
        ) from error
    if not isinstance(outputs, Tensor):
        raise RemoteSafeError(
            f"`{option}` must return one tensor, but returned a {type(outputs).__name__}. "
            "Wrap it in a module that selects the tensor."
        )
    return outputs


def format_batch_shape(batch: Tensor) -> str:
    """Format the shape of `batch`, with N for its first dimension."""
    return f"({', '.join(['N', *map(str, batch.shape[1:])])})"


def convert_rows(rows: object, option: str) -> np.ndarray:
    """Convert an array or a DataFrame to the float32 matrix that the module `option` receives."""
    try:
        return np.array(rows, np.float32)
    except ValueError:
        raise RemoteSafeError(
            f"`{option}` takes only numeric columns, but the table has text. Encode those columns as numbers."
        ) from None


def compute_module_digest(module: nn.Module, *, include_weights: bool) -> str:
    """Hash the layer types and tensor shapes of `module`, and with `include_weights` the tensors' values.

    The digest is stored with each model. It omits `repr(module)`, which differs between releases of PyTorch.
    """

    def iter_chunks() -> Iterator[bytes]:
        for layer in module.modules():
            yield type(layer).__name__.encode()
        for name, tensor in get_state_tensors(module).items():
            if nn.parameter.is_lazy(tensor):
                continue
            yield f"{name}{tuple(tensor.shape)}".encode()
            if include_weights:
                yield tensor.cpu().float().numpy().tobytes()

    return compute_stream_digest(iter_chunks()).hex()[:16]


def get_state_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the tensors in the `state_dict` of `module`, without any extra state of another type."""
    return {name: value for name, value in module.state_dict().items() if isinstance(value, Tensor)}
