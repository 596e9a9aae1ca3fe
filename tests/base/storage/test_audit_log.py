import errno
import json
import stat

import pytest

from flower_base.node.identity import NodeIdentity
from flower_base.node.runtime import NodeRuntime
from flower_base.storage import audit_segments
from flower_base.storage.audit_log import read_summaries
from flower_base.storage.store import Store
from flower_base.transport.local import run_local_job
from tests.base.echo import EchoNode, create_job_spec

ENTRY_KEYS = [
    "released",
    "peers",
    "rows",
    "model",
    "spent",
    "time",
    "node",
    "method",
    "job",
    "message",
    "bytes_in",
    "bytes_out",
]


def run_job(store_directory, round_count=3, error=None, **options):
    runtime = NodeRuntime(NodeIdentity("a", Store(store_directory)), EchoNode(error))
    return run_local_job(create_job_spec(1, round_count, **options), [runtime])


def read_lines(log_path):
    return [json.loads(line) for line in log_path.read_text().splitlines()]


@pytest.fixture(scope="module")
def log_path(tmp_path_factory):
    """The audit log of a job of three rounds, and of a job whose only round fails."""
    directory = tmp_path_factory.mktemp("store")
    run_job(directory)
    run_job(directory, round_count=1, error=ValueError("a secret value"))
    return directory / "audit.jsonl"


def test_each_reply_has_one_line(log_path):
    assert [line["message"] for line in read_lines(log_path)] == ["Hello", "Echo", "Echo", "Echo", "Hello", "Echo"]


def test_lines_and_summaries_have_documented_keys(log_path):
    assert list(read_lines(log_path)[0]) == ENTRY_KEYS
    assert list(read_summaries(log_path.parent)[0].model_dump()) == [*ENTRY_KEYS, "until", "messages"]


def test_log_omits_error_text(log_path):
    assert "secret" not in log_path.read_text()


def test_log_is_readable_only_by_owner(log_path):
    assert stat.S_IMODE(log_path.stat().st_mode) == 0o600


def test_summary_adds_up_lines_of_one_job_and_kind(log_path):
    _, summary, _, _ = read_summaries(log_path.parent)
    assert (summary.message_count, summary.row_count, summary.model_id, summary.peers) == (3, 6, "m1", ["b"])
    assert summary.bytes_out == sum(line["bytes_out"] for line in read_lines(log_path)[1:4]) > 0
    assert summary.time < summary.until


def test_error_is_summarized_as_refusal_of_its_job(log_path):
    _, first_job_summary, _, error_summary = read_summaries(log_path.parent)
    assert error_summary.description == "a refusal"
    assert error_summary.job != first_job_summary.job


def test_truncated_line_does_not_corrupt_later_lines(tmp_path, caplog):
    run_job(tmp_path)
    path = tmp_path / "audit.jsonl"
    path.write_bytes(path.read_bytes()[:-9])
    run_job(tmp_path)
    assert [summary.message_count for summary in read_summaries(tmp_path)] == [1, 2, 1, 3]
    assert "Line 4 of" in caplog.text


@pytest.mark.parametrize(
    ("error_number", "is_reply_sent"), [(errno.ENOSPC, False), (errno.EROFS, True)], ids=["full disk", "read-only"]
)
def test_reply_is_sent_only_if_entry_is_written_or_logged(tmp_path, monkeypatch, caplog, error_number, is_reply_sent):
    def fail_to_open(*_):
        raise OSError(error_number, "Cannot write")

    def make_writes_fail(round_index):
        monkeypatch.setattr(audit_segments, "_open_private_file", fail_to_open)

    (replies,) = run_job(tmp_path, round_count=1, before_round=make_writes_fail)
    assert bool(replies.results) == is_reply_sent
    assert ('"released":"an echo"' in caplog.text) == is_reply_sent
