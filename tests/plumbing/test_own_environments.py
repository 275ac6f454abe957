"""Environments with awkward habits give the right result, or an error that says what to do."""

import json
import multiprocessing
import shutil
import sys
import warnings
from pathlib import Path

import awkward_envs
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from helpers import checkpoint, result, rows, toy_args, unfinished
from variants import SCRIPTS, TOYS, each, failure, kind_of, name_of, tiny_args, tiny_flags

from algos import ppo_atari, ppo_discrete
from algos import ppo_continuous as ppo

both_ways = pytest.mark.parametrize("subprocess_envs", [False, True], ids=["in-process", "workers"])


def habit(script, name, **settings):
    toy = TOYS[kind_of(script)]["steps"]
    return dict(env_id="awkward_envs:Awkward-v0", env_kwargs=dict(habit=name, toy=toy, **settings))


def awkward(script, name, settings=None, **flags):
    return tiny_args(script, **habit(script, name, **settings or {}), **flags)


@each("Spaces", "Run", "AsyncEnvs", "Workers")
def test_no_more_environments_are_open_at_once_than_num_envs(script):
    own = dict(num_minibatches=1) if hasattr(script.Args, "num_minibatches") else {}
    run = script.train(awkward(script, "Licensed", num_envs=1, eval_episodes=3, total_timesteps=64, **own))
    assert result(run)["eval_returns"] == [5, 5, 5] and not awkward_envs.Licensed.taken


def test_evaluation_opens_the_environment_as_the_resumed_run_does(monkeypatch):
    unfinished(monkeypatch, tiny_args(ppo, run_dir=Path("run")))
    opened, make = [], ppo.make_vector_env
    monkeypatch.setattr(ppo, "make_vector_env", lambda args, *rest: opened.append(args) or make(args, *rest))
    assert result(ppo.train(tiny_args(ppo, run_dir=Path("run"), subprocess_envs=True)))["eval_returns"] == [5, 5]
    assert [args.subprocess_envs for args in opened] == [True] * 4


@pytest.mark.parametrize("source", ["random", "numpy", "torch"])
def test_workers_draw_different_numbers_and_a_seed_repeats_them(source):
    args = awkward(ppo, "GlobalNoise", dict(source=source), subprocess_envs=True)
    draws = []
    for _ in range(2):
        with ppo.Envs(args, ppo.Spaces(None, 1, [-1], [1], "float32"), [1, 2, 3]) as envs:
            draws.append(envs.step(np.zeros((3, 1), np.float32)).rewards.tolist())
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


@each("Run", "AsyncEnvs", "Workers")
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


