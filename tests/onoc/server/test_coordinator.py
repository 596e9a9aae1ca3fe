import numpy as np
import pandas as pd
import pytest

from flower_base.errors import UserError
from flower_onoc import OnocConfig, Owner
from tests.onoc.federation import (
    TINY_CONFIG,
    create_blob_runtimes,
    create_runtime,
    generate_blob_probes,
    generate_blobs,
    run_job,
)

PROBES, LABELS = generate_blob_probes(5)


@pytest.fixture(scope="module")
def trained_runtimes():
    runtimes = create_blob_runtimes()
    run_job(runtimes, nodes=2)
    return runtimes


def test_nodes_can_hold_several_classes_and_share_them():
    runtimes = [
        create_runtime("a", np.vstack([generate_blobs(0), generate_blobs(1)]), [0] * 40 + [1] * 40),
        create_runtime("b", np.vstack([generate_blobs(2), generate_blobs(1, seed=2)]), [2] * 40 + [1] * 40),
    ]
    assert run_job(runtimes, PROBES).labels.tolist() == LABELS


def test_all_mismatches_between_nodes_are_reported_together():
    table = pd.DataFrame({"age": np.arange(9.0), "ward": "east"})
    runtimes = [
        create_runtime("a", table, 0),
        create_runtime("b", table[["age"]].astype(str), 1, Owner(encoder=np.abs)),
    ]
    run_job(runtimes[:1], config=OnocConfig(rank=7))
    with pytest.raises(UserError) as error:
        run_job(runtimes, config=OnocConfig())
    assert "rank is 7 at a; 100 at the server" in str(error.value)
    assert "encoder is absent at a; absolute at b" in str(error.value)
    assert "'age' is number at a; text at b" in str(error.value)
    assert "'ward' is text at a; absent at b" in str(error.value)


@pytest.mark.parametrize("config", [None, TINY_CONFIG], ids=["predict", "train"])
def test_node_count_still_requires_node_from_training(trained_runtimes, config):
    with pytest.raises(UserError, match="node-2 took part before"):
        run_job(trained_runtimes[:2], PROBES, config)


def test_node_count_still_requires_known_node(trained_runtimes):
    with pytest.raises(UserError, match="other took part before"):
        run_job(trained_runtimes, PROBES, config=None, known_nodes=["other"])


def test_allow_missing_reports_absent_node(trained_runtimes):
    prediction = run_job(trained_runtimes[:2], PROBES, config=None, allow_missing=True)
    assert set(prediction.missing) == {"node-2"}


def test_node_names_select_subset_of_trained_nodes(trained_runtimes):
    prediction = run_job(trained_runtimes[:2], PROBES, config=None, nodes=["node-0", "node-1"])
    assert prediction.classes.tolist() == [0, 1]


def test_calibration_ignores_classes_of_missing_node(trained_runtimes):
    probes = generate_blobs(1, 5, seed=2)
    prediction = run_job(
        trained_runtimes[:2], probes, config=None, nodes=3, labelled=generate_blob_probes(9), allow_missing=True
    )
    assert set(prediction.labels) == {1}
    assert set(prediction.missing) == {"node-2"}
