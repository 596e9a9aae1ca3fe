"""The node's end of the transport over Flower's classic API."""

from collections.abc import Mapping
from functools import partial

from flwr.app import Context
from flwr.client import Client
from flwr.common import (
    Code,
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    GetParametersIns,
    GetParametersRes,
    GetPropertiesIns,
    GetPropertiesRes,
    Scalar,
    Status,
)

from flower_base.protocol.workflow import RequestHandler
from flower_base.transport import client_app
from flower_base.transport.flower_integration import create_empty_parameters, from_fields

_OK_STATUS = Status(Code.OK, "")


class JobClient(Client):
    """A classic client that passes the instructions of `method` to `handle_request`, and all others to `fallback`."""

    def __init__(self, method: str, handle_request: RequestHandler, fallback: Client | None = None) -> None:
        self._method = method
        self._handle_request = handle_request
        self._fallback = fallback or Client()

    def get_properties(self, ins: GetPropertiesIns) -> GetPropertiesRes:
        if self._method not in ins.config:
            return self._fallback.get_properties(ins)
        return GetPropertiesRes(_OK_STATUS, self._compute_reply(ins.config))

    def get_parameters(self, ins: GetParametersIns) -> GetParametersRes:
        return self._fallback.get_parameters(ins)

    def fit(self, ins: FitIns) -> FitRes:
        if self._method not in ins.config:
            return self._fallback.fit(ins)
        return FitRes(_OK_STATUS, create_empty_parameters(), num_examples=0, metrics=self._compute_reply(ins.config))

    def evaluate(self, ins: EvaluateIns) -> EvaluateRes:
        if self._method not in ins.config:
            return self._fallback.evaluate(ins)
        return EvaluateRes(_OK_STATUS, loss=0.0, num_examples=0, metrics=self._compute_reply(ins.config))

    def _compute_reply(self, config: Mapping[str, Scalar]) -> dict[str, Scalar]:
        return {self._method: self._handle_request(from_fields(self._method, config))}


def create_context_client(
    method: str, create_runtime: client_app.RuntimeFactory, context: Context, fallback: Client | None = None
) -> JobClient:
    """Return the client for a `client_fn`. It keeps its job state in `context.state`."""
    return JobClient(method, partial(client_app.handle_request, method, create_runtime, context), fallback)
