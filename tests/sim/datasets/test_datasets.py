import numpy as np
import pandas as pd
import pytest
from PIL import Image

from flower_base.errors import UserError
from flower_base.files.tables import read_table
from sim.datasets import load
from sim.datasets.dataset import split_holdout


def require_path(path):
    if not path.exists():
        pytest.skip(f"FLOWER_SIM_DATA has no {path.name}")
    return path


def write_table(path, labels):
    pd.DataFrame({"id": range(len(labels)), "size": 1.5, "Label": labels}).to_csv(path, index=False)
    return path


@pytest.fixture
def table_path(tmp_path):
    return write_table(tmp_path / "pets.csv", ["cat"] * 32 + ["dog"] * 8)


def test_split_holdout_is_stratified_and_keeps_single_row_class():
    y = np.repeat([0, 1, 2], [80, 20, 1])
    train_rows, holdout_rows = split_holdout(y, 0.25, seed=0)
    assert np.bincount(y[train_rows]).tolist() == [60, 15, 1]
    assert np.bincount(y[holdout_rows]).tolist() == [20, 5]


def test_load_holds_out_stratified_quarter(table_path):
    dataset = load(table_path, seed=1)
    assert dataset.y_test.tolist() == ["cat"] * 8 + ["dog"] * 2
    assert sorted([*dataset.x_train["id"], *dataset.x_test["id"]]) == list(range(40))


def test_seed_determines_test_rows(table_path):
    x_test = load(table_path, seed=1).x_test
    assert x_test.equals(load(table_path, seed=1).x_test)
    assert not x_test.equals(load(table_path, seed=2).x_test)


def test_drop_excludes_column_case_insensitively(table_path):
    assert list(load(table_path, drop=["ID"]).x_train) == ["size"]


def test_text_reads_column_as_strings(table_path):
    dataset = load(table_path, text=["id"])
    assert "7" in {*dataset.x_train["id"], *dataset.x_test["id"]}


def test_test_labels_are_matched_to_training_labels_or_dropped(tmp_path, table_path):
    dataset = load(table_path, test_data=write_table(tmp_path / "test.csv", ["CAT", "dog.", "eel"]))
    assert dataset.y_test.tolist() == ["cat", "dog"]
    assert len(dataset.x_test) == 2
    assert "'dog.' as 'dog'" in dataset.note
    assert "lacks the labels 'eel'" in dataset.note


def test_load_rejects_test_set_with_only_unseen_labels(tmp_path, table_path):
    with pytest.raises(UserError, match=r"\('0', '1'\) never occur in the training labels"):
        load(table_path, test_data=write_table(tmp_path / "test.csv", [0, 1]))


def test_ambiguous_integer_labels_require_task(tmp_path):
    path = write_table(tmp_path / "grades.csv", [8, 11, 11, 12, 15] * 8)
    with pytest.raises(UserError, match="--task"):
        load(path)
    assert set(load(path, task="classification").y_train) == {8, 11, 12, 15}


def test_test_table_is_parsed_with_training_schema(tmp_path):
    (tmp_path / "train.csv").write_text("n;size;y\nx;0,5;7.10\nx;1,5;7.1\n")
    (tmp_path / "test.csv").write_text("size;y\n1,250;7.10\n")
    dataset = load(tmp_path / "train.csv", test_data=tmp_path / "test.csv", drop=["n"])
    assert dataset.x_test["size"].tolist() == [1.25]
    assert dataset.y_test.tolist() == ["7.10"]


def test_regression_task_converts_labels_to_float(tmp_path):
    dataset = load(write_table(tmp_path / "counts.csv", [3, 4, 5] * 8), task="regression")
    assert dataset.task == "regression"
    assert dataset.y_train.dtype == float


def test_regression_task_rejects_text_labels():
    with pytest.raises(UserError, match="requires numeric labels"):
        load("breast-cancer", task="regression")


def test_npz_file_provides_test_set(tmp_path):
    np.savez(tmp_path / "data.npz", x_train=np.eye(2), y_train=[0, 1], x_test=[[5, 6]], y_test=[1])
    assert load(tmp_path / "data.npz").x_test.tolist() == [[5, 6]]


