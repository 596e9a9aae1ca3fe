"""Pretrained `transformers` image models as encoders. Weights come only from safetensors, and no remote code runs."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors import SafetensorError
from torch import Tensor
from torch.nn import functional as F

from flower_base.crypto.keys import compute_digest, compute_stream_digest
from flower_base.errors import RemoteSafeError, UserError, import_optional_dependency
from flower_onoc.encoders.basic import Encoder
from flower_onoc.encoders.images import resize_images, to_channels_first
from flower_onoc.samples import Images

# The settings of each preprocessing step, by the flag that enables it. The fingerprint covers only these, so that a
# release of `transformers` that adds a setting does not invalidate stored models.
_PROCESSOR_SETTINGS = {
    "do_resize": ("size", "resample", "crop_pct", "max_num_patches"),
    "do_center_crop": ("crop_size",),
    "do_rescale": ("rescale_factor",),
    "do_normalize": ("image_mean", "image_std"),
    "do_flip_channel_order": (),
}
_FORMAT_1_NAME = re.compile("pretrained [0-9a-f]{16}")
_CPU_BATCH_SIZE = 8
_CUDA_BATCH_SIZE = 256


def get_pretrained_encoder(source: str, device: str, stored_name: str = "") -> Encoder:
    """Return the encoder of the model `source`, in the variant that `stored_name` identifies, if given."""
    source = str(Path(source).expanduser()) if source.startswith("~") else source
    encoder_type = Format1PretrainedEncoder if _FORMAT_1_NAME.fullmatch(stored_name) else PretrainedEncoder
    return _get_cached_encoder(encoder_type, source, device)


# All nodes of a process share one encoder, so that `encode_with_cache` encodes each probe once.
@lru_cache(1)
def _get_cached_encoder(encoder_type: Any, source: str, device: str) -> Encoder:
    return encoder_type(source, device)


class PretrainedEncoder:
    """Encodes images with a model's own preprocessing and pooling, to vectors of unit norm."""

    def __init__(self, source: str, device: str) -> None:
        self.device = device
        with _translate_load_errors(source) as transformers:
            # Some releases hide the top-level name unless torchvision is installed.
            from transformers.models.auto.image_processing_auto import AutoImageProcessor

            # With the default backend, nodes with and without torchvision would resize differently.
            self.processor = AutoImageProcessor.from_pretrained(source, backend="pil", trust_remote_code=False)
            self.model, missing_weights = _load_model(transformers, source)
            _remove_untrained_layers(self.model, missing_weights)
            self.name = f"pretrained {self._compute_fingerprint(missing_weights)} with its own processor"
            if self.model.config.model_type == "vit_mae":
                self.model.config.mask_ratio = 0.0
            self.model.to(device)
            self(Images([np.zeros((32, 32), np.uint8)]))  # A model that needs other inputs fails before the job.

    def _compute_fingerprint(self, missing_weights: set[str]) -> str:
        """Hash the preprocessing and the weights, independently of their order and names."""
        digests = [
            compute_digest(tensor.numpy().tobytes())
            for name, tensor in self.model.state_dict().items()
            if name not in missing_weights and tensor.is_floating_point()
        ]
        settings = json.loads(self.processor.to_json_string())
        steps = {
            flag: [settings.get(key) for key in keys]
            for flag, keys in _PROCESSOR_SETTINGS.items()
            if settings.get(flag)
        }
        return compute_stream_digest([*sorted(digests), json.dumps(steps, sort_keys=True).encode()]).hex()[:16]

    @torch.no_grad()
    def __call__(self, data: Images) -> np.ndarray:
        features = []
        for images in _split_into_batches(data, self.device):
            inputs = (self.processor(_to_rgb_image(image), return_tensors="pt") for image in images.items)
            # A processor that neither crops nor stretches gives images of several shapes.
            for _, group in groupby(inputs, lambda item: item["pixel_values"].shape):
                items = list(group)
                batch = {key: torch.cat([item[key] for item in items]).to(self.device) for key in items[0]}
                features.append(F.normalize(self._compute_pooled_output(batch).flatten(1)).cpu())
        return torch.cat(features).numpy()

    def _compute_pooled_output(self, batch: Mapping[str, Tensor]) -> Tensor:
        model = self.model
        if model.config.model_type == "vit_mae":  # It shuffles its patches by `noise`, which is random by default.
            order = torch.arange(model.embeddings.patch_embeddings.num_patches, device=self.device)
            batch = {**batch, "noise": order.expand(len(batch["pixel_values"]), -1)}
        # A model of images and text, such as CLIP, has a separate method for images.
        output = getattr(model, "get_image_features", model)(**batch)
        if (pooled := getattr(output, "pooler_output", None)) is not None:
            return pooled
        hidden_state = output.last_hidden_state
        if hidden_state.ndim == 4:
            return hidden_state.mean((2, 3))
        has_class_token = any("cls_token" in name for name, _ in model.named_parameters())
        return hidden_state[:, 0] if has_class_token else hidden_state.mean(1)


