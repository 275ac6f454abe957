"""Two gloo ranks on loopback."""

import signal
import socket
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from helpers import SUPPORT, checkpoint, config, pixel_args, result, rows, start, toy_flags, wait_for

from algos import ppo_atari as single, ppo_atari_multigpu as ppo

SPY = SUPPORT / "rank_spy.py"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def torchrun(*flags):
    launcher = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
    return start(*launcher.split(), "--local-addr=127.0.0.1", SPY, "--preset=cpu", *flags, env=LOOPBACK)


def two_machines(*flags):
    """What torchrun sets up on two machines with one rank each."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    common = LOOPBACK | dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, WORLD_SIZE="2", LOCAL_WORLD_SIZE="1")
    return [start(SPY, "--preset=cpu", *flags, env=common | {"RANK": str(rank)}) for rank in range(2)]


def has_rows(count):
    log = Path("run/metrics.jsonl")
    return lambda: log.exists() and log.read_text().count("\n") >= count


def assert_ranks_agree():
    first, second = (torch.load(f"rank-{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first["agent"], second["agent"], atol=0, rtol=0)  # the statistics too
    torch.testing.assert_close(first["optimizer"]["state"], second["optimizer"]["state"], atol=0, rtol=0)
    assert first["first"]["obs"].shape[1] == 4  # half of the environments
    assert not torch.equal(first["first"]["obs"], second["first"]["obs"])
    assert first["flushes_subnormals"] and second["flushes_subnormals"]
    return first, second


@pytest.mark.long
def test_two_ranks_learn_as_one_and_resume():
    flags = toy_flags("Dot-v0", env_kwargs={"shape": [42, 42]}, num_envs=8, total_timesteps=3840, run_dir="run")
    process = torchrun(*flags)
    wait_for(has_rows(3), process)
    ranks = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGTERM)
    assert "Stopped. To resume" in process.communicate(timeout=30)[0]
    assert not psutil.wait_procs(ranks, timeout=10)[1]
    stopped_at = checkpoint("run")["progress"]["global_step"]
    assert 256 <= stopped_at < 3840

    process = torchrun(*flags)
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    assert output.count(f"steps {stopped_at:,} to 3,840") == output.count("eval_return") == 1
    first, _ = assert_ranks_agree()
    torch.testing.assert_close(checkpoint("run")["agent"], first["agent"], atol=0, rtol=0)
    assert first["agent"]["obs_norm.count"] == first["agent"]["value_norm.count"] == 3840
    assert [row["global_step"] for row in rows("run")] == [*range(128, 3841, 128)]
    assert {row["charts/episodes"] for row in rows("run")} == {128}  # both ranks' one-step episodes
    assert result("run")["eval_returns"] == [10, 10] and config("run")["ranks"] == 2


@pytest.mark.slow
def test_the_curriculum_the_logged_info_and_an_early_stop_span_the_ranks():
    optional = dict(curriculum="learn", log_info="lesson", eval_every=192, stop_at_return=5)
    for rank in two_machines(*toy_flags(env_id="school_envs:School-v0", total_timesteps=640, **optional)):
        output = rank.communicate(timeout=120)[0]
        assert rank.returncode == 0, output
    assert [row["info/lesson.progress"] for row in rows("run")] == pytest.approx([0, 0.1, 0.2])
    assert result("run")["global_step"] == 192 and result("run")["stopped_early"]


@pytest.mark.slow
def test_ranks_play_different_games_and_leave_one_directory():
    flags = toy_flags(env_id="Pong-v5", num_envs=8, total_timesteps=128, eval_episodes=0, run_dir=None)
    for rank in two_machines(*flags):
        output = rank.communicate(timeout=120)[0]
        assert rank.returncode == 0, output
    assert "run directory" not in output and len([*Path("runs").iterdir()]) == 1
    first, second = (rank["first"]["actions"] for rank in assert_ranks_agree())
    assert (first == second).float().mean() < 0.5  # the same noise would give nearly the same actions


@pytest.mark.parametrize(
    ("victim", "number", "statuses"),
    [
        pytest.param(1, signal.SIGKILL, [1, -9], marks=pytest.mark.slow),
        pytest.param(0, signal.SIGTERM, [143, 1], marks=pytest.mark.long),
    ],
)
def test_losing_a_rank_ends_the_other_and_keeps_the_run(victim, number, statuses):
    ranks = two_machines(*toy_flags("Screen-v0", total_timesteps=100_000))
    wait_for(has_rows(3), ranks[0])
    ranks[victim].send_signal(number)
    outputs = [rank.communicate(timeout=30)[0] for rank in ranks]
    assert [rank.returncode for rank in ranks] == statuses and "lost another rank" in outputs[1 - victim]
    assert checkpoint("run")["progress"]["global_step"] >= 128


def test_one_rank_is_ppo_atari():
    runs = [script.train(pixel_args(script, "Dot-v0", dict(shape=[42, 42]))) for script in (ppo, single)]
    torch.testing.assert_close(*(checkpoint(run)["agent"] for run in runs))


def test_the_step_is_along_the_mean_gradient(monkeypatch):
    """This rank's gradient is (3, 0), and the other's (3, 8). Their mean has length 5."""
    monkeypatch.setattr(ppo.dist, "all_reduce", lambda x: x.add_(torch.tensor([3.0, 8.0])))
    monkeypatch.setattr(ppo.dist, "get_world_size", lambda: 2)
    layer = torch.nn.Linear(2, 1, bias=False)
    layer.dtype = torch.float32
    optimizer = ppo.SharedAdam(layer, ppo.Args(max_grad_norm=1))
    layer(torch.tensor([3.0, 0.0])).sum().backward()
    assert optimizer.step() == 5
    np.testing.assert_allclose(optimizer.flat.grad, [0.6, 0.8], rtol=1e-6)


def test_a_rank_takes_the_first_ranks_soap_step(monkeypatch):
    monkeypatch.setattr(ppo, "average", lambda x: x)
    monkeypatch.setattr(ppo.dist, "broadcast", lambda x, src: x.fill_(7 + src))
    agent = torch.nn.ModuleDict({"encoder": torch.nn.Conv2d(2, 1, 1)})
    agent.dtype = torch.float32
    ppo.SharedAdam(agent, ppo.Args()).step()
    assert agent.encoder.weight.flatten().tolist() == [7, 7]


def test_environments_must_divide_among_the_ranks(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(ppo.UsageError, match="--num-envs must be a multiple of the number of ranks, 3"):
        ppo.train(ppo.Args(num_envs=16))


@pytest.mark.learning
@pytest.mark.long
def test_two_ranks_learn_pong():
    process = torchrun("--total-timesteps=150000", "--no-anneal-lr", "--eval-episodes=0", "--no-cuda", "--run-dir=run")
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert result("run")["train_return"] > -15
