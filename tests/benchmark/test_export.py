"""benchmark.export writes a file that acts as `load_policy` does, or writes nothing."""

import importlib
import importlib.util
import json
import os
import shutil
import tarfile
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
from benchmark.export.closures import networks
from benchmark.export.observations import as_inputs, without

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.xdist_group("export")  # so that the exporter is imported once
slow, long = pytest.mark.slow, pytest.mark.long
ENV_ID = "export_envs:Sampled-v0"
RELEASES = ROOT / "tests" / "repo" / "releases"
MEANS = "means = self.actor(self.normalise(obs))"  # in ppo_continuous.py's `act`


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
    policy, outputs = script.load_policy(run), []
    [agent] = networks(policy)
    *_, bias = (name for name in agent.state_dict() if name.startswith(("actor", "advantages")) and "bias" in name)
    agent.get_submodule(bias.removesuffix(".bias")).register_forward_hook(lambda *call: outputs.append(call[-1]))
    for step in range(3):
        policy(samples(kind, 40, step))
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


def assert_acts_alike(session, saved, kind, script=None, hidden=()):
    """On observations that the tool has not seen, and for three steps, so that a memory matters. Returns actions."""
    script = script or load_script(saved / "script.py")
    shapes = signature(session.get_inputs())
    for rows in (1, 2, 40):
        policy = script.load_policy(saved)
        memory = {"memory": np.zeros((rows, shapes["memory"][2]), np.float32)} if "memory" in shapes else {}
        for step in range(3):
            obs = samples(kind, rows, step)
            actions, *next_memory = session.run(None, as_inputs(without(obs, hidden)) | memory)
            memory = dict(zip(memory, next_memory))
            expected = policy(obs)
            assert (actions.dtype, actions.shape) == (expected.dtype, expected.shape)
            assert all(export_envs.SPACES[kind][1].contains(np.array(action)) for action in actions)
            if actions.dtype.kind == "f":
                space = export_envs.SPACES[kind][1]
                tolerance = max(1e-5, np.finfo(actions.dtype).eps) * np.minimum(space.high - space.low, 10)
                assert (np.abs(actions - expected) <= tolerance).all()
            else:
                assert (actions == expected).all()
    assert len(np.unique(actions, axis=0)) > 1  # or any constant would pass
    return actions


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train("ppo_continuous", "vector", tmp_path_factory.mktemp("export") / "run", keep_every=128)


@pytest.fixture
def run(trained):
    return Path(shutil.copytree(trained, "run"))


# ---- every script and every space ----

