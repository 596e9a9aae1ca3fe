"""The `flower-onoc` commands that query the nodes: `predict`, `evaluate` and `serve`."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from flower_base.cli.command import get_cost_fields, print_json
from flower_base.cli.options import (
    ExplainOption,
    IdOption,
    JsonOption,
    OutOption,
    ReportOption,
    ServerOptions,
    ServiceOptions,
    parse_nodes,
)
from flower_onoc.cli.options import DATA_HELP, QueryOptions

if TYPE_CHECKING:
    from flower_base.protocol.workflow import JobSpec
    from flower_base.serving.request_queue import ServedModel
    from flower_base.storage.store import Store
    from flower_onoc.server.coordinator import Coordinator


def predict_command(
    server: ServerOptions,
    probes_path: Annotated[Path, Option("--probes", metavar="PATH", help=DATA_HELP)],
    output_path: OutOption,
    query: QueryOptions,
    id_columns: IdOption = None,
    explain: ExplainOption = False,
    as_json: JsonOption = False,
) -> None:
    """Classify probes with the nodes' stored models, and write a CSV file."""
    from flower_base.cli.jobs import run_job
    from flower_base.files.csv_writer import open_csv_writer, require_writable
    from flower_base.storage.store import Store
    from flower_onoc.cli.files import PredictionStream

    probes_path.stat()  # Report a missing file before waiting for nodes.
    require_writable(output_path, probes_path, query.calibration_path)
    start_time = time.monotonic()
    store = Store(query.store_directory)
    with open_csv_writer(output_path) as write_frame:  # A failed job leaves the output file unchanged.
        stream = PredictionStream(probes_path, id_columns or (), query.drop or (), write_frame, query.encoding)
        coordinator = _create_coordinator(query, store)
        coordinator = replace(coordinator, probes=stream.iter_probes, on_batch=stream.write_prediction, explain=explain)
        session = run_job(coordinator.create_job_spec(), server, store)

    classes = session.result.classes.tolist()
    node_names = list(session.registry.participants)
    if as_json:
        counts = {"probes": stream.probe_count, "unknown": stream.unknown_count, "missing": stream.missing_nodes}
        print_json(counts | {"classes": classes, "nodes": node_names} | get_cost_fields(start_time, session))
        return
    summary = f"Wrote {output_path}: {stream.probe_count:,} probes, {len(classes)} classes."
    if query.rejection_rate or stream.unknown_count:
        summary += f" {stream.unknown_count:,} are unknown."
    if stream.missing_nodes:
        summary += f" Missing: {stream.missing_nodes}."
    print(summary)
    print(f"Nodes: {', '.join(node_names)}.")


def evaluate_command(
    server: ServerOptions,
    data_path: Annotated[Path, Option("--data", "--probes", metavar="PATH", help=f"Labelled probes. {DATA_HELP}")],
    query: QueryOptions,
    report_path: ReportOption = None,
    as_json: JsonOption = False,
) -> None:
    """Evaluate the nodes' stored models on labelled probes. The labels are not sent to the nodes."""
    from flower_base.cli.jobs import run_job
    from flower_base.cli.output import print_evaluation
    from flower_base.files.csv_writer import require_writable
    from flower_base.storage.store import Store
    from flower_onoc.cli.files import LabelledProbeReader
    from flower_onoc.server.evaluation import evaluate_models

    data_path.stat()  # Report a missing file before waiting for nodes.
    if report_path:
        require_writable(report_path, data_path, query.calibration_path)
    start_time = time.monotonic()
    store = Store(query.store_directory)
    reader = LabelledProbeReader(data_path, query.label_column, query.encoding)
    coordinator = replace(_create_coordinator(query, store), probes=reader.iter_probes)
    spec = coordinator.create_job_spec().replace_job(partial(evaluate_models, coordinator, lambda: reader.labels))
    session = run_job(spec, server, store)
    cost_fields = get_cost_fields(start_time, session)
    print_evaluation(session.result, f"ON-OC on {data_path.name}", report_path, as_json, cost_fields)


def serve_command(service: ServiceOptions, query: QueryOptions, id_columns: IdOption = None) -> None:
    """Keep the nodes connected, and classify probes over HTTP until stopped."""
    from flower_base.cli.jobs import run_service
    from flower_base.storage.change_detector import FileChangeDetector
    from flower_base.storage.pinned_keys import PinnedKeyStore
    from flower_base.storage.store import Store
    from flower_onoc.server.service import create_service_spec

    store = Store(query.store_directory)
    coordinator = _create_coordinator(query, store)

    def create_spec() -> JobSpec[ServedModel]:
        known_nodes = PinnedKeyStore(store).load_keys()  # Each session may have pinned new nodes.
        return create_service_spec(replace(coordinator, known_nodes=known_nodes), id_columns or ())

    run_service("ON-OC", create_spec, service, store, FileChangeDetector())


def _create_coordinator(options: QueryOptions, store: Store) -> Coordinator:
    from flower_base.storage.pinned_keys import PinnedKeyStore
    from flower_onoc.cli.files import read_calibration_data
    from flower_onoc.owner import Owner
    from flower_onoc.server.coordinator import Coordinator

    nodes = parse_nodes(options.nodes)
    calibration_data = None
    if options.calibration_path:
        options.calibration_path.stat()  # Report a missing file before waiting for nodes.
        calibration_data = read_calibration_data(
            options.calibration_path, options.label_column, options.drop or (), options.encoding
        )
    return Coordinator(
        nodes=nodes,
        labelled=calibration_data,
        reject=options.rejection_rate,
        allow_missing=options.allow_missing,
        allow_gaps=options.allow_gaps,
        allow_drift=options.allow_drift,
        known_nodes=PinnedKeyStore(store).load_keys(),
        query_mode="open" if options.open_probes else "hidden",
        owner=Owner(options.encoder, options.reference, device=options.device),
    )
