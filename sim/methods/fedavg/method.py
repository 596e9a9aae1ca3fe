"""The `Method` objects that run Flower's stock FedAvg and FedProx on each transport."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from flower_base.errors import UserError
from flower_base.protocol.progress import ProgressCallback
from flower_base.protocol.workflow import Transport
from sim.datasets import Dataset
from sim.method import MethodMetadata, MethodVariant, PrivacyModel
from sim.methods.features import get_kernel_width_candidates
from sim.methods.fedavg.config import (
    LEARNING_RATE_CANDIDATES,
    AveragingConfig,
    FedAvgConfig,
    FedProxConfig,
    HeadConfig,
    PrivateHeadConfig,
)
from sim.methods.fedavg.federation import AveragingServer, Federation, handle_node_message
from sim.spec import Outcome, RunSpec
from sim.transports.grids import LocalGrid, TransportGrid, handle_serialized_message


@lru_cache(maxsize=1)
def _get_cached_federation(spec_json: str) -> Federation:
    """Cache the federation, so that a process that handles many messages encodes the data once."""
    return Federation(RunSpec.model_validate_json(spec_json))


@contextmanager
def _suppress_flower_info_logs() -> Iterator[None]:
    logger = logging.getLogger("flwr")
    previous_level = logger.level
    logger.setLevel(logging.WARNING)  # The stock strategies log about a dozen lines per round.
    try:
        yield
    finally:
        logger.setLevel(previous_level)


@dataclass
class _AveragingMethod:
    """FedAvg, FedProx, or FedAvg on a linear head with or without differential privacy, as `spec.method` selects."""

    metadata: MethodMetadata

    def prepare(self, spec: RunSpec) -> tuple[AveragingConfig, int]:
        if spec.link == "direct":
            raise UserError(f"`{spec.method}` is a stock strategy and has no direct connection. Use --link superlink.")
        federation = Federation(spec)
        if spec.model:
            _ = federation.model  # Validates the custom network.
        return federation.config, len(federation.partitions)

    @_suppress_flower_info_logs()
    def run_locally(self, spec: RunSpec, on_progress: ProgressCallback) -> Outcome:
        federation = Federation(spec)
        app = ClientApp()

        @app.train()
        @app.evaluate()
        def handle_message(message: Message, context: Context) -> Message:
            return handle_node_message(federation.get_trainer(int(context.node_config["partition-id"])), message)

        return AveragingServer(federation, on_progress).run(LocalGrid(app, len(federation.partitions)))

    @_suppress_flower_info_logs()
    def run_on_grid(self, spec: RunSpec, grid: Grid, on_progress: ProgressCallback, listen: str | None) -> Outcome:
        return AveragingServer(Federation(spec), on_progress).run(grid)

    def handle_message(self, spec: RunSpec, index: int, message: Message, context: Context) -> Message:
        return handle_node_message(_get_cached_federation(spec.model_dump_json()).get_trainer(index), message)

    def run_on_transport(self, spec: RunSpec, transport: Transport, on_progress: ProgressCallback) -> Outcome:
        return self.run_on_grid(spec, TransportGrid(transport), on_progress, listen=None)

    def create_request_handler(self, spec: RunSpec, index: int) -> Callable[[bytes], bytes]:
        return partial(handle_serialized_message, partial(handle_node_message, Federation(spec).get_trainer(index)))


def _get_head_candidates(dataset: Dataset) -> list[dict[str, Any]]:
    rates: list[dict[str, Any]] = [{"learning-rate": rate} for rate in (0.01, 0.03, 0.1)]
    if dataset.is_table:
        return [width | rate for rate in rates for width in get_kernel_width_candidates(dataset)]
    return [*rates, {"learning-rate": 0.003}, {"learning-rate": 1.0, "optimizer": "sgd"}]


def _get_private_candidates(dataset: Dataset) -> list[dict[str, Any]]:
    keys = ("max-rounds", "clipping-norm", "learning-rate")
    grid = [(1, 1.0, 1.0), (1, 0.1, 0.01), (4, 1.0, 1.0), (4, 10.0, 1.0), (10, 3.0, 0.1)]
    widths = get_kernel_width_candidates(dataset)
    return [width | dict(zip(keys, values, strict=True)) for values in grid for width in widths]


_TITLE = "FedAvg and FedProx"
_FEDPROX_CANDIDATES = [
    {"learning-rate": rate, "proximal-mu": mu} for rate, mu in ((0.03, 0.01), (0.01, 0.1), (0.03, 1.0))
]
_FEDAVG = MethodVariant("FedAvg", "Weights", FedAvgConfig, candidates=LEARNING_RATE_CANDIDATES, takes_model=True)
_ZERO_FILLED = replace(_FEDAVG, title="FedAvg, zero-filled", disclosure="Weights; all columns at prediction")
_FEDPROX = MethodVariant("FedProx", "Weights", FedProxConfig, candidates=_FEDPROX_CANDIDATES, takes_model=True)
_HEAD = MethodVariant("FedAvg, linear head", "The head's weights", HeadConfig, candidates=_get_head_candidates)
_PRIVATE_HEAD = MethodVariant(
    "FedAvg with Flower's DP",
    "The head's weights, without noise",
    PrivateHeadConfig,
    candidates=_get_private_candidates,
    privacy=PrivacyModel(
        "The server, which adds the noise",
        "Tuning; the choice of the best round; the scaling of a table without a reference, and of a regression target",
    ),
)

FEDAVG = _AveragingMethod(MethodMetadata(_TITLE, FedProxConfig, {"fedavg": _FEDAVG}, {"fedavg": _ZERO_FILLED}))
FEDPROX = _AveragingMethod(MethodMetadata(_TITLE, FedProxConfig, {"fedprox": _FEDPROX}))
FEDAVG_HEAD = _AveragingMethod(MethodMetadata(_HEAD.title, HeadConfig, {"fedavg-head": _HEAD}))
PRIVATE_FEDAVG = _AveragingMethod(MethodMetadata(_PRIVATE_HEAD.title, PrivateHeadConfig, {"dp-fedavg": _PRIVATE_HEAD}))
