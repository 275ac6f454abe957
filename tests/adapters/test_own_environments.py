"""Environments with awkward habits give the right result, or an error that says what to do."""

import mmap
import multiprocessing
import sys
import threading
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import awkward_envs
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from helpers import checkpoint, result, rows, toy_args, unfinished
from variants import SCRIPTS, TOYS, each, every_script, failure, kind_of, name_of, slow_cases, tiny_args, tiny_flags

from algos import ppo_continuous as ppo, ppo_discrete
from benchmark.adapters import copies, open_pool, source_hash

main_kinds = each("ppo_continuous", slow=["sac_her", "ga3c_atari", "appo_atari", "dqn_discrete"])
both_ways = pytest.mark.parametrize("subprocess_envs", [False, True], ids=["in-process", "workers"])


def habit(script, name, **settings):
    toy = TOYS[kind_of(script)]["steps"]
    return dict(env_id="awkward_envs:Awkward-v0", env_kwargs=dict(habit=name, toy=toy, **settings))


def awkward(script, name, settings=None, **flags):
    return tiny_args(script, **habit(script, name, **settings or {}), **flags)


@main_kinds
def test_no_more_environments_are_open_at_once_than_num_envs(script):
    own = dict(num_minibatches=1) if hasattr(script.Args, "num_minibatches") else {}
    run = script.train(awkward(script, "Licensed", num_envs=1, eval_episodes=3, total_timesteps=64, **own))
    assert result(run)["eval_returns"] == [5, 5, 5] and not awkward_envs.Licensed.taken


def test_a_run_resumed_with_workers_evaluates_with_them(monkeypatch):
    unfinished(monkeypatch, awkward(ppo, "Teachable", run_dir=Path("run")))
    args = awkward(ppo, "Teachable", run_dir=Path("run"), subprocess_envs=True)
    monkeypatch.delattr(copies.Copies, "step")
    assert result(ppo.train(args))["eval_returns"] == [5, 5]


@pytest.mark.parametrize("source", ["numpy", *slow_cases("random", "torch")])
def test_workers_draw_different_numbers_and_a_seed_repeats_them(source):
    args = awkward(ppo, "GlobalNoise", dict(source=source), subprocess_envs=True)
    draws = []
    for _ in range(2):
        with closing(open_pool(args, [1, 2, 3])) as pool:
            pool.reset()
            draws.append(pool.step(np.zeros((3, 1), np.float32))[1].tolist())
    assert len(set(draws[0])) == 3 and draws[0] == draws[1]


@both_ways
@pytest.mark.parametrize("name", ["Sloppy", "Parent"])
def test_untidy_outputs_and_child_processes_train(name, subprocess_envs):
    outcome = result(ppo.train(awkward(ppo, name, subprocess_envs=subprocess_envs, total_timesteps=64)))
    assert outcome["eval_returns"] == [5, 5] and not multiprocessing.active_children()


