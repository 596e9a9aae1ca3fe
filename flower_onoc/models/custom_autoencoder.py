"""A user's autoencoder as the class model. It is trained on the samples, and its error is the log of their MSE."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from flower_base.errors import RemoteSafeError
from flower_base.storage.store import Record
from flower_onoc.config import OnocConfig
from flower_onoc.custom_modules import (
    compute_module_digest,
    convert_rows,
    copy_module,
    format_batch_shape,
    get_state_tensors,
    run_module,
)
from flower_onoc.encoders.basic import Encoder, encode_with_cache
from flower_onoc.encoders.images import to_channels_first
from flower_onoc.models.holdout import MAX_TRAINING_SAMPLES, HoldoutStatistics, create_folds
from flower_onoc.models.network_training import INFERENCE_BATCH_SIZE, train_network, use_torch_seed
from flower_onoc.samples import Images, Samples

_WEIGHTS_PREFIX = "weights."  # Separates the names in a `state_dict` from those of the built-in decoders' arrays.
_MIN_SAMPLES_PER_EPOCH = 2048  # A smaller class is repeated, so that it gets enough optimizer steps.
_MIN_SQUARED_ERROR = 1e-30  # Keeps the logarithm finite.

type Inputs = Images | np.ndarray  # Images of one shape, or float32 rows.


def compute_autoencoder_fingerprint(build_module: Callable[[], nn.Module]) -> str:
    """Identify the architecture that `build_module` returns."""
    with use_torch_seed(0):
        return f"architecture {compute_module_digest(_build_network(build_module, 'cpu'), include_weights=False)}"


def _build_network(build_module: Callable[[], nn.Module], device: str) -> nn.Module:
    module: object = build_module()
    if not isinstance(module, nn.Module):
        raise RemoteSafeError(f"`autoencoder` must return a torch.nn.Module, but returned a {type(module).__name__}.")
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise RemoteSafeError("`autoencoder` returned a module without trainable parameters. Add or unfreeze a layer.")
    return copy_module(module, device)  # `build_module` may return the same layers for every class.


@dataclass(eq=False)
class CustomAutoencoderPipeline:
    """Trains one module from `build_module` per class, on the samples or on the features of `encoder`."""

    config: OnocConfig
    build_module: Callable[[], nn.Module]
    encoder: Encoder | None
    device: str

    def encode(self, data: Samples) -> Inputs:
        if self.encoder is not None:
            return encode_with_cache(self.encoder, data)
        if isinstance(data, Images):
            images = list(data.items)  # Lazy images are read once, and not in each epoch.
            if (shape_count := len({image.shape for image in images})) > 1:
                raise RemoteSafeError(
                    f"`autoencoder` takes images of one shape, but these have {shape_count} shapes. "
                    "Convert them to one size and colour mode."
                )
            return Images(images)
        rows = convert_rows(next(data.iter_batches()), "autoencoder")
        if not np.isfinite(rows).all():
            raise RemoteSafeError(
                "`autoencoder` takes finite float32 values, but the table has missing or larger ones. "
                "Impute them, or set `reference`."
            )
        return rows

    def fit(
        self, data: Samples, counts: np.ndarray, min_cluster_size: int, rng: np.random.Generator
    ) -> tuple[Record, HoldoutStatistics]:
        inputs = self.encode(data[rng.permutation(len(data))[:MAX_TRAINING_SAMPLES]])
        folds_by_size = create_folds(len(inputs), with_learning_curve=self.config.balance)
        if not folds_by_size:
            return self._train_model(inputs, np.arange(len(inputs)), rng), HoldoutStatistics(np.empty(0))
        # Training is slow, so each size uses one fold, and the last fold's model is kept instead of being retrained.
        mean_errors = []
        for (training_rows, holdout_rows), *_ in folds_by_size.values():
            model = self._train_model(inputs, training_rows, rng)
            errors = self.compute_errors(model, inputs[holdout_rows])
            mean_errors.append(errors.mean())
        if not self.config.balance:
            return model, HoldoutStatistics(np.sort(errors))
        return model, HoldoutStatistics(np.sort(errors), np.array(list(folds_by_size)), np.array(mean_errors))

    def _train_model(self, inputs: Inputs, training_rows: np.ndarray, rng: np.random.Generator) -> Record:
        epoch_rows = np.tile(training_rows, -(-_MIN_SAMPLES_PER_EPOCH // len(training_rows)))

        with use_torch_seed(int(rng.integers(2**63)), self.device), torch.enable_grad():
            network = _build_network(self.build_module, self.device).train()

            def compute_loss(rows: np.ndarray) -> Tensor:
                batch = self._to_tensor(inputs[rows])
                return F.mse_loss(_reconstruct_batch(network, batch), batch)

            losses = list(train_network(network, compute_loss, epoch_rows, self.config.max_epochs, rng))

        arrays = {_WEIGHTS_PREFIX + name: value.cpu().numpy() for name, value in get_state_tensors(network).items()}
        return Record({"losses": losses, "input-shape": format_batch_shape(self._to_tensor(inputs[:1]))}, arrays)

    @torch.no_grad()
    def compute_errors(self, model: Record, inputs: Inputs) -> np.ndarray:
        probe_shape = format_batch_shape(self._to_tensor(inputs[:1]))
        if probe_shape != model.meta["input-shape"]:
            raise RemoteSafeError(
                f"`autoencoder` was trained on shape {model.meta['input-shape']}, but the probes have shape "
                f"{probe_shape}. Convert them to the size and colour mode of the training samples."
            )
        batch_errors = []
        with use_torch_seed(0, self.device):  # A module that samples must give a retried request the same errors.
            network = self._load_network(model)
            for start in range(0, len(inputs), INFERENCE_BATCH_SIZE):
                batch = self._to_tensor(inputs[start : start + INFERENCE_BATCH_SIZE])
                residuals = (_reconstruct_batch(network, batch) - batch).double()
                batch_errors.append(residuals.square().flatten(1).mean(1))
        errors = torch.cat(batch_errors).clamp_min(_MIN_SQUARED_ERROR).log()
        if not errors.isfinite().all():
            raise RemoteSafeError("`autoencoder` returned NaN or infinity. Check the probes' range, and the module.")
        return errors.cpu().numpy()

    def _load_network(self, model: Record) -> nn.Module:
        """Create the network of a stored `model`, in evaluation mode. The handshake has verified its architecture."""
        network = _build_network(self.build_module, self.device)
        state = {name.removeprefix(_WEIGHTS_PREFIX): torch.tensor(array) for name, array in model.arrays.items()}
        network.load_state_dict(network.state_dict() | state)
        return network.eval()

    def _to_tensor(self, inputs: Inputs) -> Tensor:
        if isinstance(inputs, Images):
            return torch.cat([to_channels_first(batch, self.device) for batch in inputs.iter_batches()])
        return torch.tensor(inputs, device=self.device)


def _reconstruct_batch(network: nn.Module, batch: Tensor) -> Tensor:
    reconstructions = run_module(network, batch, "autoencoder")
    if reconstructions.shape != batch.shape:
        raise RemoteSafeError(
            f"`autoencoder` must return the shape of its input, {tuple(batch.shape)}, but returned "
            f"{tuple(reconstructions.shape)}. Change its last layers, for example with nn.Unflatten."
        )
    return reconstructions
