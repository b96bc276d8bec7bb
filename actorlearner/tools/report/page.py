"""Renders the report as one HTML file that loads nothing and runs nothing."""

import io
import re
from collections.abc import Sequence
from importlib import resources

from jinja2 import Environment, StrictUndefined
from matplotlib.figure import Figure

from actorlearner.tools.report import charts, tables
from actorlearner.tools.report.groups import RunGroup, counted, differing


def render(groups: Sequence[RunGroup]) -> bytes:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string((resources.files(__package__) / "page.html").read_text(encoding="utf-8"))
    rows = [tables.row(group.runs) for group in groups]
    with charts.style():
        text = template.render(
            groups=groups,
            counted=counted(groups),
            envs=dict.fromkeys(group.setting("env") for group in groups),
            seeds=any(len(group.runs) > 1 for group in groups),
            headings=[heading for heading in rows[0] if any(row[heading] for row in rows)],
            differing=differing(groups),
            sections=charts.sections(groups),
            bands=charts.BANDS,
            row=tables.row,
            pen=charts.line_style,
            svg=_svg,
        )
    return text.encode(errors="backslashreplace")


def _svg(chart: charts.Chart, wide: bool) -> str:
    figure = Figure((6.3, 3.4) if wide else (4.1, 2.6), layout="tight")
    chart.draw(figure.subplots())
    figure.savefig(text := io.StringIO(), format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    svg = text.getvalue().partition("<svg")[2]
    # A page may hold an id only once, and these would come again in each chart.
    return "<svg" + re.sub(r'<g id="[^"]*"', "<g", svg.replace('<g id="group-', '<g class="group group-'))
