"""Turning a script's `Policy` into an ONNX model."""

import contextlib
import io
import logging
import traceback
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, NameFixPass
from torch import Tensor, nn

from benchmark.common.cli import ToolError
from benchmark.export.recording import MEMORY, NEXT_MEMORY, Recording, name_actions
from benchmark.export.substitutions import Substitutions, symbolic_len

OPSET, IR_VERSION = 18, 8  # the oldest that torch writes without converting, and what onnxruntime 1.16 reads
EXAMPLE_ROWS = 3  # torch.export would take 0 or 1 for a constant


class Graph(nn.Module):
    """A policy with a list of inputs and a list of outputs, each with any memory last."""

    def __init__(self, policy: Any) -> None:
        super().__init__()
        self.policy, self.memory_size = policy, getattr(policy, "memory_size", 0)

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        arrays = {entry.name: x for entry, x in zip(self.policy.entries, inputs)}
        with Substitutions():
            actions, *memory = self.policy(arrays, inputs[-1]) if self.memory_size else [self.policy(arrays)]
        return [*name_actions(actions, self.policy.spaces).values(), *memory]


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The exporter warns of its own deprecations and of torchvision, and prints whole graphs when it fails."""
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


def explain(error: BaseException, script: ModuleType) -> str:
    """The first cause of a failed export, and the script's line at which it arose."""
    while error.__cause__:
        error = error.__cause__
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == script.__file__]
    place = f", at line {frames[-1].lineno} of script.py, `{frames[-1].line}`" if frames else ""
    cause = str(error).strip().partition("\n")[0]
    return (
        f"the policy cannot be exported{place}: {type(error).__name__}: {cause}\n"
        "A policy must compute in torch, with operations that ONNX has, and cannot branch on values or on the size of "
        "the batch. Rewrite that part in the run's script.py, with torch.where in place of an `if`."
    )


def build_model(script: ModuleType, policy: nn.Module, recording: Recording) -> bytes:
    module, examples = Graph(policy), recording.inputs(np.zeros(EXAMPLE_ROWS, int))
    if module.memory_size:
        examples[MEMORY] = np.zeros((EXAMPLE_ROWS, module.memory_size), np.float32)
    inputs, batch = [torch.tensor(array) for array in examples.values()], torch.export.Dim("batch")
    try:
        with quietly(), mock.patch.dict(vars(script), len=symbolic_len):
            # Not left to torch.onnx, which on failure would settle for a fixed size of batch.
            traced = torch.export.export(module, (inputs,), dynamic_shapes=([{0: batch}] * len(inputs),), strict=False)
            program = torch.onnx.export(traced, dynamo=True, opset_version=OPSET, optimize=True, verbose=False)
    except Exception as error:
        raise ToolError(explain(error, script)) from error
    assert program is not None
    model = program.model
    outputs = [*recording.actions, NEXT_MEMORY]
    for value, name in [*zip(model.graph.inputs, examples), *zip(model.graph.outputs, outputs)]:
        assert value.shape is not None
        value.name, value.shape = name, ir.Shape(["batch", *value.shape[1:]])
    NameFixPass()(model)  # a key may be the name of a value inside
    ClearMetadataAndDocStringPass()(model)  # tracebacks, with the paths of this machine
    model.ir_version = IR_VERSION
    return ir.to_proto(model).SerializeToString()
