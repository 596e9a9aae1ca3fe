"""Reproduce the experiments of Ullmann et al. (2020) with the `paper` preset."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flower_base.errors import RemoteSafeError
from flower_base.evaluation.html_page import ReportFigure, ReportSection
from flower_base.evaluation.report_table import ReportTable
from flower_onoc.config import OnocConfig
from flower_onoc.distortions import Vgg, compute_l1_distortion, compute_threshold_distortion
from flower_onoc.limits import MIN_CLUSTER_SIZE
from flower_onoc.models.autoencoder import AutoencoderPipeline
from flower_onoc.owner import Owner
from flower_onoc.samples import Images
from sim.datasets import Dataset, load
from sim.reproduce import create_table_section
from sim.reproduce.onoc import figures

log = logging.getLogger(__name__)

Distortion = Callable[[Tensor, Tensor], Tensor]

_THRESHOLDS = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7)
_SWEEP_ROW_COUNT = 10_000
_EMBEDDING_ROW_COUNT = 1_000
_BATCH_SIZE = 500


class ClassAutoencoders:
    """One autoencoder per class, and each one's reconstructions of the test images, which no server receives."""

    def __init__(self, dataset: Dataset, device: str, **settings: Any) -> None:
        log.info("Training the paper's decoders on %s with %s.", dataset.name, settings or "defaults")
        self.dataset = dataset
        self.config = OnocConfig(preset="paper", **settings)
        self.pipeline = AutoencoderPipeline(self.config, Owner(device=device))
        self.classes = np.unique(dataset.y_train)
        self.test_class_indices = np.searchsorted(self.classes, dataset.y_test)
        rng = np.random.default_rng(0)
        class_images = (Images.from_arrays(dataset.x_train[dataset.y_train == label]) for label in self.classes)
        self.models = [self.pipeline.fit(x, np.ones(len(x)), MIN_CLUSTER_SIZE, rng)[0] for x in class_images]
        self.test_features = self.pipeline.encode(Images.from_arrays(dataset.x_test))
        self.reconstructions = [self.pipeline.reconstruct(model, self.test_features) for model in self.models]

    def compute_errors(self, distortion: Distortion = compute_l1_distortion) -> np.ndarray:
        """Compute the reconstruction errors, with shape (test images, classes)."""
        probe_batches = self.test_features.images.split(_BATCH_SIZE)
        errors = [
            torch.cat(list(map(distortion, probe_batches, images.split(_BATCH_SIZE), strict=True)))
            for images in self.reconstructions
        ]
        return torch.stack(errors, 1).cpu().numpy()

    def format_error_rate(self, distortion: Distortion = compute_l1_distortion) -> str:
        """Format the test error of classifying by the smallest reconstruction error."""
        return f"{(self.compute_errors(distortion).argmin(1) != self.test_class_indices).mean():.2%}"


def run_paper_experiments(quick: bool, device: str) -> Iterator[ReportSection]:
    """Yield each section. With `quick`, the data are three classes of the embedded digits."""
    train = partial(ClassAutoencoders, device=device)
    if quick:
        digits = load("digits")
        datasets = [digits.select_rows(*(np.flatnonzero(y < 3)[:90] for y in (digits.y_train, digits.y_test)))]
        train = partial(train, max_epochs=2)
    else:
        datasets = [load("mnist"), load("fashion-mnist")]
    runs = [train(dataset) for dataset in datasets]
    yield _compare_distortions(runs, include_vgg=not quick)
    yield _visualize_models(runs[0])
    sample = datasets[0].subsample(_SWEEP_ROW_COUNT, 0)
    first_channels = (80, 17) if quick else (81, 80, 73, 49, 17, 1)
    yield _compare_rates([train(sample, kept_from=channel) for channel in first_channels])
    centroid_counts = (1, 5) if quick else (1, 2, 5, 10, 20, 50)
    yield _compare_codebook_sizes([train(sample, centroids=count) for count in centroid_counts])


