"""Train small runs with a release's scripts, and note how that release's policies act and score."""

import contextlib
import csv
import importlib
import itertools
import os
import shlex
import shutil
import signal
import tempfile
from pathlib import Path
from unittest import mock

import envpool
import gymnasium as gym
import numpy as np
import release_envs
import torch
from stored_releases import flatten, play, run_command, sampled_spread

TOTAL_STEPS, EPISODES = 1536, 4
TRACE_STEPS, DRAWN_ROWS, KEPT_ROWS = 4, 512, 24
EVERY_RUN = f"--total-timesteps {TOTAL_STEPS} --num-envs 4 --eval-episodes {EPISODES} --num-threads 1 --no-cuda"
SMALL = "--hidden-size 8 --num-steps 32 --learning-rate 0.02"
PIXELS = "--preset cpu --no-mixed-precision"
PPO_PIXELS = f"{PIXELS} --num-steps 32 --num-minibatches 2 --update-epochs 2 --gamma 0.5 --learning-rate 0.005"
REPLAY = "--buffer-size 512 --learning-starts 128 --batch-size 64 --train-frequency 8"
SAC = f"{REPLAY} --hidden-size 8 --no-mixed-precision --q-lr 0.01 --policy-lr 0.01 --policy-frequency 8"
DDPG = f"{REPLAY} --hidden-size 8 --no-mixed-precision --learning-rate 0.005 --critic-warm-up 60 --gamma 0.5"
DQN = f"{REPLAY} {PIXELS} --train-frequency 32 --n-step 1 --gamma 0.5 --learning-rate 0.003"
GA3C = f"{PIXELS} --num-steps 5 --min-batch-size 40 --queue-size 1 --gamma 0.5 --learning-rate 0.003"
TEAM = """--env-id benchmark.adapters:PettingZoo-v0 --env-kwargs '{"make": "release_envs:Team"}'"""
ROWS = """--env-id benchmark.adapters:Batched-v0 --env-kwargs '{"make": "release_envs:Rows"}'"""
BRIEF = """--env-kwargs '{"max_episode_steps": 5}'"""
# Each run's environment, and its flags. These may name another environment with the same spaces.
RUNS = {
    "ppo_continuous": ("ReleaseSteer-v0", f"{SMALL} --keep-every 768"),
    "ppo_continuous-dict": ("ReleasePanel-v0", f"{SMALL} --tanh-actor"),
    "ppo_continuous-nested": ("ReleaseNested-v0", SMALL),
    "ppo_continuous-critic_only": ("ReleaseNested-v0", f"{SMALL} --critic-only 1.pair --keep-every 768"),
    "ppo_continuous-batched": ("ReleaseSteer-v0", f"{SMALL} {ROWS}"),
    "ppo_continuous-metaworld": ("MetaWorld/Reach-v3", f"{SMALL} {BRIEF}"),
    "ppo_discrete": ("ReleaseChoose-v0", SMALL),
    "ppo_discrete-masks": ("ReleaseMasked-v0", SMALL),
    "ppo_discrete-muon": ("ReleaseCell-v0", f"{SMALL} --muon --desired-kl 0.05"),
    "ppo_discrete-unread_mask": ("ReleaseHinted-v0", SMALL),
    "ppo_discrete-2048": ("Play2048-v1", f"{SMALL} {BRIEF}"),
    "ppo_discrete-pettingzoo": ("ReleaseChoose-v0", f"{SMALL} {TEAM}"),
    "ppo_multimodal": ("ReleaseRover-v0", f"{SMALL} --no-mixed-precision --critic-only aside --learning-rate 0.005"),
    "ppo_multimodal-memory": ("ReleaseMasked-v0", f"{SMALL} --memory-size 8"),
    "a2c_continuous": ("ReleaseSteer-v0", SMALL),
    "acer_continuous": ("ReleaseSteer-v0", f"{SMALL} --buffer-size 512 --replay-ratio 2"),
    "acktr_continuous": ("ReleaseSteer-v0", f"{SMALL} --learning-rate 0.5"),
    "avg_ppo_continuous": ("ReleaseSteer-v0", SMALL),
    "avg_ppo_continuous-critic_only": ("ReleasePanel-v0", f"{SMALL} --critic-only switch"),
    "ddpg_continuous": ("ReleaseSteer-v0", f"{DDPG} --learning-rate 0.002 --hidden-size 16"),
    "ddpg_continuous-td3": ("ReleaseNested-v0", f"{DDPG} --td3"),
    "sac_continuous": ("ReleaseSteer-v0", f"{SAC} --keep-every 768"),
    "sac_continuous-dict": ("ReleasePanel-v0", SAC),
    "sac_her": ("ReleaseAim-v0", SAC),
    "sac_her-far": ("ReleaseFarAim-v0", SAC),
    "dqn_discrete": ("ReleaseChoose-v0", f"{REPLAY} --hidden-size 8 --n-step 1 --gamma 0.5 --learning-rate 0.01"),
    "dqn_atari": ("ReleaseScreen-v0", DQN),
    "ppo_atari": ("ReleaseScreen-v0", PPO_PIXELS),
    "ppo_atari_lstm": ("ReleaseScreen-v0", f"{PPO_PIXELS} --memory-size 128 --sequence-length 8"),
    "ppo_atari_multigpu": ("ReleaseScreen-v0", PPO_PIXELS),
    "appo_atari": ("ReleaseScreen-v0", PPO_PIXELS),
    "ga3c_atari": ("ReleaseScreen-v0", GA3C),
}
ALSO_UNFINISHED = ["ppo_continuous-batched", "ppo_discrete-pettingzoo"]  # beside each run that is named SCRIPT


