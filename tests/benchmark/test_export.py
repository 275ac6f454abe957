"""benchmark.export writes a file that acts as `load_policy` does, or writes nothing."""

import importlib
import importlib.util
import json
import os
import re
import shutil
from pathlib import Path

import export_envs
import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import ROOT, SUPPORT, python
from variants import NAMES, settings_for

from benchmark.common.cli import ToolError
from benchmark.common.scripts import load_script
from benchmark.export import __main__ as export
from benchmark.export.recording import name_parts

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.xdist_group("export")  # so that the exporter is imported once
slow, long = pytest.mark.slow, pytest.mark.long
ENV_ID = "export_envs:Sampled-v0"
LAST_LINE = (
    "        return self.spaces.to_bounds(actions, torch)"  # the last line of ppo_continuous.py's Policy.forward
)


def train(script, kind, run_dir="run", **overrides):
    """A tiny run, with noise on the weights so that its actions depend strongly on what it sees."""
    script = importlib.import_module(f"algos.{script}") if isinstance(script, str) else script
    settings = dict(env_id=ENV_ID, env_kwargs={"kind": kind}, run_dir=Path(run_dir), eval_episodes=0)
    settings |= overrides
    run = script.train(script.Args(**settings_for(script, "") | settings))
    saved = torch.load(run / "checkpoint.pt", weights_only=True)
    for name, weight in saved["agent"].items():
        if name.startswith(("actor", "advantages")) and weight.ndim >= 2:
            weight += 0.1 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    torch.save(saved, run / "checkpoint.pt")
    if "atari" in script.__name__:
        level_the_actions(script, run, settings["env_kwargs"]["kind"])
    return run


def level_the_actions(script, run, kind):
    """Random images look alike to an untrained network, so one action would win on all of them."""
    module, outputs = script.load_module(run), []
    agent, memory = module.agent, [torch.zeros(40, module.memory_size)] if hasattr(module, "memory_size") else []
    *_, bias = (name for name in agent.state_dict() if name.startswith(("actor", "advantages")) and "bias" in name)
    agent.get_submodule(bias.removesuffix(".bias")).register_forward_hook(lambda *call: outputs.append(call[-1]))
    for step in range(3):
        played = module({"obs": torch.from_numpy(samples(kind, 40, step))}, *memory)
        memory = memory and [played[1]]
    saved = torch.load(run / "checkpoint.pt", weights_only=True)
    saved["agent"][bias] -= outputs[-1].flatten(end_dim=-2).mean(0)
    torch.save(saved, run / "checkpoint.pt")


def edit(path, changes):
    source = Path(path).read_text()
    for old, new in changes.items():
        assert old in source
        source = source.replace(old, new)
    Path(path).write_text(source)


def fork(name, changes):
    shutil.copy(ROOT / "algos" / f"{name}.py", "fork.py")
    edit("fork.py", changes)
    return load_script(Path("fork.py"))


def exported(run, *flags):
    assert export.main([str(run), "--out", "policy.onnx", *flags]) == 0
    return onnxruntime.InferenceSession("policy.onnx")


def signature(entries):
    return {entry.name: (entry.type.removeprefix("tensor(")[:-1], *entry.shape) for entry in entries}


def samples(kind, rows, seed=0):
    space = gym.vector.utils.batch_space(export_envs.SPACES[kind][0], rows)
    space.seed(seed)
    return space.sample()


def inputs_for(session, obs):
    """By the names that the manual gives."""
    arrays = name_parts(obs, "obs")
    names = [entry.name for entry in session.get_inputs() if entry.name != "memory"]
    return {name: arrays[name if name in arrays else f"obs.{name}"] for name in names}


