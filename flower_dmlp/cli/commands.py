"""The entry point of `flower-dmlp`, with the commands that check data, run a node, train, and manage models."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from flower_base.cli.command import CliApp, get_cost_fields, print_json, rotate_key_command, show_audit_log_command
from flower_base.cli.options import (
    AllowDriftOption,
    AllowGapsOption,
    ClientOptions,
    IdOption,
    JsonListOption,
    JsonOption,
    NameOption,
    NodesOption,
    RequiredModelOption,
    ServerOptions,
    SettingsOptions,
    StoreOption,
    TrustOption,
    parse_nodes,
)
from flower_base.errors import UserError
from flower_dmlp.cli.options import (
    PRIVACY_PANEL,
    LocalNameOption,
    MaxValuesOption,
    PolicyOptions,
    ScoreNoiseOption,
    TableOptions,
    TrainingDataOption,
    check_local_node_options,
)
from flower_dmlp.cli.prediction_commands import evaluate_model, predict_rows, serve_model
from flower_dmlp.owner import Owner

app = CliApp("DMLP: parties with different columns of the same rows train one model.")


@app.command("check")
def check_table(
    data: Annotated[Path, Option("--data", metavar="FILE", help="The table to check.")],
    *,
    id_columns: IdOption = None,
    table: TableOptions,
    disclosure: Annotated[
        bool,
        Option(
            "--disclosure",
            help="Estimate what a label holder could recover of each column, at these limits.",
            rich_help_panel=PRIVACY_PANEL,
        ),
    ] = False,
    max_values: MaxValuesOption = Owner.max_values,
    score_noise: ScoreNoiseOption = Owner.score_noise,
) -> None:
    """Show how a file is parsed, and what it would disclose. Nothing leaves this machine."""
    from flower_dmlp.cli.files import read_training_table
    from flower_dmlp.cli.summary import print_data_summary, print_disclosure

    if not disclosure and (max_values, score_noise) != (Owner.max_values, Owner.score_noise):
        raise UserError("--max-values and --score-noise apply only to the estimate. Pass --disclosure too.")
    rows = read_training_table(data, id_columns, table)
    print_data_summary(rows, table.task)
    if disclosure:
        print_disclosure(rows, max_values, score_noise)


@app.command("node")
def run_node(
    name: NameOption,
    store_directory: StoreOption,
    id_columns: IdOption,
    client: ClientOptions,
    *,
    data: TrainingDataOption = None,
    prediction_path: Annotated[
        Path | None, Option("--predict-data", metavar="FILE", help="The rows for which the server may ask predictions.")
    ] = None,
    out: Annotated[
        Path | None, Option("--out", metavar="FILE.csv", help="As the label holder: the file for predictions.")
    ] = None,
    table: TableOptions,
    allow_gaps: AllowGapsOption = False,
    allow_drift: AllowDriftOption = False,
    allow_missing: Annotated[
        bool, Option("--allow-missing", help="In gossip, predict with peers missing.", rich_help_panel=PRIVACY_PANEL)
    ] = False,
    policy: PolicyOptions,
    trust: TrustOption = None,
) -> None:
    """Run one party's node, for any number of jobs, until stopped."""
    from flower_base.files.csv_writer import require_writable
    from flower_base.transport.grpc_client import report_startup_errors, serve_node
    from flower_dmlp.cli import local_node

    if not (data or prediction_path):
        raise UserError("The node has no data. Pass --data, --predict-data or both.")
    endpoint = client.create_endpoint()
    owner = replace(
        policy.create_owner(table), allow_missing=allow_missing, allow_gaps=allow_gaps, allow_drift=allow_drift, out=out
    )
    identity = local_node.create_identity(name, store_directory, trust, policy.private_seed)
    if out:
        require_writable(out, data, prediction_path)
    table.get_column_types()  # Conflicting flags are reported at once, without waiting for a server.
    training_loader = prediction_loader = None
    with report_startup_errors(identity, endpoint, client.timeout):
        if data:
            training_loader = local_node.create_training_loader(data, id_columns, table, keep_in_memory=False)
        if prediction_path:
            prediction_loader = local_node.create_prediction_loader(
                prediction_path, id_columns, table.drop, table.encoding
            )
        runtime = local_node.create_runtime(identity, owner, training_loader, prediction_loader, prediction_path)
    serve_node(runtime, endpoint, client.timeout)


