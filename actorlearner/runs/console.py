"""Prints messages and progress. Notes go to standard output, and warnings to standard error."""

import logging
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from actorlearner.errors import scrubbed

log = logging.getLogger("actorlearner")


class _Printer(logging.Handler):
    prefix = ""

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        stream = sys.stderr if warning else sys.stdout
        text = "warning: " * warning + self.prefix + scrubbed(record.getMessage())
        encoding = stream.encoding or "utf-8"
        try:
            print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
        except BrokenPipeError:  # Python's last flush would fail too, and change the exit status
            with open(os.devnull, "w") as nowhere, suppress(OSError):
                os.dup2(nowhere.fileno(), stream.fileno())
        except (OSError, ValueError):
            pass  # a full disk is no reason to lose a run


def _reopen_closed_streams() -> None:
    """Opens the null device in place of a closed standard stream, whose number one of our sockets would else take."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None or getattr(getattr(sys, name), "closed", False):
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115


def print_messages(quiet: bool = False, rank: int = 0) -> None:
    """Sends the package's log to the console, unless the user has given the logger handlers of their own."""
    _reopen_closed_streams()
    _Printer.prefix = f"rank {rank}: " if rank else ""
    log.setLevel(logging.WARNING if quiet else logging.INFO)
    if not log.handlers:
        log.addHandler(_Printer())
        log.propagate = False


class StatusLine:
    """Shows a live line with a bar in a terminal, a live line in a notebook, and elsewhere one line after another."""

    def __init__(self, quiet: bool) -> None:
        self._live: Progress | None = None
        self._write: Callable[[str], object] = log.info
        console = Console(soft_wrap=True, highlight=False, markup=False)
        if not quiet and console.is_jupyter:  # where rich's own bar would need ipywidgets
            from IPython.display import display

            cell = display({"text/plain": "starting"}, raw=True, display_id=True)
            self._write = lambda line: cell.update({"text/plain": line}, raw=True)
        elif not quiet and sys.stdout.isatty():
            columns = BarColumn(None), TextColumn("{task.description}", markup=False)
            self._live = Progress(
                *columns, console=console, refresh_per_second=2, expand=True, redirect_stderr=sys.stderr.isatty()
            )
            self._task = self._live.add_task("starting", total=1)
            self._live.start()

    @property
    def is_live(self) -> bool:
        return self._live is not None

    def write(self, done: float, *lines: str) -> None:
        """Shows that this fraction is `done`."""
        if self._live:
            self._live.update(self._task, completed=done, description="\n".join(lines).strip())
        else:
            self._write("  ".join(lines).strip())

    def close(self) -> None:
        if self._live:
            self._live.stop()


class Display(StatusLine):
    """Shows a run's reports."""

    def __init__(self, steps: int, max_seconds: float | None, quiet: bool) -> None:
        super().__init__(quiet)
        self._steps = steps
        self._max_seconds = max_seconds
        self._return = "-"

    def show(self, figures: Mapping[str, float], bottleneck: str, costs: str = "") -> None:
        done = figures["env_steps"]
        rate = figures["steps_per_second"]
        if "episode/return" in figures:
            self._return = number(figures["episode/return"], 1 if abs(figures["episode/return"]) >= 10 else 2)
        per_step = f"reward/step {number(figures['reward/mean'])}" if "reward/mean" in figures else "return -"
        score = per_step if self._return == "-" else f"return {self._return}"
        score = f"{standing(figures) or score}  {costs}".strip()
        left = [max(0, self._steps - done) / rate] if rate else []
        left += [max(0, self._max_seconds - figures["seconds"])] if self._max_seconds else []
        eta = timedelta(seconds=round(min(*left, 1e9))) if left else "-"
        lag = f"{figures['policy_lag/mean']:.1f}" if "policy_lag/mean" in figures else "-"
        line = (
            f"{short(done)}/{short(self._steps)} steps  {short(rate)}/s  ETA {eta}  {score}  "
            f"lag {lag}  actors {figures['actors']:.0f}"
        )
        by_time = figures["seconds"] / self._max_seconds if self._max_seconds else 0
        self.write(max(done / self._steps, by_time), line, bottleneck)


def standing(figures: Mapping[str, float]) -> str:
    """Describes how a policy does against its opponents, if it has any. In self-play its return is about even."""
    parts = [f"rating {figures['league/rating']:.0f}"] if "league/rating" in figures else []
    for name, rate in figures.items():
        if name.startswith("league/win_rate/"):
            parts.append(f"wins {rate:.0%} against {name.removeprefix('league/win_rate/')}")
    return ", ".join(parts)


def number(value: float, decimals: int = 2) -> str:
    """Formats a return or a reward with so many decimals, with three digits if it is tiny, or with none if huge."""
    if abs(value) >= 10_000:
        return f"{value:,.0f}"
    return f"{value:.3g}" if 0 < abs(value) < 0.1 else f"{value:.{decimals}f}"


def columns(rows: Sequence[Sequence[str]], alignments: str) -> str:
    """Lays rows out as a table. `alignments` has a < or a > for each column."""
    widths = [max(map(len, column)) for column in zip(*filter(None, rows), strict=True)]
    lines = (zip(row, alignments, widths, strict=False) for row in rows)
    return "\n".join("  ".join(f"{cell:{side}{width}}" for cell, side, width in line).rstrip() for line in lines)


def short(count: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if count >= size * 0.9995:
            return f"{count / size:.3g}{suffix}"
    return f"{count:.0f}"
