"""The paper's class model: scattering, channel selection, k-means, and a convolutional decoder."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from flower_base.storage.store import Record
from flower_onoc.config import OnocConfig
from flower_onoc.distortions import compute_l1_distortion, compute_threshold_distortion
from flower_onoc.encoders.basic import encode_with_cache
from flower_onoc.encoders.images import resize_images, to_channels_first, to_opponent_colours
from flower_onoc.encoders.scattering import Scattering
from flower_onoc.models.holdout import HoldoutStatistics, get_fold_size
from flower_onoc.models.network_training import INFERENCE_BATCH_SIZE, train_network, use_torch_seed
from flower_onoc.models.quantizer import compute_centroids, quantize
from flower_onoc.owner import Owner
from flower_onoc.samples import Images

_HIDDEN_UNITS = 128
_BOTTLENECK_UNITS = 16
_FIRST_CHANNELS = 16  # Of the convolutional layers.
_LATER_CHANNELS = 8


class ChannelFeatures(NamedTuple):
    """A batch of images, their scattering channel 0, and their channels from the paper's index i* on."""

    images: Tensor
    low_pass: Tensor
    kept_channels: Tensor

    def take(self, rows: slice | Tensor) -> ChannelFeatures:
        return ChannelFeatures(*(tensor[rows] for tensor in self))


class ChannelEncoder:
    """Computes the scattering transform, and keeps the channels that the decoder receives."""

    def __init__(self, config: OnocConfig, device: str) -> None:
        self.config = config
        self.device = device
        self.scattering = Scattering(config.scales, (config.image_size, config.image_size), config.angles).to(device)

    def __call__(self, data: Images) -> ChannelFeatures:
        batches = []
        for batch in data.iter_batches():
            images = resize_images(to_channels_first(batch, self.device), self.config.image_size)
            is_colour = self.config.colour == "full"
            images = images.expand(-1, 3, -1, -1) if is_colour else to_opponent_colours(images)[:, :1]
            maps = self.scattering(images)
            kept_channels = maps[:, :, self.config.kept_from :].flatten(1, 2)
            batches.append((images, maps[:, :, 0].clone(), kept_channels.clone()))
        return ChannelFeatures(*map(torch.cat, zip(*batches, strict=True)))


_get_channel_encoder = lru_cache(2)(ChannelEncoder)


class Autoencoder(nn.Module):
    """Replaces channel 0 by its nearest centroid, and decodes the image from it and the kept channels.

    The `state_dict` is stored, so the attribute names and the order of the layers are part of the stored format.
    `template` gives the shapes.
    """

    codebook: Tensor

    def __init__(self, template: ChannelFeatures, centroid_count: int) -> None:
        super().__init__()
        plane_count, image_size = template.images.shape[1:3]
        side = template.low_pass.shape[2]
        input_channels = plane_count + template.kept_channels.shape[1]
        channels = _FIRST_CHANNELS
        self.register_buffer("codebook", torch.zeros(centroid_count, *template.low_pass.shape[1:]))
        # Convolutions alone would learn to reconstruct any class. The fully connected bottleneck sees the whole
        # image, and has capacity only for the ways in which this class varies.
        layers: list[nn.Module] = [
            nn.BatchNorm2d(input_channels, momentum=None),
            nn.Flatten(),
            nn.Linear(input_channels * side**2, _HIDDEN_UNITS),
            nn.ReLU(),
            nn.Linear(_HIDDEN_UNITS, _BOTTLENECK_UNITS),
            nn.Linear(_BOTTLENECK_UNITS, _HIDDEN_UNITS),
            nn.ReLU(),
            nn.Linear(_HIDDEN_UNITS, channels * side**2),
            nn.Unflatten(1, (channels, side, side)),
            nn.BatchNorm2d(channels),
            nn.ReLU(),
        ]
        while 4 * side <= image_size:
            layers += [*_create_upsampling(channels, _LATER_CHANNELS), nn.BatchNorm2d(_LATER_CHANNELS), nn.ReLU()]
            side *= 2
            channels = _LATER_CHANNELS
        layers += _create_upsampling(channels, plane_count)
        if 2 * side != image_size:
            layers.append(nn.Upsample(image_size, mode="bilinear"))
        self.decoder = nn.Sequential(*layers)
        self.backdrop = nn.Parameter(torch.zeros(plane_count, image_size, image_size))  # A bias for each pixel.

    def compute_latent(self, features: ChannelFeatures) -> Tensor:
        """Concatenate the quantized channel 0 and the kept channels."""
        nearest = torch.cdist(features.low_pass.flatten(1), self.codebook.flatten(1)).argmin(1)
        return torch.cat([self.codebook[nearest], features.kept_channels], 1)

    def forward(self, features: ChannelFeatures) -> Tensor:
        return (self.decoder(self.compute_latent(features)) + self.backdrop).sigmoid()


