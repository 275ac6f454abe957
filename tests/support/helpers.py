"""Ways to run a script and to read what it left."""

import itertools
import json
import os
import signal
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from algos import ppo_continuous as ppo

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parents[1]
SCRIPT = ROOT / "algos" / "ppo_continuous.py"
SMALL = dict(num_envs=4, num_steps=16, num_minibatches=2, update_epochs=2, eval_episodes=2, num_threads=1, cuda=False)


def small(script):
    return {name: value for name, value in SMALL.items() if hasattr(script.Args, name)}


def toy_args(name="Steps-v0", env_kwargs=None, script=ppo, **overrides):
    defaults = small(script) | dict(env_id=f"toy_envs:{name}", env_kwargs=env_kwargs or {}, total_timesteps=256)
    return script.Args(**defaults | overrides)


def pixel_args(script, name, env_kwargs=None, **overrides):
    sequences = dict(sequence_length=8) if hasattr(script.Args, "sequence_length") else {}
    return toy_args(name, env_kwargs, script, **dict(preset="cpu") | sequences | overrides)


def replay_args(script, name="Steps-v0", env_kwargs=None, **overrides):
    own = dict(preset="cpu") if hasattr(script.Args, "preset") else dict(hidden_size=32)
    own |= dict(critic_warm_up=0) if hasattr(script.Args, "critic_warm_up") else {}
    settings = dict(buffer_size=5000, learning_starts=32, batch_size=32, train_frequency=4.0, **own)
    return toy_args(name, env_kwargs, script, **settings | overrides)


def as_flags(values):
    return [f"{ppo.flag(k)}={json.dumps(v) if isinstance(v, dict) else v}" for k, v in values.items() if v is not None]


def toy_flags(name="Steps-v0", script=ppo, **overrides):
    return as_flags(small(script) | dict(env_id=f"toy_envs:{name}", total_timesteps=256, run_dir="run") | overrides)


def start(*words, env=None, **options):
    """Start Python in a process group of its own, with the project and the toy environments importable."""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(SUPPORT)])} | (env or {})
    return subprocess.Popen(
        [sys.executable, *map(str, words)],
        env={name: value for name, value in variables.items() if value is not None},
        **dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True) | options,
    )


def python(*words, **options):
    """Run Python to its end, and return the exit status and all that it printed."""
    process = start(*words, **options)
    output = process.communicate(timeout=600)[0]
    return process.returncode, output


def wait_for(condition, process, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.02)


def unfinished(monkeypatch, args, iterations=2, script=ppo):
    """Train any script until SIGTERM stops the run, after some calls of `Run.log`."""
    log, calls = script.Run.log, itertools.count(1)

    def interrupted(*inputs):
        log(*inputs)
        if next(calls) == iterations:
            if threading.current_thread() is not threading.main_thread():
                raise SystemExit(143)  # a signal would reach the main thread some batches later
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(script.Run, "log", interrupted)
        script.train(args)
    return args.run_dir


def skip_if_peer_is_broken(name):
    if name == "rl_games" and not hasattr(torch.jit, "script"):
        pytest.skip("rl_games 1.6.5 needs torch.jit.script, which torch 2.16 no longer has")


def rows(run_dir):
    return [json.loads(line) for line in Path(run_dir, "metrics.jsonl").read_text().splitlines()]


def result(run_dir):
    return json.loads(Path(run_dir, "result.json").read_text())


def config(run_dir):
    return json.loads(Path(run_dir, "config.json").read_text())


def checkpoint(run_dir):
    return torch.load(Path(run_dir, "checkpoint.pt"), weights_only=True)


def same_weights(first, second):
    a, b = checkpoint(first)["agent"], checkpoint(second)["agent"]
    return all(torch.equal(a[name], b[name]) for name in a)


def load_agent(run_dir, script=ppo):
    return script.load_module(run_dir).agent


def wandb_records(path):
    """Decode a .wandb file: a 7-byte header, then chunks with 7-byte headers of their own, in 32 KiB blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, pending, records = Path(path).read_bytes(), 7, b"", []
    while position + 7 <= len(data):
        if (left := 32768 - position % 32768) < 7:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pending += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or the last piece of one
            records.append(Record.FromString(pending))
            pending = b""
    return records
