"""The model of one class, and its stored form: the record `onoc-class-HASH.TAG`.

The names of each decoder's arrays are part of the stored format:

subspace, kernel
    `mean` (D,), `basis` (D, R), `variances` (R,), `codebook` (K, R) and `form-errors`. A large class adds `within`
    (R, R), and features of unbounded norm add the outlier bounds `low` and `high` (D,). Whitened and private models,
    and kernel models from format 4, add the scalar `noise`. A private model has no `codebook`.
mixture
    `centre`, `scale`, `low`, `high`, `gaps`, `wild` and `zeros`, each (D,). For each level L: `L.centres`, `L.noise`,
    `L.factors`, `L.shares`, and `L.textI` for the categorical column I.
convolutional
    The `state_dict` of `Autoencoder`.
a custom autoencoder
    `weights.NAME`, for each tensor NAME in its `state_dict`.
"""

import math
from typing import NamedTuple

import numpy as np
from pydantic import ConfigDict, Field, InstanceOf

from flower_base.errors import RemoteSafeError
from flower_base.files.dicom import DicomScale
from flower_base.files.schema import ColumnFormat, Schema
from flower_base.storage.store import Record, StoredSchema
from flower_onoc.config import OnocConfig, Whitening
from flower_onoc.messages import AUTOENCODER_KEY, DECODER_KEY, ENCODER_KEY, FeatureScale, Label, uses_scattering
from flower_onoc.models.holdout import HoldoutStatistics
from flower_onoc.models.quadratic_form import KERNEL_PRIOR_WEIGHT, NOISE_KEY
from flower_onoc.models.subspace_decoders import bound_kernel_noise
from flower_onoc.outliers import OutlierBounds
from flower_onoc.owner import Arrays
from flower_onoc.samples import ColumnTypes, Table

_HOLDOUT_PREFIX = "held-out."  # Marks the arrays of the `HoldoutStatistics`. All other arrays are the decoder's.
_MIN_SQUARED_RADIUS = 1e-60  # Keeps the logarithm finite if all features are zero.


class _OffsetWeights(NamedTuple):
    size: float  # Of the correction for class size, whose learning curve is measured on plaintext errors.
    diversity: float  # Of the mean held-out error.


# By whitening, and by whether the probes are encrypted. The quadratic form alone gains more from a large class.
_OFFSET_WEIGHTS = {
    ("none", False): _OffsetWeights(1.0, 0.0),
    ("none", True): _OffsetWeights(1.0, 0.1),
    ("v1", False): _OffsetWeights(0.875, 0.05),
    ("v1", True): _OffsetWeights(1.2, 0.1),
}
_PRIVATE_OFFSET_WEIGHTS = _OffsetWeights(1.0, 0.05)


def migrate_arrays(arrays: Arrays, decoder: str) -> None:
    """Add to the `arrays` of a built-in `decoder` what format 1 did not store, without changing any error."""
    if decoder == "subspace" and "variances" not in arrays:
        # The cluster sizes were not stored either, so all centroids have the same weight.
        arrays["variances"] = np.square(arrays["codebook"]).mean(axis=0)
    if decoder == "mixture" and "low" not in arrays:
        infinity = np.full(len(arrays["centre"]), np.inf)
        arrays |= OutlierBounds(-infinity, infinity).to_arrays() | {"wild": np.zeros(len(infinity))}


