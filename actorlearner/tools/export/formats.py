"""Traces a module with a free batch size, and turns it into the bytes of a file and back."""

import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import IO

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.export import Dim, ExportedProgram

from actorlearner.tools.export.standalone import Standalone

Runner = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]


def trace(module: Standalone, example: Sequence[np.ndarray]) -> ExportedProgram:
    batch = Dim("batch")
    with _unchecked_distributions(), torch.no_grad():
        inputs = tuple(map(torch.tensor, example))
        return torch.export.export(module, inputs, dynamic_shapes=(tuple({0: batch} for _ in inputs),), strict=False)


@contextmanager
def _unchecked_distributions() -> Iterator[None]:
    """Keeps torch's distributions from checking their arguments, which a trace cannot do."""
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(__debug__)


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
    if agents := module.policy.spaces.agent_ids:
        model.metadata_props.add(key="agents", value=json.dumps(agents))
    file.write(model.SerializeToString())


def read_onnx(data: bytes) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, {i.name: x for i, x in zip(session.get_inputs(), inputs, strict=True)})


FORMATS = {".onnx": (write_onnx, read_onnx), ".pt2": (write_pt2, read_pt2)}


@contextmanager
def silence() -> Iterator[None]:
    """Hides the exporters' warnings and logs, and the whole graphs that they print."""
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)
