"""An on-disk cache of finished runs, keyed by everything that can affect their results."""

import re
from importlib.resources import files
from pathlib import Path

import joblib

from flower_base.cli.command import PACKAGES
from flower_base.storage.store import Store
from sim.datasets.dataset import InputData
from sim.output import get_versions
from sim.registry import is_custom_method
from sim.spec import RunSpec, get_file_states, invalidate_stale_dataset
from sim.user_code import get_imported_sources


class RunCache(Store):
    """A store whose record names hash the data, the settings, this library's source, the user's files and versions.

    Any change to the source changes every name, so a record is only read by the code that wrote it.
    """

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        source_paths = [path for package in PACKAGES for path in sorted(Path(str(files(package))).rglob("*.py"))]
        self._library_hash = joblib.hash([get_versions(), *map(Path.read_bytes, source_paths)])
        self._dataset_hashes: dict[str, str] = {}

    def get_record_name(self, title: str, spec: RunSpec, settings: object) -> str:
        """Return the record name for a run of `spec` with `settings`. `title` becomes a readable prefix."""
        custom_names = [name for name in (spec.model, spec.method) if name and is_custom_method(name)]
        # A reference table or a directory of weights can change while its path stays the same.
        encoder_files = get_file_states(spec.settings.get("reference"), spec.settings.get("encoder"))
        code_key = [self._library_hash, custom_names, *map(get_imported_sources, custom_names), encoder_files]
        run_key = [code_key, self._hash_dataset(spec), spec.split, spec.nodes, spec.link, settings]
        prefix = re.sub("[^a-z0-9_-]+", "-", title.lower()).lstrip("_-")
        return f"{prefix}-{joblib.hash(repr(run_key))}"

    def _hash_dataset(self, spec: RunSpec) -> str:
        key = repr(spec.get_dataset_arguments())
        if key not in self._dataset_hashes:
            invalidate_stale_dataset(spec)
            dataset = spec.load_dataset()
            arrays = map(_to_hashable, (dataset.x_train, dataset.y_train, dataset.x_test, dataset.y_test))
            self._dataset_hashes[key] = joblib.hash([*arrays, dataset.task])
        return self._dataset_hashes[key]


def _to_hashable(data: InputData) -> object:
    """Convert a DataFrame to a form whose hash is independent of its memory layout."""
    if not hasattr(data, "columns"):
        return data
    from pandas.util import hash_pandas_object

    return repr(list(data.columns)), hash_pandas_object(data).to_numpy()
