"""Both methods' services in one process, while the node `shop` fails, reaches its budget and recovers."""

import errno
import shutil
import tempfile
import threading
from contextlib import contextmanager, suppress
from datetime import timedelta

import pytest
from fastapi.testclient import TestClient

from flower_base import retry_timer
from flower_base.errors import UserError
from flower_base.node import runtime
from flower_base.node.identity import NodeIdentity, create_seeded_identity
from flower_base.serving import model_server
from flower_base.serving.api import create_app
from flower_base.serving.http_server import HttpServer
from flower_base.serving.request_queue import PendingRequest, RequestQueue
from flower_base.storage import query_budget
from flower_base.storage.audit_log import read_summaries
from flower_base.storage.change_detector import FileChangeDetector
from flower_base.storage.pinned_keys import PinnedKeyStore
from flower_base.storage.store import Store
from flower_base.transport.endpoint import Endpoint
from flower_base.transport.local import LocalTransport
from flower_dmlp.inference import service as dmlp_service
from flower_dmlp.owner import ID_BUDGET
from flower_onoc import OnocConfig, Owner
from flower_onoc.limits import PROBE_BUDGET
from flower_onoc.server import service as onoc_service
from flower_onoc.server.coordinator import Coordinator
from tests.dmlp.federation import make_node, predict_rows
from tests.dmlp.inference.customer_federation import NAMES, CustomerFederation, make_rows
from tests.onoc.federation import create_runtime, generate_blob_probes, generate_blobs, run_job
from tests.support import TIMEOUT_SECONDS, wait_until

BUDGETED_MODES = "onoc", "encrypted"
ALL_MODES = *BUDGETED_MODES, "gossip"
PROBES, LABELS = generate_blob_probes(4)


class ServiceStopped(BaseException):
    """Ends `ModelServer.run`."""


class Deployment:
    """Three nodes with trained models in `directory`. DMLP's are those of `federation`."""

    def __init__(self, mode, directory, federation):
        self.mode = mode
        self.directory = directory
        self.federation = federation
        self.nodes = {name: self.create_node(name) for name in NAMES}
        self.queue = RequestQueue()
        self.session_count = 0
        if federation:
            self.rows = federation.get_new_customers("bank").reset_index().to_dict("records")[100:112]
        else:
            self.rows = [dict(zip("0123", row, strict=True)) for row in PROBES.tolist()]

    def create_node(self, name, limit=10_000):
        store = Store(self.directory / name)
        if not self.federation:
            return create_runtime(name, owner=Owner(max_probes=limit), identity=NodeIdentity(name, store))
        identity = create_seeded_identity(name, 0, NAMES.index(name), store)
        rows = make_rows(self.federation.get_new_customers(name))
        return make_node(name, None, rows, identity=identity, allow_missing=True, share_predictions=True, max_ids=limit)

    def get_spent(self, name):
        kind = ID_BUDGET if self.federation else PROBE_BUDGET
        return query_budget.QueryBudget(Store(self.directory / name), kind, 0).get_status().spent

    def restart_shop(self, remaining_queries):
        self.nodes["shop"] = self.create_node("shop", self.get_spent("shop") + remaining_queries)

    def count_refusals(self, name):
        summaries = read_summaries(self.directory / name)
        return sum(summary.message_count for summary in summaries if summary.description == "a refusal")

    def create_spec(self, allow_missing, **options):
        self.session_count += 1
        if self.federation:
            training = self.federation.training
            node = self.nodes["bank"].node
            node._load_prediction_data = dmlp_service.create_empty_rows
            return dmlp_service.create_service_spec(training, node, ["id"], allow_missing=allow_missing)
        coordinator = Coordinator(nodes=NAMES, allow_missing=allow_missing, query_mode="hidden", **options)
        return onoc_service.create_service_spec(coordinator, ())

    @contextmanager
    def run_service(self, allow_missing, **options):
        is_stopped = threading.Event()

        def create_spec():
            if is_stopped.is_set():
                raise ServiceStopped
            return self.create_spec(allow_missing, **options)

        def run_server():
            with suppress(ServiceStopped):
                server.run()

        transport = LocalTransport([lambda request, name=name: self.nodes[name](request) for name in NAMES])
        detector = FileChangeDetector()
        detector.has_changed = is_stopped.is_set
        detector.record_baseline = lambda: None
        timeouts = TIMEOUT_SECONDS, TIMEOUT_SECONDS
        server = model_server.ModelServer(create_spec, transport, PinnedKeyStore(), detector, self.queue, *timeouts)
        http_server = HttpServer(Endpoint("127.0.0.1:8000"), None, max_rate=1000, deadline=TIMEOUT_SECONDS)
        self.client = TestClient(create_app("Test", self.queue, http_server, TIMEOUT_SECONDS), "http://localhost")
        thread = threading.Thread(target=run_server, daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_stopped.set()
            thread.join()

    def wait_for_health(self, **expected):
        wait_until(lambda: expected.items() <= self.client.get("/health").json().items())

    def post_rows(self, row_count):
        return self.client.post("/predict", json={"rows": self.rows[:row_count]})

    def uses_shop(self, row_count):
        """Send a request that must succeed, and return whether `shop` contributed to it."""
        (status,) = {row["status"] for row in self.post_rows(row_count).raise_for_status().json()["rows"]}
        assert status in ("ok", "without shop", "ok; missing shop")
        return status == "ok"


@pytest.fixture(scope="module")
def trained_stores(request, tmp_path_factory):
    mode = request.param
    directory = tmp_path_factory.mktemp(mode)
    if mode != "onoc":
        return mode, directory, CustomerFederation(mode, directory=directory, allow_missing=True)
    runtimes = [
        create_runtime(name, generate_blobs(label), label, identity=NodeIdentity(name, Store(directory / name)))
        for label, name in enumerate(NAMES)
    ]
    run_job(runtimes, config=OnocConfig(decoder="subspace"))
    return mode, directory, None


@pytest.fixture
def deployment(trained_stores, tmp_path, monkeypatch):
    monkeypatch.setattr(model_server, "_PING_INTERVAL", 0.05)
    monkeypatch.setattr(retry_timer, "_MAX_DELAY", 0.05)
    mode, directory, federation = trained_stores
    return Deployment(mode, shutil.copytree(directory, tmp_path / "stores"), federation)


def parametrize_modes(*modes):
    return pytest.mark.parametrize("trained_stores", modes, indirect=True)


@contextmanager
def simulate_full_disk(name):
    """Fail the audit writes of the node `name`, and yield a function that waits for it to be retried twice."""
    append_entry = runtime.append_entry
    failed_entries = []

    def append_or_fail(directory, entry):
        if entry.node == name:
            failed_entries.append(entry)
            raise OSError(errno.ENOSPC, "No space left on device", str(directory))
        append_entry(directory, entry)

    def wait_for_retries():
        expected_count = len(failed_entries) + 4
        wait_until(lambda: len(failed_entries) >= expected_count)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime, "append_entry", append_or_fail)
        yield wait_for_retries


