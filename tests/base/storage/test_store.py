import errno
import fcntl
import os

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from flower_base.errors import RemoteSafeError, UserError
from flower_base.storage.store import FORMAT, Record, Store

RECORD = Record({"name": "é", "n": [1, 2.5]}, {"w": np.arange(6.0).reshape(2, 3).T})
SERIALIZED_RECORD = RECORD.to_bytes()


def test_record_round_trips_through_directory(tmp_path):
    Store(tmp_path / "store").save("model", RECORD)
    loaded = Store(tmp_path / "store").load("model")
    assert loaded.meta == RECORD.meta
    np.testing.assert_array_equal(loaded.arrays["w"], RECORD.arrays["w"])


def test_record_file_opens_with_safetensors(tmp_path):
    Store(tmp_path).save("model", RECORD)
    assert list(safetensors.numpy.load_file(tmp_path / "model.safetensors")) == ["w"]


def test_store_is_readable_only_by_owner(tmp_path):
    Store(tmp_path / "store").save("model", RECORD)
    modes = [path.stat().st_mode & 0o777 for path in (tmp_path / "store", *(tmp_path / "store").iterdir())]
    assert modes == [0o700, 0o600]


def test_failed_write_keeps_previous_record(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError("No space left on device")

    store = Store(tmp_path)
    store.save("model", RECORD)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        store.save("model", Record({"name": "new"}))
    assert store.load("model").meta == RECORD.meta
    assert len(list(tmp_path.iterdir())) == 1


@given(st.integers(0, len(SERIALIZED_RECORD)), st.integers(0, 4), st.binary(max_size=4))
def test_corrupted_record_is_rejected_or_unchanged(offset, length, replacement):
    try:
        loaded = Record.from_bytes(SERIALIZED_RECORD[:offset] + replacement + SERIALIZED_RECORD[offset + length :])
    except RemoteSafeError:
        return
    assert loaded.meta == RECORD.meta
    np.testing.assert_array_equal(loaded.arrays["w"], RECORD.arrays["w"], strict=True)


def test_later_format_asks_for_upgrade():
    with pytest.raises(RemoteSafeError, match=r"format 9.*Upgrade"):
        Record.from_bytes(SERIALIZED_RECORD.replace(b'"format":"%d"' % FORMAT, b'"format":"9"'))


def test_save_rejects_path_traversal(tmp_path):
    with pytest.raises(ValueError, match="must consist of"):
        Store(tmp_path / "store").save("../outside", RECORD)


def test_load_rejects_path_traversal(tmp_path):
    Store(tmp_path).save("outside", RECORD)
    with pytest.raises(KeyError):
        Store(tmp_path / "store").load("../outside")


def test_store_location_must_not_be_a_file(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="Pass a directory"):
        Store(tmp_path / "file")


def test_renamed_record_is_rejected(tmp_path):
    Store(tmp_path).save("first", RECORD)
    (tmp_path / "first.safetensors").rename(tmp_path / "second.safetensors")
    with pytest.raises(RemoteSafeError, match="`second` holds another record"):
        Store(tmp_path).load("second")


def test_oversized_metadata_is_rejected_with_its_size():
    with pytest.raises(RemoteSafeError, match=r"`model` has 100 MB of metadata.*at most 100 MB"):
        Store().save("model", Record({"categories": "x" * 100_000_001}))


def test_oversized_header_length_is_reported_as_damage():
    with pytest.raises(RemoteSafeError, match="is damaged"):
        Record.from_bytes((2**62).to_bytes(8, "little") + SERIALIZED_RECORD[8:])


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_file_system_without_locks_is_rejected(tmp_path, monkeypatch, error_number):
    def fail_to_lock(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(fcntl, "flock", fail_to_lock)
    with pytest.raises(RemoteSafeError, match="does not support file locks"), Store(tmp_path).acquire_lock("fit"):
        pass


def test_first_write_deletes_temporary_files_of_killed_process(tmp_path):
    for name in (".model.safetensors.x1y2z3", "notes.txt"):
        (tmp_path / name).touch()
    Store(tmp_path).save("pins", RECORD)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes.txt", "pins.safetensors"]


def test_write_survives_first_write_of_another_process(tmp_path, monkeypatch):
    def write_concurrently(_):
        monkeypatch.undo()
        Store(tmp_path).save("pins", RECORD)

    monkeypatch.setattr(os, "fsync", write_concurrently)
    Store(tmp_path).save("model", RECORD)
    assert Store(tmp_path).list_names() == ["model", "pins"]
