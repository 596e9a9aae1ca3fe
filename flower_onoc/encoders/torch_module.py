"""A user's PyTorch module as the encoder."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from flower_onoc.custom_modules import compute_module_digest, convert_rows, copy_module, run_module
from flower_onoc.encoders.basic import FunctionEncoder
from flower_onoc.encoders.images import to_channels_first

_ROWS_PER_BATCH = 1024


class ModuleEncoder(FunctionEncoder):
    """Runs a copy of `module` on `device`, in evaluation mode, on images (N, C, H, W) or rows (N, D)."""

    def __init__(self, module: nn.Module, device: str) -> None:
        super().__init__(self._encode_batch)
        self.name = f"module {compute_module_digest(module, include_weights=True)}"
        self._module = module
        self._device = device

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModuleEncoder) and (other._module, other.name) == (self._module, self.name)

    @cached_property
    def _network(self) -> nn.Module:  # The handshake needs only `name`.
        return copy_module(self._module, self._device).eval()

    @torch.no_grad()
    def _encode_batch(self, batch: Any) -> Tensor:
        if batch.ndim > 2:
            inputs = to_channels_first(batch, self._device)
        else:
            inputs = torch.from_numpy(convert_rows(batch, "encoder")).to(self._device)
        return torch.cat([run_module(self._network, chunk, "encoder").cpu() for chunk in inputs.split(_ROWS_PER_BATCH)])
