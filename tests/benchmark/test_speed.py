"""benchmark.speed's arithmetic and wiring. How fast anything is belongs to the benchmark itself."""

import csv
from pathlib import Path

import pytest
from helpers import replay_args, rows, skip_if_peer_is_broken, toy_args, toy_flags
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from algos import (
    a2c_continuous,
    appo_atari,
    ddpg_continuous,
    dqn_atari,
    dqn_discrete,
    ga3c_atari,
    ppo_atari,
    ppo_atari_lstm,
    ppo_continuous as ppo,
    ppo_discrete,
    ppo_multimodal,
    sac_continuous,
    sac_her,
)
from benchmark.common.cli import ToolError
from benchmark.common.traits import Traits, read_traits
from benchmark.speed import __main__ as speed
from benchmark.speed.contenders import CONTENDERS
from benchmark.speed.peers import __main__ as peers
from benchmark.speed.peers.workload import Workload
from benchmark.speed.rates import Timing, Usage, read_timing, speed_table


def test_start_up_and_compiling_are_kept_out_of_the_rate():
    # 100 steps a second, after a first iteration that took 20 seconds longer. It was logged 26 s after the launch.
    log = [
        {"global_step": 100 * i, "wall_time": 20 + i, "time/simulator": i / 2, "time/inference": i / 8}
        | {"time/update": 20 + i / 4}
        for i in range(1, 6)
    ]
    assert read_timing(log, Usage(first_row_after=26, peak_mb=300)) == Timing(100, 5, 20, 300, 0.5, 0.125, 0.25)


def test_ratios_are_taken_within_a_round():
    rates = {"script": [100, 200, 400], "sb3": [50, 25, 100]}
    timings = {name: [Timing(rate, 1, 0, None, 0, 0, 0) for rate in rounds] for name, rounds in rates.items()}
    _, rates, speed_ups, *_ = speed_table(timings).rows[1]
    assert speed_ups.values == [2, 8, 4]
    assert [str(rates), str(speed_ups)] == ["50 (25 to 100)", "4.00 (2.00 to 8.00)"]


@pytest.mark.slow
def test_a_round_end_to_end():
    """A2C does not learn while it simulates, so its shares of the time add up."""
    flags = toy_flags(script=a2c_continuous, env_id=None, run_dir=None, total_timesteps=None)
    own = ["--against", "envpool", "--rounds", "1", "--steps", "640", "--csv", "speed.csv"]
    speed.main(["--script", a2c_continuous.__file__, *own, "--", *flags])
    script, bare = csv.DictReader(Path("speed.csv").read_text().splitlines())
    assert (script["contender"], bare["contender"], float(bare["update"])) == ("script", "envpool", 0)
    assert (
        float(script["update"]) > 0 and sum(float(script[part]) for part in ("simulator", "inference", "update")) <= 1
    )


# It takes any flags, adds its command line to the file `calls`, and claims RATE steps a second.
STUB = """
import json, pathlib, sys
print(*sys.argv[:-2], file=open("calls", "a"))
run = pathlib.Path(sys.argv[-1].removeprefix("--run-dir="))
args = dict(env_id="A", learning_starts=1000, batch_size=8)
(run / "config.json").write_text(json.dumps(dict(args=args, device="cpu", threads=1)))
times = dict.fromkeys(["time/simulator", "time/inference", "time/update"], 0)
with (run / "metrics.jsonl").open("w") as log:
    for step in (8, 16, 24, 32):
        print(json.dumps(dict(times, global_step=step, wall_time=step / RATE)), file=log)
"""


