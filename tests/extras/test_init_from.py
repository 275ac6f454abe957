"""--init-from: what a new run takes from its source, and which sources it refuses."""

import hashlib
import math
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from helpers import checkpoint, pixel_args, ppo, result, rows, toy_args, unfinished
from variants import NAMES, each, tiny_args

from algos import ppo_atari, sac_continuous, sac_her


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def first_checkpoint(script, args, monkeypatch):
    """What the run has saved before its first step."""
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(script.Envs, "__init__", lambda *_: 1 / 0)
        script.train(args)
    return checkpoint(args.run_dir)


@each("ppo_continuous", slow=[name for name in NAMES if name != "ppo_continuous"])
def test_a_run_starts_from_all_that_was_learned_and_resumes_without_its_source(script, monkeypatch):
    source = script.train(tiny_args(script, keep_every=64, total_timesteps=128, eval_episodes=0))
    before, file = contents(source), source / "checkpoints/64.pt"
    kept = torch.load(file, weights_only=True)
    args = tiny_args(script, init_from=file, run_dir=Path("run"), seed=2, env_kwargs={"length": 3}, total_timesteps=64)
    first = first_checkpoint(script, args, monkeypatch)
    assert first["progress"]["global_step"] == 0 and first["optimizer"]["state"] == {}
    for name in {"agent", "target"} & first.keys():
        torch.testing.assert_close(first[name], kept[name], rtol=0, atol=0)
    assert first.get("reward_unit") == kept.get("reward_unit")
    assert contents(source) == before

    shutil.rmtree(source)
    assert result(script.train(args))["eval_returns"] == [3, 3]
    origin = dict(path=str(file.absolute()), global_step=kept["progress"]["global_step"])
    assert script.load_config(Path("run"))["origin"] == origin | {"sha256": hashlib.sha256(before[file]).hexdigest()}


@each("ddpg_continuous", slow=["sac_continuous", "sac_her", "dqn_discrete", "dqn_atari"])
def test_the_warm_up_plays_the_loaded_policy(script, monkeypatch):
    """The source always takes its last action. At random, it would do so at most half the time."""
    source = script.train(tiny_args(script, total_timesteps=64, eval_episodes=0))
    saved = checkpoint(source)
    bias = next(x for name, x in saved["agent"].items() if name.endswith(("head.bias", "advantages.bias")))
    if discrete := "advantages.bias" in saved["agent"]:
        bias[-1] = 100
    else:
        bias[..., 0] = 100
    torch.save(saved, source / "checkpoint.pt")
    actions, step = [], script.Envs.step
    monkeypatch.setattr(script.Envs, "step", lambda envs, taken: actions.append(taken) or step(envs, taken))
    settings = dict(start_e=0.0, end_e=0.0) if discrete else {}
    script.train(
        tiny_args(script, init_from=source, learning_starts=64, total_timesteps=64, eval_episodes=0, **settings)
    )
    assert np.size(actions) == 64 and np.min(actions) > (len(bias) - 1.5 if discrete else 0.5)


@pytest.mark.parametrize("script", [sac_continuous, pytest.param(sac_her, marks=pytest.mark.slow)])
def test_a_fixed_temperature_is_the_new_runs(script):
    source = script.train(tiny_args(script, total_timesteps=64))
    run = script.train(tiny_args(script, total_timesteps=64, init_from=source, autotune=False, alpha=3.0))
    assert checkpoint(run)["agent"]["log_alpha"].item() == pytest.approx(math.log(3))


def test_observations_keep_the_origin_of_the_source(monkeypatch):
    monkeypatch.setattr(toy_envs.Steps, "observe", lambda self: np.array([5000.0 + self.t]))
    source = ppo.train(toy_args(total_timesteps=64))
    monkeypatch.setattr(toy_envs.Steps, "observe", lambda self: np.array([5002.0 + self.t]))
    run = ppo.train(toy_args(total_timesteps=64, init_from=source))
    assert checkpoint(run)["spaces"]["obs_origin"] == [5000] and checkpoint(run)["agent"]["obs_norm.count"] == 128


def test_other_spaces_and_networks_are_refused_and_leave_nothing(monkeypatch):
    source = ppo.train(toy_args(total_timesteps=64))

    def refusal(name="Steps-v0", init_from=source, **flags):
        with pytest.raises(ppo.UsageError) as error:
            ppo.train(toy_args(name, init_from=init_from, run_dir=Path("run"), **flags))
        assert not Path("run").exists()
        return str(error.value)

    assert "action_low=[10.0, -1.0]" in refusal("Target-v0")
    assert "agent.actor.0.weight was (64, 1), now (8, 1)" in refusal(hidden_size=8)
    assert "nowhere has no readable config.json" in refusal(init_from=Path("nowhere"))
    assert "there is no" in refusal(init_from=source / "checkpoints/5.pt")
    assert "there is no checkpoint" in refusal(init_from=ppo.train(toy_args(total_timesteps=64, save_model=False)))
    before = contents(source)
    with pytest.raises(ppo.UsageError, match="holds a different run: --init-from was None"):
        ppo.train(toy_args(total_timesteps=64, init_from=source, run_dir=source))
    assert contents(source) == before
    monkeypatch.setattr(torch.nn, "Tanh", torch.nn.ELU)
    assert "agent.actor.1 was Tanh, now ELU" in refusal()


