"""Checking an ONNX model under onnxruntime against the policy that it was made from."""

import numpy as np
import onnxruntime

from benchmark.common.cli import ToolError
from benchmark.export.observations import ACTIONS, MEMORY, NEXT_MEMORY, Policy, Recording, as_inputs

BATCH_SIZES = [1, 7]  # neither is the size that was traced
TOLERANCE = 1e-3  # of the range that a continuous action covers in the recording
MAX_TIES = 0.01  # the share of discrete actions that may differ, since rounding decides between two that nearly tie


def open_session(model: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # an error is raised as well
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def schedule(recording: Recording, rows: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The steps and the episode starts of successive batches. Each row replays its own stretch of the recording."""
    count = len(recording.starts)
    length = -(-count // rows)
    batches = [(np.arange(rows) * length + time) % count for time in range(length)]
    return [(steps, recording.starts[steps] | (time == 0)) for time, steps in enumerate(batches)]


def play_policy(policy: Policy, recording: Recording, rows: int) -> np.ndarray:
    return np.concatenate(
        [policy(recording.observations(steps), starts) for steps, starts in schedule(recording, rows)]
    )


def play_model(session: onnxruntime.InferenceSession, recording: Recording, rows: int) -> np.ndarray:
    shapes = {entry.name: entry.shape for entry in session.get_inputs()}
    names = [entry.name for entry in session.get_outputs()]
    memory = np.zeros((rows, shapes[MEMORY][1] if MEMORY in shapes else 0), np.float32)
    actions = []
    for steps, starts in schedule(recording, rows):
        memory[starts] = 0
        inputs = as_inputs(recording.observations(steps)) | {MEMORY: memory}
        outputs = dict(zip(names, session.run(None, {name: inputs[name] for name in shapes})))
        memory = outputs.get(NEXT_MEMORY, memory)
        actions.append(outputs[ACTIONS])
    return np.concatenate(actions)


def compare(found: np.ndarray, expected: np.ndarray, sampled: np.ndarray) -> tuple[bool, str]:
    """Whether the model's actions are the policy's, and how they differ in words."""
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return False, f"the actions are {found.dtype} {found.shape}, not {expected.dtype} {expected.shape}"
    if expected.dtype.kind != "f":
        differs = (found != expected).reshape(len(found), -1).any(1)
        return bool(differs.mean() <= MAX_TIES), f"{differs.sum()} of {len(differs)} actions differ"
    errors = np.abs(found.astype(np.float64) - expected)
    spread = np.ptp(np.concatenate([expected, sampled], dtype=np.float64), axis=0)
    rounding = 4 * np.spacing(np.abs(expected))  # which exceeds a narrow range far from 0
    return bool((errors <= TOLERANCE * spread + rounding).all()), f"the actions differ by at most {errors.max():.1e}"


def check_model(model: bytes, expected: np.ndarray, recording: Recording) -> str:
    """Say how closely the model gives the actions of `expected_actions`, or refuse it."""
    try:
        session = open_session(model)
        found = np.concatenate([play_model(session, recording, rows) for rows in BATCH_SIZES])
    except Exception as error:  # onnxruntime's errors have no base class of their own
        raise ToolError(
            f"onnxruntime cannot run the exported policy: {error}\nReplace that operation in the run's script.py."
        ) from error
    agrees, difference = compare(found, expected, recording.actions)
    if not agrees:
        raise ToolError(
            f"the exported policy does not act as load_policy does: {difference}. In the run's script.py, a "
            "deterministic policy must draw no random numbers, and must keep any memory in `nonlocal` tensors that "
            "are zero when an episode starts."
        )
    return difference


def expected_actions(policy: Policy, recording: Recording) -> np.ndarray:
    return np.concatenate([play_policy(policy, recording, rows) for rows in BATCH_SIZES])
