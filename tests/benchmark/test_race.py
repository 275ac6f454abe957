"""benchmark.speed --to-score: the rule, the stopping, the tables, and the peers on their published settings."""

import csv
import json
import math
import statistics
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import rows, skip_if_peer_is_broken
from hypothesis import given, strategies as st

from benchmark.common.cli import ToolError
from benchmark.common.run_directories import EPISODES, RETURN, read_args
from benchmark.speed import __main__ as speed
from benchmark.speed.peers import __main__ as peers, published
from benchmark.speed.peers.workload import Workload
from benchmark.speed.race import Finish, TrainingReturn, race_table, run_to_score


def test_rows_count_for_as_many_episodes_as_they_hold():
    recent = TrainingReturn(num_envs=28)  # which leaves 100 finished episodes
    for row in [{RETURN: 1000, EPISODES: 5}, {RETURN: 10, EPISODES: 90}, {}, {RETURN: None, EPISODES: 9}]:
        recent.add(row)
    assert not recent.reaches(0)  # on 95
    recent.add({RETURN: 50, EPISODES: 25})
    assert recent.mean == 20 and recent.reaches(20) and not recent.reaches(20.01)


@given(st.integers(1, 1000), st.lists(st.tuples(st.integers(-99, 99), st.integers(1, 80)), min_size=1))
def test_the_training_return_is_the_mean_of_the_latest_episodes(num_envs, log):
    recent = TrainingReturn(num_envs)
    for mean, count in log:
        recent.add({RETURN: mean, EPISODES: count})
    episodes = [mean for mean, count in log for _ in range(count)]
    assert recent.mean == pytest.approx(statistics.fmean(episodes[-max(128 - num_envs, 64) :]))


@pytest.mark.parametrize("together", [True, False], ids=["episodes-end-together", "episodes-end-in-turn"])
@pytest.mark.parametrize("num_envs", [1, 8, 32, 64])
def test_the_same_learner_takes_as_long_with_any_number_of_environments(num_envs, together):
    """Time is counted in episodes' worth of steps, and the policy at time t is worth t."""

    def time_to(score):
        recent, now, count = TrainingReturn(num_envs), 0, num_envs if together else 1
        while not recent.reaches(score):
            now += count
            recent.add({RETURN: now - num_envs / 2, EPISODES: count})
        return now

    delays = [time_to(score) - score for score in np.arange(128.25, 192, 0.5)]
    assert statistics.fmean(delays) == pytest.approx(64)


# Row i has 64 episodes with a return of i x the seed x GAIN. ENDING is what it does after five rows.
FAKE = """
import json, os, pathlib, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
flags = dict(word.removeprefix("--").split("=") for word in sys.argv[1:])
run, seed = pathlib.Path(flags["run-dir"]), int(flags.get("seed", 1))
args = dict(num_envs=64, seed=seed, env_id=flags.get("env-id"))
(run / "config.json").write_text(json.dumps(dict(args=args, device="cpu", threads=1, pid=os.getpid())))
log = [{"global_step": 100 * i, "charts/episodes": 64, "charts/episodic_return": i * seed * GAIN} for i in range(1, 6)]
text = "".join(json.dumps(row) + "\\n" for row in log)
with (run / "metrics.jsonl").open("w") as file:  # in two parts, of which the first ends within a row
    print(text[:150], end="", file=file, flush=True)
    time.sleep(0.05)
    file.write(text[150:])
if flags.get("total-timesteps") != "1":
    ENDING
"""
HANG = "time.sleep(600)"


def fake(name="fake.py", gain=10, ending="pass"):
    Path(name).write_text(FAKE.replace("GAIN", str(gain)).replace("ENDING", ending))
    return name


def test_a_contender_is_killed_at_the_first_row_that_reaches_the_score():
    finish = run_to_score([fake(ending=HANG), "--run-dir=run"], Path("run"), score=25)
    assert (finish.outcome, finish.steps, finish.training_return) == ("reached", 300, 30)
    assert not psutil.pid_exists(json.loads(Path("run/config.json").read_text())["pid"])


