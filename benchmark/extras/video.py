"""Showing a saved policy: --capture-video, `evaluate(video=...)`, and the window of benchmark.evaluate --watch."""

import contextlib
import ctypes.util
import inspect
import json
import os
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

MAX_FRAMES = 600  # without a GPU, MuJoCo draws about ten a second
FRAME_RATE = 30
NEEDS_OPENGL = "MuJoCo needs OpenGL; on Debian or Ubuntu: apt install libegl1 libegl-mesa0 libgl1-mesa-dri libopengl0"
# envpool 1.2.5 ends the process when it draws MuJoCo, unless EGL was loaded before it. A script imports it at once.
CHILD = """
import ctypes.util, importlib, json, sys, types
module, function, file, source, path, options, sys.path[:] = json.load(sys.stdin)
if sys.platform == "linux" and (library := ctypes.util.find_library("EGL")):
    ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
script = sys.modules["script"] = types.ModuleType("script")
script.__file__ = file
exec(compile(source, file, "exec"), vars(script))
try:
    getattr(importlib.import_module(module), function)(script, script.Path(path), **options)
except KeyboardInterrupt:
    sys.exit(130)
except Exception as error:
    sys.exit(str(error))
"""


def start_child(function: Any, script: Any, path: Path, options: dict[str, Any], **how: Any) -> subprocess.Popen[str]:
    """Call `function(script, path, **options)` in a process that can draw. `how` is for Popen."""
    job = function.__module__, function.__name__, script.__file__, script.SOURCE.decode(), str(path), options, sys.path
    child = subprocess.Popen([sys.executable, "-c", CHILD], stdin=subprocess.PIPE, text=True, **how)
    with child.stdin or contextlib.nullcontext() as pipe:
        print(json.dumps(job, default=str), file=pipe)
    return child


def open_stage(script: Any, path: Path, mode: str, seed: int | None = None, env_kwargs: Any = None) -> Any:
    """The environment of an evaluation's first episode, able to render. envpool's always renders to arrays."""
    args = script.load_run(path)[0]["args"]
    kwargs = script.laid_over(script.laid_over(args.env_kwargs, args.eval_env_kwargs), env_kwargs or {})
    args = replace(args, env_kwargs=kwargs, seed=args.seed if seed is None else seed, subprocess_envs=False)
    spaces = script.load_run(path, script.read_spaces(args))[1]["spaces"]
    if script.envpool_task(args):
        args.env_kwargs["render_mode"] = "rgb_array"
    args.render_mode = mode  # for the adapters
    script.seed_globals(args.seed, "evaluate")
    return script.Envs(args, spaces, script.derive_seeds(args.seed, "evaluate"))


def picture(envs: Any) -> np.ndarray:
    frame = np.asarray(envs.pool.render(), np.uint8)
    frame = frame[0] if frame.ndim == 4 else frame  # envpool draws a batch
    return np.ascontiguousarray(frame[: frame.shape[0] // 2 * 2, : frame.shape[1] // 2 * 2])  # H.264 wants even sides


def record(script: Any, path: Path, video: str | Path, deterministic: bool = True, **how: Any) -> None:
    import av

    policy, frames = inspect.unwrap(script.load_policy(path, deterministic)), list[np.ndarray]()
    with contextlib.closing(open_stage(script, path, "rgb_array", **how)) as envs:
        episode_start = np.ones(len(envs.obs), bool)
        while len(frames) < MAX_FRAMES:
            try:
                frames.append(picture(envs))
            except Exception as error:
                advice = f"Your own environment must support render_mode='rgb_array'. {NEEDS_OPENGL}"
                raise script.RunError(f"cannot render ({error}). {advice}") from error
            was_real, step = envs.real, envs.step(policy(envs.raw_obs, episode_start))
            episode_start = step.done | (episode_start & ~was_real)
            if 0 in envs.ended:
                break
    with script.replacing(Path(video)) as file, av.open(file, "w", format="mp4") as container:
        stream: Any = container.add_stream("h264", FRAME_RATE, height=frames[0].shape[0], width=frames[0].shape[1])
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode(None))


def film(script: Any, run_dir: Path, video: Path, **how: Any) -> None:
    """Write the first episode of an evaluation as an mp4 file. `how` is as for the script's `score_policy`."""
    run_dir, video = run_dir.absolute(), video.absolute()  # the environment may change the working directory
    task = script.envpool_task(script.load_run(run_dir)[0]["args"])
    if not (task and "mujoco" in str(type(script.envpool.make_spec(task["task_id"])).__mro__)):
        if sys.platform == "linux" and ctypes.util.find_library("EGL"):
            os.environ.setdefault("MUJOCO_GL", "egl")  # which needs no display
        return record(script, run_dir, video, **how)
    with start_child(record, script, run_dir, {"video": video, **how}, stderr=subprocess.PIPE) as child:
        try:
            said = "".join(child.stderr or []).strip().rpartition("\n")[2]
        except BaseException:  # such as a signal that stops the run
            child.kill()
            raise
    if child.returncode:
        raise script.RunError(
            said if NEEDS_OPENGL in said else f"cannot render ({said or 'no message'}). {NEEDS_OPENGL}"
        )


def attach(run: Any, script: Any) -> None:
    def film_first_episode(_result: dict[str, Any]) -> None:
        try:
            film(script, run.path, run.path / "video.mp4")
        except Exception as error:
            return warnings.warn(f"No video: {error}", stacklevel=1)
        if hasattr(run, "wandb"):
            clip = lambda: sys.modules["wandb"].Video(str(run.path / "video.mp4"), format="mp4")  # noqa: E731
            run.try_wandb(lambda: run.wandb.log({"global_step": run.global_step, "video": clip()}))

    run.listeners["result"].append(film_first_episode)
