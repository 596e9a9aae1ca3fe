"""The HTTP routes: `POST /predict`, `GET /health`, and the OpenAPI page."""

import asyncio
import logging
import time
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi_offline import FastAPIOffline
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from flower_base.errors import UserError, describe_resource_error, replace_control_characters
from flower_base.evaluation.report_table import to_single_line
from flower_base.serving.http_server import HttpServer
from flower_base.serving.middleware import MAX_BODY_BYTES, RETRY_HEADERS, AccessControlMiddleware, is_authorized
from flower_base.serving.request_queue import (
    PendingRequest,
    RequestQueue,
    ServiceUnavailableError,
    describe_server_error,
)
from flower_base.serving.schemas import HealthResponse, PredictRequest, PredictResponse, Rows

log = logging.getLogger(__name__)

_DEADLINE_CHECK_INTERVAL = 0.1  # The most by which a 503 is late. A result is returned without delay.
_MAX_ERROR_LOCATION_LENGTH = 100  # The location may quote a key that the client sent.
_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    401: {"description": "The token is missing or wrong."},
    413: {"description": f"The body is over {MAX_BODY_BYTES >> 20} MiB."},
    422: {"description": "A row cannot be read. `detail` names the row and the column."},
    429: {"description": "Too many requests."},
    500: {"description": "The server failed unexpectedly. Its log has the cause."},
    503: {"description": "A node is missing, is loading or refuses, or the server lacks a resource. See `detail`."},
}


def create_app(title: str, queue: RequestQueue, http_server: HttpServer, timeout: float) -> FastAPI:
    """Return the app that adds requests to `queue`. A request fails after `timeout` seconds in total."""
    # FastAPI's default page would make the browser fetch scripts from third-party servers.
    app = FastAPIOffline(title=title, redoc_url=None, swagger_ui_parameters={"validatorUrl": None})
    token = http_server.token
    app.add_middleware(AccessControlMiddleware, token, http_server.max_rate)
    security: dict[str, Any] | None = {"security": [{"token": []}]} if token else None

    # A route's `name` determines its operation id and its summary in the OpenAPI document.
    @app.post(
        "/predict", name="predict", response_model=PredictResponse, responses=_ERROR_RESPONSES, openapi_extra=security
    )
    async def predict_rows(body: PredictRequest) -> Response:
        """Predict rows."""
        pending_request = PendingRequest(body.rows, body.explain)
        queue.add_request(pending_request)
        try:
            rows = await _wait_for_result(pending_request, queue, http_server.deadline, timeout)
            return _create_response(PredictResponse.model_construct(rows=rows))  # Skips the validation of every row.
        except Exception as error:
            return _create_error_response(error)
        finally:
            queue.cancel_request(pending_request)

    @app.get("/health", name="health", responses={503: _ERROR_RESPONSES[503]}, openapi_extra=security)
    async def get_health(request: Request) -> Response:
        """Return 200 once the nodes have joined and loaded the model. The details require the token, if any."""
        problem = queue.get_health_problem() if queue.unavailable_since is None else queue.get_unavailable_reason()
        is_ready = not problem
        if not is_authorized(request.headers, token):
            health = HealthResponse(is_ready=is_ready)
        elif is_ready:
            health = HealthResponse(is_ready=True, **queue.model_metadata.model_dump(exclude_unset=True))
        else:
            health = HealthResponse(is_ready=False, detail=problem)
        return _create_response(health, 200 if is_ready else 503)

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(_: Request, error: RequestValidationError) -> Response:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"]))[:_MAX_ERROR_LOCATION_LENGTH]
        problem = replace_control_characters(f"{location}: {first_error['msg']}")
        remedy = 'Send {"rows": [{"COLUMN": VALUE}]}, as application/json.'
        return JSONResponse({"detail": f"{problem}. {remedy}"}, 422)

    @app.exception_handler(HTTPException)
    async def handle_http_error(request: Request, error: HTTPException) -> Response:
        if describe_resource_error(error):  # FastAPI reports any failure to parse the body as a 400.
            return _create_error_response(error)
        return await http_exception_handler(request, error)

    if token:
        app.openapi()["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return app


async def _wait_for_result(request: PendingRequest, queue: RequestQueue, deadline: float, timeout: float) -> Rows:
    """Wait up to `timeout` seconds for the result of `request`.

    While the service is unavailable, wait only until `deadline` seconds after the request or the outage began,
    whichever was earlier.
    """
    start_time = time.monotonic()
    future = asyncio.wrap_future(request.future)
    while True:
        now = time.monotonic()
        unavailable_since = queue.unavailable_since
        if unavailable_since is not None and now >= min(start_time, unavailable_since) + deadline:
            raise ServiceUnavailableError(queue.get_unavailable_reason())
        if now >= start_time + timeout:
            raise ServiceUnavailableError(f"Timed out after {timeout:g} s. Send fewer rows, or raise --timeout.")
        done, _ = await asyncio.wait([future], timeout=_DEADLINE_CHECK_INTERVAL)
        if done:
            return future.result()


def _create_response(body: BaseModel, status_code: int = 200) -> Response:
    """Serialize the fields of `body` that are set. NaN and infinity become null."""
    return Response(body.model_dump_json(exclude_unset=True), status_code, media_type="application/json")


def _create_error_response(error: Exception) -> Response:
    """Blame the client only for a `UserError` that no lack of a resource caused."""
    if isinstance(error, ServiceUnavailableError):
        return JSONResponse({"detail": to_single_line(str(error))}, 503, RETRY_HEADERS)
    if describe_resource_error(error):
        log.error(describe_server_error(error))
        return JSONResponse({"detail": describe_server_error(error)}, 503, RETRY_HEADERS)
    if isinstance(error, UserError):
        return JSONResponse({"detail": replace_control_characters(str(error))}, 422)
    log.error("A request failed.", exc_info=error)
    return JSONResponse({"detail": describe_server_error(error)}, 500)
