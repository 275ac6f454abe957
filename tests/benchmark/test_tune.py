"""benchmark.tune, with real child processes and a real database."""

import json
import shlex
import shutil
import signal
from pathlib import Path

import optuna
import psutil
import pytest
from helpers import SUPPORT, python, start, toy_flags, wait_for
from hypothesis import given, strategies as st

from benchmark.common.cli import ToolError
from benchmark.run import workers
from benchmark.tune import __main__ as tune, study
from benchmark.tune.search_space import Range, parse_space, suggest

FORK = ["--command", "python fork.py", "--num-seeds", "1", "--final-seeds", "2", "--workers", "2"]


@pytest.fixture(autouse=True)
def fork(monkeypatch):
    monkeypatch.setattr(workers, "POLL_SECONDS", 0.02)
    shutil.copy(SUPPORT / "tunable_script.py", "fork.py")


def trials(*states):
    found = optuna.load_study(study_name="tune", storage="sqlite:///runs/tune/study.db").trials
    return [trial for trial in found if not states or trial.state.name in states]


def run_args(folder):
    return [json.loads(path.read_text())["args"] for path in Path("runs/tune", folder).rglob("config.json")]


def test_the_forms_of_a_search():
    entries = ["--learning-rate=1e-4:1e-2:log", "x = -1 : 1", "n=2, 4,4", 'env_kwargs=[{"g": 1, "h": 2}, "a:b"]']
    assert parse_space(entries) == {
        "learning_rate": Range(1e-4, 1e-2, True),
        "x": Range(-1, 1, False),
        "n": ["2", "4"],
        "env_kwargs": ['{"g": 1, "h": 2}', "a:b"],
    }


@given(st.text('x=:,.-19elog[]" nainf', max_size=12))
def test_any_text_is_a_search_or_a_clear_error(text):
    try:
        [span] = parse_space(["x=" + text]).values()
    except ToolError as error:
        assert "--search x=" in str(error)
    else:
        assert span.low < span.high if isinstance(span, Range) else len(set(span)) == len(span) > 1


@given(st.floats(1e-6, 1e3), st.floats(1.0001, 1e4), st.booleans(), st.floats(0, 1))
def test_rounded_values_stay_in_range_and_near_the_draw(low, factor, log, share):
    high = low * factor
    draw = min(high, low + share * (high - low))
    value = float(suggest(optuna.trial.FixedTrial({"x": draw}), {"x": Range(low, high, log)})[0].removeprefix("--x="))
    assert low <= value <= high and abs(value - draw) <= 0.0051 * (high - low)


@pytest.mark.slow
def test_finds_one_setting_for_two_scales_and_confirms_it_on_fresh_seeds(capsys):
    search = ["--search", "x=0:1", "mode=a,b,diverge", "width=1:9", "--trials", "20"]
    scales = ["--env-ids", "1", "1000", "--reference", "1", "0", "2", "--reference", "1000", "0", "2000"]
    assert tune.main([*FORK, *search, *scales]) == 0
    output = capsys.readouterr().out
    assert len(trials()) == 20 and "failed (non-finite loss)" in output
    for trial in trials("COMPLETE"):
        x, bonus = float(trial.user_attrs["flags"][0].removeprefix("--x=")), trial.params["mode"] == "b"
        assert trial.value == pytest.approx((1 - (x - 0.3) ** 2 + bonus) / 2)
    assert {args["seed"] for args in run_args("trials")} == {101}
    assert sorted(args["seed"] for args in run_args("final")) == [1] * 4 + [2] * 4
    assert "| defaults | 0.6400 ± 0.0000 | 640.0 ± 0.0 |" in " ".join(output.split())

    program, *words = shlex.split(output.splitlines()[-1])
    assert (program, python(*words, "--env-id=1", "--run-dir=won")[0]) == ("python", 0)
    assert json.loads(Path("won/result.json").read_text())["train_return"] > 1.9


def test_a_poor_trial_is_stopped_while_it_trains(monkeypatch):
    values = iter([0.3, 0.31, 0.32, 0.33, 0.34, 5.0])

    def planned(trial, *_):
        return [f"--x={(x := next(values))}", f"--delay={0.5 * (x > 1)}"]

    monkeypatch.setattr(study, "suggest", planned)
    tune.main([*FORK, "--env-ids", "1", "--search", "x=0:1", "--trials", "6", "--workers", "1"])
    assert (trials()[-1].state.name, trials()[-1].last_step) == ("PRUNED", 2)
    [poor] = [Path(args["run_dir"]) for args in run_args("trials") if args["x"] == 5]
    assert 5 <= (poor / "metrics.jsonl").read_text().count("\n") < 10 and not (poor / "result.json").exists()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_study_continues_after_a_kill(number):
    words = [*FORK, "--env-ids", "1", "--search", "x=0:1", "--trials", "4", "--final-seeds", "1", "--", "--delay=0.2"]
    tuner = start("-m", "benchmark.tune", *words)
    wait_for(lambda: len([*Path().rglob("metrics.jsonl")]) == 4, tuner)
    children = psutil.Process(tuner.pid).children()
    tuner.send_signal(number)
    assert tuner.wait(10) == (130 if number == signal.SIGINT else -9)
    assert number == signal.SIGKILL or not any(child.is_running() for child in children)
    before = trials()
    assert {trial.state.name for trial in before} == {"COMPLETE", "RUNNING"}
    assert tune.main(words) == 0
    assert sorted(trial.params["x"] for trial in trials("COMPLETE")) == sorted(trial.params["x"] for trial in before)


