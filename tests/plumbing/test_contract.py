"""What depends on each script's own `train`, `Args` and `load_policy`, on every script."""

import copy
import re
import shutil
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import checkpoint, config, result, rows, same_weights, unfinished
from variants import SCRIPTS, each, every_script, failure, has_flag, name_of, tiny_args, tiny_flags
from whole_runs import assert_one_unbroken_run, files_in


@pytest.fixture(scope="module")
def finished_runs():
    return {}


@pytest.fixture
def run(script, finished_runs, tmp_path_factory):
    """A finished tiny run, trained once for each script. A test gets its own copy, so this also moves the run."""
    if script not in finished_runs:
        finished_runs[script] = script.train(tiny_args(script, run_dir=tmp_path_factory.mktemp(name_of(script))))
    return shutil.copytree(finished_runs[script], Path("run"))


@every_script
def test_directory_follows_the_contract(script, run):
    saved = config(run)
    assert (saved["format"], saved["backend"], saved["device"], saved["threads"]) == (2, "gymnasium", "cpu", 1)
    assert (saved["args"]["seed"], saved["args"]["num_envs"], saved["args"]["total_timesteps"]) == (1, 4, 256)
    assert saved["versions"]["torch"] == torch.__version__
    assert (run / "script.py").read_bytes() == Path(script.__file__).read_bytes()
    files = {"config.json", "script.py", "metrics.jsonl", "checkpoint.pt", "result.json"}
    assert {path.name for path in run.glob("[!.]*")} == files | (
        {"replay"} if has_flag(script, "buffer_size") else set()
    )
    last = rows(run)[-1]
    scores = dict(train_return=5, eval_return=5, eval_returns=[5, 5], eval_cut=0)
    assert result(run) == dict(global_step=256, wall_time=last["wall_time"], **scores)
    assert last["charts/SPS"] == pytest.approx(256 / last["wall_time"])
    assert_one_unbroken_run(script, run)


@every_script
def test_every_episode_is_logged(script, run):
    """Four environments take 64 steps each, or 256 between them if the script is asynchronous."""
    log = [row for row in rows(run) if "charts/episodes" in row]
    most = 256 // 5 if script.TRAITS.get("asynchronous") else 48
    assert 48 <= sum(row["charts/episodes"] for row in log) <= most
    for row in log:
        assert [row[f"charts/{name}"] for name in ("episodic_return", "episodic_length", "average_reward")] == [5, 5, 1]
    assert all(log[-1][f"time/{name}"] > 0 for name in ("simulator", "inference", "update"))


@every_script
def test_finished_run_is_left_alone(script, run, capsys):
    before = files_in(run)
    assert script.train(tiny_args(script, run_dir=run)) == run
    assert "already finished" in capsys.readouterr().out
    assert files_in(run) == before


@each("ppo_continuous", "sac_continuous", "ga3c_atari")
def test_a_budget_below_one_batch_trains_one(script, capsys):
    run = script.train(tiny_args(script, total_timesteps=10, eval_episodes=0))
    assert (result(run)["global_step"], result(run)["eval_returns"]) == (64, [])
    assert "steps 0 to 64, in whole batches" in capsys.readouterr().out


@each(slow=[name_of(script) for script in SCRIPTS if not script.TRAITS.get("asynchronous")])
def test_a_seed_fixes_the_weights(script, run):
    again, other = (script.train(tiny_args(script, seed=seed, eval_episodes=0)) for seed in (1, 2))
    assert same_weights(run, again) and not same_weights(run, other)


@every_script
def test_resuming_restores_the_state_and_goes_on_learning(script, monkeypatch, capsys):
    args, start, restored = tiny_args(script, run_dir=Path("run")), script.Run.start, {}
    saved, before = checkpoint(unfinished(monkeypatch, args, script=script)), rows("run")
    assert "Stopped. To resume, run the same command with --run-dir run" in capsys.readouterr().err
    assert saved["progress"]["global_step"] == 128 and not Path("run/result.json").exists()
    with Path("run/metrics.jsonl").open("a") as log:
        log.write('{"global_step": 192, "half a li')

    def spy(run):
        goes_on = start(run)
        restored.update({name: copy.deepcopy(item.state_dict()) for name, item in run.state.items()})
        return goes_on

    monkeypatch.setattr(script.Run, "start", spy)
    assert_one_unbroken_run(script, script.train(args))
    assert rows("run")[:2] == before and "steps 128 to 256" in capsys.readouterr().out
    torch.testing.assert_close(restored["agent"], saved["agent"], atol=0, rtol=0)
    torch.testing.assert_close(restored["optimizer"]["state"], saved["optimizer"]["state"], atol=0, rtol=0)
    final, weights = checkpoint("run")["agent"], [name for name in saved["agent"] if name.endswith("weight")]
    assert any(not torch.equal(final[name], saved["agent"][name]) for name in weights)


