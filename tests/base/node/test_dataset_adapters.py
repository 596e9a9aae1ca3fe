import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

from flower_base.errors import RemoteSafeError
from flower_base.node.dataset_adapters import to_samples_and_labels, unpack_dataset

PIXELS = np.random.default_rng(0).integers(256, size=(7, 4, 5), dtype=np.uint8)
LABELS = [0, 1, 2, 0, 1, 2, 0]
TENSOR_DATASET = TensorDataset(torch.tensor(PIXELS), torch.tensor(LABELS))


@pytest.fixture
def datasets():
    """The Hugging Face library. A flwr-datasets partition is one of its `Dataset`s."""
    return pytest.importorskip("datasets")


@pytest.fixture
def image_partition(datasets):
    images = [Image.fromarray(pixels).convert("P") for pixels in PIXELS]
    partition = datasets.Dataset.from_dict({"img": images, "kind": LABELS, "path": ["a"] * 7})
    return partition.cast_column("kind", datasets.ClassLabel(3))


@pytest.mark.parametrize(
    "dataset",
    [
        TENSOR_DATASET,
        DataLoader(TENSOR_DATASET, batch_size=3, shuffle=True, drop_last=True),
        DataLoader(TENSOR_DATASET, sampler=WeightedRandomSampler([1] * 7, 2)),
        DataLoader([{"img": x, "label": y} for x, y in zip(PIXELS, LABELS, strict=True)], batch_size=4),
    ],
    ids=["dataset", "shuffled", "weighted", "dict items"],
)
def test_each_sample_is_read_once_in_dataset_order(dataset):
    x, y = to_samples_and_labels(dataset)
    assert x.tolist() == PIXELS.tolist()
    assert list(y) == LABELS


def test_subset_sampler_selects_its_rows_in_order():
    x, _ = to_samples_and_labels(DataLoader(TENSOR_DATASET, batch_size=2, sampler=SubsetRandomSampler([5, 1, 3])))
    assert x.tolist() == PIXELS[1::2].tolist()


def test_batch_sampler_selects_its_ids_in_order():
    dataset = TensorDataset(*TENSOR_DATASET.tensors, torch.arange(10, 17))
    _, _, ids = unpack_dataset(DataLoader(dataset, batch_sampler=[[3, 1], [0]]))
    assert ids == [10, 11, 13]


def test_partition_of_palette_images_gives_pixels(image_partition):
    x, y = to_samples_and_labels(image_partition)
    assert x[..., 0].tolist() == PIXELS.tolist()
    assert y == LABELS


@pytest.mark.parametrize("use_loader", [False, True])
def test_partition_transform_is_applied(image_partition, use_loader):
    def convert_to_tensors(batch):
        return batch | {"img": [torch.tensor(np.asarray(image.convert("L")))[None] / 255 for image in batch["img"]]}

    dataset = image_partition.with_transform(convert_to_tensors)
    x, y = to_samples_and_labels(DataLoader(dataset, batch_size=4, shuffle=True) if use_loader else dataset)
    assert np.rint(x[:, 0] * 255).tolist() == PIXELS.tolist()
    assert list(y) == LABELS


def test_partition_of_scalar_columns_gives_table_and_ids(datasets):
    x, y, ids = unpack_dataset(datasets.Dataset.from_dict({"ID": ["a", "b"], "age": [30, None], "plan": ["x", "y"]}))
    assert list(x) == ["age", "plan"]
    assert x["age"].isna().tolist() == [False, True]
    assert y is None
    assert ids == ["a", "b"]


def test_array_column_beside_other_columns_is_rejected(datasets):
    with pytest.raises(RemoteSafeError, match="a column of arrays beside other columns"):
        unpack_dataset(datasets.Dataset.from_dict({"u": [[1, 2]], "v": [3]}))


def test_class_label_column_takes_precedence_over_column_named_y(datasets):
    partition = datasets.Dataset.from_dict({"x": [0.1], "y": [0.2], "activity": [1]})
    partition = partition.cast_column("activity", datasets.ClassLabel(2))
    x, y = to_samples_and_labels(DataLoader(Subset(partition, [0])))
    assert list(x) == ["x", "y"]
    assert y == [1]
