"""Benchmarks of ON-OC: the scattering encoder, training, the linear-head baselines and encrypted probes."""

import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from pathlib import Path
from pkgutil import resolve_name
from statistics import median

import numpy as np

from sim.bench.datasets import DataLoader, generate_images, generate_table, load_builtin
from sim.bench.measurement import (
    BenchmarkGroup,
    BenchmarkRow,
    Measurement,
    measure_seconds,
    run_isolated,
    time_call,
    time_simulation,
)

# Pairs of an image shape and a number of scales.
_SMALL_IMAGES = [((28, 28), 2), ((28, 28), 3), ((3, 32, 32), 2), ((3, 32, 32), 3), ((24, 40), 2)]
_LARGE_IMAGES = [((64, 64), 2), ((96, 128), 3), ((256, 256), 2), ((256, 256), 4)]
_MAX_PCA_COMPONENTS = 140
_PIXELS_PER_BATCH = 200_000

_HEAD_REFERENCES = {
    "class-means": "sklearn.neighbors:NearestCentroid",
    "ridge-head": "sklearn.linear_model:RidgeClassifier",
    "fedavg-head": "sklearn.linear_model:LogisticRegression",
}


def _measure_scattering(quick: bool) -> Iterator[BenchmarkRow]:
    pixel_count = 50_000 if quick else 1_000_000
    for shape, scales in _SMALL_IMAGES[:1] if quick else _SMALL_IMAGES + _LARGE_IMAGES:
        ours = run_isolated(_time_scattering, shape, scales, pixel_count, use_kymatio=False)
        reference = run_isolated(_time_scattering, shape, scales, pixel_count, use_kymatio=True)
        max_ratio = 0.25 if (shape, scales) in _SMALL_IMAGES else 1
        yield BenchmarkRow(f"{'×'.join(map(str, shape))}, J={scales}", ours, "kymatio", reference, max_ratio)


