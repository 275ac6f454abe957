"""What the recorder and the tests share: the archives, and the ways to call a command or a policy."""

import json
import runpy
import sys
import tarfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np

FOLDER = Path(__file__).parent
ARCHIVES = {path.name.removesuffix(".tar.xz"): path for path in sorted(FOLDER.glob("*.tar.xz"))}


def read_manifest(archive):
    """The manifest is an archive's first member, so this unpacks nothing else."""
    with tarfile.open(archive) as tar:
        return json.load(tar.extractfile(tar.next()))


def run_command(target, *words):
    """`python -m target` or, for a Path, `python target`, in this process. Returns the exit status."""
    with mock.patch.object(sys, "argv", [str(target), *map(str, words)]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* found in sys.modules")
        try:
            if isinstance(target, Path):
                runpy.run_path(str(target), run_name="__main__")
            else:
                runpy.run_module(target, run_name="__main__", alter_sys=True)
        except SystemExit as stop:
            return stop.code or 0
    return 0


def flatten(obs, name="obs"):
    """The arrays of an observation, by names such as `obs`, `obs.KEY` and `obs.0.KEY`."""
    if not isinstance(obs, dict | tuple):
        return {name: obs}
    parts = obs.items() if isinstance(obs, dict) else enumerate(obs)
    return {key: x for part, inner in parts for key, x in flatten(inner, f"{name}.{part}").items()}


def observations_at(trace, index, name="obs"):
    """A trace holds arrays of [steps, rows, ...]: `starts`, `actions`, and those of `flatten`."""
    if name in trace:
        return trace[name][index]
    keys = dict.fromkeys(key.removeprefix(f"{name}.").partition(".")[0] for key in trace if key.startswith(f"{name}."))
    parts = {key: observations_at(trace, index, f"{name}.{key}") for key in keys}
    return tuple(parts.values()) if "0" in parts else parts


def play(policy, trace):
    return np.stack([policy(observations_at(trace, step), starts) for step, starts in enumerate(trace["starts"])])


def sampled_spread(policy, trace, draws=4000):
    """The standard deviation of a sampling policy's actions on the trace's first observation."""
    first = np.zeros(draws, int)
    return policy(observations_at(trace, (first, first)), np.ones(draws, bool)).std(0)
