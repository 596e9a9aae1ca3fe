"""The networks of the baselines: a LeNet for images, an MLP for tables, a linear head, or a custom network."""

from collections.abc import Callable

import torch
from torch import nn

from flower_base.errors import UserError
from sim.user_code import import_user_object

_MAX_FEATURE_MAP_SIZE = 8  # Convolution blocks are added until the feature map is this small.


class CentredHead(nn.Linear):
    """A linear head that first subtracts `centre`, a buffer that is averaged like the weights.

    The weights start at zero, because a few rounds would not remove the noise of a random initialization.
    """

    centre: torch.Tensor

    def __init__(self, input_count: int, output_count: int) -> None:
        super().__init__(input_count, output_count)
        self.register_buffer("centre", torch.zeros(input_count))
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input - self.centre)


def build_uncentred_head(input_count: int, output_count: int) -> nn.Module:
    """Build a zero linear head without a centre or a bias, whose noise in private training would offset every logit."""
    head = nn.Linear(input_count, output_count, bias=False)
    nn.init.zeros_(head.weight)
    return head


def build_network(input_shape: tuple[int, ...], output_count: int, hidden_units: int, factory: str | None) -> nn.Module:
    """Build a network for an `input_shape` of (columns,) or (channels, height, width).

    `factory` names a custom network as module:factory. If `hidden_units` is 0, the network is a linear head.
    """
    if factory:
        return _build_custom_network(factory, input_shape, output_count)
    if not hidden_units:
        return CentredHead(input_shape[0], output_count)
    if len(input_shape) == 1:
        return nn.Sequential(*_build_dense_layers(input_shape[0], hidden_units, output_count))
    channels, height, width = input_shape
    blocks: list[nn.Module] = []
    while len(blocks) < 2 or max(height, width) > _MAX_FEATURE_MAP_SIZE:
        convolution = nn.Conv2d(channels, min(8 * 2 ** len(blocks), 64), kernel_size=5, padding=2)
        blocks.append(nn.Sequential(convolution, nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()))
        channels, height, width = convolution.out_channels, (height + 1) // 2, (width + 1) // 2
    dense_layers = _build_dense_layers(channels * height * width, hidden_units, output_count)
    network = nn.Sequential(*blocks, nn.Flatten(), *dense_layers)
    return network.to(memory_format=torch.channels_last)  # Twice as fast on a CPU.


def _build_dense_layers(input_count: int, hidden_units: int, output_count: int) -> list[nn.Module]:
    return [nn.Linear(input_count, hidden_units), nn.ReLU(), nn.Linear(hidden_units, output_count)]


def load_model_factory(name: str) -> Callable[[tuple[int, ...], int], nn.Module]:
    """Import `name`, given as module:factory, from the installed packages or the working directory."""
    return import_user_object(name, "--model", "module:factory, as in nets:build for the function build in ./nets.py")


def _build_custom_network(name: str, input_shape: tuple[int, ...], output_count: int) -> nn.Module:
    factory = load_model_factory(name)
    try:
        network = factory(input_shape, output_count)
        output_shape = tuple(network.eval()(torch.zeros(2, *input_shape)).shape)
    except Exception as error:  # The user's code may raise anything.
        raise UserError(
            f"--model {name} failed: {type(error).__name__}: {error}. Pass a function as module:factory, "
            f"where factory({input_shape}, {output_count}) returns a torch.nn.Module."
        ) from error
    if output_shape != (2, output_count):
        raise UserError(f"--model {name} must map 2 rows to shape (2, {output_count}), but returns {output_shape}.")
    return network
