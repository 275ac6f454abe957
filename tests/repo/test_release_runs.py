"""A run directory stored by a release opens in every later one. releases/record.py stores them."""

import csv
import hashlib
import importlib
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT
from releases.stored_releases import ARCHIVES, FOLDER, play, read_manifest, run_command, sampled_spread

from benchmark.common.cli import ToolError
from benchmark.common.scripts import load_script, script_of
from benchmark.export import __main__ as export

# In one group, so that the archives are unpacked once. Opening a released script's run must give no warning.
pytestmark = [pytest.mark.xdist_group("releases"), pytest.mark.filterwarnings("error:Another script")]
RUNS = {release: read_manifest(archive)["runs"] for release, archive in ARCHIVES.items()}
# Some of their inputs never varied, and --init-from sets the weights of those to 0.
HAVE_IDLE_INPUTS = ["ppo_continuous-metaworld", "ppo_discrete-2048", "ppo_multimodal-memory"]
TOLERANCE = 1e-4  # policies load in float32, and no recorded discrete action was nearly a tie


def each_run(quick=None, slow=None, unfinished=False):
    """A case for each stored run. Given ids for `quick`, the others are slow; given `slow` too, the rest are long."""
    cases = []
    for release, runs in RUNS.items():
        for name, run in runs.items():
            label = f"{release}-{name}"
            mark = pytest.mark.slow if slow is None or label in slow else pytest.mark.long
            if run["unfinished"] or not unfinished:
                marks = [] if quick is None or label in quick else [mark]
                cases.append(pytest.param(release, name, run, id=label, marks=marks))
    return pytest.mark.parametrize(("release", "name", "run"), cases)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("releases")
    for release, archive in ARCHIVES.items():
        with tarfile.open(archive) as tar:
            tar.extractall(folder / release, filter="data")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(autouse=True)
def unchanged_runs(stored, monkeypatch):
    """Opening a run, in whatever way, changes none of its files and adds none."""

    def files():
        return {path: path.stat().st_mtime_ns for path in stored.glob("*/*/*/**/*") if path.name != ".lock"}

    monkeypatch.syspath_prepend(FOLDER)  # for the environments
    torch.set_num_threads(1)
    before = files()
    yield
    assert files() == before


def todays(run):
    return importlib.import_module(f"algos.{run['script']}")


def trace_of(stored, release, name):
    return dict(np.load(stored / release / "traces" / f"{name}.npz"))


def copy_of(stored, release, name, **changes):
    """With these entries of config.json changed, or these flags."""
    run_dir = Path(shutil.copytree(stored / release / "finished" / name, "copy"))
    config = json.loads((run_dir / "config.json").read_text())
    for key, value in changes.items():
        (config if key in config else config["args"])[key] = value
    (run_dir / "config.json").write_text(json.dumps(config))
    return run_dir


def assert_acts_as_recorded(policy, trace, key="actions"):
    actions = play(policy, trace)
    assert (actions.shape, actions.dtype) == (trace[key].shape, trace[key].dtype)
    np.testing.assert_allclose(actions, trace[key], rtol=0, atol=TOLERANCE)


