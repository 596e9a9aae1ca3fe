"""Creates the node that a command runs in its own process."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

from flower_base.errors import UserError
from flower_base.files.schema import Schema
from flower_base.node.identity import NodeIdentity
from flower_base.node.runtime import NodeRuntime
from flower_base.storage.change_detector import FileChangeDetector
from flower_base.storage.pinned_keys import parse_keys
from flower_base.storage.store import Store
from flower_dmlp.cli.files import read_prediction_data, read_training_table
from flower_dmlp.cli.options import TableOptions
from flower_dmlp.node.dispatcher import DmlpNode
from flower_dmlp.node.model_records import MODEL_RECORD_PREFIX
from flower_dmlp.owner import Owner
from flower_dmlp.rows import Rows


def create_identity(
    name: str, store_directory: Path, trust: Sequence[str] | None, private_seed: int | None = None
) -> NodeIdentity:
    """Return the identity of the node `name`. `trust` holds the values of `--trust`."""
    return NodeIdentity(name, Store(store_directory), parse_keys(trust or ()), private_seed)


def create_training_loader(
    path: Path, id_columns: Sequence[str] | None, options: TableOptions, *, keep_in_memory: bool
) -> Callable[[], Rows]:
    """Return the loader of a training table. It is called once here, so that a bad file is reported before any job."""
    _require_id_columns(id_columns)
    read_table = partial(read_training_table, path, id_columns, options)
    load_rows: Callable[[], Rows] = cache(read_table) if keep_in_memory else read_table
    load_rows()
    return load_rows


def create_prediction_loader(
    path: Path, id_columns: Sequence[str] | None, drop: Sequence[str] | None, encoding: str | None = None
) -> Callable[[Schema], Rows]:
    """Return the loader of a prediction table. Only access is checked here: parsing needs the model's schema."""
    _require_id_columns(id_columns)
    path.open("rb").close()
    return partial(read_prediction_data, path, id_columns, drop or (), encoding=encoding)


def _require_id_columns(id_columns: Sequence[str] | None) -> None:
    if not id_columns:
        raise UserError("Specify the id column with --id.")


def create_runtime(
    identity: NodeIdentity,
    owner: Owner,
    load_training_data: Callable[[], Rows] | None,
    load_prediction_data: Callable[[Schema], Rows] | None = None,
    prediction_path: Path | None = None,
) -> NodeRuntime:
    """Return a node's runtime. It makes a service reopen the model when `prediction_path` or a stored model changes."""
    data_paths = [prediction_path] if prediction_path else []
    change_detector = FileChangeDetector(lambda: data_paths + identity.store.list_paths(MODEL_RECORD_PREFIX))
    node = DmlpNode(identity, load_training_data, load_prediction_data, owner)
    return NodeRuntime(identity, node, change_detector=change_detector)