def initial_weights():
    """The smallest image network has 400,000 weights, which with Adam's moments would take 5 MB a run.

    So a large layer starts as a repeating random pattern and gets a zero gradient. Its period is a prime, so that
    a transposed or shifted layer is still another layer. Biases, small layers and normalisers learn as usual.
    Biases and gains start away from 0 and 1, so that losing them shows even after so little training.
    """
    orthogonal = torch.nn.init.orthogonal_

    def initialise(weight, gain=1):
        if weight.numel() < 4000:
            return orthogonal(weight, gain)
        pattern = np.random.default_rng(0).normal(0, gain / weight[0].numel() ** 0.5, 2003)
        weight.data.copy_(torch.from_numpy(np.resize(pattern, weight.shape)))
        weight.register_hook(torch.zeros_like)
        return weight

    def initialise_lstm(weight, *_):
        return initialise(weight, gain=2) if weight.dim() > 1 else torch.nn.init.normal_(weight, 0, 0.5)

    return mock.patch.multiple(
        torch.nn.init,
        orthogonal_=initialise,
        uniform_=initialise_lstm,
        zeros_=lambda bias: torch.nn.init.normal_(bias, 0, 0.1),
        ones_=lambda gain: torch.nn.init.normal_(gain, 1, 0.2),
    )


def signal_after(steps):
    step, count = release_envs.Steer.step, itertools.count()

    def step_and_signal(env, action):
        if next(count) == steps:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(env, action)

    return mock.patch.object(release_envs.Steer, "step", step_and_signal)


def draw_trace(env_id):
    """Observations for several steps, with episodes that start in the middle of some rows."""
    if ":" in env_id:
        with contextlib.closing(gym.make_vec(env_id, DRAWN_ROWS)) as envs:
            steps = [flatten(envs.reset(seed=DRAWN_ROWS * step)[0]) for step in range(TRACE_STEPS)]
    else:
        pool = envpool.make_gymnasium(env_id, num_envs=KEPT_ROWS, num_threads=1)
        steps = [flatten(pool.reset()[0]) for _ in range(TRACE_STEPS)]
    trace = {name: np.stack([obs[name] for obs in steps]) for name in steps[0]}
    starts = np.random.default_rng(0).random(next(iter(trace.values())).shape[:2]) < 0.3
    starts[0] = True
    return {"starts": starts} | trace


def blurred_copies(run_dir, scratch, error):
    """Copies of a run in which each weight is off by about this relative error."""
    copies = []
    for seed in range(3):
        copy = shutil.copytree(run_dir, Path(scratch, f"{error}-{seed}"))
        checkpoint, generator = torch.load(copy / "checkpoint.pt"), torch.Generator().manual_seed(seed)
        for name, weight in checkpoint["agent"].items():
            if weight.is_floating_point() and "_norm." not in name:
                weight.mul_(1 + error * torch.randn(weight.shape, generator=generator))
        torch.save(checkpoint, copy / "checkpoint.pt")
        copies.append(copy)
    return copies