def assert_acts_alike(session, saved, kind, script=None):
    """On observations that the tool has not seen, and for three steps, so that a memory matters. Returns actions."""
    script, shapes = script or load_script(saved / "script.py"), signature(session.get_inputs())
    policy, spaces = script.load_policy(saved), name_parts(export_envs.SPACES[kind][1], "actions")
    for rows in (1, 2, 40):
        memory = [np.zeros((rows, shapes["memory"][2]), np.float32)] if "memory" in shapes else []
        for step in range(3):
            obs = samples(kind, rows, step)
            outputs = session.run(None, inputs_for(session, obs) | dict(zip(["memory"], memory)))
            memory = memory and [outputs.pop()]
            wanted = name_parts(policy(obs, np.full(rows, step == 0)), "actions")
            for actions, (name, expected) in zip(outputs, wanted.items(), strict=True):
                assert (actions.dtype, actions.shape) == (expected.dtype, expected.shape)
                space, tolerance = spaces.get(name), 0
                assert space is None or all(space.contains(np.array(action)) for action in actions)
                if actions.dtype.kind == "f":
                    width = 1 if space is None else np.minimum(space.high - space.low, 10)
                    tolerance = max(1e-5, np.finfo(actions.dtype).eps) * width
                assert (np.abs(actions - expected) <= tolerance).all()
    assert len(np.unique(outputs[0], axis=0)) > 1  # or any constant would pass
    return outputs[0]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train("ppo_continuous", "vector", tmp_path_factory.mktemp("export") / "run", keep_every=128)


@pytest.fixture
def run(trained):
    return Path(shutil.copytree(trained, "run"))


# ---- every script and every space ----

CASES = [
    pytest.param("a2c_continuous", "far", marks=long),
    pytest.param("acer_continuous", "vector", marks=slow),
    pytest.param("acktr_continuous", "floats", marks=long),
    pytest.param("appo_atari", "grey", marks=long),
    pytest.param("avg_ppo_continuous", "scalar", marks=slow),
    pytest.param("ddpg_continuous", "tiny", marks=slow),
    pytest.param("dqn_atari", "colour", marks=slow),
    pytest.param("dqn_discrete", "masked", marks=slow),
    pytest.param("flash_sac_continuous", "vector", marks=slow),
    pytest.param("ga3c_atari", "large", marks=long),
    pytest.param("ppo_atari", "colour_stack", marks=slow),
    pytest.param("ppo_atari_multigpu", "stack", marks=long),
    pytest.param("ppo_discrete", "cell", marks=long),
    pytest.param("ppo_discrete", "joint", marks=slow),
    pytest.param("ppo_discrete", "tuple", marks=slow),
    pytest.param("ppo_multimodal", "masked", marks=long),
    pytest.param("ppo_multimodal", "nested", marks=long),
    pytest.param("sac_continuous", "vector", marks=slow),
    pytest.param("sac_her", "goals", marks=long),
]


@pytest.mark.parametrize(("script", "kind"), CASES)
def test_the_file_acts_as_the_policy(script, kind):
    run = train(script, kind)
    assert_acts_alike(exported(run), run, kind)


def test_every_script_has_a_case():
    assert {case.values[0] for case in CASES} | {"ppo_continuous", "ppo_atari_lstm"} == {*NAMES}  # those two below


def test_nested_observations_have_an_input_for_each_entry(capsys):
    run = train("ppo_continuous", "nested")
    session = exported(run)
    assert signature(session.get_inputs()) == {
        "obs.actions": ("float", "batch", 2, 2),
        "clock": ("double", "batch", 1),
        "linear": ("int64", "batch"),
        "arm.joints.0": ("float", "batch", 3),
        "arm.joints.1": ("int64", "batch", 2),
        "arm.touch": ("int8", "batch", 2),
    }
    assert signature(session.get_outputs()) == {"actions": ("double", "batch", 2, 2)}
    assert "input clock: tensor(double) [batch, 1]" in capsys.readouterr().out
    assert_acts_alike(session, run, "nested")

    inputs = inputs_for(session, samples("nested", 1))
    early, late = (session.run(None, inputs | {"clock": np.array([[export_envs.FAR + x]])})[0] for x in (0.1, 0.9))
    assert abs(early - late).max() > 1e-3

    onnx.checker.check_model("policy.onnx", full_check=True)
    assert onnx.load("policy.onnx").ir_version == 8  # onnxruntime 1.16 refuses one above 9
    assert {*os.listdir()} == {"run", "policy.onnx"}
    assert not [path for path in (Path.cwd(), ROOT) if bytes(path) in Path("policy.onnx").read_bytes()]