def test_another_study_is_refused_and_more_trials_are_not():
    words = [*FORK, "--env-ids", "1", "--search", "x=0:1", "--trials", "1", "--out-dir", "50% ?a#"]
    tune.main(words)
    for change, name in ((["--search", "width=1:2"], "--search"), (["--", "--mode=b"], "--mode")):
        with pytest.raises(ToolError, match=f"another study: its {name} was"):
            tune.main([*words, *change])
    tune.main([*words, "--trials", "2"])
    assert len([*Path("50% ?a#/trials").iterdir()]) == 2 and sorted(Path().iterdir()) == [
        Path("50% ?a#"),
        Path("fork.py"),
    ]
    assert optuna.get_all_study_names(f"sqlite:///{shutil.copy('50% ?a#/study.db', 'plain.db')}") == ["tune"]


def test_trials_that_draw_the_same_values_share_their_runs():
    assert tune.main([*FORK, "--env-ids=1", "--search", "mode=a,b", "--trials=6", "--workers=4", "--", "--x=0.3"]) == 0
    ended = trials("COMPLETE", "PRUNED")
    assert len(ended) == 6 and not any("error" in trial.user_attrs for trial in ended)
    assert {(trial.params["mode"], trial.value) for trial in trials("COMPLETE")} == {("a", 1), ("b", 2)}
    assert len(run_args("trials")) == 2


def test_a_study_in_which_everything_diverges_fails(capsys):
    assert tune.main([*FORK, "--env-ids", "1", "--search", "x=0:1", "--trials", "2", "--", "--mode=diverge"]) == 1
    assert "every trial failed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--search", "widht=1:4"], "no hyperparameter widht. Did you mean width"),
        (["--search", "seed=1:4"], "no hyperparameter seed"),
        (["--search", "mode=1:4"], "mode is not a number"),
        (["--search", "x=1:0"], "Put the lower end first"),
        (["--search", "x=0:1:log"], "must start above 0"),
        (["--search", "x=0:1", "x=1,2"], "twice"),
        (["--search", "x=0:1", "--env-ids", "1", "Hopper-v4"], "Add --reference 1 LOW HIGH"),
    ],
)
def test_refusals(words, message):
    with pytest.raises(ToolError, match=message):
        tune.main([*FORK, "--env-ids", "1", *words])
    assert not Path("runs").exists()


@pytest.mark.long
def test_tunes_a_real_script(capsys, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT))
    flags = toy_flags(env_id=None, run_dir=None, total_timesteps=2560, init_noise=0.4)
    words = "--env-ids toy_envs:Offset-v0 --search learning-rate=0,3e-3,1e30 --trials 6 --num-seeds 1 --final-seeds 1"
    assert tune.main([*words.split(), "--", *flags]) == 0
    assert capsys.readouterr().out.splitlines()[-1].endswith("--learning-rate=3e-3")


def test_an_edit_to_the_environment_ends_the_study(monkeypatch):
    words = [*FORK, "--env-ids", "1", "--search", "x=0:1", "--final-seeds=1"]
    Path("env.txt").write_text("old")
    tune.main([*words, "--trials=1"])
    Path("env.txt").write_text("new")
    with pytest.raises(ToolError, match="another study: its source of 1 was old, and is now new"):
        tune.main([*words, "--trials=2"])

    Path("env.txt").write_text("old")
    launch = workers.Child
    monkeypatch.setattr(workers, "Child", lambda *args: Path("env.txt").write_text("new") and launch(*args))
    with pytest.raises(ToolError, match="1 was edited during the study"):
        tune.main([*words, "--trials=2"])
    assert len(trials("COMPLETE")) == 1


@pytest.mark.parametrize(
    ("complete", "scores", "pruned"),
    [(4, [9, 2.4], True), (4, [0, 2.5], False), (4, [0], False), (3, [0, 0], False)],
    ids=["collapsed", "at the median", "too early", "too few to compare"],
)
def test_a_trial_is_pruned_by_its_latest_score(complete, scores, pruned):
    search = optuna.create_study(direction="maximize", pruner=study.BelowMedianPruner())
    for value in range(1, complete + 1):
        search.add_trial(optuna.trial.create_trial(value=value, intermediate_values={1: value, 2: value}))
    trial = search.ask()
    for step, score in enumerate(scores, 1):
        trial.report(score, step)
    assert trial.should_prune() == pruned


def test_a_null_return_is_no_part_of_a_stage():
    Path("config.json").write_text('{"args": {"total_timesteps": 100}}')
    log = [
        {"global_step": n, "wall_time": 1, "charts/episodic_return": x} for n, x in ((10, 2), (20, None), (50, None))
    ]
    Path("metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in log))
    assert study.stage_returns(Path()) == [2, None]
