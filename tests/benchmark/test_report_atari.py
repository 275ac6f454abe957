"""Human-normalised Atari scores in benchmark.report."""

import csv
from pathlib import Path

import envpool
import pytest
from fake_runs import write_experiment, write_run

from benchmark.report import __main__ as report, plots
from benchmark.report.atari import RANDOM_AND_HUMAN, atari_game
from benchmark.report.scores import collect_scores


def report_on_runs(monkeypatch, *flags):
    monkeypatch.setattr(plots, "write_curves", lambda *_: None)
    assert report.main(["runs", *flags]) == 0


def read_csv(name):
    return list(csv.DictReader(Path("runs", name).read_text("utf-8").splitlines()))


def game_of(**args):
    [[score]] = collect_scores([write_run("run", **args)])[0].values()
    return atari_game(score)


def test_a_game_weighs_the_same_whatever_its_seeds_and_ids(monkeypatch, capsys):
    write_experiment(
        "ppo",
        {
            "Pong-v5": [-20.7, 14.6],  # 0 and 1
            "PongNoFrameskip-v4": [49.9],  # 2
            "Breakout-v5": [116.9, 174.5],  # 4 and 6
            "Qbert-v5": [163.9, 163.9],
            "Pendulum-v1": [-100, -200],
        },
    )
    report_on_runs(monkeypatch)
    games = {row["environment"]: row for row in read_csv("human_normalised.csv")}
    assert {name: float(row["train return"]) for name, row in games.items()} == {
        "Breakout-v5": 5,
        "Pong-v5": 0.5,
        "PongNoFrameskip-v4": 2,
        "Qbert-v5": 0,
    }
    assert float(games["Breakout-v5"]["eval return"]) == pytest.approx(5 + 10 / 28.8, abs=0.001)
    [row] = read_csv("human_normalised_mean.csv")
    assert (row["games"], row["runs"], row["mean"], row["median"]) == ("3", "7", "2.000", "1.000")
    assert 4 / 3 <= float(row["low"]) < 2 < float(row["high"]) <= 8 / 3
    assert read_csv("iqm.csv")[0]["IQM"] == "1.400"  # of 0, 0, 0, 1, 2, 4 and 6, without one at each end
    assert "google-deepmind/dqn_zoo" in capsys.readouterr().out


def test_experiments_on_different_games_get_a_warning(monkeypatch, capsys):
    write_experiment("a", {"Pong-v5": [1], "Seaquest-v5": [1]})
    write_experiment("b", {"Pong-v5": [1]})
    report_on_runs(monkeypatch)
    assert "the experiments cover different games" in capsys.readouterr().out


def test_only_returns_are_normalised(monkeypatch):
    write_experiment("a", {"Pong-v5": [1]})
    report_on_runs(monkeypatch, "--metric", "charts/average_reward")
    assert list(Path("runs").glob("human*")) == []


@pytest.mark.parametrize("prefix", ["", "ale_py:", "gymnasium:"])
@pytest.mark.parametrize(
    "form", ["{}-v5", "ALE/{}-v5", "{}NoFrameskip-v4", "{}NoFrameskip-v0", "{}Deterministic-v4", "{}-ram-v4"]
)
def test_every_spelling_of_an_id(prefix, form):
    assert game_of(env_id=prefix + form.format("UpNDown"), env_kwargs={"episodic_life": False}) == "UpNDown"


@pytest.mark.parametrize(
    "args",
    [
        dict(env_id="Hopper-v5"),
        dict(env_id="Adventure-v5"),
        dict(env_id="my_games:Pong-v0"),
        dict(env_id="Pong-v5", env_kwargs={"max_episode_steps": 100}),
        dict(env_id="Pong-v5", env_kwargs={"mode": 1}),
    ],
)
def test_other_tasks_have_no_human_score(args):
    assert game_of(**args) is None


def test_the_games_are_spelled_as_envpool_spells_them():
    assert len(RANDOM_AND_HUMAN) == 57 and all(random < human for random, human in RANDOM_AND_HUMAN.values())
    assert {f"{game}-v5" for game in RANDOM_AND_HUMAN} <= {*envpool.list_all_envs()}
