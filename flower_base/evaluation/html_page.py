"""A self-contained HTML page of tables and figures, which needs no other file, script or network."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Template

from flower_base.evaluation.report_table import ReportTable
from flower_base.storage.atomic_write import write_atomically

PLOT_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A $ in a class name is literal text.
    "axes.formatter.use_mathtext": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "font.size": 10,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}
"""Matplotlib's `rcParams` for the figures."""

# The template is inline because a Flower app bundle cannot contain HTML or CSS files.
_TEMPLATE = """\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ title }}</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2330; background: #fff;
       max-width: 72rem; margin: 0 auto; padding: 1rem; }
h1, h2, h3, p, figcaption { overflow-wrap: anywhere; }
h1 { font-size: 1.6rem; line-height: 1.25; }
h2 { font-size: 1.25rem; margin-top: 2.2rem; border-bottom: 1px solid #d5dae3; }
h3 { font-size: 1rem; margin: 1.2rem 0 .3rem; }
p { max-width: 50rem; }
.note, figcaption { color: #505a6b; font-size: .875rem; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums; }
th, td { padding: .35rem .7rem; text-align: left; border-bottom: 1px solid #e3e7ee; }
thead th { border-bottom: 2px solid #9aa3b2; vertical-align: bottom; }
td:not(.numeric) { min-width: 8rem; }
td.numeric { white-space: nowrap; }
.numeric { text-align: right; }
tr > :first-child { position: sticky; left: 0; background: #fff; padding-left: 0;
                    min-width: 6.5rem; overflow-wrap: anywhere; }
.figures { display: grid; gap: 1.2rem; margin-top: 1.2rem;
            grid-template-columns: repeat(auto-fill, minmax(min(100%, var(--width)), 1fr)); }
figure { margin: 0; }
.hint { display: none; }
@media (max-width: 48rem) { .hint { display: block; } }
img { width: 100%; height: auto; }
</style>
</head>
<body>
<h1>{{ title }}</h1>
<p class="note hint">Wide tables scroll sideways.</p>
{% for section in sections %}
<section>
<h2>{{ section.title }}</h2>
{% if section.text %}<p>{{ section.text }}</p>{% endif %}
{% for table in section.tables %}{% set is_numeric = table.get_numeric_mask() %}
<h3>{{ table.title }}</h3>
<div class="scroll" tabindex="0" role="region" aria-label="{{ table.title }}"><table>
<thead><tr>{% for name in table.header %}
<th scope="col"{% if is_numeric[loop.index0] %} class="numeric"{% endif %}>{{ name }}</th>
{% endfor %}</tr></thead>
<tbody>{% for row in table.rows %}<tr>{% for cell in row %}
<td{% if is_numeric[loop.index0] %} class="numeric"{% endif %}>{{ cell }}</td>
{% endfor %}</tr>{% endfor %}</tbody>
</table></div>
{% if table.note %}<p class="note">{{ table.note }}</p>{% endif %}
{% endfor %}
<div class="figures" style="--width: {{ section.figure_width_rem }}rem">
{% for figure in section.figures %}
<figure><img src="{{ figure.to_data_url() }}" alt="{{ figure.caption }}">
<figcaption>{{ figure.caption }}</figcaption></figure>
{% endfor %}
</div>
</section>
{% endfor %}
</body>
</html>
"""


@dataclass(frozen=True)
class ReportFigure:
    """A PNG image and its caption."""

    caption: str
    png: bytes

    @classmethod
    def from_matplotlib(cls, caption: str, figure: Any) -> ReportFigure:
        """Render a Matplotlib `figure`."""
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", dpi=150)
        return cls(caption, buffer.getvalue())

    def to_data_url(self) -> str:
        """Return the image as a data URL."""
        return f"data:image/png;base64,{base64.b64encode(self.png).decode()}"


@dataclass(frozen=True)
class ReportSection:
    """A heading and a paragraph, followed by tables, and then by figures that are at least `figure_width_rem` wide."""

    title: str
    text: str = ""
    tables: Sequence[ReportTable] = ()
    figures: Sequence[ReportFigure] = ()
    figure_width_rem: int = 28


def save_page(path: Path, title: str, sections: Sequence[ReportSection]) -> None:
    """Write `sections` to an HTML page at `path`. All text is escaped."""
    template = Template(_TEMPLATE, autoescape=True, trim_blocks=True)
    with write_atomically(path) as file:
        file.write(template.render(title=title, sections=sections).encode(errors="replace"))
