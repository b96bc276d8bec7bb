"""metrics.jsonl and TensorBoard."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from actorlearner.runs import files


class MetricFiles:
    def __init__(self, folder: Path, step: int) -> None:
        """Points after `step` belong to a part of the run that was lost, and go."""
        self._path, self._last_step = folder / "metrics.jsonl", step
        kept = [line for line in self._lines() if 0 < _step_of(line) <= step]
        files.write_text(self._path, "".join(kept), sync=False)
        self._board = SummaryWriter(
            str(folder / "tensorboard"), purge_step=step and step + 1, flush_secs=10, max_queue=1000
        )

    def table(self, options: Mapping[str, Any], step: int) -> None:
        rows = [f"| {name} | {_as_text(value)} |" for name, value in options.items()]
        self._board.add_text("config", "\n".join(["| Option | Value |", "|---|---|", *rows]), step)

    def write(self, figures: Mapping[str, float]) -> None:
        step = int(figures["env_steps"])
        if step <= self._last_step:
            return
        self._last_step = step
        finite = {name: value for name, value in figures.items() if math.isfinite(value)}
        with self._path.open("a") as file:
            file.write(json.dumps(finite) + "\n")
        for name, value in finite.items():
            if name != "env_steps":
                self._board.add_scalar(name if "/" in name else f"run/{name}", value, step)

    def histograms(self, parameters: Iterable[tuple[str, Tensor]], step: int) -> None:
        for name, parameter in parameters:
            values = parameter.detach().flatten()[:: max(1, parameter.numel() // 10_007) | 1].float().cpu()
            if parameter.requires_grad and len(values) and values.isfinite().all():
                self._board.add_histogram(f"parameters/{name}", values, step, bins=30)

    def flush(self) -> None:
        self._board.flush()

    def close(self) -> None:
        self._board.close()

    def _lines(self) -> list[str]:
        return self._path.read_text(errors="replace").splitlines(keepends=True) if self._path.exists() else []


def _step_of(line: str) -> int:
    try:
        return int(json.loads(line)["env_steps"]) if line.endswith("\n") else 0
    except (ValueError, KeyError, TypeError):  # a crash cut it short
        return 0


def _as_text(value: Any) -> str:
    """Safe in a Markdown table."""
    return re.sub(r"[^\w ./:,=-]|_", lambda found: f"&#{ord(found[0])};", str(value))
