"""Turning a policy from `load_policy` into an ONNX model."""

import contextlib
import io
import logging
import traceback
import warnings
from collections.abc import Iterator
from types import ModuleType

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, NameFixPass
from torch import Tensor, nn

from benchmark.common.cli import ToolError
from benchmark.export.closures import Memory, networks
from benchmark.export.numpy_tracing import TracedArray, tracing
from benchmark.export.observations import ACTIONS, MEMORY, NEXT_MEMORY, Policy, Recording, as_inputs, map_entries

OPSET = 18  # the oldest that torch writes without converting
EXAMPLE_ROWS = 3  # torch.export would take 0 or 1 for a constant


class PolicyModule(nn.Module):
    """A policy as torch.export wants it: the observation's entries and any memory in, and tensors out."""

    def __init__(self, script: ModuleType, policy: Policy, recording: Recording) -> None:
        super().__init__()
        self.script, self.policy, self.recording = script, policy, recording
        self.networks = nn.ModuleList(networks(policy))
        self.memory = Memory(policy, recording)

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        remaining = iter(inputs)
        obs = map_entries(lambda _: TracedArray(next(remaining)), self.recording.obs)
        starts = TracedArray(torch.zeros(inputs[0].shape[0], dtype=torch.bool))  # the caller clears the memory
        before = self.memory.contents
        try:
            if self.memory.size:
                self.memory.write(next(remaining))
            with tracing(self.script):
                actions = self.policy(obs, starts).tensor
            return [actions, self.memory.read()] if self.memory.size else [actions]
        finally:
            self.memory.contents = before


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
        "A policy must compute with operations that ONNX has, and cannot branch on values or on the size of the batch. "
        "Rewrite that part in the run's script.py, with torch.where in place of an `if`."
    )


def build_model(script: ModuleType, policy: Policy, recording: Recording) -> bytes:
    examples = as_inputs(recording.observations(np.zeros(EXAMPLE_ROWS, int)))
    try:
        module = PolicyModule(script, policy, recording)
        if module.memory.size:
            examples[MEMORY] = np.zeros((EXAMPLE_ROWS, module.memory.size), np.float32)
        inputs = [torch.tensor(array) for array in examples.values()]
        batch = torch.export.Dim("batch")
        with quietly(), torch.no_grad():
            # Not left to torch.onnx, which on failure would settle for a fixed size of batch.
            traced = torch.export.export(module, (inputs,), dynamic_shapes=([{0: batch}] * len(inputs),), strict=False)
            program = torch.onnx.export(traced, dynamo=True, opset_version=OPSET, optimize=True, verbose=False)
    except Exception as error:
        raise ToolError(explain(error, script)) from error
    assert program is not None
    tidy(program.model, list(examples))
    return ir.to_proto(program.model).SerializeToString()


def tidy(model: ir.Model, input_names: list[str]) -> None:
    """Name the inputs and the outputs. An entry that the policy never reads stays, so a whole observation fits."""
    graph = model.graph
    for value, name in [*zip(graph.inputs, input_names, strict=True), *zip(graph.outputs, [ACTIONS, NEXT_MEMORY])]:
        value.name = name
        assert value.shape is not None
        value.shape = ir.Shape(["batch", *value.shape[1:]])
    NameFixPass()(model)  # a key may be the name of a value inside
    ClearMetadataAndDocStringPass()(model)  # tracebacks, with the paths of this machine
