"""What a tiny run of any script must have logged and saved, however often it was stopped on the way."""

from pathlib import Path

import pytest
from helpers import checkpoint, config, result, rows
from variants import BATCH


def updates_in(steps, args):
    """How many times the optimizer steps in the first `steps` environment steps."""
    if hasattr(args, "train_frequency"):
        return (steps - args.learning_starts) / args.train_frequency
    if hasattr(args, "replay_ratio"):
        return steps / BATCH * (1 + args.replay_ratio)
    return steps / BATCH * getattr(args, "update_epochs", 1) * getattr(args, "num_minibatches", 1)


def learning_rates(batches, args):
    """The rate in each row of the log. An off-policy script logs that of the row's last step."""
    first = args.policy_lr if hasattr(args, "policy_lr") else args.learning_rate
    decay = getattr(args, "lr_decay", getattr(args, "anneal_lr", 0))
    offset = BATCH - args.num_envs if hasattr(args, "train_frequency") else 0
    return [first * (1 - decay * (i * BATCH + offset) / (batches * BATCH)) for i in range(batches)]


def assert_one_unbroken_run(script, run, batches=4):
    """Each step was logged, counted and learned from once, and the schedule and the clocks never went back."""
    args, log, saved = script.Args(**config(run)["args"]), rows(run), checkpoint(run)
    assert [row["global_step"] for row in log] == [BATCH * (i + 1) for i in range(batches)]
    assert [row["charts/learning_rate"] for row in log] == pytest.approx(learning_rates(batches, args))
    for name in ("wall_time", "time/simulator", "time/inference", "time/update"):
        assert [row[name] for row in log] == sorted(row[name] for row in log)
    assert saved["optimizer"]["state"][0]["step"] == updates_in(batches * BATCH, args)
    [count] = [x for name, x in saved["agent"].items() if name.endswith("obs_norm.count")]
    assert count == result(run)["global_step"] == batches * BATCH


def files_in(run):
    return {path: path.read_bytes() for path in Path(run).rglob("*") if path.is_file()}