@every_script
def test_a_run_that_stopped_after_its_last_step_only_evaluates(script, run):
    outcome, log, weights = result(run), rows(run), checkpoint(run)["agent"]
    (run / "result.json").unlink()
    script.train(tiny_args(script, run_dir=run))
    assert (result(run), rows(run)) == (outcome, log)
    torch.testing.assert_close(checkpoint(run)["agent"], weights, atol=0, rtol=0)


@every_script
def test_the_policy_maps_raw_observations_to_allowed_actions(script, run):
    env = gym.make(tiny_args(script).env_id)
    (run / "script.py").write_text("raise AssertionError('the stored source must not run')")
    count = 600  # DQN's policy takes another action once in 200 times
    batch = gym.vector.utils.create_empty_array(env.observation_space, count)
    obs = gym.vector.utils.concatenate(env.observation_space, [env.reset()[0]] * count, batch)
    script.seed_globals(0)
    best, sampled = (
        script.load_policy(run, deterministic)(obs, np.ones(count, bool)) for deterministic in (True, False)
    )
    for actions in (best, sampled):
        assert isinstance(actions, np.ndarray) and actions.shape == (count, *env.action_space.shape)
        assert all(map(env.action_space.contains, actions))
    assert np.ptp(best) < 1e-6 and np.ptp(sampled) > 0.1
    with warnings.catch_warnings(action="error"):
        policy = script.load_policy(run)
    action = policy(env.reset()[0], episode_start=True)
    assert env.action_space.contains(action) and action == pytest.approx(best[0], abs=1e-5)
    with pytest.raises(ValueError, match=r"observation|expected"):
        policy(np.zeros((3, 2, 2)), np.ones(3, bool))


@every_script
def test_evaluate_takes_a_count_and_other_env_kwargs(script, run):
    before = files_in(run)
    assert script.evaluate(str(run), episodes=3) == [5, 5, 5]
    assert script.evaluate(run, episodes=2, seed=7, deterministic=False, env_kwargs=dict(length=3)) == [3, 3]
    assert files_in(run) == before


def assert_stops_at(fault, script):
    """The toy breaks in the second batch."""
    args = tiny_args(script, "faulty", env_kwargs=dict(fault=fault), run_dir=Path("run"), checkpoint_seconds=0)
    with pytest.raises(script.RunError, match=f"non-finite {fault} in environment 0. Look for NaN"):
        script.train(args)
    assert not Path("run/result.json").exists()
    if not script.TRAITS.get("asynchronous"):  # there the environments run ahead of the learner
        assert checkpoint("run")["progress"]["global_step"] == 64


@each("ppo_continuous", "appo_atari", "ga3c_atari")
def test_a_non_finite_reward_stops_the_run(script):
    assert_stops_at("reward", script)


@each("ppo_continuous", "ppo_discrete", "ppo_multimodal", "sac_her")
def test_a_non_finite_observation_stops_the_run(script):
    assert_stops_at("observation", script)


@every_script
def test_divergence_stops_the_run_without_a_traceback(script, monkeypatch, capsys):
    rates = {name: 1e30 for name in ("learning_rate", "q_lr", "policy_lr") if has_flag(script, name)}
    if has_flag(script, "critic_kl"):  # a trust region would hold any rate in check
        rates |= dict(desired_kl=1e60, critic_kl=1e60)
    status, message = failure(script, tiny_flags(script, **rates), monkeypatch, capsys)
    assert status == 1 and re.search("error: non-finite (loss|action)", message) and "Traceback" not in message
    assert not Path("run/result.json").exists()
