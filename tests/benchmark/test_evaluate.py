"""benchmark.evaluate, on real runs."""

import json
import shutil
import subprocess
import threading
import time
from pathlib import Path

import av
import numpy as np
import pytest
from helpers import result, start, toy_args, unfinished
from PIL import Image, ImageGrab, ImageSequence

from algos import ppo_continuous as ppo
from benchmark.common.cli import ToolError
from benchmark.common.run_directories import read_rows
from benchmark.evaluate import __main__ as evaluate, watching
from benchmark.report.scores import collect_scores


@pytest.fixture(autouse=True)
def no_display(monkeypatch):
    monkeypatch.setattr(watching, "POLL_SECONDS", 0.01)
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)


def returns(capsys, *words):
    capsys.readouterr()
    assert evaluate.main(list(map(str, words))) == 0
    return [float(x) for x in capsys.readouterr().out.splitlines()[0].split()[1:]]


def test_defaults_repeat_the_final_evaluation_and_options_change_it(capsys):
    run = ppo.train(toy_args(env_id="Pendulum-v1", eval_episodes=3)).rename("moved")
    usual = returns(capsys, run, "--episodes", 3)
    assert usual == pytest.approx(result(run)["eval_returns"], abs=0.006)
    assert not set(usual) & set(returns(capsys, run, "--episodes", 3, "--seed", 9))
    sampled = returns(capsys, run, "--episodes", 3, "--deterministic", "False")
    assert usual != sampled == returns(capsys, run, "--episodes", 3, "--no-deterministic")


def test_unfinished_run_with_other_env_kwargs(capsys, monkeypatch):
    run = unfinished(monkeypatch, toy_args("ns/Toy-v0", run_dir=Path("run")))
    assert returns(capsys, run, "--episodes", 2, "--env-kwargs", '{"length": 8}') == [8, 8]
    with pytest.raises(ToolError, match="takes no 'colour'"):
        evaluate.main(["run", "--env-kwargs", '{"colour": 8}'])


def test_it_uses_the_runs_own_script(capsys):
    script = ppo.train(toy_args()) / "script.py"
    script.write_text(script.read_text() + "\ndef evaluate(run_dir, **options):\n    return [42.0]\n")
    assert returns(capsys, script.parent) == [42]


def test_mp4_and_gif(capsys):
    run = ppo.train(toy_args(env_kwargs=dict(length=6)))
    for name in ("clips/a.mp4", "clips/a.gif"):
        assert returns(capsys, run, "--episodes", 1, "--video", name) == [6]
    with av.open("clips/a.mp4") as container:
        assert container.streams.video[0].frames == 6
    shades = [np.mean(frame.convert("RGB")) for frame in ImageSequence.Iterator(Image.open("clips/a.gif"))]
    assert shades == pytest.approx([0, 80, 160], abs=4)  # every second frame


@pytest.mark.parametrize("extra", [[], ["--watch"]])
def test_without_a_checkpoint_it_writes_nothing(extra):
    run = ppo.train(toy_args(save_model=False))
    before = set(Path().rglob("*"))
    with pytest.raises(ToolError, match=r"no checkpoint\.pt"):
        evaluate.main([str(run), "--video", "clips/a.gif", *extra])
    assert set(Path().rglob("*")) == before


def test_watch_evaluates_each_checkpoint_until_the_run_finishes(monkeypatch):
    evaluated, newest = threading.Semaphore(0), watching.score_newest
    monkeypatch.setattr(watching, "score_newest", lambda *args: (newest(*args), evaluated.release()))
    watcher = threading.Thread(target=evaluate.main, args=(["run", "--watch", "--episodes=2"],), daemon=True)
    watcher.start()  # before the directory exists
    args = toy_args(run_dir=Path("run"))
    for _ in range(2):
        unfinished(monkeypatch, args, iterations=1)
        assert evaluated.acquire(timeout=60)
    ppo.train(args)
    watcher.join(60)
    log = Path("run/evaluations.jsonl")
    assert not watcher.is_alive()
    assert [(row["global_step"], row["returns"]) for row in read_rows(log)] == [(n, [5, 5]) for n in (64, 128, 256)]
    [[score]] = collect_scores([Path("run")], "eval/episodic_return")[0].values()
    assert score.value == 5 and score.curve.steps.tolist() == [64, 128, 256]

    with pytest.raises(ToolError, match="was made with"):
        evaluate.main(["run", "--watch", "--episodes=3"])
    assert [len(json.loads(line)["returns"]) for line in log.read_text().splitlines()] == [2, 2, 2]


def test_an_environment_that_moves_takes_no_file_along(capsys):
    home = Path.cwd()
    script = ppo.train(toy_args(run_dir=Path("run"))) / "script.py"
    Path("elsewhere").mkdir()
    moves = "\nusual = make_pool\ndef make_pool(*a, **k):\n    os.chdir(ELSEWHERE)\n    return usual(*a, **k)\n"
    script.write_text(script.read_text() + moves.replace("ELSEWHERE", repr(str(home / "elsewhere"))))
    assert evaluate.main(["run", "--watch", "--episodes=1", "--video=clip.mp4"]) == 0
    assert [row["returns"] for row in read_rows(home / "run/evaluations.jsonl")] == [[5]]
    assert (home / "clip.mp4").exists() and not any((home / "elsewhere").iterdir())


def test_other_spaces_are_refused_without_a_traceback():
    run = ppo.train(toy_args(env_id="Hopper-v4", eval_episodes=0))
    with pytest.raises(ToolError, match=r"trained on .*shape=\[11\].*shape=\[12\]"):
        evaluate.main([str(run), "--env-kwargs", '{"exclude_current_positions_from_observation": false}'])


def test_the_runs_own_evaluation_task_is_played_and_its_best_policy_found(capsys):
    run = ppo.train(toy_args(eval_every=128, eval_env_kwargs={"length": 9}))
    assert returns(capsys, run, "--episodes=1") == returns(capsys, run, "--episodes=1", "--checkpoint=best") == [9]
    assert returns(capsys, run, "--episodes=1", "--env-kwargs", '{"length": 2}') == [2]


@pytest.fixture
def display():
    """A screen that takes no connections from the network."""
    words = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-screen", "0", "640x640x24"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
        yield ":" + server.stdout.readline().strip()
        server.terminate()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("Xvfb"), reason="needs Xvfb")
@pytest.mark.parametrize("env_id", ["benchmark.example_arm:Arm-v0", "Pendulum-v1"])
def test_the_window_plays_the_newest_policy_in_real_time(env_id, display, monkeypatch):
    """Both tasks have episodes of two seconds."""
    kwargs = {"max_episode_steps": 60} if env_id == "Pendulum-v1" else {}
    args = toy_args(env_id=env_id, env_kwargs=kwargs, run_dir=Path("run"))
    unfinished(monkeypatch, args)
    with start("-m", "benchmark.evaluate", "run", "--watch", "--episodes=2", env={"DISPLAY": display}) as watcher:
        shown = (line for line in watcher.stdout if line.startswith("shown"))
        assert "step 128," in next(shown)
        assert np.std(ImageGrab.grab(xdisplay=display)) > 10
        ppo.train(args)
        times = [time.monotonic() for line in shown if "step 256," in line]
    assert watcher.returncode == 0 and len(times) >= 2 and times[-1] - times[-2] > 1.5
