"""Compare DMLP's encrypted mode with XGBoost, on the label holder's columns and on the pooled columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from flower_base.evaluation.html_page import ReportSection
from flower_base.files.tables import read_table
from flower_base.node.identity import create_seeded_identity
from flower_base.node.runtime import NodeRuntime
from flower_base.transport.local import run_local_job
from flower_dmlp import DmlpConfig, Owner, Rows
from flower_dmlp.node.dispatcher import DmlpNode
from flower_dmlp.owner import SINGLE_OWNER_POLICY
from flower_dmlp.server.coordinator import Coordinator
from flower_dmlp.server.predictor import create_prediction_spec
from sim.datasets import Dataset
from sim.datasets.dataset import InputData
from sim.partitions import take_columns
from sim.reproduce import create_table_section
from sim.reproduce.dmlp.experiments import (
    Cases,
    ExperimentRunner,
    Result,
    SpecFields,
    compute_mean,
    compute_primary_score,
)
from sim.spec import Outcome, RunSpec

PARTIAL_COVERAGE = 0.6
_MODEL_TITLES = {"local": "Holder's XGBoost", "encrypted": "Blind partners", "pooled": "Pooled XGBoost"}


@dataclass(frozen=True)
class VerticalPartition:
    """A data set whose columns are divided among parties. The first party is the label holder."""

    dataset: Dataset
    party_columns: list[np.ndarray]
    # For each party, the rows that it has. Empty if every party has all rows.
    train_masks: Sequence[np.ndarray] = ()
    test_masks: Sequence[np.ndarray] = ()

    @classmethod
    def load(cls, spec: SpecFields, passive_path: str = "", passive_columns: Sequence[str] = ()) -> Self:
        """Load the data in `spec`, and by default assign its columns round-robin to three parties.

        With `passive_path` or `passive_columns`, there is one passive party, which has that file or those columns.
        With `passive_path`, every fourth id is a test row.
        """
        if passive_path:
            local, passive = (read_table(path).set_index("id").sort_index() for path in (spec["dataset"], passive_path))
            y = local.pop(spec["label"]).to_numpy(int)
            x = local.join(passive, rsuffix=" of the partner").reset_index(drop=True)
            is_test = np.arange(len(x)) % 4 == 0
            dataset = Dataset("", x[~is_test], y[~is_test], x[is_test], y[is_test])
            return cls(dataset, np.split(np.arange(x.shape[1]), [local.shape[1]]))
        dataset = RunSpec.parse(spec).load_dataset()
        if passive_columns:
            is_passive = dataset.x_train.columns.isin(passive_columns)
            return cls(dataset, [np.flatnonzero(~is_passive), np.flatnonzero(is_passive)])
        return cls(dataset, [np.arange(offset, dataset.x_train.shape[1], 3) for offset in range(3)])

    def sample_rows(self, coverage: float, seed: int) -> Self:
        """Give each passive party a random fraction `coverage` of the rows."""
        if coverage == 1:
            return self
        rng = np.random.default_rng(seed)
        train_masks = []
        test_masks = []
        for fraction in [1] + [coverage] * (len(self.party_columns) - 1):
            train_masks.append(rng.random(len(self.dataset.y_train)) < fraction)
            test_masks.append(rng.random(len(self.dataset.y_test)) < fraction)
        return replace(self, train_masks=train_masks, test_masks=test_masks)

    def get_label_holder_dataset(self) -> Dataset:
        x_train, x_test = (take_columns(x, self.party_columns[0]) for x in (self.dataset.x_train, self.dataset.x_test))
        return replace(self.dataset, x_train=x_train, x_test=x_test)

    def get_pooled_dataset(self) -> Dataset:
        """Return all columns, with missing values in the rows that a party does not have."""
        if not self.train_masks:
            return self.dataset

        def apply_masks(x: pd.DataFrame, masks: Sequence[np.ndarray]) -> pd.DataFrame:
            parties = zip(self.party_columns, masks, strict=True)
            blocks = [x.iloc[:, columns].where(pd.Series(mask, x.index), axis=0) for columns, mask in parties]
            return pd.concat(blocks, axis=1)

        x_train = apply_masks(self.dataset.x_train, self.train_masks)
        return replace(self.dataset, x_train=x_train, x_test=apply_masks(self.dataset.x_test, self.test_masks))

    def train_encrypted(self, seed: int) -> Outcome:
        """Train in the encrypted mode, and return the test predictions."""
        nodes = [self._create_node(index, seed) for index in range(len(self.party_columns))]
        runtimes = [NodeRuntime(node.identity, node, redact_errors=False) for node in nodes]
        training = run_local_job(Coordinator(DmlpConfig(seed=seed), len(nodes)).create_job_spec(), runtimes)
        prediction = run_local_job(create_prediction_spec(training), runtimes)
        probabilities = prediction.values if prediction.classes else None
        return Outcome(prediction.labels(), training.rounds, probabilities, prediction.classes)

    def _create_node(self, index: int, seed: int) -> DmlpNode:
        def create_rows(x: InputData, masks: Sequence[np.ndarray], y: np.ndarray | None = None) -> Rows:
            rows = Rows(take_columns(x, self.party_columns[index]), y)
            if not masks:
                return rows
            ids = np.flatnonzero(masks[index])
            return Rows(rows.take_features(ids), y, ids.tolist())

        return DmlpNode(
            create_seeded_identity(f"node-{index}", seed, index),
            lambda: create_rows(self.dataset.x_train, self.train_masks, self.dataset.y_train if index == 0 else None),
            lambda _schema: create_rows(self.dataset.x_test, self.test_masks),
            Owner(task=self.dataset.task, **SINGLE_OWNER_POLICY),
        )


def compare_with_xgboost(runner: ExperimentRunner, cases: Cases, coverage: float = 1.0) -> ReportSection:
    """Score each model on each case, which holds the arguments of `VerticalPartition.load`."""
    groups = {
        (title, model): [
            partial(score_model, model=model, coverage=coverage, seed=seed, **case) for seed in range(runner.seed_count)
        ]
        for title, case in cases.items()
        for model in _MODEL_TITLES
    }
    results = runner.run("Blind partners", groups)
    rows = []
    for title in cases:
        scores = (f"{compute_mean(results[title, model]):.4f}" for model in _MODEL_TITLES)
        rows.append([title, results[title, "encrypted"][0]["metric"], *scores])
    table_title = "Blind partners" if coverage == 1 else "Blind partners with gaps"
    return create_table_section(table_title, ["Data", "Score", *_MODEL_TITLES.values()], rows)


def score_model(model: str, coverage: float, seed: int, **case: Any) -> Result:
    """Compute one model's test score. XGBoost's depth is selected by validation loss."""
    partition = VerticalPartition.load(**case).sample_rows(coverage, seed)
    if model == "encrypted":
        return compute_primary_score(partition.dataset, partition.train_encrypted(seed))
    from sim.pooled import models  # Imports torch, which most experiments do not need.

    dataset = partition.get_label_holder_dataset() if model == "local" else partition.get_pooled_dataset()
    configs = (models.BoostingConfig.parse(candidate | {"seed": seed}) for candidate in models.XGBOOST_CANDIDATES)
    outcomes = (models.fit_xgboost(dataset, config) for config in configs)
    return compute_primary_score(dataset, min(outcomes, key=lambda outcome: outcome.validation or 0))
