"""The features that baselines share with ON-OC: its image encoder, or scaled columns and random Fourier features."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from flower_base.crypto.gaussian_mechanism import compute_noise_scale
from flower_base.errors import UserError
from flower_base.settings import Settings
from flower_dmlp.preprocessing.feature_encoder import FeatureEncoder
from flower_dmlp.rows import MAX_SAMPLE_ROWS, split_into_batches, subsample_evenly
from flower_onoc.config import Whitening
from flower_onoc.encoders.factory import create_custom_encoder, select_encoder
from flower_onoc.limits import DEFAULT_DELTA
from flower_onoc.samples import Table, to_samples
from sim.datasets.dataset import Dataset, Indices, InputData, take_rows
from sim.methods.onoc import SimulatedOnocConfig, describe_encoder, get_whitening

_ONOC_FIELDS: dict[str, Any] = SimulatedOnocConfig.model_fields
_BATCH_SIZE = 2048
_DEFAULT_FREQUENCY_COUNT = 2048

Transform = Callable[[InputData], np.ndarray]


class EncoderConfig(Settings):
    """The settings of ON-OC's encoder, shared so that one `--set` applies to ON-OC and to its baselines."""

    encoder: str | None = _ONOC_FIELDS["encoder"]
    reference: str | None = _ONOC_FIELDS["reference"]
    device: str = _ONOC_FIELDS["device"]
    image_size: int = _ONOC_FIELDS["image_size"]
    scales: int = _ONOC_FIELDS["scales"]
    angles: int = _ONOC_FIELDS["angles"]
    colour: Literal["none", "coarse", "full"] = _ONOC_FIELDS["colour"]
    whitening: Whitening = _ONOC_FIELDS["whitening"]

    @model_validator(mode="after")
    def _validate_for_onoc(self) -> Self:
        self.to_onoc_config().to_owner()
        return self

    def to_onoc_config(self) -> SimulatedOnocConfig:
        """Return ON-OC's default settings, with this encoder."""
        return SimulatedOnocConfig.parse(self.model_dump(include=set(EncoderConfig.model_fields)))


class FeatureConfig(EncoderConfig):
    """The settings of a method that trains on the shared features.

    To give a `simple_method` its own settings, subclass it and add pydantic fields. `--set` and `--sweep` accept them.
    """

    preset: Literal["default"] = Field("default", description="The only preset.")
    seed: int = Field(0, ge=0, lt=2**63, description="Seed of the partition and of all sampling.")
    waves: int | None = Field(
        None,
        ge=0,
        le=2**14,
        description="Tables: number of random Fourier frequencies, each with a sine and a cosine feature. "
        f"By default {_DEFAULT_FREQUENCY_COUNT:,}, or the number of training rows if that is smaller.",
    )
    kernel_width: float = Field(
        1.0, gt=0, description="Tables: width of the approximated Gaussian kernel, in standard deviations of the rows."
    )


class PrivateFeatureConfig(FeatureConfig):
    """The settings of a differentially private baseline on the shared features."""

    epsilon: float = Field(3.0, gt=0, le=1000, description="The ε of all rounds, for one added or removed sample.")
    delta: float = Field(DEFAULT_DELTA, gt=0, lt=1, description="The δ of all rounds.")

    def compute_noise_multiplier(self, round_count: int) -> float:
        """Return the noise's standard deviation per unit of L2 sensitivity, for each of `round_count` releases."""
        return compute_noise_scale(self.epsilon, self.delta) * math.sqrt(round_count)


def get_kernel_width_candidates(dataset: Dataset) -> list[dict[str, Any]]:
    """Return the tuning candidates of the features. A comparison adds those of images to every baseline."""
    return [{"kernel-width": width} for width in (1.0, 0.5, 0.25)] if dataset.is_table else [{}]


