"""The request queue, the model server and the routes, in one process and without sockets."""

import math

import pytest
from fastapi.testclient import TestClient

from flower_base.protocol.messages import EmptyReply
from flower_base.protocol.workflow import JobSpec, Round
from flower_base.serving.api import create_app
from flower_base.serving.http_server import HttpServer
from flower_base.serving.model_server import ModelServer
from flower_base.serving.request_queue import PendingRequest, RequestQueue
from flower_base.serving.schemas import ServedModelMetadata
from flower_base.storage.change_detector import FileChangeDetector
from flower_base.storage.pinned_keys import PinnedKeyStore
from flower_base.transport.endpoint import Endpoint
from flower_base.transport.local import LocalTransport
from tests.base.echo import EchoMessage, create_runtime
from tests.support import TIMEOUT_SECONDS

METADATA = ServedModelMetadata(nodes=["a"], missing_nodes=[], id_columns=["key"], columns={"age": "number"})
ROUND_COUNT = 10


class QueueEmpty(BaseException):
    """Ends `ModelServer.run`."""


class FiniteQueue(RequestQueue):
    def take_batch(self, timeout):
        batch = super().take_batch(0)
        if not batch:
            raise QueueEmpty
        return batch


class MultiRoundModel:
    """Takes `ROUND_COUNT` rounds for each batch, and cancels `cancelled_requests` after the third."""

    metadata = METADATA
    health_problem = ""

    def __init__(self, cancelled_requests):
        self.cancelled_requests = cancelled_requests
        self.completed_round_count = 0

    def load(self, participants):
        yield from ()
        return self

    def parse_rows(self, rows):
        return rows

    def count_queries(self, parsed_requests, explain):
        return 0

    def score_requests(self, parsed_requests, explain, check_drift, excluded_nodes):
        for index in range(ROUND_COUNT):
            yield Round({"a": EchoMessage(value=index)}, EchoMessage)
            self.completed_round_count += 1
            if self.completed_round_count == 3:
                for request in self.cancelled_requests:
                    request.future.cancel()
        return {"prediction": [row["age"] for rows in parsed_requests for row in rows]}


def serve_requests(model, requests):
    queue = FiniteQueue()
    for request in requests:
        queue.add_request(request)
    server = ModelServer(
        lambda: JobSpec("echo", EmptyReply, model.load),
        LocalTransport([create_runtime("a")]),
        PinnedKeyStore(),
        FileChangeDetector(),
        queue,
        scoring_timeout=TIMEOUT_SECONDS,
        loading_timeout=TIMEOUT_SECONDS,
    )
    with pytest.raises(QueueEmpty):
        server.run()


def create_client(queue):
    http_server = HttpServer(Endpoint("127.0.0.1:8000"), token_file=None, max_rate=1000, deadline=TIMEOUT_SECONDS)
    return TestClient(create_app("Test", queue, http_server, TIMEOUT_SECONDS), base_url="http://localhost")


def test_only_small_requests_with_equal_explain_flag_are_batched():
    queue = RequestQueue()
    shapes = [(1, False), (11, False), (12, False), (1, True), (2, True), (1, False)]
    requests = [PendingRequest([{}] * row_count, explain) for row_count, explain in shapes]
    for request in requests:
        queue.add_request(request)
    queue.cancel_request(requests[-1])
    assert [queue.take_batch(0) for _ in range(4)] == [requests[:2], requests[2:3], requests[3:5], []]


def test_scoring_stops_once_all_requests_are_cancelled():
    request = PendingRequest([{"age": 1}], explain=False)
    model = MultiRoundModel(cancelled_requests=[request])
    serve_requests(model, [request])
    assert model.completed_round_count == 3


def test_scoring_continues_while_one_request_of_batch_is_waiting():
    cancelled, waiting = (PendingRequest([{"age": age}], explain=False) for age in (1, 2))
    model = MultiRoundModel(cancelled_requests=[cancelled])
    serve_requests(model, [cancelled, waiting])
    assert model.completed_round_count == ROUND_COUNT
    assert waiting.future.result(0) == [{"prediction": 2}]


def test_health_reports_model_metadata_under_documented_keys():
    queue = RequestQueue()
    queue.mark_available(METADATA)
    response = create_client(queue).get("/health")
    assert response.status_code == 200
    assert response.json() == {
        "ready": True,
        "nodes": ["a"],
        "missing": [],
        "id": ["key"],
        "columns": {"age": "number"},
    }


def test_health_reports_reason_while_unavailable():
    response = create_client(RequestQueue()).get("/health")
    assert response.status_code == 503
    assert response.json() == {"ready": False, "detail": "The service is starting."}


def test_predict_fails_without_waiting_after_shutdown():
    queue = RequestQueue()
    queue.shut_down()
    response = create_client(queue).post("/predict", json={"rows": [{}]})
    assert (response.status_code, response.json()) == (503, {"detail": "The service is stopping."})


def test_predict_serializes_non_finite_values_as_null(monkeypatch):
    queue = RequestQueue()
    monkeypatch.setattr(queue, "add_request", lambda request: request.set_result([{"a": math.nan, "b": math.inf}]))
    response = create_client(queue).post("/predict", json={"rows": [{}]})
    assert response.text == '{"rows":[{"a":null,"b":null}]}'