class ClassModel(StoredSchema):
    """The fitted model of one class, and everything that it was fitted with. It contains no sample."""

    model_config = ConfigDict(frozen=True)

    label: Label = Field(alias="label")
    size: int = Field(alias="size")
    component_fingerprints: dict[str, str] = Field(alias="parts")
    columns: ColumnTypes | None = Field(alias="columns")
    config: OnocConfig = Field(alias="config")  # Stored by keyword. These are public names, which cannot change.
    fitted: InstanceOf[Record] = Field(alias="fitted", exclude=True)  # The parameters that the pipeline fitted.
    holdout: InstanceOf[HoldoutStatistics] = Field(alias="holdout", exclude=True)  # Stored as arrays only.
    missing_rates: list[float] = Field(alias="unread")
    """For each column of a table, the fraction of training cells that were empty or a rare category."""
    column_formats: Schema = Field(alias="readings", exclude=True)  # Empty unless the columns came from a file.
    dicom_scale: DicomScale = Field("absolute", alias="dicom-scale")
    table_digests: tuple[str, str] | None = Field(None, alias="table-digests")
    """Digests of the training table's columns, as a set and in the order of their names. None for images."""
    noise_scale: float | None = Field(None, alias="noise-scale")
    """Of the Gaussian mechanism, if the model has differential privacy. `size` is then noisy."""

    @property
    def effective_size(self) -> int:
        """The size on the axis of the learning curve. A private model improves with size over noise scale."""
        return math.ceil(self.size / (self.noise_scale or 1))

    @property
    def probe_schema(self) -> Schema:
        """The format of every column, for parsing a table of probes."""
        columns = self.columns or {}
        types_only = {name: ColumnFormat.model_validate({"kind": type_}) for name, type_ in columns.items()}
        return types_only | self.column_formats

    @property
    def scattering_config(self) -> OnocConfig | None:
        """The settings, if the features come from the scattering encoder."""
        return self.config if uses_scattering(self.columns, self.component_fingerprints) else None

    @property
    def has_quadratic_form(self) -> bool:
        """Whether the model has a built-in subspace, as encrypted probes require."""
        return DECODER_KEY not in self.component_fingerprints and "basis" in self.fitted.arrays

    @property
    def has_bounded_kernel(self) -> bool:
        """Whether this is a kernel model with a stored noise variance, which those of format 3 lack."""
        return self.config.decoder == "kernel" and NOISE_KEY in self.fitted.arrays

    def bound_kernel(self) -> ClassModel:
        """Return a kernel model of format 3 with the noise variance of a new one. Any other model is unchanged."""
        if self.config.decoder != "kernel" or self.has_bounded_kernel:
            return self
        return self.model_copy(update={"fitted": Record(self.fitted.meta, bound_kernel_noise(self.fitted.arrays))})

    def compute_offset(self, common_size: int, *, is_encrypted: bool) -> float:
        """Return the term to add to log errors: a prior for the kernel decoder, else a correction for class size.

        A subspace model also subtracts a share of its mean held-out error, since a diverse class has high errors.
        """
        offset = self.holdout.compute_size_offset(self.effective_size, common_size) if self.config.balance else 0.0
        if self.config.decoder == "kernel":
            return offset - KERNEL_PRIOR_WEIGHT * math.log(self.size / common_size)
        if not self.has_quadratic_form or not len(self.holdout.errors):
            return offset
        weights = _PRIVATE_OFFSET_WEIGHTS if self.noise_scale else _OFFSET_WEIGHTS[self.config.whitening, is_encrypted]
        offset *= weights.size
        return offset - weights.diversity * (float(self.holdout.errors.mean()) + offset)

    def to_record(self) -> Record:
        column_formats = {name: column.model_dump(exclude_none=True) for name, column in self.column_formats.items()}
        absent_fields = ClassModel.model_fields.keys() - self.model_fields_set  # Those that an older record lacks.
        meta = self.model_dump(exclude=absent_fields) | {"fitted": self.fitted.meta, "readings": column_formats}
        if self.config.whitening == "none":
            del meta["config"]["whitening"]
        return Record(meta, self.fitted.arrays | self.holdout.to_arrays(_HOLDOUT_PREFIX))

    @classmethod
    def from_record(cls, record: Record) -> ClassModel:
        """Deserialize a `record` of any format."""
        try:
            # Format 1 has no column formats, and no missing rates. A rate of 1 disables the drift test.
            fields = {"unread": [1.0] * len(record.meta["columns"] or ()), "readings": {}} | record.meta
            fields["config"] = {"whitening": "none"} | record.meta["config"]
            arrays = {name: array for name, array in record.arrays.items() if not name.startswith(_HOLDOUT_PREFIX)}
            holdout = HoldoutStatistics.from_arrays(record.arrays, _HOLDOUT_PREFIX)
            model = cls.model_validate(fields | {"fitted": Record(record.meta["fitted"], arrays), "holdout": holdout})
            if model.component_fingerprints.keys().isdisjoint({DECODER_KEY, AUTOENCODER_KEY}):
                has_custom_encoder = ENCODER_KEY in model.component_fingerprints
                decoder = model.config.resolve_decoder(model.columns is not None, has_custom_encoder)
                migrate_arrays(model.fitted.arrays, decoder)
            return model
        except (KeyError, ValueError) as error:
            raise RemoteSafeError(
                "A stored model was written by an incompatible version. Install that version, or fit the model again."
            ) from error


def are_private(models: list[ClassModel]) -> bool:
    """Test whether there are `models`, and all have differential privacy."""
    return bool(models) and all(model.noise_scale for model in models)


def get_stored_whitening(models: list[ClassModel]) -> Whitening:
    """Return the whitening that new models need in order to join `models`, or "auto" if those had no choice."""
    config = models[0].scattering_config if models else None
    return config.whitening if config and config.supports_whitening else "auto"


def find_missing_cells(table: Table, fitted_models: list[Record]) -> np.ndarray:
    """Return a (rows, columns) mask of the cells that are empty, or a category that none of `fitted_models` knows."""
    categories_by_model = [fitted.meta.get("categories", []) for fitted in fitted_models]
    if not all(categories_by_model):  # A model of an encoder's features stores no categories.
        return table.find_missing_cells()
    return table.find_missing_cells([set().union(*column) for column in zip(*categories_by_model, strict=True)])


def compute_feature_scale(models: list[ClassModel]) -> FeatureScale | None:
    """Return the scale of `models`, coarsely rounded to limit disclosure, or None unless all are quadratic forms."""
    if not models or not all(model.has_quadratic_form for model in models):
        return None
    median_errors = []
    squared_norms = []
    for model in models:
        arrays = model.fitted.arrays
        median_error = math.exp(np.median(model.holdout.errors)) if model.holdout.errors.size else 0
        median_errors.append(median_error)
        squared_norms.append(np.square(arrays["mean"], dtype=float).sum() + arrays["variances"].sum() + median_error)
    # Round the radius up to a quarter of an octave, and the error down to a power of two.
    radius = 2 ** (math.ceil(2 * math.log2(max(*squared_norms, _MIN_SQUARED_RADIUS))) / 4)
    min_error = min(filter(None, median_errors), default=radius**2)
    return FeatureScale(radius=radius, min_error=2 ** math.floor(math.log2(min_error)))