def test_image_directory_provides_test_set(tmp_path):
    for name in ("train/cat", "train/dog", "test/dog"):
        (tmp_path / name).mkdir(parents=True)
        Image.new("L", (4, 4)).save(tmp_path / name / "image.png")
    dataset = load(tmp_path)
    assert dataset.y_train.tolist() == ["cat", "dog"]
    assert dataset.y_test.tolist() == ["dog"]


def test_images_are_converted_to_one_bit_depth_and_colour_mode(tmp_path):
    for name in ("train/a", "train/b", "test/a"):
        (tmp_path / name).mkdir(parents=True)
        Image.fromarray(np.full((4, 6), 65535, np.uint16)).save(tmp_path / name / "grey.png")
        Image.new("RGB", (7, 6), "red").save(tmp_path / name / "red.png")
    grey, red = load(tmp_path).x_test
    assert (grey.shape, red.shape) == ((4, 6, 3), (6, 7, 3))
    assert (grey[0, 0].tolist(), red[0, 0].tolist()) == ([1, 1, 1], [1, 0, 0])


def test_max_rows_takes_stratified_sample_and_adds_note():
    dataset = load("digits", max_rows=200)
    assert set(np.bincount(dataset.y_train)) <= {19, 20, 21}
    assert dataset.x_train.shape[1:] == (8, 8)
    assert "A sample of" in dataset.note


def test_load_suggests_closest_dataset_name():
    with pytest.raises(UserError, match="Did you mean mnist"):
        load("minst")


def test_load_requires_label_option_without_default_label_column(tmp_path):
    (tmp_path / "unlabelled.csv").write_text("a,b\n1,2\n")
    with pytest.raises(UserError, match="--label"):
        load(tmp_path / "unlabelled.csv")


def test_load_rejects_test_table_with_missing_column(tmp_path):
    (tmp_path / "test.csv").write_text("id,label\n1,2\n")
    with pytest.raises(UserError, match="lacks the training columns"):
        load(write_table(tmp_path / "train.csv", [1, 2]), test_data=tmp_path / "test.csv")


def test_load_rejects_single_class(tmp_path):
    with pytest.raises(UserError, match="only one class"):
        load(write_table(tmp_path / "train.csv", ["a"] * 8))


@pytest.mark.parametrize(
    ("name", "subdirectory", "train_shape", "test_row_count"),
    [
        ("mnist-balanced", "mnist", (11702, 28, 28), 1948),
        ("arcene", "arcene", (100, 10_000), 100),
        ("dexter", "dexter", (300, 20_000), 300),
        ("dorothea-balanced", "dorothea", (156, 100_000), 68),
        ("madelon", "madelon", (2000, 500), 600),
    ],
)
def test_builtin_dataset_has_published_size(real_data, name, subdirectory, train_shape, test_row_count):
    require_path(real_data / subdirectory)
    dataset = load(name)
    assert (dataset.x_train.shape, len(dataset.y_test), dataset.note) == (train_shape, test_row_count, "")
    assert 0.44 <= dataset.y_train.mean() <= 0.5


def test_ht_sensor_train_and_test_recordings_are_disjoint(real_data):
    table = read_table(require_path(real_data / "ht_sensor/per_minute.csv.gz")).dropna()
    dataset = load("ht-sensor")
    train_ids, test_ids = (set(x.merge(table)["id"]) for x in (dataset.x_train, dataset.x_test))
    assert len(test_ids) > 15
    assert not train_ids & test_ids


def test_partial_copy_adds_note(real_data):
    require_path(real_data / "cifar10/cifar10_subset.npz")
    assert "10,000 of the 50,000" in load("cifar10-ship").note


def test_adult_loads_from_published_files(real_data):
    train_path, test_path = (require_path(real_data / f"tables/adult_{split}.csv.gz") for split in ("train", "test"))
    dataset = load(train_path, test_data=test_path, label="income")
    assert (dataset.y_test == ">50K").sum() == 3846
    assert dataset.x_train.isna().sum().sum() == 4262
    assert "'>50K.' as '>50K'" in dataset.note
