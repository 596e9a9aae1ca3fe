"""The URL, checksums and archive format of each published dataset."""

import gzip
import io
import os
import tarfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import numpy as np

_UCI_URL = "https://archive.ics.uci.edu/static/public"
# By subdirectory: the checksums of the training inputs and labels, and of the test inputs and labels.
_FILE_CHECKSUMS = {
    "mnist": "6bbc9ace898e44ae57da46a324031adb a25bea736e30d166cdddb491f175f624 "
    "2646ac647ad5339dbf082846283269ea 27ae3e4e09519cfbb04c329615203637",
    "fashion-mnist": "f4a8712d7a061bf5bd6d2ca38dc4d50a 9018921c3c673c538a1fc5bad174d6f9 "
    "8181f5470baa50b63fa0f6fddb340f0a 15d484375f8d13e6eb1aabb0c3f46965",
    "arcene": "0deedb5e0be60bc6bb3751dcf2f22f91 01f0ce87d4cfce2ea5cafdb608f2b482 "
    "819b5603f3224f013c1504c0ecc6397d cc2342fecdc7f13f9e18a429f8d1e0d6",
    "dexter": "e6499db8c1641c268b14ac7a15dac26a cf105139b21fe138bc07209e2d687443 "
    "a92d80f1b577b16202825d594c47cf96 59b69aaa2e05639ca5a8c448ef0efc96",
    "dorothea": "2c8b22b217edc5f61b1b0f77242005a5 8e243786c097eb6a5a3bce3fce9d94aa "
    "448a326286ff13133b4be12f470a6351 c3710c76aaaea7d0a400726b2fdc52c5",
    "madelon": "a484bd3dd24fec0e6cc1df7079df1466 7c0c3363967eb43ab2c36e2fa90f18e6 "
    "9e8d7e33a891953378aa140b8009c8aa fbe2d438b908adf81dcea277f907c2cd",
}
_ARCHIVE_CHECKSUMS = {"gisette": "sha256:430bb631b3e494659f13763c117f06f5aa8a269b0d8e13ccf5b71d95303f3808"}
_NIPS_2003_UCI_IDS = {"arcene": 167, "dexter": 168, "dorothea": 169, "gisette": 170, "madelon": 171}


@dataclass(frozen=True)
class Source:
    """A published dataset, stored in `subdirectory` of a data directory."""

    subdirectory: str
    files: dict[str, str | None]
    """The file names of a complete copy, each with the MD5 of its gunzipped content, on which mirrors agree."""
    downloads: dict[str, str | None]  # The URLs, each with the checksum of the download, unless `files` has checksums.
    extract: Callable[[list[Path], list[str]], list[bytes]]
    """Takes the downloaded paths and the names in `files`, and returns the contents of `files`."""
    partial_files: list[str] = field(default_factory=list)  # The file names of a partial copy that is also accepted.


def _read_downloads(downloads: list[Path], names: list[str]) -> list[bytes]:
    return [path.read_bytes() for path in downloads]


def _read_zip_member(file: Path | io.BytesIO, name: str) -> bytes:
    with zipfile.ZipFile(file) as archive:
        members_by_name = {PurePosixPath(member).name: member for member in archive.namelist()}
        return archive.read(members_by_name[name])


def _extract_zip_members(downloads: list[Path], names: list[str]) -> list[bytes]:
    return [gzip.compress(_read_zip_member(downloads[0], name.removesuffix(".gz")), compresslevel=1) for name in names]