def _create_upsampling(input_channels: int, output_channels: int) -> list[nn.Module]:
    """Create the layers that double an image's height and width."""
    return [nn.Conv2d(input_channels, 4 * output_channels, 3, padding=1), nn.PixelShuffle(2)]


def has_converged(losses: Sequence[float], stop_loss: float) -> bool:
    """Apply the paper's stopping rule: the loss is at most `stop_loss`, and varied by under 10% over ten epochs."""
    recent = losses[-10:]
    if len(recent) < 10 or recent[-1] > stop_loss:
        return False
    return max(recent) - min(recent) < 0.1 * max(recent)


class AutoencoderPipeline:
    """Trains a class's decoder under the l1 loss (equation 10 of the paper)."""

    def __init__(self, config: OnocConfig, owner: Owner) -> None:
        self.config = config
        self.owner = owner
        self.encoder = _get_channel_encoder(config, owner.device)
        threshold_distortion = partial(compute_threshold_distortion, t=config.threshold)
        default_distortion = compute_l1_distortion if config.distortion == "l1" else threshold_distortion
        self.distortion = owner.distortion or default_distortion

    def encode(self, data: Images) -> ChannelFeatures:
        return encode_with_cache(self.encoder, data)

    def fit(
        self, data: Images, counts: np.ndarray, min_cluster_size: int, rng: np.random.Generator
    ) -> tuple[Record, HoldoutStatistics]:
        features = self.encoder(data[rng.permutation(len(data))])
        # Retraining on all samples would double the cost, so few are held out, and the model never sees those.
        holdout_size = min(get_fold_size(len(data)) // 4, len(data) - min_cluster_size)
        training = features.take(slice(holdout_size, None))
        low_pass = training.low_pass.flatten(1).cpu().numpy()
        max_clusters = self.owner.limit_cluster_count(self.config.centroids, len(low_pass))
        clusters = quantize(low_pass, max_clusters, min_cluster_size, rng, self.owner.quantizer)
        with use_torch_seed(int(rng.integers(2**63))):
            network = Autoencoder(training, clusters.max() + 1)
        network.codebook.copy_(torch.tensor(compute_centroids(low_pass, clusters)).view_as(network.codebook))
        # From a grey initial output, the l1 loss saturates the sigmoid at a black image. So start at the mean image.
        network.backdrop.data = training.images.mean(0).logit(0.05).cpu()
        losses = self._train_network(network.to(self.owner.device), training, rng)
        model = Record({"losses": losses}, {name: value.cpu().numpy() for name, value in network.state_dict().items()})
        errors = self.compute_errors(model, features.take(slice(holdout_size))) if holdout_size else np.empty(0)
        return model, HoldoutStatistics(np.sort(errors))

    def _train_network(self, network: Autoencoder, features: ChannelFeatures, rng: np.random.Generator) -> list[float]:
        """Train `network` in place, and return the mean loss of each epoch."""

        def compute_loss(rows: np.ndarray) -> Tensor:
            batch = features.take(torch.from_numpy(rows))
            return compute_l1_distortion(batch.images, network(batch)).mean()

        losses = []
        for loss in train_network(network, compute_loss, np.arange(len(features.images)), self.config.max_epochs, rng):
            losses.append(loss)
            if has_converged(losses, self.config.stop_loss):
                break
        return losses

    def load_network(self, model: Record, template: ChannelFeatures) -> Autoencoder:
        """Create the network of a stored `model`, in evaluation mode."""
        with torch.device("meta"):
            network = Autoencoder(template, len(model.arrays["codebook"]))
        state = {name: torch.tensor(array, device=self.owner.device) for name, array in model.arrays.items()}
        network.load_state_dict(state, assign=True)
        return network.eval()

    @torch.no_grad()
    def reconstruct(self, model: Record, features: ChannelFeatures) -> Tensor:
        network = self.load_network(model, features)
        starts = range(0, len(features.images), INFERENCE_BATCH_SIZE)
        return torch.cat([network(features.take(slice(start, start + INFERENCE_BATCH_SIZE))) for start in starts])

    @torch.no_grad()
    def compute_errors(self, model: Record, features: ChannelFeatures) -> np.ndarray:
        images = features.images.split(INFERENCE_BATCH_SIZE)
        reconstructions = self.reconstruct(model, features).split(INFERENCE_BATCH_SIZE)
        return torch.cat(list(map(self.distortion, images, reconstructions, strict=True))).cpu().numpy()
