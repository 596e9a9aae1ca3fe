"""The `flower-sim compare` command. Its imports are light, so that `--help` is fast."""

from pathlib import Path
from typing import Annotated

import typer

from flower_base.cli.command import open_progress_bar, print_json
from flower_base.cli.options import DropOption, EncodingOption, JsonOption, LabelOption, SettingsOptions, TextOption
from flower_base.errors import UserError, to_unique_dict
from sim.compare import compare

TestDataOption = Annotated[str | None, typer.Option("--test-data", metavar="PATH", help="The test set.")]
TaskOption = Annotated[str | None, typer.Option("--task", help="classification or regression.")]
MaxRowsOption = Annotated[int | None, typer.Option("--max-rows", help="Use a random sample of this many rows.")]
NodeCountOption = Annotated[int | None, typer.Option("--nodes", help="Node count; by default one per class, or ten.")]
ModelFactoryOption = Annotated[str | None, typer.Option("--model", metavar="MODULE:FACTORY", help="A custom network.")]
QuickOption = Annotated[bool, typer.Option("--quick", help="Run a small smoke test.")]


def compare_methods(
    data: Annotated[str, typer.Option("--data", metavar="NAME|PATH", help="A built-in or custom data set.")],
    output_directory: Annotated[Path, typer.Option("--out", metavar="DIR", help="Directory of the runs and report.")],
    split: Annotated[
        str, typer.Option("--split", help="class, class:K, iid, dirichlet:ALPHA, flwr:... or column.")
    ] = "class",
    methods: Annotated[
        str, typer.Option("--methods", metavar="A,B", help="Names or MODULE:NAME; by default all that apply.")
    ] = "",
    seed_count: Annotated[int, typer.Option("--seeds", help="Number of runs of each method.")] = 3,
    max_candidates: Annotated[int | None, typer.Option("--tune", help="Maximum candidates per baseline.")] = None,
    node_count: NodeCountOption = None,
    test_data: TestDataOption = None,
    label: LabelOption = None,
    task: TaskOption = None,
    drop: DropOption = None,
    text: TextOption = None,
    encoding: EncodingOption = None,
    max_rows: MaxRowsOption = None,
    model: ModelFactoryOption = None,
    link: Annotated[str, typer.Option("--link", help="local, simulation, grpc, superlink or direct.")] = "local",
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="[METHOD.]KEY=VALUE", help="Change a setting.")
    ] = None,
    sweeps: Annotated[
        list[str] | None, typer.Option("--sweep", metavar="[METHOD.]KEY=A,B", help="Vary a setting, split or nodes.")
    ] = None,
    quick: QuickOption = False,
    as_json: JsonOption = False,
) -> None:
    """Compare the methods with federated and pooled baselines, and write a report."""
    from rich.console import Console

    assignments = (sweep.partition("=") for sweep in sweeps or [])
    with open_progress_bar() as show_progress:
        comparison = compare(
            data,
            output_directory,
            test_data=test_data,
            label=label,
            task=task,
            drop=drop or (),
            text=text or (),
            encoding=encoding,
            max_rows=max_rows,
            split=split,
            nodes=node_count,
            methods=_parse_list(methods),
            seeds=seed_count,
            tune=max_candidates,
            model=model,
            link=link,
            settings=SettingsOptions(assignments=settings).to_dict(),
            sweep=to_unique_dict((key, _parse_list(values)) for key, _, values in assignments),
            quick=quick,
            on_stage=show_progress,
        )
    if as_json:
        runs = comparison.runs().astype(object)
        print_json({"runs": runs.where(runs.notna(), None).to_dict("records")})
    else:
        tables = [comparison.table(), comparison.create_privacy_table(), comparison.create_methods_table()]
        for table in (*tables, comparison.create_sweep_table()):
            if table:
                Console().print(table, "")
    typer.echo(f"The report is {output_directory / 'report.html'}", err=True)
    failed_names = dict.fromkeys(result.entry.name for result in comparison.method_results if result.failure)
    if methods and failed_names:
        raise UserError(f"{', '.join(failed_names)} did not run. See the report for the cause.")


def _parse_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]