def _extract_cifar_batches(downloads: list[Path], names: list[str]) -> list[bytes]:
    """Convert the binary version, as the Python version is a pickle. A record is a label and three colour planes."""
    with tarfile.open(downloads[0]) as archive:
        files = ((PurePosixPath(member.name).name, archive.extractfile(member)) for member in archive)
        batches = {name: file.read() for name, file in files if file}
    arrays: dict[str, np.ndarray] = {}
    for split, prefix in (("train", "data_batch"), ("test", "test_batch")):
        content = b"".join(batches[name] for name in sorted(batches) if name.startswith(prefix))
        records = np.frombuffer(content, np.uint8).reshape(-1, 1 + 3 * 32 * 32)
        arrays[f"x_{split}"] = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1).copy()
        arrays[f"y_{split}"] = records[:, 0]
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    return [buffer.getvalue()]


def _extract_sensor_series(downloads: list[Path], names: list[str]) -> list[bytes]:
    """Average the readings per minute of each stimulus. `time` is in hours from its start, and `dt` is its duration."""
    import pandas as pd

    inner_archive = io.BytesIO(_read_zip_member(downloads[0], "HT_Sensor_dataset.zip"))
    series = pd.read_csv(io.BytesIO(_read_zip_member(inner_archive, "HT_Sensor_dataset.dat")), sep=r"\s+")
    metadata = pd.read_csv(io.BytesIO(_read_zip_member(downloads[0], "HT_Sensor_metadata.dat")), sep=r"\s+")
    sensor_columns = [*(f"R{number}" for number in range(1, 9)), "temperature", "humidity"]
    series = series.set_axis(["id", "time", *sensor_columns], axis=1).merge(metadata, on="id")
    series = series[series["time"].between(0, series["dt"])]
    series = series.assign(minute=(series["time"] * 60).astype(int))
    means = series.groupby(["id", "minute", "class"], as_index=False)[sensor_columns].mean()
    return [gzip.compress(means.to_csv(index=False).encode())]


def _create_idx_source(subdirectory: str, base_url: str) -> Source:
    names = [f"{split}-{content}-ubyte.gz" for split in ("train", "t10k") for content in ("images-idx3", "labels-idx1")]
    files: dict[str, str | None] = dict(zip(names, _FILE_CHECKSUMS[subdirectory].split(), strict=True))
    return Source(subdirectory, files, {f"{base_url}/{name}": None for name in names}, _read_downloads)


def _create_nips_2003_source(name: str, uci_id: int) -> Source:
    names = [f"{name}_{split}.{content}.gz" for split in ("train", "valid") for content in ("data", "labels")]
    files = dict.fromkeys(names) | dict(zip(names, _FILE_CHECKSUMS.get(name, "").split(), strict=False))
    downloads = {f"{_UCI_URL}/{uci_id}/{name}.zip": _ARCHIVE_CHECKSUMS.get(name)}
    return Source(name, files, downloads, _extract_zip_members, partial_files=names[2:])


MNIST = _create_idx_source("mnist", "https://ossci-datasets.s3.amazonaws.com/mnist")
FASHION_MNIST = _create_idx_source("fashion-mnist", "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com")
CIFAR10 = Source(
    "cifar10",
    {"cifar10.npz": None},
    {"https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz": "md5:c32a1d4ab5d03f1284b67883e8d87530"},
    _extract_cifar_batches,
    ["cifar10_subset.npz"],
)
HT_SENSOR = Source(
    "ht_sensor",
    {"per_minute.csv.gz": None},
    {f"{_UCI_URL}/362/gas+sensors+for+home+activity+monitoring.zip": "sha1:34101ca24e556dc14a6ee1e2910111ed49c0e6ce"},
    _extract_sensor_series,
)
NIPS_2003 = {name: _create_nips_2003_source(name, uci_id) for name, uci_id in _NIPS_2003_UCI_IDS.items()}


def find_credit_default_files() -> list[Path]:
    """Return the label holder's and the passive party's file of FATE's example, if FLOWER_SIM_DATA has both."""
    directory = Path(os.environ.get("FLOWER_SIM_DATA", ""), "fate").absolute()
    paths = [directory / f"default_credit_hetero_{role}.csv.gz" for role in ("guest", "host")]
    return paths if all(map(Path.is_file, paths)) else []
