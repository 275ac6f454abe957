"""Flags, and the answers to bad input."""

import json
import re
import shutil
from pathlib import Path

import pytest
from helpers import SCRIPT, SUPPORT, python, result
from hypothesis import given
from hypothesis import strategies as st
from variants import SCRIPTS, TOYS, each, every_script, failure, has_flag, kind_of, name_of, tiny_args, tiny_flags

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
        (dict(env_kwargs="{length: 3}"), "--env-kwargs must be a JSON object"),
        (dict(env_kwargs="[1]"), "--env-kwargs must be a JSON object"),
        (dict(env_kwargs='{"length": NaN}'), "--env-kwargs must be a JSON object"),
        (dict(gamma=1.5), "--gamma must be from 0 to 1"),
        (dict(learning_rate="nan"), "--learning-rate must be finite"),
        (dict(clip_coef=0), "--clip-coef must be above 0"),
        (dict(num_envs=0), "--num-envs must be at least 1"),
        (dict(num_threads=0), "--num-threads must be at least 1"),
        (dict(target_kl=0), "--target-kl must be above 0"),
        (dict(seed=-1), "--seed must be at least 0"),
        (dict(total_timesteps="many"), "--total-timesteps.* must be a whole number"),
        (dict(total_timesteps="inf"), "--total-timesteps.* must be a whole number"),
        (dict(cuda="maybe"), "--cuda"),
    ],
)
def test_a_bad_value_names_cause_and_fix(flags, message, refusal):
    assert re.search(message, refusal(ppo, **flags))


@each("Args", where=lambda script: has_flag(script, "num_minibatches"))
def test_more_minibatches_than_steps_are_refused(script, refusal):
    assert "--num-minibatches must be at most" in refusal(script, num_minibatches=65)


@each("make_vector_env", "envpool_task")
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (dict(env_id="HalfCheeta-v4"), "Did you mean HalfCheetah-v4"),
        (dict(env_id="toy_envs:Stepz-v0"), "Did you mean Steps-v0"),
        (dict(env_id="nowhere.at_all:Toy-v0"), "no module 'nowhere.at_all'"),
        (dict(env_id="../x:Toy-v0"), "not a module name"),
        (dict(env_id="Hopper-v4", env_kwargs={"colour": 1}), "colour.*It takes.*terminate_when_unhealthy"),
        (dict(env_id="Hopper-v4", env_kwargs={"frame_skip": "x"}), "refuses --env-kwargs.*frame_skip"),
        (dict(env_id="Hopper-v4", env_kwargs={"batch_size": 2}), "sets 'batch_size' itself"),
        (dict(env_kwargs={"colour": 1}), "takes no 'colour'"),
    ],
)
def test_an_environment_that_cannot_be_made_names_cause_and_fix(script, flags, message, refusal):
    assert re.search(message, refusal(script, **flags))


def is_particular(script):
    return name_of(script) != "ppo_multimodal"


@each("read_spaces", where=is_particular)
def test_other_spaces_are_refused_with_the_name_of_a_script_that_takes_them(script, refusal):
    taken = {"continuous", "goals"} if kind_of(script) == "continuous" else {kind_of(script)}
    kinds = {name_of(other): kind_of(other) for other in SCRIPTS}
    for kind in TOYS.keys() - taken:
        [advised] = re.findall(r"use (\w+)\.py", refusal(script, env_id=f"toy_envs:{TOYS[kind]['steps']}"))
        assert kinds[advised] == ("continuous" if kind == "goals" else kind)


@each("read_spaces", where=lambda script: is_particular(script) and kind_of(script) != "discrete")
def test_cartpole_is_sent_to_a_script_for_vectors(script, refusal):
    advised = "dqn_discrete" if name_of(script) == "dqn_atari" else "ppo_discrete"
    assert f"use {advised}.py" in refusal(script, env_id="CartPole-v1")


@each("envpool_task", "obs_layout", where=lambda script: is_particular(script) and kind_of(script) != "images")
@pytest.mark.parametrize("env_id", ["Pong-v5", "ALE/Pong-v5", "PongNoFrameskip-v4", "ale_py:ALE/Pong-v5"])
def test_games_are_sent_to_ppo_atari(script, env_id, refusal):
    assert re.search("(no images|Atari game).*: use ppo_atari.py", refusal(script, env_id=env_id))


@each("read_spaces", where=is_particular)
def test_a_camera_with_continuous_actions_is_sent_to_ppo_multimodal(script, refusal):
    assert re.findall(r"\w+\.py", refusal(script, env_id="CarRacing-v3")) == ["ppo_multimodal.py"]


@each("read_spaces", where=lambda script: has_flag(script, "num_steps"))
def test_a_rollout_that_cannot_fit_is_refused(script, refusal):
    limit = 8 if kind_of(script) == "images" or not is_particular(script) else 2
    assert f"the limit is {limit} GiB. Lower --num-envs or --num-steps" in refusal(script, num_steps=10**10)


@each("Run")
def test_a_directory_that_cannot_be_made_is_refused(script, refusal):
    assert re.search("cannot write to .* Pass another --run-dir", refusal(script, run_dir=SCRIPT / "run"))


@each("maybe_compile", "maybe_compile_for_threads", others=pytest.mark.slow)
def test_compile_without_a_compiler_says_what_to_do(script, tmp_path):
    env = {"CXX": str(tmp_path / "missing"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    status, output = python(script.__file__, *tiny_flags(script, compile=True), env=env)
    assert status == 2 and "--no-compile" in output and "Traceback" not in output


@each("Spaces", others=pytest.mark.slow)
def test_renamed_copy_runs_alone_and_finds_a_module_in_the_working_directory(script):
    Path("elsewhere").mkdir()
    shutil.copy(script.__file__, "elsewhere/my fork.py")
    shutil.copy(SUPPORT / "toy_envs.py", "mine.py")
    toy = "ns/Toy-v0" if kind_of(script) == "continuous" else TOYS[kind_of(script)]["steps"]
    flags = tiny_flags(script, env_id=f"mine:{toy}", total_timesteps=100, run_dir=None)
    status, output = python("elsewhere/my fork.py", *flags, env={"PYTHONPATH": None})
    [run] = Path("runs").iterdir()
    assert status == 0 and run.name.startswith(f"mine_{toy.replace('/', '_')}__my_fork__1__")
    assert [line for line in output.splitlines() if not line.startswith(("precision ", "encoders "))][:3] == [
        f"mine:{toy} | backend gymnasium | device cpu | threads 1",
        "budget 128 steps (100 rounded up to whole batches of 64)",
        f"run directory {run}",
    ]
    assert result(run)["global_step"] == 128 and result(run)["eval_returns"] == [5, 5]


def test_import_does_nothing():
    assert python("-c", "import " + ", ".join(script.__name__ for script in SCRIPTS)) == (0, "")
    assert not list(Path().iterdir())
