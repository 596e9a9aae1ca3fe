"""A node's training: grouping its samples by class, and fitting the model of each class."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from flower_base.crypto.keys import compute_digest
from flower_base.errors import RemoteSafeError, UserError
from flower_base.files.labels import validate_labels
from flower_base.files.schema import Schema, schema_of
from flower_base.name_matching import match_columns
from flower_onoc.config import OnocConfig
from flower_onoc.encoders.basic import ReferenceEncoder
from flower_onoc.encoders.factory import create_custom_encoder
from flower_onoc.messages import Label
from flower_onoc.models.quantizer import find_unique_samples
from flower_onoc.node.components import create_pipeline, get_component_fingerprints
from flower_onoc.node.model_index import get_class_key
from flower_onoc.node.model_records import ClassModel, find_missing_cells
from flower_onoc.owner import Owner
from flower_onoc.samples import ColumnTypes, Samples, Table, get_column_types, to_samples

log = logging.getLogger(__name__)

_SMALL_CLASS_OUTCOMES = {"refuse": "Refused", "skip": "Skipped", "keep": "Kept, but not private"}


class ClassSamples:
    """The distinct `samples` of one class, and their `counts`. `size` includes duplicates."""

    def __init__(self, label: Label, samples: Samples, *, keep_duplicates: bool = False) -> None:
        if keep_duplicates:
            unique_indices, self.counts = np.arange(len(samples)), np.ones(len(samples), np.intp)
        else:
            unique_indices, self.counts = find_unique_samples(samples.iter_sample_keys())
        self.label = label
        self.key = get_class_key(label)
        self.size = len(samples)
        self.samples = samples[unique_indices]

    def compute_table_digests(self) -> tuple[str, str] | None:
        """Return `ClassModel.table_digests`, which do not depend on the order of the rows."""
        if not isinstance(self.samples, Table):
            return None
        numbers = (np.sort(cells).tobytes() for cells in np.nan_to_num(self.samples.numbers.T))
        texts = (repr(sorted(cells)).encode() for cells in self.samples.texts.T)
        digests = [compute_digest(next(texts if is_text else numbers)) for is_text in self.samples.text_mask]
        return compute_digest(*sorted(digests)).hex(), compute_digest(*digests).hex()


@dataclass(frozen=True)
class TrainingData:
    """A node's samples by class, and their column types and formats if they are a table."""

    columns: ColumnTypes | None
    column_formats: Schema
    classes: list[ClassSamples]

    @classmethod
    def from_samples(cls, x: Any, y: Any, owner: Owner, node_name: str) -> TrainingData:
        """Group `x` by `y`, which is one label per sample or one for all, and apply `owner.small_classes`."""
        samples = to_samples(x)
        is_private = owner.epsilon is not None
        column_formats = schema_of(x)
        if is_private and isinstance(samples, Table):
            samples, column_formats = _apply_reference_types(samples, owner)
        if y is None:
            raise RemoteSafeError("The node's training data has no labels. Return `(x, y)` from its loader.")
        labels = validate_labels(np.full(len(samples), y) if np.ndim(y) == 0 else y, "The labels")
        if labels.shape != (len(samples),):
            raise UserError(f"`y` must have shape ({len(samples)},), but has shape {labels.shape}.")
        unique_labels, class_indices, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        rows_by_class = np.split(class_indices.argsort(kind="stable"), sizes.cumsum())[:-1]
        classes = [
            ClassSamples(label, samples[rows], keep_duplicates=is_private)
            for label, rows in zip(unique_labels.tolist(), rows_by_class, strict=True)
        ]
        if not is_private:  # Otherwise only a noisy count may decide that a class is too small.
            classes = _apply_small_class_policy(classes, owner, node_name)
        return cls(get_column_types(samples), column_formats, classes)

    @property
    def class_keys(self) -> set[str]:
        return {class_samples.key for class_samples in self.classes}

    def check_label_spelling(self, stored_models: list[ClassModel]) -> None:
        """Refuse a label that has the key of a stored class, but is spelled differently."""
        stored_labels = {get_class_key(model.label): str(model.label) for model in stored_models}
        for class_samples in self.classes:
            stored_label = stored_labels.get(class_samples.key)
            if stored_label is not None and stored_label != str(class_samples.label):
                raise UserError(
                    f"The store has the class {stored_label!r}, and the data has {class_samples.label!r}. Spell them "
                    "identically if they are one class, or rename one if they are two."
                )

    def check_column_names(self, retained_models: list[ClassModel]) -> None:
        """Refuse to keep a model that was fitted to the same columns as this data, but under exchanged names."""
        stored_digests = {get_class_key(model.label): model.table_digests for model in retained_models}
        for class_samples in self.classes:
            stored = stored_digests.get(class_samples.key)
            current = class_samples.compute_table_digests() if stored else None
            if stored and current and current[0] == stored[0] and current[1] != stored[1]:
                raise RemoteSafeError(
                    "The node's stored models were fitted to the same rows, but with column names exchanged. "
                    "Restore the names, or fit the models again with `flower-onoc fit --overwrite`."
                )