def test_a_contender_is_stopped_even_if_it_never_logs():
    finish = run_to_score(["-c", f"import time; {HANG}"], Path("run"), score=0, limit=0.1)
    assert finish == Finish("stopped", 0.1, 0, None)


def test_a_contender_that_spends_its_budget_keeps_its_last_return():
    finish = run_to_score([fake(), "--run-dir=run"], Path("run"), score=51)
    assert (finish.outcome, finish.steps, finish.training_return) == ("budget spent", 500, 50)


@pytest.mark.parametrize(("code", "message"), [("1 / 0", "run failed: ZeroDivisionError"), ("", "without a row")])
def test_a_broken_contender_is_not_reported_as_slow(code, message):
    with pytest.raises(ToolError, match=message):
        run_to_score(["-c", code], Path("run"), score=0)


def read_csv():
    return list(csv.DictReader(Path("race.csv").read_text().splitlines()))


def test_a_race_runs_three_seeds_and_stops_the_others_at_three_times_the_scripts_time(capsys):
    scripts = ["--script", fake(), "--baseline", fake("slow.py", gain=1, ending=HANG)]
    speed.main([*scripts, "--against", "--to-score", "60", "--csv", "race.csv"])
    ours, theirs = read_csv()[:3], read_csv()[3:]
    assert [(row["seed"], row["outcome"], row["steps"], row["training_return"]) for row in ours] == [
        ("1", "budget spent", "500", "50.0"),
        ("2", "reached", "300", "60.0"),
        ("3", "reached", "200", "60.0"),
    ]
    assert [row["outcome"] for row in theirs] == ["stopped"] * 3
    assert [float(row["seconds"]) for row in theirs] == pytest.approx(
        [3 * float(row["seconds"]) for row in ours], abs=1e-3
    )
    assert "more than 3.00" in capsys.readouterr().out


def test_a_failure_keeps_the_finishes_before_it(monkeypatch):
    monkeypatch.setattr(speed, "PATIENCE", math.inf)
    scripts = ["--script", fake(), "--baseline", fake("broken.py", gain=-1, ending="sys.exit('no luck')")]
    with pytest.raises(ToolError, match="baseline failed: no luck"):
        speed.main([*scripts, "--against", "--to-score", "0", "--csv", "race.csv"])
    assert [(row["contender"], row["outcome"]) for row in read_csv()] == [("script", "reached")]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--to-score nan", "must be a finite number"),
        ("--to-score 1 --steps 5", "pass --total-timesteps after --"),
        ("--to-score 1 -- --seed=4", "Remove --seed"),
        ("--to-score 1 --against envpool", "envpool cannot race"),
        ("--to-score 1 --env-id Swimmer-v4", "rl_games and sb3 for .* not for Swimmer-v4. Pass --against"),
        ("--to-score 1 --against sb3 -- --env-id=Ant-v5", "not for Ant-v5"),
    ],
)
def test_what_a_race_refuses(words, message):
    with pytest.raises(ToolError, match=message):
        speed.main(["--script", fake(), *words.split()])


@pytest.mark.parametrize(("env_id", "sb3"), [("HalfCheetah-v4", "sb3"), ("Humanoid-v4", "sb3-envpool")])
def test_stable_baselines3_races_on_envpool_where_gymnasiums_task_differs(env_id, sb3):
    assert speed.installed_contenders(speed.Flags(env_id=env_id, to_score=0)) == ["script", "rl_games", sb3]


def test_an_off_policy_script_races_stable_baselines3_alone_and_on_fewer_episodes():
    script = Path(fake())
    script.write_text('TRAITS = {"off_policy": True}\n' + script.read_text())
    assert speed.installed_contenders(speed.Flags(script=script, to_score=0)) == ["script", "sb3"]
    recent = TrainingReturn(num_envs=4, episodes=12)
    recent.add({RETURN: 0, EPISODES: 50})
    recent.add({RETURN: 10, EPISODES: 6})
    assert recent.mean == 7.5 and recent.reaches(7.5)