def telling_rows(script, run_dir, trace, rounded, damaged):
    """An argmax hides small changes. So prefer the rows whose actions depend on the memory or change in the `damaged`
    copies. Leave out those that change even in the `rounded` copies, since another CPU might break such a tie.
    """

    def changes(folder, starts=trace["starts"]):
        different = play(script.load_policy(folder), trace | {"starts": starts}) != trace["actions"]
        return different.reshape(*starts.shape, -1).any((0, 2))

    clear = ~np.any([changes(copy) for copy in rounded], 0)
    sensitive = np.any([changes(copy) for copy in damaged], 0)
    needs_memory = changes(run_dir, np.ones_like(trace["starts"]))
    needs_starts = changes(run_dir, np.zeros_like(trace["starts"]))
    assert (clear & needs_memory).any() == (clear & needs_starts).any() == run_dir.name.endswith(("lstm", "memory"))
    kinds = needs_memory, needs_starts, sensitive, clear
    return np.unique(np.concatenate([np.flatnonzero(clear & kind)[:KEPT_ROWS] for kind in kinds]))


def observe_policy(script, run_dir, env_id):
    """The policy's trace, and its scores for a seed. Neither holds a discrete action that was nearly a tie."""
    trace, notes, seed = draw_trace(env_id), {}, 0
    trace["actions"] = play(script.load_policy(run_dir), trace)
    if trace["actions"].dtype.kind == "f":
        assert trace["actions"].std((0, 1)).min() > (0.02 if ":" in env_id else 0), (
            f"the actions of {run_dir} hardly vary"
        )
        rows = np.arange(KEPT_ROWS)
        torch.manual_seed(0)
        notes["sampled_spread"] = sampled_spread(script.load_policy(run_dir, False), trace).tolist()
    else:
        with tempfile.TemporaryDirectory() as scratch:
            rounded, damaged = blurred_copies(run_dir, scratch, 1e-3), blurred_copies(run_dir, scratch, 0.05)
            rows = telling_rows(script, run_dir, trace, rounded, damaged)
            while len({tuple(script.evaluate(x, episodes=EPISODES, seed=seed)) for x in [run_dir, *rounded]}) > 1:
                seed += 1
        counts = np.unique(trace["actions"][:, rows], return_counts=True)[1]
        assert counts.max() < 0.9 * counts.sum(), f"the actions of {run_dir} hardly vary: {counts}"
    notes |= {"eval_seed": seed, "eval_returns": script.evaluate(run_dir, episodes=EPISODES, seed=seed)}
    return {name: array[:, rows] for name, array in trace.items()}, notes


def record_run(name, seed):
    """Adds to finished/, unfinished/ and traces/ in the working directory, and returns the notes on the run."""
    (env_id, flags), script_name = RUNS[name], name.partition("-")[0]
    env_id = f"release_envs:{env_id}" if env_id.startswith("Release") else env_id
    script, run_dir = importlib.import_module(f"algos.{script_name}"), Path("finished", name)
    words = shlex.split(f"--env-id {env_id} --seed {seed} {EVERY_RUN} {flags}")
    with initial_weights():
        if unfinished := name == script_name or name in ALSO_UNFINISHED:
            with signal_after(TOTAL_STEPS * 3 // 4):
                assert run_command(Path(script.__file__), *words, "--run-dir", run_dir) == 128 + signal.SIGTERM
            shutil.copytree(run_dir, Path("unfinished", name))
        assert run_command(Path(script.__file__), *words, "--run-dir", run_dir) == 0
    trace, notes = observe_policy(script, run_dir, env_id)
    for kept in run_dir.glob("checkpoints/*.pt"):
        trace[f"kept.{kept.stem}"] = play(script.load_policy(kept), trace)
    Path("traces").mkdir(exist_ok=True)
    np.savez(f"traces/{name}.npz", **trace)
    return {"script": script_name, "seed": seed, "words": words, "unfinished": unfinished} | notes


def record_runs():
    runs = {name: record_run(name, seed) for seed, name in enumerate(RUNS, 1)}  # a report tells them apart by seed
    with tempfile.TemporaryDirectory() as scratch:
        assert run_command("benchmark.report", "finished", "--out-dir", scratch) == 0
        rows = {int(row["seed"]): row for row in csv.DictReader(Path(scratch, "seeds.csv").read_text().splitlines())}
    for run in runs.values():
        run["report"] = {name: float(rows[run["seed"]][name]) for name in ("steps", "train_return", "eval_return")}
    return runs
