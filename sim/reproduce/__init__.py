"""The experiments of both papers, and the evaluation of both default presets."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from flower_base.evaluation.html_page import ReportSection, save_page
from flower_base.evaluation.report_table import ReportTable
from sim.output import save_config

# By title, the `RunSpec` fields of each table. Paths are relative to FLOWER_SIM_DATA.
UCI_TABLES: dict[str, dict[str, Any]] = {
    "pen digits": {
        "dataset": "tables/pendigits_train.csv.gz",
        "label": "digit",
        "test_data": "tables/pendigits_test.csv",
    },
    "letters": {"dataset": "tables/letter.csv.gz", "label": "letter"},
    "spambase": {"dataset": "tables/spambase.csv.gz", "label": "spam"},
    "adult": {"dataset": "tables/adult_train.csv.gz", "label": "income", "test_data": "tables/adult_test.csv.gz"},
    "bank marketing": {"dataset": "tables/bank_marketing.csv.gz", "label": "y", "drop": ["duration"]},
    "red wine": {"dataset": "tables/wine_quality_red.csv", "label": "quality", "task": "regression"},
    "white wine": {"dataset": "tables/wine_quality_white.csv", "label": "quality", "task": "regression"},
    "HT sensor, by row": {"dataset": "ht_sensor/per_minute.csv.gz", "label": "class", "drop": ["id", "minute"]},
}


def find_uci_tables() -> dict[str, dict[str, Any]]:
    """Return the entries of `UCI_TABLES` whose files exist, with absolute paths."""
    root = Path(os.environ.get("FLOWER_SIM_DATA", "")).absolute()
    tables = {}
    for title, fields in UCI_TABLES.items():
        paths = {key: root / fields[key] for key in ("dataset", "test_data") if key in fields}
        if all(path.is_file() for path in paths.values()):
            tables[title] = fields | {key: str(path) for key, path in paths.items()}
    return tables


def create_table_section(
    title: str,
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    note: str = "",
    *,
    heading: str = "",
    text: str = "",
) -> ReportSection:
    """Create a section with one table. `title` determines the table's file name, and is the default `heading`."""
    return ReportSection(heading or title, text, [ReportTable(title, header, rows, note)])


def save_sections(
    output_directory: Path, title: str, sections: Iterable[ReportSection], config: Mapping[str, object]
) -> None:
    """Print and save each section as it is produced, so that an interruption keeps it. Then write the report."""
    output_directory.mkdir(parents=True, exist_ok=True)
    console = Console()
    saved_sections = []
    for section in sections:
        saved_sections.append(section)
        for table in section.tables:
            console.print(table)
            table.save(output_directory, _to_file_stem(table.title))
        for figure in section.figures:
            (output_directory / f"{_to_file_stem(figure.caption)}.png").write_bytes(figure.png)
        console.print(section.text, markup=False)
    save_config(output_directory, config)
    save_page(output_directory / "report.html", title, saved_sections)


def _to_file_stem(title: str) -> str:
    """Convert the part of `title` before any colon to kebab case."""
    return re.sub(r"\W+", "-", title.partition(":")[0].lower())
