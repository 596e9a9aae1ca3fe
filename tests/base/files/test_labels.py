import numpy as np
import pytest

from flower_base.errors import RemoteSafeError, UserError
from flower_base.files.labels import infer_task
from flower_base.files.samples import read_table_samples


@pytest.fixture
def read_labels(tmp_path):
    def write_and_read(cells, **options):
        (tmp_path / "a.csv").write_text("x;y\n" + "".join(f"1;{cell}\n" for cell in cells.split()))
        return read_table_samples(tmp_path / "a.csv", "y", **options).y.tolist()

    return write_and_read


@pytest.mark.parametrize("task", [None, "classification"])
@pytest.mark.parametrize("cells", ["7.1 7.10 07.1 7.2", "01 02", "1.10 2.20", "31/01/2024 01/02/2024", "5% 10%"])
def test_class_labels_are_kept_verbatim(read_labels, cells, task):
    assert read_labels(cells, task=task) == cells.split()


@pytest.mark.parametrize("options", [{"task": "classification"}, {"kinds": {"y": "text"}}])
def test_alphanumeric_code_among_numbers_is_a_class_if_declared(read_labels, options):
    assert read_labels("250 401 428 V10", **options) == ["250", "401", "428", "V10"]


def test_alphanumeric_code_among_numbers_is_rejected_by_default(read_labels):
    with pytest.raises(UserError, match="'V10' is not a number"):
        read_labels("250 401 428 V10")


@pytest.mark.parametrize("task", [None, "classification", "regression"])
@pytest.mark.parametrize("cells", ["0 1 1", "0.0 1.0 1", "0,0 1,0 1,0", "0e+00 1e+00 1e+00"])
def test_integer_labels_are_independent_of_number_format(read_labels, cells, task):
    assert repr(read_labels(cells, task=task)) == "[0, 1, 1]"


def test_zero_padded_integers_require_a_task(read_labels):
    with pytest.raises(RemoteSafeError, match="--task"):
        read_labels("08 12 15 08")


@pytest.mark.parametrize(("cells", "expected"), [("08 12 15 08", [8, 12, 15, 8]), ("1.5 1.50 2.25", [1.5, 1.5, 2.25])])
def test_zero_padded_labels_are_numbers_for_regression(read_labels, cells, expected):
    assert read_labels(cells, task="regression") == expected


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        (np.arange(100) % 7, "classification"),
        (np.arange(99) % 3 + 1, "classification"),
        (np.array([0.5, 1.5] * 9), "classification"),
        (np.array(["1", "2", "9"]), "classification"),
        (np.arange(100) % 7 / 2, "regression"),
        (np.array([120, 95, 310, 180]), "regression"),
        (np.random.default_rng(0).poisson(40, 1000), "regression"),
    ],
)
def test_infer_task_recognizes_unambiguous_labels(y, expected):
    assert infer_task(y) == expected


@pytest.mark.parametrize(
    "y",
    [
        np.random.default_rng(0).poisson(1, 500),
        np.random.default_rng(0).binomial(20, 0.5, 400),
        np.arange(100) % 5 + 1,
        np.arange(1000) % 100,
    ],
)
def test_infer_task_rejects_ambiguous_labels_without_quoting_them(y):
    with pytest.raises(RemoteSafeError, match=r"^\D*--task\D*$"):
        infer_task(y)
