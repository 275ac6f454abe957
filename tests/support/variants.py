"""Run one test on many scripts: choose them by what they share, and give each a tiny run.

    @each("Run")
    def test_it_finishes(script):
        assert result(script.train(tiny_args(script)))["eval_returns"] == [5, 5]

The scripts and their variants come from the table of benchmark.sync, so a new one is tested without an edit here.
"""

import contextlib
import functools
import importlib
import sys
from dataclasses import fields

import pytest
from helpers import SCRIPT, SMALL, as_flags

from benchmark.syncing.table import TABLE, read_table

SHARED = read_table(TABLE)
# ppo_continuous.py comes first, so it stands for the variants that it has.
NAMES = sorted(SHARED.scripts, key=lambda name: (name != SCRIPT.stem, name))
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


def variant_of(script, name):
    """Equal for two scripts if they have the same definition and the same subclasses of it. None if it has none."""
    if not hasattr(script, name):
        return None
    definition = getattr(script, name)
    subclasses = definition.__subclasses__() if isinstance(definition, type) else []
    first_sharer = next(
        other for other in NAMES if SHARED.shares(name, other, name_of(script)) or other == name_of(script)
    )
    return first_sharer, *sorted(subclass.__name__ for subclass in subclasses)


def one_per_variant(*names, where=lambda script: True):
    """The first script of each combination of variants of these definitions. `Run` brings `ReplayRun` with it."""
    for name in names:
        assert any(hasattr(script, name) for script in SCRIPTS), f"no script defines {name}"
    chosen = {}
    for script in filter(where, SCRIPTS):
        combination = tuple(variant_of(script, name) for name in names)
        if any(combination):
            chosen.setdefault(combination, script)
    assert chosen, f"no script that defines {names} meets the condition"
    return list(chosen.values())


def each(*names, where=lambda script: True, others=()):
    """Parametrise `script` over `one_per_variant`. `others` are marks, such as slow, for all but the first."""
    scripts = one_per_variant(*names, where=where)
    cases = [pytest.param(script, id=name_of(script), marks=others if i else ()) for i, script in enumerate(scripts)]
    return pytest.mark.parametrize("script", cases)


every_script = each("train")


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
        with contextlib.suppress(script.UsageError):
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