def _time_scattering(shape: tuple[int, ...], scales: int, pixel_count: int, *, use_kymatio: bool) -> Measurement:
    import torch
    from kymatio import Scattering2D

    from flower_onoc import Scattering

    x = torch.rand(max(8, pixel_count // prod(shape)), *shape)
    if not use_kymatio:
        scattering = Scattering(J=scales, shape=(shape[-2], shape[-1]))
        return Measurement(measure_seconds(lambda: scattering(x), repeats=3) / len(x))
    reference = Scattering2D(scales, shape[-2:], frontend="torch")

    def time_batches(batch_count: int) -> float:
        return measure_seconds(lambda: [reference(batch) for batch in x.chunk(batch_count)], repeats=3)

    return Measurement(min(time_batches(2), time_batches(8)) / len(x))


def _measure_training(quick: bool) -> Iterator[BenchmarkRow]:
    name, max_rows = ("digits", 400) if quick else ("mnist", None)
    case = f"{name}, local link"
    ours = run_isolated(_time_until_best_round, "onoc", name, "class", max_rows)
    reference = run_isolated(
        _time_classifier, _predict_with_scattering_pca, partial(load_builtin, name, max_rows=max_rows)
    )
    yield BenchmarkRow(case, ours, "plain pipeline", reference, max_ratio=0.25)
    if quick:
        return
    yield BenchmarkRow(case, ours, "FedAvg", run_isolated(_time_until_best_round, "fedavg", name, "iid"), max_ratio=0.5)
    for row_count, size, class_count in [(200, 16, 2), (5000, 40, 100), (1000, 128, 5)]:
        load_data = partial(generate_images, row_count, size, class_count=class_count)
        ours = run_isolated(_time_classifier, _predict_with_onoc, load_data)
        reference = run_isolated(_time_classifier, _predict_with_scattering_pca, load_data)
        case = f"estimator, {row_count:,} images of {size}×{size}, {class_count} classes"
        yield BenchmarkRow(case, ours, "plain pipeline", reference, 0.5 if row_count / class_count <= 100 else 0.25)
    for row_count, column_count in [(500, 10), (100_000, 30), (2000, 1000)]:
        load_data = partial(generate_table, row_count, column_count, class_count=5)
        ours = run_isolated(_time_classifier, _predict_with_onoc, load_data)
        reference = run_isolated(_time_classifier, _predict_with_gaussian_mixtures, load_data)
        case = f"estimator, table of {row_count:,} × {column_count:,}, 5 classes"
        yield BenchmarkRow(case, ours, "Gaussian mixtures", reference)


def _time_until_best_round(method: str, dataset: str, split: str, max_rows: int | None = None) -> Measurement:
    result, _ = time_simulation(method=method, dataset=dataset, split=split, max_rows=max_rows)
    fraction = result.outcome.details.get("best_round", result.outcome.rounds) / result.outcome.rounds
    return Measurement(result.outcome.seconds * fraction, f"{1 - result.scores['accuracy']:.2%}")


def _time_classifier(
    fit_and_predict: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray], load_data: DataLoader
) -> Measurement:
    # Imported in advance, so that neither side is timed on its imports.
    import sklearn.decomposition
    import sklearn.mixture  # noqa: F401
    from kymatio import Scattering2D  # noqa: F401

    from flower_onoc import OnocClassifier, Scattering  # noqa: F401

    data = load_data()
    predictions, seconds = time_call(lambda: fit_and_predict(data.x_train, data.y_train, data.x_test))
    return Measurement(seconds, f"{(predictions != data.y_test).mean():.2%}")


def _predict_with_onoc(x: np.ndarray, y: np.ndarray, x_test: np.ndarray) -> np.ndarray:
    from flower_onoc import OnocClassifier

    return OnocClassifier().fit(x, y).predict(x_test)


def _predict_with_scattering_pca(x: np.ndarray, y: np.ndarray, x_test: np.ndarray) -> np.ndarray:
    """Classify images by the reconstruction error of one PCA per class, on kymatio's scattering features."""
    import torch
    from kymatio import Scattering2D
    from sklearn.decomposition import PCA

    scattering = Scattering2D(3, x.shape[1:], frontend="torch")

    def encode(images: np.ndarray) -> np.ndarray:
        batches = torch.tensor(images, dtype=torch.float32).split(max(4, _PIXELS_PER_BATCH // x[0].size))
        return torch.cat([scattering(batch).flatten(1) for batch in batches]).numpy()

    test_features = encode(x_test)
    errors = []
    for label in np.unique(y):
        features = encode(x[y == label])
        pca = PCA(min(_MAX_PCA_COMPONENTS, len(features) // 2, features.shape[1] // 2), random_state=0).fit(features)
        errors.append(np.square(test_features - pca.inverse_transform(pca.transform(test_features))).sum(axis=1))
    return np.unique(y)[np.argmin(errors, axis=0)]


def _predict_with_gaussian_mixtures(x: np.ndarray, y: np.ndarray, x_test: np.ndarray) -> np.ndarray:
    """Classify rows by the likelihood under one Gaussian mixture per class."""
    from sklearn.mixture import GaussianMixture

    log_likelihoods = []
    for label in np.unique(y):
        rows = x[y == label].astype(np.float64)
        component_count = int(np.clip(len(rows) // (20 * x.shape[1]), 1, 8))
        mixture = GaussianMixture(component_count, reg_covar=0.1 * rows.var(), random_state=0).fit(rows)
        log_likelihoods.append(mixture.score_samples(x_test))
    return np.unique(y)[np.argmax(log_likelihoods, axis=0)]


def _measure_linear_heads(quick: bool) -> Iterator[BenchmarkRow]:
    cases = [(method, row_count, "local") for method in _HEAD_REFERENCES for row_count in (500, 20_000)]
    for method, row_count, link in cases[:1] if quick else [*cases, ("ridge-head", 20_000, "grpc")]:
        with tempfile.TemporaryDirectory() as directory:
            path = str(Path(directory, "images.npz"))
            np.savez(path, **generate_images(row_count, 28, class_count=10)._asdict())
            ours = run_isolated(_time_federated_head, method, path, link)
            reference = run_isolated(_time_pooled_head, _HEAD_REFERENCES[method], path)
        reference_name = _HEAD_REFERENCES[method].partition(":")[2]
        yield BenchmarkRow(f"{method}, {row_count:,} images, {link}", ours, reference_name, reference)


def _time_federated_head(method: str, path: str, link: str) -> Measurement:
    from flower_onoc import Scattering  # noqa: F401  # Neither side is timed on its imports.

    settings = {} if method == "fedavg-head" else {"validation-fraction": 0}
    result, _ = time_simulation(method=method, dataset=path, link=link, settings=settings)
    return Measurement(result.outcome.seconds, f"{1 - result.scores['accuracy']:.1%}")


def _time_pooled_head(classifier_path: str, path: str) -> Measurement:
    from flower_onoc import Scattering  # noqa: F401  # Neither side is timed on its imports.
    from sim.datasets import load
    from sim.methods.features import FeatureConfig, SharedFeatures

    classifier = resolve_name(classifier_path)()
    dataset = load(path)
    start_time = time.perf_counter()
    features = SharedFeatures(dataset, FeatureConfig())
    classifier.fit(features.get_train_features(np.arange(len(dataset.y_train))), dataset.y_train)
    error_rate = np.mean(classifier.predict(features.test_features) != dataset.y_test)
    return Measurement(time.perf_counter() - start_time, f"{error_rate:.1%}")


def _measure_encrypted_probes(quick: bool) -> Iterator[BenchmarkRow]:
    for class_count, batch_size in [(2, 1)] if quick else [(10, 1), (2, 1), (10, 256), (2, 256)]:
        ours = run_isolated(_time_encrypted_probes, class_count, batch_size, samples_per_class=20 if quick else 200)
        goal_seconds = 0.025 if batch_size == 1 else 0.005
        yield BenchmarkRow.from_goal(f"{class_count} classes, {batch_size} at a time", ours, goal_seconds)


def _time_encrypted_probes(class_count: int, batch_size: int, samples_per_class: int) -> Measurement:
    """Measure the CPU time per probe and class, over several batches in one session, as in a service."""
    from flower_base.node.identity import NodeIdentity
    from flower_base.node.runtime import NodeRuntime
    from flower_base.server.session import Session
    from flower_base.transport.local import LocalTransport
    from flower_onoc.config import OnocConfig
    from flower_onoc.node.handler import OnocNode
    from flower_onoc.server.coordinator import Coordinator

    x, y, probes, _ = generate_images(samples_per_class * class_count, 28, batch_size, class_count)

    def create_runtime(label: int) -> NodeRuntime:
        identity = NodeIdentity(str(label))
        return NodeRuntime(identity, OnocNode(identity, lambda: (x[y == label], y[y == label])))

    coordinator = Coordinator(OnocConfig(), class_count, query_mode="hidden")
    spec = coordinator.create_job_spec().replace_job(partial(coordinator.prepare_querier, is_service=True))
    session = Session(spec, LocalTransport([create_runtime(label) for label in range(class_count)]))
    querier = session.run()
    durations = []
    for _ in range(9 if batch_size == 1 else 2):
        bytes_before = session.bytes_up + session.bytes_down
        start_time = time.process_time()
        session.run_next_job(querier.query_nodes(next(querier.split_into_batches([probes]))))
        durations.append((time.process_time() - start_time) / batch_size / class_count)
    megabytes = (session.bytes_up + session.bytes_down - bytes_before) / batch_size / class_count / 1e6
    return Measurement(median(durations[1:]), f"first {durations[0] * 1000:.0f} ms; {megabytes:.2f} MB")


SCATTERING = BenchmarkGroup(
    "Scattering, for one image",
    _measure_scattering,
    "The best of three passes. kymatio gets the better of two batch sizes.",
)
TRAINING = BenchmarkGroup(
    "ON-OC, training and prediction",
    _measure_training,
    "In brackets, the test error. The plain pipeline is kymatio at J=3, then a PCA of up to 140 "
    "dimensions for each class. FedAvg has the IID split, and is timed up to its best round.",
)
LINEAR_HEADS = BenchmarkGroup(
    "Heads on ON-OC's encoder",
    _measure_linear_heads,
    "In brackets, the test error. Each of ten nodes has one class of generated 28×28 images. Both "
    "sides encode them, and neither is tuned.",
)
ENCRYPTED_PROBES = BenchmarkGroup(
    "Hidden probes",
    _measure_encrypted_probes,
    "CPU time per probe and class, of the querier and the nodes together, with one class per node "
    "and images of 28 × 28. The first batch includes key generation and model preparation.",
)
