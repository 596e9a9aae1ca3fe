"""Where only classification is possible, integer labels are classes without `--task`."""

import numpy as np
import pytest

from flower_base.errors import UserError
from sim.compare.plan import ComparisonOptions, create_plan
from sim.run import run
from sim.spec import RunSpec

UNEVEN_LABELS = np.repeat([0, 1, 2], [20, 30, 70])


def save_dataset(directory, y):
    path = directory / "data.npz"
    np.savez(path, x=np.random.default_rng(0).normal(10 * y[:, None], size=(len(y), 3)), y=y)
    return str(path)


def test_onoc_classifies_uneven_classes(tmp_path):
    assert run(RunSpec(method="onoc", dataset=save_dataset(tmp_path, UNEVEN_LABELS))).scores["accuracy"] == 1


@pytest.mark.parametrize("options", [{"method": "class-means"}, {"method": "fedavg", "split": "dirichlet:1"}])
@pytest.mark.parametrize("y", [UNEVEN_LABELS, np.repeat(np.arange(100, 160, 2), 4)], ids=["uneven", "many"])
def test_classifier_or_label_split_implies_classes(tmp_path, options, y):
    assert RunSpec(dataset=save_dataset(tmp_path, y), **options).load_dataset().task == "classification"


def test_all_runs_of_a_class_split_comparison_have_classes(tmp_path):
    options = ComparisonOptions(data=save_dataset(tmp_path, UNEVEN_LABELS), methods=("onoc", "pooled"), quick=True)
    tasks = [entry.spec.load_dataset().task for entry in create_plan(options.resolve_task())]
    assert tasks == ["classification"] * 2


def test_comparison_that_supports_regression_requires_the_task(tmp_path):
    options = ComparisonOptions(data=save_dataset(tmp_path, UNEVEN_LABELS), split="iid", methods=("ridge-head",))
    with pytest.raises(UserError, match="--task"):
        create_plan(options.resolve_task())


@pytest.mark.parametrize("y", [np.arange(120) * 7, UNEVEN_LABELS + 0.5], ids=["distinct", "fractional"])
def test_onoc_refuses_a_regression_target(tmp_path, y):
    with pytest.raises(UserError, match="ON-OC is a classifier"):
        run(RunSpec(method="onoc", dataset=save_dataset(tmp_path, y)))