def _compare_distortions(runs: Sequence[ClassAutoencoders], include_vgg: bool) -> ReportSection:
    distortions: dict[str, Distortion] = {"ℓ1": compute_l1_distortion}
    distortions |= {f"d_t, t={t}": partial(compute_threshold_distortion, t=t) for t in _THRESHOLDS}
    text = "The paper's result tables were not available, so these values are not compared with them."
    if include_vgg:
        try:
            distortions["d_VGG"] = Vgg()
        except (RemoteSafeError, OSError) as error:
            text += f" d_VGG is left out. {error}"
    rows = [[name, *(run.format_error_rate(distortion) for run in runs)] for name, distortion in distortions.items()]
    header = ["Distortion", *(run.dataset.name for run in runs)]
    note = "The paper preset, with one node per class. One run."
    return create_table_section("Test error by distortion", header, rows, note, heading="Distortions", text=text)


def _visualize_models(run: ClassAutoencoders) -> ReportSection:
    first_rows = [int(np.argmax(run.test_class_indices == index)) for index in range(len(run.classes))]
    probes = run.test_features.images[first_rows, 0].cpu().numpy()
    reconstructions = torch.stack([images[first_rows, 0] for images in run.reconstructions], 1).cpu().numpy()
    codebooks = [model.arrays["codebook"][:, 0] for model in run.models]
    losses = [model.meta["losses"] for model in run.models]
    plots = {
        "Reconstructions: one probe per class at each node, and the error maps. The smallest error is framed.": (
            figures.plot_reconstructions(probes, reconstructions, run.classes)
        ),
        "Codebooks: each node's centroids of channel 0.": figures.plot_codebooks(codebooks, run.classes),
        "Training curves: each node's ℓ1 loss.": figures.plot_training_curves(
            losses, run.classes, run.config.stop_loss
        ),
        "t-SNE by stage: test images, coloured by class.": figures.plot_embeddings(*_compute_stages(run)),
    }
    images = [ReportFigure.from_matplotlib(caption, plot) for caption, plot in plots.items()]
    return ReportSection(f"Inside the nodes, on {run.dataset.name}", figures=images)


def _compute_stages(run: ClassAutoencoders) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return some test images at each stage of the first class's pipeline, and their class indices."""
    rows = slice(_EMBEDDING_ROW_COUNT)
    features = run.test_features.take(rows)
    network = run.pipeline.load_network(run.models[0], features)
    stages = {
        "Pixels": features.images,
        "Scattering": run.pipeline.encoder.scattering(features.images),
        f"Quantized at node {run.classes[0]}": network.compute_latent(features),
        f"Rebuilt at node {run.classes[0]}": run.reconstructions[0][rows],
    }
    vectors = {name: stage.flatten(1).cpu().numpy() for name, stage in stages.items()}
    return vectors | {"All nodes' errors": run.compute_errors()[rows]}, run.test_class_indices[rows]


def _compare_rates(runs: Sequence[ClassAutoencoders]) -> ReportSection:
    rows = []
    points = []
    for run in runs:
        errors = run.compute_errors()
        channel_count = 1 + run.test_features.kept_channels.shape[1]
        is_inlier = run.test_class_indices[:, None] == np.arange(errors.shape[1])
        mean_errors = errors[is_inlier].mean(), errors[~is_inlier].mean()
        points.append((channel_count, *mean_errors))
        error_cells = (f"{error:.4f}" for error in mean_errors)
        rows.append([str(run.config.kept_from), str(channel_count), *error_cells, run.format_error_rate()])
    header = ["i*", "Channels kept", "ℓ1 of inliers", "ℓ1 of outliers", "Test error"]
    caption = "Rate-distortion curves: probes of a node's class and of all other classes, as i* decreases."
    return ReportSection(
        "Rate and distortion",
        tables=[ReportTable("Distortion by rate", header, rows, _describe_sweep(runs[0].dataset))],
        figures=[ReportFigure.from_matplotlib(caption, figures.plot_rate_distortion(np.array(points)))],
    )


def _compare_codebook_sizes(runs: Sequence[ClassAutoencoders]) -> ReportSection:
    threshold = runs[0].config.threshold
    distortion = partial(compute_threshold_distortion, t=threshold)
    rows = [[str(run.config.centroids), run.format_error_rate(), run.format_error_rate(distortion)] for run in runs]
    header = ["K", "ℓ1", f"d_t, t={threshold}"]
    note = _describe_sweep(runs[0].dataset)
    return create_table_section("Test error by codebook size", header, rows, note, heading="The sweep over K")


def _describe_sweep(dataset: Dataset) -> str:
    return f"On {len(dataset.y_train):,} training images of {dataset.name}. One run each."
