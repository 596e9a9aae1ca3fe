"""The specification of a simulated run, and its result."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, field_validator

from flower_base.protocol.limits import MAX_NODES
from flower_base.settings import Settings
from sim.datasets import Dataset, Task, load
from sim.registry import CLASSIFIERS, METHODS, is_custom_method

TransportName = Literal["local", "simulation", "grpc", "superlink", "direct"]
FileState = tuple[Path, int, int]


class RunSpec(Settings):
    """The specification of one run. Each process of a simulation receives it and loads its own partition.

    The fields are documented by their descriptions, which docs/settings.md lists.
    """

    method: str = Field("onoc", description="A method, a baseline, or a custom method as module:name.")
    dataset: str | None = Field(
        None, description="A dataset name or an absolute path. The default depends on `method`."
    )
    test_data: str | None = Field(None, description="The path of the test set, if `dataset` is a path.")
    label: str | None = Field(None, description="The label column of a table.")
    task: Task | None = Field(None, description="`classification` or `regression`. By default, inferred from labels.")
    drop: tuple[str, ...] = Field((), description="Columns to exclude.")
    text: tuple[str, ...] = Field((), description="Columns to read as categories.")
    encoding: str | None = Field(None, description="The encoding of a text table. By default, detected.")
    max_rows: int | None = Field(None, ge=1, description="Use a stratified sample of this many rows.")
    data_seed: int = Field(0, ge=0, description="Seed of the train-test split, independent of `seed`.")
    nodes: int | None = Field(None, ge=1, le=MAX_NODES, description="Number of nodes. The default depends on `method`.")
    split: str | None = Field(None, description="How rows or columns are partitioned among nodes.")
    model: str | None = Field(None, description="A custom network for FedAvg, as module:factory.")
    link: TransportName = Field("local", description="The message transport.")
    settings: dict[str, Any] = Field({}, description="The method's settings, including `preset` and `seed`.")

    @field_validator("method")
    @classmethod
    def _validate_method(cls, method: str) -> str:
        if method not in METHODS and not is_custom_method(method):
            raise ValueError(f"Choose from {', '.join(map(repr, METHODS))}, or module:name")
        return method

    @classmethod
    def from_run_config(cls, run_config: Mapping[str, Any]) -> Self:
        """Parse Flower's flat run config, in which an empty string means that a key is unset."""
        values = {key: value for key, value in run_config.items() if value != ""}
        spec_keys = {field.alias for field in cls.model_fields.values()}
        fields = {key: value for key, value in values.items() if key in spec_keys}
        fields |= {key: fields[key].split(",") for key in ("drop", "text") if key in fields}
        fields["settings"] = {key: value for key, value in values.items() if key not in spec_keys}
        return cls.parse(fields)

    def get_dataset_arguments(self) -> dict[str, Any]:
        """Return the arguments for `sim.datasets.load`, which fully determine the dataset."""
        arguments = self.model_dump(include={"test_data", "label", "task", "drop", "text", "encoding", "max_rows"})
        default_dataset = "digits" if is_custom_method(self.method) else METHODS[self.method][1]
        requires_classes = self.method in CLASSIFIERS or self.split not in (None, "iid", "column")
        return arguments | {
            "data": self.dataset or default_dataset,
            "seed": self.data_seed,
            "prefer_classes": requires_classes and not self.task,
        }

    def load_dataset(self) -> Dataset:
        """Load the complete dataset. Each process caches the most recent one."""
        return _load_cached(**self.get_dataset_arguments())


_load_cached = lru_cache(maxsize=1)(load)
_cached_file_states: list[FileState] = []


def get_file_states(*paths: str | Path | None) -> list[FileState]:
    """Return the path, modification time and size of each file at or under `paths`."""
    roots = [Path(path) for path in paths if path and Path(path).exists()]
    files = [file for root in roots for file in (root, *root.rglob("*")) if file.is_file()]
    return [(file.absolute(), file.stat().st_mtime_ns, file.stat().st_size) for file in files]


def invalidate_stale_dataset(spec: RunSpec) -> None:
    """Clear the cache of `RunSpec.load_dataset` if the files of `spec` differ from those at the previous call."""
    file_states = get_file_states(spec.dataset, spec.test_data)
    if file_states != _cached_file_states:
        _load_cached.cache_clear()
        _cached_file_states[:] = file_states


@dataclass
class Outcome:
    """The predictions, training history and costs that a method's server returns.

    Attributes
    ----------
    predictions : ndarray of shape (n_test_rows,)
        The predicted labels or values.
    rounds : int
        The number of training rounds.
    probabilities : ndarray of shape (n_test_rows, n_classes) or None
        The class probabilities, in the order of `classes`. None for regression.
    classes : list
        The class labels. Empty for regression.
    validation : float or None
        The validation loss of the selected round. Lower is better.
    history : list of dict
        For each round: `round`, the method's metrics, and the cumulative `bytes` sent.
    bytes_up, bytes_down : int
        The bytes that the server received and sent.
    details : dict
        Additional JSON values for `--json`.
    seconds : float
        The time from the server's first message to its last, including the nodes' data loading.
    """

    predictions: np.ndarray
    rounds: int
    probabilities: np.ndarray | None = None
    classes: list[Any] = field(default_factory=list)
    validation: float | None = None
    history: list[dict[str, float]] = field(default_factory=list)
    bytes_up: int = 0
    bytes_down: int = 0
    details: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0


@dataclass
class RunResult:
    """A finished run, with its test scores.

    Attributes
    ----------
    spec : RunSpec
        The specification, with `nodes` resolved.
    config : Settings
        The method's settings, including defaults.
    dataset : Dataset
        The training and test rows.
    outcome : Outcome
        The predictions, training history and costs.
    scores : dict
        For classification, `accuracy`, per-class `recall`, and with two classes `auc`. For regression, `rmse`.
    """

    spec: RunSpec
    config: Settings
    dataset: Dataset
    outcome: Outcome
    scores: dict[str, Any]

    def get_summary(self) -> dict[str, Any]:
        """Return the object that `--json` prints and `result.json` contains."""
        settings = self.config.model_dump(by_alias=True)
        return {
            "method": self.spec.method,
            "preset": settings["preset"],
            "dataset": self.dataset.name,
            "note": self.dataset.note,
            "nodes": self.spec.nodes,
            "link": self.spec.link,
            "seed": settings["seed"],
            **self.scores,
            "rounds": self.outcome.rounds,
            "seconds": self.outcome.seconds,
            "bytes_up": self.outcome.bytes_up,
            "bytes_down": self.outcome.bytes_down,
            **self.outcome.details,
            "settings": settings,
        }
