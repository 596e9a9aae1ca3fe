"""A node's audit log: one line of JSON for each reply, which describes the reply and contains none of its data."""

import logging
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from pydantic import Field, ValidationError

from flower_base.storage.audit_segments import append_line, read_lines
from flower_base.storage.store import StoredSchema, suppress_read_only_errors

log = logging.getLogger(__name__)

SERVER_PEER = "the server"  # The server's entry in `Disclosure.peers`. It is not a valid node name.


class Disclosure(StoredSchema):
    """What a reply discloses, and which peers can read it."""

    description: str = Field(default="nothing", alias="released")
    peers: list[str] = Field(default=[SERVER_PEER], alias="peers")
    row_count: int = Field(default=0, alias="rows")
    model_id: str | None = Field(default=None, alias="model")
    spent: dict[str, int] = Field(default_factory=dict, alias="spent")  # What the reply cost, by the budget's name.
    # What the store has spent in all, if its models have differential privacy.
    epsilon: float | None = Field(default=None, alias="epsilon", exclude_if=lambda value: value is None)
    delta: float | None = Field(default=None, alias="delta", exclude_if=lambda value: value is None)


class AuditEntry(Disclosure):
    """One line of the audit log."""

    time: datetime = Field(alias="time")
    node: str = Field(alias="node")
    method: str = Field(alias="method")
    job: str = Field(alias="job")
    message: str = Field(alias="message")  # The `audit_name` of the request.
    bytes_in: int = Field(alias="bytes_in")
    bytes_out: int = Field(alias="bytes_out")


class AuditSummary(AuditEntry):
    """A job's entries of one kind from `time` to `until`, with the sums of their counts."""

    until: datetime = Field(alias="until")
    message_count: int = Field(default=1, alias="messages")


def append_entry(directory: Path, entry: AuditEntry) -> None:
    """Append `entry` to the audit log in one write. If `directory` is read-only, log the entry instead."""
    with suppress_read_only_errors():
        append_line(directory, entry.model_dump_json().encode() + b"\n")
        return
    log.warning("The store is read-only, so this audit entry is only logged: %s", entry.model_dump_json())


def read_summaries(directory: Path) -> list[AuditSummary]:
    """Group the audit log's entries by job and kind, in the order of each group's first entry."""
    summaries: dict[tuple[object, ...], AuditSummary] = {}
    for entry in _read_entries(directory):
        key = (entry.node, entry.job, entry.message, entry.description, entry.model_id, entry.epsilon, *entry.peers)
        if summary := summaries.get(key):
            summary.until = entry.time
            summary.message_count += 1
            summary.row_count += entry.row_count
            summary.spent = Counter(summary.spent) + Counter(entry.spent)
            summary.bytes_in += entry.bytes_in
            summary.bytes_out += entry.bytes_out
        else:
            summaries[key] = AuditSummary(**entry.model_dump(), until=entry.time)
    return list(summaries.values())


def _read_entries(directory: Path) -> Iterator[AuditEntry]:
    for path, line_number, line in read_lines(directory):
        try:
            yield AuditEntry.model_validate_json(line)
        except ValidationError:
            log.warning("Line %d of %s is damaged, and is skipped.", line_number, path)
