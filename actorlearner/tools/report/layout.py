"""Lays out a report's charts and figures as a page or as a picture."""

import io
import re
import textwrap
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from actorlearner.tools.report import charts, pictures, tables
from actorlearner.tools.report.groups import RunGroup, counted, differing

_MOST_GROUPS = 40  # in the legend; after that the line styles come round again
_MOST_CHARTS = {"League": 8, "Return": 16, "Evaluation": 16}
_MOST_CHARTS |= {"Limits": 6, "Logged": 6, "Speed": 3, "Losses": 6, "Episodes": 6}
_CHART = 2.9  # heights in inches
_LINE = 0.18


def filled(template: str, **contents: object) -> bytes:
    """Returns one HTML file that loads nothing and runs nothing."""
    loader = PackageLoader(__package__, "")
    pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    with charts.style():
        text = pages.get_template(f"{template}.html").render(svg=_svg, pictures=pictures, **contents)
    return text.encode(errors="backslashreplace")


def page(groups: Sequence[RunGroup]) -> bytes:
    rows = [tables.row(group.runs) for group in groups]
    return filled(
        "page",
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
    )


def _svg(chart: charts.Chart | pictures.Picture, wide: bool) -> str:
    figure = Figure((6.3, 3.4) if wide else (4.1, 2.6), layout="tight")
    chart.draw(figure.subplots())
    figure.savefig(text := io.StringIO(), format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    svg = text.getvalue().partition("<svg")[2]
    # A page may hold an id only once, and these would come again in each chart.
    return "<svg" + re.sub(r'<g id="[^"]*"', "<g", svg.replace('<g id="group-', '<g class="group group-'))


def picture(groups: Sequence[RunGroup]) -> bytes:
    """Returns a PNG of the main charts, with a legend that holds each group's figures and settings."""
    sections = charts.sections(groups)
    league, returns, evaluations, *others = (sections[heading][:most] for heading, most in _MOST_CHARTS.items())
    wide = league + returns + evaluations
    rest = [chart for section in others for chart in section]
    lines_of_charts = [*_split(wide, 2), *_split(rest, 3)]
    notes = [f"{counted(groups)}.", charts.BANDS * any(len(group.runs) > 1 for group in groups)]
    if len(groups) > _MOST_GROUPS or any(sections[heading][most:] for heading, most in _MOST_CHARTS.items()):
        notes.append("Not all fits here: see the .html report.")
    with charts.style():
        names = differing(groups)
        entries = [(group, _entry(group, names)) for group in groups[:_MOST_GROUPS]]
        rows = [_CHART * (1.15 if columns == 2 else 1) for columns, _ in lines_of_charts]
        legend = _LINE * sum(len(lines) + 0.6 for _, lines in entries) + 0.1
        height = sum(rows) + legend + 0.9
        # A long legend goes below the charts, which it would push out of sight.
        y, foot = (height - 0.95, 0.05) if len(groups) <= 5 else (legend, legend + 0.1)
        figure = Figure((13, height))
        figure.set_layout_engine("constrained", rect=(0.01, foot / height, 0.98, sum(rows) / height), h_pad=0.1)
        envs = ", ".join(dict.fromkeys(group.setting("env") for group in groups))
        figure.text(0.02, 1 - 0.4 / height, _lines(envs, 90, 1)[0], size=15, weight="bold")
        figure.text(0.02, 1 - 0.68 / height, " ".join(filter(None, notes)), color=charts.GREY)

        grid = figure.add_gridspec(len(rows), 6, height_ratios=rows)
        for row, (columns, shown) in enumerate(lines_of_charts):
            span = 6 // columns
            for column, chart in enumerate(shown):
                chart.draw(axes := figure.add_subplot(grid[row, column * span : (column + 1) * span]))
                axes.set_title(_lines(chart.title, 20 * span, 1)[0], loc="left", size=10, weight="bold")

        for group, lines in entries:
            y -= 0.6 * _LINE
            figure.add_artist(Line2D([0.02, 0.045], [(y + 0.04) / height] * 2, lw=2.5, **charts.line_style(group)))
            for number, line in enumerate(lines):
                colour = "black" if number < 2 else charts.GREY
                figure.text(0.053, y / height, line, weight="normal" if number else "bold", color=colour)
                y -= _LINE
        figure.savefig(data := io.BytesIO(), format="png", dpi=110)
    return data.getvalue()


def _split(shown: list[charts.Chart], columns: int) -> list[tuple[int, list[charts.Chart]]]:
    return [(columns, shown[first : first + columns]) for first in range(0, len(shown), columns)]


def _entry(group: RunGroup, settings: Sequence[str]) -> list[str]:
    figures = "   ".join(f"{heading}: {text}" for heading, text in tables.row(group.runs).items() if text)
    differences = "  ".join(f"{name}={group.setting(name)}" for name in settings)
    return [*_lines(group.label, 150, 1), *_lines(figures, 200, 2), *_lines(differences, 170, 4)]


def _lines(text: str, width: int, most: int) -> list[str]:
    """Wraps text. Letters that the font lacks become escapes, since they would all be drawn as the same box."""
    font = font_manager.get_font(font_manager.findfont("DejaVu Sans"))
    text = "".join(letter if font.get_char_index(ord(letter)) else ascii(letter)[1:-1] for letter in text)
    if most == 1:
        return [text if len(text) <= width else f"{text[: width // 2]}…{text[-width // 2 :]}"]
    return textwrap.wrap(text, width, max_lines=most, placeholder=" …", break_on_hyphens=False)
