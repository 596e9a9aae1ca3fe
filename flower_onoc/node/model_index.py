"""A node's model versions. `onoc-index` lists the class records in use, and each `onoc-version-ID` an earlier set."""

import secrets
from datetime import UTC, datetime
from pathlib import Path

from pydantic import Field

from flower_base.crypto.keys import compute_digest
from flower_base.errors import RemoteSafeError, UserError
from flower_base.name_matching import normalize_label
from flower_base.storage.store import Record, Store, StoredSchema, select_model
from flower_onoc.messages import Label
from flower_onoc.node.model_records import ClassModel

FIT_LOCK = "fit"  # The name of the store's lock that guards every change to the models.

_INDEX_RECORD = "onoc-index"
_VERSION_PREFIX = "onoc-version-"
_CLASS_PREFIX = "onoc-class-"
_HASH_LENGTH = 16


def get_class_key(label: Label) -> str:
    """Return the key of the class `label`, which is a safe file name for any label."""
    return _CLASS_PREFIX + compute_digest(normalize_label(str(label)).encode()).hex()[:_HASH_LENGTH]


class ModelIndex(StoredSchema):
    """One version of a node's models. It is replaced in a single write, so an interrupted fit changes nothing."""

    record_names: dict[str, str] = Field(default={}, alias="records")
    """Maps each class key to the name of the record with its model."""
    trained_with: list[str] = Field(default=[], alias="trained_with")  # The participants of the last training job.
    date: datetime | None = Field(default=None, alias="date")  # The time of the fit. Formats 1 and 2 did not store it.

    @property
    def id(self) -> str:
        """The version's id. Class records are immutable, so their names identify the models."""
        return compute_digest(repr(sorted(self.record_names.values())).encode()).hex()[:_HASH_LENGTH]

    def load_models(self, store: Store) -> list[ClassModel]:
        """Load the models, in the order of their class keys."""
        try:
            records = [store.load(name) for _, name in sorted(self.record_names.items())]
        except KeyError:
            raise RemoteSafeError(
                "A model is missing from the node's store. If its owner was fitting, run the job again. "
                "Otherwise, restore the store from a backup."
            ) from None
        return [ClassModel.from_record(record) for record in records]

    def stage_model(self, store: Store, model: ClassModel) -> None:
        """Write `model` under a new name, and add it to this index. It is not served until `commit`."""
        key = get_class_key(model.label)
        self.record_names[key] = f"{key}.{secrets.token_hex(4)}"
        store.save(self.record_names[key], model.to_record())

    def commit(self, store: Store) -> None:
        """Make this the current version. A persistent `store` keeps the version that it replaces."""
        previous = load_current_index(store)
        if not previous or previous.record_names != self.record_names:
            if _VERSION_PREFIX + self.id not in store:
                self.date = datetime.now(UTC)
            if previous and previous.record_names and store.is_persistent:
                _save_index(store, _VERSION_PREFIX + previous.id, previous)
        _save_index(store, _INDEX_RECORD, self)
        _delete_unreferenced_records(store)


def load_current_index(store: Store) -> ModelIndex | None:
    """Return the current version, or None if `store` has never been trained."""
    if _INDEX_RECORD in store:
        return ModelIndex.model_validate(store.load(_INDEX_RECORD).meta)
    # Format 1 has no index. It names each record by its class key, and `trained` marks a fit that left no class.
    names = [name for name in store.list_names(_CLASS_PREFIX) if "." not in name]
    if names or "trained" in store:
        return ModelIndex(record_names={name: name for name in names})
    return None


def list_versions(store: Store) -> list[ModelIndex]:
    """Return all versions that have a class, including the current one, oldest first."""
    earlier = [ModelIndex.model_validate(store.load(name).meta) for name in store.list_names(_VERSION_PREFIX)]
    versions = {index.id: index for index in (*earlier, load_current_index(store)) if index and index.record_names}
    return sorted(versions.values(), key=lambda index: index.date.timestamp() if index.date else 0)


def load_version(store: Store, model_id: str) -> ModelIndex:
    """Return the version `model_id`, or raise a `UserError`."""
    return select_model({index.id: index for index in list_versions(store)}, model_id)


def list_index_paths(store: Store) -> list[Path]:
    """Return the files of the index and the earlier versions, which change whenever the models do."""
    return store.list_paths(_INDEX_RECORD) + store.list_paths(_VERSION_PREFIX)


def remove_version(store: Store, model_id: str) -> None:
    """Delete an earlier version, and the class records that no other version uses."""
    current = load_current_index(store)
    version = load_version(store, model_id)
    if current and current.id == version.id:
        raise UserError(f"{model_id} is the current model. First `use` another, or remove its classes.")
    store.delete(_VERSION_PREFIX + version.id)
    _delete_unreferenced_records(store)


def remove_class(store: Store, label: Label) -> None:
    """Delete the class `label` from every version."""
    key = get_class_key(label)
    versions = list_versions(store)
    current = load_current_index(store) or ModelIndex()
    if not any(key in version.record_names for version in versions):
        labels = ", ".join(repr(model.label) for model in current.load_models(store)) or "none"
        raise UserError(f"The store has no class {label!r}. Its classes: {labels}.")
    current.record_names.pop(key, None)
    _save_index(store, _INDEX_RECORD, current)
    for version in versions:
        if key not in version.record_names:
            continue
        old_name = _VERSION_PREFIX + version.id
        del version.record_names[key]  # This changes the id.
        if version.record_names:
            _save_index(store, _VERSION_PREFIX + version.id, version)
        store.delete(old_name)
    _delete_unreferenced_records(store)


def _save_index(store: Store, name: str, index: ModelIndex) -> None:
    store.save(name, Record(index.model_dump(mode="json")))


def _delete_unreferenced_records(store: Store) -> None:
    referenced = {name for version in list_versions(store) for name in version.record_names.values()}
    for name in set(store.list_names(_CLASS_PREFIX)) - referenced:
        store.delete(name)