def test_rounds_alternate_and_each_script_gets_its_own_speed_flags(capsys):
    Path("ours.py").write_text(STUB.replace("RATE", "400") + "TRAITS = {'speed_flags': ['--own=1']}")
    Path("theirs.py").write_text(STUB.replace("RATE", "100"))
    speed.main("--script ours.py --baseline theirs.py --env-id A --against --rounds 2 -- --x=1".split())
    flags = "--env-id=A --x=1 --eval-episodes=0 --learning-starts=8"
    ours, theirs = f"ours.py {flags} --own=1", f"theirs.py {flags}"
    assert Path("calls").read_text().splitlines()[1:] == [ours, theirs, theirs, ours]
    assert "| the baseline script | 100 (100 to 100) | 4.00 (4.00 to 4.00) |" in " ".join(
        capsys.readouterr().out.split()
    )


def test_a_script_is_timed_on_what_it_derives_from_its_real_budget():
    chooses = 'dict(args=args | dict(num_envs=2 if "--total-timesteps=1" in sys.argv else 64), num_envs=0'
    source = STUB.replace("RATE", "1").replace("dict(args=args", chooses)
    Path("ours.py").write_text(source.replace("sys.argv[-1]", 'next(x for x in sys.argv if "--run-dir" in x)'))
    speed.main("--script ours.py --against --rounds 1".split())
    assert Path("calls").read_text().splitlines()[-1].endswith("--num-envs=64")


@pytest.mark.parametrize(("name", "message"), [("sb3", "sb3 cannot do what fork.py does"), ("sb4", "takes .* sb3, ")])
def test_a_peer_that_does_not_fit_is_refused(name, message):
    Path("fork.py").write_text(STUB.replace("RATE", "1"))
    with pytest.raises(ToolError, match=message):
        speed.main(["--script", "fork.py", "--against", name])


@pytest.mark.parametrize("flag", ["--script", "--baseline"])
def test_a_missing_script_is_reported(flag):
    with pytest.raises(ToolError, match=f"no script at missing.py. Check {flag}"):
        speed.main([flag, "missing.py"])


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "script", "task"),
    [
        *((name, ppo, dict(env_id="HalfCheetah-v4")) for name in ["rl_games", "sb3", "sb3-envpool"]),
        *((name, ppo_atari, dict(env_id="Pong-v5", preset="cpu")) for name in ["sb3", "sb3-envpool"]),
        ("sb3", ppo_discrete, dict(env_id="CartPole-v1")),
        ("sb3", ppo_multimodal, dict(env_id="benchmark.example_envs:CameraReach-v0")),
        ("sb3", a2c_continuous, dict(env_id="HalfCheetah-v4", critic_steps=1)),
        ("sb3-envpool", appo_atari, dict(env_id="Pong-v5", preset="cpu")),
        ("sb3-envpool", ga3c_atari, dict(env_id="Pong-v5", preset="cpu", num_steps=4, min_batch_size=64)),
    ],
)
def test_peers_do_the_same_work(name, script, task, tmp_path):
    """As many gradient steps, on as many parameters."""
    skip_if_peer_is_broken(name)
    run = script.train(toy_args(script=script, eval_episodes=0, **task))
    args = script.Args(**script.load_config(run)["args"])
    size = sum(p.numel() for p in script.Agent(args, script.read_spaces(args)).parameters())
    sizes = []
    handle = register_optimizer_step_post_hook(
        lambda optimizer, *_: sizes.append(sum(p.numel() for p in optimizer.param_groups[0]["params"]))
    )
    try:
        peers.PEERS[name](Workload(run, 192, tmp_path))
    finally:
        handle.remove()
    assert [row["global_step"] for row in rows(tmp_path)] == [64, 128, 192]
    assert sizes == [size] * 3 * getattr(args, "update_epochs", 1) * getattr(args, "num_minibatches", 1)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["rl_games", "sb3-envpool"])
