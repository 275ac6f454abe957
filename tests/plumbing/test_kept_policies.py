"""--keep-every: which policies are kept, what they hold, and loading them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import checkpoint, ppo, same_weights, toy_args, unfinished
from variants import each, tiny_args


def kept(run):
    return sorted(int(path.stem) for path in Path(run, "checkpoints").iterdir())


@each("Run", "load_policy", others=pytest.mark.slow)
def test_policies_are_kept_after_each_multiple_and_at_the_end(script):
    run = script.train(tiny_args(script, total_timesteps=320, keep_every=100))
    assert kept(run) == [128, 256, 320]
    last, whole = torch.load(run / "checkpoints/320.pt", weights_only=True), checkpoint(run)
    assert last.keys() - {"target", "average", "reward_unit"} == {"agent", "progress", "spaces"}
    assert last["progress"]["global_step"] == 320 and last["spaces"] == whole["spaces"]
    torch.testing.assert_close(last["agent"], whole["agent"], rtol=0, atol=0)
    (run / "checkpoint.pt").unlink()
    assert script.evaluate(run / "checkpoints/128.pt", episodes=2) == [5, 5]


def test_a_kept_policy_is_that_of_a_run_which_ended_there(monkeypatch):
    settings = dict(anneal_lr=False, lambda_decay=0.0, noise_decay=0.0, eval_episodes=0)
    long, plain = ppo.train(toy_args(keep_every=128, **settings)), ppo.train(toy_args(**settings))
    short = ppo.train(toy_args(total_timesteps=128, **settings))
    assert kept(long) == [128, 256] and same_weights(long, plain) and not (plain / "checkpoints").exists()
    obs = np.ones(checkpoint(long)["spaces"]["obs_shape"])
    expected = ppo.load_policy(short)(obs)
    assert ppo.load_policy(long / "checkpoints/128.pt")(obs) == expected != ppo.load_policy(long)(obs)
    assert ppo.load_policy(short / "checkpoint.pt")(obs) == expected
    monkeypatch.chdir(long / "checkpoints")
    assert ppo.load_policy(shutil.copy("128.pt", "best.pt"))(obs) == expected

    with pytest.raises(ppo.UsageError, match=r"there is no 100.pt. .* are \[128, 256\]"):
        ppo.load_policy("100.pt")
    Path("128.pt").write_bytes(b"cut short")
    with pytest.raises(ppo.RunError, match=r"128.pt is damaged. Restore a copy, or choose another"):
        ppo.load_policy("128.pt")


def test_resuming_drops_the_policies_beyond_the_checkpoint(monkeypatch):
    run = unfinished(monkeypatch, toy_args(keep_every=64, run_dir=Path("run")), iterations=2)
    for name in ("192.pt", "best.pt"):  # the first, as if the run had been killed before its next save
        shutil.copy(run / "checkpoints/64.pt", run / "checkpoints" / name)
    ppo.train(toy_args(keep_every=1000, run_dir=run))
    assert {path.stem for path in (run / "checkpoints").iterdir()} == {"64", "128", "256", "best"}


def test_the_checkpoints_of_another_program_are_not_dropped():
    Path("run/checkpoints").mkdir(parents=True)
    Path("run/checkpoints/500.pt").write_text("theirs")
    with pytest.raises(ppo.UsageError, match=r"no readable config\.json"):
        ppo.train(toy_args(run_dir=Path("run")))
    assert Path("run/checkpoints/500.pt").read_text() == "theirs"