class Format1PretrainedEncoder:
    """The encoder of models in format 1: stretches the image to a square, and takes the first token or the mean map.

    Those models cannot be migrated to other features, so neither the features nor the name may change.
    """

    def __init__(self, source: str, device: str) -> None:
        with _translate_load_errors(source) as transformers:
            self.model, _ = _load_model(transformers, source)
            settings, _ = transformers.ImageProcessingMixin.get_image_processor_dict(source)
        weights = (tensor.numpy().tobytes() for tensor in self.model.state_dict().values())
        self.name = f"pretrained {compute_stream_digest(weights).hex()[:16]}"
        self.model.to(device)
        self.device = device
        size = settings.get("crop_size") or settings.get("size") or 224
        self.size = int(min(size.values()) if isinstance(size, dict) else size)
        self.mean = torch.tensor(settings.get("image_mean", 0.5), device=device).reshape(-1, 1, 1)
        self.std = torch.tensor(settings.get("image_std", 0.5), device=device).reshape(-1, 1, 1)

    @torch.no_grad()
    def __call__(self, data: Images) -> np.ndarray:
        features = []
        for images in _split_into_batches(data, self.device):
            tensors = (to_channels_first(batch, self.device) for batch in images.iter_batches())
            x = torch.cat([resize_images(tensor, self.size).expand(-1, 3, -1, -1) for tensor in tensors])
            hidden_state = self.model(pixel_values=(x - self.mean) / self.std).last_hidden_state
            pooled = hidden_state.mean((2, 3)) if hidden_state.ndim == 4 else hidden_state[:, 0]
            features.append(F.normalize(pooled).cpu())
        return torch.cat(features).numpy()


@contextmanager
def _translate_load_errors(source: str) -> Iterator[Any]:
    """Yield the `transformers` module, and convert the errors of loading `source` to a `UserError`."""
    transformers = import_optional_dependency("transformers", "pretrained")
    try:
        yield transformers
    except (OSError, ValueError, TypeError, AttributeError, ImportError, RuntimeError, SafetensorError) as error:
        raise UserError(
            f"Cannot load the encoder {source!r}. Set `encoder` to the name or directory of an image model "
            f"with safetensors weights, such as facebook/dinov2-small. {error}"
        ) from None


def _load_model(transformers: Any, source: str) -> tuple[Any, set[str]]:
    """Return the model without its head, and the names of the weights that the checkpoint lacks."""
    model, loading_info = transformers.AutoModel.from_pretrained(
        source, use_safetensors=True, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
    )
    return model.eval(), set(loading_info["missing_keys"])


def _remove_untrained_layers(model: Any, missing_weights: set[str]) -> None:
    """Remove an untrained pooler, and reject other `missing_weights`, which would be random in each process."""
    if any(name.startswith("pooler.") for name in missing_weights):
        model.pooler = None  # A ViT classifier has no pooler, and uses the class token.
    unused_suffixes = ("mask_token", "num_batches_tracked")
    required = sorted(name for name in missing_weights & set(model.state_dict()) if not name.endswith(unused_suffixes))
    if required:
        raise ValueError(f"The checkpoint lacks {len(required)} weights, such as {required[0]}.")


def _split_into_batches(data: Images, device: str) -> Iterator[Images]:
    if not isinstance(data, Images):
        raise RemoteSafeError("A pretrained encoder takes images, not a table. Remove `encoder`.")
    batch_size = _CPU_BATCH_SIZE if device == "cpu" else _CUDA_BATCH_SIZE
    return (data[start : start + batch_size] for start in range(0, len(data), batch_size))


def _to_rgb_image(image: np.ndarray) -> Image.Image:
    """Convert to 8-bit RGB, which processors expect."""
    pixels = image if image.dtype == np.uint8 else (image * 255).round().astype(np.uint8)
    return Image.fromarray(pixels).convert("RGB")