@slow
def test_a_masked_action_is_never_taken():
    run = train("ppo_discrete", "masked")
    session = exported(run)
    assert_acts_alike(session, run, "masked")
    [actions] = session.run(None, samples("masked", 4) | {"action_mask": np.eye(4, dtype=np.int8)})
    assert actions.tolist() == [10, 11, 12, 13]


@slow
@pytest.mark.parametrize(
    ("script", "kind", "flags", "inputs"),
    [
        ("ppo_continuous", "nested", dict(critic_only=["actions", "arm.joints"]), {"arm.touch", "clock", "linear"}),
        (
            "ppo_multimodal",
            "senses",
            dict(critic_only=["gear"], memory_size=8),
            {"board", "cameras.depth", "cameras.left", "joints", "memory"},
        ),
    ],
)
def test_what_only_the_critic_sees_is_no_input(script, kind, flags, inputs):
    run = train(script, kind, **flags)
    session = exported(run)
    assert signature(session.get_inputs()).keys() == inputs
    assert_acts_alike(session, run, kind)


@slow
def test_a_dict_or_a_tuple_of_actions_has_an_output_for_each_part():
    run = train("ppo_multimodal", "mixed")
    session = exported(run)
    assert signature(session.get_outputs()) == {
        "actions.0": ("int64", "batch"),
        "actions.1.push": ("float", "batch", 1),
        "actions.1.keys": ("int8", "batch", 2),
    }
    assert_acts_alike(session, run, "mixed")


@slow
def test_a_recurrent_policy_takes_and_returns_its_memory():
    run = train("ppo_atari_lstm", "colour", memory_size=8)
    session = exported(run)
    assert signature(session.get_inputs()) == {"obs": ("uint8", "batch", 60, 100, 3), "memory": ("float", "batch", 16)}
    assert signature(session.get_outputs()) == {"actions": ("int64", "batch"), "next_memory": ("float", "batch", 16)}
    assert_acts_alike(session, run, "colour")
    obs = samples("colour", 1)
    _, first = session.run(None, {"obs": obs, "memory": np.zeros((1, 16), np.float32)})
    _, second = session.run(None, {"obs": obs, "memory": first})
    assert abs(second - first).max() > 1e-3


@slow
@pytest.mark.parametrize(
    ("script", "env_id", "kwargs"),
    [
        ("ppo_continuous", "gymnasium:Pendulum-v1", {}),
        pytest.param("ppo_atari_lstm", ENV_ID, {"kind": "grey"}, marks=long),
    ],
)
def test_the_file_earns_the_same_return_without_torch_or_the_project(script, env_id, kwargs):
    script = importlib.import_module(f"algos.{script}")
    run = train(script, None, env_id=env_id, env_kwargs=kwargs)
    exported(run)
    expected, seeds = script.evaluate(run, episodes=3, seed=7), script.derive_seeds(7, "evaluate", n=3)
    status, output = python(SUPPORT / "onnx_player.py", "policy.onnx", env_id, json.dumps(kwargs), *seeds)
    assert status == 0, output
    assert json.loads(output.splitlines()[-1]) == {"returns": pytest.approx(expected, rel=1e-4), "imported": []}
    assert len({*expected}) > 1


@slow
def test_a_kept_policy_is_exported(run):
    script = load_script(run / "script.py")
    actions = assert_acts_alike(exported(run, "--checkpoint", "128"), run / "checkpoints" / "128.pt", "vector", script)
    assert abs(actions - script.load_policy(run)(samples("vector", 40, 2))).max() > 0.01


@slow
def test_the_best_policy_of_eval_every_is_exported():
    run = train("ppo_continuous", "vector", eval_every=128, eval_episodes=2)  # which adds noise to the latest only
    script = load_script(run / "script.py")
    actions = assert_acts_alike(exported(run, "--checkpoint", "best"), run / "checkpoints/best.pt", "vector", script)
    assert abs(actions - script.load_policy(run)(samples("vector", 40, 2))).max() > 0.01


