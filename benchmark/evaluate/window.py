"""The window of --watch. It runs in a process of its own, which can draw envpool's MuJoCo."""

import contextlib
import inspect
import sys
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from benchmark.extras.video import FRAME_RATE, open_stage, picture


class Screen:
    """A window for envpool, which has none of its own."""

    def __init__(self, title: str) -> None:
        import tkinter

        self.root = tkinter.Tk()
        self.root.title(title)
        self.root.protocol("WM_DELETE_WINDOW", sys.exit)
        self.image = tkinter.PhotoImage()
        tkinter.Label(image=self.image).pack()

    def show(self, frame: np.ndarray) -> None:
        height, width, _ = frame.shape
        self.image.configure(data=b"P6 %d %d 255 " % (width, height) + frame.tobytes())
        self.root.update()


def steps_per_second(envs: Any) -> float:
    """envpool does not tell, so its tasks take the rate of their namesakes in Gymnasium. An Atari step is 4 frames."""
    metadata = {"render_fps": 15} if envs.is_atari else getattr(envs.pool, "metadata", {})
    with contextlib.suppress(KeyError, AttributeError, ImportError, gym.error.Error):
        namesake: Any = gym.envs.registration.load_env_creator(str(gym.registry[envs.args.env_id].entry_point))
        metadata = namesake.metadata
    return metadata.get("render_fps") or FRAME_RATE


def show(script: Any, path: Path, run_dir: str, episodes: int, deterministic: bool, **how: Any) -> None:
    """Play in real time, each episode with the newest weights, until `episodes` have begun after the run's end."""
    with contextlib.closing(open_stage(script, path, "human", **how)) as envs:
        screen = Screen(envs.args.env_id) if script.envpool_task(envs.args) else None
        period = 1 / steps_per_second(envs)
        while episodes:
            episodes -= Path(run_dir, "result.json").exists()
            step = script.load_run(path)[1]["progress"]["global_step"]
            policy = inspect.unwrap(script.load_policy(path, deterministic))
            episode_start, envs.ended, due = np.ones(len(envs.obs), bool), {}, time.monotonic()
            while 0 not in envs.ended:
                if screen and time.monotonic() < due + period:  # frames are dropped where drawing is slow
                    screen.show(picture(envs))
                was_real, outcome = envs.real, envs.step(policy(envs.raw_obs, episode_start))
                episode_start, due = outcome.done | (episode_start & ~was_real), due + period
                time.sleep(max(0, due - time.monotonic()))
            print(f"shown: the policy of step {step:,}, return {envs.ended[0]['episodic_return']:.2f}", flush=True)
