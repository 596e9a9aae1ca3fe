"""Benchmarks of how time and memory grow with ten times the rows, probes, nodes or classes."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from sim.bench.datasets import DataSplit, generate_images, generate_table
from sim.bench.measurement import BenchmarkGroup, BenchmarkRow, Measurement, measure_seconds, run_isolated

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

# By case: the larger size, and a function that times a given size.
_CASES: dict[str, tuple[int, Callable[[int], float]]] = {
    "DMLP, {:,} nodes": (100, lambda size: _time_fit(_create_dmlp(size), generate_table(5000, 5 * size))),
    "DMLP, {:,} rows": (1_000_000, lambda size: _time_fit(_create_dmlp(), generate_table(size, 30))),
    "DMLP, predicting {:,} rows": (
        1_000_000,
        lambda size: _time_predict(_create_dmlp(), generate_table(1000, 30, size)),
    ),
    "ON-OC, {:,} images": (50_000, lambda size: _time_fit(_create_onoc(), generate_images(size, 28))),
    "ON-OC, {:,} rows of a table": (
        500_000,
        lambda size: _time_fit(_create_onoc(), generate_table(size, 20, class_count=5)),
    ),
    "ON-OC, {:,} probes": (100_000, lambda size: _time_predict(_create_onoc(), generate_images(1000, 28, size))),
    "ON-OC, {:,} classes and nodes": (
        100,
        lambda size: _time_fit_and_predict(_create_onoc(), generate_images(100 * size, 28, 1000, class_count=size)),
    ),
}


def _measure_scaling(quick: bool) -> Iterator[BenchmarkRow]:
    sizes = {"DMLP, {:,} nodes": 20} if quick else {case: size for case, (size, _) in _CASES.items()}
    for case, size in sizes.items():
        large = run_isolated(_time_case, case, size)
        small = run_isolated(_time_case, case, size // 10)
        yield BenchmarkRow(case.format(size), large, f"{size // 10:,}", small, max_ratio=12)


def _time_case(case: str, size: int) -> Measurement:
    _, time_size = _CASES[case]
    return Measurement(time_size(size))


def _create_dmlp(node_count: int = 10) -> BaseEstimator:
    from flower_dmlp import DmlpClassifier

    return DmlpClassifier(n_nodes=node_count, max_rounds=20, patience=20)


def _create_onoc() -> BaseEstimator:
    from flower_onoc import OnocClassifier

    _time_fit(OnocClassifier(), generate_images(20, 28, class_count=2))  # Warms up the imports and the filter cache.
    return OnocClassifier()


def _time_fit(model: BaseEstimator, data: DataSplit) -> float:
    return measure_seconds(lambda: model.fit(data.x_train, data.y_train))


def _time_predict(model: BaseEstimator, data: DataSplit) -> float:
    model.fit(data.x_train, data.y_train)
    return measure_seconds(lambda: model.predict(data.x_test))


def _time_fit_and_predict(model: BaseEstimator, data: DataSplit) -> float:
    return measure_seconds(lambda: model.fit(data.x_train, data.y_train).predict(data.x_test))


SCALING = BenchmarkGroup(
    "Ten times the size",
    _measure_scaling,
    "Through the estimators. DMLP takes 20 rounds at each size. MB includes the input.",
)
