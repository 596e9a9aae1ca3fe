"""Measure ON-OC's accuracy when the rows of a class are divided among several nodes."""

import math
from collections.abc import Sequence

import numpy as np

from flower_base.evaluation.html_page import ReportSection
from flower_base.evaluation.report_table import ReportTable
from flower_base.node.identity import NodeIdentity
from flower_base.node.runtime import NodeRuntime
from flower_base.transport.local import run_local_job
from flower_onoc.config import OnocConfig
from flower_onoc.inference.prediction import Prediction
from flower_onoc.node.handler import OnocNode
from flower_onoc.owner import Owner
from flower_onoc.server.coordinator import Coordinator, QueryMode
from sim.datasets import Dataset, load
from sim.datasets.dataset import InputData, take_rows
from sim.partitions import partition_dataset, split_rows
from sim.reproduce.onoc.privacy import Datasets, sample_per_class, split_reference_rows

_IMAGE_DATASETS = {"MNIST": "mnist", "Fashion-MNIST": "fashion-mnist", "CIFAR-10": "cifar10"}
_IMAGE_SPLITS = ("class", "class:2", "dirichlet:0.1", "dirichlet:0.5", "iid")
_REJECTION_RATE = 0.05


def evaluate_shared_classes(images: Datasets, tables: Datasets, quick: bool) -> ReportSection:
    """Evaluate several row splits. A full run uses samples of `_IMAGE_DATASETS` in place of `images`."""
    if quick:
        image_table = _evaluate_images(images, OnocConfig(image_size=8, augment=False), ["class:2"])
    else:
        samples = {title: load(name, max_rows=1000) for title, name in _IMAGE_DATASETS.items()}
        image_table = _evaluate_images(samples, OnocConfig(), _IMAGE_SPLITS)
    return ReportSection("Shared classes", tables=[image_table, _evaluate_tables(tables, 2 if quick else 8)])


def _train_and_predict(
    dataset: Dataset,
    partitions: Sequence[np.ndarray],
    config: OnocConfig,
    query_modes: Sequence[QueryMode],
    reference: InputData | None = None,
) -> list[Prediction]:
    """Train one node per non-empty partition, and predict the test rows in each of `query_modes`."""
    owner = Owner(reference=reference, small_classes="skip", max_probes=math.inf)

    def create_runtime(index: int, rows: np.ndarray) -> NodeRuntime:
        identity = NodeIdentity(str(index), seed=index)
        data = take_rows(dataset.x_train, rows), dataset.y_train[rows]
        return NodeRuntime(identity, OnocNode(identity, lambda: data, owner))

    runtimes = [create_runtime(index, rows) for index, rows in enumerate(filter(len, partitions))]
    coordinators = (
        Coordinator(config, len(runtimes), dataset.x_test, reject=_REJECTION_RATE, owner=owner, query_mode=mode)
        for mode in query_modes
    )
    return [run_local_job(coordinator.create_job_spec(), runtimes) for coordinator in coordinators]


def _evaluate_images(images: Datasets, config: OnocConfig, splits: Sequence[str]) -> ReportTable:
    """Measure the test error with the partitions of `flower-sim run`."""
    rows = []
    for name, dataset in images.items():
        row = [name]
        for split in splits:
            partitions = partition_dataset(dataset, split, None)
            predictions = _train_and_predict(dataset, partitions, config, ["open", "rounded"])
            row.append(" / ".join(f"{(prediction.labels != dataset.y_test).mean():.1%}" for prediction in predictions))
        rows.append(row)
    note = "Test error with open / hidden probes. One run."
    return ReportTable("Shared classes of images", ["Data", *splits], rows, note)


def _evaluate_tables(tables: Datasets, node_count: int) -> ReportTable:
    """Evaluate with the smallest class divided among `node_count` nodes, and with all rows divided among them."""
    rows = []
    for name, dataset in tables.items():
        y = dataset.y_train
        labels, counts = np.unique(y, return_counts=True)
        minority_label = labels[counts.argmin()]
        minority_rows = sample_per_class(y, np.flatnonzero(y == minority_label), [len(y)])
        other_rows = np.flatnonzero(y != minority_label)
        reference_rows, _ = split_reference_rows(len(y))
        reference = take_rows(dataset.x_train, reference_rows)
        partitions_by_split = {
            "whole classes": [other_rows, minority_rows],
            f"smallest in {node_count}": [other_rows, *np.array_split(minority_rows, node_count)],
            "iid": split_rows(y, "iid", node_count, 0),
            "dirichlet:0.5": split_rows(y, "dirichlet:0.5", node_count, 0),
        }
        for split, partitions in partitions_by_split.items():
            (plaintext,) = _train_and_predict(dataset, partitions, OnocConfig(), ["open"])
            private_rows = [np.setdiff1d(partition, reference_rows) for partition in partitions]
            (rounded,) = _train_and_predict(dataset, private_rows, OnocConfig(decoder="kernel"), ["rounded"], reference)
            is_correct = plaintext.labels == dataset.y_test
            row = [name, split, f"{1 - is_correct.mean():.2%}"]
            row.append(f"{is_correct[dataset.y_test == minority_label].mean():.2f}")
            row += [f"{plaintext.confidence.mean():.1%}", f"{plaintext.unknown.mean():.1%}"]
            rows.append([*row, f"{(rounded.labels != dataset.y_test).mean():.2%}"])
    header = ["Data", "Split", "Test error", "Recall", "Mean confidence", "Rejected", "Hidden"]
    note = (
        f"The recall is the smallest class's. The requested rejection rate is {_REJECTION_RATE:.0%}. "
        "The last column is the test error of hidden probes, with the kernel decoder."
    )
    return ReportTable("Shared classes", header, rows, note)
