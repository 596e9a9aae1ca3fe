"""With the same seed, every method gives the same result on every transport."""

import numpy as np
import psutil
import pytest
from sklearn.datasets import load_breast_cancer

from flower_base.errors import UserError
from sim.run import run
from sim.spec import RunSpec

SPECS = {
    "onoc": RunSpec(method="onoc", nodes=2, max_rows=150, settings={"seed": 3}),
    "dmlp": RunSpec(method="dmlp", nodes=2, settings={"seed": 3, "max-rounds": 3}),
    "dmlp-blind": RunSpec(method="dmlp-blind", nodes=2, settings={"seed": 3, "max-rounds": 1}),
    "fedavg": RunSpec(method="fedavg", dataset="breast-cancer", nodes=2, split="iid", settings={"max-rounds": 1}),
}


@pytest.fixture(scope="module")
def arrays_path(tmp_path_factory):
    """The breast cancer data in a file. A SuperNode would import scikit-learn and pandas to load it by name."""
    path = tmp_path_factory.mktemp("data") / "breast-cancer.npz"
    data = load_breast_cancer()
    np.savez(path, x=data.data, y=data.target_names[data.target])
    return path


def get_descendant_processes():
    return set(psutil.Process().children(recursive=True))


# The transports that use `flwr run` are slow, so they are tested with only some of the methods.
@pytest.mark.parametrize(
    ("method", "transport"),
    [
        *((method, "grpc") for method in SPECS),
        *(pytest.param(method, "simulation", marks=pytest.mark.ray) for method in ("dmlp", "fedavg")),
        ("dmlp-blind", "superlink"),
        ("dmlp-blind", "direct"),
    ],
)
def test_transport_matches_local_result_and_leaves_no_process(method, transport, arrays_path, proxy, monkeypatch):
    spec = SPECS[method]
    if method == "dmlp-blind" or transport == "simulation":
        spec = spec.model_copy(update={"dataset": str(arrays_path)})
    if method == "fedavg":  # Each of Ray's workers would import torch.
        monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    monkeypatch.setenv("http_proxy", proxy.address)
    existing_processes = get_descendant_processes()
    started_processes = set()
    events = []

    def record_progress(event):
        events.append(event)
        started_processes.update(get_descendant_processes() - existing_processes)

    local_result = run(spec)
    expected = local_result.outcome
    outcome = run(spec.model_copy(update={"link": transport}), record_progress).outcome

    assert local_result.scores["accuracy"] > 0.85
    np.testing.assert_array_equal(outcome.predictions, expected.predictions)
    np.testing.assert_allclose(outcome.probabilities, expected.probabilities, atol=1e-3)
    assert outcome.rounds == expected.rounds
    assert outcome.bytes_up == pytest.approx(expected.bytes_up, rel=0.01)
    assert any(event.activity for event in events)
    assert not proxy.called()
    assert started_processes
    _, remaining_processes = psutil.wait_procs(started_processes, timeout=0)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in remaining_processes)


@pytest.mark.parametrize("transport", ["local", "grpc", pytest.param("simulation", marks=pytest.mark.ray)])
def test_node_error_fails_run_with_its_message(transport, tmp_path, monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # Ray starts one worker for each core.
    np.savez(tmp_path / "rows.npz", x=np.random.default_rng(0).random((40, 4)), y=np.arange(40) % 2)
    spec = RunSpec(dataset=str(tmp_path / "rows.npz"), link=transport, settings={"preset": "paper"})
    with pytest.raises(UserError, match=r"node-001: .*decoder.* images"):
        run(spec)


def test_stock_fedavg_rejects_direct_transport():
    with pytest.raises(UserError, match="has no direct connection"):
        run(SPECS["fedavg"].model_copy(update={"link": "direct"}))


def test_modified_data_file_is_reloaded(tmp_path):
    x = np.random.default_rng(0).random((80, 4))
    for classes in ([0, 1], [5, 6]):
        np.savez(tmp_path / "rows.npz", x=x, y=classes * 40)
        assert run(RunSpec(dataset=str(tmp_path / "rows.npz"))).outcome.classes == classes
