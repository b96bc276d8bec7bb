"""metrics.jsonl and TensorBoard."""

import io
import json
import re
import struct
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard import summary

from actorlearner.config.schema import OPTIONS
from actorlearner.config.values import bare_type
from actorlearner.runs import files

_SCORES = ("test/return", "eval/return", "episode/return")  # in the hyperparameter table
_SHOWN = ("env", "algo", "seed", "lr", "steps")


class _Board:
    """An event file that is appended to at once. SummaryWriter's thread would not survive a briefly full disk."""

    def __init__(self, folder: Path, first_step: int) -> None:
        folder.mkdir(exist_ok=True)
        self._path = folder / f"events.out.tfevents.{time.time():.6f}"
        self._write(file_version="brain.Event:2")
        self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))  # hides older points from here on

    def add(self, values: Summary, step: int) -> None:
        self._write(summary=values, step=step)

    def _write(self, **fields: Any) -> None:
        RecordWriter(record := io.BytesIO()).write(Event(wall_time=time.time(), **fields).SerializeToString())
        files.append(self._path, record.getvalue())


class MetricFiles:
    def __init__(self, folder: Path, step: int) -> None:
        """Points after `step` belong to a part of the run that was lost, and go."""
        self._path = folder / "metrics.jsonl"
        kept = [line for line in self._lines() if 0 < _step_of(line) <= step]
        files.write_text(self._path, "".join(kept), sync=False)
        self._board = _Board(folder / "tensorboard", step and step + 1)

    def table(self, options: Mapping[str, Any], step: int) -> None:
        rows = [f"| {name} | {_as_text(value)} |" for name, value in options.items()]
        self._board.add(summary.text("config", "\n".join(["| Option | Value |", "|---|---|", *rows])), step)
        # TensorBoard takes the columns and their types from any one run, so all runs give the same.
        numbers = {name: 0 for name in options if bare_type(OPTIONS[name]) in (int, float)}
        columns = dict.fromkeys(options, "") | numbers
        heading = summary.hparams(columns, dict.fromkeys(_SCORES, 0))[0]
        plugin = heading.value[0].metadata.plugin_data
        data = HParamsPluginData.FromString(plugin.content)
        for column in data.experiment.hparam_infos:  # the page opens with five: those that differ, then by name
            column.differs = column.name in _SHOWN
        plugin.content = data.SerializeToString()
        self._board.add(heading, step)
        cells = {name: value if name in numbers else str(value) for name, value in options.items() if value is not None}
        self._board.add(summary.hparams(cells, {})[1], step)

    def write(self, row: Mapping[str, float]) -> None:
        files.append(self._path, f"{json.dumps(row)}\n".encode())
        scores = {name: value for name, value in row.items() if name.startswith("eval/")}
        self.chart({name: value for name, value in row.items() if name not in scores}, int(row["env_steps"]))
        if scores:
            self.chart(scores, int(scores["eval/env_steps"]))

    def chart(self, figures: Mapping[str, float], step: int) -> None:
        values = [
            Summary.Value(tag=name if "/" in name else f"run/{name}", simple_value=value)
            for name, value in figures.items()
            if name not in ("env_steps", "eval/env_steps")
        ]
        self._board.add(Summary(value=values), step)

    def film(self, tag: str, gif: bytes, step: int) -> None:
        """TensorBoard has no videos, but its page plays an image that is a GIF."""
        width, height = struct.unpack_from("<HH", gif, 6)
        image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=gif)
        self._board.add(Summary(value=[Summary.Value(tag=tag, image=image)]), step)

    def histograms(self, parameters: Iterable[tuple[str, Tensor]], step: int) -> None:
        for name, parameter in parameters:
            values = parameter.detach().flatten()[:: max(1, parameter.numel() // 10_007) | 1].float().cpu()
            if parameter.requires_grad and len(values):
                with suppress(ValueError):  # weights that have diverged fit in no bins
                    self._board.add(summary.histogram(f"parameters/{name}", values, 30), step)

    def _lines(self) -> list[str]:
        return self._path.read_text("utf-8", "replace").splitlines(keepends=True) if self._path.exists() else []


def _step_of(line: str) -> int:
    try:
        return int(json.loads(line)["env_steps"]) if line.endswith("\n") else 0
    except (ValueError, KeyError, TypeError):  # a crash cut it short
        return 0


def _as_text(value: Any) -> str:
    """Safe in a Markdown table."""
    return re.sub(r"[^\w ./:,=-]|_", lambda found: f"&#{ord(found[0])};", str(value))
