"""Checking an ONNX model under onnxruntime against the policy that it was made from."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime

from benchmark.common.cli import ToolError
from benchmark.export.recording import ACTIONS, MEMORY, NEXT_MEMORY, Recording, name_parts

BATCH_SIZES = [1, 7]  # neither is the size that was traced
TOLERANCE = 1e-3  # of the range that a continuous action covers in the recording
MAX_TIES = 0.01  # the share of discrete actions that may differ, since rounding decides between two that nearly tie

Schedule = list[tuple[np.ndarray, np.ndarray]]  # the steps and the episode starts of successive batches


def schedule(starts: np.ndarray, rows: int) -> Schedule:
    """Each row replays its own stretch of the recording."""
    length = -(-len(starts) // rows)
    batches = [(np.arange(rows) * length + time) % len(starts) for time in range(length)]
    return [(steps, starts[steps] | (time == 0)) for time, steps in enumerate(batches)]


def play_model(session: onnxruntime.InferenceSession, inputs: list[dict[str, Any]], batches: Schedule) -> list[Any]:
    size = next((entry.shape[1] for entry in session.get_inputs() if entry.name == MEMORY), 0)
    names, played = [entry.name for entry in session.get_outputs()], list[dict[str, np.ndarray]]()
    for arrays, (steps, starts) in zip(inputs, batches):
        if size:
            memory = np.zeros((len(steps), size), np.float32) if starts.all() else played[-1][NEXT_MEMORY]
            arrays = arrays | {MEMORY: memory * ~starts[:, None]}
        played.append(dict(zip(names, session.run(None, arrays))))
    return played


def compare(found: np.ndarray, expected: np.ndarray, sampled: np.ndarray) -> tuple[bool, str]:
    """Whether the model's actions are the policy's, and how they differ in words."""
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return False, f"are {found.dtype} {found.shape}, not {expected.dtype} {expected.shape}"
    if expected.dtype.kind != "f":
        differs = (found != expected).reshape(len(found), -1).any(1)
        return bool(differs.mean() <= MAX_TIES), f"differ in {differs.sum()} of {len(differs)} steps"
    errors = np.abs(found.astype(np.float64) - expected)
    spread = np.ptp(np.concatenate([expected, sampled], dtype=np.float64), axis=0)
    rounding = 4 * np.spacing(np.abs(expected))  # which exceeds a narrow range far from 0
    return bool((errors <= TOLERANCE * spread + rounding).all()), f"differ by at most {errors.max():.1e}"


def check_model(model: bytes, policy: Callable[..., Any], recording: Recording) -> str:
    """Describe the model, and say how closely it gives the policy's actions. Or refuse it."""
    batches = [batch for rows in BATCH_SIZES for batch in schedule(recording.starts, rows)]
    expected = [name_parts(policy(recording.observations(steps), starts), ACTIONS) for steps, starts in batches]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4  # an error is raised as well as logged
    try:
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        found = play_model(session, [recording.inputs(steps) for steps, _ in batches], batches)
    except Exception as error:  # onnxruntime's errors have no base class of their own
        advice = "Replace that operation in the run's script.py."
        raise ToolError(f"onnxruntime cannot run the exported policy: {error}\n{advice}") from error
    lines = [
        f"{kind} {entry.name}: {entry.type} [{', '.join(map(str, entry.shape))}]"
        for kind, entries in (("input", session.get_inputs()), ("output", session.get_outputs()))
        for entry in entries
    ]
    for name, sampled in recording.actions.items():
        ours, theirs = (np.concatenate([batch[name] for batch in played]) for played in (found, expected))
        agrees, difference = compare(ours, theirs, sampled)
        if not agrees:
            raise ToolError(
                f"the exported policy does not act as load_policy does: the {name} {difference}. In the run's "
                "script.py, `Policy.forward` must do all of load_policy's work, draw no random numbers, and keep "
                "nothing between calls except through its `memory`."
            )
        lines.append(f"checked against load_policy on {len(sampled)} observations: the {name} {difference}")
    return "\n".join(lines)
