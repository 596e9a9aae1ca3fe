"""The `flower-onoc` entry point, and the commands of a node's owner: fitting, managing and serving its models."""

import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from flower_base.cli.command import CliApp, open_progress_bar, print_json, rotate_key_command, show_audit_log_command
from flower_base.cli.options import (
    ClientOptions,
    JsonListOption,
    JsonOption,
    ModelOption,
    NameOption,
    RequiredModelOption,
    SettingsOptions,
    StoreOption,
    parse_limit,
)
from flower_base.errors import UserError
from flower_onoc.cli.options import DATA_HELP, OwnerOptions, TrainingDataOptions
from flower_onoc.cli.server_commands import evaluate_command, predict_command, serve_command
from flower_onoc.limits import MAX_PROBES, PROBE_BUDGET

if TYPE_CHECKING:
    from flower_onoc.messages import Label
    from flower_onoc.node.handler import OnocNode
    from flower_onoc.owner import Owner

log = logging.getLogger(__name__)

_UNDATED_COUNT_RECORD = "onoc-probes"  # In store formats 1 to 3, the count of encrypted probes.

app = CliApp("ON-OC: federated classification for parties that hold different classes.")


@app.command("fit")
def fit_command(
    data_path: Annotated[Path, Option("--data", metavar="PATH", help=DATA_HELP)],
    store_directory: StoreOption,
    data_options: TrainingDataOptions,
    settings: SettingsOptions,
    owner_options: OwnerOptions,
    overwrite: Annotated[bool, Option("--overwrite", help="Refit the classes that already have a model.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Fit a model for each class in the data, and add it to the store. Uses no network."""
    from flower_base.cli.output import format_privacy
    from flower_base.node.identity import NodeIdentity
    from flower_base.storage.store import Store
    from flower_onoc.node.handler import OnocNode
    from flower_onoc.node.privacy_ledger import PrivacyLedger

    start_time = time.monotonic()
    identity = NodeIdentity("this-node", Store(store_directory))
    node = OnocNode(identity, _create_data_loader(data_path, data_options, owner_options), _create_owner(owner_options))
    fitted_labels = _fit_models(node, settings.to_dict(), overwrite=overwrite)
    if not fitted_labels:
        raise UserError(
            f"{store_directory} has a model of each class in {data_path} that can be fitted. To replace them, pass "
            "--overwrite."
        )
    class_sizes = {model.label: model.size for model in node.models}
    is_private = owner_options.epsilon is not None
    epsilon, delta = PrivacyLedger.load(identity.store).compute_spent()
    if as_json:
        fields = {"preset": node.models[0].config.preset, "fitted": fitted_labels, "classes": class_sizes}
        privacy_fields = {"epsilon": epsilon, "delta": delta} if is_private else {}
        print_json(fields | privacy_fields | {"seconds": time.monotonic() - start_time})
        return
    for label in sorted(class_sizes, key=str):
        print(f"{'Fitted' if label in fitted_labels else 'Kept'} {label!r}: {class_sizes[label]:,} samples.")
    if is_private:
        print(f"The counts are noisy. In all, {format_privacy(epsilon, delta)}.")


@app.command("models")
def list_models_command(store_directory: StoreOption, as_json: JsonListOption = False) -> None:
    """List the store's model versions. Each change to the classes creates one."""
    from flower_base.cli.output import open_existing_store, print_model_versions
    from flower_base.storage.store import ModelVersion
    from flower_onoc.node.model_index import ModelIndex, list_versions, load_current_index
    from flower_onoc.node.model_records import are_private
    from flower_onoc.node.privacy_ledger import PrivacyLedger

    store = open_existing_store(store_directory)
    current = load_current_index(store) or ModelIndex()
    ledger = PrivacyLedger.load(store)
    versions = []
    for index in list_versions(store):
        models = index.load_models(store)
        epsilon, delta = ledger.compute_spent(index.record_names) if are_private(models) else (None, None)
        versions.append(
            ModelVersion(
                id=index.id,
                date=index.date,
                is_current=index.id == current.id,
                parties=index.trained_with,
                description=", ".join(f"{model.label} ({model.size:,})" for model in models),
                epsilon=epsilon,
                delta=delta,
            )
        )
    print_model_versions(versions, as_json)


@app.command("use")
def use_model_command(store_directory: StoreOption, model_id: RequiredModelOption) -> None:
    """Serve an earlier model version, starting with the next job."""
    from flower_base.cli.output import open_existing_store
    from flower_onoc.node.model_index import FIT_LOCK, load_version

    store = open_existing_store(store_directory)
    with store.acquire_lock(FIT_LOCK):
        load_version(store, model_id).commit(store)
    print(f"{model_id} is the current model.")


@app.command("remove")
def remove_command(
    store_directory: StoreOption,
    class_name: Annotated[str | None, Option("--class", metavar="NAME", help="A class, from every version.")] = None,
    model_id: Annotated[str | None, Option("--model", metavar="ID", help="An earlier model version.")] = None,
) -> None:
    """Permanently delete a class or an earlier model version from the store. No other node is affected."""
    from flower_base.cli.output import open_existing_store
    from flower_onoc.node.model_index import FIT_LOCK, remove_class, remove_version

    if (class_name is None) == (model_id is None):
        raise UserError("Specify what to remove with exactly one of --class and --model.")
    store = open_existing_store(store_directory)
    with store.acquire_lock(FIT_LOCK):
        if class_name is not None:
            remove_class(store, class_name)
        if model_id is not None:
            remove_version(store, model_id)
    print(f"Removed {class_name or model_id!r}.")


app.command("log")(show_audit_log_command)
app.command("rotate-key")(rotate_key_command)


@app.command("budget")
def show_budget_command(store_directory: StoreOption, as_json: JsonListOption = False) -> None:
    """Show how many probes the node has scored in the last 365 days, and how many are left."""
    from flower_base.cli.output import open_existing_store, print_budgets
    from flower_base.storage.query_budget import QueryBudget
    from flower_onoc.node.model_index import ModelIndex, load_current_index
    from flower_onoc.node.model_records import are_private
    from flower_onoc.owner import Owner

    store = open_existing_store(store_directory)
    undated_count = store.load(_UNDATED_COUNT_RECORD).meta["probes"] if _UNDATED_COUNT_RECORD in store else 0
    models = (load_current_index(store) or ModelIndex()).load_models(store)
    print_budgets(
        [QueryBudget(store, PROBE_BUDGET, Owner().get_probe_limit(are_private(models))).get_status(undated_count)],
        as_json,
    )


@app.command("node")
def run_node_command(
    name: NameOption,
    store_directory: StoreOption,
    client: ClientOptions,
    *,
    data_path: Annotated[
        Path | None, Option("--data", metavar="PATH", help="First fit the classes in this data that have no model.")
    ] = None,
    model_id: ModelOption = None,
    data_options: TrainingDataOptions,
    settings: SettingsOptions,
    owner_options: OwnerOptions,
    max_probes: Annotated[
        float | None,
        Option(
            "--max-probes",
            parser=parse_limit,
            metavar="COUNT",
            help=f"Probes to score in any 365 days, or `inf`. By default {MAX_PROBES:,}, or `inf` for private models.",
        ),
    ] = None,
) -> None:
    """Serve the store's models to successive jobs, until stopped."""
    from flower_base.node.identity import NodeIdentity
    from flower_base.node.runtime import NodeRuntime
    from flower_base.storage.change_detector import FileChangeDetector
    from flower_base.storage.store import Store
    from flower_base.transport.grpc_client import report_startup_errors, serve_node
    from flower_onoc.messages import PREDICT_PURPOSE
    from flower_onoc.node.handler import OnocNode
    from flower_onoc.node.model_index import list_index_paths

    endpoint = client.create_endpoint()
    identity = NodeIdentity(name, Store(store_directory))
    owner = _create_owner(owner_options, max_probes)
    overrides = settings.to_dict()
    load_data = _create_data_loader(data_path, data_options, owner_options) if data_path else None
    if overrides and not load_data:
        raise UserError("--preset, --seed and --set apply only to training. Pass --data too, or omit them.")
    with report_startup_errors(identity, endpoint, client.timeout):
        if load_data:
            _fit_models(OnocNode(identity, load_data, owner), overrides, overwrite=False)
        node = OnocNode(identity, owner=owner, model_id=model_id)
        # A trial handshake reports an unusable store to its owner now, rather than to the server in the first job.
        metadata = node.start_job(b"", PREDICT_PURPOSE)
        node.get_query_budget().require(0)  # Refuses a store that cannot keep a count.
    log.info("Serving %s.", ", ".join(repr(label) for label, _ in metadata.classes))
    change_detector = FileChangeDetector(partial(list_index_paths, identity.store))
    serve_node(NodeRuntime(identity, node, change_detector=change_detector), endpoint, client.timeout)


app.command("predict")(predict_command)
app.command("evaluate")(evaluate_command)
app.command("serve")(serve_command)


def _create_owner(options: OwnerOptions, max_probes: float | None = None) -> Owner:
    from flower_onoc.owner import Owner

    return Owner(
        options.encoder,
        options.reference,
        floor=options.min_cluster_size,
        grain=options.target_cluster_size,
        small_classes=options.small_classes,
        device=options.device,
        max_probes=max_probes,
        epsilon=options.epsilon,
        delta=options.delta,
    )


def _create_data_loader(
    path: Path, options: TrainingDataOptions, owner_options: OwnerOptions
) -> Callable[[], tuple[Any, Any]]:
    from flower_base.files.samples import read_samples
    from flower_base.files.schema import schema_of
    from flower_onoc.cli.files import read_labelled_samples

    is_private = owner_options.epsilon is not None
    reference_path = owner_options.reference if is_private else None
    return partial(
        read_labelled_samples,
        path,
        options.label_column,
        class_name=options.class_name,
        drop=options.drop or (),
        column_types=options.get_column_types(),
        schema=schema_of(read_samples(reference_path).x) if reference_path else None,
        encoding=options.encoding,
        is_private=is_private,
    )


def _fit_models(node: OnocNode, overrides: dict[str, Any], *, overwrite: bool) -> list[Label]:
    """Fit with the settings in `overrides` or, if it is empty, with those of the stored models."""
    from flower_onoc.config import OnocConfig

    config = OnocConfig.parse(overrides) if overrides else None
    with open_progress_bar() as on_progress:
        return node.fit(config, overwrite=overwrite, on_progress=on_progress)