@slow
def test_a_fork_with_its_own_network_and_its_own_preprocessing():
    changes = {
        "        width = args.hidden_size or 64\n": "        width = args.hidden_size or 64\n"
        "        self.smooth = nn.Sequential(nn.Conv1d(1, 4, 3, padding=1), nn.GELU(), nn.Conv1d(4, 1, 1))\n",
        "return self.obs_norm(obs).clamp(-10, 10)": "x = self.obs_norm(obs).reshape(-1, obs.shape[-1])\n"
        "        return self.smooth(x.view(len(x), 1, -1)).reshape(obs.shape).detach()",
        # It ignores an entry, and takes the logarithm of the others.
        "entry.to_vector(arrays[entry.name], xp)": "xp.log1p(abs(entry.to_vector("
        'arrays[entry.name.replace("achieved", "desired")], xp)))',
    }
    run = train(fork("ppo_continuous", changes), "goals", muon=False)
    session = exported(run)
    assert {*signature(session.get_inputs())} == {"observation", "achieved_goal", "desired_goal"}
    assert_acts_alike(session, run, "goals")


# ---- refusals ----


def refusal(*words):
    """The message, once it is certain that the old file is whole and that nothing else was left."""
    Path("policy.onnx").write_bytes(b"old")
    before = {*os.listdir()}
    with pytest.raises(ToolError) as error:
        export.main([*map(str, words), "--out", "policy.onnx"])
    assert Path("policy.onnx").read_bytes() == b"old" and {*os.listdir()} == before
    return str(error.value)


def change_actions(run, line):
    edit(run / "script.py", {LAST_LINE: f"        {line}\n{LAST_LINE}"})


@slow
def test_a_file_that_acts_differently_is_not_written(run):
    change_actions(run, "actions = actions + 0.1 * random.random()")  # which tracing takes for a constant
    assert "does not act as load_policy does: the actions differ by at most" in refusal(run)


@pytest.mark.parametrize(
    "line",
    [
        "actions = actions if actions.sum() > 0 else -actions",
        pytest.param("actions = actions if len(actions) < 5 else -actions", marks=slow),
        pytest.param("actions = torch.from_numpy(np.unwrap(actions.numpy()))", marks=slow),
    ],
)
def test_code_that_cannot_be_traced_is_refused(run, line):
    change_actions(run, line)
    message = refusal(run)
    assert "cannot be exported" in message
    assert "len(actions)" in line or f"of script.py, `{line}" in message


def test_the_check_plays_the_environment_of_evaluations(run):
    edit(run / "config.json", {'"eval_env_kwargs": {}': '"eval_env_kwargs": {"kind": "far"}'})
    assert re.search(r"was trained on .*shape=\[3\].* not on .*shape=\[2\]", refusal(run))


def test_bad_runs_are_refused(run):
    assert "there is no checkpoint.pt in elsewhere" in refusal("elsewhere")
    assert "kept no policy at step 5" in refusal(run, "--checkpoint", 5)
    edit(run / "config.json", {"export_envs:": "moved_envs:"})
    assert "there is no module 'moved_envs'" in refusal(run)
    (run / "checkpoint.pt").write_bytes(b"half")
    assert "checkpoint.pt is damaged" in refusal(run)


def test_a_missing_package_is_named(run, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "onnxscript")
    assert "needs onnxscript. Install the extra: pip install -e '.[export]'" in refusal(run)


def test_an_old_torch_is_named(run, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.6.0+cpu"))
    assert "needs torch 2.13 or later, not 2.6.0+cpu. Install the extra" in refusal(run)


@pytest.mark.parametrize("out", ["run/checkpoint.pt", "folder.onnx"])
def test_only_an_onnx_file_is_written(out):
    Path("folder.onnx").mkdir()
    with pytest.raises(ToolError, match=r"must name a file that ends in \.onnx"):
        export.main(["run", "--out", out])
