"""The `flower-sim` command. Heavy modules are imported inside the subcommands, so that `--help` is fast."""

from importlib import import_module
from pathlib import Path
from typing import Annotated, Literal

import typer

from flower_base.cli.command import CliApp, open_progress_bar, print_json
from flower_base.cli.options import DropOption, EncodingOption, JsonOption, LabelOption, SettingsOptions, TextOption
from sim.compare import command as compare_cli
from sim.registry import METHODS, is_custom_method

app = CliApp("Simulate ON-OC and DMLP, and compare them with FedAvg.")

DataOption = Annotated[
    str | None, typer.Option("--data", metavar="NAME|PATH", help="The dataset. The default depends on the method.")
]
SplitOption = Annotated[str | None, typer.Option("--split", help="class, class:K, iid, dirichlet:ALPHA or column.")]
TransportOption = Annotated[
    Literal["local", "simulation", "grpc", "superlink", "direct"],
    typer.Option("--link", help="The message transport. All except local and grpc use `flwr run`."),
]
GroupsOption = Annotated[list[str] | None, typer.Option("--only", help="A group in docs/benchmarks.md; repeatable.")]
OutputOption = Annotated[Path | None, typer.Option("--out", metavar="DIR", help="Save the results in this directory.")]


@app.command("run")
def run_method(
    method: Annotated[str, typer.Argument(help=f"{', '.join(METHODS)}, or MODULE:NAME.")],
    *,
    dataset: DataOption = None,
    test_data: compare_cli.TestDataOption = None,
    label: LabelOption = None,
    task: compare_cli.TaskOption = None,
    drop: DropOption = None,
    text: TextOption = None,
    encoding: EncodingOption = None,
    max_rows: compare_cli.MaxRowsOption = None,
    nodes: compare_cli.NodeCountOption = None,
    split: SplitOption = None,
    model: compare_cli.ModelFactoryOption = None,
    transport: TransportOption = "local",
    settings: SettingsOptions,
    output_directory: OutputOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train one method on one dataset, and score it on the test rows."""
    from sim.output import print_results, save_result
    from sim.run import run
    from sim.spec import RunSpec

    options = {
        "method": method if is_custom_method(method) else method.lower(),
        "dataset": dataset,
        "test_data": test_data,
        "label": label,
        "task": task,
        "drop": drop or (),
        "text": text or (),
        "encoding": encoding,
        "max_rows": max_rows,
        "nodes": nodes,
        "split": split,
        "model": model,
        "link": transport,
        "settings": settings.to_dict(),
    }
    spec = RunSpec.parse(options)
    if output_directory:
        output_directory.mkdir(parents=True, exist_ok=True)
    with open_progress_bar() as on_progress:
        result = run(spec, on_progress)
    if output_directory:
        save_result(result, output_directory)
    if as_json:
        print_json(result.get_summary())
    else:
        print_results([result])


@app.command("demo")
def run_demo(transport: TransportOption = "simulation") -> None:
    """Run ON-OC, a ridge head on its encoder, FedAvg, and both modes of DMLP, on built-in datasets."""
    from sim.output import print_results
    from sim.run import run
    from sim.spec import RunSpec

    results = []
    for method in ("onoc", "ridge-head", "fedavg", "dmlp", "dmlp-blind"):
        typer.echo(f"Running {method} on the {transport} transport.", err=True)
        with open_progress_bar() as on_progress:
            results.append(run(RunSpec.parse({"method": method, "link": transport}), on_progress))
    print_results(results)


app.command("compare")(compare_cli.compare_methods)


@app.command("reproduce")
def reproduce_paper(
    paper: Annotated[Literal["onoc", "dmlp"], typer.Argument(help="The paper to reproduce.")],
    output_directory: Annotated[Path, typer.Option("--out", metavar="DIR", help="Save tables and figures here.")],
    quick: compare_cli.QuickOption = False,
) -> None:
    """Run a paper's experiments, and measure the method's default preset."""
    import_module(f"sim.reproduce.{paper}").run_experiments(output_directory, quick)


@app.command("bench")
def run_benchmarks(
    groups: GroupsOption = None, output_directory: OutputOption = None, quick: compare_cli.QuickOption = False
) -> None:
    """Time each feature against a baseline or a lower bound. Use an otherwise idle machine."""
    from sim import bench

    bench.run_benchmarks(groups or bench.GROUP_NAMES, quick, output_directory)
