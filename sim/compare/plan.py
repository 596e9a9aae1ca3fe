"""Validate the options of a comparison and expand them into entries, before any run starts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import Field

from flower_base.errors import UserError
from flower_base.protocol.limits import MAX_NODES
from flower_base.settings import Settings, format_suggestion
from sim.datasets import Dataset, Task
from sim.method import MethodVariant, load_method
from sim.methods.features import EncoderConfig
from sim.methods.onoc import get_whitening
from sim.partitions import partition_dataset
from sim.pooled.best_model import BEST_MODEL, CUSTOM_NETWORK
from sim.pooled.models import COLUMN_BASELINES
from sim.registry import CLASSIFIERS, METHODS, is_custom_method
from sim.spec import RunSpec, TransportName, invalidate_stale_dataset

_PARTITION_KEYS = ("split", "nodes")
_QUICK_MAX_ROWS = 300
_QUICK_SETTINGS = {
    "max-rounds": 5,
    "min-steps": 5,
    "trees": 30,
    "max-epochs": 2,
    "ridge": 0.1,
    "waves": 128,
    "learner": "kernel",
}


class ComparisonOptions(Settings):
    """The options of `sim.compare.compare`, which documents them. The field names are keys in config.json."""

    data: str | Path
    test_data: str | Path | None = None
    label: str | None = None
    task: Task | None = None
    drop: tuple[str, ...] = ()
    text: tuple[str, ...] = ()
    encoding: str | None = None
    max_rows: int | None = Field(default=None, ge=1)
    split: str = "class"
    nodes: int | None = Field(default=None, ge=2, le=MAX_NODES)
    methods: tuple[str, ...] = ()
    seeds: int = Field(default=3, ge=1, le=1000)
    tune: int | None = Field(default=None, ge=1)
    model: str | None = None
    link: TransportName = "local"
    settings: dict[str, Any] = Field(default={})
    sweep: dict[str, list[Any]] = Field(default={})
    quick: bool = False

    def create_base_spec(self) -> RunSpec:
        """Create the spec that all runs share, which determines the data and the test rows."""
        return RunSpec(
            method="fedavg",  # A placeholder that supports both tasks.
            dataset=str(self.data),
            test_data=str(self.test_data) if self.test_data else None,
            max_rows=self.max_rows or (_QUICK_MAX_ROWS if self.quick else None),
            **self.model_dump(include={"label", "task", "drop", "text", "encoding", "link"}),
        )

    def resolve_task(self) -> ComparisonOptions:
        """Return the options with the `task` of all runs. Integer labels are classes if some runs require classes."""
        if self.task:
            return self
        splits = self.sweep.get("split") or [self.split]
        only_classifiers = bool(self.methods) and set(map(_normalize_key, self.methods)) <= CLASSIFIERS
        requires_classes = only_classifiers or any(split not in ("iid", "column") for split in splits)
        spec = self.create_base_spec().model_copy(update={"split": "class" if requires_classes else None})
        invalidate_stale_dataset(spec)
        return self.model_copy(update={"task": spec.load_dataset().task})


@dataclass(frozen=True)
class PlanEntry:
    """One method variant at one sweep point. `spec` holds the fixed settings, and `candidates` the tuned ones."""

    name: str
    variant: MethodVariant
    sweep_point: Mapping[str, Any]
    spec: RunSpec
    candidates: list[dict[str, Any]]

    @property
    def sweep_label(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.sweep_point.items())

    @property
    def privacy_budget(self) -> tuple[float, float] | None:
        """The (epsilon, delta) of this entry's runs, or None if they are not differentially private."""
        return self.variant.get_privacy_budget(self.spec.settings)


