"""The models that the privacy experiments attack, and the public data that the attacker has."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flower_onoc.estimator import OnocClassifier
from flower_onoc.limits import MAX_PROBES
from flower_onoc.models.quadratic_form import compress_features
from flower_onoc.node.components import create_pipeline
from flower_onoc.node.model_index import list_versions
from flower_onoc.node.model_records import ClassModel
from flower_onoc.samples import to_samples
from sim.datasets import Dataset
from sim.datasets.dataset import Indices, InputData, take_rows
from sim.reproduce.onoc.privacy import FitFunction, split_reference_rows

_MAX_CANDIDATES = 200  # Of a class's members, and of its non-members.
_MAX_PUBLIC_SAMPLES = 3000  # Per class.


class AttackEffort(NamedTuple):
    class_sizes: Sequence[int]
    shadow_count: int
    query_budget: int
    surrogate_steps: int
    private_class_size: int  # Of the audit of private models.
    noise_draws: int  # The private fits whose scores are averaged.


FULL_EFFORT = AttackEffort(
    (1000, 100, 30),
    shadow_count=4,
    query_budget=MAX_PROBES,
    surrogate_steps=4000,
    private_class_size=1000,
    noise_draws=3,
)
QUICK_EFFORT = AttackEffort(
    (10,), shadow_count=1, query_budget=300, surrogate_steps=10, private_class_size=25, noise_draws=1
)


class ClassSplit(NamedTuple):
    """Disjoint training rows of one class. A node of size n has the first n `members`."""

    members: Indices
    non_members: Indices
    public: Indices

    def get_candidates(self, class_size: int) -> tuple[Indices, np.ndarray]:
        """Return the rows that an attacker asks about, and whether each is a member."""
        members = self.members[: min(class_size, _MAX_CANDIDATES)]
        candidates = np.concatenate([members, self.non_members])
        return candidates, np.arange(len(candidates)) < len(members)


@dataclass(frozen=True)
class AttackSetup:
    """A data set's classes, each split for all `class_sizes`. Test rows are unused: their distribution may differ."""

    fit: FitFunction
    dataset: Dataset
    class_sizes: list[int]
    splits: list[ClassSplit]
    reference_rows: Indices

    @classmethod
    def from_dataset(cls, fit: FitFunction, dataset: Dataset, class_sizes: Sequence[int]) -> AttackSetup:
        """Keep those of `class_sizes` that leave every class as many public samples as members."""
        y = dataset.y_train
        reference_rows, rows = split_reference_rows(len(y))
        row_labels = y[rows]
        rows_by_class = [rows[row_labels == label] for label in np.unique(y)]
        min_count = min(map(len, rows_by_class))
        non_member_count = min(_MAX_CANDIDATES, min_count // 3)
        sizes = [size for size in class_sizes if 2 * size + non_member_count <= min_count]
        boundaries = np.cumsum([max(sizes), non_member_count, _MAX_PUBLIC_SAMPLES])
        splits = [ClassSplit(*np.split(class_rows, boundaries)[:3]) for class_rows in rows_by_class]
        return cls(fit, dataset, sizes, splits, reference_rows)

    def get_samples(self, rows: Indices) -> InputData:
        return take_rows(self.dataset.x_train, rows)

    def fit_target(self, class_size: int, grain: int | None = None) -> ModelPair:
        """Fit the models that are attacked."""
        return self._fit_pair([split.members[:class_size] for split in self.splits], grain=grain)

    def fit_shadows(self, class_size: int, count: int) -> list[ModelPair]:
        """Fit `count` sets of the attacker's models, each to another draw of the public samples."""
        rng = np.random.default_rng(0)
        draws = ([rng.permutation(split.public)[:class_size] for split in self.splits] for _ in range(count))
        return [self._fit_pair(draw, random_state=index + 1) for index, draw in enumerate(draws)]

    def _fit_pair(self, rows_by_class: list[Indices], **settings: object) -> ModelPair:
        rows = np.concatenate(rows_by_class)
        plaintext = self.fit(self.dataset, rows, **settings)
        if not self.dataset.is_table:
            return ModelPair(plaintext, plaintext)
        reference = self.get_samples(self.reference_rows)
        return ModelPair(plaintext, self.fit(self.dataset, rows, decoder="kernel", reference=reference, **settings))


class ModelPair(NamedTuple):
    """The classifiers that answer plaintext and encrypted probes. They differ only for a table."""

    plaintext: OnocClassifier
    encrypted: OnocClassifier

    def load_form_model(self, class_index: int) -> ClassModel:
        """Return the stored model that answers encrypted probes for one class."""
        return _load_model(self.encrypted, class_index)

    def encode_form_features(self, x: InputData) -> np.ndarray:
        """Return the feature vectors of `x` that a querier encrypts, before rounding."""
        model = self.load_form_model(0)
        pipeline = create_pipeline(model.config, self.encrypted.owner_, is_table=model.columns is not None)
        return compress_features(pipeline.encode(to_samples(x, model.columns)), model.scattering_config)

    def compute_plaintext_errors(self, x: InputData, class_index: int) -> np.ndarray:
        """Return one class's errors. Unlike a job, this reuses the features if `x` has just been encoded."""
        model = _load_model(self.plaintext, class_index)
        pipeline = create_pipeline(model.config, self.plaintext.owner_, is_table=model.columns is not None)
        return pipeline.compute_errors(model.fitted, pipeline.encode(to_samples(x, model.columns)))


def _load_model(classifier: OnocClassifier, class_index: int) -> ClassModel:
    store = classifier.identities_[class_index].store
    return list_versions(store)[-1].load_models(store)[0]