def times_and_speed_ups(ours, theirs):
    """The peer's rows, with the median last. Negative seconds stand for a run that ended short of the score."""
    finishes = {
        name: [Finish("reached" if x > 0 else "stopped", abs(x), 0, 0) for x in seconds]
        for name, seconds in [("script", ours), ("sb3", theirs)]
    }
    return [tuple(row[3:5]) for row in race_table(finishes, "Task", 1).rows[len(ours) + 1 :]]


def test_a_median_is_exact_if_no_stopped_run_can_change_it():
    assert times_and_speed_ups([10, 20, 30], [25, 30, -90]) == [
        ("25.0", "2.50"),
        ("30.0", "1.50"),
        ("more than 90.0", "more than 3.00"),
        ("30.0", "2.50"),
    ]
    assert times_and_speed_ups([10, 20, 30], [-30, -60, 45])[-1] == ("more than 45.0", "more than 3.00")
    assert times_and_speed_ups([10, 20, 30], [-30, 40, 50])[-1] == ("40.0 to 50.0", "2.00")


def test_a_script_that_misses_the_score_claims_no_speed_up():
    assert times_and_speed_ups([-10, -10, -10], [20, -30, -30]) == [
        ("20.0", "less than 2.00"),
        ("more than 30.0", "n/a"),
        ("more than 30.0", "n/a"),
        ("more than 30.0", "n/a"),
    ]


@pytest.mark.parametrize("env_id", published.TASKS)
def test_rl_games_publishes_settings_for_each_task(env_id):
    config = published.rl_games_params(env_id)["config"]
    assert (config["env_config"]["env_name"], config["lr_schedule"]) == (env_id, "adaptive")


def test_the_zoos_settings():
    cheetah, humanoid = published.zoo_settings("HalfCheetah-v4"), published.zoo_settings("Humanoid-v4")
    assert (cheetah["batch_size"], cheetah["n_epochs"], cheetah["learning_rate"]) == (64, 20, 2.0633e-05)
    assert (humanoid["batch_size"], humanoid["gamma"], humanoid["policy_kwargs"]["net_arch"]) == (256, 0.95, [256, 256])
    assert "policy_kwargs" not in published.zoo_settings("Walker2d-v4")
    assert published.zoo_settings("Ant-v4") == {}


def train_peer(name, seed=1, **env_kwargs):
    """One batch of Hopper. Returns the peer's folder."""
    skip_if_peer_is_broken(name)
    run, out_dir = Path("script"), Path(f"run-{len(list(Path().glob('run-*')))}")
    run.mkdir(exist_ok=True)
    out_dir.mkdir()
    args = dict(env_id="Hopper-v4", env_kwargs=env_kwargs, seed=seed, num_envs=5, cuda=False)
    (run / "config.json").write_text(json.dumps(dict(args=args, threads=1)))
    (run / "script.py").write_text("TRAITS = {}")
    peers.PEERS[f"race:{name}"](Workload(run, 1, out_dir))
    return out_dir


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "num_envs", "episodes"),
    [("rl_games", 64, 64 * 10), ("sb3", 1, 102), ("sb3-envpool", 1, 102)],  # rl_games spends a step on each reset
)
def test_peers_log_raw_returns(name, num_envs, episodes):
    """Each of 5 steps pays exactly 7, although rl_games learns from a tenth of that and the zoo normalises it."""
    task = dict(max_episode_steps=5, healthy_reward=7.0, forward_reward_weight=0.0, ctrl_cost_weight=0.0)
    out_dir = train_peer(name, **task)
    assert {row[RETURN] for row in rows(out_dir)} == {35}
    assert sum(row[EPISODES] for row in rows(out_dir)) == episodes
    assert read_args(out_dir) == {"num_envs": num_envs}


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["rl_games", "sb3", "sb3-envpool"])
def test_the_races_seed_fixes_a_peers_run(name):
    first, again, other = ([row[RETURN] for row in rows(train_peer(name, seed))] for seed in (1, 1, 2))
    assert first == again != other