def create_plan(options: ComparisonOptions) -> list[PlanEntry]:
    """Create an entry for each method at each sweep point. Raise `UserError` if an option is invalid."""
    sweep = {_normalize_key(key): list(dict.fromkeys(values)) for key, values in options.sweep.items()}
    settings = {_normalize_key(key): value for key, value in options.settings.items()}
    for key, values in sweep.items():
        if not values:
            raise UserError(f"The sweep over `{key}` has no values. Write it as KEY=A,B,C.")
    is_private = any(key.rpartition(".")[2] == "epsilon" for key in [*settings, *sweep])
    variants = _select_variants(options, sweep.get("split", [options.split]), is_private=is_private)
    for key in [*settings, *(key for key in sweep if key not in _PARTITION_KEYS)]:
        _validate_setting_key(key, variants)
    if options.model and not any(variant.takes_model for variant in variants.values()):
        raise UserError("None of the selected methods takes --model. Add fedavg to --methods, or omit --model.")

    entries = []
    for combination in product(*sweep.values()):
        point = dict(zip(sweep, combination, strict=True))
        partition_options = {key: value for key, value in point.items() if key in _PARTITION_KEYS}
        point_options = ComparisonOptions.parse(options.model_dump() | partition_options)
        base_spec = point_options.create_base_spec()
        node_count = len(partition_dataset(base_spec.load_dataset(), point_options.split, point_options.nodes))
        user_settings = settings | {key: value for key, value in point.items() if key not in _PARTITION_KEYS}
        for name, variant in variants.items():
            fixed_settings = _resolve_settings(name, variant, user_settings, quick=options.quick)
            changes: dict[str, Any] = {"settings": fixed_settings, "method": _find_method(name, point_options.split)}
            if variant.uses_split:
                changes |= {"split": point_options.split, "nodes": node_count}
            if variant.takes_model:
                changes["model"] = options.model
            candidates = _list_candidates(variant, fixed_settings, point_options)
            entries.append(PlanEntry(name, variant, point, base_spec.model_copy(update=changes), candidates))
    if any(entry.privacy_budget for entry in entries):
        return [entry if entry.privacy_budget else _mark_not_private(entry) for entry in entries]
    return entries


def _mark_not_private(entry: PlanEntry) -> PlanEntry:
    """Change the title of `entry`, which every table and figure shows."""
    return replace(entry, variant=replace(entry.variant, title=f"{entry.variant.title} (not private)"))


def list_variants(*, by_column: bool, has_custom_model: bool = False) -> dict[str, MethodVariant]:
    """List the built-in variants by name: the federated methods, then the pooled baselines."""
    variants: dict[str, MethodVariant] = {}
    for method_name in METHODS:
        variants |= _get_method_variants(method_name, by_column=by_column)
    if by_column:
        return variants | COLUMN_BASELINES
    return variants | {"pooled": CUSTOM_NETWORK if has_custom_model else BEST_MODEL}


def _normalize_key(key: str) -> str:
    return key.strip().lower().replace("_", "-")


def _get_method_variants(method_name: str, *, by_column: bool) -> Mapping[str, MethodVariant]:
    metadata = load_method(method_name).metadata
    return metadata.by_column if by_column else metadata.by_row


def _find_method(variant_name: str, split: str) -> str:
    """Find the method that runs a variant. A pooled baseline has none, and gets "fedavg" as a placeholder."""
    if is_custom_method(variant_name):
        return variant_name
    matches = (name for name in METHODS if variant_name in _get_method_variants(name, by_column=split == "column"))
    return next(matches, "fedavg")


def _list_default_names(variants: Mapping[str, MethodVariant], *, is_private: bool) -> list[str]:
    """List the variants that support differential privacy if `is_private`, or else those that run without it."""
    if not is_private:
        return [name for name, variant in variants.items() if not variant.get_privacy_budget(variant.fixed_settings)]
    if names := [name for name, variant in variants.items() if variant.privacy]:
        return names
    raise UserError("No method of the column split has differential privacy. Remove `epsilon`, or split by row.")


