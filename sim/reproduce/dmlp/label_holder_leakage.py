"""Measure what the label holder of the encrypted mode recovers of a passive party's inputs, on the real protocol."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.metrics import pairwise_distances_argmin

from flower_base.evaluation.html_page import ReportSection
from flower_base.files.labels import Task
from flower_base.node.identity import NodeIdentity, create_seeded_identity
from flower_base.node.runtime import NodeRuntime
from flower_base.transport.local import run_local_job
from flower_dmlp import DmlpConfig, Owner, Rows
from flower_dmlp.disclosure import KNOWN_ROW_COUNT, compute_reconstruction_r2, make_up_labels
from flower_dmlp.node.dispatcher import DmlpNode
from flower_dmlp.node.encrypted.label_holder.prediction_handler import LabelHolderPredictionHandler
from flower_dmlp.node.encrypted.label_holder.training_handler import LabelHolderTrainingHandler
from flower_dmlp.node.encrypted.messages import TRAINING_NOISE_FACTOR
from flower_dmlp.owner import SINGLE_OWNER_POLICY
from flower_dmlp.preprocessing.feature_encoder import FeatureEncoder
from flower_dmlp.server.coordinator import Coordinator
from flower_dmlp.server.predictor import create_prediction_spec
from sim.datasets.dataset import InputData
from sim.partitions import take_columns
from sim.reproduce import create_table_section
from sim.reproduce.dmlp.encrypted import VerticalPartition
from sim.reproduce.dmlp.experiments import Cases, ExperimentRunner, Result

_ATTACKED_ROW_COUNT = 3000  # The attack is scored on these rows, and made-up labels are trained on them alone.
_RETRAINING_COUNT = 12
_COMPONENT_COUNTS = (2, 6, 16)  # The attacker tries to remove noise by keeping this many components.

# Column titles, by result key.
_VIEWS = {
    "before": "No messages",
    "final": "Final score",
    "true_one": "True labels, 1 training",
    "true_limit": "True, at the limit",
    "true_all": "True, all trainings",
    "random_one": "Random labels, 1 training",
    "random_limit": "Random, at the limit",
    "crafted_one": "Crafted labels, 1 training",
    "crafted_limit": "Crafted, at the limit",
}


def report_label_holder_leakage(runner: ExperimentRunner, cases: Cases, **options: int) -> Iterator[ReportSection]:
    """Report the R² and the exact matches of `measure_label_holder_leakage`, with its `options`, for each case."""
    groups = {title: [partial(measure_label_holder_leakage, **options, **case)] for title, case in cases.items()}
    results = runner.run("The holder's view", groups)
    header = ["Partner", "Inputs", "Values a training", *_VIEWS.values()]
    for metric, title, note in (
        ("r2", "The holders view", "The mean R² on a passive party's inputs"),
        ("exact", "The holders exact matches", "The fraction of a passive party's rows that are identified in full"),
    ):
        rows = [
            [case, str(result["inputs"]), str(result["values"]), *(f"{result[metric][key]:.2f}" for key in _VIEWS)]
            for case, (result,) in results.items()
        ]
        note += f", by a label holder that knows up to {KNOWN_ROW_COUNT} of its rows."
        yield create_table_section(title, header, rows, note, heading=title.replace("holders", "holder's"))


def measure_label_holder_leakage(
    max_values: int = int(Owner.max_values),
    training_count: int = _RETRAINING_COUNT,
    score_noise: float = Owner.score_noise,
    max_row_count: int | None = None,
    **case: Any,
) -> Result:
    """Attack the first passive party of `case` with true, random and crafted labels, and up to `max_values` values.

    The true labels are used for `training_count` trainings with different seeds, whatever the limit.
    """
    partition = VerticalPartition.load(**case)
    dataset = partition.dataset
    rng = np.random.default_rng(0)
    rows = rng.permutation(len(dataset.y_train))[:max_row_count]
    own_x, victim_x = (
        Rows(take_columns(dataset.x_train, columns)).take_features(rows) for columns in partition.party_columns[:2]
    )
    y = dataset.y_train[rows]
    attacked = slice(_ATTACKED_ROW_COUNT)
    victim_inputs = _encode_columns(victim_x)[attacked]
    row_count = len(victim_inputs)
    known_count = min(KNOWN_ROW_COUNT, row_count // 2)
    label_columns = y[:, None] if dataset.task == "regression" else y[:, None] == np.unique(y)[1:]
    prior = np.hstack([_encode_columns(own_x), label_columns])[attacked]

    holder = create_seeded_identity("holder", 0, 0)
    observe = partial(_observe_training, holder, create_seeded_identity("victim", 0, 1), score_noise)
    true = [observe(victim_x, own_x, y, dataset.task, DmlpConfig(seed=seed)) for seed in range(training_count)]
    observe_made_up = partial(observe, Rows(victim_x).take_features(attacked), np.zeros((row_count, 0)))
    one_round = DmlpConfig(max_rounds=1)
    random_binary = observe_made_up(rng.integers(2, size=row_count), "classification", DmlpConfig())
    random_classes = observe_made_up(rng.integers(max_values, size=row_count), "classification", one_round)
    crafted = [
        observe_made_up(labels, "regression", one_round, weights)
        for labels, weights in make_up_labels(victim_inputs, known_count, max_values)
    ]
    value_count = sum(scores.shape[1] for scores in true[0][:-1])
    true_at_limit = true[: max(max_values // value_count, 1)]

    def attack(*trainings: list[np.ndarray]) -> tuple[float, float]:
        values = [scores[attacked] for training in trainings for scores in training]
        views = [[prior, *view] for view in _iter_denoised_views(values)]
        r_squared = np.max([compute_reconstruction_r2(view, victim_inputs, known_count) for view in views], axis=0)
        match_rate = max(_compute_exact_match_rate(view[-1], victim_inputs, known_count) for view in [[prior], *views])
        return float(np.nanmean(r_squared)), match_rate

    scores = {
        "before": attack(),
        "final": attack(true[0][-1:]),
        "true_one": attack(true[0]),
        "true_limit": attack(*true_at_limit),
        "true_all": attack(*true),
        "random_one": attack(random_binary),
        "random_limit": attack(random_classes),
        "crafted_one": attack(crafted[0]),
        "crafted_limit": attack(*crafted),
    }
    return {
        "inputs": victim_inputs.shape[1],
        "values": value_count,
        "r2": {key: r_squared for key, (r_squared, _) in scores.items()},
        "exact": {key: match_rate for key, (_, match_rate) in scores.items()},
    }


def _observe_training(
    holder: NodeIdentity,
    victim: NodeIdentity,
    score_noise: float,
    victim_x: InputData,
    own_x: InputData,
    y: np.ndarray,
    task: Task,
    config: DmlpConfig,
    weights: np.ndarray | None = None,
) -> list[np.ndarray]:
    """Train and predict. Return the (rows, values) of the rounds and of the prediction, scaled to equal noise."""
    ids = [f"{index:06d}" for index in range(len(y))]  # Sorted, as the learner's rows are.
    owner = Owner(task=task, keep=[victim.name], score_noise=score_noise, **SINGLE_OWNER_POLICY)
    nodes = [
        DmlpNode(holder, lambda: Rows(own_x, y, ids, weights), lambda _schema: Rows(own_x, None, ids), owner),
        DmlpNode(victim, lambda: Rows(victim_x, None, ids), lambda _schema: Rows(victim_x, None, ids), owner),
    ]
    runtimes = [NodeRuntime(node.identity, node, redact_errors=False) for node in nodes]
    training = run_local_job(Coordinator(config).create_job_spec(), runtimes)
    learner = nodes[0].get_handler(LabelHolderTrainingHandler).training_state.learner
    subspace = learner.subspaces[victim.name]
    run_local_job(create_prediction_spec(training), runtimes)
    final_scores = nodes[0].get_handler(LabelHolderPredictionHandler).scored_rows.scores[victim.name].T
    norms = np.linalg.norm(subspace.weights, axis=1).clip(min=learner.prediction_min_norm)
    return [subspace.scores, TRAINING_NOISE_FACTOR * final_scores / norms]


def _encode_columns(x: InputData) -> np.ndarray:
    _, inputs = FeatureEncoder.fit(x, "robust")
    return np.asarray(inputs.toarray() if issparse(inputs) else inputs)


def _iter_denoised_views(values: Sequence[np.ndarray]) -> Iterator[list[np.ndarray]]:
    """Yield `values`, and their leading principal components, in which the noise of many values averages out."""
    if not values:
        yield []
        return
    matrix = np.hstack(values)
    left, singular_values, _ = np.linalg.svd(matrix - matrix.mean(axis=0), full_matrices=False)
    yield [matrix]
    for count in _COMPONENT_COUNTS:
        if count < matrix.shape[1]:
            yield [left[:, :count] * singular_values[:count]]


def _compute_exact_match_rate(observations: np.ndarray, victim_inputs: np.ndarray, known_count: int) -> float:
    """Return the fraction of unknown rows whose inputs equal those of the nearest known row in `observations`."""
    nearest = pairwise_distances_argmin(observations[known_count:], observations[:known_count])
    return float((victim_inputs[nearest] == victim_inputs[known_count:]).all(axis=1).mean())
