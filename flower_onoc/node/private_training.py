"""A node's training with differential privacy: what it refuses, what it charges, and what it stores.

Only class names and a table's column names are read from the data without noise.
"""

import logging
from dataclasses import dataclass

from flower_base.crypto.gaussian_mechanism import compute_noise_scale
from flower_base.errors import RemoteSafeError
from flower_base.node.runtime import use_single_blas_thread
from flower_base.storage.store import Record, Store
from flower_onoc.config import OnocConfig
from flower_onoc.encoders.basic import ReferenceEncoder
from flower_onoc.encoders.factory import create_custom_encoder, select_encoder
from flower_onoc.models.private_statistics import PrivateStatistics
from flower_onoc.models.private_subspace import compute_min_size, fit_private_subspace
from flower_onoc.node.components import get_component_fingerprints
from flower_onoc.node.model_index import list_versions
from flower_onoc.node.model_records import ClassModel, are_private
from flower_onoc.node.privacy_ledger import PrivacyLedger
from flower_onoc.node.training import ClassSamples, TrainingData
from flower_onoc.owner import Owner
from flower_onoc.samples import Table

log = logging.getLogger(__name__)


@dataclass
class PrivateTrainer:
    """Fits classes with the owner's `epsilon` and `delta`, and charges each fit to the ledger of `store`."""

    store: Store
    config: OnocConfig
    owner: Owner
    data: TrainingData
    stored_fingerprints: dict[str, str] | None
    min_size: float = 0  # The least noisy count that `fit` accepts, once it has seen the number of features.

    def __post_init__(self) -> None:
        custom_encoder = create_custom_encoder(self.owner, self.stored_fingerprints)
        is_table = self.data.columns is not None
        decoder = self.config.resolve_decoder(is_table, has_custom_encoder=custom_encoder is not None)
        if is_table and decoder != "kernel":
            raise RemoteSafeError(f"With `epsilon`, a table needs decoder=kernel, but the decoder is {decoder}.")
        if not is_table and (decoder != "subspace" or not (custom_encoder or self.config.whitening != "none")):
            raise RemoteSafeError(
                "With `epsilon`, images need a pretrained encoder, or the default values of decoder, image-size, "
                "scales, angles, colour and whitening."
            )
        self._encoder = select_encoder(self.config, custom_encoder, is_table, self.owner.device, is_private=True)
        self._reference = custom_encoder.reference if isinstance(custom_encoder, ReferenceEncoder) else None

    def fit(self, class_samples: ClassSamples) -> ClassModel | None:
        """Fit one class, or return None if it is too small. Either outcome is charged."""
        epsilon = self.owner.epsilon
        assert epsilon is not None
        noise_scale = compute_noise_scale(epsilon, self.owner.delta)
        features = self._encoder(class_samples.samples)
        statistics = PrivateStatistics(features, noise_scale)
        self.min_size = max(compute_min_size(statistics.feature_count, noise_scale), self.owner.floor)
        PrivacyLedger.load(self.store).charge(self.store, class_samples.key, epsilon, self.owner.delta)
        with use_single_blas_thread():
            fit = fit_private_subspace(statistics, self.min_size)
        if fit is None:
            log.warning("The class %r is too small for epsilon %g, and has no model.", class_samples.label, epsilon)
            return None
        missing_rates = []
        if self._reference is not None:
            is_missing = Table.from_array_like(self._reference, self.data.columns).find_missing_cells()
            missing_rates = is_missing.mean(axis=0).tolist()
        return ClassModel(
            label=class_samples.label,
            size=fit.size,
            config=self.config,
            component_fingerprints=get_component_fingerprints(self.owner, self.stored_fingerprints),
            columns=self.data.columns,
            fitted=Record({}, fit.arrays),
            holdout=fit.holdout,
            missing_rates=missing_rates,
            column_formats=self.data.column_formats,
            dicom_scale="relative",
            noise_scale=noise_scale,
        )

    def create_small_class_error(self, class_count: int) -> RemoteSafeError:
        """Return the error for `class_count` classes for which `fit` returned None."""
        return RemoteSafeError(
            f"{class_count} of the node's classes are too small for epsilon {self.owner.epsilon:g}, which needs about "
            f"{self.min_size:,.0f} samples. Any others were fitted. Add samples or raise `epsilon`, and fit those "
            "classes with --overwrite. Or leave them out with --small-classes skip or "
            '`Owner(small_classes="skip")`.'
        )


def check_store_privacy(store: Store, owner: Owner) -> None:
    """Refuse a training that would put fits with and without differential privacy into one `store`."""
    versions = list_versions(store) if owner.epsilon is not None else []
    if not all(are_private(version.load_models(store)) for version in versions):
        raise RemoteSafeError(
            "The node's store has models without differential privacy, which `epsilon` would not cover. Use a new "
            "store, or first delete each class with `flower-onoc remove --class`."
        )
    if owner.epsilon is None and PrivacyLedger.load(store).fits:
        raise RemoteSafeError(
            "The node's store has fitted classes with differential privacy, so all its training needs it. Pass "
            "--epsilon or `Owner(epsilon=)`, or use a new store."
        )


def select_pending_classes(
    pending: list[ClassSamples], store: Store, owner: Owner, *, overwrite: bool
) -> list[ClassSamples]:
    """Return those of `pending` that may be fitted. Only the owner's `overwrite` spends on a class a second time."""
    if overwrite:
        return pending
    ledger = PrivacyLedger.load(store)
    unspent = [class_samples for class_samples in pending if class_samples.key not in ledger.fits]
    if len(unspent) < len(pending) and owner.small_classes != "skip":
        raise RemoteSafeError(
            f"The node has already spent privacy on {len(pending) - len(unspent)} of its classes, and another fit "
            "would add to that. To agree, its owner runs `flower-onoc fit --epsilon EPSILON --overwrite`."
        )
    return unspent