def _select_variants(options: ComparisonOptions, splits: list[str], *, is_private: bool) -> dict[str, MethodVariant]:
    by_column = "column" in splits
    if by_column and len(splits) > 1:
        raise UserError("Row splits and the column split have different methods. Compare them separately.")
    available = list_variants(by_column=by_column, has_custom_model=bool(options.model))
    names = [name if is_custom_method(name) else _normalize_key(name) for name in options.methods]
    names = names or _list_default_names(available, is_private=is_private)
    available |= {name: _load_custom_variant(name, by_column=by_column) for name in names if is_custom_method(name)}
    name_by_title: dict[str, str] = {}
    for name in names:
        if name not in available:
            raise UserError(
                f"{name!r} is not a method for the split {splits[0]}. Row splits take "
                f"{', '.join(list_variants(by_column=False))}; --split column takes "
                f"{', '.join(list_variants(by_column=True))}. Name a custom method as module:name."
            )
        title = available[name].title
        if name_by_title.setdefault(title, name) != name:
            raise UserError(f"{name_by_title[title]} and {name} have the same title, {title!r}. Change one of them.")
    return {name: available[name] for name in names}


def _load_custom_variant(name: str, *, by_column: bool) -> MethodVariant:
    variants = _get_method_variants(name, by_column=by_column)
    if not variants:
        remedy = "a row split, such as class" if by_column else "--split column"
        raise UserError(f"{name} does not support this split. Use {remedy}, or change `by_column`.")
    return next(iter(variants.values()))


def _validate_setting_key(key: str, variants: Mapping[str, MethodVariant]) -> None:
    """Check that a `KEY` or `METHOD.KEY` from `--set` or `--sweep` applies to at least one of `variants`."""
    method_name, _, setting = key.rpartition(".")
    variants = {_normalize_key(name): variant for name, variant in variants.items()}
    if method_name and method_name not in variants:
        raise UserError(f"`{key}` names no method of this comparison. Choose from {', '.join(variants)}.")
    if setting in ("seed", "preset", *_PARTITION_KEYS):
        raise UserError(f"`{setting}` cannot be set this way. Use --seeds, --methods, --split or --nodes.")
    addressed = [variants[method_name]] if method_name else list(variants.values())
    if not any(variant.has_setting(setting) for variant in addressed):
        known_keys = sorted({_normalize_key(name) for variant in addressed for name in variant.config.model_fields})
        raise UserError(f"No selected method has the setting `{key}`. {format_suggestion(setting, known_keys)}")


def _resolve_settings(
    name: str, variant: MethodVariant, user_settings: Mapping[str, Any], *, quick: bool
) -> dict[str, Any]:
    """Merge, by increasing precedence: the quick settings, `KEY`, `METHOD.KEY` and the variant's fixed settings."""
    shared_settings = {**_QUICK_SETTINGS, **user_settings} if quick else user_settings
    settings = {key: value for key, value in shared_settings.items() if variant.has_setting(key)}
    for key, value in user_settings.items():
        method_name, _, setting = key.rpartition(".")
        if method_name == _normalize_key(name):
            settings[setting] = value
    return {**settings, **variant.fixed_settings}


def _list_candidates(
    variant: MethodVariant, fixed_settings: dict[str, Any], options: ComparisonOptions
) -> list[dict[str, Any]]:
    """List the distinct hyperparameter candidates, without the keys in `fixed_settings`, and validate each."""
    dataset = options.create_base_spec().load_dataset()
    grid = variant.candidates(dataset) if callable(variant.candidates) else variant.candidates
    candidates = []
    for grid_point in grid or [{}]:
        normalized = {_normalize_key(key): value for key, value in grid_point.items()}
        config = variant.config.parse(normalized | fixed_settings)
        for encoding in _list_encodings(config, dataset):
            candidate = {key: value for key, value in (encoding | normalized).items() if key not in fixed_settings}
            if candidate not in candidates:
                candidates.append(candidate)
    return candidates[: 1 if options.quick else options.tune]


def _list_encodings(config: Settings, dataset: Dataset) -> list[dict[str, Any]]:
    """List the whitened and the unwhitened encoding if `config` is a baseline's on whitened features."""
    whitening = get_whitening(config.to_onoc_config(), dataset) if isinstance(config, EncoderConfig) else "none"
    return [{}] if whitening == "none" else [{"whitening": whitening}, {"whitening": "none"}]
