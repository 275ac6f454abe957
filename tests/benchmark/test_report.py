"""benchmark.report, on run directories whose scores are known."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from fake_runs import write_experiment, write_run
from helpers import start
from hypothesis import HealthCheck, given, settings, strategies as st
from PIL import Image

from benchmark.common.cli import ToolError
from benchmark.common.run_directories import RETURN, find_run_dirs, latest_progress, read_rows
from benchmark.report import __main__ as report, plots
from benchmark.report.scores import collect_scores


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def svg_texts(path):
    return [node.text for node in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")]


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(plots, "write_curves", lambda *_: None)


def collect(metric=RETURN):
    return collect_scores(find_run_dirs([Path("runs")]), metric)


def test_tables_and_figures(capsys):
    write_experiment("my_ppo", {"Hopper-v4": [1000, 2000, 3000], "Pendulum-v1": [-150, -250]})
    assert report.main(["runs"]) == 0
    hopper, pendulum = read_csv("runs/scores.csv")
    assert (hopper["seeds"], hopper["train return"], hopper["train return std"]) == ("3", "2000", "1000")
    assert (hopper["eval return"], hopper["Tianshou PPO"], hopper["minutes"]) == ("2010", "2483", "1.0")
    assert (pendulum["train return"], pendulum["Tianshou PPO"]) == ("-200.0", "")
    assert [float(row["train_return"]) for row in read_csv("runs/seeds.csv")] == [1000, 2000, 3000, -150, -250]
    printed = capsys.readouterr().out
    for text in (printed, Path("runs/scores.md").read_text(encoding="utf-8")):
        assert "2000 ± 1000" in text and "standard deviation" in text and "mean of 10 seeds, -v3 tasks" in text
    assert "want of a reference (--reference ID LOW HIGH): Pendulum-v1" in printed
    assert r"Hopper-v4 & my\_ppo & 3 & 1000 & 2000 $\pm$ 1000" in " ".join(Path("runs/scores.tex").read_text().split())
    assert "over 2 to 3 seeds, each averaged in 50 bins" in Path("runs/curves.txt").read_text("utf-8")
    for name in ("curves_steps", "curves_time"):
        assert [text for text in svg_texts(f"runs/{name}.svg") if "_" in text or "seeds" in text] == ["my_ppo"]
        assert Path(f"runs/{name}.pdf").read_bytes().startswith(b"%PDF")
        pixels = np.array(Image.open(f"runs/{name}.png").convert("RGB"))
        assert (pixels == (0x00, 0x72, 0xB2)).all(-1).sum() > 1000


@pytest.mark.parametrize(("against_time", "end"), [(False, 1000), (True, 60)])
def test_the_line_is_the_mean_and_the_band_one_deviation(against_time, end):
    write_experiment("ppo", {"Hopper-v4": [1000, 2000, 3000]})
    figure = plots.draw(collect()[0], RETURN, against_time)
    x, y = figure.axes[0].lines[0].get_data()
    assert (x[0], x[-1]) == (end / 10, end) and y == pytest.approx(2000 * x / end)
    assert figure.axes[0].collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(3000)


def test_adding_an_experiment_changes_no_other_number(no_figures):
    write_experiment("a", {"Hopper-v4": [2483, 2483 * 2], "Ant-v4": [0, 3141 * 3]})
    report.main(["runs", "--out-dir", "alone"])
    write_experiment("b", {"Hopper-v4": [9000, 9001], "Ant-v4": [1, 2]})
    report.main(["runs", "--out-dir", "both"])
    [alone], (beside, _) = read_csv("alone/iqm.csv"), read_csv("both/iqm.csv")
    assert alone == beside and alone["IQM"] == "1.500"
    [pair] = read_csv("both/improvement.csv")
    assert (pair["experiment"], pair["improves on"], pair["probability"]) == ("b", "a", "0.750")


def test_own_reference(no_figures):
    write_experiment("a", {"Pendulum-v1": [-400, -200]})
    report.main(["runs", "--reference", "Pendulum-v1", "-1100", "-100"])
    assert read_csv("runs/iqm.csv")[0]["IQM"] == "0.800"


def test_another_metric_weighs_rows_by_their_episodes(no_figures):
    run = write_run("runs/a")
    log = [(900, 1, 1000.0), (950, 3, 1.0), (1000, 1, 5.0)]
    names = ("global_step", "charts/episodes", "charts/average_reward")
    (run / "metrics.jsonl").write_text("".join(json.dumps(dict(zip(names, x), wall_time=1)) + "\n" for x in log))
    report.main(["runs", "--metric", "charts/average_reward"])
    [row] = read_csv("runs/scores_charts_average_reward.csv")
    assert row["charts/average_reward"] == "2.000" and "Tianshou PPO" not in row
    with pytest.raises(ToolError, match=r"no run logged 'reward'.*charts/average_reward"):
        report.main(["runs", "--metric", "reward"])


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("result.json", None, "unfinished, at 100%"),
        ("result.json", '{"global_st', "result.json is missing or damaged"),
        ("result.json", '{"global_step": 1, "wall_time": 1, "train_return": NaN, "eval_returns": []}', "result.json"),
        ("config.json", "[]", "config.json is missing or damaged"),
        ("config.json", '{"format": 3}', "needs a newer BriskRL"),
        ("script.py", None, "script.py is missing"),
        ("metrics.jsonl", "", "metrics.jsonl is damaged: it stops at step 0 of 1,000"),
        ("metrics.jsonl", '{"global_step": 400, "wall_time": 1}\n{"glo', "stops at step 400 of 1,000"),
        ("metrics.jsonl", None, "metrics.jsonl is missing"),
        ("metrics.jsonl", 'junk\n{"global_step": 1, "wall_time": 1}\n', "line 1 of metrics.jsonl is damaged"),
    ],
)
def test_damaged_run_is_named_and_left_out(name, content, reason):
    write_run("runs/good", 100)
    path = write_run("runs/bad", 900, seed=2) / name
    path.unlink() if content is None else path.write_text(content)
    scores, [note] = collect()
    assert [score.value for score in scores["Hopper-v4", "ppo"]] == [100]
    assert str(path.parent) in note and reason in note


def test_crashed_run_does_not_count():
    write_experiment("ppo", {"Hopper-v4": [1, 2, 3, 4]})
    crashed = write_run("runs/crashed", 1000, seed=5, finished=False)
    scores, notes = collect()
    assert len(scores["Hopper-v4", "ppo"]) == 4 and notes == [f"Left out {crashed}: unfinished, at 40%"]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 200))
def test_a_log_cut_anywhere_gives_its_whole_rows(cut):
    text = "".join(json.dumps({"global_step": i, "wall_time": 0.5}) + "\n" for i in range(6))[:cut]
    Path("log").write_text(text)
    assert [row["global_step"] for row in read_rows(Path("log"))] == list(range(text.count("}")))


def test_experiments_are_told_apart_by_flags_and_source_but_not_by_device():
    write_run("runs/a", 1, cuda=True)
    write_run("runs/b", 2, seed=2, cuda=False, eval_every=100, config={"format": 1})
    write_run("runs/c", 3, gamma=0.9)
    write_run("runs/d", 4, exp_name="fork")
    write_run("runs/e", 5, exp_name="fork", source="# edited")
    groups = {label: [score.value for score in group] for (_, label), group in collect()[0].items()}
    assert (groups.pop("ppo (gamma=0.99)"), groups.pop("ppo (gamma=0.9)")) == ([1, 2], [3])
    assert sorted(groups.values()) == [[4], [5]] and all(label.startswith("fork (source ") for label in groups)


def test_a_seed_counts_once():
    write_run("runs/a")
    write_run("runs/copy")
    assert len(find_run_dirs([Path("runs"), Path("runs/a").absolute()])) == 2
    scores, [note] = collect()
    assert len(scores["Hopper-v4", "ppo"]) == 1 and "repeats seed 1" in note


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (dict(total_timesteps=2000), "mixes budgets: 1000 steps; 2000 steps"),
        (dict(config={"backend": "gymnasium"}), "mixes protocols"),
        (dict(env_kwargs={"repeat_action_probability": 0.25}), "mixes protocols"),
        (dict(eval_env_kwargs={"level": 2}), "mixes protocols"),
    ],
)
def test_mixtures_get_a_warning(change, warning):
    write_run("runs/a")
    write_run("runs/b", seed=2, **change)
    [note] = collect()[1]
    assert warning in note


def test_nothing_to_report():
    write_run("runs/a", finished=False)
    with pytest.raises(ToolError, match=r"(?s)no finished run.*at 40%"):
        report.main(["runs"])
    with pytest.raises(ToolError, match="not a directory"):
        report.main(["rnus"])
    assert [path.name for path in Path("runs").iterdir()] == ["a"]


def test_names_stay_text():
    name = r"=1+1 | $\bad_50%$"
    write_run("runs/a", exp_name=name, env_id="my_pkg:ns/Toy-v0")
    report.main(["runs"])  # matplotlib would raise on that name as mathematics
    assert read_csv("runs/scores.csv")[0]["experiment"] == "'" + name
    assert r"=1+1 \| \$\\bad_50%\$" in Path("runs/scores.md").read_text(encoding="utf-8")
    assert r"=1+1 \textbar{} \$\textbackslash{}bad\_50\%\$" in Path("runs/scores.tex").read_text()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX pipes")
def test_a_closed_pipe_is_not_blamed_on_the_disk():
    write_run("runs/one")
    reader, writer = os.pipe()
    os.close(reader)
    process = start("-u", "-m", "benchmark.report", "runs", stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (process.communicate(timeout=60)[1], process.returncode) == ("", 141)


def test_versions_of_an_environment_are_kept_apart():
    for seed in (1, 2):
        write_run(f"runs/old/{seed}", 1, seed=seed, env_id="mine:A", env_source="a" * 64)
    write_run("runs/other", 5, env_id="theirs:B", env_source="c" * 64)
    assert collect()[1] == []
    for seed in (1, 2, 3):
        write_run(f"runs/new/{seed}", 10, seed=seed, env_id="mine:A", env_source="b" * 64)
    scores, [warning] = collect()
    assert {task: [score.value for score in group] for (task, _), group in scores.items()} == {
        "mine:A (source aaaaaaaa)": [1, 1],
        "mine:A (source bbbbbbbb)": [10, 10, 10],
        "theirs:B": [5],
    }
    assert "mine:A mixes versions of the environment's source" in warning


def test_a_null_metric_is_skipped():
    log = write_run("runs/a") / "metrics.jsonl"
    values = {950: 3, 1000: None}
    log.write_text(
        "".join(json.dumps({"global_step": n, "wall_time": 1, RETURN: x, "x": x}) + "\n" for n, x in values.items())
    )
    [[score]] = collect("x")[0].values()
    assert (score.value, score.curve.steps.tolist(), latest_progress(log.parent)) == (3, [950], (1000, 3))


def test_the_legend_shows_names_as_they_are():
    for name in ("__base__", "a&amp;b"):
        write_run(f"runs/{name}", exp_name=name)
    [legend] = plots.draw(collect()[0], RETURN, against_time=False).legends
    assert [text.get_text() for text in legend.get_texts()] == ["__base__", "a&amp;b"]


def test_the_users_labels_and_order_hold_in_every_table_and_figure():
    for name, score in (("a", 1), ("b", 2), ("c", 3)):
        write_experiment(name, {"Hopper-v4": [score], "Ant-v4": [score] if name != "c" else []})
    names = ["--label", "runs/b", "Ours $1", "--label", "a", "Base", "--title", "Ant-v4", "Quadruped"]
    report.main(["runs", *names, "--order", "c", "Base", "--ylabel", "Metres"])
    order = ["c", "Base", "Ours $1"]
    assert [row["experiment"] for row in read_csv("runs/scores.csv")] == order[1:] + order
    assert [row["experiment"] for row in read_csv("runs/iqm.csv")] == order
    assert [row["improves on"] for row in read_csv("runs/improvement.csv")] == ["c", "c", "Base"]
    texts = svg_texts("runs/curves_steps.svg")
    assert texts[-3:] == order and {"Quadruped", "Hopper-v4", "Metres"} <= {*texts}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("runs --label z Z", "'z' is neither an experiment nor the folder of one. The experiments are:\n  a\n  b"),
        ("runs --label runs All", "two experiments would be called 'All' on Hopper-v4"),
        ("runs --label a b", "two experiments would be called 'b'"),
        ("runs --title Ant-v4 Ant", "the environments are: Hopper-v4"),
        ("runs --reference Hopper-v4 1 1", "two different numbers"),
        ("runs --metric eval/episodic_return", "(?s)no finished run.*Train with --eval-every"),
        ("--order a runs", "before the flags"),
    ],
)
def test_a_refusal_writes_nothing(words, message):
    for name in "ab":
        write_experiment(name, {"Hopper-v4": [1]})
    with pytest.raises(ToolError, match=message):
        report.main(words.split())
    assert sorted(path.name for path in Path("runs").iterdir()) == ["a", "b"]


@pytest.mark.parametrize(
    ("words", "probability"),
    [
        ("--metric eval/success_rate", "1.000"),
        ("--metric eval/success_rate --lower-is-better", "0.000"),
        ("--metric info/cost", "1.000"),
        ("--metric info/cost --no-lower-is-better", "0.000"),
    ],
)
def test_which_way_is_better(words, probability, no_figures):
    write_run("runs/a", exp_name="a", evaluations={1000: 0.2})
    write_run("runs/b", exp_name="b", evaluations={1000: 0.7})
    report.main(["runs", *words.split()])
    [row] = read_csv(*Path("runs").glob("improvement_*.csv"))
    assert (row["experiment"], row["probability"]) == ("b", probability)


def test_one_label_joins_experiments_that_differ_by_task(no_figures):
    write_run("runs/ours/1", 2483, gamma=0.9)
    write_run("runs/ours/2", 0, env_id="Ant-v4")
    report.main(["runs", "--label", "runs/ours", "Ours"])
    assert [(row["experiment"], row["runs"], row["IQM"]) for row in read_csv("runs/iqm.csv")] == [
        ("Ours", "2", "0.500")
    ]


def test_evaluations_in_the_log_make_a_curve_and_the_last_is_the_score():
    for seed, rate in ((1, 0.5), (2, 0.7)):
        write_run(f"runs/{seed}", seed=seed, evaluations={400: 0.1, 800: rate})
    scores, notes = collect("eval/episodic_return")
    assert [score.value for score in scores["Hopper-v4", "ppo"]] == [5, 7] and not notes
    x, y = plots.draw(scores, "eval/episodic_return", against_time=False).axes[0].lines[0].get_data()
    assert (x.tolist(), y.tolist()) == ([400, 800], [1, 6])


def test_evaluations_on_another_task_are_not_compared():
    write_run("runs/easy", evaluations={1000: 0.9})
    write_run("runs/full", evaluations={1000: 0.2}, eval_env_kwargs={"level": 9})
    tasks = [task for task, _ in collect("eval/success_rate")[0]]
    assert sorted(tasks) == ['Hopper-v4 (deterministic with {"level": 9})', "Hopper-v4 (deterministic)"]


@pytest.mark.parametrize(("third_stop", "reached", "steps"), [(None, "2 of 3", "300.0"), (900, "3 of 3", "500.0")])
def test_a_run_that_reached_its_target_counts_and_cuts_no_curve_short(third_stop, reached, steps, no_figures):
    for seed, stop in enumerate([200, 400, third_stop], 1):
        rates = dict.fromkeys(range(100, 1001, 100), 0.3) | {stop: 0.9}
        write_run(f"runs/{seed}", seed=seed, evaluations=rates, stop_at=stop, stop_at_success=0.9)
    report.main(["runs"])
    [row] = read_csv("runs/scores.csv")
    assert (row["seeds"], row["reached target"], row["steps to target"]) == ("3", reached, steps)
    assert [row["stopped_early"] for row in read_csv("runs/seeds.csv")] == ["True", "True", str(bool(third_stop))]

    scores, notes = collect("eval/success_rate")
    line, stars = plots.draw(scores, "eval/success_rate", against_time=False).axes[0].lines
    curve = dict(zip(*line.get_data()))
    assert not notes and max(curve) == (third_stop or 1000)
    assert [curve[step] for step in (100, 300, 800)] == pytest.approx([0.3, 0.5, 0.7])
    assert list(stars.get_xdata()) == [200, 400, 900][: 3 if third_stop else 2]
