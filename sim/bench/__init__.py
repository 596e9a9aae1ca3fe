"""Benchmarks of time and peak memory. Each feature is measured in a new process, beside a reference.

Functions import their own dependencies, which would otherwise count towards every benchmark's peak memory.
"""

from collections.abc import Collection
from pathlib import Path
from pkgutil import resolve_name

from rich.console import Console

from flower_base.errors import UserError
from flower_base.evaluation.report_table import ReportTable
from sim.bench.measurement import HEADER, BenchmarkGroup

# Resolved on use: every measured process imports this package, and its imports count towards the peak memory.
_GROUP_PATHS = {
    "scattering": "sim.bench.onoc:SCATTERING",
    "onoc": "sim.bench.onoc:TRAINING",
    "heads": "sim.bench.onoc:LINEAR_HEADS",
    "hidden": "sim.bench.onoc:ENCRYPTED_PROBES",
    "dmlp": "sim.bench.dmlp:GOSSIP",
    "blind": "sim.bench.dmlp:ENCRYPTED_MODE",
    "service": "sim.bench.service:SERVICE",
    "links": "sim.bench.transports:TRANSPORTS",
    "scaling": "sim.bench.scaling:SCALING",
    "commands": "sim.bench.commands:COMMANDS",
}
GROUP_NAMES = tuple(_GROUP_PATHS)


def run_benchmarks(
    group_names: Collection[str] = GROUP_NAMES, quick: bool = False, output_directory: Path | None = None
) -> None:
    """Print a table for each group, and save it in `output_directory` if that is given."""
    from sim.output import save_config

    if unknown_names := set(group_names) - set(GROUP_NAMES):
        raise UserError(f"There is no benchmark group {min(unknown_names)!r}. Choose from {', '.join(GROUP_NAMES)}.")
    if output_directory:
        output_directory.mkdir(parents=True, exist_ok=True)
        save_config(output_directory, {"groups": list(group_names), "quick": quick})
    for name in group_names:
        group: BenchmarkGroup = resolve_name(_GROUP_PATHS[name])
        table = ReportTable(group.title, HEADER, [row.format_cells() for row in group.measure(quick)], group.note)
        Console().print(table)
        if output_directory:
            table.save(output_directory, name)