@parametrize_modes(*ALL_MODES)
def test_node_with_full_disk_is_missing_until_it_can_write(deployment):
    with deployment.run_service(allow_missing=True):
        deployment.wait_for_health(missing=[])
        spent = deployment.get_spent("telco")
        with simulate_full_disk("shop") as wait_for_retries:
            assert not deployment.uses_shop(1)
            deployment.wait_for_health(missing=["shop"])
            wait_for_retries()
            assert not deployment.uses_shop(1)
        deployment.wait_for_health(missing=[])
        assert deployment.uses_shop(1)
    assert deployment.session_count == 1
    assert deployment.get_spent("telco") - spent == (3 if deployment.mode in BUDGETED_MODES else 0)


@parametrize_modes(*ALL_MODES)
def test_required_node_with_full_disk_fails_health_check(deployment):
    with deployment.run_service(allow_missing=False):
        deployment.wait_for_health(ready=True)
        with simulate_full_disk("shop") as wait_for_retries:
            assert deployment.post_rows(1).status_code == 503
            spent = deployment.get_spent("telco")
            assert deployment.client.get("/health").status_code == 503
            wait_for_retries()
            response = deployment.post_rows(2)
            assert response.status_code == deployment.client.get("/health").status_code == 503
            assert "`shop` cannot use its data or store. No space left" in response.text
            assert str(deployment.directory) not in response.text
            assert deployment.get_spent("telco") == spent
        deployment.wait_for_health(ready=True)
        assert deployment.uses_shop(1)


@parametrize_modes("gossip")
def test_node_that_fails_handshake_is_retried_without_reloading_others(deployment):
    with deployment.run_service(allow_missing=True):
        deployment.wait_for_health(missing=[])
        with simulate_full_disk("shop") as wait_for_retries:
            deployment.restart_shop(100)
            deployment.wait_for_health(missing=["shop"])
            wait_for_retries()
            assert deployment.session_count == 2
        deployment.wait_for_health(missing=[])
        assert deployment.uses_shop(1)


