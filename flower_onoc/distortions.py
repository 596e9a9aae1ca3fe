"""The paper's distortion measures. Each maps two batches of shape (N, C, H, W) to one error per image."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.nn import functional as F

from flower_base.errors import UserError, import_optional_dependency

VGG_REPOSITORY = "timm/vgg16.tv_in1k"
# The indices in `features` of VGG16's convolutions up to relu3_3. None is a max pooling.
_VGG_LAYERS = (0, 2, None, 5, 7, None, 10, 12, 14)
_IMAGENET_MEAN_AND_STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def compute_l1_distortion(images: Tensor, reconstructions: Tensor) -> Tensor:
    """Compute the mean absolute error of each image."""
    return (images - reconstructions).abs().flatten(1).mean(1)


def compute_threshold_distortion(images: Tensor, reconstructions: Tensor, t: float) -> Tensor:
    """Compute d_t, the number of pixels whose error is at least `t`. Half the l1 distortion breaks ties."""
    pixel_counts = ((images - reconstructions).abs() >= t).flatten(1).sum(1)
    return pixel_counts + compute_l1_distortion(images, reconstructions).double() / 2


class Vgg:
    """The distortion d_VGG: the mean absolute difference of VGG16's features at relu3_3.

    Parameters
    ----------
    weights : str or Path, optional
        A safetensors file of torchvision's VGG16. By default it is downloaded, which needs the `pretrained` extra.
    """

    def __init__(self, weights: str | Path | None = None) -> None:
        if weights is None:
            hub = import_optional_dependency("huggingface_hub", "pretrained")
            weights = hub.hf_hub_download(VGG_REPOSITORY, "model.safetensors")
        try:
            with safe_open(str(weights), "pt") as file:
                self._parameters = {
                    index: [file.get_tensor(f"features.{index}.{name}") for name in ("weight", "bias")]
                    for index in _VGG_LAYERS
                    if index is not None
                }
        except SafetensorError as error:
            raise UserError(f"`weights` must be a safetensors file of VGG16, but {weights} is not: {error}") from None

    def __call__(self, images: Tensor, reconstructions: Tensor) -> Tensor:
        """Compute the distortion of each grey or colour image."""
        return compute_l1_distortion(self._extract_features(images), self._extract_features(reconstructions))

    def _extract_features(self, images: Tensor) -> Tensor:
        mean, std = _IMAGENET_MEAN_AND_STD.to(images.device)
        x = (images - mean) / std
        for index in _VGG_LAYERS:
            if index is None:
                x = F.max_pool2d(x, 2)
            else:
                weight, bias = (parameter.to(x.device) for parameter in self._parameters[index])
                x = F.conv2d(x, weight, bias, padding=1).relu_()
        return x
