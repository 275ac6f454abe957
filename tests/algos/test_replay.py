"""What the off-policy scripts share: the schedule, the replay buffer on disk, and resuming with it."""

import functools
import shutil
import signal
import tempfile
import types
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import checkpoint, replay_args, result, rows, same_weights
from hypothesis import given, strategies as st

from algos import ddpg_continuous as ddpg, dqn_atari as dqn, sac_continuous as sac, sac_her as her

TASKS = {sac: "Offset-v0", ddpg: "Offset-v0", her: "Line-v0", dqn: "Screen-v0"}
every = pytest.mark.parametrize("script", TASKS, ids=["sac", "ddpg", "her", "dqn"])
COLUMNS = dict(number=((), np.int64))


def toy(script, **overrides):
    return replay_args(script, TASKS[script], **overrides)


@given(st.lists(st.integers(0, 70), max_size=30), st.integers(0, 100), st.sampled_from([0.1, 0.25, 1, 3, 32]))
def test_updates_follow_the_steps_however_they_arrive(strides, start, frequency):
    args, steps = sac.Args(learning_starts=start, train_frequency=frequency), np.cumsum([0, *strides]).tolist()
    numbers = [number for before, after in pairwise(steps) for number in sac.updates_due(before, after, args)]
    assert numbers == [*range(1, 1 + max(0, round(steps[-1] - start) * 20 // round(frequency * 20)))]


@pytest.mark.parametrize("num_envs", [1, 3, 7])
def test_a_period_does_not_depend_on_divisibility(num_envs):
    args = dqn.Args(learning_starts=100, train_frequency=4.0)
    updates = [n for step in range(0, 5100, num_envs) for n in dqn.updates_due(step, step + num_envs, args)]
    assert sum(dqn.is_due(501, number, args) for number in updates) == 10


@every
@pytest.mark.parametrize("num_envs", [pytest.param(1, marks=pytest.mark.slow), 7])
def test_the_number_of_updates_is_set_by_the_steps_alone(script, num_envs):
    run = script.train(toy(script, num_envs=num_envs, total_timesteps=224, train_frequency=8.0, eval_episodes=0))
    assert result(run)["global_step"] == 224
    assert checkpoint(run)["optimizer"]["state"][0]["step"] == (224 - 32) / 8


def numbered(replay, count):
    replay.add({"number": np.arange(replay.count, replay.count + count)})


def held(replay):
    return replay.get(np.arange(replay.first, replay.count))["number"].tolist()


@given(st.lists(st.integers(0, 25), max_size=6))
def test_the_ring_holds_the_newest_rows(sizes):
    replay = sac.Replay(17, COLUMNS)
    for size in sizes:
        numbered(replay, size)
    assert held(replay) == [*range(sum(sizes))][-17:]


def test_a_row_with_other_columns_is_not_stored():
    replay = sac.Replay(17, COLUMNS)
    with pytest.raises(AssertionError, match="extra"):
        replay.add({"number": np.arange(2), "extra": np.arange(2)})
    assert len(replay) == 0


def restart(folder, ids):
    """A ring as a run restores it from a checkpoint with these ids, and a function that tells it of an event."""
    replay = sac.Replay(17, COLUMNS)
    replay.load_state_dict(ids)
    run = types.SimpleNamespace(args=sac.Args, state={"steps": replay}, path=folder, global_step=0, total_steps=1)
    run.listeners = defaultdict(list)
    sac.ReplayFiles(run, "steps")
    sac.Run.tell(run, "start")
    return replay, functools.partial(sac.Run.tell, run)


@given(st.lists(st.tuples(st.integers(0, 25), st.integers(0, 25), st.sampled_from("dfsk")), min_size=1, max_size=6))
def test_the_disk_always_matches_the_last_checkpoint(saves):
    """Rows are added before a snapshot and between it and its save.

    Then the process dies before the checkpoint (d), fails to write it twice (f), stops after it (s) or keeps going (k).
    """
    with tempfile.TemporaryDirectory() as name:
        replay, tell = restart(Path(name), saved := dict(first=0, count=0))
        for before, after, fate in saves:
            numbered(replay, before)
            snapshot = {"steps": replay.state_dict()}
            numbered(replay, after)
            for _ in range(1 + (fate == "f")):
                tell("save", snapshot)
            if fate in "sk":
                saved = snapshot["steps"]
                assert saved["first"] <= replay.first
            if fate == "k":
                tell("batch", {})
            else:
                replay, tell = restart(Path(name), saved)
                assert held(replay) == [*range(saved["first"], saved["count"])]
        assert held(restart(Path(name), saved)[0]) == [*range(saved["first"], saved["count"])]


def test_rows_are_written_once_and_old_pieces_go(monkeypatch, tmp_path):
    monkeypatch.setattr(sac.ReplayFiles, "PIECE_BYTES", 5 * 8)
    (replay, tell), seen = restart(tmp_path, dict(first=0, count=0)), {}
    for _ in range(10):
        numbered(replay, 7)
        tell("save", {"steps": replay.state_dict()})
        tell("result", {})
        pieces = {tuple(map(int, x.stem.split("-"))): x.stat().st_mtime_ns for x in tmp_path.glob("replay/steps/*")}
        assert all(seen.setdefault(ids, time) == time for ids, time in pieces.items())
    assert sum(end - start for start, end in seen) == 70 and max(end - start for start, end in seen) == 5
    assert sorted(pieces) == [(49, 54), (54, 56), (56, 61), (61, 63), (63, 68), (68, 70)]


def stop_at(step, script, args, monkeypatch, how=lambda: signal.raise_signal(signal.SIGTERM), error=SystemExit):
    """Stop a few steps after a row of the log, so that the replay buffers are ahead of the checkpoint. Return them."""
    made, init, take_step = [], script.Replay.__init__, script.Envs.step
    steps = iter(range(0, 10**6, args.num_envs))
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(script.Replay, "__init__", lambda *inputs: made.append(inputs[0]) or init(*inputs))
        patch.setattr(script.Envs, "step", lambda *inputs: (next(steps) == step and how()) or take_step(*inputs))
        script.train(args)
    return made


@every
@pytest.mark.parametrize("crash", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["signal", "crash"])
def test_a_resumed_run_goes_on_with_its_replay(script, crash, monkeypatch):
    args = toy(script, run_dir=Path("run"), checkpoint_seconds=0 if crash else 60, eval_episodes=0)
    before = stop_at(144, script, args, monkeypatch, *[lambda: 1 / 0, ZeroDivisionError] * crash)
    after = stop_at(0, script, args, monkeypatch)
    for old, new in zip(before, after, strict=True):
        ids = np.arange(100)
        assert 100 < len(new) < len(old) + 8
        np.testing.assert_equal(new.get(ids), old.get(ids))
    assert [row["global_step"] for row in rows(script.train(args))] == [*range(32, 257, 32)]
    assert checkpoint("run")["optimizer"]["state"][0]["step"] == (256 - 32) / 4  # no second wait for learning to start


@pytest.mark.parametrize("damage", ["missing", "truncated"])
def test_a_damaged_replay_is_named_and_the_run_is_kept(damage, monkeypatch):
    args = toy(sac, run_dir=Path("run"))
    stop_at(144, sac, args, monkeypatch)
    shutil.copytree("run/replay", "copy")
    [piece] = Path("run/replay/steps").iterdir()
    piece.unlink() if damage == "missing" else piece.write_bytes(piece.read_bytes()[:500])
    with pytest.raises(sac.RunError, match="replay/steps is damaged"):
        sac.train(args)
    shutil.copytree("copy", "run/replay", dirs_exist_ok=True)
    assert result(sac.train(args))["global_step"] == 256


@every
def test_a_replay_that_cannot_fit_is_refused_before_anything_is_written(script, monkeypatch):
    with pytest.raises(script.UsageError, match=r"GB of memory.*Lower --buffer-size"):
        script.train(toy(script, buffer_size=10**13))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=100))
    with pytest.raises(script.UsageError, match="GB of disk"):
        script.train(toy(script))
    assert not Path("runs").exists()
    assert not (script.train(toy(script, save_model=False, total_timesteps=1)) / "replay").exists()


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/slurm/job_7/step_0", {"slurm/job_7/memory.max": 4000, "slurm/job_7/step_0/memory.max": "max"}, 4000),
        ("0::/a/b", {"memory.max": 900, "a/b/memory.max": 2000, "c/memory.max": 1}, 900),
        ("5:cpu,cpuacct:/x\n4:memory:/slurm/job_7\n0::/", {"memory/slurm/job_7/memory.limit_in_bytes": 300}, 300),
        ("4:memory:/docker/unmounted", {"memory/memory.limit_in_bytes": 500}, 500),
        ("0::/", {"memory.max": "max"}, np.inf),
    ],
    ids=["v2-job", "v2-parent", "v1-job", "v1-container", "none"],
)
def test_the_memory_limit_is_the_lowest_above_the_process(groups, files, expected, tmp_path, monkeypatch):
    """The machine has 10,000 bytes free, and the process uses 100."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=10_000))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: types.SimpleNamespace(rss=100))
    tree = {f"sys/fs/cgroup/{name}": limit for name, limit in files.items()} | {"proc/self/cgroup": groups}
    for name, content in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert sac.free_memory(tmp_path) == min(expected - 100, 10_000)


@every
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (dict(buffer_size=10**9), r"GB of memory, and 4\.0 GB is free"),
        (dict(batch_size=10**6), r"an update needs .* Lower --batch-size"),
        (dict(train_frequency=1e-9), r"--train-frequency.* 0.001"),
    ],
    ids=["buffer", "batch", "frequency"],
)
def test_what_a_job_of_4_gb_could_never_do_is_refused_at_once(script, flags, message, monkeypatch):
    monkeypatch.setattr(script, "free_memory", lambda: 4e9)
    width = {} if script is dqn else dict(hidden_size=256)
    with pytest.raises(script.UsageError, match=message):
        script.train(toy(script, **flags, **width))
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("script", "flags", "unused"),
    [
        (ddpg, dict(policy_noise=0.1, noise_clip=0.1), ["--policy-noise", "--noise-clip"]),
        (ddpg, dict(td3=True, policy_noise=0.1, noise_clip=0.1), []),
        (ddpg, dict(td3=True, policy_noise=0.0, noise_clip=0.1), ["--noise-clip"]),
        (sac, dict(autotune=False, target_entropy=-2.0, policy_frequency=8.0), ["--target-entropy"]),
        (sac, dict(target_network_frequency=2.0), ["--target-network-frequency"]),
        (her, dict(autotune=False, target_entropy=-2.0), ["--target-entropy"]),
        (dqn, dict(priority_alpha=0.0, priority_beta=0.5), ["--priority-beta"]),
        (dqn, dict(epsilon=0.0, epsilon_spread=1.0), ["--epsilon-spread"]),
    ],
)
def test_a_flag_without_effect_gets_one_line(script, flags, unused, recwarn):
    script.train(toy(script, total_timesteps=1, eval_episodes=0, **flags))
    lines = [str(warning.message) for warning in recwarn]
    assert [line.split()[0] for line in lines if "has no effect" in line] == unused


def test_a_budget_that_ends_before_the_first_update_or_the_actors_says_so(capsys):
    ddpg.train(toy(ddpg, total_timesteps=64, train_frequency=100.0, critic_warm_up=32, eval_episodes=0))
    printed = capsys.readouterr().out
    assert "within --train-frequency 100" in printed and "within --critic-warm-up 32" in printed


def test_a_budget_that_ends_before_learning_says_so(capsys):
    assert result(sac.train(toy(sac, total_timesteps=10)))["global_step"] == 32
    assert "Nothing will be learned" in capsys.readouterr().out


@pytest.mark.slow
@every
def test_a_seed_fixes_the_weights(script):
    first, again, other = (script.train(toy(script, seed=seed, total_timesteps=96)) for seed in (1, 1, 2))
    assert same_weights(first, again) and not same_weights(first, other)
