"""Writes metrics.jsonl and TensorBoard's event file."""

import io
import json
import os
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

from actorlearner.algorithms import registry
from actorlearner.config.schema import OPTIONS
from actorlearner.config.values import bare_type
from actorlearner.runs import files

_SCORES = ("test/return", "eval/return", "episode/return")  # in the hyperparameter table
_SHOWN = ("env", "algo", "seed", "lr", "steps")


class MetricFiles:
    """Appends to both files at once. SummaryWriter is not used, since its thread dies of a briefly full disk."""

    def __init__(self, folder: os.PathLike[str], step: int) -> None:
        """Drops the points after `step`, which belong to a part of the run that was lost."""
        self._folder = folder
        self._events = f"events.out.tfevents.{time.time():.6f}"
        path = Path(folder, "metrics.jsonl")
        lines = path.read_bytes().splitlines() if path.exists() else []
        with files.replacing(path, sync=False) as file:
            file.writelines(line + b"\n" for line in lines if 0 < files.json_object(line).get("env_steps", 0) <= step)
        self._event(file_version="brain.Event:2")
        self._event(step=step and step + 1, session_log=SessionLog(status=SessionLog.START))  # hides the lost points

    def table(self, options: Mapping[str, Any], step: int) -> None:
        rows = [f"| {name} | {_as_text(value)} |" for name, value in options.items()]
        self._event(summary.text("config", "\n".join(["| Option | Value |", "|---|---|", *rows])), step)
        # TensorBoard takes the columns and their types from any one run, so all runs give the same.
        table = OPTIONS | registry.all_options()
        numbers = {name: 0 for name in options if name in table and bare_type(table[name]) in (int, float)}
        heading = summary.hparams(dict.fromkeys(options, "") | numbers, dict.fromkeys(_SCORES, 0))[0]
        plugin = heading.value[0].metadata.plugin_data
        data = HParamsPluginData.FromString(plugin.content)
        for column in data.experiment.hparam_infos:  # the page opens with five: those that differ, then by name
            column.differs = column.name in _SHOWN
        plugin.content = data.SerializeToString()
        self._event(heading, step)
        cells = {name: value if name in numbers else str(value) for name, value in options.items() if value is not None}
        self._event(summary.hparams(cells, {})[1], step)

    def write(self, row: Mapping[str, float]) -> None:
        files.append(Path(self._folder, "metrics.jsonl"), f"{json.dumps(row)}\n".encode())
        scores = {name: value for name, value in row.items() if name.startswith("eval/")}
        self.chart({name: value for name, value in row.items() if name not in scores}, int(row["env_steps"]))
        if scores:
            self.chart(scores, int(scores.get("eval/env_steps", row["env_steps"])))

    def chart(self, figures: Mapping[str, float], step: int) -> None:
        values = [
            Summary.Value(tag=name if "/" in name else f"run/{name}", simple_value=value)
            for name, value in figures.items()
            if name not in ("env_steps", "eval/env_steps")
        ]
        self._event(Summary(value=values), step)

    def film(self, tag: str, gif: bytes, step: int) -> None:
        """Adds a GIF as an image. TensorBoard has no videos, but its page plays those."""
        width, height = struct.unpack_from("<HH", gif, 6)
        image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=gif)
        self._event(Summary(value=[Summary.Value(tag=tag, image=image)]), step)

    def add_summary(self, content: Summary, step: int) -> None:
        self._event(content, step)

    def histograms(self, parameters: Iterable[tuple[str, Tensor]], step: int) -> None:
        for name, parameter in parameters:
            values = parameter.detach().flatten()[:: max(1, parameter.numel() // 10_007) | 1].float().cpu()
            if parameter.requires_grad and len(values):
                with suppress(ValueError):  # weights that have diverged fit in no bins
                    self._event(summary.histogram(f"parameters/{name}", values, 30), step)

    def _event(self, summary: Summary | None = None, step: int = 0, **fields: Any) -> None:
        event = Event(wall_time=time.time(), summary=summary, step=step, **fields)
        RecordWriter(record := io.BytesIO()).write(event.SerializeToString())
        (board := Path(self._folder, "tensorboard")).mkdir(exist_ok=True)
        files.append(board / self._events, record.getvalue())


def _as_text(value: Any) -> str:
    """Escapes a value for a Markdown table."""
    return re.sub(r"[^\w ./:,=-]|_", lambda found: f"&#{ord(found[0])};", str(value))
