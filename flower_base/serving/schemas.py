"""The JSON bodies of the HTTP routes. Clients depend on the keys, and the OpenAPI page shows the docstrings."""

from collections.abc import Sequence
from typing import Any

from pydantic import ConfigDict, Field

from flower_base.storage.store import StoredSchema

MAX_REQUEST_ROWS = 10_000

type Rows = list[dict[str, Any]]


class PredictRequest(StoredSchema):
    """The rows to predict. `GET /health` lists the columns that each row needs."""

    model_config = ConfigDict(extra="forbid")

    rows: list[dict[str, Any]] = Field(
        alias="rows", min_length=1, max_length=MAX_REQUEST_ROWS, description="A missing value is null."
    )
    explain: bool = Field(default=False, alias="explain", description="Add the attributions that sum to each score.")


class PredictResponse(StoredSchema):
    """One row for each row of the request, in the same order, with the fields of a prediction file."""

    rows: list[dict[str, Any]] = Field(alias="rows")


class ServedModelMetadata(StoredSchema):
    """What `GET /health` reports about the served model. A field that is not set is omitted."""

    model_id: str | None = Field(default=None, alias="model_id")
    nodes: Sequence[str] = Field(alias="nodes")
    missing_nodes: Sequence[str] = Field(alias="missing")
    classes: Sequence[Any] | None = Field(default=None, alias="classes")
    id_columns: Sequence[str] = Field(alias="id")
    columns: dict[str, str] = Field(alias="columns")  # The description of each column that a row needs.


class HealthResponse(StoredSchema):
    """The service's status. An authorized client also gets `detail` or, once ready, the `ServedModelMetadata` keys."""

    model_config = ConfigDict(extra="allow")

    is_ready: bool = Field(alias="ready")
    detail: str | None = Field(default=None, alias="detail")
