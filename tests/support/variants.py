"""Run one test on many scripts, with `every_script`, `each` or `where`, and give each a run of `tiny_args`."""

import contextlib
import functools
import importlib
import sys
from dataclasses import fields

import pytest
from helpers import ROOT, SMALL, as_flags

NAMES = sorted(path.stem for path in ROOT.glob("algos/[a-z]*.py"))
SCRIPTS = [importlib.import_module(f"algos.{name}") for name in NAMES]

# For each kind of spaces, the same three toys: see `Steps`, `Faulty` and `Vector` in toy_envs.py.
TOYS = {
    "continuous": dict(steps="Steps-v0", faulty="Faulty-v0", vector="Vector-v0"),
    "discrete": dict(steps="Idle-v0", faulty="FaultyIdle-v0", vector="IdleVector-v0"),
    "images": dict(steps="Screen-v0", faulty="FaultyScreen-v0", vector="Screens-v0"),
    "goals": dict(steps="Goals-v0", faulty="FaultyGoals-v0", vector="GoalsVector-v0"),
}
BATCH = 64  # steps in a batch of a tiny run, and so between two rows of its log
# A script gets those of these flags that it has.
TINY = SMALL | dict(total_timesteps=4 * BATCH, preset="cpu", mixed_precision=False, sequence_length=8)
TINY |= dict(min_batch_size=BATCH, dynamic_workers=False)
TINY |= dict(batch_size=BATCH, buffer_size=5000, learning_starts=32, train_frequency=16.0, critic_warm_up=0)


def name_of(script):
    return script.__name__.removeprefix("algos.")


def each(*names, slow=()):
    """Parametrise `script` over the scripts of these names. Those in `slow` are added as slow cases."""
    cases = [
        pytest.param(SCRIPTS[NAMES.index(name)], id=name, marks=[pytest.mark.slow] if name in slow else [])
        for name in (*names, *slow)
    ]
    return pytest.mark.parametrize("script", cases)


def where(condition):
    return each(*(name_of(script) for script in SCRIPTS if condition(script)))


every_script = each(*NAMES)


def slow_cases(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def has_flag(script, name):
    return name in {entry.name for entry in fields(script.Args)}


def settings_for(script, env_id):
    settings = {name: value for name, value in TINY.items() if has_flag(script, name)}
    if not getattr(script.Args, "memory_size", 0):
        settings.pop("sequence_length", None)
    return settings | dict(env_id=f"toy_envs:{env_id}")


@functools.cache
def kind_of(script):
    """The first kind of spaces in `TOYS` that the script does not refuse."""
    for kind, toys in TOYS.items():
        with contextlib.suppress(ValueError):
            script.read_spaces(script.Args(**settings_for(script, toys["steps"])))
            return kind
    raise AssertionError(f"{name_of(script)} refuses every toy. Add its kind of spaces to TOYS.")


def tiny_args(script, toy="steps", **overrides):
    """Four batches on a toy that the script accepts. By default its episodes last 5 steps that each pay 1."""
    return script.Args(**settings_for(script, TOYS[kind_of(script)][toy]) | overrides)


def tiny_flags(script, toy="steps", **overrides):
    """`tiny_args` as a command line, with the run in ./run."""
    return as_flags(settings_for(script, TOYS[kind_of(script)][toy]) | dict(run_dir="run") | overrides)


def failure(script, flags, monkeypatch, capsys):
    """Call `main`, which must exit. Return the status, and what it printed to stderr as one line."""
    monkeypatch.setattr(sys, "argv", [script.__file__, *flags])
    with pytest.raises(SystemExit) as stop:
        script.main()
    return stop.value.code, " ".join(capsys.readouterr().err.replace("│", "").split())
