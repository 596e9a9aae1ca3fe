"""Run experiments in parallel with a disk cache, and record the learning curves of DMLP and split learning."""

import copy
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from joblib import Parallel, delayed
from rich.console import Console
from rich.progress import track

from flower_base.node.runtime import NodeRuntime
from flower_base.protocol.workflow import JobSpec, Round
from flower_base.server.session import Session
from flower_base.storage.store import Record
from flower_base.transport.local import LocalTransport
from flower_dmlp.node.dispatcher import DmlpNode
from flower_dmlp.node.gossip.training_handler import GossipTrainingHandler
from sim.cache import RunCache
from sim.datasets import Dataset
from sim.methods import dmlp, split
from sim.methods.inputs import TargetTransform
from sim.methods.split.node import select_node_columns
from sim.methods.split.server import create_outcome_from_outputs
from sim.run import compute_test_scores
from sim.spec import Outcome, RunSpec

SpecFields = dict[str, Any]
"""The fields of a `RunSpec`, as JSON values."""
Cases = dict[str, dict[str, Any]]
"""By row title, the JSON values that define the data of an experiment."""
Result = dict[str, Any]
"""The JSON values that an experiment returns."""
type Experiment = partial[Result]
"""A module-level function with JSON values as keyword arguments, one of which is `spec`."""

_CURVE_SPACING = 1.04  # Minimum ratio of successive rounds on a curve, which bounds the cost of scoring.


@dataclass(frozen=True)
class ExperimentRunner:
    """Runs the experiments whose results are not yet in `cache`, in `job_count` joblib workers."""

    cache: RunCache
    seed_count: int = 3
    job_count: int = -1

    def run[K](self, title: str, groups: Mapping[K, Sequence[Experiment]]) -> dict[K, list[Result]]:
        """Return the results of each group of experiments. `title` labels the progress bar."""
        experiments = {
            self._get_record_name(experiment): experiment for group in groups.values() for experiment in group
        }
        pending = [
            delayed(_run_named_experiment)(name, experiment)
            for name, experiment in experiments.items()
            if name not in self.cache
        ]
        if pending:
            results = Parallel(self.job_count, return_as="generator_unordered", batch_size=1)(pending)
            for name, result in track(results, title, len(pending), console=Console(stderr=True)):
                self.cache.save(name, Record(result))
        return {
            key: [self.cache.load(self._get_record_name(experiment)).meta for experiment in group]
            for key, group in groups.items()
        }

    def create_seeded_runs(self, spec: SpecFields, **settings: object) -> list[Experiment]:
        """Create a `run_with_curve` experiment for each seed. Each seed has its own column partition."""
        return [create_run(spec, seed, **settings) for seed in range(self.seed_count)]

    def _get_record_name(self, experiment: Experiment) -> str:
        function = experiment.func
        key = [function.__module__, function.__qualname__, experiment.args, experiment.keywords]
        return self.cache.get_record_name(function.__name__, RunSpec.parse(experiment.keywords["spec"]), key)


def _run_named_experiment(name: str, experiment: Experiment) -> tuple[str, Result]:
    return name, experiment()


def create_run(spec: SpecFields, seed: int = 0, /, **settings: object) -> Experiment:
    """Create a `run_with_curve` experiment. The method is DMLP, unless `spec` names another."""
    return partial(run_with_curve, spec={"method": "dmlp", **spec, "settings": settings | {"seed": seed}})


def compute_mean(results: Sequence[Result], key: str = "score") -> float:
    return float(np.mean([result[key] for result in results]))


def compute_primary_score(dataset: Dataset, outcome: Outcome) -> Result:
    """Return the test AUC, or else the accuracy or RMSE, as `score`, and its name as `metric`."""
    scores = compute_test_scores(dataset, outcome)
    metric = next(name for name in ("auc", "accuracy", "rmse") if name in scores)
    return {"metric": metric, "score": scores[metric]}


def score_pooled_model(spec: SpecFields, model: str, weight_decay: float = 0.0) -> Result:
    """Score a `model` of the pooled columns: "forest", "xgboost", or a "shallow" or "deep" MLP."""
    from sim.pooled import models  # Imports torch, which most experiments do not need.

    factory = "sim.pooled.models:create_two_layer_mlp" if model == "deep" else None
    run_spec = RunSpec.parse(spec | {"method": "dmlp", "nodes": 1, "model": factory})
    dataset = run_spec.load_dataset()
    if model == "forest":
        outcome = models.fit_forest(dataset, models.ForestConfig(trees=100))
    elif model == "xgboost":
        outcome = models.fit_xgboost(dataset, models.BoostingConfig(trees=100, max_depth=4, shrinkage=0.2))
    else:
        config = models.MlpConfig(hidden_units=models.REFERENCE_HIDDEN_UNITS, weight_decay=weight_decay)
        outcome = models.fit_mlp(run_spec, config)
    return compute_primary_score(dataset, outcome) | {"validation": outcome.validation}


