"""Flags, and the answers to bad input."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import toy_envs
from helpers import ROOT, SCRIPT, SUPPORT, python, result
from hypothesis import given, strategies as st
from variants import (
    SCRIPTS,
    TOYS,
    each,
    every_script,
    failure,
    has_flag,
    kind_of,
    name_of,
    tiny_args,
    tiny_flags,
    where,
)

from algos import ppo_continuous as ppo


@pytest.mark.parametrize("name", ["cuda", "compile", "capture-video", "anneal_lr"])
@pytest.mark.parametrize(
    ("form", "value"),
    [("--{}", True), ("--no-{}", False), ("--{} False", False), ("--{} false", False), ("--{}=false", False)],
)
def test_boolean_spellings(name, form, value):
    for words in (f"{form} --seed 3", f"--seed 3 {form}"):
        args = ppo.parse_args(words.format(name).split())
        assert getattr(args, name.replace("-", "_")) is value and args.seed == 3


@given(st.integers(1, 10**12), st.sampled_from(["{}", "{:_}", "{:.12e}"]))
def test_step_count_spellings(n, form):
    assert ppo.parse_args(["--total-timesteps", form.format(n)]).total_timesteps == n


@given(st.dictionaries(st.text(), st.none() | st.booleans() | st.integers() | st.text() | st.floats(allow_nan=False)))
def test_env_kwargs_round_trip(kwargs):
    assert ppo.parse_args(["--env-kwargs", json.dumps(kwargs)]).env_kwargs == kwargs


@pytest.mark.parametrize("text", ["true", "False", "a_b=c", "$(x); y"])
def test_text_stays_text(text):
    assert ppo.parse_args(["--exp-name", text]).exp_name == text


@every_script
def test_the_command_line_gives_the_same_args_as_python(script):
    assert script.parse_args(tiny_flags(script)) == tiny_args(script, run_dir=Path("run"))


@pytest.fixture
def refusal(monkeypatch, capsys):
    """The message with which a script refuses some flags. It must exit with 2 and write nothing."""

    def refuse(script, **flags):
        status, message = failure(script, tiny_flags(script, **flags), monkeypatch, capsys)
        assert status == 2 and not Path("run").exists()
        return message

    return refuse


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (dict(env_kwargs="{length: 3}"), "--env-kwargs: Input should be a valid dictionary"),
        (dict(env_kwargs="[1]"), "--env-kwargs: Input should be a valid dictionary"),
        (dict(gamma=1.5), "--gamma: Input should be less than or equal to 1, not 1.5"),
        (dict(learning_rate="nan"), "--learning-rate: Input should be a finite number"),
        (dict(clip_coef=0), "--clip-coef: Input should be greater than 0"),
        (dict(num_envs=0), "--num-envs: Input should be greater than or equal to 1"),
        (dict(hidden_size="1e6"), "--hidden-size: Input should be less than or equal to 16384"),
        (dict(eval_episodes="1e9"), "--eval-episodes: Input should be less than or equal to 1000000"),
        (dict(total_timesteps="many"), "--total-timesteps: Input should be a valid integer"),
        (dict(total_timesteps="1.5"), "--total-timesteps: Input should be a valid integer"),
        (dict(cuda="maybe"), "--cuda: Input should be a valid boolean"),
    ],
)
def test_a_bad_value_names_cause_and_fix(flags, message, refusal):
    assert re.search(message, refusal(ppo, **flags))


@where(lambda script: has_flag(script, "num_minibatches"))
def test_more_minibatches_than_steps_are_refused(script, refusal):
    assert "--num-minibatches must be at most" in refusal(script, num_minibatches=65)


@each("ppo_continuous")
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (dict(env_id="HalfCheeta-v4"), "Did you mean HalfCheetah-v4"),
        (dict(env_id="toy_envs:Stepz-v0"), "Did you mean Steps-v0"),
        (dict(env_id="nowhere.at_all:Toy-v0"), "no module 'nowhere.at_all'"),
        (dict(env_id="../x:Toy-v0"), "not a module name"),
        (dict(env_id="Hopper-v4", env_kwargs={"colour": 1}), "colour.*It takes.*terminate_when_unhealthy"),
        (dict(env_id="Hopper-v4", env_kwargs={"frame_skip": "x"}), "refuses --env-kwargs.*frame_skip"),
        (dict(env_id="Hopper-v4", env_kwargs={"batch_size": 2}), "refuses --env-kwargs {'batch_size': 2}"),
        (dict(env_id="Hopper-v4", env_kwargs={"seed": 2}), "refuses --env-kwargs {'seed': 2}"),
        (dict(env_id="Pendulum-v1", env_kwargs={"g": 9}), "pass --env-id gymnasium:Pendulum-v1"),
        (dict(env_kwargs={"colour": 1}), "takes no 'colour'"),
    ],
)
def test_an_environment_that_cannot_be_made_names_cause_and_fix(script, flags, message, refusal):
    assert re.search(message, refusal(script, **flags))


def is_particular(script):
    return name_of(script) != "ppo_multimodal"


@where(is_particular)
def test_other_spaces_are_refused_with_the_name_of_a_script_that_takes_them(script, refusal):
    taken = {"continuous", "goals"} if kind_of(script) == "continuous" else {kind_of(script)}
    kinds = {name_of(other): kind_of(other) for other in SCRIPTS}
    for kind in TOYS.keys() - taken:
        [advised] = re.findall(r"use (\w+)\.py", refusal(script, env_id=f"toy_envs:{TOYS[kind]['steps']}"))
        assert kinds[advised] == ("continuous" if kind == "goals" else kind)


@where(lambda script: is_particular(script) and kind_of(script) != "discrete")
def test_cartpole_is_sent_to_a_script_for_vectors(script, refusal):
    advised = "dqn_discrete" if name_of(script) == "dqn_atari" else "ppo_discrete"
    assert f"use {advised}.py" in refusal(script, env_id="CartPole-v1")


@each("ppo_continuous", "ppo_discrete", "sac_her")
@pytest.mark.parametrize("env_id", ["Pong-v5", "ALE/Pong-v5", "PongNoFrameskip-v4", "ale_py:ALE/Pong-v5"])
def test_games_are_sent_to_ppo_atari(script, env_id, refusal):
    assert re.findall(r"\w+\.py", refusal(script, env_id=env_id)) == ["ppo_atari.py"]


@where(is_particular)
def test_a_camera_with_continuous_actions_is_sent_to_ppo_multimodal(script, refusal):
    assert re.findall(r"\w+\.py", refusal(script, env_id="CarRacing-v3")) == ["ppo_multimodal.py"]


@where(lambda script: has_flag(script, "num_steps"))
def test_a_rollout_that_cannot_fit_is_refused(script, refusal):
    limit = 8 if kind_of(script) == "images" or not is_particular(script) else 2
    assert f" {limit} GiB. Lower --num-envs or --num-steps" in refusal(script, num_steps=10**10)


@each("ppo_continuous")
def test_a_directory_that_cannot_be_made_is_refused(script, refusal):
    assert re.search("cannot write to .* Pass another --run-dir", refusal(script, run_dir=SCRIPT / "run"))


@each(slow=["ppo_continuous"])
def test_compile_without_a_compiler_says_what_to_do(script, tmp_path):
    env = {"CXX": str(tmp_path / "missing"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    status, output = python(script.__file__, *tiny_flags(script, compile=True), env=env)
    assert status == 2 and "--no-compile" in output and "Traceback" not in output


def test_python_callers_may_pass_numpy_values_but_no_environment():
    args = ppo.Args(seed=np.int64(3), total_timesteps=1e5, env_kwargs={"g": np.float32(0.5), "goal": np.zeros(2)})
    assert (
        json.dumps([args.seed, args.total_timesteps, args.env_kwargs]) == '[3, 100000, {"g": 0.5, "goal": [0.0, 0.0]}]'
    )
    with pytest.raises(ValueError, match=r"env_id must be plain data.*gym\.register"):
        ppo.Args(env_id=toy_envs.Steps())


def test_a_dict_may_be_written_as_a_wandb_sweep_writes_it():
    kwargs = {"a": True, "b": None, "c": {"d": "it's"}}
    assert ppo.parse_args([f"--env_kwargs={kwargs}", "--cuda=False"]) == ppo.Args(env_kwargs=kwargs, cuda=False)


@pytest.mark.slow
def test_a_renamed_copy_finds_a_module_in_the_working_directory():
    Path("elsewhere").mkdir()
    shutil.copy(SCRIPT, "elsewhere/my fork.py")
    shutil.copy(SUPPORT / "toy_envs.py", "mine.py")
    flags = tiny_flags(ppo, env_id="mine:ns/Toy-v0", total_timesteps=100, run_dir=None)
    status, output = python("elsewhere/my fork.py", *flags, env={"PYTHONPATH": str(ROOT)})
    [run] = Path("runs").iterdir()
    assert status == 0 and run.name.startswith("mine_ns_Toy-v0__my_fork__1__")
    assert "mine:ns/Toy-v0 | backend gymnasium | device cpu | threads 1" in output
    assert result(run)["global_step"] == 128 and result(run)["eval_returns"] == [5, 5]


@pytest.mark.slow
def test_import_does_nothing():
    assert python("-c", "import " + ", ".join(script.__name__ for script in SCRIPTS)) == (0, "")
    assert not list(Path().iterdir())
