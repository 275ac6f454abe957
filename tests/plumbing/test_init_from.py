"""--init-from: what a new run takes from its source, and which sources it refuses."""

import hashlib
import math
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
import toy_envs
from helpers import ROOT, checkpoint, pixel_args, ppo, result, rows, toy_args, unfinished
from variants import each, has_flag, name_of, tiny_args

from algos import ppo_atari, sac_continuous, sac_her

pytestmark = pytest.mark.filterwarnings("ignore:Another version of this script")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def first_checkpoint(script, args, monkeypatch):
    """What the run has saved before its first step."""
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(script.Envs, "__init__", lambda *_: 1 / 0)
        script.train(args)
    return checkpoint(args.run_dir)


@each("train", others=pytest.mark.slow)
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


@each("train", where=lambda script: has_flag(script, "learning_starts"), others=pytest.mark.slow)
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

    assert "action_low was [-1.0], and is now [10.0, -1.0]" in refusal("Target-v0")
    assert "agent.actor.0.weight was (64, 1), now (8, 1)" in refusal(hidden_size=8)
    assert "nowhere has no readable config.json" in refusal(init_from=Path("nowhere"))
    assert "there is no" in refusal(init_from=source / "checkpoints/5.pt")
    assert "has no checkpoint.pt" in refusal(init_from=ppo.train(toy_args(total_timesteps=64, save_model=False)))
    before = contents(source)
    with pytest.raises(ppo.UsageError, match="holds a different run: --init-from was None"):
        ppo.train(toy_args(total_timesteps=64, init_from=source, run_dir=source))
    assert contents(source) == before
    monkeypatch.setattr(torch.nn, "SiLU", torch.nn.ELU)
    assert "agent.actor.2 was SiLU, now ELU" in refusal()


def test_weights_fitted_to_raw_pixels_are_not_given_standardised_ones():
    source = ppo_atari.train(pixel_args(ppo_atari, "Screen-v0", norm_pixels=False, total_timesteps=64, eval_episodes=0))
    with pytest.raises(ppo_atari.UsageError, match="--norm-pixels was False, now True"):
        ppo_atari.train(pixel_args(ppo_atari, "Screen-v0", init_from=source))


def test_an_unfinished_source_gives_its_latest_checkpoint(monkeypatch):
    source = unfinished(monkeypatch, toy_args(run_dir=Path("source")))
    with pytest.warns(UserWarning, match="source is unfinished"):
        run = ppo.train(toy_args(init_from=source, total_timesteps=64))
    assert ppo.load_config(run)["origin"]["global_step"] == 128 and rows(run)[0]["global_step"] == 64


NEWER_THAN_THE_RELEASE = {"acer_continuous", "acktr_continuous", "dqn_discrete", "ppo_multimodal"}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(ROOT / "tests/repo/releases/35cbc67.tar.xz") as tar:
        tar.extractall(folder, filter="data")
    yield folder / "finished"
    shutil.rmtree(folder)


@pytest.mark.slow
@pytest.mark.xdist_group("released sources")
@each("train", where=lambda script: name_of(script) not in NEWER_THAN_THE_RELEASE)
def test_a_released_run_is_a_source(script, released, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests/repo/releases")
    source = released / Path(script.__file__).stem
    flags = script.load_config(source)["args"] | dict(init_from=source, run_dir=Path("run"))
    if has_flag(script, "tanh_actor"):  # its default network is another one, and the source's must replace it
        del flags["hidden_size"]
    args = script.Args(**flags)
    monkeypatch.setattr(script.Run, "timer", lambda *_: 1 / 0)
    first = first_checkpoint(script, args, monkeypatch)
    torch.testing.assert_close(first["agent"], checkpoint(source)["agent"], rtol=0, atol=0)
    if has_flag(script, "learning_starts"):  # their values are in the task's own units
        assert first["reward_unit"]["size"] == 1
