"""What both ends of a Flower transport share: records that carry encoded messages, runtime detection and logging."""

import logging
import sys
from collections.abc import Mapping
from pathlib import Path

from flwr.app import ConfigRecord, RecordDict
from flwr.common import Parameters, log

from flower_base.errors import replace_control_characters

_RECORD_KEY = "config"


def to_record_dict(method: str, data: bytes) -> RecordDict:
    """Wrap the encoded message `data` as the content of a Flower `Message`."""
    return RecordDict({_RECORD_KEY: ConfigRecord({method: data})})


def from_record_dict(method: str, content: RecordDict) -> bytes:
    """Return the encoded message in the content of a Flower `Message`, or empty bytes if there is none."""
    return from_fields(method, content.config_records.get(_RECORD_KEY, {}))


def from_fields(method: str, fields: Mapping[str, object]) -> bytes:
    """Return the encoded message in a config or in metrics, or empty bytes if there is none."""
    data = fields.get(method)
    return data if isinstance(data, bytes) else b""


def create_empty_parameters() -> Parameters:
    """Return a new object on each call, since Flower modifies `Parameters` in place."""
    return Parameters([], "none")


def is_deployment_runtime() -> bool:
    """Return whether a SuperLink or a SuperNode started this process, and not a simulation.

    Both runtimes give an app the same `Context`, so only the command's name distinguishes them.
    """
    return Path(sys.argv[0]).stem in ("flwr-serverapp", "flwr-clientapp")


class _FlowerLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        log(record.levelno, "%s", replace_control_characters(record.getMessage()), exc_info=record.exc_info)


def forward_logs_to_flower() -> None:
    """Send the library's log records to Flower's logger, unless the library's loggers have handlers."""
    for package in ("flower_base", "flower_onoc", "flower_dmlp"):
        logger = logging.getLogger(package)
        if not logger.handlers:
            logger.addHandler(_FlowerLogHandler())
            logger.setLevel(logger.level or logging.INFO)
            logger.propagate = False  # Flower's logger propagates to the root logger.
