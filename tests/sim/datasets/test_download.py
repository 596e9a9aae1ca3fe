import gzip
import hashlib
import io
import tarfile
import threading
import zipfile
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath

import pytest

from flower_base.errors import UserError
from sim.datasets import load, sources

DEXTER_MEMBERS = {
    "DEXTER/dexter_train.data": b"1:5 3:7 \n20000:2 \n",
    "DEXTER/dexter_train.labels": b"1\n-1\n",
    "DEXTER/dexter_valid.data": b"2:9 \n\n",
    "dexter_valid.labels": b"-1\n1\n",
}
DEXTER_FILES = {f"{PurePosixPath(name).name}.gz": content for name, content in DEXTER_MEMBERS.items()}


@pytest.fixture
def serve_download(tmp_path, monkeypatch):
    """A function that serves its argument on loopback, and returns a `Source.downloads` mapping for it."""
    monkeypatch.setenv("FLOWER_SIM_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("FLOWER_SIM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def serve_content(content):
            (tmp_path / "download").write_bytes(content)
            return {f"http://127.0.0.1:{server.server_port}/download": f"md5:{hashlib.md5(content).hexdigest()}"}

        yield serve_content
        server.shutdown()


def create_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.fixture
def dexter_source(serve_download, monkeypatch):
    checksums = {name: hashlib.md5(content).hexdigest() for name, content in DEXTER_FILES.items()}
    downloads = dict.fromkeys(serve_download(create_zip(DEXTER_MEMBERS)))
    source = replace(sources.NIPS_2003["dexter"], files=checksums, downloads=downloads)
    monkeypatch.setitem(sources.NIPS_2003, "dexter", source)


@pytest.fixture
def cifar_source(serve_download, monkeypatch):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, label in (("data_batch_2", 8), ("data_batch_1", 3), ("test_batch", 8)):
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}.bin")
            member.size = 3073
            archive.addfile(member, io.BytesIO(bytes([label] + [1] * 1024 + [2] * 2048)))
    monkeypatch.setattr(sources, "CIFAR10", replace(sources.CIFAR10, downloads=serve_download(buffer.getvalue())))


def test_dataset_is_downloaded_once(dexter_source, tmp_path):
    dataset = load("dexter")
    assert dataset.x_train[:, [0, 2, 19999]].toarray().tolist() == [[5, 7, 0], [0, 0, 2]]
    assert dataset.y_test.tolist() == [0, 1]
    (tmp_path / "download").unlink()
    assert load("dexter").x_test.nnz == 1


def test_local_copy_takes_precedence_over_download(dexter_source, tmp_path):
    (tmp_path / "data/dexter").mkdir(parents=True)
    for name, content in DEXTER_FILES.items():
        (tmp_path / "data/dexter" / name).write_bytes(gzip.compress(content.replace(b":5", b":6")))
    assert load("dexter").x_train[0, 0] == 6
    assert not (tmp_path / "cache").exists()


def test_file_with_wrong_checksum_is_rejected_and_not_cached(dexter_source, serve_download, tmp_path):
    serve_download(create_zip(DEXTER_MEMBERS | {"dexter_valid.labels": b"1\n1\n"}))
    with pytest.raises(UserError, match="does not match its checksum"):
        load("dexter")
    assert not list((tmp_path / "cache/dexter").iterdir())


def test_failed_download_lists_required_files(dexter_source, tmp_path):
    (tmp_path / "download").unlink()
    with pytest.raises(UserError, match=r"set FLOWER_SIM_DATA .* dexter_train\.data\.gz"):
        load("dexter")


def test_archive_with_wrong_checksum_is_rejected(cifar_source, serve_download):
    serve_download(b"other content")
    with pytest.raises(UserError, match="MD5 hash"):
        load("cifar10")


def test_cifar_is_converted_from_binary_batches(cifar_source):
    dataset = load("cifar10")
    assert dataset.y_train.tolist() == [3, 8]
    assert dataset.x_test[0, 5, 5].tolist() == [1, 2, 2]
    assert "partial copy" in dataset.note


def test_sensor_series_is_averaged_per_minute_of_stimulus(serve_download, monkeypatch):
    metadata = "id\tdate\t\tclass\tt0\tdt\n" + "".join(
        f"{i}\t07-04-15\t{('wine', 'banana')[i % 2]}\t13.5\t0.03\n" for i in range(8)
    )
    series = "id time R1 R2 R3 R4 R5 R6 R7 R8 Temp. Humidity\n" + "".join(
        f"{i}  {hours}{f'  {reading}' * 10}\n"
        for i in range(8)
        for hours, reading in ((-0.5, 99), (0.001, 1), (0.002, 3), (0.02, 7), (0.5, 99))
    )
    inner_archive = create_zip({"HT_Sensor_dataset.dat": series})
    downloads = serve_download(create_zip({"HT_Sensor_metadata.dat": metadata, "HT_Sensor_dataset.zip": inner_archive}))
    monkeypatch.setattr(sources, "HT_SENSOR", replace(sources.HT_SENSOR, downloads=downloads))
    dataset = load("ht-sensor")
    assert dataset.x_test["humidity"].tolist() == [2, 7, 2, 7]
    assert dataset.x_train.shape == (12, 10)