@both_ways
@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("Misdeclared", dict(dtype="int64"), r"declares observations as int64 \(1,\), but returns float32"),
        ("Misdeclared", dict(size=3), r"as float32 \(3,\), but returns float32 \(1,\)"),
        ("TwoRewards", {}, "a reward must be one number"),
        ("Breaks", dict(how="unpicklable"), "the arm is stuck"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*ERROR")
def test_an_error_is_the_same_in_a_worker(name, settings, message, subprocess_envs):
    with pytest.raises((RuntimeError, OSError), match=message):
        ppo.train(awkward(ppo, name, settings, subprocess_envs=subprocess_envs))
    assert not multiprocessing.active_children()


@main_kinds
def test_an_environment_that_exits_fails_the_run(script, monkeypatch, capsys):
    flags = tiny_flags(script, **habit(script, "Breaks", how="exit"), total_timesteps=640)
    status, output = failure(script, flags, monkeypatch, capsys)
    assert status == 1 and "the environment called sys.exit(0)" in output and not Path("run/result.json").exists()
    if not script.TRAITS.get("asynchronous"):  # whose learner may not have had a batch yet
        assert checkpoint("run")["progress"]["global_step"] == 128


@pytest.mark.parametrize(("how", "cause"), [("exit", "exit status 0"), ("crash", "SIGKILL")])
def test_a_worker_that_dies_is_named_and_the_run_saved(how, cause, monkeypatch, capsys):
    flags = tiny_flags(ppo, **habit(ppo, "Breaks", how=how), subprocess_envs=True)
    status, output = failure(ppo, flags, monkeypatch, capsys)
    assert status == 1 and f"an environment's process ended ({cause})" in output
    assert checkpoint("run")["progress"]["global_step"] == 128 and not multiprocessing.active_children()


@pytest.mark.parametrize("how", ["swallow", "disguise"])
def test_the_environment_cannot_hide_a_signal(how):
    with pytest.raises(SystemExit, match="143"):
        ppo.train(awkward(ppo, "Breaks", dict(how=how), run_dir=Path("run")))
    assert checkpoint("run")["progress"]["global_step"] == 128


@each("ppo_continuous", slow=["sac_continuous"])
@pytest.mark.parametrize("when", ["made", "stepped"])
def test_the_run_stays_where_it_was_asked_when_the_environment_changes_folder(script, when, tmp_path):
    Path("elsewhere").mkdir()
    args = awkward(script, "Wanders", dict(to=str(tmp_path / "elsewhere"), when=when), run_dir=Path("run"))
    assert script.train(args).absolute() == tmp_path / "run" and not list((tmp_path / "elsewhere").iterdir())
    assert result(tmp_path / "run")["eval_returns"] == [5, 5] and rows(tmp_path / "run")[-1]["global_step"] == 256


@pytest.mark.parametrize("name", ["NormalizeReward", "ClipReward", "TransformReward", "NormalizeObservation"])
def test_a_wrapper_for_the_learner_is_refused_unless_the_task_is_taken_as_is(name):
    with pytest.raises(ValueError, match=f"leave out {name} "):
        ppo.train(awkward(ppo, name, run_dir=Path("run")))
    assert not Path("run").exists() and ppo.read_spaces(awkward(ppo, name, dict(as_is=True))).obs_size == 1


def test_so_is_one_around_a_vector_environment_but_not_the_tasks_own_shaping():
    task = dict(env_id="awkward_envs:TemptingVector-v0", env_kwargs=dict(wrapper="NormalizeReward"))
    with pytest.raises(ValueError, match="leave out NormalizeReward"):
        ppo_discrete.read_spaces(tiny_args(ppo_discrete, **task))
    assert result(ppo.train(awkward(ppo, "Shaped", total_timesteps=64)))["eval_returns"] == [5, 5]


@both_ways
def test_methods_reach_every_copy_from_any_thread(subprocess_envs):
    with closing(open_pool(awkward(ppo, "Teachable", subprocess_envs=subprocess_envs), [1, 2])) as pool:
        pool.reset()
        teacher = threading.Thread(target=lambda: [pool.call("set_level", level) for level in range(20)])
        teacher.start()
        while teacher.is_alive():
            pool.step(np.zeros((2, 1)))
        assert pool.step(np.zeros((2, 1)))[4]["level"].tolist() == [19, 19]
        assert len(set(pool.call("set_level", 0))) == 1 + subprocess_envs
        with pytest.raises(ZeroDivisionError):
            pool.find("divide")(0)
        assert pool.find("divide")(2) == 3
        with pytest.raises(AttributeError, match="'set_levle'"):
            pool.find("set_levle")


@both_ways
def test_the_info_of_a_last_step_outlives_the_reset(subprocess_envs):
    args = awkward(ppo, "Teachable", subprocess_envs=subprocess_envs)
    with closing(ppo.Envs(args, ppo.read_spaces(args), [1, 2])) as envs:
        assert [envs.step(np.zeros((2, 1))).done.all() for _ in range(5)] == [False] * 4 + [True]
    assert envs.info["forces"].tolist() == [[5, 5]] * 2 and envs.info["terms"]["t"].tolist() == [5, 5]
    with pytest.raises(KeyError, match=r"no 'cost' at this step. It has \['forces', 'level', 'terms'\]"):
        envs.info["cost"]


@pytest.mark.parametrize("subprocess_envs", [False, *slow_cases(True)])
@pytest.mark.parametrize("part", ["reset", "bare", "step", "class"])
@pytest.mark.filterwarnings("ignore")
def test_the_old_gym_interface_is_refused_with_the_way_to_convert_it(part, subprocess_envs):
    args = tiny_args(ppo, env_id="awkward_envs:OldGym-v0", env_kwargs=dict(part=part), subprocess_envs=subprocess_envs)
    with pytest.raises(ValueError, match=r"old Gym.*\(obs, reward, terminated, truncated, info\)"):
        ppo.train(args)


@pytest.mark.parametrize(("size", "ending"), [(4, "terminated"), (5, "truncated")])
def test_a_discrete_observation_outside_its_space_stops_the_run(size, ending):
    with pytest.raises(RuntimeError, match=rf"observation\['step'\] is {size}, outside its space Discrete\({size}\)"):
        ppo.train(tiny_args(ppo, env_id="awkward_envs:Counts-v0", env_kwargs=dict(size=size, ending=ending)))


def test_but_not_after_a_termination_where_nothing_reads_it():
    args = tiny_args(ppo, env_id="awkward_envs:Counts-v0", env_kwargs=dict(size=5), total_timesteps=64)
    assert result(ppo.train(args))["eval_returns"] == [5, 5]


@pytest.mark.parametrize(("kwargs", "pay"), [({}, 2), (dict(batch_size=4, seed=2, num_threads=1), 7)])
def test_an_id_without_a_version_is_the_latest_and_gets_its_own_arguments(kwargs, pay):
    with closing(open_pool(tiny_args(ppo, env_id="awkward_envs:Configured", env_kwargs=kwargs), [1])) as pool:
        pool.reset()
        assert pool.step(np.zeros((1, 1)))[1] == pay


@pytest.mark.parametrize("flags", [dict(num_envs=16_384), dict(num_envs=4000, subprocess_envs=True)])
def test_too_many_copies_are_refused_before_one_is_made(flags, monkeypatch):
    args = tiny_args(ppo, **flags)
    monkeypatch.delattr(gym, "make")
    with pytest.raises(ValueError, match=r"would exhaust the memory. Lower --num-envs"):
        ppo.train(args)


def test_heavy_copies_are_refused_after_a_few(monkeypatch):
    made = []
    monkeypatch.setattr(awkward_envs.Teachable, "__init__", lambda self, env: heavy(self, env))
    monkeypatch.setattr(copies.psutil, "virtual_memory", lambda: SimpleNamespace(available=2**30))

    def heavy(self, env):
        gym.Wrapper.__init__(self, env)
        made.append(mmap.mmap(-1, 2**22))
        made[-1].write(b"x" * 2**22)

    with pytest.raises(ValueError, match="1,024 copies of the environment would take 4 GiB"):
        open_pool(awkward(ppo, "Teachable"), list(range(1024)))
    assert len(made) < 20


def test_tuple_observations_and_multibinary_actions_are_learned():
    args = toy_args(script=ppo_discrete, env_id="awkward_envs:Cards-v0", total_timesteps=1024, eval_episodes=12)
    run = ppo_discrete.train(args)
    assert result(run)["eval_returns"] == [2] * 12
    assert ppo_discrete.load_policy(run)((np.zeros(1), [4, 3], 0)).tolist() == [1, 0]


CAMERA = Box(0, 255, (32, 32, 3), np.uint8)
OBSERVATIONS = [
    *(Box(0, 1, (3,)), Box(0, 1, (6, 7, 8)), Box(0, 1, (19, 19, 17)), Box(0, 1, (64, 64, 3)), CAMERA),
    *(Box(0, 1, (6, 7, 8), np.uint8), Dict(camera=CAMERA, joints=Box(0, 1, (3,))), Text(4), Tuple([Discrete(3)] * 2)),
]
ACTIONS = [Box(-1, 1, (2,)), Box(-np.inf, np.inf, (2,)), Box(0, 3, (2,), int), Discrete(3), MultiDiscrete([2, 3])]


@pytest.mark.slow
@every_script
def test_a_refusal_names_only_a_script_that_takes_the_environment(script, monkeypatch):
    def refusal(script):
        try:
            script.read_spaces(tiny_args(script, env_id="awkward_envs:Recorded-v0"))
        except ValueError as error:
            return str(error)

    referrals = 0
    for observations in OBSERVATIONS:
        for actions in [*ACTIONS, MultiBinary(2)]:
            monkeypatch.setattr(awkward_envs.Recorded, "observation_space", observations)
            monkeypatch.setattr(awkward_envs.Recorded, "action_space", actions)
            message = refusal(script) or ""
            for other in (other for other in SCRIPTS if f"{name_of(other)}.py" in message):
                assert refusal(other) is None, message
                referrals += 1
    assert referrals == 0 if name_of(script) == "ppo_multimodal" else referrals >= 5


@pytest.mark.parametrize(
    ("flags", "way_out"),
    [
        (dict(env_id="Pendulum-v1", env_kwargs={"g": 9}), "--env-id gymnasium:Pendulum-v1"),
        (dict(env_id="HalfCheetah-v2"), "HalfCheetah-v4"),
        (dict(env_id="dm_control/cheetah-run-v0"), "Did you mean CheetahRun-v1"),
        (dict(env_id="ALE/Pong-v5"), "use ppo_atari.py"),
        (dict(env_id="no_such_module:Task-v0"), "run from the folder that holds it"),
        (dict(env_kwargs={"lenght": 3}), "takes no 'lenght'"),
        (dict(env_id="awkward_envs:Undeclared-v0"), '"SameStep" if the step that ends an episode'),
    ],
)
@pytest.mark.filterwarnings("ignore:.*(out of date|autoreset_mode|AutoresetMode)")
def test_a_refusal_gives_the_way_out(flags, way_out, monkeypatch, capsys):
    if way_out == "HalfCheetah-v4" and gym.__version__.startswith("1.1."):
        pytest.skip("Gymnasium 1.1 still has the v2 tasks, and says itself what they need")
    status, output = failure(ppo, tiny_flags(ppo, **flags), monkeypatch, capsys)
    assert status == 2 and way_out in output


def test_narrower_action_bounds_are_refused_in_evaluation():
    run = ppo.train(toy_args("Target-v0", total_timesteps=64))
    with pytest.raises(ValueError, match=r"\[12.0, 3.0\].*\[11.0, 3.0\]"):
        ppo.evaluate(run, env_kwargs=dict(high=[11, 3]))


@pytest.mark.parametrize("adapter", [None, "PettingZoo", "Unity"])
@pytest.mark.filterwarnings("ignore:.*Overriding")
def test_an_edit_to_the_environment_or_to_the_module_of_make_changes_its_hash(adapter, monkeypatch, tmp_path):
    def fingerprint(pay):
        awkward_envs.editable(tmp_path, pay)
        if adapter is None:
            return source_hash("editable_env:Editable-v0", {})
        return source_hash(f"benchmark.adapters:{adapter}-v0", {"make": "editable_env:make"})

    monkeypatch.delitem(sys.modules, "editable_env", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    assert fingerprint(1) == fingerprint(1) != fingerprint(2)