class SharedFeatures:
    """The features of a dataset. Each row is encoded at most once, on first access."""

    def __init__(self, dataset: Dataset, config: FeatureConfig) -> None:
        self.dataset = dataset
        onoc_config = config.to_onoc_config()
        self.description = describe_encoder(onoc_config, dataset)
        if dataset.is_table and config.encoder is not None:
            raise UserError(f"`encoder` applies only to images, but {dataset.name} is a table. Remove it.")
        if not dataset.is_table and config.reference is not None:
            raise UserError(f"`reference` applies only to tables, but {dataset.name} has images. Remove it.")
        custom_encoder = create_custom_encoder(onoc_config.to_owner(), None)
        if dataset.is_table:
            default_count = min(_DEFAULT_FREQUENCY_COUNT, len(dataset.y_train))
            frequency_count = default_count if config.waves is None else config.waves
            scale_columns, sample = _fit_column_scaler(dataset, custom_encoder)
            self._encode = _add_fourier_features(scale_columns, sample, frequency_count, config.kernel_width)
            if not custom_encoder:
                self.description = "columns scaled by all training rows"
            if frequency_count:
                self.description += f", and {2 * frequency_count:,} random Fourier features"
        else:
            encoder = select_encoder(onoc_config, custom_encoder, dataset.is_table, config.device)
            self._encode = lambda x: encoder(to_samples(x))
        self._encoded_mask = np.zeros(len(dataset.y_train), bool)

    @cached_property
    def feature_count(self) -> int:
        return int(self._encode(take_rows(self.dataset.x_test, np.arange(1))).shape[1])

    @cached_property
    def _train_features(self) -> np.ndarray:
        # The operating system allocates memory only for the rows that are written.
        return np.empty((len(self._encoded_mask), self.feature_count), np.float32)

    def get_train_features(self, rows: Indices) -> np.ndarray:
        new_rows = rows[~self._encoded_mask[rows]]
        for batch in split_into_batches(len(new_rows), _BATCH_SIZE):
            self._train_features[new_rows[batch]] = self._encode(take_rows(self.dataset.x_train, new_rows[batch]))
        self._encoded_mask[new_rows] = True
        return self._train_features[rows]

    @cached_property
    def test_features(self) -> np.ndarray:
        rows = np.arange(len(self.dataset.y_test))
        batches = split_into_batches(len(rows), _BATCH_SIZE)
        return np.concatenate([self._encode(take_rows(self.dataset.x_test, rows[batch])) for batch in batches])


@dataclass(frozen=True)
class FeatureView:
    """A lazy view of the features of some training rows, so that no node keeps a copy. Indexing returns an array."""

    features: SharedFeatures
    rows: Indices

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.features.feature_count

    def __getitem__(self, rows: Indices | slice) -> np.ndarray:
        return self.features.get_train_features(self.rows[rows])


# Has the features of at most one dataset and encoder, by whitening, because tuning alternates between those.
_feature_cache: dict[tuple[str, Whitening], SharedFeatures] = {}


def get_shared_features(dataset: Dataset, config: FeatureConfig) -> SharedFeatures:
    """Return the features of `dataset`, cached across the nodes and runs of a process as they are slow and large."""
    onoc_config = config.to_onoc_config()
    custom_encoder = create_custom_encoder(onoc_config.to_owner(), None)
    content_name = custom_encoder.name if custom_encoder else None
    fourier_settings = (config.waves, config.kernel_width) if dataset.is_table else None
    encoder_key = repr((onoc_config.model_dump(exclude={"whitening"}), content_name, fourier_settings))
    if any(key != encoder_key or cached.dataset is not dataset for (key, _), cached in _feature_cache.items()):
        _feature_cache.clear()
    key = encoder_key, get_whitening(onoc_config, dataset)
    if key not in _feature_cache:
        _feature_cache[key] = SharedFeatures(dataset, config)
    return _feature_cache[key]


def _fit_column_scaler(dataset: Dataset, reference_encoder: Any) -> tuple[Transform, np.ndarray]:
    """Return a transform that scales a table's columns, and a scaled sample of the rows that it was fitted to."""
    if reference_encoder:
        columns = Table.from_array_like(_to_dense(take_rows(dataset.x_test, np.arange(1)))).columns
        sample = reference_encoder(Table.from_array_like(reference_encoder.reference, columns))
        return lambda x: reference_encoder(to_samples(x, columns)), sample
    encoder, encoded_rows = FeatureEncoder.fit(dataset.x_train, "robust")
    sample = encoded_rows[subsample_evenly(np.arange(encoded_rows.shape[0]), MAX_SAMPLE_ROWS)]
    return lambda x: _to_dense(encoder.transform(x)), _to_dense(sample)


def _add_fourier_features(
    scale_columns: Transform, sample: np.ndarray, frequency_count: int, kernel_width: float
) -> Transform:
    """Return the transform z = [u, cos(u G / w) / √n, sin(u G / w) / √n], for columns u of total variance 1.

    G is standard normal with n = `frequency_count` columns, and w is `kernel_width`. Inner products of the Fourier
    features then approximate exp(-|u - u'|² / 2w²) (Rahimi and Recht, 2007).
    """
    total_std = float(sample.var(axis=0).sum()) ** 0.5 or 1.0
    frequencies = np.random.default_rng(0).standard_normal((sample.shape[1], frequency_count), np.float32)
    norm = max(frequency_count, 1) ** 0.5

    def transform(x: InputData) -> np.ndarray:
        scaled = scale_columns(x) / total_std
        phases = scaled @ frequencies / kernel_width
        return np.hstack([scaled, np.cos(phases) / norm, np.sin(phases) / norm])

    return transform


def _to_dense(x: InputData) -> InputData:
    return x.toarray() if hasattr(x, "toarray") else x
