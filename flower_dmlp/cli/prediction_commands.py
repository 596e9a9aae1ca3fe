"""The `flower-dmlp` commands that use a stored model: predict, evaluate and serve."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from flower_base.cli.command import get_cost_fields
from flower_base.cli.options import (
    DropOption,
    EncodingOption,
    ExplainOption,
    IdOption,
    JsonOption,
    ReportOption,
    ServerOptions,
    ServiceOptions,
    StoreOption,
)
from flower_base.errors import UserError
from flower_dmlp.cli.options import (
    BalancedOption,
    LocalNameOption,
    MaxIdsOption,
    QuerierOptions,
    WeightOption,
    check_local_node_options,
)
from flower_dmlp.owner import Owner

if TYPE_CHECKING:
    from flower_base.protocol.workflow import JobSpec
    from flower_base.serving.request_queue import ServedModel


def predict_rows(
    store_directory: StoreOption,
    server: ServerOptions,
    *,
    out: Annotated[
        Path | None, Option("--out", metavar="FILE.csv", help="The output file, unless the label holder's node has it.")
    ] = None,
    name: LocalNameOption = None,
    data: Annotated[Path | None, Option("--data", metavar="FILE", help="The local node's rows to score.")] = None,
    ids_path: Annotated[
        Path | None, Option("--ids", metavar="FILE", help="A table of ids to predict; by default the label holder's.")
    ] = None,
    id_columns: IdOption = None,
    drop: DropOption = None,
    encoding: EncodingOption = None,
    explain: ExplainOption = False,
    balanced: BalancedOption = False,
    options: QuerierOptions,
    max_ids: MaxIdsOption = Owner.max_ids,
) -> None:
    """Score rows with the stored model."""
    from flower_base.cli.jobs import run_job
    from flower_base.cli.output import print_lines
    from flower_base.files.csv_writer import require_writable, write_csv
    from flower_base.node.runtime import NodeRuntime
    from flower_base.storage.store import Store
    from flower_dmlp.cli import files, local_node, versions
    from flower_dmlp.node.dispatcher import DmlpNode
    from flower_dmlp.server.predictor import create_prediction_spec

    node_options = {"--drop": drop, "--allow-gaps": options.allow_gaps, "--allow-drift": options.allow_drift}
    check_local_node_options(name, data, node_options)
    store = Store(store_directory)
    ids = files.read_ids(ids_path, id_columns or (), encoding) if ids_path else None
    training = versions.select_training(store, options.model_id, name)
    node = runtime = None
    if name and data:
        loader = local_node.create_prediction_loader(data, id_columns, drop, encoding)
        identity = local_node.create_identity(name, store_directory, server.trust)
        node = DmlpNode(identity, None, loader, options.create_owner(max_ids))
        runtime = NodeRuntime(identity, node)
    spec = create_prediction_spec(
        training, ids, allow_missing=options.allow_missing, balanced=balanced, explain=explain
    )

    if not training.allows_predictions_at(name):
        run_job(spec, server, store, runtime)
        note = f" Nothing was written to {out} here." if out else ""
        print_lines(f"{training.leader} has the scores.{note}")
        return
    if not out:
        raise UserError("Specify the file for the predictions with --out FILE.csv.")
    if explain and not node:
        raise UserError(
            "Only a party can explain a gossip model, because the nodes' outputs are masked. Pass --name and --data."
        )
    if explain:
        from flower_dmlp.inference.querier import create_querier_spec

        spec = create_querier_spec(
            training,
            node,
            lambda querier: querier.predict_with_attributions(ids, balanced=balanced),
            allow_missing=options.allow_missing,
        )
    require_writable(out, ids_path, data)
    prediction = run_job(spec, server, store, runtime).result
    write_csv(out, prediction.frame(balanced))
    print_lines(prediction.format_summary(out))


def evaluate_model(
    store_directory: StoreOption,
    data: Annotated[Path, Option("--data", metavar="FILE", help="Labeled rows that were not trained on.")],
    id_columns: IdOption,
    label: Annotated[str, Option("--label", metavar="COLUMN", help="The label column.")],
    server: ServerOptions,
    *,
    name: LocalNameOption = None,
    weight: WeightOption = None,
    encoding: EncodingOption = None,
    report_path: ReportOption = None,
    as_json: JsonOption = False,
    options: QuerierOptions,
) -> None:
    """Evaluate the stored model on labeled rows. The labels stay on this machine."""
    from flower_base.cli.jobs import run_job
    from flower_base.cli.output import print_evaluation
    from flower_base.files.csv_writer import require_writable
    from flower_base.node.runtime import NodeRuntime
    from flower_base.storage.store import Store
    from flower_dmlp.cli import files, local_node, versions
    from flower_dmlp.inference.evaluation import encode_targets
    from flower_dmlp.inference.querier import create_querier_spec
    from flower_dmlp.node.dispatcher import DmlpNode
    from flower_dmlp.node.model_records import load_model_inputs

    start_time = time.monotonic()
    store = Store(store_directory)
    training = versions.select_training(store, options.model_id, name)
    versions.require_local_predictions(training, name)
    if report_path:
        require_writable(report_path, data)
    identity = local_node.create_identity(name, store_directory, server.trust) if name else None
    schema, classes = load_model_inputs(identity, training.model_id) if identity else ({}, [])
    is_classifier = bool(classes or training.n_classes)
    rows = files.read_evaluation_data(
        data, label, id_columns or (), weight, schema, "classification" if is_classifier else "regression", encoding
    )
    node = runtime = None
    if identity:
        encode_targets(rows.y, classes)  # Reports an unknown label before any node is contacted.
        node = DmlpNode(identity, None, lambda schema: rows, options.create_owner())
        runtime = NodeRuntime(identity, node)

    spec = create_querier_spec(
        training, node, lambda querier: querier.evaluate(rows), allow_missing=options.allow_missing
    )
    session = run_job(spec, server, store, runtime)
    title = f"Model {training.model_id} on {data.name}"
    print_evaluation(session.result, title, report_path, as_json, get_cost_fields(start_time, session))


def serve_model(
    name: Annotated[str, Option("--name", help="The party whose columns the requests contain.")],
    id_columns: IdOption,
    store_directory: StoreOption,
    service: ServiceOptions,
    options: QuerierOptions,
    balanced: BalancedOption = False,
) -> None:
    """Keep the nodes connected, and score rows over HTTP until stopped."""
    from flower_base.cli.jobs import run_service
    from flower_base.node.runtime import NodeRuntime
    from flower_base.storage.change_detector import FileChangeDetector
    from flower_base.storage.store import Store
    from flower_dmlp.cli import local_node, versions
    from flower_dmlp.inference.service import create_empty_rows, create_service_spec
    from flower_dmlp.node.dispatcher import DmlpNode

    store = Store(store_directory)
    identity = local_node.create_identity(name, store_directory, service.trust)
    node = DmlpNode(identity, None, create_empty_rows, options.create_owner())

    def create_spec() -> JobSpec[ServedModel]:
        training = versions.select_training(store, options.model_id, name)
        versions.require_local_predictions(training, name)
        return create_service_spec(
            training, node, id_columns or (), allow_missing=options.allow_missing, balanced=balanced
        )

    change_detector = FileChangeDetector(lambda: store.list_paths("model"))  # Both `model` and each `model-ID`.
    run_service("DMLP", create_spec, service, store, change_detector, NodeRuntime(identity, node))