def test_a_peers_heads_follow_the_widths_of_the_actor_and_the_critic(name, tmp_path):
    def network(width, outputs):
        hidden = [nn.Linear(17, width), nn.LayerNorm(width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()]
        return nn.Sequential(*hidden, nn.Linear(width, outputs))

    skip_if_peer_is_broken(name)
    work = Workload(ppo.train(toy_args(env_id="HalfCheetah-v4", eval_episodes=0, total_timesteps=1)), 64, tmp_path)
    work.agent.actor, work.agent.critic = network(12, 6), network(20, 1)
    optimizers = []
    with register_optimizer_step_post_hook(lambda optimizer, *_: optimizers.append(optimizer)):
        peers.PEERS[name](work)
    shapes = sorted(p.shape for p in optimizers[0].param_groups[0]["params"])
    assert shapes == sorted(p.shape for p in work.agent.parameters())


def libraries_that_match(traits, args):
    return {name for name in ("rl_games", "sb3", "sb3-defaults") if CONTENDERS[name].matches(traits, args)}


@pytest.mark.parametrize(
    ("script", "flags", "fit"),
    [
        (ppo, {}, {"rl_games", "sb3", "sb3-defaults"}),
        (ppo_discrete, {}, {"sb3", "sb3-defaults"}),
        (ppo_atari_lstm, {}, {"sb3-defaults"}),
        (a2c_continuous, {}, {"sb3-defaults"}),
        (a2c_continuous, {"critic_steps": 1}, {"sb3", "sb3-defaults"}),
        (appo_atari, {}, {"sb3", "sb3-defaults"}),
        (ga3c_atari, {}, {"sb3", "sb3-defaults"}),
        (sac_continuous, {}, {"sb3"}),
        (ppo_multimodal, {}, {"sb3"}),
        (ppo_multimodal, {"memory_size": 8}, set()),
        (ppo, {"critic_only": ["state"]}, {"sb3-defaults"}),
    ],
)
def test_only_peers_that_have_the_algorithm_take_part(script, flags, fit):
    args = vars(script.Args(**flags))
    assert libraries_that_match(read_traits(Path(script.__file__)), args) == fit


def test_the_flags_of_ppo_do_not_make_a_script_ppo():
    assert libraries_that_match(Traits(peer=None), vars(ppo.Args())) == {"sb3-defaults"}


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("script", "task", "optimisers"),
    [
        (sac_continuous, dict(env_id="HalfCheetah-v4", train_frequency=2.0), 3),
        (ddpg_continuous, dict(env_id="HalfCheetah-v4", train_frequency=8.0), 2),
        (ddpg_continuous, dict(env_id="HalfCheetah-v4", td3=True), 1.5),
        (sac_her, dict(env_id="FetchReach-v4", env_kwargs={"max_episode_steps": 5}), 3),
        (dqn_atari, dict(env_id="Pong-v5", dueling=False, train_frequency=16.0), 1),
        (dqn_discrete, dict(env_id="CartPole-v1", dueling=False), 1),
    ],
    ids=["sac", "ddpg", "td3", "her", "dqn", "dqn-vectors"],
)
def test_off_policy_peers_do_the_same_work(script, task, optimisers, tmp_path):
    """As many updates, on as many parameters. Stable-Baselines3 has an optimiser for each network."""
    args, steps = replay_args(script, eval_episodes=0, total_timesteps=1, **task), []
    run = script.train(args)
    handle = register_optimizer_step_post_hook(lambda optimizer, *_: steps.append(optimizer))
    try:
        peers.PEERS["sb3-envpool"](Workload(run, 160, tmp_path))
    finally:
        handle.remove()
    assert len(steps) == optimisers * (160 - 32) / args.train_frequency
    size = sum(p.numel() for optimizer in set(steps) for p in optimizer.param_groups[0]["params"])
    assert size == sum(p.numel() for p in script.Agent(args, script.read_spaces(args)).parameters())


@pytest.mark.slow
@pytest.mark.parametrize(("script", "num_envs"), [("ppo_continuous", 64), ("avg_ppo_continuous", 32)])
def test_a_real_script_is_timed_with_the_batch_of_its_whole_budget(script, num_envs):
    flags = speed.derived_flags(speed.ALGOS / f"{script}.py", [], "HalfCheetah-v4")
    assert f"--num-envs={num_envs}" in flags
