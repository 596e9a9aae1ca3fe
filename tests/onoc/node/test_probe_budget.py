"""How jobs are charged to a node's budget. `test_owner_policy.py` has the attempts to get around it."""

import json
import math
from datetime import timedelta
from functools import partial

import numpy as np
import pytest
from typer.main import get_command

from flower_base.errors import UserError
from flower_base.node.identity import NodeIdentity
from flower_base.protocol.serialization import has_type
from flower_base.server.session import Session
from flower_base.storage import query_budget
from flower_base.storage.audit_log import read_summaries
from flower_base.storage.store import Store
from flower_base.transport.local import LocalTransport, run_local_job
from flower_onoc import OnocClassifier, OnocConfig, Owner
from flower_onoc.cli.commands import app, show_budget_command
from flower_onoc.messages import PlaintextQueryRequest
from flower_onoc.server.coordinator import Coordinator
from flower_onoc.server.evaluation import evaluate_models
from tests.onoc.federation import (
    create_blob_runtimes,
    create_runtime,
    generate_blob_probes,
    generate_blobs,
    get_spent_probes,
    run_job,
)

PROBES, LABELS = generate_blob_probes(4)
SUBSPACE_CONFIG = OnocConfig(decoder="subspace")


def create_limited_runtimes(limit):
    """Return a node with the default budget, and one that allows `limit` probes."""
    return [*create_blob_runtimes(1), create_runtime("limited", generate_blobs(1), 1, Owner(max_probes=limit))]


def test_all_query_modes_share_one_budget_across_restarts(tmp_path, capsys):
    def query_restarted_node(probe_count, query_mode):
        identity = NodeIdentity("a", Store(tmp_path))
        runtime = create_runtime("a", generate_blobs(0), 0, Owner(max_probes=7), identity)
        run_job([runtime], PROBES[:probe_count], SUBSPACE_CONFIG, query_mode=query_mode)

    for probe_count, query_mode in enumerate(["hidden", "rounded", "open"], 1):
        query_restarted_node(probe_count, query_mode)
    with pytest.raises(UserError, match=r"--max-probes 10 or more, or passes `Owner\(max_probes=10\)`"):
        query_restarted_node(4, "open")

    assert [entry.spent for entry in read_summaries(tmp_path) if entry.spent] == [{"probes": n} for n in (1, 2, 3)]
    show_budget_command(tmp_path, as_json=True)
    (status,) = json.loads(capsys.readouterr().out)
    assert (status["limit"], status["spent"], status["left"], status["days"]) == (7, 6, 1, 365)


def test_charge_expires_after_365_days(monkeypatch):
    runtimes = create_limited_runtimes(12)
    run_job(runtimes, PROBES)
    today = query_budget.get_today()
    monkeypatch.setattr(query_budget, "get_today", lambda: today + timedelta(365))
    with pytest.raises(UserError, match="allows 12 probes in any 365 days"):
        run_job(runtimes, PROBES + 1)
    monkeypatch.setattr(query_budget, "get_today", lambda: today + timedelta(366))
    assert len(run_job(runtimes, PROBES + 1).labels) == 12


def test_retry_after_lost_reply_is_charged_once():
    runtime = create_runtime("a", generate_blobs(0), 0, Owner(max_probes=12))
    query_replies = []

    def lose_first_query_reply(request):
        reply = runtime(request)
        if has_type(request, PlaintextQueryRequest):
            query_replies.append(reply)
            return reply if len(query_replies) > 1 else None
        return reply

    Session(Coordinator(OnocConfig(), 1, PROBES).create_job_spec(), LocalTransport([lose_first_query_reply])).run()
    assert len(query_replies) == 2
    assert get_spent_probes(runtime) == 12


def test_failed_request_is_not_charged():
    def encode_training_rows_only(rows):
        return rows if len(rows) == 40 else rows * np.nan

    runtime = create_runtime("a", generate_blobs(0), 0, Owner(encoder=encode_training_rows_only))
    with pytest.raises(UserError, match="`encoder` returned NaN"):
        run_job([runtime], PROBES)
    assert get_spent_probes(runtime) == 0


def test_calibration_and_evaluation_are_charged():
    runtimes = create_blob_runtimes()
    coordinator = Coordinator(OnocConfig(), 3, PROBES, labelled=(PROBES[::2], LABELS[::2]))
    spec = coordinator.create_job_spec().replace_job(partial(evaluate_models, coordinator, lambda: LABELS))
    run_local_job(spec, runtimes)
    assert list(map(get_spent_probes, runtimes)) == [18] * 3


def test_job_of_several_batches_that_does_not_fit_charges_no_node():
    runtimes = create_limited_runtimes(5000)
    with pytest.raises(UserError, match=r"limited: The node allows 5,000 probes .* this job needs 5,001"):
        run_job(runtimes, generate_blobs(0, 5001))
    assert list(map(get_spent_probes, runtimes)) == [0, 0]


def test_explanation_that_exceeds_budget_by_one_probe_charges_no_node():
    (runtime,) = create_blob_runtimes(1)
    run_job([runtime], PROBES, explain=True)
    cost = get_spent_probes(runtime)
    assert cost > 10 * len(PROBES)

    runtimes = create_limited_runtimes(cost - 1)
    with pytest.raises(UserError, match=f"--max-probes {cost} or more"):
        run_job(runtimes, PROBES, explain=True)
    assert list(map(get_spent_probes, runtimes)) == [0, 0]


def test_allow_missing_continues_without_node_whose_budget_is_too_small():
    runtimes = create_limited_runtimes(11)
    assert set(run_job(runtimes, PROBES, allow_missing=True).missing) == {"limited"}
    assert list(map(get_spent_probes, runtimes)) == [12, 0]


def test_estimator_has_no_limit():
    classifier = OnocClassifier().fit(generate_blobs(0), [0] * 40)
    assert len(classifier.predict(generate_blobs(0, 20_001))) == 20_001


@pytest.mark.parametrize(("arguments", "expected"), [([], None), (["--max-probes", "inf"], math.inf)])
def test_node_command_parses_max_probes(arguments, expected):
    command = get_command(app).commands["node"]
    context = command.make_context("node", ["--name", "a", "--store", "a", "--server", "127.0.0.1:1", *arguments])
    assert context.params["max_probes"] == expected
