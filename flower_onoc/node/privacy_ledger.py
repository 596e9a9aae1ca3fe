"""The ε and δ that a store has spent on each class: the record `onoc-privacy`. Removing a class does not reset it."""

from collections.abc import Collection
from typing import Self

from pydantic import Field

from flower_base.storage.store import Record, Store, StoredSchema

_RECORD_NAME = "onoc-privacy"


class PrivacyLedger(StoredSchema):
    """Lists the (ε, δ) of every private fit by class key, including refused and interrupted fits."""

    fits: dict[str, list[tuple[float, float]]] = Field(default_factory=dict, alias="fits")

    @classmethod
    def load(cls, store: Store) -> Self:
        return cls.model_validate(store.load(_RECORD_NAME).meta if _RECORD_NAME in store else {})

    def charge(self, store: Store, class_key: str, epsilon: float, delta: float) -> None:
        """Store one fit, before its noise is drawn. The caller holds the lock for a fit."""
        self.fits.setdefault(class_key, []).append((epsilon, delta))
        store.save(_RECORD_NAME, Record(self.model_dump(mode="json")))

    def compute_spent(self, class_keys: Collection[str] | None = None) -> tuple[float, float]:
        """Return the ε and δ of `class_keys`, or of all classes. Fits of one class add up, but classes are disjoint."""
        class_fits = [fits for key, fits in self.fits.items() if class_keys is None or key in class_keys]
        epsilons = [sum(epsilon for epsilon, _ in fits) for fits in class_fits]
        deltas = [sum(delta for _, delta in fits) for fits in class_fits]
        return max(epsilons, default=0.0), max(deltas, default=0.0)