@app.command("train")
def train_model(
    nodes: NodesOption,
    store_directory: StoreOption,
    server: ServerOptions,
    *,
    name: LocalNameOption = None,
    data: TrainingDataOption = None,
    id_columns: IdOption = None,
    table: TableOptions,
    policy: PolicyOptions,
    settings: SettingsOptions,
    resume: Annotated[bool, Option("--resume", help="Continue the store's unfinished run.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Make the new model the store's current one.")] = False,
    checkpoint_every: Annotated[
        float, Option("--checkpoint-every", min=0, help="In gossip, the seconds between checkpoints.")
    ] = 20.0,
    as_json: JsonOption = False,
) -> None:
    """Coordinate a training run. Ctrl-C keeps the best model so far, unless the store has another model."""
    from flower_base.cli.jobs import run_job
    from flower_base.storage.store import Store
    from flower_dmlp.cli import local_node, summary
    from flower_dmlp.config import DmlpConfig
    from flower_dmlp.inference.label_holder_record import add_label_holder_metadata, reject_degraded_model
    from flower_dmlp.server.coordinator import Coordinator

    node_options = {"--id": id_columns, **table.get_values_by_flag(), **policy.get_values_by_flag()}
    check_local_node_options(name, data, node_options)
    overrides = settings.to_dict()
    coordinator = Coordinator(
        config=DmlpConfig.parse(overrides) if overrides else None,
        nodes=_add_local_node(parse_nodes(nodes), name),
        store=Store(store_directory),
        resume=resume,
        overwrite=overwrite,
        alone=True,
        checkpoint_every=checkpoint_every,
    )
    start_time = time.monotonic()
    identity = None
    if name:
        identity = local_node.create_identity(name, store_directory, server.trust, policy.private_seed)
        coordinator.validate_model = partial(reject_degraded_model, identity)

    session = None
    training = coordinator.find_finished_training()
    if training:
        typer.echo("There is nothing to resume: the store's last run finished.", err=True)
    else:
        runtime = None
        if identity and data:
            loader = local_node.create_training_loader(data, id_columns, table, keep_in_memory=True)
            runtime = local_node.create_runtime(identity, policy.create_owner(table), loader)
        session = run_job(coordinator.create_job_spec(), server, coordinator.store, runtime)
        training = session.result

    if identity:
        training = add_label_holder_metadata(training, identity)
    if as_json:
        print_json(summary.get_training_fields(training) | get_cost_fields(start_time, session))
    else:
        summary.print_training_summary(training)


def _add_local_node(nodes: int | list[str], local_name: str | None) -> int | list[str]:
    """Return the count or the names of all nodes, given those that connect."""
    if local_name:
        nodes = nodes + 1 if isinstance(nodes, int) else list(dict.fromkeys([local_name, *nodes]))
    node_count = nodes if isinstance(nodes, int) else len(nodes)
    if node_count < 2:
        raise UserError(f"DMLP requires two nodes or more, but has {node_count}. Increase --nodes.")
    return nodes


app.command("predict")(predict_rows)
app.command("evaluate")(evaluate_model)
app.command("serve")(serve_model)


@app.command("models")
def list_models(store_directory: StoreOption, as_json: JsonListOption = False) -> None:
    """List the store's models."""
    from flower_base.cli.output import open_existing_store, print_model_versions
    from flower_dmlp.cli.versions import list_model_versions

    print_model_versions(list_model_versions(open_existing_store(store_directory)), as_json)


@app.command("use")
def use_model(store_directory: StoreOption, model_id: RequiredModelOption) -> None:
    """Make a stored model the current one."""
    from flower_base.cli.output import open_existing_store
    from flower_dmlp.cli.versions import set_current_version

    set_current_version(open_existing_store(store_directory), model_id)
    print(f"{model_id} is the current model.")


@app.command("remove")
def remove_model(store_directory: StoreOption, model_id: RequiredModelOption) -> None:
    """Permanently delete a model from this store."""
    from flower_base.cli.output import open_existing_store
    from flower_dmlp.cli.versions import remove_version

    remove_version(open_existing_store(store_directory), model_id)
    print(f"Removed {model_id}.")


@app.command("budget")
def show_budgets(store_directory: StoreOption, as_json: JsonListOption = False) -> None:
    """Show what this store's passive party has spent, and has left, of its values and ids."""
    from flower_base.cli.output import open_existing_store, print_budgets
    from flower_dmlp.node.encrypted.passive_party.budgets import load_budgets

    print_budgets(load_budgets(open_existing_store(store_directory)), as_json)


app.command("log")(show_audit_log_command)
app.command("rotate-key")(rotate_key_command)