@parametrize_modes("encrypted", "gossip")
def test_node_with_unreadable_data_is_retried_without_reloading_others(deployment, monkeypatch):
    def fail_to_read(schema):
        raise UserError("The file is not readable.")

    monkeypatch.setattr(deployment.nodes["shop"].node, "_load_prediction_data", fail_to_read)
    with deployment.run_service(allow_missing=True):
        wait_until(lambda: deployment.count_refusals("shop") >= 3)
        assert not deployment.uses_shop(1)
        assert deployment.session_count == 1
        deployment.nodes["shop"].node._load_prediction_data = deployment.create_node("shop").node._load_prediction_data
        deployment.wait_for_health(missing=[])
        assert deployment.uses_shop(1)


@parametrize_modes(*BUDGETED_MODES)
def test_node_is_missing_only_for_requests_over_its_budget(deployment, monkeypatch):
    deployment.restart_shop(remaining_queries=3)
    spent = deployment.get_spent("telco")
    with deployment.run_service(allow_missing=True):
        assert [deployment.uses_shop(row_count) for row_count in (4, 2, 2, 1, 1)] == [False, True, False, True, False]
        deployment.wait_for_health(missing=["shop"])
        assert deployment.get_spent("telco") - spent == 10
        next_year = query_budget.get_today() + timedelta(366)
        monkeypatch.setattr(query_budget, "get_today", lambda: next_year)
        deployment.wait_for_health(missing=[])
        assert deployment.uses_shop(3)
    assert deployment.session_count == 1


@parametrize_modes(*BUDGETED_MODES)
def test_request_over_budget_of_required_node_charges_nobody(deployment):
    deployment.restart_shop(remaining_queries=3)
    spent = deployment.get_spent("telco")
    with deployment.run_service(allow_missing=False):
        response = deployment.post_rows(4)
        assert response.status_code == 503
        assert f" {deployment.get_spent('shop') + 4} or more" in response.text
        assert deployment.client.get("/health").status_code == 200
        assert deployment.uses_shop(3)
        assert deployment.post_rows(1).status_code == deployment.client.get("/health").status_code == 503
        assert deployment.get_spent("telco") - spent == 3
        deployment.restart_shop(remaining_queries=1)
        deployment.wait_for_health(ready=True)
        assert deployment.uses_shop(1)


@parametrize_modes("onoc")
def test_batch_over_budget_is_split_into_its_requests(deployment):
    deployment.restart_shop(remaining_queries=2)
    requests = [PendingRequest(deployment.rows[:row_count], explain=False) for row_count in (3, 2)]
    for request in requests:
        deployment.queue.add_request(request)
    with deployment.run_service(allow_missing=True):
        assert [request.future.result()[0]["status"] for request in requests] == ["ok; missing shop", "ok"]


@parametrize_modes("onoc")
def test_node_without_budget_for_calibration_returns_when_it_has_room(deployment, monkeypatch):
    deployment.restart_shop(remaining_queries=len(PROBES) + 1)
    deployment.nodes["shop"].node.get_query_budget().charge(2)
    with deployment.run_service(allow_missing=True, labelled=(PROBES, LABELS)):
        assert not deployment.uses_shop(1)
        assert deployment.get_spent("telco") == len(PROBES) + 1
        next_year = query_budget.get_today() + timedelta(366)
        monkeypatch.setattr(query_budget, "get_today", lambda: next_year)
        deployment.wait_for_health(missing=[])
    assert deployment.session_count == 2


@parametrize_modes("onoc")
def test_unusable_temporary_directory_is_reported_as_server_failure(deployment, monkeypatch):
    with deployment.run_service(allow_missing=False):
        deployment.wait_for_health(ready=True)
        with monkeypatch.context() as patch:
            patch.setattr(tempfile, "tempdir", str(deployment.directory / "absent"))
            response = deployment.post_rows(1)
        assert response.status_code == 503
        assert "The server failed. The temporary directory is full" in response.text
        assert deployment.uses_shop(1)


@parametrize_modes("encrypted")
def test_prediction_over_budget_of_one_party_charges_others_only_if_it_succeeds(deployment):
    deployment.restart_shop(remaining_queries=299)
    spent = deployment.get_spent("telco")
    training = deployment.federation.training
    nodes = list(deployment.nodes.values())
    with pytest.raises(UserError, match=r"shop: .* needs 300"):
        predict_rows(training, nodes)
    assert deployment.get_spent("telco") == spent
    assert predict_rows(training, nodes, allow_missing=True).status[-1] == "without shop"
    assert deployment.get_spent("telco") == spent + 300
