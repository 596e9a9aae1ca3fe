"""Both strategies under Flower's built-in loops, in the Message API and in the classic API."""

import gc
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pandas as pd
import pytest
from flwr.app import ArrayRecord, Context, Error, Message, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.common.constant import ErrorCode
from flwr.compat.client.app import start_client_internal
from flwr.compat.server.app import start_grpc_server
from flwr.server import Server, SimpleClientManager
from flwr.server.strategy import FedAvg
from flwr.serverapp.strategy import Strategy
from grpc import RpcError
from sklearn.datasets import load_iris

import flower_dmlp
import flower_onoc
from flower_base.errors import UserError
from flower_base.storage.store import Store
from flower_dmlp import DmlpClassicStrategy, DmlpConfig, DmlpStrategy
from flower_dmlp.server.records import load_training_record
from flower_onoc import OnocClassicStrategy, OnocStrategy
from sim.transports.grids import LocalGrid
from sim.transports.processes import find_free_port

X, Y = load_iris(return_X_y=True)


def load_class(context):
    mask = context.node_config["partition-id"] == Y
    return X[mask], Y[mask]


def load_columns(context):
    return X[:, context.node_config["partition-id"] :: 3], Y


def load_columns_with_private_labels(context):
    x, y = load_columns(context)
    return x, None if context.node_config["partition-id"] else y


@pytest.fixture
def grid():
    app = ClientApp()
    flower_onoc.register(app, load_class)
    flower_dmlp.register(app, load_columns, load_columns)
    return LocalGrid(app, 3)


def test_onoc_finishes_in_one_round_of_flowers_loop(grid):
    strategy = OnocStrategy(open_probes=True, nodes=3, probes=X)
    result = Strategy.start(strategy, grid, ArrayRecord(), num_rounds=1)
    assert strategy.finished
    assert not result.arrays
    assert (strategy.result.labels == Y).mean() > 0.9


def test_onoc_predicts_in_later_run_from_node_stores(grid):
    strategy = OnocStrategy(open_probes=True, nodes=3, probes=X)
    strategy.start(grid)
    prediction = OnocStrategy(open_probes=True, nodes=3).predict(grid, X)
    np.testing.assert_array_equal(prediction.labels, strategy.result.labels)


def test_dmlp_finishes_within_flowers_loop_and_then_sends_nothing(grid):
    strategy = DmlpStrategy(DmlpConfig(max_rounds=6), nodes=3)
    result = Strategy.start(strategy, grid, ArrayRecord(), num_rounds=20)
    assert strategy.finished
    assert max(result.train_metrics_clientapp) <= strategy.result.rounds == 6
    assert strategy.configure_train(21, ArrayRecord(), {}, grid) == []
    assert (strategy.predict(grid).labels() == Y).mean() > 0.9


@pytest.mark.parametrize("start", [Strategy.start, DmlpStrategy.start])
def test_round_cap_keeps_best_model_so_far_and_warns(grid, start, caplog):
    strategy = DmlpStrategy(nodes=3)
    start(strategy, grid, ArrayRecord(), num_rounds=3)
    assert strategy.result.rounds == 3
    assert "round cap" in caplog.text
    assert (strategy.predict(grid).labels() == Y).mean() > 0.8


def test_dmlp_predicts_in_later_run_from_server_store(grid, tmp_path):
    first = DmlpStrategy(nodes=3, store=tmp_path)
    first.start(grid)
    later = DmlpStrategy(nodes=3, store=tmp_path)
    np.testing.assert_array_equal(later.predict(grid).values, first.predict(grid).values)


def test_dmlp_does_not_train_over_finished_model(grid, tmp_path):
    DmlpStrategy(DmlpConfig(max_rounds=1), nodes=3, store=tmp_path).start(grid)
    with pytest.raises(UserError, match="finished model"):
        DmlpStrategy(nodes=3, store=tmp_path).start(grid)


