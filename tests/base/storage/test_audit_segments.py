import errno
import gzip
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from flower_base.storage import audit_segments
from flower_base.storage.audit_segments import append_line, read_lines

LINES = [b'{"index": %4d}\n' % index for index in range(200)]
LINES_PER_SEGMENT = 10


class ProcessKilled(BaseException):
    pass


@pytest.fixture(autouse=True)
def use_small_segments(monkeypatch):
    monkeypatch.setattr(audit_segments, "MAX_SEGMENT_BYTES", LINES_PER_SEGMENT * len(LINES[0]))


def append_lines(directory, lines):
    for line in lines:
        append_line(directory, line)


def read_texts(directory):
    return [line for _, _, line in read_lines(directory)]


def test_full_log_is_closed_as_private_gzip_segments(tmp_path):
    append_lines(tmp_path, LINES[:25])
    paths = sorted((tmp_path / "audit").iterdir())
    assert [gzip.decompress(path.read_bytes()) for path in paths] == [b"".join(LINES[:10]), b"".join(LINES[10:20])]
    assert {path.stat().st_mode & 0o777 for path in [*paths, tmp_path / "audit.jsonl"]} == {0o600}
    assert read_texts(tmp_path) == LINES[:25]


def test_oversized_log_of_earlier_release_is_rotated_whole(tmp_path):
    (tmp_path / "audit.jsonl").write_bytes(b"".join(LINES[:50]))
    append_line(tmp_path, LINES[50])
    assert (tmp_path / "audit.jsonl").stat().st_size == 0
    assert read_texts(tmp_path) == LINES[:51]


def test_concurrent_writers_lose_no_line(tmp_path):
    with ThreadPoolExecutor(4) as pool:  # Each call opens the lock file anew, as a process does.
        list(pool.map(lambda line: append_line(tmp_path, line), LINES))
    assert sorted(read_texts(tmp_path)) == LINES


def test_reader_sees_each_line_once_during_rotation(tmp_path):
    append_lines(tmp_path, LINES[:15])
    reader = read_lines(tmp_path)
    first_line = next(reader)[2]
    append_lines(tmp_path, LINES[15:25])
    assert [first_line, *(line for _, _, line in reader)] == LINES[:20]


@pytest.mark.parametrize("method_name", ["rename", "replace", "unlink"])
def test_kill_during_rotation_loses_and_repeats_no_line(tmp_path, monkeypatch, method_name):
    def kill_process(*_, **__):
        raise ProcessKilled

    with monkeypatch.context() as patch, pytest.raises(ProcessKilled):  # noqa: PT012
        for name in (method_name, "unlink"):  # A killed process deletes no temporary file.
            patch.setattr(Path, name, kill_process)
        append_lines(tmp_path, LINES)
    assert read_texts(tmp_path) == LINES[:10]
    append_lines(tmp_path, LINES[10:25])
    assert read_texts(tmp_path) == LINES[:25]
    assert [path.suffix for path in (tmp_path / "audit").iterdir()] == [".gz", ".gz"]


def test_full_disk_during_compression_does_not_fail_the_append(tmp_path, monkeypatch, caplog):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    append_lines(tmp_path, LINES[:15])
    assert "rotation failed" in caplog.text
    assert read_texts(tmp_path) == LINES[:15]


def test_damaged_segment_is_reported_and_later_lines_are_read(tmp_path, caplog):
    append_lines(tmp_path, LINES[:15])
    (path,) = (tmp_path / "audit").iterdir()
    path.write_bytes(path.read_bytes()[:50])
    assert read_texts(tmp_path)[-5:] == LINES[10:15]
    assert f"{path} is damaged" in caplog.text