@pytest.mark.slow
def test_weights_fitted_to_raw_pixels_are_not_given_standardised_ones():
    source = ppo_atari.train(pixel_args(ppo_atari, "Screen-v0", norm_pixels=False, total_timesteps=64, eval_episodes=0))
    with pytest.raises(ppo_atari.UsageError, match="--norm-pixels was False, now True"):
        ppo_atari.train(pixel_args(ppo_atari, "Screen-v0", init_from=source))


def test_an_unfinished_source_gives_its_latest_checkpoint(monkeypatch):
    source = unfinished(monkeypatch, toy_args(run_dir=Path("source")))
    with pytest.warns(UserWarning, match="source is unfinished"):
        run = ppo.train(toy_args(init_from=source, total_timesteps=64))
    assert ppo.load_config(run)["origin"]["global_step"] == 128 and rows(run)[0]["global_step"] == 64


class Sensors(gym.Env):
    """One step, paid for naming a side. `cue` tells which sensor shows it; the others are idle, or jitter."""

    def __init__(self, cue=0, jitter=0.0, discrete=False, named=False):
        self.cue, self.jitter, self.discrete, self.named = cue, jitter, discrete, named
        box = gym.spaces.Box(-9, 9, (17,))
        self.observation_space = gym.spaces.Dict(a=box, b=box, c=box) if named else box
        self.action_space = gym.spaces.Discrete(2) if discrete else gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, obs = self.np_random.integers(2), np.float32(3 + self.jitter * self.np_random.uniform(-1, 1, 17))
        obs[self.cue] = 2 * self.side - 1
        self.obs = dict(a=obs, b=obs[::-1].copy(), c=np.roll(obs, 5)) if self.named else obs
        return self.obs, {}

    def step(self, action):
        miss = action != self.side if self.discrete else abs(action[0] - (self.side - 0.5))
        return self.obs, -float(miss), True, False, {}


gym.register("Sensors-v0", entry_point=Sensors, disable_env_checker=True)


def test_sensors_that_wake_leave_the_return_alone_and_can_still_be_learned():
    def train(steps, **flags):
        return ppo.train(toy_args(env_id="Sensors-v0", total_timesteps=steps, eval_episodes=8, **flags))

    source = train(2000, learning_rate=0.01)
    awake = train(128, env_kwargs={"jitter": 0.001}, init_from=source, learning_rate=1e-4)
    assert result(source)["eval_return"] > -0.1 and result(awake)["eval_return"] > -0.1
    assert result(train(3000, env_kwargs={"cue": 7}, init_from=source, learning_rate=0.01))["eval_return"] > -0.2


FOR_VECTORS = [name for name in NAMES if "atari" not in name and name not in ("sac_her", "ppo_continuous")]


@each("ppo_continuous", slow=FOR_VECTORS)
def test_no_network_reads_an_idle_sensor_and_the_policy_acts_as_before(script, monkeypatch):
    """Of each 17 sensors, 16 are idle. A first layer may also read an action, or a memory of 8."""
    kwargs = {"discrete": "discrete" in script.__name__, "named": ".ppo" in script.__name__}
    flags = dict(env_id="Sensors-v0", env_kwargs=kwargs, eval_episodes=0)
    flags |= {"critic_only": ["a"]} if script.__name__.endswith((".ppo_continuous", "multimodal")) else {}
    flags |= {"memory_size": 8, "sequence_length": 8} if "multimodal" in script.__name__ else {}
    source = script.train(tiny_args(script, **flags))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(script.Run, "open_envs", lambda run, *_: (run.take_snapshot(), 1 / 0))
        script.train(tiny_args(script, **flags, init_from=source, run_dir=Path("run")))
    before, after = checkpoint(source), checkpoint("run")
    for name in {"agent", "target", "average"} & before.keys():
        for key, weight in after[name].items():
            reads_inputs = weight.ndim > 1 and weight.shape[1] in (17, 18, 34, 42, 51, 59)
            if reads_inputs:
                assert (weight == 0).transpose(0, 1).flatten(1).all(1).sum() == weight.shape[1] // 17 * 16, key
            else:
                assert torch.equal(weight, before[name][key]), key
    obs = Sensors(**kwargs).reset(seed=0)[0]
    assert script.load_policy("run")(obs, True) == pytest.approx(script.load_policy(source)(obs, True), abs=1e-6)
