"""Locating a published dataset: in FLOWER_SIM_DATA, in the cache, or by a verified download."""

import gzip
import hashlib
import os
import sys
import tarfile
import tempfile
import zipfile
import zlib
from pathlib import Path

from flower_base.errors import UserError, import_optional_dependency
from sim.datasets.sources import Source

_DOWNLOAD_ERRORS = (OSError, ValueError, KeyError, EOFError, zlib.error, zipfile.BadZipFile, tarfile.TarError)


def get_cache_directory() -> Path:
    """Return the directory for downloads: FLOWER_SIM_CACHE, or else the user's cache directory."""
    override = os.environ.get("FLOWER_SIM_CACHE")
    return Path(override or import_optional_dependency("pooch", "sim").os_cache("flower-sim")).absolute()


def fetch_files(source: Source) -> list[Path]:
    """Return the paths of a complete local copy of `source`, or else of a partial copy, or else of a new download."""
    roots = [os.environ.get("FLOWER_SIM_DATA"), get_cache_directory()]
    directories = [Path(root, source.subdirectory) for root in roots if root]
    for names in (list(source.files), source.partial_files):
        for directory in directories:
            if names and all((directory / name).is_file() for name in names):
                return [directory / name for name in names]
    download_directory = get_cache_directory() / source.subdirectory
    try:
        _download_files(source, download_directory)
    except UserError:
        raise
    except _DOWNLOAD_ERRORS as error:
        raise UserError(
            f"The dataset is not in {' or '.join(map(str, directories))}, and downloading "
            f"{next(iter(source.downloads))} failed ({str(error)[:200]}). Retry with network access, or set "
            f"FLOWER_SIM_DATA to a directory whose subdirectory {source.subdirectory} has {', '.join(source.files)}."
        ) from error
    return [download_directory / name for name in source.files]


def _download_files(source: Source, directory: Path) -> None:
    """Download and extract `source`. Files are moved into `directory` only after all checksums match."""
    pooch = import_optional_dependency("pooch", "sim")
    pooch.get_logger().setLevel("WARNING")
    print(f"Downloading {source.subdirectory} into {directory}", file=sys.stderr)
    directory.mkdir(parents=True, exist_ok=True)
    downloader = pooch.HTTPDownloader(timeout=30)
    with tempfile.TemporaryDirectory(dir=directory) as staging_directory:
        downloads = [
            Path(pooch.retrieve(url, checksum, path=staging_directory, downloader=downloader))
            for url, checksum in source.downloads.items()
        ]
        contents = source.extract(downloads, list(source.files))
        for (name, checksum), content in zip(source.files.items(), contents, strict=True):
            if checksum and hashlib.md5(gzip.decompress(content), usedforsecurity=False).hexdigest() != checksum:
                raise ValueError(f"{name} does not match its checksum")
            Path(staging_directory, name).write_bytes(content)
        for name in source.files:
            Path(staging_directory, name).replace(directory / name)
