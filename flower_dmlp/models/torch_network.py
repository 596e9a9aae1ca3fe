"""Adapts a custom `torch.nn.Module` to the `Network` protocol."""

import copy
from collections.abc import Callable

import numpy as np
import torch

from flower_base.errors import RemoteSafeError, UserError
from flower_dmlp.preprocessing.arrays import Matrix, to_dense

_CHUNK_ROWS = 512  # The rows of one inference pass, which bounds the memory of a large module's activations.
ModuleSource = torch.nn.Module | Callable[[int, int], torch.nn.Module]


class TorchNetwork:
    """Runs a copy of a module whose parameters and buffers are views of the NumPy array `weights`.

    `source` is a module, or a function `(n_inputs, n_outputs)` that builds one, and `input_shape` is the shape of
    one row as the module takes it. A module with no trainable parameters gets a linear output layer.
    With `is_feature_extractor`, the module is run unchanged, and may have any number of outputs.
    """

    def __init__(
        self,
        source: ModuleSource,
        input_shape: tuple[int, ...],
        output_count: int,
        seed: int = 0,
        is_feature_extractor: bool = False,
    ) -> None:
        self._input_shape = input_shape
        with torch.random.fork_rng(devices=[]):
            _seed_torch(np.random.default_rng(seed))
            if isinstance(source, torch.nn.Module):
                module = copy.deepcopy(source)
            else:
                module = source(int(np.prod(input_shape)), output_count)
            if not is_feature_extractor and not any(parameter.requires_grad for parameter in module.parameters()):
                module = _LinearProbe(module, output_count)
            self._module = module.float().cpu()
            self._validate_shapes(None if is_feature_extractor else output_count)
        self._trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
        frozen = [parameter for parameter in module.parameters() if not parameter.requires_grad]
        buffers = [buffer for buffer in module.buffers() if buffer.is_floating_point()]
        tensors = [*self._trainable, *frozen, *buffers] or [torch.zeros(0)]
        flat = torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
        for tensor, view in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.data = view.view(tensor.shape)
        self.weights = flat.numpy()

    def compute_outputs(self, x: Matrix) -> np.ndarray:
        self._module.eval()
        starts = range(0, max(x.shape[0], 1), _CHUNK_ROWS)
        with torch.no_grad():
            chunks = [self._call_module(x[start : start + _CHUNK_ROWS]) for start in starts]
        return torch.cat(chunks).numpy().T.copy()

    def forward(self, x: Matrix, rng: np.random.Generator) -> np.ndarray:
        self._module.train()
        with torch.random.fork_rng(devices=[]):
            _seed_torch(rng)
            self._batch_outputs = self._call_module(x)
        return self._batch_outputs.detach().numpy().T.copy()

    def backward(self, gradient: np.ndarray) -> np.ndarray:
        gradients = torch.autograd.grad(
            self._batch_outputs, self._trainable, torch.from_numpy(gradient.T), materialize_grads=True
        )
        flat = torch.cat([tensor.reshape(-1) for tensor in gradients]).numpy()
        return np.pad(flat, (0, self.weights.size - flat.size))

    def _call_module(self, x: Matrix) -> torch.Tensor:
        batch = torch.tensor(to_dense(x))  # A copy, since a module may modify its input in place.
        return _flatten_rows(self._module(batch.reshape(len(batch), *self._input_shape)))

    def _validate_shapes(self, output_count: int | None) -> None:
        """Check the module's shapes on two rows of zeros, which also initializes its lazy layers."""
        try:
            outputs = self.compute_outputs(np.zeros((2, int(np.prod(self._input_shape))), np.float32))
        except RuntimeError as error:
            raise UserError(
                f"`module` does not accept rows of shape {self._input_shape}: {error}. Change its first layer, or "
                "pass a function (n_inputs, n_outputs) that builds the module."
            ) from error
        if output_count and outputs.shape != (output_count, 2):
            raise RemoteSafeError(
                f"`module` must return {output_count} values for each row, but returns {outputs.size // 2}. Return "
                "one logit for two classes or regression, else one for each class, followed by the joint units."
            )


class _LinearProbe(torch.nn.Module):
    """A trainable linear layer on a frozen `backbone`, which always stays in evaluation mode."""

    def __init__(self, backbone: torch.nn.Module, output_count: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = torch.nn.LazyLinear(output_count)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(_flatten_rows(self.backbone.eval()(x)))


def _flatten_rows(values: torch.Tensor) -> torch.Tensor:
    return values[:, None] if values.ndim == 1 else values.flatten(1)


def _seed_torch(rng: np.random.Generator) -> None:
    torch.default_generator.manual_seed(int(rng.integers(2**62)))
