import pytest

from flower_base.errors import RemoteSafeError
from flower_base.storage import change_detector
from flower_base.storage.change_detector import FileChangeDetector


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("id\n1")
    return path


def test_baseline_rejects_file_that_is_still_being_written(path, monkeypatch):
    def write_during_sleep(seconds):
        if seconds:
            path.write_text("id\n12")

    monkeypatch.setattr(change_detector.time, "sleep", write_during_sleep)
    with pytest.raises(RemoteSafeError, match="being written"):
        FileChangeDetector(lambda: [path]).record_baseline()


def test_deleted_file_is_a_change(path, monkeypatch):
    monkeypatch.setattr(change_detector.time, "sleep", lambda seconds: None)
    detector = FileChangeDetector(lambda: [path])
    detector.record_baseline()
    assert not detector.has_changed()
    path.unlink()
    assert detector.has_changed()