@each("Run")
@pytest.mark.parametrize("when", ["made", "stepped"])
def test_the_run_stays_where_it_was_asked_when_the_environment_changes_folder(script, when, tmp_path):
    Path("elsewhere").mkdir()
    args = awkward(script, "Wanders", dict(to=str(tmp_path / "elsewhere"), when=when), run_dir=Path("run"))
    assert script.train(args) == tmp_path / "run" and not list((tmp_path / "elsewhere").iterdir())
    assert result(tmp_path / "run")["eval_returns"] == [5, 5] and rows(tmp_path / "run")[-1]["global_step"] == 256


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("MaskedByMethod", "action mask is not read"),
        ("MaskedByInfo", "action mask is not read"),
        ("NormalizeReward", "Leave out NormalizeReward: returns are logged in its units"),
        ("ClipReward", "Leave out ClipReward"),
        ("TransformReward", "Leave out TransformReward"),
        ("NormalizeObservation", "Leave out NormalizeObservation: its statistics are not saved"),
        ("Shaped", None),  # the task's own reward, since the statistics are recorded after it
    ],
)
def test_what_would_silently_mislead_gets_a_warning(name, message):
    args = awkward(ppo_discrete, name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with ppo_discrete.Envs(args, ppo_discrete.read_spaces(args), [0]):
            texts = {str(warning.message) for warning in caught}
    assert len(texts) == bool(message) and all(message in text for text in texts)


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


@each("read_spaces")
def test_a_refusal_names_only_a_script_that_takes_the_environment(script, monkeypatch):
    def refusal(script):
        try:
            script.read_spaces(tiny_args(script, env_id="awkward_envs:Recorded-v0"))
        except script.UsageError as error:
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


def test_a_board_of_planes_is_no_image():
    assert ppo.script_for(Box(0, 1, (6, 7, 8)), Discrete(7)) == ["ppo_discrete.py", "ppo_multimodal.py"]
    assert ppo.script_for(Box(0, 1, (64, 64, 3)), Discrete(7)) == ["ppo_multimodal.py"]


@pytest.mark.parametrize(
    ("flags", "way_out"),
    [
        (dict(env_id="Pendulum-v1", env_kwargs={"g": 9}), "--env-id gymnasium:Pendulum-v1"),
        (dict(env_id="HalfCheetah-v2"), "HalfCheetah-v4"),
        (dict(env_id="dm_control/cheetah-run-v0"), "Did you mean CheetahRun-v1"),
        (dict(hidden_size="1e6"), "--hidden-size must be at most 16384"),
        (dict(eval_episodes="1e9"), "--eval-episodes must be at most 1000000"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*out of date")
def test_a_refusal_gives_the_way_out(flags, way_out, monkeypatch, capsys):
    if way_out == "HalfCheetah-v4" and gym.__version__.startswith("1.1."):
        pytest.skip("Gymnasium 1.1 still has the v2 tasks, and says itself what they need")
    status, output = failure(ppo, tiny_flags(ppo, **flags), monkeypatch, capsys)
    assert status == 2 and way_out in output


def test_a_library_that_envpool_lacks_is_named(monkeypatch):
    def make(*_, **__):
        raise ImportError("install Qt 5")

    monkeypatch.setattr(ppo.import_envpool(), "make_gymnasium", make)
    with pytest.raises(ppo.UsageError, match="Hopper-v4 cannot start: install Qt 5"):
        ppo.read_spaces(ppo.Args(env_id="Hopper-v4"))


@pytest.mark.parametrize("game", ["SpaceInvaders", "TicTacToe3D"])
def test_an_ale_py_id_has_the_protocol_of_its_game(game):
    plain, prefixed = (ppo_atari.envpool_task(ppo_atari.Args(env_id=f"{x}ALE/{game}-v5")) for x in ("", "ale_py:"))
    assert plain == prefixed and plain["repeat_action_probability"] == 0.25


def test_narrower_action_bounds_are_refused_in_evaluation():
    run = ppo.train(toy_args("Target-v0", total_timesteps=64))
    with pytest.raises(ppo.UsageError, match=r"action_high was \[12.0, 3.0\], and is now \[11.0, 3.0\]"):
        ppo.evaluate(run, env_kwargs=dict(high=[11, 3]))


@pytest.mark.filterwarnings("ignore:.*Overriding")
def test_an_edit_to_the_environment_is_recorded_and_named_on_resuming(monkeypatch, tmp_path):
    def args(run_dir, pay):
        awkward_envs.editable(tmp_path, pay)
        shutil.rmtree("__pycache__", ignore_errors=True)
        monkeypatch.delitem(sys.modules, "editable_env", raising=False)
        return tiny_args(ppo, env_id="editable_env:Editable-v0", run_dir=Path(run_dir))

    unfinished(monkeypatch, args("first", 1))
    ppo.train(args("second", 2))
    with pytest.warns(UserWarning, match="The environment was edited after first began"):
        ppo.train(args("first", 2))
    first, second = (json.loads(Path(run, "config.json").read_text()) for run in ("first", "second"))
    assert first["env_source_sha256"] != second["env_source_sha256"]


def test_envpools_humanoid_v4_has_no_contact_forces():
    """The manual says so, since Gymnasium's has them."""
    largest = {}
    for env_id in ("Humanoid-v4", "gymnasium:Humanoid-v4"):
        args = ppo.Args(env_id=env_id, num_threads=1)
        with ppo.Envs(args, ppo.read_spaces(args), [0]) as envs:
            largest[env_id] = max(abs(envs.step(np.zeros((1, 17))).next_obs[0, -84:]).max() for _ in range(30))
    assert largest["Humanoid-v4"] == 0 and largest["gymnasium:Humanoid-v4"] > 10
