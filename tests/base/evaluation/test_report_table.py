import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from flower_base.evaluation.report_table import ReportTable

MARKUP = r"a|b <i>x</i> [bold]*c* \input{x} 50% & $1_2$"
TABLE = ReportTable("Title", ["Class", "Rows"], [[MARKUP, "1,200"], ["two\nlines", "–"]], "Note.")


def render_to_terminal(table, width):
    console = Console(width=width)
    with console.capture() as capture:
        console.print(table)
    return capture.get()


def test_markdown_escapes_cells():
    tokens = MarkdownIt().enable("table").parse(TABLE.markdown())
    cells = [[(child.type, child.content) for child in token.children or []] for token in tokens]
    assert [("text", MARKUP)] in cells
    assert [("text", "two lines")] in cells


def test_markdown_right_aligns_numeric_columns():
    assert "| --- | ---: |" in TABLE.markdown()


def test_latex_escapes_cells():
    assert (
        r"a\textbar{}b \textless{}i\textgreater{}x\textless{}/i\textgreater{} {[}bold{]}{*}c{*} "
        r"\textbackslash{}input\{x\} 50\% \& \$1\_2\$ & 1,200 \\"
    ) in TABLE.to_latex().splitlines()


@pytest.mark.parametrize(("width", "cell"), [(100, MARKUP), (20, "1,200")], ids=["markup", "number"])
def test_terminal_prints_cell_verbatim(width, cell):
    assert cell in render_to_terminal(TABLE, width)


def test_terminal_continues_wide_table_below():
    cells = [f"0.{digit}00–0.{digit}99" for digit in range(10)]
    output = render_to_terminal(ReportTable("Wide", ["Data", *"ABCDEFGHIJ"], [["dorothea", *cells]]), 60)
    assert all(cell in output for cell in cells)
    assert output.count("dorothea") == 4
