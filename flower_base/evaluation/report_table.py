"""A table of text for the terminal, Markdown and LaTeX. Its cells are escaped, so they never act as markup."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rich import box
from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table as RichTable
from rich.text import Text

from flower_base.errors import replace_control_characters

_LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        **{"[": "{[}", "]": "{]}", "*": "{*}"},  # After \\, LaTeX would parse these as its options.
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "×": r"$\times$",
        "ℓ": r"$\ell$",
        "–": "--",
    }
)
_NUMERIC_CELL = re.compile(r"[-+–\[(]?\d|[-–]?$")
_MAX_UNBROKEN_WORD_LENGTH = 12  # A longer word may be split, so that it cannot widen its column without limit.
_COLUMN_PADDING = 2


@dataclass(frozen=True)
class ReportTable:
    """Formatted cells under a header. Numeric columns are right-aligned."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""

    def get_numeric_mask(self) -> list[bool]:
        """Return whether each column is numeric."""
        return [all(_NUMERIC_CELL.match(row[index]) for row in self.rows) for index in range(len(self.header))]

    def markdown(self) -> str:
        """Return the title in bold, the table and the note."""
        delimiter_row = " | ".join("---:" if is_numeric else "---" for is_numeric in self.get_numeric_mask())
        header, *body = (" | ".join(map(_escape_markdown, row)) for row in [self.header, *self.rows])
        table = "\n".join(f"| {line} |" for line in [header, delimiter_row, *body])
        return f"**{_escape_markdown(self.title)}**\n\n{table}\n\n{_escape_markdown(self.note)}".strip() + "\n"

    def to_latex(self) -> str:
        """Return a `table` environment, which requires the booktabs package."""
        header, *body = (" & ".join(map(_escape_latex, row)) + r" \\" for row in [self.header, *self.rows])
        alignment = "".join("r" if is_numeric else "l" for is_numeric in self.get_numeric_mask())
        caption = _escape_latex(f"{self.title}. {self.note}")
        lines = [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"]
        lines += [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *body]
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])

    def save(self, directory: Path, name: str) -> None:
        """Write `name.md` and `name.tex` to `directory`."""
        directory.mkdir(parents=True, exist_ok=True)
        (directory / f"{name}.md").write_text(self.markdown(), encoding="utf-8")
        (directory / f"{name}.tex").write_text(self.to_latex(), encoding="utf-8")

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """Wrap text but never numbers. Columns that do not fit continue in further tables below."""
        is_numeric = self.get_numeric_mask()
        min_widths = [self._compute_min_width(index, is_numeric=flag) for index, flag in enumerate(is_numeric)]
        if self.title:
            yield Text(to_single_line(self.title), "bold")
        for group_index, column_indices in enumerate(_group_columns(min_widths, options.max_width)):
            table = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
            for index in column_indices:
                table.add_column(
                    Text(to_single_line(self.header[index])),
                    justify="right" if is_numeric[index] else "left",
                    width=min_widths[index] if is_numeric[index] else None,
                    overflow="fold",
                )
            for row in self.rows:
                table.add_row(*(Text(to_single_line(row[index])) for index in column_indices))
            if group_index:
                yield ""
            yield table
        if self.note:
            yield Text(to_single_line(self.note), "dim")

    def _compute_min_width(self, column_index: int, *, is_numeric: bool) -> int:
        cells = [row[column_index] for row in self.rows]
        words = " ".join([self.header[column_index], *cells]).split()
        widths = [min(len(word), _MAX_UNBROKEN_WORD_LENGTH) for word in words]
        if is_numeric:
            widths += map(len, cells)
        return max([1, *widths])


def to_single_line(text: str) -> str:
    """Replace the line breaks and control characters in `text` with spaces."""
    return " ".join(replace_control_characters(text).split())


def _group_columns(min_widths: list[int], max_width: int) -> list[list[int]]:
    """Split the column indices into groups that fit `max_width`. Each group repeats the first column."""
    groups = [[0]]
    for index in range(1, len(min_widths)):
        width = sum(min_widths[member] + _COLUMN_PADDING for member in [*groups[-1], index])
        if len(groups[-1]) > 1 and width > max_width:
            groups.append([0])
        groups[-1].append(index)
    return groups


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[<>|&#~$]", r"\\\g<0>", to_single_line(text))


def _escape_latex(text: str) -> str:
    return to_single_line(text).translate(_LATEX_ESCAPES)