def fit_class_model(
    class_samples: ClassSamples,
    column_formats: Schema,
    config: OnocConfig,
    owner: Owner,
    private_seed: int,
    stored_fingerprints: dict[str, str] | None,
) -> ClassModel:
    """Fit one class. `stored_fingerprints` are those of the stored models that remain in use, if there are any."""
    samples = class_samples.samples
    class_seed = int.from_bytes(compute_digest(class_samples.key.encode())[:8])
    rng = np.random.default_rng([private_seed, config.seed, class_seed])
    pipeline = create_pipeline(config, owner, isinstance(samples, Table), stored_fingerprints)
    min_cluster_size = min(owner.floor, len(samples))  # Below `floor` only with `small_classes="keep"`.
    fitted, holdout = pipeline.fit(samples, class_samples.counts, min_cluster_size, rng)
    missing_rates = []
    if isinstance(samples, Table):
        is_missing = find_missing_cells(samples, [fitted])
        missing_rates = np.average(is_missing, axis=0, weights=class_samples.counts).tolist()
    return ClassModel(
        label=class_samples.label,
        size=class_samples.size,
        config=config,
        component_fingerprints=get_component_fingerprints(owner, stored_fingerprints),
        columns=get_column_types(samples),
        fitted=fitted,
        holdout=holdout,
        missing_rates=missing_rates,
        column_formats=column_formats,
        dicom_scale="relative",
        table_digests=class_samples.compute_table_digests(),
    )


def _apply_small_class_policy(classes: list[ClassSamples], owner: Owner, node_name: str) -> list[ClassSamples]:
    """Refuse, skip or keep the `classes` that have too few distinct samples to stay private."""
    small_classes = [class_samples for class_samples in classes if len(class_samples.samples) < owner.floor]
    if not small_classes:
        return classes
    problem = f"{len(small_classes)} of the node's classes have fewer than {owner.floor} distinct samples"
    # The labels appear only in the local log.
    details = ", ".join(f"{small.label!r} ({len(small.samples)})" for small in small_classes[:10])
    log.warning("%s: %s. %s: %s.", node_name, problem, _SMALL_CLASS_OUTCOMES[owner.small_classes], details)
    if owner.small_classes == "refuse":
        raise RemoteSafeError(
            f"{problem}, which queries could recover from a model. Add samples, or leave those classes out with "
            '--small-classes skip or `Owner(small_classes="skip")`. To agree to fit them, the node\'s owner passes '
            '--small-classes keep or `Owner(small_classes="keep")`.'
        )
    if owner.small_classes == "keep":
        return classes
    return [class_samples for class_samples in classes if class_samples not in small_classes]


def _apply_reference_types(table: Table, owner: Owner) -> tuple[Table, Schema]:
    """Return `table` with the reference table's column types, and those columns' formats there.

    One training row could otherwise decide a column's type or format, which the handshake discloses.
    """
    encoder = create_custom_encoder(owner, None)
    if not isinstance(encoder, ReferenceEncoder):
        raise RemoteSafeError("With `epsilon`, a table needs a public reference table. Set `reference`.")
    reference_columns = Table.from_array_like(encoder.reference).columns
    reference_names = match_columns(table.columns, reference_columns)
    columns = {name: reference_columns.get(reference_names.get(name, ""), "absent") for name in table.columns}
    is_changed = np.array([columns[name] != column_type for name, column_type in table.columns.items()])
    if "absent" in columns.values() or not table.find_missing_cells()[:, is_changed].all():
        raise RemoteSafeError(
            "With `epsilon`, each column must have the same type in the reference table. Drop or convert the others."
        )
    if is_changed.any():  # Those columns are empty.
        is_text = np.array([column_type == "text" for column_type in columns.values()])
        numbers = np.full((len(table), len(columns)), np.nan)
        texts = np.full(numbers.shape, "", object)
        numbers[:, ~table.text_mask] = table.numbers
        texts[:, table.text_mask] = table.texts
        table = Table({}, numbers[:, ~is_text], texts[:, is_text])
    formats = schema_of(encoder.reference)
    column_formats = {name: formats[reference_names[name]] for name in columns if reference_names[name] in formats}
    return replace(table, columns=columns), column_formats
