"""Runs a Unity scene for unity_scene.py, under a Python that has mlagents-envs and nothing of this project.

That may be Python 3.8, with another NumPy, whose pickles differ. So arrays travel in NumPy's own file format.
"""

from __future__ import annotations

import importlib
import io
import os
import pickle
import signal
import socket
import sys
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

PROTOCOL = 4  # of pickle: the newest that every Python 3 in use can read


class Writer(pickle.Pickler):
    def persistent_id(self, value: Any) -> bytes | None:
        if not isinstance(value, np.ndarray):
            return None
        file = io.BytesIO()
        np.save(file, value, allow_pickle=False)
        return file.getvalue()


class Reader(pickle.Unpickler):
    def persistent_load(self, saved: Any) -> Any:
        return np.load(io.BytesIO(saved))


def send(connection: Connection, message: Any) -> None:
    file = io.BytesIO()
    Writer(file, PROTOCOL).dump(message)
    connection.send_bytes(file.getvalue())


def receive(connection: Connection) -> Any:
    return Reader(io.BytesIO(connection.recv_bytes())).load()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def open_scene(make: str | None, seed: int, time_scale: float, kwargs: dict[str, Any]) -> Any:
    from mlagents_envs.environment import UnityEnvironment
    from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel

    if make:
        sys.path.insert(0, os.getcwd())
        module, _, name = make.partition(":")
        return getattr(importlib.import_module(module), name)(seed=seed, **kwargs)
    engine = EngineConfigurationChannel()
    engine.set_configuration_parameters(time_scale=time_scale)
    if kwargs.get("file_name"):  # the editor has a fixed port, but builds must not collide in a sweep
        kwargs.setdefault("base_port", free_port())
    return UnityEnvironment(seed=seed, side_channels=[engine], **kwargs)


def describe(scene: Any) -> dict[str, Any]:
    return {
        name: {
            "shapes": [tuple(map(int, sensor.shape)) for sensor in spec.observation_specs],
            "continuous": int(spec.action_spec.continuous_size),
            "branches": [int(size) for size in spec.action_spec.discrete_branches],
        }
        for name, spec in scene.behavior_specs.items()
    }


def report(scene: Any, behavior: str) -> dict[str, Any]:
    """The agents that ask for a decision, and those that have just ended."""

    def common(steps: Any) -> dict[str, Any]:
        rewards = np.asarray(steps.reward) + np.asarray(steps.group_reward)
        return {"ids": [int(i) for i in steps.agent_id], "obs": list(steps.obs), "rewards": rewards}

    asking, ended = scene.get_steps(behavior)
    forbidden = None if asking.action_mask is None else np.hstack(asking.action_mask)
    return {
        "asking": {**common(asking), "forbidden": forbidden},
        "ended": {**common(ended), "interrupted": np.asarray(ended.interrupted)},
    }


def serve(connection: Connection) -> None:
    settings = receive(connection)
    from mlagents_envs.base_env import ActionTuple

    scene = open_scene(**settings)
    try:
        scene.reset()
        send(connection, describe(scene))
        while True:
            command, behavior, actions = receive(connection)
            if command == "reset":
                scene.reset()
            elif command == "step":
                scene.set_actions(behavior, ActionTuple(**actions))
                scene.step()
            send(connection, report(scene, behavior))
    finally:
        scene.close()


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # so that the scene is closed
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)  # or Unity would keep it open after this process has died
    try:
        serve(connection)
    except (EOFError, BrokenPipeError, ConnectionResetError):  # the trainer has finished, or died
        pass
    except Exception as error:
        send(connection, f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
