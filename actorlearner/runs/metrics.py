"""Writes metrics.jsonl and TensorBoard's event file."""

import io
import json
import logging
import os
import re
import struct
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard import summary

from actorlearner.algorithms import registry
from actorlearner.config.schema import OPTIONS
from actorlearner.runs import files

log = logging.getLogger(__name__)
_SCORES = ("test/return", "eval/return", "episode/return")  # in the hyperparameter table
_SHOWN = ("env", "algo", "seed", "lr", "steps")


class MetricFiles:
    """Appends to both files at once. SummaryWriter is not used, since its thread dies of a briefly full disk."""

    def __init__(self, folder: os.PathLike[str], step: int) -> None:
        """Drops the points after `step`, which belong to a part of the run that was lost."""
        self._folder = folder
        self._warned = False
        self._events = f"events.out.tfevents.{time.time():.6f}"
        path = Path(folder, "metrics.jsonl")
        lines = path.read_bytes().splitlines() if path.exists() else []
        with files.replacing(path, sync=False) as file:
            file.writelines(line + b"\n" for line in lines if 0 < files.json_object(line).get("env_steps", 0) <= step)
        self._record(Event(file_version="brain.Event:2"))
        # This hides the lost points.
        self._record(Event(step=step and step + 1, session_log=SessionLog(status=SessionLog.START)))

    def table(self, options: Mapping[str, object], step: int) -> None:
        rows = [f"| {name} | {_as_text(value)} |" for name, value in options.items()]
        self.add(summary.text("config", "\n".join(["| Option | Value |", "|---|---|", *rows])), step)
        # TensorBoard takes the columns and their types from any one run, so all runs give the same.
        table = OPTIONS | registry.all_options()
        numbers = {name: 0 for name, option in table.items() if option.bare_type in (int, float)}
        heading = summary.hparams(dict.fromkeys([*table, *options], "") | numbers, dict.fromkeys(_SCORES, 0))[0]
        plugin = heading.value[0].metadata.plugin_data
        data = HParamsPluginData.FromString(plugin.content)
        for column in data.experiment.hparam_infos:  # the page opens with five: those that differ, then by name
            column.differs = column.name in _SHOWN
        plugin.content = data.SerializeToString()
        self.add(heading, step)
        cells = {name: value if name in numbers else str(value) for name, value in options.items() if value is not None}
        self.add(summary.hparams(cells, {})[1], step)

    def write(self, row: Mapping[str, float]) -> None:
        self._append("metrics.jsonl", f"{json.dumps(row)}\n".encode())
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
        self.add(Summary(value=values), step)

    def film(self, tag: str, gif: bytes, step: int) -> None:
        """Adds a GIF as an image. TensorBoard has no videos, but its page plays those."""
        width, height = struct.unpack_from("<HH", gif, 6)
        image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=gif)
        self.add(Summary(value=[Summary.Value(tag=tag, image=image)]), step)

    def histograms(self, parameters: Iterable[tuple[str, Tensor]], step: int) -> None:
        for name, parameter in parameters:
            values = parameter.detach().flatten()[:: max(1, parameter.numel() // 10_007) | 1].float().cpu()
            if parameter.requires_grad and len(values):
                with suppress(ValueError):  # weights that have diverged fit in no bins
                    self.add(summary.histogram(f"parameters/{name}", values, 30), step)

    def add(self, content: Summary, step: int) -> None:
        self._record(Event(summary=content, step=step))

    def _record(self, event: Event) -> None:
        event.wall_time = time.time()
        RecordWriter(record := io.BytesIO()).write(event.SerializeToString())
        self._append(f"tensorboard/{self._events}", record.getvalue())

    def _append(self, name: str, data: bytes) -> None:
        """Appends to a file if there is room. A full disk is no reason to lose a run."""
        try:
            (path := Path(self._folder, name)).parent.mkdir(exist_ok=True)
            files.append(path, data)
        except OSError as error:
            if not self._warned:
                log.warning(f"cannot write to {Path(self._folder)}: {error.strerror}. Metrics are being lost.")
            self._warned = True


def _as_text(value: object) -> str:
    """Escapes a value for a Markdown table."""
    return re.sub(r"[^\w ./:,=-]|_", lambda found: f"&#{ord(found[0])};", str(value))