CASES = [
    pytest.param("a2c_continuous", "far", marks=slow),
    pytest.param("avg_ppo_continuous", "scalar", marks=slow),
    pytest.param("ddpg_continuous", "tiny", marks=slow),
    pytest.param("sac_continuous", "vector", marks=slow),
    pytest.param("sac_her", "goals", marks=slow),
    pytest.param("ppo_discrete", "tuple", marks=slow),
    pytest.param("ppo_discrete", "cell", marks=slow),
    pytest.param("ppo_atari", "colour_stack", marks=slow),
    pytest.param("ppo_atari_multigpu", "stack", marks=slow),
    pytest.param("appo_atari", "grey", marks=slow),
    pytest.param("ga3c_atari", "large", marks=slow),
    pytest.param("dqn_atari", "colour", marks=slow),
    pytest.param("dqn_discrete", "masked", marks=slow),
    pytest.param("acktr_continuous", "vector", marks=slow),
    pytest.param("acer_continuous", "vector", marks=slow),
    pytest.param("ppo_multimodal", "nested", marks=slow),
    pytest.param("ppo_multimodal", "masked", marks=slow),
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

    inputs = as_inputs(samples("nested", 1))
    early, late = (session.run(None, inputs | {"clock": np.array([[export_envs.FAR + x]])})[0] for x in (0.1, 0.9))
    assert abs(early - late).max() > 1e-3

    onnx.checker.check_model("policy.onnx", full_check=True)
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
    assert_acts_alike(session, run, kind, hidden=flags["critic_only"])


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
    [("ppo_continuous", "gymnasium:Pendulum-v1", {}), ("ppo_atari_lstm", ENV_ID, {"kind": "grey"})],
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


# ---- forks and releases ----


@slow
def test_a_fork_with_its_own_network_and_its_own_numpy_code():
    changes = {
        "        self.value_norm = Normaliser()\n": "        self.value_norm = Normaliser()\n"
        "        self.smooth = nn.Sequential(nn.Conv1d(1, 4, 3, padding=1), nn.GELU(), nn.Conv1d(4, 1, 1))\n",
        "return self.obs_norm(obs).clamp(-MAX_OBS, MAX_OBS)": "x = self.obs_norm(obs).reshape(-1, obs.shape[-1])\n"
        "        return self.smooth(x.view(len(x), 1, -1)).reshape(obs.shape).detach()",
        # It ignores an entry, and takes the logarithm of the others.
        "    rows = np.reshape(obs, (len(obs), -1))\n": "    rows = np.reshape(obs, (len(obs), -1))\n"
        "    rows = np.sign(rows) * np.log1p(np.abs(rows))\n",
        "flatten_obs(obs[key], entry, dtype)": 'flatten_obs(obs[key.replace("achieved", "desired")], entry, dtype)',
    }
    run = train(fork("ppo_continuous", changes), "goals")
    session = exported(run)
    assert {*signature(session.get_inputs())} == {"observation", "achieved_goal", "desired_goal"}
    assert_acts_alike(session, run, "goals")


@slow
def test_a_memory_of_several_tensors_becomes_one(run):
    filtered = """
    state = {"sums": torch.zeros(2, 0, 1), "last": torch.zeros(0, 1)}

    def smoothed(obs, episode_start=None):
        nonlocal state
        if len(state["last"]) != len(obs):
            state = {"sums": torch.zeros(2, len(obs), 1), "last": torch.zeros(len(obs), 1)}
        keep = ~torch.tensor(np.full(len(obs), False if episode_start is None else episode_start))[:, None]
        now, sums, last = torch.from_numpy(policy(obs)), state["sums"] * keep, state["last"] * keep
        state = {"sums": torch.stack([sums[0] + now, sums[1] - last]), "last": now}
        return (sums[0] + 2 * sums[1] + now).tanh().numpy()

    return one_or_many(smoothed, spaces)"""
    edit(run / "script.py", {"    return one_or_many(policy, visible)": filtered})
    session = exported(run)
    assert signature(session.get_inputs())["memory"] == ("float", "batch", 3)
    assert_acts_alike(session, run, "vector")


def released_runs():
    quick = ["ppo_continuous-dict", "ppo_discrete-masks", "ppo_atari_lstm"]
    for archive in sorted(RELEASES.glob("*.tar.xz")):
        with tarfile.open(archive) as tar:
            for name in json.load(tar.extractfile(tar.next()))["runs"]:
                yield pytest.param(
                    archive, name, id=f"{archive.name[:7]}-{name}", marks=slow if name in quick else long
                )


@pytest.mark.parametrize(("archive", "name"), list(released_runs()))
def test_a_released_run_gives_its_recorded_actions(archive, name, monkeypatch):
    monkeypatch.syspath_prepend(RELEASES)
    with tarfile.open(archive) as tar:
        wanted = (member for member in tar if member.name.startswith((f"finished/{name}/", f"traces/{name}.")))
        tar.extractall(members=wanted, filter="data")
    session = exported(Path("finished", name))
    shapes, trace = signature(session.get_inputs()), np.load(f"traces/{name}.npz")
    memory = np.zeros((trace["starts"].shape[1], shapes.pop("memory")[2]), np.float32) if "memory" in shapes else None
    for step, starts in enumerate(trace["starts"]):
        inputs = {key: trace["obs" if key == "obs" else f"obs.{key}"][step] for key in shapes}
        if memory is None:
            [actions] = session.run(None, inputs)
        else:
            actions, memory = session.run(None, inputs | {"memory": memory * ~starts[:, None]})
        np.testing.assert_allclose(actions, trace["actions"][step], atol=1e-4)


# ---- refusals ----


def refusal(*words):
    """The message, once it is certain that the old file is whole and that nothing else was left."""
    Path("policy.onnx").write_bytes(b"old")
    before = {*os.listdir()}
    with pytest.raises(ToolError) as error:
        export.main([*map(str, words), "--out", "policy.onnx"])
    assert Path("policy.onnx").read_bytes() == b"old" and {*os.listdir()} == before
    return str(error.value)


@pytest.mark.filterwarnings("ignore:Another version")
def test_a_file_that_acts_differently_is_not_written(run):
    edit(run / "script.py", {MEANS: f"{MEANS} + 0.1 * random.random()"})  # which tracing takes for a constant
    assert "does not act as load_policy does: the actions differ by at most" in refusal(run)


@pytest.mark.parametrize(
    "line",
    [
        "means = means if obs.sum() > 0 else -means",
        pytest.param("means = means if len(obs) < 5 else -means", marks=slow),
        pytest.param("means = torch.from_numpy(np.unwrap(means.detach().numpy()))", marks=slow),
    ],
)
def test_code_that_cannot_be_traced_is_refused(run, line):
    edit(run / "script.py", {MEANS: f"{MEANS}\n        {line}"})
    message = refusal(run)
    assert "cannot be exported" in message
    assert "len(obs)" in line or f"of script.py, `{line}" in message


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
def test_only_an_onnx_file_is_written(out, capsys):
    Path("folder.onnx").mkdir()
    with pytest.raises(SystemExit, match="2"):
        export.main(["run", "--out", out])
    assert "must name a file that ends in .onnx" in capsys.readouterr().err


def test_a_full_disk_leaves_the_old_file_whole(monkeypatch):
    def fail(descriptor):
        raise OSError("No space left on device")

    export.write_whole(Path("new/policy.onnx"), b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        export.write_whole(Path("new/policy.onnx"), b"new")
    assert {path.name: path.read_bytes() for path in Path("new").iterdir()} == {"policy.onnx": b"old"}