@pytest.mark.parametrize("num_rounds", [1, 3, 9])
def test_encrypted_mode_trains_under_flowers_loop_and_label_holder_keeps_predictions(num_rounds, tmp_path):
    output_path = tmp_path / "predictions.csv"
    app = ClientApp()
    flower_dmlp.register(app, load_columns_with_private_labels, load_columns, flower_dmlp.Owner(out=output_path))
    grid = LocalGrid(app, 3)
    strategy = DmlpStrategy(nodes=3)
    Strategy.start(strategy, grid, ArrayRecord(), num_rounds=num_rounds)
    assert strategy.result.is_encrypted
    assert strategy.result.rounds == min(num_rounds, 4)
    assert strategy.predict(grid).kept_by == "node-0"
    assert (pd.read_csv(output_path)["prediction"] == Y).mean() > 0.9


def test_error_for_app_without_handlers_names_register():
    def reply_like_supernode(message, context):
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, "No query"), reply_to=message)

    with pytest.raises(UserError, match=r"flower_dmlp\.register"):
        DmlpStrategy(nodes=2, join_timeout=0).start(LocalGrid(reply_like_supernode, 2))


class IncrementingClient(NumPyClient):
    def fit(self, parameters, config):
        return [weights + 1 for weights in parameters], 1, {}


@contextmanager
def connect_classic_clients(load_dmlp_data):
    """Yield the manager of three gRPC clients, each of which serves ON-OC, DMLP and FedAvg."""
    address = f"127.0.0.1:{find_free_port()}"

    def run_client(index):
        context = Context(1, index, {"partition-id": index}, RecordDict(), {})
        dmlp_client = flower_dmlp.classic_client(
            context,
            load_dmlp_data,
            load_columns,
            owner=flower_dmlp.Owner(share_predictions=True),
            fallback=IncrementingClient().to_client(),
            load_test=load_dmlp_data,
        )
        client = flower_onoc.classic_client(
            context, load_class, flower_onoc.Owner(open_probes=True), fallback=dmlp_client, load_test=lambda _: (X, Y)
        )
        with suppress(RpcError, StopIteration):
            start_client_internal(server_address=address, node_config={}, client=client)

    client_manager = SimpleClientManager()
    grpc_server = start_grpc_server(client_manager, address)
    try:
        for index in range(3):
            threading.Thread(target=run_client, args=[index], daemon=True).start()
        client_manager.wait_for(3)
        yield client_manager
    finally:
        grpc_server.stop(grace=0).wait()


@pytest.fixture(scope="module")
def classic_clients():
    with connect_classic_clients(load_columns) as client_manager:
        yield client_manager


@pytest.fixture(scope="module")
def encrypted_classic_clients():
    with connect_classic_clients(load_columns_with_private_labels) as client_manager:
        yield client_manager


def run_classic_loop(client_manager, strategy, num_rounds):
    """Return the loop's `History`, and its final parameters."""
    server = Server(client_manager=client_manager, strategy=strategy)
    history, _ = server.fit(num_rounds, timeout=None)
    return history, server.parameters


def test_classic_onoc_trains_evaluates_and_predicts(classic_clients):
    predictions = []
    strategy = OnocClassicStrategy(open_probes=True, nodes=3, probes=X, on_result=predictions.append)
    history, _ = run_classic_loop(classic_clients, strategy, num_rounds=1)
    ((_, accuracy),) = history.metrics_distributed["accuracy"]
    assert accuracy > 0.85
    assert (predictions[0].labels == Y).mean() > 0.9


@pytest.mark.parametrize("clients_fixture", ["classic_clients", "encrypted_classic_clients"])
def test_classic_dmlp_trains_evaluates_and_predicts(clients_fixture, request, tmp_path):
    clients = request.getfixturevalue(clients_fixture)
    history, _ = run_classic_loop(clients, DmlpClassicStrategy(nodes=3, store=tmp_path, num_rounds=5), num_rounds=5)
    ((_, accuracy),) = history.metrics_distributed["accuracy"]
    assert accuracy > 0.85
    predictions = []
    run_classic_loop(clients, DmlpClassicStrategy.predictor(tmp_path, on_result=predictions.append), num_rounds=1)
    assert (predictions[0].labels() == Y).mean() > 0.85


def test_classic_client_passes_fedavg_to_fallback(classic_clients):
    strategy = FedAvg(initial_parameters=ndarrays_to_parameters([np.zeros(1)]), fraction_evaluate=0)
    _, parameters = run_classic_loop(classic_clients, strategy, num_rounds=2)
    assert parameters_to_ndarrays(parameters)[0] == [2]


