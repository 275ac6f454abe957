"""--keep-every: which policies are kept, what they hold, and loading them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import checkpoint, ppo, same_weights, toy_args, unfinished
from variants import NAMES, each, tiny_args

from benchmark.common.kept_policies import kept_policies


def kept(run):
    return sorted(int(path.stem) for path in Path(run, "checkpoints").iterdir())


@each("ppo_continuous", "sac_continuous", slow=sorted({*NAMES} - {"ppo_continuous", "sac_continuous"}))
def test_policies_are_kept_after_each_multiple_and_at_the_end(script):
    run = script.train(tiny_args(script, total_timesteps=320, keep_every=100))
    assert kept(run) == [128, 256, 320]
    last, whole = torch.load(run / "checkpoints/320.pt", weights_only=True), checkpoint(run)
    assert last.keys() - {"target", "average", "reward_unit", "scale"} == {"agent", "progress", "spaces"}
    assert last["progress"]["global_step"] == 320 and last["spaces"] == whole["spaces"]
    torch.testing.assert_close(last["agent"], whole["agent"], rtol=0, atol=0)
    (run / "checkpoint.pt").unlink()
    assert script.evaluate(run / "checkpoints/128.pt", episodes=2) == [5, 5]


def test_a_kept_policy_is_that_of_a_run_which_ended_there(monkeypatch):
    settings = dict(anneal_lr=False, lambda_decay=0.0, noise_decay=0.0, eval_episodes=0)
    long, plain = ppo.train(toy_args(keep_every=128, **settings)), ppo.train(toy_args(**settings))
    short = ppo.train(toy_args(total_timesteps=128, **settings))
    assert kept(long) == [128, 256] and same_weights(long, plain) and not (plain / "checkpoints").exists()
    obs = np.ones(1)
    expected = ppo.load_policy(short)(obs)
    assert ppo.load_policy(long / "checkpoints/128.pt")(obs) == expected != ppo.load_policy(long)(obs)
    assert ppo.load_policy(short / "checkpoint.pt")(obs) == expected
    monkeypatch.chdir(long / "checkpoints")
    assert ppo.load_policy(shutil.copy("128.pt", "best.pt"))(obs) == expected

    with pytest.raises(ppo.UsageError, match=r"there is no .*100\.pt"):
        ppo.load_policy("100.pt")
    Path("128.pt").write_bytes(b"cut short")
    with pytest.raises(ppo.RunError, match=r"128\.pt is damaged"):
        ppo.load_policy("128.pt")


@pytest.mark.parametrize("save_model", [False, True])
def test_a_restart_from_step_0_destroys_no_policy(save_model, monkeypatch):
    """Either the run keeps no checkpoint, or its checkpoint was damaged and has been deleted."""
    args = toy_args(keep_every=64, eval_every=128, save_model=save_model, run_dir=Path("run"))
    run = unfinished(monkeypatch, args, iterations=3)
    (run / "checkpoint.pt").unlink(missing_ok=True)
    before = {path.name: path.read_bytes() for path in run.glob("checkpoints/*")}
    assert before.keys() == {"64.pt", "128.pt", "192.pt", "best.pt"}
    unfinished(monkeypatch, args, iterations=1)
    assert (run / "checkpoints/192.pt").read_bytes() == before["192.pt"]  # the run has not come so far again
    ppo.train(args)
    for name, content in before.items():
        assert (run / "checkpoints" / name.replace(".pt", "-earlier-1.pt")).read_bytes() == content
    assert list(kept_policies(run)) == [64, 128, 192, 256]
    assert ppo.evaluate(run / "checkpoints/192-earlier-1.pt", episodes=1) == [5]


def test_a_resume_counts_its_period_from_step_0(monkeypatch):
    run = unfinished(monkeypatch, toy_args(keep_every=64, run_dir=Path("run"), total_timesteps=384), iterations=2)
    ppo.train(toy_args(keep_every=100, run_dir=run, total_timesteps=384))
    assert kept(run) == [64, 128, 256, 320, 384]


def test_the_checkpoints_of_another_program_are_not_dropped():
    Path("run/checkpoints").mkdir(parents=True)
    Path("run/checkpoints/500.pt").write_text("theirs")
    with pytest.raises(ppo.UsageError, match=r"no readable config\.json"):
        ppo.train(toy_args(run_dir=Path("run")))
    assert Path("run/checkpoints/500.pt").read_text() == "theirs"