def logged_steps(run_dir):
    return [json.loads(line)["global_step"] for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


# ---- every stored run ----


@each_run()
def test_load_policy_gives_the_recorded_actions(stored, release, name, run):
    run_dir, trace = stored / release / "finished" / name, trace_of(stored, release, name)
    assert script_of(run_dir) == ROOT / "algos" / f"{run['script']}.py"
    assert_acts_as_recorded(todays(run).load_policy(run_dir), trace)
    for kept in run_dir.glob("checkpoints/*.pt"):
        assert_acts_as_recorded(todays(run).load_policy(kept), trace, f"kept.{kept.stem}")
    if "sampled_spread" in run:  # the deterministic actions do not depend on the policy's learned noise
        torch.manual_seed(0)
        spread = sampled_spread(todays(run).load_policy(run_dir, False), trace)
        assert spread == pytest.approx(run["sampled_spread"], rel=0.1)


@each_run()
def test_evaluate_gives_the_recorded_returns(stored, release, name, run):
    run_dir = stored / release / "finished" / name
    returns = todays(run).evaluate(run_dir, episodes=len(run["eval_returns"]), seed=run["eval_seed"])
    assert returns == pytest.approx(run["eval_returns"], abs=10 * TOLERANCE)


@each_run(quick=["35cbc67-sac_her", "fef73e0-ppo_multimodal-memory"])
def test_benchmark_evaluate_prints_the_recorded_returns(stored, release, name, run, capsys):
    flags = "--episodes", len(run["eval_returns"]), "--seed", run["eval_seed"]
    assert run_command("benchmark.evaluate", stored / release / "finished" / name, *flags) == 0
    returns = capsys.readouterr().out.partition("episodes:")[2].splitlines()[0].split()
    assert [float(x) for x in returns] == pytest.approx(run["eval_returns"], abs=0.01)


@each_run(quick=[], slow=["35cbc67-ppo_discrete-masks", "35cbc67-ppo_atari_lstm", "fef73e0-ppo_multimodal"])
def test_the_exported_file_gives_the_recorded_actions(stored, release, name, run):
    onnxruntime = pytest.importorskip("onnxruntime")
    assert export.main([str(stored / release / "finished" / name), "--out", "policy.onnx"]) == 0
    session, trace = onnxruntime.InferenceSession("policy.onnx"), trace_of(stored, release, name)
    shapes = {entry.name: entry.shape for entry in session.get_inputs()}
    memory = [np.zeros((trace["starts"].shape[1], shapes.pop("memory")[1]), np.float32)] if "memory" in shapes else []
    for step, starts in enumerate(trace["starts"]):
        inputs = {key: trace[key if key in trace else f"obs.{key}"][step] for key in shapes}
        inputs |= {"memory": memory[0] * ~starts[:, None]} if memory else {}
        actions, *memory = session.run(None, inputs)
        np.testing.assert_allclose(actions, trace["actions"][step], atol=TOLERANCE)


@each_run(quick=["35cbc67-ppo_continuous", "35cbc67-sac_continuous", "fef73e0-ppo_discrete-unread_mask"])
def test_a_new_run_starts_from_its_weights(stored, release, name, run):
    """With only the flags that it had, and 35cbc67 had no --tanh-actor."""
    script, source = todays(run), stored / release / "finished" / name
    flags = json.loads((source / "config.json").read_text())["args"]
    flags = {key: x for key, x in flags.items() if key in script.Args.__dataclass_fields__}
    if "tanh_actor" not in flags and hasattr(script.Args, "tanh_actor"):
        del flags["hidden_size"]
    flags |= {key: 0 for key in ("learning_rate", "q_lr", "policy_lr") if key in flags}
    flags |= dict(init_from=source, run_dir="run", total_timesteps=256, eval_episodes=1, keep_every=None)
    weights = [dict(script.load_module(x).named_parameters()) for x in (source, script.train(script.Args(**flags)))]
    assert weights[0].keys() == weights[1].keys()
    for key, old in weights[0].items():
        if old.ndim > 1 and "actor" in key:  # a mask that was not read adds columns at the front
            new = weights[1][key][:, -old.shape[1] :]
            is_connected = new.any(0) if name in HAVE_IDLE_INPUTS else slice(None)
            assert new.any() and torch.equal(new[:, is_connected], old[:, is_connected]), key
    assert json.loads(Path("run/config.json").read_text())["origin"]["global_step"] == run["report"]["steps"]


@pytest.mark.slow
@pytest.mark.parametrize("release", RUNS)
def test_benchmark_report_gives_the_recorded_scores(stored, release):
    assert run_command("benchmark.report", stored / release / "finished", "--out-dir", "report") == 0
    rows = {int(row["seed"]): row for row in csv.DictReader(Path("report/seeds.csv").read_text().splitlines())}
    assert len(rows) == len(RUNS[release])
    for name, run in RUNS[release].items():
        row = rows[run["seed"]]
        assert row["experiment"].startswith(run["script"])
        assert {column: float(row[column]) for column in run["report"]} == pytest.approx(run["report"]), name


@each_run(unfinished=True, quick=["fef73e0-ppo_continuous-batched", "fef73e0-ppo_discrete-pettingzoo"])
def test_an_unfinished_run_resumes_through_its_own_script(stored, release, name, run):
    run_dir = Path(shutil.copytree(stored / release / "unfinished" / name, "moved"))
    if torch.__version__ < "2.11" and "torch.cpu.get_capabilities(" in (run_dir / "script.py").read_text():
        pytest.skip("the stored script needs torch 2.11, and its release required a later one")
    old_log, budget = (run_dir / "metrics.jsonl").read_text(), run["report"]["steps"]
    assert 0 < logged_steps(run_dir)[-1] < budget
    assert run_command(run_dir / "script.py", *run["words"], "--run-dir", run_dir) == 0

    assert (run_dir / "metrics.jsonl").read_text().startswith(old_log)  # a fresh start would have other times
    steps, result = logged_steps(run_dir), json.loads((run_dir / "result.json").read_text())
    assert steps == sorted(set(steps))
    assert steps[-1] == result["global_step"] == budget
    returns = todays(run).evaluate(run_dir, episodes=len(run["eval_returns"]))
    assert returns == pytest.approx(result["eval_returns"], abs=10 * TOLERANCE)
    shutil.rmtree(run_dir)


@each_run(unfinished=True, quick=["35cbc67-sac_continuous", "fef73e0-ppo_continuous"])
def test_todays_script_refuses_an_unfinished_run_and_says_how_to_resume(stored, release, name, run, capsys):
    run_dir = stored / release / "unfinished" / name
    assert run_command(Path(todays(run).__file__), *run["words"], "--run-dir", run_dir) == 2
    assert f"run {run_dir / 'script.py'}" in capsys.readouterr().err


# ---- what upgrading could get wrong ----


@pytest.mark.parametrize("name", ["ppo_continuous", "sac_continuous-dict", "ppo_discrete-masks", "sac_her"])
def test_a_run_that_stored_no_shapes_loads_without_its_environment(stored, name):
    run_dir = copy_of(stored, "35cbc67", name, env_id="moved_envs:Gone-v0")
    assert_acts_as_recorded(todays(RUNS["35cbc67"][name]).load_policy(run_dir), trace_of(stored, "35cbc67", name))


def test_a_run_that_stored_no_shapes_gets_them_from_its_environment(stored):
    """The stored script trains on dm_control's walker, which shows a scalar between two vectors."""
    old, new = load_script(stored / "35cbc67/finished/ppo_continuous/script.py"), todays({"script": "ppo_continuous"})
    flags = dict(env_id="WalkerWalk-v1", env_kwargs={"max_episode_steps": 5}, num_envs=2, total_timesteps=128)
    run_dir = old.train(old.Args(**flags, eval_episodes=2, num_threads=1, run_dir=Path("run")))
    recorded = json.loads((run_dir / "result.json").read_text())["eval_returns"]
    assert new.evaluate(run_dir, episodes=2) == pytest.approx(recorded, abs=TOLERANCE)

    config = run_dir / "config.json"
    config.write_text(config.read_text().replace("WalkerWalk-v1", "moved_envs:Gone-v0"))
    with pytest.raises(ValueError, match=r"did not store the shapes.*moved_envs.*run/script\.py"):
        new.load_policy(run_dir)


def test_a_checkout_with_crlf_line_ends_counts_as_released(stored):
    source = (stored / "fef73e0/finished/ppo_continuous/script.py").read_bytes().replace(b"\n", b"\r\n")
    run_dir = copy_of(stored, "fef73e0", "ppo_continuous", source_sha256=hashlib.sha256(source).hexdigest())
    (run_dir / "script.py").write_bytes(source)
    policy = load_script(script_of(run_dir)).load_policy(run_dir)
    assert script_of(run_dir).parent.name == "algos"
    assert_acts_as_recorded(policy, trace_of(stored, "fef73e0", "ppo_continuous"))


def test_a_fork_is_warned_that_a_released_script_trained_the_run(stored):
    Path("fork.py").write_text((ROOT / "algos/ppo_continuous.py").read_text().replace("nn.Tanh()", "nn.ReLU()"))
    with pytest.warns(UserWarning, match="Another script"):
        load_script(Path("fork.py")).load_policy(stored / "35cbc67/finished/ppo_continuous")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Another script")
def test_an_old_fork_is_exported_after_the_step_that_its_refusal_names(stored, capsys):
    pytest.importorskip("onnxruntime")
    run_dir, edit = copy_of(stored, "fef73e0", "ppo_continuous", source_sha256="0" * 64), "# an edit\n"
    (run_dir / "script.py").write_text((run_dir / "script.py").read_text() + edit)
    assert script_of(run_dir) == run_dir / "script.py"
    with pytest.raises(ToolError, match=r"fork from before BriskRL 0\.2\.0.*replace its script\.py"):
        export.main(["copy", "--out", "policy.onnx"])
    (run_dir / "script.py").write_text((ROOT / "algos/ppo_continuous.py").read_text() + edit)
    assert export.main(["copy", "--out", "policy.onnx"]) == 0
    assert "output actions: tensor(float) [batch, 2]" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 3}, "format 3, from a later release. Upgrade"),
        ({"format": None}, "damaged.*its format is None"),
        ({"format": "1"}, "damaged.*its format is '1'"),
        ({"args": []}, "damaged.*Restore its config.json"),
        ({"args": {}}, "damaged.*Restore its config.json"),
    ],
)
def test_another_format_or_a_damaged_config_is_refused(stored, changes, message):
    run_dir = copy_of(stored, "fef73e0", "ppo_continuous", **changes)
    with pytest.raises(ValueError, match=message) as refusal:
        todays({"script": "ppo_continuous"}).load_policy(run_dir)
    assert refusal.value.exit_status == 2