def test_classic_strategy_without_num_rounds_runs_whole_job_in_first_round(classic_clients):
    strategy = DmlpClassicStrategy(DmlpConfig(max_rounds=5), nodes=3)
    run_classic_loop(classic_clients, strategy, num_rounds=1)
    assert strategy.result.rounds == 5


def test_classic_loop_that_ends_before_num_rounds_reports_missing_result(classic_clients, caplog):
    strategy = DmlpClassicStrategy(nodes=3, num_rounds=5)
    run_classic_loop(classic_clients, strategy, num_rounds=1)
    with pytest.raises(UserError, match="more rounds"):
        _ = strategy.result
    del strategy
    gc.collect()
    assert "has no result" in caplog.text


@pytest.mark.parametrize(
    ("imports", "heavy_module"),
    [
        ("from flower_onoc import OnocStrategy; from flower_dmlp import DmlpStrategy", "torch"),
        ("import flower_onoc.cli.commands, flower_dmlp.cli.commands, sim.cli", "numpy"),
        ("import flower_onoc.cli.commands, flower_dmlp.cli.commands, sim.cli", "flwr"),
    ],
)
def test_servers_and_commands_import_heavy_modules_lazily(imports, heavy_module):
    script = f"{imports}; import sys; assert {heavy_module!r} not in sys.modules"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


class TestOnocWithMissingNode:
    @pytest.fixture
    def strategy(self, grid):
        """A strategy that trained on three nodes, of which the last has left `grid`."""
        strategy = OnocStrategy(open_probes=True, nodes=2, join_timeout=0)
        strategy.start(grid)
        grid._nodes.popitem()
        return strategy

    def test_predict_requires_every_node_that_trained(self, strategy, grid):
        with pytest.raises(UserError, match="node-2 did not join"):
            strategy.predict(grid, X)

    @pytest.mark.usefixtures("strategy")
    def test_predict_in_later_run_requires_every_node_that_trained(self, grid):
        with pytest.raises(UserError, match="node-2 took part before"):
            OnocStrategy(open_probes=True, nodes=2).predict(grid, X)

    def test_predict_with_allow_missing_names_missing_node(self, strategy, grid):
        assert set(strategy.predict(grid, X, allow_missing=True).missing) == {"node-2"}


def test_two_apps_in_one_process_do_not_share_nodes(grid):
    def add_label_offset(load_data):
        def load_with_offset(context):
            x, y = load_data(context)
            return x, y + 7

        return load_with_offset

    other_app = ClientApp()
    flower_onoc.register(other_app, add_label_offset(load_class))
    owner = flower_dmlp.Owner(task="classification")
    flower_dmlp.register(other_app, add_label_offset(load_columns), load_columns, owner)
    for current_grid, expected_labels in [(grid, Y), (LocalGrid(other_app, 3), Y + 7), (grid, Y)]:
        onoc = OnocStrategy(open_probes=True, nodes=3, probes=X)
        onoc.start(current_grid)
        dmlp = DmlpStrategy(DmlpConfig(max_rounds=6), nodes=3)
        dmlp.start(current_grid)
        assert (onoc.result.labels == expected_labels).mean() > 0.9
        assert (dmlp.predict(current_grid).labels() == expected_labels).mean() > 0.85


def test_strategy_locks_store_only_during_training(grid, tmp_path):
    def start_second_training_and_interrupt(round_):
        with pytest.raises(UserError, match="Another training is using the store"):
            DmlpStrategy(nodes=3, store=tmp_path, overwrite=True).start(grid)
        raise KeyboardInterrupt

    interrupted = DmlpStrategy(nodes=3, store=tmp_path, on_round=start_second_training_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        interrupted.start(grid)
    later = DmlpStrategy(DmlpConfig(max_rounds=2), nodes=3, store=tmp_path)
    later.start(grid)
    assert later.finished


def test_job_cut_short_by_flowers_loop_does_not_replace_finished_model(grid, tmp_path):
    first = DmlpStrategy(DmlpConfig(max_rounds=6), nodes=3, store=tmp_path)
    first.start(grid)
    second = DmlpStrategy(nodes=3, store=tmp_path, overwrite=True)
    Strategy.start(second, grid, ArrayRecord())
    with pytest.raises(UserError, match="keeps its earlier model"):
        _ = second.result
    assert load_training_record(Store(tmp_path)) == first.result
