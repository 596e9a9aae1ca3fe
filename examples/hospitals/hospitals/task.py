"""The data: scikit-learn's digits, from the UCI repository (Alpaydin and Kaynak)."""

import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, Subset, TensorDataset

CLASS_COUNT = 4


def _load_images() -> TensorDataset:
    """Return the digits with pixels from 0 to 1. ON-OC's encoder normalizes them itself."""
    digits = load_digits(n_class=CLASS_COUNT)
    return TensorDataset(torch.tensor(digits.images / 16)[:, None], torch.tensor(digits.target))


def load_data(partition_id: int, partition_count: int) -> tuple[DataLoader, DataLoader]:
    """Return a hospital's training images, of its own classes, and its test images, of any class."""
    images = _load_images()
    train = [row for row in range(100, len(images)) if images[row][1] % partition_count == partition_id]
    test = range(8 + partition_id, 32, partition_count)
    return DataLoader(Subset(images, train), 32, shuffle=True), DataLoader(Subset(images, test), 32)


def load_probes() -> torch.Tensor:
    """Return the images that the server classifies."""
    return _load_images()[:8][0]
