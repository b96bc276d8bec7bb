"""Traces a module with a free batch size, and turns it into the bytes of a file and back."""

import builtins
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from typing import IO, Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from actorlearner.policy.encoders import MLP
from actorlearner.tools.export.standalone import Standalone

Runner = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]


def trace(module: Standalone, example: Sequence[np.ndarray]) -> ExportedProgram:
    def length(thing: Any, plain: Callable[[Any], int] = len) -> int:
        return thing.shape[0] if isinstance(thing, Tensor) and thing.ndim else plain(thing)

    batch = Dim("batch")
    with ExitStack() as patches, torch.no_grad():
        # Python's own `len` must give an int, so `x.view(len(x), -1)` would fix the batch size.
        patches.enter_context(patch.object(builtins, "len", length))
        for part in module.modules():
            if isinstance(part, MLP):  # it chooses its kernel by the batch size
                patches.enter_context(patch.object(part, "forward", partial(nn.Sequential.forward, part)))
        inputs = tuple(map(torch.tensor, example))
        return torch.export.export(module, inputs, dynamic_shapes=(tuple({0: batch} for _ in inputs),), strict=False)


def write_pt2(program: ExportedProgram, module: Standalone, file: IO[bytes]) -> None:
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # paths and source lines of this machine
    torch.export.save(program, file)


def read_pt2(data: bytes) -> Runner:
    module = torch.export.load(io.BytesIO(data)).module()

    @torch.no_grad()
    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        results = module(*map(torch.tensor, inputs))
        return [result.numpy() for result in ([results] if isinstance(results, Tensor) else results)]

    return run


def write_onnx(program: ExportedProgram, module: Standalone, file: IO[bytes]) -> None:
    from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

    converted = torch.onnx.export(program, input_names=module.inputs, output_names=module.outputs, verbose=False)
    assert converted
    ClearMetadataAndDocStringPass()(converted.model)  # paths and source lines of this machine
    model = converted.model_proto
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    file.write(model.SerializeToString())


def read_onnx(data: bytes) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, {i.name: x for i, x in zip(session.get_inputs(), inputs, strict=True)})


FORMATS = {".onnx": (write_onnx, read_onnx), ".pt2": (write_pt2, read_pt2)}


@contextmanager
def silence() -> Iterator[None]:
    """The exporters warn, log, and print whole graphs."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