def create_dmlp_nodes(spec: RunSpec) -> tuple[list[NodeRuntime], list[DmlpNode]]:
    """Create the simulated nodes. They accept a job without peers, as the paper's centralized network needs."""
    runtimes = [dmlp.METHOD.create_runtime(spec, index) for index in range(spec.nodes or 0)]
    nodes = [runtime.node for runtime in runtimes if isinstance(runtime.node, DmlpNode)]
    for node in nodes:
        node.owner = replace(node.owner, min_peers=0)
    return runtimes, nodes


class _MonitoredJob(NamedTuple):
    spec: JobSpec[Outcome]
    runtimes: list[NodeRuntime]
    predict_test_rows: Callable[[], tuple[Outcome, float]]
    """Returns the current test predictions and the RMS of the weights, without sending any message."""


def run_with_curve(spec: SpecFields) -> Result:
    """Run on the local transport, and score the test rows between rounds.

    Scoring does not affect the run, and its CPU time is excluded from `seconds`.
    """
    run_spec = RunSpec.parse(spec)
    dataset = run_spec.load_dataset()
    job = _create_split_learning_job(run_spec) if run_spec.method == "split" else _create_gossip_job(run_spec)
    curve: list[Result] = []
    round_count = 0
    was_training_round = False
    start_time = time.process_time()

    def get_costs() -> Result:
        return {"bytes": session.bytes_up + session.bytes_down, "seconds": time.process_time() - start_time}

    def record_previous_round(next_round: Round[Any]) -> None:
        nonlocal round_count, was_training_round, start_time
        if was_training_round:
            round_count += 1
            if not curve or round_count >= _CURVE_SPACING * curve[-1]["round"]:
                costs = get_costs()
                outcome, weight_rms = job.predict_test_rows()
                score = compute_primary_score(dataset, outcome)
                curve.append({"round": round_count, "weight_rms": weight_rms} | costs | score)
                start_time = time.process_time() - costs["seconds"]
        was_training_round = next_round.kind == "train"

    session = Session(job.spec, LocalTransport(job.runtimes), join_timeout=0, on_round=record_previous_round)
    outcome = session.run()
    return {
        **compute_primary_score(dataset, outcome),
        **get_costs(),
        "round": outcome.rounds,
        "validation": outcome.validation,
        "class_counts": np.unique(dataset.y_test, return_counts=True)[1][:2].tolist(),
        "note": dataset.note,
        "curve": curve,
    }


def _create_gossip_job(spec: RunSpec) -> _MonitoredJob:
    runtimes, nodes = create_dmlp_nodes(spec)
    dataset = spec.load_dataset()
    test_inputs: list[Any] = []  # Filled on first use, since the nodes fit their encoders during the job.

    def predict_test_rows() -> tuple[Outcome, float]:
        learners = [node.get_handler(GossipTrainingHandler).learner for node in nodes]
        if not test_inputs:
            for index, learner in enumerate(learners):
                columns = select_node_columns(dataset.x_test, index, len(nodes), learner.config)
                test_inputs.append(learner.data.encoder.transform(columns))
        outputs = [learner.rule.compute_outputs(x) for learner, x in zip(learners, test_inputs, strict=True)]
        target = TargetTransform.from_dataset(dataset)
        outcome = create_outcome_from_outputs(np.mean(outputs, axis=0).T, learners[0].config, target)
        weights = np.concatenate([learner.weights for learner in learners])
        return outcome, float(np.sqrt(np.square(weights).mean()))

    return _MonitoredJob(dmlp.METHOD.create_job_spec(spec), runtimes, predict_test_rows)


def _create_split_learning_job(spec: RunSpec) -> _MonitoredJob:
    server = split.SplitServer(spec)
    runtimes = [split.METHOD.create_runtime(spec, index) for index in range(server.node_count)]
    nodes = [runtime.node for runtime in runtimes if isinstance(runtime.node, split.SplitNode)]

    def predict_test_rows() -> tuple[Outcome, float]:
        # A forward pass on the network itself would overwrite the activations that the next gradient needs.
        outputs = [copy.copy(node.network).compute_outputs(node.test_inputs) for node in nodes]
        return server.create_outcome(np.vstack(outputs)), 0.0

    return _MonitoredJob(server.create_job_spec(), runtimes, predict_test_rows)
