"""The strategies' arguments and logs follow those of Flower's own strategies."""

import inspect
import logging

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import Strategy

import flower_dmlp
import flower_onoc
from flower_base.errors import UserError
from flower_dmlp import DmlpClassicStrategy, DmlpConfig, DmlpStrategy
from flower_onoc import OnocClassicStrategy, OnocConfig, OnocStrategy
from sim.transports.grids import LocalGrid
from tests.dmlp.federation import make_table
from tests.onoc.federation import generate_blobs

X, Y = make_table()
STRATEGIES = [DmlpStrategy, OnocStrategy, DmlpClassicStrategy, OnocClassicStrategy]


def load_columns(context):
    return X[:, context.node_config["partition-id"] :: 2], Y


def load_class(context):
    label = context.node_config["partition-id"]
    return generate_blobs(label), label


@pytest.fixture
def grid():
    app = ClientApp()
    flower_dmlp.register(app, load_columns, load_columns, load_test=load_columns)
    flower_onoc.register(app, load_class)
    return LocalGrid(app, 2)


@pytest.mark.parametrize("strategy_class", [DmlpStrategy, OnocStrategy])
def test_start_takes_flowers_parameters_in_order(strategy_class):
    expected = list(inspect.signature(Strategy.start).parameters)
    assert list(inspect.signature(strategy_class.start).parameters)[: len(expected)] == expected


@pytest.mark.parametrize(
    "function",
    [*STRATEGIES, DmlpClassicStrategy.predictor, DmlpStrategy.predict, OnocStrategy.predict],
)
def test_every_option_is_named_and_typed(function):
    parameters = dict(inspect.signature(function).parameters)
    parameters.pop("self", None)
    for parameter in parameters.values():
        assert parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        assert parameter.annotation is not parameter.empty


@pytest.mark.parametrize("strategy_class", STRATEGIES)
def test_unknown_option_error_names_the_strategy(strategy_class):
    with pytest.raises(TypeError, match=rf"^{strategy_class.__name__}\..*'min_available_nodes'"):
        strategy_class(min_available_nodes=2)


def test_should_stop_ends_training_with_a_usable_model(grid):
    calls = []

    def should_stop(server_round, result):
        calls.append((server_round, list(result.train_metrics_clientapp)))
        return server_round == 2

    strategy = DmlpStrategy()
    result = strategy.start(grid, should_stop=should_stop)
    assert calls == [(1, [1]), (2, [1, 2])]
    assert strategy.result.rounds == 2
    assert result.evaluate_metrics_clientapp[2]["auc"] > 0.9


def test_evaluate_fn_is_called_before_and_after_each_round(grid):
    result = DmlpStrategy().start(
        grid, num_rounds=2, evaluate_fn=lambda server_round, _: MetricRecord({"n": server_round})
    )
    assert list(result.evaluate_metrics_serverapp) == [0, 1, 2]


def test_result_does_not_resume_a_job_that_an_exception_ended(grid):
    strategy = DmlpStrategy()
    with pytest.raises(ZeroDivisionError):
        strategy.start(grid, should_stop=lambda server_round, result: 1 / 0)
    with pytest.raises(UserError, match="has not finished"):
        _ = strategy.result


def test_start_logs_summary_and_rounds_to_flowers_logger(grid, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("flower_base"), "handlers", [])  # As in a new process.
    DmlpStrategy(DmlpConfig(max_rounds=2)).start(grid)
    log = "\n".join(record.getMessage() for record in caplog.records if record.name == "flwr")
    for expected in ("Starting DmlpStrategy", "'max_rounds': 2", "[ROUND 2]", "validation_loss"):
        assert expected in log


@pytest.mark.parametrize("start", [Strategy.start, DmlpStrategy.start])
@pytest.mark.parametrize("name", ["train_config", "evaluate_config"])
def test_config_record_is_rejected(grid, start, name):
    with pytest.raises(UserError, match=rf"`{name}` has the keys \['lr'\]"):
        start(DmlpStrategy(), grid, ArrayRecord(), **{name: ConfigRecord({"lr": 0.1})})


@pytest.mark.parametrize("name", ["num_rounds", "timeout"])
def test_start_rejects_zero(grid, name):
    with pytest.raises(UserError, match=f"`{name}` must be greater than 0, but is 0"):
        DmlpStrategy().start(grid, **{name: 0})


@pytest.mark.parametrize(
    ("create", "options", "name"),
    [
        (DmlpStrategy, {"resume": True}, "resume"),
        (DmlpStrategy, {"overwrite": True}, "overwrite"),
        (DmlpStrategy, {"config": DmlpConfig(overlap_ratio=0.5)}, "overlap_ratio"),
        (OnocStrategy, {"config": OnocConfig(), "train": False}, "config"),
        (OnocStrategy, {"reject": 0.05}, "reject"),
        (OnocStrategy, {"labelled": (X, Y)}, "labelled"),
        (OnocStrategy, {"allow_gaps": True}, "allow_gaps"),
        (OnocStrategy, {"open_probes": True, "reference": X}, "reference"),
        (OnocClassicStrategy, {"open_probes": True, "encoder": np.asarray}, "encoder"),
        (flower_dmlp.Owner, {"hidden": 8, "module": torch.nn.Linear}, "hidden"),
    ],
)
def test_option_without_effect_is_rejected(create, options, name):
    with pytest.raises(UserError, match=f"`{name}` has no effect"):
        create(**options)


def test_owner_hidden_units_are_rejected_in_the_encrypted_mode():
    def load_with_private_labels(context):
        x, y = load_columns(context)
        return x, None if context.node_config["partition-id"] else y

    app = ClientApp()
    flower_dmlp.register(app, load_with_private_labels, owner=flower_dmlp.Owner(hidden=8))
    with pytest.raises(UserError, match=r"node-1: `Owner\(hidden=\)`.*no effect in the encrypted"):
        DmlpStrategy().start(LocalGrid(app, 2))


def test_node_with_another_key_than_the_trusted_one_is_refused(grid):
    with pytest.raises(UserError, match="`node-1` has another key"):
        OnocStrategy(trust={"node-1": "0" * 64}, join_timeout=0).start(grid)
