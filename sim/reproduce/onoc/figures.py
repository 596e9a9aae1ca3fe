"""The figures of the ON-OC paper."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from sklearn.manifold import TSNE


def _draw_tiles(axes: Axes, tiles: np.ndarray, column_labels: Sequence[object], colormap: str) -> None:
    """Draw `tiles` of shape (rows, columns, height, width) as a grid of unit squares."""
    row_count, column_count, height, _ = tiles.shape
    image = tiles.transpose(0, 2, 1, 3).reshape(row_count * height, -1)
    axes.imshow(image, colormap, vmin=0, extent=(0, column_count, row_count, 0), interpolation="nearest")
    axes.set_xticks(np.arange(column_count) + 0.5, list(map(str, column_labels)), fontsize=8)
    axes.set_yticks([])
    axes.set_xlabel("Node")


def plot_reconstructions(probes: np.ndarray, reconstructions: np.ndarray, classes: np.ndarray) -> Figure:
    """Plot the reconstructions and their error maps, with one row per probe and one column per node."""
    figure = Figure(figsize=(7.4, 4.3), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[len(classes) + 1, len(classes)])
    differences = reconstructions - probes[:, None]
    errors = np.abs(differences)
    _draw_tiles(left, np.concatenate([probes[:, None], reconstructions], 1), ["probe", *classes], "gray")
    _draw_tiles(right, errors, list(classes), "magma")
    for row, best_node in enumerate(errors.mean((2, 3)).argmin(1)):
        for axes, column in ((left, best_node + 1), (right, best_node)):
            axes.add_patch(Rectangle((column, row), 1, 1, fill=False, color="lime"))
    left.set_title("Reconstructions")
    right.set_title("Error maps")
    return figure


def plot_codebooks(codebooks: Sequence[np.ndarray], classes: np.ndarray) -> Figure:
    """Plot one column of centroids per node."""
    figure = Figure(figsize=(5, 2.9), layout="constrained")
    count = min(map(len, codebooks))
    _draw_tiles(figure.subplots(), np.stack([codebook[:count] for codebook in codebooks], 1), list(classes), "gray")
    return figure


def plot_training_curves(losses: Sequence[Sequence[float]], classes: np.ndarray, stop_loss: float) -> Figure:
    """Plot each node's loss by epoch."""
    figure = Figure(figsize=(5, 3), layout="constrained")
    axes = figure.subplots()
    for label, curve in zip(classes, losses, strict=True):
        axes.plot(range(1, len(curve) + 1), curve, label=str(label))
    axes.axhline(stop_loss, color="black", linestyle=":", label="stop")
    axes.set(xlabel="Epoch", ylabel="ℓ1 loss", ylim=0)
    axes.locator_params("x", integer=True)
    figure.legend(loc="outside right center", title="Node", fontsize=7, frameon=False)
    return figure


def plot_rate_distortion(points: np.ndarray) -> Figure:
    """Plot `points`, whose columns are the channel count and the mean errors of inliers and of outliers."""
    figure = Figure(figsize=(5, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(points[:, 0], points[:, 1:], "o-", label=["Inliers", "Outliers"])
    axes.set(xlabel="Channels kept", ylabel="Mean ℓ1 error", xscale="log", ylim=0)
    axes.set_xticks(points[:, 0], [f"{count:.0f}" for count in points[:, 0]])
    axes.legend(frameon=False)
    return figure


def plot_embeddings(stages: Mapping[str, np.ndarray], class_indices: np.ndarray) -> Figure:
    """Plot a t-SNE embedding of the same samples at each stage."""
    figure = Figure(figsize=(1.7 * len(stages), 1.9), layout="constrained")
    for axes, (name, x) in zip(figure.subplots(1, len(stages)), stages.items(), strict=True):
        embedding = TSNE(perplexity=min(30, len(x) / 4), max_iter=500, random_state=0).fit_transform(x)
        axes.scatter(*embedding.T, c=class_indices, s=2, cmap="tab10", vmin=0, vmax=9)
        axes.set_title(name, fontsize=8)
        axes.set(xticks=[], yticks=[])
    return figure
